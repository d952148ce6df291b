//! The way in for `Claim`, `Attempt` and steps, with errors of the application's own type.

use std::sync::Arc;

use super::{
    asynchronous, blocking,
    convert::{BlockingError, CrossThread, Packed, TransactionError},
    core::{DriverError, Verdict},
    scripts::Isolation,
};
use crate::{
    engine::{
        claim::{Activity, Busy, ClaimState},
        error::Error,
    },
    store::SupportedBackend,
};

/// Starts the transaction that commits the operation's answer.
pub(crate) fn start_final<E: TransactionError<Via>, Via>(
    claim: &Arc<ClaimState>,
    is_async: bool,
) -> Result<Busy, E> {
    let started = claim.start(Activity { step: None, rolls_back: is_async });
    started.map(|(busy, _)| busy).map_err(convert)
}

pub(crate) async fn transact<C, R, T, E, Via>(
    busy: Busy,
    isolation: Option<Isolation>,
    connection: &mut C,
    work: impl AsyncFnOnce(&mut C) -> Result<R, E>,
    judge: impl FnOnce(R) -> Result<(T, Verdict), Error>,
) -> Result<T, E>
where
    C: diesel_async::AsyncConnection<Backend: SupportedBackend>,
    E: TransactionError<Via>,
{
    asynchronous::run(busy, isolation, connection, work, judge).await.map_err(E::from_diesel)?
}

pub(crate) async fn transact_blocking<C, R, T, E, ConnectError, Via>(
    busy: Busy,
    isolation: Option<Isolation>,
    connect: impl FnOnce() -> Result<C, ConnectError> + Send + 'static,
    work: impl FnOnce(&mut C) -> Result<R, E> + Send + 'static,
    judge: impl FnOnce(R) -> Result<(T, Verdict), Error>,
) -> Result<T, E>
where
    C: diesel::Connection<Backend: SupportedBackend>,
    R: Send + 'static,
    E: BlockingError<ConnectError, Via> + CrossThread<Via>,
{
    let connect = || connect().map_err(|error| E::from_connect(error).pack());
    let work = |connection: &mut C| work(connection).map_err(E::pack);
    let ended = blocking::run(busy, isolation, connect, work, judge).await;
    ended.map_err(E::from_diesel)?.map_err(Packed::unpack)
}

pub(crate) fn convert<E: TransactionError<Via>, Via>(error: Error) -> E {
    E::from_diesel(DriverError::carrying(error))
}
