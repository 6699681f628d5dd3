//! The documents that anyone may read: the public cards, and the keys that they are signed with.

use std::sync::Arc;

use domain::config::TenantConfig;
use domain::{Scope, card};

use crate::config::Reading;
use crate::store::Document;
use crate::{Engine, Freshness, ServiceError};

impl Engine {
    /// The scope's card, if it has one. `origin` is where it was asked for, which a signed card ignores.
    pub async fn public_card(
        &self,
        scope: &Scope,
        origin: &str,
    ) -> Result<Option<Arc<str>>, ServiceError> {
        let Some(config) = self.enabled_config(&scope.tenant).await? else { return Ok(None) };
        if !config.sign_cards {
            return Ok(card::public(&config, scope, origin).map(|card| card.to_string().into()));
        }
        self.signed(scope, Document::Card(scope.agent.clone()), &config).await
    }

    /// The tenant's JWKS, if it signs its cards. It is the same in each scope that has a card.
    pub async fn card_keys(&self, scope: &Scope) -> Result<Option<Arc<str>>, ServiceError> {
        let config = self.enabled_config(&scope.tenant).await?;
        let Some(config) = config.filter(|it| it.sign_cards) else { return Ok(None) };
        self.signed(scope, Document::Keys, &config).await
    }

    async fn signed(
        &self,
        Scope { tenant, agent }: &Scope,
        document: Document,
        config: &TenantConfig,
    ) -> Result<Option<Arc<str>>, ServiceError> {
        if agent.as_ref().is_some_and(|id| !config.expose_agents.contains(id)) {
            return Ok(None);
        }
        let revision = config.revision;
        let (id, at) = ((tenant.clone(), document), self.now());
        let cached = self.signed_documents.get(&id);
        if let Some(text) = cached.and_then(|it| it.usable(Freshness::AtLeast(revision), at)) {
            return Ok(Some(text));
        }
        let text: Option<Arc<str>> = self.store.cards.get(tenant, &id.1).await?.map(Into::into);
        if let Some(value) = text.clone() {
            self.signed_documents.insert(id, Reading { value, at, revision });
        }
        Ok(text)
    }
}
