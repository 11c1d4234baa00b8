"""The public surface against its record, and the rules that tell a break from an addition."""

import pytest

from tools.surface import current, recorded
from tools.surface.promises import breaks


def test_the_surface_is_as_recorded():
    before, now = recorded(), current()
    if found := breaks(before, now):
        pytest.fail("\n".join(["This breaks what users were promised:", *found]), pytrace=False)
    if before != now:
        added = sorted({*now} - {*before})
        advice = "Nothing is broken. If all of this is to be promised for good, run `make surface`:"
        pytest.fail("\n".join([advice, *added]), pytrace=False)


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ("call (a, b=1)", "call (a, b=1, c=2, *args, d=None, **more)", None),
        ("call (a, /, *, b, c=1)", "call (x=0, b=2, *, c=1)", None),
        ("call (*, a=1, b=2)", "call (*, b=2, c=3, a=1)", None),
        ("call (a, b)", "call (a)", "b is gone"),
        ("call (a, b)", "call (a, c)", "b is gone"),
        ("call (a, /)", "call ()", "a is gone"),
        ("call (a, **more)", "call (a)", "more is gone"),
        ("call (a, b)", "call (b, a)", "a has moved"),
        ("call (a=1)", "call (b=0, a=1)", "a has moved"),
        ("call (a, b=1)", "call (a, *, b=1)", "b is now keyword-only"),
        ("call (a)", "call (a, /)", "a is now positional-only"),
        ("call (a)", "call (a, *, b)", "now requires b"),
        ("call (a=1)", "call (a)", "default of a"),
        ("call (a='x')", "call (a='y')", "default of a"),
        ("call ()", "call () | gives a coroutine", "`gives` was absent"),
        ("call ()", "", "`call` was ()"),
        ("has a", "has a b", None),
        ("labels a b", "labels a c", "b is gone"),
        ("takes a", "takes a b | default 1", None),
        ("takes a", "", None),
        ("takes a b", "takes a", "no longer takes b"),
        ("", "takes a", "takes only a"),
        ("requires a b", "requires a", None),
        ("", "requires a", "now requires a"),
        ("default 1", "default 2", "`default` was 1"),
        ("key not needed", "key needed", "`key` was not needed"),
    ],
)
def test_a_break_is_told_from_an_addition(before, after, complaint):
    found = breaks(*([f"thing | {clauses}" if clauses else "thing"] for clauses in (before, after)))
    assert found == [] if complaint is None else complaint in found[0]


def test_a_line_may_come_but_not_go():
    assert breaks(["flag --a"], ["flag --a", "flag --b"]) == []
    assert breaks(["flag --a", "flag --b"], ["flag --a"]) == ["flag --b: it is gone"]
