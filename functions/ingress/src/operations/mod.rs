//! The eleven operations of A2A, whatever binding or dialect they came in.

mod follow;
mod list;
mod push;
mod send;
mod task;

use domain::{Refusal, card};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use protocol::{
    Dialect, Error, ErrorKind, ListTasks, Method, NestedPushConfig, PushConfig, PushConfigRef,
    SendMessage, Task, TaskList, TaskQuery, decode, v03,
};
use store::UpdateError;

pub(crate) use self::follow::Update;
use self::send::Reply;
use crate::call::Exchange;

pub(crate) enum Operation {
    Send(Box<SendMessage>, Reply),
    Get(TaskQuery),
    List(ListTasks),
    Cancel(TaskQuery),
    Subscribe(TaskQuery),
    CreatePush(PushConfig),
    /// The same in the shape of the .NET SDK, which reads the reply only in that shape.
    CreateNestedPush(PushConfig),
    GetPush(PushConfigRef),
    ListPush(PushConfigRef),
    DeletePush(PushConfigRef),
    ExtendedCard,
}

pub(crate) enum Answer {
    Sent(Task),
    Task(Task),
    Tasks(TaskList),
    Webhook(PushConfig),
    NestedWebhook(PushConfig),
    Webhooks(Vec<PushConfig>),
    Deleted,
    Card(serde_json::Value),
}

/// Refusals come before an outcome, so a reply that waits can no longer fail.
pub(crate) enum Outcome {
    Now(Box<Answer>),
    Later(BoxFuture<'static, Answer>),
    /// An error is the last item.
    Stream(BoxStream<'static, Result<Update, Error>>),
}

impl From<Answer> for Outcome {
    fn from(answer: Answer) -> Self {
        Self::Now(Box::new(answer))
    }
}

impl Operation {
    pub(crate) fn decode(method: Method, dialect: Dialect, params: &str) -> Result<Self, Error> {
        let webhook = || match dialect {
            Dialect::V1 => decode(params),
            Dialect::V03 => decode::<v03::PushConfigQuery>(params).map(PushConfigRef::from),
        };
        Ok(match method {
            Method::Send => {
                let send = Box::new(SendMessage::decode(params)?);
                let reply =
                    if send.configuration.waits(dialect) { Reply::Blocking } else { Reply::AtOnce };
                Self::Send(send, reply)
            }
            Method::SendStreaming => {
                Self::Send(Box::new(SendMessage::decode(params)?), Reply::Streamed)
            }
            Method::Get => Self::Get(decode(params)?),
            Method::List => Self::List(decode(params)?),
            Method::Cancel => Self::Cancel(decode(params)?),
            Method::Subscribe => Self::Subscribe(decode(params)?),
            Method::CreatePush if dialect == Dialect::V1 => {
                match decode::<NestedPushConfig>(params) {
                    Ok(nested) => Self::CreateNestedPush(nested.into()),
                    Err(_) => Self::CreatePush(decode(params)?),
                }
            }
            Method::CreatePush => Self::CreatePush(decode::<v03::SetPushConfig>(params)?.into()),
            Method::GetPush => Self::GetPush(webhook()?),
            Method::ListPush => Self::ListPush(webhook()?),
            Method::DeletePush => Self::DeletePush(webhook()?),
            Method::ExtendedCard => Self::ExtendedCard,
        })
    }

    /// The same effect, for a caller that will read no answer.
    pub(crate) fn unattended(self) -> Self {
        match self {
            Self::Send(send, _) => Self::Send(send, Reply::AtOnce),
            Self::Subscribe(query) => Self::Get(query),
            other => other,
        }
    }
}

impl Exchange {
    /// A request that could not be decoded still counts against the rate limit.
    pub(crate) async fn perform(
        &mut self,
        operation: Result<Operation, Error>,
    ) -> Result<Outcome, Error> {
        let outcome = match operation {
            Ok(Operation::Send(send, reply)) => self.send(*send, reply).await,
            Ok(Operation::Get(query)) => self.get(&query).await.map(Outcome::from),
            Ok(Operation::List(list)) => self.list(&list).await.map(Outcome::from),
            Ok(Operation::Cancel(query)) => self.cancel(&query).await,
            Ok(Operation::Subscribe(query)) => self.subscribe(&query).await,
            Ok(Operation::CreatePush(config)) => {
                self.create_push(config).await.map(|it| Answer::Webhook(it).into())
            }
            Ok(Operation::CreateNestedPush(config)) => {
                self.create_push(config).await.map(|it| Answer::NestedWebhook(it).into())
            }
            Ok(Operation::GetPush(which)) => self.get_push(&which).await.map(Outcome::from),
            Ok(Operation::ListPush(which)) => {
                self.webhooks(&which).await.map(|all| Answer::Webhooks(all).into())
            }
            Ok(Operation::DeletePush(which)) => self.delete_push(&which).await.map(Outcome::from),
            Ok(Operation::ExtendedCard) => self.extended_card().map(Outcome::from),
            Err(error) => Err(error),
        };
        // Neither a refusal for the rate nor the store's failure is the peer's doing.
        let is_miss =
            |error: &Error| !matches!(error.kind, ErrorKind::Exhausted | ErrorKind::Unavailable);
        if outcome.as_ref().is_err_and(is_miss) {
            self.count_as_request();
        }
        self.admitted().await.and(outcome)
    }

    fn extended_card(&self) -> Result<Answer, Error> {
        let call = &self.call;
        let card = card::extended(&call.config, &call.scope, &call.request.origin(), &call.peer);
        card.map(Answer::Card).ok_or_else(no_such_agent)
    }
}

/// An agent that the peer may not reach looks like one that does not exist.
fn no_such_agent() -> Error {
    ErrorKind::NoSuchPath.because("No such agent is open to this peer")
}

fn refused(error: UpdateError) -> Error {
    match error {
        UpdateError::Store(error) => error.into(),
        UpdateError::Refused(refusal @ Refusal::NoSuchApproval) => {
            Error::invalid("approvalId", refusal)
        }
        UpdateError::Refused(refusal @ Refusal::TooManyWebhooks) => {
            Error::invalid("taskId", refusal)
        }
        UpdateError::Refused(refusal) => {
            ErrorKind::UnsupportedOperation.because(format!("Not possible: {refusal}"))
        }
    }
}
