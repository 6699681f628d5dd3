"""An OpenAI-compatible model that does what the prompt says, for driving real agents offline.

The last [[key=value ...]] block of the newest user message steers the reply:

    tokens=N     answer "t0 t1 ..." in N chunks (default 3)
    delay=S      seconds between chunks
    wait=S       seconds of silence before the answer
    hold=NAME    after the first chunk, stay silent until `release(NAME)`
    fail=CODE    answer with that HTTP status
    cut=N        drop the connection after N chunks
    finish=R     the finish_reason to report
    think=1      send reasoning before the answer
    echo=1       answer with the conversation received, as JSON
    find=WORD    with echo, also say whether WORD is in the system prompt
    tool=KIND    call one of Hermes's tools, then answer with the start of its result:
                   safe    `echo hi`
                   sleep   write the shell's process id to ./scratch_NAME, then sleep
                   rm      `rm -rf ./scratch_NAME`, which needs approval
                   rm2     the same, and then `rm -rf ./scratch_NAME1`
                   mem     remember "user likes NAME"
                   search  look for NAME in earlier conversations
    name=NAME    see above
    pre=1        say "Let me check." before the tool call
    show=N       how many characters of the tool's result to repeat (default 160)

Every call uses the same tokens. As with OpenAI, a stream tells them only if the request asks.
"""

import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from .process import serving

Json = dict[str, Any]

USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
COMPLETION = {"id": "c1", "created": 1, "model": "scripted"}
SYSTEM_ROLES = ("system", "developer")


def tokens_of(calls: int) -> Json:
    """What a task's `tokens` are after that many calls."""
    counts = (calls * count for count in USAGE.values())
    return dict(zip(["input", "output", "total"], counts, strict=True))


@dataclass
class Reply:
    directives: dict[str, str]
    chunks: list[str]
    call: Json | None = None

    @property
    def finish(self) -> str:
        return "tool_calls" if self.call else self.directives.get("finish", "stop")

    def seconds(self, directive: str) -> float:
        return 0 if self.call else float(self.directives.get(directive, 0))


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return " ".join(part.get("text") or f"<{part.get('type')}>" for part in content)


def tool_call(kind: str, name: str, step: int) -> Json:
    remove = ("terminal", {"command": f"rm -rf ./scratch_{name}{step or ''}"})
    tool, arguments = {
        "safe": ("terminal", {"command": "echo hi"}),
        "sleep": ("terminal", {"command": f"echo $$ > ./scratch_{name}; sleep 170"}),
        "rm": remove,
        "rm2": remove,
        "mem": ("memory", {"action": "add", "target": "user", "content": f"user likes {name}"}),
        "search": ("session_search", {"query": name}),
    }[kind]
    function = {"name": tool, "arguments": json.dumps(arguments)}
    return {"index": 0, "id": f"call_{time.time_ns()}", "type": "function", "function": function}


def plan(messages: list[Json]) -> Reply:
    newest = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=0)
    blocks = re.findall(r"\[\[(.*?)\]\]", text_of(messages[newest]))
    directives = dict(re.findall(r"(\w+)=(\S+)", blocks[-1])) if blocks else {}
    results = [text_of(m) for m in messages[newest:] if m["role"] == "tool"]

    if (kind := directives.get("tool")) and len(results) < (2 if kind == "rm2" else 1):
        call = tool_call(kind, re.sub(r"\W", "", directives.get("name", "x")), len(results))
        return Reply(directives, ["Let me check."] if "pre" in directives else [], call)
    if "echo" in directives:
        turns = [m for m in messages if m["role"] not in SYSTEM_ROLES]
        seen: Json = {"seen": [[m["role"], text_of(m)[:40]] for m in turns]}
        if word := directives.get("find"):
            prompts = [text_of(m) for m in messages if m["role"] in SYSTEM_ROLES]
            seen["in_system_prompt"] = any(word in prompt for prompt in prompts)
        return Reply(directives, [json.dumps(seen)])
    said = [f"tool said: {r[: int(directives.get('show', 160))]} | " for r in results[-1:]]
    return Reply(directives, said + [f"t{i} " for i in range(int(directives.get("tokens", 3)))])


class ScriptedModel(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self._file = folder / "scripted-model.jsonl"
        self._file.write_text("")
        self._lock = threading.Lock()
        self._holds: dict[str, threading.Event] = {}

    def log(self) -> list[Json]:
        """{directives, messages, stream, tools} per request, and {hung_up: directives}."""
        with self._lock:
            return [json.loads(line) for line in self._file.read_text().splitlines()]

    def record(self, **entry: Any) -> None:
        with self._lock, self._file.open("a") as file:
            print(json.dumps(entry), file=file)

    def hold(self, name: str) -> threading.Event:
        return self._holds.setdefault(name, threading.Event())

    def release(self, name: str) -> None:
        self.hold(name).set()


class Handler(BaseHTTPRequestHandler):
    server: ScriptedModel
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        """Quiet: `ScriptedModel.log` has the requests."""

    def do_GET(self) -> None:
        if self.path.endswith("/v1/models"):
            self.send_json(200, {"object": "list", "data": [{"id": "scripted", "object": "model"}]})
        else:
            self.refuse(404, "not found")

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if not self.path.endswith("/chat/completions"):
            return self.refuse(404, "not found")
        reply = plan(body["messages"])
        self.server.record(
            directives=reply.directives,
            messages=body["messages"],
            stream=bool(body.get("stream")),
            tools=[tool["function"]["name"] for tool in body.get("tools") or []],
        )
        try:
            if status := reply.directives.get("fail"):
                self.refuse(int(status), f"scripted failure {status}")
            elif body.get("stream"):
                self.send_stream(reply, (body.get("stream_options") or {}).get("include_usage"))
            else:
                self.send_whole(reply)
        except OSError:
            self.server.record(hung_up=reply.directives)
            self.close_connection = True

    def send_whole(self, reply: Reply) -> None:
        time.sleep(reply.seconds("wait") + reply.seconds("delay") * len(reply.chunks))
        message: Json = {"role": "assistant", "content": "".join(reply.chunks) or None}
        if reply.call:
            message["tool_calls"] = [reply.call]
        choice = {"index": 0, "message": message, "finish_reason": reply.finish}
        whole = {"object": "chat.completion", "usage": USAGE, "choices": [choice]}
        self.send_json(200, COMPLETION | whole)

    def send_stream(self, reply: Reply, includes_usage: bool | None) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.send_delta({"role": "assistant"})
        time.sleep(reply.seconds("wait"))
        if "think" in reply.directives:
            self.send_delta({"reasoning_content": "private thought"})
        for index, text in enumerate(reply.chunks):
            if str(index) == reply.directives.get("cut"):
                self.close_connection = True
                return
            self.send_delta({"content": text})
            if not reply.call and (name := reply.directives.get("hold")):
                self.server.hold(name).wait()
            time.sleep(reply.seconds("delay"))
        if reply.call:
            self.send_delta({"tool_calls": [reply.call]})
        self.send_delta({}, reply.finish)
        if includes_usage:
            self.send_chunk(choices=[], usage=USAGE)
        self.send_event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def send_delta(self, delta: Json, finish: str | None = None) -> None:
        self.send_chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    def send_chunk(self, **fields: Any) -> None:
        self.send_event(json.dumps(COMPLETION | {"object": "chat.completion.chunk"} | fields))

    def send_event(self, data: str) -> None:
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))

    def refuse(self, status: int, message: str) -> None:
        self.send_json(status, {"error": {"message": message}})

    def send_json(self, status: int, value: Json) -> None:
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def scripted_model(folder: Path) -> Iterator[ScriptedModel]:
    folder.mkdir(parents=True, exist_ok=True)
    with serving(ScriptedModel(folder)) as model:
        yield model
