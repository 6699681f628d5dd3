//! Cards, routes, and what peers and tenants cannot see of each other.

use serde_json::{Value, json};

use crate::support::*;

fn skills(card: &Value) -> Vec<&str> {
    items(&card["skills"]).iter().map(|skill| skill["id"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn every_card_names_a_url_that_works() {
    let gateway = Gateway::with(json!({ "exposeAgents": ["openai", "echo"] })).await;
    gateway.apply("acme", json!({})).await;
    let get = |path: &str| gateway.http.get(format!("{}{path}", gateway.url));
    for (tenant, scope, expected) in [
        ("default", "", vec!["openai", "echo"]),
        ("default", "agents/echo/", vec!["echo"]),
        ("acme", "t/acme/", vec!["openai"]),
        ("acme", "t/acme/agents/openai/", vec!["openai"]),
    ] {
        for file in ["agent-card.json", "agent.json"] {
            let card: Value = get(&format!("{scope}.well-known/{file}"))
                .send()
                .await
                .unwrap()
                .json()
                .await
                .unwrap();
            assert_eq!(
                (skills(&card), &card["url"]),
                (expected.clone(), &card["supportedInterfaces"][0]["url"])
            );
            let base = card["url"].as_str().unwrap().strip_suffix("a2a/v1").unwrap().to_owned();
            assert_eq!(base, format!("{}{scope}", gateway.url));
            assert_eq!(
                answer(
                    &Peer { base, ..gateway.peer_of(tenant, "ann") }.send("hi", json!({})).await
                ),
                "hi"
            );
        }
    }
    for hidden in ["agents/hermes/", "agents/nobody/", "t/nobody/", "t/acme/agents/echo/"] {
        assert_eq!(
            get(&format!("{hidden}.well-known/agent.json")).send().await.unwrap().status(),
            404
        );
    }

    let card = || get(".well-known/agent-card.json");
    let etag = card().send().await.unwrap().headers()["etag"].clone();
    assert_eq!(card().header("if-none-match", etag).send().await.unwrap().status(), 304);
    let url = async |request: reqwest::RequestBuilder| {
        request.send().await.unwrap().json::<Value>().await.unwrap()["url"].clone()
    };
    // `serve` has been given its URL.
    let base = if gateway.servers.is_some() { &gateway.url } else { "https://api.example.com/v1/" };
    assert_eq!(url(card().header("host", "api.example.com")).await, format!("{base}a2a/v1"));
    gateway.apply("acme", json!({ "advertisedUrl": "https://agents.example.com/" })).await;
    assert_eq!(
        url(get("t/acme/.well-known/agent.json")).await,
        "https://agents.example.com/t/acme/a2a/v1"
    );
    gateway.apply("acme", json!({ "enabled": false })).await;
    assert_eq!(get("t/acme/.well-known/agent.json").send().await.unwrap().status(), 404);
    assert_eq!(gateway.peer_of("acme", "ann").knock().await, 401);
}

#[tokio::test]
async fn bindings_decide_the_agent_and_a_path_cannot_widen_them() {
    let bindings =
        json!([{ "peer": "ann", "agent": "hermes" }, { "peer": "ann:Urgent", "agent": "crewai" }]);
    let peers = json!({ "ann": { "agents": ["echo"] }, "bob": {}, "far": { "inbound": false, "url": "https://far.example" } });
    let gateway = Gateway::with(json!({ "peers": peers, "bindings": bindings })).await;
    let (ann, bob) = (gateway.peer("ann"), gateway.peer("bob"));
    for (peer, context, field) in
        [(&ann, "Urgent", "inputs"), (&ann, "urgent", "session_id"), (&bob, "Urgent", "messages")]
    {
        peer.send("hi", json!({ "contextId": context, "metadata": { "agent": "echo" } })).await;
        assert!(gateway.mock.last_run().request.get(field).is_some(), "{context}");
    }
    for agent in ["openai", "crewai", "nobody"] {
        assert_eq!(
            ann.to(agent).exchange(call("SendMessage", message("hi", json!({})))).await.0,
            404
        );
    }
    let card = ann.result("GetExtendedAgentCard", json!({})).await;
    assert_eq!((skills(&card), card.get("url")), (vec!["crewai", "echo", "hermes"], None));
    assert_eq!(card["capabilities"]["pushNotifications"], false);
    assert_eq!(
        skills(&bob.result("agent/getAuthenticatedExtendedCard", json!({})).await),
        ["openai"]
    );
}

#[tokio::test]
async fn nothing_crosses_contexts_peers_or_tenants() {
    let gateway = Gateway::with(json!({})).await;
    gateway.apply("acme", json!({})).await;
    let (ann, bob, namesake) =
        (gateway.peer("ann"), gateway.peer("bob"), gateway.peer_of("acme", "ann"));
    let mut sessions = std::collections::BTreeSet::new();
    for (peer, context) in
        [(&ann, "Ctx"), (&ann, "ctx"), (&ann, "other"), (&bob, "Ctx"), (&namesake, "Ctx")]
    {
        peer.to("hermes")
            .send("a fact", json!({ "contextId": context, "messageId": "same" }))
            .await;
        let request = gateway.mock.last_run().request;
        assert_eq!(request["conversation_history"], json!([]));
        assert!(sessions.insert(request["session_id"].as_str().unwrap().to_lowercase()));
    }

    let task = ann.to("lambda").send("ask", json!({})).await;
    let hook =
        json!({ "taskId": task["id"], "id": "h", "url": format!("{}/hook/ok", gateway.mock.url) });
    for stranger in [&bob, &namesake] {
        for (method, params) in [
            ("GetTask", id_of(&task)),
            ("CancelTask", id_of(&task)),
            ("SubscribeToTask", id_of(&task)),
            ("SendMessage", message("x", json!({ "taskId": task["id"] }))),
            ("CreateTaskPushNotificationConfig", hook.clone()),
            ("GetTaskPushNotificationConfig", hook.clone()),
            ("ListTaskPushNotificationConfigs", hook.clone()),
            ("DeleteTaskPushNotificationConfig", hook.clone()),
        ] {
            assert_eq!(stranger.refusal(method, params).await, -32001, "{method}");
        }
        assert_eq!(stranger.result("ListTasks", json!({})).await["totalSize"], 1);
    }
    assert_eq!(state(&ann.get(&task).await), "INPUT_REQUIRED");
    assert_eq!(namesake.with_token(&ann.token).knock().await, 401);

    assert!(gateway.run(&["tenant", "remove", "acme"]).await.unwrap_err().contains("--yes"));
    gateway.json(&["tenant", "remove", "acme", "--yes"]).await;
    gateway.order("recycle", json!({})).await;
    assert_eq!((namesake.knock().await, ann.knock().await), (401, 200));
    assert_eq!(items(&gateway.json(&["tenant", "list"]).await).len(), 1);
}

#[tokio::test]
async fn a_peer_that_loses_an_agent_cannot_continue_its_tasks() {
    let gateway = Gateway::with(json!({})).await;
    let task = gateway.peer("bob").to("lambda").send("ask", json!({})).await;
    let mut peers = gateway.usual()["peers"].take();
    peers["bob"] = json!({});
    gateway.apply("default", json!({ "peers": peers })).await;
    let answer = call("SendMessage", message("blue", json!({ "taskId": task["id"] })));
    assert_eq!(gateway.peer("bob").exchange(answer).await.0, 404);
}
