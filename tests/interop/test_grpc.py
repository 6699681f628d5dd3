"""The gRPC binding, with the official clients and with the official SDK's own messages."""

import uuid
from contextlib import ExitStack

import grpc
import httpx
import pytest
from a2a.types import a2a_pb2, a2a_pb2_grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from google.rpc.status_pb2 import Status

from clients.official import GRPC_CLIENTS, official_client
from clients.plain import artifact_updates, state, streamed_answer
from harness.gateway import answer
from harness.process import eventually, free_port
from harness.serve import SelfHosted

SERVICE = a2a_pb2.DESCRIPTOR.services_by_name["A2AService"]
HOOKS = "http://127.0.0.1:9"
TOKENS = "urn:a2a-gateway:tokens:v1"


@pytest.fixture(scope="module")
def front(tmp_path_factory, database_server, model, provider):
    front = SelfHosted.on(database_server.create("grpc"), tmp_path_factory.mktemp("grpc"))
    front.grpc = f"127.0.0.1:{free_port()}"
    llm = {"backend": "openai", "url": model.url, "model": "scripted"}
    llm["skills"] = [{"id": "talk", "examples": ["Hello"]}]
    config = {
        "provider": {"organization": "Acme", "url": "https://acme.example"},
        "iconUrl": "https://acme.example/icon.png",
        "documentationUrl": "https://acme.example/docs",
        "issuers": provider.issuers(),
        "advertisedGrpc": front.grpc,
        "agents": {"llm": llm, "echo": {"backend": "echo"}},
        "defaultAgent": "llm",
        "exposeAgents": ["llm", "echo"],
    }
    buyer = {"agents": ["echo"], "webhooks": [HOOKS]}
    peers = {"buyer": buyer, "slow": {"rateLimitPerMinute": 1}, "company": provider.peer("buyer")}
    front.apply(config | {"peers": peers})
    front.apply(config | {"tenant": "acme", "peers": {"partner": buyer}})
    with front.serve("--grpc", front.grpc):
        yield front


@pytest.fixture(scope="module", params=GRPC_CLIENTS)
def client(request, front):
    with official_client(request.param, front.url, front.tokens["buyer"]) as started:
        yield started


def test_a_client_sends_streams_gets_lists_and_cancels(client, model):
    context, name = uuid.uuid4().hex, uuid.uuid4().hex
    sent = client.task("send", text="[[tokens=2]]", contextId=context)
    assert (state(sent), answer(sent)) == ("COMPLETED", "t0 t1 ")
    assert client.task("get", id=sent["id"]) == sent

    events = list(client.events("stream", text="[[delay=0.1]]", contextId=context))
    assert artifact_updates(events) == [("t0 t1 t2 ", False, True)]
    assert state(events[-1]["statusUpdate"]) == "COMPLETED"

    text = f"[[tokens=1000 delay=0.1 name={name}]]"
    started = client.task("start", text=text, contextId=context)
    eventually(lambda: name in str(model.log()), "the model to be called")
    assert state(client.task("cancel", id=started["id"])) == "CANCELED"

    listed = [event["task"]["id"] for event in client.events("list", contextId=context)]
    assert listed == [started["id"], events[0]["task"]["id"], sent["id"]]
    (missing,) = client.events("get", id=str(uuid.uuid4()))
    assert missing["raised"].endswith("TaskNotFoundError")


@pytest.mark.parametrize("name", GRPC_CLIENTS)
def test_a_client_can_send_a_jwt(front, provider, name):
    with official_client(name, front.url, provider.token("buyer")) as client:
        task = client.task("send", text="[[tokens=2]]")
    assert (answer(task), front.cli("tasks", "show", task["id"])["subject"]) == ("t0 t1 ", "buyer")


@pytest.mark.parametrize("name", GRPC_CLIENTS)
def test_a_client_reaches_the_tenant_and_agent_of_the_card_that_it_read(front, name):
    url = f"{front.url}t/acme/agents/echo/"
    with official_client(name, url, front.tokens["partner"]) as client:
        task = client.task("send", text="[[tokens=2]]")
        assert answer(task) == "[[tokens=2]]"
        assert client.task("get", id=task["id"]) == task


@pytest.fixture(scope="module")
def call(front):
    """Takes and gives JSON, and fails on any field that the official messages do not have."""

    def as_json(message):
        size = message.ByteSize()
        message.DiscardUnknownFields()
        assert message.ByteSize() == size
        return MessageToDict(message)

    def call(method, params, peer="buyer", **metadata):
        request = getattr(a2a_pb2, SERVICE.methods_by_name[method].input_type.name)()
        metadata = {"authorization": f"Bearer {front.tokens.get(peer, peer)}"} | metadata
        metadata = [(name.replace("_", "-"), value) for name, value in metadata.items()]
        reply = getattr(stub, method)(ParseDict(params, request), metadata=metadata, timeout=60)
        streams = SERVICE.methods_by_name[method].server_streaming
        return map(as_json, reply) if streams else as_json(reply)

    with ExitStack() as stack:
        stub = a2a_pb2_grpc.A2AServiceStub(stack.enter_context(grpc.insecure_channel(front.grpc)))
        yield call


def message(text, **fields):
    return {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}]} | fields


def test_each_reply_is_what_json_rpc_gives(front, call):
    def over_http(method, params):
        reply = front.rpc("buyer", method, params, "agents/echo/")["result"]
        official = getattr(a2a_pb2, SERVICE.methods_by_name[method].output_type.name)()
        return MessageToDict(ParseDict(reply, official))

    def same(method, params):
        reply = call(method, params | scope)
        assert reply == over_http(method, params), method
        return reply

    scope, metadata = {"tenant": "default/agents/echo"}, {"n": 40, "deep": [None, {"x": 1.5}]}
    parts = [
        {"text": "é😀", "metadata": metadata},
        {"data": {"bolts": 40}},
        {"raw": "AP8=", "filename": "a.bin", "mediaType": "application/octet-stream"},
        {"url": "https://files.example/a.pdf"},
    ]
    fields = {"metadata": metadata, "extensions": ["urn:x"], "referenceTaskIds": ["other"]}
    sent = message("", parts=parts, contextId="same", **fields)
    task = call("SendMessage", {"message": sent, "metadata": metadata} | scope)["task"]
    assert task["history"] == [sent | {"taskId": task["id"]}]
    assert '"bolts": 40}' in str(front.rpc("buyer", "GetTask", {"id": task["id"]})).replace(
        "'", '"'
    )
    assert same("GetTask", {"id": task["id"]}) == task
    assert "history" not in same("GetTask", {"id": task["id"], "historyLength": 0})

    short = {"message": message("two", contextId="same"), "configuration": {"historyLength": 0}}
    assert "history" not in call("SendMessage", short | scope)["task"]
    which = {"contextId": "same", "status": "TASK_STATE_COMPLETED", "pageSize": 1}
    which |= {"statusTimestampAfter": task["status"]["timestamp"], "includeArtifacts": True}
    page = same("ListTasks", which)
    rest = same("ListTasks", which | {"pageToken": page["nextPageToken"], "historyLength": 5})
    assert (page["totalSize"], rest["tasks"]) == (2, [task])

    ref = {"taskId": task["id"], "id": "h"}
    hook = ref | {"url": HOOKS + "/", "token": "t"}
    hook |= {"authentication": {"scheme": "Bearer", "credentials": "c"}}
    assert call("CreateTaskPushNotificationConfig", hook) == hook
    assert same("GetTaskPushNotificationConfig", ref) == hook
    assert same("ListTaskPushNotificationConfigs", {"taskId": task["id"]}) == {"configs": [hook]}
    assert call("DeleteTaskPushNotificationConfig", ref) == {}
    assert same("ListTaskPushNotificationConfigs", {"taskId": task["id"]}) == {}

    card = same("GetExtendedAgentCard", {})
    entry = {"url": front.grpc, "protocolBinding": "GRPC", "protocolVersion": "1.0"}
    assert card["supportedInterfaces"][2] == entry | scope


def test_a_subscription_can_ask_for_tokens(call, model):
    hold = uuid.uuid4().hex
    configuration = {"returnImmediately": True, "taskPushNotificationConfig": {"url": HOOKS}}
    params = {"message": message(f"[[hold={hold}]]"), "configuration": configuration}
    task = call("SendMessage", params)["task"]
    assert len(call("ListTaskPushNotificationConfigs", {"taskId": task["id"]})["configs"]) == 1
    stream, events = call("SubscribeToTask", {"id": task["id"]}, a2a_extensions=TOKENS), []
    while not (events and (answer(events[0]["task"]) or streamed_answer(events))):
        events.append(next(stream))
    model.release(hold)
    events += stream
    assert answer(events[0]["task"]) + "".join(it[0] for it in artifact_updates(events)) == (
        "t0 t1 t2 "
    )
    assert state(events[-1]["statusUpdate"]) == "COMPLETED"


def test_an_empty_part_beside_text_is_named_as_over_http(front, call):
    parts = [{"text": "hi"}, {}]
    params = {"tenant": "default/agents/echo", "message": message("", parts=parts)}
    over_http = front.rpc(
        "buyer", "SendMessage", {"message": message("", parts=parts)}, "agents/echo/"
    )
    tasks = [call("SendMessage", params)["task"], over_http["result"]["task"]]
    assert answer(tasks[0]) == answer(tasks[1]) != "hi"


def refusal(call, method, params, **options):
    with pytest.raises(grpc.RpcError) as raised:
        list(call(method, params, **options))
    status = Status.FromString(dict(raised.value.trailing_metadata())["grpc-status-details-bin"])
    details, info, retry = status.details, ErrorInfo(), RetryInfo()
    assert any(it.Unpack(info) for it in details) and info.domain == "a2a-protocol.org"
    assert any(it.Unpack(retry) for it in details) == (info.reason == "LIMIT_REACHED")
    return f"{raised.value.code().name} {info.reason}"


def test_each_refusal_has_its_status_and_reason(call):
    done = {"id": call("SendMessage", {"message": message("[[tokens=1]]")})["task"]["id"]}
    call("GetExtendedAgentCard", {}, peer="slow")
    file = message("", parts=[{"raw": "AP8=", "mediaType": "video/mp4"}])
    invalid, stranger = "INVALID_ARGUMENT INVALID_PARAMS", "UNAUTHENTICATED UNAUTHENTICATED"
    for method, params, options, expected in [
        ("GetTask", {"id": "none"}, {}, "NOT_FOUND TASK_NOT_FOUND"),
        ("CancelTask", done, {}, "FAILED_PRECONDITION TASK_NOT_CANCELABLE"),
        ("SubscribeToTask", done, {}, "FAILED_PRECONDITION UNSUPPORTED_OPERATION"),
        ("GetTask", done, {"a2a_version": "0.3"}, "FAILED_PRECONDITION VERSION_NOT_SUPPORTED"),
        ("SendMessage", {"message": file}, {}, "INVALID_ARGUMENT CONTENT_TYPE_NOT_SUPPORTED"),
        ("SendMessage", {}, {}, invalid),
        ("SendMessage", {"message": message("x", parts=[{}])}, {}, invalid),
        ("SendStreamingMessage", {"message": message("x", role=0)}, {}, invalid),
        ("ListTasks", {"pageSize": -1}, {}, invalid),
        ("GetTask", done | {"tenant": "../x"}, {}, invalid),
        ("SendMessage", {"message": message("x" * 2**21)}, {}, "RESOURCE_EXHAUSTED TOO_LARGE"),
        ("ListTasks", {}, {"peer": "slow"}, "RESOURCE_EXHAUSTED LIMIT_REACHED"),
        ("GetTask", done, {"peer": "a-token-that-nobody-was-given"}, stranger),
        ("GetTask", done, {"peer": "partner"}, stranger),
        ("GetTask", done | {"tenant": "acme"}, {}, stranger),
        ("GetTask", done | {"tenant": "acme"}, {"peer": "partner"}, "NOT_FOUND TASK_NOT_FOUND"),
    ]:
        assert refusal(call, method, params, **options) == expected, (method, options)


def test_the_card_has_grpc_only_where_it_is_advertised(front):
    front.apply({"tenant": "plain", "agents": {"echo": {"backend": "echo"}}})
    for path, expected in [("", True), ("t/plain/", False)]:
        card = httpx.get(f"{front.url}{path}.well-known/agent-card.json").text
        assert ("GRPC" in card) == expected
