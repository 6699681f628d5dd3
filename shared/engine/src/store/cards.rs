//! Signed cards and their keys, each stored as the very text that is served.

use std::collections::BTreeMap;

use domain::{AgentId, Tenant};

use super::{Items, keys};
use crate::ServiceError;
use crate::ports::table::{Condition, Item, ItemKey, Range, Write};

/// Only the operator writes these.
pub(crate) struct Cards(pub(super) Items);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Document {
    /// The JWKS. It sorts first, so it is stored before any card that needs it.
    Keys,
    /// The tenant's card, or one agent's.
    Card(Option<AgentId>),
}

impl Document {
    fn key(&self, tenant: &Tenant) -> ItemKey {
        let sk = match self {
            Self::Keys => "keys".to_owned(),
            Self::Card(None) => "card".to_owned(),
            Self::Card(Some(agent)) => format!("card/{agent}"),
        };
        ItemKey { pk: keys::cards(tenant), sk }
    }

    fn at(key: &ItemKey) -> Self {
        match key.sk.strip_prefix("card") {
            None => Self::Keys,
            Some(rest) => Self::Card(rest.strip_prefix('/').map(|id| AgentId::trusted(id.into()))),
        }
    }
}

impl Cards {
    pub(crate) async fn get(
        &self,
        tenant: &Tenant,
        document: &Document,
    ) -> Result<Option<String>, ServiceError> {
        Ok(self.0.table.get(&document.key(tenant)).await?.map(|item| item.body))
    }

    pub(crate) async fn all(
        &self,
        tenant: &Tenant,
    ) -> Result<BTreeMap<Document, String>, ServiceError> {
        let items = self.0.table.range(&Range::whole(keys::cards(tenant))).await?;
        Ok(items.into_iter().map(|item| (Document::at(&item.key), item.body)).collect())
    }

    pub(crate) async fn put(
        &self,
        tenant: &Tenant,
        document: &Document,
        text: &str,
    ) -> Result<(), ServiceError> {
        let item = Item::of_text(document.key(tenant), self.0.write_id(), text.to_owned(), None);
        self.0.table.write(vec![Write::put(item, Condition::None)]).await
    }

    pub(crate) async fn delete(
        &self,
        tenant: &Tenant,
        document: &Document,
    ) -> Result<(), ServiceError> {
        self.0.delete(document.key(tenant)).await
    }
}
