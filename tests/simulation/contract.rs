//! What the engine relies on in a [`Table`]. Every test runs on every implementation: to add one,
//! add a line to `on_each_table!`.

use std::sync::Arc;

use axum::body::Bytes;
use domain::rate::Window;
use domain::{Time, WriteId};
use engine::ServiceError;
use engine::ports::Table;
use engine::ports::table::{
    BODY_BYTES, Condition, Due, Item, ItemKey, Listing, Range, Search, WindowUpdate, Write,
};
use futures_util::future::join_all;
use http::{HeaderMap, StatusCode};

use crate::database;
use crate::process::{Process, Role};
use crate::world::World;

/// The simulation's table, with no faults.
async fn in_memory() -> Arc<dyn Table> {
    tokio::time::pause();
    Process::new(&World::calm(1, None).await, Role::Operator)
}

/// The DynamoDB adapter, on the embedded DynamoDB.
async fn dynamodb() -> Arc<dyn Table> {
    let database = local_dynamo::Database::memory().unwrap();
    let call = async move |headers: HeaderMap, body: Bytes| {
        let operation = headers["x-amz-target"].to_str().unwrap().split_once('.').unwrap().1;
        let (status, body) = local_dynamo::call(&database, operation, &body);
        (StatusCode::from_u16(status).unwrap(), body)
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(call)).into_future());
    let table = aws::Dynamo::new(&aws::emulator_config(&endpoint, "test"), "contract");
    table.create_table().await.unwrap();
    Arc::new(table)
}

async fn postgresql() -> Arc<dyn Table> {
    Arc::new(database::open(&database::create().await).await)
}

macro_rules! on_each_table {
    ($($test:ident,)*) => {
        on_each_table!(in_memory: $(#[tokio::test] $test)*);
        on_each_table!(dynamodb: $(#[tokio::test] $test)*);
        on_each_table!(postgresql: $(#[tokio::test] #[ignore = "make test-postgres"] $test)*);
    };
    ($table:ident: $($(#[$attribute:meta])* $test:ident)*) => {
        mod $table {$(
            $(#[$attribute])*
            async fn $test() {
                super::$test(&*super::$table().await).await;
            }
        )*}
    };
}

on_each_table! {
    an_item_reads_back_as_it_was_written,
    a_write_happens_only_if_its_condition_holds,
    a_transaction_is_all_or_nothing,
    of_racing_writes_exactly_one_wins,
    a_range_is_in_byte_order_within_one_partition,
    a_range_without_a_limit_is_whole_however_large,
    a_range_with_a_limit_ends_after_a_megabyte,
    transactions_on_the_same_items_in_either_order_all_end,
    the_due_index_follows_each_write,
    a_search_finds_one_owners_listings_highest_first,
    a_window_counts_only_up_to_its_maximum,
    a_set_takes_members_up_to_its_capacity,
}

fn key(sk: &str) -> ItemKey {
    ItemKey { pk: "p".to_owned(), sk: sk.to_owned() }
}

fn item(sk: &str, write: u64) -> Item {
    Item::of_text(key(sk), WriteId(write), format!("body {write}"), None)
}

async fn put(table: &dyn Table, item: Item) {
    table.write(vec![Write::put(item, Condition::None)]).await.unwrap();
}

async fn delete(table: &dyn Table, sk: &str) {
    table.write(vec![Write::Delete(key(sk), Condition::None)]).await.unwrap();
}

/// Whether the writes happened. Any error but a conflict fails the test.
async fn happens(table: &dyn Table, writes: Vec<Write>) -> bool {
    match table.write(writes).await {
        Err(ServiceError::Conflict) => false,
        outcome => outcome.map(|()| true).unwrap(),
    }
}

/// The write that last changed the item.
async fn written_by(table: &dyn Table, sk: &str) -> Option<u64> {
    table.get(&key(sk)).await.unwrap().map(|item| item.write.0)
}

async fn an_item_reads_back_as_it_was_written(table: &dyn Table) {
    assert_eq!(table.get(&key("a")).await.unwrap(), None);
    let written = Item { body: "é😀 \\u0000 \"\n".to_owned(), ..item("a", (1 << 53) - 1) };
    put(table, written.clone()).await;
    assert_eq!(table.get(&key("a")).await.unwrap(), Some(written));

    // An expiry may be rounded, but never down.
    let expires = Time(4_000_000_000_500);
    put(table, Item { expires: Some(expires), ..item("a", 2) }).await;
    let read = table.get(&key("a")).await.unwrap().unwrap().expires.unwrap();
    assert!((expires.0..=expires.0 + 1000).contains(&read.0));
}

async fn a_write_happens_only_if_its_condition_holds(table: &dyn Table) {
    let by = |write| Condition::WrittenBy(WriteId(write));
    for (write, happened, left) in [
        (Write::put(item("a", 1), by(1)), false, None),
        (Write::Delete(key("a"), Condition::None), true, None),
        (Write::put(item("a", 1), Condition::Absent), true, Some(1)),
        (Write::put(item("a", 2), Condition::Absent), false, Some(1)),
        (Write::put(item("a", 2), by(2)), false, Some(1)),
        (Write::put(item("a", 2), by(1)), true, Some(2)),
        (Write::put(item("a", 3), Condition::None), true, Some(3)),
        (Write::Delete(key("a"), Condition::Absent), false, Some(3)),
        (Write::Delete(key("a"), by(2)), false, Some(3)),
        (Write::Delete(key("a"), by(3)), true, None),
    ] {
        let case = format!("{write:?}");
        let got = (happens(table, vec![write]).await, written_by(table, "a").await);
        assert_eq!(got, (happened, left), "{case}");
    }
}

async fn a_transaction_is_all_or_nothing(table: &dyn Table) {
    put(table, item("b", 1)).await;
    put(table, item("c", 1)).await;
    for (read, left) in [(9, [None, Some(1), Some(1)]), (1, [Some(2), None, Some(2)])] {
        let writes = vec![
            Write::put(item("a", 2), Condition::Absent),
            Write::Delete(key("b"), Condition::None),
            Write::put(item("c", 2), Condition::WrittenBy(WriteId(read))),
        ];
        assert_eq!(happens(table, writes).await, read == 1);
        assert_eq!(join_all(["a", "b", "c"].map(|sk| written_by(table, sk))).await, left);
    }
}

async fn of_racing_writes_exactly_one_wins(table: &dyn Table) {
    let race = |id: u64| {
        let writes = ["slot".to_owned(), format!("own/{id}")];
        happens(table, writes.map(|sk| Write::put(item(&sk, id), Condition::Absent)).into())
    };
    let won = join_all((0..8).map(race)).await;
    let winners: Vec<_> = (0..8).filter(|id| won[*id as usize]).collect();
    assert_eq!(winners.len(), 1);
    let items = table.range(&Range::whole("p".to_owned())).await.unwrap();
    assert_eq!(items.iter().map(|item| item.write.0).collect::<Vec<_>>(), [winners[0]; 2]);
}

async fn a_range_is_in_byte_order_within_one_partition(table: &dyn Table) {
    for sk in ["head", "e/2", "e/10", "e/1/x", "e/1", "E", "~run"] {
        put(table, item(sk, 1)).await;
    }
    put(table, Item { key: ItemKey { pk: "p2".to_owned(), ..key("e/3") }, ..item("", 1) }).await;
    let between = |from, to| Range::between("p".to_owned(), from, to);
    for (range, expected) in [
        (Range::whole("p".to_owned()), "E e/1 e/1/x e/10 e/2 head"),
        (between("e/10", "head"), "e/10 e/2 head"),
        (Range { limit: Some(2), ..between("e/", "head") }, "e/1 e/1/x"),
        (Range { limit: Some(2), backward: true, ..between("e/", "~run") }, "~run head"),
        (between("f", "g"), ""),
    ] {
        let keys = table.range(&range).await.unwrap().into_iter().map(|item| item.key.sk);
        assert_eq!(keys.collect::<Vec<_>>().join(" "), expected, "{range:?}");
    }
}

async fn a_range_without_a_limit_is_whole_however_large(table: &dyn Table) {
    for n in 0..8 {
        put(table, Item { body: "x".repeat(BODY_BYTES), ..item(&n.to_string(), n) }).await;
    }
    let items = table.range(&Range::whole("p".to_owned())).await.unwrap();
    assert_eq!(items.iter().map(|item| item.body.len()).collect::<Vec<_>>(), [BODY_BYTES; 8]);
}

async fn a_range_with_a_limit_ends_after_a_megabyte(table: &dyn Table) {
    for n in 0..8 {
        put(table, Item { body: "x".repeat(BODY_BYTES), ..item(&n.to_string(), n) }).await;
    }
    let items = table.range(&Range { limit: Some(8), ..Range::whole("p".to_owned()) }).await;
    assert!((2..=4).contains(&items.unwrap().len()));
}

async fn transactions_on_the_same_items_in_either_order_all_end(table: &dyn Table) {
    let both = |id: u64| {
        let keys = if id.is_multiple_of(2) { ["a", "b"] } else { ["b", "a"] };
        happens(table, keys.map(|sk| Write::put(item(sk, id), Condition::None)).into())
    };
    assert!(join_all((0..40).map(both)).await.contains(&true));
    assert_eq!(written_by(table, "a").await.unwrap(), written_by(table, "b").await.unwrap());
}

async fn the_due_index_follows_each_write(table: &dyn Table) {
    let due_at = |sk, shard: &str, at| Item {
        due: Some(Due { shard: shard.to_owned(), at: Time(at) }),
        ..item(sk, 1)
    };
    let due_by_100 = async || table.due("s", Time(100)).await.unwrap();
    for item in
        [due_at("a", "s", 100), due_at("b", "s", 9), due_at("c", "s", 101), due_at("d", "t", 1)]
    {
        put(table, item).await;
    }
    assert_eq!(due_by_100().await, [(key("b"), Time(9)), (key("a"), Time(100))]);

    put(table, item("a", 2)).await;
    delete(table, "b").await;
    put(table, due_at("c", "s", 50)).await;
    assert_eq!(due_by_100().await, [(key("c"), Time(50))]);
}

async fn a_search_finds_one_owners_listings_highest_first(table: &dyn Table) {
    for (order, owner, state, until) in [
        ("1", "ann", "working", 20),
        ("2", "ann", "failed", 20),
        ("3", "bob", "working", 20),
        ("4", "ann", "working", 10),
        ("5", "ann", "working", 11),
    ] {
        let labels = [("listState", state), ("listContext", "c"), ("listAgent", "a")];
        let labels = labels.map(|(name, label)| (name, label.to_owned()));
        let listing =
            Listing { owner: owner.into(), order: order.into(), labels, until: Time(until) };
        put(table, Item { listing: Some(listing), ..item(order, 1) }).await;
    }
    let all = Search {
        owner: "ann".into(),
        from: "0".into(),
        to: "~".into(),
        labels: vec![],
        now: Time(10),
    };
    let with = |name, label: &str| Search { labels: vec![(name, label.to_owned())], ..all.clone() };
    for (search, limit, found, count) in [
        (all.clone(), 9, "5 2 1", 3),
        (all.clone(), 2, "5 2", 3),
        (Search { from: "2".into(), to: "5".into(), ..all.clone() }, 9, "5 2", 2),
        (with("listState", "working"), 2, "5 1", 2),
        (with("listAgent", "b"), 9, "", 0),
    ] {
        let orders = table.search(&search, limit).await.unwrap().join(" ");
        assert_eq!((&*orders, table.count(&search).await.unwrap()), (found, count), "{search:?}");
    }
}

async fn a_window_counts_only_up_to_its_maximum(table: &dyn Table) {
    let add = async |calls, max_total, second, spent_marks: &[u64]| {
        let spent_marks = spent_marks.to_vec();
        let update = WindowUpdate { key: key("w"), calls, max_total, second, spent_marks };
        table.update_window(&update).await.unwrap()
    };
    let window =
        |total, marks: &[(u64, u64)]| Window { total, marks: marks.iter().copied().collect() };
    assert_eq!(add(2, 0, 10, &[]).await, (true, window(2, &[(10, 2)])));
    assert_eq!(add(1, 1, 11, &[10]).await, (false, window(2, &[(10, 2)])));
    assert_eq!(add(1, 2, 11, &[]).await, (true, window(3, &[(10, 2), (11, 3)])));
    assert_eq!(add(1, 9, 11, &[10]).await, (true, window(4, &[(11, 4)])));

    let racing = join_all((0..8).map(|_| add(1, 6, 12, &[]))).await;
    assert_eq!(racing.iter().filter(|(added, _)| *added).count(), 3);
    delete(table, "w").await;
    assert_eq!(add(1, 0, 13, &[]).await, (true, window(1, &[(13, 1)])));
}

async fn a_set_takes_members_up_to_its_capacity(table: &dyn Table) {
    let add = async |member| {
        let mut members = table.add_member(&key("s"), member, 2).await.unwrap()?;
        members.sort();
        Some(members.join(" "))
    };
    assert_eq!([add("a").await, add("b").await, add("b").await], [None, None, None]);
    assert_eq!(add("c").await.as_deref(), Some("a b"));
    let is_member = async |member| table.add_member(&key("s"), member, 0).await.unwrap().is_none();
    assert_eq!((is_member("a").await, is_member("c").await), (true, false));
    table.remove_members(&key("s"), vec!["a".to_owned(), "z".to_owned()]).await.unwrap();
    assert_eq!((add("c").await, add("d").await.as_deref()), (None, Some("b c")));

    table.remove_members(&key("s"), vec!["b".to_owned(), "c".to_owned()]).await.unwrap();
    assert!(!is_member("b").await);
    delete(table, "s").await;
    assert!(!is_member("b").await);
    let racing = join_all(["e", "f", "g", "h"].map(add)).await;
    assert_eq!(racing.iter().filter(|full| full.is_none()).count(), 2);
}
