import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from statistics import median
from typing import Any

from ..contenders import get_task
from ..lab import SERVERS, Contender, Lab
from ..report import Row, Section, Target, table
from ..stack import Stack, role
from ..waits import Wait, blocking_answer, first_token, streamed_answer

# Long enough that calls made together always overlap.
AWS_DELAY_MS = 25
Chain = Callable[[], list[str]]


def longest_chain(calls: Iterable[Any]) -> list[str]:
    chain, free_from = [], 0
    for call in sorted(calls, key=lambda call: call["endUs"]):
        if call["startUs"] >= free_from:
            chain.append(call["operation"])
            free_from = call["endUs"]
    return chain


def chain_of_read(stack: Stack, read: Callable[[], object]) -> list[str]:
    return longest_chain(stack.measure(read).calls)


def chain_of_send(stack: Stack, send: Callable[[], Wait], until: str) -> list[str]:
    """Ingress's calls up to starting the worker, then the worker's.

    `until` names the moment of the `Wait` by which a call must have ended.
    """
    waits: list[Wait] = []
    calls = stack.measure(lambda: waits.append(send())).calls
    calls = [it for it in calls if it["endUs"] <= getattr(waits[0], until) * 1e6]
    ingress = [it for it in calls if role(it) == "ingress"]
    started = min((it["startUs"] for it in ingress if it["service"] == "lambda"), default=math.inf)
    before = longest_chain(it for it in ingress if it["startUs"] <= started)
    return before + longest_chain(it for it in calls if role(it) == "worker")


def cases(who: Contender, stack: Stack) -> Iterator[tuple[str, int | None, Chain]]:
    """Each one's name, its target, and what finds its chain."""
    yield "warm GetTask", 1, partial(chain_of_read, stack, get_task(who, stack))
    sends: list[tuple[str, int | None, Callable[..., Wait], str]] = [
        ("send to backend", 4, blocking_answer, "called"),
        ("send to blocking answer", None, blocking_answer, "arrived"),
    ]
    if who is Contender.GATEWAY:
        sends += [
            ("streamed send to backend", 4, streamed_answer, "called"),
            ("send to first token", 5, first_token, "arrived"),
        ]
    for name, bound, send, until in sends:
        for turn, fields in [("new context", {}), ("later turn", {"contextId": "c"})]:
            action = partial(send, stack.peer, **fields)
            yield f"{name}, {turn}", bound, partial(chain_of_send, stack, action, until)


def measure(lab: Lab) -> Section:
    rows: list[Row] = []
    for who in SERVERS:
        with lab.stack(who, AWS_DELAY_MS) as stack:
            for name, bound, case in cases(who, stack):
                # This opens the connections, and is a named context's first turn.
                case()
                chains = sorted((case() for _ in range(lab.repeats(5) | 1)), key=len)
                usual = chains[len(chains) // 2]
                rows.append([name, who.value, len(usual), len(chains[-1]), ", ".join(usual)])
                if who is Contender.GATEWAY and bound:
                    yield Target(f"round trips: {name}", median(map(len, chains)), bound)
    yield (
        "The longest chain of AWS calls that do not overlap: ingress's until it starts the worker,"
        " then the worker's. A cache that expires adds to it."
    )
    yield table(["", "", "median", "most", "the median chain"], rows)
