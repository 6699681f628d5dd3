//! Tells the reader that invoked a worker of each commit, and never waits for it.

use domain::{Entry, Log, Seq};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::ports::{Report, Reports};

/// The most of a log that is reported, which bounds what a stalled reader leaves in memory. Lambda
/// also slows a response past 6 MB. The reader gets any more from the store.
const REPORTED_BYTES: usize = 4 << 20;

/// The default has no reader.
#[derive(Default)]
pub struct Reporter {
    reader: Option<UnboundedSender<Report>>,
    /// How far the reports have come.
    seq: Seq,
    version: Option<u64>,
    bytes: usize,
    is_ending: bool,
}

impl Reporter {
    /// The reports end when the reporter is dropped.
    pub fn with_reader() -> (Self, Reports) {
        let (sender, mut receiver) = unbounded_channel();
        let reports = stream::poll_fn(move |context| receiver.poll_recv(context));
        (Self { reader: Some(sender), ..Self::default() }, reports.boxed())
    }

    /// The reader has these entries, or can read them.
    pub(super) fn begin_after(&mut self, log: &Log) {
        self.seq = log.seq();
    }

    /// Reports what `log`, which is stored, has gained. With nothing new, this is a sign of life.
    pub(super) fn report(&mut self, log: &Log) {
        if self.reader.is_none() {
            return;
        }
        let new = &log.entries[self.seq as usize..];
        let bytes = self.bytes + new.iter().map(Entry::size).sum::<usize>();
        let fits = bytes <= REPORTED_BYTES;
        let (after, entries) = if fits { (self.seq, new.to_vec()) } else { (log.seq(), vec![]) };
        let head = (self.version != Some(log.head.version)).then(|| log.head.clone().into());
        (self.seq, self.version, self.bytes) = (log.seq(), Some(log.head.version), bytes);
        self.send(Report::Stored { after, entries, head, write: log.write });
        // The end of the response is what makes sure that Lambda passes the last report on.
        self.reader.take_if(|_| self.is_ending && log.head.lease.is_none());
    }

    /// A claim that adds no entry changes nothing that a peer sees, so it waits for the next report.
    pub(super) fn report_claim(&mut self, log: &Log) {
        if log.seq() > self.seq || log.head.lease.is_none() {
            self.report(log);
        }
    }

    /// Before the commit that ends the task. The reader of a quick one has nothing to prepare.
    pub(super) fn report_ending(&mut self) {
        self.is_ending = true;
        if self.version.is_some() {
            self.send(Report::Ending);
        }
    }

    fn send(&mut self, report: Report) {
        self.reader.take_if(|reader| reader.send(report).is_err());
    }
}
