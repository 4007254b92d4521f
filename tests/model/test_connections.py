"""Reuse, the warm spare, cancellation and TLS, on real sockets."""

import asyncio
import socket
import ssl
import subprocess
import sys
import threading

import pytest
import trustme
import uvloop
from raw_http import CLOSE, DONE, HEAD, HI, Heard, RawServer, answer, chunk, delta, document

from pyharness import errors
from pyharness.model import Client, Endpoint, transport
from pyharness.testing import ScriptedEndpoint, Stall

BEGUN = HEAD + chunk(delta(content="A"))  # and no more comes


def connections_used(server):
    return [number for number, _, _ in server.requests]


async def spare_is_ready(client):
    while not any(pool.idle for pool in client._pools.values()):
        await asyncio.sleep(0)


async def test_a_connection_is_reused(ask):
    async with RawServer(*[answer("A")] * 20) as server:
        for _ in range(20):
            await ask(server.url)
        assert len(set(connections_used(server))) <= 2


async def test_a_server_that_closes_what_it_advertised_as_kept_alive_costs_no_failure(ask):
    async with RawServer(*[[answer("A"), CLOSE]] * 50) as server:
        assert [(await ask(server.url)).text for _ in range(50)] == ["A"] * 50
        assert len(server.requests) == 50


async def test_a_request_is_sent_again_if_a_kept_connection_dies_before_any_byte(ask):
    async with RawServer(answer("A"), [CLOSE], answer("B")) as server:
        assert [(await ask(server.url)).text for _ in range(2)] == ["A", "B"]


async def test_a_server_that_never_answers_is_not_asked_for_ever(ask):
    async with RawServer(answer("A")) as server:
        await ask(server.url)
        with pytest.raises(errors.ServerUnavailable):
            await ask(server.url)
        assert len(server.requests) <= 4


async def test_a_request_is_not_sent_again_once_its_reply_has_begun(ask):
    async with RawServer(answer("A"), [BEGUN, CLOSE], answer("B")) as server:
        await ask(server.url)
        with pytest.raises(errors.StreamCut):
            await ask(server.url)
        assert len(server.requests) == 2


async def test_a_reply_ends_at_done_even_if_the_body_never_does(ask):
    async with RawServer(BEGUN + chunk(DONE), answer("B")) as server:
        assert [(await ask(server.url)).text for _ in range(2)] == ["A", "B"]
        assert len(set(connections_used(server))) == 2


async def test_bytes_after_a_response_never_pass_for_the_next_one(client):
    async with RawServer(answer("A") + answer("stale"), answer("B")) as server:
        endpoint = Endpoint(server.url, "m")
        assert [(await client.complete(endpoint, HI)).text for _ in range(2)] == ["A", "B"]


async def test_a_refusal_that_comes_before_a_large_request_is_sent_is_still_read(client):
    async def refuse(reader, writer):
        writer.write(document(401, "", "Connection: close\r\n"))
        await asyncio.gather(reader.read(), return_exceptions=True)
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as server:
        endpoint = Endpoint(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", "m")
        with pytest.raises(errors.AuthenticationFailed):
            await client.complete(endpoint, HI * 500_000)
        await client.aclose()


async def test_cancelling_closes_the_socket(ask):
    heard = Heard()
    async with RawServer(BEGUN) as server:
        task = asyncio.create_task(ask(server.url, listener=heard))
        await heard.began.wait()
        task.cancel()
        await server.until(lambda: server.closed == 1)
        assert task.cancelled()


@pytest.mark.parametrize("turns", range(4))
async def test_nothing_is_heard_after_a_cancel(client, turns):
    heard, more = Heard(), asyncio.Event()
    async with RawServer([BEGUN, more, chunk(delta(content="B"))]) as server:
        task = asyncio.create_task(client.complete(Endpoint(server.url, "m"), HI, listener=heard))
        await heard.began.wait()
        more.set()
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        before = list(heard.events)
        await server.until(lambda: server.closed == 1)
    assert heard.events == before


async def test_a_cancel_that_comes_with_the_last_byte_spares_the_next_user_of_the_connection(client):
    class Interrupter(Heard):
        def text(self, text):
            calls.append(asyncio.create_task(client.complete(endpoint, HI)))
            calls[0].cancel()

    async with RawServer(answer("A"), answer("B"), answer("sent twice")) as server:
        endpoint = Endpoint(server.url, "m")
        calls = [asyncio.create_task(client.complete(endpoint, HI, listener=Interrupter()))]
        await asyncio.wait(calls[:1])
        assert (await calls[1]).text == "B"


async def test_a_connection_that_the_server_said_it_will_close_is_not_reused(client):
    async with RawServer(*[answer("A").replace(b"OK\r\n", b"OK\r\nConnection: close\r\n")] * 3) as server:
        for _ in range(3):
            await client.complete(Endpoint(server.url, "m"), HI)
        assert len(set(connections_used(server))) == 3


@pytest.mark.parametrize("turns", range(12))
async def test_a_cancel_at_any_instant_leaves_the_client_usable(client, turns):
    with ScriptedEndpoint(lambda request: str(len(request["messages"][0]["content"]))) as server:
        task = asyncio.create_task(client.complete(server.endpoint, HI * 2))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        assert (await client.complete(server.endpoint, HI)).text == "2"


async def test_the_turn_after_a_cancel_uses_a_connection_that_was_already_open(client):
    async with RawServer(BEGUN, answer("B")) as server:
        endpoint, heard = Endpoint(server.url, "m"), Heard()
        task = asyncio.create_task(client.complete(endpoint, HI, listener=heard))
        await heard.began.wait()
        await spare_is_ready(client)
        task.cancel()
        await client.complete(endpoint, HI)
        assert connections_used(server) == [0, 1]


async def test_warming_opens_one_connection_for_the_first_request(client):
    async with RawServer(answer("A")) as server:
        endpoint = Endpoint(server.url, "m")
        for _ in range(3):
            client.warm(endpoint)
        await spare_is_ready(client)
        await server.until(lambda: server.opened)
        assert server.opened == 1
        await client.complete(endpoint, HI)
        assert connections_used(server) == [0]


async def test_an_idle_connection_is_renewed_for_a_while_and_then_let_go(client, monkeypatch):
    monkeypatch.setattr(transport, "IDLE_SECONDS", 0.01)
    monkeypatch.setattr(transport, "SWEEP_SECONDS", 0.01)
    async with RawServer() as server:
        client.warm(Endpoint(server.url, "m"))
        await server.until(lambda: server.closed >= 2 and server.opened >= 3)
        monkeypatch.setattr(transport, "WARM_SECONDS", 0)
        while client._pools:
            await asyncio.sleep(0.01)
        await server.until(lambda: server.closed == server.opened)


async def test_closing_ends_calls_in_flight_and_leaves_no_task_or_socket(client):
    heard = Heard()
    async with RawServer(BEGUN) as server:
        task = asyncio.create_task(client.complete(Endpoint(server.url, "m"), HI, listener=heard))
        await heard.began.wait()
        await client.aclose()
        with pytest.raises(errors.ModelError, match="was closed") as caught:
            await task
        assert not caught.value.retryable
        await server.until(lambda: server.closed == server.opened)
    assert not [task for task in asyncio.all_tasks() if "pyharness" in task.get_name()]


async def test_a_listener_that_raises_fails_its_own_call_and_closes_the_socket(ask):
    class Broken(Heard):
        def text(self, text):
            raise KeyError(text)

    async with RawServer(BEGUN) as server:
        with pytest.raises(KeyError):
            await ask(server.url, listener=Broken())
        await server.until(lambda: server.closed == 1)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_many_streams_at_once_each_get_their_own_reply(run):
    async def main(server):
        client = Client()
        calls = asyncio.gather(*(client.complete(server.endpoint, HI * n) for n in range(1, 101)))
        await server.wait_for_requests(100)
        for _ in range(100):
            server.release()
        replies = await calls
        await client.aclose()
        return [reply.text for reply in replies]

    with ScriptedEndpoint(
        lambda request: ["n=", Stall(), str(request["messages"][0]["content"].count("Hi"))]
    ) as server:
        assert run(main(server)) == [f"n={n}" for n in range(1, 101)]


def test_the_default_path_does_not_import_httpx():
    code = """
import asyncio, sys
from pyharness.model import Client
from pyharness.testing import ScriptedEndpoint
with ScriptedEndpoint(["A"]) as server:
    reply = asyncio.run(Client().complete(server.endpoint, [b'{"role":"user","content":"Hi"}']))
print(reply.text, "httpx" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "A False\n"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """An authority, and what it issued to a server and to a client."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, host in (("server", "127.0.0.1"), ("client", "client.test")):
        issued = authority.issue_cert(host)
        issued.private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


def server_tls(folder, name="server", verify_mode=ssl.CERT_NONE):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "ca.pem")
    context.load_cert_chain(folder / f"{name}.pem")
    context.verify_mode = verify_mode
    return context


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_tls_works_with_an_own_authority_and_a_client_certificate(certificates, run):
    async def main():
        client, long = Client(), ["word " * 1000] * 100
        async with RawServer(
            *[answer(*long)] * 4, tls=server_tls(certificates, "server", ssl.CERT_REQUIRED)
        ) as server:
            for cert in (
                certificates / "client.pem",
                (certificates / "client.crt", certificates / "client.key"),
            ):
                endpoint = Endpoint(server.url, "m", ca=certificates / "ca.pem", client_cert=cert)
                for _ in range(2):
                    assert (await client.complete(endpoint, HI)).text == "".join(long)
            await client.aclose()

    run(main())


@pytest.mark.parametrize(
    ("name", "trusted"), [("server", False), ("client", True)], ids=["stranger", "wrong host"]
)
async def test_a_server_that_cannot_be_trusted_is_sent_nothing(client, certificates, name, trusted):
    async with RawServer(answer("A"), tls=server_tls(certificates, name)) as server:
        endpoint = Endpoint(server.url, "m", ca=certificates / "ca.pem" if trusted else None)
        with pytest.raises(errors.ModelError, match=r"cannot trust.*ca=") as caught:
            await client.complete(endpoint, HI)
        assert not caught.value.retryable
        assert server.requests == []


async def test_a_missing_client_certificate_is_named(client, certificates):
    def refuse(listener):  # asyncio's own TLS server closes without sending its alert
        context = server_tls(certificates, "server", ssl.CERT_REQUIRED)
        with context.wrap_socket(listener.accept()[0], True, do_handshake_on_connect=False) as connection:
            with pytest.raises(ssl.SSLError):
                connection.do_handshake()
            refused.wait()

    refused = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = asyncio.create_task(asyncio.to_thread(refuse, listener))
        endpoint = Endpoint(
            f"https://127.0.0.1:{listener.getsockname()[1]}/v1", "m", ca=certificates / "ca.pem"
        )
        try:
            with pytest.raises(errors.AuthenticationFailed, match="client_cert="):
                await client.complete(endpoint, HI)
        finally:
            refused.set()
            await server


async def test_endpoints_that_differ_only_in_their_key_share_connections(client, certificates):
    async with RawServer(*[answer("A")] * 10, tls=server_tls(certificates)) as server:
        for n in range(10):
            await client.complete(
                Endpoint(server.url, "m", ca=certificates / "ca.pem", api_key=f"key-{n}"), HI
            )
        assert len(set(connections_used(server))) <= 2
        assert all(f"key-{n}" in head for n, (_, head, _) in enumerate(server.requests))


def test_a_file_that_is_not_a_certificate_is_refused_at_once(certificates):
    for option, file in (("ca", "client.key"), ("client_cert", "client.crt")):
        with pytest.raises(errors.UsageError, match=f"cannot load.*{file}"):
            Endpoint("https://127.0.0.1/v1", "m", **{option: certificates / file})
