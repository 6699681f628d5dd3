//! Answers with what it was given. For trying the gateway out.

use std::sync::Arc;

use domain::Failure;
use domain::output::Chunk;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use protocol::Part;

use crate::{Backend, RunEvent, RunEvents, Turn};

pub(crate) struct Echo;

impl Backend for Echo {
    fn start(self: Arc<Self>, Turn { prompt, .. }: Turn) -> RunEvents {
        let text = (!prompt.text.is_empty()).then(|| Part::text(prompt.text));
        let answer = Chunk::answer(text.into_iter().chain(prompt.files).collect());
        stream::iter([RunEvent::Output(answer), RunEvent::Done]).boxed()
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async { Ok(()) })
    }
}
