import uuid
from collections.abc import Callable
from dataclasses import replace

from .. import loads
from ..contenders import get_task
from ..lab import Contender, Lab
from ..peer import Binding, envelope
from ..report import Row, Section, Target, table
from ..script import Script
from ..stack import Stack

FUNCTIONS = ["ingress", "worker", "agent-card", "sweeper", "rotate-token"]


def ordinary(lab: Lab, who: Contender, stack: Stack) -> None:
    get = get_task(who, stack)
    for _ in range(lab.repeats(30)):
        get()
        if who is not Contender.FLOOR:
            stack.peer.run(Script())
        if who is Contender.GATEWAY:
            stack.peer.stream(Script())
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

    def webhooks() -> None:
        script = loads.output_in(chunks, held=True)
        task = peer.start(script)
        for number in range(10):
            url = f"{lab.origin}/hook/{number}"
            peer.call("CreateTaskPushNotificationConfig", taskId=task, url=url)
        script.release.set()

    parts = [{"text": "x" * (request // 1000 - 12)}] * 1000
    one_chunk = Script(tokens=1, token_bytes=loads.OUTPUT_BYTES)
    hermes, old_peer = replace(peer, agent="hermes"), replace(peer, binding=Binding.V03)
    return {
        "1 MiB of text": lambda: loads.text_request(peer, request),
        "1 MiB file, echoed": lambda: loads.file_request(peer, request),
        "1 MiB of JSON numbers": lambda: loads.data_request(peer, request),
        "1 MiB in 1,000 parts": lambda: loads.echoed(peer, parts),
        "4 MiB output in 100,000 chunks, streamed": lambda: peer.stream(loads.output_in(chunks)),
        "4 MiB output in one chunk, then again as the answer": lambda: hermes.run(one_chunk),
        "4 MiB task, read in 0.3": lambda: old_peer.call("GetTask", id=large),
        "batch of 30 reads of a 4 MiB task": batch,
        "list of 4 MiB tasks with artifacts": lambda: peer.call("ListTasks", includeArtifacts=True),
        "4 MiB output to 10 webhooks": webhooks,
        "50 turns of 64 KiB answers": lambda: loads.conversation(peer, lab.size(50), 64 * 1024),
    }


def cells(peaks: dict[str, float]) -> Row:
    return [peaks.get(function, "") for function in FUNCTIONS]


def measure(lab: Lab) -> Section:
    rows: list[Row] = []
    for who in Contender:
        with lab.stack(who) as stack:
            ordinary(lab, who, stack)
            peaks = stack.peaks()
        rows.append([f"ordinary tasks: {who.value}", *cells(peaks)])
        if who is Contender.GATEWAY:
            yield Target("peak memory on ordinary tasks", max(peaks.values()), 20, " MiB")

    largest = 0.0
    with lab.stack() as stack:
        for name, action in limits(lab, stack).items():
            stack.recycle()
            stack.measure(action)
            peaks = stack.peaks()
            rows.append([name, *cells(peaks)])
            largest = max(largest, *peaks.values())
    yield "The most resident memory (VmHWM) of any instance, in MiB. Each limit gets new instances."
    yield table(["", *FUNCTIONS], rows)
    yield Target("peak memory at any limit", largest, 128, " MiB")
