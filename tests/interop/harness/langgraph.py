"""The real `langgraph dev` server, serving langgraph_graph.py."""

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


@dataclass
class LangGraph:
    url: str

    def newest_runs(self) -> list[Any]:
        """The server's own record of the runs in the thread that was made last."""
        newest = {"limit": 1, "sort_by": "created_at", "sort_order": "desc"}
        [thread] = httpx.post(f"{self.url}/threads/search", json=newest, timeout=60).json()
        return list(httpx.get(f"{self.url}/threads/{thread['thread_id']}/runs", timeout=60).json())


@contextmanager
def langgraph(folder: Path) -> Iterator[LangGraph]:
    # A copy, since the server puts the graph's folder on its path, where this file would hide
    # the langgraph package.
    shutil.copy(Path(__file__).with_name("langgraph_graph.py"), folder / "graph.py")
    project = {"dependencies": ["."], "graphs": {"agent": "./graph.py:graph"}}
    (folder / "langgraph.json").write_text(json.dumps(project))
    port, log = free_port(), folder / "langgraph.log"
    options = f"--no-browser --no-reload --host 127.0.0.1 --port {port} --n-jobs-per-worker 10"
    command: list[str | Path] = [TOOLS / "langgraph/bin/langgraph", "dev", *options.split()]
    with running(command, log, OFFLINE, cwd=folder) as server:
        eventually(lambda: is_listening(port) or server.poll() is not None, "LangGraph")
        assert server.poll() is None, log.read_text()
        url = f"http://127.0.0.1:{port}"
        httpx.get(f"{url}/ok", timeout=120).raise_for_status()
        yield LangGraph(url)
