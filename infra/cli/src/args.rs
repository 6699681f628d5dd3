//! The command line. The doc comments here are its help.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand};
use domain::{AgentId, ContextId, PeerName, TaskId, Tenant};
use url::Url;

use crate::config::check_base_url;
use crate::host::MAX_CONNECTIONS;
use crate::views::{AuditQuery, TaskQuery, UsageQuery};

pub(crate) const DATABASE_VARIABLE: &str = "A2A_GATEWAY_DATABASE";
pub(crate) const DEFAULT_LISTEN: &str = "127.0.0.1:8787";

const EXAMPLES: &str = "\
Examples:
  a2a-gateway dev                                  run locally with an echo agent
  a2a-gateway send 'Hello'                         send a task to that
  a2a-gateway --stack prod apply gateway.json5     configure a deployed stack
  a2a-gateway --stack prod approvals list --json
  a2a-gateway --database postgres://… serve        run it on a machine of your own

Exit codes: 0 success, 1 failure (also a failed task or check), 2 wrong usage.";

/// A serverless Agent2Agent (A2A) gateway
#[derive(Parser)]
#[command(name = "a2a-gateway", version, after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(crate) target: TargetArgs,
    /// Print JSON
    #[arg(long, global = true, help_heading = "Output")]
    pub(crate) json: bool,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Which gateway")]
pub(crate) struct TargetArgs {
    /// A deployed stack, reached with the standard AWS settings
    #[arg(long, global = true, value_name = "NAME", conflicts_with = "data_dir")]
    pub(crate) stack: Option<String>,
    /// The PostgreSQL of a self-hosted gateway, whose key is in A2A_GATEWAY_SECRET_KEY
    /// [default: A2A_GATEWAY_DATABASE]
    #[arg(long, global = true, value_name = "URL", conflicts_with_all = ["stack", "data_dir"])]
    pub(crate) database: Option<String>,
    /// The folder of a local `dev` [default: .a2a-gateway]
    #[arg(long, global = true, value_name = "DIR")]
    pub(crate) data_dir: Option<PathBuf>,
    /// The tenant [default: the one that the config file names, or "default"]
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) tenant: Option<Tenant>,
}

impl TargetArgs {
    /// Any option goes before the variable.
    pub(crate) fn database(&self) -> Option<String> {
        let is_open = self.stack.is_none() && self.data_dir.is_none();
        // clap sees no conflict between an option before the command's name and one after it.
        if self.database.is_some() && !is_open {
            misuse("--database cannot be used with --stack or --data-dir");
        }
        let variable =
            std::env::var(DATABASE_VARIABLE).ok().filter(|url| is_open && !url.trim().is_empty());
        self.database.clone().or(variable)
    }

    pub(crate) fn data_dir(&self) -> PathBuf {
        self.data_dir.clone().unwrap_or_else(|| ".a2a-gateway".into())
    }
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the whole gateway on 127.0.0.1, with an embedded DynamoDB
    #[command(after_help = "Example:\n  a2a-gateway dev --config gateway.json5 --port 8080")]
    Dev(Dev),
    /// Run the whole gateway on PostgreSQL; any number of servers can share one database
    #[command(after_help = "Example:
  export A2A_GATEWAY_DATABASE=postgres://… A2A_GATEWAY_SECRET_KEY=$(openssl rand -hex 32)
  a2a-gateway apply gateway.json5
  a2a-gateway serve --listen 0.0.0.0:443 --url https://gateway.example.com \\
    --tls-cert fullchain.pem --tls-key privkey.pem")]
    Serve(Serve),
    /// Write a commented config file to start from
    Init {
        /// Where to write it; an existing file is left alone
        #[arg(default_value = "gateway.json5")]
        file: PathBuf,
    },
    /// Check a config file without applying it
    Check {
        /// A JSON5 config file
        file: PathBuf,
    },
    /// Check what a deploy of --stack needs, and print its region; `make deploy` starts with this
    Preflight {
        /// The config file that is to be applied
        file: Option<PathBuf>,
    },
    /// Print the JSON Schema of the config file
    Schema,
    /// Turn OpenClaw's A2A settings into a config, and list what could not be carried
    #[command(
        after_help = "Example:\n  a2a-gateway import-openclaw ~/.openclaw/openclaw.json > gateway.json5"
    )]
    ImportOpenclaw {
        /// An openclaw.json
        file: PathBuf,
    },
    /// Send a task and stream its answer
    #[command(override_usage = "a2a-gateway send [OPTIONS] [a2a:PEER] <TEXT>")]
    #[command(after_help = "Examples:
  a2a-gateway send --as buyer 'Quote 40 bolts'      to this gateway, as one of its peers
  a2a-gateway send a2a:partner 'Hello'              to a peer, with its outboundToken
  A2A_TOKEN=… a2a-gateway send --url https://example.com/a2a/v1 'Hello'")]
    Send(Send),
    #[command(flatten)]
    Operator(OperatorCommand),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(a2a-gateway completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
pub(crate) enum OperatorCommand {
    /// Check a config file, show what changes, and store it
    #[command(
        after_help = "Example:\n  HERMES_KEY=… a2a-gateway --stack prod --tenant acme apply acme.json5"
    )]
    Apply {
        /// A JSON5 config file
        file: PathBuf,
        /// Only show what would change
        #[arg(long)]
        dry_run: bool,
        /// Remove peers and agents without asking
        #[arg(long)]
        yes: bool,
    },
    /// Peers and their tokens
    #[command(
        subcommand,
        after_help = "Example:\n  a2a-gateway --stack prod peer rotate buyer --now"
    )]
    Peer(PeerCommand),
    /// Tenants; `apply` with --tenant adds one
    #[command(subcommand)]
    Tenant(TenantCommand),
    /// Tasks of all peers
    #[command(
        subcommand,
        after_help = "Example:\n  a2a-gateway tasks list --peer buyer --state failed"
    )]
    Tasks(TasksCommand),
    /// Requests that wait for a decision
    #[command(subcommand)]
    Approvals(ApprovalsCommand),
    /// Who approved, applied, changed a token or canceled, newest first
    #[command(
        after_help = "Example:\n  a2a-gateway audit --kind approval --since 2027-01-01 --json"
    )]
    Audit(AuditQuery),
    /// Tasks, run time and model tokens by day, peer and agent
    #[command(
        after_help = "Example:\n  a2a-gateway usage --since 2027-01-01 --until 2027-01-31 --by peer --csv"
    )]
    Usage {
        #[command(flatten)]
        query: UsageQuery,
        /// What each row is for; the others are added up
        #[arg(long, value_delimiter = ',', default_value = "day,peer,agent")]
        by: Vec<UsageColumn>,
        /// Print CSV
        #[arg(long, conflicts_with = "json")]
        csv: bool,
    },
    /// Check the card, a token, each issuer and backend and a whole task, and say what to fix
    Doctor {
        /// The peer whose token and agent are tried [default: the first]
        #[arg(long = "as", value_name = "PEER")]
        peer: Option<PeerName>,
        /// Also try streams, wake-ups, the sweeper, a cancel and Lambda's slots, in a tenant of
        /// its own. It takes about a minute
        #[arg(long)]
        deep: bool,
    },
    /// Say whose a token is, or why it is refused; it is read from standard input and never printed
    #[command(after_help = "Example:\n  echo \"$TOKEN\" | a2a-gateway --stack prod check-token")]
    CheckToken,
    /// Sign the cards with the next key, which is already published
    RotateCardKey {
        /// For a leak: use a new key, and withdraw all the others
        #[arg(long)]
        now: bool,
    },
    /// Change a database's secret key, with A2A_GATEWAY_SECRET_KEY set to NEW,OLD
    Rekey,
    /// Serve a web page for tasks and approvals on 127.0.0.1
    Console {
        /// The port [default: any free one]
        #[arg(long, default_value_t = 0, hide_default_value = true)]
        port: u16,
    },
}

impl OperatorCommand {
    /// Whether it may write to the table.
    pub(crate) fn writes(&self) -> bool {
        !matches!(
            self,
            Self::Apply { dry_run: true, .. }
                | Self::Peer(
                    PeerCommand::List | PeerCommand::Token { .. } | PeerCommand::Revoke { .. }
                )
                | Self::Tenant(TenantCommand::List)
                | Self::Tasks(
                    TasksCommand::List(_) | TasksCommand::Show { .. } | TasksCommand::Watch { .. }
                )
                | Self::Approvals(ApprovalsCommand::List)
                | Self::Doctor { deep: false, .. }
                | Self::CheckToken
                | Self::Audit(_)
                | Self::Usage { .. }
        )
    }
}

#[derive(clap::Args)]
pub(crate) struct Dev {
    /// Apply this first [default: what the folder holds, or an echo agent and one peer]
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// The port; 0 takes any free one
    #[arg(long, default_value_t = 8787)]
    pub(crate) port: u16,
    /// Also serve gRPC, on this port
    #[arg(long, value_name = "PORT", conflicts_with = "functions_at")]
    pub(crate) grpc_port: Option<u16>,
    /// Run only the local services, for functions under `cargo lambda watch` at this URL
    #[arg(long, value_name = "URL")]
    pub(crate) functions_at: Option<Url>,
}

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// Where to serve the cards, JSON-RPC and HTTP+JSON
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_LISTEN, value_parser = address)]
    pub(crate) listen: SocketAddr,
    /// The URL at which peers and commands reach the gateway [default: the listening address]
    #[arg(long, value_parser = base_url)]
    pub(crate) url: Option<Url>,
    /// Where to serve gRPC
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub(crate) grpc: Option<SocketAddr>,
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub(crate) admin: Option<SocketAddr>,
    /// The certificate and its chain, in PEM; it is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub(crate) tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub(crate) tls_key: Option<PathBuf>,
    /// Allow plain HTTP beyond loopback, as behind a proxy that has TLS
    #[arg(long)]
    pub(crate) allow_http: bool,
    /// Open connections at once
    #[arg(long, value_name = "N", default_value_t = MAX_CONNECTIONS as u32, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub(crate) max_connections: u32,
}

#[derive(clap::Args)]
pub(crate) struct Send {
    /// The text, after `a2a:PEER` if it goes to a peer
    #[arg(required = true, num_args = 1..=2, value_name = "TEXT")]
    pub(crate) words: Vec<String>,
    /// Send to this JSON-RPC endpoint, with the token in A2A_TOKEN
    #[arg(long, conflicts_with_all = ["peer", "agent"])]
    pub(crate) url: Option<Url>,
    /// The peer to send as [default: the first]
    #[arg(long = "as", value_name = "PEER")]
    pub(crate) peer: Option<PeerName>,
    /// The agent to send to [default: the peer's own]
    #[arg(long, value_name = "ID")]
    pub(crate) agent: Option<AgentId>,
    /// The conversation to continue; on this gateway, a question that waits in it is answered
    #[arg(long, value_name = "ID")]
    pub(crate) context: Option<ContextId>,
    /// The task whose question this answers
    #[arg(long, value_name = "ID", conflicts_with = "context")]
    pub(crate) task: Option<String>,
}

#[derive(Subcommand)]
pub(crate) enum PeerCommand {
    /// List the peers
    List,
    /// Print a peer's current token
    Token {
        /// The peer's name
        name: PeerName,
    },
    /// Issue a new token; the old one works until the overlap ends
    Rotate {
        /// The peer's name
        name: PeerName,
        /// For a leak: keep no older token
        #[arg(long)]
        now: bool,
    },
    /// End a peer's tokens and refuse its JWTs; `rotate` issues a new one
    Revoke {
        /// The peer's name
        name: PeerName,
    },
    /// After `revoke`, let in a peer that has only an identity
    Restore {
        /// The peer's name
        name: PeerName,
    },
}

#[derive(Subcommand)]
pub(crate) enum TenantCommand {
    /// List the tenants
    List,
    /// Remove a tenant with its peers and secrets; its tasks expire by themselves
    Remove {
        /// The tenant's name
        name: Tenant,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Subcommand)]
pub(crate) enum TasksCommand {
    /// List tasks, newest first
    List(TaskQuery),
    /// Show a task with its timeline and output
    Show {
        /// The task's id
        id: TaskId,
        /// Also write its inline files into this folder
        #[arg(long, value_name = "DIR")]
        save: Option<PathBuf>,
    },
    /// Follow a task until it ends
    Watch {
        /// The task's id
        id: TaskId,
    },
    /// Cancel a task and stop its run
    Cancel {
        /// The task's id
        id: TaskId,
    },
}

#[derive(Subcommand)]
pub(crate) enum ApprovalsCommand {
    /// List the requests that wait
    List,
    /// Let the agent go ahead, this once
    Approve(Decide),
    /// Refuse the request; the agent carries on without it
    Deny(Decide),
}

#[derive(clap::Args)]
pub(crate) struct Decide {
    /// The approval's id, from `approvals list`
    pub(crate) id: String,
    /// Why, for the audit
    #[arg(long, default_value = "", hide_default_value = true)]
    pub(crate) reason: String,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum UsageColumn {
    Day,
    Peer,
    Agent,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or("expected an address and a port, such as 127.0.0.1:8787 or 0.0.0.0:443")
}

fn base_url(text: &str) -> anyhow::Result<Url> {
    let url = anyhow::Context::context(text.parse(), "expected a URL that starts with https://")?;
    check_base_url(&url).map(|()| url)
}

/// Ends the program as clap does for any other wrong usage.
pub(crate) fn misuse(problem: &str) -> ! {
    Args::command().error(clap::error::ErrorKind::InvalidValue, problem).exit()
}
