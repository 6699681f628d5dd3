//! An action and its record when one of the two cannot be stored, and a long audit.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use domain::audit::{AuditFilter, AuditKind, AuditRecord};
use domain::limits::DAY_MS;
use engine::control::{OldTokens, Operator};
use engine::ports::SecretWriter;
use engine::{Engine, ServiceError};

use crate::in_virtual_time;
use crate::process::{Process, Role};
use crate::world::World;

struct Failing(fn() -> ServiceError);

#[async_trait]
impl SecretWriter for Failing {
    async fn put(&self, _: &str, _: &str) -> Result<(), ServiceError> {
        Err(self.0())
    }

    async fn delete(&self, _: &str) -> Result<(), ServiceError> {
        Err(self.0())
    }
}

/// Those since the world's own apply.
async fn token_records(operator: &Operator) -> Vec<AuditRecord> {
    let (engine, filter) =
        (&operator.engine, AuditFilter { kind: Some(AuditKind::Token), ..Default::default() });
    let found =
        engine.store.audit.list(&operator.tenant, &filter, (None, usize::MAX), engine.now()).await;
    found.unwrap().into_iter().map(|it| it.1).filter(|it| it.action != "changed by apply").collect()
}

#[test]
fn a_refused_action_has_no_record_and_one_that_may_have_happened_an_unconfirmed_one() {
    in_virtual_time(async {
        let (world, ann) = (World::calm(1, None).await, "ann".parse().unwrap());
        let with =
            |error| Operator { secrets: Arc::new(Failing(error)), ..world.operator("default") };
        let denied = with(|| ServiceError::permanent("IAM denies it", ""));
        denied.revoke(&ann).await.unwrap_err();
        assert_eq!(token_records(&denied).await, []);
        with(|| ServiceError::unavailable("timed out")).revoke(&ann).await.unwrap_err();
        assert!(matches!(&token_records(&denied).await[..], [record] if record.unconfirmed));
    });
}

#[test]
fn an_action_whose_record_cannot_be_stored_is_not_done() {
    in_virtual_time(async {
        let (world, ann) = (World::calm(1, None).await, "ann".parse().unwrap());
        let secrets = world.state().secrets.clone();
        // Unlike the operator's own process, this one meets a table that takes no writes.
        let engine = Engine::new(Process::new(&world, Role::Ingress).ports());
        let operator = Operator { engine, ..world.operator("default") };
        world.state().conditions.partition_write_units = 0.0;
        operator.revoke(&ann).await.unwrap_err();
        assert_eq!(world.state().secrets, secrets);
    });
}

#[test]
fn a_long_audit_is_read_whole_and_ends_after_its_days() {
    in_virtual_time(async {
        let (world, ann) = (World::calm(1, None).await, "ann".parse().unwrap());
        let operator = world.operator("default");
        for _ in 0..250 {
            operator.rotate(&ann, OldTokens::End).await.unwrap();
        }
        tokio::time::sleep(Duration::from_millis(399 * DAY_MS)).await;
        let records = token_records(&operator).await;
        assert!(records.len() == 250 && records.is_sorted_by(|newer, older| newer.at > older.at));
        tokio::time::sleep(Duration::from_millis(DAY_MS)).await;
        assert_eq!(token_records(&operator).await, []);
    });
}
