from collections.abc import Callable, Iterable
from functools import partial
from statistics import median
from typing import Any

from ..contenders import get_task
from ..lab import SERVERS, Contender, Lab
from ..report import Row, Section, Target, table
from ..script import Script
from ..stack import Stack

# Long enough that calls made together always overlap.
AWS_DELAY_MS = 25


def longest_chain(calls: Iterable[Any]) -> list[str]:
    chain, free_from = [], 0
    for call in sorted(calls, key=lambda call: call["endUs"]):
        if call["startUs"] >= free_from:
            chain.append(call["operation"])
            free_from = call["endUs"]
    return chain


def chain_of_read(stack: Stack, read: Callable[[], object]) -> list[str]:
    return longest_chain(stack.measure(read).calls)


def chain_to_backend(stack: Stack, send: Callable[[Script], object]) -> list[str]:
    """Ingress's calls up to waking the worker, then the worker's. Ingress's polls run beside."""
    script = Script()
    calls = stack.measure(partial(send, script)).calls
    calls = [call for call in calls if call["startUs"] < script.called_at * 1e6]
    woken = min((it["startUs"] for it in calls if it["operation"] == "Invoke"), default=1e99)
    ingress = [it for it in calls if it["function"].endswith("ingress") and it["startUs"] <= woken]
    worker = [it for it in calls if it["function"].endswith("worker")]
    return longest_chain(ingress) + longest_chain(worker)


def measure(lab: Lab) -> Section:
    rows: list[Row] = []
    for who in SERVERS:
        with lab.stack(who, AWS_DELAY_MS) as stack:
            peer, sent = stack.peer, partial(chain_to_backend, stack)
            cases = [
                ("warm GetTask", 1, partial(chain_of_read, stack, get_task(who, stack))),
                ("send to backend", 4, partial(sent, peer.run)),
                (
                    "send to backend, named context",
                    4,
                    partial(sent, partial(peer.run, contextId="c")),
                ),
            ]
            if who is Contender.GATEWAY:
                cases.append(("streamed send to backend", 4, partial(sent, peer.stream)))
            for name, bound, case in cases:
                chains = sorted((case() for _ in range(lab.repeats(5) | 1)), key=len)
                usual = chains[len(chains) // 2]
                rows.append([name, who.value, len(usual), len(chains[-1]), ", ".join(usual)])
                if who is Contender.GATEWAY:
                    yield Target(f"round trips: {name}", median(map(len, chains)), bound)
    yield "The longest chain of AWS calls that do not overlap. A cache that expires adds to it."
    yield table(["", "", "median", "most", "the median chain"], rows)
