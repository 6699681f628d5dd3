//! `usage`, each backend's model tokens, and daily budgets.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn usage_has_each_backends_tasks_and_its_tokens_or_that_they_are_unknown() {
    let gateway = Gateway::with(json!({})).await;
    let (ann, bob) = (gateway.peer("ann"), gateway.peer("bob"));
    for agent in ["openai", "hermes", "openclaw", "langgraph", "crewai", "a2a", "echo"] {
        assert_eq!(state(&ann.to(agent).send("hi", json!({})).await), "COMPLETED");
    }
    let asking = ann.to("lambda").send("ask", json!({})).await;
    ann.send("this one", json!({ "taskId": asking["id"] })).await;
    for text in ["hi", "fail", "/new"] {
        bob.send(text, json!({})).await;
    }
    bob.result("CancelTask", id_of(&bob.submit("hold", json!({})).await)).await;

    let rows = gateway.json(&["usage", "--peer", "ann", "--by", "agent"]).await;
    let tokens = items(&rows)
        .iter()
        .map(|it| (it["agent"].as_str().unwrap().to_owned(), it["totalTokens"].clone()));
    let expected = json!({ "openai": 15, "hermes": 15, "openclaw": 15, "langgraph": 15, "lambda": 30, "crewai": null, "a2a": null, "echo": null });
    assert_eq!(Value::from_iter(tokens), expected);
    assert_eq!(
        gateway.shown(&asking).await["tokens"],
        json!({ "input": 20, "output": 10, "total": 30 })
    );

    let csv =
        gateway.run(&["usage", "--by", "peer,agent", "--agent", "openai", "--csv"]).await.unwrap();
    let cells: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
    let header = "peer,agent,tasks,completed,failed,canceled,rejected,runSeconds,inputTokens,outputTokens,totalTokens,tasksWithUnknownTokens,estimatedTokens";
    assert_eq!((cells.len(), cells[0].join(",")), (3, header.to_owned()));
    assert_eq!(
        [&cells[2][..7], &cells[2][8..11]].concat().join(","),
        "bob,openai,4,1,1,1,1,10,5,15"
    );
    assert!(cells[2][7].parse::<f64>().unwrap() > 0.0 && cells[2][11] != "0");
    let table = gateway.run(&["usage", "--agent", "echo"]).await.unwrap();
    assert_eq!(table.matches("unknown").count(), 3, "{table}");
    assert_eq!(
        gateway.printed(&["usage", "--peer", "anne"]).await[1],
        "The tenant default has no peer anne.\n"
    );
    assert_eq!(gateway.json(&["usage", "--until", "2020-01-01"]).await, json!([]));
    assert!(
        gateway.run(&["usage", "--since", "2020-01-02", "--until", "2020-01-01"]).await.is_err()
    );
}

#[tokio::test]
async fn a_budget_holds_across_instances_and_its_refusal_says_when_it_resets() {
    let gateway = Gateway::bare(&[]).await;
    let peers = json!({ "ann": { "maxTasksPerDay": 5 }, "bob": { "maxTokensPerDay": 20 } });
    let agents = json!({ "openai": gateway.usual()["agents"]["openai"] });
    gateway
        .apply("default", json!({ "peers": peers, "agents": agents, "maxTasksPerDay": 100 }))
        .await;
    let (ann, bob) = (gateway.peer("ann"), gateway.peer("bob"));
    let today = || domain::usage::Day::of(engine::ports::Clock::now(&engine::ports::System));
    let (began, held) = (today(), ann.submit("hold", json!({})).await);
    let send = async |peer: &Peer| {
        let response = peer.post(call("SendMessage", message("hi", json!({}))).to_string()).await;
        let wait = response
            .headers()
            .get("retry-after")
            .map(|it| it.to_str().unwrap().parse::<u64>().unwrap());
        (
            response.status().as_u16(),
            wait,
            response.json::<Value>().await.unwrap()["error"]["message"].take(),
        )
    };
    let mut refusals = join_all([(); 8].map(|()| send(&ann))).await;
    refusals.retain(|it| it.0 != 200);
    // One task uses 15 tokens, and one that is canceled before its end is taken to have used 25.
    let read = bob.asking_for_tokens().submit("heap 100", json!({})).await;
    eventually("output", async || {
        (!answer(&bob.asking_for_tokens().get(&read).await).is_empty()).then_some(())
    })
    .await;
    let first = send(&bob).await;
    bob.result("CancelTask", id_of(&read)).await;
    let of_bob = [first, send(&bob).await];
    let [_, refused] = gateway.printed(&["send", "--as", "bob", "hi"]).await;
    gateway.mock.release();
    assert_eq!(state(&ann.settled(&held).await), "COMPLETED");
    // Midnight has given both a new budget. The simulation tests that.
    if today() != began {
        return;
    }

    let reset = began.end();
    assert_eq!(refusals.len(), 4);
    for (status, wait, words) in refusals {
        assert!(status == 429 && (1..=86_400).contains(&wait.unwrap()));
        assert_eq!(
            words,
            format!(
                "The peer has used its daily budget of tasks (maxTasksPerDay: 5); it resets at {reset}"
            )
        );
    }
    assert_eq!(of_bob.map(|it| it.0), [200, 429]);
    assert!(refused.contains(&format!("(maxTokensPerDay: 20); it resets at {reset}")), "{refused}");
    assert_eq!(gateway.mock.seen().runs.len(), 7);
}

#[tokio::test]
async fn a_server_that_refuses_to_count_tokens_still_answers() {
    let server = Playback::start(|request, _| match request.body.get("stream_options") {
        Some(_) => (422, json!({ "detail": [{ "loc": ["body", "stream_options"], "msg": "Extra inputs are not permitted" }] }).to_string()),
        None => (200, sse([json!({ "choices": [{ "delta": { "content": "hi" }, "finish_reason": "stop" }], "usage": { "total_tokens": 0 } })])),
    })
    .await;
    let agent =
        |body| json!({ "backend": "openai", "url": server.url, "model": "m", "body": body });
    let agents =
        json!({ "openai": agent(json!({})), "off": agent(json!({ "stream_options": null })) });
    let gateway = Gateway::with(json!({ "agents": agents, "peers": { "ann": { "agents": ["off"] } }, "maxTokensPerDay": 9 })).await;
    for (agent, requests) in [("openai", 2), ("off", 3)] {
        let task = gateway.peer("ann").to(agent).send("hi", json!({})).await;
        assert_eq!((&*answer(&task), server.requests().len()), ("hi", requests));
    }
    let total = &gateway.json(&["usage", "--by", "peer"]).await[0];
    assert_eq!(
        (&total["totalTokens"], &total["tasksWithUnknownTokens"]),
        (&Value::Null, &json!(2))
    );
    let checked = tokio::process::Command::from(cli(gateway.folder.path()))
        .args(["check", "gateway.json5"])
        .output()
        .await;
    let warnings = String::from_utf8(checked.unwrap().stderr).unwrap();
    assert!(
        warnings.contains("the agent off reports no tokens") && warnings.lines().count() == 1,
        "{warnings}"
    );
}
