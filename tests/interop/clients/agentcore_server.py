"""An agent on AgentCore's own SDK, over either a2a-sdk: `agentcore_server.py PORT _`.

It asks a question if told "ask", works until canceled if told "work", and otherwise says which
session it is in.
"""

# The type checker sees only the 1.x SDK.
# mypy: ignore-errors

import asyncio
import sys

from a2a import types
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from bedrock_agentcore.runtime import BedrockAgentCoreContext, serve_a2a

from clients.server_script import note_run

if hasattr(types, "TextPart"):
    from a2a.types import TextPart
    from a2a.utils import new_task
else:
    from a2a.helpers import new_task_from_user_message as new_task
    from a2a.types import Part as TextPart


class Agent(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        if not context.current_task:
            await event_queue.enqueue_event(new_task(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        text = context.get_user_input()
        note_run(text)
        if text == "ask":
            await task.requires_input(task.new_agent_message([TextPart(text="Which?")]))
        elif text == "work":
            await task.start_work(task.new_agent_message([TextPart(text="Busy.")]))
            await asyncio.Event().wait()
        else:
            await task.add_artifact([TextPart(text=BedrockAgentCoreContext.get_session_id())])
            await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        note_run("cancel")
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


if __name__ == "__main__":
    serve_a2a(Agent(), port=int(sys.argv[1]), host="127.0.0.1")
