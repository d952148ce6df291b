//! Admitting operations, and waiting for them when the process is told to stop.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::{
    budget::{Budget, Share},
    identity::Caller,
};
use crate::{runtime, store::AnyStore};

/// Every gate in the process. Draining only one of several would lose the others' records.
static GATES: Mutex<Vec<Weak<Gate>>> = Mutex::new(Vec::new());

/// Counts one engine's running operations, for `max_running` and for a drain.
pub(crate) struct Gate {
    running: Arc<Budget>,
    /// The operations that began before a drain, and handlers whose client has disconnected.
    drain_blockers: TaskTracker,
    /// The operations that began while a drain waited for `drain_blockers`. It waits for these too,
    /// since their clients may yet disconnect. It cannot wait for still later ones, which under load
    /// would never all have ended.
    late_operations: TaskTracker,
    /// The final writes that have not committed. They need no actix worker, only the process.
    pending_writes: TaskTracker,
    is_draining: AtomicBool,
    is_stopping: AtomicBool,
    store: Arc<dyn AnyStore>,
    drain_timeout: Duration,
}

/// What one operation holds from before its claim until its final write.
pub(super) struct Admission {
    pub(super) gate: Arc<Gate>,
    /// `None` if `max_running` is reached, in which case the operation may only replay.
    pub(super) permit: Option<Share>,
    pub(super) is_during_drain: bool,
    _drain_token: Option<TaskTrackerToken>,
}

impl Gate {
    pub(super) fn open(
        limit: usize,
        store: Arc<dyn AnyStore>,
        drain_timeout: Duration,
    ) -> Arc<Self> {
        let gate = Arc::new(Self {
            running: Budget::new(limit),
            drain_blockers: TaskTracker::new(),
            late_operations: TaskTracker::new(),
            pending_writes: TaskTracker::new(),
            is_draining: false.into(),
            is_stopping: false.into(),
            store,
            drain_timeout,
        });
        let mut gates = GATES.lock();
        // Pruning only when full keeps building many engines linear.
        if gates.len() == gates.capacity() {
            gates.retain(|gate| gate.strong_count() > 0);
            let live = gates.len();
            gates.reserve(live);
        }
        gates.push(Arc::downgrade(&gate));
        gate
    }

    pub(super) fn admit(self: &Arc<Self>, caller: Caller) -> Admission {
        // Each token is taken before its flag is read, so a drain that advances now waits for it.
        let mut drain_token = Some(self.block_drain());
        let is_during_drain = self.is_draining();
        if is_during_drain {
            let late_token = self.late_operations.token();
            drain_token = (!self.is_stopping.load(SeqCst)).then_some(late_token);
        }
        let permit = self.running.try_take(caller, 1);
        Admission { gate: Arc::clone(self), permit, is_during_drain, _drain_token: drain_token }
    }

    /// A drain waits until the token is dropped.
    pub(crate) fn block_drain(&self) -> TaskTrackerToken {
        self.drain_blockers.token()
    }

    /// After a drain, the process does not exit until the token is dropped.
    pub(super) fn track_write(&self) -> TaskTrackerToken {
        self.pending_writes.token()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.load(SeqCst)
    }

    /// Drains every engine on this one's store.
    pub(crate) async fn drain(&self) {
        drain(|gate| gate.store.identity() == self.store.identity()).await;
    }
}

async fn drain(is_selected: impl Fn(&Gate) -> bool) {
    let mut gates: Vec<_> = GATES.lock().iter().filter_map(Weak::upgrade).collect();
    gates.retain(|gate| is_selected(gate));
    for gate in &gates {
        gate.store.note_drain();
        gate.is_draining.store(true, SeqCst);
    }
    let timeout = gates.iter().map(|gate| gate.drain_timeout).max().unwrap_or_default();
    let pending_writes = gates.iter().map(|gate| gate.pending_writes.clone()).collect();
    runtime::drop_at_exit(|| FlushOnExit { pending_writes, timeout });

    let started = Instant::now();
    let mut blockers: Vec<_> = gates.iter().map(|gate| gate.drain_blockers.clone()).collect();
    wait_until_empty(&blockers, timeout).await;
    for gate in &gates {
        gate.is_stopping.store(true, SeqCst);
        blockers.push(gate.late_operations.clone());
    }
    let unfinished_count =
        wait_until_empty(&blockers, timeout.saturating_sub(started.elapsed())).await;
    if unfinished_count > 0 {
        tracing::warn!(unfinished_count, "shutting down with keyed operations unfinished");
    }
}

/// Returns the number of tokens that are left after `timeout`.
async fn wait_until_empty(trackers: &[TaskTracker], timeout: Duration) -> usize {
    let all_empty = async {
        // An empty tracker may get a new token while another is awaited.
        while let Some(tracker) = trackers.iter().find(|tracker| !tracker.is_empty()) {
            tracker.close();
            tracker.wait().await;
        }
    };
    match runtime::timeout(timeout, all_empty).await {
        Some(()) => 0,
        None => trackers.iter().map(TaskTracker::len).sum(),
    }
}

/// Blocks the return from `main` until the records of requests served after a drain are written.
struct FlushOnExit {
    pending_writes: Vec<TaskTracker>,
    timeout: Duration,
}

impl Drop for FlushOnExit {
    fn drop(&mut self) {
        let (pending_writes, timeout) = (std::mem::take(&mut self.pending_writes), self.timeout);
        let (sender, receiver) = mpsc::channel();
        runtime::spawn(
            async move { sender.send(wait_until_empty(&pending_writes, timeout).await) },
        );
        if let Ok(unwritten_count @ 1..) = receiver.recv() {
            tracing::error!(
                unwritten_count,
                "exiting with idempotency records unwritten after drain_timeout ({timeout:?})"
            );
        }
    }
}

/// Drains every engine in the process once it is told to stop.
pub(crate) fn shutdown_signal() -> impl Future<Output = ()> + Send + 'static {
    let signal = runtime::termination();
    async {
        signal.await;
        drain(|_| true).await;
    }
}
