"""Prints benchmark results as Markdown tables, and tracks missed performance targets."""

import sys
from collections.abc import Iterable, Sequence


class Report:
    def __init__(self) -> None:
        self._missed_targets: list[str] = []

    def print_table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = ("| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *rows))
        print(f"### {title}\n", *lines, sep="\n", end="\n\n", flush=True)

    def check_target(self, metric: str, target: str, is_met: bool) -> str:
        """Record whether `metric` meets `target`, and return the text for its table cell."""
        if not is_met:
            self._missed_targets.append(f"{metric}: {target}")
        return f"{target}: {'met' if is_met else '**missed**'}"

    def exit_if_targets_missed(self) -> None:
        """Exit with status 1 if any target was missed."""
        if self._missed_targets:
            sys.exit("Missed targets:\n  " + "\n  ".join(self._missed_targets))
