//! Each tenant's configuration.

use std::collections::{BTreeMap, BTreeSet};

use domain::Tenant;
use domain::config::TenantConfig;

use super::{Items, keys};
use crate::ServiceError;
use crate::ports::table::Range;

/// The tenants' settings and agents. [`crate::Engine::config`] reads them through a cache.
pub struct Configs(pub(super) Items);

impl Configs {
    pub(crate) async fn get(&self, tenant: &Tenant) -> Result<Option<TenantConfig>, ServiceError> {
        self.0.read(&keys::config(tenant)).await
    }

    pub async fn all(&self) -> Result<BTreeMap<Tenant, TenantConfig>, ServiceError> {
        let items = self.0.table.range(&Range::whole(keys::CONFIGS.to_owned())).await?;
        let named = items.iter().filter_map(|item| Some((item.key.sk.parse().ok()?, item)));
        named.map(|(tenant, item)| Ok((tenant, item.parse()?))).collect()
    }

    pub async fn put(&self, tenant: &Tenant, config: &TenantConfig) -> Result<(), ServiceError> {
        self.0.overwrite(keys::config(tenant), config, None).await
    }

    pub(crate) async fn delete(&self, tenant: &Tenant) -> Result<(), ServiceError> {
        self.0.delete(keys::config(tenant)).await
    }

    /// The backend keys that an apply set out to delete, and may not have.
    pub(crate) async fn retired_keys(
        &self,
        tenant: &Tenant,
    ) -> Result<BTreeSet<String>, ServiceError> {
        Ok(self.0.read(&keys::retired_keys(tenant)).await?.unwrap_or_default())
    }

    pub(crate) async fn put_retired_keys(
        &self,
        tenant: &Tenant,
        names: &[String],
    ) -> Result<(), ServiceError> {
        self.0.overwrite(keys::retired_keys(tenant), &names, None).await
    }

    pub(crate) async fn clear_retired_keys(&self, tenant: &Tenant) -> Result<(), ServiceError> {
        self.0.delete(keys::retired_keys(tenant)).await
    }
}
