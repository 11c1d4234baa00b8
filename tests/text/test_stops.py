import random

import pytest

from tokenmill.text.stops import StopStrings


def by_brute_force(text, stops, include_match, earliest_end):
    for end in range(earliest_end, len(text) + 1):
        for stop in stops:
            if text[:end].endswith(stop):
                return text[: end if include_match else end - len(stop)], stop
    return text, None


@pytest.mark.parametrize("include_match", [False, True])
def test_the_pieces_join_to_the_text_before_the_first_match(include_match):
    rng = random.Random(0)

    def word(shortest, longest):
        return "".join(rng.choices("abé", k=rng.randint(shortest, longest)))

    for _ in range(5000):
        stops = [word(1, 5) for _ in range(rng.randint(1, 3))]
        pieces, num_guarded = [word(0, 4) for _ in range(8)], rng.randint(0, 4)
        matcher, sent = StopStrings(stops, include_match=include_match), ""
        for index, piece in enumerate(pieces):
            sent += matcher.feed(piece, may_stop=index >= num_guarded)
            if matcher.match:
                break
        earliest_end = len("".join(pieces[:num_guarded])) + 1
        expected = by_brute_force("".join(pieces), stops, include_match, earliest_end)
        assert (sent + matcher.finish(), matcher.match) == expected
