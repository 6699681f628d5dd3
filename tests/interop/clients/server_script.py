"""What the scripted model of adk_server.py and strands_server.py does. The newest message picks:

think          thinks, then answers
look           says something, calls `look_up`, then answers
delete A B     calls `delete`, which needs a confirmation, once for each name, then reports
work NAME      calls `work`, which lasts until it is canceled
recall         repeats what the user has said in this context
fail           raises

It answers anything else with ANSWER. The tools that act note each run in the file `ran`.
"""

from dataclasses import dataclass, field
from pathlib import Path

ANSWER = ["The answer ", "is 42", ".\n\n", "That ", "is ", "is ", "all."]
TALK = ["Let me ", "check. "]
THOUGHT = "private thought"
ARGUMENT = "private argument"
RESULT = "private result"
FAILURE = "private failure"


@dataclass
class Step:
    """One reply of the model."""

    words: list[str] = field(default_factory=list)
    thought: str = ""
    calls: list[tuple[str, dict[str, str]]] = field(default_factory=list)


def next_step(said: list[str], results: list[str]) -> Step:
    """`said` are the user's messages, and `results` those of the tools since the last of them."""
    match said[-1].split():
        case ["think"]:
            return Step(ANSWER, THOUGHT)
        case ["look"] if not results:
            return Step(TALK, calls=[("look_up", {"query": ARGUMENT})])
        case ["delete", *names] if not results:
            return Step(calls=[("delete", {"name": name}) for name in names])
        case ["delete", *_]:
            return Step([f"Deleted {sum('is gone' in result for result in results)}."])
        case ["work", name] if not results:
            return Step(calls=[("work", {"name": name})])
        case ["recall"]:
            return Step([" | ".join(said)])
        case ["fail"]:
            raise RuntimeError(FAILURE)
        case _:
            return Step(ANSWER)


def note_run(name: str) -> None:
    with Path("ran").open("a") as file:
        print(name, file=file)
