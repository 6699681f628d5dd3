"""The three things that a peer waits for, each timed from its send."""

import time
from dataclasses import dataclass
from typing import Any

from .peer import Peer
from .script import Script


@dataclass
class Wait:
    sent: float
    called: float
    """When the model got the request."""
    written: float
    """When the model wrote what the peer waited for."""
    arrived: float

    @property
    def added_ms(self) -> float:
        """The time that the peer waited, less the time that the model took."""
        return ((self.arrived - self.sent) - (self.written - self.called)) * 1000


def blocking_answer(peer: Peer, model_takes: float = 0, **fields: Any) -> Wait:
    script, sent = Script(wait=model_takes), time.time()
    peer.run(script, **fields)
    return Wait(sent, script.called_at, script.stamps[-1], time.time())


def streamed_answer(peer: Peer, model_takes: float = 0, **fields: Any) -> Wait:
    script, sent = Script(wait=model_takes), time.time()
    arrivals = peer.stream(script, **fields)
    return Wait(sent, script.called_at, script.stamps[-1], arrivals[-1])


def first_token(peer: Peer, model_takes: float = 0, **fields: Any) -> Wait:
    # The gap keeps the first token apart from the end of the task.
    script, sent = Script(wait=model_takes, tokens=2, gap=0.1), time.time()
    arrivals = peer.as_tokens.stream(script, **fields)
    return Wait(sent, script.called_at, script.stamps[0], arrivals[0])
