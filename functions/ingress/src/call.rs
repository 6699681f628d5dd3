use std::sync::Arc;

use domain::config::TenantConfig;
use domain::delivery::{Delivery, TOKENS_EXTENSION};
use domain::limits::POLLS_PER_REQUEST;
use domain::{Log, Scope, Shown, Time};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use protocol::{Dialect, Error, ErrorKind, Method};
use runtime::Request;
use store::{Admission, Allowance, Store};

use crate::Ingress;
use crate::auth::Authenticated;

/// In 1.0 and in 0.3.
pub(crate) const EXTENSION_HEADERS: [&str; 2] = ["a2a-extensions", "x-a2a-extensions"];

pub(crate) fn asks_for_tokens(request: &Request) -> bool {
    let values = EXTENSION_HEADERS.iter().flat_map(|name| request.headers.get_all(*name));
    let lists = values.filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).any(|uri| uri.trim() == TOKENS_EXTENSION)
}

/// One authenticated HTTP request.
pub(crate) struct Call {
    pub(crate) ingress: Arc<Ingress>,
    pub(crate) request: Request,
    pub(crate) scope: Scope,
    pub(crate) config: Arc<TenantConfig>,
    pub(crate) peer: Authenticated,
    pub(crate) received: Time,
    pub(crate) span: tracing::Span,
}

/// The rate limit's verdict on a call's operations. It is one write, which runs beside their reads.
pub(crate) type Gate = Shared<BoxFuture<'static, Result<Admission, Error>>>;

impl Call {
    pub(crate) fn store(&self) -> &Store {
        &self.ingress.store
    }

    /// The dialect that the caller names, by header or query parameter.
    pub(crate) fn version(&self) -> Result<Option<Dialect>, Error> {
        let parameter =
            self.request.query.iter().find(|(key, _)| key.eq_ignore_ascii_case("a2a-version"));
        let version =
            self.request.header("a2a-version").or(parameter.map(|(_, value)| value.as_str()));
        version.map_or(Ok(None), Dialect::of_version)
    }

    pub(crate) fn gate(self: &Arc<Self>, allowance: Allowance, operations: usize) -> Gate {
        let call = self.clone();
        let limit =
            call.peer.settings.rate_limit_per_minute.unwrap_or(call.config.rate_limit_per_minute);
        let limit = if allowance == Allowance::Polls { limit * POLLS_PER_REQUEST } else { limit };
        async move {
            Ok(call.store().admit(&call.peer.owner, allowance, operations as u64, limit).await?)
        }
        .boxed()
        .shared()
    }
}

/// One operation of a call.
pub(crate) struct Exchange {
    pub(crate) call: Arc<Call>,
    /// Of the reply.
    pub(crate) dialect: Dialect,
    /// The method had a slash name.
    pub(crate) slash: bool,
    /// By a header, or by the message that it sends.
    pub(crate) asks_for_tokens: bool,
    ticket: Ticket,
}

/// An operation's place among those of its call that count against one allowance.
pub(crate) struct Ticket {
    pub(crate) allowance: Allowance,
    pub(crate) gate: Gate,
    pub(crate) index: usize,
}

impl Ticket {
    /// For a call with one operation.
    pub(crate) fn single(call: &Arc<Call>, allowance: Allowance) -> Self {
        Self { allowance, gate: call.gate(allowance, 1), index: 0 }
    }
}

/// What an operation counts against.
pub(crate) fn allowance_of(method: Option<Method>) -> Allowance {
    if method == Some(Method::Get) { Allowance::Polls } else { Allowance::Requests }
}

impl Exchange {
    pub(crate) fn new(call: &Arc<Call>, ticket: Ticket) -> Self {
        let asks_for_tokens = asks_for_tokens(&call.request);
        Self { call: call.clone(), dialect: Dialect::V1, slash: false, asks_for_tokens, ticket }
    }

    pub(crate) fn delivery(&self) -> Delivery {
        self.call.peer.settings.delivery(self.asks_for_tokens)
    }

    pub(crate) fn shown(&self, history: Option<usize>) -> Shown {
        Shown { history, ..Shown::all(self.delivery(), self.dialect) }
    }

    /// For a poll that turned out not to be of a task of the peer's.
    pub(crate) fn count_as_request(&mut self) {
        if self.ticket.allowance == Allowance::Polls {
            self.ticket = Ticket::single(&self.call, Allowance::Requests);
        }
    }

    pub(crate) fn store(&self) -> &Store {
        self.call.store()
    }

    /// Must succeed before anything is stored or shown.
    pub(crate) async fn admitted(&self) -> Result<(), Error> {
        let admission = self.ticket.gate.clone().await?;
        if self.ticket.index as u64 >= admission.calls {
            return Err(ErrorKind::Exhausted
                .because("Peer is rate limited")
                .retry_after(admission.retry_after));
        }
        Ok(())
    }

    /// The peer's task with this id, once the operation is admitted.
    pub(crate) async fn task(&mut self, id: &str) -> Result<Log, Error> {
        let load = async {
            let Ok(id) = id.parse() else { return Ok(None) };
            Ok(self.store().load_own(&self.call.peer.owner, id).await?)
        };
        let ((), log) = tokio::try_join!(biased; self.admitted(), load)?;
        let in_scope =
            |log: &Log| self.call.scope.agent.as_ref().is_none_or(|it| *it == log.task.agent);
        let log = log.filter(in_scope).ok_or_else(Error::task_not_found)?;
        self.call.span.record("task", tracing::field::display(log.task.id));
        if log.task.origin.slash_in_v1 && self.call.version()?.is_none() {
            self.dialect = Dialect::V1;
        }
        Ok(log)
    }
}
