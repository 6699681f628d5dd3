use anyhow::Result;
use engine::control::OldTokens;
use serde_json::json;

use crate::target::Target;
use crate::terminal::OutputFormat;

pub(crate) async fn rotate(target: &Target, now: bool, out: OutputFormat) -> Result<()> {
    let (old, others) = match now {
        true => (OldTokens::End, "All earlier keys are withdrawn."),
        false => (OldTokens::Overlap, "The last one stays published until the next rotation."),
    };
    let id = target.operator.rotate_card_key(old).await?;
    out.show(&json!({ "kid": id }), |_| {
        format!("Within 30 s, the cards are signed with the key {id}. {others}")
    });
    Ok(())
}
