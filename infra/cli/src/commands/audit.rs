//! `audit`: who did what.

use anyhow::Result;
use domain::audit::AuditRecord;
use domain::text::{cut, list};

use crate::target::Target;
use crate::terminal::{self, OutputFormat, table};
use crate::views::{AuditPage, AuditQuery, AuditRow, explain_nothing};

/// The table shows this much of a request, or of a list of names. `--json` has all.
const DETAIL_BYTES: usize = 400;
const NAMES_BYTES: usize = 40;

pub(crate) async fn run(target: &Target, query: AuditQuery, out: OutputFormat) -> Result<()> {
    let (peer, agent) = (query.peer.clone(), query.agent.clone());
    let AuditPage { records, next } = AuditPage::read(&target.operator, query).await?;
    if records.is_empty() {
        explain_nothing(&target.operator, peer.as_ref(), agent.as_ref()).await?;
    }
    out.show(&records, |records| {
        let header = ["TIME", "KIND", "ACTION", "BY", "PEER", "AGENT", "DETAILS"];
        table(header, records.iter().map(cells), "No records.")
    });
    terminal::note_next_page(next);
    Ok(())
}

fn cells(AuditRow { record, .. }: &AuditRow) -> [String; 7] {
    let AuditRecord { at, kind, action, by, peers, agents, unconfirmed, .. } = record;
    let action = if *unconfirmed { format!("{action} (unconfirmed)") } else { action.clone() };
    let [peers, agents] = [list(peers), list(agents)].map(|it| shortened(&it, NAMES_BYTES));
    [at.to_string(), kind.name().to_owned(), action, by.clone(), peers, agents, details(record)]
}

/// What others wrote is quoted, so that it cannot pass for another line.
fn details(AuditRecord { task_id, request, reason, changes, .. }: &AuditRecord) -> String {
    let quoted = |label, text: &Option<String>| {
        Some(format!(
            "{label} \"{}\"",
            shortened(text.as_ref()?, DETAIL_BYTES)
                .replace('\\', r"\\")
                .replace('"', "\\\"")
                .replace('\n', r"\n")
        ))
    };
    let changes = (!changes.is_empty()).then(|| shortened(&changes.join("\n"), DETAIL_BYTES));
    let lines = [
        task_id.map(|id| format!("task {id}")),
        quoted("request", request),
        quoted("reason", reason),
        changes,
    ];
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

fn shortened(text: &str, bytes: usize) -> String {
    if text.len() > bytes { format!("{}…", cut(text, bytes)) } else { text.to_owned() }
}
