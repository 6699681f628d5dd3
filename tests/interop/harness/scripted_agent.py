"""An A2A agent that answers each text with the events that a test has set for it."""

import json
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .process import serving

Json = dict[str, Any]

NOT_CANCELABLE = {"code": -32002, "message": "too late to stop"}
UNSUPPORTED = {"code": -32004, "message": "not supported"}


def as_parts(parts: tuple[str | Json, ...]) -> list[Json]:
    return [{"text": part} if isinstance(part, str) else part for part in parts]


def status(state: str, *parts: str | Json) -> Json:
    message = {"messageId": str(uuid.uuid4()), "role": "ROLE_AGENT", "parts": as_parts(parts)}
    said = {"message": message} if parts else {}
    return {"statusUpdate": {"status": {"state": f"TASK_STATE_{state}"} | said}}


def chunk(artifact: str, *parts: str | Json, name: str | None = None, append: bool = False) -> Json:
    content = {"artifactId": artifact, "parts": as_parts(parts)} | ({"name": name} if name else {})
    return {"artifactUpdate": {"artifact": content, "append": append}}


class ScriptedAgent(ThreadingHTTPServer):
    """A message's first line chooses the script. One without completes its task with "Heard: TEXT"."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.scripts: dict[str, list[Json]] = {}
        self.tasks: dict[str, Json] = {}
        self.refuses_cancels = False
        self.may_answer_cancels = threading.Event()
        self.may_answer_cancels.set()

    def agent(self, **settings: Any) -> Json:
        """An entry for a gateway's `agents`."""
        return {"backend": "a2a", "url": f"http://127.0.0.1:{self.server_port}/"} | settings

    def run(self, message: Json) -> list[Json]:
        text = message["parts"][0].get("text", "").partition("\n")[0]
        script = self.scripts.get(text, [chunk("answer", f"Heard: {text}"), status("COMPLETED")])
        task_id, context = message.get("taskId", str(uuid.uuid4())), message.get("contextId", "c")
        task = {"id": task_id, "contextId": context}
        self.tasks[task_id] = task | script[-1]["statusUpdate"]
        ids = {"taskId": task_id, "contextId": context}
        updates = [{kind: body | ids} for event in script for kind, body in event.items()]
        return [{"task": task | status("WORKING")["statusUpdate"]}, *updates]

    def cancel(self, task_id: str) -> Json:
        self.may_answer_cancels.wait()
        if self.refuses_cancels:
            return {"error": NOT_CANCELABLE}
        self.tasks[task_id] |= status("CANCELED")["statusUpdate"]
        return {"result": self.tasks[task_id]}


class Handler(BaseHTTPRequestHandler):
    server: ScriptedAgent

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        params = request["params"]

        def reply(outcome: Json) -> str:
            return json.dumps({"jsonrpc": "2.0", "id": request["id"]} | outcome)

        match request["method"]:
            case "SendStreamingMessage":
                events = self.server.run(params["message"])
                frames = [f"data: {reply({'result': event})}\n\n" for event in events]
                self.answer("".join(frames), "text/event-stream")
            case "GetTask":
                self.answer(reply({"result": self.server.tasks[params["id"]]}))
            case "CancelTask":
                self.answer(reply(self.server.cancel(params["id"])))
            case _:
                self.answer(reply({"error": UNSUPPORTED}))

    def answer(self, body: str, media_type: str = "application/json") -> None:
        self.send_response(200)
        self.send_header("Content-Type", media_type)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def scripted_agent() -> Iterator[ScriptedAgent]:
    with serving(ScriptedAgent()) as server:
        yield server
