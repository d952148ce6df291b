//! Where records live, and what it takes to write a store of your own.
//!
//! A store reads and conditionally writes rows. It decides nothing, and it sees only digests
//! and ciphertext. The `test-suite` feature checks an implementation against these rules.

#[cfg(feature = "diesel-store")]
pub(crate) mod diesel;
mod error;
mod memory;
mod record;
#[cfg(feature = "test-suite")]
pub mod suite;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;

#[cfg(feature = "postgres")]
pub use self::diesel::schema;
#[cfg(feature = "diesel-store")]
pub(crate) use self::diesel::statement::Statement;
#[cfg(feature = "diesel-store")]
pub use self::diesel::{
    DieselStore, DieselStoreBuilder, IntoConnection, SupportedBackend, TransactionSql,
};
pub use self::{
    error::{StoreError, StoreErrorKind},
    memory::MemoryStore,
    record::{
        Begun, Change, Lease, NewClaim, Owner, ParseRecordIdError, Record, RecordId, Renewal,
        State, SweepBatch, SweepPace, Swept, Takeover,
    },
};

/// A family of databases that share their SQL.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// PostgreSQL.
    Postgres,
    /// MySQL and MariaDB.
    Mysql,
    /// SQLite.
    Sqlite,
}

/// Durable storage for claims and records.
///
/// Every method is atomic per row, durable before it returns, and timed by the store's own
/// clock. Its future may be polled from any thread and any Tokio runtime, and may be dropped.
pub trait Store: Send + Sync + 'static {
    /// Inserts the claim as attempt 1, unless a row has its id. Returns that row as it is,
    /// expired or not.
    fn begin(&self, claim: Arc<NewClaim>)
    -> impl Future<Output = Result<Begun, StoreError>> + Send;

    /// Overwrites a row with a new claim, if it still has the token and state that were seen,
    /// a response within [`Takeover::max_stored`], and a lease that is not [`Lease::Live`]. Says whether it did.
    fn take_over(
        &self,
        takeover: Takeover,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Extends the leases of those owners whose row has their token and is
    /// [held](State::is_held), and returns them.
    ///
    /// For a [last call](Renewal::last_call), only a [`Lease::Lapsed`] is extended, and the
    /// result is ignored.
    fn renew(
        &self,
        renewal: Renewal,
    ) -> impl Future<Output = Result<Vec<Owner>, StoreError>> + Send;

    /// Applies the change if it [applies to](Change::applies_to) the row. Says whether it did.
    fn settle(&self, change: Change) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Deletes a batch of rows that [have expired](Record::is_expired).
    fn sweep(&self, batch: SweepBatch) -> impl Future<Output = Result<Swept, StoreError>> + Send;

    /// How a sweep should go on after its latest step.
    fn sweep_pace(&self) -> SweepPace {
        SweepPace::Full
    }

    /// Counts the rows whose outcome [is open](State::is_open) and whose lease is not
    /// [`Lease::Live`]. They wait for an operator. The default, `None`, means that the store
    /// cannot tell.
    fn count_open(&self) -> impl Future<Output = Result<Option<u64>, StoreError>> + Send {
        async { Ok(None) }
    }

    /// Whether [`take_over`](Self::take_over) honours [`Takeover::response`] and
    /// [`Takeover::max_stored`]. Steps refuse to run on a store that does not.
    fn keeps_steps(&self) -> bool {
        false
    }

    /// The SQL that records an answer inside the application's transaction. A store that wraps
    /// another must forward this. The default uses the usual names, with no schema.
    #[cfg(feature = "diesel-store")]
    fn transaction_sql(&self) -> TransactionSql {
        TransactionSql::default()
    }

    /// A number for the server that has this row, in a store that has several. Each server's
    /// leases are renewed in a call of their own, so that its failure spares the others.
    fn server_of(&self, _id: RecordId) -> i32 {
        0
    }

    /// Told when a drain begins, so that a readiness check of the store's can fail.
    fn note_drain(&self) {}

    /// Equal for all handles to one store, which are then drained together. The default suits
    /// a store that is shared through an [`Arc`].
    fn identity(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl<S: Store> Store for Arc<S> {
    async fn begin(&self, claim: Arc<NewClaim>) -> Result<Begun, StoreError> {
        S::begin(self, claim).await
    }

    async fn take_over(&self, takeover: Takeover) -> Result<bool, StoreError> {
        S::take_over(self, takeover).await
    }

    async fn renew(&self, renewal: Renewal) -> Result<Vec<Owner>, StoreError> {
        S::renew(self, renewal).await
    }

    async fn settle(&self, change: Change) -> Result<bool, StoreError> {
        S::settle(self, change).await
    }

    async fn sweep(&self, batch: SweepBatch) -> Result<Swept, StoreError> {
        S::sweep(self, batch).await
    }

    fn sweep_pace(&self) -> SweepPace {
        S::sweep_pace(self)
    }

    async fn count_open(&self) -> Result<Option<u64>, StoreError> {
        S::count_open(self).await
    }

    fn keeps_steps(&self) -> bool {
        S::keeps_steps(self)
    }

    #[cfg(feature = "diesel-store")]
    fn transaction_sql(&self) -> TransactionSql {
        S::transaction_sql(self)
    }

    fn server_of(&self, id: RecordId) -> i32 {
        S::server_of(self, id)
    }

    fn note_drain(&self) {
        S::note_drain(self);
    }

    fn identity(&self) -> usize {
        S::identity(self)
    }
}

/// A store call that borrows nothing, so it can finish in the background.
pub(crate) type Call<T> = BoxFuture<'static, Result<T, StoreError>>;

/// [`Store`] with its type erased.
#[allow(dead_code, reason = "some callers are behind features")]
pub(crate) trait AnyStore: Send + Sync {
    fn begin(self: Arc<Self>, claim: Arc<NewClaim>) -> Call<Begun>;
    fn take_over(self: Arc<Self>, takeover: Takeover) -> Call<bool>;
    fn renew(self: Arc<Self>, renewal: Renewal) -> Call<Vec<Owner>>;
    fn settle(self: Arc<Self>, change: Change) -> Call<bool>;
    fn count_open(self: Arc<Self>) -> Call<Option<u64>>;
    fn keeps_steps(&self) -> bool;
    #[cfg(feature = "diesel-store")]
    fn transaction_sql(&self) -> TransactionSql;
    fn server_of(&self, id: RecordId) -> i32;
    fn note_drain(&self);
    fn identity(&self) -> usize;
}

impl<S: Store> AnyStore for S {
    fn begin(self: Arc<Self>, claim: Arc<NewClaim>) -> Call<Begun> {
        Box::pin(async move { Store::begin(&*self, claim).await })
    }

    fn take_over(self: Arc<Self>, takeover: Takeover) -> Call<bool> {
        Box::pin(async move { Store::take_over(&*self, takeover).await })
    }

    fn renew(self: Arc<Self>, renewal: Renewal) -> Call<Vec<Owner>> {
        Box::pin(async move { Store::renew(&*self, renewal).await })
    }

    fn settle(self: Arc<Self>, change: Change) -> Call<bool> {
        Box::pin(async move { Store::settle(&*self, change).await })
    }

    fn count_open(self: Arc<Self>) -> Call<Option<u64>> {
        Box::pin(async move { Store::count_open(&*self).await })
    }

    fn keeps_steps(&self) -> bool {
        Store::keeps_steps(self)
    }

    #[cfg(feature = "diesel-store")]
    fn transaction_sql(&self) -> TransactionSql {
        Store::transaction_sql(self)
    }

    fn server_of(&self, id: RecordId) -> i32 {
        Store::server_of(self, id)
    }

    fn note_drain(&self) {
        Store::note_drain(self);
    }

    fn identity(&self) -> usize {
        Store::identity(self)
    }
}

/// How long these bytes take on the slowest link that a write's timeout allows for.
pub(crate) fn time_to_send(bytes: usize) -> Duration {
    const SLOWEST_BYTES_PER_SECOND: u32 = 50_000;
    Duration::from_secs(bytes as u64) / SLOWEST_BYTES_PER_SECOND
}

/// Bounds a store call, turning silence into an error.
pub(crate) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let answer = crate::runtime::timeout(limit, call).await;
    answer.unwrap_or_else(|| Err(StoreError::timed_out(limit)))
}

/// Repeats `call` while another writer is in its way and `go_on`, given the time so far, agrees.
pub(crate) async fn retry_contended<T, Fut: Future<Output = Result<T, StoreError>>>(
    mut call: impl FnMut() -> Fut,
    mut go_on: impl FnMut(Duration) -> bool,
) -> Result<T, StoreError> {
    let started = Instant::now();
    loop {
        match call().await {
            Err(error) if error.is_contended() && go_on(started.elapsed()) => {}
            result => return result,
        }
        // Eager at first, since the gaps of a busy SQLite writer are short.
        let pause = started.elapsed() / 200;
        crate::runtime::sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(20)))
            .await;
    }
}
