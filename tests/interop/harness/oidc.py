"""A real OpenID provider on loopback."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from .process import TOOLS, eventually, free_port, is_listening, running

AUDIENCE = "https://agents.example.com"
SCOPE = "tasks"
SECRET = "s3cret+with/what:needs escaping~"
SECONDS = {"buyer": 3600, "stranger": 3600, "brief": 4}
"""Each client, and how long its tokens last."""


@dataclass
class Provider:
    url: str
    log: Path

    def issuers(self) -> dict[str, Any]:
        return {"corp": {"url": self.url, "audience": AUDIENCE, "scopes": [SCOPE]}}

    def peer(self, client: str) -> dict[str, Any]:
        return {"identity": {"issuer": "corp", "claims": {"sub": client, "scope": SCOPE}}}

    def auth(self, client: str) -> dict[str, Any]:
        """An agent's `auth`."""
        own = {"clientId": client, "clientSecret": SECRET, "scope": SCOPE, "resource": AUDIENCE}
        return {"oauth": {"tokenUrl": f"{self.url}/token"} | own}

    def token(self, client: str) -> str:
        form = {"grant_type": "client_credentials", "scope": SCOPE}
        form |= {"client_id": client, "client_secret": SECRET}
        return str(httpx.post(f"{self.url}/token", data=form, timeout=60).json()["access_token"])

    def issued(self, client: str) -> int:
        return self.log.read_text().count(f"issued to {client}\n")


@contextmanager
def oidc_provider(folder: Path) -> Iterator[Provider]:
    port = free_port()
    provider = Provider(f"http://127.0.0.1:{port}", folder / "oidc.log")
    settings = {"url": provider.url, "audience": AUDIENCE, "scope": SCOPE, "secret": SECRET}
    # As a file it would look for its imports beside itself, not in the working directory.
    source = Path(__file__).with_name("oidc_provider.mjs").read_text()
    command = ["node", "--input-type=module", "--eval", source]
    variables = {"SETTINGS": json.dumps(settings | {"seconds": SECONDS})}
    with running(command, provider.log, variables, TOOLS / "oidc") as server:
        eventually(lambda: is_listening(port) or server.poll() is not None, "the provider")
        assert server.poll() is None, provider.log.read_text()
        yield provider
