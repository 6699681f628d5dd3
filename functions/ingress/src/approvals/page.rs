//! What an approver sees. `maud` escapes all that goes into it.
//!
//! Only [`request`] shows anything of the task, and no title does, since a link preview quotes that.

use domain::approval::{Approval, ApprovalState, Decider};
use domain::limits::REASON_CHARS;
use domain::text::{file_label, readable, spelled_out};
use engine::approvals::LinkedApproval;
use maud::{DOCTYPE, Html, html};
use protocol::{Content, Part};

/// The rest share one block, so that a page stays near the size of its request.
const MARKED_LINES: usize = 2000;

fn page(heading: &str, body: Html) -> Html {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Approval" }
                style { (Html::from_already_escaped(include_str!("page.css").to_owned())) }
            }
            body { main { h1 { (heading) } (body) } }
        }
    }
}

/// The whole request and the form. After a `problem` with the form, it has the `reason` as typed.
pub(super) fn request(linked: &LinkedApproval, reason: &str, problem: Option<&str>) -> Html {
    let LinkedApproval { approver, gateway, approval, log } = linked;
    let body = html! {
        @if let Some(problem) = problem {
            p.problem role="alert" { "Nothing was decided: " (problem) "." }
        }
        dl {
            dt { "Gateway" } dd { (gateway) }
            dt { "Agent" } dd { (log.head.agent) }
            dt { "For the peer" } dd { (log.head.owner.peer) }
            @if let Some(subject) = &log.head.origin.subject {
                dt { "Its user" } dd { bdi { (spelled_out(subject)) } }
            }
            dt { "Asked" } dd { (approval.asked_at.to_the_minute()) }
            dt { "Deadline" } dd { (approval.deadline.to_the_minute()) }
        }
        h2 { "The agent asks" }
        @for it in &approval.parts { (part(it)) }
        form method="post" {
            label for="reason" { "Reason (optional, kept in the audit)" }
            textarea #reason name="reason" rows="2" dir="auto" maxlength=(REASON_CHARS) { (reason) }
            p { "You decide as " strong { (approver) } ". Without a decision by the deadline, it is denied." }
            .buttons {
                button.deny name="decision" value="deny" { "Deny" }
                button.approve name="decision" value="approve" { "Approve" }
            }
        }
    };
    page("An agent needs approval", body)
}

/// Each line is a block with a hanging indent, so that one which wraps cannot pass for two.
fn text(text: &str) -> Html {
    let text = spelled_out(text);
    html! { pre { @for line in text.splitn(MARKED_LINES, '\n') { span dir="auto" { (line) "\n" } } } }
}

fn part(part: &Part) -> Html {
    let label = html! { bdi { (spelled_out(&file_label(part))) } };
    match &part.content {
        Content::Text(words) => text(words),
        Content::Data(data) => text(&data.indented()),
        Content::Url(url) => html! { p { (label) ", at this address:" } (text(url)) },
        Content::Raw(base64) => {
            let (bytes, name) = (part.bytes().unwrap_or_default(), part.filename.as_deref());
            html! {
                p {
                    (label) ", " (bytes.len()) " bytes. "
                    a download=(spelled_out(name.unwrap_or("file")))
                        href={ "data:application/octet-stream;base64," (base64) } { "Download" }
                }
                @if let Some(content) = readable(&bytes) { (text(content)) }
            }
        }
    }
}

pub(super) fn decided(linked: &LinkedApproval) -> Html {
    let is_approved = linked.approval.outcome == ApprovalState::Approved;
    let heading = if is_approved { "Approved" } else { "Denied" };
    page(
        heading,
        html! { p { "Your decision is recorded under the name " strong { (linked.approver) } "." } },
    )
}

/// For a decision that came second.
pub(super) fn too_late(linked: &LinkedApproval) -> Html {
    page("This changed nothing", html! { p { (why_it_is_over(linked)) } })
}

pub(super) fn over(linked: &LinkedApproval) -> Html {
    page("This request no longer waits", html! { p { (why_it_is_over(linked)) } })
}

fn why_it_is_over(LinkedApproval { approval, log, .. }: &LinkedApproval) -> String {
    let Approval { outcome, decided_by, decided_at, deadline, .. } = approval;
    let expired = || format!("It expired at {}, and so is denied.", deadline.to_the_minute());
    match (outcome, decided_by) {
        (ApprovalState::Lapsed, _) => {
            "The agent stopped waiting, or its task ended, before a decision reached it.".to_owned()
        }
        (ApprovalState::Waiting, _) if log.head.cancel_requested => {
            "Its task is being canceled. If the agent does not stop, this link works again."
                .to_owned()
        }
        (_, None | Some(Decider::Deadline)) => expired(),
        (outcome, Some(by)) => {
            let at = decided_at.unwrap_or_default().to_the_minute();
            format!("It was already {} by {by} at {at}.", outcome.name())
        }
    }
}

pub(super) fn wrong_link() -> Html {
    let advice = "Check that you have all of it. It may also have been withdrawn, or be for a task that is long over.";
    page("This link is not valid", html! { p { (advice) } })
}

pub(super) fn unavailable() -> Html {
    page(
        "The gateway is unavailable",
        html! { p { "Open the link again in a moment, to see where the request stands." } },
    )
}
