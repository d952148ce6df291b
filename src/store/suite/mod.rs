//! The tests that every [`Store`] must pass, yours included.
//!
//! ```
//! use actix_web_idempotency::{MemoryStore, store::suite};
//!
//! # #[tokio::main] async fn main() -> Result<(), suite::Violation> {
//! suite::run(MemoryStore::new()).await?;
//! # Ok(()) }
//! ```

mod model;
mod races;
mod rules;

use std::{fmt::Debug, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{
    AnyStore, Begun, Change, NewClaim, Owner, Record, RecordId, Renewal, State, Store, StoreError,
    Takeover, retry_contended,
};
use crate::Sweep;

/// A time that does not come during the suite. With zero, it makes waiting needless.
const HOUR: Duration = Duration::from_hours(1);
const TIMEOUT: Duration = Duration::from_secs(30);

/// A rule of [`Store`] that a store breaks.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// A call gave the wrong result.
    #[error("{0}")]
    Wrong(String),
    /// A call failed.
    #[error(transparent)]
    Failed(#[from] StoreError),
}

type Checked<T = ()> = Result<T, Violation>;

/// Checks `store` against the rules, under races, and beside a seeded reference model.
///
/// It writes and sweeps, so give it a store that nothing else uses. Call it on a multi-threaded
/// Tokio runtime, where the races are hardest. Dropping the future leaves test rows behind.
pub async fn run(store: impl Store) -> Result<(), Violation> {
    let store = Arc::new(store);
    let swept = Arc::clone(&store);
    let subject = Subject {
        store,
        sweep: Arc::new(move || {
            let store = Arc::clone(&swept);
            Box::pin(async move { Ok(Sweep::new().batch_size(7).run(&store).await?.deleted) })
        }),
    };
    rules::values_come_back_whole(&subject).await?;
    rules::the_clock_ends_leases_and_records(&subject).await?;
    rules::record_reports_remaining_lease(&subject).await?;
    rules::every_reader_gets_as_much_as_it_asked_for(&subject).await?;
    rules::an_open_outcome_outlives_its_expiry(&subject).await?;
    rules::many_leases_renew_at_once(&subject).await?;
    races::one_claim_wins(&subject).await?;
    races::one_takeover_wins(&subject).await?;
    races::two_changes_to_one_row_both_count(&subject).await?;
    races::a_completion_or_a_takeover_wins(&subject).await?;
    races::sweeps_delete_each_expired_row_once(&subject).await?;
    for seed in 0..4 {
        model::agrees(&subject, seed).await?;
    }
    Ok(())
}

fn expect<T: PartialEq + Debug>(what: &str, found: T, wanted: T) -> Checked {
    match found == wanted {
        true => Ok(()),
        false => Err(Violation::Wrong(format!("{what}: found {found:?}, wanted {wanted:?}"))),
    }
}

fn new_id() -> RecordId {
    RecordId(rand::random())
}

fn claim(id: RecordId, ttl: Duration, lease: Duration) -> Arc<NewClaim> {
    Arc::new(NewClaim {
        owner: Owner { id, token: rand::random() },
        state: State::Running,
        max_read: 8 << 10,
        format: 1,
        fingerprint: rand::random(),
        key_digest: rand::random(),
        method: "POST".into(),
        path: format!("/'\"\\%_$1?{}", "~".repeat(1_015)),
        ttl,
        lease,
        timeout: TIMEOUT,
    })
}

fn change(owner: Owner, to: Option<State>) -> Change {
    let (from, response, keep) = (State::UNANSWERED, Bytes::new(), Duration::ZERO);
    Change { owner, from, max_stored: usize::MAX, to, status: 0, response, keep, timeout: TIMEOUT }
}

fn takeover(claim: &Arc<NewClaim>, seen: &Record) -> Takeover {
    Takeover {
        claim: Arc::clone(claim),
        attempt: seen.attempt + 1,
        seen_token: seen.token,
        seen_state: seen.state,
        max_stored: usize::MAX,
        response: Bytes::new(),
    }
}

/// The store under test. A contended call is repeated, as the engine repeats it.
#[derive(Clone)]
struct Subject {
    store: Arc<dyn AnyStore>,
    sweep: Arc<dyn Fn() -> BoxFuture<'static, Checked<u64>> + Send + Sync>,
}

impl Subject {
    async fn call<T>(&self, call: impl Fn(Arc<dyn AnyStore>) -> super::Call<T>) -> Checked<T> {
        Ok(retry_contended(|| call(Arc::clone(&self.store)), |waited| waited < TIMEOUT).await?)
    }

    async fn begin(&self, claim: &Arc<NewClaim>) -> Checked<Begun> {
        self.call(|store| store.begin(Arc::clone(claim))).await
    }

    async fn take_over(&self, takeover: &Takeover) -> Checked<bool> {
        self.call(|store| store.take_over(takeover.clone())).await
    }

    async fn renew(&self, owners: &[Owner], lease: Duration, last: bool) -> Checked<Vec<Owner>> {
        let renewal = Renewal { owners: owners.into(), lease, last_call: last, timeout: TIMEOUT };
        let mut renewed = self.call(|store| store.renew(renewal.clone())).await?;
        renewed.sort();
        Ok(renewed)
    }

    async fn settle(&self, change: &Change) -> Checked<bool> {
        self.call(|store| store.settle(change.clone())).await
    }

    /// Reads a row and leaves the store as it was.
    async fn read(&self, id: RecordId) -> Checked<Option<Record>> {
        self.read_up_to(id, 8 << 10).await
    }

    async fn read_up_to(&self, id: RecordId, max_read: usize) -> Checked<Option<Record>> {
        let probe = Arc::new(NewClaim { max_read, ..(*claim(id, HOUR, HOUR)).clone() });
        match self.begin(&probe).await? {
            Begun::Found(record) => Ok(Some(record)),
            Begun::Claimed => {
                let released = self.settle(&change(probe.owner, None)).await?;
                expect("releasing a new claim", released, true).map(|()| None)
            }
        }
    }
}
