use std::time::Duration;

use anyhow::Result;
use domain::token::{PeerSecret, Token};
use serde_json::json;

use crate::args::PeerCommand;
use crate::target::Target;
use crate::terminal::{self, Output, list, table};

pub(crate) async fn run(target: &Target, command: PeerCommand, out: Output) -> Result<()> {
    let show_token =
        |token: &Token| out.show(&json!({ "token": token }), |_| token.reveal().to_owned());
    match command {
        PeerCommand::List => out.show(&target.peer_rows().await?, |peers| {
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
                    list(&peer.webhooks),
                    list(&peer.url),
                ]
            });
            table(
                ["PEER", "AGENTS", "MAY APPROVE", "PER MINUTE", "WEBHOOKS", "URL"],
                rows,
                "No peers.",
            )
        }),
        PeerCommand::Token { name } => {
            target.inbound_peer(Some(&name)).await?;
            show_token(&target.token(&name).await?);
        }
        PeerCommand::Rotate { name, now } => {
            target.inbound_peer(Some(&name)).await?;
            let token = target.store.issue_token(&name);
            let until = target.store.now()
                + Duration::from_secs(target.config().await?.token_overlap_minutes * 60);
            let secret = if now {
                PeerSecret::only(token.clone())
            } else {
                target.secret(&name).await?.rotated(token.clone(), until)
            };
            target.set_secret(&name, &secret).await?;
            show_token(&token);
            terminal::note(match secret.previous {
                Some(_) => format!("The old token works until {until}."),
                None => "Older tokens stop within 30 s.".to_owned(),
            });
        }
        PeerCommand::Revoke { name } => {
            target.inbound_peer(Some(&name)).await?;
            target.set_secret(&name, &PeerSecret::default()).await?;
            out.show(&json!({ "revoked": name }), |_| {
                format!("The tokens of {name} stop within 30 s.")
            });
        }
    }
    Ok(())
}
