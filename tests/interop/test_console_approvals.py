"""Deciding approvals in the console, in headless Chromium."""

import base64
import re

import pytest

from harness.console import console
from harness.gateway import answer, gateway
from harness.process import eventually
from harness.scripted_agent import status

pytest_plugins = ["harness.browser", "harness.scene"]
pytestmark = pytest.mark.slow


def button(card, name):
    return card.get_by_role("button", name=name, exact=True)


def after_a_whole_poll(page):
    """The page makes one call at a time, so the second shows that it has drawn the first."""
    for _ in range(2):
        with page.expect_request("**/api/approvals"):
            pass


def told(scene, approval):
    """What the agent heard of the decision."""
    return answer(scene.stack.task("buyer", approval["taskId"], "COMPLETED"))


def test_a_click_decides_the_request_under_the_pointer(page, expect, tmp_path, hermes_server):
    config = {"agents": {"ops": hermes_server.agent()}, "peers": {"buyer": {}}}
    with gateway(tmp_path, config) as stack, console(stack) as started:
        page.goto(started.at())
        folders, tasks, cards = {}, {}, {}
        for name in ["theirs", "clicked", "refused"]:
            folders[name] = hermes_server.removable(f"console_{name}")
            tasks[name] = stack.send("buyer", f"[[tool=rm name=console_{name}]]", wait=False)["id"]
            cards[name] = page.locator(".approval", has_text=f"rm -rf ./scratch_console_{name}")
            expect(cards[name]).to_be_visible()

        approve = button(cards["clicked"], "Approve")
        approve.hover()
        place = approve.bounding_box()
        [first] = [it for it in stack.cli("approvals", "list") if it["taskId"] == tasks["theirs"]]
        stack.cli("approvals", "deny", first["approvalId"])
        expect(cards["theirs"]).to_contain_text("Denied by operator")
        after_a_whole_poll(page)
        assert approve.bounding_box() == place
        assert folders["clicked"].exists()

        page.mouse.down()
        page.mouse.up()
        expect(page.locator(".approval")).to_have_count(1)
        button(cards["refused"], "Deny").click()
        for task in tasks.values():
            stack.task("buyer", task, "COMPLETED")
        assert [name for name, folder in folders.items() if not folder.exists()] == ["clicked"]

        page.locator(".outcome", has_text="console_clicked").get_by_role("link").click()
        expect(page.locator(".timeline")).to_contain_text("approved by operator")


def test_a_card_that_moves_under_the_pointer_ignores_the_next_click(page, expect, scene):
    first, second = scene.ask_approval("Pay A"), scene.ask_approval("Pay B")
    # The page's time passes only when the test says so.
    page.clock.install(time="2030-01-01")
    page.clock.pause_at("2030-01-02")
    page.goto(scene.console.at(view="approvals"))
    cards = page.locator(".approval")
    approve = button(cards.first, "Approve")
    eventually(lambda: page.clock.run_for(100) or approve.is_enabled(), "the button")
    approve.hover()
    place = approve.bounding_box()

    for _ in range(2):
        page.mouse.down()
        page.mouse.up()
        expect(cards).to_have_count(1)
        assert approve.bounding_box() == place
    page.clock.resume()
    button(cards, "Deny").click()
    assert "Approved" in told(scene, first)
    assert "Denied" in told(scene, second)


def test_a_request_shows_every_part_and_every_character(page, expect, scene):
    invoice = bytes(range(256)) * 3 + b"\xff"
    scene.ask_approval(
        "ls \u202etxt.sh\u200b\r\U000e0041\u00a0<b>x</b>",
        {"data": {"amount": 1250, "to": "ACME-7"}},
        {"url": "https://files.example/terms.pdf", "mediaType": "application/pdf"},
        {"raw": base64.b64encode(invoice).decode(), "filename": "invoice.bin"},
    )
    page.goto(scene.console.at())
    expect(page.locator(".request .text")).to_have_text(
        [
            "ls U+202Etxt.shU+200BU+000DU+E0041U+00A0<b>x</b>",
            '{ "amount": 1250, "to": "ACME-7" }',
            "https://files.example/terms.pdf",
        ]
    )
    with page.expect_download() as saving:
        page.get_by_role("button", name="Save invoice.bin").click()
    assert saving.value.path().read_bytes() == invoice


def test_a_folded_request_is_unfolded_before_it_is_approved(page, expect, scene):
    scene.ask_approval("ls" + "\n" * 100 + "rm -rf data")
    page.goto(scene.console.at())
    card = page.locator(".approval")
    expect(card).to_contain_text("ls")
    expect(card).not_to_contain_text("rm -rf data")
    button(card, "Approve").click()
    expect(card).to_contain_text("rm -rf data")
    after_a_whole_poll(page)
    assert len(scene.stack.cli("approvals", "list")) == 1
    button(card, "Approve").click()
    expect(page.locator(".outcome")).to_contain_text("Approved by operator")


def test_a_request_can_be_decided_after_the_agent_refuses_a_cancel(page, expect, scene):
    approval = scene.ask_approval("Pay A")
    scene.agent.refuses_cancels = True
    scene.agent.may_answer_cancels.clear()
    page.goto(scene.console.at(task=approval["taskId"]))
    card, error = page.locator(".approval"), page.locator(".task header [role=alert]")
    expect(card).to_be_visible()
    page.get_by_role("button", name="Cancel task").click()
    expect(card).to_contain_text("Its task is being canceled")
    expect(button(card, "Approve")).to_be_disabled()

    scene.agent.may_answer_cancels.set()
    expect(error).to_be_visible()
    button(card, "Approve").click()
    assert "Approved" in told(scene, approval)
    expect(page.locator(".task header .badge")).to_have_text(["completed"])
    expect(error).to_be_hidden()


def test_a_failed_decision_is_cleared_by_a_later_success(page, expect, scene):
    approval = scene.ask_approval("Pay A")
    page.goto(scene.console.at())
    page.route("**/api/approvals/*", lambda route: route.abort(), times=1)
    card, error = page.locator(".approval"), page.get_by_text("does not answer")
    button(card, "Approve").click()
    expect(error).to_be_visible()
    button(card, "Approve").click()
    expect(page.locator(".outcome")).to_contain_text("Approved by operator")
    expect(error).to_have_count(0)
    assert "Approved" in told(scene, approval)


def test_it_says_what_became_of_a_request_and_by_whom(page, expect, scene):
    scene.change(peers={"buyer": {"mayApprove": ["desk"]}})
    names = ["by peer", "by command", "canceled"]
    by_peer, by_command, canceled = [scene.ask_approval(name) for name in names]
    page.goto(scene.console.at())
    expect(page.locator(".approval")).to_have_count(3)

    decision = {"data": {"approvalId": by_peer["approvalId"], "decision": "approve"}}
    scene.stack.send("buyer", "", parts=[decision], taskId=by_peer["taskId"])
    scene.stack.cli("approvals", "deny", by_command["approvalId"], "--reason", "Too dear")
    scene.stack.cli("tasks", "cancel", canceled["taskId"])
    outcomes = page.locator(".outcome")
    expect(outcomes.filter(has_text="by peer buyer")).to_contain_text("Approved")
    denied = re.compile(r"Denied by operator \S+.*Reason: Too dear")
    expect(outcomes.filter(has_text="by command")).to_contain_text(denied)
    expect(outcomes.filter(has_text="canceled")).to_contain_text("Lapsed")
    expect(page.locator(".approval")).to_have_count(0)


def test_it_says_that_a_request_expired(page, expect, scene):
    scene.change(agents={"desk": scene.agent.agent(approvalTimeoutMs=1_000)})
    task = scene.play(status("AUTH_REQUIRED", "Pay A"))
    scene.stack.task("buyer", task, "COMPLETED")
    # It expired too soon to be seen, so the page is given the list as it was a second earlier.
    earlier = {"waiting": scene.stack.cli("tasks", "show", task)["approvals"], "elsewhere": {}}
    page.route("**/api/approvals", lambda route: route.fulfill(json=earlier), times=1)
    page.goto(scene.console.at())
    expect(page.locator(".outcome")).to_contain_text("Expired: denied by the deadline")
    expect(page.locator(".approval")).to_have_count(0)


def test_it_mentions_a_request_in_another_tenant(page, expect, scene):
    scene.ask_approval("Pay A")
    file = scene.stack.folder / "gateway.json5"
    scene.stack.cli("--tenant", "other", "apply", str(file), "--yes")
    with console(scene.stack, "--tenant", "other") as other:
        page.goto(other.at())
        expect(page.get_by_text("Tenant default has 1 request waiting")).to_be_visible()


def test_on_a_phone_a_decided_request_makes_way(phone, expect, scene):
    first, second = scene.ask_approval("Pay A\n" * 14), scene.ask_approval("Pay B")
    phone.goto(scene.console.at())
    phone.get_by_role("link", name="Approvals 2").tap()
    cards = phone.locator(".approval")
    button(cards.filter(has_text="Pay A"), "Approve").tap()
    expect(cards).to_have_count(1)
    expect(cards).to_be_in_viewport(ratio=1)
    cards.get_by_label("Reason").fill("Not this month")
    button(cards, "Deny").tap()
    expect(phone.get_by_text("Nothing is waiting")).to_be_in_viewport()
    expect(phone.locator(".outcome").first).to_contain_text("Reason: Not this month")
    assert "Approved" in told(scene, first)
    assert "Denied" in told(scene, second)


def test_the_keyboard_reaches_the_first_approval_before_the_tasks(page, expect, scene):
    for _ in range(50):
        scene.stack.send("buyer", "Hello")
    approval = scene.ask_approval("Pay A")
    scene.ask_approval("Pay B")
    page.goto(scene.console.at())
    expect(page.locator(".task-row")).to_have_count(50)
    card = page.locator(".approval", has_text="Pay A")
    expect(card).to_be_visible()

    for _ in range(6):
        page.keyboard.press("Tab")
    expect(card.get_by_role("link", name="Show task")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    expect(button(card, "Approve")).to_be_enabled()
    page.keyboard.press("Enter")
    assert "Approved" in told(scene, approval)
    expect(page.locator(".approval", has_text="Pay B")).to_be_focused()
