"""What the cost and memory sections take from template.yaml."""

from typing import Any

import yaml

from harness.process import ROOT


class Template:
    def __init__(self) -> None:
        # This loader ignores tags, so `!Ref X` is `X`.
        self.document: Any = yaml.load((ROOT / "template.yaml").read_text(), yaml.BaseLoader)

    def setting(self, function: str, name: str, default: Any) -> Any:
        """`function` is a name such as `agent-card`."""
        resource = self.document["Resources"][function.title().replace("-", "")]
        settings = self.document.get("Globals", {}).get("Function", {}) | resource["Properties"]
        return settings.get(name, default)

    def by_default(self, value: str) -> str:
        """The value, or the default of the parameter that it names."""
        parameter = self.document.get("Parameters", {}).get(value)
        return str(parameter["Default"] if parameter else value)

    def memory_mb(self, function: str) -> int:
        return int(self.by_default(self.setting(function, "MemorySize", "128")))

    def architecture(self, function: str) -> str:
        return self.by_default(self.setting(function, "Architectures", ["x86_64"])[0])

    def alarm_metrics(self) -> int:
        """An alarm is billed for each metric that it reads."""
        resources = self.document["Resources"].values()
        alarms = [it["Properties"] for it in resources if it["Type"] == "AWS::CloudWatch::Alarm"]
        return sum(
            sum("MetricStat" in metric for metric in alarm.get("Metrics", [])) or 1
            for alarm in alarms
        )
