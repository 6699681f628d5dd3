//! [`Secrets`] on Secrets Manager, and the staged versions that its rotation works with.

use std::collections::BTreeMap;

use async_trait::async_trait;
use aws_sdk_secretsmanager::Client;
use aws_sdk_secretsmanager::error::ProvideErrorMetadata;

use engine::ServiceError;
use engine::ports::{SecretWriter, Secrets};

use crate::{SdkConfig, call_failed};

const MISSING: &str = "ResourceNotFoundException";
/// What a secret in its deletion window answers.
const DELETED: &str = "InvalidRequestException";

const CURRENT: &str = "AWSCURRENT";
const PENDING: &str = "AWSPENDING";

/// The secrets of one stack. Their names are relative to it.
pub struct SecretsManager {
    client: Client,
    prefix: String,
    /// For the secrets that are created here. Without it they use the AWS managed key.
    kms_key: Option<String>,
}

impl SecretsManager {
    pub fn new(config: &SdkConfig, stack: &str) -> Self {
        Self { client: Client::new(config), prefix: format!("{stack}/"), kms_key: None }
    }

    pub fn with_kms_key(self, kms_key: Option<String>) -> Self {
        Self { kms_key, ..self }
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
            tracing::warn!(error = %call_failed("GetRandomPassword", error), "could not connect");
        }
    }

    async fn get(&self, name: &str) -> Result<Option<String>, ServiceError> {
        match self.client.get_secret_value().secret_id(self.id(name)).send().await {
            Ok(output) => Ok(output.secret_string),
            Err(error) if is_gone(error.code()) => Ok(None),
            Err(error) => Err(call_failed("GetSecretValue", error)),
        }
    }

    async fn get_many(
        &self,
        names: &[String],
    ) -> Result<BTreeMap<String, Option<String>>, ServiceError> {
        if names.is_empty() {
            return Ok(BTreeMap::new());
        }
        let ids = names.iter().map(|name| self.id(name)).collect();
        let output =
            self.client.batch_get_secret_value().set_secret_id_list(Some(ids)).send().await;
        let output = output.map_err(|error| call_failed("BatchGetSecretValue", error))?;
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
}

#[async_trait]
impl SecretWriter for SecretsManager {
    async fn put(&self, name: &str, value: &str) -> Result<(), ServiceError> {
        let id = self.id(name);
        let put = || self.client.put_secret_value().secret_id(&id).secret_string(value).send();
        let outcome = match put().await {
            Err(error) if error.code() == Some(MISSING) => {
                let create = self.client.create_secret().name(&id).secret_string(value);
                let created = create.set_kms_key_id(self.kms_key.clone()).send().await;
                return created.map(drop).map_err(|error| call_failed("CreateSecret", error));
            }
            Err(error) if error.code() == Some(DELETED) => {
                let restored = self.client.restore_secret().secret_id(&id).send().await;
                restored.map_err(|error| call_failed("RestoreSecret", error))?;
                put().await
            }
            outcome => outcome,
        };
        outcome.map(drop).map_err(|error| call_failed("PutSecretValue", error))
    }

    async fn delete(&self, name: &str) -> Result<(), ServiceError> {
        let id = self.id(name);
        let secret = match self.client.describe_secret().secret_id(&id).send().await {
            Ok(secret) if secret.deleted_date.is_none() => secret,
            Err(error) if !is_gone(error.code()) => {
                return Err(call_failed("DescribeSecret", error));
            }
            _ => return Ok(()),
        };
        // A namesake that restores this secret must inherit neither its readers nor its schedule.
        let unshared = self.client.delete_resource_policy().secret_id(&id).send().await;
        if let Some(error) = unshared.err().filter(|error| !is_gone(error.code())) {
            return Err(call_failed("DeleteResourcePolicy", error));
        }
        if secret.rotation_enabled == Some(true) {
            let canceled = self.client.cancel_rotate_secret().secret_id(&id).send().await;
            canceled.map_err(|error| call_failed("CancelRotateSecret", error))?;
        }
        let delete = self.client.delete_secret().secret_id(id).recovery_window_in_days(7);
        match delete.send().await {
            Err(error) if !is_gone(error.code()) => Err(call_failed("DeleteSecret", error)),
            _ => Ok(()),
        }
    }
}

/// One version of a secret.
pub struct SecretVersion {
    /// The secret's name within the stack. Unset if it is not one of the stack's.
    pub name: Option<String>,
    pub id: String,
    pub value: String,
}

/// A rotation names its secret by ARN, and the new version by an id of its own.
impl SecretsManager {
    pub async fn current_version(&self, arn: &str) -> Result<SecretVersion, ServiceError> {
        let output = self.client.get_secret_value().secret_id(arn).send().await;
        let output = output.map_err(|error| call_failed("GetSecretValue", error))?;
        Ok(SecretVersion {
            name: output.name().and_then(|it| it.strip_prefix(&self.prefix)).map(str::to_owned),
            id: output.version_id.unwrap_or_default(),
            value: output.secret_string.unwrap_or_default(),
        })
    }

    /// The value of a version, if that has been written.
    pub async fn version(&self, arn: &str, id: &str) -> Result<Option<String>, ServiceError> {
        match self.client.get_secret_value().secret_id(arn).version_id(id).send().await {
            Ok(output) => Ok(output.secret_string),
            Err(error) if error.code() == Some(MISSING) => Ok(None),
            Err(error) => Err(call_failed("GetSecretValue", error)),
        }
    }

    /// Writes a version that readers do not get yet.
    pub async fn put_pending(&self, arn: &str, id: &str, value: &str) -> Result<(), ServiceError> {
        let put = self.client.put_secret_value().secret_id(arn).secret_string(value);
        let sent = put.client_request_token(id).version_stages(PENDING).send().await;
        sent.map(drop).map_err(|error| call_failed("PutSecretValue", error))
    }

    /// Makes version `id` the one that readers get, in place of `replaced`.
    pub async fn promote(&self, arn: &str, id: &str, replaced: &str) -> Result<(), ServiceError> {
        let update =
            self.client.update_secret_version_stage().secret_id(arn).version_stage(CURRENT);
        let sent = update.move_to_version_id(id).remove_from_version_id(replaced).send().await;
        sent.map(drop).map_err(|error| call_failed("UpdateSecretVersionStage", error))
    }

    /// A version that stays pending blocks later rotations.
    pub async fn end_pending(&self, arn: &str, id: &str) -> Result<(), ServiceError> {
        let described = self.client.describe_secret().secret_id(arn).send().await;
        let described = described.map_err(|error| call_failed("DescribeSecret", error))?;
        let stages = described.version_ids_to_stages().and_then(|all| all.get(id));
        if !stages.is_some_and(|stages| stages.iter().any(|stage| stage == PENDING)) {
            return Ok(());
        }
        let update =
            self.client.update_secret_version_stage().secret_id(arn).version_stage(PENDING);
        let sent = update.remove_from_version_id(id).send().await;
        sent.map(drop).map_err(|error| call_failed("UpdateSecretVersionStage", error))
    }
}
