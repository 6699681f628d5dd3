//! Signed cards, and the keys that sign them.
//!
//! The next key is published before it is used, so a verifier that caches the JWKS has it in time.

use std::collections::BTreeMap;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use domain::Scope;
use domain::audit::{AuditKind, AuditRecord};
use domain::card::{self, signing};
use domain::config::TenantConfig;
use domain::token::Token;
use protocol::Json;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ControlError, OldTokens, Operator, refuse};
use crate::ServiceError;
use crate::ports::card_keys_secret;
use crate::ports::table::BODY_BYTES;
use crate::store::Document;

/// The value of the secret.
#[derive(Serialize, Deserialize)]
struct SigningKeys {
    current: Token,
    next: Token,
    /// Only its public half, for the cards that callers have cached.
    previous: Option<Value>,
}

/// What an apply does to the signed cards.
#[derive(Default)]
pub(super) struct CardChanges {
    new_keys: Option<SigningKeys>,
    put: BTreeMap<Document, String>,
    delete: Vec<Document>,
}

impl CardChanges {
    /// Whether signing is turned off, which deletes the keys.
    pub(super) fn end_signing(&self) -> bool {
        self.delete.contains(&Document::Keys)
    }

    pub(super) fn line(&self) -> Option<String> {
        let sign = match self {
            Self { new_keys: Some(_), .. } => '+',
            _ if self.end_signing() => '-',
            _ if self.put.is_empty() && self.delete.is_empty() => return None,
            _ => '~',
        };
        Some(format!("{sign} signed cards"))
    }
}

/// A card with its signatures' headers, but not the signatures, which differ each time.
fn comparable(text: &str) -> Value {
    let mut document: Value = serde_json::from_str(text).unwrap_or_default();
    let signatures = document.get_mut("signatures").and_then(Value::as_array_mut);
    signatures.into_iter().flatten().for_each(|it| *it = it["protected"].take());
    document
}

impl Operator {
    /// What it takes to have the cards of `config` signed, or none. `origin` is the gateway's URL.
    pub(super) async fn card_changes(
        &self,
        config: &TenantConfig,
        origin: &str,
    ) -> Result<CardChanges, ControlError> {
        let stored = self.engine.store.cards.all(&self.tenant).await?;
        let mut changes = CardChanges::default();
        if config.sign_cards {
            let agents = config.expose_agents.iter().cloned().map(Some);
            let cards = agents.chain([None]).filter_map(|agent| {
                let scope = Scope { tenant: self.tenant.clone(), agent };
                Some((Document::Card(scope.agent.clone()), card::public(config, &scope, origin)?))
            });
            let old_keys = self.signing_keys().await?;
            let is_new = old_keys.is_none();
            let keys = old_keys.map_or_else(|| self.new_signing_keys(), Ok)?;
            changes.put = self.signed(cards.collect(), &keys)?;
            changes.new_keys = is_new.then_some(keys);
        }
        changes.delete =
            stored.keys().filter(|it| !changes.put.contains_key(it)).cloned().collect();
        changes.put.retain(|document, text| {
            stored.get(document).is_none_or(|old| comparable(old) != comparable(text))
        });
        Ok(changes)
    }

    /// Before the configuration that needs them.
    pub(super) async fn put_cards(&self, changes: &CardChanges) -> Result<(), ServiceError> {
        if let Some(keys) = &changes.new_keys {
            self.secrets.put(&card_keys_secret(&self.tenant), Json::of(keys).as_str()).await?;
        }
        for (document, text) in &changes.put {
            self.engine.store.cards.put(&self.tenant, document, text).await?;
        }
        Ok(())
    }

    /// After the configuration that no longer needs them. The JWKS goes last, since it tells a
    /// later apply that there is a secret to delete.
    pub(super) async fn delete_cards(&self, changes: &CardChanges) -> Result<(), ServiceError> {
        if changes.end_signing() {
            self.secrets.delete(&card_keys_secret(&self.tenant)).await?;
        }
        for document in changes.delete.iter().rev() {
            self.engine.store.cards.delete(&self.tenant, document).await?;
        }
        Ok(())
    }

    /// Signs the stored cards with the next key, or after a leak with a new one. Returns its `kid`.
    pub async fn rotate_card_key(&self, old: OldTokens) -> Result<String, ControlError> {
        let rotate = async {
            if !self.config().await?.sign_cards {
                let tenant = &self.tenant;
                return refuse(format!("tenant {tenant} signs no cards; set signCards: true"));
            }
            let (signer, mut keys) = (&self.engine.ports.signer, self.new_signing_keys()?);
            if let OldTokens::Overlap = old
                && let Some(SigningKeys { current, next, .. }) = self.signing_keys().await?
            {
                (keys.current, keys.previous) = (next, Some(signer.public_key(&current)?));
            }
            let mut stored = self.engine.store.cards.all(&self.tenant).await?;
            stored.remove(&Document::Keys);
            let cards = stored.into_iter().map(|(document, text)| (document, comparable(&text)));
            let put = self.signed(cards.collect(), &keys)?;
            let id = signer.public_key(&keys.current)?["kid"].as_str().map(str::to_owned);
            let action = if let OldTokens::End = old { "replaced" } else { "rotated" };
            let changes = CardChanges { new_keys: Some(keys), put, delete: Vec::new() };
            let records = [AuditRecord::new(AuditKind::CardKey, action)];
            let put = async { Ok(self.put_cards(&changes).await?) };
            self.audited_steps(records, self.config().await?.audit_days, put).await?;
            Ok(id.unwrap_or_default())
        };
        self.with_lock(self.wait_for_lock().await?, rotate).await
    }

    async fn signing_keys(&self) -> Result<Option<SigningKeys>, ControlError> {
        let name = card_keys_secret(&self.tenant);
        let Some(value) = self.engine.ports.secrets.get(&name).await? else { return Ok(None) };
        serde_json::from_str(&value).or_else(|_| {
            refuse(format!(
                "the secret {name} holds no keys; replace them with `a2a-gateway rotate-card-key --now`"
            ))
        })
    }

    fn new_signing_keys(&self) -> Result<SigningKeys, ServiceError> {
        let signer = &self.engine.ports.signer;
        Ok(SigningKeys { current: signer.new_key()?, next: signer.new_key()?, previous: None })
    }

    /// The text of each card with its signatures, and of the JWKS.
    fn signed(
        &self,
        cards: BTreeMap<Document, Value>,
        keys: &SigningKeys,
    ) -> Result<BTreeMap<Document, String>, ControlError> {
        let signer = &self.engine.ports.signer;
        let (current, next) = (signer.public_key(&keys.current)?, signer.public_key(&keys.next)?);
        let published = Vec::from_iter([&current, &next].into_iter().chain(&keys.previous));
        let mut texts =
            BTreeMap::from([(Document::Keys, json!({ "keys": published }).to_string())]);
        for (document, mut card) in cards {
            card.as_object_mut().map(|fields| fields.remove("signatures"));
            let base = card["url"].as_str().and_then(|url| url.strip_suffix("a2a/v1"));
            let jku = format!("{}.well-known/jwks.json", base.unwrap_or_default());
            let header =
                json!({ "alg": "ES256", "typ": "JOSE", "kid": current["kid"], "jku": jku });
            let protected = URL_SAFE_NO_PAD.encode(header.to_string());
            let sign = |payload| {
                let message = format!("{protected}.{}", URL_SAFE_NO_PAD.encode(payload));
                let signature = signer.sign(&keys.current, &message)?;
                Ok(json!({ "protected": protected, "signature": signature }))
            };
            card["signatures"] = signing::payloads(&card)
                .into_iter()
                .map(sign)
                .collect::<Result<_, ServiceError>>()?;
            let text = card.to_string();
            if text.len() > BODY_BYTES {
                return refuse(format!(
                    "signCards: a signed card holds at most {BODY_BYTES} bytes"
                ));
            }
            texts.insert(document, text);
        }
        Ok(texts)
    }
}
