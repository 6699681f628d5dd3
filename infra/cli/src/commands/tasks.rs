use anyhow::{Result, ensure};
use domain::{Log, TaskId};
use engine::{Follower, Interest};
use protocol::{Json, State};

use crate::args::TasksCommand;
use crate::target::Target;
use crate::terminal::{self, OutputFormat, table};
use crate::views::{self, TaskDetail, TaskRow, TimelineEntry, words};

pub(crate) async fn run(target: &Target, command: TasksCommand, out: OutputFormat) -> Result<()> {
    match command {
        TasksCommand::List(filter) => {
            out.show(&views::tasks(&target.operator, filter).await?, |tasks| {
                let rows = tasks.iter().map(|task| {
                    let cells: [&dyn ToString; 6] = [
                        &task.id,
                        &task.state,
                        &views::sender(&task.peer, task.subject.as_ref()),
                        &task.agent,
                        &task.updated,
                        &task.context_id,
                    ];
                    cells.map(|cell| cell.to_string())
                });
                table(["TASK", "STATE", "PEER", "AGENT", "UPDATED", "CONTEXT"], rows, "No tasks.")
            })
        }
        TasksCommand::Show { id } => {
            let log = target.operator.task(id).await?;
            out.show(&TaskDetail::after(&log, 0), |detail| describe(&log, detail));
        }
        TasksCommand::Watch { id } => watch(target, id, out).await?,
        TasksCommand::Cancel { id } => out
            .show(&TaskRow::from(&target.operator.cancel(id).await?), |_| {
                format!("Canceled {id}.")
            }),
    }
    Ok(())
}

fn describe(log: &Log, TaskDetail { row, events, .. }: &TaskDetail) -> String {
    let peer = views::sender(&row.peer, row.subject.as_ref());
    let mut lines = vec![
        format!("Task     {}\nState    {}\nPeer     {}", row.id, row.state, peer),
        format!("Agent    {}\nContext  {}\n", row.agent, row.context_id),
    ];
    lines.extend(events.iter().filter(|entry| entry.append.is_none()).map(timeline_entry));
    lines.extend(
        log.artifacts().iter().map(|artifact| format!("\nOutput:\n{}", words(&artifact.parts))),
    );
    lines.join("\n")
}

/// Later lines are indented, so that a peer's text cannot pass for another entry.
fn timeline_entry(entry: &TimelineEntry) -> String {
    format!("{}  {:8}  {}", entry.at, entry.kind, entry.text.replace('\n', &format!("\n{:36}", "")))
}

/// Output goes to standard output and the timeline to standard error. JSON is one event a line.
async fn watch(target: &Target, id: TaskId, out: OutputFormat) -> Result<()> {
    let (engine, log) = (&target.operator.engine, target.operator.task_to_follow(id).await?);
    let mut follower = Follower::new(engine, log, Interest::EachEntry, engine.now());
    let (mut seen, mut text) = (0, terminal::Streamed::default());
    loop {
        for entry in TaskDetail::after(&follower.log, seen).events {
            match entry.append {
                _ if out.json => terminal::line(terminal::safe_json(Json::of(&entry).as_str())),
                Some(append) => text.write(&entry.text, append),
                None => text.interrupt(&timeline_entry(&entry)),
            }
        }
        let state = follower.log.head.state;
        if state.is_terminal() {
            ensure!(state == State::Completed, "the task is {}", state.name());
            return Ok(());
        }
        seen = follower.log.seq();
        follower.poll().await?;
    }
}
