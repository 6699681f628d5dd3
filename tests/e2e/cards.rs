//! What the cards say, choosing a skill, and signed cards. The official verifiers are in `interop`.

use serde_json::{Value, json};

use crate::support::*;

async fn fetch(gateway: &Gateway, path: &str) -> (u16, Value) {
    let response = gateway.http.get(format!("{}{path}", gateway.url)).send().await.unwrap();
    assert_eq!(response.headers()["access-control-allow-origin"], "*");
    (response.status().as_u16(), response.json().await.unwrap())
}

async fn card(gateway: &Gateway, scope: &str) -> Value {
    fetch(gateway, &format!("{scope}.well-known/agent-card.json")).await.1
}

fn with_skills(gateway: &Gateway) -> Value {
    let quote = json!({ "id": "quote", "name": "Quote", "description": "Prices.", "tags": ["sales"], "examples": ["40 bolts"] });
    let openai = json!({ "name": "Sales", "version": "7", "skills": [quote, { "id": "order" }], "outputModes": ["Text/Markdown"], "inputModes": ["text/plain"] });
    let mut agents = gateway.usual()["agents"].take();
    agents["openai"] = merged(agents["openai"].take(), openai);
    agents["a2a"]["forward"] = json!(["metadata"]);
    let mut peers = gateway.usual()["peers"].take();
    peers["bob"] = json!({});
    json!({ "agents": agents, "peers": peers, "defaultAgent": "echo", "exposeAgents": ["echo", "openai"] })
}

#[tokio::test]
async fn a_card_has_what_the_operator_says_and_the_tokens_that_are_taken() {
    let (gateway, issuer) = (Gateway::bare(&[]).await, Issuer::start().await);
    let about = json!({
        "version": "2.1", "provider": { "organization": "Acme", "url": "https://acme.example/" },
        "iconUrl": "https://acme.example/a.png", "documentationUrl": "https://acme.example/docs",
    });
    let mut config = merged(with_skills(&gateway), about.clone());
    let scoped = merged(issuer.entry(), json!({ "scopes": ["api://agents/.default"] }));
    config["issuers"] =
        json!({ "corp": scoped, "unused": { "url": "https://unused.example", "audience": "a" } });
    let shop = json!({ "identity": { "issuer": "corp", "claims": { "azp": "shop" } } });
    config["peers"]["shop"] = shop.clone();
    gateway.apply("default", config).await;

    let whole = card(&gateway, "").await;
    assert_eq!(merged(whole.clone(), about), whole);
    let modes = json!({ "inputModes": ["text/plain"], "outputModes": ["text/markdown"] });
    let order = json!({ "id": "order", "name": "order", "description": "The openai agent.", "tags": ["order"] });
    assert_eq!(
        (&whole["skills"][1]["examples"], &whole["skills"][2]),
        (&json!(["40 bolts"]), &merged(order, modes))
    );
    assert_eq!(whole["defaultOutputModes"], json!(["text/plain", "text/markdown"]));
    assert_eq!(
        whole["security"],
        json!([{ "corp": ["api://agents/.default"] }, { "bearer": [] }, { "apiKey": [] }])
    );
    let flow = &whole["securitySchemes"]["corp"]["flows"]["clientCredentials"];
    assert_eq!(flow["tokenUrl"], format!("{}/token", issuer.url));
    let own = card(&gateway, "agents/openai/").await;
    assert_eq!(
        json!([own["name"], own["version"], items(&own["skills"]).len()]),
        json!(["Sales", "7", 2])
    );
    assert_eq!(fetch(&gateway, ".well-known/jwks.json").await.0, 404);

    let preflight = gateway
        .http
        .request(http::Method::OPTIONS, format!("{}.well-known/agent.json", gateway.url));
    let preflight = preflight.send().await.unwrap();
    assert!(
        preflight.status() == 204
            && preflight.headers().contains_key("access-control-allow-headers")
    );

    let only_jwts = json!({ "issuers": { "corp": issuer.entry() }, "peers": { "shop": shop }, "agents": { "openai": { "backend": "echo" } } });
    gateway.apply("default", only_jwts).await;
    let whole = card(&gateway, "").await;
    assert_eq!(whole["security"], json!([{ "corp": [] }, { "bearer": [] }]));
    assert!(whole.get("provider").is_none());
}

#[tokio::test]
async fn a_skill_chooses_its_agent_among_those_that_the_peer_may_reach() {
    let gateway = Gateway::bare(&[]).await;
    gateway.apply("default", with_skills(&gateway)).await;
    let (ann, bob) = (gateway.peer("ann"), gateway.peer("bob"));
    let skill = |id: Value| json!({ "metadata": { "skillId": id } });
    let choosing = |in_message, in_request| merged(message("hi", in_message), in_request);
    for (params, agent) in [
        (choosing(skill(json!("quote")), json!({})), "openai"),
        (choosing(json!({}), skill(json!("order"))), "openai"),
        (choosing(skill(json!("lambda")), skill(json!("lambda"))), "lambda"),
        (choosing(skill(json!(null)), json!({})), "echo"),
        (choosing(skill(json!("a2a")), json!({})), "a2a"),
    ] {
        let task = ann.result("SendMessage", params).await["task"].take();
        assert_eq!(gateway.shown(&task).await["agent"], agent);
    }
    assert!(!gateway.mock.last_run().request.to_string().contains("skillId"));

    let (asked, stored) =
        (ann.to("lambda").send("ask", json!({})).await, gateway.stored("task/").await.len());
    let mut refusals = Vec::new();
    for (peer, params) in [
        (&bob, choosing(skill(json!("quote")), json!({}))),
        (&bob, choosing(skill(json!("invented")), json!({}))),
        (&ann, choosing(skill(json!("openai")), json!({}))),
        (&ann.to("echo"), choosing(skill(json!("quote")), json!({}))),
        (&ann, choosing(skill(json!("quote")), skill(json!("order")))),
        (&ann, choosing(skill(json!(["quote"])), json!({}))),
        (&ann, choosing(json!({ "taskId": asked["id"] }), skill(json!("quote")))),
    ] {
        let error = peer.exchange(call("SendMessage", params)).await.1["error"].take();
        assert!(error["code"] == -32602 && error.to_string().contains("skillId"), "{error}");
        refusals.push(error);
    }
    assert_eq!(
        refusals[0], refusals[1],
        "a skill that is closed looks like one that does not exist"
    );
    assert_eq!(gateway.stored("task/").await.len(), stored);
}

/// The published keys' ids, and the place among them of the key that signed the card.
async fn signer(gateway: &Gateway, scope: &str) -> (Vec<Value>, usize) {
    gateway.order("recycle", json!({})).await;
    let mut card = card(gateway, scope).await;
    let signature = card.as_object_mut().unwrap().remove("signatures").unwrap()[0].take();
    let payload = encoded(&domain::card::signing::payloads(&card)[0]);
    let message = format!("{}.{payload}", signature["protected"].as_str().unwrap());
    let keys = fetch(gateway, &format!("{scope}.well-known/jwks.json")).await.1["keys"].take();
    assert!(items(&keys).iter().all(|key| key.get("d").is_none()));
    let place =
        items(&keys).iter().position(|key| is_signed_by(key, &message, &signature["signature"]));
    (items(&keys).iter().map(|key| key["kid"].clone()).collect(), place.unwrap())
}

#[tokio::test]
async fn signed_cards_follow_applies_and_rotations() {
    let gateway = Gateway::bare(&[]).await;
    let signed = merged(with_skills(&gateway), json!({ "signCards": true }));
    gateway.apply("default", signed.clone()).await;
    let (first, (keys, _)) = (card(&gateway, "").await, signer(&gateway, "").await);
    assert_eq!(first["url"], format!("{}a2a/v1", gateway.url));
    assert_eq!(signer(&gateway, "agents/openai/").await, (keys.clone(), 0));
    assert_eq!(fetch(&gateway, "agents/hermes/.well-known/agent.json").await.0, 404);
    let by_another_name = gateway.http.get(format!("{}.well-known/agent.json", gateway.url));
    let by_another_name = by_another_name.header("host", "other.example").send().await.unwrap();
    assert_eq!(by_another_name.json::<Value>().await.unwrap(), first);
    assert_eq!(gateway.apply("default", signed.clone()).await["changes"], json!([]));
    assert_eq!(card(&gateway, "").await, first);

    assert_eq!(gateway.json(&["rotate-card-key"]).await["kid"], keys[1], "it was published ahead");
    let (rotated, place) = signer(&gateway, "agents/openai/").await;
    assert_eq!((&rotated[place], &rotated[2]), (&keys[1], &keys[0]));
    assert_eq!(gateway.apply("default", signed.clone()).await["changes"], json!([]));
    gateway.put_secret("default/card-keys", "damaged").await;
    gateway.json(&["rotate-card-key", "--now"]).await;
    let (after_leak, _) = signer(&gateway, "").await;
    assert!(after_leak.iter().all(|key| !rotated.contains(key)));

    let fewer = merged(signed, json!({ "exposeAgents": ["echo"], "name": "Renamed" }));
    let changes = gateway.apply("default", fewer).await["changes"].take();
    assert_eq!(changes, json!(["~ settings: exposeAgents, name", "~ signed cards"]));
    assert_eq!(
        (signer(&gateway, "").await.0, &card(&gateway, "").await["name"]),
        (after_leak, &json!("Renamed"))
    );
    assert_eq!(gateway.stored("cards/").await.len(), 3);

    gateway.apply("default", json!({})).await;
    assert!(card(&gateway, "").await.get("signatures").is_none());
    gateway.apply("other", json!({ "signCards": true })).await;
    signer(&gateway, "t/other/").await;
    gateway.json(&["tenant", "remove", "other", "--yes"]).await;
    assert!(
        !gateway.has_secret("default/card-keys").await
            && !gateway.has_secret("other/card-keys").await
    );
    assert_eq!(gateway.stored("cards/").await.len(), 0);
}
