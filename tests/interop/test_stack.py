"""`make deploy` against ministack. It makes a release build, in the checkout's target/.

ministack enforces no IAM and cannot stream through its API Gateway, so this proves the packaging
and wiring, and the functions are invoked directly.
"""

import io
import json
import re
import subprocess
import uuid
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.gateway import answer
from harness.ministack import (
    ROTATION_STEPS,
    build_settings,
    client,
    invoke,
    ministack,
    rotation_step,
)
from harness.process import BIN, ROOT, environment
from harness.template import arn, sam_settings

STACK = "trial"
MODEL = "arn:aws:bedrock:*::foundation-model/m-1:0"
AGENTS = ",".join(arn("lambda", f"function:{name}") for name in ["one", "two"])
DEPLOY = ROOT / "infra" / "deploy.sh"


@dataclass
class Deployed:
    endpoint: str
    folder: Path
    printed: str = ""

    def run(self, *command):
        env = environment(
            AWS_ENDPOINT_URL=self.endpoint,
            STACK=STACK,
            CONFIG=str(self.folder / "gateway.json5"),
            PARAMETERS=f"LogRetentionDays=7 AgentFunctionArns={AGENTS} AgentResourceArns={MODEL}",
            A2A_GATEWAY=str(BIN / "a2a-gateway"),
            **sam_settings(self.folder / "sam"),
            **build_settings(),
        )
        done = subprocess.run(
            command,
            env=env,
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def cli(self, *arguments):
        return self.run(BIN / "a2a-gateway", "--stack", STACK, *arguments)

    def token(self):
        return self.cli("peer", "token", "demo").strip()

    def card(self):
        event = rest_event("GET", "/.well-known/agent-card.json", "/.well-known/{file}")
        return json.loads(json.loads(invoke(self.endpoint, f"{STACK}-agent-card", event))["body"])

    def send(self, token, body):
        event = rest_event(
            "POST", "/a2a/v1", "/a2a/{proxy+}", body, Authorization=f"Bearer {token}"
        )
        # ministack hands a streamed response over as one JSON string.
        streamed = json.loads(invoke(self.endpoint, f"{STACK}-ingress", event))
        prelude, _, rest = streamed.partition("\0" * 8)
        return json.loads(prelude)["statusCode"], json.loads(rest)


def rest_event(method, path, resource, body=None, **headers):
    headers |= {"Host": "gateway.example.com", "Content-Type": "application/json"}
    context = {"stage": "v1", "path": f"/v1{path}", "resourcePath": resource, "httpMethod": method}
    return {
        "httpMethod": method,
        "path": path,
        "resource": resource,
        "headers": headers,
        "body": body,
        "requestContext": context | {"identity": {}, "requestTimeEpoch": 0},
    }


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    with ministack(folder / "ministack") as endpoint:
        deployed = Deployed(endpoint, folder)
        deployed.printed = deployed.run(DEPLOY)
        yield deployed


@pytest.mark.slow
def test_the_printed_request_completes_a_task(stack):
    (described,) = client("cloudformation", stack.endpoint).describe_stacks(StackName=STACK)[
        "Stacks"
    ]
    url = next(it["OutputValue"] for it in described["Outputs"] if it["OutputKey"] == "BaseUrl")
    assert url.endswith("/v1/")
    assert f"Base URL: {url}\n" in stack.printed
    curl = rf"curl {re.escape(url)}a2a/v1 -H 'Authorization: Bearer (\S+)' .* -d '(.+)'"
    token, body = re.search(curl, stack.printed).groups()

    status, reply = stack.send(token, body)
    assert status == 200
    assert reply["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert "Hello" in answer(reply["result"]["task"])
    assert stack.send("a token that nobody was given", body)[0] == 401
    (used,) = json.loads(stack.cli("usage", "--json"))
    assert (used["peer"], used["completed"]) == ("demo", 1)


@pytest.mark.slow
def test_the_audit_names_the_deployer_as_sts_does(stack):
    caller = client("sts", stack.endpoint).get_caller_identity()["Arn"]
    records = json.loads(stack.cli("audit", "--kind", "apply", "--json"))
    assert [it["by"] for it in records] == [f"operator {caller}"]


@pytest.mark.slow
def test_the_other_functions_answer(stack):
    assert stack.card()["supportedInterfaces"][0]["url"] == "https://gateway.example.com/v1/a2a/v1"
    assert json.loads(invoke(stack.endpoint, f"{STACK}-sweeper", {})) == {"overdue": 0}
    before, version = stack.token(), str(uuid.uuid4())
    for step in ROTATION_STEPS:
        rotation_step(stack.endpoint, f"{STACK}/default/peers/demo", version, step)
    assert stack.token() != before


@pytest.mark.slow
def test_parameters_reach_the_stack(stack):
    functions = client("lambda", stack.endpoint)
    worker = functions.get_function_configuration(FunctionName=f"{STACK}-worker")
    assert worker["Environment"]["Variables"]["A2A_GATEWAY_AGENT_FUNCTIONS"] == AGENTS
    assert worker["Environment"]["Variables"]["A2A_GATEWAY_AGENT_RESOURCES"] == MODEL


@pytest.mark.slow
def test_a_second_deploy_keeps_the_config_and_the_token(stack):
    before = stack.token()
    assert "Nothing changes." in stack.run(DEPLOY)
    assert stack.token() == before


@pytest.mark.slow
def test_a_deploy_without_the_config_file_changes_no_tenant(stack):
    before, absent = stack.token(), stack.folder / "absent.json5"
    assert "keeps its agents and peers" in stack.run("env", f"CONFIG={absent}", DEPLOY)
    assert not absent.exists()
    assert stack.token() == before


@pytest.mark.slow
def test_cargo_lambda_replaces_one_functions_code_and_nothing_else(stack):
    functions, name = client("lambda", stack.endpoint), f"{STACK}-agent-card"

    def configuration():
        return functions.get_function_configuration(FunctionName=name)

    empty = io.BytesIO()
    with zipfile.ZipFile(empty, "w") as archive:
        archive.writestr("bootstrap", "")
    functions.update_function_code(FunctionName=name, ZipFile=empty.getvalue())
    before = configuration()

    stack.run("cargo", "lambda", "build", "--release", "--bin", "agent-card")
    deploy = ["cargo", "lambda", "deploy", "--endpoint-url", stack.endpoint]
    stack.run(*deploy, "--binary-name", "agent-card", name)

    after = configuration()
    assert after["CodeSha256"] != before["CodeSha256"]
    for setting in ["Role", "Environment", "MemorySize", "Timeout"]:
        assert after[setting] == before[setting]
    assert stack.card()["name"] == "My agents"
