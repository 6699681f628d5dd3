"""The lambda backend, with handlers under AWS's own Python runtime client."""

import base64
import json

import pytest

from harness.gateway import answer, gateway
from harness.process import ROOT, TOOLS, eventually

EXAMPLE = ROOT / "examples" / "lambda-agent"
# What no example should do.
ODD_HANDLER = """
import pathlib, time

def handler(event, context):
    folder = pathlib.Path(__file__).parent
    if event["text"] == "raise":
        raise RuntimeError("the password is hunter2")
    if event["text"] == "nothing":
        return {}
    if event["text"] == "count":
        return {"question": "More?", "usage": {"input_tokens": 7, "output_tokens": 2}}
    if event["text"] == "hold":
        (folder / "started").touch()
        while not (folder / "released").exists():
            time.sleep(0.02)
    return {"parts": [{"data": event}]}
"""


def python_function(name, folder):
    python = TOOLS / "lambda-python" / "bin" / "python"
    return "--function", f"{name}=env PYTHONPATH={folder} {python} -m awslambdaric handler.handler"


@pytest.fixture(scope="module")
def quotes(tmp_path_factory):
    function = python_function("quote-agent", EXAMPLE)
    with gateway(tmp_path_factory.mktemp("quotes"), None, *function) as host:
        host.tokens = host.cli("apply", str(EXAMPLE / "gateway.json5"))["tokens"]
        yield host


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    (folder / "handler.py").write_text(ODD_HANDLER)
    config = {"agents": {"odd": {"backend": "lambda", "function": "odd"}}, "peers": {"buyer": {}}}
    with gateway(folder, config, *python_function("odd", folder)) as host:
        yield host


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_")


def said(task):
    return task["status"]["message"]["parts"][0]["text"]


def event_of(task):
    return task["artifacts"][0]["parts"][0]["data"]


def test_the_example_answers_with_text_data_and_a_file(quotes):
    task = quotes.send("buyer", "40 bolts")
    assert state(task) == "COMPLETED"
    text, data, file = task["artifacts"][0]["parts"]
    assert text["text"] == "40 x bolt: $4.80"
    assert data["data"] == {"item": "bolt", "count": 40, "cents": 480}
    assert (file["filename"], file["mediaType"]) == ("quote.csv", "text/csv")
    assert base64.b64decode(file["raw"]) == b"item,count,cents\nbolt,40,480\n"


def test_the_answer_to_a_question_comes_with_what_was_said_before(quotes):
    asked = quotes.send("buyer", "What do 30 cost?")
    assert (state(asked), said(asked)) == ("INPUT_REQUIRED", "Bolts or nuts?")
    task = quotes.send("buyer", "Nuts", taskId=asked["id"])
    assert (task["id"], state(task), answer(task)) == (asked["id"], "COMPLETED", "30 x nut: $1.50")


def test_a_failure_tells_the_peer_why(quotes):
    task = quotes.send("buyer", "5000 bolts")
    assert (state(task), said(task)) == ("FAILED", "We sell at most 1000 at a time.")


def test_the_operator_reads_the_exception_that_the_example_raises(quotes):
    # Python's `int` refuses so many digits.
    task = quotes.send("buyer", "9" * 5000 + " bolts")
    assert state(task) == "FAILED"
    failure = quotes.cli("tasks", "show", task["id"])["failure"]
    assert failure["code"] == "ValueError"
    assert "value has 5000 digits" in failure["message"]
    assert "digits" not in json.dumps(task)


def test_the_function_gets_every_part_and_who_is_calling(odd):
    parts = [
        {"text": "Look"},
        {"data": {"n": 1}},
        {"raw": "aGk=", "filename": "a.bin", "mediaType": "application/octet-stream"},
    ]
    task = odd.send("buyer", "", parts=parts)
    event = event_of(task)
    assert event["text"] == 'Look\n{"n":1}'
    assert event["message"]["parts"] == parts
    assert event["message"]["taskId"] == task["id"]
    assert (event["tenant"], event["peer"], event["history"]) == ("default", "buyer", [])


def test_a_context_has_its_own_session_and_history(odd):
    first, second, other = (
        event_of(odd.send("buyer", text, contextId=context))
        for text, context in [("one", "a"), ("two", "a"), ("three", "b")]
    )
    assert first["session"] == second["session"] != other["session"]
    assert second["history"][0] == {"role": "user", "content": "one"}
    assert other["history"] == []


def test_the_tokens_of_a_tasks_invocations_add_up(odd):
    task = odd.send("buyer", "count")
    for text in ["count", "enough"]:
        task = odd.send("buyer", text, taskId=task["id"])
    assert state(task) == "COMPLETED"
    assert odd.model_tokens(task) == {"input": 14, "output": 4, "total": 18}


@pytest.mark.parametrize("text", ["raise", "nothing"])
def test_an_exception_or_an_empty_reply_fails_the_task_and_shows_nothing(odd, text):
    task = odd.send("buyer", text)
    assert state(task) == "FAILED"
    assert "hunter2" not in json.dumps(task)


def test_a_running_function_cannot_be_canceled(odd):
    task = odd.send("buyer", "hold", wait=False)
    eventually((odd.folder / "started").exists, "the function to start")
    assert odd.rpc("buyer", "CancelTask", {"id": task["id"]})["error"]["code"] == -32004
    (odd.folder / "released").touch()
    assert event_of(odd.task("buyer", task["id"], "COMPLETED"))["text"] == "hold"
