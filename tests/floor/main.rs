//! The benchmark's floor: a bare function that makes one GetItem, with the gateway's AWS settings.

use aws_sdk_dynamodb::types::AttributeValue;
use lambda_http::{Request, service_fn};
use runtime::{Environment, Error};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let Environment { stack, aws } = &Environment::load()?;
    let client = &aws_sdk_dynamodb::Client::new(aws);
    lambda_http::run(service_fn(|_: Request| async move {
        let key = || AttributeValue::S("floor".to_owned());
        let output =
            client.get_item().table_name(stack).key("pk", key()).key("sk", key()).send().await?;
        Ok::<_, Error>(format!(r#"{{"found":{}}}"#, output.item.is_some()))
    }))
    .await
}
