"""A careful peer: it repeats a call whose instance died, and notes all that it is told."""

import json
import math
import random
import time
from contextlib import closing, suppress
from typing import Any

import httpx

from harness.gateway import Gateway, answer
from harness.process import eventually

from .jobs import ENDED, Job, Send, state_of, text_of

MOST_PAGES = 1000


class Client:
    def __init__(self, stack: Gateway, hook_origin: str, urls: list[str] | None = None) -> None:
        """With `urls`, each call goes to any of them."""
        self.stack, self.hook_origin, self.urls = stack, hook_origin, urls or [stack.url]
        self.http = httpx.Client(timeout=120, limits=httpx.Limits(max_connections=None))

    def post(self, peer: str, agent: str | None, method: str, params: Any) -> httpx.Response:
        """The body is still to be read."""
        request = self.http.build_request(
            "POST",
            random.choice(self.urls) + (f"agents/{agent}/a2a/v1" if agent else "a2a/v1"),
            json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params},
            headers={"Authorization": f"Bearer {self.stack.tokens[peer]}"},
        )
        response = self.http.send(request, stream=True)
        # A peer that has lost the agent still has its tasks, at the root.
        if response.status_code == 404 and agent and "message" not in params:
            response.close()
            return self.post(peer, None, method, params)
        return response

    def attempt(self, peer: str, agent: str | None, method: str, params: Any) -> Any:
        """The status and the reply, unless the instance died."""
        with (
            suppress(httpx.TransportError, json.JSONDecodeError),
            closing(self.post(peer, agent, method, params)) as response,
        ):
            if response.status_code < 500:
                return response.status_code, json.loads(response.read())
        return None

    def call(self, peer: str, agent: str | None, method: str, params: Any) -> Any:
        what = f"an answer to {method} {params}"
        return eventually(lambda: self.attempt(peer, agent, method, params), what)[1]

    def note(self, job: Job, task: Any) -> str:
        job.task_ids.add(task["id"])
        job.views.append((state_of(task), answer(task)))
        job.status = task["status"]
        return state_of(task)

    def get(self, job: Job) -> str:
        reply = self.call(job.peer, job.agent, "GetTask", {"id": job.task_id})
        return self.note(job, reply["result"])

    def params(self, job: Job, wait: bool) -> Any:
        message = {"messageId": job.name, "role": "ROLE_USER", "parts": [{"text": job.name}]}
        configuration: dict[str, Any] = {"returnImmediately": not wait}
        if job.context:
            message["contextId"] = job.context
        if job.hooked:
            configuration["taskPushNotificationConfig"] = {
                "url": f"{self.hook_origin}/hook/{job.name}"
            }
        return {"message": message, "configuration": configuration}

    def send(self, job: Job, wait: bool = False) -> None:
        def answered() -> bool:
            start = time.time()
            outcome = self.attempt(job.peer, job.agent, "SendMessage", self.params(job, wait))
            accepted = outcome and outcome[0] != 404
            job.sends.append(Send(start, time.time(), accepted))
            if accepted:
                assert "result" in outcome[1], (job.name, outcome)
                self.note(job, outcome[1]["result"]["task"])
            return accepted is not None

        eventually(answered, f"an answer to the send of {job.name}")

    def stream(self, job: Job, method: str, params: Any) -> bool:
        """Whether the stream reached the task's end."""
        state, text = "", ""
        send = Send(time.time(), math.inf, None)
        if "message" in params:
            job.sends.append(send)
        with (
            suppress(httpx.TransportError),
            closing(self.post(job.peer, job.agent, method, params)) as response,
        ):
            if response.status_code == 404:
                send.accepted = False
            for line in response.iter_lines():
                if not line.startswith("data:"):
                    continue
                send.end, send.accepted = min(send.end, time.time()), True
                event = json.loads(line.removeprefix("data:"))
                # Its server is stopping, or cannot read the store.
                if event.get("error", {}).get("code") == -32603:
                    break
                match event["result"]:
                    case {"task": task}:
                        state, text = self.note(job, task), answer(task)
                    case {"artifactUpdate": update}:
                        text = (text if update.get("append") else "") + text_of(update)
                    case {"statusUpdate": update}:
                        state = state_of(update)
                job.views.append((state, text))
        send.end = min(send.end, time.time())
        return state in ENDED

    def follow(self, job: Job) -> None:
        def ended() -> bool:
            return (
                self.stream(job, "SubscribeToTask", {"id": job.task_id}) or self.get(job) in ENDED
            )

        eventually(ended, f"the stream of {job.name} to end", 300)

    def perform(self, job: Job) -> None:
        if job.mode == "streamed":
            if self.stream(job, "SendStreamingMessage", self.params(job, wait=True)):
                return
            self.send(job)
        else:
            self.send(job, wait=job.mode == "blocking")
        if not job.task_ids:
            return
        if job.mode in {"streamed", "subscribed"}:
            self.follow(job)
        if job.cancel_after is not None:
            time.sleep(job.cancel_after)
            reply = self.call(job.peer, job.agent, "CancelTask", {"id": job.task_id})
            if "result" in reply:
                self.note(job, reply["result"])
            else:
                assert reply["error"]["code"] == -32002, reply
                assert self.get(job) in ENDED

    def listed(self, peer: str) -> list[Any]:
        """All of the peer's tasks. Unlike a read, this wakes no worker."""
        tasks, params = [], {"pageSize": 100}
        for _ in range(MOST_PAGES):
            page = self.call(peer, None, "ListTasks", params)["result"]
            tasks += page["tasks"]
            if not page["nextPageToken"]:
                break
            params["pageToken"] = page["nextPageToken"]
        return tasks
