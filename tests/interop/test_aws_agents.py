"""`auth.aws`: signatures against botocore's, and AgentCore's real A2A server behind their check."""

import json

import boto3
import pytest

from clients.plain import reply, state, status_text
from harness.a2a_servers import a2a_server
from harness.aws_front import SESSION, aws_front
from harness.gateway import answer, gateway
from harness.process import eventually

RUNTIME = "arn:aws:bedrock-agentcore:eu-west-1:123456789012:runtime/quotes-Ab12"
LAMBDAS_SECRET = "unused"
"""What the test host gives each function."""
SESSION_TOKEN = "IQoJb3JpZ2luX2Vj//session+token=="


def signed(backend, url, service, **more):
    agent = {"backend": backend, "url": url, "auth": {"aws": service, "region": "eu-west-1"}}
    return agent | ({"model": "scripted"} if backend == "openai" else {}) | more


def test_each_signature_is_botocores(hosted, model):
    hosted.variables["AWS_SESSION_TOKEN"] = SESSION_TOKEN
    with (
        aws_front(f"{model.url}/chat/completions", "test") as front,
        aws_front(model.url, "another secret") as strict,
    ):
        odd = {"headers": {"X-Team": "a  b"}, "forward": ["caller"]}
        agents = {
            "bedrock": signed("openai", f"{front.url}/openai/v1", "bedrock"),
            "api": signed("openai", f"{front.url}/v1/é a:b~?z=1&a=x%20y&e=", "execute-api", **odd),
            "function": signed("openai", front.url, "lambda") | {"auth": {"aws": "lambda"}},
            "core": signed(
                "a2a",
                f"{front.url}/runtimes/{RUNTIME}/invocations?qualifier=prod",
                "bedrock-agentcore",
            ),
            "refused": signed("openai", strict.url, "bedrock"),
        }
        bindings = [{"peer": f"buyer:{name}", "agent": name} for name in agents]
        hosted.apply({"agents": agents, "peers": {"buyer": {}}, "bindings": bindings})
        with hosted.serve():
            tasks = {name: hosted.send("buyer", "Héllo 😀", contextId=name) for name in agents}
        client = boto3.client(
            "bedrock-agentcore", "eu-west-1", endpoint_url=front.url,
            aws_access_key_id="test", aws_secret_access_key="test",
        )  # fmt: skip
        ours = list(front.calls)
        payload = json.dumps({"messages": [{"role": "user", "content": "Hi"}]})
        client.invoke_agent_runtime(agentRuntimeArn=RUNTIME, qualifier="prod", payload=payload)

    assert [answer(tasks[name]) for name in ["bedrock", "api", "function"]] == ["t0 t1 t2 "] * 3
    assert [it.headers["authorization"] for it in ours] == [it.botocores for it in ours]
    scopes = {tuple(it.botocores.split("/")[2:4]) for it in ours}
    assert scopes == {("us-east-1", "lambda")} | {
        ("eu-west-1", service) for service in ["bedrock", "execute-api", "bedrock-agentcore"]
    }
    assert all(";x-amz-date;x-amz-security-token" in it.botocores for it in ours)
    assert (ours[-1].path, SESSION in ours[-1].botocores) == (front.calls[-1].path, True)

    failure = hosted.cli("tasks", "show", tasks["refused"]["id"])["failure"]
    assert (failure["status"], len(strict.calls)) == (403, 1)
    assert "'x-amz-security-token': '[hidden]'" in failure["message"]


@pytest.fixture(scope="module", params=["agentcore", "agentcore-v1"])
def runtime(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with (
        a2a_server(folder, request.param, "") as server,
        aws_front(server.url, LAMBDAS_SECRET) as front,
    ):
        url = f"{front.url}/runtimes/{RUNTIME}/invocations"
        agent = signed("a2a", url, "bedrock-agentcore", pauses="questions")
        config = {"agents": {"core": agent}, "peers": {"ann": {}, "bob": {}}}
        with gateway(folder / "gateway", config) as started:
            yield started, server, front


@pytest.mark.slow
def test_agentcores_server_sees_one_session_for_each_peer_and_context(runtime):
    host, server, _ = runtime
    turns = [("ann", "c"), ("ann", "c"), ("ann", "d"), ("bob", "c")]
    tasks = [host.send(peer, "hello", contextId=context) for peer, context in turns]
    assert [state(task) for task in tasks] == ["COMPLETED"] * 4
    first, *others = map(answer, tasks)
    assert (len(first), [it == first for it in others]) == (64, [True, False, False])
    assert server.runs("hello") == 4


@pytest.mark.slow
def test_an_answer_and_a_cancel_reach_the_session_that_has_the_task(runtime):
    host, server, front = runtime
    front.calls.clear()
    asked = host.send("ann", "ask", contextId="one")
    assert status_text(asked) == "Which?"
    reply(host, "ann", asked, {"text": "this"})
    session = answer(host.task("ann", asked["id"], "COMPLETED"))

    working = host.send("ann", "work", wait=False, contextId="one")
    eventually(lambda: server.runs("work"), "the run")
    host.rpc("ann", "CancelTask", {"id": working["id"]})
    host.task("ann", working["id"], "CANCELED")
    assert server.runs("cancel") == 1
    assert {call.headers[SESSION] for call in front.calls} == {session}


@pytest.mark.slow
def test_doctor_reaches_agentcores_server(runtime):
    assert all(finding["ok"] for finding in runtime[0].cli("doctor"))
