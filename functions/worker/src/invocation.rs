//! Answers Lambda's invocations: with a job's result, or with a stream of its reports.
//!
//! A job that reports runs beside its response, so a reader that stalls or leaves cannot hold it up.

use std::cell::Cell;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use engine::ports::Job;
use engine::worker::{Reporter, Worker};
use futures_util::StreamExt;
use lambda_runtime::tower::util::MapFutureLayer;
use lambda_runtime::{FunctionResponse, LambdaEvent, Runtime, service_fn};
use runtime::Error;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;

/// How long a worker whose job is done is billed for a response that Lambda does not take.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

/// A job that runs beside its response.
struct ReportingJob {
    /// Dropped when the response has ended.
    responding: oneshot::Sender<()>,
    running: JoinHandle<()>,
}

pub(crate) async fn serve(worker: Arc<Worker>) -> Result<(), Error> {
    let (worker, reporting) = (&worker, &Cell::new(None));
    let handler = service_fn(|LambdaEvent { payload: job, context }| async move {
        let (deadline, request) = (runtime::deadline(&context), context.request_id);
        if !matches!(job, Job::Run { reports: true, .. }) {
            let result = worker.handle(job, Reporter::default(), deadline, &request).await?;
            return Ok::<_, Error>(FunctionResponse::BufferedResponse(result));
        }
        let (worker, (reporter, reports)) = (worker.clone(), Reporter::with_reader());
        reporting.set(Some(ReportingJob::start(async move {
            worker.handle(job, reporter, deadline, &request).await?;
            Ok(())
        })));
        let lines = aws::report_lines(reports).map(Ok::<_, Infallible>);
        Ok(FunctionResponse::StreamingResponse(lines.into()))
    });
    // Lambda freezes the process when it asks for the next invocation.
    let until_job_ends = MapFutureLayer::new(|response| async move {
        let sent: Result<(), Error> = IntoFuture::into_future(response).await;
        if let Some(ReportingJob { responding, running }) = reporting.take() {
            drop(responding);
            running.await?;
        }
        worker.engine.flush_traces().await;
        sent
    });
    Runtime::new(handler).layer(until_job_ends).run().await
}

impl ReportingJob {
    fn start(job: impl Future<Output = Result<(), Error>> + Send + 'static) -> Self {
        let (responding, responded) = oneshot::channel();
        let running = tokio::spawn(async move {
            // A response that has begun can only fail, for the operator's alarm, by an exit.
            if let Err(error) = job.await {
                tracing::error!(%error, "the job failed");
                std::process::exit(1);
            }
            if timeout(RESPONSE_TIMEOUT, responded).await.is_err() {
                tracing::error!("the job is done, but its reports are not being read");
                std::process::exit(1);
            }
        });
        Self { responding, running }
    }
}
