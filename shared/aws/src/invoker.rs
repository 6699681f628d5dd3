//! [`Invoker`] on Lambda: an async invoke, and an invoke whose response is streamed.

use std::sync::OnceLock;

use async_stream::stream;
use async_trait::async_trait;
use aws_sdk_lambda::Client;
use aws_sdk_lambda::config::retry::RetryConfig;
use aws_sdk_lambda::primitives::Blob;
use aws_sdk_lambda::types::InvocationType;
use aws_sdk_lambda::types::InvokeWithResponseStreamResponseEvent::PayloadChunk;
use bytes::Bytes;
use engine::ServiceError;
use engine::ports::{CallError, Invoker, Job, Reports};
use futures_util::{Stream, StreamExt, stream};
use protocol::Json;
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use crate::{SdkConfig, call_failed};

/// Invokes a stack's worker function. Many requests wake none, so the clients are built when needed.
pub struct LambdaInvoker {
    config: SdkConfig,
    client: OnceLock<Client>,
    /// A second try of a call could start a second worker.
    client_without_retries: OnceLock<Client>,
    function: String,
}

impl LambdaInvoker {
    pub fn new(config: &SdkConfig, stack: &str) -> Self {
        Self {
            config: config.clone(),
            client: OnceLock::new(),
            client_without_retries: OnceLock::new(),
            function: format!("{stack}-worker"),
        }
    }
}

fn payload(job: &Job) -> Blob {
    Blob::new(Json::of(job).as_str())
}

#[async_trait]
impl Invoker for LambdaInvoker {
    async fn invoke(&self, job: &Job) -> Result<(), ServiceError> {
        let client = self.client.get_or_init(|| Client::new(&self.config));
        let invoke =
            client.invoke().function_name(&self.function).invocation_type(InvocationType::Event);
        let sent = invoke.payload(payload(job)).send().await;
        sent.map(drop).map_err(|error| call_failed("Invoke", error))
    }

    async fn call(&self, job: &Job) -> Result<Reports, CallError> {
        let client = self.client_without_retries.get_or_init(|| {
            Client::new(&self.config.to_builder().retry_config(RetryConfig::disabled()).build())
        });
        let call = client.invoke_with_response_stream().function_name(&self.function);
        let mut events = match call.payload(payload(job)).send().await {
            Ok(response) => response.event_stream,
            Err(error) if error.raw_response().is_some_and(|it| it.status().as_u16() == 429) => {
                return Err(CallError::Throttled);
            }
            Err(error) => {
                return Err(CallError::Failed(call_failed("InvokeWithResponseStream", error)));
            }
        };
        let bytes = stream! {
            let warn = |_: &_| tracing::warn!("the worker's response broke off");
            while let Ok(Some(event)) = events.recv().await.inspect_err(warn) {
                if let PayloadChunk(chunk) = event && let Some(payload) = chunk.payload {
                    yield Bytes::from(payload.into_inner());
                }
            }
        };
        Ok(reports_in(bytes.boxed()))
    }
}

/// A worker's response: one line of JSON for each report.
pub fn report_lines(reports: Reports) -> impl Stream<Item = Bytes> + Send + Unpin {
    // The first line break ends the prelude that the runtime puts before a streamed response.
    let lines = reports.map(|report| format!("{}\n", Json::of(&report).as_str()).into());
    stream::iter([Bytes::from_static(b"\n")]).chain(lines)
}

/// The reverse of [`report_lines`]. They end at a line that is cut short or unknown, since each
/// report builds on those before it.
fn reports_in(bytes: impl Stream<Item = Bytes> + Send + Unpin + 'static) -> Reports {
    let mut lines = StreamReader::new(bytes.map(std::io::Result::Ok)).split(b'\n');
    let reports = stream! {
        _ = lines.next_segment().await;
        while let Ok(Some(line)) = lines.next_segment().await
            && let Ok(report) = serde_json::from_slice(&line)
        {
            yield report;
        }
    };
    reports.boxed()
}
