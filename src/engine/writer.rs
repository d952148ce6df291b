//! Writes that are repeated until they land. The owner's token makes repeating them safe.

use std::{sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::Instant;

use super::{budget::Budget, identity::Caller, storage::Storage};
use crate::{
    runtime,
    store::{Change, StoreError, StoreErrorKind},
    telemetry::Counter,
};

/// The most bytes of answers that wait for the store. Past it, bodies are dropped.
const MAX_BACKLOG_BYTES: usize = 128 << 20;
/// Smaller answers join the backlog only when a write fails; `max_running` bounds them enough.
const SMALL_BYTES: usize = 4 << 10;
/// A larger answer may be more than the database takes in one packet or one timeout.
const LARGE_BYTES: usize = 256 << 10;

pub(crate) struct Writer {
    pub(crate) storage: Arc<Storage>,
    backlog: Arc<Budget>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Written {
    Applied,
    /// The row was not as the change requires.
    NotApplied,
    /// The same, but perhaps because an earlier try landed unseen.
    InDoubt,
}

/// Makes the same change with the answer's body left out.
pub(super) type WithoutBody<'a> = Option<&'a (dyn Fn() -> Change + Sync)>;

impl Writer {
    pub(super) fn new(storage: Arc<Storage>) -> Arc<Self> {
        Arc::new(Self { storage, backlog: Budget::new(MAX_BACKLOG_BYTES) })
    }

    /// Writes `change`, and gives up after `give_up_after`.
    pub(super) async fn write(
        &self,
        change: Change,
        without_body: WithoutBody<'_>,
        give_up_after: Duration,
    ) -> Result<Written, StoreError> {
        let mut call = self.storage.settle(change.clone()).boxed();
        // While its caller waits, an answer takes no more memory than it would unrecorded.
        let first = match change.response.len() {
            0..SMALL_BYTES => Some((&mut call).await),
            _ => runtime::timeout(self.storage.settings.record_grace, &mut call).await,
        };
        match first {
            Some(Ok(true)) => return Ok(Written::Applied),
            Some(Ok(false)) => return Ok(Written::NotApplied),
            Some(failed) => call = std::future::ready(failed).boxed(),
            None => {}
        }
        // Boxed, so that the usual write does not carry room for all this.
        Box::pin(self.repeat(call, change, without_body, give_up_after)).await
    }

    /// Goes on with a write whose first try, `call`, has failed or is slow.
    async fn repeat<'a>(
        &'a self,
        mut call: BoxFuture<'a, Result<bool, StoreError>>,
        mut change: Change,
        mut without_body: WithoutBody<'_>,
        give_up_after: Duration,
    ) -> Result<Written, StoreError> {
        let (storage, started, record_id) = (&self.storage, Instant::now(), change.owner.id);
        let omit = |smaller: &(dyn Fn() -> Change + Sync), why: &str| {
            storage.metrics.count(Counter::BodiesOmitted);
            tracing::warn!(%record_id, "recording an answer without its body, because {why}");
            smaller()
        };
        let (mut in_doubt, mut reported, mut refusals) = (false, false, 0);
        let share = self.backlog.try_take(Caller::Sole, change.response.len());
        if let Some(smaller) = without_body.take_if(|_| share.is_none()) {
            (change, in_doubt) = (omit(smaller, "too many wait for the store"), true);
            call = storage.settle(change.clone()).boxed();
        }
        let mut pauses = pauses_up_to(storage.settings.max_write_backoff());
        loop {
            let error = match call.await {
                Ok(true) => return Ok(Written::Applied),
                Ok(false) if in_doubt => return Ok(Written::InDoubt),
                Ok(false) => return Ok(Written::NotApplied),
                Err(error) => error,
            };
            if !error.is_contended() {
                storage.metrics.count(Counter::StoreErrors);
                if !std::mem::replace(&mut reported, true) {
                    storage.metrics.count(Counter::RecordFailures);
                    tracing::warn!(%record_id, %error, "cannot write an idempotency record; trying again");
                }
            }
            let failed = error.kind() == StoreErrorKind::Failed;
            in_doubt |= failed;
            let mut refused = error.kind() == StoreErrorKind::Rejected;
            if failed && change.response.len() > LARGE_BYTES {
                // Asking is cheaper than sending it again, and tells a slow link from a dead one.
                match storage.still_holds(change.owner).await {
                    Ok(false) if change.from.iter().all(|state| state.is_held()) => {
                        return Ok(Written::InDoubt);
                    }
                    Ok(_) if refusals < 3 => (refused, change.timeout) = (true, change.timeout * 2),
                    _ => {}
                }
            }
            refusals = if refused { refusals + 1 } else { 0 };
            if let Some(smaller) = without_body.take_if(|_| refusals >= 3) {
                change = omit(smaller, "the database refuses it");
            }
            let pause = pauses.next().unwrap_or_default();
            if started.elapsed() + pause > give_up_after {
                return Err(error);
            }
            runtime::sleep(pause).await;
            call = storage.settle(change.clone()).boxed();
        }
    }
}

/// Endless pauses that grow from 1 ms to `longest`, with jitter.
pub(super) fn pauses_up_to(longest: Duration) -> impl Iterator<Item = Duration> {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(1))
        // Jitter adds up to as much again.
        .with_max_delay(longest / 2)
        .with_jitter()
        .without_max_times()
        .build()
}

#[cfg(test)]
mod tests {
    use StoreErrorKind::{Failed, Rejected, Unreachable};

    use super::*;
    use crate::{
        engine::storage::tests::{OWNER, Scripted},
        store::State,
    };

    const HOUR: Duration = Duration::from_hours(1);

    /// Returns the result, and the size of each try.
    async fn write(
        failures: Vec<StoreErrorKind>,
        size: usize,
        landed: bool,
    ) -> (Option<Written>, Vec<usize>) {
        let (store, storage) = Scripted::storage(failures);
        if landed {
            store.lose_rows();
        }
        let change = |size| storage.change(OWNER, Some(State::Recorded), vec![0; size].into());
        let writer = Writer::new(storage.clone());
        let written = writer.write(change(size), Some(&|| change(1)), HOUR).await;
        (written.ok(), store.changes.lock().iter().map(|change| change.response.len()).collect())
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_keeps_the_body_until_the_writer_gives_up() {
        let outage = write(vec![Unreachable; 500], 9, false).await;
        assert_eq!(outage, (Some(Written::Applied), vec![9; 501]));
        assert_eq!(write(vec![Unreachable; 10_000], 9, false).await.0, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_that_is_refused_three_times_is_left_out() {
        for (kind, size) in [(Rejected, 9), (Failed, 1 << 20)] {
            let refused = write(vec![kind; 3], size, false).await;
            assert_eq!(refused, (Some(Written::Applied), vec![size, size, size, 1]));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_large_write_that_landed_unseen_is_not_sent_again() {
        assert_eq!(
            write(vec![Failed], 900_000, true).await,
            (Some(Written::InDoubt), vec![900_000])
        );
    }
}
