"""What a suite returns, and how it is printed."""

from dataclasses import dataclass, field
from statistics import geometric_mean


@dataclass
class Table:
    title: str
    unit: str
    rows: dict[str, dict[str, float]] = field(default_factory=dict)
    ours: str = "ours"
    rivals: list[str] = field(default_factory=list)  # "a | b" is the faster of the two in each row
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    by_row: bool = False  # whether each row shows its own ratios
    errors: dict[str, float] = field(default_factory=dict)  # of a row's ratios, where known

    def speedup(self, rival: str, label: str) -> float | None:
        """Of ours in one row, if both ran."""
        row = self.rows[label]
        theirs = [row[name] for name in rival.split(" | ") if name in row]
        return min(theirs) / row[self.ours] if theirs and self.ours in row else None

    def speedups(self, rival: str) -> list[float]:
        return [ratio for label in self.rows if (ratio := self.speedup(rival, label)) is not None]

    def _columns(self) -> dict[str, list[str]]:
        names = dict.fromkeys(name for row in self.rows.values() for name in row)
        columns = {name: [_number(row.get(name)) for row in self.rows.values()] for name in names}
        for rival in filter(self.speedups, self.rivals if self.by_row else []):
            ratios = (self.speedup(rival, label) for label in self.rows)
            heading = f"{'fastest rival' if ' | ' in rival else rival} / {self.ours}"
            columns[heading] = ["" if ratio is None else f"{ratio:.3f}x" for ratio in ratios]
        if self.errors:
            columns["standard error"] = [f"{self.errors[label]:.1%}" for label in self.rows]
        return columns

    def markdown(self) -> str:
        columns = self._columns()
        lines = [
            f"### {self.title}",
            "",
            f"| {' | '.join([self.unit, *columns])} |",
            f"| --- |{' ---: |' * len(columns)}",
            *(f"| {' | '.join(row)} |" for row in zip(self.rows, *columns.values(), strict=True)),
        ]
        remarks = [
            f"`{self.ours}` against {_rival_name(rival)}: **{geometric_mean(ratios):.3f}x** "
            f"(geometric mean; rows from {min(ratios):.2f}x to {max(ratios):.2f}x)"
            for rival in self.rivals
            if (ratios := self.speedups(rival))
        ]
        remarks += self.notes + [f"Not installed: {name}" for name in self.missing]
        return "\n".join([*lines, "", *(f"- {remark}" for remark in remarks), ""])


def _rival_name(rival: str) -> str:
    names = [f"`{name}`" for name in rival.split(" | ")]
    return names[0] if len(names) == 1 else f"the fastest of {', '.join(names)}"


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:.3g}"
