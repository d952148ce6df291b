//! A job's handle on its claim.

use std::{marker::PhantomData, ops::Deref, sync::Arc};

use serde::Serialize;

use crate::{
    engine::{claim::ClaimState, error::Error, seal::Answer},
    key::IdempotencyKey,
    steps::Steps,
    store::RecordId,
};

/// What [`Claim`](crate::Claim) is to a handler, for a [`Manager`](crate::Manager)'s closure
/// whose result is `T`. It has the methods of [`Steps`] too.
pub struct Attempt<T> {
    steps: Steps,
    result: PhantomData<fn(T)>,
}

/// A result that cannot be serialized is omitted: the work is done all the same.
pub(super) fn answer_for<T: Serialize>(value: &T) -> Answer {
    let json = serde_json::to_vec(value).inspect_err(|_| {
        tracing::error!("a job's result cannot be written as JSON, and is omitted")
    });
    Answer { status: 200, head: Default::default(), body: json.ok().map(Into::into) }
}

impl<T> Deref for Attempt<T> {
    type Target = Steps;

    fn deref(&self) -> &Steps {
        &self.steps
    }
}

impl<T> Attempt<T> {
    pub(super) fn new(state: Arc<ClaimState>) -> Self {
        Self { steps: Steps::new(state), result: PhantomData }
    }

    /// The record id that logs and the binary show.
    pub fn id(&self) -> RecordId {
        self.state.operation.id()
    }

    /// 1 at first, and one more for each later run of the same job.
    pub fn attempt(&self) -> u32 {
        self.state.attempt
    }

    /// See [`Claim::derive_key`](crate::Claim::derive_key).
    pub fn derive_key(&self, label: &str) -> IdempotencyKey {
        self.state.derive_key(label)
    }

    /// See [`Claim::forbid_rerun`](crate::Claim::forbid_rerun).
    pub async fn forbid_rerun(&self) -> Result<(), Error> {
        self.state.forbid_rerun().await
    }

    /// Leaves the result unrecorded, so that the job can run again. The attempt's transaction
    /// then rolls back and fails. It does nothing after a rerun was forbidden, or after that
    /// transaction committed.
    pub fn release(&self) {
        self.state.ask_release();
    }
}

#[cfg(feature = "diesel-store")]
mod transactions {
    use super::{Attempt, Error, Serialize, answer_for};
    use crate::{
        engine::{claim::Commit, ending::ResponseClass},
        store::SupportedBackend,
        transaction::{
            convert::{BlockingError, CrossThread, TransactionError},
            core::Verdict,
            entry::{start_final, transact, transact_blocking},
            scripts::Isolation,
        },
    };

    impl<T: Serialize> Attempt<T> {
        /// Sets the isolation level of its transactions. Default: the connection's.
        #[must_use]
        pub fn isolation(mut self, level: Isolation) -> Self {
            self.steps.isolation = Some(level);
            self
        }

        /// Commits the writes of `work` and the record of its value together; see
        /// [`Claim::transaction`](crate::Claim::transaction). Use it in
        /// [`try_run`](crate::Manager::try_run), so that a failure lets the job run again.
        pub async fn transaction<C, E, Via>(
            &self,
            connection: &mut C,
            work: impl AsyncFnOnce(&mut C) -> Result<T, E>,
        ) -> Result<T, E>
        where
            C: diesel_async::AsyncConnection<Backend: SupportedBackend>,
            E: TransactionError<Via>,
        {
            let busy = start_final(&self.state, true)?;
            transact(busy, self.isolation, connection, work, |value| self.judge(value)).await
        }

        /// [`transaction`](Self::transaction) on a synchronous connection; see
        /// [`Claim::blocking_transaction`](crate::Claim::blocking_transaction).
        pub async fn blocking_transaction<C, E, ConnectError, Via>(
            &self,
            connect: impl FnOnce() -> Result<C, ConnectError> + Send + 'static,
            work: impl FnOnce(&mut C) -> Result<T, E> + Send + 'static,
        ) -> Result<T, E>
        where
            T: Send + 'static,
            C: diesel::Connection<Backend: SupportedBackend>,
            E: BlockingError<ConnectError, Via> + CrossThread<Via>,
        {
            let busy = start_final(&self.state, false)?;
            transact_blocking(busy, self.isolation, connect, work, |value| self.judge(value)).await
        }

        fn judge(&self, value: T) -> Result<(T, Verdict), Error> {
            let answer = Commit::Answer(answer_for(&value));
            Ok((value, Verdict::on_answer(&self.state, ResponseClass::Success, Some(answer))?))
        }
    }
}
