//! MySQL and MariaDB, alone or in a cluster.

mod batch;

use std::{collections::HashMap, sync::Arc};

use diesel::{
    QueryResult,
    deserialize::FromSql,
    mariadb::Mariadb,
    mysql::{Mysql, MysqlType, MysqlValue},
    query_builder::AstPass,
    sql_types::BigInt,
};
use diesel_async::pooled_connection::PoolableConnection;

use self::batch::Writer;
use super::{
    errors::{classify, contended, read_only, require_version, unsupported},
    records::{id_list, int},
    row::{self, Cell, EachRow, Reads, Row},
    session::{Batch, Reply, Server, Session, Written, only_row},
    sql::Sql,
    statement::{Binds, MAX_LIST, Statement, Value},
};
use crate::store::{Dialect, RecordId, StoreError, SweepBatch, Swept};

/// Room in a packet for a row and all that goes with it, other than its response.
const PACKET_HEADROOM: usize = 4096;

pub(super) struct MysqlLike<C> {
    connection: C,
    sql: Arc<Sql>,
    is_galera: bool,
    writer: Writer,
    /// Undoes what `begin` sets.
    restore: String,
}

impl<C: PoolableConnection<Backend: Reads>> MysqlLike<C> {
    pub(super) fn new(connection: C) -> Self {
        let sql = Arc::new(Sql::new(Dialect::Mysql, None));
        Self {
            connection,
            sql,
            is_galera: false,
            writer: Writer::default(),
            restore: String::new(),
        }
    }

    async fn scripts(&mut self, messages: Vec<String>) -> Result<(), StoreError> {
        for sql in messages {
            self.script(&sql).await?;
        }
        Ok(())
    }

    async fn configure(&mut self) -> Result<Server, StoreError> {
        let rows = self.load(self.sql.statement("server")).await?;
        let pairs = rows.iter().map(|row| Ok((row.text("Variable_name")?, row.text("Value")?)));
        let variables = pairs.collect::<Result<HashMap<_, _>, StoreError>>()?;
        let text = |name: &str| variables.get(name).map_or("OFF", String::as_str);
        let number = |name: &str| text(name).parse::<usize>().ok();

        // These are the first with SKIP LOCKED.
        match text("version") {
            version if version.contains("MariaDB") => require_version("MariaDB", version, [10, 6])?,
            version => require_version("MySQL", version, [8, 0])?,
        }
        // Without the plugin the variable is missing, and without a group it is empty.
        let has_group = !["", "OFF"].contains(&text("group_replication_group_name"));
        if has_group && text("group_replication_single_primary_mode") != "ON" {
            return Err(unsupported(
                "Group Replication with several primaries lets a node answer before it has the \
                 others' commits; run SELECT group_replication_switch_to_single_primary_mode()",
            ));
        }
        if text("read_only") != "OFF" || text("innodb_read_only") != "OFF" {
            return Err(read_only());
        }
        if text("log_bin") == "ON" && text("binlog_format") == "STATEMENT" {
            return Err(unsupported(
                "binlog_format=STATEMENT cannot log writes under READ COMMITTED; set it to ROW or MIXED",
            ));
        }
        if has_group && text("group_replication_start_on_boot") != "ON" {
            self.require_membership().await?;
        }
        if has_group && text("group_replication_consistency") == "EVENTUAL" {
            // A new primary must have the old one's commits before it answers.
            self.script("SET SESSION group_replication_consistency = 'BEFORE_ON_PRIMARY_FAILOVER'")
                .await?;
        }

        // READ COMMITTED takes no gap locks, so keys do not block their neighbours.
        self.script("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED").await?;
        self.script(
            "SET SESSION autocommit = 1, innodb_lock_wait_timeout = 1, sql_safe_updates = 0, \
             sql_mode = 'STRICT_ALL_TABLES'",
        )
        .await?;
        self.is_galera = text("wsrep_on") == "ON";
        if self.is_galera {
            // Each statement first waits until this node has what the others have committed.
            self.script("SET SESSION wsrep_sync_wait = 7").await?;
        }
        let wait_timeout = number("wait_timeout").unwrap_or(28_800);
        self.restore = format!("SET SESSION wait_timeout = {wait_timeout}, autocommit = 1");

        let packet = number("max_allowed_packet").unwrap_or(usize::MAX);
        self.writer.max_allowed_packet = packet;
        let server = Server::new(Arc::clone(&self.sql), number("pseudo_thread_id").map_or(0, int));
        let max_response_bytes = packet.saturating_sub(PACKET_HEADROOM);
        Ok(Server { max_response_bytes, is_galera: self.is_galera, ..server })
    }

    /// A member that restarts without rejoining takes writes, and lacks the group's newer records.
    async fn require_membership(&mut self) -> Result<(), StoreError> {
        match self.load(self.sql.statement("online_member")).await {
            Ok(rows) if rows.is_empty() => Err(unsupported(
                "the server is outside its replication group, so a key could run again on it; use \
                 the group's primary, and set group_replication_start_on_boot=ON",
            )),
            Err(error) if error.to_string().contains("command denied") => Err(unsupported(
                "the server may have restarted outside its replication group; set \
                 group_replication_start_on_boot=ON, or grant SELECT on \
                 performance_schema.replication_group_members",
            )),
            rows => rows.map(drop),
        }
    }

    async fn ids(&mut self, statement: Statement<'_>) -> Result<Vec<RecordId>, StoreError> {
        self.load(statement).await?.iter().map(Row::id).collect()
    }

    async fn delete_expired(&mut self, limit: usize) -> Result<Swept, StoreError> {
        let pick = self.sql.statement("pick_expired").bind("max_rows", Value::Int(int(limit)));
        let picked = self.ids(pick).await?;
        let mut swept = Swept { deleted: 0, resume: (picked.len() == limit).then_some(1) };
        if picked.is_empty() {
            return Ok(swept);
        }
        self.begin().await?;
        let rows =
            self.load(self.sql.statement("lock_expired").bind("ids", id_list(&picked))).await?;
        let locked = rows.iter().map(Row::id).collect::<Result<Vec<_>, _>>()?;
        let [delete, keep_open] = ["delete_locked", "keep_open"]
            .map(|name| self.sql.statement(name).bind("ids", id_list(&locked)));
        if !locked.is_empty() {
            swept.deleted = self.execute(delete).await? as u64;
        }
        if swept.deleted < locked.len() as u64 {
            self.execute(keep_open).await?;
        }
        self.commit().await?;
        // If others hold the whole batch, the next step would pick it again.
        if locked.is_empty() && swept.resume.is_some() { Err(contended()) } else { Ok(swept) }
    }
}

impl<C: PoolableConnection<Backend: Reads>> Session for MysqlLike<C> {
    fn sql(&self) -> &Sql {
        &self.sql
    }

    fn set_up(&mut self) -> Reply<'_, Server> {
        Box::pin(self.configure())
    }

    fn script<'a>(&'a mut self, sql: &'a str) -> Reply<'a, ()> {
        Box::pin(async move { self.connection.batch_execute(sql).await.map_err(classify) })
    }

    fn execute<'a>(&'a mut self, statement: Statement<'a>) -> Reply<'a, usize> {
        let count = self.connection.execute_returning_count(statement);
        Box::pin(futures_util::TryFutureExt::map_err(count, classify))
    }

    fn scan<'a>(&'a mut self, statement: Statement<'a>, each: EachRow<'a>) -> Reply<'a, ()> {
        Box::pin(async move {
            row::stream(&mut self.connection, statement, each).await.map_err(classify)
        })
    }

    /// The short timeout frees the locks of a replica that freezes in mid-transaction.
    ///
    /// Galera rolls back a transaction that loses to another node, and does not say so if the
    /// next command prepares a statement. The savepoint goes with the transaction, which lets
    /// `commit` notice, and without autocommit the statements in between commit nothing.
    fn begin(&mut self) -> Reply<'_, ()> {
        self.script(match self.is_galera {
            true => "SET SESSION wait_timeout = 2, autocommit = 0; BEGIN; SAVEPOINT batch",
            false => "SET SESSION wait_timeout = 2; BEGIN",
        })
    }

    fn commit(&mut self) -> Reply<'_, ()> {
        Box::pin(self.scripts(match self.is_galera {
            // Galera hides the failure of a COMMIT that shares its message.
            true => vec!["RELEASE SAVEPOINT batch".into(), "COMMIT".into(), self.restore.clone()],
            false => vec![format!("COMMIT; {}", self.restore)],
        }))
    }

    fn roll_back(&mut self) -> Reply<'_, ()> {
        Box::pin(self.scripts(vec!["ROLLBACK".into(), self.restore.clone()]))
    }

    fn try_lock(&mut self, ids: Vec<RecordId>) -> Reply<'_, Vec<RecordId>> {
        Box::pin(async move {
            match ids.is_empty() {
                true => Ok(ids),
                false => self.ids(self.sql.statement("try_lock").bind("ids", id_list(&ids))).await,
            }
        })
    }

    /// Galera has no lock that spans its nodes. It puts their schema changes in one order, and
    /// each migration is safe to run twice.
    fn lock_migrations(&mut self) -> Reply<'_, ()> {
        Box::pin(async move {
            if self.is_galera {
                return Ok(());
            }
            match only_row(self.load(self.sql.statement("lock_migrations")).await?)?
                .int("locked")?
            {
                1 => Ok(()),
                _ => Err(contended()),
            }
        })
    }

    fn unlock_migrations(&mut self) -> Reply<'_, ()> {
        self.script(if self.is_galera {
            "COMMIT"
        } else {
            "DO RELEASE_LOCK('idempotency_migrations')"
        })
    }

    fn write<'a>(&'a mut self, batch: &'a Batch) -> Reply<'a, Written> {
        Box::pin(async move {
            let mut writer = self.writer;
            let written = writer.write(self, batch).await;
            self.writer = writer;
            written
        })
    }

    fn sweep(&mut self, batch: SweepBatch) -> Reply<'_, (Swept, Option<i64>)> {
        let limit = (batch.limit as usize).min(MAX_LIST);
        Box::pin(async move { Ok((self.delete_expired(limit).await?, None)) })
    }

    fn is_broken(&mut self) -> bool {
        self.connection.is_broken()
    }
}

/// Diesel has a backend for each of the two.
macro_rules! backends {
    ($($backend:ty),+) => {$(
        impl Binds for $backend {
            const DIALECT: Dialect = Dialect::Mysql;

            fn bind<'a>(value: &'a Value<'_>, out: &mut AstPass<'_, 'a, Self>) -> QueryResult<()> {
                value.bind_without_arrays(out)
            }
        }

        impl Reads for $backend {
            fn cell(value: MysqlValue<'_>) -> diesel::deserialize::Result<Cell> {
                Ok(match value.value_type() {
                    MysqlType::String | MysqlType::Blob => {
                        Cell::Bytes(value.as_bytes().to_vec().into())
                    }
                    _ => Cell::Int(FromSql::<BigInt, Self>::from_sql(value)?),
                })
            }
        }
    )+};
}

backends!(Mysql, Mariadb);
