"""`cargo install`, from a git URL and from packaged crates. Both build the command line anew."""

import shutil
import subprocess
import tarfile

import pytest

from harness.postgres import postgres
from harness.process import ROOT, environment, eventually, running
from harness.serve import SelfHosted

pytestmark = pytest.mark.slow

# Kept between runs, and apart from target/debug, which has other features.
BUILD = ROOT / "target" / "install"


def run(folder, *command, **variables):
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment(CARGO_TARGET_DIR=str(BUILD), **variables),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def install_and_send(folder, *source):
    # Cargo takes a git checkout for unchanging, and would reuse our crates from an older commit.
    for built in BUILD.glob("debug/build/a2a-gateway*"):
        shutil.rmtree(built)
    run(folder, "cargo", "install", "--debug", "--root", folder, *source)
    binary, log = folder / "bin" / "a2a-gateway", folder / "dev.log"
    with running([binary, "dev", "--port", "0"], log, cwd=folder):
        eventually(lambda: "curl " in log.read_text(), "dev")
        on_dev = run(folder, binary, "send", "Hello")
    with postgres(folder) as database:
        variables = SelfHosted.on(database.url(), folder).variables
        run(folder, binary, "init")
        run(folder, binary, "apply", "gateway.json5", **variables)
        with running([binary, "serve", "--listen", "127.0.0.1:0"], log, variables, folder):
            eventually(lambda: '"serving"' in log.read_text(), "serve")
            return on_dev, run(folder, binary, "send", "Hello", **variables)


def test_from_a_git_url(tmp_path):
    # Cargo will not check out from git when it is offline, even from a local URL.
    source = ["--locked", "--git", ROOT.as_uri(), "a2a-gateway"]
    assert install_and_send(tmp_path, *source) == ("Hello\n",) * 2


def test_from_packaged_crates(tmp_path):
    package = ["cargo", "package", "--offline", "--workspace", "--exclude", "a2a-gateway-tests"]
    run(ROOT, *package, "--no-verify", "--allow-dirty", "--exclude-lockfile")
    folders = {}
    for crate in (BUILD / "package").glob("*.crate"):
        with tarfile.open(crate) as archive:
            archive.extractall(tmp_path, filter="data")
        folders[crate.stem.rpartition("-")[0]] = tmp_path / crate.stem
    cli = folders.pop("a2a-gateway")
    # The unpacked crates stand in for a registry that has them.
    patches = [f'--config=patch.crates-io.{name}.path="{path}"' for name, path in folders.items()]
    assert install_and_send(tmp_path, "--offline", "--path", cli, *patches) == ("Hello\n",) * 2
