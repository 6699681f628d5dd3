//! Approvers who get notices at a webhook that may be down, and sometimes decide by their link.

use std::sync::Arc;

use async_trait::async_trait;
use domain::approval::{Decision, Verdict};
use domain::approver::Link;
use domain::token::Token;
use domain::{Head, Scope};
use engine::ServiceError;
use engine::ports::{ApproverClient, Notifier};

use crate::agents::Network;
use crate::world::World;

pub(crate) const APPROVERS: [&str; 2] = ["lead", "chief"];
pub(crate) const OWN_URL: &str = "https://gateway.example";

#[async_trait]
impl Notifier for Network {
    async fn approval_waits(&self, _: &Head, _: &str) -> Result<(), ServiceError> {
        if self.0.world.state().notices_fail || self.0.strikes("topic down", 0.15) {
            return Err(ServiceError::unavailable("down"));
        }
        self.0.world.state().count("approval announced");
        Ok(())
    }
}

#[async_trait]
impl ApproverClient for Network {
    async fn post(&self, url: &Token, text: &str) -> Result<(), String> {
        let world = &self.0.world;
        let is_down = world.state().notices_fail && url.reveal().ends_with(APPROVERS[0]);
        if is_down || self.0.strikes("approver's webhook down", 0.15) {
            return Err("down".to_owned());
        }
        let path = text.rsplit_once(OWN_URL).unwrap().1.to_owned();
        world.state().seen.notices.push((url.reveal().to_owned(), path.clone()));
        if world.state().faults && world.pick(3) == 0 {
            tokio::spawn(decide(world.clone(), path));
        }
        world.pause(200).await;
        if self.0.strikes("webhook's reply lost", 0.05) {
            Err("no answer".to_owned())
        } else {
            Ok(())
        }
    }
}

async fn decide(world: Arc<World>, path: String) {
    world.pause(3000).await;
    let (scope, rest) = Scope::split(&path).unwrap();
    let link = Link::in_path(rest).flatten().unwrap();
    let decision = [Decision::Approve, Decision::Deny][world.pick(2)];
    let press = async |_: &_, engine: Arc<engine::Engine>| {
        let Ok(Some(mut linked)) = engine.open_link(&scope.tenant, &link).await else { return };
        let verdict = Verdict::new(&linked.approval.approval_id, decision);
        if let Ok(true) = linked.decide(&engine, &verdict).await {
            world.state().count("decided by link");
            world.state().seen.decided_by_link.push((verdict.approval_id, linked.approver));
        }
    };
    world.on_ingress(press).await;
}

#[test]
fn a_notice_is_owed_until_it_is_delivered_and_nobody_else_gets_it_twice() {
    use std::time::Duration;

    crate::in_virtual_time(async {
        let patient = |config: &mut domain::config::TenantConfig| {
            config.agents.values_mut().for_each(|it| it.approval_timeout_ms = 900_000)
        };
        let gateway = crate::gateway::Gateway {
            agent: "graph",
            ..crate::gateway::Gateway::with(patient).await
        };
        let (world, seconds) =
            (&gateway.world, |count| tokio::time::sleep(Duration::from_secs(count)));
        let told = || world.state().seen.notices.iter().map(|it| it.0.clone()).collect::<Vec<_>>();
        tokio::spawn(world.clone().sweep_each_minute());
        world.state().notices_fail = true;
        gateway.submit_pausing(crate::agents::NEEDS_APPROVAL).await;
        seconds(400).await;
        assert_eq!(
            (told(), gateway.tally("approval announced")),
            (vec!["https://chat.example/chief".to_owned()], 0)
        );

        world.state().notices_fail = false;
        seconds(400).await;
        assert_eq!(told(), ["https://chat.example/chief", "https://chat.example/lead"]);
        assert_eq!(gateway.tally("approval announced"), 1);
        assert!(
            world.state().table.items.values().all(|it| it.key.sk != "notice" || it.due.is_none())
        );
    });
}
