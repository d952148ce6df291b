//! The steps of an operation, as a handler or a job calls them.

#[cfg(feature = "diesel-store")]
mod transaction;

use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    engine::{claim::ClaimState, error::Error, journal::StepKind, step},
    key::IdempotencyKey,
    store::StoreError,
};

/// Lets a retry go on where the last attempt stopped. [`Claim`](crate::Claim) and
/// [`Attempt`](crate::Attempt) have these methods.
///
/// A step that returns `Ok` is saved before the call returns. A later attempt gets its value and
/// does not run it. The value is stored as JSON, sealed under the caller's key. With no key, a
/// step just runs. `docs/steps.md` has the rules.
///
/// The first step declares the **whole** handler or job safe to run again after a crash, so code
/// outside the steps must have no effect.
///
/// A step's name must be unique in its operation, and the same in every attempt. Steps run one at
/// a time. An operation has at most 1,000, whose names and values take at most 2 MiB.
///
/// Dropping a step's future counts as a crash in that step.
#[derive(Clone)]
pub struct Steps {
    pub(crate) state: Arc<ClaimState>,
    /// Why a request that has a key runs without a claim.
    pub(crate) unprotected: Option<StoreError>,
    #[cfg(feature = "diesel-store")]
    pub(crate) isolation: Option<crate::transaction::scripts::Isolation>,
}

impl Steps {
    pub(crate) fn new(state: Arc<ClaimState>) -> Self {
        Self {
            state,
            unprotected: None,
            #[cfg(feature = "diesel-store")]
            isolation: None,
        }
    }

    /// Refuses to promise "at most once" for a request that has no claim.
    pub(crate) fn require_protection(&self) -> Result<(), Error> {
        self.unprotected.clone().map_or(Ok(()), |error| Err(Error::StoreUnavailable(error)))
    }

    /// A step with no effect, such as reading a price or the time, whose value later steps must
    /// see unchanged. After a crash or an `Err` in it, it runs again.
    pub async fn step_read<T, E>(
        &self,
        name: &str,
        work: impl AsyncFnOnce() -> Result<T, E>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        step::run(&self.state, name, StepKind::Read, work).await
    }

    /// A call to a service that takes idempotency keys. Send it the key that `work` is given,
    /// which is `derive_key(name)`.
    ///
    /// After a crash or an `Err` in it, it runs again with the same key. So make the call's
    /// parameters from the request and from earlier steps alone. Return a decline as a value.
    pub async fn step_with_key<T, E>(
        &self,
        name: &str,
        work: impl AsyncFnOnce(IdempotencyKey) -> Result<T, E>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        let key = self.state.operation.seal.derive_key(name);
        step::run(&self.state, name, StepKind::WithKey, async move || work(key).await).await
    }

    /// Any other effect. After a crash or an `Err` in it, it never runs again: retries get
    /// `outcome_unknown` until an operator settles the step.
    pub async fn step_once<T, E>(
        &self,
        name: &str,
        work: impl AsyncFnOnce() -> Result<T, E>,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        self.require_protection()?;
        step::run(&self.state, name, StepKind::Once, work).await
    }

    /// Says, from inside a step that is about to return an `Err`, that nothing happened: the
    /// connection was refused, for example. The step may then run again, and leaves nothing open.
    pub fn step_had_no_effect(&self) {
        self.state.edit_steps(|steps| steps.had_no_effect = true);
    }
}
