import json
import math
from functools import partial

from ..lab import SERVERS, Lab, together, warm_instances
from ..report import Row, Section, Target, table
from ..script import talking_for
from ..stack import Sample, Stack
from ..template import Template

# List prices in us-east-1, in dollars.
ARM_GB_SECOND = 0.0000133334
INVOCATION = 0.20e-6
REST_REQUEST = 3.50e-6
WRITE_UNIT = 0.625e-6
READ_UNIT = 0.125e-6
SECRETS_CALL = 0.05e-4
SECRET_MONTH = 0.40
ALARM_MONTH = 0.10
METRIC_MONTH = 0.30

AWS_DELAY_MS = 5
SWEEPS_A_MONTH = 730 * 60
Bill = dict[str, tuple[float, float]]
"""Each item's quantity and price."""


def bill(sample: Sample, template: Template, functions: list[str]) -> Bill:
    items: Bill = {}
    for function in functions:
        runs = [it for it in sample.invocations if it["function"].endswith(function)]
        billed_ms = sum(math.ceil((it["endUs"] - it["startUs"]) / 1000) for it in runs)
        megabytes = template.memory_mb(function)
        price = megabytes / 1024 * ARM_GB_SECOND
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


def per_task(lab: Lab, stack: Stack, template: Template) -> Bill:
    count = lab.repeats(5)
    warm_instances(stack, count)
    scripts = [talking_for(10) for _ in range(count)]
    sample = stack.measure(partial(together, stack.peer.run, scripts))
    items = bill(sample, template, ["ingress", "worker"])
    shares = {name: (quantity / count, price) for name, (quantity, price) in items.items()}
    return shares | {"API Gateway requests": (1, REST_REQUEST)}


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
    template, bills = Template(), []
    for who in SERVERS:
        with lab.stack(who, AWS_DELAY_MS) as stack:
            bills.append(per_task(lab, stack, template))
    rows: list[Row] = [
        [name, *(cell for it in bills for cell in (it[name][0], math.prod(it[name]) * 1e6))]
        for name in bills[0]
    ]
    rows.append(["total", *(cell for it in bills for cell in ("", total(it) * 1e6))])
    yield (
        "Blocking tasks in which the model writes for 10 s, on warm arm64 instances at us-east-1"
        " list prices, with no free tier. Logs, storage and data transfer are left out. The Python"
        " server is priced at ingress's memory size."
    )
    header = [cell for who in SERVERS for cell in (f"{who.value}, per task", "$ per million")]
    yield table(["", *header], rows)
    yield Target("cost per million 10 s tasks", total(bills[0]) * 1e6, 110, " USD")

    with lab.stack(aws_delay_ms=AWS_DELAY_MS) as stack:
        idle = idle_month(stack, template)
    yield f"An idle month, with a sweep each minute. Each secret adds ${SECRET_MONTH:.2f}."
    rows = [[name, count, count * price] for name, (count, price) in idle.items()]
    yield table(["", "quantity", "$"], [*rows, ["total", "", total(idle)]])
    yield Target("idle cost a month, without secrets", total(idle), 1, " USD")
