//! What Hermes 0.22 and 0.23 do that 0.19.0, which `make interop` runs, does not.

use serde_json::{Value, json};

use crate::support::*;

async fn before(reply: fn(&Request, &[Request]) -> Reply) -> (Playback, Gateway) {
    let server = Playback::start(reply).await;
    let gateway = server.behind(json!({ "backend": "hermes", "shared": true })).await;
    (server, gateway)
}

fn ok(body: Value) -> Reply {
    (200, body.to_string())
}

fn refusal(status: u16, code: &str) -> Reply {
    (status, json!({ "error": { "code": code } }).to_string())
}

fn accepted() -> Reply {
    ok(json!({ "run_id": "r" }))
}

fn completed(output: &str) -> Value {
    json!({ "event": "run.completed", "status": "completed", "output": output })
}

fn script(before: &[Request]) -> &str {
    before.iter().rev().find_map(|it| it.body["input"].as_str()).unwrap_or_default()
}

fn bodies(requests: &[Request], route: &str) -> Vec<Value> {
    requests.iter().filter(|it| it.path.ends_with(route)).map(|it| it.body.clone()).collect()
}

#[tokio::test]
async fn only_a_whole_reply_completes() {
    // The message is the run's last event.
    let (_, gateway) = before(|request, before| match request.path.as_str() {
        "/v1/runs" => accepted(),
        _ => (200, format!("data: {}\n\n", script(before))),
    })
    .await;
    let partial = json!({ "event": "run.failed", "output": "Ten mi", "partial": true });
    for (event, expected, text) in [
        (completed("LONE ok").to_string().replace("LONE", r"\ud83d"), "COMPLETED", "\u{fffd} ok"),
        (completed("⚠️ Careful: it is hot.").to_string(), "COMPLETED", "⚠️ Careful: it is hot."),
        (completed("⚠️ Keine Antwort: leer").to_string(), "FAILED", ""),
        (completed("⚠️ 无回复：空").to_string(), "FAILED", ""),
        (completed("(empty)").to_string(), "FAILED", ""),
        (completed("").to_string(), "FAILED", ""),
        (completed("Ten mi\n\n⚠️ No reply: the stream broke").to_string(), "FAILED", "Ten mi"),
        (partial.to_string(), "FAILED", "Ten mi"),
    ] {
        let task = gateway.peer("ann").send(&event, json!({})).await;
        assert_eq!((state(&task), &*answer(&task)), (expected, text), "{event}");
    }
}

#[tokio::test]
async fn a_503_is_read_by_its_code() {
    let (server, gateway) = before(|request, before| match request.body["input"].as_str() {
        Some(code) if code != script(before) => refusal(503, code),
        Some(_) => accepted(),
        None => (200, sse([completed("ok")])),
    })
    .await;
    for (code, expected, was_retried) in [
        ("gateway_draining", "COMPLETED", true),
        ("gateway_unavailable", "COMPLETED", true),
        ("admission_queued", "COMPLETED", false),
        ("other", "FAILED", false),
    ] {
        let task = gateway.peer("ann").send(code, json!({})).await;
        let retried = gateway.shown(&task).await.to_string().contains("trying again");
        assert_eq!((state(&task), retried), (expected, was_retried), "{code}");
        let starts = server.requests().into_iter().filter(|it| it.body["input"] == code);
        assert!(
            starts
                .into_iter()
                .all(|it| it.headers["idempotency-key"] == task["id"].as_str().unwrap())
        );
    }
}

#[tokio::test]
async fn a_run_that_a_crash_cut_off_is_closed_so_that_its_session_goes_on() {
    let (server, gateway) = before(|request, _| match request.path.as_str() {
        "/v1/runs" => accepted(),
        "/v1/runs/r" => ok(json!({ "status": "unknown", "admission_id": "a1", "execution_generation": 3, "pending_controls": [] })),
        "/v1/runs/r/resolve-unknown" => ok(json!({})),
        _ => refusal(404, "run_not_found"),
    })
    .await;
    let task = gateway.peer("ann").send("hi", json!({ "contextId": "c" })).await;
    assert!(reason(&task).contains("restarted during the run"), "{task}");
    assert_eq!(
        bodies(&server.requests(), "/resolve-unknown"),
        [json!({ "admission_id": "a1", "execution_generation": 3 })]
    );
    // With nothing in the history, this keeps Hermes from loading the failed turn itself.
    assert!(server.requests()[0].body["previous_response_id"].is_string());
}

#[tokio::test]
async fn a_stop_that_was_never_confirmed_is_made_up_for_by_the_next_task() {
    // The agent is broken from its first run until the test's second message.
    let server = Playback::start(|request, before| {
        let is_back = before.iter().any(|it| it.path == "/back");
        match (request.path.as_str(), request.body["input"].as_str()) {
            (_, Some(input)) => ok(json!({ "run_id": input })),
            _ if !is_back => refusal(403, "broken"),
            ("/v1/runs/first/stop", _) => refusal(409, "unknown_execution"),
            ("/v1/runs/first", _) => ok(json!({ "status": "unknown" })),
            _ => ok(completed("ok")),
        }
    })
    .await;
    let gateway = server.behind(json!({ "backend": "hermes", "shared": true })).await;
    let (ann, context) = (gateway.peer("ann"), json!({ "contextId": "c" }));
    let task = ann.send("first", context.clone()).await;
    // The five stops are half a minute apart, so the task is put on its last.
    let (item, mut head) = eventually("a failed stop", async || {
        let item = gateway.stored("task/").await.into_iter().find(|it| it["sk"]["S"] == "head")?;
        let head: Value = serde_json::from_str(item["body"]["S"].as_str()?).ok()?;
        (head["attempts"] == 1).then_some((item, head))
    })
    .await;
    (head["attempts"], head["wakeAt"]) = (json!(4), head["created"].clone());
    gateway.put_body(item, head.to_string()).await;
    ann.get(&task).await;
    eventually("the note", async || gateway.stored("history/").await.pop()).await;

    gateway.http.get(format!("{}/back", server.url)).send().await.unwrap();
    for text in ["second", "third"] {
        assert_eq!(answer(&ann.send(text, context.clone()).await), "ok");
    }
    let paths: Vec<_> =
        server.requests().into_iter().map(|it| it.path).skip_while(|it| it != "/back").collect();
    assert_eq!(
        paths[1..5],
        ["/v1/runs/first/stop", "/v1/runs/first", "/v1/runs/first/resolve-unknown", "/v1/runs"]
    );
    assert!(paths[5..].iter().all(|path| !path.contains("first")), "{paths:?}");
}

#[tokio::test]
async fn requests_that_wait_together_are_put_one_at_a_time() {
    fn controls() -> [Value; 3] {
        let approval = |id| json!({ "kind": "approval", "prompt_id": id, "execution_generation": 2, "command": format!("rm {id}") });
        [
            approval("a"),
            approval("b"),
            json!({ "kind": "clarify", "prompt_id": "q", "execution_generation": 2, "question": "Which?", "choices": ["red", "blue"] }),
        ]
    }
    for streams in ["streamed", "polled"] {
        let (server, gateway) = before(|request, before| {
            let answered = before.iter().filter(|it| it.body["request_id"].is_string()).count();
            let event = |it: Value| {
                merged(
                    it.clone(),
                    json!({ "event": format!("{}.request", it["kind"].as_str().unwrap()) }),
                )
            };
            match request.path.as_str() {
                "/v1/runs" => accepted(),
                "/v1/runs/r/events" if script(before) == "streamed" => {
                    (200, sse(controls().map(event)) + STALL)
                }
                "/v1/runs/r/events" => refusal(404, "run_not_found"),
                "/v1/runs/r" if answered == 3 => ok(completed("ok")),
                "/v1/runs/r" => {
                    ok(json!({ "status": "running", "pending_controls": controls()[answered..] }))
                }
                _ => ok(json!({ "status": "resolved" })),
            }
        })
        .await;
        let bob = gateway.peer("bob");
        let task = bob.submit(streams, json!({})).await;
        assert_eq!(gateway.decide("approve").await["request"], "rm a");
        assert_eq!(gateway.decide("deny").await["request"], "rm b");
        assert_eq!(reason(&bob.settled(&task).await), "Which?\n- red\n- blue");
        assert_eq!(answer(&bob.send("blue", json!({ "taskId": task["id"] })).await), "ok");
        let to = |id, more| merged(json!({ "request_id": id, "execution_generation": 2 }), more);
        assert_eq!(
            bodies(&server.requests(), "/approval"),
            [to("a", json!({ "choice": "once" })), to("b", json!({ "choice": "deny" }))]
        );
        assert_eq!(bodies(&server.requests(), "/clarify"), [to("q", json!({ "answer": "blue" }))]);
    }
}

#[tokio::test]
async fn a_decision_that_came_too_late_is_recorded_as_lapsed() {
    let (_, gateway) = before(|request, before| match request.path.as_str() {
        "/v1/runs" => accepted(),
        "/v1/runs/r/approval" => ok(json!({ "status": "already_resolved" })),
        "/v1/runs/r" if !bodies(before, "/approval").is_empty() => ok(completed("not run")),
        "/v1/runs/r" => ok(json!({ "pending_controls": [{ "prompt_id": "a", "execution_generation": 1, "command": "rm" }] })),
        _ => refusal(404, "run_not_found"),
    })
    .await;
    let task = gateway.peer("bob").submit("hi", json!({})).await;
    gateway.decide("approve").await;
    gateway.peer("bob").settled(&task).await;
    assert_eq!(gateway.shown(&task).await["approvals"][0]["outcome"], "lapsed");
}

#[tokio::test]
async fn a_stream_with_ids_is_picked_up_where_it_broke() {
    let (_, gateway) = before(|request, _| {
        let delta = |id, text| {
            format!("id: {id}\n{}", sse([json!({ "event": "message.delta", "delta": text })]))
        };
        match (request.path.as_str(), request.headers.get("last-event-id")) {
            ("/v1/runs", _) => accepted(),
            (_, None) => (200, delta(0, "Ten ") + &delta(1, "mi")[..20]),
            (_, Some(id)) if id == "0" => {
                (200, delta(1, "mi") + &sse([json!({ "event": "run.failed" })]))
            }
            _ => refusal(400, "bad id"),
        }
    })
    .await;
    assert_eq!(answer(&gateway.peer("ann").send("hi", json!({})).await), "Ten mi");
}
