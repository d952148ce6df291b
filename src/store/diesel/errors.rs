//! Sorting a database's errors by what the caller can do about them.

use diesel::result::{DatabaseErrorKind, Error};

use crate::store::{StoreError, StoreErrorKind};

pub(super) fn contended() -> StoreError {
    StoreError::new(StoreErrorKind::Contended, "the record is being written")
}

pub(super) fn unreadable(why: impl Into<String>) -> StoreError {
    StoreError::new(StoreErrorKind::Unreadable, why.into())
}

/// `why` gives the cause and the fix.
pub(super) fn unsupported(why: impl Into<String>) -> StoreError {
    StoreError::new(StoreErrorKind::Unsupported, why.into())
}

pub(super) fn read_only() -> StoreError {
    StoreError::new(StoreErrorKind::Unreachable, "the server is read-only; use the primary")
}

/// Refuses a `version`, such as `5.7.20-log`, that is older than `oldest`.
pub(super) fn require_version(
    name: &str,
    version: &str,
    oldest: [u32; 2],
) -> Result<(), StoreError> {
    let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
    let found = [(); 2].map(|()| numbers.next().and_then(Result::ok).unwrap_or(0));
    let [major, minor] = oldest;
    match found >= oldest {
        true => Ok(()),
        false => Err(unsupported(format!(
            "{name} {version} lacks SQL that the store needs; upgrade to {major}.{minor} or later"
        ))),
    }
}

/// Names the cause of an error that only a pooler can bring about.
pub(super) fn blame_pooler(error: StoreError) -> StoreError {
    match error.to_string().contains("prepared statement \"") {
        true => unsupported(
            "a connection pooler is losing prepared statements; use PgBouncer 1.21 or later with \
             max_prepared_statements above 0, or session mode, or the server's own port",
        ),
        false => error,
    }
}

pub(super) fn is_duplicate(error: &StoreError) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(Error::DatabaseError(DatabaseErrorKind::UniqueViolation, _)))
}

/// Whether the server itself answered with this error.
pub(super) fn is_refusal(error: &StoreError) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(Error::DatabaseError(_, details)) if details.sqlstate().is_some())
}

/// Whether Citus says that it lost a worker. The connection to the node that says so is sound.
pub(super) fn blames_a_worker(error: &StoreError) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(Error::DatabaseError(_, details))
        if details.sqlstate().is_some_and(|state| state.to_string() == "08006"))
}

/// For a write that can as well be left undone.
pub(super) fn unless_contended<T>(written: Result<T, StoreError>) -> Result<(), StoreError> {
    written.err().filter(|error| !error.is_contended()).map_or(Ok(()), Err)
}

pub(super) fn classify(error: Error) -> StoreError {
    let Error::DatabaseError(_, details) = &error else {
        return StoreError::new(StoreErrorKind::Failed, error);
    };
    let state = details.sqlstate().map(|state| state.to_string());
    let state = state.as_deref().unwrap_or_default();
    // SQLite has no SQLSTATE, and MySQL has none worth the name for these.
    let says = |texts: &[&str]| texts.iter().any(|text| details.message().contains(text));
    let kind = if ["55P03", "40P01", "40001"].contains(&state)
        || ["", "HY000", "42000"].contains(&state)
            && says(&["database is locked", "Lock wait timeout", "SAVEPOINT"])
    {
        StoreErrorKind::Contended
    } else if ["42P01", "42S02", "42883", "3F000"].contains(&state) || says(&["no such table"]) {
        StoreErrorKind::NotMigrated
    } else if ["22", "23", "45", "54", "P0"].iter().any(|class| state.starts_with(class))
        || says(&["constraint failed", "is violated", "too big", "too large", "max_allowed_packet"])
    {
        StoreErrorKind::Rejected
    } else {
        StoreErrorKind::Failed
    };
    blame_pooler(StoreError::new(kind, error))
}

pub(super) fn schema_needs_postgres() -> StoreError {
    unsupported("`schema` is for PostgreSQL only; elsewhere the URL alone names the database")
}
