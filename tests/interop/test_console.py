"""The console's door, and what its page does as a whole: addresses, staleness and polling."""

import json
import re
import signal
import uuid
from collections import Counter
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx
import pytest

from harness.console import console
from harness.gateway import Gateway
from harness.process import BIN, ROOT, eventually, free_port, is_listening, running
from harness.scripted_agent import status

pytest_plugins = ["harness.browser", "harness.scene"]


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def test_only_its_own_page_with_the_secret_may_act(scene):
    stack, url, secret = scene.stack, scene.console.url, scene.console.secret

    def send(headers):
        task = {"peer": "buyer", "text": "Hello", "messageId": str(uuid.uuid4())}
        return httpx.post(f"{url}api/send", json=task, headers=headers, timeout=120)

    assert url.startswith("http://127.0.0.1:")
    for headers, code in [
        ({}, 401),
        (bearer("0" * len(secret)), 401),
        (bearer(stack.tokens["buyer"]), 401),
        (bearer(secret) | {"Host": "rebound.example"}, 403),
        (bearer(secret) | {"Origin": "https://other.example"}, 403),
        (bearer(secret) | {"Origin": "http://127.0.0.1:1"}, 403),
        (bearer(secret) | {"Origin": "null"}, 403),
    ]:
        refused = send(headers)
        assert (refused.status_code, list(refused.json())) == (code, ["error"]), headers
    for path in ["overview", "tasks", "approvals", "usage", "audit"]:
        assert httpx.get(f"{url}api/{path}").status_code == 401

    sent = send(bearer(secret) | {"Origin": url.rstrip("/")}).json()["id"]
    stack.task("buyer", sent, "COMPLETED")
    assert [task["id"] for task in stack.cli("tasks", "list")] == [sent]


def test_every_file_of_the_page_is_served_and_holds_no_secret(scene):
    url, secret = scene.console.url, scene.console.secret
    for file in (ROOT / "infra/cli/src/console/page").iterdir():
        served = httpx.get(url + file.name.removesuffix("index.html")).raise_for_status()
        assert secret not in served.text
        assert "default-src 'self'" in served.headers["Content-Security-Policy"]
        assert "frame-ancestors 'none'" in served.headers["Content-Security-Policy"]
    assert httpx.get(url, headers={"Host": "rebound.example"}).status_code == 403
    with console(scene.stack) as second:
        assert httpx.get(f"{second.url}api/overview", headers=bearer(secret)).status_code == 401


@pytest.mark.slow
def test_an_address_without_the_secret_waits_for_it(page, expect, scene):
    task = scene.stack.send("buyer", "Hello")["id"]
    page.goto(f"{scene.console.url}?task={task}")
    expect(page.get_by_text("does not have the console's secret")).to_be_visible()

    other = page.context.new_page()
    other.goto(scene.console.at())
    expect(other.locator(".task-row")).to_have_count(1)
    assert other.url == scene.console.url
    expect(page.locator(".output")).to_contain_text("Heard: Hello")


@pytest.mark.slow
def test_a_reload_or_a_second_tab_shows_the_same(page, expect, scene):
    scene.stack.send("buyer", "Not this one")
    task = scene.stack.send("partner", "This one")["id"]
    page.goto(scene.console.at())
    page.get_by_label("As peer").select_option("partner")
    page.get_by_label("Message").fill("A new task, half written")
    page.get_by_label("Filter by peer").select_option("partner")
    page.get_by_label("Filter by state").select_option("completed")
    page.locator(".task-row", has_text=task).click()
    page.get_by_label("Continue the conversation").fill("A reply, half written")
    assert scene.console.secret not in page.url

    other = page.context.new_page()
    other.goto(page.url)
    page.reload()
    for tab in [page, other]:
        expect(tab.locator(".output")).to_contain_text("Heard: This one")
        expect(tab.locator(".task-row code")).to_have_text([task])
        expect(tab.get_by_label("Filter by peer")).to_have_value("partner")
        expect(tab.get_by_label("Filter by state")).to_have_value("completed")
    expect(page.get_by_label("Continue the conversation")).to_have_value("A reply, half written")
    page.go_back()
    expect(page.get_by_label("Message")).to_have_value("A new task, half written")
    expect(page.get_by_label("As peer")).to_have_value("partner")


class Dev(Gateway):
    def command(self, *arguments):
        return [BIN / "a2a-gateway", "--data-dir", self.folder / "data", *arguments], {}

    @contextmanager
    def run(self):
        port, config = urlsplit(self.url).port, self.folder / "dev.json5"
        settings = {"agents": {"echo": {"backend": "echo"}}, "peers": {"buyer": {}}}
        config.write_text(json.dumps(settings))
        line, _ = self.command("dev", "--port", str(port), "--config", str(config))
        with running(line, self.folder / "dev.log") as process:
            eventually(lambda: is_listening(port), "dev")
            # It listens before it has stored the config, and answers only after.
            httpx.get(self.url, timeout=120)
            self.tokens["buyer"] = self.cli("peer", "token", "buyer")["token"]
            yield process


@pytest.mark.slow
def test_it_says_when_it_is_stale_and_recovers(page, expect, tmp_path):
    dev = Dev(f"http://127.0.0.1:{free_port()}/", "", "", tmp_path)
    notice, calm = page.locator("#stale"), page.get_by_text("Nothing is waiting")

    def is_stale():
        expect(notice).to_contain_text(re.compile(r"stale since .*\d\d:\d\d:\d\d"))
        expect(calm).to_be_hidden()
        expect(page.get_by_text("What is waiting now is not known")).to_be_visible()

    def is_live():
        task = dev.send("buyer", "Hello")["id"]
        expect(page.locator(".task-row", has_text=task)).to_be_visible()
        expect(notice).to_be_hidden()
        expect(calm).to_be_visible()

    with dev.run() as first, console(dev) as started:
        page.goto(started.at())
        is_live()
        first.send_signal(signal.SIGSTOP)
        is_stale()
        first.send_signal(signal.SIGCONT)
        is_live()

        first.terminate()
        first.wait()
        is_stale()
        with dev.run():
            is_live()
            started.process.send_signal(signal.SIGSTOP)
            is_stale()
            expect(notice).to_contain_text("The console has not answered")
            started.process.send_signal(signal.SIGCONT)
            is_live()
            started.process.kill()
            is_stale()
            expect(notice).to_contain_text("Is “a2a-gateway console” still running?")


# Counts calls as they are made, and lets the test hide the tab, which headless Chromium never does.
WATCH = """{
  const fetchIt = fetch;
  globalThis.calls = [];
  globalThis.fetch = (url, options) => (calls.push(url), fetchIt(url, options));
  globalThis.hide = (value) => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
  };
}"""


@pytest.mark.slow
def test_it_reads_only_what_is_in_view(page, expect, scene):
    def calls():
        made = page.evaluate("calls.splice(0)")
        return Counter(urlsplit(url).path.removeprefix("/api/") for url in made)

    task = scene.play(status("WORKING"))
    page.clock.install()
    page.add_init_script(WATCH)
    page.goto(scene.console.at(task=task))
    expect(page.locator(".task header .badge")).to_have_text("working")
    expect(page.locator("#target")).to_contain_text("default")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    expect(page.locator(".task-row")).to_have_count(1)

    page.evaluate("hide(true), calls.splice(0)")
    page.clock.run_for("10:00")
    assert calls() == {}
    page.evaluate("hide(false)")
    expect(page.locator("#stale")).to_be_hidden()
    page.wait_for_function("() => new Set(calls.map((url) => url.split('?')[0])).size === 4")
    assert set(calls()) == {"overview", "tasks", "approvals", f"tasks/{task}"}

    page.get_by_role("link", name="Audit").click()
    expect(page.locator(".record").first).to_be_visible()
    calls()
    page.clock.run_for("10:00")
    assert "approvals" in (made := set(calls()))
    assert made <= {"approvals", "overview"}


@pytest.mark.slow
def test_a_revoked_peer_and_a_disabled_tenant_are_marked(page, expect, scene):
    states, banner = page.locator("#peers .badge"), page.get_by_text("This tenant is disabled")
    task = scene.stack.send("partner", "Hello")["id"]
    page.goto(scene.console.at(view="tenant"))
    expect(states).to_have_text(["active", "active"])
    expect(banner).to_be_hidden()

    scene.stack.cli("peer", "revoke", "partner")
    page.get_by_role("link", name="Tenant").click()
    expect(states).to_have_text(["active", "revoked"])
    scene.change(enabled=False)
    page.goto(scene.console.at(task=task))
    expect(banner).to_be_visible()
    expect(page.get_by_text("The peer partner is revoked")).to_be_visible()
    page.get_by_role("link", name="Tenant").click()
    expect(states).to_have_text(["tenant disabled", "revoked"])


@pytest.mark.slow
def test_every_view_fits_a_phone(phone, expect, scene):
    task = scene.ask_approval("Run " + "x" * 500, {"url": "https://files.example/" + "y" * 500})
    scene.stack.send("partner", "Hello")
    for place, last_drawn in [
        ({}, ".task-row"),
        ({"task": task["taskId"]}, ".event"),
        ({"task": "new"}, "#new-task textarea"),
        ({"view": "approvals"}, ".approval"),
        ({"view": "usage"}, ".chart"),
        ({"view": "audit"}, ".record"),
        ({"view": "tenant"}, "#peers .badge"),
    ]:
        phone.goto(scene.console.at(**place))
        expect(phone.locator(last_drawn).first).to_be_visible()
        widths = "all => Math.max(...all.map((it) => it.scrollWidth - it.clientWidth))"
        assert phone.locator("html, .panel").evaluate_all(widths) == 0, place
        assert phone.evaluate("innerWidth") == 360, place
