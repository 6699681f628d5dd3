//! The config file, and OpenClaw's.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const TOKEN: &str = "0123456789abcdefghijklmnop";

fn run(command: &str, file: impl AsRef<[u8]>) -> Result<Value, String> {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("file"), file).unwrap();
    let mut cli = cli(folder.path());
    cli.args([command, "file", "--json"])
        .env("TOKEN", TOKEN)
        .env("A2A_HERMES_URL", "https://env.example")
        .env("A2A_HERMES_API_KEY", "k");
    stdout(cli.output().unwrap()).map(|json| serde_json::from_str(&json).unwrap())
}

#[test]
fn a_mistake_is_refused_with_its_place_and_without_its_secret() {
    let echo = "agents: { e: { backend: 'echo' } }";
    let agent = |settings: &str| {
        format!("agents: {{ a: {{ {settings} }} }}, peers: {{ p: {{}}, q: {{}} }}")
    };
    for (body, expected) in [
        ("rateLimit: 5".to_owned(), "unknown field `rateLimit`"),
        ("name: 'a', name: 'b'".to_owned(), "`name` stands twice"),
        ("replyTimeoutMs: 100".to_owned(), "replyTimeoutMs: use 5000 to 600000"),
        ("defaultAgent: 'x'".to_owned(), "defaultAgent: there is no agent x"),
        ("peers: { Ann: {} }".to_owned(), "lower-case"),
        ("peers: { p: {} }".to_owned(), "peers.p: it reaches no agent"),
        (format!("{echo}, peers: {{ p: {{ token: '${{UNSET}}' }} }}"), "peers.p.token: the environment variable UNSET is unset"),
        (format!("{echo}, peers: {{ p: {{ token: 'short' }} }}"), "peers.p.token: a token needs at least 20"),
        (format!("{echo}, peers: {{ p: {{ token: '${{TOKEN}}' }}, q: {{ token: '${{TOKEN}}' }} }}"), "peers.q.token: p has the same"),
        (format!("{echo}, peers: {{ p: '${{TOKEN}}' }}"), "peers.p: expected an object"),
        (format!("{echo}, peers: {{ p: ['${{TOKEN}}'] }}"), "peers.p: expected an object"),
        (format!("{echo}, peers: {{ p: {{ webhooks: ['https://h.example/path'] }} }}"), "peers.p.webhooks[0]: give only the origin"),
        (format!("{echo}, bindings: [{{ peer: 'x', agent: 'e' }}]"), "bindings[0].peer: there is no peer x"),
        (agent("backend: 'openai', url: 'https://a.example', model: 'm', headers: '${TOKEN}'"), "agents.a.headers: expected an object"),
        (agent("backend: 'echo', model: 'm'"), "agents.a.model: the echo backend has no such setting"),
        (agent("backend: 'openai', url: 'http://a.example', model: 'm'"), "agents.a.url: plain HTTP"),
        (agent("backend: 'openai', url: 'https://a.example', model: 'm', timeoutMs: 900000"), "use at most 890000"),
        (agent("backend: 'openai', url: 'https://a.example', model: 'm', body: { stream: false }"), "agents.a.body.stream: the gateway writes"),
        (agent("backend: 'lambda', function: 'f', historyTurns: 51"), "agents.a.historyTurns: use 0 to 50"),
        (agent("backend: 'a2a', url: 'https://a.example', forward: ['token']"), "agents.a.forward[0]: unknown variant"),
        (agent("backend: 'a2a', url: 'https://a.example', peer: 'p'"), "agents.a.peer: it gives the URL"),
        (agent("backend: 'a2a', url: 'https://a.example/.well-known/agent-card.json'"), "agents.a.url: this is the address of a card"),
        (agent("backend: 'crewai', url: 'https://a.example', inputs: { message: 'x' }"), "agents.a.inputs.message: this input takes"),
        ("stream: true".to_owned(), "stream: expected"),
        (agent("backend: 'hermes', apiKey: 'own'"), "agents.a.url: it is missing"),
        (agent("backend: 'hermes'"), "set shared: true"),
        (agent("backend: 'openclaw', url: 'https://a.example', headers: { Authorization: 'Bearer k' }"), "set allowOwnerTools: true"),
        (format!("{echo}, peers: {{ p: {{ token: '{{\"token\":\"0123456789abcdefghij\"}}' }} }}"), "peers.p.token: this is a JSON object"),
        (agent("backend: 'openclaw', url: 'https://a.example', apiKey: 'k'"), "set allowOwnerTools: true"),
        ("agents: { a: { backend: 'openclaw', url: 'https://a.example' } }, peers: { p: { mayApprove: ['a'] } }".to_owned(), "peers.p.mayApprove: OpenClaw"),
    ] {
        let complaint = run("check", format!("{{ {body} }}")).unwrap_err();
        assert!(complaint.contains(expected) && !complaint.contains(TOKEN), "{body}: {complaint}");
    }
}

#[test]
fn a_mistake_that_would_let_in_more_than_was_meant_is_refused() {
    let corp = "url: 'https://id.example', audience: 'a'";
    let file = |issuer: &str, claims: &str, agent: &str| {
        let peers = format!(
            "p: {{ identity: {{ issuer: 'corp', {claims} }} }}, q: {{ identity: {{ issuer: 'corp', claims: {{ sub: 'q' }} }}, agents: ['e'] }}"
        );
        format!(
            "{{ issuers: {{ corp: {{ {issuer} }} }}, agents: {{ e: {{ backend: 'echo' }}, a: {{ {agent} }} }}, defaultAgent: 'e', bindings: [{{ peer: 'p', agent: 'a' }}], peers: {{ {peers} }} }}"
        )
    };
    let (good, echo) = ("claims: { azp: 'c' }", "backend: 'echo'");
    let claims = |claims: &str| file(corp, claims, echo);
    let issuer = |issuer: &str| file(issuer, good, echo);
    let agent = |agent: &str| {
        file(corp, good, &format!("backend: 'a2a', url: 'https://a.example', {agent}"))
    };
    let oauth = "oauth: { tokenUrl: 'http://id.example', clientId: 'c', clientSecret: '${TOKEN}' }";
    for (file, expected) in [
        (claims(""), "peers.p.identity.claims: with none, every token"),
        (claims("claims: { realm: {} }"), "claims.realm: with none"),
        (claims("claims: { azp: ' ' }"), "claims.azp: it is empty"),
        (claims("claims: { sub: 'repo:acme/*' }"), "there are no patterns"),
        (claims("claims: { azp: ['c', 'd'] }"), "give one value"),
        (
            claims("claims: { aud: 'a', token_use: 'access', tid: 't' }"),
            "any client's token can have",
        ),
        (claims("claims: { scope: 'openid profile' }"), "any client's token can have"),
        (
            claims("claims: { realm_access: { roles: 'default-roles-acme' } }"),
            "any client's token can have",
        ),
        (claims("claims: { sub: 108234567890123456789 }"), "claims.sub: put it in quotes"),
        (claims("claims: { azp: 'c', jti: 'x' }"), "claims.jti: each token has another"),
        (issuer("url: 'https://id.example', audience: 'api://a/.default'"), "this is a scope"),
        (agent("skills: ['quote']"), "agents.a.skills[0]: expected an object"),
        (
            file(
                corp,
                good,
                "backend: 'a2a', url: 'arn:aws:bedrock-agentcore:us-east-1:1:runtime/r'",
            ),
            "AgentCore takes no call without it",
        ),
        (claims("claims: { email: 'a@b.example' }"), "add email_verified: true"),
        (claims("claims: { sub: 'q', azp: 'c' }"), "would also fit p"),
        (issuer("url: 'https://id.example'"), "issuers.corp.audience: give the `aud`"),
        (
            issuer("url: 'https://id.example', audience: []"),
            "issuers.corp.audience: give the `aud`",
        ),
        (
            issuer("url: 'https://id.example', audience: true"),
            "issuers.corp.audience: give the `aud`",
        ),
        (issuer("url: 'https://id.example', audience: ''"), "give the exact `aud`"),
        (issuer("url: 'http://id.example', audience: 'a'"), "issuers.corp.url: plain HTTP"),
        (
            issuer("url: 'https://login.microsoftonline.com/common/v2.0', audience: 'a'"),
            "every Entra tenant",
        ),
        (
            issuer("url: 'https://token.actions.githubusercontent.com', audience: 'a'"),
            "anyone can get a token",
        ),
        (file(corp, good, "backend: 'hermes'"), "each subject of default/p"),
        (agent(&format!("auth: {{ {oauth} }}")), "agents.a.auth.oauth.tokenUrl: plain HTTP"),
        (agent("apiKey: '${TOKEN}', auth: { aws: 'lambda' }"), "leave out either it or the key"),
        (agent("auth: {}"), "agents.a.auth: give either"),
        (agent("auth: { aws: 's3' }"), "agents.a.auth.aws: unknown variant"),
        (agent("caFile: 'file'"), "agents.a.caFile: expected certificates"),
        (agent("caFile: 'missing.pem'"), "cannot read"),
        (agent("skills: [{ id: 'e' }]"), "already has a skill e"),
        (
            file(corp, "claims: { sub: 'p' }", "backend: 'hermes', inputModes: ['image/png']"),
            "would refuse image/png",
        ),
    ] {
        let complaint = run("check", &file).unwrap_err();
        assert!(complaint.contains(expected) && !complaint.contains(TOKEN), "{file}: {complaint}");
    }
    run("check", file(corp, "claims: { sub: 'p' }", "backend: 'hermes'")).unwrap();
    let pasted =
        issuer("url: 'https://id.example/.well-known/openid-configuration', audience: 'a'");
    assert_eq!(run("check", pasted), run("check", issuer(corp)));
}

#[test]
fn a_file_made_of_any_recipe_in_the_docs_is_valid() {
    let pages = [
        include_str!("../../docs/identity.md"),
        include_str!("../../docs/agent-auth.md"),
        include_str!("../../docs/cards.md"),
    ];
    let blocks = pages.iter().flat_map(|page| page.split("```json5\n").skip(1));
    let recipes: Vec<_> = blocks.map(|block| block.split("```").next().unwrap()).collect();
    assert_eq!(recipes.len(), 11);
    for recipe in recipes.into_iter().filter(|it| !it.contains("caFile")) {
        let echo =
            if recipe.contains("agents: {") { "" } else { "agents: { e: { backend: 'echo' } }" };
        run("check", format!("{{ {recipe} {echo} }}").replace("PARTNER_SECRET", "TOKEN")).unwrap();
    }
}

#[test]
fn a_setting_for_aws_takes_its_region_and_its_url_from_an_arn() {
    let runtime = "arn:aws:bedrock-agentcore:eu-west-1:123456789012:runtime/a_b-1";
    let escaped = "https://bedrock-agentcore.eu-west-1.amazonaws.com/runtimes/arn%3Aaws%3Abedrock-agentcore%3Aeu-west-1%3A123456789012%3Aruntime%2Fa_b-1/invocations";
    let function = "https://abc.lambda-url.us-gov-west-1.on.aws/";
    for (given, service, url, region) in [
        (runtime, "bedrock-agentcore", escaped, json!("eu-west-1")),
        (escaped, "bedrock-agentcore", escaped, json!("eu-west-1")),
        (
            &format!("{runtime}/runtime-endpoint/prod"),
            "bedrock-agentcore",
            &format!("{escaped}?qualifier=prod"),
            json!("eu-west-1"),
        ),
        (function, "lambda", function, json!("us-gov-west-1")),
        ("https://my-team-1.example/", "execute-api", "https://my-team-1.example/", json!(null)),
    ] {
        let file = json!({ "agents": { "a": { "backend": "a2a", "url": given, "auth": { "aws": service } } } });
        let agent = &run("check", file.to_string()).unwrap()["settings"]["agents"]["a"];
        assert_eq!(
            (&agent["backend"]["a2a"]["url"], &agent["auth"]["aws"]["region"]),
            (&json!(url), &region)
        );
    }
}

#[test]
fn a_setting_is_the_agents_own_or_a_default_or_the_environments() {
    let file = "{ defaults: { hermes: { model: 'shared', timeoutMs: 1.2e5 } }, agents: {
        inherits: { backend: 'hermes' }, own: { backend: 'hermes', url: 'https://own.example', model: 'own' } } }";
    let agents = &run("check", file).unwrap()["settings"]["agents"];
    let summary = |agent: &Value| {
        json!([
            agent["backend"]["hermes"]["url"],
            agent["backend"]["hermes"]["model"],
            agent["key"].is_string(),
            agent["timeoutMs"]
        ])
    };
    assert_eq!(
        summary(&agents["inherits"]),
        json!(["https://env.example/", "shared", true, 120_000])
    );
    assert_eq!(summary(&agents["own"]), json!(["https://own.example/", "own", false, 120_000]));
}

#[test]
fn a_file_as_windows_saves_it_reads_the_same() {
    let clean = "{\n  name: 'Café', // a comment\n}\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let expected = run("check", clean).unwrap();
    assert_eq!(expected["settings"]["name"], "Café");
    assert_eq!(run("check", &windows).unwrap(), expected);
    assert_eq!(
        run("check", windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
            .unwrap(),
        expected
    );
}

#[test]
fn the_published_schema_is_the_generated_one() {
    let generated = stdout(cli(&std::env::temp_dir()).arg("schema").output().unwrap()).unwrap();
    assert!(
        generated == include_str!("../../docs/config.schema.json"),
        "run `a2a-gateway schema > docs/config.schema.json`"
    );
}

#[test]
fn openclaws_settings_are_carried_over_or_listed() {
    let direct = |id: &str| json!({ "channel": "a2a", "peer": { "kind": "direct", "id": id } });
    let source = json!({
        "agents": { "entries": { "main": { "name": "Front desk" }, "Ops": {} } },
        "channels": { "a2a": { "rateLimitPerMinute": 0, "configWrites": false, "exposeAgents": ["main"],
            "peers": { "ann": { "token": "${TOKEN}" }, "bob": { "token": "weak", "url": "https://bob.example/a2a" } } } },
        "bindings": [
            { "agentId": "ops", "match": direct("ann:incident") },
            { "agentId": "main", "match": direct("ann:incident") },
            { "agentId": "ops", "match": { "channel": "slack" } },
            { "agentId": "main", "match": { "channel": "a2a" } },
        ],
    });
    let import = run("import-openclaw", source.to_string()).unwrap();
    let config = &import["config"];
    assert_eq!(
        config["peers"],
        json!({ "ann": { "token": "${TOKEN}" }, "bob": { "url": "https://bob.example/a2a" } })
    );
    assert_eq!(config["bindings"], json!([{ "peer": "ann:incident", "agent": "ops" }]));
    for left in ["configWrites", "peers.bob.token", "bindings[1]"] {
        assert!(import["notCarried"].to_string().contains(left), "{left}");
    }
    let settings = &run("check", config.to_string()).unwrap()["settings"];
    let carried =
        ["name", "defaultAgent", "exposeAgents", "rateLimitPerMinute"].map(|key| &settings[key]);
    assert_eq!(json!(carried), json!(["Front desk", "main", ["main"], 0]));
}

/// Imports `openclaw.json` from a folder with these files, and gives the agent that peer `p` gets.
fn imported_agent(files: &[(&str, Value)]) -> Result<Value, String> {
    let folder = TempDir::new().unwrap();
    std::fs::create_dir(folder.path().join("sub")).unwrap();
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    let import = stdout(
        cli(folder.path())
            .args(["import-openclaw", "openclaw.json"])
            .env("AGENT", "b")
            .output()
            .unwrap(),
    )?;
    let checked = run("check", import)?;
    let agent = &checked["settings"]["agents"][checked["peers"]["p"]["agent"].as_str().unwrap()];
    Ok(agent["backend"]["openclaw"]["agent"].clone())
}

fn openclaw_with(more: Value) -> (&'static str, Value) {
    let entries = json!({ "a": { "default": true }, "b": {}, "b-c": {}, "_x": {} });
    let base = json!({ "agents": { "entries": entries }, "channels": { "a2a": { "peers": { "p": {} } } } });
    ("openclaw.json", merged(base, more))
}

fn binding(agent: &str, more: Value) -> Value {
    let rule = json!({ "channel": "a2a", "peer": { "kind": "direct", "id": "p" } });
    json!({ "agentId": agent, "match": merged(rule, more) })
}

#[test]
fn an_import_routes_each_peer_as_openclaw_does() {
    let bound = |agent, more| json!({ "bindings": [binding(agent, more)] });
    let system = |ownership: Value| json!({ "agents": { "ownership": ownership, "entries": { "a": { "default": ownership.is_null() }, "b": {} }, "defaults": { "systemAgent": { "agentId": "b" } } } });
    for (settings, expected) in [
        (system(Value::Null), "a"),
        (system(json!("explicit")), "b"),
        (json!({ "bindings": [merged(binding("b", json!({})), json!({ "type": "acp" }))] }), "a"),
        (bound("b", json!({ "guildId": "1" })), "a"),
        (bound("b", json!({ "peer": null, "roles": ["r"] })), "a"),
        (bound("b", json!({ "peer": { "kind": "direct" } })), "a"),
        (bound("b", json!({ "channel": " A2A ", "accountId": " Default" })), "b"),
        (bound("${AGENT}", json!({})), "b"),
        (bound("B C", json!({})), "b-c"),
        (bound("main", json!({})), "main"),
        (bound("_x", json!({})), "_x"),
    ] {
        assert_eq!(
            imported_agent(&[openclaw_with(settings.clone())]),
            Ok(json!(expected)),
            "{settings}"
        );
    }
    let unset = imported_agent(&[openclaw_with(bound("${UNSET}", json!({})))]);
    assert!(unset.unwrap_err().contains("bindings[0]: the environment variable UNSET"));
}

#[test]
fn an_import_reads_included_files() {
    let include = |names: Value| json!({ "$include": names });
    let import = |settings: Value| {
        imported_agent(&[
            openclaw_with(settings),
            ("b.json5", json!([binding("b", json!({}))])),
            ("none.json5", json!([])),
            ("sub/root.json5", json!({ "bindings": include(json!("../b.json5")) })),
            ("loop.json5", include(json!("./loop.json5"))),
        ])
    };
    for settings in [
        json!({ "bindings": include(json!("./b.json5")) }),
        json!({ "bindings": include(json!(["b.json5", "none.json5"])) }),
        json!({ "$include": "sub/root.json5", "bindings": [binding("a", json!({}))] }),
    ] {
        assert_eq!(import(settings.clone()), Ok(json!("b")), "{settings}");
    }
    for (name, complaint) in
        [("gone.json5", "cannot read gone.json5"), ("loop.json5", "includes itself")]
    {
        assert!(
            import(json!({ "bindings": include(json!(name)) })).unwrap_err().contains(complaint)
        );
    }
}

#[tokio::test]
async fn sharing_is_counted_across_tenants_and_a_dry_run_stores_nothing() {
    let gateway = Gateway::bare(&[]).await;
    let file = json!({ "agents": { "a": { "backend": "hermes", "url": "https://one.example", "apiKey": SECRET } }, "peers": { "p": {} } });
    std::fs::write(gateway.folder.path().join("one.json5"), file.to_string()).unwrap();
    assert!(gateway.run(&["apply", "one.json5", "--dry-run"]).await.unwrap().contains("+ agent a"));
    assert!(gateway.stored("").await.is_empty());
    gateway.json(&["apply", "one.json5"]).await;
    assert!(!json!(gateway.stored("").await).to_string().contains(SECRET));
    assert!(
        gateway
            .run(&["--tenant", "two", "apply", "one.json5"])
            .await
            .unwrap_err()
            .contains("default/p, two/p")
    );
}

#[tokio::test]
async fn an_apply_that_was_cut_short_leaves_no_old_key_behind() {
    let gateway = Gateway::bare(&[]).await;
    let alone = |agent| json!({ "agents": { "a": agent }, "peers": {}, "defaultAgent": "a" });
    let keyed =
        json!({ "backend": "openai", "url": gateway.mock.url, "model": "m", "apiKey": SECRET });
    let applied = gateway.apply("default", alone(keyed)).await;
    let changes = items(&applied["changes"]).iter();
    let key = changes.filter_map(|it| it.as_str()?.strip_prefix("~ secret ")).next().unwrap();
    assert!(gateway.has_secret(key).await);

    let file = gateway.folder.path().join("gateway.json5");
    std::fs::write(file, alone(json!({ "backend": "echo" })).to_string()).unwrap();
    gateway.order("fail", json!({ "services": ["secretsmanager"] })).await;
    // The host fails only the calls that are signed as a function's.
    let mut failing = gateway.command(&["apply", "gateway.json5"]);
    assert!(!failing.env("AWS_ACCESS_KEY_ID", "test-worker").output().unwrap().status.success());
    gateway.order("fail", json!({ "services": [] })).await;
    gateway.json(&["apply", "gateway.json5"]).await;
    assert!(!gateway.has_secret(key).await);
}
