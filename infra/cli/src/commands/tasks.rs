use anyhow::{Result, ensure};
use domain::{Log, TaskId};
use protocol::{Json, State};
use store::Follower;

use crate::args::TasksCommand;
use crate::target::Target;
use crate::terminal::{self, Output, table};
use crate::views::{Moment, TaskDetail, words};

pub(crate) async fn run(target: &Target, command: TasksCommand, out: Output) -> Result<()> {
    match command {
        TasksCommand::List(filter) => out.show(&target.tasks(&filter).await?, |tasks| {
            let rows = tasks.iter().map(|task| {
                let cells: [&dyn ToString; 6] = [
                    &task.id,
                    &task.state,
                    &task.peer,
                    &task.agent,
                    &task.updated,
                    &task.context_id,
                ];
                cells.map(|cell| cell.to_string())
            });
            table(["TASK", "STATE", "PEER", "AGENT", "UPDATED", "CONTEXT"], rows, "No tasks.")
        }),
        TasksCommand::Show { id } => {
            let log = target.task(id).await?;
            out.show(&TaskDetail::after(&log, 0), |detail| describe(&log, detail));
        }
        TasksCommand::Watch { id } => watch(target, id, out).await?,
        TasksCommand::Cancel { id } => {
            out.show(&target.cancel(id).await?, |_| format!("Canceled {id}."))
        }
    }
    Ok(())
}

fn describe(log: &Log, TaskDetail { row, events, .. }: &TaskDetail) -> String {
    let mut lines = vec![
        format!("Task     {}\nState    {}\nPeer     {}", row.id, row.state, row.peer),
        format!("Agent    {}\nContext  {}\n", row.agent, row.context_id),
    ];
    lines.extend(events.iter().filter(|moment| moment.append.is_none()).map(timeline_entry));
    lines.extend(
        log.artifacts().iter().map(|artifact| format!("\nOutput:\n{}", words(&artifact.parts))),
    );
    lines.join("\n")
}

/// Later lines are indented, so that a peer's text cannot pass for another entry.
fn timeline_entry(moment: &Moment) -> String {
    format!(
        "{}  {:8}  {}",
        moment.at,
        moment.kind,
        moment.text.replace('\n', &format!("\n{:36}", ""))
    )
}

/// Output goes to standard output and the timeline to standard error. JSON is one event a line.
async fn watch(target: &Target, id: TaskId, out: Output) -> Result<()> {
    let mut follower = Follower::new(target.task(id).await?, true, target.store.now());
    let (mut seen, mut text) = (0, terminal::Streamed::default());
    loop {
        for moment in TaskDetail::after(&follower.log, seen).events {
            match moment.append {
                _ if out.json => terminal::line(terminal::safe_json(Json::of(&moment).as_str())),
                Some(append) => text.write(&moment.text, append),
                None => text.interrupt(&timeline_entry(&moment)),
            }
        }
        let state = follower.log.task.state;
        if state.is_terminal() {
            ensure!(state == State::Completed, "the task is {}", state.name());
            return Ok(());
        }
        seen = follower.log.seq();
        follower.poll(&target.store).await?;
    }
}
