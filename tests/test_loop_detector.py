import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyharness import LoopDetector
from pyharness.errors import UsageError

N = range(60)


def first_alarm(calls, **options):
    """How many calls ran, and the loop that stopped the next; or None."""
    detector = LoopDetector(**options)
    for done, (tool, arguments, result) in enumerate(calls):
        if loop := detector.check(tool, arguments):
            return done, loop
        detector.record(tool, arguments, result)
    return None


def laps(names, count=30):
    return [(name, {}, "same") for name in names] * count


def same_call(first, second):
    detector = LoopDetector(stale=1)
    detector.record("t", first, "r")
    detector.record("t", first, "r")
    return detector.check("t", second) is not None


def test_a_repeat_is_stopped_at_its_sixth_call():
    done, loop = first_alarm(laps(["search"]))
    assert (done, loop.kind, loop.cycle, loop.period) == (5, "repeat", ("search",), 1)
    assert "search" in loop.message
    assert loop.suggestion


@pytest.mark.parametrize("names", ["ab", "abc", "aab", "abac", [f"t{i}" for i in range(500)]])
def test_a_cycle_is_reported_with_its_period(names):
    done, loop = first_alarm(laps(names))
    assert done <= len(names) + 4
    assert (loop.kind, loop.period, sorted(loop.cycle)) == ("cycle", len(names), sorted(names))
    assert " -> ".join(loop.cycle[:8]) in loop.message
    assert len(loop.message) < 200


def test_known_calls_in_no_order_are_a_loop():
    assert first_alarm([(name, {}, "same") for name in random.Random(1).choices("abcd", k=25)])


def test_a_new_call_may_leave_a_loop_and_checking_changes_nothing():
    detector = LoopDetector()
    for call in laps("a", 5):
        detector.record(*call)
    assert detector.check("a", {}) == detector.check("a", {}) is not None
    assert detector.check("a", {"page": 2}) is None
    assert detector.fresh().check("a", {}) is None


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (lambda i: {"q": f"red shoes {i}"}, "Error: not found"),
        (lambda i: {"path": f"conf/app{i}.yml"}, "No such file"),
        (lambda i: {"field": "abcdefghij"[i]}, "Unknown field"),
        (lambda i: {"amount": i}, {"error": "the total does not add up"}),
        (lambda i: {"id": i}, "Error: permission denied"),
    ],
)
def test_changing_arguments_that_meet_one_error_are_drift(arguments, error):
    done, loop = first_alarm([("try", arguments(i), error) for i in range(10)])
    assert (done, loop.kind, loop.cycle) == (6, "drift", ("try",))


def test_looking_at_the_same_thing_between_attempts_does_not_hide_drift():
    calls = [c for i in N for c in (("pay", {"amount": i}, "Error: wrong total"), ("basket", {}, "3 items"))]
    assert first_alarm(calls)[1].kind == "drift"


@pytest.mark.parametrize(("result", "error", "alarm"), [("nope", True, True), ("Error: x", False, False)])
def test_the_error_flag_overrules_the_text(result, error, alarm):
    detector = LoopDetector()
    for i in range(6):
        detector.record("t", {"n": i}, result, error=error)
    assert bool(detector.check("t", {"n": 6})) is alarm
    assert detector.check("other", {}) is None


@pytest.mark.parametrize("number", [lambda i: random.Random(i).randrange(10**5), lambda i: 300 + i])
def test_sending_one_text_again_and_again_is_a_loop_although_each_copy_gets_a_new_id(number):
    done, loop = first_alarm([("send", {"text": "Your notes"}, {"id": number(i)}) for i in N])
    assert (done, loop.kind) == (14, "repeat")


LEGITIMATE = {
    "pagination": [("list", {"page": i}, f"rows {i}") for i in N],
    "a hidden cursor": [("next_page", {}, f"rows {i}") for i in N],
    "pages of numbers": [("next_page", {}, random.Random(i).sample(range(99), 9)) for i in N],
    "many ids": [("get", {"id": i}, f"item {i}") for i in N],
    "ids not found": [("get", {"id": i}, "Error: not found") for i in N],
    "codes not found": [("get", {"order": f"A-{i}", "full": True}, "Error: no such order") for i in N],
    "named ids not found": [("get", {"user_id": "x" * i}, {"error": "Unknown user"}) for i in N],
    "long ids": [("delete", {"id": 10**25 + i}, "ok") for i in N],
    "bulk writes": [("attach", {"file": f"a b {i}"}, {"error": None, "ok": True}) for i in N],
    "edit and retest": [c for i in N for c in (("edit", {"text": i}, "ok"), ("test", {}, "Error: 1 failed"))],
    "progress": [c for i in N for c in (("status", {}, f"{i}%, {i * 7 % 5} s left"), ("sleep", {}, ""))],
    "a changing page": [("snapshot", {}, "word " * i) for i in N],
    "ten readings": [c for i in range(10) for c in (("speed", {}, i * 7 % 11), ("sleep", {}, ""))],
    "a passing fault": [("get", {}, "Error: 503")] * 3 + [("get", {}, "ok")],
}


@pytest.mark.parametrize("name", LEGITIMATE)
def test_legitimate_work_raises_no_alarm(name):
    assert first_alarm(LEGITIMATE[name]) is None


def test_a_polling_tool_may_wait_but_excuses_no_other_loop():
    assert first_alarm(laps(["status", "sleep"]), polling={"status"}) is None
    assert first_alarm(laps(["status"]) + laps(["search"]), polling=["status"])[1].cycle == ("search",)
    fresh = LoopDetector(polling=["status"]).fresh()
    for call in laps(["status"]):
        fresh.record(*call)
    assert fresh.check("status", {}) is None


def test_an_allowed_cycle_may_start_anywhere_and_excuses_no_other():
    assert first_alarm(laps("z", 1) + laps("bca") + laps("z", 1), allow=["a b c".split()]) is None  # noqa: SIM905
    assert first_alarm(laps("a"), allow=[("a", "b", "c")])
    assert first_alarm(laps("acb"), allow=[("a", "b", "c")])


def test_callers_that_call_each_other_are_stopped_after_two_laps():
    check = LoopDetector().check_chain
    assert check(["root", "a", "b", "a", "b"]) is None
    assert check(["root", "a", "b", "a", "b", "a"]).cycle == ("a", "b")
    assert check(list("abcabca")).period == 3
    assert check(["split"] * 9) is check([]) is None
    assert LoopDetector(allow=[("b", "a")]).check_chain(list("ababa")) is None


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None)
@given(JSON, JSON)
def test_calls_are_the_same_exactly_when_their_json_is(a, b):
    respelled = json.dumps({"x": a}, sort_keys=True, indent=1, ensure_ascii=False)
    assert same_call({"x": a}, respelled)
    assert same_call({"x": a}, respelled.encode())
    assert same_call([a], [b]) == (json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True))


def test_swapped_values_are_different_calls():
    assert not same_call({"from": "a", "to": "b"}, {"from": "b", "to": "a"})
    assert not same_call([1, 2], [2, 1])
    assert not same_call({"x": 1}, {"x": "1"})


@pytest.mark.parametrize(
    "odd", [b"\xff", '{"a":"\\', '{"a" 1}', "[" * 100_000, "\ud83d", b"", {"at": range(3)}], ids=lambda _: ""
)
def test_what_is_not_json_is_compared_as_text(odd):
    assert first_alarm([("t", odd, odd)] * 6)[0] == 5
    assert not same_call(odd, "other")


@pytest.mark.parametrize(
    "options",
    [{"polling": "status"}, {"polling": [len]}, {"allow": ["a", "b"]}, {"allow": [[]]}, {"stale": 0}],
)
def test_settings_that_cannot_work_are_refused(options):
    with pytest.raises(UsageError):
        LoopDetector(**options)
