"""Large inputs at a tenth of their size and at their whole size."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import median

from .. import loads
from ..console import console
from ..lab import Lab, together
from ..peer import Binding, Peer
from ..report import Row, Section, Target, figure, table
from ..script import Script
from ..seed import Cloner
from ..stack import Stack, peak_mib

Steps = Iterator[tuple[str, int, Callable[[], object]]]
"""Each action's name, and how often to run it. What runs between two yields is not timed."""


def requests(lab: Lab, stack: Stack, size: int) -> Steps:
    for binding in Binding:
        peer = replace(stack.peer, binding=binding)
        yield f"bytes of text, {binding.value}", 3, partial(loads.text_request, peer, size)
    yield "bytes of file, echoed", 3, partial(loads.file_request, stack.peer, size)
    yield "bytes of JSON numbers", 3, partial(loads.data_request, stack.peer, size)


def outputs(lab: Lab, stack: Stack, chunks: int) -> Steps:
    task = stack.peer.run(loads.output_in(chunks))["id"]
    for binding in Binding:
        peer = replace(stack.peer, binding=binding)
        yield f"chunks, streamed, {binding.value}", 1, partial(peer.stream, loads.output_in(chunks))
        as_tokens = partial(peer.as_tokens.stream, loads.output_in(chunks))
        yield f"chunks, streamed as tokens, {binding.value}", 1, as_tokens
        yield f"chunks, GetTask, {binding.value}", 3, partial(peer.call, "GetTask", id=task)
    yield "chunks, `tasks show`", 3, partial(stack.gateway.cli, "tasks", "show", task)


def turns(lab: Lab, stack: Stack, count: int) -> Steps:
    yield "turns in one context", 1, partial(loads.conversation, stack.peer, count)


def tasks(lab: Lab, stack: Stack, count: int) -> Steps:
    peer, cloner = stack.peer, Cloner(stack)
    cloner.fill_to(count)
    first = peer.call("ListTasks")
    if first["totalSize"] != count:
        raise RuntimeError(f"listed {first['totalSize']} of {count} tasks")
    for name, params in [
        ("first page", {}),
        ("second page", {"pageToken": first["nextPageToken"]}),
        ("a filter that none matches", {"status": "TASK_STATE_WORKING"}),
    ]:
        yield f"tasks, ListTasks, {name}", 3, partial(peer.call, "ListTasks", **params)
    yield "tasks, GetTask", 5, partial(peer.call, "GetTask", id=cloner.task_id)
    yield "tasks, `tasks list`", 3, partial(stack.gateway.cli, "tasks", "list")
    with console(stack) as get:
        yield "tasks, console list", 3, partial(get, "tasks")
    yield "tasks, one more", 5, partial(peer.run, Script())


def peers(lab: Lab, stack: Stack, count: int) -> Steps:
    gateway = stack.gateway
    config = lab.config | {"peers": lab.config["peers"] | {f"p{n}": {} for n in range(count)}}
    yield "peers, `apply`", 1, partial(gateway.apply, config)
    yield "peers, `apply` unchanged", 1, partial(gateway.apply, config)
    yield "peers, `peer list`", 1, partial(gateway.cli, "peer", "list")
    yield "peers, `tasks list`", 1, partial(gateway.cli, "tasks", "list")
    with console(stack) as get:
        yield "peers, console overview", 1, partial(get, "overview")

    def each_calls() -> None:
        for number in range(count):
            replace(stack.peer, token=gateway.tokens[f"p{number}"]).call("GetExtendedAgentCard")

    yield "peers, a first call by each", 1, each_calls


def streams(lab: Lab, stack: Stack, count: int) -> Steps:
    def all_open(peer: Peer) -> None:
        scripts = [Script(tokens=20, gap=0.1, held=True) for _ in range(count)]

        def release_when_all_run() -> None:
            for script in scripts:
                script.called.wait(60)
            for script in scripts:
                script.release.set()

        jobs: list[Callable[[], object]] = [partial(peer.stream, script) for script in scripts]
        together(lambda job: job(), [*jobs, release_when_all_run])

    for name, peer in [("streams", stack.peer), ("token streams", stack.peer.as_tokens)]:
        yield f"open {name} of 2 s, cold starts included", 1, partial(all_open, peer)


LOADS: list[tuple[Callable[[Lab, Stack, int], Steps], int]] = [
    (requests, loads.REQUEST_BYTES),
    (outputs, loads.CHUNKS),
    (turns, 200),
    (tasks, 50_000),
    (peers, 1000),
    (streams, 100),
]
MEASURES = ["ms", "CPU ms", "peak MiB", "read units", "write units"]


def run(lab: Lab, load: Callable[[Lab, Stack, int], Steps], size: int) -> dict[str, list[float]]:
    """Each step's `MEASURES`."""
    found = {}
    with lab.stack() as stack:
        for name, repeats, action in load(lab, stack, size):
            stack.recycle()
            samples = [stack.measure(action) for _ in range(repeats)]
            found[name] = [
                median(it.wall_ms for it in samples),
                median(it.cpu_ms for it in samples),
                max([0, *stack.peaks().values(), *map(peak_mib, stack.also_metered)]),
                median(it.units("read") for it in samples),
                median(it.units("write") for it in samples),
            ]
    return found


def measure(lab: Lab) -> Section:
    rows: list[Row] = []
    ratios: dict[str, list[tuple[float, str]]] = {measure: [] for measure in MEASURES}
    for load, full in LOADS:
        size = lab.size(full)
        tenth, whole = run(lab, load, size // 10), run(lab, load, size)
        for name in whole:
            cells = []
            for what, small, large in zip(MEASURES, tenth[name], whole[name], strict=True):
                cells.append(f"{figure(small)} → {figure(large)}" if large else "")
                ratios[what] += [(large / small, name)] if small else []
            rows.append([f"{size // 10:,} → {size:,} {name}", *cells])
    yield (
        "Each step starts on new instances. Times include the emulator's own work, CPU times do"
        " not. Memory is the largest function's or the console's; units are the functions'."
    )
    yield table(["", *MEASURES], rows)
    for what, label in [("ms", "time"), ("CPU ms", "CPU time"), ("peak MiB", "memory")]:
        ratio, name = max(ratios[what])
        yield Target(f"{label} at ten times the size, at worst ({name})", ratio, 10, "x")
