//! Lambda's rules: one invocation per process, a new process when all are busy, a freeze after the
//! response, and a kill at the deadline. A caller that leaves stops nothing.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Result, bail};
use axum::body::Bytes;
use futures_util::StreamExt;
use rustix::process::Signal;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::instance::{self, Ask, Instance};
use crate::micros;

pub(crate) struct Function {
    pub(crate) name: String,
    pub(crate) command: Vec<String>,
    pub(crate) environment: Vec<(&'static str, String)>,
    pub(crate) timeout: Duration,
    /// The account's, which all functions share.
    slots: Arc<Semaphore>,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    idle: Vec<Instance>,
    busy: BTreeSet<u32>,
    invocations: Vec<Value>,
    throttles: Vec<Value>,
    stream_fault: Option<StreamFault>,
}

/// How each invocation with a streamed response goes wrong.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum StreamFault {
    /// The call is not found, as under `cargo lambda watch`.
    Refused,
    Throttled,
    /// The caller's connection breaks in the middle of the worker's second report.
    Broken,
    /// Nothing of the function's response is read.
    Stalled,
    /// The function is told at once that its response is over.
    Left,
}

/// What an invocation gives its caller, in this order.
pub(crate) enum Output {
    Began {
        streamed: bool,
        failed: bool,
    },
    Bytes(Bytes),
    /// The process died or timed out.
    Crashed,
}

impl Function {
    pub(crate) fn new(
        name: String,
        command: Vec<String>,
        environment: Vec<(&'static str, String)>,
        timeout: Duration,
        slots: Arc<Semaphore>,
    ) -> Self {
        Self { name, command, environment, timeout, slots, pool: Mutex::default() }
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().expect("the host does not panic")
    }

    /// Unset if the account has no free slot.
    pub(crate) fn invoke(
        self: &Arc<Self>,
        payload: Bytes,
    ) -> Option<mpsc::UnboundedReceiver<Output>> {
        let slot = self.slots.clone().try_acquire_owned();
        let throttled = || json!({ "function": self.name, "atUs": micros() });
        let slot = slot.inspect_err(|_| self.pool().throttles.push(throttled())).ok()?;
        Some(self.start(payload, slot))
    }

    /// Lambda keeps an event that it throttles, and tries again after 1 s, then 2 s, and so on.
    pub(crate) fn invoke_async(self: &Arc<Self>, payload: Bytes) {
        let function = self.clone();
        tokio::spawn(async move {
            // The template gives an event five minutes.
            for seconds in [1, 2, 4, 8, 16, 32, 64, 128, 0] {
                if function.invoke(payload.clone()).is_some() {
                    return;
                }
                tokio::time::sleep(Duration::from_secs(seconds)).await;
            }
        });
    }

    /// The output ends once the instance is free again, so calls in sequence share one.
    fn start(
        self: &Arc<Self>,
        payload: Bytes,
        slot: OwnedSemaphorePermit,
    ) -> mpsc::UnboundedReceiver<Output> {
        let (output, receiver) = mpsc::unbounded_channel();
        let function = self.clone();
        tokio::spawn(async move {
            if let Err(error) = function.supervise(payload, &output).await {
                eprintln!("{}: {error:#}", function.name);
                _ = output.send(Output::Crashed);
            }
            drop(slot);
        });
        receiver
    }

    async fn supervise(
        &self,
        payload: Bytes,
        output: &mpsc::UnboundedSender<Output>,
    ) -> Result<()> {
        let warm = {
            let mut pool = self.pool();
            std::iter::from_fn(|| pool.idle.pop()).find_map(|mut it| it.is_alive().then_some(it))
        };
        let mut record = json!({ "function": self.name, "cold": warm.is_none(), "startUs": micros(), "ok": false });
        let mut instance = match warm {
            Some(instance) => instance,
            None => Instance::spawn(self).await?,
        };
        self.pool().busy.insert(instance.pid);
        instance.signal(Signal::CONT);
        let outcome = self.run(&mut instance, payload, output, &mut record).await;

        let mut pool = self.pool();
        pool.busy.remove(&instance.pid);
        for moment in ["readyUs", "endUs"] {
            record[moment] = record[moment].as_u64().unwrap_or_else(micros).into();
        }
        pool.invocations.push(record);
        outcome?;
        instance.signal(Signal::STOP);
        pool.idle.push(instance);
        Ok(())
    }

    async fn run(
        &self,
        instance: &mut Instance,
        payload: Bytes,
        output: &mpsc::UnboundedSender<Output>,
        record: &mut Value,
    ) -> Result<()> {
        let waiting = match instance.waiting.take() {
            Some(waiting) => waiting,
            None => match instance.ask().await? {
                Ask::Next(waiting) => waiting,
                Ask::Respond { .. } => bail!("it responded before it had an event"),
            },
        };
        record["readyUs"] = micros().into();
        _ = waiting.send(instance::event(payload, self));
        let invocation = async {
            let Ask::Respond { streamed, failed, body, _taken } = instance.ask().await? else {
                bail!("it asked for the next event without responding")
            };
            _ = output.send(Output::Began { streamed, failed });
            let mut chunks = body.into_data_stream();
            let fault = self.stream_fault().filter(|_| streamed);
            if fault == Some(StreamFault::Stalled) {
                instance.ask().await?;
                bail!("it went on before its response was read")
            }
            while fault != Some(StreamFault::Left)
                && let Some(chunk) = chunks.next().await
            {
                _ = output.send(Output::Bytes(chunk?));
            }
            (record["endUs"], record["ok"]) = (micros().into(), (!failed).into());
            drop((chunks, _taken));
            let Ask::Next(waiting) = instance.ask().await? else { bail!("it responded twice") };
            instance.waiting = Some(waiting);
            Ok(())
        };
        tokio::time::timeout(self.timeout, invocation).await?
    }

    pub(crate) fn stream_fault(&self) -> Option<StreamFault> {
        self.pool().stream_fault
    }

    pub(crate) fn set_stream_fault(&self, fault: Option<StreamFault>) {
        self.pool().stream_fault = fault;
    }

    pub(crate) fn instances(&self) -> Vec<Value> {
        let mut pool = self.pool();
        pool.idle.retain_mut(Instance::is_alive);
        let all = pool
            .idle
            .iter()
            .map(|it| (it.pid, false))
            .chain(pool.busy.iter().map(|pid| (*pid, true)));
        all.map(|(pid, busy)| json!({ "function": self.name, "pid": pid, "busy": busy })).collect()
    }

    pub(crate) fn take_invocations(&self) -> Vec<Value> {
        std::mem::take(&mut self.pool().invocations)
    }

    pub(crate) fn take_throttles(&self) -> Vec<Value> {
        std::mem::take(&mut self.pool().throttles)
    }

    pub(crate) fn recycle(&self) {
        self.pool().idle.clear();
    }
}

/// The whole response and whether it is the function's error, or `None` after a crash.
pub(crate) async fn collect(
    mut output: mpsc::UnboundedReceiver<Output>,
) -> Option<(Vec<u8>, bool)> {
    let (mut body, mut is_error) = (Vec::new(), false);
    while let Some(piece) = output.recv().await {
        match piece {
            Output::Began { failed, .. } => is_error = failed,
            Output::Bytes(bytes) => body.extend_from_slice(&bytes),
            Output::Crashed => return None,
        }
    }
    Some((body, is_error))
}
