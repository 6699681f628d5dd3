from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import mean

from ..lab import USUAL_AWS_DELAY_MS, Contender, Lab, together
from ..peer import Peer
from ..report import Row, Section, Target, table
from ..script import Script, talking_for, ten_second_task
from ..stack import Sample, role, touched

SHORT_TARGET = 22


@dataclass
class Case:
    name: str
    send: Callable[[Peer, Script], object]
    short_target: int | None = None
    per_second_target: int = 2
    who: Contender = Contender.GATEWAY


CASES = [
    Case("blocking", Peer.run, SHORT_TARGET),
    Case("blocking, the peer names the context", Peer.run_in_new_context, SHORT_TARGET),
    Case("returnImmediately", Peer.start, SHORT_TARGET),
    Case("streamed", Peer.stream),
    Case("streamed as tokens", lambda peer, it: peer.as_tokens.stream(it), per_second_target=12),
    Case("blocking, a later turn", partial(Peer.run, contextId="c")),
    Case("blocking", Peer.run, who=Contender.PYTHON),
]


def count(lab: Lab, case: Case) -> tuple[float, float, float]:
    with lab.stack(case.who) as stack:

        def written(script: Script) -> float:
            return stack.measure(partial(case.send, stack.peer, script)).units("write")

        written(Script())
        short = mean(written(Script()) for _ in range(lab.repeats(10)))
        further = lab.size(20)
        one_second, longer = written(talking_for(1)), written(talking_for(1 + further))
        return short, one_second, (longer - one_second) / further


def itemised(sample: Sample) -> str:
    calls = Counter(
        (role(it), it["operation"], touched(it), it["writeUnits"], it["readUnits"])
        for it in sorted(sample.calls, key=lambda it: it["startUs"])
    )
    rows: list[Row] = [
        [function, operation, keys, n, n * written or "", n * read or ""]
        for (function, operation, keys, written, read), n in calls.items()
    ]
    rows.append(["total", "", "", len(sample.calls), sample.units("write"), sample.units("read")])
    return table(["function", "operation", "keys", "calls", "write units", "read units"], rows)


def measure(lab: Lab) -> Section:
    rows: list[Row] = []
    counts = together(partial(count, lab), CASES)
    for case, (short, one_second, each) in zip(CASES, counts, strict=True):
        rows.append([case.name, case.who.value, short, one_second, each])
        if case.short_target:
            yield Target(f"write units per short task: {case.name}", short, case.short_target)
        if case.who is Contender.GATEWAY:
            yield Target(f"write units per second: {case.name}", each, case.per_second_target)
    yield (
        "Write units, with indexes, rate limit and deduplication. Each task but the later turn is"
        " in a new context. The model writes 50 tokens a second."
    )
    yield table(["", "", "short task", "1 s task", "each further second"], rows)

    with lab.stack(aws_delay_ms=USUAL_AWS_DELAY_MS) as stack:
        stack.measure(partial(stack.peer.run, Script()))
        for name, script in [("short", Script()), ("10 s", ten_second_task())]:
            yield (
                f"The AWS calls of one {name} blocking task on warm instances, at"
                f" {USUAL_AWS_DELAY_MS} ms a call. Equal calls share a row, which sums their units."
            )
            yield itemised(stack.measure(partial(stack.peer.run, script)))
