//! Backends that follow the script in their message, and webhooks. Both record what they are told.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use async_stream::stream;
use async_trait::async_trait;
use domain::abilities::Abilities;
use domain::approval::{Decision, Resolution};
use domain::config::BackendConfig;
use domain::output::Chunk;
use domain::run::{PauseRequest, PauseRequestKind, RunEvent};
use domain::usage::ModelTokens;
use domain::webhook::Reach;
use domain::{Cause, Failure, TaskId, Time};
use engine::ports::{
    Backend, Backends, Caller, Credentials, Resumption, RunEvents, Turn, WebhookClient,
};
use protocol::{Dialect, Json, Part, PushConfig};
use serde::{Deserialize, Serialize};

use crate::process::Process;
use crate::promises;
use crate::world::World;

/// A script of this name asks for approval even of an agent that otherwise asks questions.
pub(crate) const NEEDS_APPROVAL: &str = "needs-approval";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Script {
    pub(crate) name: String,
    pub(crate) words: usize,
    pub(crate) gap_ms: u64,
    pub(crate) pauses: usize,
    pub(crate) fails: bool,
    /// Added to its first word, so that the answer is stored in pieces.
    pub(crate) padding: usize,
}

impl Script {
    /// One word, after `gap_ms`.
    pub(crate) fn short(name: String, gap_ms: u64) -> Self {
        Self { name, words: 1, gap_ms, pauses: 0, fails: false, padding: 0 }
    }

    pub(crate) fn tokens(&self) -> ModelTokens {
        ModelTokens { input: 7, output: self.words as u64, total: 7 + self.words as u64 }
    }

    pub(crate) fn answer(&self, words: usize) -> String {
        let padding = "-".repeat(if words > 0 { self.padding } else { 0 });
        padding + &(0..words).map(|word| format!("{}:{word} ", self.name)).collect::<String>()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    Running,
    Waiting,
    Done,
    Failed,
    Stopped,
}

pub(crate) struct Run {
    pub(crate) task: TaskId,
    pub(crate) context: String,
    pub(crate) script: Script,
    pub(crate) stage: Stage,
    pub(crate) host: String,
    /// The invocation that started it.
    pub(crate) starter: u64,
    /// The backend left the gateway in the dark about it.
    pub(crate) was_cut: bool,
    pub(crate) began: Time,
    pub(crate) ended: Time,
    pub(crate) abilities: Abilities,
    words: usize,
    /// What each pause was told: a decision, `Some(None)` for a message, or nothing if it lapsed.
    pub(crate) answers: Vec<Option<Option<Decision>>>,
}

impl Run {
    pub(crate) fn is_alive(&self) -> bool {
        self.stage == Stage::Running
            || (self.stage == Stage::Waiting && self.abilities.run_survives_pause)
    }
}

fn with<T>(world: &World, run: usize, look: impl FnOnce(&mut Run) -> T) -> T {
    look(&mut world.state().runs[run])
}

/// The run's own life, which goes on whoever listens.
async fn perform(world: Arc<World>, id: usize) {
    let (script, lapses) =
        with(&world, id, |run| (run.script.clone(), run.abilities.run_survives_pause));
    let advance = |change: &dyn Fn(&mut Run)| {
        with(&world, id, |run| (run.stage == Stage::Running).then(|| change(run)).is_some())
    };
    for _ in 0..script.pauses {
        tokio::time::sleep(Duration::from_millis(script.gap_ms)).await;
        advance(&|run| {
            run.stage = Stage::Waiting;
            run.answers.push(None);
        });
        let patience = if lapses { 10 + world.pick(100) } else { 4000 };
        for _ in 0..patience {
            if with(&world, id, |run| run.stage != Stage::Waiting) {
                break;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        with(&world, id, |run| {
            run.stage = if run.stage == Stage::Waiting { Stage::Running } else { run.stage }
        });
    }
    for _ in 0..script.words {
        tokio::time::sleep(Duration::from_millis(script.gap_ms)).await;
        advance(&|run| run.words += 1);
    }
    let end = (if script.fails { Stage::Failed } else { Stage::Done }, world.now());
    advance(&|run| (run.stage, run.ended) = end);
}

fn halt(world: &World, run: usize) {
    with(world, run, |run| {
        run.stage = if matches!(run.stage, Stage::Running | Stage::Waiting) {
            Stage::Stopped
        } else {
            run.stage
        }
    });
}

/// Stops a run whose backend takes a closed connection as a cancel.
struct Connection(Arc<World>, usize);

impl Drop for Connection {
    fn drop(&mut self) {
        halt(&self.0, self.1);
    }
}

struct Scripted {
    process: Arc<Process>,
    abilities: Abilities,
    caller: Caller,
    host: String,
}

impl Scripted {
    fn outage(&self) -> Option<Failure> {
        let world = &self.process.world;
        let is_down = world.state().conditions.agent_outage.contains(&world.now());
        is_down.then(|| {
            Failure::from("It is down.").because(Cause { status: Some(503), ..Cause::default() })
        })
    }

    fn cut(&self, run: usize) -> RunEvent {
        with(&self.process.world, run, |run| run.was_cut = true);
        RunEvent::Lost("It was cut.".into())
    }

    /// Only the server that has a run may be told anything about it.
    fn reaches(&self, run: usize) {
        let state = &mut *self.process.world.state();
        let is_own = state.runs[run].host == self.host;
        state.require(is_own, || {
            format!("the run of {} was sought at {}", self.caller.task, self.host)
        });
    }

    /// `live` if this is the run's first listener, which alone is sent its words one by one.
    fn follow(self: Arc<Self>, id: usize, live: bool, mut open: Option<usize>) -> RunEvents {
        Box::pin(stream! {
            let (world, mut told) = (&self.process.world, 0);
            self.reaches(id);
            loop {
                let (stage, words, pauses, script) = with(world, id, |run| (run.stage, run.words, run.answers.len(), run.script.clone()));
                if live && words > told {
                    yield RunEvent::Output(Chunk::text(&script.answer(words)[script.answer(told).len()..]));
                    told = words;
                }
                if open.take_if(|open| stage != Stage::Waiting || *open != pauses).is_some() {
                    yield RunEvent::Lapsed;
                }
                match stage {
                    Stage::Waiting if open.replace(pauses).is_none() => {
                        let kind = if self.abilities.run_survives_pause || script.name == NEEDS_APPROVAL { PauseRequestKind::Approval } else { PauseRequestKind::Question };
                        yield RunEvent::Paused(PauseRequest { kind, parts: vec![Part::text("May I?")], handle: pauses.to_string() });
                    }
                    Stage::Done => {
                        yield RunEvent::Output(Chunk::answer(vec![Part::text(script.answer(words))]));
                        yield RunEvent::Used(script.tokens());
                        yield RunEvent::Done;
                    }
                    Stage::Failed => yield RunEvent::Failed("It failed.".into()),
                    Stage::Stopped => yield RunEvent::Stopped,
                    _ if self.process.strikes("backend cut", 0.002) => yield self.cut(id),
                    _ => tokio::time::sleep(Duration::from_millis(250)).await,
                }
            }
        })
    }
}

impl Backend for Scripted {
    fn start(self: Arc<Self>, turn: Turn) -> RunEvents {
        Box::pin(stream! {
            let (world, Caller { owner, task, context, .. }) = (self.process.world.clone(), &self.caller);
            if self.process.strikes("backend busy", 0.15) {
                yield RunEvent::Busy(None, Default::default());
                return;
            }
            if let Some(failure) = self.outage() {
                world.state().count("agent down");
                yield RunEvent::Failed(failure);
                return;
            }
            let run = Run {
                task: *task,
                context: format!("{owner}/{context}"),
                script: serde_json::from_str(&turn.prompt.text).unwrap_or(Script::short(task.to_string(), 1)),
                stage: Stage::Running,
                host: self.host.clone(),
                starter: self.process.id(),
                was_cut: false,
                began: world.now(),
                ended: Time(u64::MAX),
                abilities: self.abilities,
                words: 0,
                answers: Vec::new(),
            };
            let id = promises::watch_start(&world, run, &turn, owner);
            tokio::spawn(perform(world.clone(), id));
            let _connection = (!self.abilities.rejoins).then(|| Connection(world.clone(), id));
            world.pause(100).await;
            if self.process.strikes("start's reply lost", 0.03) {
                yield self.cut(id);
            } else if self.abilities.rejoins {
                yield RunEvent::Started(id.to_string());
            }
            for await event in self.follow(id, true, None) {
                yield event;
            }
        })
    }

    fn rejoin(self: Arc<Self>, run: String, pause: Option<String>) -> RunEvents {
        self.process.world.state().count("run rejoined");
        self.follow(run.parse().unwrap(), false, pause.map(|handle| handle.parse().unwrap()))
    }

    fn resume(self: Arc<Self>, resumption: Resumption) -> RunEvents {
        let decision = resumption
            .resolution()
            .map(|it| if it == Resolution::Approved { Decision::Approve } else { Decision::Deny });
        let Resumption { run, handle, .. } = resumption;
        Box::pin(stream! {
            let (world, id, pause): (_, usize, usize) = (self.process.world.clone(), run.parse().unwrap(), handle.parse().unwrap());
            if self.process.strikes("backend busy", 0.1) {
                yield RunEvent::Busy(None, Default::default());
                return;
            }
            let (again, taken) = with(&world, id, |run| {
                let (again, taken) = (run.answers[pause - 1].is_some(), run.stage == Stage::Waiting && run.answers.len() == pause);
                if taken {
                    (run.answers[pause - 1], run.stage) = (Some(decision), Stage::Running);
                }
                (again, taken)
            });
            world.state().require(!again, || format!("pause {pause} of {} was answered twice", self.caller.task));
            world.pause(100).await;
            yield if taken { RunEvent::Started(run) } else { RunEvent::Lapsed };
            for await event in self.follow(id, false, None) {
                yield event;
            }
        })
    }

    fn stop(self: Arc<Self>, run: Option<String>) -> RunEvents {
        Box::pin(stream! {
            self.process.world.state().count("stop sent");
            self.process.world.pause(1500).await;
            let of_task = self.process.world.state().runs.iter().position(|run| run.task == self.caller.task);
            let Some(id) = run.and_then(|id| id.parse().ok()).or(of_task) else {
                yield RunEvent::Stopped;
                return;
            };
            halt(&self.process.world, id);
            for await event in self.follow(id, false, None) {
                yield event;
            }
        })
    }

    fn probe(&self) -> futures_util::future::BoxFuture<'_, Result<(), Failure>> {
        let passes = self.process.world.state().conditions.proxy_passes_probes;
        Box::pin(ready(self.outage().filter(|_| !passes).map_or(Ok(()), Err)))
    }
}

/// What one worker reaches besides the store.
pub(crate) struct Network(pub(crate) Arc<Process>);

impl Backends for Network {
    fn open(
        &self,
        config: &BackendConfig,
        credentials: &Credentials,
        caller: Caller,
    ) -> Arc<dyn Backend> {
        let host = config.url().and_then(|url| url.host_str()).unwrap().to_owned();
        let is_own =
            credentials.key.iter().all(|key| key.reveal().starts_with(&format!("{host}/")));
        self.0.world.state().require(is_own, || format!("{host} was sent another server's key"));
        Arc::new(Scripted { process: self.0.clone(), abilities: config.abilities(), caller, host })
    }
}

#[async_trait]
impl WebhookClient for Network {
    async fn post(&self, to: &PushConfig, _: Dialect, _: Reach, body: Json) -> Result<(), String> {
        if to.url.ends_with("/dead") || self.0.strikes("webhook down", 0.15) {
            return Err("down".to_owned());
        }
        self.0.world.state().seen.pushed.entry(to.task_id.clone()).or_default().push(body);
        self.0.world.pause(200).await;
        if self.0.strikes("webhook's reply lost", 0.05) {
            Err("no answer".to_owned())
        } else {
            Ok(())
        }
    }
}
