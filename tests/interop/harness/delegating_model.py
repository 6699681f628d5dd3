"""A model for a CrewAI agent: it delegates its task once, word for word.

If CrewAI comes back to it, it answers with all that it is shown of the remote agent's messages.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .process import serving
from .scripted_model import COMPLETION, USAGE, Json, text_of


def conversation(prompt: str) -> list[Json]:
    """The A2A messages in CrewAI's prompt, where each is indented JSON."""
    shown = re.findall(r"<PREVIOUS_A2A_CONVERSATION>(.*?)</PREVIOUS_A2A", prompt, re.DOTALL)[-1]
    return [json.loads(it) for it in re.findall(r"(?ms)^\{$.*?^\}$", shown)]


def decide(prompt: str) -> Json:
    if messages := conversation(prompt):
        parts = [part for it in messages if it["role"] == "agent" for part in it["parts"]]
        said = [it["text"] if "text" in it else it["data"]["answer"] for it in parts]
        return {"a2a_ids": [], "is_a2a": False, "message": "\n".join(said) or "(nothing)"}
    return {"a2a_ids": [], "is_a2a": True, "message": re.findall("Current Task: (.*)", prompt)[-1]}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """Quiet."""

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        decision = decide("\n".join(text_of(message) for message in request["messages"]))
        message = {"role": "assistant", "content": json.dumps(decision)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        whole = {"object": "chat.completion", "usage": USAGE, "choices": [choice]}
        body = json.dumps(COMPLETION | whole).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def delegating_model() -> Iterator[str]:
    """Yields its base URL."""
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        yield f"http://127.0.0.1:{server.server_port}/v1"
