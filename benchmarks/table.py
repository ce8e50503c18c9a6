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

    def speedups(self, rival: str) -> list[float]:
        """Of ours, in each row where the rival ran."""
        times = (
            ([row[name] for name in rival.split(" | ") if name in row], row[self.ours])
            for row in self.rows.values()
        )
        return [min(theirs) / ours for theirs, ours in times if theirs]

    def markdown(self) -> str:
        columns = list(dict.fromkeys(name for row in self.rows.values() for name in row))
        lines = [
            f"### {self.title}",
            "",
            f"| {self.unit} | {' | '.join(columns)} |",
            f"| --- |{' ---: |' * len(columns)}",
        ]
        for label, row in self.rows.items():
            lines.append(f"| {label} | {' | '.join(_number(row.get(name)) for name in columns)} |")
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
