"""Mock servers, each with both agents and a webhook receiver, and what they see together."""

import json
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from harness.process import serving

from .jobs import TOKEN_GAP, Job, Run


class Agents:
    def __init__(self) -> None:
        self.urls: list[str] = []
        self.jobs: dict[str, Job] = {}
        self.broken: list[str] = []
        self.runs_by_session: dict[tuple[str, str], list[Run]] = defaultdict(list)
        self.sessions_by_key: dict[str, tuple[str, str]] = {}
        self.lock = threading.Lock()

    def begin(self, run: Run, history: list[Any], session_key: str | None) -> None:
        job, name = run.job, run.job.name
        with self.lock:
            earlier = self.runs_by_session[job.session]
            self.broken += [f"{name} ran beside {it.job.name}" for it in earlier if it.is_alive()]
            said = {text for it in earlier for text in (it.job.name, it.job.output)}
            self.broken += [f"{name} was shown {it}" for it in history if it["content"] not in said]
            if (
                session_key
                and self.sessions_by_key.setdefault(session_key, job.session) != job.session
            ):
                self.broken.append(f"{name} got another context's session")
            earlier.append(run)
            job.runs.append(run)


def api_key(url: str, agent: str, version: int | str) -> str:
    """It names its server, so that another can tell that it was given a foreign key."""
    return f"{url}/{agent}/{version}"


def usage(run: Run) -> dict[str, Any]:
    return {"usage": {"input_tokens": 1, "output_tokens": run.job.tokens}}


def result(run: Run) -> dict[str, Any]:
    return {"output": run.job.output} | (usage(run) if run.status() == "completed" else {})


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, agents: Agents) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.agents, self.url = agents, f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    server: Server

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def head(self, media_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", media_type)
        self.end_headers()

    def reply(self, data: Any) -> None:
        self.head("application/json")
        self.wfile.write(json.dumps(data).encode())

    def frame(self, data: Any) -> None:
        self.wfile.write(f"data: {json.dumps(data)}\n\n".encode())

    def key(self, agent: str) -> str:
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if not key.startswith(api_key(self.server.url, agent, "")):
            self.server.agents.broken.append(f"{self.server.url}{self.path} got the key {key!r}")
        return key

    def begin(
        self,
        name: str,
        history: list[Any],
        connection: socket.socket | None = None,
        session_key: str | None = None,
    ) -> Run:
        job = self.server.agents.jobs[name]
        run = Run(job, self.server.url, self.key(job.agent), connection)
        self.server.agents.begin(run, history, session_key)
        return run

    def own_run(self, name: str) -> Run | None:
        """Answers 404 for a run that did not begin here."""
        self.key("hermes")
        agents, url = self.server.agents, self.server.url
        if runs := [run for run in agents.jobs[name].runs if run.server == url]:
            return runs[-1]
        agents.broken.append(f"{url}{self.path} was called, but the run did not begin there")
        self.send_error(404)
        return None

    def do_POST(self) -> None:
        size = int(self.headers["Content-Length"])
        if len(raw := self.rfile.read(size)) < size:
            return
        body = json.loads(raw)
        match self.path.split("/")[1:]:
            case ["v1", "chat", "completions"]:
                *history, last = body["messages"]
                self.complete(self.begin(last["content"], history, self.connection))
            case ["v1", "runs"]:
                history = body["conversation_history"]
                self.begin(body["input"], history, session_key=body["session_id"])
                self.reply({"run_id": body["input"]})
            case ["v1", "runs", name, "stop"]:
                if run := self.own_run(name):
                    run.stopped |= run.is_alive()
                    self.reply({})
            case ["hook", name]:
                self.server.agents.jobs[name].hook_calls.append(body)
                self.reply({})

    def do_GET(self) -> None:
        # A worker asks this to learn whether a replaced key still works.
        if agent := {"/v1/capabilities": "hermes", "/v1/models": "openai"}.get(self.path):
            self.key(agent)
            self.reply({})
            return
        name, *rest = self.path.split("/")[3:]
        if not (run := self.own_run(name)):
            return
        if not rest:
            run.polls.append(time.time())
            self.reply({"status": run.status()} | result(run))
            return
        self.head("text/event-stream")
        for word in run.job.words:
            if run.stopped:
                break
            self.frame({"event": "message.delta", "delta": word})
            time.sleep(TOKEN_GAP)
        self.frame({"event": f"run.{run.status()}"} | result(run))

    def complete(self, run: Run) -> None:
        self.head("text/event-stream")
        for word in run.job.words:
            self.frame({"choices": [{"delta": {"content": word}}]})
            time.sleep(TOKEN_GAP)
        run.finished = True
        self.frame({"choices": [{"delta": {}, "finish_reason": "stop"}]} | usage(run))


@contextmanager
def mock_agents() -> Iterator[Agents]:
    agents = Agents()
    with serving(Server(agents)) as first, serving(Server(agents)) as second:
        agents.urls = [first.url, second.url]
        yield agents
