//! The agent-card function: takes API Gateway's events.

use engine::Engine;
use lambda_http::{Request, service_fn};
use runtime::{Environment, Error};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let engine = &Engine::new(Environment::load()?.ports());
    runtime::warm_up(engine).await;
    lambda_http::run(service_fn(|request: Request| async move {
        Ok::<_, Error>(a2a_gateway_agent_card::handle(engine, &request.into()).await)
    }))
    .await
}
