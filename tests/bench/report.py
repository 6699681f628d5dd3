"""Figures as Markdown."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import mean, median

from .stack import Sample

Row = Sequence[str | float]
TIMES = ["median ms", "p99 ms", "CPU ms"]


def figure(value: str | float) -> str:
    if isinstance(value, str):
        return value
    if abs(value) >= 100 or value == round(value):
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def p99(values: Sequence[float]) -> float:
    """By nearest rank, so the largest of fewer than 100 values."""
    return sorted(values)[math.ceil(len(values) * 0.99) - 1]


def times(samples: Sequence[Sample]) -> list[float]:
    """The cells under `TIMES`. CPU time is the mean, which is what adds up."""
    walls = [sample.wall_ms for sample in samples]
    return [median(walls), p99(walls), mean(sample.cpu_ms for sample in samples)]


def table(header: Sequence[str], rows: Iterable[Row]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(figure, line)) + " |" for line in lines)


@dataclass
class Target:
    what: str
    measured: float
    bound: float
    unit: str = ""
    at_least: bool = False

    def row(self) -> Row:
        met = self.measured >= self.bound if self.at_least else self.measured <= self.bound
        bound = f"at {'least' if self.at_least else 'most'} {figure(self.bound)}{self.unit}"
        return [self.what, figure(self.measured) + self.unit, bound, "met" if met else "**missed**"]


Section = Iterator[str | Target]


def verdicts(targets: Iterable[Target]) -> str:
    return table(["", "measured", "target", ""], (target.row() for target in targets))
