//! The tables and the secret key.

use engine::ports::Table;
use engine::ports::table::{Condition, Item, ItemKey, Write};
use futures_util::future::join_all;
use serde_json::json;

use super::{Site, output};
use crate::database::{self, KEY};
use crate::support::*;

const VARIABLE: &str = "A2A_GATEWAY_SECRET_KEY";
const OTHER_KEY: &str = "ABABABABABABABABABABABABABABABABABABABABABABABABABABABABABABABAB";
const TABLES: &str = "pg_tables WHERE schemaname = 'a2a_gateway'";

#[tokio::test]
#[ignore = "make test-postgres"]
async fn only_an_apply_makes_the_tables_and_several_may_at_once() {
    let site = Site::new().await;
    for command in [&["serve", "--listen", "127.0.0.1:0"][..], &["peer", "list"]] {
        assert!(site.run(command).await.unwrap_err().contains("`a2a-gateway apply FILE` makes"));
    }
    let planned = site.run(&["apply", "gateway.json5", "--dry-run"]).await.unwrap();
    assert!(planned.contains("+ peer ann") && site.run(&["apply", "none.json5"]).await.is_err());
    assert_eq!(site.count(TABLES).await, 0);

    let applies = join_all((0..4).map(|_| site.run(&["apply", "gateway.json5"]))).await;
    let printed: Vec<_> =
        applies.into_iter().map(Result::unwrap).filter(|it| it.contains("Token of")).collect();
    let (_server, ann) = site.serve(&[]).await;
    assert!(printed.len() == 1 && printed[0].contains(&ann.token), "{printed:?}");
    assert_eq!(answer(&ann.send("hi", json!({})).await), "hi");

    let sql = database::connect(&site.url).await;
    sql.batch_execute("INSERT INTO a2a_gateway.migrations VALUES (999)").await.unwrap();
    assert!(site.run(&["serve"]).await.unwrap_err().contains("upgrade a2a-gateway"));
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn a_role_that_may_not_make_the_tables_is_told_what_it_needs() {
    let (mut site, role) = (Site::new().await, format!("r{}", uuid::Uuid::new_v4().simple()));
    let sql = database::connect(&site.url).await;
    sql.batch_execute(&format!("CREATE ROLE {role} LOGIN")).await.unwrap();
    site.url = site.url.replacen("//test@", &format!("//{role}@"), 1);
    let refusal = site.run(&["apply", "gateway.json5"]).await.unwrap_err();
    assert!(refusal.contains("role must own the database"), "{refusal}");

    sql.batch_execute(&format!("CREATE SCHEMA a2a_gateway AUTHORIZATION {role}")).await.unwrap();
    assert!(site.run(&["apply", "gateway.json5"]).await.unwrap().contains("Token of ann"));
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn a_wrong_or_missing_key_is_named_and_changes_nothing() {
    let site = Site::applied(json!({})).await;
    site.write_config(json!({ "name": "changed" }));
    let sql = database::connect(&site.url).await;
    let everything = async || -> String {
        let rows = "SELECT string_agg(row, '' ORDER BY row) FROM (SELECT t::text FROM a2a_gateway.items t
            UNION SELECT t::text FROM a2a_gateway.secrets t UNION SELECT t::text FROM a2a_gateway.data_keys t) r (row)";
        sql.query_one(rows, &[]).await.unwrap().get(0)
    };
    let before = everything().await;
    for (key, problem) in
        [("", "is not set"), ("hunter2", "64 hexadecimal digits"), (OTHER_KEY, "is not the key")]
    {
        for command in
            [&["serve", "--listen", "127.0.0.1:0"][..], &["apply", "gateway.json5"], &["rekey"]]
        {
            let error = output(site.command(command).env(VARIABLE, key)).await.unwrap_err();
            assert!(
                error.contains(VARIABLE) && error.contains(problem) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
    assert_eq!(everything().await, before);
    let as_typed = format!(" {KEY}\r\n");
    assert!(output(site.command(&["peer", "list"]).env(VARIABLE, as_typed)).await.is_ok());
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn the_key_is_changed_under_a_running_server() {
    let (site, both) = (Site::applied(json!({})).await, format!("{OTHER_KEY},{KEY}"));
    let with = async |keys: &str, command: &[&str]| {
        output(site.command(command).env(VARIABLE, keys)).await
    };
    let (mut old, ann) = site.serve(&[]).await;
    let earlier = ann.send("earlier", json!({})).await;
    assert!(
        with(&both, &["rekey"])
            .await
            .unwrap_err()
            .contains("1 of 1 running servers lack the new key")
    );
    old.process.terminate();
    eventually("the stop", async || old.process.exit()).await;

    let server = site.start(site.command(&["serve"]).env(VARIABLE, &both)).await;
    let ann = Peer { base: format!("http://{}/", server.listen), ..ann };
    with(&both, &["rekey"]).await.unwrap();
    assert!(with(&both, &["rekey"]).await.unwrap_err().contains("already has the first key"));
    assert!(with(KEY, &["peer", "list"]).await.unwrap_err().contains("is not the key"));
    let token = with(OTHER_KEY, &["peer", "rotate", "ann"]).await.unwrap();
    let ann = ann.with_token(token.trim());
    assert_eq!(ann.get(&earlier).await, earlier);
    let later = ann.send("later", json!({})).await;
    assert_eq!(site.mock.last_run().headers["authorization"], format!("Bearer {SECRET}"));
    let shown = with(OTHER_KEY, &["tasks", "show", later["id"].as_str().unwrap()]).await;
    assert!(shown.unwrap().ends_with("later\n"));
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn a_server_deletes_what_has_expired_and_nothing_else() {
    let site = Site::applied(json!({})).await;
    let table = database::open(&site.url).await;
    let put = |number: u64| {
        let expires = [None, Some(u64::MAX), Some(1)][number.min(2) as usize].map(domain::Time);
        let key = ItemKey { pk: "old".to_owned(), sk: number.to_string() };
        Write::put(Item::of_text(key, domain::WriteId(1), String::new(), expires), Condition::None)
    };
    table.write((0..5000).map(put).collect()).await.unwrap();
    let _server = site.serve(&[]).await;
    let left = async || site.count("a2a_gateway.items WHERE pk = 'old'").await;
    assert_eq!(
        eventually("the deletes", async || Some(left().await).filter(|it| *it <= 2)).await,
        2
    );
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn check_knows_the_limits_of_each_deployment() {
    let site = Site::new().await;
    site.write_config(json!({ "defaults": { "openai": { "timeoutMs": 3_600_000 } } }));
    site.run(&["check", "gateway.json5"]).await.unwrap();
    let on_lambda = output(cli(site.folder.path()).args(["check", "gateway.json5"])).await;
    assert!(on_lambda.unwrap_err().contains("a worker lives 900 s"));
    let both = ["--stack", "prod", "peer", "list", "--database", &site.url];
    assert!(site.run(&both).await.unwrap_err().contains("cannot be used with"));
    site.write_config(json!({ "advertisedGrpc": "https://gateway.example.com" }));
    assert!(
        site.run(&["check", "gateway.json5"]).await.unwrap_err().contains("expected host:port")
    );
}
