use std::sync::Arc;

use domain::config::TenantConfig;
use domain::{Log, Scope, Time};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use protocol::{Dialect, Error, ErrorKind};
use runtime::Request;
use store::{Admission, Store};

use crate::Ingress;
use crate::auth::Authenticated;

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

    pub(crate) fn gate(self: &Arc<Self>, operations: usize) -> Gate {
        let call = self.clone();
        let limit =
            call.peer.settings.rate_limit_per_minute.unwrap_or(call.config.rate_limit_per_minute);
        async move { Ok(call.store().admit(&call.peer.owner, operations as u64, limit).await?) }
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
    gate: Gate,
    /// Its place in a batch.
    index: usize,
}

impl Exchange {
    pub(crate) fn new(call: &Arc<Call>, gate: &Gate, index: usize) -> Self {
        Self { call: call.clone(), dialect: Dialect::V1, slash: false, gate: gate.clone(), index }
    }

    pub(crate) fn store(&self) -> &Store {
        self.call.store()
    }

    /// Must succeed before anything is stored or shown.
    pub(crate) async fn admitted(&self) -> Result<(), Error> {
        let admission = self.gate.clone().await?;
        if self.index as u64 >= admission.calls {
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
