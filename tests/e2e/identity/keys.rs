//! An issuer's keys: new ones, withdrawn ones, floods and outages. How long each takes is tested in
//! virtual time, in `simulation/issuers.rs`.

use std::time::Instant;

use futures_util::future::join_all;

use super::*;

/// As if the keys had been fetched this many minutes earlier, on instances that have since ended.
async fn age_keys(gateway: &Gateway, minutes: u64) {
    let is_idle = |body: &Value| body["ended"].as_u64() >= body["began"].as_u64();
    let (item, mut body) = eventually("the fetch's end", async || {
        let item = gateway.stored("issuers/").await.pop()?;
        let body: Value = serde_json::from_str(item["body"]["S"].as_str()?).ok()?;
        is_idle(&body).then_some((item, body))
    })
    .await;
    for time in ["began", "ended", "fetched"] {
        body[time] = json!(body[time].as_u64().unwrap() - minutes * 60_000);
    }
    gateway.put_body(item, body.to_string()).await;
    gateway.order("recycle", json!({})).await;
}

#[tokio::test]
async fn a_new_key_is_picked_up_and_unknown_ones_cannot_hammer_the_issuer() {
    let ((issuer, gateway), began) = (shop().await, Instant::now());
    let claims = issuer.claims(json!({}));
    assert_eq!(bearing(&gateway, &issuer.token(json!({}))).knock().await, 200);
    let (new, stranger) = (Key::new("ES384", "k2"), Key::new("ES256", "unused"));
    issuer.state().keys.push(new.jwk());
    for round in 0..25 {
        let knocks = (0..4).map(async |n| {
            let token = stranger.sign(json!({ "kid": format!("{round}-{n}") }), &claims);
            bearing(&gateway, &token).knock().await
        });
        assert!(!join_all(knocks).await.contains(&200));
    }
    let ada = bearing(&gateway, &new.sign(json!({}), &claims));
    eventually("the new key", async || (ada.knock().await == 200).then_some(())).await;
    let (fetches, seconds) = (issuer.fetches() as u64, began.elapsed().as_secs());
    assert!(fetches <= seconds / 20 + 1, "{fetches} fetches in {seconds} s");
}

#[tokio::test]
async fn a_withdrawn_key_stops_working() {
    let (issuer, gateway) = shop().await;
    let ada = bearing(&gateway, &issuer.token(json!({})));
    assert_eq!(ada.knock().await, 200);
    issuer.state().keys = vec![Key::new("ES256", "k2").jwk()];
    age_keys(&gateway, 5).await;
    assert_eq!(ada.knock().await, 200, "the refresh holds up no call");
    eventually("the refusal", async || (ada.knock().await == 401).then_some(())).await;

    issuer.state().keys = vec![issuer.key.jwk()];
    age_keys(&gateway, 1).await;
    assert_eq!(ada.knock().await, 200);
    issuer.state().keys.clear();
    age_keys(&gateway, 10).await;
    assert_eq!(ada.knock().await, 401, "after a quiet time, the first call waits for the fetch");
}

#[tokio::test]
async fn keys_outlast_their_issuers_outage_for_six_hours_and_then_its_peers_get_503() {
    let (issuer, gateway) = shop().await;
    let (ada, ann) = (bearing(&gateway, &issuer.token(json!({}))), gateway.peer("ann"));
    let unknown =
        ada.with_token(&Key::new("ES256", "k2").sign(json!({}), &issuer.claims(json!({}))));
    assert_eq!(ada.knock().await, 200);
    issuer.state().is_down = true;
    assert_eq!(gateway.apply("default", with_shop(&issuer, json!({}))).await["changes"], json!([]));
    age_keys(&gateway, 5 * 60 + 50).await;
    assert_eq!((ada.knock().await, unknown.knock().await), (200, 503));
    age_keys(&gateway, 10).await;
    assert_eq!((ada.knock().await, ann.knock().await), (503, 200));
    assert!(gateway.check_token(&ada.token).await.contains("HTTP 502"));
    assert!(gateway.findings().await.contains("FAIL  issuer corp"));

    issuer.state().is_down = false;
    assert!(gateway.findings().await.contains("ok    issuer corp"), "doctor fetches afresh");
    gateway.order("recycle", json!({})).await;
    assert_eq!(ada.knock().await, 200);
}

#[tokio::test]
async fn calls_that_wait_for_an_issuer_that_hangs_get_503() {
    let (issuer, gateway) = shop().await;
    let asked = std::mem::take(&mut issuer.state().paths).len();
    assert_eq!(asked, 1, "only apply has asked");
    issuer.state().hangs = true;
    let waiting = (0..6).map(|n| {
        let user = bearing(&gateway, &issuer.token(json!({ "sub": format!("user{n}") })));
        tokio::spawn(async move { user.knock().await })
    });
    let waiting: Vec<_> = waiting.collect();
    eventually("the fetch", async || issuer.state().paths.first().cloned()).await;
    assert_eq!(state(&gateway.peer("ann").send("hi", json!({})).await), "COMPLETED");
    assert!(join_all(waiting).await.into_iter().all(|status| status.unwrap() == 503));
}
