"""`serve` on PostgreSQL."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from ..hosted import ANSWER, CORES, Endpoint, load, site
from ..lab import Lab
from ..peer import envelope
from ..report import Row, Section, Target, table
from ..stack import cpu_seconds, peak_mib

CONNECTIONS = 32
ROUNDS = 3


def rates(lab: Lab) -> Section:
    seconds = 1 if lab.quick else 8
    with site(lab) as here, (gateway := here.gateway()).serve() as server:
        token = gateway.tokens["bench"]
        endpoints = {
            "`serve`, to a model": Endpoint(gateway.endpoint, token),
            "Python SDK, to a model": here.python_sdk(),
            "`serve`, to an A2A agent": Endpoint(f"{gateway.url}agents/a2a/a2a/v1", token),
            "LiteLLM, to an A2A agent": here.litellm(),
            "straight to the A2A agent": Endpoint(f"{here.agent}/a2a"),
        }
        alone = {}
        for name, endpoint in endpoints.items():
            endpoint.sends(CONNECTIONS, seconds / 2)
            alone[name] = endpoint.sends(1, seconds / 4)["ms"]["p50"]
        runs: dict[str, list[Any]] = {name: [] for name in endpoints}
        before = cpu_seconds(server.process.pid)
        for _ in range(ROUNDS):
            for name, endpoint in endpoints.items():
                runs[name].append(endpoint.sends(CONNECTIONS, seconds))
        tasks = sum(run["ms"]["count"] for name in runs if "serve" in name for run in runs[name])
        cpu_ms = (cpu_seconds(server.process.pid) - before) * 1000 / tasks
        version = here.database.sql("SHOW server_version").split()[0]

    yield (
        f"Blocking sends on {CONNECTIONS} connections, each reply checked: the median of {ROUNDS}"
        f" rounds of {seconds} s, in turns. The callers, the agent and PostgreSQL {version} share the"
        f" cores. Python and LiteLLM have {CORES} workers each. The last row is the callers' own"
        f" limit. `serve` itself took {cpu_ms:.2f} ms of CPU a task."
    )
    rate = {name: median(run["perSecond"] for run in runs[name]) for name in runs}
    rows = [
        (
            name,
            rate[name],
            *(median(run["ms"][it] for run in runs[name]) for it in ("p50", "p99")),
            alone[name],
        )
        for name in runs
    ]
    yield table(["", "a second", "median ms", "p99 ms", "median ms, one at a time"], rows)
    ours, python, relayed, litellm, _ = rate.values()
    yield Target("serve: tasks a second against Python", ours / python, 5, "x", at_least=True)
    yield Target("serve: calls a second against LiteLLM", relayed / litellm, 2, "x", at_least=True)


def streams(lab: Lab) -> Section:
    rows = []
    count, seconds = lab.size(5000), 2 if lab.quick else 40
    for tasks, readers in [(0, 1), (count // 10, 10), (count, 1)]:
        with site(lab) as here, (gateway := here.gateway()).serve() as server:
            options = [f"--agent={here.agent}", f"--tasks={tasks}", f"--readers={readers}"]
            options += [f"--seconds={seconds}", f"--pid={server.process.pid}"]
            got = load("streams", gateway.endpoint, "--token", gateway.tokens["bench"], *options)
            added = [got["gateway"][it] - got["direct"][it] for it in ("p50", "p99")]
            memory = got["mib"], peak_mib(server.process.pid)
            rows.append((tasks * readers, tasks, *memory, *added, got["gateway"]["count"]))
    yield (
        "Each task has a connection to the model, which gives it a token every 10 s. For"
        f" {seconds} s meanwhile, other streamed sends are timed to their first token, in turns"
        " with the same call straight to the model. At the end, every stream must complete."
    )
    header = ["open streams", "running tasks", "peak MiB", "as all end at once"]
    yield table([*header, "added ms, p50", "added ms, p99", "samples"], rows)
    for held, running, mib, *_ in rows[1:]:
        yield Target(f"serve: memory with {held:,} streams of {running:,} tasks", mib, 300, " MiB")


def reads(endpoint: Endpoint, task: Any, token: str, seconds: float) -> Iterator[float]:
    for method, params, expect in [
        ("GetTask", {"id": task["id"]}, ANSWER),
        ("ListTasks", {}, task["id"]),
        ("ListTasks", {"pageToken": token}, "COMPLETED"),
        ("ListTasks", {"contextId": task["contextId"]}, task["id"]),
    ]:
        yield endpoint.calls(envelope(method, params), [expect], 1, seconds)["ms"]["p50"]


def stored(lab: Lab) -> Section:
    rows: list[Row] = []
    with site(lab) as here, (gateway := here.gateway()).serve():
        endpoint = Endpoint(gateway.endpoint, gateway.tokens["bench"])
        task, count = gateway.send("bench", "What is it?"), 1
        for size in [1000, 10_000] if lab.quick else [1000, 100_000, 1_000_000]:
            options = [f"--task={task['id']}", f"--from={count}", f"--to={size}"]
            load("seed", gateway.variables["A2A_GATEWAY_DATABASE"], *options, **gateway.variables)
            here.database.sql("VACUUM ANALYZE", "gateway")
            page, count = gateway.rpc("bench", "ListTasks", {})["result"], size
            if page["totalSize"] != size:
                raise RuntimeError(f"{page['totalSize']} of {size} tasks are listed")
            disk = int(here.database.sql("SELECT pg_database_size('gateway')")) / 2**20
            rows.append((size, *reads(endpoint, task, page["nextPageToken"], 2), disk))
    yield (
        "Median ms, one call at a time. All tasks are one peer's: copies of a short one, stored"
        " directly and then vacuumed. A page has 50 tasks, and only the first counts `totalSize`."
    )
    yield table(["tasks", "GetTask", "first page", "next page", "one context", "MiB on disk"], rows)
