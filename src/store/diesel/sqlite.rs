//! SQLite: one writer, so a whole batch runs in one visit to a blocking thread.

use std::{
    future::ready,
    sync::{Arc, LazyLock},
    time::Duration,
};

use diesel::{
    Connection as _, QueryResult, SqliteConnection,
    connection::{LoadConnection, SimpleConnection},
    query_builder::AstPass,
    sqlite::{Sqlite, SqliteType, SqliteValue},
};

use super::{
    connect::invalid,
    errors::{classify, require_version, unless_contended},
    records::write_row_by_row,
    row::{Cell, EachRow, Reads, Row},
    session::{Batch, Reply, Server, Session, Written, only_row},
    sql::Sql,
    statement::{Binds, Statement, Value},
};
use crate::store::{Dialect, SweepBatch, Swept, retry_contended};

static SQL: LazyLock<Arc<Sql>> = LazyLock::new(|| Arc::new(Sql::new(Dialect::Sqlite, None)));

/// SQLite's own waiting backs off to 100 ms between tries, and starves beside a busy writer. So
/// it is short, and callers try again.
const PRAGMAS: &str = "PRAGMA busy_timeout = 20; PRAGMA journal_mode = WAL; \
    PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; \
    PRAGMA cache_size = -16384; PRAGMA wal_autocheckpoint = 4000";

fn done<'a, T: Send + 'a>(result: QueryResult<T>) -> Reply<'a, T> {
    Box::pin(ready(result.map_err(classify)))
}

/// Each call blocks until it is done.
impl Session for SqliteConnection {
    fn sql(&self) -> &Sql {
        &SQL
    }

    fn set_up(&mut self) -> Reply<'_, Server> {
        Box::pin(async move {
            let set = || done(self.batch_execute(PRAGMAS));
            retry_contended(set, |waited| waited < Duration::from_secs(5)).await?;
            let row = only_row(self.scan_all(SQL.statement("server")).await?)?;
            require_version("SQLite", &row.text("version")?, [3, 25])?;
            match row.bytes("file")?.is_empty() {
                true => Err(invalid(
                    "an in-memory database keeps nothing; name a file, or use MemoryStore",
                )),
                false => Ok(Server::new(Arc::clone(&SQL), 0)),
            }
        })
    }

    fn script<'a>(&'a mut self, sql: &'a str) -> Reply<'a, ()> {
        done(self.batch_execute(sql))
    }

    fn execute<'a>(&'a mut self, statement: Statement<'a>) -> Reply<'a, usize> {
        done(self.execute_returning_count(&statement))
    }

    fn scan<'a>(&'a mut self, statement: Statement<'a>, each: EachRow<'a>) -> Reply<'a, ()> {
        let mut names = None;
        done(LoadConnection::load(self, statement).and_then(|mut rows| {
            rows.try_for_each(|row| Row::new(&row?, &mut names).map(&mut *each))
        }))
    }

    fn begin(&mut self) -> Reply<'_, ()> {
        self.script("BEGIN IMMEDIATE")
    }

    fn roll_back(&mut self) -> Reply<'_, ()> {
        // This fails when no transaction is open, which is just as good.
        done(self.batch_execute("ROLLBACK").or(Ok(())))
    }

    fn write<'a>(&'a mut self, batch: &'a Batch) -> Reply<'a, Written> {
        Box::pin(write_row_by_row(self, batch))
    }

    fn sweep(&mut self, batch: SweepBatch) -> Reply<'_, (Swept, Option<i64>)> {
        Box::pin(async move {
            let sweep = SQL.statement("sweep").bind("max_rows", Value::Int(batch.limit.into()));
            let deleted = Session::execute(self, sweep).await? as u64;
            let resume = (deleted == u64::from(batch.limit)).then_some(1);
            if resume.is_none() {
                // Last, when few rows are left to read.
                unless_contended(Session::execute(self, SQL.statement("keep_open")).await)?;
            }
            Ok((Swept { deleted, resume }, None))
        })
    }
}

impl Binds for Sqlite {
    const DIALECT: Dialect = Dialect::Sqlite;

    fn bind<'a>(value: &'a Value<'_>, out: &mut AstPass<'_, 'a, Self>) -> QueryResult<()> {
        value.bind_without_arrays(out)
    }
}

impl Reads for Sqlite {
    fn cell(mut value: SqliteValue<'_, '_, '_>) -> diesel::deserialize::Result<Cell> {
        Ok(match value.value_type() {
            Some(SqliteType::Long) => Cell::Int(value.read_long()),
            _ => Cell::Bytes(value.read_blob().to_vec().into()),
        })
    }
}
