//! The events of a streamed reply.

use std::num::NonZeroUsize;
use std::time::Duration;

use bytes::Bytes;
use reqwest::Response;
use sse_core::{MessageEvent, SseDecoder, SseEvent};

use super::reply::{BodyError, REPLY_BYTES, Surrogates, unreadable};
use crate::{RunEvent, reason};

/// Hermes is the slowest to speak, every 30 s.
const KEEP_ALIVE_GAP: Duration = Duration::from_secs(70);
const KEPT_BYTES: usize = 16 * 1024;

/// Waiting for the next may be abandoned without losing any.
pub(crate) struct Frames {
    /// Unset once the reply has ended.
    response: Option<Response>,
    was_cut: bool,
    longest_silence: Duration,
    decoder: SseDecoder,
    unread: Bytes,
    /// The start of the reply, until its first event. All of it if it is one JSON document.
    opening: Option<Vec<u8>>,
    is_document: Option<bool>,
    is_at_line_start: bool,
    surrogates: Surrogates,
}

impl Frames {
    /// A reply that is one JSON object, whatever was asked for, is one event.
    pub(crate) fn of(mut response: Response) -> Self {
        // They would keep the buffer that they were read into for as long as the run lasts.
        *response.headers_mut() = Default::default();
        Self {
            response: Some(response),
            was_cut: false,
            longest_silence: Duration::MAX,
            decoder: SseDecoder::with_limit(const { NonZeroUsize::new(REPLY_BYTES).unwrap() }),
            unread: Bytes::new(),
            opening: Some(Vec::new()),
            is_document: None,
            is_at_line_start: true,
            surrogates: Surrogates::default(),
        }
    }

    /// Ends after a silence, since a connection that a NAT has dropped is silent for ever.
    /// For runs that can be followed in another way.
    pub(crate) fn with_keep_alives(mut self) -> Self {
        self.end_after_silence(KEEP_ALIVE_GAP);
        self
    }

    pub(crate) fn end_after_silence(&mut self, silence: Duration) {
        self.longest_silence = silence;
    }

    /// Whether the reply ended otherwise than by the server's saying so.
    pub(crate) fn was_cut(&self) -> bool {
        self.was_cut
    }

    /// The failure for a reply that has ended too early.
    pub(crate) fn ended_early(&self) -> RunEvent {
        match self.opening.as_deref().map(<[u8]>::trim_ascii) {
            Some(opening @ [first, ..]) if *first != b':' && !self.was_cut => {
                unreadable("expected events or JSON", &String::from_utf8_lossy(opening))
            }
            _ => RunEvent::lost(reason::CUT),
        }
    }

    /// The next event of a stream that may be missing. One that ends is dropped.
    pub(crate) async fn next_of(
        stream: &mut Option<Self>,
    ) -> Result<Option<MessageEvent>, RunEvent> {
        let Some(frames) = stream else { return Ok(None) };
        let frame = frames.next().await?;
        stream.take_if(|_| frame.is_none());
        Ok(frame)
    }

    /// `None` when the connection has ended, which does not say how the run did.
    pub(crate) async fn next(&mut self) -> Result<Option<MessageEvent>, RunEvent> {
        loop {
            let mut frame = match self.decoder.next(&mut self.unread) {
                // Without its blank line, only the content tells whether the last event is whole.
                Some(Ok(SseEvent::Message(frame)))
                    if self.response.is_none() && !is_whole(&frame.data) =>
                {
                    self.was_cut = true;
                    return Ok(None);
                }
                Some(Ok(SseEvent::Message(frame))) => frame,
                Some(Ok(_)) => continue,
                Some(Err(_)) => return Err(BodyError::TooLarge.into()),
                None if self.response.is_none() => return Ok(None),
                None => match self.read().await? {
                    Some(document) => document,
                    None => continue,
                },
            };
            self.opening = None;
            if !frame.data.is_empty() && frame.event != "ping" {
                if let std::borrow::Cow::Owned(repaired) = self.surrogates.repair(&frame.data) {
                    frame.data = repaired;
                }
                return Ok(Some(frame));
            }
        }
    }

    /// Reads on, and returns the reply once it is a whole document.
    async fn read(&mut self) -> Result<Option<MessageEvent>, BodyError> {
        let Some(response) = &mut self.response else { return Ok(None) };
        self.unread = Bytes::new();
        match tokio::time::timeout(self.longest_silence, response.chunk()).await {
            Ok(Ok(Some(chunk))) => self.take_in(chunk)?,
            Ok(Ok(None)) => {
                // Servers leave out the blank line after their last event.
                (self.response, self.unread) = (None, Bytes::from_static(b"\n\n"));
                let document = self.opening.take_if(|_| self.is_document == Some(true));
                return Ok(document.map(|document| MessageEvent {
                    event: "message".into(),
                    data: String::from_utf8_lossy(&document).into_owned(),
                    last_event_id: None,
                }));
            }
            _ => (self.response, self.was_cut) = (None, true),
        }
        Ok(None)
    }

    fn take_in(&mut self, chunk: Bytes) -> Result<(), BodyError> {
        self.is_document = self.is_document.or(chunk.trim_ascii().first().map(|it| *it == b'{'));
        let is_document = self.is_document == Some(true);
        match &mut self.opening {
            Some(opening) if opening.len() + chunk.len() > REPLY_BYTES => {
                return Err(BodyError::TooLarge);
            }
            Some(opening) if is_document || opening.len() < KEPT_BYTES => opening.extend(&chunk),
            _ => {}
        }
        if !is_document && !chunk.is_empty() {
            let was_at_line_start = self.is_at_line_start;
            self.is_at_line_start = chunk.ends_with(b"\n");
            self.unread = with_error_events(chunk, was_at_line_start);
        }
        Ok(())
    }
}

fn is_whole(data: &str) -> bool {
    data.trim() == "[DONE]" || serde_json::from_str::<serde::de::IgnoredAny>(data).is_ok()
}

/// llama.cpp reports an error in a field `error:`, which a decoder of events would skip.
fn with_error_events(chunk: Bytes, is_at_line_start: bool) -> Bytes {
    const FIELD: &[u8] = b"error:";
    let mut starts = memchr::memmem::find_iter(&chunk, FIELD);
    match starts.find(|at| at.checked_sub(1).map_or(is_at_line_start, |it| chunk[it] == b'\n')) {
        Some(at) => {
            [&chunk[..at], b"event: error\ndata:", &chunk[at + FIELD.len()..]].concat().into()
        }
        None => chunk,
    }
}
