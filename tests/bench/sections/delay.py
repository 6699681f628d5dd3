import time
from collections.abc import Callable
from functools import partial
from statistics import median

from ..lab import SERVERS, Contender, Lab, together, warm_instances
from ..peer import Peer
from ..report import Row, Section, Target, p99, table
from ..script import Script, talking_for

AWS_DELAY_MS = 5
AT_ONCE = 8


def added_ms(script: Script, sent: float, arrived: float, token: int) -> float:
    """The time that the peer waited for a token, less the time that the model took."""
    return ((arrived - sent) - (script.stamps[token] - script.called_at)) * 1000


def first_token(peer: Peer, wait: float) -> float:
    # The gap keeps the first token apart from the end of the task.
    script, sent = Script(wait=wait, tokens=2, gap=0.1), time.time()
    return added_ms(script, sent, peer.stream(script)[0], 0)


def blocking_answer(peer: Peer, wait: float) -> float:
    script, sent = Script(wait=wait), time.time()
    peer.run(script)
    return added_ms(script, sent, time.time(), -1)


def spread(case: Callable[[float], float], wait: float, place: int) -> float:
    """Starts and waits differ, so that neither the runs nor their polls fall in step."""
    time.sleep(place * 0.11)
    return case(wait * (1 + (place / AT_ONCE - 0.5) / 10))


def measure(lab: Lab) -> Section:
    rows: list[Row] = []
    at_once = lab.repeats(AT_ONCE)
    for who in SERVERS:
        ours = who is Contender.GATEWAY
        with lab.stack(who, AWS_DELAY_MS) as stack:
            warm_instances(stack, at_once)
            cases = {"blocking answer": partial(blocking_answer, stack.peer)}
            if ours:
                cases["first token"] = partial(first_token, stack.peer)
            for name, case in cases.items():
                for wait in [0, 1, 3, 10] if ours and not lab.quick else [0, 1]:
                    if wait:
                        delays = together(partial(spread, case, wait), range(at_once))
                    else:
                        delays = [case(0) for _ in range(lab.repeats(30))]
                    what = f"{name}, model takes {wait} s"
                    rows.append([what, who.value, len(delays), median(delays), p99(delays)])
                    if ours:
                        bound = max(60, wait * 1000 * 0.02)
                        yield Target(f"delay, median: {what}", median(delays), bound, " ms")
            if ours:
                script = talking_for(lab.size(10))
                arrivals = stack.peer.stream(script)
                later = [(b - a) * 1000 for a, b in zip(script.stamps, arrivals, strict=True)][1:]
                rows.append(["later tokens", who.value, len(later), median(later), p99(later)])
                yield Target("delay, p99: later tokens", p99(later), 150, " ms")
    yield (
        f"What the peer waits beyond the model's own time, with {AWS_DELAY_MS} ms added to each AWS"
        " call. The Python server has no token figures, since Lambda's Python runtime cannot stream."
    )
    yield table(["", "", "samples", "median ms", "p99 ms"], rows)
