//! What every function's `main` needs: AWS clients, logs, metrics and the shape of a request.

mod aws;
mod request;
pub mod telemetry;

use domain::Time;
use store::{Ambient, System};

pub use aws::{Environment, warm_up};
pub use lambda_runtime::Error;
pub use request::Request;

/// When Lambda ends the invocation.
pub fn deadline(context: &lambda_runtime::Context) -> Time {
    // `cargo lambda watch` sends the timeout where Lambda sends the moment.
    const YEAR_2001: u64 = 1_000_000_000_000;
    Time(context.deadline + if context.deadline < YEAR_2001 { System.now().0 } else { 0 })
}
