//! Peers, and which peer a token's digest belongs to. The tokens themselves are secrets.

use std::time::Duration;

use domain::config::Peer;
use domain::token::Token;
use domain::{Owner, PeerName, Tenant, Time};
use serde::{Deserialize, Serialize};

use super::{Items, keys, record};
use crate::ServiceError;
use crate::ports::table::{Item, Range};

/// Each tenant's peers, with their routes and grants.
pub struct Peers(pub(super) Items);

/// Only a hint of whose secret to read: the secret is the authority.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TokenOwner {
    #[serde(with = "record")]
    pub(crate) peer: PeerName,
    #[serde(with = "record")]
    pub(crate) recorded: Time,
}

impl Peers {
    pub async fn get(
        &self,
        tenant: &Tenant,
        name: &PeerName,
    ) -> Result<Option<Peer>, ServiceError> {
        self.0.read(&keys::peer(tenant, name)).await
    }

    /// The peer that a task belongs to, unless it has been removed. A namesake is not that peer.
    pub(crate) async fn of_owner(&self, owner: &Owner) -> Result<Option<Peer>, ServiceError> {
        Ok(self.get(&owner.tenant, &owner.peer).await?.filter(|peer| peer.is(owner)))
    }

    pub async fn all(&self, tenant: &Tenant) -> Result<Vec<Peer>, ServiceError> {
        let items = self.0.table.range(&Range::whole(keys::peers(tenant))).await?;
        items.iter().map(Item::parse).collect()
    }

    /// The next `count` peers of a round that all instances share, and that then starts again.
    pub(crate) async fn next_to_rescan(
        &self,
        tenant: &Tenant,
        count: usize,
    ) -> Result<Vec<Peer>, ServiceError> {
        let (cursor, all) = (keys::rescan_cursor(tenant), Range::whole(keys::peers(tenant)));
        let from = self.0.read(&cursor).await?.unwrap_or_else(|| all.from.clone());
        let range = Range { from, limit: Some(count + 1), ..all.clone() };
        let mut items = self.0.table.range(&range).await?;
        let next = items.drain(count.min(items.len())..).next().map_or(all.from, |it| it.key.sk);
        if next != range.from {
            self.0.overwrite(cursor, &next, None).await?;
        }
        items.iter().map(Item::parse).collect()
    }

    pub async fn put(&self, tenant: &Tenant, peer: &Peer) -> Result<(), ServiceError> {
        self.0.overwrite(keys::peer(tenant, &peer.name), peer, None).await
    }

    pub(crate) async fn delete(
        &self,
        tenant: &Tenant,
        name: &PeerName,
    ) -> Result<(), ServiceError> {
        self.0.delete(keys::peer(tenant, name)).await
    }

    pub(crate) async fn token_owner(
        &self,
        tenant: &Tenant,
        token: &Token,
    ) -> Result<Option<TokenOwner>, ServiceError> {
        self.0.read(&keys::token(tenant, &token.digest())).await
    }

    /// Tells ingress whose token this is, and that it is new as of `now`.
    pub async fn record_token(
        &self,
        tenant: &Tenant,
        peer: &PeerName,
        token: &Token,
        now: Time,
    ) -> Result<(), ServiceError> {
        // An issued token names its peer, so its record matters only while the token is new.
        let names_its_peer = token.named_peer().as_ref() == Some(peer);
        let expires = names_its_peer.then(|| now + Duration::from_secs(3600));
        let owner = TokenOwner { peer: peer.clone(), recorded: now };
        self.0.overwrite(keys::token(tenant, &token.digest()), &owner, expires).await
    }

    pub(crate) async fn delete_token_records(&self, tenant: &Tenant) -> Result<(), ServiceError> {
        for item in self.0.table.range(&Range::whole(keys::tokens(tenant))).await? {
            self.0.delete(item.key).await?;
        }
        Ok(())
    }
}
