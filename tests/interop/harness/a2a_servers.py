"""Real A2A servers of other frameworks, which follow clients/server_script.py."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .process import ROOT, TOOLS, eventually, free_port, is_listening, running

MODULES = {
    "adk": "adk_server",
    "strands": "strands_server",
    "a2a030": "python_0_3_0_server",
    "agentcore": "agentcore_server",
    "agentcore-v1": "agentcore_server",
}


@dataclass
class Server:
    url: str
    folder: Path

    def runs(self, name: str) -> int:
        """How often a tool has acted on `name`."""
        return (self.folder / "ran").read_text().split().count(name)


@contextmanager
def a2a_server(folder: Path, tool: str, mode: str) -> Iterator[Server]:
    """`tool` names an environment, and `mode` is its server's second argument."""
    (folder / "ran").touch()
    port, log = free_port(), folder / "server.log"
    command = [f"{TOOLS}/{tool}/bin/python", "-m", f"clients.{MODULES[tool]}", str(port), mode]
    settings = {"PYTHONPATH": str(ROOT / "tests/interop"), "OTEL_SDK_DISABLED": "true"}
    with running(command, log, settings, cwd=folder) as server:
        eventually(lambda: is_listening(port) or server.poll() is not None, f"the {tool} server")
        assert server.poll() is None, log.read_text()
        yield Server(f"http://127.0.0.1:{port}/", folder)
