"""The durability promises, on the shipped binaries, while instances are killed."""

import json
import os
import random
import select
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from harness.gateway import answer, gateway
from harness.process import eventually, serving

pytestmark = pytest.mark.slow

TASKS = int(os.environ.get("SOAK_TASKS", "2000"))
PEERS = [f"peer{number}" for number in range(20)]
TOKEN_PEERS = PEERS[::2]
"""The others get whole answers."""
AGENTS = ["hermes", "openai"]
CLIENTS = 24
TASKS_PER_KILL = 20
TOKEN_GAP = 0.05
ENDED = {"COMPLETED", "FAILED", "CANCELED", "REJECTED"}


@dataclass
class Job:
    """One message, and all that anyone saw of it. Its name is also its text."""

    name: str
    peer: str
    agent: str
    tokens: int
    context: str | None = None
    mode: str = "at once"
    resent: bool = False
    hooked: bool = False
    cancel_after: float | None = None

    runs: list = field(default_factory=list)
    task_ids: set = field(default_factory=set)
    views: list = field(default_factory=list)
    """The state and text of the task, each time that its peer learned of it."""
    hook_calls: list = field(default_factory=list)

    @property
    def words(self):
        return [f"<{self.name}:{index}>" for index in range(self.tokens)]

    @property
    def output(self):
        return "".join(self.words)

    @property
    def session(self):
        return self.peer, self.context or self.name

    @property
    def task_id(self):
        return next(iter(self.task_ids))


class Run:
    """A Hermes run goes on by itself. An OpenAI run has a connection, and ends with it."""

    def __init__(self, job, connection=None):
        self.job, self.connection = job, connection
        self.ends_at = time.monotonic() + job.tokens * TOKEN_GAP
        self.stopped = self.finished = False
        self.polls = []

    def is_alive(self):
        if self.stopped or self.finished:
            return False
        if self.connection is None:
            return time.monotonic() < self.ends_at
        try:
            # The request has been read, so anything more is the hang-up.
            return not select.select([self.connection], [], [], 0)[0]
        except (OSError, ValueError):
            return False

    def status(self):
        if self.is_alive():
            return "running"
        return "cancelled" if self.stopped else "completed"


class Agents(ThreadingHTTPServer):
    """Both mock agents and the webhook receiver."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.jobs, self.broken = {}, []
        self.runs_by_session, self.sessions_by_key = defaultdict(list), {}
        self.lock = threading.Lock()

    def begin(self, name, history, connection=None, session_key=None):
        job = self.jobs[name]
        run = Run(job, connection)
        with self.lock:
            earlier = self.runs_by_session[job.session]
            self.broken += [f"{name} ran beside {it.job.name}" for it in earlier if it.is_alive()]
            said = {text for it in earlier for text in (it.job.name, it.job.output)}
            self.broken += [f"{name} was shown {it}" for it in history if it["content"] not in said]
            if (
                session_key
                and self.sessions_by_key.setdefault(session_key, job.session) != job.session
            ):
                self.broken.append(f"{name} got another context's session")
            earlier.append(run)
            job.runs.append(run)
        return run

    def config(self):
        return {
            "replyTimeoutMs": 5000,
            "defaultAgent": "openai",
            "agents": {
                "hermes": {"backend": "hermes", "url": self.url, "shared": True},
                "openai": {"backend": "openai", "url": f"{self.url}/v1", "model": "m"},
            },
            "peers": {
                peer: {
                    "agents": AGENTS,
                    "webhooks": [self.url],
                    "stream": "tokens" if peer in TOKEN_PEERS else "answer",
                }
                for peer in PEERS
            },
        }


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def head(self, media_type):
        self.send_response(200)
        self.send_header("Content-Type", media_type)
        self.end_headers()

    def reply(self, data):
        self.head("application/json")
        self.wfile.write(json.dumps(data).encode())

    def frame(self, data):
        self.wfile.write(f"data: {json.dumps(data)}\n\n".encode())

    def do_POST(self):
        size = int(self.headers["Content-Length"])
        if len(raw := self.rfile.read(size)) < size:
            return
        body, jobs = json.loads(raw), self.server.jobs
        match self.path.split("/")[1:]:
            case ["v1", "chat", "completions"]:
                *history, last = body["messages"]
                self.complete(self.server.begin(last["content"], history, self.connection))
            case ["v1", "runs"]:
                history = body["conversation_history"]
                self.server.begin(body["input"], history, session_key=body["session_id"])
                self.reply({"run_id": body["input"]})
            case ["v1", "runs", name, "stop"]:
                run = jobs[name].runs[-1]
                run.stopped |= run.is_alive()
                self.reply({})
            case ["hook", name]:
                jobs[name].hook_calls.append(body)
                self.reply({})

    def do_GET(self):
        name, *rest = self.path.split("/")[3:]
        run = self.server.jobs[name].runs[-1]
        if not rest:
            run.polls.append(time.monotonic())
            self.reply({"status": run.status(), "output": run.job.output})
            return
        self.head("text/event-stream")
        for word in run.job.words:
            if run.stopped:
                break
            self.frame({"event": "message.delta", "delta": word})
            time.sleep(TOKEN_GAP)
        self.frame({"event": f"run.{run.status()}", "output": run.job.output})

    def complete(self, run):
        self.head("text/event-stream")
        for word in run.job.words:
            self.frame({"choices": [{"delta": {"content": word}}]})
            time.sleep(TOKEN_GAP)
        run.finished = True
        self.frame({"choices": [{"delta": {}, "finish_reason": "stop"}]})


@pytest.fixture
def agents():
    with serving(Agents()) as server:
        yield server


def state_of(task):
    return task["status"]["state"].removeprefix("TASK_STATE_")


def text_of(update):
    return answer({"artifacts": [update["artifact"]]})


class Client:
    """A careful peer: it repeats a call whose instance died, and notes all that it is told."""

    def __init__(self, stack, agents):
        self.stack, self.agents = stack, agents
        self.http = httpx.Client(timeout=120, limits=httpx.Limits(max_connections=None))

    def request(self, job, method, params, peer=None):
        return {
            "method": "POST",
            "url": f"{self.stack.url}agents/{job.agent}/a2a/v1",
            "json": {"jsonrpc": "2.0", "id": 1, "method": method, "params": params},
            "headers": {"Authorization": f"Bearer {self.stack.tokens[peer or job.peer]}"},
        }

    def call(self, job, method, params, peer=None):
        def attempt():
            with suppress(httpx.TransportError, json.JSONDecodeError):
                response = self.http.request(**self.request(job, method, params, peer))
                return response.status_code < 500 and response.json()

        return eventually(attempt, f"an answer to {method} for {job.name}")

    def note(self, job, task):
        job.task_ids.add(task["id"])
        job.views.append((state_of(task), answer(task)))
        return state_of(task)

    def get(self, job):
        return self.note(job, self.call(job, "GetTask", {"id": job.task_id})["result"])

    def params(self, job, wait):
        message = {"messageId": job.name, "role": "ROLE_USER", "parts": [{"text": job.name}]}
        configuration = {"returnImmediately": not wait}
        if job.context:
            message["contextId"] = job.context
        if job.hooked:
            configuration["taskPushNotificationConfig"] = {
                "url": f"{self.agents.url}/hook/{job.name}"
            }
        return {"message": message, "configuration": configuration}

    def send(self, job, wait=False):
        self.note(job, self.call(job, "SendMessage", self.params(job, wait))["result"]["task"])

    def stream(self, job, method, params):
        """Whether the stream reached the task's end."""
        state, text = None, ""
        with (
            suppress(httpx.TransportError),
            self.http.stream(**self.request(job, method, params)) as it,
        ):
            for line in it.iter_lines():
                if not line.startswith("data:"):
                    continue
                match json.loads(line.removeprefix("data:"))["result"]:
                    case {"task": task}:
                        state, text = self.note(job, task), answer(task)
                    case {"artifactUpdate": update}:
                        text = (text if update.get("append") else "") + text_of(update)
                    case {"statusUpdate": update}:
                        state = state_of(update)
                job.views.append((state, text))
        return state in ENDED

    def follow(self, job):
        def ended():
            return (
                self.stream(job, "SubscribeToTask", {"id": job.task_id}) or self.get(job) in ENDED
            )

        eventually(ended, f"the stream of {job.name} to end", 300)

    def perform(self, job):
        if job.mode == "streamed":
            if not self.stream(job, "SendStreamingMessage", self.params(job, wait=True)):
                self.send(job)
                self.follow(job)
        else:
            self.send(job, wait=job.mode == "blocking")
        if job.mode == "subscribed":
            self.follow(job)
        if job.cancel_after is not None:
            time.sleep(job.cancel_after)
            reply = self.call(job, "CancelTask", {"id": job.task_id})
            if "result" in reply:
                self.note(job, reply["result"])
            else:
                assert reply["error"]["code"] == -32002, reply
                assert self.get(job) in ENDED

    def listed(self, job):
        """The tasks that the job's peer has with its agent. Unlike a read, this wakes no worker."""
        tasks, params = [], {"pageSize": 100}
        for _ in range(TASKS):
            page = self.call(job, "ListTasks", params)["result"]
            tasks += page["tasks"]
            if not page["nextPageToken"]:
                break
            params["pageToken"] = page["nextPageToken"]
        return tasks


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


def check_task(job):
    state, text = job.views[-1]
    assert len(job.task_ids) == 1, "a resend made a second task"
    assert len(job.runs) <= 1, "it ran twice"
    assert {view for view in job.views if view[0] in ENDED} == {(state, text)}, "its end changed"
    assert all(text.startswith(seen) for _, seen in job.views), "a reader saw what is not stored"
    if job.peer not in TOKEN_PEERS:
        assert {seen for _, seen in job.views} <= {"", text}, "a reader saw a part of the answer"
    assert job.output.startswith(text)
    assert state != "REJECTED"
    if state == "COMPLETED":
        assert text == job.output
        assert job.runs and not job.runs[0].stopped
    if state == "CANCELED":
        assert job.cancel_after is not None
        assert not any(run.is_alive() for run in job.runs)


def hook_states(job):
    return [state_of(call["statusUpdate"]) for call in job.hook_calls if "statusUpdate" in call]


def check_webhook(job):
    """A call may be repeated, but nothing is skipped and nothing older follows."""
    state, text = job.views[-1]
    ranks = [{"SUBMITTED": 0, "WORKING": 1, state: 2}[seen] for seen in hook_states(job)]
    assert ranks == sorted(ranks)
    assert state_of(job.hook_calls[-1]["statusUpdate"]) == state
    start = end = 0
    for call in job.hook_calls:
        (update,) = call.values()
        assert update.get("taskId", update.get("id")) == job.task_id
        if "artifact" in update and (piece := text_of(update)):
            assert job.peer in TOKEN_PEERS or (piece == text and not update.get("append"))
            offset = job.output.index(piece)
            assert start <= offset <= end if update.get("append") else offset == 0
            start, end = offset, offset + len(piece)
    assert end == len(text)


def test_no_promise_breaks_while_instances_are_killed(tmp_path, agents):
    seed = int(os.environ.get("SOAK_SEED", random.randrange(2**32)))
    print(f"SOAK_SEED={seed} repeats the mix of tasks; logs are in {tmp_path}")
    dice = random.Random(seed)
    jobs = [random_job(number, dice) for number in range(TASKS)]
    agents.jobs = {job.name: job for job in jobs}
    killed, started = [], time.monotonic()

    with (
        gateway(tmp_path, agents.config(), "--sweep-every", "10") as stack,
        ThreadPoolExecutor(CLIENTS) as clients,
        ThreadPoolExecutor(CLIENTS) as resenders,
    ):
        client = Client(stack, agents)

        def perform(number, job):
            resend = resenders.submit(client.send, job) if job.resent else None
            if number % TASKS_PER_KILL == TASKS_PER_KILL - 1:
                instances = stack.host("instances")
                if victims := [it for it in instances if it["busy"]] or instances:
                    kill(victim := dice.choice(victims))
                    killed.append(victim["function"])
            client.perform(job)
            if resend:
                resend.result()

        list(clients.map(perform, range(TASKS), jobs))

        # From here nothing reads a task until all have ended, so the sweeper must see to them.
        groups = defaultdict(list)
        for job in jobs:
            groups[job.peer, job.agent].append(job)
        for group in groups.values():

            def all_ended(job=group[0]):
                tasks = client.listed(job)
                return all(state_of(task) in ENDED for task in tasks) and tasks

            listed = eventually(all_ended, f"the tasks of {group[0].peer} to end", 300)
            assert sorted(task["id"] for task in listed) == sorted(job.task_id for job in group)

        hooked = [job for job in jobs if job.hooked]
        eventually(
            lambda: all(ENDED & set(hook_states(job)) for job in hooked), "the webhooks", 300
        )

        def read_again(job):
            client.get(job)
            stranger = PEERS[PEERS.index(job.peer) - 1]
            reply = client.call(job, "GetTask", {"id": job.task_id}, stranger)
            assert reply["error"]["code"] == -32001

        list(clients.map(read_again, jobs))

    states = Counter(job.views[-1][0] for job in jobs)
    rejoined = sum(bool(run.polls) for job in jobs for run in job.runs)
    print(
        f"{TASKS} tasks in {time.monotonic() - started:.0f} s: {dict(states)}; "
        f"{rejoined} runs rejoined; {len(hooked)} webhooks; killed {dict(Counter(killed))}"
    )
    assert agents.broken == []
    for job in jobs:
        try:
            check_task(job)
            if job.hooked:
                check_webhook(job)
        except Exception as error:
            error.add_note(str(job))
            raise
    assert killed
    # The mocks never fail, and a worker holds one task at a time.
    assert states["FAILED"] <= killed.count("test-worker")


def test_a_dead_workers_task_is_taken_over_or_failed_in_time(tmp_path, agents):
    limits = {"read": 45, "unread": 120}
    jobs = [
        Job(f"{agent}-{reader}", peer=peer, agent=agent, tokens=round(240 / TOKEN_GAP), mode=reader)
        for agent in AGENTS
        for peer, reader in zip(TOKEN_PEERS, limits, strict=False)
    ]
    agents.jobs = {job.name: job for job in jobs}

    with ThreadPoolExecutor(2 * len(jobs)) as pool, gateway(tmp_path, agents.config()) as stack:
        client, started = Client(stack, agents), time.monotonic()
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
                return state_of(client.listed(job)[0]) == "FAILED"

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
