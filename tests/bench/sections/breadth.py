"""Small inputs through everything that a peer or an operator can call."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from .. import loads
from ..agents import BACKENDS
from ..console import console
from ..lab import Lab
from ..peer import Binding, Peer, expect_state
from ..report import TIMES, Row, Section, figure, table, times
from ..script import Script
from ..stack import Sample

Action = Callable[[], object]


def subscribe(peer: Peer, task: str, script: Script) -> None:
    for _ in peer.events("SubscribeToTask", id=task):
        script.release.set()


def each_operation(lab: Lab, peer: Peer) -> Iterator[tuple[str, Action]]:
    """What runs between two yields prepares the next action, and is not timed."""
    yield "SendMessage", partial(peer.run, Script())
    yield "SendMessage, returnImmediately, until the agent is called", partial(peer.start, Script())
    for delivery, reader in [("", peer), (" as tokens", peer.as_tokens)]:
        yield f"SendStreamingMessage{delivery}", partial(reader.stream, Script())
        task = peer.start(script := Script(held=True))
        follow = partial(subscribe, reader, task, script)
        yield f"SubscribeToTask{delivery}, until the task ends", follow
    yield "GetTask", partial(peer.call, "GetTask", id=task)
    if peer.binding is not Binding.V03:
        yield "ListTasks, 50 a page", partial(peer.call, "ListTasks")

    hook = {"taskId": task, "id": "h"}
    for method, params in [
        ("CreateTaskPushNotificationConfig", hook | {"url": f"{lab.origin}/hook"}),
        ("GetTaskPushNotificationConfig", hook),
        ("ListTaskPushNotificationConfigs", {"taskId": task}),
        ("DeleteTaskPushNotificationConfig", hook),
        ("GetExtendedAgentCard", {}),
    ]:
        yield method, partial(peer.call, method, **params)

    running = peer.start(script := Script(held=True))
    yield (
        "CancelTask, running",
        lambda: expect_state(peer.call("CancelTask", id=running), "canceled"),
    )
    script.release.set()


def operations(lab: Lab) -> Section:
    rounds = lab.repeats(10)
    samples: dict[str, dict[Binding, list[Sample]]] = {}
    with lab.stack() as stack:
        for _ in range(lab.size(50)):
            stack.peer.run(Script())
        for _ in range(rounds):
            for binding in Binding:
                for name, action in each_operation(lab, replace(stack.peer, binding=binding)):
                    sample = stack.measure(action)
                    samples.setdefault(name, {}).setdefault(binding, []).append(sample)
        card = stack.warm(stack.card, rounds)

    def cell(taken: list[Sample] | None) -> str:
        return " / ".join(map(figure, times(taken))) if taken else ""

    yield f"Median / p99 / CPU time in ms, of {rounds} calls each. A2A 0.3 has no list."
    rows = [[name, *(cell(it.get(binding)) for binding in Binding)] for name, it in samples.items()]
    rows.append(["the public card", "", "", cell(card)])
    yield table(["", *(binding.value for binding in Binding)], rows)


def large_output(backend: str, chunks: int) -> Script:
    if backend == "lambda":
        # A function's reply may be 6 MB, so the limit on a task's output is the one that it meets.
        return loads.one_piece(loads.OUTPUT_BYTES * chunks // loads.CHUNKS)
    return loads.output_in(chunks)


def backends(lab: Lab) -> Section:
    rounds, chunks = lab.repeats(10), lab.size(loads.CHUNKS)
    rows: list[Row] = []
    with lab.stack() as stack:
        for backend in BACKENDS:
            peer = replace(stack.peer, agent=backend)
            stack.recycle()
            short = stack.warm(partial(peer.run, Script()), rounds)
            tenth, whole = (
                stack.measure(partial(peer.run, large_output(backend, size)))
                for size in (chunks // 10, chunks)
            )
            large = [tenth.wall_ms, tenth.cpu_ms, whole.wall_ms, whole.cpu_ms]
            rows.append([backend, *times(short), *large, stack.peaks()["worker"]])
    yield (
        f"Blocking sends to mocks that answer at once: {rounds} short tasks, then two large outputs"
        " in chunks of 41 bytes. CrewAI is polled, and answers in one piece. So does the"
        " `lambda` agent, a Python function whose own CPU time and memory are left out."
    )
    sizes = [cell for n in (chunks // 10, chunks) for cell in (f"{n:,} chunks: ms", "CPU ms")]
    yield table(["", *TIMES, *sizes, "worker MiB"], rows)


def operator(lab: Lab) -> Section:
    rounds = lab.repeats(10)
    with lab.stack() as stack, console(stack) as get:
        task = [stack.peer.run(Script()) for _ in range(lab.size(50))][-1]["id"]
        stack.settle()
        actions: dict[str, Action] = {"apply, unchanged": partial(stack.gateway.apply, lab.config)}
        for command in [
            "tasks list",
            "tasks show ID",
            "peer list",
            "approvals list",
            "usage",
            "audit",
        ]:
            actions[command] = partial(stack.gateway.cli, *command.replace("ID", task).split())
        for path in ["overview", "tasks", "tasks/ID", "approvals", "usage", "audit"]:
            actions[f"console: {path}"] = partial(get, path.replace("ID", task))
        rows: list[Row] = [[name, *times(stack.warm(it, rounds))] for name, it in actions.items()]
    yield (
        f"{rounds} calls each. A command's time includes starting its process, and that of `apply`"
        " its probe of the worker."
    )
    yield table(["", *TIMES], rows)
