//! What a release stored, every later release must open. A fixture is never edited: a new format,
//! or new fields, add a file, written by `RECORD_FORMAT=NAME cargo test --workspace --test e2e
//! format`. For PostgreSQL, run that under `tests/postgres.sh with`, and add `-- --ignored`.

use std::collections::BTreeMap;
use std::sync::Arc;

use aws::Dynamo;
use domain::auth::Presented;
use domain::delivery::Delivery;
use domain::outline::Need;
use domain::token::Token;
use domain::webhook::Webhook;
use domain::{Entry, Head, TaskKey, Time, ViewOptions};
use engine::operations::{self, Operation, Outcome, PeerRequest, RequestOptions};
use engine::ports::table::FORMAT;
use engine::ports::{Clock, Ports, Secrets, System, Table};
use engine::store::{Filter, HasRecord, Stored};
use engine::{Engine, Freshness};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::database;
use crate::support::*;

/// The moment of the recording, at which none of its tasks has expired.
struct Then(Time);

impl Clock for Then {
    fn now(&self) -> Time {
        self.0
    }
}

/// Each fixture's name and format.
const FIXTURES: [(&str, u64); 6] =
    [("1", 1), ("1-with-causes", 1), ("2", 2), ("3", 3), ("4", 4), ("5", 5)];
/// The same for `serve`: each format, and the version of its tables.
const POSTGRES_FIXTURES: [&str; 3] = ["3-postgres-1", "4-postgres-1", "5-postgres-1"];

fn fixture(name: &str) -> String {
    format!("{}/fixtures/format-{name}.json", env!("CARGO_MANIFEST_DIR"))
}

async fn record(name: &str) {
    let gateway = Gateway::with(
        json!({ "stream": "tokens", "rateLimitPerMinute": 1000, "defaults": { "openai": { "maxConcurrentRuns": 1 } } }),
    )
    .await;
    let (ann, context) = (gateway.peer("ann"), json!({ "contextId": "c" }));
    let hook = json!({ "configuration": { "taskPushNotificationConfig": { "url": format!("{}/hook/dead", gateway.mock.url) } } });
    let parts = json!({ "parts": [{ "text": "hi" }, { "data": [1.5] }, { "raw": "aGk=", "filename": "a.txt" }] });
    let mut tasks = vec![
        ann.result("SendMessage", merged(message("", merged(parts, context.clone())), hook)).await
            ["task"]
            .take(),
        ann.send("fail", json!({})).await,
        ann.send("/new", json!({})).await,
        ann.to("lambda").send("ask", json!({})).await,
        ann.to("hermes").send("approve", json!({})).await,
        ann.result("CancelTask", id_of(&ann.to("hermes").send("approve", json!({})).await)).await,
        ann.submit("hold", context.clone()).await,
        ann.submit("queued", context).await,
        ann.to("langgraph")
            .result(
                "SendMessage",
                merged(message("fail", json!({})), json!({ "metadata": { "k": 1 } })),
            )
            .await["task"]
            .take(),
        ann.submit("at the agent", json!({})).await,
        ann.to("echo").send(&"large ".repeat(1500), json!({})).await,
    ];
    tasks[3] = ann.to("lambda").send("ask", json!({ "taskId": tasks[3]["id"] })).await;
    eventually("output", async || (answer(&ann.get(&tasks[6]).await) == "first ").then_some(()))
        .await;
    for task in &mut tasks {
        *task = ann.get(task).await;
    }
    let mut config = gateway.usual();
    config["agents"]["hermes"]["url"] = json!("https://moved.example");
    config["agents"]["openai"]["maxConcurrentRuns"] = json!(1);
    gateway.apply("default", config).await;
    let company = record_company(&gateway).await;
    let office = record_office(&gateway).await;
    let mut recording =
        json!({ "at": System.now().0, "tasks": tasks, "company": company, "office": office });
    match &gateway.servers {
        None => recording["items"] = json!(gateway.stored("").await),
        Some(servers) => {
            let mut dump =
                std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/postgres.sh"));
            let dump = stdout(
                dump.args(["pg_dump", "--inserts", "--no-owner", &servers.database_url])
                    .output()
                    .unwrap(),
            )
            .unwrap();
            let is_sql = |line: &&str| {
                !(line.is_empty() || line.starts_with("--") || line.starts_with('\\'))
            };
            (recording["dump"], recording["token"]) =
                (dump.lines().filter(is_sql).collect(), json!(ann.token));
        }
    }
    std::fs::write(fixture(name), format!("{recording:#}\n")).unwrap();
}

/// A tenant with an issuer, a subject's task, agents with `auth`, skills and signed cards.
async fn record_company(gateway: &Gateway) -> Value {
    let issuer = Issuer::start().await;
    let oauth = json!({ "tokenUrl": "https://id.example/token", "clientId": "c", "clientSecret": SECRET, "scope": "s" });
    let agents = json!({
        "openai": { "backend": "echo", "name": "Echo", "skills": [{ "id": "repeat", "examples": ["hi"] }] },
        "far": { "backend": "a2a", "url": "https://far.example/a2a", "auth": { "oauth": oauth } },
        "aws": { "backend": "a2a", "url": "https://a.lambda-url.eu-west-1.on.aws", "auth": { "aws": "lambda" } },
    });
    let peers =
        json!({ "shop": { "identity": { "issuer": "corp", "claims": { "azp": "shop" } } } });
    let config = json!({ "issuers": { "corp": issuer.entry() }, "agents": agents, "peers": peers, "signCards": true, "version": "2" });
    gateway.apply("company", config).await;
    // The JWT library reads the machine's own clock.
    let token = issuer.token(json!({ "exp": 99_999_999_999_u64 }));
    let task = gateway
        .peer_of("company", "shop")
        .with_token(&token)
        .send("hi", json!({ "contextId": "c" }))
        .await;
    let card = gateway.http.get(format!("{}t/company/.well-known/agent.json", gateway.url));
    json!({ "token": token, "task": task, "card": card.send().await.unwrap().text().await.unwrap() })
}

/// The recorded JWT still finds its task by the stored keys, and the card is served as it was signed.
async fn company_opens_whole(engine: &Engine, company: &Value) {
    let scope = domain::Scope { tenant: "company".parse().unwrap(), agent: None };
    assert_eq!(*engine.public_card(&scope, "").await.unwrap().unwrap(), company["card"]);
    let config = engine.config(&scope.tenant, Freshness::Current).await.unwrap().unwrap();
    assert_eq!(config.agents.values().filter(|agent| agent.auth.is_some()).count(), 2);
    assert_eq!(config.agent_with_skill("repeat").unwrap().as_str(), "openai");

    let folder = tempfile::TempDir::new().unwrap();
    let secrets = Arc::new(runtime::SecretsFile(folder.path().join("none")));
    let ports = Ports { jwts: Arc::new(jose::StrictVerifier), secrets, ..engine.ports.clone() };
    let (engine, token) =
        (Arc::new(Engine::new(ports)), Token::new(company["token"].as_str().unwrap()));
    let peer = engine.authenticate(&scope.tenant, Some(Presented::Bearer(token))).await.unwrap();
    let request = PeerRequest::new(engine, peer, None, RequestOptions::until(Time::NEVER));
    let listed = request.handler(None).perform(Ok(Operation::List(Default::default()))).await;
    let Ok(Outcome::Now(reply)) = listed else { panic!("no list") };
    assert!(
        matches!(*reply, operations::Reply::Tasks(list) if list.tasks[0].id == company["task"]["id"])
    );
}

/// A tenant with an approver, budgets, usage, an audit, a removed peer and an approval that waits.
async fn record_office(gateway: &Gateway) -> Value {
    let entry = |hook| json!({ "agents": ["lambda"], "notify": format!("{}/hook/{hook}", gateway.mock.url) });
    let approvers = json!({ "lead": entry("lead"), "away": entry("dead") });
    let mut config = json!({ "approvers": approvers, "auditDays": 30, "maxTasksPerDay": 3, "defaultAgent": "lambda" });
    config["peers"] = gateway.usual()["peers"].take();
    gateway.apply("office", config.clone()).await;
    let traceparent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let link_for = async |peer: &str, request: String| {
        let sender = gateway.peer_of("office", peer).with_header("traceparent", traceparent);
        let task = sender
            .submit("reply", json!({ "metadata": { "reply": { "approval": request } } }))
            .await;
        (crate::approvers::link(gateway, "lead", &task).await, task)
    };
    let (used, decided) = link_for("bob", "large ".repeat(1500)).await;
    gateway
        .http
        .post(used)
        .body("decision=deny&reason=no")
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();
    gateway.peer_of("office", "bob").settled(&decided).await;
    let (link, _) = link_for("ann", "May I?".to_owned()).await;
    config["peers"].as_object_mut().unwrap().remove("bob");
    gateway.apply("office", config).await;
    let audit = gateway.json(&["--tenant", "office", "audit"]).await;
    json!({ "link": link.split_once("/t/office").unwrap().1, "decided": decided["id"], "audit": audit })
}

async fn office_opens_whole(engine: &Engine, office: &Value) {
    let (tenant, store, now) = (&"office".parse().unwrap(), &engine.store, engine.now());
    let link = domain::approver::Link::in_path(office["link"].as_str().unwrap()).flatten().unwrap();
    let linked = engine.open_link(tenant, &link).await.unwrap().unwrap();
    assert!(linked.can_be_decided(engine) && linked.approval.request == "May I?");

    let id = office["decided"].as_str().unwrap().parse().unwrap();
    let decided = engine.load(&TaskKey { tenant: tenant.clone(), id }).await.unwrap().unwrap();
    let (head, approval) = (&decided.head, &decided.approvals()[0]);
    assert_eq!(approval.outcome_in_words(), "denied (decided by approver lead)");
    assert_eq!(
        (approval.reason.as_deref(), head.audit_days, head.started_at.is_some()),
        (Some("no"), 30, true)
    );
    assert_eq!(store.peers.removed(tenant, now).await.unwrap(), std::slice::from_ref(&head.owner));

    let days = (domain::usage::Day(0), domain::usage::Day::of(now));
    let usage = store.usage.between(tenant, Some(&head.owner.peer), days, now).await.unwrap();
    let used: Vec<_> = usage.values().map(|it| (it.completed, it.tokens.unwrap().total)).collect();
    assert_eq!((used, head.tokens.unwrap().total), (vec![(1, 15)], 15));
    let records = store.audit.list(tenant, &Default::default(), (None, 100), now).await.unwrap();
    let records = records.iter().map(|(id, record)| merged(json!(record), json!({ "id": id })));
    assert_eq!(Value::from_iter(records), office["audit"]);
}

/// A release of the same format that is rolled back must find the records as it wrote them.
fn assert_is_written_back_unchanged(item: &Value) {
    fn rewritten<T: HasRecord>(json: &str) -> String {
        let Stored::<T>(value) = serde_json::from_str(json).unwrap();
        serde_json::to_string(&Stored(&value)).unwrap()
    }
    let body = item["body"]["S"].as_str().unwrap_or_default();
    let (stored, written) = match item["sk"]["S"].as_str().unwrap().split('/').next() {
        Some("head") => (body, rewritten::<Head>(body)),
        Some("push") => (body, rewritten::<Webhook>(body)),
        Some("e") => {
            let fields: BTreeMap<&str, &RawValue> = serde_json::from_str(body).unwrap();
            let entries = fields.get("entries").map_or("[]", |it| it.get());
            (entries, rewritten::<Vec<Entry>>(entries))
        }
        _ => return,
    };
    assert_eq!(written, stored);
}

async fn opens_whole(table: Arc<dyn Table>, recording: &Value) -> Engine {
    let now = Time(recording["at"].as_u64().unwrap());
    let engine = Engine::new(Ports { clock: Arc::new(Then(now)), ..Ports::with_table(table) });
    let store = &engine.store;

    let tenant = domain::Tenant::default();
    assert_eq!(engine.config(&tenant, Freshness::Current).await.unwrap().unwrap().agents.len(), 9);
    let owner = store.peers.all(&tenant).await.unwrap()[0].owner(&tenant);
    let (mut logs, mut states) = (Vec::new(), std::collections::BTreeSet::new());
    for expected in items(&recording["tasks"]) {
        logs.push(
            engine
                .load(&TaskKey {
                    tenant: tenant.clone(),
                    id: expected["id"].as_str().unwrap().parse().unwrap(),
                })
                .await
                .unwrap()
                .unwrap(),
        );
        assert_eq!(
            json!(
                logs.last()
                    .unwrap()
                    .view(ViewOptions::all(Delivery::AllChunks, protocol::Dialect::V1))
            ),
            *expected
        );
        states.insert(state(expected));
    }
    assert_eq!(states.len(), 7);
    if let Some(graph) = logs.get(8) {
        assert!(graph.failure().unwrap().message.contains(WORDS));
        assert_eq!(json!(graph.newest_message().unwrap().1), json!({ "k": 1 }));
        let seen = graph.view(ViewOptions::all(Delivery::Answer, protocol::Dialect::V1));
        assert_eq!((graph.artifacts().len(), seen.artifacts), (1, Some(Vec::new())));
    }
    assert_eq!(store.listings.count(&owner, &Filter::default(), now).await.unwrap(), logs.len());
    assert_eq!(store.webhooks.of(&logs[0].head.key()).await.unwrap().len(), 1);
    assert_eq!(engine.session(&logs[6].head, 50).await.unwrap().0.history.len(), 2);
    let queue = store.queues.read(&logs[7].head.context_queue(), Some(1), 1, now).await.unwrap();
    let (running, next) = (queue.holders(), queue.next.as_ref().map(|next| next.task));
    let queued: Vec<_> = running.chain(queue.line.clone()).chain(next).collect();
    assert_eq!(queued, [logs[6].head.id, logs[7].head.id]);
    if let Some(waiting) = logs.get(9) {
        let queue = store.queues.read(&waiting.head.agent_queue(), Some(1), 1, now).await.unwrap();
        assert_eq!((queue.has_room(), queue.next.unwrap().task), (false, waiting.head.id));
        let moved = engine.agent_of(&logs[4].head).await.unwrap().unwrap();
        assert_eq!(moved.newest.backend.url().unwrap().path(), "/hermes");
    }
    for log in &logs {
        let mut opened = engine.open(&log.head.key()).await.unwrap().unwrap();
        engine.fill(&mut opened, Need::Everything).await.unwrap();
        assert_eq!(opened.entries, log.entries);
    }
    let mut waiting = store.listings.awaiting_approval().await.unwrap();
    waiting.retain(|it| it.tenant == tenant);
    assert_eq!(waiting, [logs[4].head.key()]);
    if let Some(office) = recording.get("office") {
        office_opens_whole(&engine, office).await;
    }
    if let Some(company) = recording.get("company") {
        company_opens_whole(&engine, company).await;
    }
    engine
}

#[tokio::test]
async fn every_released_format_opens_whole() {
    if let Ok(name) = std::env::var("RECORD_FORMAT") {
        record(&name).await;
    }
    assert!((1..=FORMAT).all(|format| FIXTURES.iter().any(|it| it.1 == format)));
    assert!(
        include_str!("../../template.yaml").contains(&format!("A2A_GATEWAY_FORMAT: \"{FORMAT}\""))
    );
    for (name, format) in FIXTURES {
        let recording: Value =
            serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap();
        let gateway = Gateway::bare(&[]).await;
        let put = async |item: &Value| {
            gateway
                .aws_call("DynamoDB_20120810.PutItem", json!({ "TableName": "test", "Item": item }))
                .await
        };
        for item in items(&recording["items"]) {
            assert_eq!(item["v"]["N"], format.to_string());
            if format == FORMAT {
                assert_is_written_back_unchanged(item);
            }
            put(item).await;
        }
        let table = Arc::new(Dynamo::new(&aws::emulator_config(&gateway.aws, "test"), "test"));
        let engine = opens_whole(table, &recording).await;

        let config =
            items(&recording["items"]).iter().find(|item| item["pk"]["S"] == "config").unwrap();
        put(&merged(config.clone(), json!({ "v": { "N": (FORMAT + 1).to_string() } }))).await;
        assert!(
            engine
                .store
                .configs
                .all()
                .await
                .unwrap_err()
                .to_string()
                .contains("upgrade a2a-gateway")
        );
    }
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn every_released_postgres_schema_opens_whole() {
    if let Ok(name) = std::env::var("RECORD_FORMAT") {
        record(&name).await;
    }
    for name in POSTGRES_FIXTURES {
        let recording: Value =
            serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap();
        let lines = items(&recording["dump"]).iter().filter_map(Value::as_str);
        let url = database::create().await;
        database::connect(&url)
            .await
            .batch_execute(&lines.collect::<Vec<_>>().join("\n"))
            .await
            .unwrap();
        let restored = Arc::new(database::open(&url).await);
        let token = Secrets::get(&*restored, "default/peers/ann").await.unwrap();
        assert_eq!(token.as_deref(), recording["token"].as_str());
        opens_whole(restored, &recording).await;
    }
}
