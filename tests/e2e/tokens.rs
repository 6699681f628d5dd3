use serde_json::{Value, json};

use crate::support::*;

const CHOSEN: &str = "a-token-that-a-person-chose";

async fn put_secret(gateway: &Gateway, peer: &str, value: &str) {
    gateway.put_secret(&format!("default/peers/{peer}"), value).await;
}

async fn secret_reads(gateway: &Gateway) -> Vec<Value> {
    let calls = gateway.record("calls").await.into_iter();
    calls.filter(|call| call["operation"].as_str().unwrap().ends_with("GetSecretValue")).collect()
}

/// The statuses that a new instance gives these tokens.
async fn statuses<const N: usize>(gateway: &Gateway, tokens: [&str; N]) -> Vec<u16> {
    let mut statuses = Vec::new();
    for token in tokens {
        gateway.order("recycle", json!({})).await;
        statuses.push(gateway.peer("ann").with_token(token).knock().await);
    }
    statuses
}

fn with_ann(gateway: &Gateway, ann: Option<Value>) -> Value {
    let mut peers = gateway.usual()["peers"].take();
    peers.as_object_mut().unwrap().remove("ann");
    json!({ "peers": merged(peers, ann.map_or(json!({}), |ann| json!({ "ann": ann }))) })
}

#[tokio::test]
async fn only_a_peers_own_token_is_let_in() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    let response = gateway.http.post(format!("{}a2a/v1", gateway.url)).send().await.unwrap();
    assert_eq!(
        (response.status().as_u16(), &response.headers()["www-authenticate"]),
        (401, &"Bearer".parse().unwrap())
    );
    for wrong in [
        &ann.token.replace("_ann_", "_bob_"),
        &ann.token[..ann.token.len() - 1],
        SECRET,
        "${UNSET_AND_QUITE_LONG_NAME}",
    ] {
        assert_eq!(ann.with_token(wrong).knock().await, 401);
    }
    let relaxed = gateway
        .http
        .post(format!("{}a2a/v1", gateway.url))
        .header("authorization", format!("bearer   {}", ann.token));
    assert_eq!(relaxed.json(&call("ListTasks", json!({}))).send().await.unwrap().status(), 200);
    assert!(!gateway.process.log().contains(&ann.token));
}

#[tokio::test]
async fn applying_again_undoes_no_rotation_or_revocation() {
    let gateway = Gateway::with(json!({})).await;
    let (issued, chosen) =
        (gateway.peer("ann").token, with_ann(&gateway, Some(json!({ "token": CHOSEN }))));
    gateway.apply("default", chosen.clone()).await;
    assert_eq!(statuses(&gateway, [&issued, CHOSEN]).await, [401, 200]);

    let token = async |arguments: &[&str]| {
        gateway.json(arguments).await["token"].as_str().unwrap().to_owned()
    };
    let rotated = token(&["peer", "rotate", "ann"]).await;
    assert_eq!(token(&["peer", "token", "ann"]).await, rotated);
    assert_eq!(statuses(&gateway, [CHOSEN, &rotated]).await, [200, 200]);
    let after_leak = token(&["peer", "rotate", "ann", "--now"]).await;
    assert_eq!(gateway.apply("default", chosen.clone()).await["changes"], json!([]));
    assert_eq!(statuses(&gateway, [CHOSEN, &rotated, &after_leak]).await, [401, 401, 200]);
    gateway.json(&["peer", "revoke", "ann"]).await;
    gateway.apply("default", chosen).await;
    assert_eq!(statuses(&gateway, [CHOSEN, &after_leak]).await, [401, 401]);
}

#[tokio::test]
async fn a_peer_that_is_added_again_inherits_nothing() {
    let gateway = Gateway::with(json!({})).await;
    let old = gateway.peer("ann");
    let task = old.send("a fact", json!({ "contextId": "c" })).await;
    assert_eq!(
        gateway.apply("default", with_ann(&gateway, None)).await["changes"],
        json!(["- peer ann"])
    );
    assert_eq!(statuses(&gateway, [&old.token]).await, [401]);
    gateway.apply("default", json!({})).await;
    assert_eq!(statuses(&gateway, [&old.token]).await, [401]);
    assert_eq!(gateway.peer("ann").refusal("GetTask", id_of(&task)).await, -32001);
    gateway.peer("ann").send("what fact?", json!({ "contextId": "c" })).await;
    assert_eq!(items(&gateway.mock.last_run().request["messages"]).len(), 1);
}

#[tokio::test]
async fn a_token_written_by_hand_takes_over_and_ends_open_streams() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    let mut stream = ann.stream("SendStreamingMessage", message("hold", json!({}))).await;
    stream.task().await;
    put_secret(&gateway, "ann", &format!("{CHOSEN}\n")).await;
    eventually("the new token", async || {
        (ann.with_token(CHOSEN).knock().await == 200).then_some(())
    })
    .await;
    let (_, last) = stream.rest().await.pop().unwrap();
    assert!(last["error"]["message"].as_str().unwrap().contains("no longer accepted"), "{last}");
    assert_eq!(statuses(&gateway, [&ann.token, CHOSEN]).await, [401, 200]);
}

#[tokio::test]
async fn a_rotation_is_safe_to_repeat_and_yields_to_a_revocation() {
    let gateway = Gateway::with(json!({})).await;
    let step = async |version: &str, step: &str| {
        let event = json!({ "SecretId": "test/default/peers/ann", "ClientRequestToken": version, "Step": format!("{step}Secret") });
        let invoke = gateway
            .http
            .post(format!("{}/2015-03-31/functions/test-rotate-token/invocations", gateway.aws));
        !invoke.json(&event).send().await.unwrap().headers().contains_key("x-amz-function-error")
    };
    let ann = gateway.peer("ann");
    assert!(step("set up without rotating", "test").await);
    for name in ["create", "create", "set", "set", "test", "finish", "finish", "create"] {
        assert!(step("v2", name).await, "{name}");
        assert_eq!(ann.knock().await, 200);
    }
    let rotated = gateway.run(&["peer", "token", "ann"]).await.unwrap();
    assert_ne!(rotated.trim(), ann.token);
    assert_eq!(
        ann.with_token(rotated.trim()).knock().await,
        200,
        "refused by an instance that had just read the old secret"
    );

    assert!(step("v3", "create").await);
    gateway.json(&["peer", "revoke", "ann"]).await;
    assert!(!step("v3", "finish").await);
    assert!(step("v4", "create").await && step("v4", "finish").await);
    assert!(gateway.run(&["peer", "token", "ann"]).await.unwrap_err().contains("no valid token"));
}

/// `WRONG_TOKENS=10000` is the documented measurement.
#[tokio::test]
async fn wrong_tokens_cannot_run_up_secrets_manager_calls() {
    let gateway = Gateway::bare(&[]).await;
    let peers: serde_json::Map<_, _> = (0..1000).map(|n| (format!("p{n}"), json!({}))).collect();
    gateway
        .apply("default", json!({ "peers": peers, "agents": { "openai": { "backend": "echo" } } }))
        .await;
    let good = gateway.peer("p0");
    assert_eq!(good.knock().await, 200);
    assert_eq!(
        secret_reads(&gateway).await.iter().map(|call| &call["keys"]).collect::<Vec<_>>(),
        [&json!(["test/default/peers/p0"])]
    );

    let (began, count) = (
        std::time::Instant::now(),
        std::env::var("WRONG_TOKENS").map_or(900, |it| it.parse().unwrap()),
    );
    for n in 0..count {
        let wrong = [
            format!("nameless-{n:032}"),
            format!("a2a_p{}_{n:064}", n % 5),
            format!("a2a_invented{n}_{n:064}"),
        ];
        assert_eq!(good.with_token(&wrong[n % 3]).knock().await, 401);
        if n % 50 == 0 {
            assert_eq!(good.knock().await, 200);
        }
    }
    // Five named peers and one rescan per 5 s, which is at most 78 calls in a minute.
    let (calls, seconds) = (secret_reads(&gateway).await.len(), began.elapsed().as_secs() as usize);
    println!("{count} wrong tokens in {seconds} s caused {calls} calls");
    assert!(calls <= 6 * (seconds / 5 + 1), "{calls} calls in {seconds} s");
}

#[tokio::test]
async fn a_token_can_move_to_another_peer_and_a_disabled_tenant_loses_its_streams() {
    let gateway = Gateway::with(json!({})).await;
    gateway.apply("default", with_ann(&gateway, Some(json!({ "token": CHOSEN })))).await;
    gateway.apply("default", with_ann(&gateway, None)).await;
    put_secret(&gateway, "bob", CHOSEN).await;
    let bob = gateway.peer("bob").with_token(CHOSEN);
    let mut stream = bob.stream("SendStreamingMessage", message("hold", json!({}))).await;
    stream.task().await;
    gateway.apply("default", json!({ "enabled": false })).await;
    let (_, last) = stream.rest().await.pop().unwrap();
    assert!(last["error"]["message"].as_str().unwrap().contains("no longer accepted"), "{last}");
}

#[tokio::test]
async fn one_unreadable_secret_locks_out_only_its_own_peer() {
    let gateway = Gateway::with(json!({})).await;
    gateway.make_unreadable("default/peers/bob").await;
    let ann = gateway.peer("ann");
    assert_eq!(ann.with_token("a-wrong-token-that-starts-a-rescan").knock().await, 401);
    assert_eq!((ann.knock().await, gateway.peer("bob").knock().await), (200, 503));
}

#[tokio::test]
async fn a_token_that_another_peer_still_holds_is_refused() {
    let gateway = Gateway::with(json!({})).await;
    let issued = gateway.peer("bob").token;
    gateway.apply("default", with_ann(&gateway, Some(json!({ "token": CHOSEN })))).await;
    for (token, holder) in [(CHOSEN, "ann"), (&issued, "bob")] {
        let mut config = gateway.usual();
        config["peers"]["zed"] = json!({ "token": token });
        std::fs::write(gateway.folder.path().join("shared.json5"), config.to_string()).unwrap();
        let complaint = gateway.run(&["apply", "shared.json5"]).await.unwrap_err();
        assert!(
            complaint.contains(&format!("peers.zed.token: {holder} has the same")),
            "{complaint}"
        );
    }
}
