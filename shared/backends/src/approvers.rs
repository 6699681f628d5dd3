//! Posts notices to approvers. Their URLs are the operator's, so they are reached as an agent is.

use std::time::Duration;

use async_trait::async_trait;
use domain::token::Token;
use engine::ports::ApproverClient;
use serde_json::json;
use url::Url;

use crate::AllBackends;
use crate::webhooks::delivered;

#[async_trait]
impl ApproverClient for AllBackends {
    async fn post(&self, url: &Token, text: &str) -> Result<(), String> {
        let url: Url = url.reveal().parse().map_err(|_| "its secret holds no URL")?;
        let request = self.clients.get(&url, None).post(url).timeout(Duration::from_secs(10));
        // Nothing but `text`, since Google Chat refuses a field that it does not know.
        delivered(request.json(&json!({ "text": text }))).await
    }
}
