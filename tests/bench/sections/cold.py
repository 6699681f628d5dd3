from statistics import mean, median

from ..contenders import get_task, side_by_side
from ..lab import Contender, Lab
from ..report import TIMES, Section, Target, p99, table


def measure(lab: Lab) -> Section:
    rounds = lab.repeats(60)
    walls: dict[Contender, list[float]] = {who: [] for who in Contender}
    cpus: dict[Contender, list[float]] = {who: [] for who in Contender}
    with side_by_side(lab) as stacks:
        requests = {who: get_task(who, stack) for who, stack in stacks.items()}
        for _ in range(rounds):
            for who, stack in stacks.items():
                stack.recycle()
                sample = stack.measure(requests[who])
                walls[who].append(sample.cold_ms)
                cpus[who].append(sample.cpu_ms)

    yield (
        f"From starting the process to the end of its first authenticated GetTask, {rounds} times"
        " each, in turns. The floor makes one GetItem and checks no token."
    )
    rows = [(who.value, median(walls[who]), p99(walls[who]), mean(cpus[who])) for who in Contender]
    yield table(["", *TIMES], rows)
    ours, python, floor = (median(walls[who]) for who in Contender)
    yield Target("cold start: faster than Python", python / ours, 30, "x", at_least=True)
    yield Target("cold start: against the floor", ours / floor, 1.5, "x")
