//! The ingress function: takes API Gateway's events, and streams its responses.

use std::convert::Infallible;
use std::sync::Arc;

use engine::Engine;
use engine::ports::Ports;
use futures_util::StreamExt;
use http_body::Frame;
use http_body_util::StreamBody;
use lambda_http::{Request, StreamAdapter, service_fn};
use lambda_runtime::Runtime;
use lambda_runtime::tower::util::MapFutureLayer;
use runtime::{Environment, Error};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let environment = Environment::load()?;
    let (secrets, invoker) = (environment.secrets(), environment.invoker());
    let (jwts, traces) = (Arc::new(jose::StrictVerifier), otlp::from_environment());
    let engine =
        &Arc::new(Engine::new(Ports { secrets, invoker, jwts, traces, ..environment.ports() }));
    runtime::warm_up(engine).await;
    let handler =
        service_fn(|request: Request| async move {
            let response = a2a_gateway_ingress::handle(engine, &**engine, request.into()).await;
            // The runtime would write a stream's error into the body, so the body has none.
            Ok::<_, Error>(response.map(|body| {
                StreamBody::new(body.map(|bytes| Ok::<_, Infallible>(Frame::data(bytes))))
            }))
        });
    // After the peer has its whole answer, and before Lambda freezes the process.
    let then_flush = MapFutureLayer::new(|response| async move {
        let sent: Result<(), Error> = IntoFuture::into_future(response).await;
        engine.flush_traces().await;
        sent
    });
    Runtime::new(StreamAdapter::from(handler)).layer(then_flush).run().await
}
