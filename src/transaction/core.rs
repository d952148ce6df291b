//! One transaction for one claim, on any driver.

use std::time::Duration;

use super::scripts::{Isolation, Scripts};
use crate::{
    engine::{
        claim::{ClaimState, Commit},
        ending::{Ending, Outcome, ResponseClass},
        error::Error,
    },
    runtime,
    store::{Change, Dialect, Statement, StoreError},
};

/// What PostgreSQL's statement raises when it finds no such claim.
pub(crate) const NOT_HELD: &str = "idempotency claim is not held";

/// What a transaction needs of the application's connection.
pub(crate) trait Driver: Send {
    const DIALECT: Dialect;
    type Error: DriverError;

    /// Sends SQL that has no parameters.
    fn run<'a>(
        &'a mut self,
        sql: &'a str,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send + 'a;

    /// Returns the number of rows that it matched.
    fn execute<'a>(
        &'a mut self,
        statement: Statement<'a>,
    ) -> impl Future<Output = Result<usize, Self::Error>> + Send + 'a;

    /// How many transactions and savepoints the driver takes to be open, and whether the first is
    /// a test's.
    fn nesting(&mut self) -> Result<(u32, bool), Self::Error>;

    /// Tells the driver, and so its pool, how many are open.
    fn set_depth(&mut self, depth: u32, because: TransactionEvent);

    /// Makes a pool discard the connection.
    fn mark_broken(&mut self);

    /// Sends `roll_back` from a destructor, where nothing can be awaited, and marks it broken.
    fn abandon(&mut self, roll_back: &str);
}

/// A driver's error, which is also how ours reach the application.
pub(crate) trait DriverError: Send + Sized {
    fn carrying(error: Error) -> Self;

    fn already_in_transaction() -> Self;

    /// What it means when the record or the commit fails with it.
    fn classify(self) -> Failure<Self>;
}

/// Why a commit did not happen, or may not have.
pub(crate) enum Failure<E> {
    /// The database had failed or ended the transaction before.
    Aborted(E),
    /// The connection sees no such claim.
    NotHeld,
    /// The database refused to commit. Above READ COMMITTED, a takeover shows this way too.
    Refused(E),
    InDoubt(E),
}

#[derive(Clone, Copy)]
pub(crate) enum TransactionEvent {
    Begin,
    Commit,
    RollBack,
}

/// What the work's value means for its transaction.
pub(crate) struct Verdict {
    /// `None` rolls back.
    pub(crate) commit: Option<Commit>,
    /// Whether the value says that the writes were made. If so, not making them is an error.
    pub(crate) is_success: bool,
}

impl Verdict {
    /// `answer` is `None` if the policy does not record the response.
    pub(crate) fn on_answer(
        claim: &ClaimState,
        class: ResponseClass,
        answer: Option<Commit>,
    ) -> Result<Self, Error> {
        let is_success = class == ResponseClass::Success;
        match claim.ending_for(Outcome::Answer { class, recordable: answer.is_some() }) {
            Ending::Record if answer.is_some() => Ok(Self { commit: answer, is_success }),
            Ending::Lost => Err(Error::ClaimLost),
            Ending::StepsChanged => {
                claim.note_steps_changed();
                Err(Error::StepsChanged)
            }
            _ if is_success => Err(Error::misuse(
                "the transaction's answer is a success, but the key is released or the answer \
                 is not recorded, so its writes cannot commit",
            )),
            _ => Ok(Self { commit: None, is_success }),
        }
    }
}

/// An open transaction. Dropping it rolls back, and leaves the connection for its pool to discard.
pub(crate) struct Transaction<'a, D: Driver> {
    pub(crate) driver: D,
    claim: &'a ClaimState,
    scripts: Scripts,
    /// 1 inside a test's transaction, and else 0.
    outer_depth: u32,
    /// How long the database and this process wait for each other.
    timeout: Duration,
    /// A statement got no reply, so no other may be sent.
    is_silent: bool,
    is_open: bool,
}

impl<D: Driver> Drop for Transaction<'_, D> {
    fn drop(&mut self) {
        if self.is_open {
            self.claim.note_unseen_rollback();
            self.driver.abandon(self.scripts.roll_back);
        }
    }
}

impl<'a, D: Driver> Transaction<'a, D> {
    pub(crate) async fn begin(
        mut driver: D,
        claim: &'a ClaimState,
        isolation: Option<Isolation>,
    ) -> Result<Self, D::Error> {
        let idle_timeout = claim.row.as_ref().map(|row| row.storage().settings.idle_timeout());
        let timeout = idle_timeout.unwrap_or(Duration::MAX).max(Duration::from_secs(2));
        let on_galera = D::DIALECT == Dialect::Mysql
            && claim
                .row
                .as_ref()
                .is_some_and(|row| row.storage().store.transaction_sql().is_galera());
        let (outer_depth, scripts) = match driver.nesting()? {
            (0, _) if on_galera => {
                (0, Scripts::new(D::DIALECT, isolation, timeout).waiting_for_cluster())
            }
            (0, _) => (0, Scripts::new(D::DIALECT, isolation, timeout)),
            (1, true) => (1, Scripts::in_test_transaction()),
            _ => return Err(D::Error::already_in_transaction()),
        };
        // Before BEGIN, since a later write to the record would fail a REPEATABLE READ transaction.
        claim.declare_rerunnable().await.map_err(D::Error::carrying)?;
        driver.set_depth(outer_depth + 1, TransactionEvent::Begin);
        let mut transaction =
            Self { driver, claim, scripts, outer_depth, timeout, is_silent: false, is_open: true };
        let begin = std::mem::take(&mut transaction.scripts.begin);
        match transaction.run(&begin).await {
            Ok(()) => Ok(transaction),
            Err(error) => {
                transaction.roll_back().await;
                Err(error)
            }
        }
    }

    /// Commits or rolls back, as `verdict` says.
    pub(crate) async fn finish(
        mut self,
        Verdict { commit, is_success }: Verdict,
    ) -> Result<(), D::Error> {
        let Some(commit) = commit else {
            self.roll_back().await;
            self.claim.note_unseen_rollback();
            return Ok(());
        };
        if self.is_mid_statement() {
            self.abort().await;
            return Err(D::Error::carrying(Error::misuse(
                "the transaction's closure left a nested transaction open, so nothing was committed",
            )));
        }
        let claim = self.claim;
        let failure = match self.record_and_commit(&commit).await {
            Ok(unwritten) => {
                self.restore(TransactionEvent::Commit).await;
                claim.note_commit(Some(commit));
                let Some(change) = unwritten else { return Ok(()) };
                return claim.write_now(change).await.map_err(D::Error::carrying);
            }
            Err(failure) => failure,
        };
        self.roll_back().await;
        if let Failure::InDoubt(error) = failure {
            return Err(error);
        }
        claim.note_commit(None);
        match (failure, claim.still_holds().await) {
            (_, Ok(false)) if claim.lose() => Err(D::Error::carrying(Error::ClaimLost)),
            // The closure caught the failure and answered it. The claim records that answer.
            (Failure::Aborted(_), _) if !is_success => {
                claim.note_unseen_rollback();
                Ok(())
            }
            (Failure::Aborted(error) | Failure::Refused(error) | Failure::InDoubt(error), _) => {
                Err(error)
            }
            (Failure::NotHeld, Err(error)) => Err(D::Error::carrying(error)),
            (Failure::NotHeld, Ok(_)) => Err(D::Error::carrying(Error::misuse(
                "the transaction's connection does not lead to the store's database",
            ))),
        }
    }

    /// Returns the change if it is still to be written, as in a test with no shared table.
    async fn record_and_commit(
        &mut self,
        commit: &Commit,
    ) -> Result<Option<Change>, Failure<D::Error>> {
        let sql = self.claim.row.as_ref().map(|row| row.storage().store.transaction_sql());
        let max_bytes = sql.as_ref().map_or(usize::MAX, |sql| sql.max_response_bytes());
        let change = self.claim.prepare_commit(commit, max_bytes);
        let statement = (sql.as_ref().zip(change.as_ref()).filter(|_| self.outer_depth == 0))
            .and_then(|(sql, change)| sql.record(D::DIALECT, change));
        let is_written = statement.is_some();
        self.timeout = change.as_ref().map_or(self.timeout, |c| c.timeout.max(self.timeout));

        let Scripts { before_commit, commit, .. } = self.scripts;
        let mut commit = commit.to_owned();
        match statement {
            // The statement raises if the claim is lost, so the commit need not wait for it.
            Some(statement) if D::DIALECT == Dialect::Postgres => {
                commit = Scripts::postgres_commit(&statement.to_text(D::DIALECT));
            }
            Some(statement) => {
                let before_record = std::mem::take(&mut self.scripts.before_record);
                self.run(&before_record).await.map_err(D::Error::classify)?;
                if self.execute(statement).await.map_err(D::Error::classify)? != 1 {
                    return Err(Failure::NotHeld);
                }
            }
            None => {}
        }
        self.run(before_commit).await.map_err(D::Error::classify)?;
        self.run(&commit).await.map_err(D::Error::classify)?;
        Ok(change.filter(|_| !is_written))
    }

    /// Whether the closure dropped a nested transaction, and perhaps a query with it.
    fn is_mid_statement(&mut self) -> bool {
        !self.driver.nesting().is_ok_and(|(depth, _)| depth == self.outer_depth + 1)
    }

    /// Rolls back after the closure has returned.
    pub(crate) async fn roll_back(&mut self) {
        let may_be_out_of_step = self.is_mid_statement();
        self.roll_back_and(may_be_out_of_step).await;
    }

    /// Rolls back after the closure was dropped part-way.
    pub(crate) async fn abort(&mut self) {
        // Its query may still be running, and the caller should not wait that out.
        let settings = self.claim.row.as_ref().map(|row| &row.storage().settings);
        self.timeout = settings.map_or(self.timeout, |settings| settings.store_timeout);
        self.roll_back_and(true).await;
    }

    async fn roll_back_and(&mut self, may_be_out_of_step: bool) {
        // SQLite fails this if it has rolled back by itself.
        let failed =
            self.run(self.scripts.roll_back).await.is_err() && D::DIALECT != Dialect::Sqlite;
        if !failed {
            self.restore(TransactionEvent::RollBack).await;
        }
        self.is_open = false;
        // After a dropped query, a MySQL connection takes each reply for that of the next.
        if failed || may_be_out_of_step && D::DIALECT == Dialect::Mysql {
            self.driver.mark_broken();
        }
    }

    async fn restore(&mut self, after: TransactionEvent) {
        match self.run(self.scripts.restore).await {
            Ok(()) => self.driver.set_depth(self.outer_depth, after),
            Err(_) => self.driver.mark_broken(),
        }
        self.is_open = false;
    }

    async fn run(&mut self, sql: &str) -> Result<(), D::Error> {
        match sql {
            "" => Ok(()),
            sql => Self::bounded(self.timeout, &mut self.is_silent, self.driver.run(sql)).await,
        }
    }

    async fn execute(&mut self, statement: Statement<'_>) -> Result<usize, D::Error> {
        Self::bounded(self.timeout, &mut self.is_silent, self.driver.execute(statement)).await
    }

    /// Keeps a silent connection from holding the key. A SQLite query cannot be dropped.
    async fn bounded<T>(
        timeout: Duration,
        is_silent: &mut bool,
        call: impl Future<Output = Result<T, D::Error>>,
    ) -> Result<T, D::Error> {
        let limit = if D::DIALECT == Dialect::Sqlite { Duration::MAX } else { timeout };
        let reply = if *is_silent { None } else { runtime::timeout(limit, call).await };
        *is_silent = reply.is_none();
        let silence = || D::Error::carrying(Error::StoreUnavailable(StoreError::timed_out(limit)));
        reply.unwrap_or_else(|| Err(silence()))
    }
}
