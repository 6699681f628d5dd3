//! An agent's `auth`: OAuth or the worker's AWS role, and the addresses of AgentCore's runtimes.

use anyhow::{Context, Result, bail, ensure};
use domain::AgentId;
use domain::config::Agent;
use domain::outbound::{OAuthClient, OutboundAuth, agentcore_runtime};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::json;
use url::Url;

use super::file::{AgentEntry, AuthEntry, AwsService, OAuthEntry};
use super::resolver::Resolver;
use crate::target::Deployment;

/// As AWS's SDKs escape a label in a path.
const LABEL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Gives the agent its `auth`, and for OAuth its secret.
pub(super) fn resolve(
    id: &AgentId,
    agent: &mut Agent,
    settings: &AgentEntry,
    resolver: &mut Resolver<'_>,
) -> Result<()> {
    let Some(url) = agent.backend.url() else { return Ok(()) };
    let Some(auth) = &settings.auth else {
        let is_bare = agent.key.is_none() && agent.headers.is_none();
        ensure!(
            !(is_bare && agentcore_runtime(url).is_some() && region_in(url).is_some()),
            r#"auth: AgentCore takes no call without it; add auth: {{ aws: "bedrock-agentcore" }}"#
        );
        return Ok(());
    };
    let mut headers = settings.headers.iter().flatten();
    ensure!(
        agent.key.is_none() && !headers.any(|(name, _)| name.eq_ignore_ascii_case("authorization")),
        "auth: it sets the Authorization header, so leave out either it or the key"
    );
    agent.auth = Some(match auth {
        AuthEntry { aws: Some(service), region, oauth: None } => {
            let service = json!(service).as_str().unwrap_or_default().to_owned();
            check_role(&service, url, resolver.deployment).context("auth.aws")?;
            let is_region = region.as_deref().is_none_or(is_region);
            ensure!(is_region, "auth.region: expected a region such as us-east-1");
            OutboundAuth::Aws { service, region: region.clone().or_else(|| region_in(url)) }
        }
        AuthEntry { aws: None, region: None, oauth: Some(oauth) } => {
            let allow_http = settings.allow_http == Some(true);
            resolver.check_url(&oauth.token_url, allow_http).context("auth.oauth.tokenUrl")?;
            let client = oauth_client(oauth)?;
            // Another client's secret is another key, which runs that have begun do not switch to.
            let label = format!("oauth.{id}.{}", &domain::digest(json!(client).to_string())[..8]);
            let secret = resolver.keep(label, url, &oauth.client_secret);
            agent.key = Some(secret.context("auth.oauth.clientSecret")?);
            OutboundAuth::OAuth(client.into())
        }
        _ => bail!("auth: give either `oauth`, or `aws` with its `region` if that is needed"),
    });
    Ok(())
}

fn oauth_client(entry: &OAuthEntry) -> Result<OAuthClient> {
    let OAuthEntry { token_url, client_id, scope, audience, resource, .. } = entry;
    ensure!(!client_id.trim().is_empty(), "auth.oauth.clientId: it is empty");
    let parameters = [("scope", scope), ("audience", audience), ("resource", resource)];
    let given = parameters.into_iter().filter_map(|(name, value)| {
        let value = value.as_deref().map(str::trim).filter(|it| !it.is_empty())?;
        Some((name.to_owned(), value.to_owned()))
    });
    let (token_url, client_id) = (token_url.clone(), client_id.trim().to_owned());
    Ok(OAuthClient { token_url, client_id, parameters: given.collect() })
}

/// Only a clear miss is refused: IAM has the last word on patterns.
fn check_role(service: &str, url: &Url, deployment: &Deployment) -> Result<()> {
    let runtime = agentcore_runtime(url).map(|it| percent_decode_str(it).decode_utf8_lossy());
    let wanted = json!(AwsService::BedrockAgentcore);
    ensure!(runtime.is_none() || wanted == service, "this URL is AgentCore's; use {wanted}");
    let Some(allowed) = deployment.environment.get("A2A_GATEWAY_AGENT_RESOURCES") else {
        return Ok(());
    };
    let may_cover = |arn: &str| {
        let is_other = runtime.as_ref().is_some_and(|it| it.starts_with("arn:") && arn != it);
        arn.split(':').nth(2) == Some(service) && (arn.contains('*') || !is_other)
    };
    ensure!(
        allowed.split(',').map(str::trim).any(may_cover),
        "the worker's role may not call this; add its ARN to the stack's AgentResourceArns"
    );
    Ok(())
}

/// As in `us-east-1` or `us-gov-west-1`.
fn is_region(text: &str) -> bool {
    let words: Vec<_> = text.split('-').collect();
    let is_word = |word: &&str| !word.is_empty() && word.bytes().all(|it| it.is_ascii_lowercase());
    matches!(&words[..], [names @ .., number]
        if names.len() >= 2 && names.iter().all(is_word) && number.parse::<u8>().is_ok())
}

/// Of one of AWS's own hosts.
fn region_in(url: &Url) -> Option<String> {
    const DOMAINS: [&str; 4] = [".amazonaws.com", ".amazonaws.com.cn", ".amazonaws.eu", ".aws"];
    let host = url.host_str().filter(|host| DOMAINS.iter().any(|it| host.ends_with(it)))?;
    host.rsplit('.').find(|label| is_region(label)).map(str::to_owned)
}

/// The URL that invokes an AgentCore runtime, from its ARN or a URL with that unescaped in it.
/// Any other URL is left as it is.
pub(super) fn with_runtime_escaped(url: Url) -> Result<Url> {
    let (mut url, arn) = match agentcore_runtime(&url) {
        _ if url.scheme() == "arn" => (service_url(&url)?, url.to_string()),
        Some(runtime) => {
            let arn = percent_decode_str(runtime).decode_utf8_lossy().into_owned();
            (url, arn)
        }
        None => return Ok(url),
    };
    let arn = match arn.split_once("/runtime-endpoint/") {
        Some((runtime, endpoint)) => {
            url.query_pairs_mut().append_pair("qualifier", endpoint);
            runtime
        }
        None => &arn,
    };
    let base = url.path().split("/runtimes/").next().unwrap_or_default().trim_end_matches('/');
    url.set_path(&format!("{base}/runtimes/{}/invocations", utf8_percent_encode(arn, LABEL)));
    Ok(url)
}

fn service_url(arn: &Url) -> Result<Url> {
    match arn.path().split(':').collect::<Vec<_>>()[..] {
        [partition, "bedrock-agentcore", region, _, name]
            if is_region(region) && name.starts_with("runtime/") =>
        {
            let suffix = if partition == "aws-cn" { ".cn" } else { "" };
            Ok(format!("https://bedrock-agentcore.{region}.amazonaws.com{suffix}").parse()?)
        }
        _ => bail!("expected a URL, or arn:aws:bedrock-agentcore:REGION:ACCOUNT:runtime/ID"),
    }
}

#[test]
fn only_a_call_that_the_role_clearly_may_not_make_is_refused() {
    let runtime = "arn:aws:bedrock-agentcore:us-east-1:1:runtime/quotes";
    let url = with_runtime_escaped(runtime.parse().unwrap()).unwrap();
    for (listed, is_allowed) in [
        (format!("arn:aws:bedrock:*::foundation-model/m, {runtime}"), true),
        (runtime.replace("quotes", "*"), true),
        (runtime.replace("quotes", "other"), false),
        ("arn:aws:bedrock:*::foundation-model/*".to_owned(), false),
        (String::new(), false),
    ] {
        let environment = [("A2A_GATEWAY_AGENT_RESOURCES".to_owned(), listed.clone())].into();
        let deployment = Deployment { environment, ..Deployment::default() };
        assert_eq!(
            check_role("bedrock-agentcore", &url, &deployment).is_ok(),
            is_allowed,
            "{listed}"
        );
    }
}
