//! The store for tests.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;

use super::{
    Begun, Change, Lease, NewClaim, Owner, Record, RecordId, Renewal, Store, StoreError,
    SweepBatch, Swept, Takeover,
};

/// Keeps records in this process, for tests. Clones share them.
///
/// It is not for production: a restart forgets every key and a second replica sees none, so a
/// retry would run the handler again. The application's transaction works with it, but its record
/// is written after the commit.
#[derive(Debug, Clone, Default)]
pub struct MemoryStore {
    rows: Arc<Mutex<HashMap<RecordId, Box<Row>>>>,
}

#[derive(Debug)]
struct Row {
    record: Record,
    expires_at: Instant,
    lease_until: Instant,
    last_call: bool,
}

impl Row {
    fn new(claim: &NewClaim, attempt: u32) -> Box<Self> {
        let now = Instant::now();
        Box::new(Self {
            record: Record::claimed(claim, attempt),
            expires_at: now + claim.ttl,
            lease_until: now + claim.lease,
            last_call: false,
        })
    }

    /// The record, brought up to date with the clock.
    fn at(&mut self, now: Instant) -> &Record {
        self.record.past_expiry = self.expires_at <= now;
        self.record.set_lease(self.lease_until.saturating_duration_since(now), self.last_call);
        &self.record
    }
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Store for MemoryStore {
    async fn begin(&self, claim: Arc<NewClaim>) -> Result<Begun, StoreError> {
        Ok(match self.rows.lock().entry(claim.owner.id) {
            Entry::Occupied(row) => Begun::Found(row.into_mut().at(Instant::now()).clone()),
            Entry::Vacant(slot) => {
                slot.insert(Row::new(&claim, 1));
                Begun::Claimed
            }
        })
    }

    async fn take_over(&self, takeover: Takeover) -> Result<bool, StoreError> {
        let mut rows = self.rows.lock();
        let Some(row) = rows.get_mut(&takeover.claim.owner.id) else {
            return Ok(false);
        };
        let free = takeover.applies_to(row.at(Instant::now()));
        if free {
            *row = Row::new(&takeover.claim, takeover.attempt);
            row.record.response = takeover.response;
        }
        Ok(free)
    }

    async fn renew(&self, mut renewal: Renewal) -> Result<Vec<Owner>, StoreError> {
        let (mut rows, now) = (self.rows.lock(), Instant::now());
        renewal.owners.retain(|owner| {
            let Some(row) = rows.get_mut(&owner.id) else {
                return false;
            };
            let record = row.at(now);
            let held = record.token == owner.token && record.state.is_held();
            if held && (!renewal.last_call || record.lease == Lease::Lapsed) {
                row.lease_until = now + renewal.lease;
                row.last_call = renewal.last_call;
            }
            held
        });
        Ok(renewal.owners)
    }

    async fn settle(&self, change: Change) -> Result<bool, StoreError> {
        let mut rows = self.rows.lock();
        let row = rows.get_mut(&change.owner.id);
        let Some(row) = row.filter(|row| change.applies_to(&row.record)) else {
            return Ok(false);
        };
        match change.to {
            Some(state) => {
                row.record.state = state;
                row.record.status = change.status;
                row.record.response = change.response;
                row.expires_at = row.expires_at.max(Instant::now() + change.keep);
            }
            None => drop(rows.remove(&change.owner.id)),
        }
        Ok(true)
    }

    async fn sweep(&self, batch: SweepBatch) -> Result<Swept, StoreError> {
        let (mut rows, now) = (self.rows.lock(), Instant::now());
        let expired = rows.extract_if(|_, row| row.at(now).is_expired());
        let deleted = expired.take(batch.limit as usize).count() as u64;
        let resume = (deleted == u64::from(batch.limit)).then_some(0);
        Ok(Swept { deleted, resume })
    }

    async fn count_open(&self) -> Result<Option<u64>, StoreError> {
        let (mut rows, now) = (self.rows.lock(), Instant::now());
        let records = rows.values_mut().map(|row| row.at(now));
        let open = records.filter(|record| record.state.is_open() && record.lease != Lease::Live);
        Ok(Some(open.count() as u64))
    }

    fn keeps_steps(&self) -> bool {
        true
    }

    #[cfg(feature = "diesel-store")]
    fn transaction_sql(&self) -> super::TransactionSql {
        super::TransactionSql::without_table()
    }

    fn identity(&self) -> usize {
        Arc::as_ptr(&self.rows).addr()
    }
}
