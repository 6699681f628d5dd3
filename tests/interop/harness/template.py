"""template.yaml as CloudFormation sees it."""

import json
import re
import subprocess
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from .process import ROOT, TOOLS, environment

SAM_BIN = TOOLS / "sam" / "bin"
ACCOUNT = "000000000000"

# For SAM's own Python. The translator wants code that has been uploaded.
TRANSLATE = """
import json, sys
from samtranslator.parser.parser import Parser
from samtranslator.translator.translator import Translator
from samtranslator.yaml_helper import yaml_parse

template = yaml_parse(sys.stdin.read().replace("CodeUri: .", "CodeUri: s3://bucket/code"))
json.dump(Translator({}, Parser()).translate(template, {}), sys.stdout)
"""


def sam_settings(folder: Path) -> dict[str, str]:
    """Variables that keep SAM from its telemetry, its update check and the caller's profile."""
    folder.mkdir(parents=True, exist_ok=True)
    state = {"telemetryEnabled": False, "lastVersionCheck": time.time()}
    (folder / "metadata.json").write_text(json.dumps(state))
    return {
        "__SAM_CLI_APP_DIR": str(folder),
        "AWS_CONFIG_FILE": str(folder / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
    }


@cache
def translated() -> Any:
    source = (ROOT / "template.yaml").read_text()
    command = [str(SAM_BIN / "python"), "-c", TRANSLATE]
    return json.loads(subprocess.check_output(command, input=source, text=True, env=environment()))


def arn(service: str, resource: str) -> str:
    return f"arn:aws:{service}:us-east-1:{ACCOUNT}:{resource}"


@dataclass
class Stack:
    """The template's properties in a stack named as the test host's."""

    parameters: dict[str, str] = field(default_factory=dict)
    name: str = "test"

    def properties(self, resource: str) -> Any:
        return self._value(translated()["Resources"][resource].get("Properties", {}))

    def resources(self, kind: str) -> dict[str, Any]:
        """Those of a type that the parameters switch on."""
        return {
            name: self.properties(name)
            for name, resource in translated()["Resources"].items()
            if resource["Type"] == kind
            and ("Condition" not in resource or self._holds(resource["Condition"]))
        }

    def _holds(self, condition: str) -> Any:
        return self._value(translated()["Conditions"][condition])

    def _value(self, node: Any) -> Any:
        match node:
            case {"Ref": name}:
                return self._named(name)
            case {"Fn::GetAtt": path}:
                return self._named(".".join(path))
            case {"Fn::Sub": [text, given]}:
                return self._substituted(text, self._value(given))
            case {"Fn::Sub": text}:
                return self._substituted(text, {})
            case {"Fn::If": [condition, then, otherwise]}:
                return self._value(then if self._holds(condition) else otherwise)
            case {"Fn::Join": [separator, items]}:
                return separator.join(self._value(items))
            case {"Fn::Equals": [left, right]}:
                return self._value(left) == self._value(right)
            case {"Fn::Not": [condition]}:
                return not self._value(condition)
            case {"Fn::And": conditions}:
                return all(self._value(conditions))
            case {"Condition": str(name)}:
                return self._holds(name)
            case dict():
                values = {key: self._value(value) for key, value in node.items()}
                return {key: value for key, value in values.items() if value is not None}
            case list():
                return [value for value in map(self._value, node) if value is not None]
        return node

    def _substituted(self, text: str, given: dict[str, str]) -> str:
        return re.sub(r"\$\{(.+?)\}", lambda it: given.get(it[1]) or self._named(it[1]), text)

    def _named(self, name: str) -> Any:
        """A resource that is not listed here stands for itself, by its logical id."""
        if declared := translated()["Parameters"].get(name):
            value = self.parameters.get(name, declared["Default"])
            return value.split(",") if declared["Type"] == "CommaDelimitedList" else value
        return {
            "AWS::AccountId": ACCOUNT,
            "AWS::NoValue": None,
            "AWS::Partition": "aws",
            "AWS::Region": "us-east-1",
            "AWS::StackName": self.name,
            "AWS::URLSuffix": "amazonaws.com",
            "Table.Arn": arn("dynamodb", f"table/{self.name}"),
        }.get(name, name)
