use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use backends::Credentials;
use domain::config::Agent;
use domain::token::Token;
use domain::{Tenant, Time};
use store::{Error, secrets};

use crate::Worker;

/// A changed key is in use within 30 s.
const FRESH: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct Cache(Mutex<BTreeMap<String, Cached>>);

struct Cached {
    value: Token,
    read: Time,
    /// Of the configuration that was in force then.
    revision: u64,
}

impl Worker {
    /// The agent's key and headers.
    pub(crate) async fn credentials(
        &self,
        tenant: &Tenant,
        agent: &Agent,
        revision: u64,
    ) -> Result<Credentials, Error> {
        let read = async |name: &Option<String>| match name {
            Some(name) => {
                self.secret(secrets::backend_secret(tenant, name), revision).await.map(Some)
            }
            None => Ok(None),
        };
        let (key, headers) = tokio::try_join!(biased; read(&agent.key), read(&agent.headers))?;
        let headers = headers.map(|json| serde_json::from_str(json.reveal())).transpose()?;
        Ok(Credentials { key, headers: headers.unwrap_or_default() })
    }

    async fn secret(&self, name: String, revision: u64) -> Result<Token, Error> {
        let cache = || self.secrets.0.lock().unwrap_or_else(PoisonError::into_inner);
        let now = self.store.now();
        if let Some(cached) = cache().get(&name)
            && now < cached.read + FRESH
            && cached.revision == revision
        {
            return Ok(cached.value.clone());
        }
        let missing = || Error::Unavailable(format!("the secret {name} is missing; run `apply`"));
        let value = Token::new(&self.store.secrets.get(&name).await?.ok_or_else(missing)?);
        cache().insert(name, Cached { value: value.clone(), read: now, revision });
        Ok(value)
    }
}
