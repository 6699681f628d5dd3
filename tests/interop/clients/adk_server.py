"""A Google ADK agent behind `to_a2a`: `adk_server.py PORT default|streaming|new|new-streaming`.

"streaming" has the model stream, and "new" picks ADK's newer executor.
"""

# ADK is not in the type checker's environment.
# mypy: ignore-errors

import asyncio
import sys

import uvicorn
from google.adk.a2a.converters.request_converter import convert_a2a_request_to_agent_run_request
from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.a2a.executor.config import A2aAgentExecutorConfig
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import Agent
from google.adk.agents.run_config import StreamingMode
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool
from google.genai.types import Content, Part

from clients.server_script import FAILURE, RESULT, next_step, note_run


def reply(parts, **fields):
    return LlmResponse(content=Content(role="model", parts=parts), **fields)


class Scripted(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        said, results = [], []
        for content in (it for it in llm_request.contents if it.role == "user"):
            for part in content.parts:
                if part.function_response:
                    results.append(str(part.function_response.response))
                else:
                    said.append(part.text or "a file")
                    results.clear()
        if said[-1] == "refuse":
            yield LlmResponse(error_code="SAFETY", error_message=FAILURE)
            return
        step = next_step(said, results)
        parts = [Part(text=step.thought, thought=True)] if step.thought else []
        if stream:
            for piece in parts + [Part(text=word) for word in step.words]:
                yield reply([piece], partial=True)
        if step.words:
            parts.append(Part(text="".join(step.words)))
        calls = [Part.from_function_call(name=name, args=args) for name, args in step.calls]
        yield reply(parts + calls)


def look_up(query: str) -> str:
    """Looks something up."""
    return RESULT


def delete(name: str) -> str:
    """Deletes something."""
    note_run(name)
    return f"{name} is gone"


async def work(name: str) -> None:
    """Takes very long."""
    note_run(name)
    await asyncio.sleep(3600)


def streamed(request, part_converter):
    run = convert_a2a_request_to_agent_run_request(request, part_converter)
    run.run_config.streaming_mode = StreamingMode.SSE
    return run


def serve(port: int, mode: str) -> None:
    def executor(runner):
        config = A2aAgentExecutorConfig(request_converter=streamed) if "streaming" in mode else None
        return A2aAgentExecutor(runner=runner, config=config, force_new_version="new" in mode)

    tools = [look_up, work, FunctionTool(delete, require_confirmation=True)]
    agent = Agent(name="scripted", model=Scripted(model="scripted"), tools=tools)
    options = {} if mode == "default" else {"agent_executor_factory": executor}
    uvicorn.run(to_a2a(agent, host="127.0.0.1", port=port, **options), host="127.0.0.1", port=port)


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
