"""The `langgraph` backend against the real development server."""

import json

import pytest

from clients.plain import (
    approval_request,
    decision,
    reply,
    state,
    status_text,
    stream,
    streamed_answer,
)
from harness.gateway import answer, gateway
from harness.langgraph import langgraph
from harness.process import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with langgraph(tmp_path_factory.mktemp("langgraph")) as started:
        yield started


def config(server):
    graph = {"backend": "langgraph", "url": server.url}
    return {
        "defaultAgent": "graph",
        "agents": {"graph": graph, "curious": graph | {"pauses": "questions"}},
        "peers": {
            "plain": {},
            "live": {"stream": "tokens"},
            "trusted": {"mayApprove": ["graph"]},
            "asked": {},
        },
        "bindings": [{"peer": "asked", "agent": "curious"}],
    }


@pytest.fixture(scope="module")
def gw(tmp_path_factory, server):
    with gateway(tmp_path_factory.mktemp("gateway"), config(server)) as started:
        yield started


def counted(tokens):
    return "".join(f"t{index} " for index in range(tokens))


def waiting_approvals(gw, task):
    approvals = gw.cli("tasks", "show", task["id"])["approvals"]
    return [approval for approval in approvals if approval["outcome"] == "waiting"]


def decide_as_peer(gw, task, verdict):
    assert state(task) == "INPUT_REQUIRED"
    part = decision(approval_request(task)["approvalId"], verdict)
    return reply(gw, "trusted", task, part)["result"]["task"]


def test_tokens_are_streamed(gw):
    events = list(stream(gw, "live", "count 12"))

    assert sum("artifactUpdate" in event for event in events) > 2
    assert streamed_answer(events) == counted(12)
    assert state(events[-1]["statusUpdate"]) == "COMPLETED"


def test_a_thread_remembers_its_context_and_no_other(gw):
    gw.send("plain", "first", contextId="memory")

    assert answer(gw.send("plain", "recall", contextId="memory")) == "first | recall"
    assert answer(gw.send("plain", "recall", contextId="MEMORY")) == "recall"
    assert answer(gw.send("trusted", "recall", contextId="memory")) == "recall"


@pytest.mark.parametrize(("verdict", "value"), [("approve", True), ("deny", False)])
def test_the_operator_decides_an_interrupt(gw, verdict, value):
    task = gw.send("plain", "ask", wait=False)
    [approval] = eventually(lambda: waiting_approvals(gw, task), "the approval")
    assert approval["request"] == "Delete the archive?"
    assert "archive" not in json.dumps(gw.task("plain", task["id"], "WORKING"))
    assert reply(gw, "plain", task, {"text": "yes"})["error"]["code"] == -32004

    gw.cli("approvals", verdict, approval["approvalId"])

    assert answer(gw.task("plain", task["id"], "COMPLETED")) == f"resumed with {value}"


@pytest.mark.parametrize(("verdict", "value"), [("approve", True), ("deny", False)])
def test_a_granted_peer_decides_an_interrupt(gw, verdict, value):
    task = gw.send("trusted", "ask")
    assert status_text(task) == "Delete the archive?"

    task = decide_as_peer(gw, task, verdict)

    assert (state(task), answer(task)) == ("COMPLETED", f"resumed with {value}")


@pytest.mark.parametrize(
    ("part", "value"), [({"text": "only May"}, "only May"), ({"data": {"keep": 3}}, {"keep": 3})]
)
def test_an_interrupt_can_be_a_question(gw, part, value):
    task = gw.send("asked", "ask")
    assert (state(task), status_text(task)) == ("INPUT_REQUIRED", "Delete the archive?")

    task = reply(gw, "asked", task, part)["result"]["task"]

    assert (state(task), answer(task)) == ("COMPLETED", f"resumed with {value!r}")


@pytest.mark.parametrize(("verdict", "each"), [("approve", "approve"), ("deny", "reject")])
def test_a_review_of_tool_calls_is_never_a_question(gw, verdict, each):
    task = gw.send("asked", "review", wait=False)
    [approval] = eventually(lambda: waiting_approvals(gw, task), "the approval")

    gw.cli("approvals", verdict, approval["approvalId"])

    assert answer(gw.task("asked", task["id"], "COMPLETED")) == f"{each} {each}"


def test_parallel_interrupts_are_asked_one_at_a_time(gw):
    task, asked = gw.send("trusted", "ask both"), []
    for _ in range(2):
        [approval] = waiting_approvals(gw, task)
        asked.append(approval["request"])
        task = decide_as_peer(gw, task, "approve" if asked[-1] == "left" else "deny")

    assert sorted(asked) == ["left", "right"]
    assert (state(task), answer(task)) == ("COMPLETED", "left=True right=False")


def test_cancel_stops_a_running_graph(gw, server):
    task = gw.send("live", "count 1000", wait=False)
    eventually(lambda: answer(gw.task("live", task["id"], "WORKING")), "the first token")

    canceled = gw.rpc("live", "CancelTask", {"id": task["id"]})["result"]

    assert state(canceled) == "CANCELED"
    assert server.newest_runs() == ["interrupted"]
    after = gw.send("live", "recall", contextId=task["contextId"])
    assert answer(after) == "count 1000 | recall"


def test_cancel_of_a_paused_task_never_resumes_the_graph(gw, server):
    task = gw.send("trusted", "ask")
    assert state(task) == "INPUT_REQUIRED"

    canceled = gw.rpc("trusted", "CancelTask", {"id": task["id"]})["result"]

    assert state(canceled) == "CANCELED"
    assert waiting_approvals(gw, task) == []
    assert answer(gw.send("trusted", "recall", contextId=task["contextId"])) == "ask | recall"
    assert len(server.newest_runs()) == 2


def test_an_exception_fails_the_task_and_only_the_operator_reads_its_words(gw):
    task = gw.send("plain", "fail")

    assert (state(task), status_text(task)) == ("FAILED", "The agent reported an error.")
    assert "private" not in json.dumps(task)
    failure = gw.cli("tasks", "show", task["id"])["failure"]
    assert "the graph's private words" in failure["message"]


def test_a_run_outlives_its_workers_and_completes_once(tmp_path, server):
    with gateway(tmp_path, config(server), "--worker-timeout", "8") as gw:
        task = gw.send("live", "count 100", wait=False)
        seen = []

        def completed():
            seen.append(gw.rpc("live", "GetTask", {"id": task["id"]})["result"])
            return state(seen[-1]) != "WORKING"

        eventually(completed, "the run to end")
        workers = [call for call in gw.host("invocations") if "worker" in call["function"]]

    assert (state(seen[-1]), answer(seen[-1])) == ("COMPLETED", counted(100))
    assert any(map(answer, seen[:-1]))
    assert [text for text in map(answer, seen) if not counted(100).startswith(text)] == []
    assert len(workers) >= 3
    assert all(call["ok"] for call in workers)
    assert server.newest_runs() == ["success"]


def test_doctor_reaches_the_server(gw):
    passed = {finding["check"] for finding in gw.cli("doctor") if finding["ok"]}

    assert {"agent graph", "agent curious", "task"} <= passed
