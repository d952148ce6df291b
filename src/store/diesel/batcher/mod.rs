//! Gathers waiting claims and changes so that they share a round trip and a commit.
//!
//! Nothing waits for a batch to fill: work leaves at once if there is room for another batch,
//! and a batch is whatever queued while there was none. Each worker of a Citus cluster has a queue
//! of its own, so that a batch commits on one worker and waits for no other.

mod lanes;
mod queue;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Instant,
};

use futures_util::{StreamExt, future::OptionFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use self::{
    lanes::{Lanes, Sent},
    queue::{Job, Jobs, Queue},
};
use super::{pool::Pool, shards::Worker};
use crate::store::{Begun, Change, Dialect, NewClaim, RecordId, StoreError, StoreErrorKind};

const MAX_QUEUED_CLAIMS: usize = 16_384;

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    arrived: Notify,
}

pub(super) struct Batcher {
    pool: Arc<Pool>,
    max_lanes: usize,
    queues: Mutex<BTreeMap<Worker, Arc<Shared>>>,
}

impl Batcher {
    /// It uses at most `max_lanes` of the pool's connections at once, or one for each worker.
    pub(super) fn new(pool: Arc<Pool>, max_lanes: usize) -> Self {
        Self { pool, max_lanes, queues: Mutex::default() }
    }

    fn queue_of(&self, id: RecordId) -> Arc<Shared> {
        let worker = self.pool.server.lock().shards.worker_of(id);
        let start = || {
            let (shared, pool) = (Arc::<Shared>::default(), Arc::clone(&self.pool));
            crate::runtime::spawn(dispatch(Arc::clone(&shared), pool, worker, self.max_lanes));
            shared
        };
        Arc::clone(self.queues.lock().entry(worker).or_insert_with(start))
    }

    pub(super) async fn begin(&self, claim: Arc<NewClaim>) -> Result<Begun, StoreError> {
        self.submit(claim.owner.id, claim, MAX_QUEUED_CLAIMS, |queue| &mut queue.claims).await
    }

    /// Never refused: each change belongs to a claim, and those are bounded.
    pub(super) async fn settle(&self, change: Change) -> Result<bool, StoreError> {
        self.submit(change.owner.id, change, usize::MAX, |queue| &mut queue.changes).await
    }

    async fn submit<In, Out>(
        &self,
        id: RecordId,
        input: In,
        bound: usize,
        line: fn(&mut Queue) -> &mut VecDeque<Job<In, Out>>,
    ) -> Result<Out, StoreError> {
        let (reply, answer) = oneshot::channel();
        let job = Job { input, queued: Instant::now(), reply };
        let shared = self.queue_of(id);
        {
            let mut queue = shared.queue.lock();
            let line = line(&mut queue);
            if line.len() >= bound {
                return Err(StoreError::new(StoreErrorKind::Overloaded, "its queue is full"));
            }
            line.push_back(job);
        }
        shared.arrived.notify_one();
        answer.await.map_err(|gone| StoreError::new(StoreErrorKind::Failed, gone))?
    }
}

impl Drop for Batcher {
    fn drop(&mut self) {
        for shared in self.queues.get_mut().values() {
            shared.queue.lock().closed = true;
            shared.arrived.notify_one();
        }
    }
}

async fn dispatch(shared: Arc<Shared>, pool: Arc<Pool>, worker: Worker, max_lanes: usize) {
    let dialect = pool.server.lock().sql.dialect;
    let (mut lanes, mut busy) = (Lanes::new(dialect, pool.round_trip), FuturesUnordered::new());
    loop {
        let share = (max_lanes / pool.server.lock().shards.workers()).max(1);
        let opens_at = lanes.next_opens_at(busy.len()).filter(|_| busy.len() < share);
        let open = opens_at.is_some_and(|at| at <= Instant::now());
        if open {
            let mut queue = shared.queue.lock();
            if let Some(jobs) = queue.next_batch(lanes.max_rows()) {
                // There a batch is one statement, which can write in only one way.
                let jobs = if dialect == Dialect::Mysql { queue.keep_one_kind(jobs) } else { jobs };
                lanes.note_start(jobs.len());
                busy.push(send(&shared, &pool, worker, jobs, dialect != Dialect::Sqlite));
                continue;
            } else if queue.closed && busy.is_empty() {
                return;
            }
        }
        // With no lane open, arrivals need not wake this thread.
        let reopened = opens_at.filter(|_| !open).map(|at| tokio::time::sleep_until(at.into()));
        tokio::select! {
            biased;
            Some(sent) = busy.next() => lanes.note_end(&sent),
            () = shared.arrived.notified(), if open => {}
            Some(()) = OptionFuture::from(reopened) => {}
        }
    }
}

/// Writes one batch and answers its jobs.
async fn send(
    shared: &Shared,
    pool: &Arc<Pool>,
    worker: Worker,
    jobs: Jobs,
    locks_rows: bool,
) -> Sent {
    let (started, (batch, limit)) = (Instant::now(), jobs.batch());
    let written = pool
        .run(Some(worker), limit, move |db| Box::pin(async move { db.write(&batch).await }))
        .await;
    let sent = Sent { written: written.is_ok(), took: started.elapsed(), limit };
    let blames_a_row = |error: &StoreError| {
        error.kind() == StoreErrorKind::Rejected || error.is_contended() && locks_rows
    };
    match written {
        Ok(written) => jobs.answer(written),
        Err(error) if blames_a_row(&error) && jobs.len() > 1 && jobs.are_wanted() => {
            shared.queue.lock().retry_in_halves(jobs);
        }
        Err(error) => jobs.fail(&error),
    }
    sent
}
