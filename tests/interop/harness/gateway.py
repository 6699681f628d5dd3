"""The shipped binaries under the test host."""

import json
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from .process import BIN, environment, eventually, running


@dataclass
class Gateway:
    url: str
    """The base URL, with its stage and a trailing slash."""
    aws: str
    stack: str
    folder: Path
    tokens: dict[str, str] = field(default_factory=dict)

    @property
    def endpoint(self) -> str:
        return f"{self.url}a2a/v1"

    def command(self, *arguments: str) -> tuple[list[str | Path], dict[str, str]]:
        """An operator command for this gateway, and the variables that it needs."""
        line: list[str | Path] = [BIN / "a2a-gateway", "--stack", self.stack, *arguments]
        return line, {"AWS_ENDPOINT_URL": self.aws}

    def cli(self, *arguments: str, check: bool = True) -> Any:
        """Runs an operator command and returns its JSON; without `check`, even if it fails."""
        line, variables = self.command(*arguments, "--json")
        done = subprocess.run(
            line, env=environment(**variables), capture_output=True, text=True, check=False
        )
        if check and done.returncode != 0:
            raise RuntimeError(f"a2a-gateway {' '.join(arguments)}: {done.stderr}{done.stdout}")
        return json.loads(done.stdout)

    def apply(self, config: dict[str, Any]) -> None:
        file = self.folder / "gateway.json5"
        file.write_text(json.dumps({"rateLimitPerMinute": 0} | config))
        self.tokens |= self.cli("apply", str(file), "--yes")["tokens"]

    def rpc(self, peer: str, method: str, params: dict[str, Any], path: str = "") -> Any:
        """The whole JSON-RPC response. `path` is a scope such as `agents/ops/`."""
        return httpx.post(
            f"{self.url}{path}a2a/v1",
            json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params},
            headers={"Authorization": f"Bearer {self.tokens[peer]}"},
            timeout=180,
        ).json()

    def send(self, peer: str, text: str, wait: bool = True, **fields: Any) -> Any:
        """Sends text, with `fields` added to the message, and returns the task."""
        message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": text}]}
        params = {"message": message | fields, "configuration": {"returnImmediately": not wait}}
        return self.rpc(peer, "SendMessage", params)["result"]["task"]

    def task(self, peer: str, task_id: str, state: str) -> Any:
        """Waits for the task to reach a state such as `COMPLETED`."""

        def reached() -> Any:
            task = self.rpc(peer, "GetTask", {"id": task_id})["result"]
            now = task["status"]["state"].removeprefix("TASK_STATE_")
            if now != state and now in {"COMPLETED", "FAILED", "CANCELED", "REJECTED"}:
                raise AssertionError(f"expected {state}: {task}")
            return task if now == state else None

        return eventually(reached, f"the task to be {state}")

    def model_tokens(self, task: Any) -> Any:
        """What the operator is shown that a task has used, or None if that is unknown."""
        return self.cli("tasks", "show", task["id"]).get("tokens")

    def host(self, what: str, body: Any = None) -> Any:
        """Reads one of the test host's records, or with a `body` gives it an order."""
        method = "GET" if body is None else "POST"
        return httpx.request(method, f"{self.aws}/_host/{what}", json=body, timeout=60).json()


def answer(task: Any) -> str:
    parts = [part for artifact in task.get("artifacts", []) for part in artifact["parts"]]
    return "".join(part.get("text", "") for part in parts)


@contextmanager
def gateway(folder: Path, config: dict[str, Any] | None, *options: str) -> Iterator[Gateway]:
    """`options` are the test host's."""
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "test-host.log"
    with running([BIN / "test-host", *options], log):
        banner = eventually(lambda: log.read_text().rpartition("\n")[0], "the test host")
        started = Gateway(**json.loads(banner.splitlines()[0]), folder=folder)
        if config is not None:
            started.apply(config)
        yield started
