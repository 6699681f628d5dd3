//! Each minute, wakes the worker for whatever is overdue.

use engine::ports::Ports;
use engine::{Engine, SweepLimits};
use lambda_runtime::{LambdaEvent, service_fn};
use runtime::{Environment, Error};
use serde::de::IgnoredAny;
use serde_json::json;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let environment = Environment::load()?;
    let engine = &Engine::new(Ports { invoker: environment.invoker(), ..environment.ports() });
    lambda_runtime::run(service_fn(|_: LambdaEvent<IgnoredAny>| async move {
        Ok::<_, Error>(json!({ "overdue": engine.sweep(SweepLimits::LAMBDA).await? }))
    }))
    .await
}
