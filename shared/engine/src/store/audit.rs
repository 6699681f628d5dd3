//! The audit's records, by their time.
//!
//! A function's role may put a record, but not read, update or delete one. A put could replace one,
//! so each key ends in a random number that only a reader can learn.

use std::pin::pin;
use std::time::Duration;

use domain::audit::{AuditFilter, AuditRecord};
use domain::limits::DAY_MS;
use domain::{Tenant, Time};
use futures_util::TryStreamExt;
use protocol::Json;
use serde::{Deserialize, Serialize};

use super::{Items, keys, pieces};
use crate::ServiceError;
use crate::ports::table::{Condition, Item, ItemKey, Range, Write};

/// A larger record is first stored in pieces. So one read of records stays within DynamoDB's page.
const INLINE_BYTES: usize = 8 * 1024;
const RECORDS_PER_READ: usize = 100;

/// Every tenant's audit.
pub struct Audit(pub(super) Items);

/// Where one record goes.
#[derive(Clone)]
pub struct AuditPlace {
    key: ItemKey,
    expires: Time,
}

/// The body of a record that is in pieces.
#[derive(Serialize, Deserialize)]
struct InPieces {
    /// Their partition.
    pieces: String,
}

fn order(at: Time) -> String {
    format!("{:020}", at.0)
}

impl Audit {
    /// For a new record, which is kept for `days` after `at`.
    pub(crate) fn place(&self, tenant: &Tenant, at: Time, days: u64) -> AuditPlace {
        let sk = format!("{}.{:032x}", order(at), self.0.random.bits());
        let expires = at + Duration::from_millis(days * DAY_MS);
        AuditPlace { key: ItemKey { pk: keys::audit(tenant), sk }, expires }
    }

    /// The write that stores a record, for a transaction.
    pub(super) async fn prepare(
        &self,
        place: &AuditPlace,
        record: &AuditRecord,
    ) -> Result<Write, ServiceError> {
        let (AuditPlace { key, expires }, mut body) = (place.clone(), Json::of(record));
        if body.as_str().len() > INLINE_BYTES {
            let pk = format!("{}/{:032x}", key.pk, self.0.random.bits());
            for (index, piece) in pieces(body.as_str()).enumerate() {
                let key = ItemKey { pk: pk.clone(), sk: format!("{index:04}") };
                let item = Item::of_text(key, self.0.write_id(), piece.to_owned(), Some(expires));
                self.0.table.write(vec![Write::put(item, Condition::None)]).await?;
            }
            body = Json::of(&InPieces { pieces: pk });
        }
        let item = Item::of_text(key, self.0.write_id(), body.into(), Some(expires));
        Ok(Write::put(item, Condition::None))
    }

    pub(crate) async fn put(
        &self,
        place: &AuditPlace,
        record: &AuditRecord,
    ) -> Result<(), ServiceError> {
        self.0.table.write(vec![self.prepare(place, record).await?]).await
    }

    pub(crate) async fn delete(&self, place: AuditPlace) -> Result<(), ServiceError> {
        self.0.delete(place.key).await
    }

    /// Up to `limit` records with their ids, newest first, from before the one with the id `before`.
    pub async fn list(
        &self,
        tenant: &Tenant,
        filter: &AuditFilter,
        (before, limit): (Option<&str>, usize),
        now: Time,
    ) -> Result<Vec<(String, AuditRecord)>, ServiceError> {
        let from = order(filter.since.unwrap_or_default());
        let until = order(filter.until.unwrap_or(Time::NEVER)) + "~";
        // DynamoDB refuses a range whose ends are the wrong way round.
        let to = before.map_or(&*until, |id| id.min(&until)).max(&from).to_owned();
        let range = Range { backward: true, ..Range::between(keys::audit(tenant), from, to) };
        let (mut items, mut found) =
            (pin!(self.0.unexpired(range, RECORDS_PER_READ, now)), Vec::new());
        while found.len() < limit
            && let Some(item) = items.try_next().await?
        {
            let record = self.record_in(&item).await?;
            if filter.matches(&record) && Some(&*item.key.sk) != before {
                found.push((item.key.sk, record));
            }
        }
        Ok(found)
    }

    async fn record_in(&self, item: &Item) -> Result<AuditRecord, ServiceError> {
        let Ok(InPieces { pieces }) = item.parse() else { return item.parse() };
        let pieces = self.0.table.range(&Range::whole(pieces)).await?;
        Ok(serde_json::from_str(&pieces.into_iter().map(|it| it.body).collect::<String>())?)
    }
}
