//! Stopping a handler as a crash would, for the `testing` feature.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, OnceLock},
    task::Poll,
};

use super::claim::ClaimState;

/// Put in a request's extensions, it stops the handler where it waits for the `at`th time.
#[derive(Clone)]
pub(crate) struct CrashPlan {
    pub(crate) at: usize,
    /// Set once the handler runs.
    pub(crate) started: Arc<OnceLock<()>>,
    /// Set once the handler is stopped. The flag is true if it had returned by then.
    pub(crate) stopped: Arc<OnceLock<(Arc<ClaimState>, bool)>>,
}

pub(crate) async fn run<T>(
    plan: Option<CrashPlan>,
    claim: Arc<ClaimState>,
    work: impl Future<Output = T>,
) -> T {
    let Some(plan) = plan else { return work.await };
    claim.enable_crash_points();
    plan.started.get_or_init(|| ());
    let (mut work, mut waits, mut returned) = (pin!(work), 0, false);
    poll_fn(|cx| {
        // An open transaction still has to roll back, as a lost connection's would.
        let polled = if returned { Poll::Pending } else { work.as_mut().poll(cx) };
        // Its return counts too, since the record is still to be written.
        (waits, returned) = (waits + 1, returned || polled.is_ready());
        if waits < plan.at || !claim.crash() {
            return polled;
        }
        plan.stopped.get_or_init(|| (Arc::clone(&claim), returned));
        Poll::Pending
    })
    .await
}
