//! Reads a thread's state as it arrives. A long thread, or one with images, does not fit in memory.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};

use domain::Cause;
use futures_util::TryStreamExt;
use protocol::Json;
use reqwest::Response;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::interrupt::Interrupt;
use super::messages::Messages;
use crate::http::{self, REPLY_BYTES};
use crate::{RunEvent, cause, reason};

#[derive(Default)]
pub(super) struct Snapshot {
    /// The nodes that have yet to run.
    pub(super) next: Vec<IgnoredAny>,
    interrupts: Option<Vec<Interrupt>>,
    /// LangGraph.js has them only here.
    interrupts_of_tasks: Vec<Interrupt>,
    /// The last run failed because the conversation was too long for its model.
    pub(super) has_overflowed: bool,
    pub(super) messages: Messages,
    /// The value of the state key that was asked for.
    pub(super) output: Option<Json>,
}

impl Snapshot {
    pub(super) fn take_interrupts(&mut self) -> Vec<Interrupt> {
        self.interrupts.take().unwrap_or(std::mem::take(&mut self.interrupts_of_tasks))
    }
}

/// From a reply to `state`, or to `history` with one entry. `None` if the connection broke.
pub(super) async fn read(
    response: Response,
    output_key: &str,
) -> Result<Option<Snapshot>, RunEvent> {
    let body = SyncIoBridge::new(StreamReader::new(Box::pin(
        response.bytes_stream().map_err(io::Error::other),
    )));
    let output_key = output_key.to_owned();
    let parse = move || {
        let (room, mut snapshot) = (Cell::new(usize::MAX), Snapshot::default());
        let reader = Bounded { inner: BufReader::new(body), room: &room };
        let seed = StateReader {
            level: Level::Snapshot,
            snapshot: &mut snapshot,
            output_key: &output_key,
            room: &room,
        };
        match seed.deserialize(&mut serde_json::Deserializer::from_reader(reader)) {
            Ok(()) => Ok(Some(snapshot)),
            Err(_) if room.get() == 0 => Err(RunEvent::failed(reason::TOO_LARGE)),
            Err(error) if error.is_io() => Ok(None),
            Err(error) => Err(RunEvent::failed(reason::UNREADABLE)
                .because(Cause::saying(format!("the thread's state: {error}")))),
        }
    };
    tokio::task::spawn_blocking(parse).await.unwrap_or(Ok(None))
}

/// Fails once `room` is used up.
struct Bounded<'a, R> {
    inner: R,
    room: &'a Cell<usize>,
}

impl<R: Read> Read for Bounded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.inner.read(buffer)?;
        self.room.set(self.room.get().saturating_sub(read));
        if self.room.get() == 0 { Err(io::ErrorKind::OutOfMemory.into()) } else { Ok(read) }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Level {
    Snapshot,
    Values,
    Messages,
    Task,
}

struct StateReader<'a> {
    level: Level,
    snapshot: &'a mut Snapshot,
    output_key: &'a str,
    room: &'a Cell<usize>,
}

impl StateReader<'_> {
    fn at(&mut self, level: Level) -> StateReader<'_> {
        StateReader { level, snapshot: self.snapshot, output_key: self.output_key, room: self.room }
    }

    /// What is kept in memory is bounded, and what is skipped is not.
    fn keep<T, E>(&self, read: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        self.room.set(REPLY_BYTES);
        read().inspect(|_| self.room.set(usize::MAX))
    }
}

impl<'de> DeserializeSeed<'de> for StateReader<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for StateReader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a graph's state")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    /// A workflow of the functional API has no state but the value that it returns.
    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.snapshot.output = Some(Json::of(&text));
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        if let level @ (Level::Snapshot | Level::Task) = self.level {
            while items.next_element_seed(self.at(level))?.is_some() {}
            return Ok(());
        }
        // Without the usual reducer, a message is whatever the graph put in the list.
        while let Some(raw) = self.keep(|| items.next_element::<Box<RawValue>>())? {
            let message = match http::parse(raw.get()).unwrap_or_default() {
                Value::Array(pair) => {
                    serde_json::json!({ "role": pair.first(), "content": pair.get(1) })
                }
                other => other,
            };
            self.snapshot
                .messages
                .push(serde_json::from_value(message).unwrap_or_default(), raw.get().len());
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
        while let Some(key) = self.keep(|| fields.next_key::<String>())? {
            match (self.level, key.as_str()) {
                (Level::Snapshot, "values") => fields.next_value_seed(self.at(Level::Values))?,
                (Level::Snapshot, "next") => {
                    self.snapshot.next = fields.next_value::<Option<_>>()?.unwrap_or_default()
                }
                (Level::Snapshot, "interrupts") => {
                    self.snapshot.interrupts = self.keep(|| fields.next_value())?
                }
                (Level::Snapshot, "tasks") => fields.next_value_seed(self.at(Level::Task))?,
                (Level::Task, "interrupts") => {
                    let interrupts: Json = self.keep(|| fields.next_value())?;
                    self.snapshot
                        .interrupts_of_tasks
                        .extend(interrupts.parse::<Vec<_>>().into_iter().flatten());
                }
                (Level::Task, "error") => {
                    let error: Json = self.keep(|| fields.next_value())?;
                    self.snapshot.has_overflowed |=
                        cause::is_context_overflow(&Cause::saying(error.as_str()));
                }
                (Level::Values, key) if key == self.output_key => {
                    self.snapshot.output = Some(self.keep(|| fields.next_value())?)
                }
                (Level::Values, "messages") => fields.next_value_seed(self.at(Level::Messages))?,
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}
