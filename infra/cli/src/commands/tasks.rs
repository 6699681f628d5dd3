//! `tasks`: lists, shows, follows and cancels the tasks of all peers.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use domain::{Log, TaskId};
use engine::{Follower, Interest};
use protocol::{Json, State};

use crate::args::TasksCommand;
use crate::target::Target;
use crate::terminal::{self, OutputFormat, table};
use crate::views::{self, TaskDetail, TaskPage, TaskRow, TimelineEntry, words};

pub(crate) async fn run(target: &Target, command: TasksCommand, out: OutputFormat) -> Result<()> {
    match command {
        TasksCommand::List(query) => {
            let (peer, agent) = (query.peer.clone(), query.agent.clone());
            let TaskPage { tasks, next } = TaskPage::read(&target.operator, query).await?;
            if tasks.is_empty() {
                views::explain_nothing(&target.operator, peer.as_ref(), agent.as_ref()).await?;
            }
            out.show(&tasks, |tasks| {
                let header = ["TASK", "STATE", "PEER", "AGENT", "UPDATED", "CONTEXT"];
                table(header, tasks.iter().map(cells), "No tasks.")
            });
            terminal::note_next_page(next);
        }
        TasksCommand::Show { id, save } => {
            let log = target.operator.task(id).await?;
            out.show(&TaskDetail::after(&log, 0), |detail| describe(&log, detail));
            save.map(|folder| save_files(&log, &folder)).transpose()?;
        }
        TasksCommand::Watch { id } => watch(target, id, out).await?,
        TasksCommand::Cancel { id } => out
            .show(&TaskRow::from(&target.operator.cancel(id).await?), |_| {
                format!("Canceled {id}.")
            }),
    }
    Ok(())
}

fn cells(task: &TaskRow) -> [String; 6] {
    let peer = views::sender(&task.peer, task.subject.as_ref());
    let cells: [&dyn ToString; 6] =
        [&task.id, &task.state, &peer, &task.agent, &task.updated, &task.context_id];
    cells.map(|cell| cell.to_string())
}

fn describe(log: &Log, TaskDetail { row, events, tokens, .. }: &TaskDetail) -> String {
    let peer = views::sender(&row.peer, row.subject.as_ref());
    let tokens =
        tokens.map(|it| format!("Tokens   {} ({} in, {} out)\n", it.total, it.input, it.output));
    let mut lines = vec![
        format!("Task     {}\nState    {}\nPeer     {}", row.id, row.state, peer),
        format!(
            "Agent    {}\nContext  {}\n{}",
            row.agent,
            row.context_id,
            tokens.unwrap_or_default()
        ),
    ];
    lines.extend(events.iter().filter(|entry| entry.append.is_none()).map(timeline_entry));
    lines.extend(log.artifacts().iter().map(|artifact| {
        let name = artifact.name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
        format!("\nOutput{name}:\n{}", words(&artifact.parts))
    }));
    lines.join("\n")
}

/// A peer or an agent chose each name. So it is numbered, has only plain characters, and replaces
/// nothing.
fn save_files(log: &Log, folder: &Path) -> Result<()> {
    let artifacts = log.artifacts();
    let said = log.entries.iter().filter(|it| it.chunk().is_none()).flat_map(|it| it.event.parts());
    let parts = said.chain(artifacts.iter().flat_map(|it| &it.parts));
    let files: Vec<_> =
        parts.filter_map(|part| Some((part.filename.as_deref(), part.bytes()?))).collect();
    ensure!(!files.is_empty(), "the task has no inline files");
    std::fs::create_dir_all(folder)
        .with_context(|| format!("cannot create {}", folder.display()))?;
    for (number, (name, bytes)) in (1..).zip(files) {
        let name = name
            .unwrap_or("file")
            .replace(|c: char| !c.is_alphanumeric() && !".-".contains(c), "_");
        let path = folder.join(format!(
            "{number}-{}",
            &name[name.ceil_char_boundary(name.len().saturating_sub(200))..]
        ));
        let written = File::create_new(&path).and_then(|mut file| file.write_all(&bytes));
        written.with_context(|| format!("cannot write {}", path.display()))?;
        terminal::note(format!("Saved {}.", path.display()));
    }
    Ok(())
}

/// Later lines are indented, so that a peer's text cannot pass for another entry.
fn timeline_entry(entry: &TimelineEntry) -> String {
    let text = entry.text.as_deref().unwrap_or_default();
    format!("{}  {:8}  {}", entry.at, entry.kind, text.replace('\n', &format!("\n{:36}", "")))
}

/// Output goes to standard output and the timeline to standard error. JSON is one event a line.
async fn watch(target: &Target, id: TaskId, out: OutputFormat) -> Result<()> {
    let (engine, log) = (&target.operator.engine, target.operator.task_to_follow(id).await?);
    let mut follower = Follower::new(engine, log, Interest::EachEntry, engine.now());
    let (mut seen, mut text) = (0, terminal::Streamed::default());
    loop {
        for (seq, entry) in follower.log.after(seen) {
            let shown = || TimelineEntry::of(seq, entry);
            match entry.chunk() {
                _ if out.json => terminal::line(terminal::safe_json(Json::of(&shown()).as_str())),
                Some(chunk) => text.write(chunk),
                None => text.interrupt(&timeline_entry(&shown())),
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
