//! The usage and the audit say what the tasks' own logs do: nothing less, and nothing twice.

use std::collections::BTreeMap;
use std::sync::Arc;

use domain::approval::{ApprovalEvent, Decider};
use domain::audit::{AuditFilter, AuditKind};
use domain::usage::{Day, Usage};
use domain::{Log, LogEvent, Tenant};
use engine::Engine;
use protocol::State;

use crate::setup::TENANTS;
use crate::world::World;

pub(crate) async fn check(world: &Arc<World>, engine: &Engine, logs: &BTreeMap<String, Log>) {
    for tenant in TENANTS.map(|name| name.parse::<Tenant>().unwrap()) {
        let logs: Vec<_> = logs.values().filter(|it| it.head.owner.tenant == tenant).collect();
        check_usage(world, engine, &tenant, &logs).await;
        check_audit(world, engine, &tenant, &logs).await;
    }
    let state = &mut *world.state();
    for (id, approver) in std::mem::take(&mut state.seen.decided_by_link) {
        let recorded =
            logs[id.split('.').next().unwrap()].approval(&id).and_then(|it| it.decided_by);
        let is_theirs = recorded == Some(Decider::Approver(approver));
        state.require(is_theirs, || format!("two were told that they had decided {id}"));
    }
}

async fn check_usage(world: &World, engine: &Engine, tenant: &Tenant, logs: &[&Log]) {
    let (now, mut total) = (world.now(), Usage::default());
    let rows = engine.store.usage.between(tenant, None, (Day(0), Day::of(now)), now).await.unwrap();
    rows.into_values().for_each(|it| total += it);
    let state = &mut *world.state();
    let ended = |end| logs.iter().filter(|it| it.head.state == end).count() as u64;
    let ends = [State::Completed, State::Failed, State::Canceled, State::Rejected].map(ended);
    let counted = [total.completed, total.failed, total.canceled, total.rejected];
    state.require(counted == ends, || format!("the usage counts {counted:?} of {ends:?}"));

    let completed = logs.iter().filter(|it| it.head.state == State::Completed);
    let runs = completed.filter_map(|log| state.runs.iter().find(|run| run.task == log.head.id));
    let used: u64 = runs.map(|run| run.script.tokens().total).sum();
    let counted = total.tokens.map_or(0, |it| it.total);
    state.require(counted == used, || format!("the usage counts {counted} tokens of {used}"));
}

async fn check_audit(world: &World, engine: &Engine, tenant: &Tenant, logs: &[&Log]) {
    let filter = AuditFilter { kind: Some(AuditKind::Approval), ..AuditFilter::default() };
    let records =
        engine.store.audit.list(tenant, &filter, (None, usize::MAX), world.now()).await.unwrap();
    let has_requests = records.iter().all(|(_, it)| it.request.as_deref() == Some("May I?"));
    let mut recorded: Vec<_> = records.into_iter().filter_map(|(_, it)| it.approval_id).collect();
    let outcomes = logs.iter().flat_map(|it| &it.entries).filter_map(|entry| match &entry.event {
        LogEvent::Approval(ApprovalEvent::Decided { id, .. } | ApprovalEvent::Lapsed { id }) => {
            Some(id.clone())
        }
        _ => None,
    });
    let mut outcomes: Vec<_> = outcomes.collect();
    [&mut recorded, &mut outcomes].into_iter().for_each(|ids| ids.sort());
    world.state().require(recorded == outcomes && has_requests, || {
        format!("the audit has {recorded:?} of {outcomes:?}")
    });
}
