"""Drives the official clients, each in a process of its own, since their SDKs exclude each other.

A client script takes BASE_URL, TOKEN and BINDING from its environment and reads one order a line:
{"do": "send" | "start" | "stream", "text", "contextId"} or {"do": "get" | "cancel", "id"}.
Those of 1.0 also take {"do": "list", "contextId"}, which gives one event for each task.
It prints what its SDK made of each reply, wrapped as a 1.0 stream event, and then `null`.
An exception is printed as {"raised": its class's name}.
"""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from harness.process import TOOLS, environment

HERE = Path(__file__).parent
PYTHON_1 = [str(TOOLS / "runner/bin/python"), str(HERE / "python_1.py")]
PYTHON_0_3 = [str(TOOLS / "a2a03/bin/python"), str(HERE / "python_0_3.py")]
# As a file it would look for its imports beside itself, not in the working directory.
JAVASCRIPT = ["node", "--input-type=module", "--eval", (HERE / "javascript.mjs").read_text()]

CLIENTS = {
    "python-1": (PYTHON_1, "JSONRPC"),
    "python-1-http-json": (PYTHON_1, "HTTP+JSON"),
    "python-0.3": (PYTHON_0_3, "JSONRPC"),
    "javascript": (JAVASCRIPT, "JSONRPC"),
}
GRPC_CLIENTS = {"python-1-grpc": (PYTHON_1, "GRPC"), "javascript-grpc": (JAVASCRIPT, "GRPC")}


@dataclass
class Client:
    orders: IO[str]
    replies: IO[str]

    def events(self, do: str, **fields: str) -> Iterator[Any]:
        print(json.dumps({"do": do, **fields}), file=self.orders, flush=True)
        return iter(lambda: json.loads(self.replies.readline()), None)

    def task(self, do: str, **fields: str) -> Any:
        (event,) = self.events(do, **fields)
        assert "task" in event, event
        return event["task"]


@contextmanager
def official_client(name: str, base_url: str, token: str) -> Iterator[Client]:
    command, binding = (CLIENTS | GRPC_CLIENTS)[name]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=TOOLS / "a2a-js",
        env=environment(BASE_URL=base_url, TOKEN=token, BINDING=binding),
    ) as child:
        assert child.stdin and child.stdout
        try:
            yield Client(child.stdin, child.stdout)
        finally:
            child.kill()
