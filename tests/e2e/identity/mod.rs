//! Peers that come with a JWT.

mod keys;
mod subjects;
mod tokens;

use serde_json::{Value, json};

use crate::support::*;

/// The usual agents. The client `shop` of the issuer `corp` is a peer, beside the static `ann`.
fn with_shop(issuer: &Issuer, shop: Value) -> Value {
    let identity = json!({ "issuer": "corp", "claims": { "azp": "shop" } });
    let agents = json!(["echo", "a2a", "lambda", "hermes"]);
    let peers = json!({
        "shop": merged(json!({ "identity": identity, "agents": agents }), shop),
        "ann": {},
        "far": { "inbound": false, "url": "https://far.example/a2a" },
    });
    json!({ "issuers": { "corp": issuer.entry() }, "peers": peers })
}

async fn shop() -> (Issuer, Gateway) {
    let issuer = Issuer::start().await;
    let gateway = Gateway::with(with_shop(&issuer, json!({}))).await;
    (issuer, gateway)
}

fn bearing(gateway: &Gateway, token: &str) -> Peer {
    gateway.peer("ann").with_token(token)
}
