//! The transaction on a synchronous Diesel connection.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    time::Duration,
};

use diesel::{
    Connection, QueryResult,
    connection::{TransactionManager, TransactionManagerStatus},
    result::Error as DieselError,
};
use tokio::sync::oneshot;

use super::{
    core::{Driver, DriverError, Transaction, TransactionEvent, Verdict},
    diesel_driver,
    scripts::Isolation,
};
use crate::{
    engine::{claim::Busy, error::Error},
    runtime,
    store::{Dialect, Statement, SupportedBackend},
};

/// How long the transaction waits for its caller's thread, which may itself be blocked waiting
/// for that transaction's connection.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Blocking<'a, C>(pub(crate) &'a mut C);

impl<C: Connection> Blocking<'_, C> {
    fn status(&mut self) -> &mut TransactionManagerStatus {
        C::TransactionManager::transaction_manager_status_mut(self.0)
    }
}

impl<C: Connection<Backend: SupportedBackend>> Driver for Blocking<'_, C> {
    const DIALECT: Dialect = diesel_driver::dialect::<C::Backend>();
    type Error = DieselError;

    async fn run<'a>(&'a mut self, sql: &'a str) -> QueryResult<()> {
        self.0.batch_execute(sql)
    }

    async fn execute<'a>(&'a mut self, statement: Statement<'a>) -> QueryResult<usize> {
        self.0.execute_returning_count(&statement)
    }

    fn nesting(&mut self) -> QueryResult<(u32, bool)> {
        diesel_driver::nesting(self.status())
    }

    fn set_depth(&mut self, depth: u32, because: TransactionEvent) {
        diesel_driver::set_depth(self.status(), depth);
        self.0.instrumentation().on_connection_event(diesel_driver::event(because));
    }

    fn mark_broken(&mut self) {
        self.status().set_in_error();
    }

    fn abandon(&mut self, roll_back: &str) {
        let _ = self.0.batch_execute(roll_back);
        self.mark_broken();
    }
}

/// Like the async form, with one blocking thread for the whole of it: a transaction that needed a
/// second could starve behind threads that wait for its connection.
///
/// `judge` runs on the caller's thread, so what it makes need not be `Send`. Blocking work cannot
/// be cut off, but it rolls back when it finds its caller gone.
pub(crate) async fn run<C, R, T, E>(
    busy: Busy,
    isolation: Option<Isolation>,
    connect: impl FnOnce() -> Result<C, E> + Send + 'static,
    work: impl FnOnce(&mut C) -> Result<R, E> + Send + 'static,
    judge: impl FnOnce(R) -> Result<(T, Verdict), Error>,
) -> QueryResult<Result<T, E>>
where
    C: Connection<Backend: SupportedBackend>,
    R: Send + 'static,
    E: Send + 'static,
{
    let ((send_value, value), (send_verdict, verdict)) = (oneshot::channel(), oneshot::channel());
    let (span, claim) = (tracing::Span::current(), std::sync::Arc::clone(&busy.0));
    let transact = async move {
        let mut connection = match connect() {
            Ok(connection) => connection,
            Err(error) => return Ok(Err(error)),
        };
        let mut transaction =
            Transaction::begin(Blocking(&mut connection), &busy.0, isolation).await?;
        let worked = catch_unwind(AssertUnwindSafe(|| work(transaction.driver.0)));
        let worked = worked.map(|worked| worked.map(|value| drop(send_value.send(value))));
        if let Ok(Ok(())) = worked
            && let Some(Ok(verdict)) = runtime::timeout(VERDICT_TIMEOUT, verdict).await
        {
            return transaction.finish(verdict).await.map(Ok);
        }
        transaction.roll_back().await;
        match worked.unwrap_or_else(|panic| resume_unwind(panic)) {
            Ok(()) => Err(DieselError::carrying(Error::Overloaded)),
            Err(error) => Ok(Err(error)),
        }
    };
    let thread =
        tokio::task::spawn_blocking(move || span.in_scope(|| futures_executor::block_on(transact)));
    claim.crash_point().await;
    let judged = value.await.map_err(|_| Error::ShuttingDown).and_then(judge);
    // With no verdict, the thread rolls back.
    let output = judged.map(move |(output, verdict)| {
        let _ = send_verdict.send(verdict);
        output
    });
    let ended = thread.await.unwrap_or_else(|failure| match failure.try_into_panic() {
        Ok(panic) => resume_unwind(panic),
        Err(_) => Err(DieselError::carrying(Error::ShuttingDown)),
    });
    match (ended, output) {
        (Ok(Ok(())), Ok(output)) => Ok(Ok(output)),
        (Ok(Err(error)), _) => Ok(Err(error)),
        (Err(error), Ok(_) | Err(Error::ShuttingDown)) => Err(error),
        (_, Err(refusal)) => Err(DieselError::carrying(refusal)),
    }
}
