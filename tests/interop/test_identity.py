"""JWTs from a real OpenID provider: from the official clients, and from a second gateway."""

import time

import pytest

from clients.official import CLIENTS, official_client
from clients.plain import state
from clients.snippets import QUESTION, runner, snippet
from harness.delegating_model import delegating_model
from harness.gateway import answer, gateway
from harness.oidc import SCOPE, SECONDS, SECRET
from harness.process import eventually


def company(provider, agent):
    peers = {client: provider.peer(client) for client in ["buyer", "brief"]}
    # It comes first on the card, and nothing listens there.
    other = {"url": "http://127.0.0.1:9", "audience": "a", "tokenUrl": "http://127.0.0.1:9/token"}
    peers["other"] = {"identity": {"issuer": "another", "claims": {"sub": "other"}}}
    return {
        "issuers": provider.issuers() | {"another": other},
        "agents": {"it": agent},
        "peers": peers,
    }


@pytest.fixture(scope="module")
def llm(model):
    return {"backend": "openai", "url": model.url, "model": "scripted"}


@pytest.fixture(scope="module")
def on_lambda(tmp_path_factory, provider, llm):
    with gateway(tmp_path_factory.mktemp("company"), company(provider, llm)) as started:
        yield started


@pytest.fixture
def on_serve(hosted, provider, llm):
    hosted.apply(company(provider, llm))
    with hosted.serve():
        yield hosted


def test_the_python_sdk_gets_a_token_where_the_card_says(on_lambda, provider, tmp_path):
    before = provider.issued("buyer")
    client = {"TOKEN_URL": f"{provider.url}/token", "CLIENT_ID": "buyer", "CLIENT_SECRET": SECRET}
    with runner(tmp_path, **client) as run:
        assert run.printed("python", snippet("Getting a token"), on_lambda.url, "") == "t0 t1 t2 \n"
    assert provider.issued("buyer") == before + 1
    newest = on_lambda.cli("tasks", "list")[0]
    assert (newest["peer"], newest["subject"]) == ("buyer", "buyer")


@pytest.mark.slow
def test_crewai_gets_a_token_by_itself(on_lambda, provider, tmp_path):
    client = f'"client_id": "buyer", "client_secret": "{SECRET}", "scopes": ["{SCOPE}"]'
    example = (
        snippet("CrewAI", "crewai")
        .edited("import BearerTokenAuth", "import OAuth2ClientCredentials")
        .edited(
            'BearerTokenAuth(token=os.environ["A2A_TOKEN"])',
            f'OAuth2ClientCredentials(token_url="{provider.url}/token", **{{{client}}})',
        )
    )
    with (
        delegating_model() as url,
        runner(tmp_path, OPENAI_BASE_URL=url, OPENAI_API_KEY="x") as run,
    ):
        assert run.printed("crewai", example, on_lambda.url, "") == "t0 t1 t2 \n"


@pytest.mark.parametrize("name", CLIENTS)
def test_each_official_client_sends_the_token_by_the_cards_scheme(on_lambda, provider, name):
    with official_client(name, on_lambda.url, provider.token("buyer")) as client:
        assert answer(client.task("send", text=QUESTION)) == "t0 t1 t2 "


def test_another_client_of_the_same_issuer_is_refused(on_lambda, provider):
    on_lambda.tokens["stranger"] = provider.token("stranger")
    assert "token" in on_lambda.rpc("stranger", "ListTasks", {})["error"]["message"]


@pytest.mark.parametrize("host", ["on_lambda", "on_serve"])
def test_a_second_gateway_follows_its_task_across_its_tokens_expiry(
    request, host, provider, model, tmp_path
):
    back = request.getfixturevalue(host)
    far = {"backend": "a2a", "url": back.endpoint, "auth": provider.auth("brief")}
    with gateway(tmp_path / "front", {"agents": {"far": far}, "peers": {"user": {}}}) as front:
        task = front.send("user", f"[[hold={host}]]", wait=False)
        eventually(lambda: back.cli("tasks", "list", "--state", "working"), "the run")
        issued = provider.issued("brief")
        time.sleep(SECONDS["brief"])
        eventually(lambda: provider.issued("brief") > issued, "a new token")
        model.release(host)
        assert answer(front.task("user", task["id"], "COMPLETED")) == "t0 t1 t2 "
        assert len(back.cli("tasks", "list", "--peer", "brief")) == 1
        assert state(front.send("user", "And again")) == "COMPLETED"
        assert all(finding["ok"] for finding in front.cli("doctor"))


def test_a_wrong_secret_is_named_by_doctor(on_lambda, provider, tmp_path):
    auth = provider.auth("buyer")
    auth["oauth"]["clientSecret"] = "not the secret"
    far = {"backend": "a2a", "url": on_lambda.endpoint, "auth": auth}
    with gateway(tmp_path, {"agents": {"far": far}, "peers": {"user": {}}}) as front:
        (finding,) = (it for it in front.cli("doctor", check=False) if it["check"] == "agent far")
    assert "token endpoint" in finding["detail"]
    assert "invalid_client" in finding["detail"]
