"""Where a server is and how to be let in. Credentials go into request heads and nowhere else."""

import base64
import functools
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from pyharness._core import __version__
from pyharness.errors import UsageError

File = str | os.PathLike[str]
ClientCert = File | tuple[File, File] | tuple[File, File, str]
Origin = tuple[str, int, ssl.SSLContext | None]

_EXAMPLE = "such as http://127.0.0.1:8080/v1"
_FRAMING_HEADERS = {"accept-encoding", "connection", "content-length", "transfer-encoding"}
_SHORTEST_SECRET = 4  # hiding a shorter value would garble messages and protect nothing


@dataclass(frozen=True, repr=False)
class Address:
    url: str  # without credentials or query
    query: str
    origin: Origin
    headers: Mapping[str, str]
    secrets: tuple[str, ...]

    @functools.cached_property
    def chat_head(self) -> bytes:
        return self.head("POST", "/chat/completions")

    def head(self, method: str, route: str) -> bytes:
        """A request's head, up to but without its last, blank line."""
        lines = [f"{method} {urlsplit(self.url).path}{route}{self.query} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in self.headers.items()]
        return "".join(f"{line}\r\n" for line in lines).encode()

    def redact(self, text: str) -> str:
        """For a server's words, which may quote the request."""
        for secret in self.secrets:
            text = text.replace(secret, "[hidden]")
        return text


def parse_address(
    base_url: str,
    api_key: str | None,
    headers: Mapping[str, str],
    ca: File | None,
    client_cert: ClientCert | None,
    example: str = _EXAMPLE,
) -> Address:
    # These messages never quote the URL, which may hold a password.
    if not isinstance(base_url, str) or not base_url.strip():
        raise UsageError(f"there is no default server: give its base URL, {example}")
    try:
        parts = urlsplit(base_url.strip())
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        host = ""
    if not re.fullmatch(r"[\w.:%-]+", host) or parts.scheme not in ("http", "https") or port == 0:
        raise UsageError(f"the base URL needs http:// or https://, a host and any valid port, {example}")
    path = _escaped(parts.path.rstrip("/"))
    if path.endswith(("/v1/v1", "/chat/completions")):
        raise UsageError(f"the base URL should end at its first /v1, {example}")
    secure = parts.scheme == "https"
    if not secure and (ca or client_cert):
        raise UsageError("ca= and client_cert= need an https:// URL")
    authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")

    if not isinstance(api_key, str | None):
        raise UsageError(f"api_key must be a str, not {type(api_key).__name__}")
    given = {}
    password = unquote(parts.password or "")
    if api_key and api_key.strip():
        given["authorization"] = f"Bearer {api_key.strip()}"
    elif parts.username is not None:
        given["authorization"] = (
            "Basic " + base64.b64encode(f"{unquote(parts.username)}:{password}".encode()).decode()
        )
    given |= {str(name).lower(): value for name, value in headers.items()}
    for name, value in given.items():
        _check_header(name, value)
    secrets = {password, *(value.strip().rpartition(" ")[2] for value in given.values())}
    secrets |= {field.rpartition("=")[2] for field in parts.query.split("&")}
    standard = {
        "host": authority,
        "user-agent": f"pyharness/{__version__}",
        "content-type": "application/json",
        "accept-encoding": "identity",
    }
    return Address(
        url=f"{parts.scheme}://{authority}{path}",
        query=parts.query and f"?{_escaped(parts.query)}",
        origin=(host, port or (443 if secure else 80), _tls(ca, client_cert) if secure else None),
        headers=standard | {name: value.strip() for name, value in given.items()},
        secrets=tuple(sorted((s for s in secrets if len(s) >= _SHORTEST_SECRET), key=len, reverse=True)),
    )


def _escaped(part: str) -> str:
    return quote(part, safe="%/?:@!$&'()*+,;=", errors="replace")


def _check_header(name: str, value: str) -> None:
    if not re.fullmatch(r"[a-z0-9!#$%&'*+.^_`|~-]+", name):
        raise UsageError("a header's name may hold only letters, digits and marks such as - and _")
    if name in _FRAMING_HEADERS:
        raise UsageError(f"the {name} header belongs to the client: take it out of headers=")
    if not isinstance(value, str) or not re.fullmatch(r"[\t -~]*", value):
        what = "api_key or the authorization header" if name == "authorization" else f"the {name} header"
        raise UsageError(f"{what} must be a str of printable ASCII, with no line break")


def _tls(ca: File | None, client_cert: ClientCert | None) -> ssl.SSLContext:
    given = client_cert if isinstance(client_cert, tuple) else (client_cert,)
    cert, key, password = (*given, None, None)[:3]
    ca, cert, key = (os.fspath(file) if file else None for file in (ca, cert, key))
    try:
        changed = tuple(os.stat(file).st_ctime_ns for file in (ca, cert, key) if file)
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename}, given in ca= or client_cert=: {error.strerror}"
        ) from None
    return _load_tls(ca, cert, key, password, changed)


@functools.lru_cache(maxsize=32)
def _load_tls(
    ca: str | None, cert: str | None, key: str | None, password: str | None, changed: tuple[int, ...]
) -> ssl.SSLContext:
    """Cached until a file changes: loading is slow, and endpoints with one context share connections."""
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise UsageError(f"cannot load ca={ca}, which should be a PEM file: {error}") from None
    try:
        if cert:  # With no password at all, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(cert, key, password or "")
    except OSError as error:
        remedy = "give a PEM file with its key, (certificate, key) or (certificate, key, password)"
        raise UsageError(f"cannot load the client certificate {cert} ({error}): {remedy}") from None
    return context
