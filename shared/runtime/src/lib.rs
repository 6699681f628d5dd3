//! What every function's `main` needs: its environment, its logs and the shape of a request.

mod environment;
mod logs;
mod request;
mod secrets_file;

use domain::Time;
use engine::ports::{Clock, System};

pub use environment::{Environment, warm_up};
pub use lambda_runtime::Error;
pub use logs::start_logs;
pub use request::{Base, HttpRequest};
pub use secrets_file::SecretsFile;

/// When Lambda ends the invocation.
pub fn deadline(context: &lambda_runtime::Context) -> Time {
    // `cargo lambda watch` sends the timeout where Lambda sends the moment.
    const YEAR_2001: u64 = 1_000_000_000_000;
    Time(context.deadline + if context.deadline < YEAR_2001 { System.now().0 } else { 0 })
}
