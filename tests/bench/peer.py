"""A peer that speaks each binding, and raises on a wrong answer so that none is ever timed."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import httpx

from harness.gateway import answer

from .script import Script

TOKENS_EXTENSION = "urn:a2a-gateway:tokens:v1"
POLL_SECONDS = 0.5
LONGEST_WAIT = 60
HOOKS = "tasks/{taskId}/pushNotificationConfigs"
PUSH = "tasks/pushNotificationConfig"
# Each operation's 0.3 name and its HTTP+JSON route.
OPERATIONS = {
    "SendMessage": ("message/send", "POST message:send"),
    "SendStreamingMessage": ("message/stream", "POST message:stream"),
    "GetTask": ("tasks/get", "GET tasks/{id}"),
    "ListTasks": (None, "GET tasks"),
    "CancelTask": ("tasks/cancel", "POST tasks/{id}:cancel"),
    "SubscribeToTask": ("tasks/resubscribe", "POST tasks/{id}:subscribe"),
    "CreateTaskPushNotificationConfig": (f"{PUSH}/set", f"POST {HOOKS}"),
    "GetTaskPushNotificationConfig": (f"{PUSH}/get", f"GET {HOOKS}/{{id}}"),
    "ListTaskPushNotificationConfigs": (f"{PUSH}/list", f"GET {HOOKS}"),
    "DeleteTaskPushNotificationConfig": (f"{PUSH}/delete", f"DELETE {HOOKS}/{{id}}"),
    "GetExtendedAgentCard": ("agent/getAuthenticatedExtendedCard", "GET extendedAgentCard"),
}


class Binding(Enum):
    V1 = "JSON-RPC 1.0"
    V03 = "JSON-RPC 0.3"
    REST = "HTTP+JSON"


def message(text: str, **fields: Any) -> dict[str, Any]:
    parts = [{"text": text}]
    return {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts} | fields


def envelope(method: str, params: dict[str, Any], number: int = 1) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": number, "method": method, "params": params}


def in_v03(params: dict[str, Any]) -> dict[str, Any]:
    if "message" in params:
        parts = [{"kind": "text"} | part for part in params["message"]["parts"]]
        at_once = params.get("configuration", {}).get("returnImmediately", False)
        return {
            "message": params["message"] | {"kind": "message", "role": "user", "parts": parts},
            "configuration": {"blocking": not at_once},
        }
    if "url" in params:
        hook = {"id": params["id"], "url": params["url"]}
        return {"taskId": params["taskId"], "pushNotificationConfig": hook}
    if "taskId" in params:
        which = {"pushNotificationConfigId": params["id"]} if "id" in params else {}
        return {"id": params["taskId"]} | which
    return params


def expect_state(task: Any, state: str) -> None:
    if not task["status"]["state"].lower().endswith(state):
        raise RuntimeError(f"expected {state}: {task['status']}")


def is_running(task: Any) -> bool:
    return bool(task["status"]["state"].lower().endswith(("submitted", "working")))


def expect_answer(task: Any, script: Script) -> None:
    expect_state(task, "completed")
    if answer(task) != script.output:
        raise RuntimeError(f"wrong output: {len(answer(task))} of {len(script.output)} bytes")


def token_arrivals(events: Iterable[Any], script: Script) -> list[float]:
    """When each token arrived. The events must bring the script's whole output."""
    arrivals: list[float] = []
    size = 0
    for event in events:
        now, update = time.time(), event.get("artifactUpdate", event)
        if "artifact" in update:
            size *= update.get("append", False)
            size += len(answer({"artifacts": [update["artifact"]]}))
            arrivals += [now] * (size // script.token_bytes - len(arrivals))
    if size != len(script.output):
        raise RuntimeError(f"wrong output: {size} of {len(script.output)} bytes")
    return arrivals


def pushed_events(script: Script) -> Iterator[Any]:
    """What a webhook gets, which must end with the task completed."""
    while True:
        yield (event := script.pushed.get(timeout=LONGEST_WAIT))
        if (update := event.get("statusUpdate")) and not is_running(update):
            return expect_state(update, "completed")


@dataclass(frozen=True)
class Peer:
    http: httpx.Client
    url: str
    token: str
    binding: Binding = Binding.V1
    agent: str | None = None
    wants_tokens: bool = False

    @property
    def as_tokens(self) -> "Peer":
        """The same peer, asking for output in pieces as the agent writes it."""
        return replace(self, wants_tokens=True)

    @property
    def endpoint(self) -> str:
        return self.url + (f"agents/{self.agent}/" if self.agent else "") + "a2a/v1"

    @property
    def headers(self) -> dict[str, str]:
        version = "0.3" if self.binding is Binding.V03 else "1.0"
        extensions = {"A2A-Extensions": TOKENS_EXTENSION} if self.wants_tokens else {}
        return {"Authorization": f"Bearer {self.token}", "A2A-Version": version} | extensions

    def request(self, method: str, params: dict[str, Any]) -> httpx.Request:
        old_name, route = OPERATIONS[method]
        verb, url, body, query = "POST", self.endpoint, None, None
        if self.binding is Binding.REST:
            verb, path = route.split()
            url += "/" + path.format(**params)
            rest = {name: value for name, value in params.items() if f"{{{name}}}" not in path}
            body, query = (rest, None) if verb == "POST" else (None, rest)
        elif self.binding is Binding.V03 and old_name:
            body = envelope(old_name, in_v03(params))
        else:
            body = envelope(method, params)
        return self.http.build_request(verb, url, json=body, params=query, headers=self.headers)

    def result(self, text: str) -> Any:
        reply = json.loads(text)
        if "error" in reply:
            raise RuntimeError(f"refused: {reply}")
        return reply if self.binding is Binding.REST else reply["result"]

    def call(self, method: str, **params: Any) -> Any:
        response = self.http.send(self.request(method, params))
        if response.is_error:
            raise RuntimeError(f"{method}: {response.status_code} {response.text}")
        return self.result(response.text)

    def events(self, method: str, **params: Any) -> Iterator[Any]:
        """A stream that must end with the task completed."""
        response = self.http.send(self.request(method, params), stream=True)
        try:
            if not response.headers["content-type"].startswith("text/event-stream"):
                raise RuntimeError(f"{method}: {response.read()!r}")
            event: Any = {}
            for line in response.iter_lines():
                if line.startswith("data:"):
                    yield (event := self.result(line.removeprefix("data:")))
            expect_state(event.get("statusUpdate") or event.get("task") or event, "completed")
        finally:
            response.close()

    def send(self, sent: dict[str, Any], **configuration: Any) -> Any:
        result = self.call("SendMessage", message=sent, configuration=configuration)
        return result.get("task", result)

    def run(self, script: Script, **fields: Any) -> Any:
        """A blocking send, which must bring the script's whole output."""
        task = self.send(message(script.prompt, **fields))
        expect_answer(task, script)
        return task

    def start(self, script: Script, **configuration: Any) -> str:
        """Sends without waiting, and returns the task's id once the agent has been called."""
        task = self.send(message(script.prompt), returnImmediately=True, **configuration)
        if not script.called.wait(LONGEST_WAIT):
            raise TimeoutError("the agent was not called")
        return str(task["id"])

    def run_in_new_context(self, script: Script) -> None:
        """A blocking send with a `contextId` that the peer makes up."""
        self.run(script, contextId=str(uuid.uuid4()))

    def stream(self, script: Script, **fields: Any) -> list[float]:
        """A streamed send. Returns when each token arrived."""
        sent = message(script.prompt, **fields)
        return token_arrivals(self.events("SendStreamingMessage", message=sent), script)

    def await_webhook(self, script: Script, origin: str) -> None:
        """Sends without waiting, and takes the answer from a webhook at the mocks' `origin`."""
        hook = {"url": f"{origin}/hook/script/{script.number}"}
        self.start(script, taskPushNotificationConfig=hook)
        token_arrivals(pushed_events(script), script)

    def poll(self, script: Script) -> None:
        """Sends without waiting, and asks for the task until it ends, as frameworks do."""
        task_id = self.start(script)
        for _ in range(round(LONGEST_WAIT / POLL_SECONDS)):
            time.sleep(POLL_SECONDS)
            if not is_running(task := self.call("GetTask", id=task_id)):
                break
        expect_answer(task, script)
