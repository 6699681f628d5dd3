//! Lambda's two ways to start a worker, and how each goes wrong.

use std::sync::Arc;
use std::time::Duration;

use async_stream::stream;
use async_trait::async_trait;
use engine::ServiceError;
use engine::ports::{CallError, Clock, Invoker, Job, Reports, WorkerPorts};
use engine::worker::{Reporter, Worker};
use futures_util::StreamExt;
use protocol::Json;

use crate::agents::Network;
use crate::process::{LambdaSlot, Process, Role};
use crate::world::World;

#[async_trait]
impl Invoker for Process {
    async fn invoke(&self, job: &Job) -> Result<(), ServiceError> {
        self.travel().await?;
        let copies = 1 + usize::from(self.strikes("duplicate invocation", 0.1));
        for _ in (0..copies).filter(|_| !self.strikes("lost invocation", 0.08)) {
            let delay = if self.strikes("late invocation", 0.08) { 90_000 } else { 50 };
            tokio::spawn(run_when_there_is_room(self.world.clone(), Json::of(job), delay));
        }
        Ok(())
    }

    async fn call(&self, job: &Job) -> Result<Reports, CallError> {
        let failed = |why| Err(CallError::Failed(ServiceError::unavailable(why)));
        self.travel().await.map_err(CallError::Failed)?;
        if self.strikes("call refused", 0.08) {
            return failed("refused");
        }
        let slot = self.world.lambda_slot().ok_or(CallError::Throttled)?;
        let (reporter, reports) = Reporter::with_reader();
        tokio::spawn(run_worker(self.world.clone(), slot, Json::of(job), reporter));
        if self.strikes("call failed after its worker started", 0.05) {
            return failed("timed out");
        }
        Ok(over_a_network(self.world.clone(), reports))
    }
}

fn over_a_network(world: Arc<World>, mut reports: Reports) -> Reports {
    let arriving = stream! {
        while let Some(report) = reports.next().await {
            world.pause(3).await;
            if world.strikes("reports broken off", 0.04) {
                return;
            }
            if world.strikes("reports stalled", 0.04) {
                world.pause(6000).await;
            }
            world.state().count("report read");
            yield Json::of(&report).parse().unwrap();
        }
    };
    arriving.boxed()
}

async fn run_when_there_is_room(world: Arc<World>, payload: Json, longest_delay_ms: usize) {
    world.pause(longest_delay_ms).await;
    // Lambda tries a throttled event again, for as long as the template keeps it.
    for doublings in 0..9 {
        if let Some(slot) = world.lambda_slot() {
            return run_worker(world, slot, payload, Reporter::default()).await;
        }
        tokio::time::sleep(Duration::from_secs(1 << doublings)).await;
    }
}

async fn run_worker(world: Arc<World>, _slot: LambdaSlot, payload: Json, reporter: Reporter) {
    world.state().count("worker invoked");
    let (idle, timeout) = {
        let state = &mut *world.state();
        (state.instances.idle_workers.pop(), state.conditions.worker_timeout)
    };
    let (process, worker) = idle.inspect(|it| it.0.begin_invocation()).unwrap_or_else(|| {
        let process = Process::new(&world, Role::Worker);
        let network = Arc::new(Network(process.clone()));
        let ports = WorkerPorts {
            backends: network.clone(),
            issuers: Arc::new(engine::ports::Unused),
            webhooks: network.clone(),
            approvers: network.clone(),
            notifier: network,
            own_url: crate::approvers::OWN_URL.to_owned(),
        };
        (process.clone(), Worker::new(process.ports(), ports))
    });
    let work =
        worker.handle(payload.parse().unwrap(), reporter, process.now() + timeout, "request");
    let stop = async {
        let is_self_hosted = world.state().conditions.is_self_hosted;
        if is_self_hosted && world.strikes("server stopped", 0.2) {
            world.pause(3000).await;
            worker.engine.stop();
        }
        std::future::pending().await
    };
    let until_done = async {
        tokio::select! { biased; done = Box::pin(work) => done, never = stop => never }
    };
    match process.live(tokio::time::timeout(timeout, until_done)).await {
        Some(Ok(_)) if world.pick(4) > 0 && !worker.engine.is_stopping() => {
            world.state().instances.idle_workers.push((process, worker))
        }
        Some(Ok(_)) => {}
        _ => _ = world.state().instances.killed.insert(process.id()),
    }
}
