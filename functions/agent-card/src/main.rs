use lambda_http::{Request, service_fn};
use runtime::{Environment, Error};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let store = &Environment::load()?.store();
    runtime::warm_up(store).await;
    lambda_http::run(service_fn(|request: Request| async move {
        Ok::<_, Error>(a2a_gateway_agent_card::handle(store, &request.into()).await)
    }))
    .await
}
