//! `check-token`: tells the operator what the gateway tells no caller.

use std::io::{IsTerminal, Read};

use anyhow::{Context, Result, bail, ensure};
use domain::Time;
use domain::config::{TenantConfig, address};
use domain::identity::{Claims, TokenRefusal};
use domain::text::list;
use domain::token::Token;
use engine::control::TokenReport;
use serde_json::{Value, json};

use crate::target::Target;
use crate::terminal::{self, OutputFormat};

const LONGEST_INPUT: u64 = 1 << 20;
const NEAREST_PEERS: usize = 5;

pub(crate) async fn run(target: &Target, out: OutputFormat) -> Result<()> {
    let (token, config) = (read_token()?, target.operator.config().await?);
    ensure!(config.enabled, "the config says `enabled: false`, so every token is refused");
    let report = target.operator.explain_token(token).await?;
    let (advice, refusal) = (advice(&report, &config), report.verdict.as_ref().err());
    let shown = json!({
        "accepted": refusal.is_none(), "peer": report.verdict.as_ref().ok(),
        "reason": refusal.map(ToString::to_string), "advice": advice,
        "issuer": report.issuer, "claims": report.claims,
    });
    out.show(&shown, |_| {
        let verdict = match &report.verdict {
            Ok(peer) => format!("Accepted, as peer {peer}."),
            Err(why) => format!("Refused: {why}."),
        };
        let claims = report.claims.iter().flatten().map(|(name, value)| claim_line(name, value));
        let heading = report.claims.as_ref().map(|_| "\nIt claims:".to_owned());
        let lines = [verdict].into_iter().chain(advice.clone()).chain(heading).chain(claims);
        lines.collect::<Vec<_>>().join("\n")
    });
    if refusal.is_some() {
        bail!("the token is refused");
    }
    Ok(())
}

/// The token alone, a whole header, or a token endpoint's reply.
fn read_token() -> Result<Token> {
    let (input, mut bytes) = (std::io::stdin(), Vec::new());
    if input.is_terminal() {
        terminal::note("Paste the token, then press Enter and Ctrl-D.");
    }
    input.take(LONGEST_INPUT).read_to_end(&mut bytes).context("cannot read standard input")?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let reply: Value = serde_json::from_str(&text).unwrap_or_default();
    let in_reply = ["access_token", "WebIdentityToken", "id_token"].map(|key| &reply[key]);
    let text = in_reply.into_iter().chain([&reply]).find_map(Value::as_str).unwrap_or(&text);
    let lower = text.to_ascii_lowercase();
    let label =
        ["bearer ", "x-api-key:"].into_iter().find_map(|it| Some(lower.find(it)? + it.len()));
    let token = Token::new(&text[label.unwrap_or(0)..]);
    ensure!(!token.reveal().is_empty(), "standard input has no token");
    token.weakness().map_or(Ok(token), |weakness| bail!("this cannot be a token: {weakness}"))
}

/// As JSON, so that no claim can pass for another line.
fn claim_line(name: &str, value: &Value) -> String {
    let seconds = value.as_u64().filter(|_| matches!(name, "exp" | "nbf" | "iat"));
    let time = seconds.map(|seconds| format!(" ({})", Time(seconds.saturating_mul(1000))));
    format!("  {}: {value}{}", name.escape_debug(), time.unwrap_or_default())
}

fn advice(report: &TokenReport, config: &TenantConfig) -> Vec<String> {
    let Err(refusal) = report.verdict else { return Vec::new() };
    let issuer = report.issuer.as_ref().and_then(|name| config.issuers.get_key_value(name));
    let lacks = |(peer, lacking): &(_, Claims)| format!("Peer {peer} needs {}.", json!(lacking));
    let fitting = || list(report.peers.iter().filter(|it| it.1.is_empty()).map(|it| &it.0));
    let line = match (refusal, issuer) {
        (TokenRefusal::NoPeer, _) if !report.peers.is_empty() => {
            return report.peers.iter().take(NEAREST_PEERS).map(lacks).collect();
        }
        (TokenRefusal::NoPeer, Some((name, _))) => format!("No peer has the issuer {name}."),
        (TokenRefusal::SeveralPeers, _) => format!("It fits {}.", fitting()),
        (TokenRefusal::Revoked, _) => format!("It fits {}; see `peer restore` or `peer rotate`.", fitting()),
        (TokenRefusal::Issuer, _) if config.issuers.is_empty() => "The config has no issuers.".to_owned(),
        (TokenRefusal::Issuer, _) => {
            format!("The issuers are {}.", list(config.issuers.values().map(|it| address(&it.url))))
        }
        (TokenRefusal::Audience, Some((name, issuer))) if issuer.audiences.is_empty() => {
            format!("Issuer {name} has `audience: false`, so it takes only tokens without one.")
        }
        (TokenRefusal::Audience, Some((name, issuer))) => {
            format!("Issuer {name} takes {}.", list(&issuer.audiences))
        }
        (TokenRefusal::IssuerUnreachable, _) => {
            let problem = report.issuer_problem.as_deref().unwrap_or("no worker has fetched them");
            format!("The caller gets 503, since {problem}.")
        }
        (TokenRefusal::Unknown, _) if !config.issuers.is_empty() => {
            "It is no JWT either. Some issuers give one only if the caller asks for an audience or a resource.".to_owned()
        }
        _ => return Vec::new(),
    };
    vec![line]
}
