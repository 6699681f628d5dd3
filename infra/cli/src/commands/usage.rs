//! `usage`: tasks, run time and model tokens.

use anyhow::Result;

use crate::args::UsageColumn;
use crate::target::Target;
use crate::terminal::{self, OutputFormat, table};
use crate::views::{UsageQuery, UsageRow, explain_nothing};

const UNKNOWN: &str = "unknown";
/// Each column's heading in the table and in CSV, which has the names of the JSON.
const KEYS: [(UsageColumn, [&str; 2]); 3] = [
    (UsageColumn::Day, ["DAY", "day"]),
    (UsageColumn::Peer, ["PEER", "peer"]),
    (UsageColumn::Agent, ["AGENT", "agent"]),
];
const COUNTS: [[&str; 2]; 11] = [
    ["TASKS", "tasks"],
    ["COMPLETED", "completed"],
    ["FAILED", "failed"],
    ["CANCELED", "canceled"],
    ["REJECTED", "rejected"],
    ["RUN SECONDS", "runSeconds"],
    ["TOKENS IN", "inputTokens"],
    ["OUT", "outputTokens"],
    ["TOTAL", "totalTokens"],
    ["TASKS NOT IN TOTAL", "tasksWithUnknownTokens"],
    ["ESTIMATED", "estimatedTokens"],
];

pub(crate) async fn run(
    target: &Target,
    query: UsageQuery,
    by: &[UsageColumn],
    csv: bool,
    out: OutputFormat,
) -> Result<()> {
    let (peer, agent) = (query.peer.clone(), query.agent.clone());
    let rows = UsageRow::read(&target.operator, query, by).await?;
    if rows.is_empty() {
        explain_nothing(&target.operator, peer.as_ref(), agent.as_ref()).await?;
    }
    let keys = KEYS.iter().filter(|(column, _)| by.contains(column)).map(|(_, names)| names);
    let header = keys.chain(&COUNTS).map(|names| names[usize::from(csv)]);
    if csv {
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(header)?;
        rows.iter().try_for_each(|row| writer.write_record(cells(row)))?;
        terminal::print(&String::from_utf8(writer.into_inner()?)?);
    } else {
        out.show(&rows, |rows| table(header, rows.iter().map(cells), "Nothing was used."));
    }
    Ok(())
}

/// Each starts with a letter or a digit, as every name must, so a spreadsheet takes none for a formula.
fn cells(row: &UsageRow) -> Vec<String> {
    let keys = [
        row.day.map(String::from),
        row.peer.as_ref().map(ToString::to_string),
        row.agent.as_ref().map(ToString::to_string),
    ];
    let tasks = [row.tasks, row.completed, row.failed, row.canceled, row.rejected];
    let tokens = [row.input_tokens, row.output_tokens, row.total_tokens];
    keys.into_iter()
        .flatten()
        .chain(tasks.map(|count| count.to_string()))
        .chain([format!("{:.3}", row.run_seconds)])
        .chain(tokens.map(|count| count.map_or(UNKNOWN.to_owned(), |it| it.to_string())))
        .chain([row.tasks_with_unknown_tokens, row.estimated_tokens].map(|it| it.to_string()))
        .collect()
}
