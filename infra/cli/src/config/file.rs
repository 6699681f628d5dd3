//! The config file's shape. The doc comments here are its JSON Schema's descriptions.

use std::collections::{BTreeMap, BTreeSet};

use domain::token::Token;
use domain::{AgentId, ApproverName, IssuerName, PeerName, Tenant};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::Url;

/// One tenant of a2a-gateway.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(title = "a2a-gateway config")]
pub(super) struct ConfigFile {
    /// Where an editor finds this schema.
    #[serde(rename = "$schema")]
    _schema: Option<String>,
    /// The tenant that this file is for. `apply` then needs no --tenant, and refuses another.
    #[schemars(with = "Option<String>")]
    pub(super) tenant: Option<Tenant>,
    /// With false, the tenant has no card and takes no calls.
    pub(super) enabled: Option<bool>,
    /// OpenClaw's switch. It has no effect, since no peer can write the config.
    #[serde(rename = "configWrites")]
    _config_writes: Option<bool>,
    /// The name on the Agent Card.
    pub(super) name: Option<String>,
    /// The description on the Agent Card.
    pub(super) description: Option<String>,
    /// The version on the cards. Default: the gateway's own.
    pub(super) version: Option<String>,
    /// Who runs these agents, for the cards.
    pub(super) provider: Option<ProviderEntry>,
    /// A picture for the cards.
    #[schemars(with = "Option<String>")]
    pub(super) icon_url: Option<Url>,
    /// Where the cards send people to read more.
    #[schemars(with = "Option<String>")]
    pub(super) documentation_url: Option<Url>,
    /// `apply` signs the public cards, and /.well-known/jwks.json has the keys.
    pub(super) sign_cards: bool,
    /// The base URL that the card names. Unset: the one that the card was fetched from.
    #[schemars(with = "Option<String>")]
    pub(super) advertised_url: Option<Url>,
    /// The `host:port` at which peers reach `serve --grpc`. Unset: gRPC is not on the card.
    pub(super) advertised_grpc: Option<String>,
    /// The agents on the public card. Unset or empty: the default agent only.
    #[schemars(with = "Vec<String>")]
    pub(super) expose_agents: Vec<AgentId>,
    /// The agent of a peer without a binding. Unset: the only agent, if there is one.
    #[schemars(with = "Option<String>")]
    pub(super) default_agent: Option<AgentId>,
    /// How long a send blocks before it returns the working task: 5,000 to 600,000. Default 120,000.
    pub(super) reply_timeout_ms: Option<u64>,
    /// Requests per peer in a sliding minute, beside twenty times as many polls; 0 is no limit. Default 30.
    pub(super) rate_limit_per_minute: Option<u64>,
    /// How peers get output: each artifact whole, or in pieces as it is made. Default "answer".
    pub(super) stream: Option<StreamEntry>,
    /// Open streams and waiting sends per peer: 1 to 10,000. Default 50.
    pub(super) max_open_waits: Option<u64>,
    /// Unfinished tasks per peer: 1 to 100,000. Default 1,000.
    pub(super) max_active_tasks: Option<u64>,
    /// New tasks per peer in a day (UTC). Unset: no limit.
    pub(super) max_tasks_per_day: Option<u64>,
    /// Model tokens per peer in a day (UTC), after which it gets no new task. Unset: no limit.
    pub(super) max_tokens_per_day: Option<u64>,
    /// How long the audit and the usage are kept: 1 to 3,660. Default 400.
    pub(super) audit_days: Option<u64>,
    /// A task's life, waiting included: 1 to 720. Default 24.
    pub(super) max_task_hours: Option<u64>,
    /// How long a task, and its turn in the history, is kept after it ends: 1 to 8,760. Default 24.
    pub(super) retention_hours: Option<u64>,
    /// How long a resent message returns its first task; 0 is off. Default 3,600,000.
    pub(super) dedupe_window_ms: Option<u64>,
    /// How long the old token works after a rotation: 0 to 10,080. Default 15.
    pub(super) token_overlap_minutes: Option<u64>,
    /// Settings that all agents of a backend inherit.
    #[schemars(with = "BTreeMap<BackendKind, AgentEntry>")]
    pub(super) defaults: BTreeMap<String, AgentEntry>,
    /// The agents that run tasks, by id.
    #[schemars(with = "BTreeMap<String, AgentEntry>")]
    pub(super) agents: BTreeMap<AgentId, AgentEntry>,
    /// The OIDC issuers whose JWTs peers may send, by name.
    #[schemars(with = "BTreeMap<String, IssuerEntry>")]
    pub(super) issuers: BTreeMap<IssuerName, IssuerEntry>,
    /// Who may send tasks, or be sent them, by name.
    #[schemars(with = "BTreeMap<String, PeerEntry>")]
    pub(super) peers: BTreeMap<PeerName, PeerEntry>,
    /// People who decide approvals by a link, by name.
    #[schemars(with = "BTreeMap<String, ApproverEntry>")]
    pub(super) approvers: BTreeMap<ApproverName, ApproverEntry>,
    /// Which agent a peer, or one of its contexts, gets.
    pub(super) bindings: Vec<Binding>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Kind")]
pub(super) enum BackendKind {
    Echo,
    OpenAi,
    Hermes,
    OpenClaw,
    LangGraph,
    CrewAi,
    Lambda,
    A2a,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "Agent")]
pub(super) struct AgentEntry {
    /// The framework that runs the agent.
    pub(super) backend: Option<BackendKind>,
    /// Its name on the cards. Default: its id.
    pub(super) name: Option<String>,
    /// What its card says, and its skill unless it lists any.
    pub(super) description: Option<String>,
    /// The version on its own card. Default: the tenant's.
    pub(super) version: Option<String>,
    /// The media types that the cards say it takes. Default: all that its backend takes.
    pub(super) input_modes: Option<Vec<String>>,
    /// The media types that the cards say it gives. Default: text/plain.
    pub(super) output_modes: Option<Vec<String>>,
    /// What it can do. A caller chooses one with `skillId`. Default: one with the agent's id.
    pub(super) skills: Option<Vec<SkillEntry>>,
    /// How long a run may take between pauses, retries included. Default 300,000.
    pub(super) timeout_ms: Option<u64>,
    /// How long an approval waits before it is denied. Default 900,000.
    pub(super) approval_timeout_ms: Option<u64>,
    /// Runs at once; other tasks wait in order, and peers take turns. Unset: no limit.
    pub(super) max_concurrent_runs: Option<u64>,
    /// Peers see the backend's own words about a failure. The operator always can.
    pub(super) show_failures: Option<bool>,
    /// openai, hermes, lambda: how many earlier turns go with a message: 0 to 50. Default 50.
    pub(super) history_turns: Option<u64>,
    /// The backend's base URL. For a2a, its JSON-RPC endpoint or an AgentCore runtime's ARN.
    #[schemars(with = "Option<String>")]
    pub(super) url: Option<Url>,
    /// The backend's key. It is stored as a secret.
    #[schemars(with = "Option<String>")]
    pub(super) api_key: Option<Token>,
    /// Short-lived credentials, in place of `apiKey`.
    pub(super) auth: Option<AuthEntry>,
    /// A PEM file with a private CA to trust for this agent. Relative to the config file.
    pub(super) ca_file: Option<String>,
    /// More request headers, as for a proxy in front of the backend. They are stored as a secret.
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    pub(super) headers: Option<BTreeMap<String, Token>>,
    /// Allows plain HTTP beyond loopback.
    pub(super) allow_http: Option<bool>,
    /// openai, hermes: the model's name.
    pub(super) model: Option<String>,
    /// openai, hermes, openclaw: a system prompt.
    pub(super) instructions: Option<String>,
    /// openai: fields for each request, such as max_tokens; any but messages and stream.
    pub(super) body: Option<Map<String, Value>>,
    /// openai, a2a: what the agent learns beside the message. Default: nothing.
    pub(super) forward: Option<BTreeSet<Forwarded>>,
    /// openai, langgraph: the model takes images.
    pub(super) images: Option<bool>,
    /// hermes, openclaw: several peers may reach this server, and so share its memory and files.
    pub(super) shared: Option<bool>,
    /// openclaw: the id of the agent there.
    pub(super) agent: Option<String>,
    /// openclaw: accepts that its gateway token gives peers the owner's tools.
    pub(super) allow_owner_tools: Option<bool>,
    /// langgraph: the assistant's id or the graph's name. Default "agent".
    pub(super) assistant: Option<String>,
    /// langgraph: the state key with the answer, where that is not the last message.
    pub(super) output_key: Option<String>,
    /// langgraph, a2a: what a pause is where the backend does not say. Default "approvals".
    pub(super) pauses: Option<Pauses>,
    /// crewai: the crew's input that takes the text. Default "message".
    pub(super) input: Option<String>,
    /// crewai: the crew's other inputs, with their values.
    pub(super) inputs: Option<Map<String, Value>>,
    /// lambda: the function's name or ARN.
    pub(super) function: Option<String>,
    /// a2a: the `tenant` of the agent's interface, if its card gives one.
    pub(super) tenant: Option<String>,
    /// a2a: a peer whose `url` and `outboundToken` are used, in place of `url` and `apiKey`.
    #[schemars(with = "Option<String>")]
    pub(super) peer: Option<PeerName>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Pauses {
    Approvals,
    Questions,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Forwarded {
    Caller,
    Metadata,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Stream")]
pub(super) enum StreamEntry {
    Answer,
    Tokens,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "Peer")]
pub(super) struct PeerEntry {
    /// The token that it sends, of 20 characters or more. Unset: `apply` issues one.
    #[schemars(with = "Option<String>")]
    pub(super) token: Option<Token>,
    /// The JWTs that are this peer's. It then has no static token, unless `token` gives one.
    pub(super) identity: Option<IdentityEntry>,
    /// With false, it can only be sent tasks, and has no token.
    pub(super) inbound: Option<bool>,
    /// More agents that it may reach, under /agents/{id}.
    #[schemars(with = "Vec<String>")]
    pub(super) agents: BTreeSet<AgentId>,
    /// The agents whose approvals it may decide, on its own tasks.
    #[schemars(with = "Vec<String>")]
    pub(super) may_approve: BTreeSet<AgentId>,
    /// The origins that it may register for push, or "*" for any public HTTPS host.
    pub(super) webhooks: Vec<String>,
    /// Its own limit, in place of the tenant's.
    pub(super) rate_limit_per_minute: Option<u64>,
    /// Its own limit on unfinished tasks, in place of the tenant's.
    pub(super) max_active_tasks: Option<u64>,
    /// Its own budget of tasks, in place of the tenant's.
    pub(super) max_tasks_per_day: Option<u64>,
    /// Its own budget of model tokens, in place of the tenant's.
    pub(super) max_tokens_per_day: Option<u64>,
    /// How it gets output, in place of the tenant's setting.
    pub(super) stream: Option<StreamEntry>,
    /// Its JSON-RPC endpoint.
    #[schemars(with = "Option<String>")]
    pub(super) url: Option<Url>,
    /// The token that is sent to its `url`.
    #[schemars(with = "Option<String>")]
    pub(super) outbound_token: Option<Token>,
    /// Allows plain HTTP beyond loopback, for `url` and `webhooks`.
    pub(super) allow_http: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "Approver")]
pub(super) struct ApproverEntry {
    /// The agents whose approvals they may decide.
    #[schemars(with = "Vec<String>")]
    pub(super) agents: BTreeSet<AgentId>,
    /// The webhook, such as Slack's, that gets their links. It is stored as a secret.
    #[schemars(with = "String")]
    pub(super) notify: Token,
    /// Allows plain HTTP beyond loopback.
    #[serde(default)]
    pub(super) allow_http: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Binding {
    /// A peer's name, or NAME:CONTEXT for one of its contexts.
    pub(super) peer: String,
    /// The agent that it gets.
    #[schemars(with = "String")]
    pub(super) agent: AgentId,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Provider")]
pub(super) struct ProviderEntry {
    /// Its name.
    pub(super) organization: String,
    /// Its web site.
    #[schemars(with = "String")]
    pub(super) url: Url,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Skill")]
pub(super) struct SkillEntry {
    /// What a caller gives as `skillId`. No other skill of the tenant may have it.
    pub(super) id: String,
    /// Default: its id.
    pub(super) name: Option<String>,
    /// What a caller's model chooses by. Default: the agent's.
    pub(super) description: Option<String>,
    /// Keywords. Default: its id.
    #[serde(default)]
    pub(super) tags: Vec<String>,
    /// Requests that it handles.
    #[serde(default)]
    pub(super) examples: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Auth")]
pub(super) struct AuthEntry {
    /// The AWS service to sign for, with the worker's role.
    pub(super) aws: Option<AwsService>,
    /// With `aws`: the region to sign for. Default: the one in the URL, or else the worker's.
    pub(super) region: Option<String>,
    /// A token by OAuth's client-credentials grant.
    pub(super) oauth: Option<OAuthEntry>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(super) enum AwsService {
    Bedrock,
    BedrockAgentcore,
    Lambda,
    ExecuteApi,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "OAuth")]
pub(super) struct OAuthEntry {
    /// The token endpoint.
    #[schemars(with = "String")]
    pub(super) token_url: Url,
    pub(super) client_id: String,
    /// It is stored as a secret.
    #[schemars(with = "String")]
    pub(super) client_secret: Token,
    /// The scopes to ask for, with spaces between them.
    pub(super) scope: Option<String>,
    /// The API to ask for, as Auth0 names it.
    pub(super) audience: Option<String>,
    /// The API to ask for, as RFC 8707 names it.
    pub(super) resource: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "Issuer")]
pub(super) struct IssuerEntry {
    /// The `iss` of its tokens. Its keys are found by OIDC discovery there.
    #[schemars(with = "String")]
    pub(super) url: Url,
    /// The `aud` that its tokens must have, or a list of which any will do; false if it sends none.
    pub(super) audience: Option<AudienceEntry>,
    /// For the card: the scopes that callers ask for.
    #[serde(default)]
    pub(super) scopes: BTreeSet<String>,
    /// For the card: where callers get tokens. Default: what `apply` finds by discovery.
    #[schemars(with = "Option<String>")]
    pub(super) token_url: Option<Url>,
    /// A PEM file with a private CA to trust for this issuer. Relative to the config file.
    pub(super) ca_file: Option<String>,
    /// Allows plain HTTP beyond loopback.
    #[serde(default)]
    pub(super) allow_http: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, a list of strings, or false")]
#[schemars(rename = "Audience")]
pub(super) enum AudienceEntry {
    One(String),
    Any(BTreeSet<String>),
    IsSent(bool),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Identity")]
pub(super) struct IdentityEntry {
    /// One of `issuers`.
    #[schemars(with = "String")]
    pub(super) issuer: IssuerName,
    /// A token must have each of these. A list, `scope` or `scp` must contain the value.
    #[serde(default)]
    pub(super) claims: Map<String, Value>,
}
