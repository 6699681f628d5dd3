"""Runs the verifier of whichever official Python SDK is installed, on each card URL in its input."""

# The type checker sees only the 1.x SDK.
# mypy: ignore-errors

import asyncio
import sys

import httpx
from a2a.client import A2ACardResolver
from a2a.utils.signing import SignatureVerificationError, create_signature_verifier
from jwt import PyJWKClient


async def verdict(url: str) -> str:
    verify = create_signature_verifier(
        lambda kid, jku: PyJWKClient(jku).get_signing_key(kid), ["ES256"]
    )
    async with httpx.AsyncClient(timeout=60) as http:
        try:
            await A2ACardResolver(http, url).get_agent_card(signature_verifier=verify)
        except SignatureVerificationError:
            return "refused"
    return "accepted"


for line in sys.stdin:
    print(asyncio.run(verdict(line.strip())))
