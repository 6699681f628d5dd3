"""Rotating and ending tokens, with ministack as Secrets Manager. These wait on the real clock."""

import threading
import time
import uuid
from contextlib import contextmanager

import httpx
import pytest

from harness.gateway import gateway
from harness.ministack import ROTATION_STEPS, client, ministack, rotation_step
from harness.process import eventually

pytestmark = pytest.mark.slow

SECRET = "test/default/peers/buyer"
CONFIG = {
    "tokenOverlapMinutes": 1,
    "agents": {"echo": {"backend": "echo"}},
    "peers": {"buyer": {}, "other": {}},
}


@pytest.fixture
def host(tmp_path):
    with (
        ministack(tmp_path / "ministack") as endpoint,
        gateway(tmp_path, CONFIG, "--secrets-endpoint", endpoint) as host,
    ):
        assert status(host, host.tokens["buyer"]) == 200
        yield host


@pytest.fixture
def secrets(host):
    return client("secretsmanager", host.aws)


def status(host, token):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.get(f"{host.endpoint}/tasks", headers=headers, timeout=30).status_code


def current_token(host):
    return host.cli("peer", "token", "buyer")["token"]


def last_accepted(host, token):
    """Calls until the token is refused, and returns when the last accepted call began."""
    last, give_up = time.monotonic(), time.monotonic() + 120
    while (began := time.monotonic()) < give_up:
        if (code := status(host, token)) != 200:
            assert code == 401
            return last
        last = began
        time.sleep(0.25)
    raise AssertionError("the token still works")


@contextmanager
def steady_calls(host, token):
    """Calls five times a second with whatever `token()` gives, and yields the outcomes."""
    outcomes, done = [], threading.Event()

    def call():
        while not done.wait(0.2) and len(outcomes) < 1000:
            try:
                outcomes.append(status(host, token()))
            except (httpx.HTTPError, RuntimeError) as error:
                outcomes.append(repr(error))

    caller = threading.Thread(target=call)
    caller.start()
    try:
        yield outcomes
    finally:
        done.set()
        caller.join()


def test_a_rotation_refuses_no_call_and_ends_the_old_token_after_the_overlap(host, secrets):
    old, version = host.tokens["buyer"], str(uuid.uuid4())
    # One peer reads its secret before each call, and one is slow to notice.
    with steady_calls(host, lambda: current_token(host)) as prompt:
        with steady_calls(host, lambda: old) as slow:
            began = time.monotonic()
            for step in ROTATION_STEPS:
                for _ in range(2):
                    rotation_step(host.aws, SECRET, version, step)
                    time.sleep(0.5)
            finished = time.monotonic()
            assert current_token(host) != old
            assert status(host, current_token(host)) == 200
        ended = last_accepted(host, old)

    assert set(prompt) == set(slow) == {200}
    assert began + 55 < ended < finished + 60
    stages = secrets.describe_secret(SecretId=SECRET)["VersionIdsToStages"]
    assert stages[version] == ["AWSCURRENT"]
    assert '"peer":"buyer","step":"Finish"' in (host.folder / "test-host.log").read_text()
    print(f"{len(prompt) + len(slow)} calls; the old token lasted {ended - began:.1f} s")


def test_put_secret_value_replaces_the_token_within_30_s(host, secrets):
    new = "any strong string that names no peer"
    secrets.put_secret_value(SecretId=SECRET, SecretString=new)
    changed = time.monotonic()
    lasted = last_accepted(host, host.tokens["buyer"]) - changed
    assert lasted < 30
    assert status(host, new) == 200
    print(f"the old token lasted {lasted:.1f} s")


def test_a_revoked_token_stops_within_30_s_and_nothing_brings_it_back(host):
    host.cli("peer", "revoke", "buyer")
    revoked = time.monotonic()
    lasted = last_accepted(host, host.tokens["buyer"]) - revoked
    assert lasted < 30

    version = str(uuid.uuid4())
    for step in ROTATION_STEPS:
        rotation_step(host.aws, SECRET, version, step)
    host.apply(CONFIG)
    with pytest.raises(RuntimeError, match="no valid token"):
        current_token(host)
    assert status(host, host.tokens["other"]) == 200
    print(f"the token lasted {lasted:.1f} s")


def test_a_revocation_during_a_rotation_stands(host, secrets):
    version = str(uuid.uuid4())
    rotation_step(host.aws, SECRET, version, "createSecret")
    host.cli("peer", "revoke", "buyer")
    with pytest.raises(RuntimeError, match="abandoned"):
        rotation_step(host.aws, SECRET, version, "finishSecret")
    with pytest.raises(RuntimeError, match="no valid token"):
        current_token(host)
    assert not secrets.describe_secret(SecretId=SECRET)["VersionIdsToStages"].get(version)


def test_a_peer_added_again_in_the_deletion_window_inherits_nothing(host, secrets):
    old, task = host.tokens["buyer"], host.send("buyer", "Mine")
    host.apply(CONFIG | {"peers": {"other": {}}})
    removed = time.monotonic()
    assert "DeletedDate" in secrets.describe_secret(SecretId=SECRET)
    assert last_accepted(host, old) - removed < 30

    host.apply(CONFIG)
    assert "DeletedDate" not in secrets.describe_secret(SecretId=SECRET)
    eventually(lambda: status(host, host.tokens["buyer"]) == 200, "the new token", seconds=10)
    assert status(host, old) == 401
    assert host.rpc("buyer", "GetTask", {"id": task["id"]})["error"]["code"] == -32001
