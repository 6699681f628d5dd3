"""`serve` with the real programs around it: Hermes, PostgreSQL's TLS and tools, and PgBouncer."""

import base64
import json
import shutil
import signal
import ssl
import subprocess
import uuid

import grpc
import httpx
import pytest
from a2a.types import a2a_pb2, a2a_pb2_grpc

from clients.plain import state
from harness.gateway import answer
from harness.postgres import WRAPPER, postgres, run
from harness.process import eventually, free_port, is_listening, running
from harness.serve import KEY, SelfHosted

ECHO = {"agents": {"echo": {"backend": "echo"}}, "peers": {"buyer": {}}}


def certificate(folder, name, issuer=None, host="localhost"):
    """Returns the certificate's file and the key's. With no issuer, it is a CA's."""
    files = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"]
    command += ["-subj", f"/CN={name}", "-out", files[0], "-keyout", files[1]]
    if issuer:
        command += ["-CA", issuer[0], "-CAkey", issuer[1], "-addext", f"subjectAltName=DNS:{host}"]
        command += ["-addext", "basicConstraints=critical,CA:FALSE"]
    else:
        command += ["-addext", "keyUsage=critical,keyCertSign,digitalSignature"]
    subprocess.run(command, check=True, capture_output=True)
    return files


def llm(model):
    agent = {"backend": "openai", "url": model.url, "model": "scripted"}
    return {"agents": {"llm": agent}, "peers": {"buyer": {}}}


def test_hermes_is_served_over_https_and_an_approval_outlives_a_restart(
    hosted, hermes_server, tmp_path, monkeypatch
):
    authority = certificate(tmp_path, "ca")
    chain, key = certificate(tmp_path, "gateway", authority)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority[0]))
    hosted.url, rpc = f"https://localhost:{hosted.port}/", f"localhost:{free_port()}"
    options = ["--tls-cert", chain, "--tls-key", key, "--url", hosted.url, "--grpc", rpc]
    hosted.apply({"agents": {"ops": hermes_server.agent()}, "peers": {"buyer": {}}})
    folder = hermes_server.removable("served")

    with hosted.serve(*options) as server:
        assert all(check["ok"] for check in hosted.cli("doctor"))
        task = hosted.send("buyer", "[[tool=rm name=served]]", wait=False)
        (approval,) = eventually(lambda: hosted.cli("approvals", "list"), "the approval")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0
    assert "rm -rf ./scratch_served" in approval["request"] and folder.exists()

    with hosted.serve(*options):
        hosted.cli("approvals", "approve", approval["approvalId"])
        hosted.task("buyer", task["id"], "COMPLETED")
        assert not folder.exists()

        trust = grpc.ssl_channel_credentials(authority[0].read_bytes())
        with grpc.secure_channel(rpc, trust) as channel:
            token = [("authorization", f"Bearer {hosted.tokens['buyer']}")]
            request = a2a_pb2.GetTaskRequest(id=task["id"])
            found = a2a_pb2_grpc.A2AServiceStub(channel).GetTask(request, metadata=token)
        assert found.status.state == a2a_pb2.TASK_STATE_COMPLETED

        certificate(tmp_path, "gateway", authority)
        served = lambda: ssl.get_server_certificate(("127.0.0.1", hosted.port))
        eventually(lambda: served() == chain.read_text(), "the renewed certificate")


def test_each_sslmode_checks_what_it_says(tmp_path):
    authority, stranger = certificate(tmp_path, "ca"), certificate(tmp_path, "stranger")
    chain, key = certificate(tmp_path, "db", authority)
    own = certificate(tmp_path, "owner", authority)
    files = {"ssl_cert_file": chain, "ssl_key_file": key, "ssl_ca_file": authority[0]}
    with postgres(tmp_path, ssl="on", **files) as server:
        server.sql("CREATE ROLE owner LOGIN PASSWORD 'p@ss/w?rd'; CREATE DATABASE app OWNER owner")
        rules = "host all test all trust\nhostssl app owner all scram-sha-256\n"
        (server.data / "pg_hba.conf").write_text(rules + "hostssl postgres owner all cert\n")
        server.stop()
        server.start()

        def problem(host, options, database="app"):
            url = f"postgresql://owner:p@ss/w?rd@{host}:{server.port}/{database}?{options}"
            try:
                SelfHosted.on(url, tmp_path).apply(ECHO)
            except RuntimeError as error:
                assert "p@ss" not in str(error)
                return str(error)
            return "none"

        ours, theirs = (f"sslrootcert={it[0]}" for it in (authority, stranger))
        for host, options, expected in [
            ("localhost", f"sslmode=verify-full&{ours}", "none"),
            ("127.0.0.1", f"sslmode=verify-full&{ours}", "not valid for name"),
            ("127.0.0.1", f"sslmode=verify-ca&{ours}", "none"),
            ("localhost", f"sslmode=verify-full&{theirs}", "UnknownIssuer"),
            ("localhost", f"sslmode=require&{theirs}", "UnknownIssuer"),
            ("localhost", "sslmode=verify-full", "UnknownIssuer"),
            ("localhost", "sslmode=verify-full&sslrootcert=none.pem", "sslrootcert=none.pem"),
            ("localhost", "sslmode=require&channel_binding=require", "none"),
            ("localhost", "", "none"),
            ("localhost", "sslmode=disable", "no encryption"),
        ]:
            assert expected in problem(host, options), options
        server.sql("GRANT CREATE ON DATABASE postgres TO owner")
        assert "client certificate" in problem("localhost", ours, "postgres")
        assert problem("localhost", f"sslcert={own[0]}&sslkey={own[1]}", "postgres") == "none"

        # Self-signed, as PostgreSQL's manual makes one.
        server.settings |= {"ssl_cert_file": stranger[0], "ssl_key_file": stranger[1]}
        server.stop()
        server.start()
        assert problem("localhost", f"sslmode=verify-full&{theirs}") == "none"
        assert "certificate" in problem("localhost", f"sslmode=verify-full&{ours}")


def test_a_backup_holds_no_secret_and_restores_whole(hosted, database_server, model):
    secrets = [f"{kind}-{uuid.uuid4().hex}" for kind in ("key", "query", "hook", "auth", "said")]
    key, in_query, hook_token, credentials, said = secrets
    config = llm(model)
    config["agents"]["llm"] |= {"apiKey": key}
    config["agents"]["other"] = config["agents"]["llm"] | {"url": f"{model.url}?key={in_query}"}
    config["peers"]["buyer"] = {"webhooks": ["http://127.0.0.1:9"]}
    hosted.apply(config | {"defaultAgent": "llm"})
    with hosted.serve():
        task = hosted.send("buyer", f"{said} [[tokens=2]]")
        hook = {"taskId": task["id"], "url": "http://127.0.0.1:9", "token": hook_token}
        hook["authentication"] = {"scheme": "Bearer", "credentials": credentials}
        assert "result" in hosted.rpc("buyer", "CreateTaskPushNotificationConfig", hook)
        dump = run("pg_dump", "--no-owner", hosted.variables["A2A_GATEWAY_DATABASE"])

    assert task["id"] in dump
    for secret in [*secrets, hosted.tokens["buyer"], KEY]:
        forms = [secret, secret.encode().hex(), base64.b64encode(secret.encode()).decode()[:24]]
        assert not any(form in dump for form in forms), secret

    hosted.variables["A2A_GATEWAY_DATABASE"] = database_server.create("restored")
    database_server.sql(dump, "restored")
    with hosted.serve():
        assert hosted.task("buyer", task["id"], "COMPLETED") == task
        assert state(hosted.send("buyer", "[[tokens=1]]")) == "COMPLETED"


def test_calls_get_503_while_the_database_is_down_and_a_run_keeps_its_answer(tmp_path, model):
    with postgres(tmp_path) as database:
        hosted, hold = SelfHosted.on(database.url(), tmp_path), uuid.uuid4().hex
        hosted.apply(llm(model))
        with hosted.serve() as server:
            task = hosted.send("buyer", f"[[hold={hold}]]", wait=False)
            eventually(lambda: hold in str(model.log()), "the run")
            database.stop(crash=True)
            model.release(hold)

            def status(method, params):
                call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
                token = {"Authorization": f"Bearer {hosted.tokens['buyer']}"}
                return httpx.post(hosted.endpoint, json=call, headers=token, timeout=60).status_code

            message = {"role": "ROLE_USER", "parts": [{"text": "x"}]}
            assert status("GetTask", {"id": task["id"]}) == 503
            assert status("SendMessage", {"message": message}) == 503
            health = [httpx.get(f"{server.admin}/{it}").status_code for it in ("healthz", "readyz")]
            assert health == [200, 503]
            eventually(lambda: server.metric("database_up") == 0, "the metric")

            database.start()
            eventually(lambda: httpx.get(f"{server.admin}/readyz").is_success, "readiness")
            assert answer(hosted.task("buyer", task["id"], "COMPLETED")) == "t0 t1 t2 "
            eventually(lambda: server.metric("notifications_up") == 1, "notifications")


def test_the_console_works_on_a_database(hosted):
    hosted.apply(ECHO)
    line, variables = hosted.command("console", "--json")
    log = hosted.folder / "console.log"
    with hosted.serve(), running(line, log, variables):
        task = hosted.send("buyer", "Hello")
        printed = eventually(lambda: log.read_text().rpartition("}")[0], "the console")
        url, secret = json.loads(printed + "}")["url"].split("#")
        with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {secret}"}) as http:
            assert http.get("api/overview").json()["url"] == hosted.url
            assert [it["id"] for it in http.get("api/tasks").json()["tasks"]] == [task["id"]]


@pytest.mark.slow
def test_two_servers_stay_right_behind_pgbouncer(hosted, database_server, model):
    assert shutil.which("pgbouncer", path="/usr/sbin:/usr/bin:/usr/local/bin"), "install pgbouncer"
    port, other, folder = free_port(), free_port(), hosted.folder
    (folder / "users").write_text('"test" ""')
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={database_server.port}\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = trust\n"
        f"auth_file = {folder}/users\npool_mode = transaction\ndefault_pool_size = 3\n"
    )
    direct = hosted.variables["A2A_GATEWAY_DATABASE"]
    hosted.variables["A2A_GATEWAY_DATABASE"] = direct.replace(
        str(database_server.port), str(port), 1
    )
    with running([WRAPPER, "pgbouncer", folder / "pgbouncer.ini"], folder / "pgbouncer.log"):
        eventually(lambda: is_listening(port), "PgBouncer")
        hosted.apply(llm(model))
        with hosted.serve() as first, hosted.serve(port=other):
            eventually(lambda: "tasks are polled" in first.log.read_text(), "the warning")
            checks = {it["check"]: it["detail"] for it in hosted.cli("doctor", "--deep")}
            assert "2 without notifications" in checks["servers"]

            held, canceled = uuid.uuid4().hex, uuid.uuid4().hex
            tasks = [hosted.send("buyer", f"[[hold={it}]]", wait=False) for it in (held, canceled)]
            eventually(lambda: canceled in str(model.log()), "the runs")
            hosted.url = f"http://127.0.0.1:{other}/"
            reply = hosted.rpc("buyer", "CancelTask", {"id": tasks[1]["id"]})
            assert state(reply["result"]) == "CANCELED"
            token = {"Authorization": f"Bearer {hosted.tokens['buyer']}"}
            path = f"{hosted.endpoint}/tasks/{tasks[0]['id']}:subscribe"
            with httpx.stream("POST", path, headers=token, timeout=60) as stream:
                model.release(held)
                assert "TASK_STATE_COMPLETED" in stream.read().decode()
