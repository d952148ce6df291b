//! The SQL around the application's writes, for each database.
//!
//! A database may end or fail a transaction without the closure saying so: it can ignore a failed
//! statement, and Galera can hide an abort. So each script proves with the savepoint `idempotency`
//! that the transaction is still open and sound when it commits.

use std::time::Duration;

use crate::store::Dialect;

/// A transaction's isolation level. SQLite is always serializable.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// `READ COMMITTED`.
    ReadCommitted,
    /// `REPEATABLE READ`.
    RepeatableRead,
    /// `SERIALIZABLE`.
    Serializable,
}

/// Each is one message. An empty one is not sent.
#[derive(Default)]
pub(super) struct Scripts {
    pub(super) begin: String,
    pub(super) before_record: String,
    pub(super) before_commit: &'static str,
    pub(super) commit: &'static str,
    pub(super) roll_back: &'static str,
    /// Leaves the session as it was found.
    pub(super) restore: &'static str,
}

impl Scripts {
    /// The server ends a transaction that holds a record and is silent for `silence`.
    pub(super) fn new(dialect: Dialect, isolation: Option<Isolation>, silence: Duration) -> Self {
        let level = isolation.map(|level| match level {
            Isolation::ReadCommitted => "ISOLATION LEVEL READ COMMITTED",
            Isolation::RepeatableRead => "ISOLATION LEVEL REPEATABLE READ",
            Isolation::Serializable => "ISOLATION LEVEL SERIALIZABLE",
        });
        let usual = Self { commit: "COMMIT", roll_back: "ROLLBACK", ..Self::default() };
        match dialect {
            // The record goes in the same message as the commit, so no silence can fall between.
            // A savepoint cannot be made in a failed transaction, or outside one.
            Dialect::Postgres => Self {
                begin: level.map_or("BEGIN".into(), |level| format!("BEGIN {level}")),
                commit: "SAVEPOINT idempotency; COMMIT",
                ..usual
            },
            // With autocommit on, statements that follow a deadlock would commit one by one.
            // COMMIT stands alone, since Galera hides its failure in a longer message.
            Dialect::Mysql => Self {
                begin: format!(
                    "SET @idempotency_autocommit = @@autocommit + 0, \
                     @idempotency_wait = @@wait_timeout, SESSION autocommit = 0; \
                     {}BEGIN; SAVEPOINT idempotency",
                    level.map(|level| format!("SET TRANSACTION {level}; ")).unwrap_or_default()
                ),
                before_record: format!("SET SESSION wait_timeout = {}", silence.as_secs()),
                before_commit: "RELEASE SAVEPOINT idempotency",
                restore: "SET SESSION autocommit = @idempotency_autocommit, \
                          SESSION wait_timeout = @idempotency_wait",
                ..usual
            },
            // A transaction that read before it took the write lock could fail with "database is
            // locked", whatever its busy timeout.
            Dialect::Sqlite => Self {
                begin: "BEGIN IMMEDIATE; SAVEPOINT idempotency".into(),
                before_record: "RELEASE idempotency; SAVEPOINT idempotency".into(),
                commit: "RELEASE idempotency; COMMIT",
                ..usual
            },
        }
    }

    /// Makes `BEGIN` wait until this Galera node has the claim, which another may have written.
    pub(super) fn waiting_for_cluster(self) -> Self {
        let begin = format!(
            "SET @idempotency_sync = @@wsrep_sync_wait, SESSION wsrep_sync_wait = 1; {}; \
             SET SESSION wsrep_sync_wait = @idempotency_sync",
            self.begin
        );
        Self { begin, ..self }
    }

    /// PostgreSQL's `commit`, with the statement that records the answer.
    pub(super) fn postgres_commit(record: &str) -> String {
        format!("SAVEPOINT idempotency; RELEASE idempotency; {record}; COMMIT")
    }

    /// For a connection in Diesel's test transaction, which never commits.
    pub(super) fn in_test_transaction() -> Self {
        Self {
            begin: "SAVEPOINT idempotency".into(),
            commit: "RELEASE SAVEPOINT idempotency",
            roll_back: "ROLLBACK TO SAVEPOINT idempotency",
            ..Self::default()
        }
    }
}
