//! Input and backends that try to exhaust the gateway.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn hostile_requests_are_refused_within_a_functions_memory() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    let with_parts = |parts: &str| {
        call("SendMessage", message("", json!({ "parts": "P" })))
            .to_string()
            .replace("\"P\"", parts)
    };
    let deep = "[".repeat(400_000) + &"]".repeat(400_000);
    for (body, code) in [
        (deep.clone(), -32600),
        ("[".repeat(1_000_000), -32700),
        (with_parts(&format!(r#"[{{"data":{deep}}}]"#)), -32602),
        (with_parts(&format!("[{}{{\"raw\":\"\"}}]", r#"{"raw":""},"#.repeat(90_000))), -32602),
        (with_parts(&format!("[{}{{}}]", "{},".repeat(300_000))), -32602),
        (with_parts(r#"[{"text":"\ud800"}]"#), -32602),
        (format!("[{}0]", "0,".repeat(500_000)), -32000),
        (
            format!(r#"{{"jsonrpc":"2.0","id":{},"method":"ListTasks"}}"#, "9".repeat(900_000)),
            -32600,
        ),
        (call(&"m".repeat(900_000), json!({})).to_string(), -32601),
        (call("GetTask", json!({ "id": "i".repeat(900_000) })).to_string(), -32001),
        (call("GetTask", json!({ "id": "i", "historyLength": 1e300 })).to_string(), -32602),
        (
            call("SendMessage", message("x", json!({ "messageId": "m".repeat(900_000) })))
                .to_string(),
            -32602,
        ),
        (call("ListTasks", json!({ "pageToken": "eyJhZnRlciI6MH0" })).to_string(), -32602),
    ] {
        let (_, reply) = ann.exchange(&body).await;
        let reply = reply.get(0).unwrap_or(&reply);
        assert_eq!(reply["error"]["code"], code, "{}", &body[..80]);
        assert!(reply.to_string().len() < 1024);
    }
    assert_eq!(
        ann.post(b"\xff\xfe{".to_vec()).await.json::<serde_json::Value>().await.unwrap()["error"]["code"],
        -32700
    );
    gateway.assert_fits_in_128_mib().await;
    assert!(gateway.stored("task/").await.is_empty());
}

#[tokio::test]
async fn a_backend_that_never_ends_fails_its_task_and_is_stopped() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    for (index, agent) in ["openai", "hermes"].into_iter().enumerate() {
        let flooded = ann.to(agent).send("flood", json!({})).await;
        assert_eq!(
            (state(&flooded), answer(&flooded).len()),
            ("FAILED", 4 << 20),
            "{}",
            reason(&flooded)
        );
        let choked = ann.to(agent).send("line", json!({})).await;
        assert_eq!(reason(&choked), "The agent sent more at once than the gateway takes.");
        gateway.mock.run_is(3 * index + 1, "stopped").await;
        assert_eq!(state(&ann.to(agent).send("empty", json!({})).await), "FAILED");
    }
    gateway.assert_fits_in_128_mib().await;
}

#[tokio::test]
async fn a_backend_that_stalls_or_is_down_times_out() {
    let gateway = Gateway::bare(&[]).await;
    let mut agents = gateway.usual()["agents"].take();
    agents["openai"]["url"] = json!("http://127.0.0.1:9");
    let brief = json!({ "timeoutMs": 4000 });
    gateway
        .apply(
            "default",
            json!({ "agents": agents, "defaults": { "hermes": brief, "openai": brief } }),
        )
        .await;
    let (ann, hermes) = (gateway.peer("ann"), gateway.peer("ann").to("hermes"));
    let (down, stalled) = tokio::join!(ann.send("x", json!({})), hermes.send("hold", json!({})));
    assert_eq!(
        reason(&down),
        "The agent was busy or could not be reached until the task timed out."
    );
    assert_eq!(
        (reason(&stalled), &*answer(&stalled)),
        ("The agent did not finish in time.", "first ")
    );
    gateway.mock.run_is(0, "stopped").await;
}
