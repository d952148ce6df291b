//! The reads and writes that take the same steps on every database.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use super::{
    errors::{contended, is_duplicate},
    session::{Batch, Session, Written},
    statement::{
        MAX_LIST, Statement,
        Value::{self, Blob, Blobs, Int, Ints, Text},
    },
};
use crate::store::{
    Begun, Change, Dialect, NewClaim, Owner, Record, RecordId, Renewal, State, StoreError, Takeover,
};

/// What is added to a row's expiry while its outcome is open, so that no release of this crate
/// takes it for expired. The SQL has the same figure.
pub(super) const OPEN_OFFSET: Duration = Duration::from_hours(365_000 * 24);

/// A length or a count, as SQL takes it.
pub(super) fn int(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// A set of states, as the sum of their bits.
pub(super) fn mask(states: &[State]) -> i64 {
    states.iter().fold(0, |mask, state| mask | i64::from(state.code()))
}

pub(super) fn expiry_ms(claim: &NewClaim) -> i64 {
    let offset = if claim.state.is_open() { OPEN_OFFSET } else { Duration::ZERO };
    int(claim.ttl.saturating_add(offset).as_millis())
}

pub(super) fn id_list(ids: &[RecordId]) -> Value<'_> {
    Blobs(ids.iter().map(|id| &id.0[..]).collect())
}

pub(super) fn bind_claim<'a>(statement: Statement<'a>, claim: &'a NewClaim) -> Statement<'a> {
    statement
        .bind("id", Blob(&claim.owner.id.0))
        .bind("token", Int(claim.owner.token))
        .bind("state", Int(claim.state.code().into()))
        .bind("format", Int(claim.format.into()))
        .bind("fingerprint", Blob(&claim.fingerprint))
        .bind("key_digest", Int(claim.key_digest))
        .bind("method", Text(&claim.method))
        .bind("path", Text(&claim.path))
        .bind("lease_ms", Int(int(claim.lease.as_millis())))
        .bind("expiry_ms", Int(expiry_ms(claim)))
}

pub(super) fn bind_change<'a>(statement: Statement<'a>, change: &'a Change) -> Statement<'a> {
    statement
        .bind("id", Blob(&change.owner.id.0))
        .bind("token", Int(change.owner.token))
        .bind("from_states", Int(mask(change.from)))
        .bind("max_stored", Int(int(change.max_stored)))
        .bind("state", Int(mask(change.to.as_slice())))
        .bind("status", Int(change.status.into()))
        .bind("response", Blob(&change.response))
        .bind("keep_ms", Int(int(change.keep.as_millis())))
}

/// The rows that have these ids. One that cannot be read fails no other.
pub(super) async fn read(
    db: &mut dyn Session,
    ids: &[RecordId],
    max_read: usize,
) -> Result<HashMap<RecordId, Result<Record, StoreError>>, StoreError> {
    if ids.is_empty() {
        return Ok(HashMap::new());
    }
    let read = db.sql().statement("read").bind("ids", id_list(ids));
    let rows = db.load(read.bind("max_read", Int(int(max_read)))).await?;
    rows.iter().map(|row| Ok((row.id()?, row.record()))).collect()
}

/// The results of committed `changes`, given the ids of those that applied. It tells a change
/// that no longer applies from one that skipped a locked row.
pub(super) async fn explain(
    db: &mut dyn Session,
    changes: &[Change],
    applied: &HashSet<RecordId>,
) -> Vec<Result<bool, StoreError>> {
    let ids = changes.iter().map(|change| change.owner.id);
    let skipped: Vec<_> = ids.filter(|id| !applied.contains(id)).collect();
    let found = read(db, &skipped, 0).await;
    let result = |change: &Change| match found.as_ref().map(|all| all.get(&change.owner.id)) {
        _ if applied.contains(&change.owner.id) => Ok(true),
        Ok(Some(Ok(record))) if change.applies_to(record) => Err(contended()),
        Ok(_) => Ok(false),
        Err(error) => Err(error.clone()),
    };
    changes.iter().map(result).collect()
}

/// Writes a batch with one statement per row, in one transaction that has the only write lock.
pub(super) async fn write_row_by_row(
    db: &mut dyn Session,
    batch: &Batch,
) -> Result<Written, StoreError> {
    let ids: Vec<_> = batch.claims.iter().map(|claim| claim.owner.id).collect();
    let mut found = read(db, &ids, batch.max_read).await?;
    let begun = |id| found.remove(id).map_or(Ok(Begun::Claimed), |found| found.map(Begun::Found));
    let mut claims: Vec<_> = ids.iter().map(begun).collect();
    let is_new = |begun: &Result<Begun, StoreError>| matches!(begun, Ok(Begun::Claimed));
    if batch.changes.is_empty() && !claims.iter().any(is_new) {
        return Ok(Written { claims, changes: Vec::new() });
    }

    db.begin().await?;
    for (claim, begun) in batch.claims.iter().zip(&mut claims).filter(|(_, begun)| is_new(begun)) {
        match db.execute(bind_claim(db.sql().statement("insert"), claim)).await {
            Err(error) if is_duplicate(&error) => *begun = Err(contended()),
            inserted => drop(inserted?),
        }
    }
    let mut applied = HashSet::new();
    for change in &batch.changes {
        let statement = db.sql().statement(if change.to.is_some() { "update" } else { "delete" });
        if db.execute(bind_change(statement, change)).await? > 0 {
            applied.insert(change.owner.id);
        }
    }
    db.commit().await?;
    Ok(Written { claims, changes: explain(db, &batch.changes, &applied).await })
}

pub(super) async fn take_over(
    db: &mut dyn Session,
    takeover: Takeover,
) -> Result<bool, StoreError> {
    let statement = bind_claim(db.sql().statement("take_over"), &takeover.claim)
        .bind("attempt", Int(takeover.attempt.into()))
        .bind("response", Blob(&takeover.response))
        .bind("seen_token", Int(takeover.seen_token))
        .bind("seen_state", Int(takeover.seen_state.code().into()))
        .bind("max_stored", Int(int(takeover.max_stored)));
    let is_free = !db.try_lock(vec![takeover.claim.owner.id]).await?.is_empty();
    Ok(is_free && db.execute(statement).await? > 0)
}

pub(super) async fn renew(
    db: &mut dyn Session,
    mut renewal: Renewal,
) -> Result<Vec<Owner>, StoreError> {
    let mut renewed = Vec::new();
    renewal.owners.sort_unstable();
    for owners in renewal.owners.chunks(MAX_LIST) {
        // A commit that waits for a synchronous standby is invisible meanwhile. A grace period
        // written then would be over before its owner could renew, so first see a commit finish.
        if renewal.last_call && db.sql().dialect != Dialect::Sqlite {
            let barrier = db.sql().statement("commit_barrier").bind("id", Blob(&owners[0].id.0));
            db.execute(barrier.bind("token", Int(rand::random()))).await?;
        }
        let names = [if renewal.last_call { "last_call" } else { "renew" }, "held"];
        let [extend, held] = names.map(|name| {
            (db.sql().statement(name))
                .bind("ids", Blobs(owners.iter().map(|owner| &owner.id.0[..]).collect()))
                .bind("tokens", Ints(owners.iter().map(|owner| owner.token).collect()))
                .bind("lease_ms", Int(int(renewal.lease.as_millis())))
        });
        db.execute(extend).await?;
        let rows = db.load(held).await?;
        let held = rows.iter().map(|row| row.int("token")).collect::<Result<HashSet<i64>, _>>()?;
        renewed.extend(owners.iter().filter(|owner| held.contains(&owner.token)));
    }
    Ok(renewed)
}
