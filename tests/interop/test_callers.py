"""The examples of docs/calling.md get exactly the answer, once, from a gateway on its defaults."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from clients.plain import streamed_answer
from clients.snippets import PATIENCE, QUESTION, examples, runner, snippet
from harness.delegating_model import delegating_model
from harness.gateway import gateway
from harness.process import eventually, running

# By default CrewAI's model is shown the task's messages. Trusting, it returns the text it gathered.
TRUSTING = "trust_remote_completion_status=True"
POLLING = "updates=PollingConfig()"


def crewai_with(*options):
    start = "gateway = A2AClientConfig("
    changed = f"from crewai.a2a.updates import PollingConfig\n{start}{', '.join(options)},"
    return snippet("CrewAI", "crewai").edited(start, changed)


CALLERS = {
    "curl": snippet("curl"),
    "curl-polling": snippet("Long tasks and polling"),
    "python": snippet("Python SDK"),
    "python-0.3.10": snippet("Python SDK 0.3", "a2a0310"),
    "javascript": snippet("JavaScript SDK", "a2a-js"),
    "adk": snippet("Google ADK", "adk"),
    "strands": snippet("Strands", "strands"),
    "crewai": snippet("CrewAI", "crewai"),
    "crewai-trusting": crewai_with(TRUSTING),
    "crewai-polling": crewai_with(POLLING),
    "crewai-polling-trusting": crewai_with(POLLING, TRUSTING),
    "litellm": snippet("LiteLLM", "litellm"),
    "litellm-streamed": snippet("LiteLLM, streamed", "litellm"),
    "agent-framework": snippet("Agent Framework", "agent-framework"),
    "agent-framework-streamed": snippet("Agent Framework, streamed", "agent-framework"),
}
TOKENS = snippet("Asking for tokens")
RUN_ELSEWHERE = {"Getting a token", "Choosing a skill", "Checking the card's signature"}
"""test_identity.py and test_cards.py run these."""
QUICK_TOOLS = {"a2a0310", "agent-framework"}

LLM_ANSWER = "t0 t1 t2 "
HERMES_ANSWER = "tool said:  | t0 t1 t2"

every_caller = pytest.mark.parametrize(
    "caller",
    [
        pytest.param(name, marks=[] if example.tool in QUICK_TOOLS else [pytest.mark.slow])
        for name, example in CALLERS.items()
    ],
)


@pytest.fixture(scope="module")
def front(tmp_path_factory, model, hermes_server):
    """Has a peer `CALLER.AGENT` for each pair, so that all of them use the base URL."""
    agents = {
        "llm": {"backend": "openai", "url": model.url, "model": "scripted"},
        "hermes": hermes_server.agent(),
    }
    peers = {f"{caller}.{agent}": agent for caller in CALLERS for agent in agents}
    config = {
        "agents": agents,
        "defaultAgent": "llm",
        "peers": {peer: {} for peer in peers},
        "bindings": [{"peer": peer, "agent": agent} for peer, agent in peers.items()],
    }
    with gateway(tmp_path_factory.mktemp("callers"), None) as started:
        # `Gateway.apply` would turn the rate limit off.
        file = started.folder / "gateway.json5"
        file.write_text(json.dumps(config))
        started.tokens = started.cli("apply", str(file))["tokens"]
        yield started


@pytest.fixture(scope="module")
def ask(tmp_path_factory, front):
    """Starts a caller's example, and returns a future of what it prints."""
    with (
        ThreadPoolExecutor(len(CALLERS)) as pool,
        delegating_model() as url,
        runner(tmp_path_factory.mktemp("examples"), OPENAI_BASE_URL=url, OPENAI_API_KEY="x") as run,
    ):

        def start(caller, agent, directives):
            example, token = CALLERS[caller].steered(directives), front.tokens[f"{caller}.{agent}"]
            return pool.submit(run.printed, caller, example, front.url, token)

        yield start


@pytest.fixture(scope="module")
def after_a_minute(ask):
    """All callers wait out the same minute."""
    return {caller: ask(caller, "llm", "wait=61") for caller in CALLERS}


def test_every_example_on_the_page_is_run():
    run = {(it.language, it.source) for it in [*CALLERS.values(), TOKENS]}
    assert {heading for heading, it in examples().items() if it not in run} == RUN_ELSEWHERE
    assert all(QUESTION in source for _, source in run)


@every_caller
def test_an_agent_that_streams(ask, caller):
    assert ask(caller, "llm", "delay=0.15").result() == f"{LLM_ANSWER}\n"


@every_caller
def test_an_agent_that_replaces_its_answer(ask, caller):
    assert ask(caller, "hermes", "tool=safe pre=1 show=0").result() == f"{HERMES_ANSWER}\n"


@every_caller
def test_an_agent_that_reports_tool_progress(ask, caller):
    assert ask(caller, "hermes", "tool=safe show=0").result() == f"{HERMES_ANSWER}\n"


@every_caller
def test_an_agent_that_waits_for_the_operators_approval(ask, caller, front, hermes_server):
    name = f"caller{list(CALLERS).index(caller)}"
    folder = hermes_server.removable(name)
    printed = ask(caller, "hermes", f"tool=rm name={name} show=0")

    def listed():
        assert not printed.done(), f"it did not wait: {printed.result()!r}"
        return [it for it in front.cli("approvals", "list") if it["peer"] == f"{caller}.hermes"]

    (approval,) = eventually(listed, "an approval", PATIENCE)
    assert folder.exists()
    front.cli("approvals", "approve", approval["approvalId"])
    assert printed.result() == f"{HERMES_ANSWER}\n"
    assert not folder.exists()


def test_an_old_sdk_reads_past_keep_alives(ask):
    assert ask("python-0.3.10", "llm", "wait=3").result() == f"{LLM_ANSWER}\n"


def test_a_request_that_asks_for_tokens_gets_text_before_the_answer_is_whole(
    front, model, tmp_path
):
    output = tmp_path / "stream"
    env = {"A2A_URL": front.url, "A2A_TOKEN": front.tokens["curl.llm"]}
    with running(["sh", "-c", TOKENS.steered("hold=tokens").source], output, env) as curl:
        try:
            eventually(lambda: '"t0 "' in output.read_text(), "the first piece")
        finally:
            model.release("tokens")
        assert curl.wait(PATIENCE) == 0
    lines = output.read_text().splitlines()
    events = [json.loads(it.removeprefix("data:")) for it in lines if it.startswith("data:")]
    assert streamed_answer(events) == LLM_ANSWER


# Last, when every framework has been imported and no other test needs its process.
@pytest.mark.slow
@pytest.mark.parametrize("caller", CALLERS)
def test_an_agent_that_takes_a_minute(after_a_minute, caller):
    assert after_a_minute[caller].result() == f"{LLM_ANSWER}\n"
