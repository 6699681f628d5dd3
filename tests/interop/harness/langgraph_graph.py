"""The graph that `langgraph dev` serves. It needs no model: the newest message picks a behaviour.

count N   streams "t0 t1 ..." in N tokens, a quarter of a second apart
recall    repeats what the user has said in this thread
ask       interrupts, then repeats the value that it was resumed with
ask both  does that in two parallel nodes
review    interrupts as LangChain's human-in-the-loop middleware does
fail      raises
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt


class Counter(BaseChatModel):  # type: ignore[misc]  # LangChain is not in mypy's environment.
    tokens: int

    @property
    def _llm_type(self) -> str:
        return "counter"

    def _generate(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("it only streams")

    async def _astream(self, *_: Any, **__: Any) -> AsyncIterator[ChatGenerationChunk]:
        for index in range(self.tokens):
            await asyncio.sleep(0.25)
            yield ChatGenerationChunk(message=AIMessageChunk(content=f"t{index} "))


def says(text: str) -> MessagesState:
    return {"messages": [AIMessage(text)]}


async def agent(state: MessagesState) -> MessagesState:
    messages = state["messages"]
    match messages[-1].content.split():
        case ["count", tokens]:
            return {"messages": [await Counter(tokens=int(tokens)).ainvoke(messages, stream=True)]}
        case ["recall"]:
            return says(" | ".join(said.content for said in messages if said.type == "human"))
        case ["ask"]:
            return says(f"resumed with {interrupt('Delete the archive?')!r}")
        case ["review"]:
            actions = [{"name": "send_mail"}, {"name": "delete_file"}]
            decisions = interrupt({"action_requests": actions})["decisions"]
            return says(" ".join(decision["type"] for decision in decisions))
        case ["fail"]:
            raise ValueError("the graph's private words")
        case _:
            return says("noted")


def branch(name: str) -> Callable[[MessagesState], MessagesState]:
    return lambda _: says(f"{name}={interrupt(name)!r}")


def join(state: MessagesState) -> MessagesState:
    return says(" ".join(sorted(said.content for said in state["messages"][-2:])))


def route(state: MessagesState) -> list[str]:
    return ["left", "right"] if state["messages"][-1].content == "ask both" else ["agent"]


builder = StateGraph(MessagesState)
builder.add_node("agent", agent)
builder.add_node("left", branch("left"))
builder.add_node("right", branch("right"))
builder.add_node("join", join)
builder.add_conditional_edges(START, route)
builder.add_edge(["left", "right"], "join")
graph = builder.compile()
