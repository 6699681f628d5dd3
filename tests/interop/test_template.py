"""What can be known about template.yaml without AWS."""

import json
import re
import subprocess
import tomllib

import pytest

from harness.gateway import gateway
from harness.ministack import client
from harness.process import ROOT, environment
from harness.template import SAM_BIN, Stack, arn, sam_settings, translated

SCOPES = ["", "/agents/{id}", "/t/{tenant}", "/t/{tenant}/agents/{id}"]
FUNCTIONS = ["AgentCard", "Ingress", "Worker", "Sweeper", "RotateToken"]


def check(tmp_path, tool, *arguments):
    env = environment(**sam_settings(tmp_path))
    done = subprocess.run(
        [SAM_BIN / tool, *arguments], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("folder", [".", "examples/lambda-agent"])
def test_sam_accepts_it(tmp_path, folder):
    check(tmp_path, "sam", "validate", "--lint", "--template", ROOT / folder / "template.yaml")


def test_cfn_lint_accepts_its_translation(tmp_path):
    file = tmp_path / "translated.json"
    file.write_text(json.dumps(translated()))
    check(tmp_path, "cfn-lint", file)


def test_other_partitions_have_every_resource_and_property(tmp_path):
    regions = ["cn-north-1", "us-gov-west-1", "eusc-de-east-1"]
    check(tmp_path, "cfn-lint", ROOT / "template.yaml", "--regions", *regions)
    assert "arn:aws:" not in (ROOT / "template.yaml").read_text()


def test_ingress_streams_on_a_regional_endpoint():
    api = Stack().properties("Api")
    assert api["EndpointConfiguration"]["Types"] == ["REGIONAL"]
    for scope in SCOPES:
        method = api["Body"]["paths"][scope + "/a2a/{proxy+}"]["x-amazon-apigateway-any-method"]
        integration = method["x-amazon-apigateway-integration"]
        assert integration["responseTransferMode"] == "STREAM"
        assert integration["uri"].endswith(
            "/2021-11-15/functions/Ingress.Arn/response-streaming-invocations"
        )
        assert integration["timeoutInMillis"] == Stack().properties("Ingress")["Timeout"] * 1000


def test_cards_are_buffered():
    paths = Stack().properties("Api")["Body"]["paths"]
    for scope in SCOPES:
        methods = paths[scope + "/.well-known/{file}"]
        assert set(methods) == {"get", "head", "options"}
        for method in methods.values():
            integration = method["x-amazon-apigateway-integration"]
            assert "responseTransferMode" not in integration
            assert integration["uri"].endswith("/functions/AgentCard.Arn/invocations")


def test_make_watch_has_the_same_routes():
    workspace = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]
    router = workspace["metadata"]["lambda"]["watch"]["router"]
    paths = Stack().properties("Api")["Body"]["paths"]
    assert {path.replace("{*rest}", "{proxy+}") for path in router} == set(paths)


def test_the_only_stage_is_throttled():
    (stage,) = Stack().resources("AWS::ApiGateway::Stage").values()
    (deployment,) = Stack().resources("AWS::ApiGateway::Deployment").values()
    (settings,) = stage["MethodSettings"]
    assert "StageName" not in deployment
    assert (settings["ResourcePath"], settings["HttpMethod"]) == ("/*", "*")
    assert settings["ThrottlingRateLimit"] > 0


def test_each_function_is_named_for_its_binary_and_has_its_own_role():
    for name in FUNCTIONS:
        binary = translated()["Resources"][name]["Metadata"]["BuildProperties"]["Binary"]
        function = Stack().properties(name)
        assert (ROOT / "functions" / binary / "src" / "main.rs").exists()
        assert function["FunctionName"] == f"test-{binary}"
        assert function["Role"] == f"{name}Role.Arn"
        assert function["Environment"]["Variables"]["A2A_GATEWAY_STACK"] == "test"


def test_options_reach_the_worker():
    plain = Stack().properties("Worker")
    url = "https://Api.execute-api.us-east-1.amazonaws.com/v1/"
    assert plain["Environment"]["Variables"]["A2A_GATEWAY_URL"] == url
    assert plain["RecursiveLoop"] == "Allow"
    assert "VpcConfig" not in plain
    assert not Stack().resources("AWS::ApiGateway::BasePathMapping")

    options = {"DomainName": "agents.example.com", "SubnetIds": "a,b", "SecurityGroupIds": "c"}
    stack = Stack(options)
    worker = stack.properties("Worker")
    assert worker["Environment"]["Variables"]["A2A_GATEWAY_URL"] == "https://agents.example.com/"
    assert worker["VpcConfig"] == {"SubnetIds": ["a", "b"], "SecurityGroupIds": ["c"]}
    assert stack.resources("AWS::ApiGateway::BasePathMapping")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_ca_bundle_is_set_only_when_given(name):
    plain = Stack().properties(name)
    assert plain["Layers"] == []
    assert not {"AWS_CA_BUNDLE", "SSL_CERT_FILE"} & set(plain["Environment"]["Variables"])

    layer = arn("lambda", "layer:roots:1")
    function = Stack({"CaBundle": "/opt/roots.pem", "CaLayerArn": layer}).properties(name)
    variables = function["Environment"]["Variables"]
    assert variables["AWS_CA_BUNDLE"] == variables["SSL_CERT_FILE"] == "/opt/roots.pem"
    assert function["Layers"] == [layer]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_the_functions_that_make_spans_are_told_of_a_receiver(name):
    def otel_variables(**parameters):
        variables = Stack(parameters).properties(name)["Environment"]["Variables"]
        return {key: value for key, value in variables.items() if key.startswith("OTEL_")}

    url, headers = "https://otlp.example.com", "api-key=KEY"
    both = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_HEADERS": headers}
    expected = both if name in {"Ingress", "Worker"} else {}
    assert otel_variables(OtlpEndpoint=url, OtlpHeaders=headers) == expected
    assert otel_variables() == otel_variables(OtlpHeaders=headers) == {}


def test_the_receivers_headers_are_not_shown_with_the_stacks_parameters():
    assert translated()["Parameters"]["OtlpHeaders"]["NoEcho"] is True


def test_alarms_watch_metrics_that_the_functions_report():
    source = (ROOT / "shared/aws/src/metrics.rs").read_text()
    reported = set(re.findall(r'=> \("(\w+)"', source))
    alarms = Stack().resources("AWS::CloudWatch::Alarm").values()
    ours = {alarm["MetricName"] for alarm in alarms if alarm["Namespace"] == "a2a-gateway"}
    assert ours == {"OverdueSeconds", "WebhooksGivenUp"} <= reported
    assert all(alarm["AlarmActions"] == ["Notices"] for alarm in alarms)


def test_throttles_raise_an_alarm():
    watched = {
        (alarm["Namespace"], alarm["MetricName"], alarm["Dimensions"][0]["Value"])
        for alarm in Stack().resources("AWS::CloudWatch::Alarm").values()
    }
    assert watched >= {
        ("AWS/ApiGateway", "5XXError", Stack().properties("Api")["Name"]),
        ("AWS/Lambda", "Throttles", "Worker"),
        ("AWS/DynamoDB", "WriteThrottleEvents", "Table"),
    }


def test_only_a_silent_sweeper_raises_an_alarm_and_not_in_a_new_stack():
    alarms = Stack().resources("AWS::CloudWatch::Alarm").values()
    (alarm,) = [it for it in alarms if it["TreatMissingData"] != "notBreaching"]
    assert alarm["TreatMissingData"] == "breaching"
    assert alarm["Dimensions"] == [{"Name": "FunctionName", "Value": "Sweeper"}]
    warm_up = alarm["WarmUpConfiguration"]["WarmUpPeriodDurationInMinutes"] * 60
    assert warm_up > alarm["Period"] * alarm["EvaluationPeriods"]


def test_the_table_outlives_its_stack():
    table = translated()["Resources"]["Table"]
    assert table["DeletionPolicy"] == "RetainExceptOnCreate"
    assert table["UpdateReplacePolicy"] == "Retain"


def shape(table):
    def index(it):
        projection = it["Projection"]
        included = set(projection.get("NonKeyAttributes", []))
        return it["KeySchema"], projection["ProjectionType"], included

    return (
        table["TableName"],
        table["KeySchema"],
        {it["AttributeName"]: it["AttributeType"] for it in table["AttributeDefinitions"]},
        {it["IndexName"]: index(it) for it in table["GlobalSecondaryIndexes"]},
    )


def test_the_table_is_the_one_that_the_tests_run_on(tmp_path):
    declared = Stack().properties("Table")
    with gateway(tmp_path, None) as host:
        dynamodb = client("dynamodb", host.aws)
        table = dynamodb.describe_table(TableName=host.stack)["Table"]
        ttl = dynamodb.describe_time_to_live(TableName=host.stack)["TimeToLiveDescription"]
    assert shape(declared) == shape(table)
    assert declared["TimeToLiveSpecification"] == {
        "AttributeName": ttl["AttributeName"],
        "Enabled": True,
    }


def key(partition, sort):
    return [
        {"AttributeName": partition, "KeyType": "HASH"},
        {"AttributeName": sort, "KeyType": "RANGE"},
    ]


# The table of commit d3378fe, from which a stack must be able to upgrade.
OLD_TYPES = dict.fromkeys(["pk", "sk", "dueShard", "listOwner", "listOrder"], "S") | {"dueAt": "N"}
OLD_INDEXES = {
    "due": (key("dueShard", "dueAt"), "KEYS_ONLY", set()),
    "list": (
        key("listOwner", "listOrder"),
        "INCLUDE",
        {"listState", "listContext", "listAgent", "listUntil"},
    ),
}


def test_one_update_upgrades_the_old_table():
    """CloudFormation adds or removes one index in an update, and alters none."""
    name, keys, types, indexes = shape(Stack().properties("Table"))
    assert (name, keys) == ("test", key("pk", "sk"))
    assert len(indexes.keys() ^ OLD_INDEXES.keys()) <= 1
    for index in indexes.keys() & OLD_INDEXES.keys():
        assert indexes[index] == OLD_INDEXES[index]
    for attribute in types.keys() & OLD_TYPES.keys():
        assert types[attribute] == OLD_TYPES[attribute]
