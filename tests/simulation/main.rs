//! The real ingress, worker and sweeper in virtual time, on a table, a Lambda and backends that
//! misbehave as a seed dictates.

mod agents;
mod approvers;
#[cfg(test)]
mod audit;
#[cfg(test)]
mod auth;
#[cfg(test)]
mod budgets;
#[cfg(test)]
mod changes;
#[cfg(test)]
mod contract;
#[cfg(test)]
#[path = "../database.rs"]
mod database;
mod fuzz;
#[cfg(test)]
mod gateway;
mod grants;
mod invoker;
#[cfg(test)]
mod issuers;
#[cfg(test)]
mod notices;
mod operator;
mod peers;
mod process;
mod promises;
#[cfg(test)]
mod queues;
mod records;
#[cfg(test)]
mod sends;
mod setup;
mod table;
mod turns;
#[cfg(test)]
mod waits;
mod world;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Duration;

use clap::Parser;

use crate::world::World;

#[derive(Parser)]
enum Command {
    /// Run seeds 0 to COUNT
    Seeds { count: u64 },
    /// Run one seed and print what happened
    Replay { seed: u64 },
    /// Send ingress COUNT mutated requests
    Fuzz { count: u64 },
}

#[derive(Default)]
struct Outcome {
    broken: Vec<String>,
    trace: Vec<String>,
    tally: BTreeMap<&'static str, u64>,
}

fn in_virtual_time<T>(future: impl Future<Output = T>) -> T {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime without I/O always builds").block_on(future)
}

fn simulate(seed: u64) -> Outcome {
    in_virtual_time(async {
        let world = World::configured(seed).await;
        world.state().faults = true;
        tokio::spawn(world.clone().sweep_each_minute());
        peers::converse(&world).await;

        // Once faults stop, everything that is owed must get done.
        world.state().faults = false;
        for _ in 0..400 {
            if !world.state().table.has_due_work() {
                break;
            }
            tokio::time::sleep(Duration::from_secs(20)).await;
        }
        promises::audit(&world).await;
        world.end();
        let state = &mut *world.state();
        Outcome {
            broken: state.broken.clone(),
            trace: state.trace.clone(),
            tally: state.tally.clone(),
        }
    })
}

/// The first broken promise of each seed that has one, and how often each thing happened.
fn run_seeds(count: u64) -> (Vec<String>, BTreeMap<&'static str, u64>) {
    let (seeds, found) = (Mutex::new(0..count), Mutex::new((BTreeMap::new(), BTreeMap::new())));
    let next_seed = || seeds.lock().unwrap().next();
    let run = || {
        while let Some(seed) = next_seed() {
            let panicked = |_| Outcome { broken: vec!["it panicked".into()], ..Outcome::default() };
            let Outcome { broken, tally, .. } =
                std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(panicked);
            let (failures, total) = &mut *found.lock().unwrap();
            failures.extend(broken.first().map(|broken| (seed, format!("seed {seed}: {broken}"))));
            tally.into_iter().for_each(|(what, times)| *total.entry(what).or_default() += times);
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|threads| (0..cores).for_each(|_| drop(threads.spawn(run))));
    let (failures, total) = found.into_inner().unwrap();
    (failures.into_values().collect(), total)
}

fn main() -> ExitCode {
    let failures = match Command::parse() {
        Command::Seeds { count } => {
            let (failures, total) = run_seeds(count);
            total.iter().for_each(|(what, times)| println!("{times:>10}  {what}"));
            failures
        }
        Command::Replay { seed } => {
            let outcome = simulate(seed);
            outcome.trace.iter().for_each(|line| println!("{line}"));
            outcome.broken
        }
        Command::Fuzz { count } => in_virtual_time(fuzz::run(count)),
    };
    failures.iter().take(20).for_each(|failure| println!("BROKEN {failure}"));
    println!("{} broken", failures.len());
    ExitCode::from(u8::from(!failures.is_empty()))
}

#[test]
fn no_promise_is_broken_under_faults() {
    let (failures, total) = run_seeds(300);
    assert!(failures.is_empty(), "replay with `make simulate SEED=N`:\n{}", failures.join("\n"));
    for what in promises::MUST_OCCUR {
        assert!(total.contains_key(what), "no seed had this: {what}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 1..=8 {
        assert!(simulate(seed).trace == simulate(seed).trace, "seed {seed}");
    }
    assert_ne!(simulate(7).trace, simulate(8).trace);
}

#[test]
fn mutated_requests_get_well_formed_answers() {
    assert_eq!(in_virtual_time(fuzz::run(5000)), [""; 0]);
}
