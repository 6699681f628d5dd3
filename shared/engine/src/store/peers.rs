//! Peers, and which peer a token's digest belongs to. The tokens themselves are secrets.

use std::time::Duration;

use domain::config::Peer;
use domain::token::Token;
use domain::{Owner, PeerName, Tenant, Time};
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::{Items, Stored, keys, record};
use crate::ServiceError;
use crate::ports::table::{Condition, Item, Range, Write};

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

    /// Removes a peer, and remembers it `until` then, so that its tasks can still be listed.
    pub(crate) async fn remove(&self, owner: &Owner, until: Time) -> Result<(), ServiceError> {
        let removed =
            Item::new(keys::removed_peer(owner), self.0.write_id(), &Stored(owner), Some(until));
        let delete = Write::Delete(keys::peer(&owner.tenant, &owner.peer), Condition::None);
        self.0.table.write(vec![delete, Write::put(removed, Condition::None)]).await
    }

    /// The peers that are gone, and may still have tasks.
    pub async fn removed(&self, tenant: &Tenant, now: Time) -> Result<Vec<Owner>, ServiceError> {
        let prefix = keys::REMOVED_PEER;
        let range = Range::between(keys::retired(tenant), prefix, format!("{prefix}~"));
        let items = self.0.unexpired(range, 1000, now);
        items.map(|item| item?.parse().map(|Stored(owner)| owner)).try_collect().await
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
