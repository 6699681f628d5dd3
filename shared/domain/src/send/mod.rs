//! What a peer's message does: it starts a task, or it continues one that waits.

use std::time::Duration;

use protocol::{Error, ErrorKind, Json, Message, Metadata, Role, SendMessage, State};

use crate::abilities::Abilities;
use crate::approval::{Decider, Verdict};
use crate::config::{Agent, Peer, TenantConfig};
use crate::limits::{ID_BYTES, LOG_BYTES, MAX_HOPS, MESSAGE_PARTS, OUTPUT_BYTES};
use crate::prompt::{Prompt, SLASH_REFUSAL, placeholder};
use crate::webhook::Registration;
use crate::{
    AgentId, ContextId, Draft, Log, LogEvent, NewTask, Origin, Owner, Received, Refusal, Scope,
    Seq, TaskId, Time, digest,
};

/// The key in a request's or a message's metadata that chooses a skill, and so its agent.
pub const SKILL_KEY: &str = "skillId";

/// Who sends a message, and to where.
#[derive(Clone, Copy)]
pub struct Sender<'a> {
    pub peer: &'a Peer,
    pub owner: &'a Owner,
    pub scope: &'a Scope,
    pub config: &'a TenantConfig,
}

/// A message that has passed the checks that need no task and no agent.
pub struct Incoming {
    message: Message,
    context: Option<ContextId>,
    skill: Option<String>,
    request_metadata: Metadata,
}

/// What a message with a `taskId` does to that task.
#[derive(Debug)]
pub enum FollowUp {
    /// Answers the question that was asked in this entry, and no later one.
    Answer(Received, Option<Seq>),
    Decide(Verdict, Decider, Message),
}

impl Incoming {
    /// Checks its sizes and its context id.
    pub fn check(send: SendMessage) -> Result<Self, Error> {
        let SendMessage { mut message, metadata, unreadable_parts, .. } = send;
        if message.parts.is_empty() || message.parts.len() + unreadable_parts.len() > MESSAGE_PARTS
        {
            let problem = format_args!("send 1 to {MESSAGE_PARTS} parts");
            return Err(Error::invalid("message.parts", problem));
        }
        message.parts.extend(unreadable_parts.into_iter().map(placeholder));
        if message.message_id.len() > ID_BYTES {
            let problem = format_args!("longer than {ID_BYTES} bytes");
            return Err(Error::invalid("message.messageId", problem));
        }
        let context = message.context_id.as_deref().map(str::parse).transpose();
        let context = context.map_err(|rule| Error::invalid("message.contextId", rule))?;
        let skill = match (skill_in(&message.metadata)?, skill_in(&metadata)?) {
            (Some(one), Some(other)) if one != other => {
                let problem = "the request and its message name different skills";
                return Err(Error::invalid("metadata.skillId", problem));
            }
            (one, other) => one.or(other),
        };
        Ok(Self { message, context, skill, request_metadata: metadata })
    }

    /// Whether `error` could come from a copy of the peer's routes that an apply has outdated.
    pub fn found_no_route(error: &Error) -> bool {
        *error == no_such_agent() || *error == no_such_skill()
    }

    /// The agent that the path, the skill or else the peer's binding chooses.
    fn agent<'a>(
        &self,
        Sender { peer, scope, config, .. }: Sender<'a>,
        context: &ContextId,
    ) -> Result<(&'a AgentId, &'a Agent), Error> {
        let open = |named| config.agents.get_key_value(peer.route(context, named)?);
        let Some(skill) = &self.skill else {
            return open(scope.agent.as_ref()).ok_or_else(no_such_agent);
        };
        let is_in_scope = |id: &&AgentId| scope.agent.as_ref().is_none_or(|one| one == *id);
        let chosen = config.agent_with_skill(skill).filter(is_in_scope);
        chosen.and_then(|id| open(Some(id))).ok_or_else(no_such_skill)
    }

    /// The task that the message continues. Without one, it starts a task.
    pub fn task_id(&self) -> Option<&str> {
        self.message.task_id.as_deref()
    }

    /// The task that the message starts, and its agent. `origin` has what the request says of
    /// itself, and `random` supplies any other id.
    pub fn new_task<'a>(
        &self,
        id: TaskId,
        sender: Sender<'a>,
        origin: Origin,
        webhook: Option<Registration>,
        random: impl Fn() -> u128,
    ) -> Result<(NewTask, &'a Agent), Error> {
        let context = self.context.clone().unwrap_or_else(|| ContextId::opened_by(id));
        let ((agent_id, agent), config) = (self.agent(sender, &context)?, sender.config);
        let abilities = agent.backend.abilities();
        let prompt = Prompt::new(&self.message, abilities.files);
        prompt.check()?;
        let rejection = if prompt.is_slash_command() {
            Some(SLASH_REFUSAL.to_owned())
        } else {
            let is_loop = origin.hops >= MAX_HOPS;
            is_loop.then(|| {
                format!("The message has passed {MAX_HOPS} gateways, which looks like a loop.")
            })
        };
        let received = self.received(&prompt, abilities, random);
        if received.size() > LOG_BYTES - OUTPUT_BYTES {
            let why = "The message has too many extensions, references or metadata keys to store";
            return Err(ErrorKind::TooLarge.because(why));
        }
        let new = NewTask {
            id,
            owner: sender.owner.clone(),
            context,
            agent: agent_id.clone(),
            origin: Origin {
                revision: config.revision,
                keeps_history: abilities.needs_history && agent.history_turns > 0,
                opens_context: self.context.is_none(),
                ..origin
            },
            rejection,
            fingerprint: self.fingerprint(agent_id).filter(|_| config.dedupe_window_ms > 0),
            webhook: webhook.map(|webhook| webhook.for_task(id)),
            received,
        };
        Ok((new, agent))
    }

    /// What the message does to the task that it names, which is nothing if that has it already.
    pub fn follow_up(
        &self,
        sender: Sender<'_>,
        log: &Log,
        now: Time,
        random: impl Fn() -> u128,
    ) -> Result<Option<FollowUp>, Error> {
        let (head, Sender { peer, config, .. }) = (&log.head, sender);
        let not_possible = |why: &str| Err(ErrorKind::UnsupportedOperation.because(why));
        if self.context.as_ref().is_some_and(|context| *context != head.context) {
            return Err(Error::invalid("message.contextId", "the task belongs to another context"));
        }
        if self.is_in(log, config, now) {
            return Ok(None);
        }
        if self.skill.as_ref().is_some_and(|it| config.agent_with_skill(it) != Some(&head.agent)) {
            return Err(Error::invalid("metadata.skillId", "the task's agent has no such skill"));
        }
        if head.state.is_terminal() {
            return not_possible(
                "Not possible: the task has already ended; to go on in its context, leave out taskId",
            );
        }
        if head.state != State::InputRequired {
            return Err(Refusal::NotWaiting.into());
        }
        if head.pending_approval().is_some() && !peer.settings.may_approve.contains(&head.agent) {
            return not_possible("This peer may no longer approve; the operator decides");
        }
        let verdict = head.pending_approval().map(|_| Verdict::of(&self.message)).transpose()?;
        peer.route(&head.context, Some(&head.agent)).ok_or_else(no_such_agent)?;
        let Some(agent) = config.agent_of(head) else {
            return not_possible(
                "Not possible: the task's agent has been replaced; start a new task",
            );
        };
        let abilities = agent.backend.abilities();
        let prompt = Prompt::new(&self.message, abilities.files);
        prompt.check()?;
        if verdict.is_none() && prompt.is_slash_command() {
            return Err(Error::invalid("message.parts", SLASH_REFUSAL));
        }
        let received = self.received(&prompt, abilities, random);
        if log.size() + received.size() > LOG_BYTES {
            let advice = "The task has grown too large to continue; start a new one";
            return Err(ErrorKind::TooLarge.because(advice));
        }
        Ok(Some(match verdict {
            Some(verdict) => {
                FollowUp::Decide(verdict, Decider::Peer(peer.name.clone()), received.message)
            }
            None => FollowUp::Answer(received, head.status_seq),
        }))
    }

    /// See [`follow_up_fingerprint`].
    pub fn follow_up_fingerprint(&self) -> String {
        follow_up_fingerprint(&self.message)
    }

    /// Whether this very message is among the entries that were read, and recent enough to be resent.
    pub fn is_in(&self, log: &Log, config: &TenantConfig, now: Time) -> bool {
        let window = Duration::from_millis(config.dedupe_window_ms);
        let is_same = |earlier: &Message| {
            earlier.message_id == self.message.message_id && earlier.parts == self.message.parts
        };
        // The first message had no task id, so it is never the same as one that has.
        log.entries.iter().skip(1).any(|entry| {
            matches!(&entry.event, LogEvent::Message(earlier) if is_same(earlier))
                && now < entry.at + window
        })
    }

    fn fingerprint(&self, agent: &AgentId) -> Option<String> {
        let Message { message_id, context_id, parts, .. } = &self.message;
        let same = (agent, message_id, context_id, parts);
        (!message_id.is_empty()).then(|| digest(Json::of(&same).as_str())[..32].to_owned())
    }

    /// The head has the ids, and whatever a peer sends is the user's side of the conversation.
    fn received(
        &self,
        prompt: &Prompt,
        abilities: Abilities,
        random: impl Fn() -> u128,
    ) -> Received {
        let mut message = self.message.clone();
        if message.message_id.is_empty() {
            message.message_id = TaskId::generated(random()).to_string();
        }
        Received {
            message: Message { task_id: None, context_id: None, role: Role::User, ..message },
            request_metadata: if abilities.takes_metadata {
                self.request_metadata.clone()
            } else {
                Metadata::new()
            },
            notes: prompt.notes(),
        }
    }
}

impl FollowUp {
    /// Refuses if the task no longer waits for this.
    pub fn apply(&self, draft: &mut Draft) -> Result<(), Refusal> {
        match self {
            Self::Answer(_, asked) if draft.head.status_seq != *asked => Err(Refusal::NotWaiting),
            Self::Answer(received, _) => draft.answer(received.clone()),
            Self::Decide(verdict, by, message) => {
                draft.decide_by_message(verdict, by.clone(), message.clone())
            }
        }
    }
}

/// Equal for resends of a message to a task, so that one is found without reading all the others.
pub fn follow_up_fingerprint(message: &Message) -> String {
    digest(Json::of(&(&message.message_id, &message.parts)).as_str())[..32].to_owned()
}

/// An agent that the peer may not reach looks like one that does not exist.
pub fn no_such_agent() -> Error {
    ErrorKind::NoSuchPath.because("No such agent is open to this peer")
}

/// The same for a skill.
fn no_such_skill() -> Error {
    Error::invalid("metadata.skillId", "no such skill is open to this peer here; see its card")
}

fn skill_in(metadata: &Metadata) -> Result<Option<String>, Error> {
    let Some(skill) = metadata.get(SKILL_KEY) else { return Ok(None) };
    skill.parse().ok_or_else(|| Error::invalid("metadata.skillId", "expected a skill's id"))
}

#[cfg(test)]
mod tests;
