"""The real OpenClaw in a scratch home, with two agents on the scripted model."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from .process import TOOLS, environment, eventually, free_port, is_listening, running

SCRIPT = TOOLS / "openclaw/node_modules/openclaw/openclaw.mjs"

OWNER_TOKEN = "test-owner-token-0123456789"
CHANNEL_TOKEN = "test-channel-token-0123456789"
"""What the peer `gateway` sends to OpenClaw's A2A channel."""
OUTBOUND_TOKEN = "test-outbound-token-0123456789"
"""What OpenClaw sends to that peer."""

OFFLINE = {
    "OPENCLAW_DISABLE_BONJOUR": "1",
    "OPENCLAW_EXEC_SHELL_SNAPSHOT": "0",
    "OPENCLAW_NO_AUTO_UPDATE": "1",
    "OPENCLAW_NO_RESPAWN": "1",
    "OPENCLAW_OFFLINE": "1",
    "METADATA_SERVER_DETECTION": "none",
}


@dataclass
class OpenClaw:
    url: str
    home: Path

    @property
    def config_file(self) -> Path:
        return self.home / ".openclaw/openclaw.json"

    @property
    def variables(self) -> dict[str, str]:
        return OFFLINE | {
            "HOME": str(self.home),
            "TMPDIR": str(self.home),
            "OPENCLAW_STATE_DIR": str(self.config_file.parent),
            "OPENCLAW_CONFIG_PATH": str(self.config_file),
            "PATH": os.environ["PATH"],
        }

    def cli(self, *arguments: str) -> str:
        done = subprocess.run(
            ["node", SCRIPT, *arguments],
            env=environment(**self.variables),
            cwd=self.home,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        if done.returncode != 0:
            raise RuntimeError(f"openclaw {' '.join(arguments)}: {done.stderr}{done.stdout}")
        return done.stdout


def settings(
    home: Path, port: int, model_url: str, peer_url: str, channel: dict[str, Any]
) -> dict[str, Any]:
    responses = {"enabled": True, "files": {"allowUrl": False}, "images": {"allowUrl": False}}
    model = {"id": "m", "name": "m", "input": ["text", "image"], "contextWindow": 1_000_000}
    provider = {"baseUrl": model_url, "apiKey": "unused", "api": "openai-completions"}
    peers = {
        "gateway": {"token": CHANNEL_TOKEN, "url": peer_url, "outboundToken": OUTBOUND_TOKEN},
        "legacy": {"token": "short"},
    }
    return {
        "gateway": {
            "mode": "local",
            "bind": "loopback",
            "port": port,
            "auth": {"mode": "token", "token": OWNER_TOKEN},
            "controlUi": {"enabled": False},
            "http": {"endpoints": {"responses": responses}},
        },
        "update": {"checkOnStart": False},
        "telemetry": {"enabled": False},
        "discovery": {"mdns": {"mode": "off"}},
        "logging": {"file": str(home / "openclaw.jsonl")},
        "plugins": {"allow": ["a2a"], "slots": {"memory": "none"}},
        "models": {
            "mode": "replace",
            "catalogRefresh": {"enabled": False},
            "providers": {"scripted": provider | {"models": [model | {"maxTokens": 8192}]}},
        },
        "agents": {
            "ownership": "explicit",
            "defaults": {
                "model": {"primary": "scripted/m"},
                "systemAgent": {"agentId": "main"},
                "skipBootstrap": True,
                "heartbeat": {"every": "0m"},
            },
            "entries": {"main": {}, "ops": {}},
        },
        "bindings": [
            {
                "agentId": "ops",
                "match": {"channel": "a2a", "peer": {"kind": "direct", "id": "gateway"}},
            },
        ],
        "channels": {"a2a": {"enabled": True, "peers": peers} | channel},
    }


@contextmanager
def openclaw(home: Path, model_url: str, peer_url: str, **channel: Any) -> Iterator[OpenClaw]:
    """`peer_url` is where `message send --target a2a:gateway` goes. `channel` is A2A settings."""
    port, log = free_port(), home / "openclaw.log"
    started = OpenClaw(f"http://127.0.0.1:{port}", home)
    started.config_file.parent.mkdir(parents=True)
    started.config_file.write_text(json.dumps(settings(home, port, model_url, peer_url, channel)))
    with running(["node", SCRIPT, "gateway"], log, started.variables, cwd=home) as server:

        def serves_its_card() -> bool:
            assert server.poll() is None, log.read_text()
            card = f"{started.url}/.well-known/agent-card.json"
            return is_listening(port) and httpx.get(card, timeout=120).is_success

        eventually(serves_its_card, "OpenClaw", seconds=300)
        yield started
