//! One instance of ingress in a calm world, with the engine called as a host calls it.

use std::sync::Arc;
use std::time::Duration;

use domain::auth::Presented;
use domain::config::TenantConfig;
use domain::{Head, TaskKey, Tenant};
use engine::operations::{Operation, Outcome, PeerRequest, Reply, RequestOptions, SendMode};
use engine::ports::{Ports, Unused};
use engine::{Engine, Freshness};
use protocol::{Error, Json, Method, SendMessage, State, Task, TaskQuery};
use serde_json::{Value, json};

use crate::agents::Script;
use crate::process::{Process, Role};
use crate::setup::{PEERS, TENANTS, token};
use crate::world::World;

#[derive(Clone)]
pub(crate) struct Gateway {
    pub(crate) world: Arc<World>,
    pub(crate) engine: Arc<Engine>,
    pub(crate) peer: &'static str,
    pub(crate) agent: &'static str,
}

pub(crate) fn query(task: &Task) -> TaskQuery {
    protocol::decode(&json!({ "id": task.id }).to_string()).unwrap()
}

pub(crate) fn key_of(task: &Task) -> TaskKey {
    TaskKey { tenant: Tenant::default(), id: task.id.parse().unwrap() }
}

async fn sent(outcome: Result<Outcome, Error>) -> Task {
    let reply = match outcome.map_err(|error| error.message).unwrap() {
        Outcome::Now(reply) => *reply,
        Outcome::Later(reply) => reply.await,
        Outcome::Stream(_) => panic!("no reply"),
    };
    if let Reply::Sent(task) = reply { task } else { panic!("no task") }
}

impl Gateway {
    pub(crate) async fn with(change: impl FnOnce(&mut TenantConfig)) -> Self {
        Self::limited(None, change).await
    }

    /// Each agent has `limit` as its `maxConcurrentRuns`. No sweeper runs.
    pub(crate) async fn limited(
        limit: Option<usize>,
        change: impl FnOnce(&mut TenantConfig),
    ) -> Self {
        let (world, tenant) = (World::calm(1, limit).await, Tenant::default());
        let operator = Process::new(&world, Role::Operator).engine();
        let config = operator.config(&tenant, Freshness::Current).await.unwrap().unwrap();
        let mut config = TenantConfig::clone(&config);
        change(&mut config);
        operator.store.configs.put(&tenant, &config).await.unwrap();
        Self {
            engine: Process::new(&world, Role::Ingress).engine(),
            world,
            peer: PEERS[0],
            agent: "chat",
        }
    }

    /// Another instance, which has nothing cached.
    pub(crate) fn instance(&self) -> Self {
        Self { engine: Process::new(&self.world, Role::Ingress).engine(), ..self.clone() }
    }

    pub(crate) async fn perform(&self, operation: Operation) -> Result<Outcome, Error> {
        self.request().await?.handler(None).perform(Ok(operation)).await
    }

    /// A `GetTask` that counts as a poll.
    pub(crate) async fn poll(&self, task: &Task) -> Result<Outcome, Error> {
        let mut handler = self.request().await?.handler(Some(Method::Get));
        handler.perform(Ok(Operation::Get(query(task)))).await
    }

    async fn request(&self) -> Result<Arc<PeerRequest>, Error> {
        let token = token(TENANTS[0], self.peer);
        let peer =
            self.engine.authenticate(&Tenant::default(), Some(Presented::Bearer(token))).await?;
        let options = RequestOptions::until(self.world.now() + Duration::from_secs(900));
        Ok(PeerRequest::new(self.engine.clone(), peer, self.agent.parse().ok(), options))
    }

    /// Sends a message whose run takes `millis`. Its context is its name up to any `/`.
    pub(crate) async fn send(
        &self,
        name: &str,
        millis: u64,
        mode: SendMode,
    ) -> Result<Outcome, Error> {
        self.send_script(&Script::short(name.into(), millis), mode).await
    }

    pub(crate) async fn send_script(
        &self,
        script: &Script,
        mode: SendMode,
    ) -> Result<Outcome, Error> {
        let (name, parts) = (&script.name, json!([{ "text": Json::of(script).as_str() }]));
        let message =
            json!({ "messageId": name, "contextId": name.split('/').next(), "parts": parts });
        self.send_message(message, mode).await
    }

    async fn send_message(&self, mut message: Value, mode: SendMode) -> Result<Outcome, Error> {
        message["role"] = json!("user");
        let send = SendMessage::decode(&json!({ "message": message }).to_string())?;
        self.perform(Operation::Send(send.into(), mode)).await
    }

    /// Submits a task whose run pauses after 2 s, and ends 2 s after the pause.
    pub(crate) async fn submit_pausing(&self, name: &str) -> TaskKey {
        let script = Script { pauses: 1, ..Script::short(name.into(), 2000) };
        key_of(&sent(self.send_script(&script, SendMode::Immediate).await).await)
    }

    pub(crate) async fn answer(&self, task: &TaskKey) -> Result<Outcome, Error> {
        let message =
            json!({ "messageId": "answer", "taskId": task.id, "parts": [{ "text": "yes" }] });
        self.send_message(message, SendMode::Immediate).await
    }

    /// As it was last stored.
    pub(crate) fn head(&self, task: &TaskKey) -> Head {
        self.world.state().seen.heads[&task.id].clone()
    }

    /// An instance whose wake-ups are all lost.
    pub(crate) fn without_wake_ups(&self) -> Self {
        let ports = Ports { invoker: Arc::new(Unused), ..self.engine.ports.clone() };
        Self { engine: Engine::new(ports).into(), ..self.clone() }
    }

    pub(crate) async fn task(&self, name: &str, millis: u64, mode: SendMode) -> Task {
        sent(self.send(name, millis, mode).await).await
    }

    pub(crate) async fn submit(&self, name: &str, millis: u64) -> Task {
        self.task(name, millis, SendMode::Immediate).await
    }

    pub(crate) async fn refusal(&self, name: &str, mode: SendMode) -> String {
        self.send(name, 1, mode).await.err().expect("a refusal").message
    }

    pub(crate) fn stored_tasks(&self) -> usize {
        self.world.state().seen.heads.len()
    }

    pub(crate) fn tasks_in(&self, state: State) -> usize {
        self.world.state().seen.heads.values().filter(|head: &&Head| head.state == state).count()
    }

    pub(crate) fn open_waits(&self) -> usize {
        self.world.state().table.sets.values().flatten().count()
    }

    /// How often this has happened so far.
    pub(crate) fn tally(&self, what: &str) -> u64 {
        self.world.state().tally.get(what).copied().unwrap_or(0)
    }

    /// The names of the runs, in the order in which they began.
    pub(crate) fn runs(&self) -> Vec<String> {
        self.world.state().runs.iter().map(|run| run.script.name.clone()).collect()
    }
}
