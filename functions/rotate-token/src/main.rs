//! Rotates a peer's token when Secrets Manager asks.

mod steps;

use aws::SecretsManager;
use engine::Engine;
use lambda_runtime::{LambdaEvent, service_fn};
use runtime::{Environment, Error};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let environment = Environment::load()?;
    let engine = &Engine::new(environment.ports());
    let secrets = &SecretsManager::new(&environment.aws, &environment.stack);
    lambda_runtime::run(service_fn(|event: LambdaEvent<steps::Rotation>| async move {
        steps::handle(engine, secrets, &event.payload).await
    }))
    .await
}
