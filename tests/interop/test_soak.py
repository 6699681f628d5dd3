"""The promises, on the shipped binaries, while processes are killed and the config changes."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from harness.gateway import answer, gateway
from harness.postgres import postgres
from harness.process import eventually, free_port
from harness.serve import SelfHosted
from soak.agents import mock_agents
from soak.checks import check, check_usage, hook_states, lost_its_agent
from soak.client import Client
from soak.jobs import AGENTS, ENDED, PEERS, TOKEN_GAP, TOKEN_PEERS, Job, state_of
from soak.operator import Operator, config, first_setup

pytestmark = pytest.mark.slow

TASKS = int(os.environ.get("SOAK_TASKS", "2000"))
CLIENTS = 24
TASKS_PER_KILL = 20
TASKS_PER_RESTART = 100
DATABASE_DOWN = 5


@pytest.fixture
def agents():
    with mock_agents() as started:
        yield started


def random_job(number, dice):
    agent = dice.choice(AGENTS)
    mode = dice.choice(["blocking", "streamed", "subscribed", "at once", "at once"])
    return Job(
        name=f"job{number}",
        peer=dice.choice(PEERS),
        agent=agent,
        tokens=dice.choice([1, 3, 8, 25]),
        # All peers use the same names, which must not bring them together.
        context=f"{agent}-{dice.randrange(1 + TASKS // 1000)}" if dice.random() < 0.4 else None,
        mode=mode,
        resent=dice.random() < 0.15,
        hooked=dice.random() < 0.2,
        cancel_after=dice.random() / 2 if mode == "at once" and dice.random() < 0.4 else None,
    )


def kill(instance):
    with suppress(ProcessLookupError):
        os.kill(instance["pid"], signal.SIGKILL)


@contextmanager
def at_work(operator):
    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(operator.work)
        try:
            yield
        finally:
            operator.done.set()
        work.result()


def await_tasks(client, peer, jobs):
    """Waits until the peer's tasks have ended, and finds those whose id it was never told."""

    def all_ended():
        tasks = client.listed(peer)
        return all(state_of(task) in ENDED for task in tasks) and [tasks]

    (tasks,) = eventually(all_ended, f"the tasks of {peer} to end", 300)
    listed = [task["id"] for task in tasks]
    own = [job for job in jobs.values() if job.peer == peer]
    # The answer to a send may be lost, and the agent too before the send is repeated.
    for task_id in set(listed).difference(*(job.task_ids for job in own)):
        task = client.call(peer, None, "GetTask", {"id": task_id})["result"]
        client.note(jobs[task["history"][0]["messageId"]], task)
    assert sorted(listed) == sorted(task_id for job in own for task_id in job.task_ids)


@pytest.fixture
def seed(tmp_path):
    seed = int(os.environ.get("SOAK_SEED", random.randrange(2**32)))
    print(f"SOAK_SEED={seed} repeats the mix of tasks and changes; logs are in {tmp_path}")
    return seed


def soak(client, operator, agents, dice, trouble):
    """Checks every promise, with `trouble` before each task. Returns the jobs that it failed."""
    jobs = [random_job(number, dice) for number in range(TASKS)]
    agents.jobs, started = {job.name: job for job in jobs}, time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as clients, ThreadPoolExecutor(CLIENTS) as resenders:

        def perform(number, job):
            resend = resenders.submit(client.send, job) if job.resent else None
            trouble(number)
            client.perform(job)
            if resend:
                resend.result()

        with at_work(operator):
            list(clients.map(perform, range(TASKS), jobs))
            # From here nothing reads a task until all have ended, so the sweeper must see to them.
            for peer in PEERS:
                await_tasks(client, peer, agents.jobs)

        accepted = [job for job in jobs if job.task_ids]
        hooked = [job for job in accepted if job.hooked]
        eventually(
            lambda: all(ENDED & set(hook_states(job)) for job in hooked), "the webhooks", 300
        )

        def read_again(job):
            client.get(job)
            stranger = PEERS[PEERS.index(job.peer) - 1]
            reply = client.call(stranger, job.agent, "GetTask", {"id": job.task_id})
            assert reply["error"]["code"] == -32001

        list(clients.map(read_again, accepted))

    states = Counter(job.views[-1][0] for job in accepted)
    lost = sum(map(lost_its_agent, accepted))
    runs = Counter(agents.urls.index(run.server) for job in jobs for run in job.runs)
    rejoined = sum(bool(run.polls) for job in jobs for run in job.runs)
    print(
        f"{TASKS} tasks in {time.monotonic() - started:.0f} s: {dict(states)}; "
        f"{rejoined} runs rejoined; {len(hooked)} webhooks"
    )
    print(
        f"applies: {dict(operator.counts)}; {TASKS - len(accepted)} messages got only 404; "
        f"{lost} tasks lost their agent; runs by server: {dict(runs)}"
    )
    assert agents.broken == []
    usage = operator.stack.cli("usage", "--by", "peer,agent")
    check_usage(usage, accepted)
    counted = {key: sum(row[key] for row in usage) for key in ["tasks", "totalTokens"]}
    used = sum(1 + job.tokens for job in accepted if job.views[-1][0] == "COMPLETED")
    print(f"usage: {counted}, for {len(accepted)} tasks whose completed runs used {used}")
    for job in jobs:
        try:
            check(job, operator)
        except Exception as error:
            error.add_note(f"{job}\nruns: {[vars(run) | {'job': None} for run in job.runs]}")
            raise
    return [job for job in accepted if job.views[-1][0] == "FAILED" and not lost_its_agent(job)]


def test_no_promise_breaks_while_instances_are_killed_and_the_config_changes(
    tmp_path, agents, seed
):
    dice, killed = random.Random(seed), []
    setup, hook_origin = first_setup(agents.urls), agents.urls[0]
    with gateway(tmp_path, config(setup, hook_origin), "--sweep-every", "10") as stack:
        operator = Operator(stack, setup, hook_origin, seed)

        def kill_one(number):
            if number % TASKS_PER_KILL == TASKS_PER_KILL - 1:
                instances = stack.host("instances")
                if victims := [it for it in instances if it["busy"]] or instances:
                    victim = dice.choice(victims)
                    if victim["function"] == "test-worker":
                        operator.worker_killed_at = time.time()
                    kill(victim)
                    killed.append(victim["function"])

        failed = soak(Client(stack, hook_origin), operator, agents, dice, kill_one)
    print(f"killed {dict(Counter(killed))}")
    assert killed
    # The mocks never fail, and a worker holds one task at a time.
    assert len(failed) <= killed.count("test-worker")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_no_promise_breaks_while_three_servers_and_their_database_restart(
    tmp_path, agents, seed, ending
):
    dice, endings, one_at_a_time = random.Random(seed), [], threading.Lock()
    setup, hook_origin = first_setup(agents.urls), agents.urls[0]
    with postgres(tmp_path) as database, ExitStack() as children:
        stack = SelfHosted.on(database.url(), tmp_path)
        stack.apply(config(setup, hook_origin))
        operator, ports = Operator(stack, setup, hook_origin, seed), {free_port() for _ in range(3)}
        servers = {port: children.enter_context(stack.serve(port=port)) for port in ports}

        def restart_one(number):
            if number in (TASKS // 3 + 1, 2 * TASKS // 3 + 1):
                with one_at_a_time, operator.applying:
                    database.stop(crash=number > TASKS // 2)
                    time.sleep(DATABASE_DOWN)
                    database.start()
            elif number % TASKS_PER_RESTART == TASKS_PER_RESTART - 1:
                with one_at_a_time:
                    port = dice.choice(sorted(servers))
                    servers[port].process.send_signal(ending)
                    endings.append(time.time())
                    assert servers[port].process.wait() == (-9 if ending == signal.SIGKILL else 0)
                    servers[port] = children.enter_context(stack.serve(port=port))

        client = Client(stack, hook_origin, [f"http://127.0.0.1:{port}/" for port in ports])
        failed = soak(client, operator, agents, dice, restart_one)
    print(f"{len(endings)} servers got {ending.name}, which failed {len(failed)} tasks")
    assert len(failed) == 0 or ending == signal.SIGKILL
    for job in failed:
        assert "lost contact with the run" in str(job.status), job
        # A call that a kill cut off began just before it, or had not quite arrived.
        assert all(
            any(-1 < at - run.began_at < 3 + DATABASE_DOWN for at in endings) for run in job.runs
        ), job


def test_a_dead_workers_task_is_taken_over_or_failed_in_time(tmp_path, agents):
    # These include the 8 s that a new worker gives the old one before it fails a run.
    limits = {"read": 45, "unread": 120}
    jobs = [
        Job(f"{agent}-{reader}", peer=peer, agent=agent, tokens=round(240 / TOKEN_GAP), mode=reader)
        for agent in AGENTS
        for peer, reader in zip(TOKEN_PEERS, limits, strict=False)
    ]
    agents.jobs = {job.name: job for job in jobs}
    unchanging = config(first_setup(agents.urls), agents.urls[0])

    with ThreadPoolExecutor(2 * len(jobs)) as pool, gateway(tmp_path, unchanging) as stack:
        client, started = Client(stack, agents.urls[0]), time.monotonic()
        for job in jobs:
            client.send(job)
            # Stored output shows that the run's id is stored too.
            eventually(lambda job=job: client.get(job) and job.views[-1][1], "the first output")
            if job.mode == "read":
                pool.submit(client.stream, job, "SubscribeToTask", {"id": job.task_id})
        # The worst moment: the leases will run out just after the first sweep.
        time.sleep(max(0, started + 42 - time.monotonic()))
        for instance in stack.host("instances"):
            if instance["function"] == "test-worker":
                kill(instance)
        killed_at = time.monotonic()

        def seconds_until_seen_to(job):
            def seen_to():
                if job.agent == "hermes":
                    return job.runs[0].polls
                time.sleep(0.25)
                (task,) = (it for it in client.listed(job.peer) if it["id"] == job.task_id)
                return state_of(task) == "FAILED"

            eventually(seen_to, f"{job.name} to be seen to", 180)
            return time.monotonic() - killed_at

        waits = list(pool.map(seconds_until_seen_to, jobs))
        for job in jobs:
            if job.agent == "hermes":
                assert client.get(job) == "WORKING"
                job.runs[0].finished = True
                assert answer(stack.task(job.peer, job.task_id, "COMPLETED")) == job.output

    for job, seconds in zip(jobs, waits, strict=True):
        outcome = "taken over" if job.agent == "hermes" else "failed"
        print(f"{job.name}: {outcome} after {seconds:.1f} s (at most {limits[job.mode]})")
    for job, seconds in zip(jobs, waits, strict=True):
        assert seconds <= limits[job.mode], job.name
        assert len(job.runs) == 1
    assert agents.broken == []
