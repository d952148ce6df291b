//! The claim's transaction, for handlers.

use actix_web::{HttpResponse, Responder};

use super::{capture::judge, claim::Claim};
use crate::{
    engine::error::Error,
    store::SupportedBackend,
    transaction::{
        convert::{BlockingError, CrossThread, TransactionError},
        core::Verdict,
        entry::{start_final, transact, transact_blocking},
        scripts::Isolation,
    },
};

impl Claim {
    /// Sets the isolation level of its transactions. Default: the connection's.
    ///
    /// A serialization failure comes back as Diesel's error, and the transaction may then be
    /// tried again.
    #[must_use]
    pub fn isolation(&self, level: Isolation) -> Self {
        let mut claim = self.clone();
        claim.steps.isolation = Some(level);
        claim
    }

    /// Commits the writes of `work` and the record of its response together, or neither.
    ///
    /// The call declares the **whole** handler safe to run again after a crash, so make no effect
    /// outside it or a step. See [`Abandoned`](crate::Abandoned) for what that costs.
    ///
    /// `connection` is the application's own, pooled or not. It must lead to the store's
    /// database and not be in a transaction, other than a test's.
    ///
    /// A 2xx or 3xx from it means that the writes committed, unless it is a 307 or 308 that asks
    /// for the same request again. A recorded 4xx commits too, unless a
    /// failed statement has doomed the transaction. An `Err`, a panic or a response that is not
    /// recorded rolls back. All of this holds with or without a key.
    ///
    /// A lost claim rolls back and is an error, in which [`Error::within`] finds
    /// [`Error::ClaimLost`]. The caller then gets 409, whatever the handler returns.
    ///
    /// Return its response from the handler. Dropping the future rolls back and breaks the
    /// connection, and a success from the handler then becomes a 500.
    pub async fn transaction<C, R, E, Via>(
        &self,
        connection: &mut C,
        work: impl AsyncFnOnce(&mut C) -> Result<R, E>,
    ) -> Result<HttpResponse, E>
    where
        C: diesel_async::AsyncConnection<Backend: SupportedBackend>,
        R: Responder,
        E: TransactionError<Via>,
    {
        let busy = start_final(&self.state, true)?;
        transact(busy, self.isolation, connection, work, |value| self.judge(value)).await
    }

    /// [`transaction`](Self::transaction) on a synchronous Diesel connection, in place of
    /// `web::block`. `connect` and `work` share one blocking thread.
    ///
    /// `work` returns an `HttpResponse` whose body is no stream, or any `Responder` that is `Send`.
    ///
    /// Dropping the future rolls back once `work` returns, and so does an actix worker that is
    /// then blocked for 2 s. Nothing can interrupt a blocking call, so give the connection TCP
    /// timeouts.
    pub async fn blocking_transaction<C, R, E, ConnectError, Via, ResponseVia>(
        &self,
        connect: impl FnOnce() -> Result<C, ConnectError> + Send + 'static,
        work: impl FnOnce(&mut C) -> Result<R, E> + Send + 'static,
    ) -> Result<HttpResponse, E>
    where
        C: diesel::Connection<Backend: SupportedBackend>,
        R: Responder + CrossThread<ResponseVia>,
        E: BlockingError<ConnectError, Via> + CrossThread<Via>,
    {
        let busy = start_final(&self.state, false)?;
        let work = |connection: &mut C| work(connection).map(R::pack);
        transact_blocking(busy, self.isolation, connect, work, |value| self.judge(value.unpack()))
            .await
    }

    fn judge(&self, value: impl Responder) -> Result<(HttpResponse, Verdict), Error> {
        let response = value.respond_to(&self.request).map_into_boxed_body();
        judge(&self.config, &self.state, self.request.head(), response)
    }
}
