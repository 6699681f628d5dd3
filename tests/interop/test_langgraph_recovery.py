"""What is left on the real LangGraph server after a task that ended badly."""

import base64
import uuid
from contextlib import contextmanager

import pytest

from clients.plain import state
from harness.gateway import answer, gateway
from harness.langgraph import langgraph
from harness.process import eventually

pytestmark = pytest.mark.slow

AGENTS = ["react", "tools", "nested"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With one job slot, as it has by default."""
    with langgraph(tmp_path_factory.mktemp("langgraph"), jobs=1) as started:
        yield started


@pytest.fixture(scope="module")
def gw(tmp_path_factory, server):
    config = server.config(
        hasty={"assistant": "react", "timeoutMs": 2000},
        timed={"assistant": "react", "timeoutMs": 10_000},
        seeing={"assistant": "tools", "images": True},
    )
    with gateway(tmp_path_factory.mktemp("gateway"), config) as started:
        yield started


@pytest.fixture
def name():
    """For a side effect that no other test has."""
    return uuid.uuid4().hex


@contextmanager
def slot_taken(server):
    """Keeps the job slot busy. Afterwards, every run that waited for it has had its turn."""
    name = uuid.uuid4().hex

    def run(text):
        return {"assistant_id": "tools", "input": {"messages": [{"role": "user", "content": text}]}}

    thread = server.call("threads", {})["thread_id"]
    server.call(f"threads/{thread}/runs", run(f"call slow {name}"))
    server.wait_for(f"{name} began")
    try:
        yield
    finally:
        server.release(name)
        server.call(f"threads/{thread}/runs/wait", run("last in line"))


def wait_until_pending(server):
    eventually(lambda: server.newest_runs() == ["pending"], "the run to wait for the slot")


def cancel(gw, peer, task):
    gw.rpc(peer, "CancelTask", {"id": task["id"]})
    gw.task(peer, task["id"], "CANCELED")


def assert_context_works(gw, peer, task, *earlier):
    """The model, which refuses a broken history, still has what the user said."""
    after = gw.send(peer, "next", contextId=task["contextId"])
    assert (state(after), answer(after)) == ("COMPLETED", " | ".join([*earlier, "next"]))


def test_a_canceled_task_that_waited_for_the_slot_never_runs(gw, server, name):
    with slot_taken(server):
        task = gw.send("react", f"call note {name}", wait=False)
        wait_until_pending(server)

        cancel(gw, "react", task)

        assert server.newest_runs() == ["interrupted"]
    assert server.effects(name) == 0
    assert_context_works(gw, "react", task)


def test_a_task_that_timed_out_waiting_for_the_slot_never_runs(gw, server, name):
    with slot_taken(server):
        task = gw.send("hasty", f"call note {name}")

        assert state(task) == "FAILED"
        eventually(lambda: server.newest_runs() == ["interrupted"], "the run to be canceled")
    assert server.effects(name) == 0


def test_a_run_that_waits_for_the_slot_is_handed_over_and_tells_why_it_failed(tmp_path, server):
    with gateway(tmp_path, server.config(), "--worker-timeout", "8") as gw:
        with slot_taken(server):
            task = gw.send("react", "call broken SKU-9", wait=False)
            eventually(
                lambda: [
                    call
                    for call in gw.host("invocations")
                    if "worker" in call["function"] and call.get("ok")
                ],
                "the first worker to leave",
            )

        gw.task("react", task["id"], "FAILED")

        assert "SKU-9 is discontinued" in gw.cli("tasks", "show", task["id"])["failure"]["message"]
    assert server.newest_runs() == ["error"]


@pytest.mark.parametrize("agent", AGENTS)
def test_the_context_works_after_a_cancel_in_one_of_two_tools(gw, server, agent, name):
    text = f"call note {name} and slow {name}"
    task = gw.send(agent, text, wait=False)
    server.wait_for(name)
    server.wait_for(f"{name} began")

    cancel(gw, agent, task)

    assert_context_works(gw, agent, task, text)
    assert (server.effects(name), server.effects(f"{name} began")) == (1, 1)


def test_the_context_works_while_a_canceled_tool_runs_on_in_its_thread(gw, server, name):
    text = f"call stubborn {name}"
    task = gw.send("react", text, wait=False)
    server.wait_for(f"{name} began")

    cancel(gw, "react", task)

    assert_context_works(gw, "react", task, text)
    server.release(name)
    server.wait_for(f"{name} ended")
    assert_context_works(gw, "react", task, text, "next")


def test_the_context_works_after_a_timeout_in_a_tool(gw, server, name):
    text = f"call slow {name}"
    task = gw.send("timed", text)
    assert (state(task), server.effects(f"{name} began")) == ("FAILED", 1)

    assert_context_works(gw, "timed", task, text)


@pytest.mark.parametrize(
    ("agent", "text"), [*((agent, "call broken SKU-9") for agent in AGENTS), ("tools", "garble")]
)
def test_the_context_works_after_a_tool_call_that_went_wrong(gw, agent, text):
    task = gw.send(agent, text)
    assert state(task) == "FAILED"

    assert_context_works(gw, agent, task, text)


@pytest.mark.parametrize(
    ("agent", "calls"),
    [
        *((agent, "note other and guarded") for agent in AGENTS),
        ("reviewed", "note other and note"),
        ("reviewed_per_call", "note"),
    ],
)
def test_the_context_works_after_an_abandoned_interrupt(gw, server, agent, calls, name):
    text = f"call {calls} {name}"
    task = gw.send(agent, text)
    assert state(task) == "INPUT_REQUIRED"

    cancel(gw, agent, task)

    assert_context_works(gw, agent, task, text)
    assert server.effects(name) == 0


def test_a_tool_call_without_a_result_is_mended_further_back_too(gw, server):
    task = gw.send("react", "call broken SKU-9")
    later = {"assistant_id": "react", "input": {"messages": [{"role": "user", "content": "two"}]}}
    assert "__error__" in server.call(f"{server.newest_thread()}/runs/wait", later)

    assert_context_works(gw, "react", task, "call broken SKU-9", "two")
    assert_context_works(gw, "react", task, "call broken SKU-9", "two", "next")


def test_a_thread_may_outgrow_the_largest_reply_that_the_gateway_holds(gw, name):
    image = {"raw": base64.b64encode(bytes(740_000)).decode(), "mediaType": "image/png"}
    for turn in range(1, 16):
        task = gw.send("seeing", "", contextId=name, parts=[{"text": "look"}, image])
        assert (state(task), answer(task).count("look")) == ("COMPLETED", turn)

    paused = gw.send("seeing", f"call guarded {name}", contextId=name)
    assert state(paused) == "INPUT_REQUIRED"
    cancel(gw, "seeing", paused)

    after = gw.send("seeing", "next", contextId=name)
    assert (state(after), answer(after).count("look")) == ("COMPLETED", 15)


@pytest.mark.parametrize("agent", ["react", "tools", "nested"])
@pytest.mark.parametrize(
    ("sizes", "kept"), [([10, 6000], "a"), ([1500, 1500, 1500, 1500], "c")], ids=["one", "many"]
)
def test_the_context_works_after_it_outgrew_the_model(gw, agent, sizes, kept, name):
    texts = {mark: mark * size for mark, size in zip("abcd", sizes, strict=False)}
    *fitting, last = [gw.send(agent, text, contextId=name) for text in texts.values()]
    assert {state(task) for task in fitting} == {"COMPLETED"}
    assert state(last) == "FAILED"

    assert_context_works(gw, agent, last, texts[kept])
