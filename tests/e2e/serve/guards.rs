//! The bounds that API Gateway sets on Lambda.

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Site;
use crate::support::*;

async fn connect(server: &Server, sent: &str) -> TcpStream {
    let mut connection = TcpStream::connect(&server.listen).await.unwrap();
    connection.write_all(sent.as_bytes()).await.unwrap();
    connection
}

/// All that the server says before it closes the connection.
async fn until_closed(mut connection: TcpStream) -> String {
    let mut said = Vec::new();
    let closed = tokio::time::timeout(
        std::time::Duration::from_secs(150),
        connection.read_to_end(&mut said),
    );
    _ = closed.await.expect("it stays open");
    String::from_utf8(said).unwrap()
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn plain_http_stays_on_loopback_unless_it_is_allowed() {
    let site = Site::applied(json!({})).await;
    // Each is refused before anything is bound.
    for [option, value] in [
        ["--listen", "0.0.0.0:0"],
        ["--grpc", "[::]:0"],
        ["--admin", "0.0.0.0:0"],
        ["--url", "http://gateway.example.com"],
    ] {
        let error = site.run(&["serve", option, value]).await.unwrap_err();
        assert!(
            error.starts_with(&format!("error: {option}")) && error.contains("--allow-http"),
            "{error}"
        );
    }
    let not_pem = ["serve", "--tls-cert", "gateway.json5", "--tls-key", "gateway.json5"];
    assert!(site.run(&not_pem).await.unwrap_err().contains("--tls-cert: it holds no certificate"));

    for (options, host, proto, expected) in [
        (&[][..], "localhost:1", "http", "http://localhost:1"),
        (&[], "proxy.example", "http", "https://proxy.example"),
        (&["--allow-http"], "lan.example", "http", "http://lan.example"),
        (&["--allow-http"], "proxy.example", "https", "https://proxy.example"),
        (&["--url", "https://example.com/gw/"], "other.example", "http", "https://example.com/gw"),
    ] {
        let (_server, ann) = site.serve(options).await;
        let card = ann.http.get(format!("{}.well-known/agent-card.json", ann.base));
        let card =
            card.header("host", host).header("x-forwarded-proto", proto).send().await.unwrap();
        assert_eq!(card.json::<Value>().await.unwrap()["url"], format!("{expected}/a2a/v1"));
    }
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn a_client_that_is_slow_or_sends_too_much_is_cut_off_and_a_peers_stream_is_not() {
    let site = Site::applied(json!({})).await;
    let (server, ann) = site.serve(&[]).await;
    let stream = ann.stream("SendStreamingMessage", message("hold", json!({}))).await;
    let start = "POST /a2a/v1 HTTP/1.1\r\nhost: localhost\r\n";
    let body = "content-length: 9\r\n\r\n{";
    let cases = [
        (String::new(), ""),
        (start.to_owned(), ""),
        (format!("{start}{body}"), ""),
        (format!("{start}authorization: Bearer {}\r\n{body}", ann.token), "408"),
        (format!("{start}x: {}\r\n\r\n", "x".repeat(40_000)), "431"),
        (format!("{start}content-length: 0\r\n\r\n"), "401"),
    ];
    let outcomes = cases.iter().map(async |(sent, status)| {
        let said = until_closed(connect(&server, sent).await).await;
        assert_eq!(said.split(' ').nth(1).unwrap_or_default(), *status);
    });
    join_all(outcomes).await;

    assert_eq!(ann.post(vec![b' '; 9 << 20]).await.status(), 413);
    site.mock.release();
    assert_eq!(pieces(&stream.rest().await), ["first second"]);
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn a_full_server_drops_strangers_for_peers_and_never_a_peer() {
    let site = Site::applied(json!({})).await;
    let (server, ann) = site.serve(&["--max-connections", "4"]).await;
    let _idle = join_all((0..20).map(|_| connect(&server, ""))).await;
    let mut streams = Vec::new();
    for _ in 0..4 {
        streams.push(ann.stream("SendStreamingMessage", message("hold", json!({}))).await);
    }
    assert_eq!(until_closed(connect(&server, "").await).await, "");
    assert_eq!(
        (server.metric("connections").await, server.metric("refused_connections_total").await),
        (4, 1)
    );
    (0..4).for_each(|_| site.mock.release());
    for stream in streams {
        assert_eq!(pieces(&stream.rest().await), ["first second"]);
    }
}

#[tokio::test]
#[ignore = "make test-postgres"]
async fn a_database_that_hangs_gives_503_and_is_not_filled_with_connections() {
    let site = Site::applied(json!({})).await;
    let (_server, ann) = site.serve(&[]).await;
    let task = ann.send("hi", json!({})).await;
    let sql = crate::database::connect(&site.url).await;
    sql.batch_execute("BEGIN; LOCK a2a_gateway.items").await.unwrap();
    let wrong = |number| ann.with_token(&format!("a-token-that-is-wrong-{number}"));
    let callers: Vec<_> = (0..20).flat_map(|number| [wrong(number), ann.clone()]).collect();
    for _ in 0..2 {
        let replies =
            join_all(callers.iter().map(|it| it.exchange(call("GetTask", id_of(&task))))).await;
        assert!(replies.iter().all(|reply| reply.0 == 503), "{replies:?}");
    }
    let waiting =
        "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    eventually("the cancels", async || (site.count(waiting).await <= 8).then_some(())).await;
    sql.batch_execute("ROLLBACK").await.unwrap();
    assert_eq!((ann.get(&task).await, wrong(0).knock().await), (task, 401));
}
