"""The special tokens that a tokenizer puts around a text or a pair, which truncation must leave in place."""

from dataclasses import dataclass

from tokenmill.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Frame:
    before: list[int]
    between: list[int]  # the two texts of a pair
    after: list[int]
    num_between_of_first: int | None = None  # how many of those have the first text's type; None: all tokens do

    @classmethod
    def of(cls, tokenizer: Tokenizer, *, pair: bool) -> "Frame":
        sample = tokenizer.pipeline.encode("a", "a" if pair else None)
        ids, owners = sample.ids, sample.sequence_ids
        first, second = ([at for at, owner in enumerate(owners) if owner == text] for text in (0, 1))
        if not first:
            return BARE
        if not second:
            return cls(ids[: first[0]], [], ids[first[-1] + 1 :])
        between = slice(first[-1] + 1, second[0])
        sends_types = "token_type_ids" in (tokenizer.settings.get("model_input_names") or ["token_type_ids"])
        num_of_first = sample.type_ids[between].count(0) if sends_types and sample.type_ids[second[0]] else None
        return cls(ids[: first[0]], ids[between], ids[second[-1] + 1 :], num_of_first)

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def cut(self, token_ids: list[int], length: int, side: str | None) -> list[int]:
        """Shortens a longer prompt to `length` tokens, which is more than the frame's."""
        if side == "left":
            kept = self.before if token_ids[: len(self.before)] == self.before else []
            return kept + token_ids[len(kept) - length :]
        kept = self.after if token_ids[len(token_ids) - len(self.after) :] == self.after else []
        return token_ids[: length - len(kept)] + kept

    def join(
        self, first: list[int], second: list[int], length: int | None, side: str | None
    ) -> tuple[list[int], int | None]:
        """A pair of at most `length` tokens, and where those of type 1 begin. The longer text is cut first."""
        if length is not None and len(first) + len(second) > (room := length - self.size):
            half = (room + (len(first) > len(second))) // 2
            num_first = min(len(first), max(half, room - len(second)))
            first, second = _part(first, num_first, side), _part(second, room - num_first, side)
        num_between = self.num_between_of_first
        second_start = None if num_between is None else len(self.before) + len(first) + num_between
        return [*self.before, *first, *self.between, *second, *self.after], second_start


BARE = Frame([], [], [])


def _part(token_ids: list[int], count: int, side: str | None) -> list[int]:
    return token_ids[len(token_ids) - count :] if side == "left" else token_ids[:count]
