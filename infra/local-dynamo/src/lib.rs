//! DynamoDB's JSON protocol on an embedded database.
//!
//! dynoxide has a server of its own, but it takes any caller and any web page's origin. With this,
//! the host decides who is let in.

use dynoxide::DynoxideError;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use dynoxide::Database;

pub const MEDIA_TYPE: &str = "application/x-amz-json-1.0";

/// The status and body of the answer to an operation such as `GetItem`. It blocks.
pub fn call(database: &Database, operation: &str, request: &[u8]) -> (u16, String) {
    let answer = match operation {
        "GetItem" => run(request, |it| database.get_item(it)),
        "PutItem" => run(request, |it| database.put_item(it)),
        "UpdateItem" => run(request, |it| database.update_item(it)),
        "DeleteItem" => run(request, |it| database.delete_item(it)),
        "Query" => run(request, |it| database.query(it)),
        "Scan" => run(request, |it| database.scan(it)),
        "TransactWriteItems" => run(request, |it| database.transact_write_items(it)),
        "BatchWriteItem" => run(request, |it| database.batch_write_item(it)),
        "CreateTable" => run(request, |it| database.create_table(it)),
        "DescribeTable" => run(request, |it| database.describe_table(it)),
        "UpdateTimeToLive" => run(request, |it| database.update_time_to_live(it)),
        "DescribeTimeToLive" => run(request, |it| database.describe_time_to_live(it)),
        _ => Err(invalid(format!("{operation} is not served here"))),
    };
    answer.map_or_else(|error| (error.status_code(), error.to_json()), |body| (200, body))
}

fn run<Request: DeserializeOwned, Response: Serialize>(
    request: &[u8],
    operation: impl FnOnce(Request) -> dynoxide::Result<Response>,
) -> dynoxide::Result<String> {
    let response = operation(serde_json::from_slice(request).map_err(invalid)?)?;
    serde_json::to_string(&response).map_err(invalid)
}

fn invalid(problem: impl ToString) -> DynoxideError {
    DynoxideError::ValidationException(problem.to_string())
}
