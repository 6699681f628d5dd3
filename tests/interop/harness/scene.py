"""A fixture: a gateway, its console and a scripted agent. See `pytest_plugins` in a test file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from .console import Console, console
from .gateway import Gateway, gateway
from .process import eventually
from .scripted_agent import Json, ScriptedAgent, scripted_agent, status


@dataclass
class Scene:
    stack: Gateway
    console: Console
    agent: ScriptedAgent
    config: Json

    def play(
        self, *events: Json, peer: str = "buyer", more: Iterable[Json] = (), **fields: Any
    ) -> str:
        """Starts a task for which the agent sends `events`, and returns its id.

        `more` are further parts of the message.
        """
        text = f"Job {len(self.agent.scripts)}"
        self.agent.scripts[text] = list(events)
        return str(
            self.stack.send(peer, text, wait=False, parts=[{"text": text}, *more], **fields)["id"]
        )

    def ask_approval(self, *parts: str | Json) -> Any:
        """Starts a task that asks for an approval, and returns that once it waits."""
        task = self.play(status("AUTH_REQUIRED", *parts))

        def waiting() -> list[Any]:
            return [it for it in self.stack.cli("approvals", "list") if it["taskId"] == task]

        return eventually(waiting, "the approval")[0]

    def change(self, **settings: Any) -> None:
        self.config |= settings
        self.stack.apply(self.config)


@pytest.fixture
def scene(tmp_path: Path) -> Iterator[Scene]:
    with scripted_agent() as agent:
        agents = {"desk": agent.agent(pauses="questions")}
        config = {"agents": agents, "peers": {"buyer": {}, "partner": {}}}
        with gateway(tmp_path, config) as stack, console(stack) as started:
            yield Scene(stack, started, agent, config)
