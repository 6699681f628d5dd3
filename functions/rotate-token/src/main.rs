use a2a_gateway_rotate_token::{Rotation, Rotator};
use lambda_runtime::{LambdaEvent, service_fn};
use runtime::{Environment, Error};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let environment = Environment::load()?;
    let client = aws_sdk_secretsmanager::Client::new(&environment.aws);
    let rotator = &Rotator { store: environment.store(), client, stack: environment.stack };
    lambda_runtime::run(service_fn(|event: LambdaEvent<Rotation>| async move {
        rotator.handle(&event.payload).await
    }))
    .await
}
