"""`a2a-gateway serve` on PostgreSQL."""

import json
import re
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from .gateway import Gateway
from .process import BIN, eventually, free_port, running

KEY = "5e" * 32


@dataclass
class Server:
    process: "subprocess.Popen[bytes]"
    log: Path
    admin: str

    def metric(self, series: str) -> float:
        text = httpx.get(f"{self.admin}/metrics").text
        return float(re.findall(f"^a2a_gateway_{series} (.*)", text, re.MULTILINE)[0])


@dataclass
class SelfHosted(Gateway):
    variables: dict[str, str] = field(default_factory=dict)
    port: int = 0

    @classmethod
    def on(cls, database_url: str, folder: Path) -> "SelfHosted":
        """Nothing is applied or running yet."""
        folder.mkdir(parents=True, exist_ok=True)
        variables = {"A2A_GATEWAY_DATABASE": database_url, "A2A_GATEWAY_SECRET_KEY": KEY}
        port = free_port()
        return cls(f"http://127.0.0.1:{port}/", "", "", folder, variables=variables, port=port)

    def command(self, *arguments: str) -> tuple[list[str | Path], dict[str, str]]:
        return [BIN / "a2a-gateway", *arguments], self.variables

    @contextmanager
    def serve(self, *options: str, port: int | None = None) -> Iterator[Server]:
        addresses = ["--listen", f"127.0.0.1:{port or self.port}", "--admin", "127.0.0.1:0"]
        line, variables = self.command("serve", *addresses, *options)
        log = self.folder / f"serve-{uuid.uuid4().hex[:8]}.log"
        with running(line, log, variables) as process:

            def banner() -> list[str]:
                if process.poll() is not None:
                    raise RuntimeError(f"serve did not start: {log.read_text()}")
                with log.open() as lines:
                    return re.findall(r'^.*"message":"serving".*}$', lines.read(4096), re.MULTILINE)

            admin = json.loads(eventually(banner, "the server")[0])["admin"]
            yield Server(process, log, f"http://{admin}")
