"""Metrics in a real Prometheus, and traces in a real MLflow and in OpenTelemetry's SDK."""

import asyncio
import json
import subprocess

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from benchmarks.cluster import free_port
from pyharness import Agent, Endpoint, Harness, Price
from pyharness.integrations.otel import SdkTracer
from pyharness.observe import Metrics, Tracer
from pyharness.testing import Call
from tests.services.servers import eventually, from_debian, from_pypi, running
from tests.test_docs import ROOT, run_page
from tests.test_observe import echo, lookup, refund

pytestmark = pytest.mark.timeout(900)  # the first run installs the servers


def get(url, **params):
    response = httpx.get(url, params=params, trust_env=False, timeout=30)
    return response.json() if response.is_success else None


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    program, port = from_pypi("mlflow", "3.19.0"), free_port()
    command = [program, "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += ["--backend-store-uri=sqlite:///mlflow.db"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    folder = tmp_path_factory.mktemp("mlflow")
    with running(command, port, folder, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", **quiet):
        yield f"http://127.0.0.1:{port}"


def sdk(**options):
    provider, exporter = TracerProvider(**options), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


async def test_prometheus_scrapes_the_metrics(server, db, tmp_path):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(f"HTTP/1.0 200 OK\r\nContent-Type: {Metrics.CONTENT_TYPE}\r\n\r\n".encode())
        writer.write((await metrics.render()).encode())
        writer.close()

    async def query(expression):
        def ask():
            answer = get(f"http://127.0.0.1:{port}/api/v1/query", query=expression)
            return answer and answer["data"]["result"]

        [series] = await asyncio.to_thread(eventually, ask)
        return series["metric"], float(series["value"][1])

    metrics, port, name = Metrics(), free_port(), 'qwen "3"\\é\n'
    agent = Agent("desk", Endpoint(server.url, "m", name=name, price=Price(2, 8)), tools=[lookup, refund])
    server.add(Call("lookup", {"order": "1"}), Call("refund", {"order": "1"}))
    async with (
        Harness(db, observers=[metrics]) as harness,
        await asyncio.start_server(serve, "127.0.0.1") as site,
    ):
        result = await harness.run(agent, "Refund it")
        lint = [from_debian("prometheus", "promtool"), "check", "metrics"]
        subprocess.run(lint, input=await metrics.render(), text=True, check=True)

        targets = [{"targets": [f"127.0.0.1:{site.sockets[0].getsockname()[1]}"]}]
        job = {"job_name": "desk", "scrape_interval": "1s", "static_configs": targets}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        command = [from_debian("prometheus", "prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
        with running([*command, "--config.file=prometheus.yml", "--storage.tsdb.path=data"], port, tmp_path):
            labels, tokens = await query("gen_ai_client_inference_usage_input_tokens_total")
            assert (labels["gen_ai_request_model"], tokens) == (name, result.usage.input_tokens)
            assert (await query('pyharness_pending_decisions{kind="approval"}'))[1] == 1
            assert (await query("sum(pyharness_step_duration_seconds_count)"))[1] == 3
            buckets = "gen_ai_client_inference_time_to_first_chunk_seconds_bucket"
            assert (await query(f"histogram_quantile(0.5, {buckets})"))[1] > 0


async def test_mlflow_shows_the_trace(server, db, mlflow):
    deep = "x"
    for _ in range(90):
        deep = {"in": deep}
    tracer = Tracer(mlflow, headers={"x-mlflow-experiment-id": "0"}, content=True)
    server.add(Call("lookup", {"order": "1"}), "Shipped.")
    async with Harness(db, observers=[tracer]) as harness:
        result = await harness.run(Agent("desk", server.endpoint, tools=[lookup]), "Where?", session="call-7")
        await harness.run(echo, deep)
        await harness.aclose(timeout=120)
    assert tracer.dropped == 0

    trace = get(f"{mlflow}/api/3.0/mlflow/traces/get", trace_id=f"tr-{result.run_id}")["trace"]
    info, spans = trace["trace_info"], {span["name"]: span for span in trace["spans"]}
    assert (info["state"], len(trace["spans"])) == ("OK", 4)
    assert ("Where?" in info["request_preview"], "Shipped." in info["response_preview"]) == (True, True)
    usage = json.loads(info["trace_metadata"]["mlflow.trace.tokenUsage"])
    assert usage["input_tokens"] == result.usage.input_tokens
    assert spans["execute_tool lookup"]["parent_span_id"] == spans["invoke_agent desk"]["span_id"]
    kinds = {
        a["value"]["string_value"] for s in spans.values() for a in s["attributes"] if "spanType" in a["key"]
    }
    assert kinds == {"AGENT", "CHAT_MODEL", "TOOL"}


async def test_the_sdk_gets_each_run_under_the_span_that_started_or_resumed_it(server, db):
    provider, exporter = sdk()
    host = provider.get_tracer("host")
    agent = Agent("desk", server.endpoint, tools=[lookup, refund])
    server.add([Call("lookup", {"order": "missing"}), Call("refund", {"order": "1"})], "Done.")

    async def request(number):
        with host.start_as_current_span(f"request {number}"):
            await harness.run(echo, number)

    async with Harness(db, observers=[SdkTracer(provider, content=True)]) as harness:
        await asyncio.gather(*map(request, range(20)))
        with host.start_as_current_span("ask"):
            result = await harness.run(agent, "Refund it")
        await harness.decide(result.run_id, result.pending[0].id, "approve", by="supervisor")
        with host.start_as_current_span("approve"):
            await harness.resume(agent, result.run_id)

    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}

    def path(span):
        return [*path(spans[span.parent.span_id]), span.name] if span.parent else [span.name]

    echoes = [span for span in spans.values() if "pyharness.output" in span.attributes]
    assert len(echoes) == 40
    assert all(path(span)[0] == f"request {span.attributes['pyharness.output']}" for span in echoes)
    steps = {
        (path(span)[0], span.name): span for span in spans.values() if "invoke_agent desk" in path(span)[:-1]
    }
    assert [*steps] == [
        ("ask", "chat scripted"),
        ("ask", "execute_tool lookup"),
        ("approve", "execute_tool refund"),
        ("approve", "chat scripted"),
    ]
    chat, failed = steps["ask", "chat scripted"], steps["ask", "execute_tool lookup"]
    assert (chat.kind, chat.attributes["gen_ai.usage.input_tokens"]) == (
        SpanKind.CLIENT,
        result.usage.input_tokens,
    )
    assert chat.attributes["gen_ai.output.messages"][0]["parts"][0]["name"] == "lookup"
    assert (failed.status.status_code, failed.attributes["error.type"]) == (StatusCode.ERROR, "tool")


def test_the_hosts_sampler_decides_also_for_blocking_calls(db):
    provider, exporter = sdk()
    unsampled = TracerProvider(sampler=sampling.ALWAYS_OFF).get_tracer("host")
    with Harness(db, observers=[SdkTracer(provider)]) as harness:
        with unsampled.start_as_current_span("request"):
            harness.run_sync(echo, "private")
        alone = harness.run_sync(echo, "private")
    spans = exporter.get_finished_spans()
    assert [span.attributes["pyharness.run.id"] for span in spans] == [alone.run_id] * 2
    assert spans[1].parent is None and "private" not in "".join(span.to_json() for span in spans)


async def test_with_a_full_queue_each_span_reaches_the_sdk_or_is_counted():
    provider, exporter = sdk()
    tracer = SdkTracer(provider, queue_bytes=5000)
    async with Harness(":memory:", observers=[tracer]) as harness:
        for number in range(3000):
            await harness.run(echo, number)
    spans = exporter.get_finished_spans()
    assert 0 < tracer.dropped == 6000 - len(spans) < 6000
    assert all(span.parent for span in spans if "pyharness.step" in span.attributes)


def test_the_examples_run(mlflow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_URL", mlflow)
    run_page(ROOT / "docs/observability.md", monkeypatch)
