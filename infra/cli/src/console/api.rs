//! What the page asks for.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use domain::approval::Decision;
use domain::run::RunEvent;
use domain::{AgentId, ContextId, Log, PeerName, Seq, TaskId};
use futures_util::StreamExt;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::args::TaskFilter;
use crate::commands::approvals;
use crate::commands::send::Destination;
use crate::target::Target;
use crate::views::{self, ApprovalRow, TaskDetail, TaskRow};

struct Console {
    target: Target,
    /// The task on show, so that each poll reads only what is new.
    open: Mutex<Option<Log>>,
}

type ConsoleState = State<Arc<Console>>;
type ApiResult<T> = Result<Json<T>, Problem>;

struct Problem(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Problem {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        refusal(StatusCode::UNPROCESSABLE_ENTITY, &format!("{:#}", self.0))
    }
}

pub(super) fn refusal(status: StatusCode, message: &str) -> Response {
    (status, Json(json!({ "error": message }))).into_response()
}

pub(super) fn router(target: Target) -> Router {
    Router::new()
        .route("/overview", get(overview))
        .route("/tasks", get(tasks))
        .route("/tasks/{id}", get(task))
        .route("/tasks/{id}/cancel", post(cancel))
        .route("/approvals", get(approvals))
        .route("/approvals/{id}", post(decide))
        .route("/send", post(send))
        .with_state(Arc::new(Console { target, open: Mutex::new(None) }))
}

async fn overview(State(console): ConsoleState) -> ApiResult<Value> {
    let target = &console.target;
    let config = target.operator.config().await?;
    let agents = config.agents.iter().map(|(id, agent)| {
        json!({
            "id": id, "backend": agent.backend.name(), "description": agent.description, "url": agent.backend.url().map(views::masked),
            "exposed": config.expose_agents.contains(id), "default": config.default_agent.as_ref() == Some(id),
        })
    });
    let agents: Value = agents.collect();
    Ok(Json(json!({
        "target": target.name(), "tenant": target.operator.tenant, "url": target.base_url(&config),
        "peers": views::peers(&target.operator).await?, "agents": agents,
    })))
}

async fn tasks(
    State(console): ConsoleState,
    Query(filter): Query<TaskFilter>,
) -> ApiResult<Vec<TaskRow>> {
    Ok(Json(views::tasks(&console.target.operator, filter).await?))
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
    let (target, mut open) = (&console.target, console.open.lock().await);
    let log = match open.take().filter(|log| log.head.id == id) {
        Some(mut log) => {
            target.operator.engine.refresh(&mut log).await?;
            log
        }
        None => target.operator.task_to_follow(id).await?,
    };
    Ok(Json(TaskDetail::after(open.insert(log), seen.after)))
}

async fn cancel(State(console): ConsoleState, Path(id): Path<TaskId>) -> ApiResult<TaskRow> {
    Ok(Json(TaskRow::from(&console.target.operator.cancel(id).await?)))
}

async fn approvals(State(console): ConsoleState) -> ApiResult<Vec<ApprovalRow>> {
    Ok(Json(views::waiting_approvals(&console.target.operator).await?))
}

#[derive(Deserialize)]
struct DecisionBody {
    decision: Decision,
}

async fn decide(
    State(console): ConsoleState,
    Path(id): Path<String>,
    Json(body): Json<DecisionBody>,
) -> ApiResult<ApprovalRow> {
    Ok(Json(approvals::decide(&console.target, &id, body.decision).await?))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TestTask {
    peer: PeerName,
    text: String,
    agent: Option<AgentId>,
    context_id: Option<String>,
}

/// Sends through the public endpoint with the peer's token, so that it tests what a peer would do.
async fn send(State(console): ConsoleState, Json(task): Json<TestTask>) -> ApiResult<Value> {
    let target = &console.target;
    let context = task
        .context_id
        .map(|id| id.parse())
        .transpose()
        .map_err(|rule| anyhow!("context: {rule}"))?;
    let context = context.unwrap_or_else(|| ContextId::generated(target.operator.engine.random()));
    let destination = Destination::gateway(target, Some(&task.peer), task.agent.as_ref()).await?;
    match destination
        .start(&task.text, &context)?
        .next()
        .await
        .context("the gateway did not answer")?
    {
        RunEvent::Started(run) => Ok(Json(json!({ "id": backends::a2a_task_id(&run) }))),
        RunEvent::Failed(failure) | RunEvent::Lost(failure) => Err(anyhow!(failure).into()),
        _ => {
            Err(anyhow!("the gateway cannot be reached, or the peer's rate limit is used up")
                .into())
        }
    }
}
