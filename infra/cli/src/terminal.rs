//! Everything that is printed. Peers and agents wrote some of it, so it is made harmless here.

use std::io::{IsTerminal, Write};

use anyhow::{Result, ensure};
use comfy_table::Table;
use domain::output::Chunk;
use domain::text::{acts, spelled_out};
use engine::control::Progress;
use serde::Serialize;

use crate::views::words;

/// Prints at once. A reader that has left, such as `head`, ends the program quietly.
pub(crate) fn print(text: &str) {
    let mut stdout = std::io::stdout().lock();
    if let Err(error) = stdout.write_all(spelled_out(text).as_bytes()).and_then(|()| stdout.flush())
    {
        std::process::exit(i32::from(error.kind() != std::io::ErrorKind::BrokenPipe));
    }
}

pub(crate) fn line(text: impl AsRef<str>) {
    print(&format!("{}\n", text.as_ref()));
}

/// A remark beside the result, on standard error.
pub(crate) fn note(text: impl AsRef<str>) {
    eprintln!("{}", spelled_out(text.as_ref()));
}

/// Says how to get the next page of a list, if there is one.
pub(crate) fn note_next_page(place: Option<String>) {
    if let Some(place) = place {
        note(format!("There are more. For the next page, add --before {place}"));
    }
}

/// Goes on only if a person types `word`. `what` says what the command does.
pub(crate) fn confirm(what: &str, word: &str) -> Result<()> {
    ensure!(std::io::stdin().is_terminal(), "this {what}; add --yes to go ahead");
    note(format!("This {what}. Type {word} to go ahead:"));
    let typed = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    ensure!(typed.trim() == word, "that was not `{word}`, so nothing was changed");
    Ok(())
}

pub(crate) struct TerminalProgress;

impl Progress for TerminalProgress {
    /// A counter that rewrites its own line, where a person is watching.
    fn step(&self, what: &str, done: usize, total: usize) {
        if total > 10 && std::io::stderr().is_terminal() {
            eprint!("\r{what}: {done} of {total}{}", if done == total { "\n" } else { "" });
        }
    }

    fn warn(&self, problem: &str) {
        note(problem);
    }
}

pub(crate) fn table<'a>(
    header: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
    if_empty: &str,
) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(Vec::from_iter(header));
    table.add_rows(
        rows.into_iter().map(|row| Vec::from_iter(row.into_iter().map(|cell| spelled_out(&cell)))),
    );
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    if table.is_empty() { if_empty.to_owned() } else { table.trim_fmt() }
}

/// An answer that is printed as it arrives.
#[derive(Default)]
pub(crate) struct Streamed {
    mid_line: bool,
    /// The id of the artifact that was printed last, and whether it ended in bare text.
    open: Option<(String, bool)>,
}

impl Streamed {
    /// Only text that continues text stays on its line. An artifact's name goes to standard error.
    pub(crate) fn write(&mut self, Chunk { artifact, append, .. }: &Chunk) {
        let open = self.open.take().filter(|(id, _)| *id == artifact.artifact_id);
        if let Some(name) = artifact.name.as_ref().filter(|_| open.is_none()) {
            self.interrupt(&format!("Output {name:?}:"));
        }
        let mut ends_in_text = *append && open.is_some_and(|it| it.1);
        for (index, part) in artifact.parts.iter().enumerate() {
            let is_text = part.as_bare_text().is_some();
            if !(index == 0 && ends_in_text && is_text) {
                self.end_line();
            }
            let text = words(std::slice::from_ref(part));
            print(&text);
            self.mid_line = if text.is_empty() { self.mid_line } else { !text.ends_with('\n') };
            ends_in_text = is_text;
        }
        self.open = Some((artifact.artifact_id.clone(), ends_in_text));
    }

    pub(crate) fn interrupt(&mut self, remark: &str) {
        self.end_line();
        note(remark);
    }

    pub(crate) fn end_line(&mut self) {
        if std::mem::take(&mut self.mid_line) {
            print("\n");
        }
    }
}

pub(crate) fn json(value: &impl Serialize) -> String {
    safe_json(&serde_json::to_string_pretty(value).expect("maps have string keys"))
}

/// JSON escapes only C0 controls. The others that act are escaped too, and stay valid JSON.
pub(crate) fn safe_json(json: &str) -> String {
    json.chars().fold(String::new(), |mut safe, c| {
        if acts(c) {
            safe.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")))
        } else {
            safe.push(c)
        }
        safe
    })
}

#[derive(Clone, Copy)]
pub(crate) struct OutputFormat {
    pub(crate) json: bool,
}

impl OutputFormat {
    /// Prints a command's result, as JSON or in words.
    pub(crate) fn show<T: Serialize>(self, value: &T, words: impl FnOnce(&T) -> String) {
        line(if self.json { json(value) } else { words(value) });
    }
}
