//! Agents behind OAuth, SigV4 and AgentCore: the failures that the real ones in `interop` do not give.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

const RUNTIME: &str = "arn:aws:bedrock-agentcore:eu-west-1:123456789012:runtime/quotes-Ab12";

fn header<'a>(request: &'a Request, name: &str) -> &'a str {
    request.headers.get(name).map_or("", |value| value.to_str().unwrap())
}

fn asked<'a>(requests: &'a [Request], path: &str) -> Vec<&'a Request> {
    requests.iter().filter(|request| request.path.starts_with(path)).collect()
}

fn said(request: &Request) -> &str {
    let newest = items(&request.body["messages"]).last().map(|message| &message["content"]);
    newest
        .unwrap_or(&request.body["params"]["message"]["parts"][0]["text"])
        .as_str()
        .unwrap_or_default()
}

fn token(earlier: &[Request]) -> Reply {
    let token = format!("access-token-{}", asked(earlier, "/token").len());
    (200, json!({ "access_token": token, "expires_in": "3599" }).to_string())
}

fn hello() -> Reply {
    let choice = json!({ "message": { "content": "Hello" }, "finish_reason": "stop" });
    (200, json!({ "choices": [choice] }).to_string())
}

async fn behind_oauth(server: &Playback) -> Gateway {
    let client = json!({
        "tokenUrl": format!("{}/token", server.url), "clientId": "the gateway", "clientSecret": SECRET,
        "scope": "a b", "audience": "api",
    });
    server.behind(json!({ "backend": "openai", "model": "m", "apiKey": null, "auth": { "oauth": client } })).await
}

#[tokio::test]
async fn a_token_is_reused_and_renewed_once_after_a_401() {
    let server = Playback::start(|request, earlier| {
        match (said(request), header(request, "authorization")) {
            _ if request.path == "/token" => token(earlier),
            ("revoked", "Bearer access-token-0") | ("never", _) => (401, String::new()),
            ("crash", bearer) => {
                (500, json!({ "error": format!("cannot serve {bearer}") }).to_string())
            }
            _ => hello(),
        }
    })
    .await;
    let gateway = behind_oauth(&server).await;
    let ann = gateway.peer("ann");
    // Another instance would have a token of its own, so each case is judged by its own requests.
    for (text, ending, expected_calls) in
        [("revoked", "COMPLETED", 2), ("never", "FAILED", 2), ("crash", "FAILED", 1)]
    {
        let task = ann.send(text, json!({})).await;
        let calls = server.requests().iter().filter(|request| said(request) == text).count();
        assert_eq!((state(&task), calls), (ending, expected_calls), "{text}");
        assert!(!gateway.shown(&task).await.to_string().contains("access-token"));
    }
    let before = asked(&server.requests(), "/token").len();
    for _ in 0..10 {
        assert_eq!(answer(&ann.send("hi", json!({})).await), "Hello");
    }
    assert!(asked(&server.requests(), "/token").len() < before + 5);

    let first = server.requests().remove(0);
    assert_eq!(
        first.form,
        json!({ "grant_type": "client_credentials", "scope": "a b", "audience": "api" })
    );
    // "the+gateway", a colon and the secret.
    assert!(
        header(&first, "authorization").starts_with("Basic dGhlK2dhdGV3YXk6YmFja2VuZC1zZWNyZXQt")
    );
    assert!(
        asked(&server.requests(), "/chat").iter().all(|it| !format!("{it:?}").contains(SECRET))
    );
    assert!(!json!(gateway.stored("").await).to_string().contains(SECRET));
}

#[tokio::test]
async fn a_token_endpoint_may_be_down_for_a_while_and_want_the_secret_in_the_form() {
    let server = Playback::start(|request, earlier| match request.path.as_str() {
        "/token" if earlier.is_empty() => (503, String::new()),
        "/token" if request.form["client_secret"] == SECRET => token(earlier),
        "/token" => (401, json!({ "error": "invalid_client" }).to_string()),
        _ => hello(),
    })
    .await;
    let gateway = behind_oauth(&server).await;
    let ann = gateway.peer("ann");
    let tasks = join_all((0..3).map(|_| ann.send("hi", json!({})))).await;
    assert!(tasks.iter().all(|task| answer(task) == "Hello"), "{tasks:?}");
    assert_eq!(asked(&server.requests(), "/chat").len(), 3);
}

#[tokio::test]
async fn a_refused_client_fails_the_task_and_doctor_with_the_endpoints_words() {
    let server = Playback::start(|request, _| match request.form.get("client_secret") {
        Some(secret) => (
            400,
            json!({ "error": "invalid_scope", "error_description": format!("not for {secret}") })
                .to_string(),
        ),
        None => (401, json!({ "error": "invalid_client" }).to_string()),
    })
    .await;
    let gateway = behind_oauth(&server).await;
    let task = gateway.peer("ann").send("hi", json!({})).await;
    assert_eq!(
        (state(&task), reason(&task)),
        ("FAILED", "The agent's token endpoint gave no token.")
    );
    assert_eq!(gateway.shown(&task).await["failure"]["message"], r#"not for "[hidden]""#);
    let findings = gateway.findings().await;
    assert!(
        findings.contains(
            "FAIL  agent it: The agent's token endpoint gave no token. (HTTP 400: invalid_scope"
        ),
        "{findings}"
    );
    assert_eq!(asked(&server.requests(), "/chat").len(), 0);
}

#[tokio::test]
async fn agentcore_gets_a_session_for_each_context_and_only_what_started_nothing_is_sent_again() {
    let server = Playback::start(|request, earlier| {
        let tries = earlier.iter().filter(|it| said(it) == said(request)).count();
        let error = |status, code: i32| {
            (status, json!({ "jsonrpc": "2.0", "id": "1", "error": { "code": code, "message": "m" } }).to_string())
        };
        match (said(request), tries) {
            ("starting", 0) => error(409, -32054),
            ("throttled", 0) => error(429, -32053),
            ("missing" | "", _) => error(404, -32051),
            ("invalid", _) => error(400, -32052),
            ("crash", _) => error(424, -32055),
            ("denied", _) => (403, json!({ "Message": "no" }).to_string()),
            _ => {
                let reply = json!({ "messageId": "r", "role": "ROLE_AGENT", "parts": [{ "text": "Hello" }] });
                (200, json!({ "jsonrpc": "2.0", "id": "1", "result": { "message": reply } }).to_string())
            }
        }
    })
    .await;
    let url = format!("{}/runtimes/{RUNTIME}/invocations/?qualifier=DEFAULT", server.url);
    let auth = json!({ "aws": "bedrock-agentcore", "region": "eu-west-1" });
    let gateway =
        server.behind(json!({ "backend": "a2a", "url": url, "apiKey": null, "auth": auth })).await;
    let (ann, bob) = (gateway.peer("ann"), gateway.peer("bob"));
    for (text, words, calls) in [
        ("starting", "", 2),
        ("throttled", "", 2),
        ("missing", "AgentCore has no such runtime", 1),
        ("invalid", "AgentCore refused the request", 1),
        ("crash", "The agent failed inside AgentCore", 1),
        ("denied", "The agent refused the request (HTTP 403)", 1),
    ] {
        let task = ann.send(text, json!({ "contextId": text })).await;
        assert_eq!(state(&task), if words.is_empty() { "COMPLETED" } else { "FAILED" }, "{text}");
        assert!(reason(&task).starts_with(words), "{task}");
        assert_eq!(server.requests().iter().filter(|it| said(it) == text).count(), calls, "{text}");
    }
    let mut sessions = Vec::new();
    for (peer, context) in [(&ann, "c"), (&ann, "c"), (&ann, "d"), (&bob, "c")] {
        peer.send("hi", json!({ "contextId": context })).await;
        sessions
            .push(header(&server.last(), "x-amzn-bedrock-agentcore-runtime-session-id").to_owned());
    }
    assert!(sessions[0] == sessions[1] && sessions[0].len() == 64);
    assert!(sessions[0] != sessions[2] && sessions[0] != sessions[3]);
    let escaped = RUNTIME.replace(':', "%3A").replace('/', "%2F");
    assert_eq!(server.last().path, format!("/runtimes/{escaped}/invocations?qualifier=DEFAULT"));
    assert!(
        header(&server.last(), "authorization")
            .contains("/eu-west-1/bedrock-agentcore/aws4_request")
    );

    assert!(gateway.findings().await.contains("FAIL  agent it: AgentCore has no such runtime"));
}

#[tokio::test]
async fn a_cancel_gets_through_with_the_scope_that_an_apply_has_put_right() {
    let server = Playback::start(|request, earlier| {
        let is_renamed = earlier.iter().any(|it| it.path == "/rename");
        let task = |state: &str| json!({ "id": "t", "contextId": "c", "status": { "state": format!("TASK_STATE_{state}") } });
        let result = match request.body["method"].as_str() {
            None if is_renamed && request.form["scope"] == "old" => return (400, json!({ "error": "invalid_scope" }).to_string()),
            None => return token(earlier),
            Some("CancelTask") => task("CANCELED"),
            Some("GetTask") => task("INPUT_REQUIRED"),
            Some(_) => json!({ "task": task("INPUT_REQUIRED") }),
        };
        (200, json!({ "jsonrpc": "2.0", "id": "1", "result": result }).to_string())
    })
    .await;
    let config = |scope: &str| {
        let client = json!({ "tokenUrl": format!("{}/token", server.url), "clientId": "c", "clientSecret": SECRET, "scope": scope });
        let agent = json!({ "backend": "a2a", "url": server.url, "pauses": "questions", "auth": { "oauth": client } });
        json!({ "agents": { "openai": agent }, "peers": { "ann": {} } })
    };
    let gateway = Gateway::with(config("old")).await;
    let task = gateway.peer("ann").send("hi", json!({})).await;
    gateway.http.get(format!("{}/rename", server.url)).send().await.unwrap();
    gateway.apply("default", config("new")).await;
    gateway.peer("ann").result("CancelTask", id_of(&task)).await;
    let is_canceled = || server.requests().iter().any(|it| it.body["method"] == "CancelTask");
    eventually("the cancel", async || is_canceled().then_some(())).await;
}
