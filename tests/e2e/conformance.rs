//! What every backend must do. A new backend is one more line at the end.

use serde_json::json;

use crate::support::*;

#[derive(Clone, Copy)]
struct Traits {
    streams: bool,
    stops: bool,
    rejoins: bool,
    /// Its 429 reaches us as one. A function's own error is not Lambda's throttling.
    says_busy: bool,
}

async fn conforms(agent: &str, traits: Traits) {
    let gateway =
        Gateway::bare(&["--worker-timeout", if traits.rejoins { "8" } else { "900" }]).await;
    gateway.apply("default", json!({})).await;
    let (mock, peer) = (&gateway.mock, gateway.peer("ann").to(agent));
    let runs = || mock.seen().runs.len();

    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let task = peer.with_header("traceparent", trace).send("words 3", json!({})).await;
    assert_eq!((state(&task), &*answer(&task), runs()), ("COMPLETED", "w0 w1 w2 ", 1));
    let run = mock.last_run();
    assert!(
        run.headers.get("traceparent").is_some_and(|it| it == trace)
            || run.request["traceparent"] == trace
    );
    assert!(!format!("{run:?}").contains(&peer.token), "the peer's token reached the backend");

    for script in ["fail", "cut", "refuse"] {
        let before = runs();
        let task = peer.send(script, json!({})).await;
        assert_eq!(state(&task), "FAILED", "{script}: {task}");
        assert!(
            !task.to_string().contains(SECRET) && !task.to_string().contains("127.0.0.1"),
            "{task}"
        );
        assert_eq!(runs() - before, usize::from(script != "refuse"), "{script} was run again");
    }

    if traits.says_busy {
        let before = runs();
        let task = peer.send("busy", json!({})).await;
        assert_eq!((state(&task), runs() - before, mock.seen().refused), ("COMPLETED", 1, 3));
    }

    let (index, task) = (runs(), peer.submit("hold", json!({})).await);
    mock.run_is(index, "running").await;
    if traits.streams {
        eventually("text before the end", async || {
            (answer(&peer.get(&task).await) == "first ").then_some(())
        })
        .await;
    }
    if traits.rejoins {
        gateway.process.line_with("handing the task").await;
    }
    if !traits.stops {
        assert_eq!(peer.refusal("CancelTask", id_of(&task)).await, -32004);
    }
    mock.release();
    let task = peer.settled(&task).await;
    assert_eq!((state(&task), &*answer(&task), runs()), ("COMPLETED", "first second", index + 1));

    if traits.stops {
        let (index, task) = (runs(), peer.submit("hold", json!({})).await);
        mock.run_is(index, "running").await;
        assert_eq!(state(&peer.result("CancelTask", id_of(&task)).await), "CANCELED");
        mock.run_is(index, "stopped").await;
    }
    assert!(!gateway.process.log().contains(SECRET), "a key or a backend's body was logged");
}

macro_rules! backends {
    ($($name:ident: $streams:literal $stops:literal $rejoins:literal $says_busy:literal;)*) => {$(
        #[tokio::test]
        async fn $name() {
            let traits = Traits { streams: $streams, stops: $stops, rejoins: $rejoins, says_busy: $says_busy };
            conforms(&stringify!($name).replace('_', "-"), traits).await;
        }
    )*};
}

// streams, stops, rejoins, says busy
backends! {
    openai: true true false true;
    openclaw: true true false true;
    hermes: true true true true;
    langgraph: true true true true;
    a2a: true true true true;
    crewai: false false true true;
    crewai_clients: false false true true;
    lambda: false false false false;
}
