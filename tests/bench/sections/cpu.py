from collections.abc import Callable
from functools import partial
from statistics import mean

from ..contenders import get_task, side_by_side
from ..lab import SERVERS, Contender, Lab
from ..report import TIMES, Row, Section, Target, table, times
from ..script import Script
from ..stack import Sample, Stack

TURNS = 4


def short_task(stack: Stack) -> None:
    stack.peer.run(Script())


def measure(lab: Lab) -> Section:
    rows: list[Row] = []
    with side_by_side(lab) as stacks:
        jobs: list[tuple[str, int, float, dict[Contender, Callable[[], object]]]] = [
            ("GetTask", 50, 3.5, {who: get_task(who, stack) for who, stack in stacks.items()}),
            ("short task", 25, 5, {who: partial(short_task, stacks[who]) for who in SERVERS}),
        ]
        for job, per_turn, factor, actions in jobs:
            samples: dict[Contender, list[Sample]] = {who: [] for who in actions}
            for _ in range(TURNS):
                for who, action in actions.items():
                    samples[who] += stacks[who].warm(action, lab.repeats(per_turn))
            rows += [(job, who.value, len(it), *times(it)) for who, it in samples.items()]
            ours, python = (mean(it.cpu_ms for it in samples[who]) for who in SERVERS)
            what = f"warm CPU per {job}: less than Python"
            yield Target(what, python / ours, factor, "x", at_least=True)

    yield (
        "CPU time is summed over all functions. A short task is a blocking send that a model"
        " answers at once with 20 tokens. The Python server runs it inside the request, and has no"
        " rate limit, deduplication, conversation history or take-over."
    )
    yield table(["", "", "samples", *TIMES], rows)
