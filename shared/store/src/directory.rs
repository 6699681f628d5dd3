//! Tenants, their peers, and which peer a token's digest belongs to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use domain::config::{Peer, TenantConfig};
use domain::token::Token;
use domain::{PeerName, Tenant, Time};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::table::{Expect, Item, Key, Range, Write};
use crate::{Error, Store, keys};

/// Running functions follow an apply within 30 s.
const FRESH: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct TenantCache(Mutex<Tenants>);
type Tenants = BTreeMap<Tenant, (Time, Arc<TenantConfig>)>;

impl TenantCache {
    fn lock(&self) -> MutexGuard<'_, Tenants> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Only a hint of whose secret to read: the secret is the authority.
#[derive(Debug, Serialize, Deserialize)]
pub struct TokenOwner {
    pub peer: PeerName,
    pub recorded: Time,
}

impl Store {
    /// A tenant's configuration, from a cache if that is fresh and has at least `revision`.
    pub async fn tenant(
        &self,
        tenant: &Tenant,
        revision: u64,
    ) -> Result<Option<Arc<TenantConfig>>, Error> {
        let now = self.now();
        if let Some((read, config)) = self.tenants.lock().get(tenant)
            && now < *read + FRESH
            && config.revision >= revision
        {
            return Ok(Some(config.clone()));
        }
        let config = self.read::<TenantConfig>(&keys::config(tenant)).await?.map(Arc::new);
        match &config {
            Some(config) => self.tenants.lock().insert(tenant.clone(), (now, config.clone())),
            None => self.tenants.lock().remove(tenant),
        };
        Ok(config)
    }

    pub async fn tenants(&self) -> Result<BTreeMap<Tenant, TenantConfig>, Error> {
        let items = self.table.range(&Range::whole(keys::CONFIGS.to_owned())).await?;
        let named = items.iter().filter_map(|item| Some((item.key.sk.parse().ok()?, item)));
        named.map(|(tenant, item)| Ok((tenant, item.parse()?))).collect()
    }

    pub async fn put_tenant(&self, tenant: &Tenant, config: &TenantConfig) -> Result<(), Error> {
        self.overwrite(keys::config(tenant), config).await
    }

    pub async fn delete_tenant(&self, tenant: &Tenant) -> Result<(), Error> {
        let hints = self.table.range(&Range::whole(keys::tokens(tenant))).await?;
        for key in hints.into_iter().map(|item| item.key).chain([keys::config(tenant)]) {
            self.table.write(vec![Write::Delete(key, Expect::Anything)]).await?;
        }
        Ok(())
    }

    /// The backend keys that an apply set out to delete, and may not have.
    pub async fn retired_keys(&self, tenant: &Tenant) -> Result<BTreeSet<String>, Error> {
        Ok(self.read(&keys::retired_keys(tenant)).await?.unwrap_or_default())
    }

    pub async fn put_retired_keys(&self, tenant: &Tenant, names: &[String]) -> Result<(), Error> {
        let key = keys::retired_keys(tenant);
        match names {
            [] => self.table.write(vec![Write::Delete(key, Expect::Anything)]).await,
            names => self.overwrite(key, &names).await,
        }
    }

    pub async fn peer(&self, tenant: &Tenant, name: &PeerName) -> Result<Option<Peer>, Error> {
        self.read(&keys::peer(tenant, name)).await
    }

    pub async fn peers(&self, tenant: &Tenant) -> Result<Vec<Peer>, Error> {
        self.table
            .range(&Range::whole(keys::peers(tenant)))
            .await?
            .iter()
            .map(Item::parse)
            .collect()
    }

    /// The next peers of a round that all instances take turns at.
    pub async fn peers_to_rescan(&self, tenant: &Tenant, count: usize) -> Result<Vec<Peer>, Error> {
        let cursor = keys::rescan_cursor(tenant);
        let from = self.read::<String>(&cursor).await?;
        let mut range = Range { limit: Some(count + 1), ..Range::whole(keys::peers(tenant)) };
        range.from = from.clone().unwrap_or(range.from);
        let mut items = self.table.range(&range).await?;
        let next = items.drain(count.min(items.len())..).next().map(|item| item.key.sk);
        match next {
            Some(next) => self.overwrite(cursor, &next).await?,
            None if from.as_ref().is_some_and(|from| from != "!") => {
                self.overwrite(cursor, &"!").await?
            }
            None => {}
        }
        items.iter().map(Item::parse).collect()
    }

    pub async fn put_peer(&self, tenant: &Tenant, peer: &Peer) -> Result<(), Error> {
        self.overwrite(keys::peer(tenant, &peer.name), peer).await
    }

    pub async fn delete_peer(&self, tenant: &Tenant, peer: &Peer) -> Result<(), Error> {
        let record = Write::Delete(keys::peer(tenant, &peer.name), Expect::Anything);
        for write in [record].into_iter().chain(Self::quota_removal(&peer.owner(tenant))) {
            self.table.write(vec![write]).await?;
        }
        Ok(())
    }

    pub fn issue_token(&self, peer: &PeerName) -> Token {
        Token::issue(peer, [self.random(), self.random()])
    }

    pub async fn token_owner(
        &self,
        tenant: &Tenant,
        token: &Token,
    ) -> Result<Option<TokenOwner>, Error> {
        self.read(&keys::token(tenant, &token.digest())).await
    }

    pub async fn record_token(
        &self,
        tenant: &Tenant,
        peer: &PeerName,
        token: &Token,
    ) -> Result<(), Error> {
        let owner = TokenOwner { peer: peer.clone(), recorded: self.now() };
        // An issued token names its peer, so its record matters only while the token is new.
        let expires = (token.named_peer().as_ref() == Some(peer))
            .then(|| self.now() + Duration::from_secs(3600));
        let item = Item::new(keys::token(tenant, &token.digest()), self.stamp(), &owner, expires);
        self.table.write(vec![Write::put(item, Expect::Anything)]).await
    }

    async fn read<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>, Error> {
        self.table.get(key).await?.map(|item| item.parse()).transpose()
    }

    async fn overwrite(&self, key: Key, value: &impl Serialize) -> Result<(), Error> {
        self.table
            .write(vec![Write::put(Item::new(key, self.stamp(), value, None), Expect::Anything)])
            .await
    }
}
