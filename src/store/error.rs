//! How a store fails.

use std::{error::Error, fmt, sync::Arc, time::Duration};

/// A failed store call. Its text is for logs and operators, and never reaches a client.
#[derive(Debug, Clone)]
pub struct StoreError {
    kind: StoreErrorKind,
    cause: Arc<dyn Error + Send + Sync>,
}

/// What a [`StoreError`] means for the caller. Only [`Failed`](Self::Failed) may have written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreErrorKind {
    /// The URL cannot be used.
    InvalidUrl,
    /// No connection could be made.
    Unreachable,
    /// A migration has not been applied.
    NotMigrated,
    /// The database, or a setting of the store, is such that the store cannot work.
    Unsupported,
    /// The store's queue is full.
    Overloaded,
    /// Another writer was in the way; the same call may well succeed in a moment.
    Contended,
    /// The database refuses these values.
    Rejected,
    /// The row cannot be decoded.
    Unreadable,
    /// Anything else. The write may or may not have happened.
    Failed,
}

impl StoreError {
    /// Wraps a driver's error or a message. It must hold no password.
    pub fn new(kind: StoreErrorKind, cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        let cause = cause.into().into();
        Self { kind, cause }
    }

    /// What the error means for the caller.
    pub fn kind(&self) -> StoreErrorKind {
        self.kind
    }

    pub(crate) fn timed_out(limit: Duration) -> Self {
        Self::new(StoreErrorKind::Failed, format!("no answer in {limit:?}"))
    }

    pub(crate) fn may_have_written(&self) -> bool {
        self.kind == StoreErrorKind::Failed
    }

    pub(crate) fn is_contended(&self) -> bool {
        self.kind == StoreErrorKind::Contended
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::from(match self.kind {
            StoreErrorKind::InvalidUrl => "the database URL is not usable",
            StoreErrorKind::Unreachable => "cannot connect to the database",
            StoreErrorKind::NotMigrated => {
                "the database is not migrated (run `idempotency migrate` or `store.migrate()`)"
            }
            StoreErrorKind::Unsupported => "the store cannot work with this set-up",
            StoreErrorKind::Overloaded => "the store is overloaded",
            StoreErrorKind::Contended => "another writer holds a lock",
            StoreErrorKind::Rejected => "the database refused a row",
            StoreErrorKind::Unreadable => "a stored row is unreadable",
            StoreErrorKind::Failed => "the database call failed",
        });
        // Drivers keep the reason that matters, such as a bad certificate, deep in the chain.
        for cause in std::iter::successors(self.source(), |&cause| cause.source()) {
            let cause = cause.to_string();
            if !text.contains(&cause) {
                text = format!("{text}: {cause}");
            }
        }
        f.write_str(&text)
    }
}

impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.cause)
    }
}
