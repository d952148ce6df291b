//! A claim that commits after its request got 503 must not become an unknown outcome.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use actix_web_idempotency::{Abandoned, Error, Job, Manager, store::*};
use parking_lot::Mutex;

use crate::{chaos::setting, fixture::*, server::Server};

on_databases!(on_own_server [postgres]: handler_runs_after_synchronous_standby_returns);

/// `OUTAGE_SECONDS` sets how long the standby is away.
async fn handler_runs_after_synchronous_standby_returns(db: Database) {
    let (lab, store) = (Lab::start(&db).await, db.store().await);
    let mut requests: Vec<_> =
        (0..8).map(|index| lab.post(["/strict", "/lab"][index % 2], index)).collect();
    // The retry of a released key is a takeover.
    requests.push(lab.post("/lab", "released"));
    requests[8].with("x-status", 502).with("x-tag", "").send().await.ran(502);
    db.require_synchronous_standby().await;

    let outage = tokio::time::sleep(Duration::from_secs(setting("OUTAGE_SECONDS", 12) as u64));
    for response in join_all(requests.iter().map(Call::send)).await {
        response.rejected(503, "store_unavailable");
    }
    outage.await;
    let _standby = Server::standby_of(db.server());

    for response in join_all(requests.iter().map(Call::until_settled)).await {
        response.ran(201);
    }
    eventually("readiness passes", async || store.check().await.is_ok()).await;
}

/// Holds back claims and takeovers as a slow network would, and reports them as failed.
#[derive(Default)]
struct DelayingStore {
    rows: MemoryStore,
    delays_claims: AtomicBool,
    delays_takeovers: AtomicBool,
    changes_fail: AtomicBool,
    delayed: Mutex<(Vec<Arc<NewClaim>>, Vec<Takeover>)>,
    /// Set once a row with no owner was written, which cancels a delayed write.
    has_cancelled: AtomicBool,
}

impl DelayingStore {
    async fn deliver_delayed_writes(&self) {
        self.delays_claims.store(false, SeqCst);
        self.delays_takeovers.store(false, SeqCst);
        let (claims, takeovers) = std::mem::take(&mut *self.delayed.lock());
        for claim in claims {
            self.rows.begin(claim).await.unwrap();
        }
        for takeover in takeovers {
            self.rows.take_over(takeover).await.unwrap();
        }
    }
}

impl Store for DelayingStore {
    async fn begin(&self, claim: Arc<NewClaim>) -> Result<Begun, StoreError> {
        let is_held = claim.state.is_held();
        if is_held && self.delays_claims.load(SeqCst) {
            self.delayed.lock().0.push(claim);
            return Err(StoreError::new(StoreErrorKind::Failed, "timed out"));
        }
        let begun = self.rows.begin(claim).await?;
        self.has_cancelled.fetch_or(!is_held && begun == Begun::Claimed, SeqCst);
        Ok(begun)
    }

    async fn take_over(&self, takeover: Takeover) -> Result<bool, StoreError> {
        let is_held = takeover.claim.state.is_held();
        if is_held && self.delays_takeovers.load(SeqCst) {
            self.delayed.lock().1.push(takeover);
            return Err(StoreError::new(StoreErrorKind::Failed, "timed out"));
        }
        let is_applied = self.rows.take_over(takeover).await?;
        self.has_cancelled.fetch_or(!is_held && is_applied, SeqCst);
        Ok(is_applied)
    }

    async fn renew(&self, renewal: Renewal) -> Result<Vec<Owner>, StoreError> {
        self.rows.renew(renewal).await
    }

    async fn settle(&self, change: Change) -> Result<bool, StoreError> {
        if self.changes_fail.load(SeqCst) {
            return Err(StoreError::new(StoreErrorKind::Unreachable, "connection refused"));
        }
        self.rows.settle(change).await
    }

    async fn sweep(&self, batch: SweepBatch) -> Result<Swept, StoreError> {
        self.rows.sweep(batch).await
    }
}

#[tokio::test]
async fn write_that_arrives_after_its_release_has_no_effect() {
    for on_abandoned in [Abandoned::RunAgainIfSafe, Abandoned::Refuse] {
        for is_takeover in [false, true] {
            let store = Arc::<DelayingStore>::default();
            let app = App::start(settings(store.clone()).on_abandoned(on_abandoned));
            let request = app.post("/", "k");
            if is_takeover {
                request.with("x-status", 502).send().await.ran(502);
            }
            store.delays_claims.store(!is_takeover, SeqCst);
            store.delays_takeovers.store(is_takeover, SeqCst);
            request.send().await.rejected(503, "store_unavailable");
            eventually("the write is cancelled", async || store.has_cancelled.load(SeqCst)).await;
            store.deliver_delayed_writes().await;
            request.send().await.ran(201);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn backlog_of_releases_stops_new_claims_and_loses_none() {
    let store = Arc::<DelayingStore>::default();
    let manager = Manager::builder(store.clone()).namespace("jobs").build().unwrap();
    let run_job = async |index: usize| manager.run(Job::new(index.to_string()), async |_| ()).await;
    store.delays_claims.store(true, SeqCst);
    store.changes_fail.store(true, SeqCst);
    let mut job_count = 0;
    eventually("claims are no longer sent", async || {
        let sent_count = store.delayed.lock().0.len();
        for result in join_all((job_count..job_count + 500).map(run_job)).await {
            std::assert_matches!(result, Err(Error::StoreUnavailable(_)));
        }
        job_count += 500;
        store.delayed.lock().0.len() == sent_count
    })
    .await;

    store.deliver_delayed_writes().await;
    store.changes_fail.store(false, SeqCst);
    for index in 0..job_count {
        eventually("the job runs", async || match run_job(index).await {
            Err(error) if error.is_retryable() => false,
            result => !result.unwrap().replayed,
        })
        .await;
    }
}
