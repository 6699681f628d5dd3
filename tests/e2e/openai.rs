//! The `openai` backend, on the replies that servers and proxies really give.

use serde_json::{Value, json};

use crate::support::*;

const DONE: &str = "data: [DONE]\n\n";

fn chunk(delta: Value, finish: Option<&str>) -> String {
    sse([json!({ "choices": [{ "delta": delta, "finish_reason": finish }] })])
}

fn says(content: &str, finish: Option<&str>) -> String {
    chunk(json!({ "content": content }), finish)
}

fn prompt(request: &Request) -> &str {
    items(&request.body["messages"]).last().unwrap()["content"].as_str().unwrap()
}

fn model(more: Value) -> Value {
    merged(json!({ "backend": "openai", "model": "m" }), more)
}

/// What the server was sent last, without the roles.
fn conversation(server: &Playback) -> Value {
    items(&server.last().body["messages"]).iter().map(|it| it["content"].clone()).collect()
}

#[tokio::test]
async fn every_way_of_sending_a_whole_answer_gives_it_once() {
    // The message is the reply to play back.
    let server = Playback::start(|request, _| (200, prompt(request).to_owned())).await;
    let gateway = server.behind(model(json!({}))).await;
    let (start, end) = (says("Ten mi", None), says("les.", Some("stop")));
    let bare = |text: &str| sse([json!({ "choices": [{ "delta": { "content": text } }] })]);
    let blocks =
        json!([{ "type": "thinking", "text": "hm" }, { "type": "text", "text": "Ten " }, "miles."]);
    let whole = json!({ "object": "chat.completion", "choices": [{ "message": { "content": "Ten miles." }, "finish_reason": "stop" }] });
    let azure = sse([
        json!({ "choices": [] }),
        json!({ "choices": [{ "finish_reason": null, "content_filter_offsets": {} }] }),
    ]);
    let second_choice =
        sse([json!({ "choices": [{ "index": 1, "delta": { "content": "other" } }] })]);
    for reply in [
        says("Ten mi", Some("stop")) + &end + DONE,
        says("Ten mi", Some("stop")) + &end,
        sse([
            json!({ "choices": [{ "message": { "content": "Ten miles." }, "delta": {}, "finish_reason": "stop" }] }),
        ]),
        says("Ten miles.", Some("end")) + DONE,
        format!("{whole:#}"),
        sse([whole.clone()]) + DONE,
        format!("{start}{}{}{DONE}", says("les.", None), sse([whole])),
        format!("{start}{}", end.trim_end()),
        format!("{start}{end}{STALL}"),
        format!("{start}{end}{CUT}"),
        format!("{azure}{start}{second_choice}{end}{azure}{DONE}"),
        bare("Ten mi") + &bare("les.") + DONE,
        format!(
            "event: ping\ndata: ping\n\n{}{DONE}",
            chunk(json!({ "content": blocks }), Some("STOP"))
        ),
        says("<th", None) + &says("ink>hm</think>\n\n", None) + &start + &end + DONE,
        says("Hmm.\n</th", None) + &says("ink>\n\n", None) + &start + &end + DONE,
        bare("<reasoning>a</reasoning>")
            + &bare("<reasoning> b</reasoning>")
            + &bare("Ten miles.")
            + DONE,
        chunk(json!({ "reasoning_content": "hm" }), None) + &start + &end + DONE,
    ] {
        let task = gateway.peer("ann").send(&reply, json!({})).await;
        assert_eq!((state(&task), &*answer(&task)), ("COMPLETED", "Ten miles."), "{reply}");
    }
    let halves = (says("HIGH", None) + &says("LOW!", Some("stop")))
        .replace("HIGH", r"\ud83d")
        .replace("LOW", r"\ude00");
    assert_eq!(answer(&gateway.peer("ann").send(&halves, json!({})).await), "😀!");
}

#[tokio::test]
async fn a_reply_that_is_not_a_whole_answer_fails_and_keeps_what_arrived() {
    let server = Playback::start(|request, _| (200, prompt(request).to_owned())).await;
    let gateway = server.behind(model(json!({}))).await;
    let (half, bare) =
        (says("half", None), sse([json!({ "choices": [{ "delta": { "content": "half" } }] })]));
    let tool = chunk(json!({ "tool_calls": [{ "id": "c" }] }), Some("stop"));
    for (reply, kept, told, cause) in [
        (format!("{half}error: {{\"message\":\"boom\"}}\n\n{DONE}"), "half", "an error", "boom"),
        (
            format!("{bare}event: error\ndata: {{\"message\":\"boom\"}}\n\n{DONE}"),
            "half",
            "an error",
            "boom",
        ),
        (
            format!("{bare}data: {{\"object\":\"error\",\"message\":\"boom\"}}\n\n{DONE}"),
            "half",
            "an error",
            "boom",
        ),
        (
            format!(
                "{bare}data: {{\"choices\":[{{\"error\":{{\"message\":\"boom\"}}}}]}}\n\n{DONE}"
            ),
            "half",
            "an error",
            "boom",
        ),
        (
            says("half", Some("stop")) + &sse([json!({ "error": "boom" })]),
            "half",
            "an error",
            "boom",
        ),
        (format!("{half}{DONE}"), "half", "cut short", "missing"),
        (
            says("half", Some("length")) + &says("", Some("stop")) + DONE,
            "half",
            "cut short",
            "length",
        ),
        (says("half", Some("abort")) + DONE, "half", "cut short", "abort"),
        (format!("{half}{tool}{DONE}"), "half", "cut short", "a tool"),
        (says("", None) + &says("half", Some("stop")) + CUT, "half", "connection", ""),
        (says("ha", Some("stop")) + &says("lf", Some("stop")) + CUT, "half", "connection", ""),
        (format!("{half}data: {{\"choices\": 7}}\n\n"), "half", "not be understood", "choices"),
        ("<html>Sign in</html>".to_owned(), "", "not be understood", "Sign in"),
        (r#"{"response":"Ten miles."}"#.to_owned(), "", "not be understood", "response"),
        (
            chunk(json!({ "refusal": "I cannot." }), Some("stop")) + DONE,
            "",
            "model refused",
            "I cannot.",
        ),
        (says("<think>hm", Some("length")) + DONE, "", "cut short", "length"),
        (
            chunk(json!({ "reasoning": "12" }), Some("stop")) + DONE,
            "",
            "empty answer",
            "only reasoning",
        ),
    ] {
        let task = gateway.peer("ann").send(&reply, json!({})).await;
        assert_eq!((state(&task), &*answer(&task)), ("FAILED", kept), "{reply}");
        assert!(reason(&task).contains(told), "{reply}: {}", reason(&task));
        let failure = gateway.shown(&task).await["failure"].to_string();
        assert!(failure.contains(cause), "{reply}: {failure}");
    }
}

#[tokio::test]
async fn an_overloaded_server_is_tried_again() {
    // The message is the status and the body of the first reply to it.
    let server = Playback::start(|request, before| match prompt(request).split_once(' ') {
        Some((status, body)) if before.iter().all(|it| it.body != request.body) => {
            (status.parse().unwrap(), body.to_owned())
        }
        _ => (200, says("ok", Some("stop"))),
    })
    .await;
    let gateway = server.behind(model(json!({}))).await;
    for (first, expected) in [
        (r#"503 {"error":{"message":"Loading model"}}"#, "COMPLETED"),
        ("529 overloaded", "COMPLETED"),
        ("200 data: {\"error\":{\"code\":429}}\n\n", "COMPLETED"),
        ("200 data: {\"error\":{\"type\":\"overloaded_error\"}}\n\n", "COMPLETED"),
        (
            r#"429 {"error":{"message":"You exceeded your current quota; see billing"}}"#,
            "COMPLETED",
        ),
        (r#"429 {"error":{"code":"insufficient_quota"}}"#, "FAILED"),
        ("502 Bad Gateway", "FAILED"),
    ] {
        assert_eq!(state(&gateway.peer("ann").send(first, json!({})).await), expected, "{first}");
    }
}

#[tokio::test]
async fn a_history_that_outgrows_the_model_loses_its_oldest_turns() {
    // The window holds two turns and a message. The message says how the server refuses more.
    let server = Playback::start(|request, _| match (items(&request.body["messages"]).len(), prompt(request)) {
        (_, "huge") | (6.., "openai") => (400, json!({ "error": { "code": "context_length_exceeded" } }).to_string()),
        (6.., "llama") => (500, json!({ "error": { "message": "the request exceeds the available context size" } }).to_string()),
        (6.., "old llama") => (200, format!("error: {{\"code\":400,\"message\":\"exceeds the available context size\"}}\n\n{DONE}")),
        (6.., "groq") => (413, json!({ "error": { "code": "rate_limit_exceeded" } }).to_string()),
        (8.., "no room") => (200, says(&"T".repeat(1500), Some("length"))),
(8.., "silence") => (200, says("", Some("stop"))),
        _ => (200, says("<think>hm</think>ok", Some("stop"))),
    })
    .await;
    let gateway = server.behind(model(json!({}))).await;
    let send = async |text| gateway.peer("ann").send(text, json!({ "contextId": "c" })).await;
    for text in ["1", "2", "3", "openai", "llama", "old llama", "groq"] {
        assert_eq!(answer(&send(text).await), "ok", "{text}");
    }
    assert_eq!(conversation(&server), json!(["llama", "ok", "old llama", "ok", "groq"]));
    assert!(reason(&send("huge").await).contains("too long for the agent's model"));

    // A model that runs out of room is not called again, but the next task gets less history.
    let long = |mark: &str| mark.repeat(1000);
    for script in ["no room", "silence"] {
        let context = json!({ "contextId": script.replace(' ', "-") });
        let send = async |text: &str| gateway.peer("ann").send(text, context.clone()).await;
        for mark in ["1", "2", "3", "4"] {
            send(&long(mark)).await;
        }
        assert_eq!(
            [state(&send(script).await), state(&send(script).await)],
            ["FAILED", "COMPLETED"]
        );
        assert_eq!(conversation(&server), json!([long("3"), "ok", long("4"), "ok", script]));
    }
}

#[tokio::test]
async fn the_operator_shapes_the_request() {
    let server = Playback::start(|request, _| match request.body["messages"].is_array() {
        true => (200, says("ok", Some("stop"))),
        false => (if request.body.is_null() { 404 } else { 400 }, String::new()),
    })
    .await;
    let path = "/openai/deployments/d/chat/completions?api-version=2026-01-01";
    let settings = json!({ "url": format!("{}{path}", server.url), "body": { "max_tokens": 9 }, "historyTurns": 1 });
    let gateway = server.behind(model(settings)).await;
    let send = async |text| {
        gateway.peer("ann").send(text, json!({ "contextId": "c", "metadata": { "k": 1 } })).await
    };
    for text in ["1", "2", "3"] {
        send(text).await;
    }
    let request = server.last();
    assert_eq!((&*request.path, conversation(&server)), (path, json!(["2", "ok", "3"])));
    assert_eq!(
        request.body.as_object().unwrap().keys().collect::<Vec<_>>(),
        ["max_tokens", "messages", "model", "stream", "stream_options"]
    );
    assert!(!request.headers.contains_key("a2a-gateway-peer"));
    gateway.run(&["doctor"]).await.unwrap();

    let gateway =
        server.behind(model(json!({ "historyTurns": 0, "forward": ["caller", "metadata"] }))).await;
    for text in ["1", "2"] {
        let forged = json!({ "contextId": "c", "metadata": { "a2a_caller": "root" } });
        gateway.peer("bob").with_header("a2a-gateway-peer", "root").send(text, forged).await;
    }
    let Request { headers, body, .. } = server.last();
    let parsed =
        |key: &str| serde_json::from_str::<Value>(body["metadata"][key].as_str().unwrap()).unwrap();
    assert_eq!((conversation(&server), &body["user"]), (json!(["2"]), &json!("default/bob")));
    assert!(headers["a2a-gateway-peer"] == "bob" && parsed("a2a_caller")["peer"] == "bob");
    assert_eq!(
        parsed("a2a_metadata"),
        json!({ "message": { "a2a_caller": "root" }, "request": {} })
    );
    assert!(gateway.stored("history/").await.is_empty());
}
