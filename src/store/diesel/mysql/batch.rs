//! Writing a batch of claims, of updates or of deletions, as a rule in one round trip.
//!
//! Its statement commits by itself, and writes all of its rows or none. So its count of rows is
//! the result for each, and no lock outlives a round trip.

use std::{collections::HashSet, sync::Arc};

use super::PACKET_HEADROOM;
use crate::store::{
    Begun, Change, NewClaim, RecordId, StoreError, StoreErrorKind,
    diesel::{
        errors::{contended, is_duplicate, unsupported},
        records::{expiry_ms, explain, int, mask, read},
        session::{Batch, Session, Written},
        statement::{
            Statement,
            Value::{Blobs, Int, Ints, Texts},
            padded_length,
        },
    },
};

type Results<T> = Vec<Result<T, StoreError>>;

/// What a connection keeps between its batches.
#[derive(Clone, Copy, Default)]
pub(super) struct Writer {
    pub(super) max_allowed_packet: usize,
    /// Whether the last claims found a row. If so, the next are read before any insert is tried.
    expects_replays: bool,
}

impl Writer {
    pub(super) async fn write(
        &mut self,
        db: &mut dyn Session,
        batch: &Batch,
    ) -> Result<Written, StoreError> {
        let mut written = Written { claims: Vec::new(), changes: Vec::new() };
        let deletions = batch.changes.iter().filter(|change| change.to.is_none()).count();
        match (batch.claims.len(), batch.changes.len() - deletions, deletions) {
            (1.., 0, 0) => written.claims = self.claim(db, &batch.claims, batch.max_read).await?,
            (0, 1.., 0) => written.changes = self.change(db, "update_all", &batch.changes).await?,
            (0, 0, 1..) => written.changes = self.change(db, "delete_all", &batch.changes).await?,
            _ => return Err(unsupported("a batch for MySQL must hold one kind of write")),
        }
        Ok(written)
    }

    async fn claim(
        &mut self,
        db: &mut dyn Session,
        claims: &[Arc<NewClaim>],
        max_read: usize,
    ) -> Result<Results<Begun>, StoreError> {
        self.require_room(claims.len(), 0)?;
        let mut new: Vec<_> = claims.iter().map(Arc::as_ref).collect();
        if !self.expects_replays && insert_all(db, &new).await? {
            return Ok(vec![Ok(Begun::Claimed); claims.len()]);
        }
        let ids: Vec<_> = claims.iter().map(|claim| claim.owner.id).collect();
        let mut found = read(db, &ids, max_read).await?;
        self.expects_replays = !found.is_empty();
        new.retain(|claim| !found.contains_key(&claim.owner.id));
        if !new.is_empty() && !insert_all(db, &new).await? {
            return Err(contended());
        }
        let begun = |id| found.remove(id).map_or(Ok(Begun::Claimed), |row| row.map(Begun::Found));
        Ok(ids.iter().map(begun).collect())
    }

    async fn change(
        &self,
        db: &mut dyn Session,
        name: &'static str,
        changes: &[Change],
    ) -> Result<Results<bool>, StoreError> {
        self.require_room(changes.len(), changes.iter().map(|one| one.response.len()).sum())?;
        if change_all(db, name, &Vec::from_iter(changes)).await? {
            return Ok(vec![Ok(true); changes.len()]);
        }
        // Some row is locked, or its change no longer applies. The others go again.
        let mut results = explain(db, changes, &HashSet::new()).await;
        let due = changes.iter().zip(&results).filter(|(_, result)| result.is_err());
        let free: Vec<RecordId> = db.try_lock(due.map(|(due, _)| due.owner.id).collect()).await?;
        let is_free = |change: &&Change| free.contains(&change.owner.id);
        let rest: Vec<_> = changes.iter().filter(is_free).collect();
        if !rest.is_empty() && change_all(db, name, &rest).await? {
            let written = changes.iter().zip(&mut results).filter(|(change, _)| is_free(change));
            written.for_each(|(_, result)| *result = Ok(true));
        }
        Ok(results)
    }

    /// The server would close the connection on a longer statement. The batcher halves it.
    fn require_room(&self, rows: usize, response_bytes: usize) -> Result<(), StoreError> {
        match padded_length(rows) * PACKET_HEADROOM + response_bytes <= self.max_allowed_packet {
            true => Ok(()),
            false => {
                Err(StoreError::new(StoreErrorKind::Rejected, "it exceeds max_allowed_packet"))
            }
        }
    }
}

/// Inserts nothing if one of the ids has a row.
async fn insert_all(db: &mut dyn Session, claims: &[&NewClaim]) -> Result<bool, StoreError> {
    let each = || claims.iter().copied();
    let ints = |of: fn(&NewClaim) -> i64| Ints(each().map(of).collect());
    let statement = (db.sql().statement("insert_all"))
        .bind("ids", Blobs(each().map(|claim| &claim.owner.id.0[..]).collect()))
        .bind("tokens", ints(|claim| claim.owner.token))
        .bind("states", ints(|claim| claim.state.code().into()))
        .bind("formats", ints(|claim| claim.format.into()))
        .bind("fingerprints", Blobs(each().map(|claim| &claim.fingerprint[..]).collect()))
        .bind("key_digests", ints(|claim| claim.key_digest))
        .bind("methods", Texts(each().map(|claim| &*claim.method).collect()))
        .bind("paths", Texts(each().map(|claim| &*claim.path).collect()))
        .bind("lease_ms", ints(|claim| int(claim.lease.as_millis())))
        .bind("expiry_ms", ints(expiry_ms));
    match write_all(db, statement, claims.len()).await {
        Err(error) if is_duplicate(&error) => Ok(false),
        inserted => inserted,
    }
}

/// Writes nothing if one of the rows is locked, or one of the changes does not apply.
async fn change_all(
    db: &mut dyn Session,
    name: &'static str,
    changes: &[&Change],
) -> Result<bool, StoreError> {
    let each = || changes.iter().copied();
    let ints = |of: fn(&Change) -> i64| Ints(each().map(of).collect());
    let mut responses: Vec<_> = each().map(|change| &change.response[..]).collect();
    // The usual padding would repeat the last response.
    responses.resize(padded_length(changes.len()), &[]);
    let statement = (db.sql().statement(name))
        .bind("ids", Blobs(each().map(|change| &change.owner.id.0[..]).collect()))
        .bind("tokens", ints(|change| change.owner.token))
        .bind("from_states", ints(|change| mask(change.from)))
        .bind("max_stored", ints(|change| int(change.max_stored)))
        .bind("states", ints(|change| mask(change.to.as_slice())))
        .bind("statuses", ints(|change| change.status.into()))
        .bind("responses", Blobs(responses))
        .bind("keep_ms", ints(|change| int(change.keep.as_millis())));
    match write_all(db, statement, changes.len()).await {
        Err(error) if error.is_contended() => Ok(false),
        changed => changed,
    }
}

async fn write_all(
    db: &mut dyn Session,
    statement: Statement<'_>,
    rows: usize,
) -> Result<bool, StoreError> {
    match db.execute(statement.bind("count", Int(int(rows)))).await? {
        0 => Ok(false),
        written if written == rows => Ok(true),
        written => Err(StoreError::new(
            StoreErrorKind::Failed,
            format!("the server wrote {written} of {rows} rows"),
        )),
    }
}
