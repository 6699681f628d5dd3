from collections.abc import Callable
from functools import partial
from statistics import mean

from ..lab import Contender, Lab, together
from ..peer import Peer
from ..report import Row, Section, Target, table
from ..script import Script, talking_for

Send = Callable[[Peer, Script], object]


def in_context(peer: Peer, script: Script) -> None:
    peer.run(script, contextId="c")


# The contender, how it is asked, and the target for each further second.
CASES: list[tuple[Contender, str, Send, int]] = [
    (Contender.GATEWAY, "blocking", Peer.run, 2),
    (Contender.GATEWAY, "blocking, named context", in_context, 2),
    (Contender.GATEWAY, "returnImmediately", Peer.start, 2),
    (Contender.GATEWAY, "streamed", Peer.stream, 12),
    (Contender.PYTHON, "blocking", Peer.run, 2),
]


def count(lab: Lab, case: tuple[Contender, str, Send, int]) -> tuple[float, float, float]:
    who, _, send, _ = case
    with lab.stack(who) as stack:

        def written(script: Script) -> float:
            return stack.measure(partial(send, stack.peer, script)).units("write")

        written(Script())
        short = mean(written(Script()) for _ in range(lab.repeats(10)))
        further = lab.size(20)
        one_second, longer = written(talking_for(1)), written(talking_for(1 + further))
        return short, one_second, (longer - one_second) / further


def measure(lab: Lab) -> Section:
    rows: list[Row] = []
    counts = together(partial(count, lab), CASES)
    for (who, name, _, bound), (short, one_second, each) in zip(CASES, counts, strict=True):
        rows.append([name, who.value, short, one_second, each])
        if who is Contender.GATEWAY:
            yield Target(f"write units per short task: {name}", short, 30)
            yield Target(f"write units per second: {name}", each, bound)
    yield "Indexes, rate limit and deduplication included. The model writes 50 tokens a second."
    yield table(["", "", "short task", "1 s task", "each further second"], rows)
