//! Each server's record of itself, from which commands learn the URL and what the servers can read.

use std::time::Duration;

use domain::{Time, WriteId};
use engine::ServiceError;
use engine::ports::table::{Condition, FORMAT, Item, ItemKey, Range, Write};
use engine::ports::{Clock, Random, System, Table};
use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::target::Database;

const SERVERS: &str = "servers";
const BEAT_EVERY: Duration = Duration::from_secs(5);
const ALIVE_FOR: Duration = Duration::from_secs(20);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Server {
    /// Sorts by the time of its start.
    id: String,
    pub(crate) url: String,
    pub(crate) version: String,
    pub(crate) format: u64,
    /// The fingerprints of its secret keys.
    pub(crate) keys: Vec<String>,
    pub(crate) is_notified: bool,
}

fn url_key() -> ItemKey {
    ItemKey { pk: "gateway".to_owned(), sk: "url".to_owned() }
}

pub(super) async fn put(
    database: &Database,
    key: ItemKey,
    value: &impl Serialize,
    expires: Option<Time>,
) -> Result<(), ServiceError> {
    let item = Item::new(key, WriteId(System.id()), value, expires);
    database.store.write(vec![Write::put(item, Condition::None)]).await
}

/// That of the newest server that runs, or else of the last that started.
pub(crate) async fn own_url(
    database: &Database,
    running: &[Server],
) -> Result<Option<String>, ServiceError> {
    match running.last() {
        Some(newest) => Ok(Some(newest.url.clone())),
        None => database.store.get(&url_key()).await?.map(|item| item.parse()).transpose(),
    }
}

impl Server {
    pub(super) fn starting(database: &Database, url: &str) -> Self {
        Self {
            id: format!("{:015}-{:x}", System.now().0, System.id()),
            url: url.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            format: FORMAT,
            keys: database.store.key_fingerprints(),
            is_notified: false,
        }
    }

    /// Oldest first.
    pub(crate) async fn running(database: &Database) -> Result<Vec<Self>, ServiceError> {
        let items = database.store.range(&Range::whole(SERVERS.to_owned())).await?;
        items.iter().filter(|item| item.expires > Some(System.now())).map(Item::parse).collect()
    }

    /// Without one, the URL on record may by now lead to some other program.
    pub(crate) async fn at_least_one(database: &Database) -> anyhow::Result<Vec<Self>> {
        let servers = Self::running(database).await?;
        anyhow::ensure!(
            !servers.is_empty(),
            "no server is running on {}; start `a2a-gateway serve`",
            database.store.name()
        );
        Ok(servers)
    }

    fn key(&self) -> ItemKey {
        ItemKey { pk: SERVERS.to_owned(), sk: self.id.clone() }
    }

    pub(super) async fn register(&self, database: &Database) -> Result<(), ServiceError> {
        put(database, url_key(), &self.url, None).await?;
        self.beat(database).await
    }

    async fn beat(&self, database: &Database) -> Result<(), ServiceError> {
        let now = Self { is_notified: database.notices.watchers.is_hearing(), ..self.clone() };
        put(database, self.key(), &now, Some(System.now() + ALIVE_FOR)).await
    }

    /// Also picks up the data key that a change of the secret key brings.
    pub(super) async fn beat_forever(&self, database: &Database, host: &Host) {
        host.metrics.database_up.set(1);
        // The first comes early, to say that notifications have begun.
        for pause in std::iter::once(BEAT_EVERY / 10).chain(std::iter::repeat(BEAT_EVERY)) {
            tokio::time::sleep(pause).await;
            let beat = async {
                database.store.load_keys().await?;
                anyhow::Ok(self.beat(database).await?)
            };
            let beat = beat
                .await
                .inspect_err(|error| tracing::error!(%error, "the database cannot be used"));
            host.metrics.database_up.set(beat.is_ok().into());
            host.metrics.notifications_up.set(database.notices.watchers.is_hearing().into());
        }
    }

    pub(super) async fn leave(&self, database: &Database) {
        _ = database.store.write(vec![Write::Delete(self.key(), Condition::None)]).await;
    }
}
