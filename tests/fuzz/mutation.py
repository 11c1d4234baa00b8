"""Small changes to a JSON value. Changing its bytes would mostly test the json module."""

import ast
import copy
import importlib.util
import math
from pathlib import Path

NUMBERS = [0, 1, -1, 2, 3, 15, 16, 17, 255, 4097, 2**20, 2**31 - 1, 2**31, 2**63, 2**64, 10**400]
NUMBERS += [0.0, 0.5, 1.0, 1.5, -0.5, 1e-320, 1e-9, 1e38, 1e308, math.inf, math.nan]
TEXTS = ["", " ", "\n", "\r", "\0", "\ud800", "é", "²", "\u2028", "🙂", "\\", '"', "(", "{", "[", "*", ".", "9" * 5000]
TEXTS += ["[" * 3000, "(" * 1200, "a{99999999999999999999}", r"\ud800", r"\UFFFFFFFF", "1e999"]
OTHERS = [None, True, False, [], {}, [[]], [{}], [None], {"": None}]
LONGEST_WORD = 40


class Mutator:
    def __init__(self, seeds, readers, mutate_bytes):
        """`mutate_bytes` is libFuzzer's, which knows what the code has compared its input with."""
        self._mutate_bytes = mutate_bytes
        self._parts = [part for values in seeds.values() for value in values for part in _parts(value)]
        self._entries = [entry for part in self._parts if isinstance(part, dict) for entry in part.items()]
        self._texts = [part for part in self._parts if isinstance(part, str) and part]
        self._words = sorted({word for reader in readers for word in _constants(reader)})

    def mutated(self, value, chance):
        """Of the same type as `value`."""
        for _ in range(chance.choice((1, 1, 1, 2, 3))):
            value = copy.deepcopy(value)
            containers = [part for part in _parts(value) if isinstance(part, dict | list)]
            if containers:
                self._edit(chance.choice(containers), chance)
            else:
                value = self._edited_text(value, chance)
        return value

    def _edit(self, container, chance):
        places = list(container) if isinstance(container, dict) else range(len(container))
        action = chance.choice(("add", "add", "remove", "replace", "nudge", "nudge")) if places else "add"
        if action == "add" and isinstance(container, list):
            container.insert(chance.randint(0, len(container)), self._any(chance))
        elif action == "add" and self._entries and chance.random() < 0.5:
            container.update([copy.deepcopy(chance.choice(self._entries))])
        elif action == "add":
            container[chance.choice(self._words if chance.random() < 0.9 else TEXTS)] = self._any(chance)
        elif action == "remove":
            del container[chance.choice(places)]
        else:
            place = chance.choice(places)
            container[place] = self._any(chance) if action == "replace" else self._nudged(container[place], chance)

    def _any(self, chance):
        return copy.deepcopy(chance.choice(chance.choice((NUMBERS, TEXTS, OTHERS, self._words, self._parts))))

    def _nudged(self, value, chance):
        if isinstance(value, bool):
            return not value
        if isinstance(value, int | float):
            return chance.choice((value + 1, value - 1, value * 2, -value, value // 2, chance.choice(NUMBERS)))
        return self._edited_text(value, chance) if isinstance(value, str) else [value]

    def _edited_text(self, text, chance):
        if chance.random() < 0.25:
            data = text.encode(errors="replace")
            return self._mutate_bytes(data, len(data) + LONGEST_WORD).decode(errors="replace")
        start, other = chance.randint(0, len(text)), chance.choice(self._texts)
        end = start + chance.choice((0, 0, 1, 3, 10, len(text)))
        piece = other[chance.randrange(len(other)) :][: chance.choice((1, 4, 20, 200))]
        repeated = text[start : start + 2] * chance.choice((2, 30, 1200))
        words = chance.choice(self._words), chance.choice(TEXTS), str(chance.choice(NUMBERS))
        return text[:start] + chance.choice(("", piece, piece, repeated, *words)) + text[end:]


def _parts(value):
    yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _parts(child)


def _constants(module):
    """Its short strings, and the names of its classes' fields."""
    origin = Path(importlib.util.find_spec(module).origin)
    for path in origin.parent.rglob("*.py") if origin.name == "__init__.py" else [origin]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                yield node.target.id
            elif isinstance(node, ast.Constant) and isinstance(text := node.value, str):
                yield from [text] if 0 < len(text) <= LONGEST_WORD and " " not in text else []
