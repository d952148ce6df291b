//! What PostgreSQL does differently once Citus has distributed the tables.

use std::collections::HashSet;

use super::{
    errors::unsupported,
    records::id_list,
    row::Row,
    session::{Session, only_row},
    shards::Shards,
    sql::quote,
    statement::Value::{Int, Text},
};
use crate::store::{RecordId, StoreError, StoreErrorKind, SweepBatch, Swept};

const FUNCTIONS: &str = include_str!("sql/postgres/citus/functions.sql");
const DISTRIBUTE: &str = include_str!("sql/postgres/citus/distribute.sql");

pub(super) fn half_distributed() -> StoreError {
    unsupported(
        "the tables are distributed, but the functions for that are missing; \
         run `idempotency migrate --distribute` on the coordinator",
    )
}

/// Gives the fix for the errors that only Citus brings about.
pub(super) fn with_fix(error: StoreError) -> StoreError {
    let text = error.to_string();
    if error.kind() == StoreErrorKind::NotMigrated && text.contains("idempotency_write") {
        half_distributed()
    } else if text.contains("operation is not allowed on this node") {
        unsupported("a worker of a Citus cluster cannot migrate; do that on the coordinator")
    } else {
        error
    }
}

/// Reads where the shards are. The database must have Citus.
pub(super) async fn shards(db: &mut dyn Session) -> Result<Shards, StoreError> {
    let schema = db.sql().schema.clone().unwrap_or_default();
    let rows = db.load(db.sql().statement("shards").bind("schema", Text(&schema))).await?;
    let range = |row: &Row| Ok((row.int("lowest_hash")?, row.int("worker")?));
    rows.iter().map(range).collect::<Result<_, _>>().map(Shards::new)
}

/// Whether the functions that distributed tables need are all there.
pub(super) async fn has_functions(db: &mut dyn Session) -> Result<bool, StoreError> {
    let schema = db.sql().schema.clone().unwrap_or_default();
    let rows = db.load(db.sql().statement("citus_functions").bind("schema", Text(&schema))).await?;
    Ok(rows.len() == 3)
}

/// Distributes migrated tables, and says whether there was anything to do.
pub(super) async fn distribute(db: &mut dyn Session) -> Result<bool, StoreError> {
    let server = db.set_up().await?;
    let Some(schema) = server.sql.schema.as_deref().filter(|_| server.has_citus) else {
        return Err(unsupported(
            "only Citus can distribute the tables, and this database does not have it; \
             connect to the coordinator of a cluster",
        ));
    };
    // The usual start takes no lock, and works on any node.
    if server.shards.is_distributed() && has_functions(db).await? {
        return Ok(false);
    }
    db.lock_migrations().await?;
    let is_due = !(shards(db).await?.is_distributed() && has_functions(db).await?);
    if is_due {
        db.script(&format!("SET LOCAL search_path TO {}", quote(schema))).await?;
        db.script(FUNCTIONS).await?;
        db.script(DISTRIBUTE).await?;
    }
    db.unlock_migrations().await.map(|()| is_due)
}

/// One step of a sweep. Most rows go in one statement, and the rest one by one on their workers.
pub(super) async fn sweep(db: &mut dyn Session, batch: SweepBatch) -> Result<Swept, StoreError> {
    let shards = shards(db).await?;
    let [window, expired] = ["sweep_window", "expired_ids"].map(|name| {
        (db.sql().statement(name))
            .bind("max_rows", Int(batch.limit.into()))
            .bind("resume_ms", Int(batch.resume))
    });
    let window = only_row(db.load(window).await?)?;
    let now: i64 = window.int("now_ms")?;
    let last = Some(window.int("last_ms")?).filter(|last| (1..now).contains(last));
    let rows = db.load(expired.bind("last_ms", Int(last.unwrap_or(now)))).await?;

    let gone = match rows.last() {
        Some(row) => delete_closed(db, batch.resume, row.int("expires_ms")?).await?,
        None => HashSet::new(),
    };
    let mut rest = rows.iter().map(Row::id).collect::<Result<Vec<_>, _>>()?;
    rest.retain(|id| !gone.contains(id));
    let (mut deleted, mut kept) = (gone.len() as u64, 0);
    for ids in shards.split(rest, |id| *id).into_values() {
        let swept = db.load(db.sql().statement("sweep").bind("ids", id_list(&ids))).await?;
        let swept = only_row(swept)?;
        deleted += swept.int::<u64>("deleted")?;
        kept += swept.int::<u64>("kept")?;
    }
    let resume = match rows.last().filter(|_| rows.len() == batch.limit as usize) {
        // If every row was locked, the same step would find them again.
        Some(row) => Some(row.int::<i64>("expires_ms")? + i64::from(deleted + kept == 0)),
        None => last.map(|last| last + 1),
    };
    Ok(Swept { deleted, resume })
}

/// Deletes on all workers at once. Such a statement cannot skip a locked row, so it gives up.
async fn delete_closed(
    db: &mut dyn Session,
    resume_ms: i64,
    until_ms: i64,
) -> Result<HashSet<RecordId>, StoreError> {
    db.begin().await?;
    db.script("SET LOCAL citus.propagate_set_commands = 'local'; SET LOCAL lock_timeout = 200")
        .await?;
    let delete = db.sql().statement("sweep_closed").bind("resume_ms", Int(resume_ms));
    match db.load(delete.bind("until_ms", Int(until_ms))).await {
        Ok(rows) => db.commit().await.and_then(|()| rows.iter().map(Row::id).collect()),
        Err(error) if error.is_contended() => db.roll_back().await.map(|()| HashSet::new()),
        Err(error) => Err(error),
    }
}
