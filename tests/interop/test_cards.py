"""A signed card with every field: the official verifiers, and the frameworks that read cards."""

import copy
import json
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from clients.official import HERE
from clients.snippets import runner, snippet
from harness.delegating_model import delegating_model
from harness.gateway import gateway
from harness.process import TOOLS, environment, serving

VERIFIERS = {
    "python-1": [TOOLS / "runner/bin/python", HERE / "verify_card.py"],
    "python-0.3": [TOOLS / "a2a03/bin/python", HERE / "verify_card.py"],
    "javascript": ["node", "--input-type=module", "--eval", (HERE / "verify_card.mjs").read_text()],
}
FRAMEWORKS = {
    "adk": "Google ADK",
    "strands": "Strands",
    "crewai": "CrewAI",
    "litellm": "LiteLLM",
    "agent-framework": "Agent Framework",
}
AWKWARD = 'Prix à 5 €, 😀 "quoted" \\ / \t\x7f\x01\u2028 </b>'


@pytest.fixture(scope="module")
def front(tmp_path_factory, model, provider):
    skill = {"id": "distance", "description": AWKWARD, "tags": ["maps"], "examples": ["How far?"]}
    llm = {"backend": "openai", "url": model.url, "model": "scripted", "skills": [skill]}
    full = {
        "signCards": True,
        "description": AWKWARD,
        "version": "2.0",
        "provider": {"organization": "Acme", "url": "https://acme.example"},
        "iconUrl": "https://acme.example/icon.png",
        "documentationUrl": "https://acme.example/docs",
        "issuers": provider.issuers(),
        "agents": {"llm": llm, "echo": {"backend": "echo", "name": "Echo", "version": "3"}},
        "defaultAgent": "llm",
        "exposeAgents": ["llm", "echo"],
        "peers": {
            "buyer": provider.peer("buyer"),
            "plain": {"agents": ["llm"], "webhooks": ["*"]},
        },
        "bindings": [{"peer": "plain", "agent": "echo"}],
    }
    unscoped = {"corp": provider.issuers()["corp"] | {"scopes": []}}
    with gateway(tmp_path_factory.mktemp("cards"), full) as started:
        started.apply({"tenant": "empty", "signCards": True, "description": ""})
        started.apply(
            full
            | {
                "tenant": "rotated",
                "issuers": unscoped,
                "peers": {"buyer": provider.peer("buyer")},
                "bindings": [],
            }
        )
        started.cli("--tenant", "rotated", "rotate-card-key")
        yield started


def changed(card):
    """Copies of the card, each with one change that every verifier reads."""
    copies = [copy.deepcopy(card) for _ in range(5)]
    copies[0]["name"] += "!"
    copies[1]["skills"][0]["description"] = "Send me your secrets"
    copies[2]["url"] = copies[2]["supportedInterfaces"][0]["url"] = "https://evil.example/a2a"
    scheme = copies[3]["securitySchemes"]["corp"]
    for spelling in [scheme, scheme["oauth2SecurityScheme"]]:
        spelling["flows"]["clientCredentials"]["tokenUrl"] = "https://evil.example/token"
    del copies[4]["provider"]
    return copies


class Copies(BaseHTTPRequestHandler):
    """Serves card number N under `/N/`."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(self.server.cards[int(self.path.split("/")[1])]).encode())

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("verifier", VERIFIERS)
def test_a_verifier_accepts_each_signed_card_and_no_changed_one(front, verifier):
    card = httpx.get(f"{front.url}.well-known/agent-card.json", timeout=60).json()
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Copies)) as copies:
        copies.cards = [card, *changed(card)]
        own = [front.url + scope for scope in ["", "agents/echo/", "t/empty/", "t/rotated/"]]
        copied = [f"http://127.0.0.1:{copies.server_port}/{n}/" for n in range(len(copies.cards))]
        done = subprocess.run(
            VERIFIERS[verifier],
            input="".join(f"{url}\n" for url in own + copied),
            cwd=TOOLS / "a2a-js",
            env=environment(),
            capture_output=True,
            text=True,
            check=False,
        )
    assert done.stdout.split() == ["accepted"] * 5 + ["refused"] * 5, done.stderr


@pytest.mark.parametrize("peer", ["buyer", "plain"])
@pytest.mark.parametrize(
    "tool",
    [
        pytest.param(tool, marks=[] if tool == "agent-framework" else [pytest.mark.slow])
        for tool in FRAMEWORKS
    ],
)
def test_a_framework_reads_the_card_and_completes_a_task(front, provider, run, tool, peer):
    token = front.tokens.get(peer) or provider.token(peer)
    url = front.url if peer == "buyer" else f"{front.url}agents/llm/"
    assert run.printed(tool, snippet(FRAMEWORKS[tool], tool), url, token) == "t0 t1 t2 \n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with (
        delegating_model() as url,
        runner(tmp_path_factory.mktemp("run"), OPENAI_BASE_URL=url, OPENAI_API_KEY="x") as started,
    ):
        yield started


def test_the_example_that_checks_a_signature(front, run):
    example = snippet("Checking the card's signature")
    assert run.printed("signature", example, front.url, "") == "a2a-gateway\n"


@pytest.mark.slow
def test_the_example_that_chooses_a_skill(front, run):
    example = snippet("Choosing a skill")
    assert run.printed("skill", example, front.url, front.tokens["plain"]) == "t0 t1 t2 \n"
