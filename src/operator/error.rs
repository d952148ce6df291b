//! What can go wrong with a command.

use std::{io, path::PathBuf};

use crate::store::{RecordId, StoreError};

/// Why a command failed, or left a record alone.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The database failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A file could not be read or written.
    #[error("{0:?}: {1}")]
    File(PathBuf, #[source] io::Error),
    /// There is no such record.
    #[error("no record has this id; `idempotency show --abandoned` lists some")]
    NotFound,
    /// Its handler may be running.
    #[error("this claim is live, so its handler may be running; try again when it has ended")]
    Live,
    /// It was answered or retried while the command ran.
    #[error("the record changed meanwhile, and was left alone; look at it again")]
    Changed,
    /// It has an answer, so its effect has happened.
    #[error("this record already has an answer; only `release --force` removes it")]
    Answered,
    /// The command does not fit the record.
    #[error("{0}")]
    Refused(&'static str),
}

/// What became of each record that a command named, in their order and once each.
pub type Results = Vec<(RecordId, Result<(), Failure>)>;
