//! An agent's key and headers, read from their secrets.

use domain::config::Agent;
use domain::outbound::NO_TOKEN;
use domain::token::Token;
use domain::{Failure, Head, Tenant};

use super::Worker;
use crate::config::{Reading, TaskAgent};
use crate::ports::{Caller, Credentials, key_secret};
use crate::{Freshness, ServiceError};

impl Worker {
    pub(super) async fn credentials(
        &self,
        tenant: &Tenant,
        agent: &Agent,
        freshness: Freshness,
    ) -> Result<Credentials, ServiceError> {
        let read = async |name: &Option<String>| match name {
            Some(name) => self.key(key_secret(tenant, name), freshness).await.map(Some),
            None => Ok(None),
        };
        let (key, headers) = tokio::try_join!(biased; read(&agent.key), read(&agent.headers))?;
        let headers = headers.map(|json| serde_json::from_str(json.reveal())).transpose()?;
        let (headers, auth, ca) =
            (headers.unwrap_or_default(), agent.auth.clone(), agent.ca.clone());
        Ok(Credentials { key, headers, auth, ca, obtained: Default::default() })
    }

    /// For a run that may have begun before its agent's key was replaced. A server may show a run
    /// only to the key that started it, so the oldest that it still takes is used.
    pub(super) async fn credentials_for_run(
        &self,
        task: &Head,
        TaskAgent { newest, older, revision }: &TaskAgent,
    ) -> Result<Credentials, ServiceError> {
        let (tenant, freshness) = (&task.owner.tenant, Freshness::AtLeast(*revision));
        for agent in older {
            let Ok(credentials) = self.credentials(tenant, agent, freshness).await else {
                continue;
            };
            let backend = self.ports.backends.open(&agent.backend, &credentials, Caller::of(task));
            let failure = backend.probe().await.err();
            if !failure.is_some_and(|failure| is_outdated(&failure, agent, newest)) {
                return Ok(credentials);
            }
        }
        self.credentials(tenant, newest, freshness).await
    }

    async fn key(&self, secret: String, freshness: Freshness) -> Result<Token, ServiceError> {
        let now = self.engine.now();
        if let Some(key) = self.keys.get(&secret).and_then(|it| it.usable(freshness, now)) {
            return Ok(key);
        }
        let missing =
            || ServiceError::unavailable(format!("the secret {secret} is missing; run `apply`"));
        let key = Token::new(&self.engine.ports.secrets.get(&secret).await?.ok_or_else(missing)?);
        let revision = if let Freshness::AtLeast(revision) = freshness { revision } else { 0 };
        self.keys.insert(secret, Reading { value: key.clone(), at: now, revision });
        Ok(key)
    }
}

/// Whether a probe's failure shows that the `newest` credentials would do better than the `old`.
fn is_outdated(failure: &Failure, old: &Agent, newest: &Agent) -> bool {
    let [old_client, new_client] = [old, newest].map(|it| it.auth.as_ref()?.client_id());
    matches!(failure.status(), Some(401 | 403))
        || failure.reason == NO_TOKEN
        // The same client sees the same runs, and its old token endpoint may be gone.
        || (old_client.is_some() && old_client == new_client)
}
