"""What peers get from graphs as people write them, on the real development server."""

import json
import uuid

import httpx
import pytest

from clients.plain import decision, reply, state, status_text, streamed_answer
from harness.gateway import answer, gateway
from harness.langgraph import langgraph
from harness.process import eventually

pytestmark = pytest.mark.slow

ASK_FOR_TOKENS = {"A2A-Extensions": "urn:a2a-gateway:tokens:v1"}
WITH_CONTEXT, WITH_CONFIG = str(uuid.uuid4()), str(uuid.uuid4())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with langgraph(tmp_path_factory.mktemp("langgraph")) as started:
        for assistant in (
            {"assistant_id": WITH_CONTEXT, "context": {"tone": "dry"}},
            {"assistant_id": WITH_CONFIG, "config": {"configurable": {"tone": "dry"}}},
        ):
            started.call("assistants", assistant | {"graph_id": "introspective"})
        yield started


@pytest.fixture(scope="module")
def gw(tmp_path_factory, server):
    config = server.config(
        live={"assistant": "routed"},
        candid={"assistant": "tools", "showFailures": True},
        report={"assistant": "reporting", "outputKey": "report"},
        total={"assistant": "tally", "outputKey": "total"},
        curious={"assistant": "asking", "pauses": "questions"},
        curious_per_call={"assistant": "reviewed_per_call", "pauses": "questions"},
        hasty={"assistant": "reviewed", "approvalTimeoutMs": 1000},
        hasty_per_call={"assistant": "reviewed_per_call", "approvalTimeoutMs": 1000},
        with_context={"assistant": WITH_CONTEXT},
        with_config={"assistant": WITH_CONFIG},
    )
    config["peers"]["live"]["stream"] = "tokens"
    for peer in ("hasty", "hasty_per_call"):
        config["peers"][peer] = {}
    with gateway(tmp_path_factory.mktemp("gateway"), config) as started:
        yield started


@pytest.fixture
def name():
    """For a side effect that no other test has."""
    return uuid.uuid4().hex


def message(text, **fields):
    return {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": text}]} | fields


def read(gw, peer, method, params, headers):
    """Every result of a call: one, or those of a stream."""
    response = httpx.post(
        gw.endpoint,
        json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params},
        headers={"Authorization": f"Bearer {gw.tokens[peer]}"} | headers,
        timeout=180,
    ).raise_for_status()
    frames = [line[5:] for line in response.text.splitlines() if line.startswith("data:")]
    return [json.loads(frame)["result"] for frame in frames or [response.text]]


def streamed(gw, peer, text, headers):
    return read(gw, peer, "SendStreamingMessage", {"message": message(text)}, headers)


def texts(events):
    """Of each artifact update."""
    updates = [event["artifactUpdate"] for event in events if "artifactUpdate" in event]
    return [answer({"artifacts": [update["artifact"]]}) for update in updates]


def output(task):
    """The text or data of each part of a completed task's answer."""
    assert state(task) == "COMPLETED", task
    parts = [part for artifact in task["artifacts"] for part in artifact["parts"]]
    return [part["text"] if "text" in part else {"data": part["data"]} for part in parts]


def decide(gw, peer, task, verdict):
    assert state(task) == "INPUT_REQUIRED", task
    [approval] = [
        approval
        for approval in gw.cli("tasks", "show", task["id"])["approvals"]
        if approval["outcome"] == "waiting"
    ]
    return reply(gw, peer, task, decision(approval["approvalId"], verdict))["result"]["task"]


def inbox_request(*allowed):
    config = {f"allow_{it}": it in allowed for it in ("accept", "edit", "ignore", "respond")}
    return {"action_request": {"action": "send_mail", "args": {"to": "Ada"}}, "config": config}


@pytest.mark.parametrize("agent", ["react", "tools", "nested"])
def test_the_answer_is_what_the_agent_says_after_its_tools(gw, server, agent, name):
    assert output(gw.send(agent, f"call note {name}")) == [f"noted {name}"]
    assert server.effects(name) == 1


def test_content_blocks_give_all_their_text_and_no_reasoning(gw):
    events = streamed(gw, "live", "blocks", {})

    assert output(gw.send("tools", "blocks")) == ["Ten miles."]
    assert streamed_answer(events) == "Ten miles."
    assert "thoughts" not in json.dumps(events)


@pytest.mark.parametrize("agent", ["react", "tools"])
def test_a_tool_can_return_the_answer_directly(gw, agent):
    assert output(gw.send(agent, "call direct Oslo")) == ["straight from Oslo"]


def test_a_structured_response_is_data_in_each_turn_that_makes_one(gw, name):
    def send(text):
        return output(gw.send("structured", text, contextId=name))

    assert send("call Place Oslo") == [{"data": {"name": "Oslo"}}]
    assert send("call Place Oslo") == [{"data": {"name": "Oslo"}}]
    assert send("thanks") == ["call Place Oslo | call Place Oslo | thanks"]


def test_a_structured_response_left_from_an_earlier_turn_is_no_answer(gw, name):
    def send(text):
        return output(gw.send("react_structured", text, contextId=name))

    assert send("Oslo") == ["Oslo", {"data": {"name": "Oslo"}}]
    assert send("call direct Bergen") == ["straight from Bergen"]


@pytest.mark.parametrize(
    ("agent", "text", "expected"),
    [
        ("report", '"Ten miles."', "Ten miles."),
        ("report", '{"miles": 10}', {"data": {"miles": 10}}),
        ("total", "count", {"data": 1}),
    ],
)
def test_the_output_key_holds_the_answer(gw, agent, text, expected):
    assert output(gw.send(agent, text)) == [expected]


@pytest.mark.parametrize(
    ("agent", "text"),
    [("tally", "count"), ("silent", "hello"), ("report", "null"), ("tools", "garble")],
)
def test_a_run_that_succeeds_without_an_answer_fails_the_task(gw, agent, text):
    task = gw.send(agent, text)

    assert (state(task), answer(task)) == ("FAILED", "")


def test_an_agent_inside_a_graph_streams_before_its_node_ends(gw, server, name):
    task = gw.send("live", f"call slow {name}", wait=False)

    eventually(lambda: "Looking." in answer(gw.task("live", task["id"], "WORKING")), "its tokens")

    server.release(name)
    assert output(gw.task("live", task["id"], "COMPLETED")) == [f"finished {name}"]


def test_each_token_of_a_graph_and_its_subgraph_is_streamed_once(gw):
    events = streamed(gw, "live", "one two three", {})

    # Tokens that are not yet stored when the answer comes may be left out.
    assert "private routing notesone two three".startswith("".join(texts(events)[:-1]))
    assert streamed_answer(events) == "one two three"


@pytest.mark.parametrize("headers", [{}, ASK_FOR_TOKENS], ids=["default", "asking"])
@pytest.mark.parametrize(
    ("text", "ending", "shown"),
    [("one two", "COMPLETED", ["one two"]), ("call broken SKU-9", "FAILED", [])],
)
def test_inner_model_text_needs_the_operators_grant(gw, headers, text, ending, shown):
    events = streamed(gw, "routed", text, headers)
    polled = read(gw, "routed", "GetTask", {"id": events[0]["task"]["id"]}, headers)
    listed = read(gw, "routed", "ListTasks", {"includeArtifacts": True}, headers)

    assert (state(events[-1]["statusUpdate"]), texts(events)) == (ending, shown)
    assert "private" not in json.dumps([events, polled, listed])


@pytest.mark.parametrize("headers", [{}, ASK_FOR_TOKENS], ids=["default", "asking"])
def test_inner_model_text_is_not_shown_during_a_run_or_after_a_cancel(gw, server, headers, name):
    task = {"id": gw.send("routed", f"call slow {name}", wait=False)["id"]}
    server.wait_for(f"{name} began")

    seen = [read(gw, "routed", it, task, headers)[0] for it in ("GetTask", "CancelTask", "GetTask")]

    assert state(seen[-1]) == "CANCELED"
    assert "private" not in json.dumps(seen)


@pytest.mark.parametrize(("agent", "peer_reads_it"), [("nested", False), ("candid", True)])
def test_a_tools_exception_is_kept_for_the_operator(gw, agent, peer_reads_it):
    task = gw.send(agent, "call broken SKU-9")

    assert state(task) == "FAILED"
    assert "SKU-9 is discontinued" in gw.cli("tasks", "show", task["id"])["failure"]["message"]
    assert ("discontinued" in json.dumps(task)) == peer_reads_it


@pytest.mark.parametrize(("verdict", "runs"), [("approve", 1), ("deny", 0)])
@pytest.mark.parametrize(
    ("agent", "tool"),
    [
        ("react", "guarded"),
        ("nested", "guarded"),
        ("reviewed", "note"),
        ("curious_per_call", "note"),
    ],
)
def test_a_tool_that_waits_runs_once_if_approved(gw, server, agent, tool, verdict, runs, name):
    task = gw.send(agent, f"call {tool} {name}")
    assert server.effects(name) == 0

    [said] = output(decide(gw, agent, task, verdict))

    assert server.effects(name) == runs
    assert (said == f"noted {name}") == (verdict == "approve")
    assert "in time" not in said


@pytest.mark.parametrize("agent", ["hasty", "hasty_per_call"])
def test_the_model_is_told_that_a_review_was_not_decided_in_time(gw, server, agent, name):
    task = gw.send(agent, f"call note {name}", wait=False)

    assert "in time" in answer(gw.task(agent, task["id"], "COMPLETED"))
    assert server.effects(name) == 0


def test_an_interrupt_is_seen_when_a_subgraph_beside_it_ends_later(gw, name):
    task = gw.send("forked", f"call note {name}")
    assert (state(task), status_text(task)) == ("INPUT_REQUIRED", "Sign off?")

    assert output(decide(gw, "forked", task, "approve")) == ["true"]


@pytest.mark.parametrize(
    ("value", "verdict", "responses"),
    [
        ([inbox_request("accept", "ignore")], "approve", ["accept"]),
        (inbox_request("accept", "ignore"), "approve", ["accept"]),
        ([inbox_request("accept", "ignore")] * 2, "approve", ["accept", "accept"]),
        ([inbox_request("accept", "ignore")], "deny", ["ignore"]),
        (inbox_request("accept", "respond"), "deny", ["response"]),
    ],
)
def test_an_agent_inbox_request_gets_a_response_that_it_allows(gw, value, verdict, responses):
    task = gw.send("curious", json.dumps(value))

    [resumed] = output(decide(gw, "curious", task, verdict))

    assert [response["type"] for response in json.loads(resumed)] == responses
    assert all("args" in response for response in json.loads(resumed))


def test_an_agent_inbox_request_that_cannot_be_accepted_can_be_a_question(gw):
    task = gw.send("curious", json.dumps([inbox_request("respond")]))

    [resumed] = output(reply(gw, "curious", task, {"text": "May"})["result"]["task"])

    assert json.loads(resumed) == [{"type": "response", "args": "May"}]


def test_an_interrupt_marked_as_a_question_is_one_among_approvals(gw):
    task = gw.send("asking", json.dumps({"a2a": "question", "text": "Which month?"}))
    assert state(task) == "INPUT_REQUIRED"
    assert gw.cli("tasks", "show", task["id"])["approvals"] == []

    assert output(reply(gw, "asking", task, {"text": "May"})["result"]["task"]) == ['"May"']


def test_an_interrupt_marked_as_an_approval_is_one_among_questions(gw):
    task = gw.send("curious", json.dumps({"a2a": "approval", "text": "Pay?"}))
    assert "error" in reply(gw, "curious", task, {"text": "yes"})

    assert output(decide(gw, "curious", task, "deny")) == ["false"]


def test_a_graph_learns_who_calls_and_metadata_cannot_forge_it(gw):
    forged = {"tenant": "other", "peer": "admin", "taskId": "t", "contextId": "c"}
    metadata = forged | {"a2a_caller": forged, "configurable": {"a2a_caller": forged}, "tone": "x"}
    params = {"message": message("who", metadata=metadata), "metadata": metadata | {"order": 7}}

    task = gw.rpc("introspective", "SendMessage", params)["result"]["task"]

    assert json.loads(answer(task)) == {
        "a2a_caller": {
            "tenant": "default",
            "peer": "introspective",
            "taskId": task["id"],
            "contextId": task["contextId"],
        },
        "a2a_metadata": {"message": metadata, "request": metadata | {"order": 7}},
        "tone": None,
        "context": {"tone": "plain"},
    }


def test_a_resumed_run_learns_its_own_task_and_no_earlier_metadata(gw, name):
    gw.send("introspective", "who", contextId=name, metadata={"order": "earlier"})
    task = gw.send("introspective", "ask", contextId=name)

    [known] = output(decide(gw, "introspective", task, "approve"))

    assert json.loads(known)["a2a_caller"]["taskId"] == task["id"]
    assert "earlier" not in known


@pytest.mark.parametrize("agent", ["with_context", "with_config"])
def test_an_assistant_keeps_its_own_settings(gw, agent):
    known = json.loads(answer(gw.send(agent, "who")))

    assert (known["tone"], known["context"]) == ("dry", {"tone": "dry"})
    assert known["a2a_caller"]["peer"] == agent


def test_an_output_left_from_an_earlier_turn_is_no_answer_but_a_repeated_one_is(gw):
    texts = ['"<think>hm</think>Sales rose."'] * 2 + ["null"]
    tasks = [gw.send("report", text, contextId="left-over") for text in texts]
    assert [(state(task), answer(task)) for task in tasks] == [
        ("COMPLETED", "Sales rose."),
        ("COMPLETED", "Sales rose."),
        ("FAILED", ""),
    ]
