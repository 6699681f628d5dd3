//! Secrets Manager's four rotation steps for a peer's token. Each is safe to repeat.

use aws::SecretsManager;
use domain::audit::AuditRecord;
use domain::token::{PeerSecret, Token};
use engine::Engine;
use engine::ports::owner_of_token_secret;
use runtime::Error;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Rotation {
    secret_id: String,
    /// The id of the new version.
    client_request_token: String,
    step: RotationStep,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
enum RotationStep {
    #[serde(rename = "createSecret")]
    Create,
    #[serde(rename = "setSecret")]
    Set,
    #[serde(rename = "testSecret")]
    Test,
    #[serde(rename = "finishSecret")]
    Finish,
}

pub(crate) async fn handle(
    engine: &Engine,
    secrets: &SecretsManager,
    Rotation { secret_id: arn, client_request_token: version, step }: &Rotation,
) -> Result<(), Error> {
    let current_version = secrets.current_version(arn).await?;
    let owner = current_version.name.as_deref().and_then(owner_of_token_secret);
    let (tenant, peer) = owner.ok_or("this is not a peer secret of this stack")?;
    // Only targets that start with this are logged, and a binary's own does not.
    tracing::info!(target: "a2a_gateway", %tenant, %peer, ?step, "rotating a token");
    // There is no other system to try the token on. AWS also calls this step alone, with a version
    // of its own, when a schedule is set up without rotating.
    if *step == RotationStep::Test {
        return Ok(());
    }
    if current_version.id == *version {
        return Ok(secrets.end_pending(arn, version).await?);
    }
    let current = PeerSecret::parse(&current_version.value);
    let pending = secrets.version(arn, version).await?.as_deref().map(PeerSecret::parse);
    let replaces_current = |pending: &PeerSecret| {
        pending.previous.as_ref().map(|it| it.sha256.clone())
            == current.token.as_ref().map(Token::digest)
    };
    match (step, pending) {
        (RotationStep::Create, None) => {
            let next = engine.next_secret(&tenant, &peer, &current).await?;
            // A schedule must not bring a revoked peer back.
            let next = if current.token.is_some() { next } else { PeerSecret::default() };
            secrets.put_pending(arn, version, &next.to_value()).await?;
        }
        (RotationStep::Create | RotationStep::Test, Some(_)) => {}
        (_, None) => return Err("createSecret has not run for this version".into()),
        // Finishing now would undo a revocation or a replacement made since createSecret.
        (_, Some(pending)) if !replaces_current(&pending) => {
            secrets.end_pending(arn, version).await?;
            return Err("the token was changed during this rotation, which is abandoned".into());
        }
        // Tells ingress that the token is real, should it arrive before a fresh read is due.
        (RotationStep::Set, Some(pending)) => {
            if let Some(token) = &pending.token {
                engine.store.peers.record_token(&tenant, &peer, token, engine.now()).await?;
            }
        }
        (RotationStep::Finish, Some(_)) => {
            let record = AuditRecord {
                by: "Secrets Manager".to_owned(),
                ..AuditRecord::of_token(&peer, "rotated")
            };
            let kept = (&tenant, engine.existing_config(&tenant).await?.audit_days);
            let promote = secrets.promote(arn, version, &current_version.id);
            // A revoked peer stays so, which is no change.
            match current.token {
                Some(_) => engine.audited(kept, record, promote).await?,
                None => promote.await?,
            }
            secrets.end_pending(arn, version).await?;
        }
    }
    Ok(())
}
