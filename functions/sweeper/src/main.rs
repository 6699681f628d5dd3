use lambda_runtime::{LambdaEvent, service_fn};
use runtime::{Environment, Error};
use serde::de::IgnoredAny;
use serde_json::json;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let store = &Environment::load()?.store();
    lambda_runtime::run(service_fn(|_: LambdaEvent<IgnoredAny>| async move {
        Ok::<_, Error>(json!({ "overdue": a2a_gateway_sweeper::sweep(store).await? }))
    }))
    .await
}
