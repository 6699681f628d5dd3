//! Daily budgets, across instances and across midnight.

use std::time::Duration;

use domain::usage::{Budgets, Day};
use engine::operations::SendMode::{Blocking, Immediate};
use futures_util::future::join_all;
use protocol::State;
use tokio::time::sleep;

use crate::gateway::Gateway;
use crate::in_virtual_time;

async fn with(budgets: Budgets) -> Gateway {
    Gateway::with(|config| config.budgets = budgets).await
}

async fn until_tomorrow(gateway: &Gateway) {
    sleep(Day::of(gateway.world.now()).end() - gateway.world.now()).await;
}

#[test]
fn four_instances_together_take_a_days_tasks_and_no_more() {
    in_virtual_time(async {
        let gateway = with(Budgets { max_tasks_per_day: Some(10), ..Budgets::default() }).await;
        let instances = &[(); 4].map(|()| gateway.instance());
        for day in 0..3 {
            let send = async |n: usize| {
                instances[n % 4].send(&format!("{day}-{n}"), 5000, Immediate).await
            };
            let outcomes = join_all((0..40).map(send)).await;
            let refusals: Vec<_> = outcomes.iter().filter_map(|it| it.as_ref().err()).collect();
            let reset = Day::of(gateway.world.now()).end();
            let words = format!(
                "The peer has used its daily budget of tasks (maxTasksPerDay: 10); it resets at {reset}"
            );
            assert_eq!(refusals.len(), 30);
            assert!(refusals.iter().all(|it| it.message == words && it.kind.http_status() == 429));

            let accepted = outcomes.iter().position(Result::is_ok).unwrap();
            assert!(send(accepted).await.is_ok(), "a resend gets its task");
            assert!(
                Gateway { peer: "bob", ..gateway.clone() }
                    .send(&format!("{day}"), 1, Immediate)
                    .await
                    .is_ok()
            );
            until_tomorrow(&gateway).await;
            assert_eq!(gateway.tasks_in(State::Completed), 11 * (day + 1));
        }
    });
}

#[test]
fn a_resend_and_an_answer_spend_no_task() {
    in_virtual_time(async {
        let gateway = with(Budgets { max_tasks_per_day: Some(2), ..Budgets::default() }).await;
        let gateway = Gateway { agent: "graph", ..gateway };
        let asking = gateway.submit_pausing("asks").await;
        gateway.submit_pausing("asks").await;
        gateway.submit("second", 1).await;
        assert!(gateway.refusal("third", Immediate).await.contains("maxTasksPerDay"));
        sleep(Duration::from_secs(5)).await;
        assert!(gateway.answer(&asking).await.is_ok());
        sleep(Duration::from_secs(5)).await;
        assert_eq!(gateway.tasks_in(State::Completed), 2);
    });
}

#[test]
fn tokens_that_one_instance_has_used_are_gone_for_all_until_midnight() {
    in_virtual_time(async {
        // Each task uses 8.
        let gateway = with(Budgets { max_tokens_per_day: Some(24), ..Budgets::default() }).await;
        let instances = [(); 4].map(|()| gateway.instance());
        gateway.submit("long", 60_000).await;
        for (n, instance) in instances[..3].iter().enumerate() {
            instance.task(&n.to_string(), 1, Blocking).await;
        }
        for instance in &instances {
            assert!(
                instance
                    .refusal("more", Immediate)
                    .await
                    .contains("(maxTokensPerDay: 24); it resets at")
            );
        }
        assert_eq!(gateway.task("0", 1, Blocking).await.status.state, State::Completed, "a resend");
        until_tomorrow(&gateway).await;
        assert_eq!(gateway.tasks_in(State::Completed), 4, "the long task went on");
        assert_eq!(instances[0].task("more", 1, Blocking).await.status.state, State::Completed);
    });
}

#[test]
fn copies_of_one_message_that_come_at_once_spend_one_task() {
    in_virtual_time(async {
        let gateway = with(Budgets { max_tasks_per_day: Some(5), ..Budgets::default() }).await;
        let instances = [(); 4].map(|()| gateway.instance());
        let copies = join_all(instances.iter().map(|it| it.submit("same", 1))).await;
        assert!(copies.iter().all(|it| it.id == copies[0].id));
        for (n, instance) in instances.iter().enumerate() {
            instance.submit(&n.to_string(), 1).await;
        }
        assert!(gateway.refusal("sixth", Immediate).await.contains("maxTasksPerDay"));
    });
}

#[test]
fn a_new_budget_counts_the_days_earlier_tasks() {
    for (size, more) in [(2, 0), (3, 0), (5, 2)] {
        in_virtual_time(async {
            let gateway = with(Budgets::default()).await;
            for name in ["a", "b", "c"] {
                gateway.task(name, 1, Blocking).await;
            }
            let (operator, tenant) = (gateway.world.operator("default"), Default::default());
            let mut config = domain::config::TenantConfig::clone(&operator.config().await.unwrap());
            config.budgets.max_tasks_per_day = Some(size);
            operator.engine.store.configs.put(&tenant, &config).await.unwrap();
            for n in 0..4 {
                let sent = gateway.instance().send(&n.to_string(), 1, Immediate).await;
                assert_eq!(sent.is_ok(), n < more, "send {n} with a budget of {size}");
            }
        });
    }
}
