//! What the page asks for.

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use clap::ValueEnum;
use domain::approval::Decision;
use domain::{Log, Seq, TaskId};
use engine::ServiceError;
use engine::control::ControlError;
use http::StatusCode;
use lru::LruCache;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Mutex, RwLock};

use super::{outage, send};
use crate::args::UsageColumn;
use crate::target::Target;
use crate::views::{
    self, ApprovalList, ApprovalRow, AuditPage, AuditQuery, PeerRow, TaskDetail, TaskPage,
    TaskQuery, TaskRow, UsageQuery, UsageRow,
};

const OPEN_TASKS: NonZeroUsize = NonZeroUsize::new(8).unwrap();
/// More than a gateway takes, so that it is the gateway that refuses a test message.
const BODY_BYTES: usize = 5 << 20;

pub(super) struct Console {
    /// Replaced after an outage.
    pub(super) target: RwLock<Arc<Target>>,
    /// The tasks on show, so that each poll reads only what is new.
    open: Mutex<LruCache<TaskId, Log>>,
    /// The newest message that answered a question, and that task.
    pub(super) last_answer: Mutex<Option<(String, String)>>,
}

impl Console {
    pub(super) async fn target(&self) -> Arc<Target> {
        self.target.read().await.clone()
    }
}

pub(super) type ConsoleState = State<Arc<Console>>;
pub(super) type ApiResult<T> = Result<Json<T>, Problem>;

pub(super) struct Problem(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Problem {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let service = match self.0.downcast_ref() {
            Some(ControlError::Service(error)) => Some(error),
            _ => self.0.downcast_ref(),
        };
        match service {
            Some(ServiceError::Transient(cause)) => outage::response(&cause.to_string()),
            _ => refusal(StatusCode::UNPROCESSABLE_ENTITY, &format!("{:#}", self.0)),
        }
    }
}

pub(super) fn refusal(status: StatusCode, message: &str) -> Response {
    (status, Json(json!({ "error": message }))).into_response()
}

pub(super) fn router(target: Target) -> Router {
    let console = Arc::new(Console {
        target: Arc::new(target).into(),
        open: LruCache::new(OPEN_TASKS).into(),
        last_answer: Mutex::default(),
    });
    Router::new()
        .route("/overview", get(overview))
        .route("/tasks", get(tasks))
        .route("/tasks/{id}", get(task))
        .route("/tasks/{id}/cancel", post(cancel))
        .route("/approvals", get(approvals))
        .route("/approvals/{id}", get(approval).post(decide))
        .route("/usage", get(usage))
        .route("/audit", get(audit))
        .route("/send", post(send::send))
        .layer(DefaultBodyLimit::max(BODY_BYTES))
        .layer(middleware::from_fn_with_state(console.clone(), outage::watch))
        .with_state(console)
}

async fn overview(State(console): ConsoleState) -> ApiResult<Value> {
    let target = console.target().await;
    let (operator, config) = (&target.operator, target.operator.config().await?);
    let agents = config.agents.iter().map(|(id, agent)| {
        json!({
            "id": id, "backend": agent.backend.name(), "description": agent.description,
            "url": agent.backend.url().map(views::masked),
            "exposed": config.expose_agents.contains(id), "default": config.default_agent.as_ref() == Some(id),
        })
    });
    let approvers =
        config.approvers.iter().map(|(name, it)| json!({ "name": name, "agents": it.agents }));
    let peers = PeerRow::all(operator, &config).await?;
    let removed =
        operator.engine.store.peers.removed(&operator.tenant, operator.engine.now()).await?;
    let mut removed: Vec<_> = removed.into_iter().map(|it| it.peer).collect();
    removed.dedup();
    removed.retain(|name| peers.iter().all(|it| it.name != *name));
    Ok(Json(json!({
        "target": target.name(), "tenant": operator.tenant, "url": target.base_url(&config),
        "enabled": config.enabled, "peers": peers, "removedPeers": removed,
        "agents": Value::from_iter(agents), "approvers": Value::from_iter(approvers),
    })))
}

async fn tasks(
    State(console): ConsoleState,
    Query(query): Query<TaskQuery>,
) -> ApiResult<TaskPage> {
    Ok(Json(TaskPage::read(&console.target().await.operator, query).await?))
}

#[derive(Deserialize)]
struct AfterSeq {
    #[serde(default)]
    after: Seq,
}

async fn task(
    State(console): ConsoleState,
    Path(id): Path<TaskId>,
    Query(seen): Query<AfterSeq>,
) -> ApiResult<TaskDetail> {
    let (target, known) = (console.target().await, console.open.lock().await.pop(&id));
    let log = match known {
        Some(mut log) => target.operator.engine.refresh(&mut log).await.map(|_| log)?,
        None => target.operator.task_to_follow(id).await?,
    };
    let detail = TaskDetail::after(&log, seen.after).without_repeats();
    console.open.lock().await.put(id, log);
    Ok(Json(detail))
}

async fn cancel(State(console): ConsoleState, Path(id): Path<TaskId>) -> ApiResult<TaskRow> {
    Ok(Json(TaskRow::from(&console.target().await.operator.cancel(id).await?)))
}

async fn approvals(State(console): ConsoleState) -> ApiResult<ApprovalList> {
    Ok(Json(ApprovalList::read(&console.target().await.operator).await?))
}

async fn approval(State(console): ConsoleState, Path(id): Path<String>) -> ApiResult<ApprovalRow> {
    let (log, approval) = console.target().await.operator.approval(&id).await?;
    Ok(Json(ApprovalRow::of(&log.head, approval)))
}

#[derive(Deserialize)]
struct DecisionBody {
    decision: Decision,
    reason: Option<String>,
}

async fn decide(
    State(console): ConsoleState,
    Path(id): Path<String>,
    Json(DecisionBody { decision, reason }): Json<DecisionBody>,
) -> ApiResult<ApprovalRow> {
    let (target, reason) = (console.target().await, reason.unwrap_or_default());
    Ok(Json(ApprovalRow::decide(&target.operator, &id, decision, &reason).await?))
}

async fn usage(
    State(console): ConsoleState,
    Query(query): Query<UsageQuery>,
) -> ApiResult<Vec<UsageRow>> {
    let (target, every_column) = (console.target().await, UsageColumn::value_variants());
    Ok(Json(UsageRow::read(&target.operator, query, every_column).await?))
}

async fn audit(
    State(console): ConsoleState,
    Query(query): Query<AuditQuery>,
) -> ApiResult<AuditPage> {
    Ok(Json(AuditPage::read(&console.target().await.operator, query).await?))
}
