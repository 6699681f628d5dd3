"""An agent whose certificate nobody vouches for, behind a real TLS handshake."""

import socketserver
import ssl
import subprocess
from contextlib import suppress

import pytest

from clients.plain import status_text
from harness.gateway import gateway
from harness.process import serving


class Handshake(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.connections.append(self.client_address)
        self.request.settimeout(120)
        with suppress(OSError), self.server.tls.wrap_socket(self.request, server_side=True) as it:
            self.server.received += it.recv(4096)


@pytest.fixture
def self_signed(tmp_path):
    """The certificate is right in all but its issuer."""
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=127.0.0.1"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    )
    command = [*request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, capture_output=True, check=True)
    server = socketserver.TCPServer(("127.0.0.1", 0), Handshake)
    server.connections, server.received = [], b""
    server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.tls.load_cert_chain(certificate, key)
    with serving(server):
        yield server


@pytest.fixture
def front(tmp_path, self_signed):
    url = f"https://127.0.0.1:{self_signed.server_address[1]}/v1"
    agent = {"backend": "openai", "url": url, "model": "m", "apiKey": "not-for-strangers"}
    with gateway(tmp_path, {"agents": {"llm": agent}, "peers": {"buyer": {}}}) as started:
        yield started


def test_the_task_fails_after_one_attempt_and_names_the_certificate(front, self_signed):
    task = front.task("buyer", front.send("buyer", "Hello", wait=False)["id"], "FAILED")
    assert "certificate" in status_text(task)
    assert "UnknownIssuer" in front.cli("tasks", "show", task["id"])["failure"]["message"]
    assert (len(self_signed.connections), self_signed.received) == (1, b"")


def test_doctor_names_the_certificate(front):
    (finding,) = (it for it in front.cli("doctor", check=False) if it["check"] == "agent llm")
    assert not finding["ok"]
    assert "certificate" in finding["detail"]
