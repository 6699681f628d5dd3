"""Real OpenClaw on the scripted model: as a backend, as an A2A peer, and as a config to import."""

import base64
import json
import re
import subprocess
from unittest.mock import patch

import pytest

from clients.plain import state, status_text, stream, streamed_answer, until_output
from harness.gateway import answer, gateway
from harness.openclaw import CHANNEL_TOKEN, OUTBOUND_TOKEN, OWNER_TOKEN, openclaw
from harness.process import BIN, environment, eventually
from harness.scripted_model import plan, scripted_model, text_of

pytestmark = pytest.mark.slow

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # OpenClaw follows each prompt with a user message of its own, which would hide the script.
    def plan_from_the_prompt(messages):
        return plan([m for m in messages if not text_of(m).startswith("<<<BEGIN_OPENCLAW")])

    with (
        patch("harness.scripted_model.plan", plan_from_the_prompt),
        scripted_model(tmp_path_factory.mktemp("model")) as started,
    ):
        yield started


@pytest.fixture(scope="module")
def empty_gateway(tmp_path_factory):
    with gateway(tmp_path_factory.mktemp("gateway"), None) as started:
        yield started


@pytest.fixture(scope="module")
def claw(tmp_path_factory, model, empty_gateway):
    with openclaw(
        tmp_path_factory.mktemp("openclaw"), model.url, empty_gateway.endpoint
    ) as started:
        yield started


def config(claw):
    server = {"url": claw.url, "apiKey": OWNER_TOKEN, "allowOwnerTools": True, "shared": True}
    channel = {"url": f"{claw.url}/a2a/v1", "outboundToken": CHANNEL_TOKEN}
    return {
        "defaultAgent": "front",
        "defaults": {"openclaw": server},
        "agents": {
            "front": {"backend": "openclaw", "agent": "main"},
            "back": {"backend": "openclaw", "agent": "ops"},
            "channel": {"backend": "a2a", "peer": "claw"},
            "echo": {"backend": "echo"},
        },
        "peers": {"buyer": {}, "seller": {}, "claw": channel | {"token": OUTBOUND_TOKEN}},
        "bindings": [
            {"peer": "buyer:to-ops", "agent": "back"},
            {"peer": "buyer:to-channel", "agent": "channel"},
            {"peer": "claw", "agent": "echo"},
        ],
    }


@pytest.fixture(scope="module")
def gw(empty_gateway, claw):
    empty_gateway.apply(config(claw))
    empty_gateway.tokens["claw"] = OUTBOUND_TOKEN
    return empty_gateway


def ask(gw, model, peer, text, **fields):
    """What the model was given for a task that completes."""
    task = gw.send(peer, text, **fields)
    assert (state(task), answer(task).strip()) == ("COMPLETED", "t0 t1 t2"), task
    return json.dumps([entry for entry in model.log() if "messages" in entry][-1]["messages"])


def command(*arguments):
    line = [BIN / "a2a-gateway", *arguments]
    return subprocess.run(line, env=environment(), capture_output=True, text=True, check=False)


def test_the_answer_streams_while_the_model_is_still_writing(gw, model):
    events = stream(gw, "buyer", "[[hold=stream]]")
    seen = until_output(events)
    assert streamed_answer(seen).strip() == "t0"

    model.release("stream")
    seen += events

    assert streamed_answer(seen).strip() == "t0 t1 t2"
    assert state(seen[-1]["statusUpdate"]) == "COMPLETED"


@pytest.mark.parametrize(("context", "agent"), [("unbound", "main"), ("to-ops", "ops")])
def test_the_agent_setting_selects_openclaws_agent(gw, model, context, agent):
    prompt = ask(gw, model, "buyer", "hello", contextId=context)

    assert set(re.findall(r"agent=(\w+) \|", prompt)) == {agent}


def test_a_session_remembers_its_own_turns_only(gw, model):
    ask(gw, model, "buyer", "the word is quince", contextId="deal")

    assert "quince" not in ask(gw, model, "seller", "which word?", contextId="deal")
    assert "quince" not in ask(gw, model, "buyer", "which word?", contextId="DEAL")
    assert "quince" in ask(gw, model, "buyer", "which word?", contextId="deal")


def test_an_image_and_a_text_file_reach_the_model(gw, model):
    notes = base64.b64encode(b"forty crates of medlars").decode()
    parts = [
        {"text": "read these"},
        {"raw": PIXEL, "mediaType": "image/png", "filename": "pixel.png"},
        {"raw": notes, "mediaType": "text/plain; charset=utf-8", "filename": "notes.txt"},
        {"raw": notes, "mediaType": "application/zip", "filename": "bundle.zip"},
    ]

    prompt = ask(gw, model, "buyer", "", parts=parts)

    assert "data:image/png;base64," in prompt
    assert "forty crates of medlars" in prompt
    assert "could not be delivered: bundle.zip" in prompt


def test_a_file_needs_no_text_beside_it(gw, model):
    prompt = ask(gw, model, "buyer", "", parts=[{"raw": PIXEL, "mediaType": "image/png"}])

    assert "data:image/png;base64," in prompt


def test_cancel_aborts_the_model_call(gw, model):
    script = {"tokens": "2000", "delay": "0.1"}
    task = gw.send("buyer", "[[tokens=2000 delay=0.1]]", wait=False)
    eventually(lambda: answer(gw.task("buyer", task["id"], "WORKING")), "the first token")

    canceled = gw.rpc("buyer", "CancelTask", {"id": task["id"]})["result"]

    assert state(canceled) == "CANCELED"
    eventually(lambda: {"hung_up": script} in model.log(), "OpenClaw to hang up on the model")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("[[fail=400]]", "The agent reported an error."),
        ("[[finish=length]]", "The agent's answer was cut short."),
    ],
)
def test_a_model_that_does_not_finish_fails_the_task(gw, script, reason):
    task = gw.send("buyer", script)

    assert (state(task), status_text(task)) == ("FAILED", reason)
    assert "scripted failure" not in json.dumps(task)


@pytest.mark.parametrize("consent", ["allowOwnerTools", "shared"])
def test_apply_refuses_the_backend_without_consent(gw, claw, consent):
    unsafe = config(claw)
    del unsafe["defaults"]["openclaw"][consent]

    with pytest.raises(RuntimeError, match=f"Safe set-ups.*set {consent}: true"):
        gw.apply(unsafe)


def test_doctor_reaches_both_of_openclaws_doors(gw):
    passed = {finding["check"] for finding in gw.cli("doctor") if finding["ok"]}

    assert {"agent front", "agent channel"} <= passed


def test_openclaws_message_send_reaches_us(gw, claw):
    claw.cli("message", "send", "--channel", "a2a", "--target", "a2a:gateway", "--message", "ping")

    [task] = gw.rpc("claw", "ListTasks", {})["result"]["tasks"]
    assert task["contextId"] == "ctx-oc-gateway"
    assert answer(gw.task("claw", task["id"], "COMPLETED")) == "ping"


def test_our_a2a_backend_reaches_openclaws_channel(gw, model):
    ask(gw, model, "buyer", "the word is sloe", contextId="to-channel")

    prompt = ask(gw, model, "buyer", "which word?", contextId="to-channel")

    assert "session=agent:ops:a2a:default:direct:gateway:" in prompt
    assert "sloe" in prompt


def test_the_config_that_openclaw_runs_on_imports(claw, tmp_path):
    imported = command("import-openclaw", claw.config_file)
    assert imported.returncode == 0, imported.stderr
    file = tmp_path / "gateway.json5"
    file.write_text(imported.stdout)

    checked = command("check", file)

    assert checked.returncode == 0, checked.stderr
    ours = json.loads(imported.stdout)
    assert ours["peers"]["gateway"]["token"] == CHANNEL_TOKEN
    assert ours["bindings"] == [{"peer": "gateway", "agent": "ops"}]
    assert (ours["defaultAgent"], ours["exposeAgents"]) == ("main", ["main", "ops"])
    assert ours["rateLimitPerMinute"] == 120
    assert "not carried: peers.legacy.token" in imported.stderr
    assert "not carried: gateway.auth" in imported.stderr
    assert OWNER_TOKEN not in imported.stdout + imported.stderr
