"""What the cost model takes from template.yaml."""

from typing import Any

import yaml

from harness.process import ROOT


class Template:
    def __init__(self) -> None:
        # This loader ignores tags, so `!Ref X` is `X`.
        self.document: Any = yaml.load((ROOT / "template.yaml").read_text(), yaml.BaseLoader)

    def memory_mb(self, function: str) -> int:
        """`function` is a name such as `agent-card`."""
        resource = self.document["Resources"][function.title().replace("-", "")]
        settings = self.document.get("Globals", {}).get("Function", {}) | resource["Properties"]
        size = settings.get("MemorySize", 128)
        parameter = self.document.get("Parameters", {}).get(size)
        return int(parameter["Default"] if parameter else size)

    def alarm_metrics(self) -> int:
        """An alarm is billed for each metric that it reads."""
        resources = self.document["Resources"].values()
        alarms = [it["Properties"] for it in resources if it["Type"] == "AWS::CloudWatch::Alarm"]
        return sum(
            sum("MetricStat" in metric for metric in alarm.get("Metrics", [])) or 1
            for alarm in alarms
        )
