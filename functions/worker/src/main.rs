//! Gives each job that it is invoked with to the engine's worker.

mod invocation;

use std::sync::Arc;

use aws::SnsNotifier;
use backends::{AllBackends, HttpWebhookClient};
use engine::ports::{Notifier, Ports, Unused, WorkerPorts};
use engine::worker::Worker;
use runtime::{Environment, Error};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let environment = Environment::load()?;
    let (secrets, invoker) = (environment.secrets(), environment.invoker());
    let ports = Ports { secrets, invoker, traces: otlp::from_environment(), ..environment.ports() };
    let Environment { stack, aws } = environment;
    let notifier: Arc<dyn Notifier> = match std::env::var("A2A_GATEWAY_TOPIC_ARN") {
        Ok(topic_arn) => {
            let command = format!("a2a-gateway --stack {stack}");
            Arc::new(SnsNotifier { config: aws.clone(), topic_arn, command })
        }
        Err(_) => Arc::new(Unused),
    };
    let backends = Arc::new(AllBackends::new(async { aws })?);
    let webhooks = Arc::new(HttpWebhookClient::default());
    let (issuers, approvers) = (backends.clone(), backends.clone());
    let own_url = std::env::var("A2A_GATEWAY_URL").unwrap_or_default();
    let worker = Worker::new(
        ports,
        WorkerPorts { backends, issuers, webhooks, notifier, approvers, own_url },
    );

    runtime::warm_up(&worker.engine).await;
    invocation::serve(worker.into()).await
}
