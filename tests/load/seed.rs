//! Fills a database with copies of one task, far faster than sending them would.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use domain::{TaskId, TaskKey};
use engine::Engine;
use engine::ports::table::{Condition, Item, ItemKey, LABELS, Listing, Range, Write};
use engine::ports::{Ports, Table};
use futures_util::{StreamExt, TryStreamExt, stream};
use postgres::{KEY_VARIABLE, Postgres};

const TASKS_PER_WRITE: u64 = 100;

#[derive(clap::Args)]
pub(crate) struct Options {
    database: String,
    /// A completed task of the default tenant, in a context of its own
    #[arg(long)]
    task: TaskId,
    /// Copy number N is listed as having ended N milliseconds before it
    #[arg(long)]
    from: u64,
    #[arg(long)]
    to: u64,
}

pub(crate) async fn run(Options { database, task, from, to }: Options) -> Result<()> {
    let keys = std::env::var(KEY_VARIABLE)?.parse().map_err(|rule: &str| anyhow!(rule))?;
    let table =
        Arc::new(Postgres::open(database.parse().map_err(|it: String| anyhow!(it))?, keys).await?);
    let engine = &Engine::new(Ports::with_table(table.clone()));
    let key = TaskKey { tenant: Default::default(), id: task };
    let head = engine.store.tasks.head(&key, engine.now()).await?.context("no such task")?;
    let items = table.range(&Range::whole(format!("task/default/{task}"))).await?;

    let copy = |number: u64| {
        let (old, new) = (task.to_string(), TaskId::generated(engine.random()).to_string());
        let labels = [head.state.name().to_owned(), format!("ctx-{new}"), head.agent.to_string()];
        let listing = Listing {
            owner: head.owner.to_string(),
            order: format!("{:015}/{new}", head.status_at.0 - number),
            labels: std::array::from_fn(|index| (LABELS[index], labels[index].clone())),
            until: head.visible_until(),
        };
        items.iter().map(move |item| {
            let key = ItemKey { pk: item.key.pk.replace(&old, &new), sk: item.key.sk.clone() };
            let listing = (key.sk == "head").then(|| listing.clone());
            Write::put(
                Item { key, body: item.body.replace(&old, &new), listing, ..item.clone() },
                Condition::Absent,
            )
        })
    };
    let write =
        |first: u64| table.write((first..to.min(first + TASKS_PER_WRITE)).flat_map(copy).collect());
    let writes = stream::iter((from..to).step_by(TASKS_PER_WRITE as usize)).map(write);
    Ok(writes.buffer_unordered(4).try_collect().await?)
}
