//! A user's function for the `lambda` backend's tests. It asks the URL in its argument what to say.

use lambda_runtime::{Error, LambdaEvent, service_fn};
use serde_json::Value;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let (url, client) = (&std::env::args().nth(1).ok_or("no URL")?, &reqwest::Client::new());
    lambda_runtime::run(service_fn(|event: LambdaEvent<Value>| async move {
        let response = client.post(url).json(&event.payload).send().await?;
        if !response.status().is_success() {
            // Without the key that the mock echoes, since the runtime logs a function's errors.
            let complaint = response.text().await?;
            return Err(complaint.split(',').next().unwrap_or_default().into());
        }
        Ok::<Value, Error>(response.json().await?)
    }))
    .await
}
