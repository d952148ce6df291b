//! Renewing the leases of all running claims together.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::storage::Storage;
use crate::{runtime, store::Owner, telemetry::Counter};

const TICKS_PER_LEASE: u32 = 10;

pub(super) struct Leases {
    storage: Arc<Storage>,
    by_token: Mutex<HashMap<i64, Entry>>,
}

struct Entry {
    owner: Owner,
    /// The first tick from then on renews the lease.
    renew_at: Instant,
    not_held: Arc<Notify>,
}

/// Keeps one lease renewed until it is dropped.
pub(super) struct LeaseGuard {
    leases: Arc<Leases>,
    token: i64,
    not_held: Arc<Notify>,
}

impl Leases {
    /// Renewals run on the crate's own thread, which no handler can block.
    pub(super) fn start(storage: Arc<Storage>) -> Arc<Self> {
        let lease = storage.settings.lease;
        let leases = Arc::new(Self { storage, by_token: Mutex::default() });
        runtime::spawn(keep_renewing(Arc::downgrade(&leases), lease));
        leases
    }

    pub(super) fn keep(self: &Arc<Self>, owner: Owner, since: Instant) -> LeaseGuard {
        let not_held = Arc::<Notify>::default();
        let renew_at = self.get_renewal_time(since, self.storage.settings.lease);
        let entry = Entry { owner, renew_at, not_held: Arc::clone(&not_held) };
        self.by_token.lock().insert(owner.token, entry);
        LeaseGuard { leases: Arc::clone(self), token: owner.token, not_held }
    }

    /// One tick before a third has passed of a lease of `length` that began at `since` or later.
    fn get_renewal_time(&self, since: Instant, length: Duration) -> Instant {
        since + (length / 3 - self.storage.settings.lease / TICKS_PER_LEASE)
    }

    fn take_due_owners(&self) -> Vec<Owner> {
        // An unconfirmed renewal is repeated well within a grace period, in case its connection is
        // dead. Repeating it at every tick would crowd out the records on a slow link.
        let resend_delay = self.storage.settings.lease / 6;
        let (mut entries, now) = (self.by_token.lock(), Instant::now());
        let mut due = Vec::new();
        for entry in entries.values_mut().filter(|entry| entry.renew_at <= now) {
            entry.renew_at = now + resend_delay;
            due.push(entry.owner);
        }
        due
    }

    async fn renew(self: Arc<Self>, due: Vec<Owner>) {
        let (sent, length) = (Instant::now(), self.storage.get_renewal_length());
        let held: HashSet<_> = match self.storage.renew(due.clone(), length).await {
            Ok(held) => held.into_iter().collect(),
            Err(error) => {
                self.storage.metrics.count(Counter::StoreErrors);
                return tracing::warn!(%error, "cannot renew idempotency leases; trying again");
            }
        };
        let mut entries = self.by_token.lock();
        for owner in due {
            match entries.get_mut(&owner.token) {
                Some(entry) if held.contains(&owner) => {
                    entry.renew_at = self.get_renewal_time(sent, length)
                }
                Some(entry) => entry.not_held.notify_one(),
                None => {}
            }
        }
    }
}

async fn keep_renewing(leases: Weak<Leases>, lease: Duration) {
    loop {
        tokio::time::sleep(lease / TICKS_PER_LEASE).await;
        let Some(leases) = leases.upgrade() else { return };
        let mut by_server = HashMap::<_, Vec<_>>::new();
        for owner in leases.take_due_owners() {
            by_server.entry(leases.storage.store.server_of(owner.id)).or_default().push(owner);
        }
        for due in by_server.into_values() {
            // Not awaited: a renewal on a silent connection must not hold up the next.
            tokio::spawn(Arc::clone(&leases).renew(due));
        }
    }
}

impl LeaseGuard {
    /// Resolves when a renewal finds the row gone, under another token, or answered.
    pub(super) async fn not_held(&self) {
        self.not_held.notified().await;
    }
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        self.leases.by_token.lock().remove(&self.token);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::storage::tests::{OWNER, Scripted};

    #[tokio::test(start_paused = true)]
    async fn a_lease_is_renewed_within_each_third_until_it_is_dropped_or_lost() {
        let (store, storage) = Scripted::storage([]);
        let (leases, third) = (Leases::start(storage), Duration::from_secs(2));
        let guard = leases.keep(OWNER, Instant::now());
        tokio::time::timeout(third * 5, guard.not_held()).await.unwrap_err();
        assert_eq!(store.renewals(), 5);

        store.lose_rows();
        tokio::time::timeout(third, guard.not_held()).await.unwrap();
        drop(guard);
        tokio::time::sleep(third * 5).await;
        assert_eq!(store.renewals(), 6);
    }

    #[tokio::test(start_paused = true)]
    async fn slow_renewals_extend_lease_further_until_latency_recovers() {
        let (store, storage) = Scripted::storage([]);
        let _guard = Leases::start(storage).keep(OWNER, Instant::now());
        for (latency_ms, expected_seconds) in [(100, 6), (1_500, 15), (4_000, 30), (0, 6)] {
            *store.renewal_latency.lock() = Duration::from_millis(latency_ms);
            tokio::time::sleep(Duration::from_secs(60)).await;
            assert_eq!(store.last_renewal_length.lock().as_secs(), expected_seconds);
        }
    }
}
