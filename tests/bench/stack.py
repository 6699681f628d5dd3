"""One contender under its own test host, and the meters on it."""

import re
import resource
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config

from harness.gateway import Gateway

from .peer import Peer


def cpu_seconds(pid: int) -> float:
    """Linux's clock_getcpuclockid, which Python lacks. /proc counts only in 10 ms ticks."""
    return time.clock_gettime(~pid << 3 | 2)


def peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def role(record: Any) -> str:
    """The function of a call, an invocation or an instance, without its stack's name."""
    return str(record["function"].partition("-")[2])


def touched(call: Any) -> str:
    """The index that a DynamoDB call reads, or the prefixes of its items' partition keys."""
    if call["service"] != "dynamodb":
        return ""
    if call["index"]:
        return f"index {call['index']}"
    prefixes = Counter(sorted(key.partition("/")[0] for key in call["keys"]))
    return " + ".join(f"{n} {prefix}" if n > 1 else prefix for prefix, n in prefixes.items())


@dataclass
class Sample:
    """One action, with the work that it left running."""

    wall_ms: float
    """Until the caller had its answer."""
    cpu_ms: float
    calls: list[Any]
    invocations: list[Any]

    @property
    def cold_ms(self) -> float:
        """How long its one cold invocation took."""
        (cold,) = (it for it in self.invocations if it["cold"])
        return float(cold["endUs"] - cold["startUs"]) / 1000

    def units(self, kind: str) -> float:
        return float(sum(call[f"{kind}Units"] for call in self.calls))


@dataclass
class Stack:
    gateway: Gateway
    peer: Peer
    also_metered: list[int] = field(default_factory=list)
    """Processes whose CPU time counts beside the functions' and the finished commands'."""

    def host(self, what: str) -> Any:
        return self.peer.http.get(f"{self.gateway.aws}/_host/{what}").json()

    def aws(self, service: str) -> Any:
        return boto3.client(
            service,
            endpoint_url=self.gateway.aws,
            region_name="us-east-1",
            aws_access_key_id="test",
            aws_secret_access_key="test",
            config=Config(parameter_validation=False),
        )

    def invoke(self, function: str, **event: str) -> None:
        url = f"{self.gateway.aws}/2015-03-31/functions/{self.gateway.stack}-{function}/invocations"
        response = self.peer.http.post(url, json=event).raise_for_status()
        if "x-amz-function-error" in response.headers:
            raise RuntimeError(f"{function} failed: {response.text}")

    def card(self) -> None:
        self.peer.http.get(f"{self.gateway.url}.well-known/agent-card.json").raise_for_status()

    def settle(self) -> None:
        """Waits until no function runs. It looks twice, since one may just have woken another."""
        deadline, idle = time.monotonic() + 180, 0
        while idle < 2:
            if time.monotonic() > deadline:
                raise TimeoutError("the functions stay busy")
            idle = 0 if any(it["busy"] for it in self.host("instances")) else idle + 1
            time.sleep(0.001 if idle else 0.01)

    def recycle(self) -> None:
        self.settle()
        self.peer.http.post(f"{self.gateway.aws}/_host/recycle").raise_for_status()

    def instances(self) -> list[Any]:
        """The contender's own, which leaves out the `lambda` backend's agent."""
        own = f"{self.gateway.stack}-"
        return [it for it in self.host("instances") if it["function"].startswith(own)]

    def peaks(self) -> dict[str, float]:
        """Each function's largest instance, in MiB."""
        sizes = sorted((peak_mib(it["pid"]), role(it)) for it in self.instances())
        return {name: size for size, name in sizes}

    def cpu(self) -> float:
        pids = [it["pid"] for it in self.instances()] + self.also_metered
        commands = resource.getrusage(resource.RUSAGE_CHILDREN)
        return sum(map(cpu_seconds, pids)) + commands.ru_utime + commands.ru_stime

    def measure(self, action: Callable[[], object]) -> Sample:
        self.host("calls")
        self.host("invocations")
        cpu, start = self.cpu(), time.perf_counter()
        action()
        wall = time.perf_counter() - start
        self.settle()
        cpu = self.cpu() - cpu
        return Sample(wall * 1000, cpu * 1000, self.host("calls"), self.host("invocations"))

    def warm(self, action: Callable[[], object], count: int) -> list[Sample]:
        """Measures `count` times, after once for the instances to start."""
        return [self.measure(action) for _ in range(count + 1)][1:]
