"""The `hermes` backend against the real Hermes Agent, with manual approvals."""

import json
from pathlib import Path

import httpx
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
from harness.hermes import KEY, hermes
from harness.process import eventually
from harness.scripted_model import tokens_of

UNSUPPORTED, INVALID_PARAMS = -32004, -32602


def config(server):
    return {
        "agents": {"ops": server.agent(), "hasty": server.agent(approvalTimeoutMs=1000)},
        "defaultAgent": "ops",
        "peers": {
            "guest": {},
            "watcher": {"stream": "tokens"},
            "trusted": {"mayApprove": ["ops"]},
        },
        "bindings": [{"peer": "guest:hasty", "agent": "hasty"}],
    }


@pytest.fixture(scope="module")
def front(tmp_path_factory, hermes_server):
    with gateway(tmp_path_factory.mktemp("front"), config(hermes_server)) as started:
        yield started


@pytest.fixture(scope="module")
def short_lived(tmp_path_factory, hermes_server, front):
    """A gateway whose workers live for five seconds."""
    # Hermes's first run loads its modules, and meanwhile it answers nobody.
    front.send("guest", "warm up")
    folder = tmp_path_factory.mktemp("short-lived")
    with gateway(folder, config(hermes_server), "--worker-timeout", "5") as started:
        yield started


def approvals(front, task):
    return front.cli("tasks", "show", task["id"])["approvals"]


def outcomes(front, task):
    return [approval["outcome"] for approval in approvals(front, task)]


def waiting(front, task):
    """The approval that the operator is shown for the task, once there is one."""

    def listed():
        return [it for it in front.cli("approvals", "list") if it["taskId"] == task["id"]]

    (approval,) = eventually(listed, "an approval")
    return approval


def outlast_workers(front, count):
    def hand_overs():
        return (front.folder / "test-host.log").read_text().count("handing the task")

    goal = hand_overs() + count
    eventually(lambda: hand_overs() >= goal, f"{count} hand-overs")


def model_calls(model, name):
    """The agent's own, without those for a session's title."""
    return [it for it in model.log() if it.get("tools") and it["directives"].get("name") == name]


def test_a_stream_has_the_answer_once_and_names_tools_only_in_metadata(front):
    seen = list(stream(front, "guest", "[[tool=safe pre=1 show=0 delay=0.3]]"))

    assert artifact_updates(seen) == [("tool said:  | t0 t1 t2", False, True)]
    updates = [event["statusUpdate"] for event in seen if "statusUpdate" in event]
    assert any("terminal" in str(it.get("metadata", {}).get("progress")) for it in updates)
    assert not any("terminal" in status_text(update) for update in updates)
    assert "echo hi" not in json.dumps(seen)
    assert state(updates[-1]) == "COMPLETED"


def test_a_stream_of_tokens_has_early_text_and_names_tools_but_not_their_arguments(front, model):
    events = stream(front, "watcher", "[[tool=safe hold=streamed show=0]]")
    seen = until_output(events)
    model.release("streamed")
    seen += events

    updates = [event["statusUpdate"] for event in seen if "statusUpdate" in event]
    assert any("terminal" in status_text(update) for update in updates)
    assert "echo hi" not in json.dumps(seen)
    assert state(updates[-1]) == "COMPLETED"
    stored = front.task("watcher", seen[0]["task"]["id"], "COMPLETED")
    assert streamed_answer(seen) == answer(stored) == "tool said:  | t0 t1 t2"


def test_talk_before_a_tool_call_is_not_part_of_the_answer(front):
    task = front.send("guest", "[[tool=safe pre=1]]")
    assert answer(task).startswith('tool said: {"output": "hi"')


def test_each_task_of_a_context_has_the_tokens_of_its_own_model_calls(front, model):
    first = front.send("guest", "[[tool=safe name=counted]]")
    second = front.send("guest", "[[name=counted]]", contextId=first["contextId"])
    assert len(model_calls(model, "counted")) == 3
    assert [front.model_tokens(it) for it in (first, second)] == [tokens_of(2), tokens_of(1)]


def test_the_operator_approves_a_command_that_the_peer_never_sees(front, hermes_server):
    folder = hermes_server.removable("approved")
    events = stream(front, "guest", "[[tool=rm name=approved show=0]]")
    task = next(events)["task"]
    approval = waiting(front, task)
    assert "rm -rf ./scratch_approved" in approval["request"]
    assert (approval["peer"], approval["agent"]) == ("guest", "ops")
    (notice,) = eventually(
        lambda: [it for it in front.host("notices") if approval["approvalId"] in it], "a notice"
    )
    paused = front.task("guest", task["id"], "WORKING")
    assert "operator" in status_text(paused)
    assert folder.exists()

    front.cli("approvals", "approve", approval["approvalId"])
    seen = list(events)
    assert state(seen[-1]["statusUpdate"]) == "COMPLETED"
    assert not folder.exists()
    assert "rm -rf" not in json.dumps([notice, paused, seen])
    (record,) = approvals(front, task)
    assert record["outcome"] == "approved"
    assert record["decidedBy"] == "operator arn:aws:iam::000000000000:user/test"
    assert record["decidedAt"] >= record["askedAt"]
    assert front.model_tokens(task) == tokens_of(2)


def test_the_operator_denies_a_command(front, hermes_server):
    folder = hermes_server.removable("denied")
    task = front.send("guest", "[[tool=rm name=denied]]", wait=False)
    front.cli("approvals", "deny", waiting(front, task)["approvalId"])
    assert "BLOCKED" in answer(front.task("guest", task["id"], "COMPLETED"))
    assert folder.exists()
    assert outcomes(front, task) == ["denied"]


def test_a_granted_peer_approves_with_a_data_part_and_not_with_words(front, hermes_server):
    folder = hermes_server.removable("granted")
    task = front.send("trusted", "[[tool=rm name=granted]]")
    assert state(task) == "INPUT_REQUIRED"
    assert "rm -rf ./scratch_granted" in status_text(task)
    assert reply(front, "trusted", task, {"text": "yes"})["error"]["code"] == INVALID_PARAMS
    assert folder.exists()

    approve = decision(approval_request(task)["approvalId"], "approve")
    assert state(reply(front, "trusted", task, approve)["result"]["task"]) == "COMPLETED"
    assert not folder.exists()
    assert [it["decidedBy"] for it in approvals(front, task)] == ["peer trusted"]


def test_a_peer_without_the_grant_cannot_approve_even_with_the_right_id(front, hermes_server):
    folder = hermes_server.removable("forged")
    task = front.send("guest", "[[tool=rm name=forged]]", wait=False)
    approval = waiting(front, task)
    forged = decision(approval["approvalId"], "approve")
    for part in [{"text": "yes"}, forged]:
        assert reply(front, "guest", task, part)["error"]["code"] == UNSUPPORTED
    # As a new task of the same context, it only joins the queue.
    queued = front.send("guest", "", wait=False, contextId=task["contextId"], parts=[forged])
    assert state(queued) == "SUBMITTED"
    assert waiting(front, task) == approval

    front.cli("approvals", "deny", approval["approvalId"])
    front.task("guest", queued["id"], "COMPLETED")
    assert folder.exists()
    assert outcomes(front, task) == ["denied"]


def test_a_decision_is_not_applied_to_the_next_request(front, hermes_server):
    first, second = hermes_server.removable("twice"), hermes_server.removable("twice1")
    task = front.send("trusted", "[[tool=rm2 name=twice]]")
    first_id = approval_request(task)["approvalId"]
    task = reply(front, "trusted", task, decision(first_id, "approve"))["result"]["task"]
    assert "scratch_twice1" in status_text(task)

    again = reply(front, "trusted", task, decision(first_id, "approve"))
    assert again["error"]["code"] == INVALID_PARAMS
    with pytest.raises(RuntimeError):
        front.cli("approvals", "approve", first_id)

    deny = decision(approval_request(task)["approvalId"], "deny")
    assert state(reply(front, "trusted", task, deny)["result"]["task"]) == "COMPLETED"
    assert (first.exists(), second.exists()) == (False, True)
    assert outcomes(front, task) == ["approved", "denied"]


def test_an_approval_that_hermes_gives_up_on_is_shown_as_lapsed(tmp_path, model):
    with (
        hermes(tmp_path / "hermes", model.url, approval_seconds=2) as impatient,
        gateway(tmp_path / "front", config(impatient)) as front,
    ):
        folder = impatient.removable("lapsed")
        task = front.send("guest", "[[tool=rm name=lapsed hold=lapsed]]", wait=False)
        eventually(lambda: outcomes(front, task) == ["lapsed"], "the approval to lapse")
        assert "operator" not in status_text(front.task("guest", task["id"], "WORKING"))
        assert front.cli("approvals", "list") == []
        with pytest.raises(RuntimeError):
            front.cli("approvals", "approve", approvals(front, task)[0]["approvalId"])

        model.release("lapsed")
        front.task("guest", task["id"], "COMPLETED")
        assert folder.exists()
        assert outcomes(front, task) == ["lapsed"]


def test_no_decision_within_the_approval_timeout_is_a_denial(front, hermes_server):
    folder = hermes_server.removable("late")
    task = front.send("guest", "[[tool=rm name=late]]", contextId="hasty")
    assert "BLOCKED" in answer(task)
    assert folder.exists()
    (record,) = approvals(front, task)
    assert (record["outcome"], record["decidedBy"]) == ("denied", "the deadline")


def test_a_cancel_kills_a_running_command(front, hermes_server):
    task = front.send("guest", "[[tool=sleep name=killed]]", wait=False)
    note = hermes_server.scratch("killed")
    shell = Path("/proc", eventually(lambda: note.exists() and note.read_text().strip(), "a shell"))
    assert shell.exists()
    assert state(front.rpc("guest", "CancelTask", {"id": task["id"]})["result"]) == "CANCELED"
    eventually(lambda: not shell.exists(), "the shell to end")
    # The model was called once, but Hermes tells the tokens only of a run that completes.
    assert front.model_tokens(task) is None


def test_a_cancel_at_an_approval_runs_nothing_and_frees_the_context(front, hermes_server):
    folder = hermes_server.removable("canceled")
    task = front.send("guest", "[[tool=rm name=canceled]]", wait=False)
    approval = waiting(front, task)
    assert state(front.rpc("guest", "CancelTask", {"id": task["id"]})["result"]) == "CANCELED"
    with pytest.raises(RuntimeError):
        front.cli("approvals", "approve", approval["approvalId"])
    assert state(front.send("guest", "next", contextId=task["contextId"])) == "COMPLETED"
    assert folder.exists()
    assert outcomes(front, task) == ["lapsed"]


@pytest.mark.parametrize("directive", ["fail=400", "tokens=0"])
def test_a_model_error_or_an_empty_reply_fails_the_task(front, directive):
    task = front.send("guest", f"[[{directive}]]")
    assert (state(task), answer(task)) == ("FAILED", "")
    assert status_text(task)
    assert not any(leak in status_text(task) for leak in ["scripted", "127.0.0.1"])


def test_the_operator_reads_a_models_failure_in_its_own_words(front):
    task = front.send("guest", "[[fail=400]]")
    assert "scripted failure 400" in front.cli("tasks", "show", task["id"])["failure"]["message"]
    assert "scripted failure" not in json.dumps(front.task("guest", task["id"], "FAILED"))


def is_draining(server):
    """Asks for a run with no input, which a Hermes that takes work refuses with a 400."""
    headers = {"Authorization": f"Bearer {KEY}"}
    refusal = httpx.post(f"{server.url}/v1/runs", json={}, headers=headers, timeout=120)
    return (refusal.status_code, refusal.json()["error"]["code"]) == (503, "gateway_draining")


@pytest.mark.slow
def test_a_task_that_a_draining_hermes_refuses_completes_after_the_restart(tmp_path, model):
    with (
        hermes(tmp_path / "hermes", model.url) as old,
        gateway(tmp_path / "front", config(old), "--sweep-every", "2") as front,
    ):
        front.send("guest", "[[hold=draining name=draining]]", wait=False)
        eventually(lambda: model_calls(model, "draining"), "a live run")
        old.process.terminate()
        eventually(lambda: is_draining(old), "Hermes to drain")

        task = front.send("guest", "[[name=refused]]", wait=False)
        eventually(lambda: "busy" in status_text(front.task("guest", task["id"], "WORKING")), "503")
        assert is_draining(old)
        model.release("draining")
        old.process.wait(120)
        assert model_calls(model, "refused") == []

        with hermes(tmp_path / "hermes", model.url, port=old.port):
            assert answer(front.task("guest", task["id"], "COMPLETED")) == "t0 t1 t2"
        assert len(model_calls(model, "refused")) == 1


def test_a_run_outlives_three_workers_and_completes_once(short_lived, model):
    events = stream(short_lived, "watcher", "[[hold=long name=long]]")
    seen = until_output(events)
    outlast_workers(short_lived, 3)
    model.release("long")
    seen += events

    assert streamed_answer(seen) == "t0 t1 t2"
    states = [state(event["statusUpdate"]) for event in seen if "statusUpdate" in event]
    assert [it for it in states if it != "WORKING"] == ["COMPLETED"]
    assert len(model_calls(model, "long")) == 1
    assert short_lived.model_tokens(seen[0]["task"]) == tokens_of(1)


def test_approvals_survive_hand_overs(short_lived, hermes_server, model):
    first, second = hermes_server.removable("handed"), hermes_server.removable("handed1")
    task = short_lived.send("guest", "[[tool=rm2 name=handed]]", wait=False)
    approval = waiting(short_lived, task)
    outlast_workers(short_lived, 2)
    assert waiting(short_lived, task) == approval
    short_lived.cli("approvals", "approve", approval["approvalId"])

    # The event stream went with the first worker, so this one is found by polling.
    approval = waiting(short_lived, task)
    assert "rm -rf ./scratch_handed1" in approval["request"]
    short_lived.cli("approvals", "deny", approval["approvalId"])
    short_lived.task("guest", task["id"], "COMPLETED")
    assert (first.exists(), second.exists()) == (False, True)
    assert outcomes(short_lived, task) == ["approved", "denied"]
    assert len(model_calls(model, "handed")) == 3
    assert short_lived.model_tokens(task) == tokens_of(3)


def test_doctor_reaches_hermes(front):
    findings = {finding["check"]: finding["ok"] for finding in front.cli("doctor")}
    assert findings["agent ops"] and findings["task"]


def test_doctor_names_a_wrong_key(tmp_path, hermes_server):
    agent = hermes_server.agent(apiKey="not-the-key-0123456789abcdef")
    with (
        gateway(tmp_path, {"agents": {"ops": agent}, "peers": {"guest": {}}}) as front,
        pytest.raises(
            RuntimeError, match=r"refuses the key or token \(HTTP 401: invalid_api_key"
        ) as failure,
    ):
        front.cli("doctor")
    assert agent["apiKey"] not in str(failure.value)
