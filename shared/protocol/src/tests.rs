use base64::Engine;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use proptest::{collection, option};
use serde_json::json;

use crate::*;

fn data() -> impl Strategy<Value = Json> {
    let texts = ["null", "2.0", "9007199254740993", "[1,{}]", r#"{"z":1,"a":"x y"}"#, r#""\" \\""#];
    proptest::sample::select(texts.to_vec()).prop_map(|text| serde_json::from_str(text).unwrap())
}

fn metadata() -> impl Strategy<Value = Metadata> {
    collection::btree_map("[a-z]{1,4}", data(), 0..2)
}

fn part() -> impl Strategy<Value = Part> {
    let raw = any::<Vec<u8>>()
        .prop_map(|bytes| Content::Raw(base64::engine::general_purpose::STANDARD.encode(bytes)));
    let file = prop_oneof![raw, "https://[a-z]{3}".prop_map(Content::Url)];
    let inline = prop_oneof![".*".prop_map(Content::Text), data().prop_map(Content::Data)];
    prop_oneof![
        (inline, metadata()).prop_map(|(content, metadata)| Part { metadata, ..content.into() }),
        (file, option::of(".+"), option::of("[a-z]+/[a-z]+")).prop_map(
            |(content, filename, media_type)| Part { filename, media_type, ..content.into() }
        ),
    ]
}

prop_compose! {
    fn message()(
        id in ".+", user: bool, parts in collection::vec(part(), 1..3),
        context_id in option::of(".+"), metadata in metadata(),
    ) -> Message {
        let role = if user { Role::User } else { Role::Agent };
        Message { context_id, metadata, ..Message::new(role, id, parts) }
    }
}

prop_compose! {
    fn status()(
        state in 0..9usize, message in option::of(message()), at in 0..4_000_000_000_000u64,
    ) -> Status {
        Status { state: State::NAMES[state].0, message, timestamp: Some(Time(at)) }
    }
}

prop_compose! {
    fn artifact()(
        artifact_id in ".+", name in option::of(".+"), parts in collection::vec(part(), 1..3),
    ) -> Artifact {
        Artifact { artifact_id, name, parts, ..Artifact::default() }
    }
}

fn event() -> impl Strategy<Value = StreamEvent> {
    let ids = || ("t".to_owned(), "c".to_owned());
    let lists = (option::of(collection::vec(artifact(), 1..3)), collection::vec(message(), 0..3));
    prop_oneof![
        message().prop_map(StreamEvent::Message),
        (status(), lists, metadata()).prop_map(move |(status, (artifacts, history), metadata)| {
            let (id, context_id) = ids();
            StreamEvent::Task(Task { id, context_id, status, artifacts, history, metadata })
        }),
        status().prop_map(move |status| {
            let (task_id, context_id) = ids();
            StreamEvent::StatusUpdate(StatusUpdate {
                task_id,
                context_id,
                status,
                metadata: Default::default(),
            })
        }),
        (artifact(), any::<(bool, bool)>()).prop_map(move |(artifact, (append, last_chunk))| {
            let (task_id, context_id) = ids();
            let update = ArtifactUpdate { task_id, context_id, artifact, append, last_chunk };
            StreamEvent::ArtifactUpdate(update)
        }),
    ]
}

proptest! {
    #![proptest_config(Config {
        cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn events_round_trip_in_both_dialects(event in event()) {
        for written in [Json::of(&event), Json::of(&v03::StreamItem { event: &event, last: false })] {
            prop_assert_eq!(&StreamEvent::parse(written.as_str()).unwrap(), &event);
        }
    }

    #[test]
    fn the_official_crate_reads_what_we_write(event in event()) {
        let theirs: a2a::StreamResponse = serde_json::from_str(Json::of(&event).as_str()).unwrap();
        let back = StreamEvent::parse(Json::of(&theirs).as_str()).unwrap();
        // Compared as values, since it sorts the keys of data.
        prop_assert_eq!(json!(back), json!(event));
    }
}

#[test]
fn data_is_compacted_with_its_numbers_and_order_unchanged() {
    let data: Json = serde_json::from_str("{ \"z\": 2.0,\n \"a \": [ 1e400, \"\\\\\" ] }").unwrap();
    assert_eq!(data.as_str(), r#"{"z":2.0,"a ":[1e400,"\\"]}"#);
}

#[test]
fn errors_name_the_field() {
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    let with_part = |part: &str| format!(r#"{{"message":{{"role":"user","parts":[{part}]}}}}"#);
    for (params, expected) in [
        ("[]".into(), "Invalid params: expected an object"),
        ("{}".into(), "Invalid params: missing field `message`"),
        (r#"{"message":{"role":"USER"}}"#.into(), "Invalid message.role: expected ROLE_USER"),
        (with_part("{}"), "Invalid message.parts[0]: a part needs"),
        (with_part(r#"{"text":7}"#), "Invalid message.parts[0].text: invalid type"),
        (with_part(r#"{"raw":"*"}"#), "Invalid message.parts[0]: the file's bytes"),
        (with_part(&format!(r#"{{"data":{deep}}}"#)), "Invalid message.parts[0].data: nested"),
    ] {
        let message = decode::<SendMessage>(&params).unwrap_err().message;
        assert!(message.starts_with(expected), "{message}");
    }
}

#[test]
fn protojson_spellings_are_read() {
    let send: SendMessage = decode(
        r#"{"message":{"message_id":"m","context_id":"","role":1,"parts":[{"raw":"-_8"}]},
            "configuration":{"return_immediately":true,"history_length":"2"}}"#,
    )
    .unwrap();
    let expected = json!({"messageId": "m", "role": "ROLE_USER", "parts": [{"raw": "+/8="}]});
    assert_eq!(json!(send.message), expected);
    assert_eq!(send.configuration.history_length, Some(2));
    assert!(!send.configuration.waits(Dialect::V1));
}

#[test]
fn push_configs_round_trip_through_the_nested_shape() {
    let flat = r#"{"id":"i","taskId":"t","url":"u","token":"secret",
                   "authentication":{"scheme":"Bearer","credentials":"secret"}}"#;
    let config: PushConfig = decode(flat).unwrap();
    let nested: v03::SetPushConfig = decode(Json::of(&v03::V03(&config)).as_str()).unwrap();
    assert_eq!(PushConfig::from(nested), config);
    assert!(!format!("{config:?}").contains("secret"));
}

#[test]
fn indented_json_keeps_its_strings_numbers_and_order() {
    let json: Json = serde_json::from_str(r#"{"z":[1.10,{}],"a,:":"[\"{\\","b":[]}"#).unwrap();
    let lines = [
        "{",
        r#"  "z": ["#,
        "    1.10,",
        "    {}",
        "  ],",
        r#"  "a,:": "[\"{\\","#,
        r#"  "b": []"#,
        "}",
    ];
    assert_eq!(json.indented(), lines.join("\n"));
}
