"""A chat's incoming webhooks, one for each approver."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .process import eventually, serving


class Chat(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.posts: dict[str, list[Any]] = defaultdict(list)

    def approver(self, name: str, *agents: str) -> dict[str, Any]:
        """An entry for a gateway's `approvers`."""
        return {"agents": agents, "notify": f"http://127.0.0.1:{self.server_port}/{name}"}

    def notice(self, name: str, task: Any) -> Any:
        """The approver's first notice of the task, once it has come."""

        def posted() -> list[Any]:
            return [it for it in self.posts[name] if task["id"] in it["text"]]

        return eventually(posted, f"a notice to {name}")[0]

    def link(self, name: str, task: Any) -> str:
        (link,) = re.findall(r"https?://\S+", self.notice(name, task)["text"])
        return str(link)


class Handler(BaseHTTPRequestHandler):
    server: Chat

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts[self.path.removeprefix("/")].append(json.loads(body))
        self.send_response(200)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Quiet."""


@contextmanager
def chat_server() -> Iterator[Chat]:
    with serving(Chat()) as server:
        yield server
