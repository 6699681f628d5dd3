"""A Strands agent behind `A2AServer`: `strands_server.py PORT default|compliant`."""

# Strands is not in the type checker's environment.
# mypy: ignore-errors

import asyncio
import json
import sys
import uuid

from strands import Agent, ToolContext, tool
from strands.models import Model
from strands.multiagent.a2a import A2AServer

from clients.server_script import RESULT, next_step, note_run


def block(deltas, **start):
    yield {"contentBlockStart": {"start": start}}
    yield from ({"contentBlockDelta": {"delta": delta}} for delta in deltas)
    yield {"contentBlockStop": {}}


class Scripted(Model):
    def update_config(self, **_):
        pass

    def get_config(self):
        return {}

    def structured_output(self, *_, **__):
        raise NotImplementedError

    async def stream(self, messages, *_, **__):
        said, results = [], []
        for message in (it for it in messages if it["role"] == "user"):
            for content in message["content"]:
                if "toolResult" in content:
                    results.append(str(content["toolResult"]))
                else:
                    said.append(content.get("text", "a file"))
                    results.clear()
        step = next_step(said, results)
        events = [{"messageStart": {"role": "assistant"}}]
        if step.thought:
            events += block([{"reasoningContent": {"text": step.thought}}])
        if step.words:
            events += block({"text": word} for word in step.words)
        for name, args in step.calls:
            call = {"name": name, "toolUseId": uuid.uuid4().hex}
            events += block([{"toolUse": {"input": json.dumps(args)}}], toolUse=call)
        events.append({"messageStop": {"stopReason": "tool_use" if step.calls else "end_turn"}})
        for event in events:
            yield event


@tool
def look_up(query: str) -> str:
    """Looks something up."""
    return RESULT


@tool(context=True)
def delete(name: str, tool_context: ToolContext) -> str:
    """Deletes something."""
    response = tool_context.interrupt("confirm-delete", reason={"name": name})
    if response != "y":
        return f"{name} is kept"
    note_run(name)
    return f"{name} is gone"


@tool
async def work(name: str) -> None:
    """Takes very long."""
    note_run(name)
    await asyncio.sleep(3600)


def agent(_context_id: str) -> Agent:
    tools = [look_up, delete, work]
    return Agent(Scripted(), name="scripted", description="Follows a script.", tools=tools)


if __name__ == "__main__":
    options = {"enable_a2a_compliant_streaming": True} if sys.argv[2] == "compliant" else {}
    A2AServer(agent_factory=agent, port=int(sys.argv[1]), **options).serve()
