"""An agent on the official Python SDK 0.3: `python_0_3_server.py PORT streaming|polling`.

It asks a question if told "ask", works until canceled if told "work", and otherwise echoes.
"""

# The type checker sees the 1.x SDK, which has the same package name.
# mypy: ignore-errors

import asyncio
import sys

import uvicorn
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.apps import A2AStarletteApplication
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, TextPart
from a2a.utils import new_task


class Agent(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        if not context.current_task:
            await event_queue.enqueue_event(new_task(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        text = context.get_user_input()
        if text == "ask":
            await task.requires_input(task.new_agent_message([TextPart(text="Which?")]), final=True)
        elif text == "work":
            await task.start_work(task.new_agent_message([TextPart(text="Busy.")]))
            await asyncio.Event().wait()
        else:
            await task.add_artifact([TextPart(text=f"heard {text}")])
            await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        print("canceled by the caller", flush=True)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def serve(port: int, streaming: bool) -> None:
    card = AgentCard(
        name="old",
        description="Speaks A2A 0.3 only.",
        version="1",
        url=f"http://127.0.0.1:{port}/",
        capabilities=AgentCapabilities(streaming=streaming),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[],
    )
    handler = DefaultRequestHandler(Agent(), InMemoryTaskStore())
    uvicorn.run(A2AStarletteApplication(card, handler).build(), host="127.0.0.1", port=port)


if __name__ == "__main__":
    serve(int(sys.argv[1]), streaming=sys.argv[2] == "streaming")
