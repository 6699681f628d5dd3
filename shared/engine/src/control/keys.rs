//! The secrets with backends' keys. One that a run was started with stays until the run is over.

use std::collections::{BTreeMap, BTreeSet};

use domain::config::{Agent, Peer, TenantConfig};
use domain::token::Token;

use super::Operator;
use crate::ServiceError;
use crate::ports::key_secret;

/// What an apply does to the keys, by the names that the records use.
pub(super) struct KeyChanges {
    /// The present value of each key that is to stay or to change.
    stored: BTreeMap<String, Token>,
    changed: BTreeMap<String, Token>,
    /// The old values that are to stay, under names of their own.
    set_aside: BTreeMap<String, Token>,
    /// The keys that no agent or peer is to have.
    unwanted: BTreeSet<String>,
    /// Those of them that unfinished tasks may need.
    in_use: BTreeSet<String>,
}

fn names(agent: &Agent) -> impl Iterator<Item = &String> {
    agent.key.iter().chain(&agent.headers)
}

impl KeyChanges {
    /// Whether an agent gains or loses a key, or gets a new value for one.
    pub(super) fn differ(&self, old: &Agent, new: &Agent) -> bool {
        names(old).ne(names(new)) || names(old).any(|name| self.changes(name))
    }

    pub(super) fn changes(&self, name: &str) -> bool {
        self.changed.contains_key(name)
    }

    /// Whether an earlier apply left keys behind. It may have stopped before it stored its config.
    pub(super) fn are_left_over(&self) -> bool {
        !self.unwanted.is_empty()
    }

    /// Gives an agent that is retired at `revision` copies of the keys that others go on to use.
    /// Only a worker that takes a run over reads them, so only such backends need any.
    pub(super) fn set_aside(&mut self, agent: &mut Agent, revision: u64) {
        if !agent.backend.abilities().rejoins {
            return;
        }
        for name in agent.key.iter_mut().chain(&mut agent.headers) {
            if let Some(old) = self.stored.get(name) {
                *name = format!("{name}.{revision}");
                self.set_aside.insert(name.clone(), old.clone());
            }
        }
    }

    pub(super) fn lines(&self, secret: impl Fn(&str) -> String) -> Vec<String> {
        let removed = self.unwanted.difference(&self.in_use).map(|name| ('-', name));
        let lines = removed.chain(self.changed.keys().map(|name| ('~', name)));
        lines.map(|(sign, name)| format!("{sign} secret {}", secret(name))).collect()
    }
}

impl Operator {
    /// What it takes to go from the keys of `config` and `peers` to `wanted`.
    pub(super) async fn key_changes(
        &self,
        config: &TenantConfig,
        peers: &[Peer],
        wanted: BTreeMap<String, Token>,
    ) -> Result<KeyChanges, ServiceError> {
        let mut unwanted = self.key_names(config, peers).await?;
        unwanted.retain(|name| !wanted.contains_key(name));
        let in_use = self.keys_in_use(&unwanted).await?;
        let read = async |name: &String| {
            let value = self.engine.ports.secrets.get(&key_secret(&self.tenant, name)).await;
            value.map(|value| Some((name.clone(), Token::new(&value?))))
        };
        let stored = self.with_progress("Reading keys", wanted.keys().map(read)).await?;
        let stored: BTreeMap<_, _> = stored.into_iter().flatten().collect();
        let changed =
            wanted.into_iter().filter(|(name, key)| stored.get(name) != Some(key)).collect();
        Ok(KeyChanges { stored, changed, set_aside: BTreeMap::new(), unwanted, in_use })
    }

    /// Every backend key that the tenant may have a secret for.
    pub(super) async fn key_names(
        &self,
        config: &TenantConfig,
        peers: &[Peer],
    ) -> Result<BTreeSet<String>, ServiceError> {
        let mut all = self.engine.store.configs.retired_keys(&self.tenant).await?;
        let of_peers = peers.iter().flat_map(|peer| &peer.settings.outbound_key);
        all.extend(config.agents.values().flat_map(names).chain(of_peers).cloned());
        all.extend(config.approvers.values().map(|it| it.key.clone()));
        Ok(all)
    }

    /// Those of `keys` that belong to the agent of an unfinished task. One that has not begun counts
    /// too, since a worker may be just starting it.
    async fn keys_in_use(&self, keys: &BTreeSet<String>) -> Result<BTreeSet<String>, ServiceError> {
        let mut in_use = BTreeSet::new();
        if keys.is_empty() {
            return Ok(in_use);
        }
        let config = self.engine.store.configs.get(&self.tenant).await?.unwrap_or_default();
        let tasks = self.unsettled().await?.into_iter();
        let alike: BTreeMap<_, _> =
            tasks.map(|it| ((it.agent.clone(), it.origin.revision), it)).collect();
        for task in alike.values() {
            let retired = self.engine.retired_agents(task).await?;
            let needed = retired.iter().chain(config.agent_of(task)).flat_map(names);
            in_use.extend(needed.filter(|it| keys.contains(*it)).cloned());
        }
        Ok(in_use)
    }

    /// Notes what is to be deleted, so that no secret is forgotten, and then writes the new values.
    pub(super) async fn put_keys(
        &self,
        keys: &KeyChanges,
    ) -> Result<BTreeSet<String>, ServiceError> {
        let retired = keys.unwanted.iter().chain(keys.set_aside.keys()).cloned().collect();
        self.engine.store.configs.put_retired_keys(&self.tenant, &retired).await?;
        let put = async |(name, key): (&String, &Token)| {
            self.secrets.put(&key_secret(&self.tenant, name), key.reveal()).await
        };
        self.with_progress("Keeping old keys", keys.set_aside.iter().map(&put)).await?;
        let changed = keys.changed.iter().map(&put);
        self.with_progress("Storing keys", changed).await?;
        Ok(retired)
    }

    /// Deletes those of the `retired` keys that no run needs. A later apply deletes the others.
    pub(super) async fn remove_unused_keys(
        &self,
        retired: BTreeSet<String>,
    ) -> Result<(), ServiceError> {
        if retired.is_empty() {
            return Ok(());
        }
        self.let_index_catch_up().await;
        let in_use = self.keys_in_use(&retired).await?;
        for name in &in_use {
            let secret = key_secret(&self.tenant, name);
            self.progress.warn(&format!(
                "A task may still need the secret {secret}. An apply after its end deletes it."
            ));
        }
        self.remove_keys(&(&retired - &in_use), &in_use).await
    }

    pub(super) async fn remove_keys(
        &self,
        names: &BTreeSet<String>,
        left: &BTreeSet<String>,
    ) -> Result<(), ServiceError> {
        let remove =
            async |name: &String| self.secrets.delete(&key_secret(&self.tenant, name)).await;
        self.with_progress("Removing keys", names.iter().map(remove)).await?;
        self.engine.store.configs.put_retired_keys(&self.tenant, left).await
    }
}
