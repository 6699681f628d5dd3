//! The jobs that commands and stopping servers leave in the database, and `doctor`'s questions.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use engine::ports::table::ItemKey;
use engine::ports::{Clock, Job, Random, System, Table};
use engine::worker::{JobResult, Reporter};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{Server, servers};
use crate::host::Host;
use crate::target::Database;

/// Between looks where no notification says when to look, and where one does.
const POLL_EVERY: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_secs(10);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum LeftJob {
    /// Its result is to be stored under this id.
    Asked { id: u64, job: Job },
    #[serde(untagged)]
    Plain(Job),
}

fn answer_key(id: u64) -> ItemKey {
    ItemKey { pk: "answers".to_owned(), sk: id.to_string() }
}

/// Has a server do a job, and waits for it.
pub(crate) async fn ask(database: &Database, job: &Job) -> Result<JobResult> {
    ensure!(!Server::running(database).await?.is_empty(), "no server is running that could try it");
    let id = System.id();
    database
        .store
        .leave_job(&serde_json::to_string(&LeftJob::Asked { id, job: job.clone() })?)
        .await?;
    let answer = async {
        loop {
            sleep(Duration::from_millis(50)).await;
            if let Some(item) = database.store.get(&answer_key(id)).await? {
                return item.parse::<Result<JobResult, String>>();
            }
        }
    };
    match timeout(ANSWER_TIMEOUT, answer)
        .await
        .context("no server answered; check their logs")??
    {
        Ok(result) => Ok(result),
        Err(error) => bail!("the server failed: {error}"),
    }
}

pub(super) async fn take_until_stop(database: &Database, host: &Arc<Host>) {
    let notices = &database.notices;
    while !host.engine.is_stopping() {
        // If the database is down, the heartbeat says so.
        let jobs = database.store.take_jobs().await.unwrap_or_default();
        for job in &jobs {
            match serde_json::from_str(job) {
                Ok(LeftJob::Plain(job)) => _ = host.engine.ports.invoker.invoke(&job).await,
                Ok(LeftJob::Asked { id, job }) => {
                    drop(tokio::spawn(answer(database.clone(), host.clone(), id, job)))
                }
                Err(_) => tracing::warn!("a job of another release is left to the sweep"),
            }
        }
        if jobs.is_empty() {
            let pause = if notices.watchers.is_hearing() { LOOK_EVERY } else { POLL_EVERY };
            _ = timeout(pause, notices.jobs_wait.notified()).await;
        }
    }
}

async fn answer(database: Database, host: Arc<Host>, id: u64, job: Job) {
    let result =
        host.workers.run(job, Reporter::default()).await.map_err(|error| error.to_string());
    if let Err(error) =
        servers::put(&database, answer_key(id), &result, Some(System.now() + ANSWER_TIMEOUT)).await
    {
        tracing::warn!(%error, "could not answer a command");
    }
}
