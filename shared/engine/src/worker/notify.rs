//! Tells the operator and each approver that an approval waits: at least once, for as long as it
//! does, and in an invocation apart from the run.

use domain::approver::{Approver, Link, LinkGrant, Notification};
use domain::config::TenantConfig;
use domain::limits::LEASE;
use domain::token::Token;
use domain::{ApproverName, Head, TaskKey, Time};
use futures_util::future::join_all;

use super::Worker;
use super::webhooks::LONGEST_SLEEP;
use crate::ports::{Metric, key_secret};
use crate::store::StoredNotification;
use crate::{Freshness, ServiceError};

impl Worker {
    pub(super) async fn notify(&self, key: &TaskKey, deadline: Time) -> Result<(), ServiceError> {
        let engine = &self.engine;
        let stored = engine.store.notifications.get(key).await?;
        let Some(stored) = stored.filter(|it| it.notification.is_owed(engine.now())) else {
            return Ok(());
        };
        match self.notify_with_retries(key, stored, deadline).await {
            // Another worker has it, or the task has asked anew.
            Err(ServiceError::Conflict) => Ok(()),
            outcome => outcome,
        }
    }

    async fn notify_with_retries(
        &self,
        key: &TaskKey,
        mut stored: StoredNotification,
        deadline: Time,
    ) -> Result<(), ServiceError> {
        let (engine, notifications) = (&self.engine, &self.engine.store.notifications);
        loop {
            // Read each time, so that an apply can mend an address.
            let (task, config) = tokio::try_join!(biased;
                engine.store.tasks.head(key, engine.now()),
                engine.config(&key.tenant, Freshness::Current),
            )?;
            let waits = |it: &Head| {
                it.open_approval().is_some_and(|(id, _)| id == stored.notification.approval)
            };
            let Some((task, config)) = task.filter(waits).zip(config) else {
                notifications.delete(key, &stored).await?;
                if stored.notification.failures > 0 {
                    tracing::error!("an approval ended before all its notices were delivered");
                    engine.ports.metrics.report(Metric::WebhookGivenUp);
                }
                return Ok(());
            };
            stored.notification.not_before = Some(engine.now() + LEASE);
            notifications.save(&task, &mut stored).await?;
            if self.tell_everyone(&task, &config, &mut stored.notification).await {
                (stored.notification.not_before, stored.notification.failures) = (None, 0);
                return notifications.save(&task, &mut stored).await;
            }
            let delay = stored.notification.failed(engine.now());
            notifications.save(&task, &mut stored).await?;
            if delay > LONGEST_SLEEP
                || engine.now() + delay + LEASE > deadline
                || engine.is_stopping()
            {
                return Ok(());
            }
            tokio::time::sleep(delay).await;
        }
    }

    /// Tries all who have yet to be told, at once. Returns whether none is left.
    async fn tell_everyone(
        &self,
        task: &Head,
        config: &TenantConfig,
        notification: &mut Notification,
    ) -> bool {
        let (approval, untold) = (&notification.approval, notification.untold(config, task));
        let operator = async {
            notification.has_told_operator || {
                let sent = self.ports.notifier.approval_waits(task, approval).await;
                sent.inspect_err(|error| tracing::error!(%error, "could not announce an approval"))
                    .is_ok()
            }
        };
        let approvers = untold.iter().map(|&(name, approver)| async move {
            let sent = self.tell(task, approval, config, (name, approver)).await;
            let warn = |problem: &String| tracing::warn!(approver = %name, problem, "a notice to an approver failed");
            sent.inspect_err(warn).ok().map(|()| (name.clone(), approver.since))
        });
        let (has_told_operator, told) = tokio::join!(biased; operator, join_all(approvers));
        let is_done = has_told_operator && told.iter().all(Option::is_some);
        notification.has_told_operator = has_told_operator;
        notification.told.extend(told.into_iter().flatten());
        is_done
    }

    /// Each try has a link of its own, since none is stored. One that seemed lost may have arrived,
    /// so it stays valid.
    async fn tell(
        &self,
        task: &Head,
        approval: &str,
        config: &TenantConfig,
        (name, approver): (&ApproverName, &Approver),
    ) -> Result<(), String> {
        let (engine, own_url) = (&self.engine, &self.ports.own_url);
        if own_url.is_empty() && config.advertised_url.is_none() {
            return Err("the worker lacks A2A_GATEWAY_URL; deploy the template again".to_owned());
        }
        let link = Link::generated(task.id, [engine.random(), engine.random()]);
        let grant = LinkGrant {
            approval: approval.to_owned(),
            approver: name.clone(),
            since: approver.since,
        };
        let secret = key_secret(&task.owner.tenant, &approver.key);
        let read = tokio::try_join!(biased;
            engine.ports.secrets.get(&secret),
            engine.store.notifications.grant(task, &link, &grant),
        );
        let url = read
            .map_err(|error| error.to_string())?
            .0
            .ok_or("its secret is missing; run `apply`")?;
        self.ports
            .approvers
            .post(&Token::new(&url), &link.notice(task, name, config, own_url))
            .await
    }
}
