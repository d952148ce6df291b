//! A `Store` written outside the crate, and checked by the crate's suite (feature `test-suite`).
//!
//! Every write is one call of `Table::edit`, which stands for whatever your engine offers to
//! read and write one key atomically. A real store must also be durable and use its own clock.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Instant,
};

use actix_web_idempotency::store::{
    Begun, Change, Lease, NewClaim, Owner, Record, RecordId, Renewal, Store, StoreError,
    SweepBatch, Swept, Takeover, suite,
};

#[derive(Default)]
struct Table(Mutex<BTreeMap<RecordId, Row>>);

struct Row {
    record: Record,
    expiry: Instant,
    lease_end: Instant,
    is_grace_period: bool,
}

impl Row {
    fn claimed(claim: &NewClaim, attempt: u32) -> Self {
        let (record, now) = (Record::claimed(claim, attempt), Instant::now());
        Self {
            record,
            expiry: now + claim.ttl,
            lease_end: now + claim.lease,
            is_grace_period: false,
        }
    }

    fn read(&self) -> Record {
        let (mut record, now) = (self.record.clone(), Instant::now());
        record.past_expiry = now >= self.expiry;
        record.set_lease(self.lease_end.saturating_duration_since(now), self.is_grace_period);
        record
    }
}

impl Table {
    /// Lets `edit` read, replace or delete one row, with no other call in between.
    fn edit<T>(&self, id: RecordId, edit: impl FnOnce(&mut Option<Row>) -> T) -> T {
        let mut rows = self.0.lock().unwrap();
        let mut slot = rows.remove(&id);
        let result = edit(&mut slot);
        rows.extend(slot.map(|row| (id, row)));
        result
    }
}

impl Store for Table {
    async fn begin(&self, claim: Arc<NewClaim>) -> Result<Begun, StoreError> {
        Ok(self.edit(claim.owner.id, |slot| {
            let found = slot.as_ref().map(Row::read);
            slot.get_or_insert_with(|| Row::claimed(&claim, 1));
            found.map_or(Begun::Claimed, Begun::Found)
        }))
    }

    async fn take_over(&self, takeover: Takeover) -> Result<bool, StoreError> {
        Ok(self.edit(takeover.claim.owner.id, |slot| {
            let Some(row) = slot.as_mut().filter(|row| takeover.applies_to(&row.read())) else {
                return false;
            };
            *row = Row::claimed(&takeover.claim, takeover.attempt);
            row.record.response = takeover.response.clone();
            true
        }))
    }

    /// True because `take_over` honours `max_stored` and `response`.
    fn keeps_steps(&self) -> bool {
        true
    }

    async fn count_open(&self) -> Result<Option<u64>, StoreError> {
        let waits = |record: &Record| record.state.is_open() && record.lease != Lease::Live;
        Ok(Some(self.0.lock().unwrap().values().map(Row::read).filter(waits).count() as u64))
    }

    async fn renew(&self, renewal: Renewal) -> Result<Vec<Owner>, StoreError> {
        let Renewal { owners, lease, last_call, .. } = renewal;
        let extend = |owner: &Owner| {
            self.edit(owner.id, |slot| match slot {
                Some(row) if row.record.token == owner.token && row.record.state.is_held() => {
                    if !last_call || row.read().lease == Lease::Lapsed {
                        row.lease_end = Instant::now() + lease;
                        row.is_grace_period = last_call;
                    }
                    true
                }
                _ => false,
            })
        };
        Ok(owners.into_iter().filter(extend).collect())
    }

    async fn settle(&self, change: Change) -> Result<bool, StoreError> {
        Ok(self.edit(change.owner.id, |slot| {
            let Some(mut row) = slot.take_if(|row| change.applies_to(&row.record)) else {
                return false;
            };
            *slot = change.to.map(|state| {
                (row.record.state, row.record.status) = (state, change.status);
                row.record.response = change.response;
                Row { expiry: row.expiry.max(Instant::now() + change.keep), ..row }
            });
            true
        }))
    }

    async fn sweep(&self, batch: SweepBatch) -> Result<Swept, StoreError> {
        let ids: Vec<_> = self.0.lock().unwrap().keys().copied().collect();
        // Expiry is tested inside the edit, since a retry may take the row over at any moment.
        let delete = |id: &RecordId| {
            self.edit(*id, |slot| slot.take_if(|row| row.read().is_expired()).is_some())
        };
        let deleted = ids.into_iter().filter(delete).take(batch.limit as usize).count() as u64;
        Ok(Swept { deleted, resume: (deleted >= batch.limit.into()).then_some(1) })
    }
}

#[tokio::main]
async fn main() -> Result<(), suite::Violation> {
    suite::run(Table::default()).await?;
    println!("the store passes the suite");
    Ok(())
}
