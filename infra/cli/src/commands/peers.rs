use anyhow::Result;
use domain::text::list;
use domain::token::Token;
use engine::control::{OldTokens, Operator};
use serde_json::json;

use crate::args::PeerCommand;
use crate::target::Target;
use crate::terminal::{self, OutputFormat, table};
use crate::views::PeerRow;

pub(crate) async fn run(target: &Target, command: PeerCommand, out: OutputFormat) -> Result<()> {
    let operator = &target.operator;
    let show_token =
        |token: &Token| out.show(&json!({ "token": token }), |_| token.reveal().to_owned());
    match command {
        PeerCommand::List => out.show(&listed(operator).await?, |peers| {
            let rows = peers.iter().map(|peer| {
                [
                    peer.name.to_string(),
                    if peer.inbound { list(&peer.agents) } else { "(outbound only)".to_owned() },
                    list(&peer.may_approve),
                    if peer.rate_limit_per_minute == 0 {
                        "no limit".to_owned()
                    } else {
                        peer.rate_limit_per_minute.to_string()
                    },
                    peer.per_day(),
                    list(&peer.webhooks),
                    list(&peer.url),
                    peer.sends(),
                ]
            });
            table(
                [
                    "PEER",
                    "AGENTS",
                    "MAY APPROVE",
                    "PER MINUTE",
                    "PER DAY",
                    "WEBHOOKS",
                    "URL",
                    "SENDS",
                ],
                rows,
                "No peers.",
            )
        }),
        PeerCommand::Token { name } => {
            operator.peer_with_token(Some(&name)).await?;
            show_token(&operator.token(&name).await?);
        }
        PeerCommand::Rotate { name, now } => {
            let old = if now { OldTokens::End } else { OldTokens::Overlap };
            let secret = operator.rotate(&name, old).await?;
            secret.token.iter().for_each(show_token);
            terminal::note(match secret.previous {
                Some(previous) => format!("The old token works until {}.", previous.until),
                None => "Older tokens stop within 30 s.".to_owned(),
            });
        }
        PeerCommand::Revoke { name } => {
            operator.revoke(&name).await?;
            out.show(&json!({ "revoked": name }), |_| {
                format!("The tokens of {name} stop within 30 s.")
            });
        }
        PeerCommand::Restore { name } => {
            operator.restore(&name).await?;
            out.show(&json!({ "restored": name }), |_| {
                format!("The JWTs of {name} are accepted within 30 s.")
            });
        }
    }
    Ok(())
}

async fn listed(operator: &Operator) -> Result<Vec<PeerRow>> {
    let config = operator.config().await?;
    if !config.enabled {
        terminal::note("The config says `enabled: false`, so every call is refused.");
    }
    PeerRow::all(operator, &config).await
}
