"""Runs the examples of docs/calling.md, each in the environment of the package that it shows."""

import json
import re
import select
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from harness.process import ROOT, TOOLS, environment

RUNNER = Path(__file__).with_name("snippet_runner.py")
QUESTION = "How far is the depot?"
"""What every example asks."""
PATIENCE = 300
"""Seconds. It only keeps a failure from hanging."""

# By default these frameworks report usage, trace, look for updates, download tables or read `.env`.
QUIET = {
    "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "ENABLE_INSTRUMENTATION": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "true",
    "LITELLM_LOCAL_BLOG_POSTS": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "true",
    "LITELLM_MODE": "PRODUCTION",
    "OTEL_SDK_DISABLED": "true",
    "PYTHON_DOTENV_DISABLED": "1",
}


@dataclass(frozen=True)
class Snippet:
    language: str
    source: str
    tool: str
    """Its environment, under `.tools`."""

    def edited(self, old: str, new: str) -> "Snippet":
        assert self.source.count(old) == 1, f"{old!r} should be in the example once"
        return replace(self, source=self.source.replace(old, new))

    def steered(self, directives: str) -> "Snippet":
        """With directives for the scripted model after its question."""
        return self.edited(QUESTION, f"{QUESTION} [[{directives}]]")


def examples() -> dict[str, tuple[str, str]]:
    """The language and source of each example, by its heading."""
    page = (ROOT / "docs/calling.md").read_text()
    found = {}
    for heading, body in re.findall(r"(?ms)^##+ (.*?)\n(.*?)(?=^##|\Z)", page):
        if blocks := re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", body):
            (found[heading],) = blocks
    return found


def snippet(heading: str, tool: str = "runner") -> Snippet:
    return Snippet(*examples()[heading], tool)


class Runner:
    def __init__(self, folder: Path, env: dict[str, str], stack: ExitStack) -> None:
        self._folder = folder
        self._env = environment(HOME=str(folder), **QUIET, **env)
        self._stack = stack
        self._pythons: dict[str, subprocess.Popen[str]] = {}

    def printed(self, caller: str, example: Snippet, url: str, token: str) -> str:
        """What the example prints. Different callers may run at the same time."""
        env = {"A2A_URL": url, "A2A_TOKEN": token}
        if example.language == "python":
            return self._in_python(caller, example, env)
        command = {"sh": ["sh", "-c"], "js": ["node", "--input-type=module", "--eval"]}
        done = subprocess.run(
            [*command[example.language], example.source],
            cwd=TOOLS / example.tool,
            env=self._env | env,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _in_python(self, caller: str, example: Snippet, env: dict[str, str]) -> str:
        log = self._folder / f"{caller}.log"
        if caller not in self._pythons:
            with log.open("w") as errors:
                started = subprocess.Popen(
                    [TOOLS / example.tool / "bin/python", "-I", RUNNER],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    text=True,
                    cwd=self._folder,
                    env=self._env,
                )
            self._pythons[caller] = self._stack.enter_context(started)
            self._stack.callback(started.kill)
        python = self._pythons[caller]
        assert python.stdin and python.stdout
        print(json.dumps({"source": example.source, "env": env}), file=python.stdin, flush=True)
        if not select.select([python.stdout], [], [], PATIENCE)[0]:
            python.kill()
        line = python.stdout.readline()
        assert line, f"{caller} died or hung: {log.read_text()}"
        reply = json.loads(line)
        assert not reply["error"], reply["error"]
        return str(reply["printed"])


@contextmanager
def runner(folder: Path, **env: str) -> Iterator[Runner]:
    with ExitStack() as stack:
        yield Runner(folder, env, stack)
