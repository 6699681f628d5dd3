"""A real PostgreSQL of a test's own."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .process import ROOT, eventually, free_port, running

WRAPPER = ROOT / "tests" / "postgres.sh"


def run(*command: str | Path, stdin: str | None = None) -> str:
    done = subprocess.run(
        [WRAPPER, *command], input=stdin, capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]}: {done.stderr}")
    return done.stdout


class Postgres:
    def __init__(self, folder: Path, settings: dict[str, str], children: ExitStack) -> None:
        self.data, self.port, self.children = folder / "data", free_port(), children
        self.settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": ""} | settings
        folder.mkdir(parents=True, exist_ok=True)
        run("initdb", "--no-sync", "--auth=trust", "--username=test", "-E", "UTF8", self.data)
        self.start()

    def url(self, database: str = "postgres") -> str:
        return f"postgres://test@127.0.0.1:{self.port}/{database}"

    def start(self) -> None:
        options = [f"--{name}={value}" for name, value in self.settings.items()]
        command = [str(WRAPPER), "postgres", "-D", str(self.data), "-p", str(self.port), *options]
        self.log = self.data.with_name("postgres.log")
        self.process = self.children.enter_context(running(command, self.log))
        eventually(self.is_ready, "PostgreSQL")

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"PostgreSQL did not start: {self.log.read_text()}")
        return "ready to accept connections" in self.log.read_text()

    def stop(self, crash: bool = False) -> None:
        """With `crash`, it writes nothing more, and recovers from its log at the next start."""
        self.process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self.process.wait()

    def sql(self, statement: str, database: str = "postgres") -> str:
        return run("psql", "-XAtq", "-v", "ON_ERROR_STOP=1", self.url(database), stdin=statement)

    def create(self, database: str) -> str:
        self.sql(f"CREATE DATABASE {database}")
        return self.url(database)


@contextmanager
def postgres(folder: Path, **settings: str) -> Iterator[Postgres]:
    with ExitStack() as children:
        started = Postgres(folder, settings, children)
        try:
            yield started
        finally:
            started.stop(crash=True)
