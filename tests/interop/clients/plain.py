"""What a peer does with plain HTTP, beyond `Gateway.send`, and how it reads the replies."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

import httpx

from harness.gateway import Gateway, answer


def stream(gateway: Gateway, peer: str, text: str) -> Iterator[Any]:
    """The events of a streamed send, as they arrive."""
    message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": text}]}
    call = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage"}
    with httpx.stream(
        "POST",
        gateway.endpoint,
        json=call | {"params": {"message": message}},
        headers={"Authorization": f"Bearer {gateway.tokens[peer]}"},
    ) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data:"):
                yield json.loads(line.removeprefix("data:"))["result"]


def reply(gateway: Gateway, peer: str, task: Any, *parts: Any) -> Any:
    """Sends `parts` to a task, and returns the whole JSON-RPC response."""
    message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "taskId": task["id"]}
    return gateway.rpc(peer, "SendMessage", {"message": message | {"parts": parts}})


def decision(approval_id: str, verdict: str) -> Any:
    return {"data": {"approvalId": approval_id, "decision": verdict}}


def state(task: Any) -> str:
    """Of a task or a status update, in either dialect: `INPUT_REQUIRED` and the like."""
    return str(task["status"]["state"]).removeprefix("TASK_STATE_").replace("-", "_").upper()


def status_parts(task: Any) -> Any:
    return task["status"].get("message", {}).get("parts", [])


def status_text(task: Any) -> str:
    return "".join(part.get("text", "") for part in status_parts(task))


def approval_request(task: Any) -> Any:
    """The data part with which a task asks its peer for a decision."""
    (request,) = (part["data"] for part in status_parts(task) if "data" in part)
    return request


def streamed_answer(events: list[Any]) -> str:
    """The text that a reader has after applying each artifact update."""
    texts: dict[str, str] = {}
    for update in (event["artifactUpdate"] for event in events if "artifactUpdate" in event):
        name, parts = update["artifact"]["artifactId"], update["artifact"]["parts"]
        kept = texts[name] if update.get("append") else ""
        texts[name] = kept + "".join(part["text"] for part in parts)
    return "".join(texts.values())


def artifact_updates(events: list[Any]) -> list[tuple[str, bool, bool]]:
    """The text, `append` and `lastChunk` of each."""
    updates = (event["artifactUpdate"] for event in events if "artifactUpdate" in event)
    return [
        (answer({"artifacts": [it["artifact"]]}), bool(it.get("append")), bool(it.get("lastChunk")))
        for it in updates
    ]


def until_output(events: Iterator[Any]) -> list[Any]:
    """Reads a stream up to its first artifact update, and leaves it open."""
    seen = []
    for event in events:
        seen.append(event)
        if "artifactUpdate" in event:
            return seen
    raise AssertionError(f"the stream ended with no output: {seen}")
