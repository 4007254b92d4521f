"""Turns whatever went wrong into a `ModelError` that says what to do, and holds no credential."""

import json
import re
import ssl
import time

from pyharness import errors
from pyharness._core import Reader
from pyharness.model.endpoint import Endpoint
from pyharness.model.transport import CONNECT_SECONDS

_QUOTED_CHARACTERS = 500
_OVERFLOW = r"exceed_context_size|context (size|length|window)|maximum model length|`inputs`.* tokens"
_NO_TOOLS = r"not support tools|enable-auto-tool-choice|tool-call-parser|--jinja"
_NO_MODEL = r"model_not_found|\bmodel\b.{0,200}(not found|does not exist)"
_TRUNCATIONS = {
    "length": "the token limit cut the reply short: raise max_tokens, or the server's context window",
    "think": 'the reply ended inside <think>: if the tag is ordinary text here, set think_tags="off"',
}
_WIDEN = "shorten the conversation, or start the server with a larger window"


def unreachable(endpoint: Endpoint, cause: BaseException | None) -> errors.ModelError:
    link = cause
    while link and not isinstance(link, ssl.SSLError):
        link = link.__cause__ or link.__context__
    if isinstance(link, ssl.SSLCertVerificationError):
        remedy = "check the host name, and pass the certificate of its authority as ca="
        return errors.ModelError(f"cannot trust {endpoint.url} ({link.verify_message}): {remedy}")
    if link and re.search("ALERT_.*(CERTIFICATE|UNKNOWN_CA)", str(link)):
        return errors.AuthenticationFailed(
            f"{endpoint.url} wants a certificate that it trusts: set client_cert="
        )
    why = _quoted(endpoint, str(link or cause)) or f"no connection within {CONNECT_SECONDS} s"
    remedy = "check that the server is running, and its host, port and http or https"
    return errors.ServerUnavailable(f"cannot reach {endpoint.url} ({why}): {remedy}")


def failed(endpoint: Endpoint, reader: Reader, kind: str, detail: str) -> errors.ModelError:
    error: errors.ModelError
    if kind == "refused":
        error = _refused(endpoint, reader.status, detail)
    elif kind == "cut":
        error = errors.StreamCut(
            f"the reply from {endpoint.url} stopped early ({detail}): see the server's log"
        )
    elif kind == "truncated":
        error = errors.TruncatedReply(
            _TRUNCATIONS.get(detail, f"the server cut the reply short for {detail}")
        )
    elif kind == "empty":
        cause = "the server may have dropped a tool call that it could not parse"
        error = errors.EmptyReply(f"{endpoint.name} gave neither text nor a tool call: {cause}")
    elif kind == "overflow":
        error = errors.ContextOverflow(f"{endpoint.url} dropped part of the prompt ({detail}): {_WIDEN}")
    else:
        what = _quoted(endpoint, detail)
        remedy = "check the base URL and the server's log"
        error = errors.MalformedStream(f"cannot read the reply from {endpoint.url} ({what}): {remedy}")
    error.status = reader.status or None
    error.retry_after = _seconds(reader.retry_after)
    return error


def unknown_model(endpoint: Endpoint, names: list[str]) -> str:
    offer = f"it has {_quoted(endpoint, ', '.join(names))}" if names else "check the name, or load the model"
    return f"{endpoint.url} has no model {endpoint.model!r}: {offer}"


def _refused(endpoint: Endpoint, status: int, body: str) -> errors.ModelError:
    message, code = _error_body(body)
    what = "reported an error in its reply" if status < 300 else f"answered {status}"
    words = _quoted(endpoint, message)
    said = f"{endpoint.url} {what}" + (f" ({words})" if words else "")
    if status < 300:
        status = code or 500

    def mentions(pattern: str) -> bool:
        return re.search(pattern, body[:4096], re.IGNORECASE) is not None

    if status in (401, 403):
        return errors.AuthenticationFailed(f"{said}: check api_key=")
    if status in (408, 429, 502, 503, 504):
        return errors.ServerUnavailable(f"{said}: it is loading or overloaded, so try again later")
    if status < 400:
        return errors.ModelError(f"{said}: redirects are never followed, so give the final URL")
    if mentions(_OVERFLOW) or status == 413:
        return errors.ContextOverflow(f"{said}: {_WIDEN}")
    if mentions(_NO_TOOLS):
        return errors.ToolsUnsupported(f"{said}: enable tool calls on the server, with a model that has them")
    if status < 500 and mentions(_NO_MODEL):
        return errors.UnknownModel(said)
    if status in (404, 405):
        return errors.ModelError(f"{said}: check the base URL, which usually ends in /v1")
    error = errors.ModelError(said)
    error.retryable = status in (424, 500)  # 424 is TGI's status for a failed generation
    return error


def _error_body(body: str) -> tuple[str, int | None]:
    """The message and status in any of the shapes that servers use, or else the text as it came."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return body, None
    if not isinstance(found, dict):
        return body, None
    if isinstance(found.get("error"), dict):
        found = found["error"]
    texts = (found.get(key) for key in ("message", "error", "detail"))
    code = found.get("code")
    is_status = isinstance(code, int) and 400 <= code < 600
    return next((text for text in texts if isinstance(text, str)), body), code if is_status else None


def _quoted(endpoint: Endpoint, text: str) -> str:
    """A server's words, as one short, printable line."""
    line = " ".join(endpoint._address.redact(text)[: 4 * _QUOTED_CHARACTERS].split())
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
    return line if len(line) <= _QUOTED_CHARACTERS else line[:_QUOTED_CHARACTERS] + "..."


def _seconds(retry_after: str | None) -> float | None:
    if retry_after is None:
        return None
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    from email.utils import parsedate_to_datetime  # slow to import, and rarely needed

    try:
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
