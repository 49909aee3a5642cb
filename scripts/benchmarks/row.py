"""One line of the benchmark's table."""

from typing import NamedTuple


class Row(NamedTuple):
    """`at_most` and `at_least` bound value / baseline, or the value itself when there is no baseline."""

    work: str
    value: float
    unit: str
    baseline: float | None = None
    baseline_name: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def figure(self):
        return self.value if self.baseline is None else self.value / self.baseline

    @property
    def met(self):
        return (self.at_most is None or self.figure <= self.at_most) and self.figure >= (self.at_least or 0)

    def __str__(self):
        suffix = "" if self.baseline is None else "×"
        line = f"{self.work}: {number(self.value)} {self.unit}"
        if self.baseline is not None:
            line += f" = {self.figure:.2f}× {self.baseline_name} ({number(self.baseline)} {self.unit})"
        for sign, bound in (("≤", self.at_most), ("≥", self.at_least)):
            if bound is not None:
                line += f"  [target {sign} {bound:g}{suffix}: {'met' if self.met else 'MISSED'}]"
        return line


def number(value):
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
