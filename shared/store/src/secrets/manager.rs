use std::collections::BTreeMap;

use async_trait::async_trait;
use aws_sdk_secretsmanager::Client;
use aws_sdk_secretsmanager::error::ProvideErrorMetadata;

use super::Secrets;
use crate::Error;

const MISSING: &str = "ResourceNotFoundException";
/// What a secret in its deletion window answers.
const DELETED: &str = "InvalidRequestException";

pub struct SecretsManager {
    pub client: Client,
    prefix: String,
    /// For the secrets that are created here. Without it they use the AWS managed key.
    kms_key: Option<String>,
}

impl SecretsManager {
    pub fn new(config: &aws_config::SdkConfig, stack: &str, kms_key: Option<String>) -> Self {
        Self { client: Client::new(config), prefix: format!("{stack}/"), kms_key }
    }

    fn id(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

fn is_gone(code: Option<&str>) -> bool {
    matches!(code, Some(MISSING | DELETED))
}

#[async_trait]
impl Secrets for SecretsManager {
    /// The SDK connects only to make a call, and this one reads nothing.
    async fn connect(&self) {
        if let Err(error) = self.client.get_random_password().send().await {
            tracing::warn!(error = %Error::of_call("GetRandomPassword", &error), "could not connect");
        }
    }

    async fn get(&self, name: &str) -> Result<Option<String>, Error> {
        match self.client.get_secret_value().secret_id(self.id(name)).send().await {
            Ok(output) => Ok(output.secret_string),
            Err(error) if is_gone(error.code()) => Ok(None),
            Err(error) => Err(Error::of_call("GetSecretValue", &error)),
        }
    }

    async fn get_many(&self, names: &[String]) -> Result<BTreeMap<String, Option<String>>, Error> {
        if names.is_empty() {
            return Ok(BTreeMap::new());
        }
        let ids = names.iter().map(|name| self.id(name)).collect();
        let output =
            self.client.batch_get_secret_value().set_secret_id_list(Some(ids)).send().await;
        let output = output.map_err(|error| Error::of_call("BatchGetSecretValue", &error))?;
        // The call succeeds even when single secrets fail, and a failure must not read as absence.
        let gone = output
            .errors()
            .iter()
            .filter(|error| is_gone(error.error_code()))
            .map(|error| (error.secret_id(), None));
        let found =
            output.secret_values().iter().map(|entry| (entry.name(), entry.secret_string.clone()));
        let named = found
            .chain(gone)
            .filter_map(|(id, value)| Some((id?.strip_prefix(&self.prefix)?.to_owned(), value)));
        Ok(named.collect())
    }

    async fn put(&self, name: &str, value: &str) -> Result<(), Error> {
        let id = self.id(name);
        let put = || self.client.put_secret_value().secret_id(&id).secret_string(value).send();
        let outcome = match put().await {
            Err(error) if error.code() == Some(MISSING) => {
                let create = self.client.create_secret().name(&id).secret_string(value);
                let created = create.set_kms_key_id(self.kms_key.clone()).send().await;
                return created.map(drop).map_err(|error| Error::of_call("CreateSecret", &error));
            }
            Err(error) if error.code() == Some(DELETED) => {
                let restored = self.client.restore_secret().secret_id(&id).send().await;
                restored.map_err(|error| Error::of_call("RestoreSecret", &error))?;
                put().await
            }
            outcome => outcome,
        };
        outcome.map(drop).map_err(|error| Error::of_call("PutSecretValue", &error))
    }

    async fn delete(&self, name: &str) -> Result<(), Error> {
        let id = self.id(name);
        let secret = match self.client.describe_secret().secret_id(&id).send().await {
            Ok(secret) if secret.deleted_date.is_none() => secret,
            Err(error) if !is_gone(error.code()) => {
                return Err(Error::of_call("DescribeSecret", &error));
            }
            _ => return Ok(()),
        };
        // A namesake that restores this secret must inherit neither its readers nor its schedule.
        let unshared = self.client.delete_resource_policy().secret_id(&id).send().await;
        if let Some(error) = unshared.err().filter(|error| !is_gone(error.code())) {
            return Err(Error::of_call("DeleteResourcePolicy", &error));
        }
        if secret.rotation_enabled == Some(true) {
            let canceled = self.client.cancel_rotate_secret().secret_id(&id).send().await;
            canceled.map_err(|error| Error::of_call("CancelRotateSecret", &error))?;
        }
        let delete = self.client.delete_secret().secret_id(id).recovery_window_in_days(7);
        match delete.send().await {
            Err(error) if !is_gone(error.code()) => Err(Error::of_call("DeleteSecret", &error)),
            _ => Ok(()),
        }
    }
}
