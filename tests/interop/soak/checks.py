"""The promises, checked for one job once all have ended."""

from collections import Counter
from datetime import datetime
from itertools import product
from typing import Any

from .jobs import AGENTS, ENDED, PEERS, TOKEN_PEERS, Job, state_of, text_of
from .operator import Operator

GONE = "The agent was replaced or removed, or is no longer open to this peer."
WOKEN_WORKER = 3
"""Seconds from a worker's look at the grant until its call arrives, on a busy machine."""
CACHED = 30
"""Seconds until a new key or a new grant is in use everywhere."""


def check_task(job: Job) -> None:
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


def hook_states(job: Job) -> list[str]:
    return [state_of(call["statusUpdate"]) for call in job.hook_calls if "statusUpdate" in call]


def check_webhook(job: Job) -> None:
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


def lost_its_agent(job: Job) -> bool:
    parts = (job.status or {}).get("message", {}).get("parts", [])
    return any(GONE in part.get("text", "") for part in parts)


def check_sends(job: Job, operator: Operator) -> None:
    for send in job.sends:
        if send.accepted:
            held = operator.possible(job.agent, send.start, send.end)
            assert any(job.peer not in it.denied for it in held), "no 404 for a lost agent"
        elif send.accepted is False:
            held = operator.possible(job.agent, send.start - CACHED, send.end)
            assert any(job.peer in it.denied for it in held), "404 for an agent that it has"
    if all(send.accepted is False for send in job.sends):
        assert not (job.task_ids or job.runs or job.hook_calls), "a refused send left a task"


def check_grants(job: Job, operator: Operator) -> None:
    def open_servers(start: float, end: float) -> set[str]:
        held = operator.possible(job.agent, start, end)
        return {it.url for it in held if job.peer not in it.denied}

    sent_at = min(send.start for send in job.sends)
    accepted_by = min(
        (send.end for send in job.sends if send.accepted),
        default=max(send.end for send in job.sends),
    )
    for run in job.runs:
        at = run.began_at
        assert run.server in open_servers(at - WOKEN_WORKER, at), "its peer may not use the server"
        assert run.server in open_servers(sent_at, accepted_by), "it was sent to another server"
        keys = {it.key(job.agent) for it in operator.possible(job.agent, at - CACHED, at)}
        assert run.key in keys, "it began with a key that was replaced long before"
    if lost_its_agent(job):
        failed_at = datetime.fromisoformat(job.status["timestamp"]).timestamp()
        held = operator.possible(job.agent, sent_at, failed_at)
        has_moved = len({it.url for it in held}) > 1
        assert has_moved or any(job.peer in it.denied for it in held), "no apply affected it"
        assert not job.runs, "a run that had begun was given up"


def check(job: Job, operator: Operator) -> None:
    check_sends(job, operator)
    if job.task_ids:
        check_task(job)
        check_grants(job, operator)
        if job.hooked:
            check_webhook(job)
    else:
        assert not job.runs, "it ran without a task"


def check_usage(rows: list[Any], accepted: list[Job]) -> None:
    """`usage` has each task once, as its peer saw it end, and the tokens of each run that did."""
    for peer, agent in product(PEERS, AGENTS):
        jobs = [job for job in accepted if (job.peer, job.agent) == (peer, agent)]
        (row,) = [it for it in rows if (it["peer"], it["agent"]) == (peer, agent)]
        ends = Counter(job.views[-1][0].lower() for job in jobs)
        counted = {end: row[end] for end in ["completed", "failed", "canceled", "rejected"]}
        assert (row["tasks"], +Counter(counted)) == (len(jobs), ends), row
        used = sum(1 + job.tokens for job in jobs if job.views[-1][0] == "COMPLETED")
        # A run may have said what it used just as it was canceled.
        unsure = sum(1 + job.tokens for job in jobs if job.views[-1][0] == "CANCELED" and job.runs)
        assert used <= row["totalTokens"] <= used + unsure, (row, used)
