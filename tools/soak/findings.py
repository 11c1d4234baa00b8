"""What happened in a soak, and what went wrong."""

from collections import Counter, defaultdict

CHECKS = {
    "endings": "every accepted request ended",
    "replies": "every reply was well formed, and had the right status",
    "answers": "the sampled answers equal a quiet server's",
    "returns": "every block, state slot and adapter slot returned",
    "pressure": "preemption, overload, aborts and cache hits all happened",
    "memory": "memory stayed flat",
    "threads": "threads stayed flat",
    "files": "open files stayed flat",
    "log": "the log holds nothing unexpected",
    "exit": "the server exited with 0 and left no process",
}
MAX_SHOWN, MAX_CHARACTERS = 3, 1500


class Findings:
    def __init__(self) -> None:
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by heading
        self.notes: list[str] = []
        self.faults: dict[str, list[str]] = {check: [] for check in CHECKS}
        self.made: set[str] = set()  # the checks that the run got as far as

    @property
    def has_passed(self) -> bool:
        return self.made == CHECKS.keys() and not any(self.faults.values())

    def fail(self, check: str, detail: str) -> None:
        if not self.faults[check]:
            print(f"A fault in {check}: {detail[:MAX_CHARACTERS]}", flush=True)
        self.faults[check].append(detail)

    def summary(self) -> str:
        lines = []
        for heading, counts in self.counts.items():
            lines.append(f"{heading}: " + ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items())))
        lines += [*self.notes, ""]
        for check, claim in CHECKS.items():
            faults = self.faults[check]
            verdict = "FAILED" if faults else "ok" if check in self.made else "not run"
            lines.append(f"{verdict:8}{check}: {f'{len(faults):,} against the rule that ' * bool(faults)}{claim}")
            lines += [f"{'':10}{fault[:MAX_CHARACTERS]}" for fault in faults[:MAX_SHOWN]]
        return "\n".join(lines)
