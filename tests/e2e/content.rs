//! What reaches an agent, and what comes back.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn parts_become_one_text_with_numbers_unchanged() {
    let gateway = Gateway::with(json!({})).await;
    let parts = r#"[{"data": {"z": 2.0, "n": 9007199254740993}}, {"text": "a"}, {"data": null}, {"text": "b", "data": 1}]"#;
    let body = call("SendMessage", message("", json!({ "parts": "PARTS" })))
        .to_string()
        .replace("\"PARTS\"", parts);
    let (_, reply) = gateway.peer("ann").exchange(body).await;
    assert_eq!(answer(&reply["result"]["task"]), "a\nb\n{\"z\":2.0,\"n\":9007199254740993}\nnull");
}

#[tokio::test]
async fn a_part_reads_the_same_however_its_sender_spells_it() {
    let gateway = Gateway::with(json!({})).await;
    let parts = r#"[{"text": "", "url": "", "data": {"\u4e2d": ["\ud83d\ude00\"\\u0041", "\ud83d", 1.0]}}]"#;
    let body = call("SendMessage", message("", json!({ "parts": "PARTS" }))).to_string();
    gateway.peer("ann").post(body.replace("\"PARTS\"", parts)).await.bytes().await.unwrap();
    assert_eq!(gateway.mock.last_run().text, r#"{"中":["😀\"\\u0041","\ud83d",1.0]}"#);
}

#[tokio::test]
async fn a_slash_command_is_rejected_and_reaches_no_backend() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    for parts in [
        json!([{ "text": "/new" }]),
        json!([{ "text": "\u{1f}/new" }]),
        json!([{ "text": "\u{feff}\u{a0} \n/new" }]),
        json!([{ "data": 1 }, { "text": "" }, { "text": "/new" }]),
    ] {
        assert_eq!(state(&ann.send("", json!({ "parts": parts })).await), "REJECTED");
    }
    assert_eq!(
        state(&ann.with_header("a2a-gateway-hops", 8).send("loop", json!({})).await),
        "REJECTED"
    );
    assert!(gateway.mock.seen().runs.is_empty());
    assert_eq!(answer(&ann.send("see /tmp", json!({})).await), "see /tmp");
}

#[tokio::test]
async fn a_request_past_dynamodbs_item_size_is_kept_whole_and_cut_for_the_agent() {
    let gateway = Gateway::with(json!({})).await;
    let (ann, text) = (gateway.peer("ann"), "€".repeat(340_000));
    let task = ann.send(&text, json!({})).await;
    assert_eq!(
        (&task["metadata"], &task["history"][0]["parts"][0]["text"]),
        (&json!({ "inputTruncated": true }), &json!(text))
    );
    let given = gateway.mock.last_run().text;
    assert!(
        (65534..=65536).contains(&given.len())
            && given.ends_with("€\n[message truncated at 65536 bytes]")
    );
    assert_eq!(
        ann.exchange(call("SendMessage", message(&"a".repeat(1 << 20), json!({})))).await.0,
        413
    );
}

#[tokio::test]
async fn files_go_where_they_are_taken_and_are_named_where_not() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    let image = json!({ "raw": "aGk=", "filename": "a.png", "mediaType": "image/png" });
    let link = json!({ "url": format!("{}/hook/fetched", gateway.mock.url), "filename": "b.png", "mediaType": "image/png" });
    let document = json!({ "raw": "aGk=", "filename": "c.pdf", "mediaType": "application/pdf" });
    let parts = json!({ "parts": [{ "text": "look" }, image, link, document] });

    assert_eq!(
        ann.to("echo").send("", parts.clone()).await["artifacts"][0]["parts"],
        parts["parts"]
    );
    let task = ann.send("", parts).await;
    assert_eq!(task["metadata"]["undeliveredParts"], json!(["c.pdf (application/pdf)"]));
    let content = &gateway.mock.last_run().request["messages"][0]["content"];
    assert_eq!(
        content[0]["text"],
        format!(
            "look\n[b.png (image/png) is at {} ]\n[files that could not be delivered: c.pdf (application/pdf)]",
            link["url"].as_str().unwrap()
        )
    );
    assert_eq!(
        (&content[1]["image_url"]["url"], content.get(2)),
        (&json!("data:image/png;base64,aGk="), None)
    );
}

#[tokio::test]
async fn the_largest_output_is_readable_whole_but_not_in_a_batch() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    let small = ann.send("small", json!({})).await;
    let task = ann.to("hermes").send("bytes 4194304", json!({})).await;
    assert_eq!(state(&task), "COMPLETED");
    assert!(answer(&ann.get(&task).await) == "é".repeat(2 << 20));
    gateway.assert_fits_in_128_mib().await;

    let (_, replies) =
        ann.exchange(json!([call("GetTask", id_of(&task)), call("GetTask", id_of(&small))])).await;
    assert_eq!((&replies[0]["error"]["code"], &replies[1]["result"]), (&json!(-32000), &small));
    assert!(
        replies[0]["error"]["message"].as_str().unwrap().contains(task["id"].as_str().unwrap())
    );
    let page = ann.result("ListTasks", json!({ "includeArtifacts": true })).await;
    let next = ann
        .result(
            "ListTasks",
            json!({ "includeArtifacts": true, "pageToken": page["nextPageToken"] }),
        )
        .await;
    assert_eq!((items(&page["tasks"]).len(), &next["tasks"][0]["id"]), (1, &small["id"]));
}

#[tokio::test]
async fn history_is_bounded_and_starts_with_the_user() {
    let gateway = Gateway::with(json!({})).await;
    let ann = gateway.peer("ann");
    for turn in 0..4 {
        // Control characters take six bytes each in JSON, so a turn can outgrow an item.
        let filler = if turn == 0 { "\u{1}" } else { "x" };
        assert_eq!(
            state(
                &ann.send(&format!("{turn}{}", filler.repeat(60_000)), json!({ "contextId": "c" }))
                    .await
            ),
            "COMPLETED"
        );
    }
    let opening = |line: &Value| {
        format!("{} {}", line["role"].as_str().unwrap(), &line["content"].as_str().unwrap()[..1])
    };
    let sent: Vec<_> =
        items(&gateway.mock.last_run().request["messages"]).iter().map(opening).collect();
    assert_eq!(sent, ["user 1", "assistant 1", "user 2", "assistant 2", "user 3"]);
}

#[tokio::test]
async fn a_malformed_part_beside_text_is_named_and_not_fatal() {
    let gateway = Gateway::with(json!({})).await;
    let parts = json!({ "parts": [{ "kind": "text" }, { "text": "hi" }, 7] });
    let task = gateway.peer("ann").to("a2a").send("", parts).await;
    let names = ["parts[0] (application/x-unreadable)", "parts[2] (application/x-unreadable)"];
    assert_eq!(task["metadata"]["undeliveredParts"], json!(names));
    assert_eq!(
        answer(&task),
        format!("hi\n[files that could not be delivered: {}]", names.join(", "))
    );
}
