//! Stopping a claim's work: at its timeout, when its row is lost, or for a crash test.

use futures_util::future::select_all;

use super::{ClaimState, Progress};
use crate::engine::error::Error;

impl ClaimState {
    /// Has the work cut off, which starts with the rollback of any open transaction.
    pub(in crate::engine) fn stop(&self, why: Error) {
        self.progress.lock().cut_off.get_or_insert(why);
        self.changed.notify_waiters();
    }

    /// Resolves when the work is to be dropped now.
    pub(in crate::engine) async fn wait_until_stopped(&self) -> Error {
        self.wait_for(|progress| {
            progress.cut_off.clone().filter(|_| progress.open_transactions == 0)
        })
        .await
    }

    /// Resolves when this claim's transaction must roll back.
    #[cfg_attr(not(feature = "diesel-store"), expect(dead_code))]
    pub(crate) async fn wait_until_cut_off(&self) -> Error {
        let each = self.lineage().map(|claim| Box::pin(claim.wait_for(|it| it.cut_off.clone())));
        select_all(each).await.0
    }

    /// Lets a crash test stop the work here, even on a store that never makes it wait.
    pub(crate) async fn crash_point(&self) {
        if cfg!(feature = "testing")
            && self.lineage().any(|claim| claim.progress.lock().has_crash_points)
        {
            tokio::task::yield_now().await;
        }
    }

    #[cfg(feature = "testing")]
    pub(in crate::engine) fn enable_crash_points(&self) {
        self.progress.lock().has_crash_points = true;
    }

    /// Spares the work any further crash. A real one would close the connection of a transaction
    /// that the application runs itself, and a crash test cannot.
    #[cfg_attr(not(feature = "diesel-store"), expect(dead_code))]
    pub(crate) fn end_crash_points(&self) {
        self.progress.lock().has_crash_points = false;
    }

    /// Has the work cut off for a crash test, unless it is spared.
    #[cfg(feature = "testing")]
    pub(in crate::engine) fn crash(&self) -> bool {
        let mut progress = self.progress.lock();
        if progress.has_crash_points {
            progress.cut_off.get_or_insert(Error::TimedOut);
            self.changed.notify_waiters();
        }
        progress.has_crash_points || progress.cut_off.is_some()
    }

    #[cfg(feature = "testing")]
    pub(crate) async fn wait_until_idle(&self) {
        self.wait_for(|progress| progress.activity.is_none().then_some(())).await;
    }

    async fn wait_for<T>(&self, check: impl Fn(&Progress) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = check(&self.progress.lock()) {
                return found;
            }
            changed.await;
        }
    }
}
