"""Measures the gateway beside the Python SDK and a bare Rust function, and prints Markdown."""

import argparse
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from harness.process import BIN

from .agents import mock_agents
from .lab import PYTHON, Lab
from .report import Section, Target, verdicts
from .sections import (
    breadth,
    cold,
    company,
    cost,
    cpu,
    delay,
    growth,
    identity,
    load,
    memory,
    serve,
    trips,
    units,
)

SECTIONS: dict[str, tuple[str, Callable[[Lab], Section]]] = {
    "cold": ("Cold start", cold.measure),
    "cpu": ("Warm CPU time", cpu.measure),
    "memory": ("Peak memory", memory.measure),
    "trips": ("AWS round trips in sequence", trips.measure),
    "delay": ("Added delay", delay.measure),
    "units": ("DynamoDB units", units.measure),
    "cost": ("Modelled cost", cost.measure),
    "load": ("A burst at a limited agent", load.measure),
    "operations": ("Every operation", breadth.operations),
    "backends": ("Every backend", breadth.backends),
    "operator": ("Commands and console", breadth.operator),
    "growth": ("Growth", growth.measure),
    "identity": ("JWTs beside static tokens", identity.measure),
    "company": ("Budgets, traces, usage and the audit", company.measure),
    "serve-rates": ("`serve`: tasks a second", serve.rates),
    "serve-streams": ("`serve`: open streams", serve.streams),
    "serve-stored": ("`serve`: reads of many stored tasks", serve.stored),
}


def hardware() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else 'an unnamed CPU'}"
        f" ({platform.machine()}), {gib:.0f} GiB, Linux {platform.release()},"
        f" Python {platform.python_version()}; load average {os.getloadavg()[0]:.1f} at the start."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", default=",".join(SECTIONS), help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="few samples and smaller inputs")
    parser.add_argument(
        "--sends", type=int, default=500, help="the larger burst of `load` (default: %(default)s)"
    )
    arguments = parser.parse_args()
    names = arguments.only.split(",")
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    if not PYTHON.exists():
        parser.error("first run: tests/interop/install.sh baseline")

    print(f"# Benchmark\n\n{hardware()}\n")
    print("The functions run under the test host and reach its emulated AWS over TLS.\n")
    if arguments.quick:
        print("**A quick run: it shows that the benchmark works, not how fast anything is.**\n")
    print(f"binaries: {BIN}", file=sys.stderr)
    targets: list[Target] = []
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, mock_agents() as origin:
        lab = Lab(Path(folder), origin, arguments.quick, arguments.sends)
        for name in names:
            title, section = SECTIONS[name]
            print(f"## {title}\n", flush=True)
            start = time.monotonic()
            for block in section(lab):
                if isinstance(block, Target):
                    targets.append(block)
                else:
                    print(f"{block}\n", flush=True)
            print(f"{name}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    if targets:
        print(f"## Targets\n\n{verdicts(targets)}")


main()
