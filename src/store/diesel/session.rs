//! What an open connection can do, whatever its database.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{
    errors::unreadable,
    row::{EachRow, Row},
    shards::Shards,
    sql::Sql,
    statement::Statement,
};
use crate::store::{Begun, Change, NewClaim, RecordId, StoreError, SweepBatch, Swept};

pub(super) type Reply<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

/// Claims and changes that share a commit. Each list is sorted by id and holds an id once.
#[derive(Debug)]
pub(super) struct Batch {
    pub(super) claims: Vec<Arc<NewClaim>>,
    pub(super) changes: Vec<Change>,
    /// The longest response that a claim reads.
    pub(super) max_read: usize,
}

/// One result for each entry of a [`Batch`].
#[derive(Debug)]
pub(super) struct Written {
    pub(super) claims: Vec<Result<Begun, StoreError>>,
    pub(super) changes: Vec<Result<bool, StoreError>>,
}

/// What a connection has learned about its server.
#[derive(Debug, Clone)]
pub(super) struct Server {
    /// On PostgreSQL it names the schema that holds the tables, once they exist.
    pub(super) sql: Arc<Sql>,
    /// The server's number for the connection.
    pub(super) session_id: i64,
    pub(super) max_response_bytes: usize,
    /// Whether a pooler may give each transaction another server connection.
    pub(super) may_be_pooled: bool,
    pub(super) is_galera: bool,
    pub(super) has_citus: bool,
    pub(super) shards: Shards,
}

impl Server {
    pub(super) fn new(sql: Arc<Sql>, session_id: i64) -> Self {
        Self {
            sql,
            session_id,
            max_response_bytes: usize::MAX,
            may_be_pooled: false,
            is_galera: false,
            has_citus: false,
            shards: Shards::new(Vec::new()),
        }
    }
}

pub(super) trait Session: Send {
    fn sql(&self) -> &Sql;

    /// Readies the connection, and refuses a server that the store cannot work on.
    fn set_up(&mut self) -> Reply<'_, Server>;

    /// Runs SQL that has no parameters.
    fn script<'a>(&'a mut self, sql: &'a str) -> Reply<'a, ()>;

    /// Runs a statement that goes by an index, and counts the rows written.
    fn execute<'a>(&'a mut self, statement: Statement<'a>) -> Reply<'a, usize>;

    /// Runs a statement that may read the whole table, holding one row at a time.
    fn scan<'a>(&'a mut self, statement: Statement<'a>, each: EachRow<'a>) -> Reply<'a, ()>;

    /// Runs a statement that goes by an index.
    fn load<'a>(&'a mut self, statement: Statement<'a>) -> Reply<'a, Vec<Row>> {
        self.scan_all(statement)
    }

    /// Collects a [`scan`](Self::scan).
    fn scan_all<'a>(&'a mut self, statement: Statement<'a>) -> Reply<'a, Vec<Row>> {
        Box::pin(async move {
            let mut rows = Vec::new();
            self.scan(statement, &mut |row| rows.push(row)).await?;
            Ok(rows)
        })
    }

    fn begin(&mut self) -> Reply<'_, ()>;

    fn commit(&mut self) -> Reply<'_, ()> {
        self.script("COMMIT")
    }

    /// Ends whatever transaction an error has left open.
    fn roll_back(&mut self) -> Reply<'_, ()>;

    /// Locks those of the rows that no other transaction has, and returns their ids. Only MySQL
    /// needs a statement for this.
    fn try_lock(&mut self, ids: Vec<RecordId>) -> Reply<'_, Vec<RecordId>> {
        Box::pin(async { Ok(ids) })
    }

    /// Waits until no other connection migrates.
    fn lock_migrations(&mut self) -> Reply<'_, ()> {
        self.begin()
    }

    fn unlock_migrations(&mut self) -> Reply<'_, ()> {
        self.commit()
    }

    /// Writes a batch in one transaction, waiting for no row that another transaction has.
    fn write<'a>(&'a mut self, batch: &'a Batch) -> Reply<'a, Written>;

    /// Also returns a number that each commit on the server raises, if there is one.
    fn sweep(&mut self, batch: SweepBatch) -> Reply<'_, (Swept, Option<i64>)>;

    fn is_broken(&mut self) -> bool {
        false
    }
}

/// The row of a statement that always returns one.
pub(super) fn only_row(mut rows: Vec<Row>) -> Result<Row, StoreError> {
    rows.pop().ok_or_else(|| unreadable("a query returned no row"))
}
