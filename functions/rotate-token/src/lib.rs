//! Secrets Manager's four rotation steps for a peer's token. Each is safe to repeat.

use std::time::Duration;

use aws_sdk_secretsmanager::Client;
use aws_sdk_secretsmanager::error::ProvideErrorMetadata;
use domain::token::{PeerSecret, Token};
use domain::{PeerName, Tenant};
use runtime::Error;
use serde::Deserialize;
use store::Store;

const CURRENT: &str = "AWSCURRENT";
const PENDING: &str = "AWSPENDING";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Rotation {
    secret_id: String,
    /// The id of the new version.
    client_request_token: String,
    step: Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
enum Step {
    #[serde(rename = "createSecret")]
    Create,
    #[serde(rename = "setSecret")]
    Set,
    #[serde(rename = "testSecret")]
    Test,
    #[serde(rename = "finishSecret")]
    Finish,
}

pub struct Rotator {
    pub store: Store,
    pub client: Client,
    pub stack: String,
}

impl Rotator {
    pub async fn handle(&self, rotation: &Rotation) -> Result<(), Error> {
        let output = self.client.get_secret_value().secret_id(&rotation.secret_id).send().await;
        let output = output.map_err(|error| store::Error::of_call("GetSecretValue", &error))?;
        let (tenant, peer) =
            self.owner(output.name()).ok_or("this is not a peer secret of this stack")?;
        tracing::info!(%tenant, %peer, step = ?rotation.step, "rotating a token");
        // There is no other system to try the token on. AWS also calls this step alone, with a
        // version of its own, when a schedule is set up without rotating.
        if rotation.step == Step::Test {
            return Ok(());
        }
        let current = PeerSecret::parse(output.secret_string().unwrap_or_default());
        let current_version = output.version_id().unwrap_or_default();
        if current_version == rotation.client_request_token {
            return self.drop_pending_label(rotation).await;
        }

        let Some(pending) = self.pending(rotation).await? else {
            if rotation.step != Step::Create {
                return Err("createSecret has not run for this version".into());
            }
            return self.create(rotation, &tenant, &peer, &current).await;
        };
        if rotation.step == Step::Create {
            return Ok(());
        }
        // Finishing now would undo a revocation or a replacement made since createSecret.
        let replaces = pending.previous.as_ref().map(|previous| previous.sha256.clone());
        if replaces != current.token.as_ref().map(Token::digest) {
            self.drop_pending_label(rotation).await?;
            return Err("the token was changed during this rotation, which is abandoned".into());
        }
        match (rotation.step, &pending.token) {
            // Tells ingress that the token is real, should it arrive before a fresh read is due.
            (Step::Set, Some(token)) => Ok(self.store.record_token(&tenant, &peer, token).await?),
            (Step::Finish, _) => {
                let promote =
                    self.client.update_secret_version_stage().secret_id(&rotation.secret_id);
                let promote = promote
                    .version_stage(CURRENT)
                    .move_to_version_id(&rotation.client_request_token);
                let promoted = promote.remove_from_version_id(current_version).send().await;
                promoted
                    .map_err(|error| store::Error::of_call("UpdateSecretVersionStage", &error))?;
                self.drop_pending_label(rotation).await
            }
            _ => Ok(()),
        }
    }

    fn owner(&self, name: Option<&str>) -> Option<(Tenant, PeerName)> {
        let (tenant, peer) =
            name?.strip_prefix(&self.stack)?.strip_prefix('/')?.split_once("/peers/")?;
        Some((tenant.parse().ok()?, peer.parse().ok()?))
    }

    async fn pending(&self, rotation: &Rotation) -> Result<Option<PeerSecret>, Error> {
        let get = self.client.get_secret_value().secret_id(&rotation.secret_id);
        match get.version_id(&rotation.client_request_token).send().await {
            Ok(output) => Ok(output.secret_string().map(PeerSecret::parse)),
            Err(error) if error.code() == Some("ResourceNotFoundException") => Ok(None),
            Err(error) => Err(store::Error::of_call("GetSecretValue", &error).into()),
        }
    }

    async fn create(
        &self,
        rotation: &Rotation,
        tenant: &Tenant,
        peer: &PeerName,
        current: &PeerSecret,
    ) -> Result<(), Error> {
        let config =
            self.store.tenant(tenant, u64::MAX).await?.ok_or("the tenant has no configuration")?;
        let until = self.store.now() + Duration::from_secs(config.token_overlap_minutes * 60);
        // A schedule must not bring a revoked peer back.
        let next = match current.token {
            Some(_) => current.rotated(self.store.issue_token(peer), until),
            None => PeerSecret::default(),
        };
        let put = self
            .client
            .put_secret_value()
            .secret_id(&rotation.secret_id)
            .secret_string(next.to_value());
        let put = put.client_request_token(&rotation.client_request_token).version_stages(PENDING);
        put.send().await.map_err(|error| store::Error::of_call("PutSecretValue", &error))?;
        Ok(())
    }

    /// A stranded AWSPENDING blocks later rotations.
    async fn drop_pending_label(&self, rotation: &Rotation) -> Result<(), Error> {
        let described = self.client.describe_secret().secret_id(&rotation.secret_id).send().await;
        let described =
            described.map_err(|error| store::Error::of_call("DescribeSecret", &error))?;
        let stages = described
            .version_ids_to_stages()
            .and_then(|all| all.get(&rotation.client_request_token));
        if stages.is_some_and(|stages| stages.iter().any(|stage| stage == PENDING)) {
            let update = self.client.update_secret_version_stage().secret_id(&rotation.secret_id);
            let update = update
                .version_stage(PENDING)
                .remove_from_version_id(&rotation.client_request_token);
            update
                .send()
                .await
                .map_err(|error| store::Error::of_call("UpdateSecretVersionStage", &error))?;
        }
        Ok(())
    }
}
