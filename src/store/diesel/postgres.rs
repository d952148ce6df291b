//! PostgreSQL: a batch is one statement, sent in one round trip.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, LazyLock},
};

use diesel::{
    QueryResult,
    deserialize::FromSql,
    pg::{Pg, PgValue},
    query_builder::AstPass,
    sql_types::{Array, BigInt, Binary, Integer, SmallInt, Text},
};
use diesel_async::{
    AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection, pooled_connection::PoolableConnection,
};
use futures_util::future::join3;

use super::{
    citus,
    errors::{classify, contended, read_only, require_version, unsupported},
    records::{bind_change, bind_claim, expiry_ms, explain, int, mask, read},
    row::{self, Cell, EachRow, Reads, Row},
    session::{Batch, Reply, Server, Session, Written, only_row},
    shards::Shards,
    sql::Sql,
    statement::{
        Binds, Statement,
        Value::{self, Blobs, Int, Ints, Texts},
    },
};
use crate::store::{Begun, Dialect, State, StoreError, SweepBatch, Swept};

/// Asked for at start-up. A plan cached while the table was empty would otherwise stay a
/// sequential scan, and a frozen or forgotten connection would keep its locks and its slot.
pub(super) const SETTINGS: &[(&str, &str)] = &[
    ("enable_seqscan", "off"),
    ("enable_bitmapscan", "off"),
    ("enable_nestloop", "on"),
    ("jit", "off"),
    ("plan_cache_mode", "force_generic_plan"),
    ("lock_timeout", "200"),
    // From here on they are the session's, and `begin_tuned` does not copy them.
    (IDLE_TIMEOUT, "2000"),
    ("tcp_keepalives_idle", "60"),
    ("default_transaction_isolation", r"read\ committed"),
];
const IDLE_TIMEOUT: &str = "idle_in_transaction_session_timeout";

/// Opens a transaction on a session that lacks the [`SETTINGS`], as one through a pooler does.
fn begin_tuned(statement: &Statement<'_>) -> String {
    static BEGIN: LazyLock<String> = LazyLock::new(|| {
        let planner = SETTINGS.iter().take_while(|(name, _)| *name != IDLE_TIMEOUT);
        let planner: String =
            planner.map(|(name, value)| format!("SET LOCAL {name} = {value}; ")).collect();
        format!("BEGIN ISOLATION LEVEL READ COMMITTED; {planner}")
    });
    // The server counts as idle until the whole statement has arrived, here at 10 kB/s.
    format!("{}SET LOCAL {IDLE_TIMEOUT} = {}", *BEGIN, 2_000 + statement.bytes() / 10)
}

/// Citus cannot plan a statement without its values, and would wait 30 s for a worker that is gone.
const CITUS_SETTINGS: &str =
    "SET plan_cache_mode = force_custom_plan; SET citus.node_connection_timeout = 2000";

/// Opens a transaction that may read whole tables and wait for locks.
const BEGIN_UNTUNED: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL enable_seqscan = on; \
    SET LOCAL enable_bitmapscan = on; SET LOCAL lock_timeout = 0; \
    SET LOCAL idle_in_transaction_session_timeout = 30000";

pub(super) struct Postgres {
    connection: AsyncPgConnection,
    sql: Arc<Sql>,
    /// Whether the session has the [`SETTINGS`], so that no transaction need set them.
    tuned: bool,
    /// Whether `begin` has opened a transaction.
    in_transaction: bool,
    prepared: HashSet<&'static str>,
    shards: Shards,
}

impl Postgres {
    pub(super) fn new(connection: AsyncPgConnection, schema: Option<&str>) -> Self {
        let sql = Arc::new(Sql::new(Dialect::Postgres, schema));
        let (prepared, shards) = (HashSet::new(), Shards::new(Vec::new()));
        Self { connection, sql, tuned: false, in_transaction: false, prepared, shards }
    }

    /// Runs a statement under the [`SETTINGS`] and, once it is prepared, in one round trip.
    async fn run_tuned<'a, T, Run: Future<Output = QueryResult<T>>>(
        &'a mut self,
        statement: Statement<'a>,
        run: impl FnOnce(Statement<'a>, &'a AsyncPgConnection) -> Run,
    ) -> Result<T, StoreError> {
        let connection = &self.connection;
        // Citus hands no call to a worker from within a transaction. Its functions tune themselves.
        if self.tuned || self.in_transaction || self.shards.is_distributed() {
            return run(statement, connection).await.map_err(classify);
        }
        let script = |sql| async move { (&mut &*connection).batch_execute(sql).await };
        let (begin, name) = (begin_tuned(&statement), statement.name);
        let work = run(statement, connection);
        let (begun, result, committed) = if self.prepared.contains(name) {
            // Each sends at its first poll, unless Tokio's budget makes it yield.
            tokio::task::unconstrained(join3(script(&begin), work, script("COMMIT"))).await
        } else {
            // A statement first waits to be prepared, and a pipelined COMMIT would overtake it.
            (script(&begin).await, work.await, script("COMMIT").await)
        };
        let value = begun.and(result).and_then(|value| committed.map(|()| value));
        value.inspect(|_| _ = self.prepared.insert(name)).map_err(classify)
    }

    /// Takes up the SQL that suits where the rows are.
    async fn read_shards(&mut self) -> Result<(), StoreError> {
        let shards = citus::shards(self).await?;
        if shards.is_distributed() != self.shards.is_distributed() {
            let schema = self.sql.schema.as_deref();
            self.sql = Arc::new(match shards.is_distributed() {
                true => Sql::distributed(schema),
                false => Sql::new(Dialect::Postgres, schema),
            });
            self.prepared.clear();
            if self.tuned {
                self.script(CITUS_SETTINGS).await?;
            }
        }
        self.shards = shards;
        Ok(())
    }

    fn batch_statement<'a>(&self, batch: &'a Batch) -> Statement<'a> {
        fn column<'a, R, T>(rows: &[&'a R], value: impl Fn(&'a R) -> T) -> Vec<T> {
            rows.iter().map(|row| value(row)).collect()
        }
        let claims: Vec<_> = batch.claims.iter().map(Arc::as_ref).collect();
        let (updates, deletes): (Vec<_>, Vec<_>) =
            batch.changes.iter().partition(|change| change.to.is_some());
        let is_local = !self.shards.is_distributed();
        let statement = match (&claims[..], &updates[..], &deletes[..]) {
            ([claim], [], []) if is_local => bind_claim(self.sql.statement("claim_one"), claim),
            ([], [update], []) if is_local => bind_change(self.sql.statement("update_one"), update),
            (claims, updates, deletes) => (self.sql.statement("write_batch"))
                .bind("claim_ids", Blobs(column(claims, |c| &c.owner.id.0[..])))
                .bind("claim_tokens", Ints(column(claims, |c| c.owner.token)))
                .bind("claim_states", Ints(column(claims, |c| c.state.code().into())))
                .bind("formats", Ints(column(claims, |c| c.format.into())))
                .bind("fingerprints", Blobs(column(claims, |c| &c.fingerprint[..])))
                .bind("key_digests", Ints(column(claims, |c| c.key_digest)))
                .bind("methods", Texts(column(claims, |c| c.method.as_str())))
                .bind("paths", Texts(column(claims, |c| c.path.as_str())))
                .bind("lease_ms", Ints(column(claims, |c| int(c.lease.as_millis()))))
                .bind("expiry_ms", Ints(column(claims, expiry_ms)))
                .bind("update_ids", Blobs(column(updates, |u| &u.owner.id.0[..])))
                .bind("update_tokens", Ints(column(updates, |u| u.owner.token)))
                .bind("update_from_states", Ints(column(updates, |u| mask(u.from))))
                .bind("update_max_stored", Ints(column(updates, |u| int(u.max_stored))))
                .bind("update_states", Ints(column(updates, |u| mask(u.to.as_slice()))))
                .bind("statuses", Ints(column(updates, |u| u.status.into())))
                .bind("responses", Blobs(column(updates, |u| &u.response[..])))
                .bind("keep_ms", Ints(column(updates, |u| int(u.keep.as_millis()))))
                .bind("delete_ids", Blobs(column(deletes, |d| &d.owner.id.0[..])))
                .bind("delete_tokens", Ints(column(deletes, |d| d.owner.token)))
                .bind("delete_from_states", Ints(column(deletes, |d| mask(d.from))))
                .bind("delete_max_stored", Ints(column(deletes, |d| int(d.max_stored)))),
        };
        statement.bind("max_read", Int(int(batch.max_read)))
    }
}

/// They speak PostgreSQL's protocol, and `product` is their `version()`.
fn refuse_other_engines(product: &str) -> Result<(), StoreError> {
    let engines = [("CockroachDB", "CockroachDB"), ("-YB-", "YugabyteDB")];
    engines.iter().find(|(mark, _)| product.contains(mark)).map_or(Ok(()), |(_, name)| {
        Err(unsupported(format!(
            "{name} lacks the columns xmax and ctid, which the store's SQL uses; \
             use PostgreSQL, with Citus if one machine is too small"
        )))
    })
}

impl Session for Postgres {
    fn sql(&self) -> &Sql {
        &self.sql
    }

    fn set_up(&mut self) -> Reply<'_, Server> {
        Box::pin(async move {
            let (mut rows, server) = (Vec::new(), self.sql.statement("server"));
            let read = row::stream(&mut self.connection, server, &mut |row| rows.push(row)).await;
            let row = only_row(read.map(|()| rows).map_err(classify)?)?;
            refuse_other_engines(&row.text("product")?)?;
            require_version("PostgreSQL", &row.text("version")?, [12, 0])?;
            if row.text("read_only")? != "off" {
                return Err(read_only());
            }
            self.tuned = row.int::<u8>("tuned")? == 1;
            let found = row.text("table_schema")?;
            if self.sql.schema.is_none() && !found.is_empty() {
                self.sql = Arc::new(Sql::new(Dialect::Postgres, Some(&found)));
                self.prepared.clear();
            }
            let has_citus = row.int::<u8>("has_citus")? == 1;
            if has_citus {
                self.read_shards().await?;
            }
            let server = Server::new(Arc::clone(&self.sql), row.int("session_id")?);
            let shards = self.shards.clone();
            Ok(Server { may_be_pooled: !self.tuned, has_citus, shards, ..server })
        })
    }

    fn script<'a>(&'a mut self, sql: &'a str) -> Reply<'a, ()> {
        Box::pin(async move {
            self.connection.batch_execute(sql).await.map_err(classify).map_err(citus::with_fix)
        })
    }

    fn execute<'a>(&'a mut self, statement: Statement<'a>) -> Reply<'a, usize> {
        Box::pin(self.run_tuned(statement, |statement, mut connection| async move {
            statement.execute(&mut connection).await
        }))
    }

    fn load<'a>(&'a mut self, statement: Statement<'a>) -> Reply<'a, Vec<Row>> {
        Box::pin(self.run_tuned(statement, |statement, mut connection| async move {
            let mut rows = Vec::new();
            row::stream(&mut connection, statement, &mut |row| rows.push(row)).await?;
            Ok(rows)
        }))
    }

    fn scan<'a>(&'a mut self, statement: Statement<'a>, each: EachRow<'a>) -> Reply<'a, ()> {
        Box::pin(async move {
            self.begin().await?;
            row::stream(&mut self.connection, statement, each).await.map_err(classify)?;
            self.commit().await
        })
    }

    fn begin(&mut self) -> Reply<'_, ()> {
        self.in_transaction = true;
        self.script(BEGIN_UNTUNED)
    }

    fn commit(&mut self) -> Reply<'_, ()> {
        self.in_transaction = false;
        self.script("COMMIT")
    }

    fn roll_back(&mut self) -> Reply<'_, ()> {
        // A needless ROLLBACK would put a warning in the server's log.
        match std::mem::take(&mut self.in_transaction) {
            true => self.script("ROLLBACK"),
            false => Box::pin(async { Ok(()) }),
        }
    }

    fn lock_migrations(&mut self) -> Reply<'_, ()> {
        Box::pin(async move {
            self.begin().await?;
            // Held by the transaction and not the session, so it works through a pooler.
            self.script("SELECT pg_advisory_xact_lock(hashtext('idempotency_migrations'))").await
        })
    }

    fn write<'a>(&'a mut self, batch: &'a Batch) -> Reply<'a, Written> {
        Box::pin(async move {
            let mut begun = HashMap::with_capacity(batch.claims.len());
            let mut applied = HashSet::with_capacity(batch.changes.len());
            let rows = self.load(self.batch_statement(batch)).await;
            let mut held_ids = Vec::new();
            for row in rows.map_err(citus::with_fix)? {
                match &row.bytes("outcome")?[..] {
                    // Citus's function, which 0.2 replicas share, returns no `packed_lease`.
                    b"found"
                        if self.shards.is_distributed()
                            && row.state().is_ok_and(State::is_held) =>
                    {
                        held_ids.push(row.id()?);
                    }
                    b"found" => _ = begun.insert(row.id()?, row.record().map(Begun::Found)),
                    b"claimed" => _ = begun.insert(row.id()?, Ok(Begun::Claimed)),
                    _ => _ = applied.insert(row.id()?),
                }
            }
            // If this read fails, those claims count as contended and are sent again.
            let held = read(self, &held_ids, batch.max_read).await.unwrap_or_default();
            begun.extend(held.into_iter().map(|(id, record)| (id, record.map(Begun::Found))));
            // A claim that was neither found nor inserted has just lost a race.
            let claims = batch.claims.iter().map(|claim| begun.remove(&claim.owner.id));
            let claims = claims.map(|begun| begun.unwrap_or_else(|| Err(contended()))).collect();
            Ok(Written { claims, changes: explain(self, &batch.changes, &applied).await })
        })
    }

    fn sweep(&mut self, batch: SweepBatch) -> Reply<'_, (Swept, Option<i64>)> {
        Box::pin(async move {
            if self.shards.is_distributed() {
                return Ok((citus::sweep(self, batch).await?, None));
            }
            let sweep = (self.sql.statement("sweep"))
                .bind("max_rows", Int(batch.limit.into()))
                .bind("resume_ms", Int(batch.resume));
            let row = only_row(self.load(sweep).await?)?;
            let resume =
                (row.int::<u32>("picked")? == batch.limit).then_some(row.int("resume_ms")?);
            Ok((Swept { deleted: row.int("deleted")?, resume }, Some(row.int("commits")?)))
        })
    }

    fn is_broken(&mut self) -> bool {
        self.connection.is_broken()
    }
}

impl Binds for Pg {
    const DIALECT: Dialect = Dialect::Postgres;

    fn bind<'a>(value: &'a Value<'_>, out: &mut AstPass<'_, 'a, Self>) -> QueryResult<()> {
        match value {
            Ints(all) => out.push_bind_param::<Array<BigInt>, _>(all),
            Blobs(all) => out.push_bind_param::<Array<Binary>, _>(all),
            Texts(all) => out.push_bind_param::<Array<Text>, _>(all),
            one => one.bind_without_arrays(out),
        }
    }
}

impl Reads for Pg {
    fn cell(value: PgValue<'_>) -> diesel::deserialize::Result<Cell> {
        // The type's number in pg_type.
        Ok(match value.get_oid().get() {
            20 => Cell::Int(FromSql::<BigInt, Pg>::from_sql(value)?),
            21 => Cell::Int(<i16 as FromSql<SmallInt, Pg>>::from_sql(value)?.into()),
            23 => Cell::Int(<i32 as FromSql<Integer, Pg>>::from_sql(value)?.into()),
            _ => Cell::Bytes(value.as_bytes().to_vec().into()),
        })
    }
}
