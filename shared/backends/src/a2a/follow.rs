//! Following a downstream agent's reply to its end: by its stream while that lasts, then by polls.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_stream::try_stream;
use domain::output::Chunk;
use protocol::{Dialect, ErrorKind, Json, Message, Method, Role, StreamEvent};
use tokio::time::{Instant, sleep, timeout};

use super::client::{self, RpcReply};
use super::schedule::PollSchedule;
use super::translator::Translator;
use super::{CallStyle, Downstream, DownstreamTask};
use crate::http::Frames;
use crate::{RunEvent, RunEvents, events, reason};

/// How long a server gets to go on after a plain message, or after an error in its stream.
const GRACE: Duration = Duration::from_secs(10);

/// The task and the context that an event is about.
fn ids(event: &StreamEvent) -> (&str, &str) {
    match event {
        StreamEvent::Task(task) => (&task.id, &task.context_id),
        StreamEvent::StatusUpdate(update) => (&update.task_id, &update.context_id),
        StreamEvent::ArtifactUpdate(update) => (&update.task_id, &update.context_id),
        StreamEvent::Message(message) => ("", message.context_id.as_deref().unwrap_or_default()),
    }
}

/// What follows a plain message. `None` is the reply's end.
async fn after_message(
    rest: &mut Option<Frames>,
    is_first: bool,
) -> Result<Option<StreamEvent>, RunEvent> {
    let Some(frames) = rest else { return Ok(None) };
    match timeout(GRACE, frames.next()).await {
        // One message is a whole reply, even from a server that then leaves its stream open.
        Err(_) if is_first => Ok(None),
        Err(_) => Err(RunEvent::lost(reason::CUT)),
        Ok(frame) => match frame?.filter(|frame| frame.data != "[DONE]") {
            None if frames.was_cut() => Err(RunEvent::lost(reason::CUT)),
            None => Ok(None),
            Some(frame) => client::read(frame.data)?
                .map(Some)
                .map_err(|it| RunEvent::failed(reason::ERROR).because(it.cause)),
        },
    }
}

impl Downstream {
    /// Reads the reply to a send. Unless the agent names a task, its messages are the answer.
    /// `context` is the id that the session's next task would be sent with.
    pub(super) fn take_reply(
        self: Arc<Self>,
        reply: RpcReply,
        style: CallStyle,
        mut context: String,
        mut translator: Translator,
    ) -> RunEvents {
        events(try_stream! {
            let RpcReply { mut first, mut rest } = reply;
            loop {
                let theirs = ids(&first).1;
                if !theirs.is_empty() && theirs != context {
                    theirs.clone_into(&mut context);
                    yield RunEvent::Context(context.clone());
                }
                let StreamEvent::Message(message) = first else { break };
                translator.messages.add(&Message { role: Role::Agent, ..message });
                if translator.messages.is_too_large() {
                    Err(RunEvent::lost(reason::TOO_LARGE))?;
                }
                let ending = match after_message(&mut rest, translator.messages.count() <= 1).await {
                    Ok(Some(next)) => {
                        first = next;
                        continue;
                    }
                    Ok(None) => RunEvent::Done,
                    Err(failure) => failure,
                };
                yield RunEvent::Output(Chunk::answer(translator.messages.joined()));
                yield ending;
                return;
            }
            let ((id, theirs), CallStyle { dialect, streams }) = (ids(&first), style);
            let is_limited = self.client.is_limited.load(Relaxed);
            let run = DownstreamTask { id: id.to_owned(), context: theirs.to_owned(), dialect, streams, is_limited };
            yield RunEvent::Started(Json::of(&run).as_str().to_owned());
            for await event in self.follow(run, translator, Some(RpcReply { first, rest })) {
                yield event;
            }
        })
    }

    /// `None` if the agent will not say just now.
    pub(super) async fn get(&self, run: &DownstreamTask) -> Result<Option<StreamEvent>, RunEvent> {
        match self.client.call_retrying(Method::Get, run.dialect, &run.with_history(0)).await? {
            Err(refusal) if refusal.is(&[ErrorKind::TaskNotFound]) => {
                Err(RunEvent::failed(reason::FORGOTTEN).because(refusal.cause))
            }
            Err(refusal) if refusal.wants_another_style() => {
                Err(RunEvent::from(refusal).with_run_alive())
            }
            task => Ok(task.ok()),
        }
    }

    /// The agent's record of a task that `ending` completes, or else `ending` if it keeps none.
    async fn record(
        &self,
        run: &DownstreamTask,
        ending: StreamEvent,
    ) -> Result<StreamEvent, RunEvent> {
        let closing = match &ending {
            StreamEvent::StatusUpdate(update) => update.status.message.clone(),
            StreamEvent::Task(task) => task.status.message.clone(),
            _ => None,
        };
        let (mut schedule, since) = (PollSchedule::default(), Instant::now());
        loop {
            match self
                .client
                .call_retrying(Method::Get, run.dialect, &run.with_history(100_000))
                .await
            {
                Ok(Ok(StreamEvent::Task(mut task))) if task.status.state.is_terminal() => {
                    task.status.message = task.status.message.or(closing);
                    return Ok(StreamEvent::Task(task));
                }
                Ok(Err(refusal)) if refusal.is_internal() && since.elapsed() < GRACE => {}
                Ok(Err(refusal)) if refusal.is_internal() && closing.is_none() => {
                    return Err(refusal.into());
                }
                _ => return Ok(ending),
            }
            sleep(schedule.next(true)).await;
        }
    }

    /// A stream that does not open with the task, as none does in 0.3, would hide what was missed.
    async fn subscribe(&self, run: &DownstreamTask) -> Option<RpcReply> {
        if !run.streams || run.dialect == Dialect::V03 {
            return None;
        }
        let params = run.id_only();
        let reply = timeout(GRACE, self.client.call(Method::Subscribe, run.dialect, &params)).await;
        reply.ok()?.ok()?.ok().filter(|reply| matches!(reply.first, StreamEvent::Task(_)))
    }

    /// The events for one update.
    async fn translated(
        &self,
        run: &DownstreamTask,
        translator: &mut Translator,
        update: StreamEvent,
    ) -> Result<Vec<RunEvent>, RunEvent> {
        let update =
            if translator.needs_record(&update) { self.record(run, update).await? } else { update };
        let mut events = translator.translate(update);
        // Strands refuses every later message of a context whose interrupt is left unanswered, so
        // the next task gets another. An answer brings this one back.
        let is_interrupted = translator.open.as_ref().is_some_and(|it| !it.interrupts.is_empty());
        if is_interrupted && matches!(events.last(), Some(RunEvent::Paused(_))) {
            events.insert(0, RunEvent::Context(self.caller.task.to_string()));
        }
        Ok(events)
    }

    pub(super) fn follow(
        self: Arc<Self>,
        run: DownstreamTask,
        mut translator: Translator,
        mut reply: Option<RpcReply>,
    ) -> RunEvents {
        events(try_stream! {
            let (mut schedule, mut may_subscribe, mut must_wait) = (PollSchedule::default(), true, reply.is_some());
            // The error with which the stream ended, while the task has shown no life since.
            let mut broken = None;
            loop {
                let (mut next, rest) = reply.take().map(|it| (it.first, it.rest)).unzip();
                let mut rest = rest.flatten();
                while let Some(update) = next.take() {
                    for event in self.translated(&run, &mut translator, update).await? {
                        broken = None;
                        yield event;
                    }
                    match Frames::next_of(&mut rest).await?.map(|frame| client::read(frame.data)) {
                        Some(Ok(Ok(update))) => next = Some(update),
                        // The server made a task and then turned the message down.
                        Some(Ok(Err(refusal))) if refusal.is(&[ErrorKind::InvalidParams]) => {
                            Err(RunEvent::from(refusal).with_run_alive())?
                        }
                        // A server whose agent throws may leave the task working for good.
                        Some(Ok(Err(refusal))) if refusal.is_internal() && !refusal.asks_to_resubscribe() => {
                            (broken, may_subscribe) = (Some((refusal, Instant::now())), false);
                        }
                        _ => {}
                    }
                }
                if let Some((refusal, _)) = broken.take_if(|(_, since)| since.elapsed() > GRACE) {
                    Err(RunEvent::from(refusal).with_run_alive())?;
                }
                translator.has_gap = true;
                if std::mem::replace(&mut must_wait, true) {
                    sleep(schedule.next(self.client.is_limited.load(Relaxed))).await;
                }
                // One refusal may be chance, but each try counts against the agent's rate limit.
                reply = if may_subscribe { self.subscribe(&run).await } else { None };
                may_subscribe = reply.is_some();
                if reply.is_none() {
                    reply = self.get(&run).await?.map(|first| RpcReply { first, rest: None });
                }
            }
        })
    }
}
