//! Why work did not run, or why a setting is refused.

use std::time::Duration;

use crate::{key::KeyError, store::StoreError};

/// Why a keyed operation cannot run, be replayed or go on.
///
/// A handler can return it with `?`; it renders as the matching [`Rejection`](crate::Rejection).
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The key is empty, too long or malformed.
    #[error(transparent)]
    KeyInvalid(#[from] KeyError),
    /// The principal is empty.
    #[error("the caller is unknown")]
    PrincipalMissing,
    /// Another attempt holds the key. Try again shortly.
    #[error("another attempt with this idempotency key is still running")]
    InFlight,
    /// The key belongs to a different request.
    #[error("this idempotency key was used for a different request")]
    KeyReused,
    /// An earlier attempt was interrupted and may not be run again. It takes an operator.
    #[error("an earlier attempt with this idempotency key vanished and may not be run again")]
    OutcomeUnknown,
    /// The record cannot be unsealed or decoded.
    #[error("the record of this idempotency key is unreadable")]
    RecordUnreadable,
    /// The work is done, but its result was too large to keep or an operator resolved it.
    #[error("the work for this idempotency key is done, but its result was not kept")]
    ResultOmitted,
    /// The store is down or slow. Try again.
    #[error("the idempotency store is unavailable")]
    StoreUnavailable(#[source] StoreError),
    /// A queue or budget is full. Try again.
    #[error("too many keyed operations are running")]
    Overloaded,
    /// The process is draining, and starts no new job. Try another process.
    #[error("the process is shutting down")]
    ShuttingDown,
    /// The work outlasted `handler_timeout` and was dropped.
    #[error("the work outlasted handler_timeout")]
    TimedOut,
    /// This attempt no longer holds the key, and must have no further effect.
    #[error("this attempt has lost its claim")]
    ClaimLost,
    /// The program called the crate in a way that cannot be safe.
    #[error("{0}")]
    Misuse(&'static str),
    /// The steps no longer match those that an earlier attempt began. The log names the step. The
    /// record is kept, for a rollback or a fix to finish.
    #[error("the steps differ from those that an earlier attempt began")]
    StepsChanged,
    /// A step is misused or past a limit, or its value does not survive JSON.
    #[error("the step {name:?} failed: {problem}")]
    Step {
        /// The step's name.
        name: String,
        /// What is wrong.
        problem: String,
    },
}

/// Why a key can be neither claimed nor replayed.
#[derive(Debug, Clone)]
pub(crate) struct Refusal {
    pub(crate) error: Error,
    /// The step whose outcome is unknown, or the parts of the request that differ.
    pub(crate) subject: Option<String>,
    /// For [`Error::InFlight`], once the owner has missed a renewal.
    pub(crate) lease_end: Option<LeaseEnd>,
}

/// The time left for an owner that has missed a renewal.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LeaseEnd {
    pub(crate) remaining: Duration,
    /// If so, the outcome is decided when it ends. Otherwise a grace period follows.
    pub(crate) is_grace_period: bool,
}

impl Refusal {
    pub(super) fn with_subject(error: Error, subject: Option<String>) -> Self {
        Self { subject, ..error.into() }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, subject: None, lease_end: None }
    }
}

impl From<LeaseEnd> for Refusal {
    fn from(lease_end: LeaseEnd) -> Self {
        Self { lease_end: Some(lease_end), ..Error::InFlight.into() }
    }
}

/// A setting that `build` refuses.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the idempotency setting `{setting}` {problem}")]
#[non_exhaustive]
pub struct BuildError {
    /// The name of the builder's method.
    pub setting: &'static str,
    /// What is wrong with its value.
    pub problem: String,
}

impl BuildError {
    pub(crate) fn new(setting: &'static str, problem: impl Into<String>) -> Self {
        Self { setting, problem: problem.into() }
    }
}

impl Error {
    /// The error's name in problem responses, spans and metrics, such as `key_reused`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::KeyInvalid(_) => "key_invalid",
            Self::PrincipalMissing => "principal_missing",
            Self::InFlight | Self::ClaimLost => "request_in_flight",
            Self::KeyReused => "key_reused",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::RecordUnreadable => "record_unreadable",
            Self::ResultOmitted => "result_omitted",
            Self::StoreUnavailable(_) => "store_unavailable",
            Self::Overloaded => "overloaded",
            Self::ShuttingDown => "shutting_down",
            Self::TimedOut => "handler_timeout",
            Self::Misuse(_) | Self::Step { .. } => "misconfigured",
            Self::StepsChanged => "steps_changed",
        }
    }

    /// Whether the same operation may succeed later, with nothing repeated.
    pub fn is_retryable(&self) -> bool {
        use Error::*;
        matches!(self, InFlight | ClaimLost | StoreUnavailable(_) | Overloaded | ShuttingDown)
    }

    /// A mistake in the program, logged here since no response will name it.
    pub(crate) fn misuse(what: &'static str) -> Self {
        tracing::error!("{what}");
        Self::Misuse(what)
    }

    /// The same, in a step.
    pub(crate) fn step(name: &str, problem: impl Into<String>) -> Self {
        let error = Self::Step { name: name.to_owned(), problem: problem.into() };
        tracing::error!("{error}");
        error
    }
}
