"""An agent on the first 0.3 release of the Python SDK: `python_0_3_0_server.py PORT MODE`.

MODE is `streaming` or `polling`, then `-artifact` or `-message` for the form of the answer.
It follows server_script.py, without tools.
"""

# The type checker sees the 1.x SDK, which has the same package name.
# mypy: ignore-errors

import asyncio
import sys
from collections import defaultdict

import uvicorn
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.apps import A2AStarletteApplication
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, TextPart
from a2a.utils import new_agent_text_message, new_task

from clients.server_script import next_step, note_run


class Agent(AgentExecutor):
    def __init__(self, has_tasks: bool):
        self.has_tasks = has_tasks
        self.said = defaultdict(list)

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        said = self.said[context.context_id]
        said.append(context.get_user_input())
        if not self.has_tasks:
            text = "".join(next_step(said, []).words)
            await event_queue.enqueue_event(new_agent_text_message(text))
            return
        await event_queue.enqueue_event(new_task(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        try:
            step = next_step(said, [])
        except RuntimeError as error:
            await task.failed(task.new_agent_message([TextPart(text=str(error))]))
            return
        for _, arguments in step.calls:
            note_run(arguments["name"])
            await asyncio.sleep(3600)
        await task.add_artifact([TextPart(text="".join(step.words))])
        await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def serve(port: int, mode: str) -> None:
    card = AgentCard(
        name="oldest",
        description="Speaks A2A 0.3 only.",
        version="1",
        url=f"http://127.0.0.1:{port}/",
        capabilities=AgentCapabilities(streaming="streaming" in mode),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[],
    )
    handler = DefaultRequestHandler(Agent(has_tasks="artifact" in mode), InMemoryTaskStore())
    uvicorn.run(A2AStarletteApplication(card, handler).build(), host="127.0.0.1", port=port)


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
