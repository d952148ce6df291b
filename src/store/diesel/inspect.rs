//! The queries behind the operator's commands. Only a look-up by id has an index.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    connect::dialect_of,
    migrate::{self, Migration},
    records::{OPEN_OFFSET, id_list, int},
    row::Row,
    session::{Session, only_row},
    statement::{
        MAX_LIST,
        Value::{Blob, Int},
    },
    store::DieselStore,
};
use crate::store::{Record, RecordId, StoreError};

/// The most rows that a search returns.
pub const MAX_FOUND: usize = 1_000;
const OPEN_PAGE: i64 = 100;
/// A list of abandoned rows first reads responses up to this long, and then longer ones for as
/// long as they fit in the total.
const LISTED_BYTES: usize = 64 << 10;
const LISTED_TOTAL: usize = 128 << 20;
/// The year 2500. Only the expiry of an open row lies beyond.
const DISTANT_EXPIRY: Duration = Duration::from_secs(16_725_225_600);

/// What to look for.
#[derive(Clone)]
pub(crate) enum Search {
    Ids(Vec<RecordId>),
    /// The rows whose id and key digest pass this test.
    Key(Arc<dyn Fn(RecordId, i64) -> bool + Send + Sync>),
    /// The oldest claims with no answer and no live lease, unless released or expired. Once
    /// their responses fill [`LISTED_TOTAL`], long ones are left [unread](Record::unread).
    Abandoned,
    /// A page of the open rows with no live lease, by id.
    Open {
        after: Option<RecordId>,
    },
}

/// A row, with what only operators see.
#[derive(Debug, Clone)]
pub(crate) struct Found {
    pub(crate) id: RecordId,
    pub(crate) key_digest: i64,
    pub(crate) method: String,
    pub(crate) path: String,
    pub(crate) claimed_at: SystemTime,
    pub(crate) updated_at: SystemTime,
    /// For an open row, what it would be with an answer.
    pub(crate) expires_at: SystemTime,
    /// The length of the lease that it was claimed with.
    pub(crate) lease: Duration,
    pub(crate) record: Record,
}

/// The table at a glance.
#[derive(Debug, Clone, Copy, serde::Serialize)]
pub struct Status {
    /// Unexpired rows with an answer.
    pub recorded: u64,
    /// Rows with a live lease.
    pub running: u64,
    /// Unexpired rows with no answer and no live lease, other than released ones.
    pub abandoned: u64,
    /// Unexpired rows that their owner released.
    pub released: u64,
    /// The abandoned rows whose outcome is open. They never expire.
    pub waiting: u64,
    /// Rows that a sweep would delete.
    pub expired: u64,
    /// How long ago the oldest of those expired.
    pub sweep_lag_seconds: u64,
    /// The table and its indexes; for SQLite, the whole file.
    pub table_bytes: u64,
}

/// The migrations for the database that `url` names, without connecting.
pub(crate) fn migrations_for(
    url: &str,
    schema: Option<&str>,
) -> Result<Vec<Migration>, StoreError> {
    schema.map(migrate::check_schema).transpose()?;
    migrate::all(dialect_of(url)?, schema)
}

impl DieselStore {
    pub(crate) async fn pending_migrations(&self) -> Result<Vec<&'static str>, StoreError> {
        let pending = self.run(Duration::from_secs(30), |db| Box::pin(migrate::pending(db)));
        Ok(pending.await?.iter().map(|migration| migration.name).collect())
    }

    pub(crate) async fn find(&self, search: Search) -> Result<Vec<Found>, StoreError> {
        self.run(Duration::MAX, |db| Box::pin(find(db, search))).await
    }

    async fn scan(&self, name: &'static str) -> Result<Vec<Row>, StoreError> {
        self.run(Duration::MAX, move |db| db.scan_all(db.sql().statement(name))).await
    }

    pub(crate) async fn count_expired(&self) -> Result<u64, StoreError> {
        only_row(self.scan("count_expired").await?)?.int("total")
    }

    pub(crate) async fn status(&self) -> Result<Status, StoreError> {
        let rows = self.scan("count_by_kind").await?;
        let of = |kind: &str, column: &str| {
            let row = rows.iter().find(|row| row.text("kind").is_ok_and(|name| name == kind));
            row.map_or(Ok(0), |row| row.int::<u64>(column))
        };
        Ok(Status {
            recorded: of("recorded", "total")?,
            running: of("running", "total")?,
            abandoned: of("abandoned", "total")? + of("waiting", "total")?,
            released: of("released", "total")?,
            waiting: of("waiting", "total")?,
            expired: of("expired", "total")?,
            sweep_lag_seconds: of("expired", "overdue_ms")? / 1000,
            table_bytes: only_row(self.scan("table_bytes").await?)?.int("total")?,
        })
    }
}

async fn find(db: &mut dyn Session, search: Search) -> Result<Vec<Found>, StoreError> {
    let ids = matching_ids(db, &search).await?;
    let max_read = if matches!(search, Search::Abandoned) { LISTED_BYTES } else { usize::MAX };
    let mut found = details(db, &ids, max_read).await?;
    let mut room = LISTED_TOTAL;
    for row in found.iter_mut().filter(|row| row.record.unread > 0) {
        let Some(rest) = room.checked_sub(row.record.unread) else { break };
        room = rest;
        if let Some(whole) = details(db, &[row.id], usize::MAX).await?.pop() {
            *row = whole;
        }
    }
    if let Search::Key(_) = search {
        found.sort_by_key(|found| found.claimed_at);
    }
    Ok(found)
}

/// The rows that still exist, in the order of `ids`.
async fn details(
    db: &mut dyn Session,
    ids: &[RecordId],
    max_read: usize,
) -> Result<Vec<Found>, StoreError> {
    let mut rows = HashMap::new();
    for some in ids.chunks(MAX_LIST) {
        let details = db.sql().statement("details").bind("ids", id_list(some));
        for row in db.load(details.bind("max_read", Int(int(max_read)))).await? {
            rows.insert(row.id()?, found(&row)?);
        }
    }
    Ok(ids.iter().filter_map(|id| rows.remove(id)).collect())
}

async fn matching_ids(db: &mut dyn Session, search: &Search) -> Result<Vec<RecordId>, StoreError> {
    let statement = match search {
        Search::Ids(ids) => return Ok(ids.clone()),
        Search::Key(matches) => {
            let mut ids = Vec::new();
            let mut test = |row: Row| {
                if let (Ok(id), Ok(digest)) = (row.id(), row.int("key_digest"))
                    && ids.len() < MAX_FOUND
                    && matches(id, digest)
                {
                    ids.push(id);
                }
            };
            db.scan(db.sql().statement("key_digests"), &mut test).await?;
            return Ok(ids);
        }
        Search::Abandoned => {
            db.sql().statement("abandoned_ids").bind("max_rows", Int(int(MAX_FOUND)))
        }
        Search::Open { after } => (db.sql().statement("open_ids"))
            .bind("after", Blob(after.as_ref().map_or(&[], |id| &id.0)))
            .bind("max_rows", Int(OPEN_PAGE)),
    };
    db.scan_all(statement).await?.iter().map(Row::id).collect()
}

fn found(row: &Row) -> Result<Found, StoreError> {
    let since_1970 = |column| {
        // RFC 3339 ends with the year 9999.
        let millis = row.int::<i64>(column)?.clamp(0, 253_402_300_799_000);
        Ok::<_, StoreError>(Duration::from_millis(millis.unsigned_abs()))
    };
    let (claimed, mut expires) = (since_1970("created_ms")?, since_1970("expires_ms")?);
    if expires > DISTANT_EXPIRY {
        expires = expires.saturating_sub(OPEN_OFFSET);
    }
    Ok(Found {
        id: row.id()?,
        key_digest: row.int("key_digest")?,
        method: row.text("method")?,
        path: row.text("path")?,
        claimed_at: SystemTime::UNIX_EPOCH + claimed,
        updated_at: SystemTime::UNIX_EPOCH + since_1970("updated_ms")?,
        expires_at: SystemTime::UNIX_EPOCH + expires,
        lease: since_1970("lease_until_ms")?.saturating_sub(claimed),
        record: row.record()?,
    })
}
