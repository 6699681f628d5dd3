"""Finding, reading and sending tasks in the console, in headless Chromium."""

import base64
import json
import re
import uuid

import httpx
import pytest

from harness.console import console
from harness.gateway import answer, gateway
from harness.scripted_agent import chunk, status

pytest_plugins = ["harness.browser", "harness.scene"]
pytestmark = pytest.mark.slow

MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b><script>document.title=1</script>'
STATE = ".task header .badge"
LEFT_EDGES = """(box, words) => words.map((word) => {
  const texts = document.createTreeWalker(box, NodeFilter.SHOW_TEXT);
  while (!texts.nextNode().data.includes(word));
  const [range, at] = [new Range(), texts.currentNode.data.indexOf(word)];
  range.setStart(texts.currentNode, at);
  range.setEnd(texts.currentNode, at + word.length);
  return range.getBoundingClientRect().left;
})"""


def send_from(page, text):
    page.get_by_role("link", name="New task").click()
    page.get_by_label("As peer").select_option("buyer")
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def look_up(page, wanted):
    page.get_by_label("Task or context id").fill(wanted)
    page.get_by_role("button", name="Find").click()


def file(name, media_type, content):
    return {"raw": base64.b64encode(content).decode(), "filename": name, "mediaType": media_type}


def saved(page, button):
    with page.expect_download() as saving:
        button.click()
    return saving.value.suggested_filename, saving.value.path().read_bytes()


def left_to_right(box, *words):
    """The words in the order in which they stand on the screen."""
    edges = dict(zip(words, box.evaluate(LEFT_EDGES, list(words)), strict=True))
    return sorted(words, key=edges.get)


def states(scene):
    return [task["state"] for task in scene.stack.cli("tasks", "list")]


@pytest.fixture
def real(tmp_path, hermes_server):
    config = {"agents": {"ops": hermes_server.agent()}, "peers": {"buyer": {}}}
    with gateway(tmp_path, config) as stack, console(stack) as started:
        yield stack, started


def test_output_arrives_live_and_a_task_can_be_canceled(page, expect, real, model):
    stack, started = real
    output, state = page.locator(".output .text"), page.locator(STATE)
    page.goto(started.at())
    send_from(page, "[[hold=console]]")
    expect(output).to_have_text("t0")
    expect(state).to_have_text("working")
    output.select_text()
    model.release("console")
    expect(state).to_have_text("completed")
    expect(output).to_have_text("t0 t1 t2")
    assert page.evaluate("getSelection().toString()").startswith("t0")
    expect(page.locator("[data-field=tokens]")).to_have_text("15 (10 in, 5 out)")

    send_from(page, "[[tokens=600 delay=0.2]]")
    expect(state).to_have_text("working")
    expect(output).to_contain_text("t1")
    page.get_by_role("button", name="Cancel task").click()
    expect(state).to_have_text(["canceled"])
    assert [task["state"] for task in stack.cli("tasks", "list")] == ["canceled", "completed"]


def test_a_failed_task_shows_the_agents_own_words(page, expect, real):
    page.goto(real[1].at())
    send_from(page, "[[fail=400]]")
    expect(page.locator(STATE)).to_have_text("failed")
    expect(page.locator(".timeline").get_by_text("scripted failure 400")).to_be_visible()


def test_a_question_is_answered_and_the_conversation_goes_on(page, expect, scene):
    scene.agent.scripts["Weather?"] = [status("INPUT_REQUIRED", "Which city?")]
    page.goto(scene.console.at())
    send_from(page, "Weather?")
    expect(page.locator(".reply")).to_contain_text("Which city?")
    page.get_by_label("Answer as buyer").fill("Paris")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".output")).to_contain_text("Heard: Paris")
    expect(page.locator(STATE)).to_have_text("completed")
    assert states(scene) == ["completed"]

    scene.stack.send("buyer", "In another context")
    page.get_by_label("Continue the conversation as buyer").fill("And tomorrow?")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".output")).to_contain_text("Heard: And tomorrow?")
    expect(page.locator(".task-row")).to_have_count(3)
    page.locator("[data-field=context] a").click()
    expect(page.locator(".task-row")).to_have_count(2)


def test_a_new_task_in_the_context_of_a_question_answers_it(page, expect, scene):
    task = scene.play(status("INPUT_REQUIRED", "Which city?"), contextId="trip")
    scene.stack.task("buyer", task, "INPUT_REQUIRED")
    page.goto(scene.console.at())
    page.get_by_label("Context", exact=True).fill("trip")
    send_from(page, "Paris")
    expect(page.locator(".output")).to_contain_text("Heard: Paris")
    assert answer(scene.stack.task("buyer", task, "COMPLETED")) == "Heard: Paris"


def test_files_are_named_and_saved_and_never_fetched(page, expect, scene):
    report, picture = b"sku,count\nA-1,12\n", bytes(range(256)) * 8
    remote = f"{scene.agent.agent()['url']}terms.pdf"
    parts = [file("report.csv", "text/csv", report), file("a.svg", "image/svg+xml", picture)]
    task = scene.play(chunk("files", *parts, {"url": remote}), status("COMPLETED"))
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(scene.console.at(task=task))

    expect(page.locator(".output figcaption")).to_have_text(
        [
            re.compile("report.csv.*text/csv.*17 bytes"),
            re.compile(r"a.svg.*image/svg\+xml.*2.0 kB"),
            "File by URL",
        ]
    )
    expect(page.locator(".output .text")).to_have_text([report.decode(), remote])
    for name, content in [("report.csv", report), ("a.svg", picture)]:
        assert saved(page, page.get_by_role("button", name=f"Save {name}")) == (name, content)
    assert page.locator(".output a").count() == 0
    assert remote not in requested


def test_parts_and_artifacts_stay_apart(page, expect, scene):
    task = scene.play(
        chunk("sum", "Total: ", name="Sum"),
        chunk("order", "A draft", name="Order"),
        chunk("sum", "12", append=True),
        chunk("sum", {"data": 34}, append=True),
        chunk("sum", "56", append=True),
        chunk("order", {"data": {"id": 9007199254740993}}, name="Order"),
        status("COMPLETED"),
    )
    page.goto(scene.console.at(task=task))
    total, order = page.locator(".artifact").first, page.locator(".artifact").last
    expect(page.locator(".artifact h4")).to_have_text(["Sum", "Order"])
    expect(total.locator(".text")).to_have_text(["Total: 12", "34", "56"])
    expect(total.locator(".part")).to_have_text(["Data34"])
    expect(order.locator(".text")).to_have_text(['{ "id": 9007199254740993 }'])


def test_right_to_left_text_reads_in_order_and_overrides_are_marked(page, expect, scene):
    first, latin, last = "שלח", "PDF", "ללקוח"
    parts = [f"{first} {latin} {last}", file("photo\u202egpj.exe", "image/jpeg", b"\0")]
    scene.ask_approval(*parts)
    page.goto(scene.console.at(task=scene.play(chunk("answer", *parts), status("COMPLETED"))))

    for shown in [page.locator(".output"), page.locator(".request")]:
        expect(shown.locator("figcaption strong")).to_have_text("photoU+202Egpj.exe")
        assert left_to_right(shown, first, latin, last) == [last, latin, first]
        assert left_to_right(shown, first[0], first[1]) == [first[1], first[0]]
        assert left_to_right(shown, "photo", "gpj", "exe") == ["photo", "gpj", "exe"]
        assert saved(page, shown.get_by_role("button", name="Save"))[0] == "photo_gpj.exe"


def test_markup_stays_text_and_a_refusal_is_cleared(page, expect, scene):
    error = page.locator("#new-task [role=alert]")
    page.goto(scene.console.at())
    page.get_by_label("Context", exact=True).fill("not allowed")
    send_from(page, MARKUP)
    expect(error).to_contain_text("1 to 128 letters")
    page.get_by_label("Context", exact=True).fill("from-console")
    send_from(page, MARKUP)

    expect(page.locator(".output .text")).to_have_text(f"Heard: {MARKUP}")
    expect(page.locator("[data-kind=message] .text")).to_have_text(MARKUP)
    expect(page.locator("[data-field=context]")).to_have_text("from-console")
    expect(error).to_have_text("")
    assert page.locator("body").locator("img, b, script").count() == 0


def test_any_task_can_be_found(page, expect, scene):
    rows, context = page.locator(".task-row code"), str(uuid.uuid4())
    scene.agent.scripts["Fail"] = [status("FAILED", "No.")]
    oldest = scene.stack.send("buyer", "Fail", contextId=context)["id"]
    failed = [scene.stack.send("buyer", "Fail")["id"] for _ in range(52)]
    scene.stack.send("buyer", "Succeed")
    scene.stack.send("partner", "Fail")

    page.goto(scene.console.at())
    page.get_by_label("Filter by peer").select_option("buyer")
    page.get_by_label("Filter by state").select_option("failed")
    expect(rows).to_have_text(failed[:1:-1])
    page.get_by_role("link", name="Older").click()
    page.reload()
    expect(rows).to_have_text([failed[1], failed[0], oldest])
    expect(page.get_by_role("link", name="Older")).to_have_count(0)
    page.get_by_role("link", name="Newest").click()
    expect(rows).to_have_count(50)
    page.get_by_label("Filter by state").select_option("canceled")
    expect(page.get_by_text("No task matches")).to_be_visible()

    look_up(page, str(uuid.uuid4()))
    expect(page.get_by_text("No task or context has this id")).to_be_visible()
    look_up(page, f" {oldest} ")
    expect(page.locator(".task [data-field=id]")).to_have_text(oldest)
    look_up(page, context)
    expect(rows).to_have_text([oldest])


def test_the_tasks_of_a_removed_peer_are_listed(page, expect, scene):
    scene.stack.send("buyer", "Hello")
    task = scene.play(status("WORKING"), peer="partner")
    scene.stack.task("partner", task, "WORKING")
    scene.change(peers={"buyer": {}})
    page.goto(scene.console.at())
    expect(page.locator(".task-row")).to_have_count(2)
    page.get_by_label("Filter by peer").select_option(label="partner (removed)")
    expect(page.locator(".task-row code")).to_have_text([task])
    page.locator(".task-row").click()
    expect(page.get_by_text("The peer partner was removed")).to_be_visible()


def test_polling_keeps_the_focus_and_arrows_move_it(page, expect, scene):
    rows = page.locator(".task-row")
    first = scene.stack.send("buyer", "Hello")["id"]
    page.goto(scene.console.at())
    rows.focus()
    second = scene.stack.send("partner", "Hello")["id"]
    expect(rows).to_have_count(2)
    expect(rows.filter(has_text=first)).to_be_focused()
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    expect(page.locator(".task [data-field=id]")).to_have_text(second)
    expect(page.locator(".task h2")).to_be_focused()


def test_a_message_that_is_too_large_is_refused_as_a_peers_is(page, expect, scene):
    text = "word " * 240_000
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}]}
    refusal = scene.stack.rpc("buyer", "SendMessage", {"message": message})["error"]["message"]
    page.goto(scene.console.at())
    send_from(page, text)
    expect(page.locator("#new-task [role=alert]")).to_contain_text(refusal)
    assert states(scene) == []


def lose_next_reply(page):
    def lose(route):
        request = route.request
        sent = httpx.post(
            request.url, content=request.post_data, headers=request.headers, timeout=120
        )
        sent.raise_for_status()
        route.abort()

    page.route("**/api/send", lose, times=1)


def test_sending_again_after_a_lost_reply_makes_one_task(page, expect, scene):
    scene.agent.scripts["Weather?"] = [status("INPUT_REQUIRED", "Which city?")]
    lost, send = page.get_by_text("makes no second task"), page.get_by_role("button", name="Send")
    page.goto(scene.console.at())
    lose_next_reply(page)
    send_from(page, "Weather?")
    expect(lost).to_be_visible()
    page.reload()
    send.click()
    expect(page.locator(STATE)).to_have_text("input-required")
    assert states(scene) == ["input-required"]

    lose_next_reply(page)
    page.get_by_label("Answer as buyer").fill("Paris")
    send.click()
    expect(lost).to_be_visible()
    expect(page.locator(STATE)).to_have_text("completed")
    send.click()
    expect(page.get_by_label("Continue the conversation")).to_have_value("")
    assert states(scene) == ["completed"]

    send_from(page, "Weather?")
    expect(page.locator(STATE)).to_have_text("input-required")
    assert states(scene) == ["input-required", "completed"]


@pytest.mark.parametrize("line", ["A line of the report.\n", "unbroken🙂", "\n\u202e"])
def test_a_large_message_and_output_are_folded(page, expect, scene, line):
    # With its JSON escapes, the message just fits in a request.
    text = line * (1_000_000 // len(json.dumps(line).strip('"')))
    task = scene.play(chunk("answer", text), status("COMPLETED"), more=[{"text": text}])
    page.goto(scene.console.at(task=task))
    output, body = page.locator(".output"), page.locator(".task > .scroll")
    expect(page.get_by_role("button", name="Show all")).to_have_count(2)
    assert len(body.text_content()) < 10_000
    assert body.evaluate("it => it.scrollHeight") < 3_000
    assert saved(page, output.get_by_role("button", name="Save"))[1].decode() == text

    output.get_by_role("button", name="Show all").click()
    whole = text.replace("\u202e", "U+202E")
    drawn = "whole => document.querySelector('.output .text').textContent === whole"
    page.wait_for_function(drawn, arg=whole, polling=200)
    assert body.evaluate("it => it.scrollHeight") < 3_000


def test_many_parts_are_folded(page, expect, scene):
    task = scene.play(chunk("rows", *[{"data": row} for row in range(2_000)]), status("COMPLETED"))
    page.goto(scene.console.at(task=task))
    expect(page.locator(".output .part")).to_have_count(10)
    page.get_by_role("button", name="Show 100 of 1,990 more").click()
    expect(page.locator(".output .part .text")).to_have_text([str(row) for row in range(110)])


def test_a_long_timeline_shows_its_start_and_its_end(page, expect, scene):
    task = scene.play(status("INPUT_REQUIRED", "And then?"))
    for step in range(12):
        scene.stack.task("buyer", task, "INPUT_REQUIRED")
        scene.agent.scripts[f"Step {step}."] = [status("INPUT_REQUIRED", "And then?")]
        scene.stack.send("buyer", f"Step {step}.", taskId=task)
    page.goto(scene.console.at(task=task))
    timeline = page.locator(".timeline")
    expect(timeline).to_contain_text(re.compile(r"Job 0.*Step 11\.", re.DOTALL))
    expect(timeline).not_to_contain_text("Step 4.")
    timeline.get_by_role("button", name=re.compile(r"Show \d+ more")).click()
    expect(timeline).to_contain_text("Step 4.")


def test_on_a_phone_a_tapped_task_is_in_view(phone, expect, scene):
    first, *_ = [scene.stack.send("buyer", f"Number {n}")["id"] for n in range(20)]
    phone.goto(scene.console.at())
    row = phone.locator(".task-row", has_text=first)
    row.tap()
    expect(phone.locator(".task h2")).to_be_in_viewport()
    expect(phone.get_by_text("Heard: Number 0")).to_be_in_viewport()
    phone.get_by_role("link", name="Back to the tasks").tap()
    expect(row).to_be_in_viewport()
