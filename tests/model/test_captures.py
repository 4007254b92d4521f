"""Replays what real llama.cpp and Ollama servers sent."""

import json
import random
import re
from pathlib import Path

import pytest
from raw_http import CLOSE, Heard, parse

from pyharness import errors
from pyharness._core import encode_history
from pyharness.model import Reply

WIRE = Path(__file__).parents[1] / "wire"
CAPTURES = sorted(str(path.relative_to(WIRE)).split(".response")[0] for path in WIRE.glob("*/*.http"))

FAILURES = {
    errors.AuthenticationFailed: "wrong_api_key",
    errors.ContextOverflow: "context_overflow context_overflow_nonstream",
    errors.EmptyReply: "tool_call_swallowed",
    errors.ServerUnavailable: "loading_503",
    errors.StreamCut: "server_killed_mid_stream runner_killed_mid_stream",
    errors.ToolsUnsupported: "model_without_tool_support",
    errors.UnknownModel: "ollama:unknown_model",
    errors.TruncatedReply: """context_full_while_generating reasoning_length template_without_tool_support
        tool_call_length tool_call_length_nonstream tool_call_parallel_length llama:history_null_content
        llama:max_completion_tokens ollama:history_two_trailing_assistant""",
    errors.ModelError: """bad_schema_ref history_empty_arguments history_truncated_arguments malformed_json
        schema_pattern_unanchored template_rejects_order wrong_path llama:history_two_trailing_assistant
        ollama:history_null_content ollama:schema_pattern_digit""",
}


def expected_failure(capture):
    server, name = re.fullmatch(r"([a-z]+).*/(.*)", capture).groups()
    return next(
        (error for error, names in FAILURES.items() if {name, f"{server}:{name}"} & {*names.split()}), None
    )


def response(capture):
    return (WIRE / f"{capture}.response.http").read_bytes()


def split(data, rng, most):
    cuts = sorted(rng.sample(range(1, len(data)), rng.randint(1, most)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def read_with_json(data):
    """The text, reasoning, calls and usage, by way of nothing that is under test."""
    chunks = [json.loads(line) for line in re.findall(rb"^(?:data: )?(\{.*\})$", data, re.MULTILINE)]
    deltas = [choice.get("delta", choice.get("message")) for chunk in chunks for choice in chunk["choices"]]
    text = "".join(delta.get("content") or "" for delta in deltas)
    reasoning = "".join(delta.get("reasoning_content", delta.get("reasoning", "")) for delta in deltas)
    if inline := re.fullmatch(r"<think>(.*)</think>\s*(.*)", text, re.DOTALL):
        reasoning, text = inline.groups()
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if "id" in call:
            calls.append([call["id"], call["function"]["name"], ""])
        calls[-1][2] += call["function"]["arguments"]
    return text, reasoning, list(map(tuple, calls)), chunks[-1].get("usage")


@pytest.mark.parametrize("capture", CAPTURES)
async def test_a_real_response_gives_its_reply_or_its_typed_failure(ask, capture):
    data, heard = response(capture), Heard()
    options = {"listener": heard}
    if "malformed" not in capture:
        request = json.loads((WIRE / f"{capture}.request.json").read_bytes())
        options |= {"messages": encode_history(request["messages"]), "max_tokens": request.get("max_tokens")}
    call = ask.given([*split(data, random.Random(capture), 8), CLOSE], **options)
    if failure := expected_failure(capture):
        with pytest.raises(errors.ModelError) as caught:
            await call
        assert (type(caught.value), caught.value.status) == (failure, int(data.split()[1]))
        return
    reply = await call
    text, reasoning, calls, usage = read_with_json(data)
    assert (reply.text, reply.reasoning, reply.calls) == (text, reasoning, calls)
    assert (heard.all("text"), heard.all("reasoning"), heard.all("calls")) == (
        text,
        reasoning,
        "begin" * bool(calls),
    )
    assert reply.estimated == (usage is None)
    if usage:
        assert (reply.input_tokens, reply.output_tokens) == (
            usage["prompt_tokens"],
            usage["completion_tokens"],
        )
        assert reply.cached_tokens == usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    assert Reply.decode(reply.encode()) == reply


def outcome(pieces):
    reply, failure, heard = parse(pieces)
    return reply and (reply.message, reply.reasoning, reply.output_tokens), failure, heard.all("text")


@pytest.mark.parametrize("capture", CAPTURES)
def test_where_the_reads_fall_changes_nothing(capture):
    data, rng = response(capture), random.Random(capture)
    whole = outcome([data])
    assert outcome(data[at : at + 1] for at in range(len(data))) == whole
    for _ in range(50):
        assert outcome(split(data, rng, 30)) == whole


@pytest.mark.parametrize("capture", ["llama.cpp-b9222/tool_call", "ollama-0.24.0/non_ascii"])
def test_a_response_cut_at_any_byte_before_its_end_is_never_an_answer(capture):
    data = response(capture)
    for end in range(1, data.index(b"[DONE]") + len(b"[DONE]\n\n")):
        assert parse([data[:end]])[1] == ("cut", "the connection closed")
