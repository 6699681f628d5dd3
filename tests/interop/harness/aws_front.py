"""What AWS puts in front of an agent: it checks each signature with botocore, and passes the call on."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from .process import serving

SESSION = "x-amzn-bedrock-agentcore-runtime-session-id"
SIGNATURE = re.compile(r"Credential=(.*?)/\d+/(.*?)/(.*?)/aws4_request, SignedHeaders=(.*?),")


@dataclass
class Call:
    path: str
    headers: dict[str, str]
    body: bytes
    botocores: str
    """The `Authorization` header that botocore makes for the same request."""


class AwsFront(ThreadingHTTPServer):
    def __init__(self, target: str, secret: str) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.target, self.secret = target, secret
        self.calls: list[Call] = []


class Handler(BaseHTTPRequestHandler):
    server: AwsFront

    def botocores(self, body: bytes) -> str:
        key, region, service, signed = SIGNATURE.findall(self.headers["Authorization"])[0]
        headers = {name: self.headers[name] for name in signed.split(";") if name != "host"}
        request = AWSRequest(self.command, self.server.url + self.path, headers, body)
        request.context["timestamp"] = self.headers["X-Amz-Date"]
        signer = SigV4Auth(Credentials(key, self.server.secret), service, region)
        text = signer.string_to_sign(request, signer.canonical_request(request))
        signer._inject_signature_to_request(request, signer.signature(text, request))
        return str(request.headers["Authorization"])

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        call = Call(self.path, headers, body, self.botocores(body))
        self.server.calls.append(call)
        if call.botocores != headers["authorization"]:
            # AWS quotes the request that it expected, with the session's token.
            self.begin(403, "application/json")
            self.wfile.write(json.dumps({"message": f"Signature mismatch: {headers}"}).encode())
            return
        passed = {k: v for k, v in headers.items() if k not in {"authorization", "host"}}
        with (
            httpx.stream(
                "POST", self.server.target, content=body, headers=passed, timeout=180
            ) as reply,
            suppress(ConnectionError),
        ):
            self.begin(reply.status_code, reply.headers["Content-Type"])
            for chunk in reply.iter_bytes():
                self.wfile.write(chunk)

    def begin(self, status: int, media_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", media_type)
        self.end_headers()

    def log_message(self, format: str, *_: object) -> None:
        pass


@contextmanager
def aws_front(target: str, secret: str) -> Iterator[AwsFront]:
    """`target` gets every call that is signed with `secret`, whatever its path."""
    with serving(AwsFront(target, secret)) as front:
        yield front
