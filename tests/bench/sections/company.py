"""What budgets and traces cost when they are on, and how usage and the audit grow."""

from contextlib import ExitStack
from functools import partial
from statistics import mean, median

from ..contenders import get_task
from ..hosted import Endpoint, site
from ..lab import USUAL_AWS_DELAY_MS, Contender, Lab
from ..report import Row, Section, table
from ..script import Script
from ..seed import copy_first
from ..stack import Sample, Stack
from ..waits import blocking_answer
from .trips import AWS_DELAY_MS, chain_of_send

TRACES = "traces"
SETTINGS: dict[str, dict[str, int]] = {
    "all off": {},
    "maxTasksPerDay": {"maxTasksPerDay": 10**9},
    "maxTokensPerDay": {"maxTokensPerDay": 10**15},
    TRACES: {},
}


def stacks(lab: Lab, running: ExitStack, delay: int) -> dict[str, Stack]:
    return {
        name: running.enter_context(
            lab.stack(aws_delay_ms=delay, config=lab.config | more, traced=name == TRACES)
        )
        for name, more in SETTINGS.items()
    }


def billed_ms(sample: Sample) -> float:
    return float(sum(it["endUs"] - it["startUs"] for it in sample.invocations)) / 1000


def functions(lab: Lab) -> Section:
    cold: dict[str, list[float]] = {name: [] for name in SETTINGS}
    tasks: dict[str, list[Sample]] = {name: [] for name in SETTINGS}
    with ExitStack() as running:
        contenders = stacks(lab, running, 0)
        reads = {name: get_task(Contender.GATEWAY, stack) for name, stack in contenders.items()}
        for _ in range(lab.repeats(60)):
            for name, stack in contenders.items():
                stack.recycle()
                cold[name].append(stack.measure(reads[name]).cold_ms)
    with ExitStack() as running:
        contenders = stacks(lab, running, USUAL_AWS_DELAY_MS)
        for _ in range(lab.repeats(40)):
            for name, stack in contenders.items():
                tasks[name] += stack.warm(partial(stack.peer.run, Script()), 1)
        peaks = {name: max(stack.peaks().values()) for name, stack in contenders.items()}
    with ExitStack() as running:
        trips = {
            name: median(
                len(chain_of_send(stack, partial(blocking_answer, stack.peer), "called"))
                for _ in range(7)
            )
            for name, stack in stacks(lab, running, AWS_DELAY_MS).items()
        }
    rows: list[Row] = [
        (
            name,
            median(cold[name]),
            median(it.wall_ms for it in own),
            median(map(billed_ms, own)),
            mean(it.cpu_ms for it in own),
            median(it.units("write") for it in own),
            median(it.units("read") for it in own),
            trips[name],
            peaks[name],
        )
        for name, own in tasks.items()
    ]
    yield (
        f"Short blocking tasks, in turns, at {USUAL_AWS_DELAY_MS} ms an AWS call. The receiver of"
        " traces is on loopback, without TLS, and answers at once."
    )
    times = ["cold GetTask, ms", "answer, ms", "invocations, ms", "CPU ms"]
    yield table(["", *times, "write units", "read units", "round trips", "peak MiB"], rows)


def rates(lab: Lab) -> Section:
    measured: dict[str, list[float]] = {name: [] for name in SETTINGS}
    with site(lab) as place:
        gateway = place.gateway()
        config, variables = place.config(), gateway.variables
        for _ in range(3):
            for name, more in SETTINGS.items():
                gateway.apply(config | more)
                traced = {"OTEL_EXPORTER_OTLP_ENDPOINT": lab.origin} if name == TRACES else {}
                gateway.variables = variables | traced
                with gateway.serve():
                    sends = Endpoint(gateway.endpoint, gateway.tokens["bench"]).sends
                    measured[name].append(sends(32, 1 if lab.quick else 4)["perSecond"])
    rows: list[Row] = [(name, median(each)) for name, each in measured.items()]
    yield table(["`serve`", "tasks a second"], rows)


def growth(lab: Lab) -> Section:
    commands = {
        "usage": ["usage"],
        "audit, first page": ["audit"],
        "audit, a filter that none matches": ["audit", "--kind", "cancel"],
    }
    sizes = [lab.size(2000), lab.size(20_000)]
    times: dict[str, list[float]] = {name: [] for name in commands}
    with lab.stack() as stack:
        stack.measure(partial(stack.peer.run, Script()))
        for numbers in [range(sizes[0]), range(*sizes)]:
            for prefix in ["usage/", "audit/"]:
                copy_first(stack, prefix, numbers)
            for name, command in commands.items():
                samples = stack.warm(partial(stack.gateway.cli, *command), 3)
                times[name].append(median(it.wall_ms for it in samples))
    rows: list[Row] = [(name, *each) for name, each in times.items()]
    yield table(["", *(f"{size:,} tallies or records, ms" for size in sizes)], rows)


def measure(lab: Lab) -> Section:
    for part in [functions, rates, growth]:
        yield from part(lab)
