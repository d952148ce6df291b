//! What Diesel's two forms share: its errors, and its view of a connection, which must stay true
//! while the core sends its own `BEGIN` and `COMMIT`.

use std::num::NonZeroU32;

use diesel::{
    QueryResult,
    connection::{InstrumentationEvent, TransactionDepthChange, TransactionManagerStatus},
    result::{
        DatabaseErrorKind::{
            CheckViolation, ForeignKeyViolation, SerializationFailure, UniqueViolation,
        },
        Error as DieselError,
    },
};

use super::core::{DriverError, Failure, NOT_HELD, TransactionEvent};
use crate::{
    engine::error::Error,
    store::{Dialect, SupportedBackend},
};

impl DriverError for DieselError {
    fn carrying(error: Error) -> Self {
        Self::QueryBuilderError(Box::new(error))
    }

    fn already_in_transaction() -> Self {
        Self::AlreadyInTransaction
    }

    fn classify(self) -> Failure<Self> {
        let (kind, details) = match &self {
            Self::DatabaseError(kind, details) => (kind, details),
            Self::TransactionRolledBackByDatabase => return Failure::Aborted(self),
            _ => return Failure::InDoubt(self),
        };
        let state = details.sqlstate().map(|state| state.to_string()).unwrap_or_default();
        let message = details.message().to_lowercase();
        match kind {
            _ if message.contains(NOT_HELD) => Failure::NotHeld,
            _ if ["25P01", "25P02"].contains(&&*state) || message.contains("savepoint") => {
                Failure::Aborted(self)
            }
            SerializationFailure | UniqueViolation | ForeignKeyViolation | CheckViolation => {
                Failure::Refused(self)
            }
            _ => Failure::InDoubt(self),
        }
    }
}

pub(super) const fn dialect<DB: SupportedBackend>() -> Dialect {
    DB::DIALECT
}

pub(super) fn nesting(status: &mut TransactionManagerStatus) -> QueryResult<(u32, bool)> {
    let open = status.transaction_state()?.in_transaction.as_ref();
    Ok(open.map_or((0, false), |open| (open.transaction_depth.get(), open.test_transaction)))
}

pub(super) fn set_depth(status: &mut TransactionManagerStatus, depth: u32) {
    let Some(depth) = NonZeroU32::new(depth) else {
        return *status = TransactionManagerStatus::default();
    };
    if let Ok(state) = status.transaction_state() {
        let _ = state.change_transaction_depth(TransactionDepthChange::IncreaseDepth);
        state.in_transaction.iter_mut().for_each(|open| open.transaction_depth = depth);
    }
}

/// What Diesel would have told the connection's instrumentation.
pub(super) fn event(turn: TransactionEvent) -> InstrumentationEvent<'static> {
    match turn {
        TransactionEvent::Begin => InstrumentationEvent::begin_transaction(NonZeroU32::MIN),
        TransactionEvent::Commit => InstrumentationEvent::commit_transaction(NonZeroU32::MIN),
        TransactionEvent::RollBack => InstrumentationEvent::rollback_transaction(NonZeroU32::MIN),
    }
}
