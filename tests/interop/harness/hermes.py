"""The real Hermes Agent's API server, set up as the docs advise for use behind a gateway."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .process import TOOLS, eventually, free_port, is_listening, running

KEY = "test-key-0123456789abcdef"


@dataclass
class Hermes:
    port: int
    workspace: Path
    """Where its shell commands run."""
    process: "subprocess.Popen[bytes]"

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def agent(self, **settings: Any) -> dict[str, Any]:
        """An entry for a gateway's `agents`."""
        return {"backend": "hermes", "url": self.url, "apiKey": KEY, "shared": True} | settings

    def scratch(self, name: str) -> Path:
        """The path that the scripted model's commands with `name=NAME` act on."""
        return self.workspace / f"scratch_{name}"

    def removable(self, name: str) -> Path:
        """Makes the folder that `tool=rm name=NAME` asks to remove."""
        self.scratch(name).mkdir()
        return self.scratch(name)


@contextmanager
def hermes(
    folder: Path, model_url: str, approval_seconds: int = 900, port: int | None = None
) -> Iterator[Hermes]:
    """With the `folder` and `port` of one that has ended, this is a restart."""
    home, workspace, log = folder / "home", folder / "workspace", folder / "hermes.log"
    home.mkdir(parents=True, exist_ok=True)
    workspace.mkdir(exist_ok=True)
    config = {
        "model": {
            "provider": "custom",
            "default": "scripted",
            "base_url": model_url,
            "api_key": "not-a-real-key",
            "context_length": 128000,
        },
        # How long SIGTERM lets live runs go on.
        "agent": {"restart_drain_timeout": 600},
        "approvals": {"mode": "manual", "timeout": approval_seconds},
        "memory": {"memory_enabled": False, "user_profile_enabled": False},
        "platform_toolsets": {"api_server": ["terminal"]},
        "terminal": {"cwd": str(workspace)},
        # Each of these would reach for the network.
        "security": {"tirith_enabled": False, "allow_lazy_installs": False},
        "model_catalog": {"enabled": False},
        "curator": {"enabled": False},
    }
    (home / "config.yaml").write_text(json.dumps(config))
    port = port or free_port()
    env = {
        "HOME": str(home),
        "HERMES_HOME": str(home),
        "HERMES_DISABLE_LAZY_INSTALLS": "1",
        "API_SERVER_KEY": KEY,
        "API_SERVER_HOST": "127.0.0.1",
        "API_SERVER_PORT": str(port),
    }
    with running([TOOLS / "hermes/bin/hermes", "gateway", "run"], log, env, workspace) as server:
        eventually(lambda: is_listening(port) or server.poll() is not None, "Hermes")
        if server.poll() is not None:
            raise RuntimeError(f"Hermes did not start: {log.read_text()}")
        yield Hermes(port, workspace, server)
