//! The engine's calls to its store, each with a timeout and a latency metric.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::settings::{Settings, get_grace_period};
use crate::{
    store::{
        AnyStore, Begun, Call, Change, NewClaim, Owner, Renewal, State, StoreError, Takeover,
        time_to_send, within,
    },
    telemetry::Metrics,
};

/// A renewal extends a lease by at least this many times the latency of renewals.
const LEASE_PER_LATENCY: u32 = 10;
/// The longest extension, as a multiple of `lease`. A slow renewal counts for as long.
const MAX_LEASE_FACTOR: u32 = 5;

pub(crate) struct Storage {
    pub(crate) store: Arc<dyn AnyStore>,
    pub(crate) settings: Settings,
    pub(crate) metrics: Metrics,
    /// The latency of the slowest recent renewal, and when it ended.
    slowest_renewal: Mutex<Option<(Duration, Instant)>>,
}

impl Storage {
    pub(super) fn new(store: Arc<dyn AnyStore>, settings: Settings) -> Arc<Self> {
        let metrics = Metrics::new(&settings.namespace);
        Arc::new(Self { store, metrics, settings, slowest_renewal: Mutex::default() })
    }

    /// The store has ample time to give up by itself first, since only it knows whether the call
    /// was ever sent.
    async fn timed<T>(
        &self,
        name: &'static str,
        timeout: Duration,
        call: Call<T>,
    ) -> Result<T, StoreError> {
        let started = Instant::now();
        let result = within(timeout.max(self.settings.store_timeout) * 4, call).await;
        self.metrics.store_latency(name, started.into_std());
        result
    }

    pub(super) async fn begin(&self, claim: Arc<NewClaim>) -> Result<Begun, StoreError> {
        self.timed("begin", claim.timeout, Arc::clone(&self.store).begin(claim)).await
    }

    pub(super) async fn take_over(&self, takeover: Takeover) -> Result<bool, StoreError> {
        let timeout = takeover.claim.timeout;
        self.timed("take_over", timeout, Arc::clone(&self.store).take_over(takeover)).await
    }

    pub(super) async fn settle(&self, change: Change) -> Result<bool, StoreError> {
        self.timed("settle", change.timeout, Arc::clone(&self.store).settle(change)).await
    }

    /// How far a renewal extends a lease. While renewals are slow it is longer than `lease`, or
    /// they would take all of an overloaded database's time and still come too late.
    pub(super) fn get_renewal_length(&self) -> Duration {
        let lease = self.settings.lease;
        (self.get_renewal_latency() * LEASE_PER_LATENCY).clamp(lease, lease * MAX_LEASE_FACTOR)
    }

    fn get_renewal_latency(&self) -> Duration {
        let max_age = self.settings.lease * MAX_LEASE_FACTOR;
        let recent = self.slowest_renewal.lock().filter(|(_, ended)| ended.elapsed() < max_age);
        recent.map_or(Duration::ZERO, |(latency, _)| latency)
    }

    /// Returns the owners that still hold their rows.
    pub(super) async fn renew(
        &self,
        owners: Vec<Owner>,
        length: Duration,
    ) -> Result<Vec<Owner>, StoreError> {
        let started = Instant::now();
        let held = self.extend(owners, length, false).await;
        let latency = started.elapsed();
        if latency >= self.get_renewal_latency() {
            *self.slowest_renewal.lock() = Some((latency, Instant::now()));
        }
        held
    }

    /// Gives another attempt's lapsed lease its grace period.
    pub(super) async fn grant_grace(&self, owner: Owner) -> Result<(), StoreError> {
        self.extend(vec![owner], get_grace_period(self.settings.lease), true).await.map(drop)
    }

    pub(super) async fn still_holds(&self, owner: Owner) -> Result<bool, StoreError> {
        Ok(!self.renew(vec![owner], self.get_renewal_length()).await?.is_empty())
    }

    async fn extend(
        &self,
        owners: Vec<Owner>,
        lease: Duration,
        last_call: bool,
    ) -> Result<Vec<Owner>, StoreError> {
        let timeout = self.settings.store_timeout;
        let renewal = Renewal { owners, lease, last_call, timeout };
        self.timed("renew", timeout, Arc::clone(&self.store).renew(renewal)).await
    }

    /// A change to a row that has no answer, and is to have none. It never shortens a journal.
    pub(super) fn change(&self, owner: Owner, to: Option<State>, journal: Bytes) -> Change {
        let sending = time_to_send(journal.len());
        Change {
            owner,
            from: State::UNANSWERED,
            to,
            status: 0,
            max_stored: journal.len(),
            response: journal,
            keep: self.settings.idle_timeout().min(self.settings.ttl),
            timeout: self.settings.store_timeout + sending,
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::{
        collections::VecDeque,
        sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    };

    use super::*;
    use crate::store::{RecordId, Store, StoreErrorKind, SweepBatch, Swept};

    pub(crate) const OWNER: Owner = Owner { id: RecordId([7; 32]), token: 7 };

    /// A store whose changes fail as it is told to, and then apply.
    #[derive(Default)]
    pub(crate) struct Scripted {
        failures: Mutex<VecDeque<StoreErrorKind>>,
        pub(crate) changes: Mutex<Vec<Change>>,
        renewals: AtomicUsize,
        lost: AtomicBool,
        pub(crate) renewal_latency: Mutex<Duration>,
        pub(crate) last_renewal_length: Mutex<Duration>,
    }

    impl Scripted {
        pub(crate) fn storage(
            failures: impl Into<VecDeque<StoreErrorKind>>,
        ) -> (Arc<Self>, Arc<Storage>) {
            let store = Arc::new(Self { failures: failures.into().into(), ..Self::default() });
            (store.clone(), Storage::new(store, Settings::default()))
        }

        pub(crate) fn renewals(&self) -> usize {
            self.renewals.load(SeqCst)
        }

        pub(crate) fn lose_rows(&self) {
            self.lost.store(true, SeqCst);
        }
    }

    impl Store for Scripted {
        async fn begin(&self, _: Arc<NewClaim>) -> Result<Begun, StoreError> {
            Ok(Begun::Claimed)
        }

        async fn take_over(&self, _: Takeover) -> Result<bool, StoreError> {
            Ok(false)
        }

        async fn renew(&self, renewal: Renewal) -> Result<Vec<Owner>, StoreError> {
            self.renewals.fetch_add(1, SeqCst);
            *self.last_renewal_length.lock() = renewal.lease;
            let latency = *self.renewal_latency.lock();
            tokio::time::sleep(latency).await;
            Ok(if self.lost.load(SeqCst) { Vec::new() } else { renewal.owners })
        }

        async fn settle(&self, change: Change) -> Result<bool, StoreError> {
            self.changes.lock().push(change);
            self.failures.lock().pop_front().map_or(Ok(true), |kind| Err(StoreError::new(kind, "")))
        }

        async fn sweep(&self, _: SweepBatch) -> Result<Swept, StoreError> {
            Ok(Swept { deleted: 0, resume: None })
        }
    }
}
