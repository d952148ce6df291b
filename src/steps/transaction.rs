//! Steps that write to the application's database.

use serde::{Serialize, de::DeserializeOwned};

use super::Steps;
use crate::{
    engine::{
        claim::Commit,
        error::Error,
        journal::StepKind,
        step::{self, Opened},
    },
    store::SupportedBackend,
    transaction::{
        convert::{BlockingError, CrossThread, TransactionError},
        core::Verdict,
        entry::{convert, transact, transact_blocking},
    },
};

impl Steps {
    /// Writes to the application's database. The step's value commits with them, so after a
    /// crash or an `Err` they are rolled back and it runs again.
    ///
    /// `connection` is as for [`Claim::transaction`](crate::Claim::transaction).
    pub async fn step_transaction<C, T, E, Via>(
        &self,
        name: &str,
        connection: &mut C,
        work: impl AsyncFnOnce(&mut C) -> Result<T, E>,
    ) -> Result<T, E>
    where
        C: diesel_async::AsyncConnection<Backend: SupportedBackend>,
        T: Serialize + DeserializeOwned,
        E: TransactionError<Via>,
    {
        match step::open(&self.state, name, StepKind::Transaction, true).map_err(convert)? {
            Opened::Saved(value) => Ok(value),
            Opened::Run { busy, .. } => {
                transact(busy, self.isolation, connection, work, |value| {
                    self.judge_step(name, value)
                })
                .await
            }
        }
    }

    /// [`step_transaction`](Self::step_transaction) on a synchronous connection, as for
    /// [`Claim::blocking_transaction`](crate::Claim::blocking_transaction).
    pub async fn blocking_step_transaction<C, T, E, ConnectError, Via>(
        &self,
        name: &str,
        connect: impl FnOnce() -> Result<C, ConnectError> + Send + 'static,
        work: impl FnOnce(&mut C) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E>
    where
        C: diesel::Connection<Backend: SupportedBackend>,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: BlockingError<ConnectError, Via> + CrossThread<Via>,
    {
        match step::open(&self.state, name, StepKind::Transaction, false).map_err(convert)? {
            Opened::Saved(value) => Ok(value),
            Opened::Run { busy, .. } => {
                let judge = |value| self.judge_step(name, value);
                transact_blocking(busy, self.isolation, connect, work, judge).await
            }
        }
    }

    fn judge_step<T>(&self, name: &str, value: T) -> Result<(T, Verdict), Error>
    where
        T: Serialize + DeserializeOwned,
    {
        let (value, sealed) = step::seal(&self.state, name, value)?;
        Ok((value, Verdict { commit: Some(Commit::Step(sealed)), is_success: true }))
    }
}
