"""Real OpenClaw on the scripted model: as a backend, as an A2A peer, and as a config to import."""

import base64
import json
import re
import subprocess
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import httpx
import pytest

from clients.plain import (
    artifact_updates,
    state,
    status_text,
    stream,
    streamed_answer,
    until_output,
)
from harness.gateway import answer, gateway
from harness.openclaw import CHANNEL_TOKEN, OUTBOUND_TOKEN, OWNER_TOKEN, openclaw
from harness.process import BIN, environment, eventually, serving
from harness.scripted_model import plan, scripted_model, text_of, tokens_of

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
        tmp_path_factory.mktemp("openclaw"),
        model.url,
        empty_gateway.endpoint,
        rateLimitPerMinute=120,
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
        "peers": {
            "buyer": {},
            "seller": {},
            "watcher": {"stream": "tokens"},
            "claw": channel | {"token": OUTBOUND_TOKEN},
        },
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


def test_a_stream_has_the_answer_once_and_whole(gw):
    seen = list(stream(gw, "buyer", "[[delay=0.3]]"))

    [(text, appends, is_last)] = artifact_updates(seen)
    assert (text.strip(), appends, is_last) == ("t0 t1 t2", False, True)
    assert state(seen[-1]["statusUpdate"]) == "COMPLETED"


def test_tokens_stream_while_the_model_is_still_writing(gw, model):
    events = stream(gw, "watcher", "[[hold=stream]]")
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


def test_each_task_of_a_session_has_the_tokens_of_its_own_model_calls(gw, model):
    for script, calls in [("", 1), ("tool=safe", 2), ("", 1)]:
        before = len(model.log())
        task = gw.send("buyer", f"[[{script}]]", contextId="counted")

        assert (state(task), len(model.log()) - before) == ("COMPLETED", calls)
        assert gw.model_tokens(task) == tokens_of(calls)


def test_the_tokens_of_an_answer_that_was_cut_short_are_counted(gw):
    assert gw.model_tokens(gw.send("buyer", "[[finish=length]]")) == tokens_of(1)


def test_the_tokens_behind_openclaws_channel_are_unknown(gw):
    task = gw.send("buyer", "hello", contextId="to-channel")

    assert (state(task), gw.model_tokens(task)) == ("COMPLETED", None)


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
    task = gw.send("watcher", "[[tokens=2000 delay=0.1]]", wait=False)
    eventually(lambda: answer(gw.task("watcher", task["id"], "WORKING")), "the first token")

    canceled = gw.rpc("watcher", "CancelTask", {"id": task["id"]})["result"]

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


def call_channel(claw, request):
    headers = {"Authorization": f"Bearer {CHANNEL_TOKEN}"}
    return httpx.post(f"{claw.url}/a2a/v1", json=request, headers=headers, timeout=120)


@contextmanager
def recorded_channel(claw):
    """A proxy's URL, and the replies that OpenClaw has given through it."""
    replies = []

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = call_channel(claw, request)
            replies.append(reply.text)
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.send_header("Content-Length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

        def log_message(self, *_):
            pass

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Proxy)) as proxy:
        yield f"http://127.0.0.1:{proxy.server_port}/a2a/v1", replies


def test_three_long_tasks_leave_room_in_the_channels_default_rate_limit(tmp_path, model):
    allowance, refusal = 30, "rate limited"
    with (
        gateway(tmp_path / "gateway", None) as gw,
        openclaw(tmp_path / "openclaw", model.url, gw.endpoint) as claw,
        recorded_channel(claw) as (url, replies),
    ):
        agent = {"backend": "a2a", "url": url, "apiKey": CHANNEL_TOKEN}
        gw.apply({"agents": {"channel": agent}, "peers": {"buyer": {}}})
        long = [gw.send("buyer", "[[hold=crowd]]", wait=False)["id"] for _ in range(3)]
        eventually(lambda: len(replies) >= 24, "most of the allowance to be used", 300)

        short = gw.send("buyer", "[[tokens=1]]", wait=False)["id"]
        assert answer(gw.task("buyer", short, "COMPLETED")).strip() == "t0"
        eventually(lambda: len(replies) > allowance, "more calls than one minute allows")
        for task in long:
            gw.task("buyer", task, "WORKING")
        model.release("crowd")
        for task in long:
            assert answer(gw.task("buyer", task, "COMPLETED")).strip() == "t0 t1 t2"
        assert [it for it in replies if refusal in it] == []

        # The limit was in force, and those are its words.
        poll = {"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": "none"}}
        assert any(refusal in call_channel(claw, poll).text for _ in range(allowance + 1))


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
