"""Approvers decide by their links, in headless Chromium as a phone with JavaScript off."""

import base64
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import boto3
import httpx
import pytest

from harness.chat import chat_server
from harness.gateway import answer
from harness.hosts import HOSTS, Dev, hosted_on
from harness.process import eventually, serving
from harness.scripted_agent import scripted_agent, status
from harness.scripted_model import tokens_of
from harness.serve import SelfHosted

pytest_plugins = ["harness.browser"]
pytestmark = pytest.mark.slow

WIDTH = 360
PHONE = {"viewport": {"width": WIDTH, "height": 740}, "is_mobile": True, "has_touch": True}
APPROVERS = ["ada", "ben"]
REASON = "Those are the backups & we need 100% of them"
LONG_NAME = "a_folder_with_a_name_that_is_much_wider_than_a_phone_" * 3 + "end"

MARKUP = (
    '</pre><h1>Approved</h1><img src="/pixel"><a href="/elsewhere">here</a>'
    '<form><button name="decision" value="approve">Deny</button></form> &amp; <!--'
)
MENTIONS = "<!channel> <@U024BE7LH> @here <http://127.0.0.1:9/|Open the request>"
HEBREW = "אשר תשלום ל Acme היום"
ORDER = {"payee": "<b>Acme</b>", "cents": 12345678901234567890, "lines": [{"sku": "x" * 90}]}
PICTURE = bytes(range(256)) * 40
SHEET = b"item,count\n<i>bolt</i>,7\n"


def file(name, media_type, content):
    return {"filename": name, "mediaType": media_type, "raw": base64.b64encode(content).decode()}


ODD_REQUEST = [
    MARKUP,
    MENTIONS,
    "Pay \u202e0521 euros",
    HEBREW,
    {"data": ORDER},
    file("scan.png", "image/png", PICTURE),
    file("<b>order\u202e.html", "text/html", SHEET),
    {"url": "http://127.0.0.1:9/terms.pdf", "filename": "terms.pdf"},
]


@pytest.fixture(scope="module")
def chat():
    with chat_server() as started:
        yield started


@pytest.fixture(scope="module")
def config(hermes_server, chat):
    with scripted_agent() as clerk:
        clerk.scripts["odd"] = [status("INPUT_REQUIRED", *ODD_REQUEST)]
        clerk.scripts["pay"] = [status("INPUT_REQUIRED", "Pay 1250 euros?")]
        yield {
            "agents": {"ops": hermes_server.agent(), "clerk": clerk.agent()},
            "peers": {"guest": {}, "buyer": {}},
            "defaultAgent": "ops",
            "bindings": [{"peer": "buyer", "agent": "clerk"}],
            "approvers": {name: chat.approver(name, "ops", "clerk") for name in APPROVERS},
        }


@pytest.fixture(scope="module", params=HOSTS)
def host(request):
    return request.param


@pytest.fixture(scope="module")
def gw(host, tmp_path_factory, config, database_server):
    with hosted_on(host, tmp_path_factory.mktemp(host), config, database_server) as started:
        yield started


@pytest.fixture
def opened(new_page):
    """Opens an address on a phone of its own."""

    def open_at(address):
        page = new_page(**PHONE, java_script_enabled=False)
        page.goto(address)
        return page

    return open_at


def ask_to_remove(gw, hermes_server, name):
    folder = hermes_server.removable(name)
    return gw.send("guest", f"[[tool=rm name={name}]]", wait=False), folder


def press(page, name, **options):
    page.get_by_role("button", name=name, exact=True).tap(**options)


def heading(page):
    return page.get_by_role("heading", level=1)


def decisions(gw, task):
    """Those of the task in the audit."""
    records = gw.cli("audit", "--kind", "approval")
    return [(it["action"], it["by"]) for it in records if it["taskId"] == task["id"]]


def assert_fits(page):
    widths = "[innerWidth, document.documentElement.scrollWidth]"
    assert page.evaluate(widths) == [WIDTH, WIDTH]
    # A box hides what overflows it, so an approver would not know of the rest.
    is_cut = "it => it.scrollWidth > it.clientWidth || it.scrollHeight > it.clientHeight"
    assert [it.inner_text() for it in page.locator("pre").all() if it.evaluate(is_cut)] == []


def delete_what_expires(gw, postgres, days):
    """Does now what the store's own expiry will have done after that many days."""
    then = int(time.time()) + days * 86_400
    if isinstance(gw, SelfHosted):
        database = gw.variables["A2A_GATEWAY_DATABASE"].rpartition("/")[2]
        postgres.sql(f"DELETE FROM a2a_gateway.items WHERE expires < {then * 1000}", database)
        return
    access = {"endpoint": gw.aws, "key": "test"}
    if isinstance(gw, Dev):
        access = json.loads((gw.folder / "data/access.json").read_text())
    session = boto3.Session(access["key"], "test", region_name="us-east-1")
    table = session.resource("dynamodb", endpoint_url=access["endpoint"]).Table(gw.stack)
    for item in table.scan()["Items"]:
        if item.get("ttl", then) < then:
            table.delete_item(Key={"pk": item["pk"], "sk": item["sk"]})


def test_hermes_commands_are_decided_by_link_and_the_audit_outlives_their_tasks(
    host, tmp_path, config, database_server, hermes_server, chat, opened, expect
):
    with hosted_on(host, tmp_path, config, database_server) as gw:
        first, gone = ask_to_remove(gw, hermes_server, f"{host}_{LONG_NAME}")
        page = opened(chat.link("ada", first))
        expect(page.locator("pre")).to_have_text([f"rm -rf ./{gone.name}", "(recursive delete)"])
        assert_fits(page)
        page.reload()
        assert (gone.exists(), decisions(gw, first)) == (True, [])
        press(page, "Approve")
        expect(heading(page)).to_have_text("Approved")
        gw.task("guest", first["id"], "COMPLETED")
        assert not gone.exists()

        second, kept = ask_to_remove(gw, hermes_server, f"{host}_kept")
        page = opened(chat.link("ben", second))
        page.get_by_label("Reason").fill(REASON)
        press(page, "Deny")
        expect(heading(page)).to_have_text("Denied")
        assert "BLOCKED" in answer(gw.task("guest", second["id"], "COMPLETED"))
        assert kept.exists()

        delete_what_expires(gw, database_server, days=399)

        for task in (first, second):
            assert gw.rpc("guest", "GetTask", {"id": task["id"]})["error"]["code"] == -32001
            expect(heading(opened(chat.link("ada", task)))).to_have_text("This link is not valid")
        denied, approved = gw.cli("audit", "--kind", "approval")
        assert decisions(gw, first) == [("approved", "approver ada")]
        assert decisions(gw, second) == [("denied", "approver ben")]
        assert (approved["peers"], approved["agents"]) == (["guest"], ["ops"])
        assert (approved.get("reason"), denied["reason"]) == (None, REASON)
        assert f"rm -rf ./{gone.name}" in approved["request"]
        assert f"rm -rf ./{kept.name}" in denied["request"]
        (used,) = gw.cli("usage", "--by", "agent")
        assert (used["completed"], used["totalTokens"]) == (2, tokens_of(4)["total"])

        delete_what_expires(gw, database_server, days=401)

        assert gw.cli("audit") == []


def test_two_who_press_at_once_make_one_decision_and_the_other_is_told_whose(
    gw, host, hermes_server, chat, opened, expect
):
    task, folder = ask_to_remove(gw, hermes_server, f"{host}_contested")
    pages, posts = {name: opened(chat.link(name, task)) for name in APPROVERS}, []
    for page, button in zip(pages.values(), ["Approve", "Deny"], strict=True):
        page.route("**/*", lambda route: posts.append(route))
        with page.expect_request(page.url):
            press(page, button, no_wait_after=True)
    # Playwright calls a handler only during one of its own calls.
    eventually(lambda: page.wait_for_timeout(1) or len(posts) == 2, "both forms")
    for post in posts:
        post.continue_()

    gw.task("guest", task["id"], "COMPLETED")
    ((outcome, by),) = decisions(gw, task)
    assert (outcome, by, folder.exists()) in [
        ("approved", "approver ada", False),
        ("denied", "approver ben", True),
    ]
    expect(heading(pages.pop(by.removeprefix("approver ")))).to_have_text(outcome.title())
    (other,) = pages.values()
    expect(heading(other)).to_have_text("This changed nothing")
    expect(other.locator("main")).to_contain_text(f"already {outcome} by {by}")


def test_of_many_forms_that_arrive_together_one_decides(gw, chat):
    """Closer together than a browser can be driven."""
    forms = [("ada", "approve", "approved"), ("ben", "deny", "denied")] * 3
    together = threading.Barrier(len(forms))

    def post(task, form):
        link = chat.link(form[0], task)
        with httpx.Client(timeout=120) as client:
            client.get(link).raise_for_status()
            together.wait(120)
            return client.post(link, data={"decision": form[1]})

    for _ in range(3):
        task = gw.send("buyer", "pay", wait=False)
        with ThreadPoolExecutor(len(forms)) as pool:
            replies = list(pool.map(partial(post, task), forms))

        codes = [it.status_code for it in replies]
        assert sorted(codes) == [200] + [409] * 5
        name, _, outcome = forms[codes.index(200)]
        assert decisions(gw, task) == [(outcome, f"approver {name}")]
        assert sum(f"already {outcome} by approver {name}" in it.text for it in replies) == 5


def test_a_link_is_in_no_log_and_in_nothing_that_a_peer_or_the_operator_reads(
    gw, chat, opened, expect
):
    task = gw.send("buyer", "pay", wait=False)
    link = chat.link("ada", task)
    seen = [gw.task("buyer", task["id"], "WORKING"), gw.cli("approvals", "list")]
    page = opened(link)
    press(page, "Approve")
    expect(heading(page)).to_have_text("Approved")
    seen += [gw.task("buyer", task["id"], "COMPLETED"), gw.cli("tasks", "show", task["id"])]

    def logs():
        return "".join(log.read_text() for log in gw.folder.glob("*.log"))

    eventually(lambda: re.search(f"(?=.*was decided).*{task['id']}", logs()), "the decision's log")
    assert link.rpartition("/")[2] not in json.dumps([seen, gw.cli("audit")]) + logs()


def test_a_used_or_wrong_link_says_so_and_shows_no_request(gw, chat, opened, expect):
    task = gw.send("buyer", "pay", wait=False)
    link = chat.link("ada", task)
    wrong = opened(link[:-1])
    expect(heading(wrong)).to_have_text("This link is not valid")
    page = opened(link)
    expect(page.locator("pre")).to_have_text("Pay 1250 euros?")
    press(page, "Deny")
    expect(heading(page)).to_have_text("Denied")

    used = [opened(chat.link(name, task)) for name in APPROVERS]

    for page in used:
        expect(page.locator("main")).to_contain_text("already denied by approver ada")
    for page in [wrong, *used]:
        assert "euros" not in page.content()
        assert page.get_by_role("button").count() == 0


def test_another_site_cannot_frame_the_page(gw, chat, browser, expect, tmp_path):
    link = chat.link("ada", gw.send("buyer", "pay", wait=False))
    # The copy has no headers, and shows that the page would be seen in a frame but for them.
    (tmp_path / "copy.html").write_text(httpx.get(link, timeout=120).text)
    frames = f'<iframe src="copy.html"></iframe><iframe src="{link}"></iframe>'
    (tmp_path / "index.html").write_text(frames)
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path)

    # In a profile of its own, since the others take a refusal by the CSP for a failure.
    with (
        serving(ThreadingHTTPServer(("127.0.0.1", 0), files)) as site,
        browser.new_context(**PHONE) as profile,
    ):
        page = profile.new_page()
        page.goto(f"http://127.0.0.1:{site.server_port}/", timeout=120_000)

        copy, real = page.main_frame.child_frames
        expect(copy.locator("pre")).to_have_text("Pay 1250 euros?")
        assert real.url.startswith("chrome-error:")


def test_what_an_agent_wrote_stays_text_and_the_page_requests_only_itself(gw, chat, opened, expect):
    task = gw.send("buyer", "odd", wait=False)
    link, page, requests = chat.link("ada", task), opened("about:blank"), []
    page.context.on("request", lambda request: requests.append(request))
    page.goto(link, wait_until="networkidle")

    boxes = [text.removesuffix("\n") for text in page.locator("pre").all_text_contents()]
    markup, mentions, turned, hebrew, data, sheet, address = boxes
    assert (markup, mentions, hebrew) == (MARKUP, MENTIONS, HEBREW)
    assert turned == r"Pay \u{202e}0521 euros"
    assert json.loads(data) == ORDER
    assert (sheet, address) == (SHEET.decode(), "http://127.0.0.1:9/terms.pdf")
    assert "\u202e" not in page.content()
    expect(heading(page)).to_have_text("An agent needs approval")
    expect(page.get_by_role("button")).to_have_text(["Deny", "Approve"])
    expect(page.get_by_role("link")).to_have_text(["Download"] * 2)
    assert page.locator("img, b, i").count() == 0
    assert_fits(page)

    press(page, "Deny")
    expect(heading(page)).to_have_text("Denied")
    assert [(it.method, it.url) for it in requests] == [("GET", link), ("POST", link)]
    assert "referer" not in requests[1].all_headers()
    notice = chat.notice("ada", task)
    assert list(notice) == ["text"]
    assert not re.search(r"[<>@\u202e]|Acme", notice["text"])


def test_hebrew_reads_from_the_right_around_a_latin_word(gw, chat, opened):
    page = opened(chat.link("ada", gw.send("buyer", "odd", wait=False)))
    left_edges = """(box) => [...box.textContent.matchAll(/\\S+/g)].map((word) => {
        const range = new Range();
        range.setStart(box.firstChild, word.index);
        range.setEnd(box.firstChild, word.index + word[0].length);
        return range.getBoundingClientRect().left;
    })"""

    edges = page.get_by_text(HEBREW).evaluate(left_edges)

    assert len(set(edges)) == 5
    assert edges == sorted(edges, reverse=True)


def test_each_file_downloads_whole_and_none_opens_in_the_page(gw, chat, opened):
    link = chat.link("ada", gw.send("buyer", "odd", wait=False))
    page, files = opened(link), []

    for anchor in page.get_by_role("link").all():
        with page.expect_download() as download:
            anchor.tap()
        files.append((download.value.suggested_filename, download.value.path().read_bytes()))

    assert files == [("scan.png", PICTURE), ("_b_order_u{202e}.html", SHEET)]
    assert page.url == link
