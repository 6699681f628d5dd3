"""Usage and the audit in the console, in headless Chromium."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from harness.scripted_agent import status

pytest_plugins = ["harness.browser", "harness.scene"]
pytestmark = pytest.mark.slow


def column(page, heading):
    return page.locator(f'#usage-table [data-heading="{heading}"]')


def test_usage_counts_tasks_and_never_shows_unknown_tokens_as_zero(page, expect, scene, model):
    scene.change(
        agents=scene.config["agents"]
        | {"llm": {"backend": "openai", "url": model.url, "model": "m"}},
        defaultAgent="desk",
        bindings=[{"peer": "partner", "agent": "llm"}],
    )
    scene.stack.send("buyer", "Hello")
    scene.stack.task("buyer", scene.play(status("FAILED", "No.")), "FAILED")
    for _ in range(3):
        scene.stack.send("partner", "Hello")

    page.goto(scene.console.at(view="usage"))
    page.get_by_label("Table by").select_option("Agent")
    expect(column(page, "Agent")).to_have_text(["llm", "desk"])
    expect(column(page, "Completed")).to_have_text(["3", "1"])
    expect(column(page, "Failed")).to_have_text(["0", "1"])
    expect(column(page, "Tokens")).to_have_text(["45", "unknown"])
    expect(page.locator("#usage-totals")).to_contain_text("at least 45")

    page.locator("#usage").get_by_label("Peer").first.select_option("buyer")
    page.reload()
    expect(column(page, "Agent")).to_have_text(["desk"])
    expect(page.locator("#usage-totals dd").last).to_have_text("unknown")


def test_the_chart_has_a_bar_for_each_day_to_scale(page, expect, scene):
    """The rows are staged, since a test cannot wait for days to pass."""

    def row(day, completed, failed, tokens, unknown):
        counts = {"tasks": completed + failed, "completed": completed, "failed": failed}
        rest = {"peer": "buyer", "agent": "desk", "canceled": 0, "rejected": 0, "runSeconds": 1.0}
        reported = {"inputTokens": tokens, "outputTokens": tokens and 0, "totalTokens": tokens}
        return {"day": day, "tasksWithUnknownTokens": unknown} | counts | rest | reported

    def heights(kind):
        bars = page.locator(f".chart {kind}")
        return bars.evaluate_all("bars => bars.map((bar) => bar.getBBox().height)")

    rows = [
        row("2026-03-01", 10, 5, 300, 0),
        row("2026-03-03", 20, 0, None, 20),
        row("2026-03-04", 5, 0, 100, 1),
    ]
    page.route("**/api/usage?*", lambda route: route.fulfill(json=rows))
    page.goto(scene.console.at(view="usage", since="2026-03-01", until="2026-03-04"))
    titles = page.locator(".chart title")
    expect(titles).to_have_text(
        ["2026-03-01: 10 completed, 5 failed", "2026-03-02: no tasks"]
        + ["2026-03-03: 20 completed", "2026-03-04: 5 completed"]
    )
    [five] = heights("[data-tone=failed]")
    assert five > 0
    assert heights("[data-tone=completed]") == pytest.approx([2 * five, 4 * five, five])

    page.get_by_label("Chart of").select_option("Tokens")
    expect(titles).to_contain_text([": 300", ": no tasks", ": unknown", ": at least 100"])
    assert len(heights("[data-tone=reported]")) == len(heights(".unknown")) == 2


def test_the_audit_says_who_did_what(page, expect, scene):
    approval = scene.ask_approval("Pay \u202e0521")
    scene.stack.cli("approvals", "deny", approval["approvalId"], "--reason", "Too dear")
    scene.stack.cli("peer", "rotate", "partner")
    page.goto(scene.console.at(view="audit"))
    audit, records = page.locator("#audit"), page.locator(".record")
    expect(records.locator(".badge")).to_contain_text(["rotated", "denied", "applied"])

    audit.get_by_label("Kind").select_option("approval")
    page.reload()
    decided = re.compile(r"denied\s*by operator \S+.*Pay U\+202E0521.*Reason: Too dear")
    expect(records).to_have_text([decided])
    records.get_by_role("link", name=approval["taskId"]).click()
    expect(page.locator(".timeline")).to_contain_text("denied by operator")

    page.get_by_role("link", name="Audit").click()
    expect(records).to_have_count(1)
    audit.get_by_label("From").fill(f"{datetime.now(UTC) + timedelta(days=2):%F}")
    expect(page.get_by_text("No record matches")).to_be_visible()


def test_the_audit_has_pages(page, expect, scene):
    for _ in range(3):
        scene.stack.cli("peer", "revoke", "partner")
        scene.stack.cli("peer", "rotate", "partner")
    actions = page.locator(".record .badge")
    # Short pages spare the test a hundred commands.
    page.route("**/api/audit*", lambda route: route.continue_(url=f"{route.request.url}&limit=3"))
    page.goto(scene.console.at(view="audit", kind="token"))
    expect(actions).to_have_text(["rotated", "revoked", "rotated"])
    page.get_by_role("link", name="Older").click()
    page.reload()
    expect(actions).to_have_text(["revoked", "rotated", "revoked"])
    page.get_by_role("link", name="Newest").click()
    expect(actions).to_have_text(["rotated", "revoked", "rotated"])
