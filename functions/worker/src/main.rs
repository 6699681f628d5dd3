use std::sync::Arc;

use a2a_gateway_worker::{Network, Worker};
use lambda_runtime::{LambdaEvent, service_fn};
use runtime::{Environment, Error};
use store::Job;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let environment = Environment::load()?;
    let topic = std::env::var("A2A_GATEWAY_TOPIC_ARN").ok();
    let network =
        Network::new(Some(environment.aws.clone()))?.announcing_to(topic, &environment.stack);
    let worker = &Worker::new(environment.store(), Arc::new(network));
    tokio::join!(runtime::warm_up(&worker.store), worker.store.secrets.connect());
    lambda_runtime::run(service_fn(|event: LambdaEvent<Job>| async move {
        let deadline = runtime::deadline(&event.context);
        Ok::<_, Error>(worker.handle(event.payload, deadline, &event.context.request_id).await?)
    }))
    .await
}
