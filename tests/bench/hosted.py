"""What the sections on `serve` share: PostgreSQL, an agent that is never slow, and the callers."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.postgres import Postgres, postgres
from harness.process import BIN, TOOLS, environment, eventually, free_port, is_listening, running
from harness.serve import SelfHosted

from .lab import PACKAGE, Lab
from .peer import envelope, message

LOAD = BIN / "bench-load"
ANSWER = "forty-two"
SEND = envelope("SendMessage", {"message": message("What is it?", messageId="{id}")})
CORES = len(os.sched_getaffinity(0))
LITELLM_KEY = "sk-" + "bench" * 8


def load(*arguments: str | float, **variables: str) -> Any:
    done = subprocess.run(
        [LOAD, *map(str, arguments)], env=environment(**variables), capture_output=True, check=False
    )
    if done.returncode != 0:
        raise RuntimeError(done.stderr.decode())
    return json.loads(done.stdout or "null")


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str = "none"

    def calls(self, call: Any, expect: list[str], connections: int, seconds: float) -> Any:
        options = [f"--expect={text}" for text in expect]
        options += [f"--connections={connections}", f"--seconds={seconds}"]
        return load("calls", self.url, "--token", self.token, "--body", json.dumps(call), *options)

    def sends(self, connections: int, seconds: float) -> Any:
        return self.calls(SEND, [ANSWER, "COMPLETED"], connections, seconds)


@dataclass
class Site:
    folder: Path
    database: Postgres
    agent: str
    children: ExitStack

    def config(self) -> dict[str, Any]:
        """Its limits are high, but on, so that counting costs what it always does."""
        agents = {
            "model": {"backend": "openai", "url": f"{self.agent}/openai", "model": "m"},
            "a2a": {"backend": "a2a", "url": f"{self.agent}/a2a"},
        }
        limits = {"rateLimitPerMinute": 10**7, "maxOpenWaits": 10_000, "maxActiveTasks": 100_000}
        peers = {"bench": {"agents": ["a2a"]}}
        return {"agents": agents, "defaultAgent": "model", "peers": peers} | limits

    def gateway(self, change: Callable[[Any], Any] = dict) -> SelfHosted:
        gateway = SelfHosted.on(self.database.create("gateway"), self.folder)
        gateway.apply(change(self.config()))
        return gateway

    def start(self, name: str, command: list[str | Path], variables: dict[str, str]) -> str:
        port, log = free_port(), self.folder / f"{name}.log"
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        process = self.children.enter_context(running(command, log, variables, self.folder))
        eventually(lambda: is_listening(port) or process.poll() is not None, name)
        if process.poll() is not None:
            raise RuntimeError(f"{name} did not start: {log.read_text()}")
        return f"http://127.0.0.1:{port}"

    def python_sdk(self) -> Endpoint:
        python = TOOLS / "baseline-server/bin/python"
        variables = {
            "PYTHONPATH": str(PACKAGE.parent),
            "DATABASE": self.database.create("python"),
            "MODEL_URL": f"{self.agent}/openai",
            "OTEL_INSTRUMENTATION_A2A_SDK_ENABLED": "false",
        }
        module = "bench.baseline.server"
        subprocess.run([python, "-m", module], env=environment(**variables), check=True)
        options = [f"{module}:app", "--no-access-log", f"--workers={CORES}"]
        return Endpoint(
            self.start("python", [python, "-m", "uvicorn", *options], variables) + "/a2a/v1"
        )

    def litellm(self) -> Endpoint:
        card = {"name": "agent", "url": f"{self.agent}/a2a", "protocolVersion": "1.0"}
        config = {
            "agents": [{"agent_name": "agent", "agent_card_params": card}],
            "general_settings": {"master_key": LITELLM_KEY},
            "litellm_settings": {"telemetry": False},
        }
        (self.folder / "litellm.yaml").write_text(json.dumps(config))
        options = ["--config=litellm.yaml", "--telemetry=False", f"--num_workers={CORES}"]
        # Otherwise it fetches these lists from GitHub.
        variables = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
        variables |= {"LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True", "LITELLM_MODE": "PRODUCTION"}
        url = self.start("litellm", [TOOLS / "litellm-proxy/bin/litellm", *options], variables)
        return Endpoint(f"{url}/a2a/agent", LITELLM_KEY)


@contextmanager
def site(lab: Lab) -> Iterator[Site]:
    """PostgreSQL has its default settings, so each commit waits for the disk."""
    folder = lab.folder / f"site-{next(lab.numbers)}"
    with postgres(folder) as database, ExitStack() as children:
        log = folder / "agent.log"
        children.enter_context(running([LOAD, "agent"], log))
        agent = json.loads(eventually(lambda: log.read_text().strip(), "the agent"))["url"]
        yield Site(folder, database, agent, children)
