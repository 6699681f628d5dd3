//! The page behind an approver's link. Reading it decides nothing: only its form's POST does.

mod page;

use std::collections::HashMap;

use domain::approval::{Decision, Verdict};
use domain::approver::Link;
use domain::{Scope, Tenant};
use engine::approvals::LinkedApproval;
use engine::{Engine, ServiceError};
use http::header::{
    CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS, X_FRAME_OPTIONS,
};
use http::{HeaderName, HeaderValue, Method};
use maud::Html;
use runtime::HttpRequest;

use crate::response::{Document, Response};

/// The address is the credential, so it goes to no other site and into no index.
const HEADERS: [(HeaderName, &str); 5] = [
    (
        CONTENT_SECURITY_POLICY,
        "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (X_FRAME_OPTIONS, "DENY"),
    (REFERRER_POLICY, "no-referrer"),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (HeaderName::from_static("x-robots-tag"), "noindex, nofollow"),
];

/// The tenant and the link, if the path is that of the page. A damaged link is unset.
pub(crate) fn link_in(path: &str) -> Option<(Tenant, Option<Link>)> {
    let (scope, rest) = Scope::split(path).filter(|(scope, _)| scope.agent.is_none())?;
    Some((scope.tenant, Link::in_path(rest)?))
}

/// Unset where there is no such page.
pub(crate) async fn handle(engine: &Engine, http: &HttpRequest) -> Option<Response> {
    let (tenant, link) = link_in(&http.path)?;
    tracing::Span::current().record("tenant", tenant.as_str());
    let (status, page) = answer(engine, &tenant, link, http).await.unwrap_or_else(|error| {
        tracing::error!(%error, "the store failed");
        Some((503, page::unavailable()))
    })?;
    let document = Document { status, retry_after: None, body: page.into_string().into_bytes() };
    let mut response = document.send("text/html; charset=utf-8");
    response.headers_mut().extend(HEADERS.map(|(name, it)| (name, HeaderValue::from_static(it))));
    Some(response)
}

async fn answer(
    engine: &Engine,
    tenant: &Tenant,
    link: Option<Link>,
    http: &HttpRequest,
) -> Result<Option<(u16, Html)>, ServiceError> {
    let linked = match link {
        Some(link) => engine.open_link(tenant, &link).await?,
        None => None,
    };
    let Some(linked) = linked else {
        return Ok(engine.has_approvers(tenant).await?.then(|| (404, page::wrong_link())));
    };
    tracing::Span::current().record("task", tracing::field::display(linked.log.head.id));
    Ok(Some(match (&http.method, linked.can_be_decided(engine)) {
        (&Method::POST, true) => decide(engine, linked, &http.body).await?,
        (&Method::POST, false) => (409, page::too_late(&linked)),
        (_, true) => (200, page::request(&linked, "", None)),
        (_, false) => (410, page::over(&linked)),
    }))
}

async fn decide(
    engine: &Engine,
    mut linked: LinkedApproval,
    form: &[u8],
) -> Result<(u16, Html), ServiceError> {
    let form: HashMap<_, _> = url::form_urlencoded::parse(form).collect();
    let field = |name| form.get(name).map_or("", |it| &**it);
    let decision = match field("decision") {
        "approve" => Ok(Decision::Approve),
        "deny" => Ok(Decision::Deny),
        _ => Err("press one of the two buttons".to_owned()),
    };
    let id = &linked.approval.approval_id;
    Ok(match decision.and_then(|it| Verdict::new(id, it).because(field("reason"))) {
        Err(problem) => (400, page::request(&linked, field("reason"), Some(&problem))),
        Ok(verdict) if linked.decide(engine, &verdict).await? => {
            tracing::info!(approver = %linked.approver, approval = verdict.approval_id, "an approval was decided");
            (200, page::decided(&linked))
        }
        Ok(_) => (409, page::too_late(&linked)),
    })
}
