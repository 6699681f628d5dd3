"""Graphs on LangChain's own OpenAI client, for the scripted model at MODEL_URL."""

import os
from typing import Any

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt


def model(**settings: Any) -> Any:
    url = os.environ["MODEL_URL"]
    return ChatOpenAI(model="scripted", base_url=url, api_key="unused", **settings)


def terminal(command: str) -> str:
    """Runs nothing, and asks before it would remove."""
    return "refused" if command.startswith("rm") and not interrupt(command) else "done"


def after_a_router(router: Any) -> Any:
    """A model call whose reply is not kept, and then an agent as a subgraph."""

    def route(_: Any) -> None:
        router.invoke("Which way?")

    agent = create_agent(model(stream_usage=True), [terminal])
    steps = StateGraph(MessagesState).add_sequence([("route", route), ("agent", agent)])
    return steps.add_edge(START, "route").compile()


asked = create_agent(model(stream_usage=True), [terminal])
# With a `base_url`, the client does not ask for a stream's usage by itself.
unasked = create_agent(model(), [terminal])
unstreamed = create_agent(model(disable_streaming=True), [terminal])
inner = after_a_router(model(stream_usage=True))
unheard = after_a_router(model(stream_usage=True, tags=["nostream"]))
