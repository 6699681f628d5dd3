//! Which tokens are let in.

use aws_lc_rs::hmac;
use engine::ports::JwtVerifier;

use super::*;

#[tokio::test]
async fn each_issuers_machine_token_is_its_peers() {
    let issuer = Issuer::start().await;
    let [rs256, ps256, es384] = ["RS256", "PS256", "ES384"].map(|name| Key::new(name, name));
    let for_encryption =
        merged(rs256.jwk(), json!({ "kid": "e", "use": "enc", "alg": "RSA-OAEP" }));
    let unknown_kind = json!({ "kty": "OKP", "crv": "Ed25519", "x": "AA" });
    issuer.state().keys.extend([
        for_encryption,
        unknown_kind,
        rs256.jwk(),
        ps256.jwk(),
        es384.jwk(),
    ]);
    let role = "arn:aws:iam::123456789012:role/buyer";
    // The peer's name, which is also its issuer's path; the audience; the identity; and the token.
    let shapes = [
        (
            "cognito",
            json!(false),
            json!({ "client_id": "c1", "token_use": "access", "scope": "a2a/send" }),
            &rs256,
            json!({ "aud": null, "sub": "c1", "client_id": "c1", "token_use": "access", "scope": "a2a/read a2a/send", "version": 2 }),
        ),
        (
            "entra-v2",
            json!("6e74172b"),
            json!({ "azp": "c2", "roles": "Tasks.Send" }),
            &rs256,
            json!({ "aud": "6e74172b", "sub": "oid", "oid": "oid", "azp": "c2", "roles": ["Tasks.Read", "Tasks.Send"], "nbf": now() - 300 }),
        ),
        (
            "slash-entra-v1",
            json!(["6e74172b", AUDIENCE]),
            json!({ "appid": "c3" }),
            &rs256,
            json!({ "sub": "oid", "appid": "c3", "ver": "1.0" }),
        ),
        (
            "slash-auth0",
            json!(AUDIENCE),
            json!({ "sub": "c4@clients" }),
            &ps256,
            json!({ "aud": [AUDIENCE, "https://other"], "sub": "c4@clients", "azp": "c4", "gty": "client-credentials" }),
        ),
        (
            "okta",
            json!("api://default"),
            json!({ "cid": "c5", "scp": "send" }),
            &rs256,
            json!({ "aud": "api://default", "sub": "c5", "cid": "c5", "scp": ["send"] }),
        ),
        (
            "keycloak",
            json!("account"),
            json!({ "azp": "c6", "realm_access": { "roles": "buyer" } }),
            &issuer.key,
            json!({ "aud": "account", "sub": "0b1e", "azp": "c6", "typ": "Bearer", "realm_access": { "roles": ["default", "buyer"] } }),
        ),
        (
            "google",
            json!(AUDIENCE),
            json!({ "email": "a@b.example", "email_verified": true }),
            &rs256,
            json!({ "sub": "1087", "azp": "1087", "email": "a@b.example", "email_verified": true }),
        ),
        (
            "sts",
            json!(AUDIENCE),
            json!({ "sub": role }),
            &es384,
            json!({ "sub": role, "https://sts.amazonaws.com/": { "aws_account": "123456789012" } }),
        ),
    ];
    let (mut issuers, mut peers) = (json!({}), json!({}));
    for (name, audience, claims, ..) in &shapes {
        issuers[name] = json!({ "url": format!("{}/{name}", issuer.url), "audience": audience });
        peers[name] = json!({ "identity": { "issuer": name, "claims": claims } });
    }
    let agents = json!({ "openai": { "backend": "echo" } });
    let gateway =
        Gateway::with(json!({ "issuers": issuers, "peers": peers, "agents": agents })).await;
    for (name, _, _, key, claims) in shapes {
        let iss =
            format!("{}/{name}{}", issuer.url, if name.starts_with("slash") { "/" } else { "" });
        let claims = issuer.claims(merged(json!({ "iss": iss, "azp": null }), claims));
        let task = bearing(&gateway, &key.sign(json!({}), &claims)).send("hi", json!({})).await;
        let shown = gateway.shown(&task).await;
        assert_eq!((&shown["peer"], &shown["subject"]), (&json!(name), &claims["sub"]));
        assert!(!gateway.has_secret(&format!("default/peers/{name}")).await);
        // Cognito's ID tokens, and its tokens for another API, have an audience.
        let for_another = key.sign(json!({}), &merged(claims, json!({ "aud": "c1" })));
        assert_eq!(bearing(&gateway, &for_another).knock().await, 401, "{name}");
    }
    let findings = gateway.run(&["doctor"]).await.unwrap();
    assert_eq!(findings.matches("ok    issuer ").count(), 8, "{findings}");
}

#[tokio::test]
async fn a_bad_token_gets_one_refusal_stores_nothing_and_is_explained_to_the_operator() {
    let (issuer, elsewhere) = (Issuer::start().await, Issuer::start().await);
    let (rsa, stranger) = (Key::new("RS256", "rsa"), Key::new("ES256", "k1"));
    issuer.state().keys.push(merged(rsa.jwk(), json!({ "alg": "RS256" })));
    let mut config = with_shop(&issuer, json!({}));
    config["peers"]["admins"] =
        json!({ "identity": { "issuer": "corp", "claims": { "roles": "admin" } } });
    let gateway = Gateway::with(config).await;

    let (good, claims) = (issuer.token(json!({})), issuer.claims(json!({})));
    let with = |changes| issuer.token(changes);
    let unsigned =
        |header: Value| format!("{}.{}", encoded(header.to_string()), encoded(claims.to_string()));
    let hs256 = unsigned(json!({ "alg": "HS256", "kid": "rsa" }));
    let public_as_secret = hmac::Key::new(hmac::HMAC_SHA256, rsa.jwk().to_string().as_bytes());
    let own_key = json!({ "kid": "own", "jku": format!("{}/keys", elsewhere.url), "jwk": elsewhere.key.jwk() });
    let others_body = format!(
        "{}.{}",
        with(json!({ "sub": "bea" })).rsplit_once('.').unwrap().0,
        good.rsplit_once('.').unwrap().1
    );
    let (mut refusals, mut tokens) = (Vec::new(), Vec::new());
    for (token, explanation) in [
        (with(json!({ "exp": now() })), "it has expired"),
        (with(json!({ "exp": null })), "no `exp`"),
        (with(json!({ "exp": "never" })), "no `exp`"),
        (with(json!({ "nbf": now() + 3000 })), "not yet valid"),
        (with(json!({ "aud": "api://agents2" })), "Issuer corp takes api://agents."),
        (with(json!({ "aud": [] })), "`aud` is missing"),
        (with(json!({ "aud": null })), "`aud` is missing"),
        (with(json!({ "iss": format!("{}/", issuer.url) })), "`iss` is not exactly"),
        (with(json!({ "iss": [issuer.url] })), "`iss` is not exactly"),
        (with(json!({ "iss": null })), "`iss` is not exactly"),
        (elsewhere.token(json!({})), "The issuers are"),
        (with(json!({ "azp": "shop2" })), r#"Peer shop needs {"azp":"shop"}."#),
        (with(json!({ "azp": "shop admin" })), "lacks a claim"),
        (with(json!({ "roles": ["admin"] })), "It fits admins, shop."),
        (with(json!({ "sub": null })), "no `sub`"),
        (with(json!({ "cnf": { "jkt": "0Z" } })), "bound to a client's key"),
        (unsigned(json!({ "alg": "none" })) + ".", "not signed with"),
        (
            format!("{hs256}.{}", encoded(hmac::sign(&public_as_secret, hs256.as_bytes()))),
            "not signed with",
        ),
        (Key::new("PS256", "rsa").sign(json!({}), &claims), "signature is wrong"),
        (issuer.key.sign(json!({ "crit": ["x"], "x": 1 }), &claims), "not a well-formed"),
        (stranger.sign(json!({}), &claims), "signature is wrong"),
        (stranger.sign(json!({ "kid": null }), &claims), "signature is wrong"),
        (others_body, "signature is wrong"),
        (elsewhere.key.sign(own_key, &claims), "does not publish the key"),
        ("an-opaque-token-of-43-characters".to_owned(), "no JWT either"),
    ] {
        let send = call("SendMessage", message("hi", json!({})));
        refusals.push(bearing(&gateway, &token).exchange(send).await);
        let printed = gateway.check_token(&token).await;
        assert!(
            printed.contains(explanation) && !printed.contains(&token),
            "{explanation}: {printed}"
        );
        tokens.push(token);
    }
    refusals.dedup();
    assert!(matches!(refusals[..], [(401, _)]), "{refusals:?}");
    assert_eq!((gateway.stored("task/").await, gateway.stored("rate/").await), (vec![], vec![]));
    assert_eq!(elsewhere.state().paths, [""; 0]);
    assert!(tokens.iter().all(|token| !gateway.process.log().contains(token)));

    let nameless = issuer.key.sign(json!({ "kid": null }), &claims);
    for token in [&good, &nameless, &with(json!({ "nbf": now() + 2 }))] {
        assert_eq!(bearing(&gateway, token).knock().await, 200);
    }
    let reply = json!({ "access_token": good, "token_type": "Bearer" });
    for input in [
        format!("\u{feff}{good}\r\n"),
        format!("Authorization: Bearer {good}"),
        format!("{reply:#}"),
    ] {
        assert!(gateway.check_token(&input).await.starts_with("Accepted, as peer shop."));
    }
    assert_eq!(gateway.check_token(&gateway.peer("ann").token).await, "Accepted, as peer ann.\n");
}

#[tokio::test]
async fn an_api_key_header_takes_static_tokens_only() {
    let (issuer, gateway) = shop().await;
    let (ann, jwt) = (gateway.peer("ann"), issuer.token(json!({})));
    for (key, status) in
        [(&ann.token, 200), (&ann.token.replace("_ann_", "_bob_"), 401), (&jwt, 401)]
    {
        let request = gateway.http.post(format!("{}a2a/v1", gateway.url)).header("X-API-Key", key);
        assert_eq!(
            request.json(&call("ListTasks", json!({}))).send().await.unwrap().status(),
            status
        );
    }
    let is_logged = async || gateway.process.log().contains("it came as `X-API-Key`").then_some(());
    eventually("the reason in the log", is_logged).await;
    let both = ann.with_header("x-api-key", "the-key-of-a-proxy-in-front");
    assert_eq!(both.knock().await, 200);
}

#[tokio::test]
async fn a_peer_has_the_ways_in_that_its_config_gives_until_it_is_revoked() {
    const CHOSEN: &str = "a-token-that-a-person-chose";
    let issuer = Issuer::start().await;
    let gateway = Gateway::with(with_shop(&issuer, json!({ "identity": null }))).await;
    let tokens = [gateway.peer("shop").token, CHOSEN.to_owned(), issuer.token(json!({}))];
    let statuses = async || {
        gateway.order("recycle", json!({})).await;
        let mut statuses = Vec::new();
        for token in &tokens {
            statuses.push(bearing(&gateway, token).knock().await);
        }
        statuses
    };
    assert_eq!(statuses().await, [200, 401, 401]);
    let applied = gateway.apply("default", with_shop(&issuer, json!({}))).await;
    let changes =
        json!(["~ settings: issuers", "~ peer shop: identity", "- the static token of peer shop"]);
    assert_eq!((&applied["changes"], &applied["tokens"]), (&changes, &json!({})));
    assert_eq!(statuses().await, [401, 401, 200]);
    for verb in ["token", "rotate"] {
        assert!(
            gateway.run(&["peer", verb, "shop"]).await.unwrap_err().contains("no static token")
        );
    }
    gateway.put_secret("default/peers/shop", CHOSEN).await;
    assert_eq!(statuses().await, [401, 401, 200]);

    gateway.json(&["peer", "revoke", "shop"]).await;
    gateway.apply("default", with_shop(&issuer, json!({ "stream": "tokens" }))).await;
    assert_eq!(statuses().await, [401, 401, 401]);
    assert!(gateway.check_token(&tokens[2]).await.contains("revoked"));
    assert!(gateway.run(&["peer", "list"]).await.unwrap().contains("JWTs of corp (revoked)"));
    gateway.json(&["peer", "restore", "shop"]).await;
    assert_eq!(statuses().await, [401, 401, 200]);

    gateway.apply("default", with_shop(&issuer, json!({ "token": CHOSEN }))).await;
    assert_eq!(statuses().await, [401, 200, 200]);
    gateway.json(&["peer", "revoke", "shop"]).await;
    assert_eq!(statuses().await, [401, 401, 401]);
    gateway.apply("default", with_shop(&issuer, json!({}))).await;
    assert_eq!(statuses().await, [401, 401, 401], "taking its token away ends no revocation");
    let changes = gateway.apply("default", with_shop(&issuer, json!({ "identity": null }))).await;
    assert_eq!(changes["changes"], json!(["~ settings: issuers", "~ peer shop: identity"]));
    assert_eq!(gateway.peer("shop").knock().await, 200);
}

#[tokio::test]
async fn a_stream_ends_with_its_token_and_its_task_goes_on() {
    let (issuer, gateway) = shop().await;
    let ada = bearing(&gateway, &issuer.token(json!({})));
    let task = ada.submit("hold", json!({})).await;
    // A slow machine may need a longer token to get the stream open at all.
    let mut life = 2;
    let stream = loop {
        let brief = ada.with_token(&issuer.token(json!({ "exp": now() + life })));
        match brief.post(call("SubscribeToTask", id_of(&task)).to_string()).await {
            response if response.status() == 401 && life < 60 => life *= 2,
            response => break Events::of(response),
        }
    };
    let (_, last) = stream.rest().await.pop().unwrap();
    assert!(last["error"]["message"].as_str().unwrap().contains("no longer accepted"), "{last}");
    gateway.mock.release();
    assert_eq!(answer(&ada.settled(&task).await), "first second");
}

#[tokio::test]
async fn a_send_by_an_identity_that_has_just_been_taken_away_is_refused() {
    let (issuer, gateway) = shop().await;
    let ada = bearing(&gateway, &issuer.token(json!({})));
    assert_eq!(state(&ada.send("hi", json!({})).await), "COMPLETED");
    let other = json!({ "identity": { "issuer": "corp", "claims": { "azp": "other" } } });
    let config = merged(gateway.usual(), with_shop(&issuer, other));
    std::fs::write(gateway.folder.path().join("other.json5"), config.to_string()).unwrap();
    gateway.json(&["apply", "other.json5"]).await;
    assert_eq!(ada.exchange(call("SendMessage", message("hi", json!({})))).await.0, 401);
}

/// No issuer on loopback can have Google's name, so this asks the verifier itself.
#[test]
fn only_googles_tokens_may_leave_the_scheme_out_of_their_issuer() {
    let key = Key::new("ES256", "k");
    for (host, iss, is_accepted) in [
        ("accounts.google.com", "accounts.google.com", true),
        ("accounts.google.com", "https://accounts.google.com", true),
        ("accounts.google.com", "http://accounts.google.com", false),
        ("id.example", "id.example", false),
    ] {
        let url = format!("https://{host}");
        let issuer = json!({ "url": url, "audiences": [AUDIENCE], "scopes": [], "peers": {} });
        let issuer: domain::identity::Issuer = serde_json::from_value(issuer).unwrap();
        let published =
            serde_json::from_value(json!({ "issuer": url, "keys": [key.jwk()] })).unwrap();
        let claims = json!({ "iss": iss, "aud": AUDIENCE, "sub": "1087", "exp": now() + 3600 });
        let token = domain::token::Token::new(&key.sign(json!({}), &claims));
        let verified = jose::StrictVerifier.verify(&token, &issuer, &published);
        assert_eq!(
            (issuer.is_named_by(iss), verified.is_ok()),
            (is_accepted, is_accepted),
            "{iss}"
        );
    }
}

#[tokio::test]
async fn an_open_stream_ends_only_if_an_apply_takes_its_own_audience_away() {
    let (issuer, gateway) = (Issuer::start().await, Gateway::bare(&[]).await);
    let mut config = with_shop(&issuer, json!({}));
    config["issuers"]["corp"]["audience"] = json!(["old", AUDIENCE]);
    gateway.apply("default", config).await;
    let mut streams = Vec::new();
    for audience in ["old", AUDIENCE] {
        let ada = bearing(&gateway, &issuer.token(json!({ "aud": audience })));
        streams.push(ada.stream("SendStreamingMessage", message("hold", json!({}))).await);
    }
    let config = merged(gateway.usual(), with_shop(&issuer, json!({})));
    std::fs::write(gateway.folder.path().join("new.json5"), config.to_string()).unwrap();
    gateway.json(&["apply", "new.json5"]).await;
    let (_, last) = streams.remove(0).rest().await.pop().unwrap();
    assert!(last["error"]["message"].as_str().unwrap().contains("no longer accepted"), "{last}");
    (0..2).for_each(|_| gateway.mock.release());
    assert_eq!(pieces(&streams.remove(0).rest().await), ["first second"]);
}
