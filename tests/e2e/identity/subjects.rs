//! The subjects of one peer see nothing of each other, and share its limits.

use std::collections::BTreeSet;

use super::*;

fn user(issuer: &Issuer, gateway: &Gateway, subject: &str) -> Peer {
    bearing(gateway, &issuer.token(json!({ "sub": subject })))
}

fn ids(tasks: &Value) -> Vec<Value> {
    items(tasks).iter().map(|task| task["id"].clone()).collect()
}

#[tokio::test]
async fn two_users_of_one_client_see_nothing_of_each_other() {
    let issuer = Issuer::start().await;
    let gateway = Gateway::bare(&[]).await;
    let config = with_shop(&issuer, json!({ "token": SECRET, "webhooks": [gateway.mock.url] }));
    gateway.apply("default", config).await;
    let (ada, other_ada) = (user(&issuer, &gateway, "ada"), user(&issuer, &gateway, "Ada"));
    let same = json!({ "contextId": "c", "messageId": "m" });
    let (told, held) = (
        ada.send("a fact", same.clone()).await,
        ada.submit("hold", json!({ "contextId": "c" })).await,
    );
    gateway.mock.run_is(1, "running").await;

    for stranger in [other_ada, bearing(&gateway, SECRET)] {
        for task in [&told, &held] {
            let hook =
                json!({ "taskId": task["id"], "url": format!("{}/hook/a", gateway.mock.url) });
            for (method, params) in [
                ("GetTask", id_of(task)),
                ("CancelTask", id_of(task)),
                ("SubscribeToTask", id_of(task)),
                ("SendMessage", message("more", json!({ "taskId": task["id"] }))),
                ("CreateTaskPushNotificationConfig", hook.clone()),
                ("ListTaskPushNotificationConfigs", json!({ "taskId": task["id"] })),
            ] {
                assert_eq!(stranger.refusal(method, params).await, -32001, "{method}");
            }
        }
        // It is no resend, does not wait behind the held task, and has no history.
        let own = stranger.send("a fact", same.clone()).await;
        assert_eq!((own["id"] != told["id"], state(&own)), (true, "COMPLETED"));
        assert_eq!(items(&gateway.mock.last_run().request["messages"]).len(), 1);
        let listed = stranger.result("ListTasks", json!({ "contextId": "c" })).await;
        assert_eq!(
            (ids(&listed["tasks"]), &listed["totalSize"]),
            (vec![own["id"].clone()], &json!(1))
        );
    }

    let renewed = user(&issuer, &gateway, "ada");
    assert_eq!(renewed.send("a fact", same).await["id"], told["id"]);
    let first = renewed.result("ListTasks", json!({ "pageSize": 1 })).await;
    let next = json!({ "pageSize": 1, "pageToken": first["nextPageToken"] });
    let second = renewed.result("ListTasks", next.clone()).await;
    let pages = [ids(&first["tasks"]), ids(&second["tasks"])].concat();
    assert_eq!(
        (pages, &first["totalSize"]),
        (vec![held["id"].clone(), told["id"].clone()], &json!(2))
    );
    assert_eq!(user(&issuer, &gateway, "bea").refusal("ListTasks", next).await, -32602);
    let queued = renewed.submit("next", json!({ "contextId": "c" })).await;
    gateway.mock.release();
    assert_eq!(state(&renewed.settled(&queued).await), "COMPLETED");
    assert_eq!(items(&gateway.mock.last_run().request["messages"]).len(), 5);
}

#[tokio::test]
async fn an_agent_gets_a_session_for_each_subject_and_may_learn_its_name() {
    let (issuer, gateway) = (Issuer::start().await, Gateway::bare(&[]).await);
    let mut config = merged(gateway.usual(), with_shop(&issuer, json!({})));
    config["agents"]["openai"]["forward"] = json!(["caller"]);
    gateway.apply("default", config).await;
    let (mut sessions, mut users) = (BTreeSet::new(), BTreeSet::new());
    for (subject, in_header) in
        [("ada", "ada"), ("Zoë 100%\r\nx: y", "Zo%C3%AB%20100%25%0D%0Ax:%20y")]
    {
        let (peer, context) = (user(&issuer, &gateway, subject), json!({ "contextId": "c" }));
        peer.send("hi", context.clone()).await;
        assert_eq!(gateway.mock.last_run().headers["a2a-gateway-subject"], in_header);
        users.insert(gateway.mock.last_run().request["user"].to_string());
        peer.to("lambda").send("hi", context).await;
        let event = gateway.mock.last_run().request;
        assert_eq!(event["subject"], subject);
        sessions.insert(event["session"].to_string());
    }
    assert_eq!((sessions.len(), users.len()), (2, 2));
    let listed = gateway.run(&["tasks", "list"]).await.unwrap();
    assert!(listed.contains(r#"shop "Zoë 100%\r\nx: y""#), "{listed}");
}

#[tokio::test]
async fn the_same_name_from_another_issuer_inherits_nothing() {
    let ((issuer, gateway), next) = (shop().await, Issuer::start().await);
    let ada = user(&issuer, &gateway, "ada");
    let task = ada.send("a fact", json!({})).await;
    gateway.apply("default", with_shop(&next, json!({}))).await;
    assert_eq!(ada.knock().await, 401);
    assert_eq!(user(&next, &gateway, "ada").refusal("GetTask", id_of(&task)).await, -32001);
}

#[tokio::test]
async fn subjects_share_their_peers_limits() {
    let issuer = Issuer::start().await;
    let limits = json!({ "rateLimitPerMinute": 5, "maxActiveTasks": 2 });
    let config = merged(with_shop(&issuer, limits), json!({ "maxOpenWaits": 1 }));
    let gateway = Gateway::with(config).await;
    let [ada, bea, cyd] = ["ada", "bea", "cyd"].map(|name| user(&issuer, &gateway, name));
    let mut stream = ada.stream("SendStreamingMessage", message("hold", json!({}))).await;
    stream.task().await;
    let task = bea.submit("hold", json!({})).await;
    for (peer, method, params, words) in [
        (&bea, "SubscribeToTask", id_of(&task), "too many open streams"),
        (&cyd, "SendMessage", message("hi", json!({})), "maxActiveTasks"),
    ] {
        let (status, refusal) = peer.exchange(call(method, params)).await;
        assert!(status == 429 && refusal.to_string().contains(words), "{refusal}");
    }
    let mut statuses = Vec::new();
    for n in 0..6 {
        statuses.push(user(&issuer, &gateway, &format!("user{n}")).knock().await);
    }
    assert!(statuses.contains(&429), "{statuses:?}");
}

#[tokio::test]
async fn the_operator_sees_the_newest_tasks_of_all_subjects() {
    let issuer = Issuer::start().await;
    let gateway = Gateway::with(with_shop(&issuer, json!({ "token": SECRET }))).await;
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..24 {
        let peer = match random.usize(..7) {
            0 | 1 => bearing(&gateway, SECRET),
            n => user(&issuer, &gateway, &format!("user{}", n.min(4))),
        };
        match random.usize(..4) {
            0 => peer.to("lambda").send("ask", json!({})).await,
            _ => peer.to("echo").send("hi", json!({})).await,
        };
    }
    let all = gateway.json(&["tasks", "list"]).await;
    assert!(items(&all).is_sorted_by_key(|it| std::cmp::Reverse(it["updated"].to_string())));
    assert_eq!(items(&all).len(), 24);
    for limit in [0, 1, 2, 3, 5, 11] {
        let newest = gateway.json(&["tasks", "list", "--limit", &limit.to_string()]).await;
        assert_eq!(ids(&newest), ids(&all)[..limit]);
    }
    assert_eq!(gateway.tasks_page_by_page("3").await, items(&all));
}
