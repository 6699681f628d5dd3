"""The official clients, with their default time-outs, against the shipped binaries."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from clients.official import CLIENTS, official_client
from clients.plain import artifact_updates, state, streamed_answer, until_output
from harness.gateway import answer, gateway
from harness.process import eventually
from harness.scripted_model import tokens_of


@pytest.fixture(scope="module")
def front(tmp_path_factory, model):
    config = {
        "agents": {"llm": {"backend": "openai", "url": model.url, "model": "scripted"}},
        "peers": {"buyer": {}, "watcher": {"stream": "tokens"}},
    }
    with gateway(tmp_path_factory.mktemp("clients"), config) as started:
        yield started


def clients_of(front, peer):
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(official_client(name, front.url, front.tokens[peer]))
            for name in CLIENTS
        }


@pytest.fixture(scope="module")
def clients(front):
    yield from clients_of(front, "buyer")


@pytest.fixture(scope="module")
def watchers(front):
    yield from clients_of(front, "watcher")


@pytest.fixture(params=CLIENTS)
def watcher(request, watchers):
    """A client of the peer that gets tokens."""
    return watchers[request.param]


@pytest.fixture(params=CLIENTS)
def client(request, clients):
    return clients[request.param]


def polled(client, task):
    def ended():
        now = client.task("get", id=task["id"])
        return None if state(now) in {"SUBMITTED", "WORKING"} else now

    return eventually(ended, "the task to end")


def test_a_send_finds_the_card_under_the_stage_and_returns_the_answer(front, client):
    assert front.url.endswith("/v1/")
    task = client.task("send", text="[[tokens=2]]")
    assert (state(task), answer(task)) == ("COMPLETED", "t0 t1 ")
    assert client.task("get", id=task["id"]) == task


def test_a_model_that_counts_only_when_asked_tells_each_tasks_tokens(front):
    first = front.send("buyer", "Hello")
    cut_short = front.send("buyer", "[[finish=length]]", contextId=first["contextId"])
    assert [front.model_tokens(it) for it in (first, cut_short)] == [tokens_of(1)] * 2


def test_a_task_that_is_not_waited_for_can_be_polled(client, model):
    hold = uuid.uuid4().hex
    task = client.task("start", text=f"[[hold={hold}]]")
    assert state(task) == state(client.task("get", id=task["id"])) == "WORKING"
    model.release(hold)
    task = polled(client, task)
    assert (state(task), answer(task)) == ("COMPLETED", "t0 t1 t2 ")


def test_a_stream_delivers_the_answer_once_and_whole(client):
    events = list(client.events("stream", text="[[delay=0.3]]"))
    assert artifact_updates(events) == [("t0 t1 t2 ", False, True)]
    assert state(events[-1]["statusUpdate"]) == "COMPLETED"


def test_a_stream_of_tokens_delivers_output_while_the_agent_still_works(watcher, model):
    hold = uuid.uuid4().hex
    stream = watcher.events("stream", text=f"[[hold={hold}]]")
    early = until_output(stream)
    model.release(hold)
    events = early + list(stream)
    assert streamed_answer(early) == "t0 "
    assert state(events[-1]["statusUpdate"]) == "COMPLETED"
    stored = watcher.task("get", id=events[0]["task"]["id"])
    assert streamed_answer(events) == answer(stored) == "t0 t1 t2 "


def test_a_cancel_hangs_up_on_the_model(watcher, model):
    name = uuid.uuid4().hex
    task = watcher.task("start", text=f"[[tokens=1000 delay=0.1 name={name}]]")
    eventually(lambda: answer(watcher.task("get", id=task["id"])), "the first output")
    assert state(watcher.task("cancel", id=task["id"])) == "CANCELED"
    eventually(lambda: any(e.get("hung_up", {}).get("name") == name for e in model.log()), "EOF")
    assert state(watcher.task("get", id=task["id"])) == "CANCELED"


@pytest.mark.parametrize("name", CLIENTS)
def test_a_missing_task_raises_the_sdks_own_error(clients, name):
    expected = "A2AClientJSONRPCError" if name == "python-0.3" else "TaskNotFoundError"
    assert list(clients[name].events("get", id=str(uuid.uuid4()))) == [{"raised": expected}]


def with_a_silent_agent(clients, do):
    """Each client's events. They wait side by side, to spend the 12 s once."""
    with ThreadPoolExecutor(len(clients)) as pool:
        events = pool.map(lambda it: list(it.events(do, text="[[wait=12]]")), clients.values())
        return dict(zip(clients, events, strict=True))


def test_a_blocking_send_outlasts_an_agent_that_is_silent_for_12_seconds(clients):
    for name, (event,) in with_a_silent_agent(clients, "send").items():
        assert "task" in event, name
        assert (state(event["task"]), answer(event["task"])) == ("COMPLETED", "t0 t1 t2 "), name


def test_a_stream_outlasts_an_agent_that_is_silent_for_12_seconds(clients):
    for name, events in with_a_silent_agent(clients, "stream").items():
        assert streamed_answer(events) == "t0 t1 t2 ", name
        assert state(events[-1]["statusUpdate"]) == "COMPLETED", name


@pytest.mark.parametrize("name", ["python-1", "javascript"])
def test_hermes_remembers_a_context_and_only_that_one(tmp_path, hermes_server, name):
    config = {"agents": {"hermes": hermes_server.agent()}, "peers": {"buyer": {}}}
    with (
        gateway(tmp_path, config) as front,
        official_client(name, front.url, front.tokens["buyer"]) as client,
    ):

        def ask(context, text):
            return answer(polled(client, client.task("start", text=text, contextId=context)))

        assert ask("Ctx", "I am Ada [[tokens=1]]").strip() == "t0"
        assert json.loads(ask("Ctx", "[[echo=1]]"))["seen"] == [
            ["user", "I am Ada [[tokens=1]]"],
            ["assistant", "t0"],
            ["user", "[[echo=1]]"],
        ]
        assert json.loads(ask("ctx", "[[echo=1]]"))["seen"] == [["user", "[[echo=1]]"]]
