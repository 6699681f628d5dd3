"""The `a2a` backend: a gateway in front of another, and in front of the official 0.3 server."""

from collections import Counter
from pathlib import Path

import pytest

from clients.plain import (
    approval_request,
    artifact_updates,
    decision,
    reply,
    state,
    status_text,
    stream,
    streamed_answer,
    until_output,
)
from harness.gateway import answer, gateway
from harness.process import TOOLS, eventually, free_port, is_listening, running
from harness.scripted_model import tokens_of

UNSUPPORTED = -32004
LINK_TOKEN = "between-the-two-gateways-0123456789"


@pytest.fixture(scope="module")
def back(tmp_path_factory, hermes_server):
    config = {
        "agents": {"ops": hermes_server.agent()},
        "peers": {"front": {"mayApprove": ["ops"], "stream": "tokens"}},
    }
    with gateway(tmp_path_factory.mktemp("back"), config) as started:
        yield started


@pytest.fixture(scope="module")
def front(tmp_path_factory, back):
    config = {
        "agents": {
            "relay": {"backend": "a2a", "peer": "back"},
            "chatty": {"backend": "a2a", "peer": "back", "pauses": "questions"},
        },
        "defaultAgent": "relay",
        "peers": {
            "back": {"inbound": False, "url": back.endpoint, "outboundToken": back.tokens["front"]},
            "guest": {},
            "watcher": {"stream": "tokens"},
            "asker": {},
            "trusted": {"mayApprove": ["relay"]},
        },
        "bindings": [{"peer": "asker", "agent": "chatty"}],
    }
    with gateway(tmp_path_factory.mktemp("front"), config) as started:
        yield started


def waiting(at, command):
    """The approval for `command` that a gateway's operator is shown, once there is one."""

    def listed():
        return [it for it in at.cli("approvals", "list") if command in it["request"]]

    (approval,) = eventually(listed, "an approval")
    return approval


def test_the_second_gateways_tokens_reach_a_peer_as_one_whole_answer(front):
    seen = list(stream(front, "guest", "[[tool=safe pre=1 show=0 delay=0.3]]"))

    assert artifact_updates(seen) == [("tool said:  | t0 t1 t2", False, True)]
    updates = [event["statusUpdate"] for event in seen if "statusUpdate" in event]
    assert any("terminal" in str(it.get("metadata", {}).get("progress")) for it in updates)
    assert not any("terminal" in status_text(update) for update in updates)
    assert state(updates[-1]) == "COMPLETED"


def test_a_stream_of_tokens_passes_through_while_the_agent_still_works(front, model):
    events = stream(front, "watcher", "[[tool=safe show=0 hold=chained]]")
    seen = until_output(events)
    model.release("chained")
    seen += events

    updates = [event["statusUpdate"] for event in seen if "statusUpdate" in event]
    assert any("terminal" in status_text(update) for update in updates)
    assert state(updates[-1]) == "COMPLETED"
    assert streamed_answer(seen) == "tool said:  | t0 t1 t2"


@pytest.mark.parametrize(("verdict", "outcome"), [("approve", "approved"), ("deny", "denied")])
def test_the_first_gateways_operator_decides(front, back, hermes_server, verdict, outcome):
    folder = hermes_server.removable(f"chain_{verdict}")
    task = front.send("guest", f"[[tool=rm name=chain_{verdict}]]", wait=False)
    here, there = waiting(front, folder.name), waiting(back, folder.name)
    assert "rm -rf" not in str(front.task("guest", task["id"], "WORKING"))

    front.cli("approvals", verdict, here["approvalId"])
    front.task("guest", task["id"], "COMPLETED")
    assert folder.exists() == (verdict == "deny")
    (record,) = back.cli("tasks", "show", there["taskId"])["approvals"]
    assert (record["outcome"], record["decidedBy"]) == (outcome, "peer front")
    # A2A has no word for tokens, so only the gateway beside the agent knows them.
    assert back.model_tokens({"id": there["taskId"]}) == tokens_of(2)
    (used,) = front.cli("usage", "--by", "agent", "--agent", "relay")
    assert (used["totalTokens"], used["tasksWithUnknownTokens"]) == (None, used["tasks"])


def test_a_peer_granted_at_the_first_gateway_decides(front, hermes_server):
    folder = hermes_server.removable("chain_granted")
    task = front.send("trusted", "[[tool=rm name=chain_granted]]")
    approve = decision(approval_request(task)["approvalId"], "approve")
    assert state(reply(front, "trusted", task, approve)["result"]["task"]) == "COMPLETED"
    assert not folder.exists()


def test_a_peer_gains_no_approval_right_where_pauses_are_questions(front, back, hermes_server):
    folder = hermes_server.removable("chain_forged")
    task = front.send("asker", "[[tool=rm name=chain_forged]]", wait=False)
    here, there = waiting(front, folder.name), waiting(back, folder.name)
    assert "rm -rf" not in str(front.task("asker", task["id"], "WORKING"))
    for part in [{"text": "yes"}, *(decision(it["approvalId"], "approve") for it in (here, there))]:
        assert reply(front, "asker", task, part)["error"]["code"] == UNSUPPORTED
    # A new task does reach the second gateway, with the first one's token and its grant.
    forged = decision(there["approvalId"], "approve")
    assert state(front.send("asker", "", parts=[forged])) == "COMPLETED"
    assert waiting(back, folder.name) == there

    front.cli("approvals", "deny", here["approvalId"])
    front.task("asker", task["id"], "COMPLETED")
    assert folder.exists()


def test_a_cancel_passes_through_and_kills_the_command(front, back, hermes_server):
    task = front.send("guest", "[[tool=sleep name=chain_killed]]", wait=False)
    note = hermes_server.scratch("chain_killed")
    shell = Path("/proc", eventually(lambda: note.exists() and note.read_text().strip(), "a shell"))
    (there,) = (it for it in back.cli("tasks", "list") if it["state"] == "working")
    assert shell.exists()

    assert state(front.rpc("guest", "CancelTask", {"id": task["id"]})["result"]) == "CANCELED"
    assert back.cli("tasks", "show", there["id"])["state"] == "canceled"
    eventually(lambda: not shell.exists(), "the shell to end")


def test_a_loop_between_two_gateways_ends(tmp_path):
    with gateway(tmp_path / "a", None) as a, gateway(tmp_path / "b", None) as b:
        for this, other in [(a, b), (b, a)]:
            link = {"token": LINK_TOKEN, "url": other.endpoint, "outboundToken": LINK_TOKEN}
            agents = {"onward": {"backend": "a2a", "peer": "other"}}
            this.apply({"agents": agents, "peers": {"other": link, "guest": {}}})

        assert state(a.send("guest", "round and round")) == "FAILED"
        states = Counter(task["state"] for it in (a, b) for task in it.cli("tasks", "list"))
        assert states == {"failed": 8, "rejected": 1}


@pytest.fixture(scope="module", params=["streaming", "polling"])
def before_0_3(request, tmp_path_factory):
    """A gateway in front of a server on the official Python SDK 0.3."""
    folder, port = tmp_path_factory.mktemp("old"), free_port()
    script = Path(__file__).parent / "clients/python_0_3_server.py"
    old = {"inbound": False, "url": f"http://127.0.0.1:{port}/", "outboundToken": LINK_TOKEN}
    config = {
        "agents": {"old": {"backend": "a2a", "peer": "old", "pauses": "questions"}},
        "peers": {"old": old, "guest": {}},
    }
    command = [TOOLS / "a2a03/bin/python", script, str(port), request.param]
    with running(command, folder / "server.log"), gateway(folder, config) as started:
        eventually(lambda: is_listening(port), "the 0.3 server")
        yield started


def test_a_0_3_server_answers(before_0_3):
    task = before_0_3.send("guest", "hello")
    assert (state(task), answer(task)) == ("COMPLETED", "heard hello")


def test_a_0_3_servers_question_is_relayed_and_answered(before_0_3):
    task = before_0_3.send("guest", "ask")
    assert (state(task), status_text(task)) == ("INPUT_REQUIRED", "Which?")
    task = reply(before_0_3, "guest", task, {"text": "blue"})["result"]["task"]
    assert (state(task), answer(task)) == ("COMPLETED", "heard blue")


def test_a_0_3_servers_task_is_canceled(before_0_3):
    task = before_0_3.send("guest", "work", wait=False)
    eventually(lambda: status_text(before_0_3.task("guest", task["id"], "WORKING")), "progress")
    assert state(before_0_3.rpc("guest", "CancelTask", {"id": task["id"]})["result"]) == "CANCELED"
    assert "canceled by the caller" in (before_0_3.folder / "server.log").read_text()
