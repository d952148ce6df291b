//! Deleting expired records in bounded batches.

use std::{
    future::pending,
    pin::pin,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::FusedFuture};
use tokio::task::JoinHandle;

use crate::{
    store::{Store, StoreError, SweepBatch, SweepPace, retry_contended},
    telemetry,
};

/// How long one batch is tried again while another writer is in its way.
const LOCK_WAIT: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_millis(100);

/// Deletes expired records. It is safe beside other sweeps and under live traffic.
///
/// An expired record counts as absent whether or not it has been swept, so sweeping only
/// frees space.
///
/// ```
/// # use actix_web_idempotency::{MemoryStore, Sweep};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let store = MemoryStore::new();
/// let report = Sweep::new().run(&store).await?;
/// assert!(report.finished);
///
/// let task = Sweep::new().spawn(store, std::time::Duration::from_mins(10));
/// # task.abort(); Ok(()) }
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Sweep {
    batch_size: u32,
    max_duration: Duration,
}

/// What a sweep has done so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct SweepReport {
    /// Records deleted.
    pub deleted: u64,
    /// Whether it reached the last expired record.
    pub finished: bool,
    /// Records with an open outcome, which no sweep deletes until a retry or an operator ends them.
    /// Counted when the sweep ends; 0 if the store [cannot count them](Store::count_open).
    pub waiting: u64,
}

impl Default for Sweep {
    fn default() -> Self {
        Self { batch_size: Self::DEFAULT_BATCH_SIZE, max_duration: Duration::MAX }
    }
}

impl Sweep {
    /// Rows per batch unless [`batch_size`](Self::batch_size) is set.
    pub const DEFAULT_BATCH_SIZE: u32 = 2_000;

    /// A sweep that runs until nothing is left.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most rows per batch, at least 1. Each batch is one short transaction; smaller ones
    /// disturb live traffic less. On a PostgreSQL server within 5 ms that others write to, a
    /// sweep [gives way](SweepPace::GiveWay).
    #[must_use]
    pub fn batch_size(mut self, rows: u32) -> Self {
        self.batch_size = rows.max(1);
        self
    }

    /// Starts no further batch after this long. Default: no limit.
    #[must_use]
    pub fn max_duration(mut self, limit: Duration) -> Self {
        self.max_duration = limit;
        self
    }

    /// Sweeps once. Dropping the future stops it; finished batches stay deleted.
    pub async fn run(&self, store: &impl Store) -> Result<SweepReport, StoreError> {
        self.run_until(store, pending(), |_| {}).await
    }

    /// Sweeps once, calling `progress` after each batch and ending between two batches once
    /// `stop` has resolved.
    pub async fn run_until(
        &self,
        store: &impl Store,
        stop: impl Future<Output = ()>,
        mut progress: impl FnMut(SweepReport),
    ) -> Result<SweepReport, StoreError> {
        let (started, mut stop) = (Instant::now(), pin!(stop.fuse()));
        let mut report = SweepReport::default();
        let mut batch = SweepBatch { limit: self.batch_size, resume: 0 };
        let mut stopped = || {
            let _ = stop.as_mut().now_or_never();
            stop.is_terminated() || started.elapsed() >= self.max_duration
        };
        loop {
            let mut last_try = Instant::now();
            let step = || {
                last_try = Instant::now();
                store.sweep(batch)
            };
            let swept = match retry_contended(step, |waited| waited < LOCK_WAIT && !stopped()).await
            {
                Err(error) if error.is_contended() && stopped() => break,
                swept => swept?,
            };
            let took = last_try.elapsed();
            telemetry::count(telemetry::SWEPT, swept.deleted);
            report.deleted += swept.deleted;
            report.finished = swept.resume.is_none();
            progress(report);
            let Some(resume) = swept.resume.filter(|_| !stopped()) else { break };
            let (limit, rest) = match store.sweep_pace() {
                SweepPace::Full => (self.batch_size, None),
                SweepPace::TakeTurns => (self.batch_size, Some(took / 2)),
                SweepPace::GiveWay => (self.batch_size.div_ceil(4), Some(took.min(LONGEST_REST))),
            };
            if let Some(rest) = rest {
                crate::runtime::sleep(rest).await;
            }
            batch = SweepBatch { limit, resume };
        }
        if let Some(waiting) = store.count_open().await? {
            report.waiting = waiting;
            telemetry::waiting(waiting);
        }
        Ok(report)
    }

    /// Sweeps now and then after each `interval`, on the crate's own thread, until the returned
    /// task is aborted. A failed sweep is logged and tried again at the next interval.
    pub fn spawn(self, store: impl Store, interval: Duration) -> JoinHandle<()> {
        crate::runtime::spawn(async move {
            loop {
                match self.run(&store).await {
                    Ok(report) => tracing::debug!(report.deleted, "swept idempotency records"),
                    Err(error) => {
                        telemetry::count(telemetry::STORE_ERRORS, 1);
                        tracing::warn!(%error, "the idempotency sweep failed");
                    }
                }
                tokio::time::sleep(interval).await;
            }
        })
    }
}
