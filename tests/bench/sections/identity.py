"""A JWT from a real OpenID provider, beside a static token."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import mean, median
from typing import Any

from harness.oidc import Provider, oidc_provider

from ..contenders import get_task
from ..hosted import Endpoint, site
from ..lab import Contender, Lab
from ..report import Row, Section, Target, table
from ..script import Script
from ..stack import Sample, Stack
from ..waits import blocking_answer
from .trips import AWS_DELAY_MS, chain_of_read, chain_of_send

NO_ISSUER, STATIC, JWT, CROWDED = "no issuer", "static token", "JWT", "JWT, 1,000 peers"


def with_issuer(config: dict[str, Any], provider: Provider, others: int = 0) -> dict[str, Any]:
    peers = {f"other{n}": provider.peer(f"client-{n:030}") for n in range(others)}
    peers["company"] = provider.peer("buyer")
    return config | {"issuers": provider.issuers(), "peers": config["peers"] | peers}


def stacks(lab: Lab, provider: Provider, running: ExitStack, delay: int) -> dict[str, Stack]:
    configs = {
        NO_ISSUER: lab.config,
        STATIC: with_issuer(lab.config, provider),
        JWT: with_issuer(lab.config, provider),
        CROWDED: with_issuer(lab.config, provider, lab.size(1000)),
    }
    started = {
        name: running.enter_context(lab.stack(aws_delay_ms=delay, config=config))
        for name, config in configs.items()
    }
    for name in [JWT, CROWDED]:
        started[name].peer = replace(started[name].peer, token=provider.token("buyer"))
    return started


def times(lab: Lab, provider: Provider) -> Section:
    samples: dict[str, dict[str, list[Sample]]] = {}
    with ExitStack() as running:
        contenders = stacks(lab, provider, running, 0)
        first = contenders[JWT].measure(partial(contenders[JWT].peer.call, "ListTasks"))
        reads = {name: get_task(Contender.GATEWAY, stack) for name, stack in contenders.items()}
        for _ in range(lab.repeats(60)):
            for name, stack in contenders.items():
                own = samples.setdefault(name, {"cold": [], "read": [], "task": []})
                stack.recycle()
                own["cold"].append(stack.measure(reads[name]))
                own["read"] += stack.warm(reads[name], 3)
                own["task"] += stack.warm(partial(stack.peer.run, Script()), 1)

    rows: list[Row] = [
        (
            name,
            median(it.cold_ms for it in own["cold"]),
            mean(it.cpu_ms for it in own["read"]),
            mean(it.cpu_ms for it in own["task"]),
            median(it.units("write") for it in own["task"]),
        )
        for name, own in samples.items()
    ]
    yield table(["", "cold GetTask, ms", "GetTask, CPU ms", "task, CPU ms", "write units"], rows)
    yield f"The very first JWT waits for a cold worker to fetch the keys: {first.wall_ms:.0f} ms."


def round_trips(lab: Lab, provider: Provider) -> Section:
    trips: dict[str, list[float]] = {}
    with ExitStack() as running:
        for name, stack in stacks(lab, provider, running, AWS_DELAY_MS).items():
            chains: list[Callable[[], list[str]]] = [
                partial(chain_of_read, stack, get_task(Contender.GATEWAY, stack)),
                partial(chain_of_send, stack, partial(blocking_answer, stack.peer), "called"),
            ]
            trips[name] = [median(len(chain()) for _ in range(7)) for chain in chains]
    rows: list[Row] = [(name, *counts) for name, counts in trips.items()]
    yield table(["AWS round trips in sequence", "warm GetTask", "send to backend"], rows)
    for name in [STATIC, JWT, CROWDED]:
        extra = sum(trips[name]) - sum(trips[NO_ISSUER])
        yield Target(f"round trips: {name}, beyond those with no issuer", extra, 0)


def rates(lab: Lab, provider: Provider) -> Section:
    with site(lab) as place:
        gateway = place.gateway(partial(with_issuer, provider=provider))
        tokens = {STATIC: gateway.tokens["bench"], JWT: provider.token("buyer")}
        measured: dict[str, list[float]] = {name: [] for name in tokens}
        with gateway.serve():
            for _ in range(3):
                for name, token in tokens.items():
                    sent = Endpoint(gateway.endpoint, token).sends(64, 1 if lab.quick else 5)
                    measured[name].append(sent["perSecond"])
    rows: list[Row] = [(name, median(each)) for name, each in measured.items()]
    yield table(["`serve`", "tasks a second"], rows)


def measure(lab: Lab) -> Section:
    yield "The JWT is RS256, from npm's oidc-provider. All but the first row have an issuer."
    with oidc_provider(lab.folder) as provider:
        for part in [times, round_trips, rates]:
            yield from part(lab, provider)
