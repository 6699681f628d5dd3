//! Peers and an operator, who use the gateway as people would and note what it tells them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use domain::approval::{Decider, Decision, Verdict};
use domain::{Head, TaskId, TaskKey, Time};
use engine::ports::Clock;
use futures_util::StreamExt;
use futures_util::future::join_all;
use protocol::{Json, State, StreamEvent};
use serde_json::{Value, json};

use crate::agents::Script;
use crate::process::{Process, Role};
use crate::setup::{AGENTS, PEERS, TENANTS, WEBHOOK_ORIGIN, token};
use crate::world::World;

/// Short, so that streams are often resumed.
const INGRESS_TIMEOUT: Duration = Duration::from_secs(12);

#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) world: Arc<World>,
    pub(crate) tenant: &'static str,
    pub(crate) name: &'static str,
}

pub(crate) async fn converse(world: &Arc<World>) {
    let conversations = (0..6).map(|index| {
        let peer = Peer {
            world: world.clone(),
            tenant: TENANTS[world.pick(4) / 3],
            name: PEERS[world.pick(2)],
        };
        tokio::spawn(async move {
            peer.world.pause(8000).await;
            peer.see_through(index).await;
        })
    });
    let (mut all, conditions): (Vec<_>, _) =
        (conversations.collect(), world.state().conditions.clone());
    if conditions.has_burst {
        let (agent, start) =
            (AGENTS[world.pick(3)], Duration::from_millis(world.pick(8000) as u64));
        // The first peer has two senders.
        for (sender, name) in [PEERS[0], PEERS[0], PEERS[1]].into_iter().enumerate() {
            let peer = Peer { world: world.clone(), tenant: TENANTS[0], name };
            all.push(tokio::spawn(async move {
                tokio::time::sleep(start).await;
                peer.send_a_burst(agent, sender).await;
            }));
        }
    }
    all.push(tokio::spawn(poll_after_outage(world.clone(), conditions.store_outage)));
    all.extend(conditions.has_operator.then(|| tokio::spawn(world.clone().operate())));
    join_all(all).await.into_iter().for_each(Result::unwrap);
}

/// Frameworks poll all through an outage, so their first poll after it races each task's worker.
async fn poll_after_outage(world: Arc<World>, outage: Range<Time>) {
    if outage.is_empty() {
        return;
    }
    tokio::time::sleep(outage.end - world.now()).await;
    let heads: Vec<_> =
        world.state().seen.heads.values().filter(|it| it.lease.is_some()).cloned().collect();
    let polls = heads.iter().map(async |Head { id, owner, agent, .. }| {
        let tenant = TENANTS.into_iter().find(|it| *it == owner.tenant.as_str()).unwrap();
        let name = PEERS.into_iter().find(|it| *it == owner.peer.as_str()).unwrap();
        Peer { world: world.clone(), tenant, name }
            .call(agent.as_str(), "GetTask", &json!({ "id": id }), None)
            .await
    });
    join_all(polls.collect::<Vec<_>>()).await;
}

impl Peer {
    pub(crate) fn request(
        &self,
        process: &Process,
        method: http::Method,
        path: &str,
        body: Vec<u8>,
    ) -> runtime::HttpRequest {
        let bearer = format!("Bearer {}", token(self.tenant, self.name).reveal());
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        runtime::HttpRequest {
            method,
            path: format!("/t/{}{path}", self.tenant),
            query: url::form_urlencoded::parse(query.as_bytes()).into_owned().collect(),
            headers: [(http::header::AUTHORIZATION, bearer.try_into().unwrap())]
                .into_iter()
                .collect(),
            body: body.into(),
            base: runtime::Base::Prefix(String::new()),
            id: String::new(),
            deadline: process.now() + INGRESS_TIMEOUT,
        }
    }

    /// The JSON-RPC responses that arrived before the reply ended or its instance died.
    pub(crate) async fn call(
        &self,
        agent: &str,
        method: &str,
        params: &Value,
        resume_at: Option<u64>,
    ) -> Vec<(Option<u64>, Value)> {
        self.call_within(INGRESS_TIMEOUT, agent, method, params, resume_at).await
    }

    pub(crate) async fn call_within(
        &self,
        timeout: Duration,
        agent: &str,
        method: &str,
        params: &Value,
        resume_at: Option<u64>,
    ) -> Vec<(Option<u64>, Value)> {
        let body = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        let mut replies = Vec::new();
        let read = async |process: &Process, engine| {
            let path = format!("/agents/{agent}/a2a/v1");
            let mut request =
                self.request(process, http::Method::POST, &path, body.to_string().into());
            request.deadline = process.now() + timeout;
            request.headers.extend(
                resume_at.map(|id| (http::HeaderName::from_static("last-event-id"), id.into())),
            );
            let mut body = ingress::handle(&engine, &*engine, request).await.into_body();
            while let Some(bytes) = body.next().await {
                let text = std::str::from_utf8(&bytes).unwrap();
                let event = text.strip_prefix("id: ").and_then(|rest| rest.split_once("\ndata: "));
                let (id, json) = event
                    .map_or((None, text.trim_start_matches("data: ")), |(id, json)| {
                        (id.parse().ok(), json)
                    });
                replies.extend(serde_json::from_str::<Value>(json).ok().map(|reply| (id, reply)));
            }
        };
        Box::pin(self.world.on_ingress(read)).await;
        for (id, reply) in &replies {
            if let Ok(event) = StreamEvent::parse(Json::of(&reply["result"]).as_str()) {
                self.world.state().seen.told(self, *id, event);
            }
            if reply["error"]["message"].as_str().is_some_and(|it| it.contains("too busy")) {
                self.world.state().count("reader left for its worker");
            }
        }
        // A send's own stream, too, may have no gap and no repeat.
        if let (Some((Some(_), first)), "SendStreamingMessage") = (replies.first(), method)
            && let Some(task) = first["result"]["task"]["id"].as_str()
        {
            let ids = replies.iter().filter_map(|(id, _)| *id).collect();
            self.world.state().seen.streams.push((task.to_owned(), ids));
        }
        replies
    }

    /// Sends without waiting, and returns the task's id.
    pub(crate) async fn submit(
        &self,
        agent: &str,
        script: &Script,
        context: Option<String>,
    ) -> Option<String> {
        let parts = json!([{ "text": Json::of(script).as_str() }]);
        let message = json!({ "messageId": script.name, "role": "ROLE_USER", "contextId": context, "parts": parts });
        let params = json!({ "message": message, "configuration": { "returnImmediately": true } });
        self.send_until_accepted(agent, &params, &["SendMessage"]).await
    }

    async fn send_a_burst(&self, agent: &str, sender: usize) {
        for index in 0..7 {
            let name = format!("{}.{}.burst{sender}.{index}", self.tenant, self.name);
            let context = (self.world.pick(4) == 0).then(|| "c2".to_owned());
            self.submit(agent, &Script::short(name, [20, 300][self.world.pick(2)]), context).await;
        }
    }

    async fn send_until_accepted(
        &self,
        agent: &str,
        params: &Value,
        methods: &[&str],
    ) -> Option<String> {
        let (name, now) = (params["message"]["messageId"].as_str().unwrap(), self.world.now());
        self.world.state().seen.sent.entry(name.to_owned()).or_insert(now);
        for _ in 0..8 {
            let method = methods[self.world.pick(methods.len())];
            let replies = self.call(agent, method, params, None).await;
            if let Some(id) =
                replies.first().and_then(|(_, reply)| reply["result"]["task"]["id"].as_str())
            {
                let now = self.world.now();
                self.world.state().seen.answered.entry(id.parse().unwrap()).or_insert(now);
                return Some(id.to_owned());
            }
            self.world.pause(2000).await;
        }
        None
    }

    async fn see_through(&self, index: usize) {
        let world = &self.world;
        let agent = AGENTS[world.pick(3)];
        let script = Script {
            name: format!("{}.{}.{index}", self.tenant, self.name),
            words: [1, 2, 3, 5, 14][world.pick(5)],
            gap_ms: [20, 300, 2000, 9000][world.pick(4)],
            pauses: if agent == "chat" { 0 } else { [0, 0, 1, 2][world.pick(4)] },
            fails: world.pick(8) == 0,
            padding: if world.pick(12) == 0 { 10_000 } else { 0 },
        };
        let context = ["c0", "c1"].get(world.pick(3));
        let message = json!({
            "messageId": script.name, "role": "ROLE_USER", "contextId": context,
            "parts": [{ "text": Json::of(&script).as_str() }],
        });
        let hook = ["alive", "alive", "alive", "dead"]
            .get(world.pick(10))
            .map(|path| json!({ "url": format!("{WEBHOOK_ORIGIN}/{path}") }));
        let configuration =
            json!({ "returnImmediately": world.pick(2) == 0, "taskPushNotificationConfig": hook });
        let params = json!({ "message": message, "configuration": configuration });
        let send =
            || self.send_until_accepted(agent, &params, &["SendMessage", "SendStreamingMessage"]);
        let twin = async { if world.pick(4) == 0 { send().await } else { None } };
        let (first, second) = tokio::join!(biased; send(), twin);
        let Some(id) = first.clone().or(second.clone()) else { return };
        // A peer that is removed and added again is another, and inherits nothing.
        let owner = |id: &String| world.state().seen.heads[&id.parse().unwrap()].owner.clone();
        let is_one = first.zip(second).is_none_or(|(a, b)| a == b || owner(&a) != owner(&b));
        world.state().require(is_one, || format!("{} became two tasks", script.name));

        if context.is_none() {
            self.go_on_in_context_of(&id, agent, &script.name).await;
        }

        let (cancels_at, mut last_event) = (world.pick(16), None);
        for round in 0..world.pick(12) {
            world.pause(6000).await;
            let query = json!({ "id": id });
            match world.pick(5) {
                _ if round == cancels_at => {
                    drop(self.call(agent, "CancelTask", &query, None).await)
                }
                0 => self.pry(agent, &query).await,
                1 => {
                    let events = self.call(agent, "SubscribeToTask", &query, last_event).await;
                    let ids: Vec<_> = last_event
                        .into_iter()
                        .chain(events.iter().filter_map(|(id, _)| *id))
                        .collect();
                    last_event = ids.last().copied();
                    world.state().seen.streams.push((id.clone(), ids));
                }
                2 => self.decide_as_operator(id.parse().unwrap()).await,
                _ => {}
            }
            let replies = self.call(agent, "GetTask", &query, None).await;
            let status =
                replies.first().map_or(&Value::Null, |(_, reply)| &reply["result"]["status"]);
            match status["state"].as_str().and_then(|state| state.parse::<State>().ok()) {
                Some(State::InputRequired) => self.answer(agent, &id, status).await,
                Some(state) if state.is_terminal() => return,
                _ => {}
            }
        }
    }

    /// Sends more to a context that the gateway made up, before or after its first task has ended.
    async fn go_on_in_context_of(&self, task: &str, agent: &str, name: &str) {
        let context = self.world.state().seen.heads[&task.parse().unwrap()].context.to_string();
        for index in 0..self.world.pick(4) {
            self.world.pause([50, 3000][self.world.pick(2)]).await;
            let script = Script::short(format!("{name}.next{index}"), 300);
            self.submit(agent, &script, Some(context.clone())).await;
        }
    }

    async fn answer(&self, agent: &str, task: &str, status: &Value) {
        let decision = ["approve", "deny"][self.world.pick(2)];
        let part = match status["message"]["parts"][1]["data"]["approvalId"].as_str() {
            Some(id) => json!({ "data": { "approvalId": id, "decision": decision } }),
            None => json!({ "text": "Yes." }),
        };
        let message = json!({ "messageId": status["message"]["messageId"], "role": "ROLE_USER", "taskId": task, "parts": [part] });
        let configuration = json!({ "returnImmediately": self.world.pick(2) == 0 });
        let params = json!({ "message": message, "configuration": configuration });
        tokio::join!(biased; self.call(agent, "SendMessage", &params, None), self.call(agent, "SendMessage", &params, None));
    }

    async fn decide_as_operator(&self, id: TaskId) {
        let engine = Process::new(&self.world, Role::Operator).engine();
        let Ok(Some(mut log)) =
            engine.load(&TaskKey { tenant: self.tenant.parse().unwrap(), id }).await
        else {
            return;
        };
        let Some((approval, _)) = log.head.pending_approval() else { return };
        let verdict =
            Verdict::new(approval, [Decision::Approve, Decision::Deny][self.world.pick(2)]);
        self.world.pause(3000).await;
        _ = engine
            .update(&mut log, |draft| draft.decide(&verdict, Decider::Operator("op".to_owned())))
            .await;
    }

    /// Another peer, or this one's namesake in the other tenant, tries the task and its own list.
    async fn pry(&self, agent: &str, query: &Value) {
        let other = |names: [&'static str; 2], own| names[usize::from(names[0] == own)];
        let stranger = match self.world.pick(2) {
            0 => Self { name: other(PEERS, self.name), ..self.clone() },
            _ => Self { tenant: other(TENANTS, self.tenant), ..self.clone() },
        };
        let method = ["GetTask", "CancelTask", "SubscribeToTask"][self.world.pick(3)];
        for (_, reply) in stranger.call(agent, method, query, None).await {
            let hidden = matches!(reply["error"]["code"].as_i64(), Some(-32001 | -32603))
                || reply["error"]["data"][0]["reason"] == "UNAUTHENTICATED";
            self.world.state().require(hidden, || format!("a stranger's {method} got {reply}"));
        }
        for (_, reply) in stranger.call(agent, "ListTasks", &json!({}), None).await {
            for task in reply["result"]["tasks"].as_array().into_iter().flatten() {
                self.world.state().seen.told(
                    &stranger,
                    None,
                    StreamEvent::parse(&task.to_string()).unwrap(),
                );
            }
        }
    }
}
