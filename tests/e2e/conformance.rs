//! What every backend must do. A new backend is one more line at the end.

use serde_json::{Value, json};

use crate::support::*;

#[derive(Clone, Copy, Default)]
struct Traits {
    streams: bool,
    stops: bool,
    rejoins: bool,
    /// Its HTTP status reaches us. A function's own error is not Lambda's throttling.
    speaks_http: bool,
    may_say_nothing: bool,
    /// The message that makes its mock wait for the peer.
    pauses_on: Option<&'static str>,
}

struct Subject {
    gateway: Gateway,
    /// Has `stream: "tokens"`.
    ann: Peer,
    bob: Peer,
    agent: String,
    traits: Traits,
}

impl Subject {
    async fn new(agent: String, traits: Traits) -> Self {
        let gateway =
            Gateway::bare(&["--worker-timeout", if traits.rejoins { "8" } else { "900" }]).await;
        let mut config = gateway.usual();
        config["peers"]["ann"]["stream"] = json!("tokens");
        config["agents"]["hasty"] = merged(
            config["agents"][&agent].clone(),
            json!({ "timeoutMs": 3000, "showFailures": true }),
        );
        config["bindings"] = json!([{ "peer": "bob", "agent": "hasty" }]);
        gateway.apply("default", config).await;
        let [ann, bob] = ["ann", "bob"].map(|name| gateway.peer(name).to(&agent));
        Self { gateway, ann, bob, agent, traits }
    }

    fn runs(&self) -> usize {
        self.gateway.mock.seen().runs.len()
    }

    /// A task whose run has said "first " and waits.
    async fn held(&self, peer: &Peer, fields: Value) -> (usize, Value) {
        let (index, task) = (self.runs(), peer.submit("hold", fields).await);
        self.gateway.mock.run_is(index, "running").await;
        (index, task)
    }

    async fn completes_only_with_the_whole_answer(&self) {
        let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        let traced = self.bob.with_header("traceparent", trace);
        let events =
            traced.stream("SendStreamingMessage", message("words 3", json!({}))).await.rest().await;
        let last = state(&events.last().unwrap().1["statusUpdate"]);
        assert_eq!((last, pieces(&events), self.runs()), ("COMPLETED", vec!["w0 w1 w2 "], 1));
        let run = self.gateway.mock.last_run();
        assert!(
            run.headers.get("traceparent").is_some_and(|it| it == trace)
                || run.request["traceparent"] == trace
        );
        assert!(
            !format!("{run:?}").contains(&self.bob.token),
            "the peer's token reached the backend"
        );

        let silent = self.bob.send("empty", json!({})).await;
        assert_eq!(
            state(&silent),
            if self.traits.may_say_nothing { "COMPLETED" } else { "FAILED" }
        );
    }

    async fn tells_only_the_operator_why_it_failed(&self) {
        for script in ["fail", "cut", "refuse"] {
            let before = self.runs();
            let task = self.ann.send(script, json!({})).await;
            assert_eq!(state(&task), "FAILED", "{script}: {task}");
            assert!(
                [SECRET, WORDS, "127.0.0.1"].iter().all(|it| !task.to_string().contains(it)),
                "{task}"
            );
            assert_eq!(
                self.runs() - before,
                usize::from(script != "refuse"),
                "{script} was run again"
            );
            let shown = self.gateway.shown(&task).await;
            assert!(script == "cut" || shown["failure"].to_string().contains(WORDS), "{shown}");
            assert!(!shown.to_string().contains(SECRET), "{shown}");
        }
        let shown = self.gateway.peer("bob").send("refuse", json!({})).await;
        assert!(reason(&shown).contains(WORDS) && !reason(&shown).contains(SECRET), "{shown}");
    }

    async fn retries_only_what_started_nothing(&self) {
        let (mock, before) = (&self.gateway.mock, self.runs());
        let task = self.ann.submit("busy", json!({})).await;
        mock.run_is(before, "running").await;
        eventually("the note to go", async || {
            reason(&self.ann.get(&task).await).is_empty().then_some(())
        })
        .await;
        mock.release();
        assert_eq!(
            (state(&self.ann.settled(&task).await), self.runs() - before, mock.seen().refused),
            ("COMPLETED", 1, 3)
        );

        assert!(reason(&self.ann.send("unpaid", json!({})).await).contains("no credit"));
        let expected = if self.agent == "openai" { ("COMPLETED", 2) } else { ("FAILED", 1) };
        assert_eq!(
            (state(&self.ann.send("proxied", json!({})).await), mock.seen().proxied),
            expected
        );
    }

    async fn outlives_its_worker_or_its_wait(&self) {
        let (index, task) = self.held(&self.ann, json!({})).await;
        if self.traits.streams {
            eventually("text before the end", async || {
                (answer(&self.ann.get(&task).await) == "first ").then_some(())
            })
            .await;
        }
        if self.traits.rejoins {
            let handed_over = |line: &str| {
                line.contains("handing the task") && line.contains(task["id"].as_str().unwrap())
            };
            eventually("a hand-over", async || {
                self.gateway.process.log().lines().any(handed_over).then_some(())
            })
            .await;
        }
        if !self.traits.stops {
            assert_eq!(self.ann.refusal("CancelTask", id_of(&task)).await, -32004);
        }
        self.gateway.mock.release();
        let task = self.ann.settled(&task).await;
        assert_eq!(
            (state(&task), &*answer(&task), self.runs()),
            ("COMPLETED", "first second", index + 1)
        );
    }

    async fn leaves_its_context_working_after_any_ending(&self) {
        let context = json!({ "contextId": "c" });
        let works = async |peer: &Peer, after: &str| {
            let task = peer.send("next", context.clone()).await;
            assert_eq!(
                (state(&task), &*answer(&task)),
                ("COMPLETED", "next"),
                "after {after}: {task}"
            );
            let request = self.gateway.mock.last_run().request.to_string();
            assert!(!request.contains("first "), "half a turn came back after {after}: {request}");
        };
        for script in ["fail", "cut", "empty"] {
            self.bob.send(script, context.clone()).await;
            works(&self.bob, script).await;
        }
        // A backend may need one failure to learn that the history is too long.
        for script in [&"ballast".repeat(100), "hi"] {
            self.bob.send(script, context.clone()).await;
        }
        works(&self.bob, "a history that outgrew the model").await;
        if let Some(script) = self.traits.pauses_on {
            let paused = self.ann.send(script, context.clone()).await;
            assert_eq!(state(&paused), "INPUT_REQUIRED");
            self.ann.result("CancelTask", id_of(&paused)).await;
            works(&self.ann, "an abandoned pause").await;
        }
        if self.traits.stops {
            let (index, task) = self.held(&self.bob, context.clone()).await;
            assert_eq!(state(&self.bob.result("CancelTask", id_of(&task)).await), "CANCELED");
            self.gateway.mock.run_is(index, "stopped").await;
            works(&self.bob, "a cancel").await;
        }
        let hasty = self.gateway.peer("bob");
        let (index, task) = self.held(&hasty, context.clone()).await;
        assert!(reason(&hasty.settled(&task).await).contains("in time"));
        if self.traits.stops {
            self.gateway.mock.run_is(index, "stopped").await;
        }
        works(&hasty, "a timeout").await;
    }
}

async fn conforms(agent: String, traits: Traits) {
    let subject = Subject::new(agent, traits).await;
    subject.completes_only_with_the_whole_answer().await;
    subject.tells_only_the_operator_why_it_failed().await;
    if traits.speaks_http {
        subject.retries_only_what_started_nothing().await;
    }
    subject.outlives_its_worker_or_its_wait().await;
    subject.leaves_its_context_working_after_any_ending().await;
    let log = subject.gateway.process.log();
    let gateways: Vec<_> = log.lines().filter(|line| line.contains(r#""level""#)).collect();
    assert!(
        !log.contains(SECRET) && !gateways.concat().contains(WORDS),
        "a key or a backend's words were logged"
    );
}

macro_rules! backends {
    ($($name:ident: $($trait:ident)* $(, pauses on $script:literal)?;)*) => {$(
        #[tokio::test]
        #[allow(clippy::needless_update, reason = "a backend may have every trait")]
        async fn $name() {
            conforms(stringify!($name).replace('_', "-"), Traits { $($trait: true,)* $(pauses_on: Some($script),)? ..Traits::default() }).await;
        }
    )*};
}

backends! {
    openai: streams stops speaks_http;
    openclaw: streams stops speaks_http;
    hermes: streams stops rejoins speaks_http, pauses on "approve";
    langgraph: streams stops rejoins speaks_http;
    a2a: streams stops rejoins speaks_http may_say_nothing;
    crewai: rejoins speaks_http;
    crewai_clients: rejoins speaks_http;
    lambda: may_say_nothing, pauses on "ask";
}
