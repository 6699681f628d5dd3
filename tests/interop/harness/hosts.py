"""One gateway in each of the ways to run it."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .gateway import Gateway, gateway
from .postgres import Postgres
from .process import BIN, eventually, free_port, running
from .serve import SelfHosted

HOSTS = ["functions", "serve", "dev"]


class Dev(Gateway):
    def command(self, *arguments: str) -> tuple[list[str | Path], dict[str, str]]:
        return [BIN / "a2a-gateway", "--data-dir", self.folder / "data", *arguments], {}


@contextmanager
def hosted_on(
    host: str, folder: Path, config: dict[str, Any], postgres: Postgres, **variables: str
) -> Iterator[Gateway]:
    """`variables` are for the processes that serve calls and run tasks. Logs are `folder/*.log`."""
    folder.mkdir(parents=True, exist_ok=True)
    match host:
        case "functions":
            settings = " ".join(f"{name}={value}" for name, value in variables.items())
            options = [
                f"--function=test-{it}=env {settings} {BIN / it}" for it in ("ingress", "worker")
            ]
            with gateway(folder, config, "--sweep-every", "3600", *options) as functions:
                yield functions
        case "serve":
            server = SelfHosted.on(postgres.create(f"t{uuid.uuid4().hex}"), folder)
            server.variables |= variables
            server.apply(config)
            with server.serve():
                yield server
        case "dev":
            port, file, log = free_port(), folder / "dev.json5", folder / "dev.log"
            dev = Dev(f"http://127.0.0.1:{port}/", "", "dev", folder)
            file.write_text(json.dumps({"rateLimitPerMinute": 0} | config))
            line, _ = dev.command("dev", "--port", str(port), "--config", str(file))
            with running(line, log, variables) as process:
                eventually(lambda: "curl " in log.read_text() or process.poll() is not None, "dev")
                assert process.poll() is None, log.read_text()
                dev.tokens = {it: dev.cli("peer", "token", it)["token"] for it in config["peers"]}
                yield dev
        case _:
            raise ValueError(host)
