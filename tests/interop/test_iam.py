"""The template's roles allow exactly the AWS calls that the functions make.

No emulator enforces IAM, so this drives every feature through the test host and holds its record
of calls against the policies.
"""

import json
import re
import threading
import uuid
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx
import pytest

from harness.chat import chat_server
from harness.gateway import answer, gateway
from harness.ministack import ROTATION_STEPS, client, invoke, rotation_step
from harness.process import ROOT, TOOLS, eventually
from harness.template import Stack, arn

ROLES = {
    "test-agent-card": "AgentCardRole",
    "test-ingress": "IngressRole",
    "test-worker": "WorkerRole",
    "test-sweeper": "SweeperRole",
    "test-rotate-token": "RotateTokenRole",
}
STACK = Stack(
    {
        "AgentFunctionArns": arn("lambda", "function:quote-agent"),
        "KmsKeyArn": arn("kms", "key/customer"),
    }
)
MADE_BY_AWS = {
    "logs:CreateLogStream": "Lambda writes the function's output with its role",
    "logs:PutLogEvents": "Lambda writes the function's output with its role",
    "kms:Decrypt": "Secrets Manager opens a secret with the caller's rights",
    "kms:GenerateDataKey": "Secrets Manager seals a secret with the caller's rights",
}
# A task of format 1 reads its line as it leaves it, and so does an old function during a deploy.
FORMAT_1_LINES = [(["dynamodb:GetItem"], "context/*"), (["dynamodb:GetItem"], "agent/*")]
TABLE = arn("dynamodb", "table/test")
# The example, which also asks for an approval that is too large for one record of the audit.
HANDLER = """
import handler as example

def handler(event, context):
    if event["text"] == "Ask":
        return {"approval": "large " * 2000}
    return example.handler(event, context)
"""


class Need(NamedTuple):
    """One question that IAM is asked."""

    action: str
    resource: str
    keys: tuple[str, ...] = ()


class Grant(NamedTuple):
    actions: list[str]
    resources: list[str]
    keys: list[str]

    def allows(self, need):
        return (
            need.action in self.actions
            and matches(need.resource, self.resources)
            and (not self.keys or all(matches(key, self.keys) for key in need.keys))
        )


def matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def listed(value):
    return value if isinstance(value, list) else [value]


def grants(function, stack=STACK):
    role = stack.properties(ROLES[function])
    assert "ManagedPolicyArns" not in role
    for policy in role["Policies"]:
        for statement in policy["PolicyDocument"]["Statement"]:
            assert statement["Effect"] == "Allow"
            like = statement.get("Condition", {}).get("ForAllValues:StringLike", {})
            keys = like.get("dynamodb:LeadingKeys", [])
            yield Grant(listed(statement["Action"]), listed(statement["Resource"]), keys)


def is_allowed(function, need, stack=STACK):
    return any(grant.allows(need) for grant in grants(function, stack))


def read_secret(name):
    return Need("secretsmanager:GetSecretValue", secret_arn(name))


def secret_arn(name):
    return name if name.startswith("arn:") else arn("secretsmanager", f"secret:{name}-AbCdEf")


def needs_of(call):
    operation, keys = call["operation"], tuple(call["keys"])
    action = f"{call['service']}:{operation}"
    match call["service"], operation:
        case "dynamodb", "TransactWriteItems":
            # The strictest reading: each of its actions, on all of its keys.
            return [Need(f"dynamodb:{action}", TABLE, keys) for action in call["actions"]]
        case "dynamodb", _:
            assert keys, call
            return [
                Need(action, f"{TABLE}/index/{call['index']}" if call["index"] else TABLE, keys)
            ]
        case "secretsmanager", "GetRandomPassword":
            return [Need(action, "*")]
        case "secretsmanager", "BatchGetSecretValue":
            return [Need(action, "*"), *map(read_secret, keys)]
        case "secretsmanager", _:
            return [Need(action, secret_arn(keys[0]))]
        case "lambda", "Invoke" | "InvokeWithResponseStream":
            return [Need("lambda:InvokeFunction", arn("lambda", f"function:{keys[0]}"))]
        case "sns", _:
            return [Need(action, "Notices")]
    raise AssertionError(f"an unknown call: {call}")


class Outside(BaseHTTPRequestHandler):
    """A model that answers when let, a webhook, and two A2A agents.

    One wants an approval. The other issues its own context id, and has to be polled.
    """

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(self.path)
        media_type, body = "application/json", "{}"
        if self.path == "/v1/chat/completions":
            self.server.released.wait(120)
            choice = {"delta": {"content": "Hello"}, "finish_reason": "stop"}
            chunk = {"choices": [choice], "usage": {"total_tokens": 15}}
            media_type, body = "text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        elif self.path == "/a2a":
            if "taskId" in request["params"].get("message", {}):
                self.server.state = "TASK_STATE_COMPLETED"
            elif request["method"] == "CancelTask":
                self.server.state = "TASK_STATE_CANCELED"
            message = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": "May I?"}]}
            status = {"state": self.server.state, "message": message}
            task = {"id": "t", "contextId": "c", "status": status}
            result = {"task": task} if "Send" in request["method"] else task
            body = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})
        elif self.path == "/polled":
            body = json.dumps({"jsonrpc": "2.0", "id": request["id"]} | self.polled(request))
        self.send_response(200)
        self.send_header("Content-Type", media_type)
        self.end_headers()
        self.wfile.write(body.encode())

    def polled(self, request):
        task = {"id": "t", "contextId": "issued", "status": {"state": "TASK_STATE_WORKING"}}
        match request["method"]:
            case "SendMessage":
                self.server.contexts.append(request["params"]["message"].get("contextId"))
                return {"result": {"task": task}}
            case "GetTask":
                artifacts = [{"artifactId": "a", "parts": [{"text": "Polled"}]}]
                ending = {"status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": artifacts}
                return {"result": task | ending}
        return {"error": {"code": -32601, "message": "Method not found"}}

    def log_message(self, *_):
        pass


def config(origin, provider, chat):
    model = {"url": f"{origin}/v1", "model": "m", "apiKey": "key", "maxConcurrentRuns": 1}
    return {
        "rateLimitPerMinute": 100_000,
        "defaultAgent": "echo",
        "signCards": True,
        "issuers": provider.issuers(),
        "agents": {
            "echo": {"backend": "echo"},
            "model": {"backend": "openai", **model},
            "relay": {"backend": "a2a", "peer": "partner"},
            "polled": {"backend": "a2a", "url": f"{origin}/polled", "apiKey": "key"},
            "quotes": {"backend": "lambda", "function": "quote-agent"},
        },
        "peers": {
            "buyer": {"webhooks": [origin]},
            "manual": {},
            "few": {"maxTasksPerDay": 1},
            "terse": {"maxTokensPerDay": 15},
            "company": provider.peer("buyer"),
            "partner": {"inbound": False, "url": f"{origin}/a2a", "outboundToken": "o" * 20},
        },
        "approvers": {"ada": chat.approver("ada", "relay", "quotes")},
        "bindings": [
            {"peer": "terse", "agent": "model"},
            *(
                {"peer": f"buyer:{context}", "agent": context.split("-")[0]}
                for context in ["model-1", "model-2", "relay", "polled", "quotes"]
            ),
        ],
    }


def use_card_and_stream(host):
    assert httpx.get(f"{host.url}.well-known/agent-card.json", timeout=60).status_code == 200
    message = {"messageId": "streamed", "role": "ROLE_USER", "parts": [{"text": "Hi"}]}
    headers = {"Authorization": f"Bearer {host.tokens['buyer']}"}
    url = f"{host.endpoint}/message:stream"
    stream = httpx.post(url, json={"message": message}, headers=headers, timeout=60)
    assert "TASK_STATE_COMPLETED" in stream.text
    assert host.rpc("buyer", "ListTasks", {})["result"]["tasks"]


def use_queues_history_and_push(host, outside, origin):
    running = host.send("buyer", "First", wait=False, contextId="model-1")
    eventually(lambda: "/v1/chat/completions" in outside.seen, "the model to be called")
    next_turn = host.send("buyer", "Second", wait=False, contextId="model-1")
    queued = host.send("buyer", "Other", wait=False, contextId="model-2")
    invoke(host.aws, "test-sweeper", {})
    host.rpc("buyer", "CancelTask", {"id": queued["id"]})
    host.task("buyer", queued["id"], "CANCELED")

    hook = {"taskId": running["id"], "id": "hook"}
    assert "result" in host.rpc(
        "buyer", "CreateTaskPushNotificationConfig", hook | {"url": f"{origin}/hook"}
    )
    outside.released.set()
    assert answer(host.task("buyer", next_turn["id"], "COMPLETED")) == "Hello"
    eventually(lambda: "/hook" in outside.seen, "the webhook")
    assert "result" in host.rpc("buyer", "DeleteTaskPushNotificationConfig", hook)


def use_approval(host, chat):
    task = host.send("buyer", "Go", wait=False, contextId="relay")
    eventually(lambda: host.host("notices"), "the operator's notice")
    link = chat.link("ada", task)
    assert "May I?" in httpx.get(link, timeout=60).text
    assert httpx.get(link[:-1], timeout=60).status_code == 404
    assert httpx.post(link, data={"decision": "approve"}, timeout=60).status_code == 200
    host.task("buyer", task["id"], "COMPLETED")


def use_approval_that_ends_with_its_task(host, chat):
    """No run is alive, so ingress ends the task itself, and writes its record and its usage."""
    task = host.send("buyer", "Ask", wait=False, contextId="quotes")
    chat.notice("ada", task)
    host.rpc("buyer", "CancelTask", {"id": task["id"]})
    host.task("buyer", task["id"], "CANCELED")


def use_budgets(host):
    for peer, budget in [("few", "maxTasksPerDay"), ("terse", "maxTokensPerDay")]:
        assert answer(host.send(peer, "Hello")) == "Hello"
        message = {"messageId": "refused", "role": "ROLE_USER", "parts": [{"text": "Again"}]}
        assert budget in json.dumps(host.rpc(peer, "SendMessage", {"message": message})["error"])


def use_polls_and_an_agents_own_context(host, outside):
    for text in ["First", "Second"]:
        task = host.send("buyer", text, wait=False, contextId="polled")
        assert answer(host.task("buyer", task["id"], "COMPLETED")) == "Polled"
    first, second = outside.contexts
    assert first != second == "issued"


def use_large_content_and_a_changed_agent(host, outside, changed):
    large = "large " * 5000
    task = host.send("buyer", large, metadata={"k": "m" * 200_000})
    assert answer(host.task("buyer", task["id"], "COMPLETED")) == large

    outside.state = "TASK_STATE_INPUT_REQUIRED"
    task = host.send("buyer", "Go", wait=False, contextId="relay")
    eventually(lambda: host.cli("approvals", "list"), "the approval")
    changed["peers"]["partner"]["outboundToken"] = "n" * 20
    host.apply(changed)
    changed["peers"]["partner"]["url"] += "/moved"
    host.apply(changed)
    host.host("recycle", {})
    host.rpc("buyer", "CancelTask", {"id": task["id"]})
    host.task("buyer", task["id"], "CANCELED")


def use_sweeper(host):
    host.host("fail", {"services": ["lambda"]})
    task = host.send("buyer", "Lost wake-up", wait=False)
    host.host("fail", {"services": []})
    eventually(lambda: json.loads(invoke(host.aws, "test-sweeper", {}))["overdue"], "a sweep")
    host.task("buyer", task["id"], "COMPLETED")


def use_secrets(host):
    host.tokens["manual"] = "a token that names no peer"
    client("secretsmanager", host.aws).put_secret_value(
        SecretId="test/default/peers/manual", SecretString=host.tokens["manual"]
    )
    eventually(lambda: "result" in host.rpc("manual", "ListTasks", {}), "a rescan")
    version = str(uuid.uuid4())
    for step in ROTATION_STEPS:
        rotation_step(host.aws, "test/default/peers/buyer", version, step)


@pytest.fixture(scope="module")
def needs(tmp_path_factory, provider):
    """What each function asks of IAM when every feature is used."""
    outside = ThreadingHTTPServer(("127.0.0.1", 0), Outside)
    outside.seen, outside.contexts, outside.released = [], [], threading.Event()
    outside.state = "TASK_STATE_INPUT_REQUIRED"
    threading.Thread(target=outside.serve_forever, daemon=True).start()
    origin = f"http://127.0.0.1:{outside.server_port}"
    python, example = TOOLS / "lambda-python/bin/python", ROOT / "examples/lambda-agent"
    folder = tmp_path_factory.mktemp("iam")
    (folder / "asking.py").write_text(HANDLER)
    command = f"env PYTHONPATH={example}:{folder} {python} -m awslambdaric asking.handler"
    options = ["--function", f"quote-agent={command}", "--sweep-every", "3600"]
    with (
        outside,
        chat_server() as chat,
        gateway(folder, config(origin, provider, chat), *options) as host,
    ):
        host.tokens["company"] = provider.token("buyer")
        assert answer(host.send("company", "With a JWT")) == "With a JWT"
        use_card_and_stream(host)
        use_queues_history_and_push(host, outside, origin)
        use_approval(host, chat)
        use_approval_that_ends_with_its_task(host, chat)
        use_budgets(host)
        use_polls_and_an_agents_own_context(host, outside)
        assert answer(host.send("buyer", "2 nuts", contextId="quotes"))
        use_sweeper(host)
        use_secrets(host)
        use_large_content_and_a_changed_agent(host, outside, config(origin, provider, chat))
        record = host.host("calls")
        outside.shutdown()
    return {
        function: {need for it in record if it["function"] == function for need in needs_of(it)}
        for function in ROLES
    }


@pytest.mark.parametrize("function", ROLES)
def test_every_call_is_allowed(needs, function):
    assert needs[function]
    assert [need for need in needs[function] if not is_allowed(function, need)] == []


@pytest.mark.parametrize("function", ROLES)
def test_everything_allowed_is_used(needs, function):
    unused = []
    for grant in grants(function):
        if set(grant.actions) <= set(MADE_BY_AWS):
            continue
        used = [need for need in needs[function] if grant.allows(need)]
        for patterns, names in [
            (grant.actions, {need.action for need in used}),
            (grant.resources, {need.resource for need in used}),
            (grant.keys, {key for need in used for key in need.keys}),
        ]:
            idle = [it for it in patterns if not any(fnmatchcase(name, it) for name in names)]
            unused += [(grant.actions, pattern) for pattern in idle]
    assert unused == (FORMAT_1_LINES if function in {"test-ingress", "test-worker"} else [])


@pytest.mark.parametrize("function", ROLES)
def test_only_calls_that_take_no_resource_are_allowed_on_any(function):
    anywhere = {it for grant in grants(function) if "*" in grant.resources for it in grant.actions}
    assert anywhere <= {"secretsmanager:BatchGetSecretValue", "secretsmanager:GetRandomPassword"}


def test_each_function_is_kept_from_what_is_not_its_own(needs):
    keys = [need for need in needs["test-worker"] if re.search("secret:.*/keys/", need.resource)]
    token = read_secret("test/default/peers/buyer")
    task = Need("dynamodb:GetItem", TABLE, ("task/default/1",))
    operators = ["config", "peers/default", "cards/default"]
    no_functions = [Need("dynamodb:PutItem", TABLE, (key,)) for key in operators]
    no_functions.append(read_secret("test/default/card-keys"))
    forbidden = {
        "test-agent-card": [*keys, token, task],
        "test-ingress": [*keys, Need("dynamodb:PutItem", TABLE, ("issuers/default",))],
        "test-worker": [token, Need("lambda:InvokeFunction", arn("lambda", "function:other"))],
        "test-sweeper": [*keys, token, task],
        "test-rotate-token": [*keys, task],
    }
    assert len(keys) == 5, "two backends' keys, an outbound token, its copy and an approver's URL"
    for function, own in forbidden.items():
        for need in [*own, *no_functions, read_secret("test-2/default/peers/buyer")]:
            assert not is_allowed(function, need), (function, need)


@pytest.mark.parametrize(
    ("function", "action", "key"),
    [
        ("test-ingress", "PutItem", "audit/default"),
        ("test-ingress", "PutItem", "audit/default/*"),
        ("test-worker", "PutItem", "audit/default"),
        ("test-rotate-token", "PutItem", "audit/default"),
        ("test-ingress", "PutItem", "usage/default/*"),
        ("test-worker", "PutItem", "usage/default/*"),
        ("test-ingress", "Query", "usage/default/*"),
        ("test-ingress", "UpdateItem", "rate/default/few*"),
    ],
)
def test_the_audit_usage_and_budgets_are_among_the_calls(needs, function, action, key):
    keys = [it for need in needs[function] if need.action.endswith(action) for it in need.keys]
    assert any(fnmatchcase(it, key) for it in keys)


@pytest.mark.parametrize("function", ROLES)
def test_a_function_can_at_most_add_to_the_audit(function):
    # An action with a wildcard is in this set too, and fails the test.
    on_the_audit = {
        action
        for grant in grants(function)
        for action in grant.actions
        for key in ["audit/default", "audit/default/piece"]
        if action.startswith(("dynamodb:", "*")) and grant.allows(Need(action, TABLE, (key,)))
    }
    records = function in {"test-ingress", "test-worker", "test-rotate-token"}
    assert on_the_audit == ({"dynamodb:PutItem"} if records else set())


def test_by_default_the_worker_invokes_only_itself():
    invoking = [
        it for it in grants("test-worker", Stack()) if "lambda:InvokeFunction" in it.actions
    ]
    assert [grant.resources for grant in invoking] == [[arn("lambda", "function:test-worker")]]


def test_the_worker_signs_only_for_the_resources_that_are_listed():
    model = "arn:aws:bedrock:us-east-1::foundation-model/m"
    runtime, function = arn("bedrock-agentcore", "runtime/r"), arn("lambda", "function:f")
    stack = Stack({"AgentResourceArns": f"{model},{runtime},{function}"})
    for action, resource in [
        ("bedrock:InvokeModelWithResponseStream", model),
        ("bedrock-agentcore:InvokeAgentRuntime", runtime),
        ("lambda:InvokeFunctionUrl", function),
    ]:
        allowed = [it for it in ROLES if is_allowed(it, Need(action, resource), stack)]
        assert allowed == ["test-worker"]
        assert not is_allowed("test-worker", Need(action, f"{resource}2"), stack)
        assert not is_allowed("test-worker", Need(action, resource), Stack())
