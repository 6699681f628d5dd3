//! The four operations on a task's webhooks.

use domain::webhook::{self, Registration};
use protocol::{Error, ErrorKind, PushConfig, PushConfigRef};

use super::{Answer, refused};
use crate::call::Exchange;

impl Exchange {
    /// The config, if the peer may register it. Without an id, its URL decides one, so that
    /// registering the same webhook twice does not call it twice.
    pub(super) fn checked_webhook(&self, mut config: PushConfig) -> Result<PushConfig, Error> {
        webhook::check(&self.call.peer.settings.webhooks, &config)?;
        if config.id.is_empty() {
            config.id = domain::digest(&config.url)[..16].to_owned();
        }
        Ok(config)
    }

    pub(super) fn registration(&self, config: PushConfig, task: domain::TaskId) -> Registration {
        let config = PushConfig { task_id: task.to_string(), ..config };
        Registration { config, dialect: self.dialect, asks_for_tokens: self.asks_for_tokens }
    }

    pub(super) async fn create_push(&mut self, config: PushConfig) -> Result<PushConfig, Error> {
        if config.task_id.is_empty() {
            return Err(Error::invalid("taskId", "it is missing"));
        }
        let mut log = self.hooked_task(&config.task_id).await?;
        let webhook = self.registration(self.checked_webhook(config)?, log.task.id);
        self.store().put_webhook(&mut log, &webhook, |_| Ok(())).await.map_err(refused)?;
        Ok(webhook.config)
    }

    pub(super) async fn webhooks(
        &mut self,
        which: &PushConfigRef,
    ) -> Result<Vec<PushConfig>, Error> {
        let log = self.hooked_task(&which.task_id).await?;
        let stored = self.store().webhooks(&log.task.key()).await?;
        Ok(stored.into_iter().map(|stored| stored.webhook.config).collect())
    }

    /// 0.3 lets the id be left out, for a task with one webhook.
    pub(super) async fn get_push(&mut self, which: &PushConfigRef) -> Result<Answer, Error> {
        let mut all = self.webhooks(which).await?.into_iter();
        let found = all.find(|config| which.id.as_ref().is_none_or(|id| *id == config.id));
        found
            .map(Answer::Webhook)
            .ok_or_else(|| ErrorKind::TaskNotFound.because("Push notification config not found"))
    }

    pub(super) async fn delete_push(&mut self, which: &PushConfigRef) -> Result<Answer, Error> {
        let mut log = self.hooked_task(&which.task_id).await?;
        let id =
            which.id.as_ref().ok_or_else(|| Error::invalid("id", "the config's id is missing"))?;
        self.store().delete_webhook(&mut log, id).await.map_err(refused)?;
        Ok(Answer::Deleted)
    }

    async fn hooked_task(&mut self, id: &str) -> Result<domain::Log, Error> {
        webhook::ensure_enabled(&self.call.peer.settings.webhooks)?;
        self.task(id).await
    }
}
