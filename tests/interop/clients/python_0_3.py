"""The official Python client, 0.3, with its default time-outs. `official.py` gives the orders."""

# The type checker sees the 1.x SDK, which has the same package name.
# mypy: ignore-errors

import asyncio
import json
import os
import sys
import uuid
from collections.abc import AsyncIterator

from a2a.client import (
    A2AClientError,
    AuthInterceptor,
    ClientConfig,
    ClientFactory,
    CredentialService,
)
from a2a.types import Message, Role, TaskIdParams, TaskQueryParams, TextPart
from pydantic import BaseModel

WRAPPERS = {"task": "task", "status-update": "statusUpdate", "artifact-update": "artifactUpdate"}


class Token(CredentialService):
    """Asked only if the client understands the card's security scheme."""

    async def get_credentials(self, security_scheme_name: str, context: object) -> str:
        return os.environ["TOKEN"]


async def perform(order: dict[str, str]) -> AsyncIterator[BaseModel]:
    config = ClientConfig(streaming=order["do"] == "stream", polling=order["do"] == "start")
    client = await ClientFactory.connect(
        os.environ["BASE_URL"], config, interceptors=[AuthInterceptor(Token())]
    )
    async with client:
        if order["do"] == "get":
            yield await client.get_task(TaskQueryParams(id=order["id"]))
        elif order["do"] == "cancel":
            yield await client.cancel_task(TaskIdParams(id=order["id"]))
        else:
            message = Message(
                message_id=str(uuid.uuid4()),
                context_id=order.get("contextId"),
                role=Role.user,
                parts=[TextPart(text=order["text"])],
            )
            async for task, update in client.send_message(message):
                yield update or task


async def main() -> None:
    for line in sys.stdin:
        try:
            async for event in perform(json.loads(line)):
                fields = event.model_dump(mode="json", exclude_none=True)
                print(json.dumps({WRAPPERS[event.kind]: fields}), flush=True)
        except A2AClientError as error:
            print(json.dumps({"raised": type(error).__name__}))
        print("null", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
