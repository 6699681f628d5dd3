//! Checks issuers and identities, and refuses any that would let in more than was meant.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail, ensure};
use domain::card::BEARER_SCHEME;
use domain::config::address;
use domain::identity::{Claims, Identity, Issuer, SPACE_SEPARATED, has_all};
use domain::text::list;
use domain::{IssuerName, PeerName};
use serde_json::Value;
use url::Url;

use super::file::{AudienceEntry, ConfigFile, IdentityEntry, IssuerEntry};
use super::resolver::Resolver;

/// The claims that say nothing of who holds a token, since an issuer's tokens have them alike.
const COMMON_CLAIMS: [&str; 13] = [
    "iss",
    "aud",
    "typ",
    "ver",
    "version",
    "tid",
    "token_use",
    "gty",
    "idtyp",
    "acr",
    "azpacr",
    "appidacr",
    "email_verified",
];
/// The same for scopes and roles.
const COMMON_VALUES: [&str; 5] =
    ["openid", "profile", "email", "offline_access", "uma_authorization"];
/// Issuers that give anyone a token for any audience, and the claims that say whose it is.
const OPEN_ISSUERS: [(&str, &[&str]); 3] = [
    ("accounts.google.com", &["sub", "email", "hd", "azp"]),
    (
        "token.actions.githubusercontent.com",
        &["sub", "repository", "repository_id", "repository_owner", "repository_owner_id"],
    ),
    ("gitlab.com", &["sub", "project_path", "project_id", "namespace_path", "namespace_id"]),
];

pub(super) fn issuers(
    file: &ConfigFile,
    resolver: &Resolver<'_>,
) -> Result<BTreeMap<IssuerName, Issuer>> {
    let mut issuers = BTreeMap::<IssuerName, Issuer>::new();
    for (name, entry) in &file.issuers {
        ensure!(
            name.as_str() != BEARER_SCHEME,
            "issuers.{name}: the card has a scheme of this name; choose another"
        );
        let issuer =
            issuer(entry, resolver).map_err(|error| anyhow!("issuers.{name}.{error:#}"))?;
        if let Some((other, _)) = issuers.iter().find(|it| it.1.is_named_by(issuer.url.as_str())) {
            bail!(
                "issuers.{name}.url: {other} has the same one; keep one, with a list as its audience"
            );
        }
        issuers.insert(name.clone(), issuer);
    }
    for (name, peer) in &file.peers {
        if let Some(identity) = &peer.identity {
            add_peer(&mut issuers, name, identity)
                .map_err(|error| anyhow!("peers.{name}.identity.{error:#}"))?;
        }
    }
    Ok(issuers)
}

/// Whether a caller can get a token from it by client credentials.
pub(crate) fn has_clients(issuer: &Issuer) -> bool {
    naming_claims(issuer).is_none()
}

fn naming_claims(issuer: &Issuer) -> Option<&'static [&'static str]> {
    OPEN_ISSUERS.iter().find(|(host, _)| issuer.url.host_str() == Some(host)).map(|it| it.1)
}

fn issuer(entry: &IssuerEntry, resolver: &Resolver<'_>) -> Result<Issuer> {
    let url = issuer_url(&entry.url).context("url")?;
    resolver.check_url(&url, entry.allow_http).context("url")?;
    if let Some(token_url) = &entry.token_url {
        resolver.check_url(token_url, entry.allow_http).context("tokenUrl")?;
    }
    let audiences = match &entry.audience {
        Some(AudienceEntry::One(one)) => BTreeSet::from([one.trim().to_owned()]),
        Some(AudienceEntry::Any(any)) if !any.is_empty() => {
            any.iter().map(|one| one.trim().to_owned()).collect()
        }
        Some(AudienceEntry::IsSent(false)) => BTreeSet::new(),
        _ => bail!(
            "audience: give the `aud` of the tokens that are meant for this gateway, or false if the issuer sends none"
        ),
    };
    ensure!(
        audiences.iter().all(|it| !it.is_empty() && it != "*" && it != "false"),
        "audience: give the exact `aud`, or false without quotes"
    );
    ensure!(
        audiences.iter().all(|it| !it.ends_with("/.default")),
        "audience: this is a scope, which goes in `scopes`; give the `aud` of the tokens"
    );
    let scopes: BTreeSet<_> =
        entry.scopes.iter().flat_map(|it| it.split_whitespace()).map(str::to_owned).collect();
    ensure!(scopes.iter().all(|scope| scope.is_ascii()), "scopes: a scope is in ASCII");
    Ok(Issuer {
        url,
        audiences,
        token_url: entry.token_url.clone(),
        scopes,
        ca: resolver.certificates(entry.ca_file.as_deref())?,
        peers: BTreeMap::new(),
    })
}

/// People paste the address of the discovery document where the issuer is meant.
fn issuer_url(given: &Url) -> Result<Url> {
    ensure!(given.query().is_none() && given.fragment().is_none(), "an issuer has no ? or #");
    let bare = address(given).trim_end_matches("/.well-known/openid-configuration");
    let url: Url = bare.parse().context("expected a URL that starts with https://")?;
    let first = url.path_segments().and_then(|mut segments| segments.next());
    ensure!(
        url.host_str() != Some("login.microsoftonline.com")
            || !matches!(first, Some("common" | "organizations" | "consumers")),
        "this stands for every Entra tenant; put one tenant's id in its place"
    );
    Ok(url)
}

fn add_peer(
    issuers: &mut BTreeMap<IssuerName, Issuer>,
    name: &PeerName,
    entry: &IdentityEntry,
) -> Result<()> {
    let known = list(issuers.keys());
    let issuer = issuers.get_mut(&entry.issuer).with_context(|| {
        format!("issuer: there is no issuer {}; the issuers are: {known}", entry.issuer)
    })?;
    let Identity { claims, .. } = identity(entry);
    check_values(&claims, "claims")?;
    check_reach(&claims, issuer).context("claims")?;
    let overlaps = |other: &Claims| has_all(&claims, other) || has_all(other, &claims);
    if let Some((other, _)) = issuer.peers.iter().find(|(_, other)| overlaps(other)) {
        bail!(
            "claims: every token of this peer would also fit {other}, or the reverse, and a token \
             that fits two peers is refused; give each a claim that the other lacks"
        );
    }
    issuer.peers.insert(name.clone(), claims);
    Ok(())
}

/// Without the white space that comes with a pasted value.
pub(super) fn identity(entry: &IdentityEntry) -> Identity {
    fn trimmed(claims: &Claims) -> Claims {
        let trim = |value: &Value| match value {
            Value::String(text) => text.trim().into(),
            Value::Object(nested) => trimmed(nested).into(),
            other => other.clone(),
        };
        claims.iter().map(|(name, value)| (name.clone(), trim(value))).collect()
    }
    Identity { issuer: entry.issuer.clone(), claims: trimmed(&entry.claims) }
}

fn check_values(claims: &Claims, place: &str) -> Result<()> {
    ensure!(
        !claims.is_empty(),
        "{place}: with none, every token of the issuer would be this peer's; name its client, as in {{ azp: \"…\" }}, or its `sub`"
    );
    for (name, value) in claims {
        match value {
            Value::Object(nested) => check_values(nested, &format!("{place}.{name}"))?,
            Value::Array(_) => bail!(
                "{place}.{name}: give one value, which a token's list must contain; for another client, add another peer"
            ),
            Value::Number(number) if !number.is_i64() => bail!("{place}.{name}: put it in quotes"),
            _ if matches!(name.as_str(), "exp" | "nbf" | "iat" | "jti") => {
                bail!("{place}.{name}: each token has another; leave it out")
            }
            _ if value.is_null() || value == "" => bail!("{place}.{name}: it is empty"),
            _ if value.as_str().is_some_and(|it| it.ends_with('*') && name != "scope") => {
                bail!("{place}.{name}: there are no patterns; give the exact value")
            }
            _ => {}
        }
    }
    Ok(())
}

/// Whether any client of an issuer can get a token with this claim.
fn is_common((name, value): (&String, &Value)) -> bool {
    let words = || value.as_str().unwrap_or_default().split_whitespace();
    match (name.as_str(), value.as_object()) {
        // Keycloak's defaults.
        ("realm_access" | "resource_access", Some(nested)) => nested.iter().all(is_common),
        ("account", Some(_)) => true,
        ("roles" | "realm_access.roles", _) => {
            words().all(|it| COMMON_VALUES.contains(&it) || it.starts_with("default-roles-"))
        }
        (name, _) if SPACE_SEPARATED.contains(&name) => {
            words().all(|it| COMMON_VALUES.contains(&it))
        }
        (name, _) => COMMON_CLAIMS.contains(&name),
    }
}

fn check_reach(claims: &Claims, issuer: &Issuer) -> Result<()> {
    ensure!(
        !claims.iter().all(is_common),
        "any client's token can have {}; add a claim that names the caller, such as azp, client_id or sub",
        list(claims.keys())
    );
    if let Some(naming) = naming_claims(issuer) {
        ensure!(
            naming.iter().any(|name| claims.contains_key(*name)),
            "anyone can get a token from this issuer; add one of {}",
            list(naming)
        );
    }
    let is_verified = claims.get("email_verified").is_some_and(|it| it == true || it == "true");
    ensure!(
        !claims.contains_key("email") || is_verified || claims.contains_key("sub"),
        "with many issuers, users can type any email; add email_verified: true, or use sub"
    );
    Ok(())
}
