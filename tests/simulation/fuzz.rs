//! Mutates good requests of every binding and dialect, and sends them to the real ingress.

use fastrand::Rng;
use futures_util::StreamExt;
use http::Method;
use serde_json::value::RawValue;

use crate::peers::Peer;
use crate::process::{Process, Role};
use crate::setup::{PEERS, TENANTS};
use crate::world::World;

const MESSAGE: &str = r#"{"message":{"messageId":"m","role":"ROLE_USER","contextId":"c","parts":[{"text":"hi","metadata":{"a":1}},{"data":{"approvalId":"x","decision":"deny"}},{"raw":"aGk=","filename":"f","mediaType":"image/png"}]},"configuration":{"returnImmediately":true,"historyLength":1,"taskPushNotificationConfig":{"url":"https://hooks.example/x","token":"t","authentication":{"scheme":"Bearer","credentials":"c"}}}}"#;
const OLD_MESSAGE: &str = r#"{"message":{"kind":"message","role":"user","taskId":"TASK","parts":[{"kind":"file","file":{"uri":"u","name":"n"}},{"kind":"data","data":{"value":[1]},"metadata":{"data_part_compat":true}}]},"configuration":{"blocking":false}}"#;
const LIST: &str = r#"{"contextId":"c","status":"TASK_STATE_WORKING","pageSize":2,"pageToken":"","historyLength":1,"statusTimestampAfter":"2027-01-01T00:00:00Z","includeArtifacts":true}"#;
const CALLS: [(&str, &str); 11] = [
    ("SendMessage", MESSAGE),
    ("SendStreamingMessage", MESSAGE),
    ("message/send", OLD_MESSAGE),
    ("GetTask", r#"{"id":"TASK","historyLength":0}"#),
    ("tasks/cancel", r#"{"id":"TASK"}"#),
    ("tasks/resubscribe", r#"{"id":"TASK"}"#),
    ("ListTasks", LIST),
    (
        "CreateTaskPushNotificationConfig",
        r#"{"taskId":"TASK","id":"i","url":"https://hooks.example/y"}"#,
    ),
    (
        "tasks/pushNotificationConfig/set",
        r#"{"taskId":"TASK","pushNotificationConfig":{"url":"https://hooks.example","authentication":{"schemes":["a"]}}}"#,
    ),
    ("tasks/pushNotificationConfig/delete", r#"{"id":"TASK","pushNotificationConfigId":"i"}"#),
    ("GetExtendedAgentCard", "{}"),
];
const PATHS: [(Method, &str); 5] = [
    (Method::POST, "/message:send"),
    (Method::GET, "/tasks/TASK?historyLength=2"),
    (
        Method::GET,
        "/tasks?pageSize=1&status=3&pageToken=e30&statusTimestampAfter=2027-01-01T00:00:00Z",
    ),
    (Method::POST, "/tasks/TASK:cancel"),
    (Method::DELETE, "/tasks/TASK/pushNotificationConfigs/%69"),
];
const SPLICES: [&str; 20] = [
    "null",
    "true",
    "[]",
    "{}",
    "\"\"",
    "-1",
    "1e999",
    "0.5",
    "18446744073709551616",
    "\"\\ud800\"",
    "\"\\u0000\"",
    "\"é😀\"",
    "\"/\"",
    "\"9999-12-31T23:59:59Z\"",
    "\"0001-01-01T00:00:00Z\"",
    "[[[[[[[[",
    "\\",
    "%ff",
    ":",
    "/",
];

fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>) {
    let at = rng.usize(..=bytes.len());
    let end = (at + rng.usize(..12)).min(bytes.len());
    let splice = SPLICES[rng.usize(..SPLICES.len())].bytes();
    let find = |from: usize, wanted: &[u8]| {
        bytes[from..]
            .iter()
            .position(|byte| wanted.contains(byte))
            .map_or(bytes.len(), |it| from + it)
    };
    match rng.usize(..8) {
        0 => drop(bytes.drain(at..end)),
        1 => bytes.insert(at, rng.u8(..)),
        2 => drop(bytes.splice(at..at, bytes[at..end].repeat(rng.usize(..400)))),
        3 => drop(bytes.splice(at..end, splice)),
        // Most often a whole value changes, so that the request still parses and gets further.
        _ => {
            let value = (find(at, b":=") + 1).min(bytes.len());
            drop(bytes.splice(value..find(value, b",}&"), splice));
        }
    }
}

/// The requests whose answer was a server error, or not JSON.
pub(crate) async fn run(count: u64) -> Vec<String> {
    let mut failures = Vec::new();
    for seed in 0..count.div_ceil(100) {
        let world = World::calm(seed, None).await;
        let peer = Peer { world: world.clone(), tenant: TENANTS[0], name: PEERS[0] };
        let process = Process::new(&world, Role::Ingress);
        let (engine, mut rng, mut task) = (process.engine(), Rng::with_seed(seed), String::new());
        for case in 0..100 {
            let (name, params) = CALLS[if case == 0 { 0 } else { rng.usize(..CALLS.len()) }];
            let call = format!(r#"{{"jsonrpc":"2.0","id":1,"method":"{name}","params":{params}}}"#);
            let (method, path, body) = match PATHS.get(rng.usize(..15)).filter(|_| case > 0) {
                Some((method, path)) => (method.clone(), *path, MESSAGE.to_owned()),
                None if case % 5 == 4 => (Method::POST, "", format!("[{call},{call}]")),
                None => (Method::POST, "", call),
            };
            let mut parts = [path, &body].map(|text| {
                text.replace("TASK\"", &format!("{task}\""))
                    .replace("/TASK", &format!("/{task}"))
                    .into_bytes()
            });
            for _ in 0..case.min(1 + rng.usize(..3)) {
                let which = usize::from(path.is_empty() || rng.bool());
                mutate(&mut rng, &mut parts[which]);
            }
            let [path, body] = parts;
            let path = format!("/a2a/v1{}", String::from_utf8_lossy(&path));
            let response = ingress::handle(
                &engine,
                &*engine,
                peer.request(&process, method, &path, body.clone()),
            )
            .await;
            let status = response.status();
            let text =
                String::from_utf8(response.into_body().collect::<Vec<_>>().await.concat()).unwrap();
            let is_framing = |line: &&str| {
                line.trim().is_empty()
                    || [":", "id: ", "event: "].iter().any(|it| line.starts_with(it))
            };
            let mut documents = text
                .lines()
                .filter(|line| !is_framing(line))
                .map(|line| line.trim_start_matches("data: "));
            if status.is_server_error()
                || text.is_empty()
                || !documents.all(|json| serde_json::from_str::<&RawValue>(json).is_ok())
            {
                failures
                    .push(format!("{path} {} got {status} {text}", String::from_utf8_lossy(&body)));
            }
            if case == 0 {
                task = serde_json::from_str::<serde_json::Value>(&text).unwrap()["result"]["task"]
                    ["id"]
                    .as_str()
                    .unwrap()
                    .to_owned();
            }
        }
    }
    failures
}
