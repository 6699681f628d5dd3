"""An operator who keeps changing the config, and the record of what held when."""

import itertools
import json
import math
import random
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from harness.gateway import Gateway

from .agents import api_key
from .jobs import AGENTS, PEERS, TOKEN_PEERS

PAUSE = 2
MOST_ROUNDS = 5000
LIMITS = [3, 8, 32, None]
PEERS_DENIED = 3


@dataclass(frozen=True)
class Placement:
    """One agent's part of a config."""

    servers: tuple[tuple[str, int], ...]
    """Each one's URL and the version of its key. The agent is on the first."""
    limit: int | None = None
    denied: frozenset[str] = frozenset()

    @property
    def url(self) -> str:
        return self.servers[0][0]

    def key(self, agent: str) -> str:
        return api_key(self.url, agent, self.servers[0][1])


Setup = dict[str, Placement]


def first_setup(urls: list[str]) -> Setup:
    return dict.fromkeys(AGENTS, Placement(tuple((url, 0) for url in urls)))


def config(setup: Setup, hook_origin: str) -> dict[str, Any]:
    agents: dict[str, Any] = {
        "hermes": {"backend": "hermes", "url": setup["hermes"].url, "shared": True},
        "openai": {"backend": "openai", "url": f"{setup['openai'].url}/v1", "model": "m"},
    }
    for agent, it in setup.items():
        agents[agent]["apiKey"] = it.key(agent)
        if it.limit:
            agents[agent]["maxConcurrentRuns"] = it.limit
    return {
        "rateLimitPerMinute": 0,
        "replyTimeoutMs": 5000,
        # No peer can lose the default agent, so it is neither of those in use.
        "defaultAgent": "echo",
        "agents": agents | {"echo": {"backend": "echo"}},
        "peers": {
            peer: {
                "agents": [agent for agent in AGENTS if peer not in setup[agent].denied],
                "webhooks": [hook_origin],
                "stream": "tokens" if peer in TOKEN_PEERS else "answer",
            }
            for peer in PEERS
        },
    }


def new_limit(it: Placement, dice: random.Random) -> Placement:
    return replace(it, limit=dice.choice([limit for limit in LIMITS if limit != it.limit]))


def move(it: Placement, _: random.Random) -> Placement:
    return replace(it, servers=it.servers[::-1])


def new_key(it: Placement, dice: random.Random) -> Placement:
    return replace(it, servers=((it.url, dice.getrandbits(32)), *it.servers[1:]))


def take_or_give_back(it: Placement, dice: random.Random) -> Placement:
    return replace(it, denied=frozenset([] if it.denied else dice.sample(PEERS, PEERS_DENIED)))


def move_and_take(it: Placement, dice: random.Random) -> Placement:
    """The old grant must never meet the new server."""
    return replace(move(it, dice), denied=frozenset(dice.sample(PEERS, PEERS_DENIED)))


CHANGES = [new_limit, new_limit, move, new_key, take_or_give_back, take_or_give_back, move_and_take]


@dataclass
class Period:
    """From the start of a setup's apply until the return of the one that replaced it."""

    setup: Setup
    start: float
    end: float = math.inf


class Operator:
    def __init__(self, stack: Gateway, setup: Setup, hook_origin: str, seed: int) -> None:
        self.stack, self.hook_origin, self.dice = stack, hook_origin, random.Random(seed)
        self.periods = [Period(setup, -math.inf)]
        self.counts: Counter[str] = Counter()
        self.worker_killed_at = -math.inf
        self.done = threading.Event()
        self.applying = threading.Lock()

    def possible(self, agent: str, start: float, end: float) -> list[Placement]:
        """All that may have held at some moment between two times."""
        return [it.setup[agent] for it in self.periods if it.start <= end and start <= it.end]

    def apply(self, setup: Setup, flag: str) -> Any:
        """Runs the command again if its probe of the worker may have been killed."""
        file = self.stack.folder / f"{uuid.uuid4()}.json5"
        file.write_text(json.dumps(config(setup, self.hook_origin)))
        for _ in range(5):
            start = time.time()
            try:
                return self.stack.cli("apply", str(file), flag)
            except RuntimeError as error:
                if "worker" not in str(error) or self.worker_killed_at < start - 1:
                    raise
                self.counts["probes killed"] += 1
        raise RuntimeError("the probe of the worker failed five times")

    def is_stored(self, setup: Setup) -> bool:
        changes = self.apply(setup, "--dry-run")["changes"]
        # An old key stays until an apply after the end of its last run.
        return all(line.startswith("- secret ") for line in changes)

    def change_to(self, rivals: list[Setup]) -> None:
        def is_applied(setup: Setup) -> bool:
            try:
                self.apply(setup, "--yes")
            except RuntimeError as error:
                if len(rivals) == 1 or "another command changed" not in str(error):
                    raise
                return False
            return True

        start = time.time()
        with ThreadPoolExecutor(len(rivals)) as pool:
            applied = list(itertools.compress(rivals, pool.map(is_applied, rivals)))
        end = self.periods[-1].end = time.time()
        stored = [it for it in applied if len(rivals) == 1 or self.is_stored(it)]
        assert stored, f"of two applies at once, neither is stored whole: {applied}"
        self.periods += [Period(it, start, end) for it in applied if it is not stored[0]]
        self.periods.append(Period(stored[0], start))
        self.counts.update(
            applied=len(applied), refused=len(rivals) - len(applied), pairs=len(rivals) - 1
        )

    def work(self) -> None:
        # Each kind comes round in turn, so that a short run has them all.
        changes = itertools.cycle(self.dice.sample(CHANGES, len(CHANGES)))
        for number in range(MOST_ROUNDS):
            setup, rivals = self.periods[-1].setup, []
            for change in itertools.islice(changes, 2 if number % 4 == 1 else 1):
                agent = self.dice.choice(AGENTS)
                rivals.append(setup | {agent: change(setup[agent], self.dice)})
            with self.applying:
                self.change_to(rivals)
            if self.done.wait(PAUSE):
                return
