//! [`Secrets`] in a table of their own.

use std::collections::BTreeMap;

use async_trait::async_trait;
use engine::ServiceError;
use engine::ports::{SecretWriter, Secrets};
use tokio_postgres::types::Type;

use crate::Postgres;
use crate::pool::{Priority, column};

fn place(name: &str) -> String {
    format!("secret {name}")
}

#[async_trait]
impl Secrets for Postgres {
    async fn get(&self, name: &str) -> Result<Option<String>, ServiceError> {
        let mut values = self.get_many(&[name.to_owned()]).await?;
        values.remove(name).ok_or_else(|| ServiceError::unreadable(format!("the secret {name}")))
    }

    async fn get_many(
        &self,
        names: &[String],
    ) -> Result<BTreeMap<String, Option<String>>, ServiceError> {
        let sql = "SELECT name, encrypted FROM a2a_gateway.secrets WHERE name = ANY ($1)";
        let mut values: BTreeMap<_, _> = names.iter().map(|name| (name.clone(), None)).collect();
        for row in self.read(Priority::High, sql, &[(&names, Type::TEXT_ARRAY)]).await? {
            let name: String = column(&row, 0)?;
            match self.decrypt(&place(&name), column(&row, 1)?).await {
                Ok(value) => values.insert(name, Some(value)),
                Err(error) if error.may_be_retried() => return Err(error),
                Err(_) => values.remove(&name),
            };
        }
        Ok(values)
    }
}

#[async_trait]
impl SecretWriter for Postgres {
    async fn put(&self, name: &str, value: &str) -> Result<(), ServiceError> {
        let sql = "INSERT INTO a2a_gateway.secrets VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET encrypted = $2";
        let encrypted = self.encrypt(&place(name), value.to_owned())?;
        self.pool.query(sql, &[(&name, Type::TEXT), (&encrypted, Type::BYTEA)]).await.map(drop)
    }

    async fn delete(&self, name: &str) -> Result<(), ServiceError> {
        let sql = "DELETE FROM a2a_gateway.secrets WHERE name = $1";
        self.pool.query(sql, &[(&name, Type::TEXT)]).await.map(drop)
    }
}
