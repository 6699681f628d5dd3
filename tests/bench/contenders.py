"""All three contenders at once, so that they can take turns under the same conditions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from .lab import Contender, Lab
from .script import Script
from .stack import Stack


@contextmanager
def side_by_side(lab: Lab) -> Iterator[dict[Contender, Stack]]:
    with ExitStack() as running:
        yield {who: running.enter_context(lab.stack(who)) for who in Contender}


def get_task(who: Contender, stack: Stack) -> Callable[[], object]:
    """A GetTask for a finished short task. The floor gets the same request, and ignores it."""
    peer = stack.peer
    if who is Contender.FLOOR:
        return lambda: peer.http.send(peer.request("GetTask", {"id": "any"})).raise_for_status()
    task = peer.run(Script())
    stack.settle()
    return partial(peer.call, "GetTask", id=task["id"])
