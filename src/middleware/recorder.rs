//! Writing the record into a transaction that the application opened itself.

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, Responder, body::BoxBody, dev::RequestHead};
use diesel::{QueryResult, result::Error as DieselError};

use super::{capture::judge, claim::Claim, config::Config};
use crate::{
    engine::{
        claim::{Activity, ClaimState, Commit},
        error::Error,
    },
    store::{Change, Dialect, Statement, SupportedBackend, TransactionSql},
    transaction::{
        asynchronous::Async,
        blocking::Blocking,
        convert::ResponseParts,
        core::{Driver, DriverError, NOT_HELD},
    },
};

/// Records a response inside a transaction of your own, on any driver. Unlike [`Claim`] it is
/// `Send`, so it can go into any closure.
///
/// The transaction must be on the store's database. Once the handler of a keyed request has
/// returned, the middleware checks that it committed. If it did not, a success becomes a 500, and a
/// retry runs the handler again. Set [`Abandoned::RunAgain`](crate::Abandoned::RunAgain) on the
/// scope, or a crash before the commit is an unknown outcome.
///
/// ```
/// # #[cfg(feature = "postgres")] {
/// use actix_web::HttpResponse;
/// use actix_web_idempotency::{Claim, Recorded};
/// use diesel_async::{AsyncConnection, AsyncPgConnection, SimpleAsyncConnection};
///
/// async fn pay(claim: Claim, db: &mut AsyncPgConnection) -> diesel::QueryResult<Recorded> {
///     let recorder = claim.recorder();
///     db.transaction(async |db| {
///         db.batch_execute("INSERT INTO payments DEFAULT VALUES").await?;
///         let record = recorder.prepare(HttpResponse::Created().body("paid"));
///         record.write(db).await
///     }).await
/// }
/// # }
/// ```
#[derive(Clone)]
pub struct Recorder {
    config: Arc<Config>,
    state: Arc<ClaimState>,
    request: RequestHead,
}

/// A response whose record is still to be written. Write it last, just before you commit.
#[must_use = "the response is only available once its record is written"]
pub struct PendingRecord {
    state: Arc<ClaimState>,
    sql: TransactionSql,
    /// There is no change for a request that has no key.
    prepared: Result<(ResponseParts, Option<(Commit, Change)>), Error>,
}

/// A response whose record is written. Return it once the transaction has committed.
#[must_use = "the handler must return this response"]
pub struct Recorded(ResponseParts);

impl Claim {
    /// For a transaction that the handler opens and commits itself.
    pub fn recorder(&self) -> Recorder {
        let (config, state) = (Arc::clone(&self.config), Arc::clone(&self.state));
        Recorder { config, state, request: self.request.head().clone() }
    }
}

impl Recorder {
    /// Takes the response that is to commit. Writing its record fails, so that you roll back, if
    /// it is a stream or one that is not recorded, such as a 5xx.
    pub fn prepare(&self, response: HttpResponse) -> PendingRecord {
        let sql = self.config.engine.storage.store.transaction_sql();
        let prepared = self.try_prepare(response, sql.max_response_bytes());
        PendingRecord { state: Arc::clone(&self.state), sql, prepared }
    }

    fn try_prepare(
        &self,
        response: HttpResponse,
        max_bytes: usize,
    ) -> Result<(ResponseParts, Option<(Commit, Change)>), Error> {
        self.state.end_crash_points();
        let _busy = self.state.start(Activity { step: None, rolls_back: false })?;
        let (response, verdict) = judge(&self.config, &self.state, &self.request, response)?;
        let unrecorded =
            || Error::misuse("this response is not recorded, so its transaction must not commit");
        let (commit, response) =
            (verdict.commit.ok_or_else(unrecorded)?, ResponseParts::of(response)?);
        let own = self.state.prepare_commit(&commit, max_bytes).map(|change| (commit, change));
        Ok((response, own.inspect(|own| self.state.note_own_commit(own, false))))
    }
}

impl PendingRecord {
    /// Writes the record on a diesel-async connection that is in your transaction.
    pub async fn write<C>(self, connection: &mut C) -> QueryResult<Recorded>
    where
        C: diesel_async::AsyncConnection<Backend: SupportedBackend>,
    {
        self.write_on(Async(connection)).await
    }

    /// Writes the record on a synchronous Diesel connection that is in your transaction.
    pub fn write_blocking<C>(self, connection: &mut C) -> QueryResult<Recorded>
    where
        C: diesel::Connection<Backend: SupportedBackend>,
    {
        futures_executor::block_on(self.write_on(Blocking(connection)))
    }

    /// For any other driver: one statement, with no parameters. Execute it in your transaction,
    /// and give its count of affected rows to [`confirm`](Self::confirm).
    pub fn sql(&self) -> String {
        let text = |dialect| Some(self.statement(dialect)?.to_text(dialect));
        self.sql.dialect().and_then(text).unwrap_or_else(|| "SELECT 1".into())
    }

    /// Gives the response, if the statement of [`sql`](Self::sql) wrote its row. Roll back on an
    /// error.
    pub fn confirm(self, rows_affected: u64) -> Result<Recorded, Error> {
        if self.sql.is_default() {
            let why = "the record's SQL is unknown; forward Store::transaction_sql in this store";
            return Err(Error::misuse(why));
        }
        let has_statement = self.sql.dialect().is_some_and(|sql| self.statement(sql).is_some());
        self.finish(has_statement.then_some(rows_affected))
    }

    fn statement(&self, dialect: Dialect) -> Option<Statement<'_>> {
        self.sql.record(dialect, &self.prepared.as_ref().ok()?.1.as_ref()?.1)
    }

    async fn write_on<D: Driver<Error = DieselError>>(
        self,
        mut driver: D,
    ) -> QueryResult<Recorded> {
        let statement = match driver.nesting()? {
            (0, _) => return Err(DieselError::NotInTransaction),
            (_, is_test) => self.statement(D::DIALECT).filter(|_| !is_test),
        };
        let rows = match statement {
            // This fails if an ignored error has doomed the transaction, as the record would.
            None => driver.run("SELECT 1").await.map(|()| None)?,
            Some(statement) => match driver.execute(statement).await {
                Err(error) if error.to_string().contains(NOT_HELD) => Some(0),
                rows => Some(rows? as u64),
            },
        };
        self.finish(rows).map_err(DieselError::carrying)
    }

    /// `rows` is `None` if there is no table to write to, as in a test.
    fn finish(self, rows: Option<u64>) -> Result<Recorded, Error> {
        let (response, own) = self.prepared?;
        match rows.zip(own) {
            Some((1, own)) => self.state.note_own_commit(&own, true),
            Some(_) => return Err(Error::ClaimLost),
            None => self.state.forget_own_commit(),
        }
        Ok(Recorded(response))
    }
}

impl From<Recorded> for HttpResponse {
    fn from(recorded: Recorded) -> Self {
        recorded.0.join()
    }
}

impl Responder for Recorded {
    type Body = BoxBody;

    fn respond_to(self, _: &HttpRequest) -> HttpResponse {
        self.into()
    }
}
