"""Runs a task on the model.

The SDK stores the whole task at each event, and Lambda's Python runtime cannot stream a response,
so the answer is gathered and added once.
"""

import json

import httpx
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Part, Task, TaskState, TaskStatus


def updater(context: RequestContext, queue: EventQueue) -> TaskUpdater:
    return TaskUpdater(queue, context.task_id or "", context.context_id or "")


class ModelExecutor(AgentExecutor):
    def __init__(self, url: str) -> None:
        self.model = httpx.AsyncClient(base_url=url, timeout=300)

    async def ask(self, text: str) -> str:
        body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": text}]}
        tokens = []
        async with self.model.stream("POST", "chat/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    delta = json.loads(line.removeprefix("data: "))["choices"][0]["delta"]
                    tokens.append(delta.get("content", ""))
        return "".join(tokens)

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = Task(
            id=context.task_id,
            context_id=context.context_id,
            status=TaskStatus(state=TaskState.TASK_STATE_WORKING),
            history=[context.message] if context.message else [],
        )
        await event_queue.enqueue_event(task)
        updates = updater(context, event_queue)
        await updates.add_artifact([Part(text=await self.ask(context.get_user_input()))])
        await updates.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        await updater(context, event_queue).cancel()
