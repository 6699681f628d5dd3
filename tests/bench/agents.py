"""The least of each backend's API that completes a run, and a webhook receiver, on one port."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, ClassVar

from harness.process import serving

from .script import Script

BACKENDS = ["openai", "hermes", "openclaw", "langgraph", "crewai", "a2a", "lambda"]
AGENT_FUNCTION = "bench-agent"


def frame(data: Any, event: str = "message") -> bytes:
    return f"event: {event}\ndata: {json.dumps(data)}\n\n".encode()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    runs: ClassVar[dict[str, Script]] = {}
    """By the id that the gateway asks for later."""

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def handle(self) -> None:
        # A cancel hangs up, and so does an instance that is recycled.
        with suppress(ConnectionError):
            super().handle()

    def reply(self, data: Any) -> None:
        body = json.dumps(data).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def stream(self, script: Script, token: bytes, last: bytes = b"", first: bytes = b"") -> None:
        def write(data: bytes) -> None:
            if data:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        write(first)
        for count in script.play():
            write(token * count)
        write(last)
        self.wfile.write(b"0\r\n\r\n")

    def register(self, prompt: str, run: str = "") -> str:
        script = Script.named_in(prompt)
        run = run or str(script.number)
        self.runs[run] = script
        return run

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        body = json.loads(raw)
        match self.path.partition("?")[0].split("/")[1:]:
            case ["openai", *_]:
                self.openai(Script.named_in(body["messages"][-1]["content"]))
            case ["hermes", "v1", "runs"]:
                self.reply({"run_id": self.register(body["input"])})
            case ["openclaw", "v1", "responses"]:
                self.openclaw(Script.named_in(body["input"][0]["content"][0]["text"]))
            case ["langgraph", "threads", thread, "runs", "stream"]:
                self.register(body["input"]["messages"][0]["content"], thread)
                self.langgraph(self.runs[thread])
            case ["crewai", "kickoff"]:
                self.reply({"kickoff_id": self.register(body["inputs"]["request"])})
            case ["a2a"]:
                self.a2a(Script.named_in(body["params"]["message"]["parts"][0]["text"]))
            case ["hook", "script", number]:
                Script.numbered(int(number)).pushed.put(body)
                self.reply({})
            case ["hook", *_]:
                self.reply({})
            case _:
                self.send_error(404)

    def do_GET(self) -> None:
        match self.path.partition("?")[0].split("/")[1:]:
            case ["hermes", "v1", "runs", run, "events"]:
                self.hermes(self.runs[run])
            case ["langgraph", "threads", _, "runs", _]:
                self.reply({"status": "success"})
            case ["langgraph", "threads", thread, "state"]:
                said = {"type": "ai", "content": self.runs[thread].output}
                self.reply({"values": {"messages": [said]}})
            case ["crewai", "status", run]:
                self.reply({"state": "SUCCESS", "result": self.runs[run].output})
            case _:
                self.send_error(404)

    def openai(self, script: Script) -> None:
        token = {"choices": [{"delta": {"content": script.token}}]}
        usage = {"prompt_tokens": 1200, "completion_tokens": script.tokens}
        stop = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}
        self.stream(script, frame(token), frame(stop) + b"data: [DONE]\n\n")

    def hermes(self, script: Script) -> None:
        token = {"event": "message.delta", "delta": script.token}
        done = {"event": "run.completed", "output": script.output}
        self.stream(script, frame(token), frame(done))

    def openclaw(self, script: Script) -> None:
        token = {"type": "response.output_text.delta", "delta": script.token}
        output = [{"type": "message", "content": [{"text": script.output}]}]
        done = {"type": "response.completed", "response": {"output": output}}
        self.stream(script, frame(token), frame(done))

    def langgraph(self, script: Script) -> None:
        token = [{"type": "AIMessageChunk", "content": script.token}, {}]
        self.stream(script, frame(token, "messages"), first=frame({"run_id": "r"}, "metadata"))

    def a2a(self, script: Script) -> None:
        def result(kind: str, **fields: Any) -> bytes:
            return frame({"jsonrpc": "2.0", "id": "1", "result": {kind: fields}})

        ids = {"taskId": "t", "contextId": "c"}
        artifact = {"artifactId": "a", "parts": [{"text": script.token}]}
        self.stream(
            script,
            result("artifactUpdate", **ids, artifact=artifact, append=True),
            result("statusUpdate", **ids, status={"state": "TASK_STATE_COMPLETED"}),
            result("task", id="t", contextId="c", status={"state": "TASK_STATE_WORKING"}),
        )


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def mock_agents() -> Iterator[str]:
    """Yields the origin."""
    with serving(Server(("127.0.0.1", 0), Handler)) as server:
        yield f"http://127.0.0.1:{server.server_port}"


def config(origin: str) -> dict[str, Any]:
    """An agent for each backend, named after it, and the peer `bench`, which reaches them all."""
    agents: dict[str, Any] = {
        name: {"backend": name, "url": f"{origin}/{name}"} for name in BACKENDS
    }
    agents["openai"]["model"] = "m"
    agents["langgraph"]["assistant"] = "agent"
    agents["crewai"]["input"] = "request"
    agents["a2a"] = {"backend": "a2a", "peer": "downstream"}
    agents["lambda"] = {"backend": "lambda", "function": AGENT_FUNCTION}
    agents["echo"] = {"backend": "echo"}
    return {
        # The limiter's cost is measured, but it refuses nothing.
        "rateLimitPerMinute": 100_000,
        "maxOpenWaits": 200,
        "defaultAgent": "openai",
        "agents": agents,
        "peers": {
            "bench": {"agents": list(agents), "webhooks": [origin]},
            "downstream": {"url": f"{origin}/a2a", "inbound": False},
        },
    }
