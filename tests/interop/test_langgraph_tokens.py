"""The model tokens of real LangGraph runs, against the calls that the model really got."""

import pytest

from clients.plain import approval_request, decision, reply, state
from harness.gateway import gateway
from harness.langgraph import ON_OPENAI, langgraph
from harness.process import eventually
from harness.scripted_model import scripted_model, tokens_of

pytestmark = pytest.mark.slow

# How many calls each graph makes before those of its agent.
ROUTING = {"asked": 0, "unstreamed": 0, "inner": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted_model(tmp_path_factory.mktemp("model")) as started:
        yield started


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    with langgraph(tmp_path_factory.mktemp("langgraph"), model_url=model.url) as started:
        yield started


@pytest.fixture(scope="module")
def config(server):
    graph = {"backend": "langgraph", "url": server.url}
    return {
        "agents": {name: graph | {"assistant": name} for name in ON_OPENAI},
        "peers": {name: {"mayApprove": [name]} for name in ON_OPENAI},
        "bindings": [{"peer": name, "agent": name} for name in ON_OPENAI],
    }


@pytest.fixture(scope="module")
def gw(tmp_path_factory, config):
    with gateway(tmp_path_factory.mktemp("gateway"), config) as started:
        yield started


@pytest.fixture
def calls(model):
    """How many the model has had in this test."""

    def count():
        return sum("messages" in entry for entry in model.log())

    before = count()
    return lambda: count() - before


@pytest.mark.parametrize("agent", ROUTING)
def test_each_task_of_a_thread_has_the_tokens_of_its_own_calls(gw, calls, agent):
    first = gw.send(agent, "[[tool=safe]]")
    second = gw.send(agent, "thanks", contextId=first["contextId"])

    made = [ROUTING[agent] + 2, ROUTING[agent] + 1]
    assert (state(first), state(second), calls()) == ("COMPLETED", "COMPLETED", sum(made))
    assert [gw.model_tokens(it) for it in (first, second)] == [tokens_of(it) for it in made]


@pytest.mark.parametrize("agent", ROUTING)
def test_the_runs_around_two_interrupts_add_up(gw, calls, agent):
    task = gw.send(agent, "[[tool=rm2]]")
    for made in (1, 2):
        assert gw.model_tokens(task) == tokens_of(ROUTING[agent] + made)
        approve = decision(approval_request(task)["approvalId"], "approve")
        task = reply(gw, agent, task, approve)["result"]["task"]

    assert (state(task), calls()) == ("COMPLETED", ROUTING[agent] + 3)
    assert gw.model_tokens(task) == tokens_of(calls())


@pytest.mark.parametrize("agent", ["asked", "inner"])
def test_a_run_that_is_rejoined_counts_each_call_once(tmp_path, config, model, calls, agent):
    with gateway(tmp_path, config, "--worker-timeout", "8") as gw:

        def hand_overs():
            return (gw.folder / "test-host.log").read_text().count("handing the task")

        # The call for the tool has ended by then, so each new worker is told of it again.
        task = gw.send(agent, f"[[tool=safe hold={agent}]]", wait=False)
        eventually(lambda: calls() == ROUTING[agent] + 2, "the last call")
        goal = hand_overs() + 2
        eventually(lambda: hand_overs() >= goal, "two hand-overs")
        model.release(agent)
        gw.task(agent, task["id"], "COMPLETED")

        assert calls() == ROUTING[agent] + 2
        assert gw.model_tokens(task) == tokens_of(calls())
        (used,) = gw.cli("usage", "--by", "agent")
        assert used["totalTokens"] == tokens_of(calls())["total"]


def test_a_run_that_ends_between_two_workers_has_all_its_tokens(
    tmp_path, config, server, model, calls
):
    with gateway(tmp_path, config, "--worker-timeout", "8", "--sweep-every", "1") as gw:
        task = gw.send("asked", "[[tool=safe hold=between]]", wait=False)
        eventually(lambda: calls() == 2, "the last call")
        gw.host("fail", {"services": ["lambda"]})

        def is_left_alone():
            return not any(it["busy"] and "worker" in it["function"] for it in gw.host("instances"))

        eventually(is_left_alone, "the worker to leave")
        model.release("between")
        eventually(lambda: server.newest_runs() == ["success"], "the run to end")
        gw.host("fail", {"services": []})
        gw.task("asked", task["id"], "COMPLETED")

        assert gw.model_tokens(task) == tokens_of(2)


def test_a_canceled_task_has_the_tokens_of_the_calls_that_had_ended(gw, model, calls):
    task = gw.send("asked", "[[tool=safe hold=canceled]]", wait=False)
    eventually(lambda: calls() == 2, "the second call")

    canceled = gw.rpc("asked", "CancelTask", {"id": task["id"]})["result"]

    model.release("canceled")
    assert (state(canceled), gw.model_tokens(task)) == ("CANCELED", tokens_of(1))


def test_a_graph_whose_client_asks_for_no_usage_has_unknown_tokens(gw, calls):
    task = gw.send("unasked", "[[tool=safe]]")

    assert (state(task), calls(), gw.model_tokens(task)) == ("COMPLETED", 2, None)
    (used,) = gw.cli("usage", "--agent", "unasked", "--by", "agent")
    assert (used["totalTokens"], used["tasksWithUnknownTokens"]) == (None, 1)


def test_a_call_that_the_graph_keeps_out_of_its_stream_is_not_counted(gw, calls):
    task = gw.send("unheard", "hello")

    assert (calls(), gw.model_tokens(task)) == (2, tokens_of(1))
