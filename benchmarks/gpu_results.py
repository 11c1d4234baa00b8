"""The figures that gpu.py has measured, and their tables. As a program, it prints the tables of a saved file."""

import json
import sys
from pathlib import Path

from gpu_rows import DEFAULT, ROW_MODELS, ROWS

KEY = ("model", "figure", "variant", "engine")


class Results:
    """A list of records. Each new one is printed, replaces its older self, and is saved at once if there is a path."""

    def __init__(self, path=None):
        self._path = path
        saved = json.loads(path.read_text()) if path and path.exists() else []
        self._records = {tuple(record[part] for part in KEY): record for record in saved}

    def find(self, model, figure, engine="tokenmill", variant=DEFAULT):
        return self._records.get((model.name, figure.name, variant.name, engine))

    def has(self, row, engine):
        return all(self.find(row.model, figure, engine, row.variant) for figure in row.workload.figures)

    def add(self, record):
        print(json.dumps(record), flush=True)
        self._records[tuple(record[part] for part in KEY)] = record
        if self._path:
            lines = ",\n".join(json.dumps(record) for _, record in sorted(self._records.items()))
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_suffix(".draft")
            draft.write_text(f"[\n{lines}\n]\n")
            draft.replace(self._path)

    def tables(self):
        against_peer, against_default = [], []
        for row in sorted(ROWS, key=lambda row: ROW_MODELS.index(row.model)):
            for figure in row.workload.figures:
                names = [row.model.title, f"{figure.title}, {figure.unit}"]
                ours = self.find(row.model, figure, variant=row.variant)
                if row.has_peer and ((peer := self.find(row.model, figure, "vllm")) or ours):
                    against_peer.append(names + _compared(ours, peer))
                elif row.variant is not DEFAULT and ours:
                    against_default.append([row.variant.title, *names, *_compared(ours, self.find(row.model, figure))])
        last = ["Ratio", "Share of the card's limit"]
        tables = [
            _markdown(["Model", "Workload", "Tokenmill", "vLLM", *last], against_peer),
            _markdown(["Setting", "Model", "Workload", "With it", "Without", *last], sorted(against_default)),
        ]
        return "\n\n".join(filter(None, tables))


def ratio(record, other):
    """None unless both were measured, and on the same kind of card."""
    return record["value"] / other["value"] if record and other and record["card"] == other["card"] else None


def _compared(ours, other):
    cells = [_number(record["value"]) if record else "" for record in (ours, other)]
    quotient, share = ratio(ours, other), ""
    if ours and ours["limit"]:
        share = f"{ours['limit'] / ours['value'] if ours['unit'] == 's' else ours['value'] / ours['limit']:.0%}"
    return [*cells, f"{quotient:.2f}" if quotient else "", share]


def _number(value):
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _markdown(header, rows):
    if not rows:
        return ""
    first, *rest = (f"| {' | '.join(cells)} |" for cells in [header, *rows])
    return "\n".join([first, "|---" * len(header) + "|", *rest])


if __name__ == "__main__":
    print(Results(Path(sys.argv[1])).tables())
