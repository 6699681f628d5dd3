"""`a2a-gateway console`."""

import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlencode

from .gateway import Gateway
from .process import eventually, running


@dataclass
class Console:
    url: str
    secret: str
    process: "subprocess.Popen[bytes]"

    def at(self, **place: str) -> str:
        """The address of a place in the page, with the secret."""
        return f"{self.url}{'?' if place else ''}{urlencode(place)}#{self.secret}"


@contextmanager
def console(stack: Gateway, *options: str) -> Iterator[Console]:
    log = stack.folder / f"console-{uuid.uuid4().hex[:8]}.log"
    line, variables = stack.command("console", *options)
    with running(line, log, variables) as process:
        printed = eventually(lambda: log.read_text().rpartition("\n")[0], "the console")
        url, secret = printed.splitlines()[0].split("#")
        yield Console(url, secret, process)
