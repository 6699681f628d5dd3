//! Answers with what it was given. For trying the gateway out.

use std::sync::Arc;

use domain::Failure;
use domain::output::Chunk;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use protocol::Part;

use crate::{Backend, Event, Events, Turn};

pub(crate) struct Echo;

impl Backend for Echo {
    fn start(self: Arc<Self>, Turn { prompt, .. }: Turn) -> Events {
        let text = (!prompt.text.is_empty()).then(|| Part::text(prompt.text));
        let answer = Chunk::answer(text.into_iter().chain(prompt.files).collect());
        stream::iter([Event::Output(answer), Event::Done]).boxed()
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async { Ok(()) })
    }
}
