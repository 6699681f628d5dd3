"""An agent whose certificate comes from a private CA, behind a real TLS handshake."""

import json
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from clients.plain import state, status_text
from harness.gateway import gateway
from harness.process import BIN, environment, serving


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.keys.append(self.headers["Authorization"])
        message = {"role": "assistant", "content": "Hi"}
        body = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class TlsServer(HTTPServer):
    def __init__(self, tls):
        super().__init__(("127.0.0.1", 0), Model)
        self.tls, self.connections, self.keys = tls, 0, []

    def get_request(self):
        connection, address = super().get_request()
        self.connections += 1
        connection.settimeout(120)
        return self.tls.wrap_socket(connection, server_side=True), address


@pytest.fixture
def model(tmp_path):
    """Its CA is `ca.pem`."""
    leaf = (
        "-subj /CN=127.0.0.1 -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    )
    for arguments in ["-subj /CN=private -keyout ca.key -out ca.pem", leaf]:
        command = f"openssl req -x509 -newkey rsa:2048 -nodes -days 2 {arguments}"
        subprocess.run(command.split(), cwd=tmp_path, capture_output=True, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with serving(TlsServer(tls)) as server:
        yield server


@pytest.fixture
def config(model):
    url = f"https://127.0.0.1:{model.server_port}/v1"
    agent = {"backend": "openai", "url": url, "model": "m", "apiKey": "not-for-strangers"}
    return {"agents": {"llm": agent}, "peers": {"buyer": {}}}


@pytest.fixture
def front(tmp_path, config):
    with gateway(tmp_path, config) as started:
        yield started


def test_the_task_fails_after_one_attempt_and_names_the_certificate(front, model):
    task = front.task("buyer", front.send("buyer", "Hello", wait=False)["id"], "FAILED")
    assert "certificate" in status_text(task)
    assert "UnknownIssuer" in front.cli("tasks", "show", task["id"])["failure"]["message"]
    assert (model.connections, model.keys) == (1, [])


def test_doctor_names_the_certificate(front):
    (finding,) = (it for it in front.cli("doctor", check=False) if it["check"] == "agent llm")
    assert not finding["ok"]
    assert "certificate" in finding["detail"]


def test_the_agent_is_trusted_with_its_ca_in_the_bundle(tmp_path, config, model):
    with gateway(tmp_path, config, "--ca-bundle", str(tmp_path / "ca.pem")) as front:
        assert state(front.send("buyer", "Hello")) == "COMPLETED"
    assert model.keys == ["Bearer not-for-strangers"]


def test_a_ca_file_is_trusted_for_its_agent_alone(tmp_path, config, model):
    # As people keep it: with Windows line ends, beside the CA's key.
    both = (tmp_path / "ca.key").read_text() + (tmp_path / "ca.pem").read_text()
    (tmp_path / "both.pem").write_text(both, encoding="utf-8-sig", newline="\r\n")
    config["agents"]["own"] = config["agents"]["llm"] | {"caFile": "both.pem"}
    config["bindings"] = [{"peer": f"buyer:{name}", "agent": name} for name in config["agents"]]
    with gateway(tmp_path, config) as front:
        tasks = [front.send("buyer", "Hello", contextId=name) for name in ["own", "llm"]]
    check = [BIN / "a2a-gateway", "check", "--json", tmp_path / "gateway.json5"]
    stored = json.loads(subprocess.check_output(check, env=environment()))["settings"]["agents"]
    assert stored["own"]["ca"].count("BEGIN") == 1
    assert [state(task) for task in tasks] == ["COMPLETED", "FAILED"]


@pytest.mark.parametrize(
    ("name", "trusted", "ending"),
    [
        ("127.0.0.1", "own", "COMPLETED"),
        ("127.0.0.2", "own", "FAILED"),
        ("127.0.0.1", "ca", "FAILED"),
    ],
)
def test_a_self_signed_server_is_trusted_by_its_own_certificate(
    tmp_path, config, model, name, trusted, ending
):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=own -keyout own.key"
    command += f" -out own.pem -addext subjectAltName=IP:{name}"
    subprocess.run(command.split(), cwd=tmp_path, capture_output=True, check=True)
    model.tls.load_cert_chain(tmp_path / "own.pem", tmp_path / "own.key")
    config["agents"]["llm"]["caFile"] = f"{trusted}.pem"
    with gateway(tmp_path, config) as front:
        assert state(front.send("buyer", "Hello")) == ending
