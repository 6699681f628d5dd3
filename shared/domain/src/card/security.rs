//! How a card says which tokens a tenant takes.

use serde_json::{Map, Value, json};

use crate::config::TenantConfig;
use crate::identity::Issuer;

/// The scheme for any token that the caller already has. An issuer's scheme has the issuer's name.
pub const BEARER_SCHEME: &str = "bearer";

/// `securitySchemes`, and 0.3's `security`, of which any one entry is enough.
///
/// OAuth comes first. CrewAI looks only at the first entry, and takes both kinds of client for that.
pub(super) fn declared(config: &TenantConfig) -> (Value, Value) {
    let used = config.issuers.iter().filter(|(_, issuer)| !issuer.peers.is_empty());
    let oauth = used.filter_map(|(name, it)| Some((name.as_str(), oauth(it)?, json!(it.scopes))));
    let http = json!({ "scheme": "Bearer" });
    let bearer = in_both_versions("httpAuthSecurityScheme", http.clone(), "http", http);
    let key = |place: &str| json!({ place: "header", "name": "X-API-Key" });
    let key = in_both_versions("apiKeySecurityScheme", key("location"), "apiKey", key("in"));
    let key = (!config.takes_only_jwts).then_some(("apiKey", key, json!([])));

    let (mut schemes, mut security) = (Map::new(), Vec::new());
    for (name, scheme, scopes) in oauth.chain([(BEARER_SCHEME, bearer, json!([]))]).chain(key) {
        schemes.insert(name.to_owned(), scheme);
        security.push(json!({ name: scopes }));
    }
    (schemes.into(), security.into())
}

fn oauth(issuer: &Issuer) -> Option<Value> {
    let described = issuer.scopes.iter().map(|scope| (scope.clone(), json!("Send tasks")));
    let flow =
        json!({ "tokenUrl": issuer.token_url.as_ref()?, "scopes": Map::from_iter(described) });
    let fields = json!({
        "flows": { "clientCredentials": flow }, "oauth2MetadataUrl": issuer.discovery_url(),
    });
    Some(in_both_versions("oauth2SecurityScheme", fields.clone(), "oauth2", fields))
}

/// Without 0.3's fields beside the wrapper of 1.0, the 0.3 Python client sends no token.
fn in_both_versions(wrapper: &str, v1: Value, kind: &str, mut v03: Value) -> Value {
    (v03[wrapper], v03["type"]) = (v1, json!(kind));
    v03
}

/// 1.0's `securityRequirements`, from 0.3's `security`.
pub(super) fn as_v1_requirements(security: &Value) -> Value {
    let entries = security.as_array().into_iter().flatten().filter_map(Value::as_object);
    let requirement = |(name, scopes): (&String, &Value)| {
        let scopes = if *scopes == json!([]) { json!({}) } else { json!({ "list": scopes }) };
        json!({ "schemes": { name: scopes } })
    };
    entries.flatten().map(requirement).collect()
}

pub(super) fn is_v1_wrapper(field: &str) -> bool {
    field.ends_with("SecurityScheme")
}

/// Leaves each of the card's schemes with only these fields.
pub(super) fn keep_fields(card: &mut Value, is_kept: fn(&str) -> bool) {
    let schemes = card["securitySchemes"].as_object_mut().into_iter().flat_map(Map::values_mut);
    schemes.filter_map(Value::as_object_mut).for_each(|it| it.retain(|field, _| is_kept(field)));
}
