//! A function of the user's: one invocation per message, and one per decision.

mod client;

use std::sync::Arc;

use async_stream::try_stream;
use aws_sdk_lambda::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_lambda::operation::invoke::InvokeError;
use aws_sdk_lambda::primitives::Blob;
use aws_sdk_lambda::types::InvocationType;
use domain::approval::Resolution;
use domain::history::ChatMessage;
use domain::output::Chunk;
use domain::text::cut;
use domain::{Cause, Failure};
use futures_util::future::BoxFuture;
use protocol::{Content, Json, Message, Part};
use serde::{Deserialize, Serialize};

pub(crate) use self::client::LazyClient;
use crate::{
    Backend, Caller, Decided, PauseRequest, PauseRequestKind, Resumption, RunEvent, RunEvents,
    Turn, cause, events, http, reason, tokens,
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

pub(crate) struct Lambda {
    pub(crate) client: Arc<LazyClient>,
    pub(crate) function: String,
    pub(crate) caller: Caller,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FunctionEvent<'a> {
    text: &'a str,
    message: Message,
    history: &'a [ChatMessage],
    tenant: &'a str,
    peer: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    subject: Option<&'a str>,
    task_id: String,
    context_id: &'a str,
    metadata: Json,
    session: &'a str,
    traceparent: &'a Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    approval: Option<DecidedApproval>,
}

/// What the function asked to have approved, and the outcome.
#[derive(Serialize)]
struct DecidedApproval {
    request: Json,
    approved: bool,
    outcome: Resolution,
}

#[derive(Deserialize)]
struct FunctionReply {
    text: Option<String>,
    parts: Option<Vec<Part>>,
    question: Option<String>,
    approval: Option<Json>,
    /// Written for the peer, unlike an exception's message.
    failure: Option<String>,
    /// The model tokens of this invocation.
    #[serde(default)]
    usage: serde_json::Value,
}

impl From<Decided> for DecidedApproval {
    fn from(Decided { request, resolution }: Decided) -> Self {
        let request = match request.into_iter().next().map(|part| part.content) {
            Some(Content::Data(data)) => data,
            Some(Content::Text(text)) => Json::of(&text),
            _ => Json::of(&()),
        };
        Self { request, approved: resolution == Resolution::Approved, outcome: resolution }
    }
}

impl FunctionReply {
    fn events(self, raw: &[u8]) -> Vec<RunEvent> {
        let has_output = self.text.is_some() || self.parts.is_some();
        let parts: Vec<_> =
            self.text.map(Part::text).into_iter().chain(self.parts.into_iter().flatten()).collect();
        let pause = |kind, part| {
            RunEvent::Paused(PauseRequest { kind, parts: vec![part], handle: String::new() })
        };
        let ending = match (self.failure, self.approval, self.question) {
            (Some(failure), ..) => {
                RunEvent::failed(cut(&failure, 500)).because(Cause::saying(failure))
            }
            (_, Some(request), _) => pause(PauseRequestKind::Approval, Part::of_json(request)),
            (.., Some(question)) => pause(PauseRequestKind::Question, Part::text(question)),
            _ if has_output => RunEvent::Done,
            _ => {
                let problem = "expected text, parts, question, approval or failure";
                http::unreadable(problem, &String::from_utf8_lossy(raw))
            }
        };
        // What comes with a request for approval is replaced when the function is called again.
        let last =
            !matches!(&ending, RunEvent::Paused(pause) if pause.kind == PauseRequestKind::Approval);
        let output = has_output.then(|| RunEvent::Output(Chunk { last, ..Chunk::answer(parts) }));
        let used = tokens::counted_in(&self.usage).map(RunEvent::Used);
        used.into_iter().chain(output).chain([ending]).collect()
    }
}

fn cause_of(error: &SdkError<InvokeError>) -> Cause {
    let deepest = causes(error).last().map(ToString::to_string).unwrap_or_default();
    Cause {
        status: error.raw_response().map(|response| response.status().as_u16()),
        code: error.code().map(str::to_owned),
        message: error.message().map_or(deepest, str::to_owned),
    }
}

fn causes(
    error: &SdkError<InvokeError>,
) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error as &dyn std::error::Error), |it| (*it).source())
}

fn not_invoked(error: &SdkError<InvokeError>) -> RunEvent {
    if let Some(transport) = causes(error).find_map(|cause| cause.downcast_ref()) {
        return http::unanswered(transport);
    }
    match error.code() {
        Some(code) if NOT_STARTED.contains(&code) => RunEvent::Busy(None, cause_of(error)),
        _ => {
            RunEvent::failed("The agent's function could not be invoked.").because(cause_of(error))
        }
    }
}

impl Lambda {
    fn invoke(self: Arc<Self>, turn: Turn, approval: Option<DecidedApproval>) -> RunEvents {
        let Caller { owner, task, context, session, traceparent, .. } = &self.caller;
        let (task_id, context_id) = (Some(task.to_string()), Some(context.to_string()));
        let payload = Json::of(&FunctionEvent {
            text: &turn.prompt.text,
            message: Message { parts: turn.parts(), task_id, context_id, ..turn.message.clone() },
            history: &turn.history,
            tenant: owner.tenant.as_str(),
            peer: owner.peer.as_str(),
            subject: self.caller.subject.as_deref(),
            task_id: task.to_string(),
            context_id: context.as_str(),
            metadata: turn.metadata(),
            session,
            traceparent,
            approval,
        });
        events(try_stream! {
            let invoke = self.client.get().await.map_err(RunEvent::Failed)?.invoke().function_name(&self.function);
            let output = invoke.payload(Blob::new(payload.as_str())).send().await.map_err(|it| not_invoked(&it))?;
            let reply = output.payload.unwrap_or_default().into_inner();
            if output.function_error.is_some() {
                let cause = cause::in_body(&reply);
                if cause::is_context_overflow(&cause) {
                    yield RunEvent::HistoryTooLong;
                }
                Err(RunEvent::failed(reason::ERROR).because(cause))?;
            }
            for event in http::parse::<FunctionReply>(&reply)?.events(&reply) {
                yield event;
            }
        })
    }
}

impl Backend for Lambda {
    fn start(self: Arc<Self>, turn: Turn) -> RunEvents {
        self.invoke(turn, None)
    }

    fn resume(self: Arc<Self>, resumption: Resumption) -> RunEvents {
        self.invoke(resumption.turn, resumption.decided.map(DecidedApproval::from))
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async {
            let invoke = self.client.get().await?.invoke().function_name(&self.function);
            let outcome = invoke.invocation_type(InvocationType::DryRun).send().await;
            outcome.map(drop).map_err(|error| {
                let advice = "cannot invoke it; is it in the stack's AgentFunctionArns?";
                Failure::from(advice).because(cause_of(&error))
            })
        })
    }
}
