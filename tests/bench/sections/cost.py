import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..lab import USUAL_AWS_DELAY_MS, Contender, Lab, staggered
from ..peer import Peer
from ..report import Row, Section, Target, figure, table
from ..script import Script, ten_second_task
from ..stack import Sample, Stack, role
from ..template import Template

# List prices in us-east-1, in dollars.
GB_SECOND = {"x86_64": 0.0000166667, "arm64": 0.0000133334}
INVOCATION = 0.20e-6
REST_REQUEST = 3.50e-6
WRITE_UNIT = 0.625e-6
READ_UNIT = 0.125e-6
SECRETS_CALL = 0.05e-4
SECRET_MONTH = 0.40
ALARM_MONTH = 0.10
METRIC_MONTH = 0.30

AT_ONCE = 4
IN_A_ROW = 6
APART = 0.1
"""Seconds between starts, so that they do not compete for a core."""
SWEEPS_A_MONTH = 730 * 60
Bill = dict[str, tuple[float, float]]
"""Each item's quantity and price."""


@dataclass
class Variant:
    name: str
    send: Callable[[Peer, Script], object]
    """Returns once the peer has the answer."""
    has_targets: bool = False
    who: Contender = Contender.GATEWAY


def variants(lab: Lab) -> list[Variant]:
    return [
        Variant("blocking", Peer.run, has_targets=True),
        Variant("blocking, the peer names the context", Peer.run_in_new_context, has_targets=True),
        Variant("streamed", Peer.stream),
        Variant("returnImmediately, webhook", partial(Peer.await_webhook, origin=lab.origin)),
        Variant("returnImmediately, polling", Peer.poll),
        Variant(f"{Contender.PYTHON.value}, blocking", Peer.run, who=Contender.PYTHON),
    ]


def bill(sample: Sample, template: Template, functions: list[str]) -> Bill:
    items: Bill = {}
    for function in functions:
        runs = [it for it in sample.invocations if role(it) == function]
        billed_ms = sum(math.ceil((it["endUs"] - it["startUs"]) / 1000) for it in runs)
        megabytes = template.memory_mb(function)
        price = megabytes / 1024 * GB_SECOND[template.architecture(function)]
        items[f"{function} seconds at {megabytes} MB"] = billed_ms / 1000, price
    secrets_calls = sum(call["service"] == "secretsmanager" for call in sample.calls)
    return items | {
        "invocations": (len(sample.invocations), INVOCATION),
        "write units": (sample.units("write"), WRITE_UNIT),
        "read units": (sample.units("read"), READ_UNIT),
        "Secrets Manager calls": (secrets_calls, SECRETS_CALL),
    }


def total(items: Bill) -> float:
    return sum(quantity * price for quantity, price in items.values())


def per_task(lab: Lab, template: Template, variant: Variant) -> Bill:
    keyed = lab.config["agents"]["openai"] | {"apiKey": "bench-key"}
    config = lab.config | {"agents": lab.config["agents"] | {"openai": keyed}}
    at_once, in_a_row = lab.repeats(AT_ONCE), lab.repeats(IN_A_ROW)
    with lab.stack(variant.who, USUAL_AWS_DELAY_MS, config) as stack:

        def back_to_back(tasks: int) -> None:
            for _ in range(tasks):
                variant.send(stack.peer, ten_second_task())

        def load(tasks: int) -> Sample:
            return stack.measure(partial(staggered, back_to_back, [tasks] * at_once, APART))

        # A shorter warm-up would start the count on fresh caches, and miss a refresh of each.
        load(1)
        sample = load(in_a_row)
    requests = sum(role(it) == "ingress" for it in sample.invocations)
    items = bill(sample, template, ["ingress", "worker"])
    items["API Gateway requests"] = requests, REST_REQUEST
    return {name: (count / (at_once * in_a_row), price) for name, (count, price) in items.items()}


def cell(quantity: float, price: float) -> str:
    return f"{figure(quantity)} (${quantity * price * 1e6:.1f})" if quantity else ""


def idle_month(stack: Stack, template: Template) -> Bill:
    log = stack.gateway.folder / "test-host.log"
    samples = sorted(stack.warm(partial(stack.invoke, "sweeper"), 5), key=lambda it: it.wall_ms)
    items = bill(samples[2], template, ["sweeper"])
    # A metric is billed for the hours in which it is written, so the sweeper's are all that count.
    records = [json.loads(it[it.index("{") :]) for it in log.open() if "CloudWatchMetrics" in it]
    groups = [group for record in records for group in record["_aws"]["CloudWatchMetrics"]]
    metrics = {metric["Name"] for group in groups for metric in group["Metrics"]}
    return {name: (count * SWEEPS_A_MONTH, price) for name, (count, price) in items.items()} | {
        "alarm metrics": (template.alarm_metrics(), ALARM_MONTH),
        "custom metrics": (len(metrics), METRIC_MONTH),
    }


def measure(lab: Lab) -> Section:
    template, priced = Template(), variants(lab)
    bills = staggered(partial(per_task, lab, template), priced, APART * AT_ONCE)
    rows: list[Row] = [[name, *(cell(*it[name]) for it in bills)] for name in bills[0]]
    rows.append(["total", *(f"${total(it) * 1e6:.1f}" for it in bills)])
    yield (
        "The quantity per task, and its cost per million tasks. Each task is in a new context, and"
        f" its model streams 2 KB in 200 chunks over 10 s. {lab.repeats(AT_ONCE)} senders run"
        f" {lab.repeats(IN_A_ROW)} tasks each, back to back on warm instances, so caches expire as"
        " under steady load. The agent has an `apiKey`, and a poller asks twice a second."
    )
    yield (
        f"Prices are us-east-1's list prices for {template.architecture('ingress')}, with no free"
        " tier. Logs, storage and data transfer are left out. The Python server is priced as"
        " ingress is, and reads no key for its model."
    )
    yield table(["", *(it.name for it in priced)], rows)
    for variant, items in zip(priced, bills, strict=True):
        if variant.has_targets:
            name = variant.name
            yield Target(f"cost per million 10 s tasks: {name}", total(items) * 1e6, 70, " USD")
            for units, bound in [("write units", 30), ("read units", 25)]:
                yield Target(f"{units} per 10 s task: {name}", items[units][0], bound)

    with lab.stack(aws_delay_ms=USUAL_AWS_DELAY_MS) as stack:
        idle = idle_month(stack, template)
    yield f"An idle month, with a sweep each minute. Each secret adds ${SECRET_MONTH:.2f}."
    rows = [[name, count, count * price] for name, (count, price) in idle.items()]
    yield table(["", "quantity", "$"], [*rows, ["total", "", total(idle)]])
    yield Target("idle cost a month, without secrets", total(idle), 1, " USD")
