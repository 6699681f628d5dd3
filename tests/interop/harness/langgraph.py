"""The real `langgraph dev` server, serving the graphs of the langgraph_*.py beside this file."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from .process import TOOLS, eventually, free_port, is_listening, running

OFFLINE = {
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
}
AGENTS = [
    "asking",
    "forked",
    "introspective",
    "nested",
    "react",
    "react_structured",
    "reporting",
    "reviewed",
    "reviewed_per_call",
    "routed",
    "silent",
    "structured",
    "tally",
    "tools",
]
ON_OPENAI = ["asked", "unasked", "unstreamed", "inner", "unheard"]


@dataclass
class LangGraph:
    url: str
    folder: Path

    def config(self, **more: dict[str, Any]) -> dict[str, Any]:
        """An agent for each graph and each of `more`, with a peer of its name that may approve."""
        agents = {name: {"assistant": name} for name in AGENTS} | more
        backend = {"backend": "langgraph", "url": self.url}
        return {
            "agents": {name: backend | keys for name, keys in agents.items()},
            "peers": {name: {"mayApprove": [name]} for name in agents},
            "bindings": [{"peer": name, "agent": name} for name in agents],
        }

    def call(self, path: str, body: Any = None) -> Any:
        """Reads from the server's own API, or with a `body` posts to it."""
        method = "GET" if body is None else "POST"
        response = httpx.request(method, f"{self.url}/{path}", json=body, timeout=120)
        return response.raise_for_status().json()

    def newest_thread(self) -> str:
        """The path of the thread that was made last."""
        newest = {"limit": 1, "sort_by": "created_at", "sort_order": "desc"}
        [thread] = self.call("threads/search", newest | {"select": ["thread_id"]})
        return f"threads/{thread['thread_id']}"

    def newest_runs(self) -> list[str]:
        """The status of each run in that thread, by the server's own record, sorted."""
        return sorted(run["status"] for run in self.call(f"{self.newest_thread()}/runs"))

    def effects(self, name: str) -> int:
        """How often a tool has had the side effect of that name."""
        return (self.folder / "effects").read_text().splitlines().count(name)

    def wait_for(self, effect: str) -> None:
        eventually(lambda: self.effects(effect), f"the effect {effect!r}")

    def release(self, name: str) -> None:
        """Lets the slow tool that was called with that name return."""
        with (self.folder / "released").open("a") as released:
            released.write(f"{name}\n")


@contextmanager
def langgraph(folder: Path, jobs: int = 10, model_url: str | None = None) -> Iterator[LangGraph]:
    """With a `model_url`, it serves the graphs `ON_OPENAI` in place of the others."""
    # Copies, since the server puts a graph's folder on its path, where this file would hide
    # the langgraph package.
    for name in ("graph", "agents", "metered"):
        shutil.copy(Path(__file__).with_name(f"langgraph_{name}.py"), folder / f"{name}.py")
    for name in ("effects", "released"):
        (folder / name).touch()
    graphs = {"agent": "./graph.py:graph"} | {name: f"./agents.py:{name}" for name in AGENTS}
    variables = OFFLINE
    if model_url:
        graphs = {name: f"./metered.py:{name}" for name in ON_OPENAI}
        variables = OFFLINE | {"MODEL_URL": model_url}
    (folder / "langgraph.json").write_text(json.dumps({"dependencies": ["."], "graphs": graphs}))
    port, log = free_port(), folder / "langgraph.log"
    options = f"--no-browser --no-reload --host 127.0.0.1 --port {port} --n-jobs-per-worker {jobs}"
    command: list[str | Path] = [TOOLS / "langgraph/bin/langgraph", "dev", *options.split()]
    with running(command, log, variables, cwd=folder) as server:
        eventually(lambda: is_listening(port) or server.poll() is not None, "LangGraph")
        assert server.poll() is None, log.read_text()
        url = f"http://127.0.0.1:{port}"
        httpx.get(f"{url}/ok", timeout=120).raise_for_status()
        yield LangGraph(url, folder)
