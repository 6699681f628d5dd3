//! The four operations on a task's webhooks.

use domain::webhook::{self, Registration, Webhook};
use domain::{Draft, Log, Refusal};
use protocol::{Error, ErrorKind, PushConfig, PushConfigRef};

use super::{Handler, Reply};
use crate::UpdateError;
use crate::ports::Job;
use crate::store::ExtraWrite;
use crate::update::{Change, Update};

impl Handler {
    pub(super) async fn create_webhook(&mut self, config: PushConfig) -> Result<Reply, Error> {
        if config.task_id.is_empty() {
            return Err(Error::invalid("taskId", "it is missing"));
        }
        let mut log = self.task_for_webhooks(&config.task_id).await?;
        let registration = self.registration(config)?;
        let (config, change) = self.put_webhook(&mut log, registration, |_| Ok(())).await?;
        self.engine().announce(change).await;
        Ok(Reply::Webhook(config))
    }

    pub(super) async fn webhooks(
        &mut self,
        which: &PushConfigRef,
    ) -> Result<Vec<PushConfig>, Error> {
        let log = self.task_for_webhooks(&which.task_id).await?;
        let stored = self.engine().store.webhooks.of(&log.head.key()).await?;
        Ok(stored.into_iter().map(|stored| stored.webhook.config).collect())
    }

    /// 0.3 lets the id be left out, for a task with one webhook.
    pub(super) async fn get_webhook(&mut self, which: &PushConfigRef) -> Result<Reply, Error> {
        let mut all = self.webhooks(which).await?.into_iter();
        let found = all.find(|config| which.id.as_ref().is_none_or(|id| *id == config.id));
        let missing = || ErrorKind::TaskNotFound.because("Push notification config not found");
        found.map(Reply::Webhook).ok_or_else(missing)
    }

    pub(super) async fn delete_webhook(&mut self, which: &PushConfigRef) -> Result<Reply, Error> {
        let mut log = self.task_for_webhooks(&which.task_id).await?;
        let id =
            which.id.as_ref().ok_or_else(|| Error::invalid("id", "the config's id is missing"))?;
        let (engine, removal) = (self.engine(), Some(ExtraWrite::WebhookRemoval(id)));
        // Every change to the webhooks writes the head, so each try sees those that it counts.
        let mut update = Update::new(engine);
        while engine.store.webhooks.get(&log.head.key(), id).await?.is_some() {
            let mut draft = Draft::of(&log, engine.now());
            draft.uncount_webhook();
            if update.try_commit(&mut log, draft, removal).await?.is_some() {
                break;
            }
        }
        Ok(Reply::Deleted)
    }

    /// The webhook, if the peer may register it.
    pub(super) fn registration(&self, config: PushConfig) -> Result<Registration, Error> {
        let config = webhook::checked(&self.request.peer.record.settings.webhooks, config)?;
        Ok(Registration { config, dialect: self.dialect, wants_chunks: self.wants_chunks })
    }

    /// Adds a webhook, or replaces the one with its id, along with another `change` to the task.
    pub(super) async fn put_webhook(
        &self,
        log: &mut Log,
        registration: Registration,
        mut change: impl FnMut(&mut Draft) -> Result<(), Refusal>,
    ) -> Result<(PushConfig, Change), UpdateError> {
        let (engine, task) = (self.engine(), log.head.key());
        // Finding the task may have changed the dialect.
        let registration = Registration { dialect: self.dialect, ..registration }.for_task(task.id);
        let mut update = Update::new(engine);
        loop {
            let replaced = engine.store.webhooks.get(&task, &registration.config.id).await?;
            // New credentials for the same webhook lose none of what it is still owed.
            let delivered = replaced.as_ref().map_or(log.seq(), |old| old.delivered);
            let webhook = Webhook::new(&registration, log, delivered, engine.now());
            let mut draft = Draft::of(log, engine.now());
            if replaced.is_none() {
                draft.count_webhook()?;
            }
            change(&mut draft)?;
            if let Some(change) =
                update.try_commit(log, draft, Some(ExtraWrite::Webhook(&webhook))).await?
            {
                if replaced.is_some() {
                    engine.wake(Job::Deliver(task)).await;
                }
                return Ok((registration.config, change));
            }
        }
    }

    async fn task_for_webhooks(&mut self, id: &str) -> Result<Log, Error> {
        webhook::ensure_enabled(&self.request.peer.record.settings.webhooks)?;
        self.task(id).await
    }
}
