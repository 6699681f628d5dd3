//! Many open streams, and what they do to the first token of one more.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use domain::delivery::TOKENS_EXTENSION;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{RequestBuilder, Response};
use serde_json::json;

use crate::agent::{ANSWER, HOLD};
use crate::calls::post;

pub(crate) const PROBE: &str = "probe";
const OPENED_AT_ONCE: usize = 32;

#[derive(clap::Args)]
pub(crate) struct Options {
    url: String,
    #[arg(long)]
    token: String,
    /// The base URL of `agent`
    #[arg(long)]
    agent: String,
    #[arg(long)]
    tasks: usize,
    /// Streams of each task: its send, and subscriptions
    #[arg(long)]
    readers: usize,
    /// How long to time first tokens while they are open
    #[arg(long)]
    seconds: u64,
    /// The server's process, whose memory is read while they are open
    #[arg(long)]
    pid: u32,
}

async fn read_until(response: &mut Response, wanted: &str) -> Result<String> {
    let mut text = String::new();
    while !text.contains(wanted) {
        text.drain(..text.floor_char_boundary(text.len().saturating_sub(400)));
        let chunk = response.chunk().await?.with_context(|| format!("no {wanted} in: {text}"))?;
        text += &String::from_utf8_lossy(&chunk);
    }
    Ok(text)
}

async fn first_token(request: RequestBuilder) -> Result<(Duration, Response)> {
    let began = Instant::now();
    let mut response = request.send().await?;
    read_until(&mut response, ANSWER).await?;
    Ok((began.elapsed(), response))
}

async fn to_end(mut response: Response) -> Result<()> {
    read_until(&mut response, "TASK_STATE_COMPLETED").await?;
    Ok(response.bytes().await.map(drop)?)
}

pub(crate) async fn run(
    Options { url, token, agent, tasks, readers, seconds, pid }: Options,
) -> Result<()> {
    let http = crate::client()?;
    let call = |method: &str, params: serde_json::Value| {
        let call = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        post(&http, &url, &token, call.to_string()).header("a2a-extensions", TOKENS_EXTENSION)
    };
    let send = |text: &str| {
        let message = json!({ "messageId": uuid::Uuid::new_v4(), "role": "ROLE_USER", "parts": [{ "text": text }] });
        call("SendStreamingMessage", json!({ "message": message }))
    };
    let direct = || {
        http.post(format!("{agent}/openai/chat/completions"))
            .json(&json!({ "messages": [{ "content": PROBE }] }))
    };

    let open = async |_| {
        let mut sent = send(HOLD).send().await?;
        let first = read_until(&mut sent, "\n\n").await?;
        let id = first
            .split(r#""id":""#)
            .nth(1)
            .and_then(|it| it.split('"').next())
            .context("no task")?;
        let mut all = vec![tokio::spawn(to_end(sent))];
        for _ in 1..readers {
            let subscription = call("SubscribeToTask", json!({ "id": id })).send().await?;
            all.push(tokio::spawn(to_end(subscription)));
        }
        anyhow::Ok(all)
    };
    let held: Vec<_> =
        stream::iter(0..tasks).map(open).buffer_unordered(OPENED_AT_ONCE).try_concat().await?;
    let (began, mut through, mut straight) = (Instant::now(), Vec::new(), Vec::new());
    while began.elapsed() < Duration::from_secs(seconds) {
        let (took, response) = first_token(send(PROBE)).await?;
        let (alone, model) = first_token(direct()).await?;
        through.push(took);
        straight.push(alone);
        tokio::try_join!(to_end(response), async { Ok(model.bytes().await?) })?;
    }
    ensure!(held.iter().all(|stream| !stream.is_finished()), "a stream ended early");
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let peak = status
        .split_once("VmHWM:")
        .and_then(|it| it.1.split_whitespace().next()?.parse::<f64>().ok());
    let (gateway, direct) = (crate::percentiles(through), crate::percentiles(straight));
    println!(
        "{}",
        json!({ "gateway": gateway, "direct": direct, "mib": peak.map(|kib| kib / 1024.0) })
    );

    http.post(format!("{agent}/release")).send().await?;
    for stream in held {
        stream.await??;
    }
    Ok(())
}
