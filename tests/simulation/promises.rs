//! The promises: some are watched as things happen, and the rest audited at the end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use domain::approval::{ApprovalState, Decision};
use domain::delivery::{Delivery, Feed};
use domain::text::{Detail, parts_as_text};
use domain::{Head, Log, Owner, Phase, TaskId, Time, ViewOptions};
use engine::ports::Turn;
use engine::ports::table::Write;
use engine::store::Stored;
use protocol::{Dialect, Json, State, StreamEvent};

use crate::agents::{Run, Script, Stage};
use crate::peers::Peer;
use crate::process::{Instances, Process, Role};
use crate::setup::PEERS;
use crate::world::{self, World};
use crate::{grants, records, turns};

/// A run of seeds that lacks one of these has not tested what it claims to.
#[cfg(test)]
pub(crate) const MUST_OCCUR: [&str; 43] = [
    "crash before a write",
    "crash after a write",
    "write succeeds but times out",
    "write lands after its time-out",
    "throttled",
    "transaction conflict",
    "lagging index",
    "lost invocation",
    "late invocation",
    "duplicate invocation",
    "worker frozen past its lease",
    "clock skew",
    "backend cut",
    "run rejoined",
    "completed",
    "failed",
    "canceled",
    "decision delivered",
    "decided by link",
    "approver's webhook down",
    "webhook given up",
    "expired task hidden",
    "store out",
    "agent down",
    "partition throttled",
    "invocation throttled",
    "apply waited",
    "apply refused",
    "apply cut short",
    "tenant removed",
    "task refused after an apply",
    "run outlived its agent's config",
    "answer kept through an outage",
    "turn passed to another peer",
    "start after an earlier task that waited",
    "overtaken worker woke",
    "report read",
    "call refused",
    "call failed after its worker started",
    "reports broken off",
    "reports stalled",
    "reader left for its worker",
    "history from a context's opener",
];

#[derive(Default)]
pub(crate) struct Observations {
    pub(crate) heads: BTreeMap<TaskId, Head>,
    /// The process that took each lease.
    holders: BTreeMap<u64, u64>,
    /// Every process that has ever held each task.
    past_holders: BTreeSet<(TaskId, u64)>,
    /// When each message was first sent, by its id, and when a send first returned each task.
    pub(crate) sent: BTreeMap<String, Time>,
    pub(crate) answered: BTreeMap<TaskId, Time>,
    pub(crate) queues: turns::Queues,
    told: Vec<(String, Option<u64>, StreamEvent)>,
    /// The ids that a subscriber saw, from the one that it started or resumed at.
    pub(crate) streams: Vec<(String, Vec<u64>)>,
    pub(crate) pushed: BTreeMap<String, Vec<Json>>,
    /// The webhook that each notice came to, and the path of its link.
    pub(crate) notices: Vec<(String, String)>,
    /// The approvals that an approver was told they had decided.
    pub(crate) decided_by_link: Vec<(String, domain::ApproverName)>,
}

impl Observations {
    pub(crate) fn told(&mut self, peer: &Peer, id: Option<u64>, event: StreamEvent) {
        self.told.push((format!("{}/{}", peer.tenant, peer.name), id, event));
    }

    pub(crate) fn holds_a_lease(&self, process: u64) -> bool {
        self.heads.keys().any(|task| self.is_held_by(*task, process))
    }

    pub(crate) fn has_lost_a_lease(&self, process: u64) -> bool {
        self.past_holders.iter().any(|(task, holder)| {
            *holder == process
                && self.heads[task].lease.is_some()
                && !self.is_held_by(*task, process)
        })
    }

    fn is_held_by(&self, task: TaskId, process: u64) -> bool {
        let lease = self.heads.get(&task).and_then(|head| head.lease);
        lease.is_some_and(|lease| self.holders.get(&lease.worker.0) == Some(&process))
    }
}

pub(crate) fn watch_write(world: &World, writer: u64, writes: &[Write]) {
    for write in writes {
        let Write::Put(item, _) = write else { continue };
        let Some(id) = item
            .key
            .pk
            .strip_prefix("task/")
            .and_then(|pk| pk.rsplit('/').next()?.parse::<TaskId>().ok())
        else {
            continue;
        };
        if item.key.sk.starts_with("e/") {
            let state = &mut *world.state();
            let is_new = !state.table.items.contains_key(&item.key);
            state.require(is_new, || format!("{:?} was overwritten", item.key));
            let is_holders = state.seen.is_held_by(id, writer);
            let has_output =
                [r#""output":{"#, r#""letter":"o""#].iter().any(|it| item.body.contains(it));
            state.require(is_holders || !has_output, || {
                format!("p{writer} wrote output to {id} without its lease")
            });
        }
    }
    let heads = writes
        .iter()
        .filter_map(|write| if let Write::Put(item, _) = write { Some(item) } else { None });
    for task in heads
        .filter(|item| item.key.pk.starts_with("task/") && item.key.sk == "head")
        .map(|item| item.parse::<Stored<Head>>().unwrap().0)
    {
        world.note(format!(
            "p{writer} {} {:?} {:?} lease={} cancel={} {}@{}:{:?} {}:{:?}",
            task.id,
            task.state,
            task.phase,
            task.lease.is_some(),
            task.cancel_requested,
            task.owner.peer,
            task.context,
            task.in_context,
            task.agent,
            task.at_agent
        ));
        let state = &mut *world.state();
        let seen = &mut state.seen;
        let claim = task.lease.filter(|lease| !seen.holders.contains_key(&lease.worker.0));
        let is_stale = claim.is_none()
            && seen.past_holders.contains(&(task.id, writer))
            && !seen.is_held_by(task.id, writer);
        if let Some(lease) = claim {
            seen.holders.insert(lease.worker.0, writer);
            seen.past_holders.insert((task.id, writer));
        }
        state
            .require(!is_stale, || format!("p{writer} changed {} after losing its lease", task.id));
        let is_alive = state.runs.iter().any(|run| run.task == task.id && run.is_alive());
        state.require(task.state != State::Canceled || !is_alive, || {
            format!("{} is canceled while its run is alive", task.id)
        });
        turns::watch_head(state, writer, &task, world.now());
        if let Some(old) = state.seen.heads.insert(task.id, task.clone()) {
            state.require(!old.state.is_terminal() || old.state == task.state, || {
                format!("{} left its terminal state", task.id)
            });
            state.require(task.version == old.version + 1, || {
                format!("a write to {} was lost", task.id)
            });
        }
    }
}

/// Records a run and returns its id.
pub(crate) fn watch_start(world: &World, run: Run, turn: &Turn, owner: &Owner) -> usize {
    world.note(format!("p{} starts {} as {}", run.starter, run.task, run.script.name));
    let state = &mut *world.state();
    let (task, heads) = (run.task, &state.seen.heads);
    let is_copy =
        |other: &Run| other.script.name == run.script.name && heads[&other.task].owner == *owner;
    let again = state.runs.iter().any(|other| other.task == task || is_copy(other));
    let is_wanted = !heads[&task].state.is_terminal();

    state.require(!again, || format!("{task} was started twice"));
    turns::watch_start(state, &run);
    grants::watch_start(state, &run, owner);
    state.require(is_wanted, || format!("{task} started after it had ended"));
    watch_history(state, task, turn);
    state.runs.push(run);
    state.runs.len() - 1
}

/// A backend that keeps no conversation is given the completed turns of the session, and no other.
fn watch_history(state: &mut world::State, task: TaskId, turn: &Turn) {
    let heads = &state.seen.heads;
    let is_earlier_turn = |run: &&Run| {
        let (earlier, task) = (&heads[&run.task], &heads[&task]);
        earlier.origin.keeps_history
            && earlier.state == State::Completed
            && (&earlier.owner, earlier.session()) == (&task.owner, task.session())
    };
    let earlier: Vec<_> = state.runs.iter().filter(is_earlier_turn).collect();
    let has_opener = earlier.iter().any(|run| heads[&run.task].origin.opens_context);
    let mut owed: Vec<_> = earlier.iter().map(|run| run.script.name.clone()).collect();
    let scripts = turn.history.iter().filter_map(|it| serde_json::from_str(&it.content).ok());
    let mut given: Vec<_> = scripts.map(|script: Script| script.name).collect();
    // Turns are ordered by clocks, which differ only among faults.
    if state.conditions.hostility > 0.0 {
        [&mut owed, &mut given].into_iter().for_each(|names| names.sort());
    }
    if has_opener {
        state.count("history from a context's opener");
    }
    state.require(given == owed, || format!("{task} was given the turns {given:?} of {owed:?}"));
}

pub(crate) async fn audit(world: &Arc<World>) {
    let engine = Process::new(world, Role::Operator).engine();
    let heads: Vec<_> = world.state().seen.heads.values().cloned().collect();
    let mut logs = BTreeMap::new();
    for head in &heads {
        let Ok(Some(log)) = engine.load(&head.key()).await else {
            return world.state().require(false, || format!("{} cannot be read", head.id));
        };
        let webhooks = engine.store.webhooks.of(&head.key()).await.unwrap();
        let state = &mut *world.state();
        audit_task(state, &log);
        webhooks.iter().for_each(|stored| audit_webhook(state, &log, stored.webhook.given_up));
        logs.insert(head.id.to_string(), log);
    }
    audit_readers(&mut world.state(), &logs);
    records::check(world, &engine, &logs).await;

    // The table still has every item, as it may for days on AWS.
    let Some(head) = heads.first() else { return };
    world.state().has_ended = true;
    tokio::time::sleep(head.visible_until() - world.now()).await;
    let is_hidden = engine.open_own(&head.owner, head.id).await.unwrap().is_none();
    let state = &mut *world.state();
    state.require(is_hidden, || format!("{} outlived its retention", head.id));
    state.count("expired task hidden");
}

/// The first peer of each tenant has `stream: "tokens"`, and the second the default.
fn shown(log: &Log) -> ViewOptions {
    let has_tokens = log.head.owner.peer.as_str() == PEERS[0];
    ViewOptions::all(if has_tokens { Delivery::AllChunks } else { Delivery::Answer }, Dialect::V1)
}

fn updates(log: &Log, after: u64) -> impl Iterator<Item = (u64, StreamEvent)> {
    Feed::after(log, after, shown(log).delivery).updates(log).collect::<Vec<_>>().into_iter()
}

fn audit_task(state: &mut world::State, log: &Log) {
    let (task, view) = (&log.head, log.view(shown(log)));
    state.count(task.state.name());
    state.require(task.state.is_terminal() && task.phase == Phase::Settled, || {
        format!("{} never ended: {task:?}", task.id)
    });
    let ends: Vec<_> = updates(log, 0)
        .map(|(_, it)| matches!(it, StreamEvent::StatusUpdate(it) if it.status.state.is_terminal()))
        .collect();
    let ends_once =
        ends.iter().position(|end| *end) == Some(ends.len() - 1) && view.status.state == task.state;
    state.require(ends_once, || {
        format!("the log of {} does not end with its one terminal state", task.id)
    });

    let output: String = view
        .artifacts
        .iter()
        .flatten()
        .map(|artifact| parts_as_text(&artifact.parts, Detail::Data))
        .collect();
    let sent = updates(log, 0).filter_map(|(_, event)| match event {
        StreamEvent::ArtifactUpdate(update) => {
            Some(parts_as_text(&update.artifact.parts, Detail::Data))
        }
        _ => None,
    });
    let sent: Vec<_> = sent.collect();
    state.require(
        shown(log).delivery != Delivery::Answer || (sent.len() <= 1 && sent.concat() == output),
        || format!("a reader of whole answers got {sent:?} of {}", task.id),
    );
    audit_answer(state, log);
    grants::audit(state, log);
    let run = state.runs.iter().find(|run| run.task == task.id);
    let whole = run.map(|run| run.script.answer(run.script.words)).unwrap_or_default();
    let is_true = match task.state {
        State::Completed => run.is_some_and(|run| run.stage == Stage::Done) && output == whole,
        _ => whole.starts_with(&output),
    };
    let delivered: Vec<_> =
        run.iter().flat_map(|run| &run.answers).filter_map(|answer| (*answer)?).collect();
    // Nothing here keeps a slot for an hour.
    let has_stalled = run.is_none() && task.status_at >= task.ends_by;
    // Where nothing goes wrong, nothing may fail but what was scripted to.
    let outlasts_worker =
        |run: &Run| !run.abilities.rejoins && run.script.gap_ms * run.script.words as u64 > 14_000;
    let may_fail = !state.is_calm()
        || task.status_at >= task.ends_by
        || grants::was_refused(state, log)
        || run.is_some_and(|run| run.script.fails || outlasts_worker(run));
    state
        .require(is_true, || format!("{} is {:?} with the output {output:?}", task.id, task.state));
    state.require(!has_stalled, || format!("{} never got its turn", task.id));
    state.require(may_fail || task.state != State::Failed, || {
        format!("{} failed for no reason: {:?}", task.id, view.status)
    });

    // A decision that was recorded may not have been delivered, but never the reverse.
    let mut recorded = log.approvals().into_iter().map(|approval| approval.outcome);
    for decision in delivered {
        let outcome = if decision == Decision::Approve {
            ApprovalState::Approved
        } else {
            ApprovalState::Denied
        };
        state.require(recorded.any(|it| it == outcome), || {
            format!("{} was told {decision:?} by nobody", task.id)
        });
        state.count("decision delivered");
    }
}

/// A run that finished in time keeps its answer, unless its worker died or its backend cut it off.
fn audit_answer(state: &mut world::State, Log { head: task, .. }: &Log) {
    let Some(run) = state.runs.iter().find(|run| run.task == task.id) else { return };
    let Instances { frozen, killed, .. } = &state.instances;
    let is_disturbed = |(held, holder): &(TaskId, u64)| {
        *held == task.id && (frozen.contains(holder) || killed.contains(holder))
    };
    // Clocks differ by seconds.
    let is_in_time = run.ended + Duration::from_secs(5) < task.deadline();
    let is_owed = run.stage == Stage::Done
        && is_in_time
        && !run.was_cut
        && run.script.pauses == 0
        && !state.seen.past_holders.iter().any(is_disturbed)
        && state.conditions.worker_timeout > Duration::from_secs(20)
        && !(run.abilities.rejoins && state.conditions.has_operator);
    if is_owed
        && state.conditions.store_outage.contains(&run.ended)
        && task.state == State::Completed
    {
        state.count("answer kept through an outage");
    }
    state.require(!is_owed || task.state != State::Failed, || {
        format!("{} lost its answer", task.id)
    });
}

/// With repeats left out, the statuses that arrived are the task's, in order, to the end.
fn audit_webhook(state: &mut world::State, log: &Log, given_up: bool) {
    let is_status = |event: &StreamEvent| matches!(event, StreamEvent::StatusUpdate(_));
    let owed: Vec<_> = updates(log, 0).map(|(_, event)| event).filter(is_status).collect();
    let pushed = state.seen.pushed.get(&log.head.id.to_string()).into_iter().flatten();
    let pushed: Vec<_> = pushed
        .filter_map(|body| StreamEvent::parse(body.as_str()).ok())
        .filter(is_status)
        .collect();
    let firsts = |events: &[StreamEvent]| -> Vec<_> {
        events
            .iter()
            .enumerate()
            .filter(|(at, event)| !events[..*at].contains(event))
            .map(|it| it.1.clone())
            .collect()
    };
    let (arrived, owed) = (firsts(&pushed), firsts(&owed));
    state.require(if given_up { owed.starts_with(&arrived) } else { owed == arrived }, || {
        format!("the webhook of {} got {arrived:?}", log.head.id)
    });
    state.count(if given_up { "webhook given up" } else { "webhook served" });
}

fn audit_readers(state: &mut world::State, logs: &BTreeMap<String, Log>) {
    for (reader, seq, event) in std::mem::take(&mut state.seen.told) {
        let id = match &event {
            StreamEvent::Task(task) => &task.id,
            StreamEvent::StatusUpdate(update) => &update.task_id,
            StreamEvent::ArtifactUpdate(update) => &update.task_id,
            StreamEvent::Message(_) => unreachable!("the answer is always a task"),
        };
        let Some(log) = logs.get(id) else {
            return state.require(false, || format!("{id} was accepted and lost"));
        };
        let owner = &log.head.owner;
        state.require(reader == format!("{}/{}", owner.tenant, owner.peer), || {
            format!("{reader} saw {id}")
        });
        let is_stored = match (&event, seq) {
            (StreamEvent::Task(snapshot), Some(seq)) => {
                let entries = log.entries.iter().take(seq as usize).cloned().collect();
                Log::new(log.head.clone(), log.write, entries).view_for_send(shown(log))
                    == *snapshot
            }
            (StreamEvent::Task(task), None) => {
                !task.status.state.is_terminal() || task.status == log.view(shown(log)).status
            }
            _ => updates(log, 0).any(|(at, stored)| Some(at) == seq && stored == event),
        };
        state.require(is_stored, || {
            format!("{reader} was told what the log of {id} does not say: {event:?}")
        });
    }
    for (id, seen) in std::mem::take(&mut state.seen.streams) {
        let Some((first, rest)) = seen.split_first() else { continue };
        let stored: Vec<_> = updates(&logs[&id], *first).map(|(seq, _)| seq).collect();
        state.require(stored.starts_with(rest), || {
            format!("a stream of {id} had {seen:?}, and the log {stored:?}")
        });
    }
}
