"""The official Python client, 1.x, with its default time-outs. `official.py` gives the orders."""

import asyncio
import json
import os
import sys
import uuid
from collections.abc import AsyncIterator

import grpc
from a2a.client import (
    AuthInterceptor,
    ClientCallContext,
    ClientConfig,
    CredentialService,
    create_client,
)
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Message,
    Part,
    Role,
    SendMessageRequest,
    StreamResponse,
)
from a2a.utils.errors import A2AError
from google.protobuf import json_format


class Token(CredentialService):
    """Asked only if the client understands the card's security scheme."""

    async def get_credentials(
        self, security_scheme_name: str, context: ClientCallContext | None
    ) -> str:
        return os.environ["TOKEN"]


async def perform(order: dict[str, str]) -> AsyncIterator[StreamResponse]:
    config = ClientConfig(
        streaming=order["do"] == "stream",
        polling=order["do"] == "start",
        supported_protocol_bindings=[os.environ["BINDING"]],
        grpc_channel_factory=grpc.aio.insecure_channel,
    )
    client = await create_client(os.environ["BASE_URL"], config, [AuthInterceptor(Token())])
    async with client:
        if order["do"] == "get":
            yield StreamResponse(task=await client.get_task(GetTaskRequest(id=order["id"])))
        elif order["do"] == "cancel":
            yield StreamResponse(task=await client.cancel_task(CancelTaskRequest(id=order["id"])))
        elif order["do"] == "list":
            listed = await client.list_tasks(ListTasksRequest(context_id=order["contextId"]))
            for task in listed.tasks:
                yield StreamResponse(task=task)
        else:
            message = Message(
                message_id=str(uuid.uuid4()),
                context_id=order.get("contextId"),
                role=Role.ROLE_USER,
                parts=[Part(text=order["text"])],
            )
            async for event in client.send_message(SendMessageRequest(message=message)):
                yield event


async def main() -> None:
    for line in sys.stdin:
        try:
            async for event in perform(json.loads(line)):
                print(json.dumps(json_format.MessageToDict(event)), flush=True)
        except A2AError as error:
            print(json.dumps({"raised": type(error).__name__}))
        print("null", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
