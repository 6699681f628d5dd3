"""The operator's console: its door without a browser, and its page in headless Chromium."""

import base64
import json
import shutil
import site
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from harness.gateway import answer, gateway
from harness.hermes import hermes
from harness.process import BIN, TOOLS, eventually, running, serving
from harness.scripted_model import scripted_model

ECHO = {"agents": {"echo": {"backend": "echo"}}, "peers": {"buyer": {}, "partner": {}}}
MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b><script>document.title=1</script>'
QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 120_000
INVOICE = bytes(range(256)) * 3 + b"\xff"
PAYMENT = [
    {"text": "Approve payment?"},
    {"data": {"amount": 1250, "to": "ACME-7"}},
    {"url": "https://files.example/terms.pdf", "mediaType": "application/pdf"},
    {
        "raw": base64.b64encode(INVOICE).decode(),
        "filename": "invoice.bin",
        "mediaType": "application/octet-stream",
    },
]


@contextmanager
def console(stack):
    """Yields the address that the command prints."""
    log = stack.folder / "console.log"
    command = [BIN / "a2a-gateway", "--stack", stack.stack, "console"]
    with running(command, log, {"AWS_ENDPOINT_URL": stack.aws}):
        yield eventually(lambda: log.read_text().rpartition("\n")[0], "the console").splitlines()[0]


@pytest.fixture
def echo(tmp_path):
    with gateway(tmp_path, ECHO) as stack, console(stack) as address:
        yield stack, address


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def test_only_its_own_page_with_the_secret_may_act(echo):
    stack, address = echo
    url, secret = address.split("#")

    def send(headers):
        task = {"peer": "buyer", "text": "Hello"}
        return httpx.post(f"{url}api/send", json=task, headers=headers, timeout=120)

    assert url.startswith("http://127.0.0.1:")
    for headers, status in [
        ({}, 401),
        (bearer("0" * len(secret)), 401),
        (bearer(stack.tokens["buyer"]), 401),
        (bearer(secret) | {"Host": "rebound.example"}, 403),
        (bearer(secret) | {"Origin": "https://other.example"}, 403),
        (bearer(secret) | {"Origin": "http://127.0.0.1:1"}, 403),
        (bearer(secret) | {"Origin": "null"}, 403),
    ]:
        refused = send(headers)
        assert (refused.status_code, list(refused.json())) == (status, ["error"]), headers
    for path in ["overview", "tasks", "approvals"]:
        assert httpx.get(f"{url}api/{path}").status_code == 401

    sent = send(bearer(secret) | {"Origin": url.rstrip("/")}).json()["id"]
    stack.task("buyer", sent, "COMPLETED")
    assert [task["id"] for task in stack.cli("tasks", "list")] == [sent]


def test_the_page_holds_no_secret_and_each_launch_has_its_own(echo):
    stack, address = echo
    url, secret = address.split("#")
    for path in ["", "app.js", "style.css"]:
        served = httpx.get(url + path).raise_for_status()
        assert secret not in served.text
        assert "default-src 'self'" in served.headers["Content-Security-Policy"]
        assert "frame-ancestors 'none'" in served.headers["Content-Security-Policy"]
    assert httpx.get(url, headers={"Host": "rebound.example"}).status_code == 403
    with console(stack) as second:
        overview = second.split("#")[0] + "api/overview"
        assert httpx.get(overview, headers=bearer(secret)).status_code == 401


@pytest.fixture(scope="module")
def playwright():
    """Playwright is large, so it is a tool of its own that the quick tests do without."""
    installed = list(TOOLS.glob("browser/lib/python*/site-packages"))
    assert installed, "run tests/interop/install.sh browser"
    site.addsitedir(str(installed[0]))
    from playwright import sync_api

    sync_api.expect.set_options(timeout=PATIENCE_MS)
    return sync_api


@pytest.fixture
def expect(playwright):
    return playwright.expect


@pytest.fixture
def page(playwright):
    chromium = shutil.which("chromium")
    assert chromium, "install Chromium and put it on PATH as `chromium`"
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM)
        tab = browser.new_page(viewport={"width": 1400, "height": 900})
        tab.set_default_timeout(PATIENCE_MS)
        errors = []
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
        browser.close()
    assert errors == []


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hermes")
    with scripted_model(folder) as model, hermes(folder, model.url) as server:
        yield server, model


@pytest.fixture
def real(tmp_path, agent):
    config = {"agents": {"ops": agent[0].agent()}, "peers": {"buyer": {}}}
    with gateway(tmp_path, config) as stack, console(stack) as address:
        yield stack, address


def send_from(page, text):
    page.get_by_label("As peer").select_option("buyer")
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def after_a_whole_poll(page, path):
    """The page makes one call at a time, so the second shows that it has drawn the first."""
    for _ in range(2):
        with page.expect_request(f"**/api/{path}*"):
            pass


@pytest.mark.slow
def test_a_click_decides_the_request_that_was_under_the_pointer(page, expect, real, agent):
    stack, address = real
    page.goto(address)
    folders, tasks, cards = {}, {}, {}
    for name in ["elsewhere", "approved", "denied"]:
        folders[name] = agent[0].removable(name)
        tasks[name] = stack.send("buyer", f"[[tool=rm name={name}]]", wait=False)["id"]
        cards[name] = page.locator(".approval", has_text=f"rm -rf ./scratch_{name}")
        expect(cards[name]).to_be_visible()

    approve = cards["approved"].get_by_role("button", name="Approve")
    approve.hover()
    place = approve.bounding_box()
    [first] = [it for it in stack.cli("approvals", "list") if it["taskId"] == tasks["elsewhere"]]
    stack.cli("approvals", "deny", first["approvalId"])
    expect(cards["elsewhere"]).to_contain_text("No longer waiting")
    after_a_whole_poll(page, "approvals")
    assert approve.bounding_box() == place
    assert folders["approved"].exists()

    page.mouse.down()
    page.mouse.up()
    stack.task("buyer", tasks["approved"], "COMPLETED")
    cards["denied"].get_by_role("button", name="Deny").click()
    for task in tasks.values():
        stack.task("buyer", task, "COMPLETED")
    assert [name for name, folder in folders.items() if not folder.exists()] == ["approved"]

    cards["approved"].get_by_role("button", name="Show task").click()
    expect(page.locator(".timeline")).to_contain_text("approved by operator")
    page.get_by_role("heading", name="Tasks").click()
    expect(page.locator(".approval")).to_have_count(0)


@pytest.mark.slow
def test_output_arrives_live_and_a_task_can_be_canceled(page, expect, real, agent):
    stack, address = real
    output, state = page.locator(".output"), page.locator("#detail .badge")
    page.goto(address)
    send_from(page, "[[hold=live]]")
    expect(output).to_have_text("t0")
    expect(state).to_have_text("working")
    output.locator("pre").select_text()
    agent[1].release("live")
    expect(state).to_have_text("completed")
    expect(output).to_have_text("t0 t1 t2")
    assert page.evaluate("getSelection().toString()").startswith("t0")

    send_from(page, "[[tokens=600 delay=0.2]]")
    expect(state).to_have_text("working")
    expect(output).to_contain_text("t1")
    page.get_by_role("button", name="Cancel task").click()
    expect(state).to_have_text("canceled")
    assert [task["state"] for task in stack.cli("tasks", "list")] == ["canceled", "completed"]


@pytest.mark.slow
def test_a_failed_task_shows_the_agents_own_words(page, expect, real):
    page.goto(real[1])
    send_from(page, "[[fail=400]]")
    expect(page.locator("#detail .badge")).to_have_text("failed")
    expect(page.locator(".timeline").get_by_text("scripted failure 400")).to_be_visible()


class Payer(BaseHTTPRequestHandler):
    """An A2A agent whose task waits for leave to make the `PAYMENT`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {"messageId": "m", "role": "ROLE_AGENT", "parts": PAYMENT}
        status = {"state": "TASK_STATE_INPUT_REQUIRED", "message": message}
        task = {"id": "t", "contextId": "c", "status": status}
        result = task if request["method"] == "GetTask" else {"task": task}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(
            json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode()
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def payer():
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Payer)) as server:
        yield {"backend": "a2a", "url": f"http://127.0.0.1:{server.server_port}/"}


@pytest.mark.slow
def test_an_approval_shows_every_part_and_saves_its_file(page, expect, tmp_path, payer):
    config = {"agents": {"payer": payer}, "peers": {"buyer": {}}}
    with gateway(tmp_path, config) as stack, console(stack) as address:
        stack.send("buyer", "Pay the invoice", wait=False)
        page.goto(address)
        request = page.locator(".approval pre")
        expect(request).to_be_visible()
        for shown in [
            "Approve payment?",
            "amount",
            "1250",
            "ACME-7",
            PAYMENT[2]["url"],
            "invoice.bin",
        ]:
            assert shown in request.inner_text()

        with page.expect_download() as saving:
            page.locator(".approval").get_by_role("link", name="Save invoice.bin").click()
        assert saving.value.suggested_filename == "invoice.bin"
        assert saving.value.path().read_bytes() == INVOICE


@pytest.mark.slow
def test_the_send_box_works_and_markup_stays_text(page, expect, echo):
    stack, address = echo
    page.goto(address)
    page.get_by_label("Context").fill("not allowed")
    send_from(page, MARKUP)
    expect(page.locator("#send-error")).to_contain_text("context")
    page.get_by_label("Context").fill("from-console")
    send_from(page, MARKUP)

    expect(page.locator(".output")).to_have_text(MARKUP)
    expect(page.locator("[data-kind=message] p")).to_have_text(MARKUP)
    assert page.locator("body").locator("img, b, script").count() == 0
    task = stack.task("buyer", page.locator("#detail [data-field=id]").inner_text(), "COMPLETED")
    assert (task["contextId"], answer(task)) == ("from-console", MARKUP)


@pytest.mark.slow
def test_a_request_shows_its_invisible_characters(page, expect, echo):
    """The request is staged, since an agent would clean these characters up or refuse them."""
    request = f"ls \u202etxt.sh\u200b\r\U000e0041 {MARKUP}"
    staged = {"approvalId": "a", "peer": "buyer", "agent": "echo", "request": request}
    staged |= {"parts": [{"text": request}], "deadline": "2030-01-01T00:00:00Z"}
    page.route("**/api/approvals", lambda route: route.fulfill(json=[staged]))
    page.goto(echo[1])
    shown = f"ls U+202Etxt.shU+200BU+000DU+E0041 {MARKUP}"
    expect(page.locator(".approval pre")).to_have_text(shown)


@pytest.mark.slow
def test_filters_narrow_the_list_and_polling_keeps_the_focus(page, expect, echo):
    stack, address = echo
    rows = page.locator(".task-row")
    first = stack.send("buyer", "Hello")["id"]
    page.goto(address)
    rows.focus()
    stack.send("partner", "Hello")
    rejected = stack.send("partner", "/status")["id"]
    expect(rows).to_have_count(3)
    expect(rows.filter(has_text=first)).to_be_focused()

    page.get_by_label("Filter by peer").select_option("partner")
    expect(rows).to_have_count(2)
    page.get_by_label("Filter by state").select_option("rejected")
    expect(rows.locator("code")).to_have_text([rejected])
    page.get_by_label("Filter by peer").select_option("buyer")
    expect(page.get_by_text("No task matches")).to_be_visible()


@pytest.mark.slow
def test_the_secret_leaves_the_address_bar_and_survives_a_reload(page, expect, echo):
    address = echo[1]
    url = address.split("#")[0]
    page.goto(url)
    expect(page.get_by_text("does not have the console's secret")).to_be_visible()
    page.goto(address)
    expect(page.locator("#peers")).to_contain_text("partner")
    assert page.url == url
    page.reload()
    expect(page.locator("#agents")).to_contain_text("echo")
