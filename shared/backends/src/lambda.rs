//! A function of the user's: one invocation per message.

use std::sync::Arc;

use async_stream::try_stream;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, SdkConfig};
use aws_sdk_lambda::Client;
use aws_sdk_lambda::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_lambda::operation::invoke::InvokeError;
use aws_sdk_lambda::primitives::Blob;
use aws_sdk_lambda::types::InvocationType;
use domain::history::Line;
use domain::output::Chunk;
use domain::prompt::cut;
use futures_util::future::BoxFuture;
use protocol::{Json, Message, Part};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use crate::{
    Backend, Caller, Event, Events, Pause, PauseKind, Resumption, Turn, events, http, reason,
};

/// Lambda's ways of saying that it cannot run the function just now.
const NOT_STARTED: [&str; 8] = [
    "TooManyRequestsException",
    "ResourceConflictException",
    "ResourceNotReadyException",
    "EC2ThrottledException",
    "ENILimitReachedException",
    "ENINotReadyException",
    "SubnetIPAddressLimitReachedException",
    "SnapStartNotReadyException",
];

pub(crate) struct Clients {
    aws: Option<SdkConfig>,
    client: OnceCell<Client>,
}

impl Clients {
    pub(crate) fn new(aws: Option<SdkConfig>) -> Self {
        Self { aws, client: OnceCell::new() }
    }

    async fn client(&self) -> &Client {
        let build = async || {
            let aws = match &self.aws {
                Some(aws) => aws.clone(),
                None => aws_config::load_defaults(BehaviorVersion::latest()).await,
            };
            // A retry could run the function twice, and the task's own timeout bounds the wait.
            let once =
                aws_sdk_lambda::config::Builder::from(&aws).retry_config(RetryConfig::disabled());
            Client::from_conf(once.timeout_config(TimeoutConfig::disabled()).build())
        };
        self.client.get_or_init(build).await
    }
}

pub(crate) struct Lambda {
    pub(crate) clients: Arc<Clients>,
    pub(crate) function: String,
    pub(crate) caller: Caller,
}

#[derive(Serialize)]
struct Request<'a> {
    text: &'a str,
    message: Message,
    history: &'a [Line],
    tenant: &'a str,
    peer: &'a str,
    session: &'a str,
    traceparent: &'a Option<String>,
}

#[derive(Deserialize)]
struct Reply {
    text: Option<String>,
    parts: Option<Vec<Part>>,
    question: Option<String>,
    /// Written for the peer, unlike an exception's message.
    failure: Option<String>,
}

fn failure(error: &SdkError<InvokeError>) -> Event {
    tracing::warn!(code = error.code(), "could not invoke the agent's function");
    let mut causes =
        std::iter::successors(Some(error as &dyn std::error::Error), |it| (*it).source());
    // The SDK does not export the type of hyper's error for a connection that was never made.
    let refused = causes.any(|cause| cause.to_string() == "client error (Connect)");
    match error.code() {
        Some(code) if NOT_STARTED.contains(&code) => Event::Busy(None),
        None if refused => Event::Busy(None),
        None => Event::lost(reason::CUT),
        Some(_) => Event::failed("The agent's function could not be invoked."),
    }
}

impl Backend for Lambda {
    fn start(self: Arc<Self>, turn: Turn) -> Events {
        let Caller { owner, task, context, session, traceparent, .. } = &self.caller;
        let (task_id, context_id) = (Some(task.to_string()), Some(context.to_string()));
        let payload = Json::of(&Request {
            text: &turn.prompt.text,
            message: Message { parts: turn.parts(), task_id, context_id, ..turn.message.clone() },
            history: &turn.history,
            tenant: owner.tenant.as_str(),
            peer: owner.peer.as_str(),
            session,
            traceparent,
        });
        events(try_stream! {
            let invoke = self.clients.client().await.invoke().function_name(&self.function);
            let output = invoke.payload(Blob::new(payload.as_str())).send().await.map_err(|it| failure(&it))?;
            if output.function_error.is_some() {
                Err(Event::failed(reason::ERROR))?;
            }
            let reply: Reply = http::parse(output.payload.unwrap_or_default())?;
            let parts: Vec<_> = reply.text.map(Part::text).into_iter().chain(reply.parts.into_iter().flatten()).collect();
            let ending = match (reply.failure, reply.question) {
                (Some(failure), _) => Event::failed(cut(&failure, 500)),
                (None, Some(question)) => {
                    let parts = vec![Part::text(question)];
                    Event::Paused(Pause { kind: PauseKind::Question, parts, token: String::new() })
                }
                (None, None) if parts.is_empty() => Event::failed(reason::EMPTY),
                (None, None) => Event::Done,
            };
            if !parts.is_empty() {
                yield Event::Output(Chunk::answer(parts));
            }
            yield ending;
        })
    }

    fn resume(self: Arc<Self>, resumption: Resumption) -> Events {
        self.start(resumption.turn)
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(async {
            let invoke = self.clients.client().await.invoke().function_name(&self.function);
            let outcome = invoke.invocation_type(InvocationType::DryRun).send().await;
            outcome.map(drop).map_err(|error| {
                let code = error.code().unwrap_or("no answer");
                format!("cannot invoke it ({code}); is it in the stack's AgentFunctionArns?")
            })
        })
    }
}
