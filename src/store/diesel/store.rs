//! [`DieselStore`]: which connection each call goes to.

use std::{
    collections::HashMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{
    batcher::Batcher,
    citus,
    connect::unreachable,
    connection::Work,
    errors::unless_contended,
    migrate,
    pool::Pool,
    records,
    session::only_row,
    shards::{EVERY_WORKER, Shards, Worker},
    statement::Value,
    transaction::TransactionSql,
};
use crate::{
    runtime,
    store::{
        Begun, Change, Dialect, NewClaim, Owner, RecordId, Renewal, Store, StoreError,
        StoreErrorKind, SweepBatch, SweepPace, Swept, Takeover, retry_contended,
    },
};

const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
const PROBES: [&str; 6] = [
    "probe_write",
    "probe_insert",
    "probe_update",
    "probe_lease_insert",
    "probe_lease_update",
    "probe_lease_delete",
];
const SWEEP_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a migration is tried again while other replicas are in its way.
const MIGRATION_WAIT: Duration = Duration::from_mins(10);
/// How long a store that takes requests goes by where the shards were.
const SHARDS_KEEP: Duration = Duration::from_secs(5);
/// Reads and writes of more than this travel apart, so that they hold up no other key.
const LARGE_READ: usize = 64 << 10;
const LARGE_WRITE: usize = 256 << 10;
/// From this far, round trips rest the database enough, and a slower sweep might fall behind.
const DISTANT: Duration = Duration::from_millis(5);

/// Keeps records in PostgreSQL, SQLite, MySQL or MariaDB. Clones share connections.
///
/// It opens connections of its own on demand, up to
/// [`max_connections`](crate::store::DieselStoreBuilder::max_connections). They live on a thread
/// that the crate owns, so the store works from any runtime, and a call whose future is dropped
/// still runs to its end.
#[derive(Clone)]
pub struct DieselStore(Arc<Inner>);

struct Inner {
    dialect: Dialect,
    pool: Arc<Pool>,
    batcher: Batcher,
    large_batcher: Batcher,
    /// Limits the work that is neither batched nor a renewal.
    unbatched: Arc<Semaphore>,
    /// The same for the work that waits for a Citus worker, which may have stalled.
    unbatched_by_worker: Mutex<HashMap<Worker, Arc<Semaphore>>>,
    /// The server's count of commits at the last step of a sweep, and the pace of the next.
    last_sweep: Mutex<(Option<i64>, SweepPace)>,
    is_draining: AtomicBool,
}

impl DieselStore {
    /// Shares out the pool so that, from eight connections up, one is left for renewals.
    pub(super) fn new(pool: Arc<Pool>, max_connections: usize) -> Self {
        let dialect = pool.server.lock().sql.dialect;
        let (half, fifth) = (max_connections / 2, (max_connections / 5).max(1));
        Self(Arc::new(Inner {
            dialect,
            batcher: Batcher::new(Arc::clone(&pool), half),
            large_batcher: Batcher::new(Arc::clone(&pool), fifth),
            unbatched: Semaphore::new(fifth).into(),
            unbatched_by_worker: Mutex::default(),
            last_sweep: Mutex::default(),
            is_draining: false.into(),
            pool,
        }))
    }

    /// Applies pending migrations and returns how many there were. It is safe on many replicas
    /// at once, and leaves the application's `__diesel_schema_migrations` alone.
    pub async fn migrate(&self) -> Result<usize, StoreError> {
        let apply = || self.run(Duration::MAX, |db| Box::pin(migrate::apply(db)));
        retry_contended(apply, |waited| waited < MIGRATION_WAIT).await
    }

    /// Migrates, and spreads the tables over the workers of a Citus cluster. It says whether they
    /// were still to be spread, which takes the coordinator, and blocks keyed requests while the
    /// records are copied. Every store then notices by itself.
    pub async fn distribute(&self) -> Result<bool, StoreError> {
        self.migrate().await?;
        let spread = || self.run(Duration::MAX, |db| Box::pin(citus::distribute(db)));
        let was_due = retry_contended(spread, |waited| waited < MIGRATION_WAIT).await?;
        self.look_at_server(CHECK_TIMEOUT).await.map(|()| was_due)
    }

    /// For readiness probes: succeeds within 5 s if the database responds, commits a write, is
    /// migrated and is set up in a way that the store can use. The error names what is wrong.
    ///
    /// It also fails once a drain has begun, so that a balancer sends no further request.
    pub async fn check(&self) -> Result<(), StoreError> {
        if self.0.is_draining.load(Relaxed) {
            return Err(StoreError::new(StoreErrorKind::Overloaded, "this process is draining"));
        }
        let migrated_and_writable = self.run(CHECK_TIMEOUT, |db| {
            Box::pin(async move {
                if let Some(missing) = migrate::pending(db).await?.first() {
                    let why = format!("{} is pending", missing.name);
                    return Err(StoreError::new(StoreErrorKind::NotMigrated, why));
                }
                let probe_all = async {
                    let id: [u8; 32] = rand::random();
                    for probe in PROBES {
                        let write = db.sql().statement(probe).bind("id", Value::Blob(&id));
                        db.execute(write).await?;
                    }
                    Ok(())
                };
                unless_contended(probe_all.await)
            })
        });
        let checks = async {
            self.look_at_server(CHECK_TIMEOUT).await?;
            if self.0.pool.server.lock().shards.is_distributed()
                && !self.run(CHECK_TIMEOUT, |db| Box::pin(citus::has_functions(db))).await?
            {
                return Err(citus::half_distributed());
            }
            migrated_and_writable.await
        };
        runtime::timeout(CHECK_TIMEOUT, checks).await.unwrap_or_else(|| {
            let message = format!(
                "the readiness check timed out after {CHECK_TIMEOUT:?}; the database is \
                 unreachable or overloaded, or its commits wait for a synchronous standby"
            );
            Err(StoreError::new(StoreErrorKind::Failed, message))
        })
    }

    async fn look_at_server(&self, limit: Duration) -> Result<(), StoreError> {
        let server = self.run(limit, |db| db.set_up()).await?;
        *self.0.pool.server.lock() = server;
        Ok(())
    }

    /// Reads the shards' places again in the background, since a rebalance tells nobody.
    fn follow_shards(&self, shards: &mut Shards) {
        if shards.is_distributed() && shards.read_at.elapsed() > SHARDS_KEEP {
            shards.read_at = Instant::now();
            let store = self.clone();
            runtime::spawn(async move { store.look_at_server(CHECK_TIMEOUT).await });
        }
    }

    /// Runs work that is not batched, and must not crowd out renewals.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        limit: Duration,
        work: impl Work<T>,
    ) -> Result<T, StoreError> {
        self.run_on(None, limit, work).await
    }

    /// The same for work that waits for a Citus `worker`.
    async fn run_on<T: Send + 'static>(
        &self,
        worker: Option<Worker>,
        limit: Duration,
        work: impl Work<T>,
    ) -> Result<T, StoreError> {
        let Inner { pool, unbatched, unbatched_by_worker, .. } = &*self.0;
        let one_at_a_time = || Semaphore::new(1).into();
        let turns = match worker.filter(|_| pool.server.lock().shards.is_distributed()) {
            Some(worker) => {
                Arc::clone(unbatched_by_worker.lock().entry(worker).or_insert_with(one_at_a_time))
            }
            None => Arc::clone(unbatched),
        };
        let pool = Arc::clone(pool);
        detached(async move {
            let turn = tokio::time::timeout(limit, turns.acquire()).await;
            let _turn = turn.map_err(|_| unreachable("it is not keeping up"))?;
            pool.run(worker, limit, work).await
        })
        .await
    }

    async fn renew_together(
        &self,
        worker: Worker,
        renewal: Renewal,
    ) -> Result<Vec<Owner>, StoreError> {
        let (limit, pool) = (renewal.timeout, Arc::clone(&self.0.pool));
        if renewal.last_call {
            return self
                .run_on(Some(worker), limit, |db| Box::pin(records::renew(db, renewal)))
                .await;
        }
        detached(async move {
            let once = || {
                let renewal = renewal.clone();
                pool.run(Some(worker), limit, |db| Box::pin(records::renew(db, renewal)))
            };
            // One try for each tick would starve beside a busy SQLite writer.
            retry_contended(once, |waited| waited < limit).await
        })
        .await
    }

    fn batcher(&self, is_large: bool) -> &Batcher {
        if is_large { &self.0.large_batcher } else { &self.0.batcher }
    }
}

/// Runs `work` to its end on the crate's own thread.
pub(super) async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, StoreError>> + Send + 'static,
) -> Result<T, StoreError> {
    runtime::spawn(work).await.map_err(|panic| StoreError::new(StoreErrorKind::Failed, panic))?
}

impl Store for DieselStore {
    async fn begin(&self, claim: Arc<NewClaim>) -> Result<Begun, StoreError> {
        let lacks_schema = self.0.dialect == Dialect::Postgres && {
            let mut server = self.0.pool.server.lock();
            self.follow_shards(&mut server.shards);
            server.sql.schema.is_none()
        };
        // The claim's transaction needs the tables' schema, and they may be newer than the store.
        if lacks_schema {
            self.look_at_server(claim.timeout).await?;
        }
        self.batcher(claim.max_read > LARGE_READ).begin(claim).await
    }

    async fn take_over(&self, takeover: Takeover) -> Result<bool, StoreError> {
        let limit = takeover.claim.timeout;
        let worker = self.server_of(takeover.claim.owner.id);
        self.run_on(Some(worker), limit, |db| Box::pin(records::take_over(db, takeover))).await
    }

    async fn renew(&self, mut renewal: Renewal) -> Result<Vec<Owner>, StoreError> {
        // Worker by worker, so that each commits in one phase.
        let shards = self.0.pool.server.lock().shards.clone();
        let lists = shards.split(std::mem::take(&mut renewal.owners), |owner| owner.id);
        let renew =
            |(worker, owners)| self.renew_together(worker, Renewal { owners, ..renewal.clone() });
        let renewed = join_all(lists.into_iter().map(renew)).await;
        Ok(renewed.into_iter().collect::<Result<Vec<_>, _>>()?.concat())
    }

    async fn settle(&self, change: Change) -> Result<bool, StoreError> {
        self.batcher(change.response.len() > LARGE_WRITE).settle(change).await
    }

    async fn sweep(&self, batch: SweepBatch) -> Result<Swept, StoreError> {
        let step = self.run_on(Some(EVERY_WORKER), SWEEP_TIMEOUT, move |db| {
            Box::pin(async move {
                // First, so that a failure here loses no count.
                if batch.resume == 0 {
                    unless_contended(db.execute(db.sql().statement("sweep_leases")).await)?;
                    unless_contended(db.execute(db.sql().statement("restore_expiry")).await)?;
                }
                db.sweep(batch).await
            })
        });
        let (swept, commits) = step.await?;
        let mut last = self.0.last_sweep.lock();
        let others_write = commits.zip(last.0).is_some_and(|(now, then)| now.abs_diff(then) > 1);
        let pace = match self.0.dialect {
            Dialect::Sqlite => SweepPace::TakeTurns,
            _ if others_write && self.0.pool.round_trip < DISTANT => SweepPace::GiveWay,
            _ => SweepPace::Full,
        };
        *last = (swept.resume.and(commits), pace);
        Ok(swept)
    }

    fn sweep_pace(&self) -> SweepPace {
        self.0.last_sweep.lock().1
    }

    async fn count_open(&self) -> Result<Option<u64>, StoreError> {
        let rows = self.run_on(Some(EVERY_WORKER), SWEEP_TIMEOUT, |db| {
            db.load(db.sql().statement("count_open"))
        });
        only_row(rows.await?)?.int("total").map(Some)
    }

    fn keeps_steps(&self) -> bool {
        true
    }

    fn transaction_sql(&self) -> TransactionSql {
        TransactionSql::on(Arc::clone(&self.0.pool.server))
    }

    fn server_of(&self, id: RecordId) -> Worker {
        self.0.pool.server.lock().shards.worker_of(id)
    }

    fn note_drain(&self) {
        self.0.is_draining.store(true, Relaxed);
    }

    fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl fmt::Debug for DieselStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DieselStore").finish_non_exhaustive()
    }
}
