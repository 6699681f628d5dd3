//! [`Table`] on DynamoDB.

mod item;
mod schema;

use async_trait::async_trait;
use aws_sdk_dynamodb::Client;
use aws_sdk_dynamodb::error::{BuildError, ProvideErrorMetadata, SdkError};
use aws_sdk_dynamodb::operation::query::QueryOutput;
use aws_sdk_dynamodb::operation::query::builders::QueryFluentBuilder;
use aws_sdk_dynamodb::operation::update_item::UpdateItemError;
use aws_sdk_dynamodb::operation::update_item::builders::UpdateItemFluentBuilder;
use aws_sdk_dynamodb::types::{
    AttributeValue, Delete, Put, ReturnValue, ReturnValuesOnConditionCheckFailure, Select,
    TransactWriteItem,
};
use domain::Time;
use domain::rate::Window;

use self::item::{Attributes, number, text};
use crate::{SdkConfig, call_failed};
use engine::ServiceError;
use engine::ports::table::{FORMAT, Item, ItemKey, Range, Search, Table, WindowUpdate, Write};

const DUE_INDEX: &str = "due";
const LIST_INDEX: &str = "list";

/// One DynamoDB table with its two indexes.
pub struct Dynamo {
    client: Client,
    name: String,
}

impl Dynamo {
    /// `name` is the table's.
    pub fn new(config: &SdkConfig, name: &str) -> Self {
        Self { client: Client::new(config), name: name.to_owned() }
    }

    fn query(&self, keys: &str) -> QueryFluentBuilder {
        self.client.query().table_name(&self.name).key_condition_expression(keys)
    }

    fn searching(&self, search: &Search) -> QueryFluentBuilder {
        let mut query = self
            .query("listOwner = :owner AND listOrder BETWEEN :from AND :to")
            .index_name(LIST_INDEX)
            .scan_index_forward(false)
            .expression_attribute_values(":owner", text(&search.owner))
            .expression_attribute_values(":from", text(&search.from))
            .expression_attribute_values(":to", text(&search.to))
            .expression_attribute_values(":now", number(search.now.0));
        let mut filter = "listUntil > :now".to_owned();
        for (name, label) in &search.labels {
            filter += &format!(" AND {name} = :{name}");
            query = query.expression_attribute_values(format!(":{name}"), text(label));
        }
        query.filter_expression(filter)
    }

    fn update(&self, key: &ItemKey) -> UpdateItemFluentBuilder {
        self.client.update_item().table_name(&self.name).set_key(Some(item::key(key)))
    }

    fn action(&self, write: Write) -> Result<TransactWriteItem, BuildError> {
        let action = TransactWriteItem::builder();
        Ok(match write {
            Write::Put(item, condition) => {
                let (condition, values) = item::condition(condition);
                let put = Put::builder().table_name(&self.name).set_item(Some(item::encode(*item)));
                action.put(
                    put.set_condition_expression(condition)
                        .set_expression_attribute_values(values)
                        .build()?,
                )
            }
            Write::Delete(key, condition) => {
                let (condition, values) = item::condition(condition);
                let delete =
                    Delete::builder().table_name(&self.name).set_key(Some(item::key(&key)));
                action.delete(
                    delete
                        .set_condition_expression(condition)
                        .set_expression_attribute_values(values)
                        .build()?,
                )
            }
        }
        .build())
    }

    /// Half the price of a transaction of one.
    async fn write_one(&self, write: Write) -> Result<(), ServiceError> {
        match write {
            Write::Put(item, condition) => {
                let (condition, values) = item::condition(condition);
                let put = self
                    .client
                    .put_item()
                    .table_name(&self.name)
                    .set_item(Some(item::encode(*item)));
                let put =
                    put.set_condition_expression(condition).set_expression_attribute_values(values);
                put.send().await.map(drop).map_err(|error| write_error("PutItem", error))
            }
            Write::Delete(key, condition) => {
                let (condition, values) = item::condition(condition);
                let delete =
                    self.client.delete_item().table_name(&self.name).set_key(Some(item::key(&key)));
                let delete = delete
                    .set_condition_expression(condition)
                    .set_expression_attribute_values(values);
                delete.send().await.map(drop).map_err(|error| write_error("DeleteItem", error))
            }
        }
    }
}

/// Hands each page to `take` until it says false. A page may be empty and still not be the last.
/// DynamoDB applies a limit before the filter, so each page reads further than the one before.
async fn pages(
    mut query: QueryFluentBuilder,
    mut take: impl FnMut(QueryOutput) -> Result<bool, ServiceError>,
) -> Result<(), ServiceError> {
    let mut start = None;
    loop {
        let page = query.clone().set_exclusive_start_key(start).send().await;
        let mut page = page.map_err(|error| call_failed("Query", error))?;
        start = page.last_evaluated_key.take().filter(|key| !key.is_empty());
        if !take(page)? || start.is_none() {
            return Ok(());
        }
        let limit = query.get_limit().map(|limit| limit.saturating_mul(4));
        query = query.set_limit(limit);
    }
}

fn write_error<E>(call: &str, error: SdkError<E>) -> ServiceError
where
    E: std::error::Error + ProvideErrorMetadata + Send + Sync + 'static,
{
    match error.code() {
        Some("ConditionalCheckFailedException" | "TransactionConflictException") => {
            ServiceError::Conflict
        }
        _ => call_failed(call, error),
    }
}

/// Whether a conditional update happened, and the attributes that came back either way.
async fn attempt(update: UpdateItemFluentBuilder) -> Result<(bool, Attributes), ServiceError> {
    let update = update
        .expression_attribute_values(":v", number(FORMAT))
        .return_values_on_condition_check_failure(ReturnValuesOnConditionCheckFailure::AllOld);
    match update.send().await {
        Ok(output) => Ok((true, output.attributes.unwrap_or_default())),
        Err(error) => match error.as_service_error() {
            Some(UpdateItemError::ConditionalCheckFailedException(failed)) => {
                Ok((false, failed.item.clone().unwrap_or_default()))
            }
            _ => Err(call_failed("UpdateItem", error)),
        },
    }
}

#[async_trait]
impl Table for Dynamo {
    async fn get(&self, key: &ItemKey) -> Result<Option<Item>, ServiceError> {
        let get = self.client.get_item().table_name(&self.name).consistent_read(true);
        let output = get.set_key(Some(item::key(key))).send().await;
        output.map_err(|error| call_failed("GetItem", error))?.item.map(item::decode).transpose()
    }

    async fn range(&self, range: &Range) -> Result<Vec<Item>, ServiceError> {
        let query = self
            .query("pk = :pk AND sk BETWEEN :from AND :to")
            .consistent_read(true)
            .scan_index_forward(!range.backward)
            .set_limit(range.limit.and_then(|limit| limit.try_into().ok()))
            .expression_attribute_values(":pk", text(&range.pk))
            .expression_attribute_values(":from", text(&range.from))
            .expression_attribute_values(":to", text(&range.to));
        let mut items = Vec::new();
        pages(query, |page| {
            for attributes in page.items.unwrap_or_default() {
                items.push(item::decode(attributes)?);
            }
            Ok(range.limit.is_none())
        })
        .await?;
        Ok(items)
    }

    async fn write(&self, writes: Vec<Write>) -> Result<(), ServiceError> {
        let writes = match <[Write; 1]>::try_from(writes) {
            Ok([only]) => return self.write_one(only).await,
            Err(several) => several,
        };
        let actions = writes.into_iter().map(|write| self.action(write)).collect::<Result<_, _>>();
        let actions =
            actions.map_err(|error| ServiceError::permanent("a request cannot be built", error))?;
        let sent =
            self.client.transact_write_items().set_transact_items(Some(actions)).send().await;
        sent.map(drop).map_err(|error| {
            use aws_sdk_dynamodb::operation::transact_write_items::TransactWriteItemsError as Failure;
            // A transaction is also canceled by throttling, which is no conflict.
            let Some(Failure::TransactionCanceledException(canceled)) = error.as_service_error() else {
                return call_failed("TransactWriteItems", error);
            };
            let mut reasons = canceled.cancellation_reasons().iter().filter_map(|reason| reason.code());
            if reasons.any(|code| matches!(code, "ConditionalCheckFailed" | "TransactionConflict")) {
                return ServiceError::Conflict;
            }
            call_failed("TransactWriteItems", error)
        })
    }

    async fn due(&self, shard: &str, until: Time) -> Result<Vec<(ItemKey, Time)>, ServiceError> {
        let query = self
            .query("dueShard = :shard AND dueAt <= :until")
            .index_name(DUE_INDEX)
            .expression_attribute_values(":shard", text(shard))
            .expression_attribute_values(":until", number(until.0));
        let mut due = Vec::new();
        pages(query, |page| {
            for mut found in page.items.unwrap_or_default() {
                due.push((item::take_key(&mut found)?, Time(item::read_number(&found, "dueAt")?)));
            }
            Ok(true)
        })
        .await?;
        Ok(due)
    }

    async fn search(&self, search: &Search, limit: usize) -> Result<Vec<String>, ServiceError> {
        let mut orders = Vec::new();
        pages(self.searching(search).set_limit(limit.try_into().ok()), |page| {
            for mut attributes in page.items.unwrap_or_default() {
                orders.push(item::take_text(&mut attributes, "listOrder")?);
            }
            Ok(orders.len() < limit)
        })
        .await?;
        orders.truncate(limit);
        Ok(orders)
    }

    async fn count(&self, search: &Search) -> Result<usize, ServiceError> {
        let mut count = 0;
        pages(self.searching(search).select(Select::Count), |page| {
            count += usize::try_from(page.count).unwrap_or(0);
            Ok(true)
        })
        .await?;
        Ok(count)
    }

    async fn update_window(&self, change: &WindowUpdate) -> Result<(bool, Window), ServiceError> {
        let (mark, sum) = (item::mark(change.second), "if_not_exists(calls, :zero) + :calls");
        let mut expression = format!("SET v = :v, calls = {sum}, {mark} = {sum}");
        if !change.spent_marks.is_empty() {
            let marks: Vec<_> = change.spent_marks.iter().copied().map(item::mark).collect();
            expression += &format!(" REMOVE {}", marks.join(", "));
        }
        let update = self
            .update(&change.key)
            .update_expression(expression)
            .condition_expression("attribute_not_exists(calls) OR calls <= :max")
            .expression_attribute_values(":zero", number(0))
            .expression_attribute_values(":calls", AttributeValue::N(change.calls.to_string()))
            .expression_attribute_values(":max", number(change.max_total))
            .return_values(ReturnValue::AllNew);
        attempt(update).await.map(|(added, attributes)| (added, item::window(&attributes)))
    }

    async fn add_member(
        &self,
        key: &ItemKey,
        member: &str,
        capacity: usize,
    ) -> Result<Option<Vec<String>>, ServiceError> {
        let if_empty = if capacity > 0 { "attribute_not_exists(holders) OR " } else { "" };
        let update = self
            .update(key)
            .update_expression("SET v = :v ADD holders :new")
            // `contains` lets a retry of a write that did happen succeed.
            .condition_expression(format!(
                "{if_empty}size(holders) < :capacity OR contains(holders, :member)"
            ))
            .expression_attribute_values(":new", AttributeValue::Ss(vec![member.to_owned()]))
            .expression_attribute_values(":member", text(member))
            .expression_attribute_values(":capacity", number(capacity as u64));
        let (joined, attributes) = attempt(update).await?;
        let members = attributes.get("holders").and_then(|set| set.as_ss().ok()).cloned();
        Ok((!joined).then(|| members.unwrap_or_default()))
    }

    async fn remove_members(
        &self,
        key: &ItemKey,
        members: Vec<String>,
    ) -> Result<(), ServiceError> {
        let update = self
            .update(key)
            .update_expression("SET v = :v DELETE holders :gone")
            .expression_attribute_values(":gone", AttributeValue::Ss(members));
        attempt(update).await.map(drop)
    }
}
