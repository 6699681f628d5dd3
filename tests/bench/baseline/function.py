"""The Lambda handler. Clients are made at init, and tokens are cached as the gateway's are."""

import hmac
import os
import time
from typing import Any

import boto3
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from mangum import Mangum
from starlette.applications import Starlette
from starlette.authentication import (
    AuthCredentials,
    AuthenticationBackend,
    AuthenticationError,
    SimpleUser,
)
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.requests import HTTPConnection

from .card import card
from .executor import ModelExecutor
from .store import DynamoTaskStore

STACK = os.environ["STACK"]
CACHE_SECONDS = 30


class PeerTokens(AuthenticationBackend):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        self.secrets = boto3.client("secretsmanager")
        self.cache: dict[str, tuple[str, float]] = {}

    def token_of(self, peer: str) -> str:
        token, until = self.cache.get(peer, ("", 0.0))
        if time.monotonic() >= until:
            try:
                secret = self.secrets.get_secret_value(SecretId=f"{STACK}/default/peers/{peer}")
            except self.secrets.exceptions.ResourceNotFoundException:
                raise AuthenticationError("unknown token") from None
            token = secret["SecretString"]
            self.cache[peer] = token, time.monotonic() + CACHE_SECONDS
        return token

    async def authenticate(self, conn: HTTPConnection) -> Any:
        token = conn.headers.get("authorization", "").removeprefix("Bearer ")
        peer = token.removeprefix("a2a_").rpartition("_")[0]
        if not peer or not hmac.compare_digest(token, self.token_of(peer)):
            raise AuthenticationError("unknown token")
        return AuthCredentials(), SimpleUser(peer)


requests = DefaultRequestHandler(
    ModelExecutor(os.environ["MODEL_URL"]), DynamoTaskStore(STACK), card
)
app = Starlette(
    routes=create_jsonrpc_routes(requests, "/a2a/v1"),
    middleware=[Middleware(AuthenticationMiddleware, backend=PeerTokens())],
)
handler = Mangum(app, lifespan="off")
