//! Approvers: their notices, their links and the page behind those.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::*;

/// Each gets its notices at the mock's webhook of its own name.
fn approvers(gateway: &Gateway, names: &[&str]) -> Value {
    let entry = |name: &&str| {
        let notify = format!("{}/hook/{name}?key={SECRET}", gateway.mock.url);
        (name.to_string(), json!({ "agents": ["lambda"], "notify": notify }))
    };
    json!({ "approvers": Value::from_iter(names.iter().map(entry)) })
}

/// A task of `bob` whose agent asks to have `request` approved.
async fn ask(gateway: &Gateway, request: Value) -> Value {
    let metadata = json!({ "metadata": { "reply": { "approval": request } } });
    gateway.peer("bob").to("lambda").submit("reply", metadata).await
}

/// The links that `approver` was sent for the task, once there are `count`.
async fn links(gateway: &Gateway, approver: &str, task: &Value, count: usize) -> Vec<String> {
    eventually("the notice", async || {
        let hooks = &gateway.mock.seen().hooks;
        let texts =
            hooks.iter().filter(|it| it.0 == approver).map(|it| it.2["text"].as_str().unwrap());
        let links = texts.map(|text| text.rsplit(' ').next().unwrap().to_owned());
        let links: Vec<_> = links.filter(|it| it.contains(task["id"].as_str().unwrap())).collect();
        (links.len() >= count).then_some(links)
    })
    .await
}

pub(crate) async fn link(gateway: &Gateway, approver: &str, task: &Value) -> String {
    links(gateway, approver, task, 1).await.remove(0)
}

async fn open(gateway: &Gateway, link: &str) -> (u16, String) {
    let response = gateway.http.get(link).send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

async fn press(gateway: &Gateway, link: &str, form: &str) -> (u16, String) {
    let request =
        gateway.http.post(link).header("content-type", "application/x-www-form-urlencoded");
    let response = request.body(form.to_owned()).send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

#[tokio::test]
async fn a_link_shows_the_request_as_text_and_takes_one_decision() {
    let gateway = Gateway::bare(&[]).await;
    gateway.apply("default", approvers(&gateway, &["lead", "chief"])).await;
    let task =
        ask(&gateway, json!("pay <!channel> <a href=//evil.example>x</a> \u{202e}fdp.exe")).await;
    let (lead, chief) = (link(&gateway, "lead", &task).await, link(&gateway, "chief", &task).await);
    let notice = gateway.mock.seen().hooks[0].2.clone();
    assert!(lead.starts_with(&gateway.url) && lead != chief);
    assert_eq!(notice.as_object().unwrap().len(), 1);
    assert!(!notice["text"].as_str().unwrap().contains(['<', '\u{202e}']), "{notice}");

    let response = gateway.http.get(&lead).send().await.unwrap();
    let header = |name| response.headers()[name].to_str().unwrap().to_owned();
    assert_eq!([header("referrer-policy"), header("cache-control")], ["no-referrer", "no-store"]);
    let policy = header("content-security-policy");
    assert!(policy.contains("default-src 'none'") && policy.contains("frame-ancestors 'none'"));
    let page = response.text().await.unwrap();
    assert!(
        page.contains(
            r"pay &lt;!channel&gt; &lt;a href=//evil.example&gt;x&lt;/a&gt; \u{202e}fdp.exe"
        ),
        "{page}"
    );

    // What a preview or a scanner does, and forms that say too little or too much.
    for method in [Method::GET, Method::HEAD, Method::OPTIONS, Method::PUT] {
        let request = gateway.http.request(method, format!("{lead}?decision=approve"));
        request.body("decision=approve").send().await.unwrap();
    }
    assert_eq!(press(&gateway, &lead, "").await.0, 400);
    let (status, page) =
        press(&gateway, &lead, &format!("decision=deny&reason={}", "y".repeat(1001))).await;
    assert!(status == 400 && page.contains("1000 characters") && page.contains(&"y".repeat(1001)));
    let other = ask(&gateway, json!("another")).await;
    let of_other = lead.replace(task["id"].as_str().unwrap(), other["id"].as_str().unwrap());
    for wrong in [&lead[..lead.len() - 1], &lead[..lead.len() - 70], &of_other] {
        let (status, page) = press(&gateway, wrong, "decision=approve").await;
        assert!(status == 404 && page.contains("not valid") && !page.contains("pay"), "{page}");
    }
    assert_eq!(gateway.shown(&task).await["approvals"][0]["outcome"], "waiting");

    let outcomes = tokio::join!(
        press(&gateway, &lead, "decision=approve&reason=fine+%26+due"),
        press(&gateway, &chief, "decision=deny&reason=fine+%26+due")
    );
    let (loser, winner, action) = match outcomes {
        ((200, _), (409, page)) => (page, "approver lead", "approved"),
        ((409, page), (200, _)) => (page, "approver chief", "denied"),
        other => panic!("{other:?}"),
    };
    assert!(loser.contains(&format!("already {action} by {winner}")), "{loser}");
    let seen = gateway.peer("bob").settled(&task).await;
    assert_eq!(gateway.mock.last_run().request["approval"]["outcome"], action);
    let (status, page) = open(&gateway, &lead).await;
    assert!(status == 410 && page.contains(winner) && !page.contains("pay"), "{page}");
    let records = gateway.json(&["audit", "--kind", "approval"]).await;
    let [record] = items(&records) else { panic!("{records}") };
    assert_eq!(
        [&record["by"], &record["action"], &record["reason"]],
        [winner, action, "fine & due"]
    );

    let elsewhere = format!("{seen}{}{:?}", gateway.process.log(), gateway.stored("").await);
    for secret in [&lead[lead.len() - 64..], &chief[chief.len() - 64..]] {
        assert!(!elsewhere.contains(secret));
    }
    assert!(!format!("{seen}{}", gateway.mock.last_run().request).contains("fine & due"));
    assert!(!elsewhere.contains("/hook/lead"), "a webhook's URL is a secret");
}

#[tokio::test]
async fn a_link_ends_with_its_approval_or_its_approver_and_a_notice_is_retried() {
    let gateway = Gateway::bare(&[]).await;
    gateway.apply("default", approvers(&gateway, &["flaky"])).await;
    let task = ask(&gateway, json!("pay")).await;
    let tries = links(&gateway, "flaky", &task, 2).await;
    for link in &tries {
        assert_eq!(open(&gateway, link).await.0, 200, "one that seemed lost may have arrived");
    }

    let hasty = json!({ "defaults": { "lambda": { "approvalTimeoutMs": 4000 } } });
    gateway.apply("default", merged(approvers(&gateway, &["lead"]), hasty)).await;
    let (status, page) = press(&gateway, &tries[1], "decision=approve").await;
    assert!(status == 404 && page.contains("not valid"), "{page}");
    let new = link(&gateway, "lead", &task).await;
    assert_eq!(open(&gateway, &new).await.0, 200, "a new approver is told of what already waits");
    // Until a sweep comes, the approval is past its deadline and not yet denied.
    let late = link(&gateway, "lead", &ask(&gateway, json!("pay")).await).await;
    eventually("the deadline", async || (open(&gateway, &late).await.0 == 410).then_some(())).await;
    let (status, page) = press(&gateway, &late, "decision=approve").await;
    assert!(status == 409 && page.contains("expired"), "{page}");
    let address = format!("{}/hook/lead", gateway.mock.url);
    let key = format!("default/keys/notify.lead.{}", &domain::digest(address)[..8]);
    assert!(gateway.has_secret(&key).await);

    gateway.apply("default", approvers(&gateway, &["flaky"])).await;
    assert_eq!(open(&gateway, &tries[1]).await.0, 404, "a link that has ended stays so");
    gateway.apply("default", json!({})).await;
    let (status, page) = open(&gateway, &late).await;
    assert!(status == 404 && page.starts_with('{'), "with no approvers there is no page: {page}");
    assert!(!gateway.has_secret(&key).await);
}
