//! [`Table`] on PostgreSQL.

use async_trait::async_trait;
use domain::rate::Window;
use domain::{Time, WriteId};
use engine::ServiceError;
use engine::ports::table::{
    Condition, FORMAT, Item, ItemKey, LABELS, Range, Search, Table, WindowUpdate, Write,
};
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use crate::Postgres;
use crate::pool::{Parameter, Priority, bigint, column, only};

/// Few enough that one statement is quick, and holds up no write.
const DELETED_AT_ONCE: i64 = 2000;

/// What a body is encrypted for, so that it opens in no other row.
fn place(key: &ItemKey) -> String {
    format!("item {} {}", key.pk, key.sk)
}

fn key_of(write: &Write) -> &ItemKey {
    match write {
        Write::Put(item, _) => &item.key,
        Write::Delete(key, _) => key,
    }
}

fn key_parameters(key: &ItemKey) -> [Parameter<'_>; 2] {
    [(&key.pk, Type::TEXT), (&key.sk, Type::TEXT)]
}

impl Postgres {
    /// Deletes some of what had expired by `now`, and returns whether there may be more.
    pub async fn delete_expired(&self, now: Time) -> Result<bool, ServiceError> {
        let parameters: [Parameter; 2] =
            [(&bigint(now.0), Type::INT8), (&DELETED_AT_ONCE, Type::INT8)];
        let row =
            only(self.pool.query("SELECT a2a_gateway.delete_expired($1, $2)", &parameters).await?)?;
        Ok(column::<i64>(&row, 0)? == DELETED_AT_ONCE)
    }

    async fn item(&self, pk: &str, row: &Row) -> Result<Item, ServiceError> {
        let format = column::<i32>(row, 1)? as u64;
        if format > FORMAT {
            return Err(ServiceError::unreadable(format!(
                "it has format {format}; upgrade a2a-gateway"
            )));
        }
        let key = ItemKey { pk: pk.to_owned(), sk: column(row, 0)? };
        let write = WriteId(column::<i64>(row, 2)? as u64);
        let expires = column::<Option<i64>>(row, 3)?.map(|at| Time(at as u64));
        let body = self.decrypt(&place(&key), column(row, 4)?).await?;
        Ok(Item { format, ..Item::of_text(key, write, body, expires) })
    }

    /// `sql` takes the search as its first seven parameters.
    async fn listings(
        &self,
        sql: &str,
        search: &Search,
        more: &[Parameter<'_>],
    ) -> Result<Vec<Row>, ServiceError> {
        let Search { owner, from, to, labels, now } = search;
        let labels = LABELS
            .map(|wanted| labels.iter().find(|(name, _)| *name == wanted).map(|(_, label)| label));
        let now = bigint(now.0);
        let mut parameters: Vec<Parameter> =
            vec![(owner, Type::TEXT), (from, Type::TEXT), (to, Type::TEXT), (&now, Type::INT8)];
        parameters.extend(labels.iter().map(|label| -> Parameter { (label, Type::TEXT) }));
        parameters.extend_from_slice(more);
        self.read(Priority::Normal, sql, &parameters).await
    }
}

#[async_trait]
impl Table for Postgres {
    async fn get(&self, key: &ItemKey) -> Result<Option<Item>, ServiceError> {
        match self
            .read(
                Priority::High,
                "SELECT * FROM a2a_gateway.read_item($1, $2)",
                &key_parameters(key),
            )
            .await?
            .first()
        {
            Some(row) => self.item(&key.pk, row).await.map(Some),
            None => Ok(None),
        }
    }

    async fn range(&self, range: &Range) -> Result<Vec<Item>, ServiceError> {
        let Range { pk, from, to, backward, limit } = range;
        let parameters: [Parameter; 5] = [
            (pk, Type::TEXT),
            (from, Type::TEXT),
            (to, Type::TEXT),
            (backward, Type::BOOL),
            (&limit.map(bigint), Type::INT8),
        ];
        let mut items = Vec::new();
        for row in self
            .read(
                Priority::Normal,
                "SELECT * FROM a2a_gateway.read_range($1, $2, $3, $4, $5)",
                &parameters,
            )
            .await?
        {
            items.push(self.item(pk, &row).await?);
        }
        Ok(items)
    }

    async fn write(&self, mut writes: Vec<Write>) -> Result<(), ServiceError> {
        // Two transactions that lock in the same order cannot deadlock.
        writes.sort_by(|a, b| key_of(a).cmp(key_of(b)));
        let encrypt = |write: &mut Write| match write {
            Write::Put(item, _) => {
                self.encrypt(&place(&item.key), std::mem::take(&mut item.body)).map(Some)
            }
            Write::Delete(..) => Ok(None),
        };
        let bodies = writes.iter_mut().map(encrypt).collect::<Result<Vec<_>, _>>()?;
        let (items, conditions): (Vec<_>, Vec<_>) = writes
            .iter()
            .map(|write| match write {
                Write::Put(item, condition) => (Some(&**item), *condition),
                Write::Delete(_, condition) => (None, *condition),
            })
            .unzip();
        let (pks, sks): (Vec<_>, Vec<_>) =
            writes.iter().map(key_of).map(|key| (&key.pk, &key.sk)).unzip();
        let if_absent: Vec<_> = conditions.iter().map(|it| *it == Condition::Absent).collect();
        let written_by = |it: &Condition| {
            if let Condition::WrittenBy(id) = it { Some(id.0 as i64) } else { None }
        };
        let if_write_id: Vec<_> = conditions.iter().map(written_by).collect();
        fn each<'a, T>(
            items: &[Option<&'a Item>],
            field: impl Fn(&'a Item) -> Option<T>,
        ) -> Vec<Option<T>> {
            items.iter().map(|item| item.and_then(&field)).collect()
        }
        let label = |index: usize| each(&items, |it| Some(&it.listing.as_ref()?.labels[index].1));
        let parameters: [Parameter; 16] = [
            (&pks, Type::TEXT_ARRAY),
            (&sks, Type::TEXT_ARRAY),
            (&if_absent, Type::BOOL_ARRAY),
            (&if_write_id, Type::INT8_ARRAY),
            (&each(&items, |it| Some(it.format as i32)), Type::INT4_ARRAY),
            (&each(&items, |it| Some(it.write.0 as i64)), Type::INT8_ARRAY),
            (&bodies, Type::BYTEA_ARRAY),
            (&each(&items, |it| Some(bigint(it.expires?.0))), Type::INT8_ARRAY),
            (&each(&items, |it| Some(&it.due.as_ref()?.shard)), Type::TEXT_ARRAY),
            (&each(&items, |it| Some(bigint(it.due.as_ref()?.at.0))), Type::INT8_ARRAY),
            (&each(&items, |it| Some(&it.listing.as_ref()?.owner)), Type::TEXT_ARRAY),
            (&each(&items, |it| Some(&it.listing.as_ref()?.order)), Type::TEXT_ARRAY),
            (&each(&items, |it| Some(bigint(it.listing.as_ref()?.until.0))), Type::INT8_ARRAY),
            (&label(0), Type::TEXT_ARRAY),
            (&label(1), Type::TEXT_ARRAY),
            (&label(2), Type::TEXT_ARRAY),
        ];
        let sql = "SELECT a2a_gateway.write_items($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)";
        let has_happened: bool = column(&only(self.pool.query(sql, &parameters).await?)?, 0)?;
        if has_happened { Ok(()) } else { Err(ServiceError::Conflict) }
    }

    async fn due(&self, shard: &str, until: Time) -> Result<Vec<(ItemKey, Time)>, ServiceError> {
        let parameters: [Parameter; 2] = [(&shard, Type::TEXT), (&bigint(until.0), Type::INT8)];
        let rows = self
            .read(Priority::Normal, "SELECT * FROM a2a_gateway.read_due($1, $2)", &parameters)
            .await?;
        let due = |row| {
            let key = ItemKey { pk: column(row, 0)?, sk: column(row, 1)? };
            Ok((key, Time(column::<i64>(row, 2)? as u64)))
        };
        rows.iter().map(due).collect()
    }

    async fn search(&self, search: &Search, limit: usize) -> Result<Vec<String>, ServiceError> {
        let sql = "SELECT a2a_gateway.search_listings($1, $2, $3, $4, $5, $6, $7, $8)";
        let rows = self.listings(sql, search, &[(&bigint(limit), Type::INT8)]).await?;
        rows.iter().map(|row| column(row, 0)).collect()
    }

    async fn count(&self, search: &Search) -> Result<usize, ServiceError> {
        let sql = "SELECT a2a_gateway.count_listings($1, $2, $3, $4, $5, $6, $7)";
        let rows = self.listings(sql, search, &[]).await?;
        rows.first().map_or(Ok(0), |row| Ok(column::<i64>(row, 0)? as usize))
    }

    async fn update_window(&self, change: &WindowUpdate) -> Result<(bool, Window), ServiceError> {
        let spent: Vec<_> = change.spent_marks.iter().map(u64::to_string).collect();
        let [pk, sk] = key_parameters(&change.key);
        let parameters: [Parameter; 6] = [
            pk,
            sk,
            (&change.calls, Type::INT8),
            (&bigint(change.max_total), Type::INT8),
            (&change.second.to_string(), Type::TEXT),
            (&spent, Type::TEXT_ARRAY),
        ];
        let sql = "SELECT * FROM a2a_gateway.update_window($1, $2, $3, $4, $5, $6)";
        let row = only(self.pool.query(sql, &parameters).await?)?;
        let (total, marks) =
            (column::<i64>(&row, 1)? as u64, serde_json::from_str(column(&row, 2)?)?);
        Ok((column(&row, 0)?, Window { total, marks }))
    }

    async fn add_member(
        &self,
        key: &ItemKey,
        member: &str,
        capacity: usize,
    ) -> Result<Option<Vec<String>>, ServiceError> {
        let [pk, sk] = key_parameters(key);
        let parameters: [Parameter; 4] =
            [pk, sk, (&member, Type::TEXT), (&bigint(capacity), Type::INT8)];
        column(
            &only(
                self.pool
                    .query("SELECT a2a_gateway.add_member($1, $2, $3, $4)", &parameters)
                    .await?,
            )?,
            0,
        )
    }

    async fn remove_members(
        &self,
        key: &ItemKey,
        members: Vec<String>,
    ) -> Result<(), ServiceError> {
        let [pk, sk] = key_parameters(key);
        let parameters: [Parameter; 3] = [pk, sk, (&members, Type::TEXT_ARRAY)];
        self.pool
            .query("SELECT a2a_gateway.remove_members($1, $2, $3)", &parameters)
            .await
            .map(drop)
    }
}
