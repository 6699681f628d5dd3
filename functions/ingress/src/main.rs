use std::convert::Infallible;

use a2a_gateway_ingress::Ingress;
use futures_util::StreamExt;
use http_body::Frame;
use http_body_util::StreamBody;
use lambda_http::{Request, service_fn};
use runtime::{Environment, Error};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let ingress = &Ingress::new(Environment::load()?.store());
    tokio::join!(runtime::warm_up(&ingress.store), ingress.store.secrets.connect());
    lambda_http::run_with_streaming_response(service_fn(|request: Request| async move {
        let response = ingress.clone().handle(request.into()).await;
        // The runtime would write a stream's error into the body, so the body has none.
        Ok::<_, Error>(
            response.map(|body| {
                StreamBody::new(body.map(|bytes| Ok::<_, Infallible>(Frame::data(bytes))))
            }),
        )
    }))
    .await
}
