"""A burst of sends to an agent that takes two at a time."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from harness.gateway import answer

from ..lab import Lab, together
from ..peer import Peer, message
from ..report import Row, Section, Target, table
from ..script import Script
from ..stack import Sample, role, touched

AWS_DELAY_MS = 20
RUNS_AT_ONCE = 2
SENDERS = ["ann"] * 4 + ["bob"] * 3 + ["cat"] * 2 + ["dan"]
"""Each one's peer."""
SLOW_MODEL = 0.5
"""Seconds. An instant model's runs would hardly overlap even without a limit."""
LONGEST_STALL = 150
"""Seconds, in which two sweeps have their chance."""
SAME_COST = 1.1
Shares = defaultdict[tuple[str, str], float]


@dataclass
class Send:
    sender: int
    script: Script
    task_id: str = ""
    made_at: float = 0
    answered_at: float = 0


def config(lab: Lab, count: int) -> dict[str, Any]:
    agent = lab.config["agents"]["openai"] | {"maxConcurrentRuns": RUNS_AT_ONCE}
    return {
        "rateLimitPerMinute": lab.config["rateLimitPerMinute"],
        "maxActiveTasks": max(1000, count),
        "agents": {"openai": agent},
        "peers": {name: {} for name in ["bench", *SENDERS]},
    }


def most_at_once(spans: Iterable[tuple[float, float]]) -> int:
    steps = sorted(step for start, end in spans for step in [(start, 1), (end, -1)])
    return max(itertools.accumulate(change for _, change in steps), default=0)


def overtakers(sends: list[Send]) -> int:
    """How many reached the model before a send that was answered before they were made."""
    count, first_answer = 0, math.inf
    for send in sorted(sends, key=lambda it: it.script.called_at, reverse=True):
        count += first_answer < send.made_at
        first_answer = min(first_answer, send.answered_at)
    return count


def burst(peers: list[Peer], sends: list[Send]) -> None:
    """Learns of progress from the model, since a poll would cost units and could wake a worker."""

    def send_all(sender: int) -> None:
        for send in sends[sender :: len(SENDERS)]:
            send.made_at = time.time()
            task = peers[sender].send(message(send.script.prompt), returnImmediately=True)
            send.task_id, send.answered_at = task["id"], time.time()

    together(send_all, range(len(SENDERS)))
    for send in sends:
        while not send.script.called.wait(1):
            latest = max(max(it.script.called_at, it.answered_at) for it in sends)
            if time.time() - latest > LONGEST_STALL:
                return


def is_complete(peers: list[Peer], send: Send) -> bool:
    task, script = peers[send.sender].call("GetTask", id=send.task_id), send.script
    return (
        task["status"]["state"] == "TASK_STATE_COMPLETED"
        and answer(task) == script.output
        and len(script.stamps) == script.tokens
    )


def units_by_call(sample: Sample, count: int) -> Shares:
    """A task's share of the calls and their units, by the kind of call."""
    units: Shares = defaultdict(float)
    for call in sample.calls:
        name = f"{role(call)}: {call['operation']}, {touched(call)}".rstrip(", ")
        units[name, "calls"] += 1 / count
        for kind in ["write", "read"]:
            units[name, f"{kind} units"] += call[f"{kind}Units"] / count
    return units


def run(lab: Lab, count: int, wait: float) -> tuple[dict[str, float], Shares]:
    sends = [Send(number % len(SENDERS), Script(wait=wait)) for number in range(count)]
    with lab.stack(aws_delay_ms=AWS_DELAY_MS, config=config(lab, count), as_deployed=True) as stack:
        peers = [replace(stack.peer, token=stack.gateway.tokens[name]) for name in SENDERS]
        sample = stack.measure(partial(burst, peers, sends))
        complete = together(
            lambda start: sum(is_complete(peers, it) for it in sends[start :: len(SENDERS)]),
            range(len(SENDERS)),
        )

    called = [it for it in sends if it.script.stamps]
    workers = [it for it in sample.invocations if role(it) == "worker"]
    start = min(it.made_at for it in sends)
    figures = {
        "tasks not completed": count - sum(complete),
        "out of their sender's order": sum(
            overtakers([it for it in called if it.sender == sender])
            for sender in range(len(SENDERS))
        ),
        "out of their peer's order": sum(
            overtakers([it for it in called if SENDERS[it.sender] == peer]) for peer in set(SENDERS)
        ),
        "most at the model at once": most_at_once(
            (it.script.called_at, it.script.stamps[-1]) for it in called
        ),
        "most workers alive at once": most_at_once((it["startUs"], it["endUs"]) for it in workers),
        "write units a task": sample.units("write") / count,
        "read units a task": sample.units("read") / count,
        "worker invocations a task": len(workers) / count,
        "most tasks waiting": most_at_once(
            (it.answered_at, max(it.answered_at, it.script.called_at)) for it in called
        ),
        "throttled calls": sum(call["throttled"] for call in sample.calls),
        "seconds until all are accepted": max(it.answered_at for it in sends) - start,
        "seconds in all": max(it["endUs"] for it in workers) / 1e6 - start,
    }
    return figures, units_by_call(sample, count)


def measure(lab: Lab) -> Section:
    full = lab.size(lab.sends)
    tenth = max(full // 10, 1)
    cases = [(tenth, 0), (full, 0), (min(tenth, 50), SLOW_MODEL)]
    (small, small_units), (large, large_units), (slow, _) = (run(lab, *it) for it in cases)
    yield (
        f"{len(SENDERS)} senders of {len(set(SENDERS))} peers send with returnImmediately, each"
        f" task in a new context, to an `openai` agent with `maxConcurrentRuns: {RUNS_AT_ONCE}`."
        f" An AWS call takes {AWS_DELAY_MS} ms, partitions have DynamoDB's limit, and instances"
        " start cold. Indexes, rate limit, deduplication and a sweep each minute are included."
    )
    header = [f"{count:,} sends" + (f", model takes {s} s" if s else "") for count, s in cases]
    yield table(["", *header], ([name, small[name], large[name], slow[name]] for name in large))

    yield "Per task, by the call and what it touches. A write that loses a race costs units too."
    kinds = ["calls", "write units", "read units"]
    rows: list[Row] = [
        [name, *(it[name, kind] or "" for kind in kinds for it in (small_units, large_units))]
        for name in sorted({name for name, _ in small_units | large_units})
    ]
    yield table(["", *(f"{kind}, {n:,} sends" for kind in kinds for n in (tenth, full))], rows)

    for name, bound in [
        ("tasks not completed", 0),
        ("out of their sender's order", 0),
        ("out of their peer's order", 0),
        ("most at the model at once", RUNS_AT_ONCE),
        ("most workers alive at once", 10),
    ]:
        yield Target(f"load: {name}", max(it[name] for it in (small, large, slow)), bound)
    # The first send of each sender collides with the others', which a small burst cannot spread.
    yield Target(f"load: write units a task, {full:,} sends", large["write units a task"], 45)
    for name in ["write units a task", "read units a task", "worker invocations a task"]:
        yield Target(
            f"load, ten times the queue: {name}", large[name] / small[name], SAME_COST, "x"
        )
