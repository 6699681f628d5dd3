"""What a mock agent is to do. It travels as the first line of the peer's text."""

import itertools
import json
import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

LONGEST_HOLD = 60
_numbers = itertools.count()
_scripts: dict[int, "Script"] = {}


@dataclass
class Script:
    """One run. The defaults are the benchmark's short task."""

    wait: float = 0
    """Seconds before the first token."""
    tokens: int = 20
    gap: float = 0
    token_bytes: int = 5
    held: bool = False
    """It waits for `release`."""

    number: int = field(default_factory=lambda: next(_numbers))
    called: threading.Event = field(default_factory=threading.Event)
    release: threading.Event = field(default_factory=threading.Event)
    called_at: float = 0
    stamps: list[float] = field(default_factory=list)
    """When each token left the agent."""
    pushed: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    """The events that its task's webhook got."""

    def __post_init__(self) -> None:
        _scripts[self.number] = self

    @staticmethod
    def numbered(number: int) -> "Script":
        return _scripts[number]

    @staticmethod
    def named_in(prompt: str) -> "Script":
        return Script.numbered(json.loads(prompt.partition("\n")[0])["script"])

    @property
    def prompt(self) -> str:
        line = json.dumps({"script": self.number, "bytes": self.tokens * self.token_bytes})
        return line + "\nWhat would 40 of the blue ones cost?"

    @property
    def token(self) -> str:
        return "w" * self.token_bytes

    @property
    def output(self) -> str:
        return self.token * self.tokens

    def play(self) -> Iterator[int]:
        """Yields, each time that tokens are due, how many."""
        self.called_at = time.time()
        self.called.set()
        if self.held:
            self.release.wait(LONGEST_HOLD)
        first = time.time() + self.wait
        burst = 1 if self.gap else self.tokens
        for index in range(0, self.tokens, burst):
            time.sleep(max(0, first + index * self.gap - time.time()))
            self.stamps += [time.time()] * burst
            yield burst


def talking_for(seconds: float) -> Script:
    """A model that writes 50 tokens a second."""
    return Script(tokens=round(seconds * 50) + 1, gap=0.02)


def ten_second_task() -> Script:
    """The task that the cost targets are for: 2 KB in 200 chunks."""
    return Script(tokens=200, token_bytes=10, gap=10 / 199)
