import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from .. import loads
from ..contenders import get_task
from ..lab import Contender, Lab
from ..peer import Binding, Peer, envelope
from ..report import Row, Section, Target, table
from ..script import Script
from ..stack import Stack
from ..template import Template

FUNCTIONS = ["ingress", "worker", "agent-card", "sweeper", "rotate-token"]


def ordinary(lab: Lab, who: Contender, stack: Stack) -> None:
    get = get_task(who, stack)
    for _ in range(lab.repeats(30)):
        get()
        if who is not Contender.FLOOR:
            stack.peer.run(Script())
        if who is Contender.GATEWAY:
            stack.peer.stream(Script())
            stack.peer.as_tokens.stream(Script())
    if who is Contender.GATEWAY:
        stack.card()
        stack.invoke("sweeper")
        secret, version = f"{stack.gateway.stack}/default/peers/bench", str(uuid.uuid4())
        for step in ["createSecret", "setSecret", "testSecret", "finishSecret"]:
            stack.invoke("rotate-token", SecretId=secret, ClientRequestToken=version, Step=step)


def limits(lab: Lab, stack: Stack) -> dict[str, Callable[[], object]]:
    peer = stack.peer
    request, chunks = loads.REQUEST_BYTES, loads.CHUNKS
    large = peer.run(loads.output_in(chunks))["id"]

    def batch() -> None:
        entries = [envelope("GetTask", {"id": large}, number) for number in range(30)]
        peer.http.post(peer.endpoint, json=entries, headers=peer.headers).raise_for_status()

    def stream(reader: Peer) -> None:
        reader.stream(loads.output_in(chunks))

    def one_piece(agent: str) -> None:
        replace(peer, agent=agent).run(loads.one_piece(loads.OUTPUT_BYTES))

    def webhooks(reader: Peer) -> None:
        script = loads.output_in(chunks, held=True)
        task = peer.start(script)
        for number in range(10):
            url = f"{lab.origin}/hook/{number}"
            reader.call("CreateTaskPushNotificationConfig", taskId=task, url=url)
        script.release.set()

    parts = [{"text": "x" * (request // 1000 - 12)}] * 1000
    old_peer = replace(peer, binding=Binding.V03)
    return {
        "1 MiB of text": lambda: loads.text_request(peer, request),
        "1 MiB file, echoed": lambda: loads.file_request(peer, request),
        "1 MiB of JSON numbers": lambda: loads.data_request(peer, request),
        "1 MiB in 1,000 parts": lambda: loads.echoed(peer, parts),
        "4 MiB output in 100,000 chunks, blocking": lambda: peer.run(loads.output_in(chunks)),
        "4 MiB output in 100,000 chunks, streamed": partial(stream, peer),
        "4 MiB output in 100,000 chunks, streamed as tokens": partial(stream, peer.as_tokens),
        "4 MiB output in one chunk, then again as the answer": partial(one_piece, "hermes"),
        "4 MiB reply of a `lambda` agent": partial(one_piece, "lambda"),
        "4 MiB task, read in 0.3": lambda: old_peer.call("GetTask", id=large),
        "batch of 30 reads of a 4 MiB task": batch,
        "list of 4 MiB tasks with artifacts": lambda: peer.call("ListTasks", includeArtifacts=True),
        "4 MiB output to 10 webhooks": partial(webhooks, peer),
        "4 MiB output to 10 webhooks, as tokens": partial(webhooks, peer.as_tokens),
        "50 turns of 64 KiB answers": lambda: loads.conversation(peer, lab.size(50), 64 * 1024),
    }


def cells(peaks: dict[str, float]) -> Row:
    return [peaks.get(function, "") for function in FUNCTIONS]


def measure(lab: Lab) -> Section:
    rows: list[Row] = []
    ours: list[dict[str, float]] = []
    for who in Contender:
        with lab.stack(who) as stack:
            ordinary(lab, who, stack)
            peaks = stack.peaks()
        rows.append([f"ordinary tasks: {who.value}", *cells(peaks)])
        if who is Contender.GATEWAY:
            ours.append(peaks)
            yield Target("peak memory on ordinary tasks", max(peaks.values()), 16, " MiB")

    with lab.stack() as stack:
        for name, action in limits(lab, stack).items():
            stack.recycle()
            stack.measure(action)
            peaks = stack.peaks()
            rows.append([name, *cells(peaks)])
            ours.append(peaks)
    yield "The most resident memory (VmHWM) of any instance, in MiB. Each limit gets new instances."
    yield table(["", *FUNCTIONS], rows)
    template = Template()
    for function in FUNCTIONS:
        largest, size = max(it.get(function, 0) for it in ours), template.memory_mb(function)
        yield Target(f"peak memory against the template's size: {function}", largest, size, " MiB")
