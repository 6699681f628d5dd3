import math
from collections.abc import Callable
from functools import partial
from statistics import median

from ..lab import USUAL_AWS_DELAY_MS, Contender, Lab, staggered, together
from ..peer import Peer
from ..report import Row, Section, Target, p99, table
from ..script import talking_for
from ..stack import Stack
from ..waits import Wait, blocking_answer, first_token, streamed_answer

Case = Callable[[Peer, float], Wait]
SAMPLES = 16
APART = 0.22
"""Seconds between sends. All of a series start before its instances' caches expire."""
SLOW_OVER_INSTANT = 1.25
# What the peer waits for, and the most ms that it may add to an instant model.
CASES: list[tuple[str, Case, int | None]] = [
    ("blocking answer", blocking_answer, 45),
    ("streamed answer", streamed_answer, None),
    ("first token", first_token, 45),
]


def series(stack: Stack, case: Case, waits: list[int], samples: int) -> dict[int, list[float]]:
    """The added ms for each of the model's waits. They take turns on the same warm instances."""
    stack.recycle()
    instances = sum(math.ceil(wait / (APART * len(waits))) + 2 for wait in waits)
    together(partial(case, stack.peer), [1] * instances)
    stack.settle()
    # A wait varies by a tenth, so that it does not fall in step with any timer of the gateway's.
    varied = [wait * (0.95 + turn / samples / 10) for turn in range(samples) for wait in waits]
    added = [it.added_ms for it in staggered(partial(case, stack.peer), varied, APART)]
    return {wait: added[place :: len(waits)] for place, wait in enumerate(waits)}


def later_tokens(peer: Peer, seconds: int) -> list[float]:
    script = talking_for(seconds)
    arrivals = peer.as_tokens.stream(script)
    return [(b - a) * 1000 for a, b in zip(script.stamps, arrivals, strict=True)][1:]


def row(what: str, who: Contender, delays: list[float]) -> Row:
    return [what, who.value, len(delays), median(delays), p99(delays)]


def rows_of(name: str, who: Contender, delays: dict[int, list[float]]) -> list[Row]:
    return [row(f"{name}, model takes {wait} s", who, it) for wait, it in delays.items()]


def measure(lab: Lab) -> Section:
    rows: list[Row] = []
    samples, slow = lab.repeats(SAMPLES), [1] if lab.quick else [1, 3, 10]
    with lab.stack(Contender.GATEWAY, USUAL_AWS_DELAY_MS) as stack:
        for name, case, bound in CASES:
            delays = series(stack, case, [0, *slow], samples)
            rows += rows_of(name, Contender.GATEWAY, delays)
            instant = median(delays[0])
            if bound:
                yield Target(f"delay, median: {name}, instant model", instant, bound, " ms")
            for wait in slow:
                what = f"delay against an instant model's: {name}, model takes {wait} s"
                yield Target(what, median(delays[wait]) / instant, SLOW_OVER_INSTANT, "x")
        later = later_tokens(stack.peer, lab.size(10))
        rows.append(row("later tokens", Contender.GATEWAY, later))
        yield Target("delay, p99: later tokens", p99(later), 150, " ms")
    with lab.stack(Contender.PYTHON, USUAL_AWS_DELAY_MS) as stack:
        delays = series(stack, blocking_answer, [0, 1], samples)
        rows += rows_of("blocking answer", Contender.PYTHON, delays)
    yield (
        f"What the peer waits beyond the model's own time, with {USUAL_AWS_DELAY_MS} ms added to"
        f" each AWS call. Sends start {APART} s apart, and instant and slow models take turns. A"
        " streamed answer comes whole, as it does by default. The Python server has no figures for"
        " streams, since Lambda's Python runtime cannot stream."
    )
    yield table(["", "", "samples", "median ms", "p99 ms"], rows)
