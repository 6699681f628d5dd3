"""Large inputs, each at a given size."""

import base64
import uuid
from dataclasses import replace
from typing import Any

from .peer import Peer, expect_state, message
from .script import Script

MIB = 1 << 20
REQUEST_BYTES = MIB - 1024
"""What fits beside the envelope."""
CHUNKS = 100_000
OUTPUT_BYTES = 4 * MIB


def output_in(chunks: int, **fields: Any) -> Script:
    return Script(tokens=chunks, token_bytes=OUTPUT_BYTES // CHUNKS, **fields)


def one_piece(size: int) -> Script:
    return Script(tokens=1, token_bytes=size)


def text_request(peer: Peer, size: int) -> None:
    expect_state(peer.send(message(Script().prompt.ljust(size, "x"))), "completed")


def echoed(peer: Peer, parts: list[Any]) -> None:
    expect_state(replace(peer, agent="echo").send(message("", parts=parts)), "completed")


def file_request(peer: Peer, size: int) -> None:
    raw = base64.b64encode(bytes(size * 3 // 4)).decode()
    echoed(peer, [{"raw": raw, "mediaType": "application/pdf"}])


def data_request(peer: Peer, size: int) -> None:
    """As many values as possible, which is the worst case for a parser that builds a tree."""
    echoed(peer, [{"data": {"values": [0] * (size // 2)}}])


def conversation(peer: Peer, turns: int, answer_bytes: int = 1000) -> None:
    context = str(uuid.uuid4())
    for _ in range(turns):
        peer.run(Script(tokens=20, token_bytes=answer_bytes // 20), contextId=context)
