//! The `a2a` backend, on the replies that other agents really give.

use serde_json::{Value, json};

use crate::support::*;

async fn before(reply: fn(&Request, &[Request]) -> Reply) -> (Playback, Gateway) {
    let server = Playback::start(reply).await;
    let gateway = server.behind(json!({ "backend": "a2a" })).await;
    (server, gateway)
}

fn method(request: &Request) -> &str {
    request.body["method"].as_str().unwrap()
}

fn sent(request: &Request) -> &Value {
    &request.body["params"]["message"]
}

/// The text of the newest message that started a task.
fn script<'a>(request: &'a Request, before: &'a [Request]) -> &'a str {
    let starts = before.iter().chain([request]).map(sent).filter(|it| it["taskId"].is_null());
    starts.filter_map(|it| it["parts"][0]["text"].as_str()).next_back().unwrap_or_default()
}

fn results(events: &[Value]) -> Reply {
    (200, sse(events.iter().map(|event| json!({ "result": event }))))
}

fn result(event: Value) -> Reply {
    (200, json!({ "result": event }).to_string())
}

fn error(status: u16, code: i32) -> Reply {
    (status, json!({ "error": { "code": code } }).to_string())
}

fn task(state: &str, more: Value) -> Value {
    merged(json!({ "id": "t", "status": { "state": state } }), more)
}

fn saying(text: &str) -> Value {
    json!({ "kind": "message", "messageId": "m", "role": "agent", "parts": [{ "text": text }] })
}

fn status(state: &str, message: Option<Value>) -> Value {
    json!({ "kind": "status-update", "taskId": "t", "status": { "state": state, "message": message } })
}

fn artifact(text: &str) -> Value {
    json!({ "artifactId": "a", "parts": [{ "text": text }] })
}

fn chunk(text: &str) -> Value {
    json!({ "kind": "artifact-update", "taskId": "t", "append": true, "artifact": artifact(text) })
}

#[tokio::test]
async fn a_downstream_task_ends_by_its_status_and_keeps_its_last_words() {
    let (_, gateway) = before(|request, _| {
        let [first, second] = match sent(request)["parts"][0]["text"].as_str() {
            Some("aside") => [saying("Looking"), status("failed", None)],
            Some("only aside") => [saying("42"), status("completed", None)],
            Some("repeat") => [chunk("42"), status("completed", Some(saying("42\n")))],
            Some("both") => [chunk("chart"), status("completed", Some(saying("42")))],
            _ => [chunk(""), status("completed", Some(saying("42")))],
        };
        results(&[task("working", json!({})), first, second])
    })
    .await;
    let ann = gateway.peer("ann");
    assert_eq!(state(&ann.send("aside", json!({})).await), "FAILED");
    for (script, output, words) in [
        ("only aside", "42", ""),
        ("both", "chart", "42"),
        ("blank", "42", ""),
        ("repeat", "42", ""),
    ] {
        let task = ann.send(script, json!({})).await;
        assert_eq!((state(&task), &*answer(&task), reason(&task)), ("COMPLETED", output, words));
        assert_eq!(gateway.peer("ann").to("other").refusal("GetTask", id_of(&task)).await, -32001);
    }
    // Frameworks that stream, or speak 0.3, would take the words for the answer.
    let (_, last) = ann
        .stream("SendStreamingMessage", message("both", json!({})))
        .await
        .rest()
        .await
        .pop()
        .unwrap();
    let old = ann.result("message/send", message("both", json!({ "role": "user" }))).await;
    for ending in [&last["statusUpdate"], &old] {
        assert_eq!((reason(ending), &ending["metadata"]["closingWords"]), ("", &json!("42")));
    }
}

#[tokio::test]
async fn what_a_broken_0_3_stream_missed_is_not_lost() {
    let (_, gateway) = before(|request, _| match method(request) {
        "message/stream" => results(&[task("working", json!({})), chunk("1 ")]),
        "tasks/resubscribe" => results(&[chunk("3"), status("completed", None)]),
        "tasks/get" => result(task("completed", json!({ "artifacts": [artifact("1 2 3")] }))),
        _ => error(404, -32601),
    })
    .await;
    let task = gateway.peer("ann").send("count", json!({})).await;
    assert_eq!((state(&task), &*answer(&task)), ("COMPLETED", "1 2 3"));
}

#[tokio::test]
async fn a_cancel_that_is_refused_with_a_4xx_leaves_the_run_going() {
    let (_, gateway) = before(|request, _| match method(request) {
        "CancelTask" => error(400, -32002),
        _ => result(task("working", json!({ "artifacts": [artifact("begun")] }))),
    })
    .await;
    let ann = gateway.peer("ann").asking_for_tokens();
    let task = ann.submit("work", json!({})).await;
    eventually("the run", async || (answer(&ann.get(&task).await) == "begun").then_some(())).await;
    assert_eq!(ann.refusal("CancelTask", id_of(&task)).await, -32004);
    assert_eq!(state(&ann.get(&task).await), "WORKING");
}

#[tokio::test]
async fn the_answer_is_found_wherever_the_agent_keeps_it() {
    let (_, gateway) = before(|request, before| {
        let (working, done) = (task("working", json!({})), status("completed", None));
        let asked = json!({ "messageId": "u", "role": "user", "parts": [{ "text": "How far?" }] });
        let earlier = merged(saying("Which city?"), json!({ "messageId": "q" }));
        let note = |id: &str, text| status("working", Some(merged(saying(text), json!({ "messageId": id }))));
        let kept = |more| result(task("completed", more));
        let thought = json!({ "text": "hm", "metadata": { "adk_thought": true } });
        let call = json!({ "data": { "name": "map", "args": {} }, "metadata": { "adk_type": "function_call" } });
        let parts = |id: &str, parts: Value| merged(chunk(""), json!({ "append": false, "artifact": { "artifactId": id, "parts": parts } }));
        match (script(request, before), method(request) == "GetTask") {
            ("history", _) => kept(json!({ "history": [earlier, asked, saying("Ten miles.")] })),
            ("history later", true) if request.body["params"]["historyLength"] != 0 => kept(json!({ "history": [saying("Ten miles.")] })),
            ("record", true) => kept(json!({ "artifacts": [artifact("Ten miles.")] })),
            ("echo", _) => kept(json!({ "history": [asked], "status": { "state": "completed", "message": asked } })),
            ("said done", true) => kept(json!({ "artifacts": [artifact("Ten miles.")] })),
            ("flaky record", true) if method(before.last().unwrap()) != "GetTask" => error(200, -32603),
            ("flaky record", true) => kept(json!({ "artifacts": [artifact("Ten miles.")] })),
            ("thrown", true) => result(working),
            ("gap", true) => kept(json!({})),
            (_, true) => error(200, -32001),
            ("note", _) => results(&[working, status("working", Some(saying("Ten miles."))), done]),
            ("twice", _) => results(&[working, status("working", Some(saying("Ten miles."))), chunk("Ten miles."), done]),
            ("said done", _) => results(&[working, saying("On it."), status("completed", Some(saying("Done.")))]),
            ("flaky record", _) => results(&[working, status("working", Some(saying("Searching"))), done]),
            ("tokens", _) => results(&[working, note("a", "Ten "), note("b", "mi"), note("c", "les."), done]),
            ("thrown", _) => (200, results(&[working]).1 + &sse([json!({ "error": { "code": -32603, "message": WORDS } })])),
            ("open message", _) => (200, results(&[saying("Ten miles.")]).1 + STALL),
            ("messages", _) => results(&[saying("Ten "), saying("mi"), saying("les.")]),
            ("message first", _) => results(&[saying("Checking"), working, chunk("Ten miles."), done]),
            ("cut messages", _) => (200, results(&[saying("Ten ")]).1 + CUT),
            ("thoughts", _) => results(&[working, parts("a", json!([thought, { "text": "Ten miles." }])), done]),
            ("talk", _) => results(&[working, parts("b", json!([{ "text": "Let me see." }, call])), chunk("Ten miles."), done]),
            ("no kind", _) => results(&[working, json!({ "taskId": "t", "artifact": artifact("Ten miles.") }), json!({ "taskId": "t", "status": done["status"] })]),
            ("gap", _) if method(request) == "SubscribeToTask" => error(200, -32004),
            ("gap", _) => results(&[working, chunk("Ten ")]),
            _ => results(&[working, done]),
        }
    })
    .await;
    let whole = [
        "history",
        "history later",
        "record",
        "note",
        "twice",
        "messages",
        "message first",
        "thoughts",
        "talk",
        "no kind",
        "said done",
        "flaky record",
        "tokens",
        "open message",
    ];
    let others = [
        ("echo", "COMPLETED", ""),
        ("cut messages", "FAILED", "Ten "),
        ("gap", "FAILED", "Ten "),
        ("thrown", "FAILED", ""),
    ];
    for (script, expected, text) in
        whole.map(|it| (it, "COMPLETED", "Ten miles.")).into_iter().chain(others)
    {
        let task = gateway.peer("ann").send(script, json!({})).await;
        assert_eq!(
            (state(&task), &*answer(&task), items(&task["artifacts"]).len()),
            (expected, text, usize::from(!text.is_empty())),
            "{script}"
        );
    }
}

#[tokio::test]
async fn an_agent_that_issues_its_own_context_ids_gets_them_back() {
    let (server, gateway) = before(|request, before| {
        let issued = |id: &str| {
            result(task("completed", json!({ "contextId": id, "artifacts": [artifact(id)] })))
        };
        match (script(request, before), sent(request)["contextId"].as_str()) {
            ("crash", _) => (200, json!({ "error": { "code": -32603, "message": "null value in column context_id" } }).to_string()),
            ("restarted", Some(_)) => error(200, -32602),
            (_, Some(id)) if id.starts_with("own") => issued(id),
            ("strict", Some(_)) => error(400, -32602),
            (script, _) => issued(&format!("own {script}")),
        }
    })
    .await;
    let send = async |peer, context, text| {
        answer(&gateway.peer(peer).send(text, json!({ "contextId": context })).await)
    };
    assert_eq!(
        [send("ann", "c", "strict").await, send("ann", "c", "again").await],
        ["own strict"; 2]
    );
    assert_eq!([send("bob", "c", "lax").await, send("bob", "c", "again").await], ["own lax"; 2]);
    assert_eq!(
        [send("ann", "c", "restarted").await, send("ann", "c", "again").await],
        ["own restarted"; 2]
    );
    // An internal error does not prove that nothing ran.
    assert_eq!((&*send("ann", "c", "crash").await, server.requests().len()), ("", 9));
}

#[tokio::test]
async fn an_approval_shows_every_part_and_a_deadline_is_not_a_refusal() {
    let server = Playback::start(|request, _| {
        let parts = json!([
            { "text": "Approve payment?" }, { "data": { "approvalId": "p7", "amount": 120, "to": "ACME" } },
            { "url": "https://files.example/bill.pdf" }, { "raw": "SUJBTiBYWA==", "filename": "bank.txt" },
        ]);
        match sent(request)["taskId"].is_null() {
            true => result(task("input-required", json!({ "status": { "state": "input-required", "message": merged(saying(""), json!({ "parts": parts })) } }))),
            false => result(task("completed", json!({ "artifacts": [{ "parts": sent(request)["parts"] }] }))),
        }
    })
    .await;
    let gateway = server.behind(json!({ "backend": "a2a" })).await;
    let task = gateway.peer("bob").submit("pay", json!({})).await;
    gateway.approval().await;
    let listed = gateway.run(&["approvals", "list"]).await.unwrap();
    for shown in [
        "Approve payment?",
        r#""amount":120"#,
        "https://files.example/bill.pdf",
        "bank.txt",
        "IBAN XX",
    ] {
        assert!(listed.contains(shown), "{shown}: {listed}");
    }
    assert_eq!(items(&gateway.decide("approve").await["parts"]).len(), 4);
    let told = gateway.peer("bob").settled(&task).await["artifacts"][0]["parts"].take();
    assert_eq!(
        told,
        json!([{ "text": "Approved." }, { "data": { "approvalId": "p7", "decision": "approve" } }])
    );

    let gateway = server.behind(json!({ "backend": "a2a", "approvalTimeoutMs": 1000 })).await;
    let told = gateway.peer("bob").send("pay", json!({})).await["artifacts"][0]["parts"].take();
    assert_eq!(
        (&told[0]["text"], &told[1]["data"]["expired"]),
        (&json!("Nobody decided in time. Do not proceed."), &json!(true))
    );
}

#[tokio::test]
async fn an_agent_learns_who_calls_only_if_the_operator_says_so() {
    let server = Playback::start(|_, _| result(saying("ok"))).await;
    let forged = json!({ "a2a_caller": { "peer": "root" }, "k": 1 });
    let params = merged(
        message("hi", json!({ "contextId": "c", "metadata": forged })),
        json!({ "metadata": forged }),
    );
    for forward in [json!([]), json!(["metadata"]), json!(["caller"])] {
        let settings = json!({ "backend": "a2a", "forward": forward, "tenant": "eu", "headers": { "x-own": "1" } });
        let task = server
            .behind(settings)
            .await
            .peer("bob")
            .result("SendMessage", params.clone())
            .await["task"]
            .take();
        let Request { headers, body, .. } = server.last();
        let caller = json!({ "a2a_caller": { "tenant": "default", "peer": "bob", "taskId": task["id"], "contextId": "c" } });
        let expected = match forward[0].as_str() {
            None => json!([null, null, null]),
            Some("metadata") => json!([{ "k": 1 }, { "k": 1 }, null]),
            Some(_) => json!([null, caller, "bob"]),
        };
        let peer = headers.get("a2a-gateway-peer").map(|it| it.to_str().unwrap());
        assert_eq!(
            json!([body["params"]["message"]["metadata"], body["params"]["metadata"], peer]),
            expected
        );
        assert!(body["params"]["tenant"] == "eu" && headers["x-own"] == "1");
    }
}

#[tokio::test]
async fn a_refusal_for_the_rate_delays_a_poll_or_a_cancel_and_ends_neither() {
    let (_, gateway) = before(|request, before| {
        let is_first = before.iter().all(|it| method(it) != method(request));
        match method(request) {
            "GetTask" if is_first => (429, String::new()),
            "CancelTask" if is_first => (
                200,
                json!({ "error": { "code": -32000, "message": "Peer is rate limited" } })
                    .to_string(),
            ),
            "CancelTask" => result(task("canceled", json!({}))),
            "GetTask" => result(task(
                "working",
                json!({ "status": { "state": "working", "message": saying("polled") } }),
            )),
            "SendMessage" => result(task("working", json!({}))),
            _ => error(200, -32004),
        }
    })
    .await;
    let ann = gateway.peer("ann");
    let task = ann.submit("work", json!({})).await;
    eventually("a poll", async || (reason(&ann.get(&task).await) == "polled").then_some(())).await;
    assert_eq!(state(&ann.result("CancelTask", id_of(&task)).await), "CANCELED");
}
