//! A new database for one test, on the server that `tests/postgres.sh with` has started.

use postgres::Postgres;
use tokio_postgres::{Client, NoTls};

pub(crate) const KEY: &str = "0101010101010101010101010101010101010101010101010101010101010101";

pub(crate) async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

/// Its URL. Its own collation does not sort by bytes, as on most servers.
pub(crate) async fn create() -> String {
    let server = std::env::var("TEST_POSTGRES").expect("run this with `make test-postgres`");
    let name = format!("t{}", uuid::Uuid::new_v4().simple());
    let create = format!(
        "CREATE DATABASE {name} TEMPLATE template0 ENCODING UTF8 LOCALE_PROVIDER icu ICU_LOCALE 'en'"
    );
    connect(&format!("{server}/postgres")).await.batch_execute(&create).await.unwrap();
    format!("{server}/{name}")
}

pub(crate) async fn open(url: &str) -> Postgres {
    let database = Postgres::open(url.parse().unwrap(), KEY.parse().unwrap()).await.unwrap();
    database.migrate().await.unwrap();
    database
}
