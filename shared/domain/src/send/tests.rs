use protocol::Part;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{at, new_log, peer, received};
use crate::run::{PauseRequest, PauseRequestKind};
use crate::{Ending, PausePolicy};

fn config() -> TenantConfig {
    let agents = ["a", "other"].map(|id| (id.parse().unwrap(), Agent::default()));
    TenantConfig { agents: agents.into(), ..TenantConfig::default() }
}

/// The message `m` that says "hi", with `fields` over it.
fn incoming(fields: Value) -> Result<Incoming, Error> {
    let mut message = json!({ "messageId": "m", "role": "ROLE_USER", "parts": [{ "text": "hi" }] });
    message.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    Incoming::check(SendMessage::decode(&json!({ "message": message }).to_string())?)
}

fn new_task(fields: Value, agent: Option<&str>, hops: u8) -> Result<NewTask, Error> {
    let scope = Scope { agent: agent.map(|id| id.parse().unwrap()), ..Scope::default() };
    let owner = &peer().owner(&scope.tenant);
    let sender = Sender { peer: &peer(), owner, scope: &scope, config: &config() };
    let origin = Origin { hops, ..Origin::default() };
    Ok(incoming(fields)?.new_task(TaskId::generated(1), sender, origin, None, || 1)?.0)
}

fn paused(policy: PausePolicy) -> Log {
    let (kind, abilities) = (PauseRequestKind::Either, Agent::default().backend.abilities());
    let request = PauseRequest { kind, parts: vec![Part::text("Which?")], handle: String::new() };
    new_log().with(0, |draft| draft.pause(&request, policy, abilities))
}

#[test]
fn a_message_starts_a_task_or_is_rejected_or_refused() {
    let says = |text: &str| json!({ "parts": [{ "text": text }] });
    for (fields, agent, hops, expected) in [
        (json!({}), None, 0, "runs on a"),
        (json!({}), Some("a"), 7, "runs on a"),
        (json!({}), None, 8, "rejected: The message has passed 8 gateways"),
        (says(" /new"), None, 0, "rejected: A2A peers cannot execute slash commands"),
        (json!({}), Some("other"), 0, "No such agent is open to this peer"),
        (json!({}), Some("missing"), 0, "No such agent is open to this peer"),
        (says(" "), None, 0, "Invalid message.parts: at least one part needs"),
        (json!({ "parts": [] }), None, 0, "Invalid message.parts: send 1 to 1000"),
        (json!({ "messageId": "m".repeat(257) }), None, 0, "Invalid message.messageId"),
        (json!({ "contextId": "a/b" }), None, 0, "Invalid message.contextId"),
    ] {
        let got = match new_task(fields, agent, hops) {
            Ok(NewTask { rejection: Some(why), .. }) => format!("rejected: {why}"),
            Ok(NewTask { agent, .. }) => format!("runs on {agent}"),
            Err(error) => error.message,
        };
        assert!(got.starts_with(expected), "{got}");
    }
}

#[test]
fn only_the_same_message_has_the_same_fingerprint() {
    let of = |fields| new_task(fields, None, 0).unwrap().fingerprint;
    let first = of(json!({}));
    assert!(first.is_some());
    assert_eq!(of(json!({ "metadata": { "try": 2 } })), first);
    for change in [
        json!({ "messageId": "n" }),
        json!({ "contextId": "c" }),
        json!({ "parts": [{ "text": "ho" }] }),
    ] {
        assert_ne!(of(change), first);
    }
    assert_eq!(of(json!({ "messageId": "" })), None);
}

#[test]
fn a_message_to_a_task_answers_or_decides_only_what_waits_for_this_peer() {
    let approval = |peer_decides| {
        paused(PausePolicy::Approval { timeout: Duration::from_secs(60), peer_decides })
    };
    let asking = || paused(PausePolicy::Question);
    let answered = || asking().with(0, |draft| draft.answer(received("hi")));
    let ended = new_log().with(0, |draft| draft.finish(Ending::Canceled));
    let verdict = || json!({ "parts": [{ "data": { "approvalId": "x", "decision": "approve" } }] });
    let (ann, mut approver, mut moved) = (peer(), peer(), peer());
    approver.settings.may_approve.insert("a".parse().unwrap());
    moved.settings.agent = "other".parse().ok();
    for (log, peer, fields, now, expected) in [
        (asking(), &ann, json!({}), 1, "answers"),
        (asking(), &ann, json!({ "contextId": "d" }), 1, "Invalid message.contextId"),
        (asking(), &ann, json!({ "parts": [{ "text": "/new" }] }), 1, "Invalid message.parts: A2A"),
        (asking(), &moved, json!({}), 1, "No such agent"),
        (answered(), &ann, json!({}), 3599, "is a resend"),
        (answered(), &ann, json!({}), 3600, "Not possible: the task is not waiting"),
        (new_log(), &ann, json!({}), 1, "Not possible: the task is not waiting"),
        (ended, &ann, json!({}), 1, "Not possible: the task has already ended"),
        (approval(true), &approver, verdict(), 1, "decides"),
        (approval(true), &approver, json!({}), 1, "Invalid message.parts: this task waits for"),
        (approval(true), &ann, verdict(), 1, "This peer may no longer approve"),
        (approval(false), &approver, verdict(), 1, "Not possible: the task is not waiting"),
    ] {
        let sender =
            Sender { peer, owner: &log.head.owner, scope: &Scope::default(), config: &config() };
        let got = match incoming(fields).unwrap().follow_up(sender, &log, at(now), || 1) {
            Ok(Some(FollowUp::Answer(..))) => "answers".to_owned(),
            Ok(Some(FollowUp::Decide(..))) => "decides".to_owned(),
            Ok(None) => "is a resend".to_owned(),
            Err(error) => error.message,
        };
        assert!(got.starts_with(expected), "{got}, not {expected}");
    }
}

#[test]
fn an_answer_to_one_question_does_not_land_on_the_next() {
    let log = paused(PausePolicy::Question);
    let asked = log.head.status_seq;
    let apply = |asked| FollowUp::Answer(received("Yes"), asked).apply(&mut Draft::of(&log, at(1)));
    assert_eq!((apply(asked), apply(asked.map(|seq| seq - 1))), (Ok(()), Err(Refusal::NotWaiting)));
}
