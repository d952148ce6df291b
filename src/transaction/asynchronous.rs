//! The transaction on a diesel-async connection.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::pin,
};

use diesel::{QueryResult, connection::TransactionManagerStatus, result::Error as DieselError};
use diesel_async::{AsyncConnection, TransactionManager};
use futures_util::{FutureExt, future::OptionFuture};

use super::{
    core::{Driver, DriverError, Transaction, TransactionEvent, Verdict},
    diesel_driver,
    scripts::Isolation,
};
use crate::{
    engine::{claim::Busy, error::Error},
    store::{Dialect, Statement, SupportedBackend},
};

pub(crate) struct Async<'a, C>(pub(crate) &'a mut C);

impl<C: AsyncConnection> Async<'_, C> {
    fn status(&mut self) -> &mut TransactionManagerStatus {
        C::TransactionManager::transaction_manager_status_mut(self.0)
    }

    /// Waits out a SQLite query whose future was dropped. Until it ends, diesel-async panics at
    /// any look at the connection.
    async fn wait_for_dropped_query(&mut self) {
        while catch_unwind(AssertUnwindSafe(|| drop(self.status().transaction_depth()))).is_err() {
            let _ = self.0.batch_execute("SELECT 1").await;
        }
    }
}

// The futures are boxed, or the compiler cannot prove that a caller's future is `Send`.
impl<C: AsyncConnection<Backend: SupportedBackend>> Driver for Async<'_, C> {
    const DIALECT: Dialect = diesel_driver::dialect::<C::Backend>();
    type Error = DieselError;

    fn run<'a>(&'a mut self, sql: &'a str) -> impl Future<Output = QueryResult<()>> + Send + 'a {
        self.0.batch_execute(sql).boxed()
    }

    fn execute<'a>(
        &'a mut self,
        statement: Statement<'a>,
    ) -> impl Future<Output = QueryResult<usize>> + Send + 'a {
        async move { self.0.execute_returning_count(statement).await }.boxed()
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
        if Self::DIALECT == Dialect::Sqlite {
            // Its write lock would keep every key out, and its calls run on other threads.
            futures_executor::block_on(tokio::task::unconstrained(async {
                self.wait_for_dropped_query().await;
                let _ = self.0.batch_execute(roll_back).await;
            }));
        } else {
            // One poll sends it, which frees the locks before the pool next looks.
            let _ = self.0.batch_execute(roll_back).now_or_never();
        }
        self.mark_broken();
    }
}

/// Runs `work` in a transaction. `judge` turns its value into the caller's, and says what to
/// commit. The outer error is the transaction's own.
pub(crate) async fn run<C, R, T, E>(
    busy: Busy,
    isolation: Option<Isolation>,
    connection: &mut C,
    work: impl AsyncFnOnce(&mut C) -> Result<R, E>,
    judge: impl FnOnce(R) -> Result<(T, Verdict), Error>,
) -> QueryResult<Result<T, E>>
where
    C: AsyncConnection<Backend: SupportedBackend>,
{
    let claim = &*busy.0;
    let mut transaction = Transaction::begin(Async(connection), claim, isolation).await?;
    let ended = {
        let connection = &mut *transaction.driver.0;
        let work = AssertUnwindSafe(async {
            let value = work(connection).await;
            claim.crash_point().await;
            value.map(judge)
        })
        .catch_unwind();
        let mut slot = pin!(Some(work));
        let ended = tokio::select! {
            biased;
            why = claim.wait_until_cut_off() => Err(Ok(why)),
            Some(ended) = OptionFuture::from(slot.as_mut().as_pin_mut()) => ended.map_err(Err),
        };
        // Dropping a SQLite query in flight panics on an actix worker.
        let _ = catch_unwind(AssertUnwindSafe(|| slot.set(None)));
        ended
    };
    match ended {
        Ok(Ok(Ok((value, verdict)))) => transaction.finish(verdict).await.map(|()| Ok(value)),
        Ok(Ok(Err(error))) => {
            transaction.roll_back().await;
            Err(DieselError::carrying(error))
        }
        Ok(Err(error)) => {
            transaction.roll_back().await;
            Ok(Err(error))
        }
        Err(cut_off_or_panic) => {
            transaction.driver.wait_for_dropped_query().await;
            // Left to a pool, the locks would stay until the connection's next checkout.
            transaction.abort().await;
            drop(transaction);
            drop(busy);
            let why = cut_off_or_panic.unwrap_or_else(|panic| resume_unwind(panic));
            // The supervisor drops the work here, unless it runs on a task of its own.
            tokio::task::yield_now().await;
            Err(DieselError::carrying(why))
        }
    }
}
