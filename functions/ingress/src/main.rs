//! The ingress function: takes API Gateway's events, and streams its responses.

use std::convert::Infallible;
use std::sync::Arc;

use engine::Engine;
use engine::ports::Ports;
use futures_util::StreamExt;
use http_body::Frame;
use http_body_util::StreamBody;
use lambda_http::{Request, service_fn};
use runtime::{Environment, Error};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let environment = Environment::load()?;
    let (secrets, invoker) = (environment.secrets(), environment.invoker());
    let jwts = Arc::new(jose::StrictVerifier);
    let engine = &Arc::new(Engine::new(Ports { secrets, invoker, jwts, ..environment.ports() }));
    runtime::warm_up(engine).await;
    lambda_http::run_with_streaming_response(service_fn(|request: Request| async move {
        let response = a2a_gateway_ingress::handle(engine, &**engine, request.into()).await;
        // The runtime would write a stream's error into the body, so the body has none.
        Ok::<_, Error>(
            response.map(|body| {
                StreamBody::new(body.map(|bytes| Ok::<_, Infallible>(Frame::data(bytes))))
            }),
        )
    }))
    .await
}
