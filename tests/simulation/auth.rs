//! Authentication in virtual time: what is accepted when, and how many reads that takes.

use std::sync::Arc;
use std::time::Duration;

use domain::Tenant;
use domain::auth::Presented;
use domain::token::{PeerSecret, Token};
use engine::Engine;
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::process::{Process, Role};
use crate::setup::{PEERS, TENANTS, token};
use crate::world::World;

const SECOND: Duration = Duration::from_secs(1);

fn instance(world: &Arc<World>) -> Arc<Engine> {
    Process::new(world, Role::Ingress).engine()
}

fn anns_token() -> Token {
    token(TENANTS[0], PEERS[0])
}

fn put_anns_secret(world: &World, secret: &PeerSecret) {
    world.state().secrets.insert("default/peers/ann".to_owned(), secret.to_value());
}

fn secret_reads(world: &World) -> u64 {
    world.state().tally["secret read"]
}

/// The HTTP status that a request with this token would get.
async fn status(engine: &Engine, token: &Token) -> u16 {
    let outcome =
        engine.authenticate(&Tenant::default(), Some(Presented::Bearer(token.clone()))).await;
    outcome.map_or_else(|error| error.kind.http_status(), |_| 200)
}

/// The statuses of one request a second, each with the second at which it first came.
async fn statuses(engine: &Engine, token: &Token, seconds: u64) -> Vec<(u64, u16)> {
    let mut statuses = Vec::new();
    for second in 0..seconds {
        statuses.push((second, tokio::join!(status(engine, token), sleep(SECOND)).0));
    }
    statuses.dedup_by_key(|(_, status)| *status);
    statuses
}

#[tokio::test(start_paused = true)]
async fn a_revoked_token_stops_within_30_s() {
    let world = World::calm(1, None).await;
    let engine = instance(&world);
    assert_eq!(status(&engine, &anns_token()).await, 200);
    put_anns_secret(&world, &PeerSecret::default());
    assert_eq!(statuses(&engine, &anns_token(), 40).await, [(0, 200), (18, 401)]);
}

#[tokio::test(start_paused = true)]
async fn without_secrets_a_token_lasts_25_s_and_is_then_not_refused_but_unknown() {
    let world = World::calm(1, None).await;
    let engine = instance(&world);
    assert_eq!(status(&engine, &anns_token()).await, 200);
    world.state().secrets_are_down = true;
    assert_eq!(statuses(&engine, &anns_token(), 40).await, [(0, 200), (25, 503)]);
    world.state().secrets_are_down = false;
    sleep(5 * SECOND).await;
    assert_eq!(status(&engine, &anns_token()).await, 200);
}

#[tokio::test(start_paused = true)]
async fn requests_that_arrive_together_share_one_read() {
    let (world, token) = (World::calm(1, None).await, anns_token());
    let engine = instance(&world);
    assert_eq!(join_all((0..50).map(|_| status(&engine, &token))).await, [200; 50]);
    assert_eq!(secret_reads(&world), 1);
}

#[tokio::test(start_paused = true)]
async fn wrong_tokens_cause_one_read_of_a_secret_in_5_s_and_lock_nobody_out() {
    let world = World::calm(1, None).await;
    let (engine, began) = (instance(&world), world.now());
    for guess in 0..3000 {
        let name = ["ann", "nobody"][guess as usize % 2].parse().unwrap();
        assert_eq!(status(&engine, &Token::issue(&name, [9, guess])).await, 401);
        assert_eq!(status(&engine, &anns_token()).await, 200);
    }
    let gaps = (world.now() - began).as_secs() / 5;
    assert!(gaps > 3 && secret_reads(&world) <= PEERS.len() as u64 * (gaps + 1));
}

#[tokio::test(start_paused = true)]
async fn a_new_token_waits_for_the_next_read_and_the_old_one_lasts_its_overlap() {
    let (world, ann) = (World::calm(1, None).await, PEERS[0].parse().unwrap());
    let (engine, old, new) = (instance(&world), anns_token(), Token::issue(&ann, [9, 9]));
    assert_eq!(status(&engine, &old).await, 200);
    let rotated = PeerSecret::only(old.clone()).rotated(new.clone(), world.now() + 60 * SECOND);
    engine.store.peers.record_token(&Tenant::default(), &ann, &new, world.now()).await.unwrap();
    put_anns_secret(&world, &rotated);

    assert_eq!(status(&engine, &new).await, 200);
    // That took the 5 s until the next read.
    assert_eq!(statuses(&engine, &old, 70).await, [(0, 200), (55, 401)]);
}

#[tokio::test(start_paused = true)]
async fn a_token_that_names_no_peer_is_found_by_one_rescan_for_all_instances() {
    let (world, own) = (World::calm(1, None).await, Token::new("a token of the operator's own"));
    put_anns_secret(&world, &PeerSecret::only(own.clone()));
    assert_eq!(status(&instance(&world), &own).await, 200);
    assert_eq!(secret_reads(&world), PEERS.len() as u64);
    assert_eq!(status(&instance(&world), &own).await, 200);
    assert_eq!(secret_reads(&world), PEERS.len() as u64 + 1);
}
