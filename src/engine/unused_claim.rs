//! Releasing a claim whose work never started, so that a retry does not find an unknown outcome.
//!
//! A claim that timed out may commit at any later time, for example when a synchronous standby
//! returns. Finding no row therefore proves nothing. The release is complete only once it has
//! applied, or once another write has made the claim's own write impossible.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::{storage::Storage, writer::pauses_up_to};
use crate::{
    runtime,
    store::{Begun, Change, NewClaim, State, StoreError, StoreErrorKind, Takeover},
};

/// With this many releases being retried, no further claim is sent. That bounds their memory
/// without abandoning any.
const MAX_RETRIED_RELEASES: usize = 4_096;

/// A claim that has committed or may still commit, and whose work will not run.
pub(super) struct UnusedClaim {
    pub(super) claim: Arc<NewClaim>,
    /// Set if the unconfirmed write was a takeover.
    pub(super) takeover: Option<Takeover>,
    pub(super) release: Change,
}

pub(super) struct ClaimReleaser {
    storage: Arc<Storage>,
    retried_releases: TaskTracker,
}

impl ClaimReleaser {
    pub(super) fn new(storage: Arc<Storage>) -> Self {
        Self { storage, retried_releases: TaskTracker::new() }
    }

    pub(super) fn check_capacity(&self) -> Result<(), StoreError> {
        (self.retried_releases.len() < MAX_RETRIED_RELEASES).ok_or_else(|| {
            let message =
                format!("{MAX_RETRIED_RELEASES} unconfirmed claims wait for their release");
            StoreError::new(StoreErrorKind::Unreachable, message)
        })
    }

    pub(super) async fn release(&self, unused: UnusedClaim) {
        let settings = &self.storage.settings;
        let started = Instant::now();
        let mut retry_token = None;
        for delay in pauses_up_to(settings.max_write_backoff()) {
            match self.try_release(&unused).await {
                Ok(true) => return,
                Err(error) if started.elapsed() > settings.write_retry_limit() => {
                    let record_id = unused.claim.owner.id;
                    return tracing::error!(%record_id, %error, "cannot release an unused claim");
                }
                Ok(false) | Err(_) => {}
            }
            retry_token.get_or_insert_with(|| self.retried_releases.token());
            runtime::sleep(delay).await;
        }
    }

    /// Returns whether the claim is gone and can no longer commit.
    async fn try_release(&self, unused: &UnusedClaim) -> Result<bool, StoreError> {
        let UnusedClaim { claim, takeover, release } = unused;
        if self.storage.settle(release.clone()).await? {
            return Ok(true);
        }
        // An expired row counts as absent, and yet makes a late insert fail.
        let tombstone = NewClaim {
            state: State::Released,
            ttl: Duration::ZERO,
            max_read: 0,
            ..NewClaim::clone(claim)
        };
        let record = match self.storage.begin(Arc::new(tombstone.clone())).await {
            Ok(Begun::Found(record)) => record,
            Ok(Begun::Claimed) => return Ok(true),
            // The claim's own write meets the same error.
            Err(error)
                if matches!(
                    error.kind(),
                    StoreErrorKind::Rejected | StoreErrorKind::Unreadable
                ) =>
            {
                return Ok(true);
            }
            Err(error) => return Err(error),
        };
        match takeover {
            _ if release.applies_to(&record) => Ok(false),
            // Replacing the token that the takeover expects makes a late copy of it fail.
            Some(takeover) if takeover.applies_to(&record) => {
                let claim = Arc::new(match release.to {
                    Some(state) => NewClaim { state, ttl: claim.ttl, ..tombstone },
                    None => tombstone,
                });
                self.storage.take_over(Takeover { claim, ..takeover.clone() }).await
            }
            _ => Ok(true),
        }
    }
}
