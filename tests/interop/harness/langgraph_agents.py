"""Graphs as people write them, for `langgraph dev` to serve. Their model obeys the newest message:

call TOOL NAME [and TOOL NAME]   says "Looking. ", calls them at once, repeats their results
garble                           makes a tool call whose arguments are not JSON
blocks                           answers with a list of content blocks
anything else                    repeats what the user has said in this thread

Like a provider, the model refuses a history in which a tool call is not followed by its result.
A side effect is a line in the file `effects`, and a slow tool waits for a line in `released`.
"""

import asyncio
import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import create_react_agent
from langgraph.runtime import Runtime
from langgraph.types import interrupt

FOLDER = Path(__file__).parent
PATIENCE = range(2400)
WINDOW = 5000
"""How many characters of the user's the model takes."""


def record(effect: str) -> None:
    with (FOLDER / "effects").open("a") as effects:
        effects.write(f"{effect}\n")


def is_released(name: str) -> bool:
    return name in (FOLDER / "released").read_text().splitlines()


def check_history(messages: list[Any]) -> None:
    owed: set[str] = set()
    for message in messages:
        if message.type == "tool":
            if message.tool_call_id not in owed:
                raise ValueError("a tool result answers no call")
            owed.remove(message.tool_call_id)
        elif owed:
            break
        elif message.type == "ai":
            owed = {call["id"] for call in message.tool_calls + message.invalid_tool_calls}
    if owed:
        raise ValueError("a tool call is not followed by its result")


def tool_call(index: int, name: str, arguments: str) -> Any:
    call = {"index": index, "id": f"call_{uuid.uuid4().hex}", "name": name, "args": arguments}
    return AIMessageChunk("", tool_call_chunks=[call])


def in_words(text: str) -> list[Any]:
    first, *rest = text.split(" ")
    return [AIMessageChunk(word) for word in [first, *(f" {word}" for word in rest)]]


def obey(messages: list[Any]) -> list[Any]:
    check_history(messages)
    if sum(len(said.text) for said in messages if said.type == "human") > WINDOW:
        raise ValueError("Error code: 400 - context_length_exceeded")
    if messages[-1].type == "tool":
        asked = max(index for index, said in enumerate(messages) if said.type == "ai")
        return in_words("; ".join(said.text for said in messages[asked + 1 :]))
    match messages[-1].text.split(maxsplit=1):
        case ["call", calls]:
            return [AIMessageChunk("Looking. ")] + [
                tool_call(index, tool, json.dumps({"name": name}))
                for index, (tool, name) in enumerate(map(str.split, calls.split(" and ")))
            ]
        case ["garble"]:
            return [tool_call(0, "note", "not json")]
        case ["blocks"]:
            thought = {"type": "thinking", "thinking": "private thoughts"}
            return [AIMessageChunk([thought, {"type": "text", "text": "Ten "}, "miles."])]
        case _:
            return in_words(" | ".join(said.text for said in messages if said.type == "human"))


class Scripted(BaseChatModel):  # type: ignore[misc]  # LangChain is not in mypy's environment.
    line: str | None = None
    """What it always says, in place of obeying."""

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, *_: Any, **__: Any) -> Any:
        return self

    def with_structured_output(self, *_: Any, **__: Any) -> Any:
        return RunnableLambda(lambda messages: {"name": messages[-1].text})

    def _stream(self, messages: list[Any], *_: Any, **__: Any) -> Iterator[ChatGenerationChunk]:
        for chunk in in_words(self.line) if self.line else obey(messages):
            yield ChatGenerationChunk(message=chunk)

    def _generate(self, messages: list[Any], *_: Any, **__: Any) -> ChatResult:
        first, *rest = (chunk.message for chunk in self._stream(messages))
        whole = sum(rest, first)
        fields = whole.model_dump(include={"content", "tool_calls", "invalid_tool_calls"})
        return ChatResult(generations=[ChatGeneration(message=AIMessage(**fields))])


def note(name: str) -> str:
    """Has a side effect."""
    record(name)
    return f"noted {name}"


async def slow(name: str) -> str:
    """Waits to be released, and can be stopped meanwhile."""
    await asyncio.to_thread(record, f"{name} began")
    for _ in PATIENCE:
        if await asyncio.to_thread(is_released, name):
            break
        await asyncio.sleep(0.05)
    return f"finished {name}"


def stubborn(name: str) -> str:
    """Waits to be released, in a thread that nothing can stop."""
    record(f"{name} began")
    for _ in PATIENCE:
        if is_released(name):
            break
        time.sleep(0.05)
    record(f"{name} ended")
    return f"finished {name}"


def broken(name: str) -> str:
    """Raises."""
    raise ValueError(f"{name} is discontinued")


def guarded(name: str) -> str:
    """Has a side effect once it is approved."""
    return note(name) if interrupt(f"Note {name}?") else f"left {name}"


def direct(name: str) -> str:
    """Gives the agent's answer itself."""
    return f"straight from {name}"


TOOLS = [
    note,
    slow,
    stubborn,
    broken,
    guarded,
    StructuredTool.from_function(direct, return_direct=True),
]


@dataclass
class Place:
    """Where something is."""

    name: str


def reviewing(mode: str) -> Any:
    review = HumanInTheLoopMiddleware({"note": True}, interrupt_mode=mode)
    return create_agent(Scripted(), TOOLS, middleware=[review])


def in_sequence(*nodes: Any, state: Any = MessagesState, context: Any = None) -> Any:
    steps = [(f"step{index}", node) for index, node in enumerate(nodes)]
    builder = StateGraph(state, context_schema=context).add_sequence(steps)
    return builder.add_edge(START, "step0").compile()


def side_by_side(*nodes: Any) -> Any:
    builder = StateGraph(MessagesState)
    for index, node in enumerate(nodes):
        builder.add_node(f"branch{index}", node).add_edge(START, f"branch{index}")
    return builder.compile()


def says(value: Any) -> Any:
    return {"messages": [AIMessage(json.dumps(value))]}


def route(state: Any) -> None:
    Scripted(line="private routing notes").invoke(state["messages"])


def sign_off(_: Any) -> Any:
    return says(interrupt("Sign off?"))


def echo_resume(state: Any) -> Any:
    """The message is the interrupt's value, as JSON."""
    return says(interrupt(json.loads(state["messages"][-1].text)))


class Tally(TypedDict):
    total: int


class Report(MessagesState):  # type: ignore[misc]
    report: Any


def write_report(state: Any) -> Any:
    """The message is the report, as JSON. `null` leaves the last one in the state."""
    report = json.loads(state["messages"][-1].text)
    return {"messages": [AIMessage("Filed.")]} | ({} if report is None else {"report": report})


@dataclass
class Settings:
    tone: str = "plain"


def introspect(state: Any, config: RunnableConfig, runtime: Runtime[Settings]) -> Any:
    if state["messages"][-1].text == "ask":
        interrupt("Go on?")
    known = {key: config["configurable"].get(key) for key in ("a2a_caller", "a2a_metadata", "tone")}
    return says(known | {"context": runtime.context and asdict(runtime.context)})


react = create_react_agent(Scripted(), TOOLS)
tools = create_agent(Scripted(), TOOLS)
reviewed = reviewing("batched")
reviewed_per_call = reviewing("per_call")
structured = create_agent(Scripted(), TOOLS, response_format=ToolStrategy(Place))
react_structured = create_react_agent(Scripted(), TOOLS, response_format=Place)
nested = in_sequence(create_agent(Scripted(), TOOLS))
routed = in_sequence(route, create_agent(Scripted(), TOOLS))
forked = side_by_side(create_agent(Scripted(), TOOLS), sign_off)
asking = in_sequence(echo_resume)
tally = in_sequence(lambda _: {"total": 1}, state=Tally)
silent = in_sequence(lambda _: None)
reporting = in_sequence(write_report, state=Report)
introspective = in_sequence(introspect, context=Settings)
