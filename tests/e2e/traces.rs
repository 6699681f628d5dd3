//! Spans, as a receiver of OTLP gets them. `make interop` has a real collector.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::json;

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER: &str = "00f067aa0ba902b7";
const CHILDREN: [&str; 4] =
    ["approval < run", "backend < run", "queue < SendMessage", "run < SendMessage"];

/// A receiver's URL, and what it gets.
async fn receiver() -> (String, Arc<Mutex<Vec<Span>>>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, spans) =
        (format!("http://{}", listener.local_addr().unwrap()), Arc::new(Mutex::new(Vec::new())));
    let seen = spans.clone();
    let take = async move |body: Bytes| {
        let resources = ExportTraceServiceRequest::decode(body).unwrap().resource_spans.into_iter();
        seen.lock()
            .unwrap()
            .extend(resources.flat_map(|it| it.scope_spans).flat_map(|it| it.spans));
    };
    let router = axum::Router::new().route("/v1/traces", axum::routing::post(take));
    tokio::spawn(axum::serve(listener, router).into_future());
    (url, spans)
}

/// No invocation follows, so each must have sent its own before it ended.
async fn five(spans: &Mutex<Vec<Span>>) -> Vec<Span> {
    eventually("the spans", async || Some(spans.lock().unwrap().clone()).filter(|it| it.len() >= 5))
        .await
}

/// Each span's name and its parent's.
fn tree(spans: &[Span]) -> Vec<String> {
    let name_of = |id: &[u8]| {
        spans.iter().find(|it| it.span_id == id).map_or(hex::encode(id), |it| it.name.clone())
    };
    let mut tree: Vec<_> =
        spans.iter().map(|it| format!("{} < {}", it.name, name_of(&it.parent_span_id))).collect();
    tree.sort();
    tree
}

#[tokio::test]
async fn a_task_is_one_connected_trace_without_its_text() {
    let (url, spans) = receiver().await;
    let gateway = Gateway::bare(&["--otlp-endpoint", &url]).await;
    gateway.apply("default", json!({})).await;
    let traced = |flags| {
        gateway.peer("bob").with_header("traceparent", format!("00-{TRACE}-{CALLER}-{flags}"))
    };
    traced("00").send("not sampled", json!({})).await;
    assert!(gateway.mock.last_run().headers["traceparent"].to_str().unwrap().ends_with("-00"));
    assert_eq!(traced("01").with_token("wrong").knock().await, 401);
    let task =
        traced("01").to("hermes").submit("approve", json!({ "contextId": "private-words" })).await;
    gateway.decide("approve").await;

    let spans = five(&spans).await;
    assert_eq!(tree(&spans), [&[&*format!("SendMessage < {CALLER}")], &CHILDREN[..]].concat());
    let backend = hex::encode(&spans.iter().find(|it| it.name == "backend").unwrap().span_id);
    assert_eq!(gateway.mock.last_run().headers["traceparent"], format!("00-{TRACE}-{backend}-01"));
    for span in &spans {
        let text = format!("{span:?}");
        assert_eq!(hex::encode(&span.trace_id), TRACE);
        assert!(text.contains(task["id"].as_str().unwrap()), "{text}");
        assert!(
            ["rm -rf", "once", "private-words", SECRET].iter().all(|it| !text.contains(it)),
            "{text}"
        );
    }
}

#[tokio::test]
async fn a_task_that_a_command_ends_has_its_last_spans_too() {
    let (url, spans) = receiver().await;
    let gateway = Gateway::bare(&["--otlp-endpoint", &url]).await;
    gateway.apply("default", json!({})).await;
    let task = gateway.peer("bob").to("lambda").submit("pay", json!({})).await;
    gateway.approval().await;
    gateway.json(&["tasks", "cancel", task["id"].as_str().unwrap()]).await;
    assert_eq!(tree(&five(&spans).await)[1..], CHILDREN);
}

#[tokio::test]
async fn a_receiver_that_never_answers_fails_no_task() {
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let gateway = Gateway::bare(&["--otlp-endpoint", &url]).await;
    gateway.apply("default", json!({})).await;
    for text in ["one", "two"] {
        assert_eq!(answer(&gateway.peer("ann").send(text, json!({})).await), text);
        assert!(gateway.mock.last_run().headers["traceparent"].to_str().unwrap().ends_with("-01"));
    }
    silent.accept().await.unwrap();
}
