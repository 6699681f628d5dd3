//! A closed loop: each connection makes its next call when it has checked the last reply.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use serde_json::json;

#[derive(clap::Args)]
pub(crate) struct Options {
    url: String,
    #[arg(long)]
    token: String,
    /// `{id}` becomes a new id in each call
    #[arg(long)]
    body: String,
    /// Every reply must have each of these in it
    #[arg(long, required = true)]
    expect: Vec<String>,
    #[arg(long)]
    connections: usize,
    #[arg(long)]
    seconds: f64,
}

pub(crate) fn post(
    http: &reqwest::Client,
    url: &str,
    token: &str,
    body: String,
) -> reqwest::RequestBuilder {
    http.post(url)
        .bearer_auth(token)
        .header("a2a-version", "1.0")
        .header("content-type", "application/json")
        .body(body)
}

pub(crate) async fn run(options: Options) -> Result<()> {
    let Options { url, token, body, expect, connections, seconds } = &options;
    let (http, began) = (&crate::client()?, Instant::now());
    let caller = async || {
        let mut times = Vec::new();
        while began.elapsed() < Duration::from_secs_f64(*seconds) {
            let (body, sent) =
                (body.replace("{id}", &uuid::Uuid::new_v4().to_string()), Instant::now());
            let reply = post(http, url, token, body).send().await?.text().await?;
            times.push(sent.elapsed());
            ensure!(expect.iter().all(|it| reply.contains(it)), "a wrong reply: {reply}");
        }
        Ok(times)
    };
    let times = try_join_all((0..*connections).map(|_| caller())).await?.concat();
    let per_second = times.len() as f64 / began.elapsed().as_secs_f64();
    println!("{}", json!({ "perSecond": per_second, "ms": crate::percentiles(times) }));
    Ok(())
}
