"""What the sections share: a certificate, the mock agents, and a way to start each contender."""

import itertools
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import httpx

from harness.gateway import gateway
from harness.process import BIN, TOOLS

from . import agents
from .peer import Peer
from .stack import Stack

T = TypeVar("T")
R = TypeVar("R")
PYTHON = TOOLS / "baseline" / "bin" / "python"
PACKAGE = Path(__file__).parent
USUAL_AWS_DELAY_MS = 5


class Contender(Enum):
    GATEWAY = "a2a-gateway"
    PYTHON = "Python a2a-sdk"
    FLOOR = "floor"


SERVERS = [Contender.GATEWAY, Contender.PYTHON]


def together(action: Callable[[T], R], inputs: Iterable[T]) -> list[R]:
    inputs = list(inputs)
    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(action, inputs))


def staggered(action: Callable[[T], R], inputs: Iterable[T], seconds: float) -> list[R]:
    """Like `together`, with `seconds` between one start and the next."""

    def in_turn(numbered: tuple[int, T]) -> R:
        time.sleep(numbered[0] * seconds)
        return action(numbered[1])

    return together(in_turn, enumerate(inputs))


def python_function(handler: str, *variables: str) -> str:
    """The command that runs a handler of this package under AWS's runtime client."""
    settings = " ".join([f"PYTHONPATH={PACKAGE.parent}", *variables])
    return f"env {settings} {PYTHON} -m awslambdaric bench.{handler}"


def make_certificates(folder: Path) -> None:
    """RSA 2048, as AWS's own are."""
    authority = (
        "-subj /CN=bench-ca -keyout ca.key -out ca.pem -addext keyUsage=critical,keyCertSign"
    )
    server = (
        "-subj /CN=localhost -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=DNS:localhost -addext basicConstraints=critical,CA:FALSE"
    )
    for arguments in [authority, server]:
        command = f"openssl req -x509 -newkey rsa:2048 -nodes -days 1 {arguments}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


class Lab:
    def __init__(self, folder: Path, origin: str, quick: bool, sends: int) -> None:
        self.folder, self.origin, self.quick, self.sends = folder, origin, quick, sends
        self.config = agents.config(origin)
        self.numbers = itertools.count()
        make_certificates(folder)

    def repeats(self, count: int) -> int:
        return max(2, count // 20) if self.quick else count

    def size(self, full: int) -> int:
        return full // 10 if self.quick else full

    def python_command(self) -> str:
        subprocess.run([PYTHON, "-m", "compileall", "-q", PACKAGE], check=True)
        return python_function(
            "baseline.function.handler",
            "STACK=test",
            f"MODEL_URL={self.origin}/openai",
            "OTEL_INSTRUMENTATION_A2A_SDK_ENABLED=false",
        )

    @contextmanager
    def stack(
        self,
        who: Contender = Contender.GATEWAY,
        aws_delay_ms: int = 0,
        config: dict[str, Any] | None = None,
        as_deployed: bool = False,
        traced: bool = False,
    ) -> Iterator[Stack]:
        """`as_deployed` adds DynamoDB's limit for a partition, and a sweep each minute."""
        # A sweep would land in some other action's sample; the cost section invokes its own.
        options = ["--partition-limit"] if as_deployed else ["--sweep-every", "3600"]
        options += ["--aws-delay-ms", str(aws_delay_ms)]
        options += ["--otlp-endpoint", self.origin] if traced else []
        agent = python_function("lambda_agent.handler")
        options += ["--function", f"{agents.AGENT_FUNCTION}={agent}"]
        for name in ["cert", "key", "ca"]:
            options += [f"--tls-{name}", str(self.folder / f"{name}.pem")]
        if who is not Contender.GATEWAY:
            command = self.python_command() if who is Contender.PYTHON else BIN / "bench-floor"
            options += ["--function", f"test-ingress={command}"]
        folder = self.folder / f"stack-{next(self.numbers)}"
        limits = httpx.Limits(max_connections=None)
        with (
            gateway(folder, config or self.config, *options) as started,
            httpx.Client(timeout=180, limits=limits, trust_env=False) as http,
        ):
            try:
                stack = Stack(started, Peer(http, started.url, started.tokens["bench"]))
                # The worker that `apply` probed would count as any contender's own.
                stack.recycle()
                yield stack
            except Exception as error:
                log = (folder / "test-host.log").read_text().splitlines()
                error.add_note("\n".join(["The test host's log ends:", *log[-20:]]))
                raise
