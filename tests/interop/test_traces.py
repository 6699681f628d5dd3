"""Traces from a caller on the OpenTelemetry SDK, through gateways, to a real OTLP receiver."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from clients.plain import state
from harness.chat import chat_server
from harness.gateway import answer
from harness.hermes import KEY
from harness.hosts import HOSTS, hosted_on
from harness.otlp import TOKEN, otlp_receiver
from harness.process import TOOLS, environment, eventually

pytestmark = pytest.mark.slow

CALLER = Path(__file__).parent / "clients/traced_caller.py"
ECHO = {"agents": {"echo": {"backend": "echo"}}, "peers": {"guest": {}}}
FROM_CALLER = "caller:order > caller:POST"


@pytest.fixture
def receiver(tmp_path):
    with otlp_receiver(tmp_path) as started:
        yield started


@pytest.fixture
def traced(tmp_path, database_server, receiver):
    """Starts a gateway that exports to the receiver."""

    def start(host, config, folder="gateway", **more):
        variables = receiver.variables() | more
        return hosted_on(host, tmp_path / folder, config, database_server, **variables)

    return start


def call(gw, receiver, text, **variables):
    """The task and the id of its trace."""
    printed = subprocess.check_output(
        [TOOLS / "otel/bin/python", CALLER, gw.endpoint, gw.tokens["guest"], text],
        env=environment(**receiver.variables(), OTEL_SERVICE_NAME="caller", **variables),
    )
    return json.loads(printed)["task"], json.loads(printed)["trace"]


def paths(receiver):
    """Each span with its ancestors. One whose parent has not come starts with `?`."""
    spans = receiver.spans()
    by_id = {(span.trace, span.id): span for span in spans}

    def path(span):
        if span is None:
            return "?"
        own = f"{span.service}:{span.name}"
        return f"{path(by_id.get((span.trace, span.parent)))} > {own}" if span.parent else own

    return sorted(map(path, spans))


def task_paths(above, service, method, *within_run):
    call = f"{above} > {service}:{method}".removeprefix(" > ")
    run = f"{call} > {service}:run"
    return [
        call,
        f"{call} > {service}:queue",
        run,
        *(f"{run} > {service}:{it}" for it in within_run),
    ]


def wait_for(receiver, expected):
    try:
        eventually(lambda: set(expected) <= set(paths(receiver)), "the spans")
    except TimeoutError:
        assert paths(receiver) == sorted(expected)


def wait_until_frozen(functions):
    eventually(lambda: not any(it["busy"] for it in functions.host("instances")), "idle functions")


def assert_drawn(receiver, expected):
    """The viewer's own timeline of its first trace has each span at its depth."""
    screen = receiver.terminal
    rows = {(path.count(">"), path.rpartition(":")[2]) for path in expected}

    def is_drawn():
        drawn = re.findall(r"^.│( *└?)[▼ ](\w+) \d", screen.text(), re.MULTILINE)
        return rows <= {(len(indent), name) for indent, name in drawn}

    eventually(lambda: "order" in screen.text(), "the viewer's list")
    screen.type("\r")
    try:
        eventually(is_drawn, "the viewer's timeline")
    except TimeoutError:
        pytest.fail(screen.text())


@pytest.mark.parametrize(("first", "second"), [("functions", "serve"), ("serve", "functions")])
def test_one_trace_runs_through_two_gateways_and_holds_no_text(
    traced, receiver, hermes_server, first, second
):
    folder = hermes_server.removable(f"medlar_{first}")
    behind = {"agents": {"ops": hermes_server.agent()}, "peers": {"front": {"mayApprove": ["ops"]}}}
    with chat_server() as chat, traced(second, behind, "back", OTEL_SERVICE_NAME="back") as back:
        relay = {"backend": "a2a", "url": back.endpoint, "apiKey": back.tokens["front"]}
        approvers = {"ada": chat.approver("ada", "relay")}
        config = {"agents": {"relay": relay}, "peers": {"guest": {}}, "approvers": approvers}
        with (
            traced(first, config, OTEL_SERVICE_NAME="front") as front,
            ThreadPoolExecutor() as pool,
        ):
            text = f"Remove the quinces [[tool=rm name=medlar_{first}]]"
            called = pool.submit(call, front, receiver, text)
            (waiting,) = eventually(lambda: front.cli("approvals", "list"), "the approval")
            link = chat.link("ada", {"id": waiting["taskId"]})
            httpx.post(link, data={"decision": "approve", "reason": "They are sloes"}, timeout=120)
            task, trace = called.result()
            assert (state(task), folder.exists()) == ("COMPLETED", False)

            here = task_paths(FROM_CALLER, "front", "SendMessage", "approval", "backend")
            there = task_paths(here[-1], "back", "SendStreamingMessage", "approval", "backend")
            wait_for(receiver, here + there)
            # The decision is a second call, which ends by itself.
            eventually(lambda: paths(receiver).count(there[0]) == 2, "the decision's span")

    spans, found = receiver.spans(), paths(receiver)
    assert {span.trace for span in spans} == {trace}
    assert len({span.id for span in spans}) == len(spans)
    # While the approval waits, the first gateway watches whether the second one's still does.
    watching = f"{here[-1]} > back:SubscribeToTask"
    expected = ["caller:order", FROM_CALLER, *here, *there, there[0]]
    assert [it for it in found if it != watching] == sorted(expected)
    assert_drawn(receiver, expected)

    of_front = {span.name: span for span in spans if span.service == "front"}
    assert {span.attributes["a2a.task.id"] for span in of_front.values()} == {task["id"]}
    queue, run, approval = (of_front[name] for name in ("queue", "run", "approval"))
    assert queue.start <= queue.end == run.start <= approval.start < approval.end <= run.end
    assert approval.attributes["a2a.approval.outcome"] == "approved"
    assert run.attributes["a2a.task.state"] == "completed"

    exported = b"".join(receiver.accepted)
    assert task["id"].encode() in exported
    texts = ["quince", "medlar", "rm -rf", "sloes", "tool said", "t0 t1"]
    secrets = [*front.tokens.values(), *back.tokens.values(), KEY, TOKEN, link.rpartition("/")[2]]
    assert [it for it in texts + secrets if it.encode() in exported] == []


def test_functions_export_their_spans_before_they_freeze(traced, receiver):
    with traced("functions", ECHO) as gw:
        # Takes the invocation that `apply` made off the record.
        eventually(lambda: gw.host("invocations"), "the worker to answer `apply`")
        call(gw, receiver, "Hello")
        wait_until_frozen(gw)
        invoked = sorted(it["function"] for it in gw.host("invocations"))

    assert invoked == ["test-ingress", "test-worker"]
    assert set(paths(receiver)) >= set(
        task_paths(FROM_CALLER, "a2a-gateway", "SendMessage", "backend")
    )


@pytest.mark.parametrize("host", HOSTS)
def test_a_call_that_its_caller_does_not_sample_has_no_spans(traced, receiver, host):
    with traced(host, ECHO) as gw:
        unsampled, _ = call(gw, receiver, "Hello", OTEL_TRACES_SAMPLER="always_off")
        assert answer(unsampled) == "Hello"
        # Spans leave in order, so those of a later call show that none is still to come.
        _, later = call(gw, receiver, "Hello again")
        wait_for(receiver, task_paths(FROM_CALLER, "a2a-gateway", "SendMessage", "backend"))
        if host == "functions":
            wait_until_frozen(gw)

    assert {span.trace for span in receiver.spans()} == {later}


@pytest.mark.parametrize("host", ["functions", "serve"])
def test_a_call_without_a_trace_starts_one(traced, receiver, host):
    with traced(host, ECHO) as gw:
        gw.send("guest", "Hello")
        expected = task_paths("", "a2a-gateway", "SendMessage", "backend")
        wait_for(receiver, expected)

    assert paths(receiver) == sorted(expected)


@pytest.mark.parametrize("host", ["functions", "serve"])
def test_a_receiver_that_refuses_the_header_fails_no_task_and_the_log_says_so(
    traced, receiver, host
):
    wrong = "not-the-receivers-token"
    with traced(host, ECHO, OTEL_EXPORTER_OTLP_HEADERS=f"authorization=Bearer%20{wrong}") as gw:
        assert answer(gw.send("guest", "Hello")) == "Hello"

        def logs():
            return "".join(log.read_text() for log in gw.folder.glob("*.log"))

        eventually(lambda: "could not export traces" in logs(), "a warning")

    assert (set(receiver.refusals), receiver.accepted) == ({401}, [])
    assert wrong not in logs()
