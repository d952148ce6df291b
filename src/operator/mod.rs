//! What the `idempotency` binary does, for an admin page or a script of your own.
//!
//! ```no_run
//! use actix_web_idempotency::{DieselStore, operator::Operator};
//!
//! # async fn example(store: DieselStore) -> Result<(), Box<dyn std::error::Error>> {
//! let operator = Operator::new(store);
//! for entry in operator.abandoned().await? {
//!     println!("{} {:?} waits since {:?}", entry.id, entry.path, entry.updated_at);
//! }
//! # Ok(()) }
//! ```
//!
//! These calls check no access. Dropping one of their futures leaves each record either changed
//! or as it was.

mod changes;
mod entry;
mod error;

use std::{
    fs,
    ops::RangeBounds,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use actix_web::http::{StatusCode, header::HeaderValue};
use bytes::Bytes;

use self::changes::{change, change_each};
pub use self::{
    entry::{Entry, StepEntry},
    error::{Failure, Results},
};
#[doc(hidden)]
pub use crate::runtime::termination;
pub use crate::{
    engine::journal::StepKind,
    store::diesel::inspect::{MAX_FOUND, Status},
};
use crate::{
    engine::{
        identity::key_digest,
        journal::{Event, Journal},
        seal::{Answer, FORMAT, Seal},
        steps::MAX_JOURNAL_BYTES,
    },
    key::IdempotencyKey,
    store::{
        Change, DieselStore, DieselStoreBuilder, RecordId, State,
        diesel::{
            inspect::{Found, Search},
            migrations_for,
        },
    },
};

/// A body for [`Operator::resolve`].
#[derive(Debug, Clone)]
pub struct Body {
    /// The request's key, which seals the body.
    pub key: IdempotencyKey,
    /// The answer's `Content-Type`.
    pub content_type: HeaderValue,
    /// For a job, its result as JSON.
    pub bytes: Bytes,
}

/// What an operator has found out about an interrupted step.
#[derive(Debug, Clone)]
pub enum Settlement {
    /// It had no effect, so a retry runs it.
    NotDone,
    /// It had its effect, so a retry goes on after it.
    Done {
        /// The request's key, which seals the value.
        key: IdempotencyKey,
        /// What the step would have returned, as JSON.
        value: Bytes,
    },
}

/// Writes the migrations for the database that `url` names into `folder`, without connecting.
/// `schema` is the store's PostgreSQL schema, if it has one.
pub fn export_migrations(
    url: &str,
    schema: Option<&str>,
    folder: &Path,
) -> Result<Vec<PathBuf>, Failure> {
    let mut written = Vec::new();
    for migration in migrations_for(url, schema)? {
        let folder = folder.join(migration.name);
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join("up.sql"), &*migration.up))
            .and_then(|()| fs::write(folder.join("down.sql"), &*migration.down))
            .map_err(|error| Failure::File(folder.clone(), error))?;
        written.push(folder);
    }
    Ok(written)
}

/// Looks at a store's records, and settles those that wait for a person.
///
/// A command that changes records refuses a live claim. If a lease has only just lapsed, it first
/// waits half of that lease for the owner to renew, and it acts only on the row that it first
/// saw.
#[derive(Debug, Clone)]
pub struct Operator {
    store: DieselStore,
}

impl Operator {
    /// Uses the store's own connections.
    pub fn new(store: DieselStore) -> Self {
        Self { store }
    }

    /// Connects to a database that exists: unlike the store, it creates no SQLite file.
    pub async fn connect(settings: DieselStoreBuilder, url: &str) -> Result<Self, Failure> {
        Ok(Self::new(settings.create(false).connect(url).await?))
    }

    /// The store, for a [`Sweep`](crate::Sweep).
    pub fn store(&self) -> &DieselStore {
        &self.store
    }

    /// The names of the migrations that have not been applied.
    pub async fn pending_migrations(&self) -> Result<Vec<&'static str>, Failure> {
        Ok(self.store.pending_migrations().await?)
    }

    /// Counts the records by state. It reads the whole table.
    pub async fn status(&self) -> Result<Status, Failure> {
        Ok(self.store.status().await?)
    }

    /// Counts the records that a sweep would delete.
    pub async fn count_expired(&self) -> Result<u64, Failure> {
        Ok(self.store.count_expired().await?)
    }

    /// The oldest [`MAX_FOUND`] claims that have no answer and no live lease. It reads the whole
    /// table.
    pub async fn abandoned(&self) -> Result<Vec<Entry>, Failure> {
        let found = self.store.find(Search::Abandoned).await?;
        Ok(found.into_iter().map(|found| Entry::new(found, None)).collect())
    }

    /// The record with this id.
    pub async fn find(&self, id: RecordId) -> Result<Option<Entry>, Failure> {
        Ok(self.store.find(Search::Ids(vec![id])).await?.pop().map(|found| Entry::new(found, None)))
    }

    /// The records that any caller made with this key, unsealed. It reads the whole table.
    /// [`Entry::belongs_to`] tells the callers apart.
    pub async fn find_by_key(&self, key: &IdempotencyKey) -> Result<Vec<Entry>, Failure> {
        let found = self.store.find(Search::Key(Arc::new(matches_key(key.clone())))).await?;
        Ok(found.into_iter().map(|found| Entry::new(found, Some(key))).collect())
    }

    /// Deletes records, with their steps, so that a retry runs the handler from its start. Only
    /// with `force` does it delete one that has an answer or a finished step.
    pub async fn release(&self, ids: &[RecordId], force: bool) -> Result<Results, Failure> {
        change_each(&self.store, ids, |found| match found.record.status {
            1.. if !force => Err(Failure::Answered),
            0 if !force && has_finished_step(found) => Err(Failure::Refused(
                "a retry would repeat this record's finished steps; settle it, or add --force",
            )),
            _ => Ok(change(found, None)),
        })
        .await
    }

    /// Gives abandoned claims their answer. With no `body`, retries get the status alone.
    pub async fn resolve(
        &self,
        ids: &[RecordId],
        status: StatusCode,
        body: Option<Body>,
    ) -> Result<Results, Failure> {
        let status = status.as_u16();
        change_each(&self.store, ids, |found| {
            if found.record.status != 0 {
                return Err(Failure::Answered);
            } else if !(200..600).contains(&status) {
                return Err(Failure::Refused("an answer's status is from 200 to 599"));
            }
            let Some(Body { key, content_type, bytes }) = &body else {
                return Ok(Change { status, ..change(found, Some(State::Resolved)) });
            };
            let head = [b"content-type:", content_type.as_bytes(), b"\n"].concat().into();
            let response =
                seal(found, key)?.close(&Answer { status, head, body: Some(bytes.clone()) });
            Ok(Change { status, response, ..change(found, Some(State::Recorded)) })
        })
        .await
    }

    /// Settles the interrupted step `name` of each record, so that a retry goes on. A value that
    /// was given wrongly can be given again.
    pub async fn settle_step(
        &self,
        ids: &[RecordId],
        name: &str,
        settlement: Settlement,
    ) -> Result<Results, Failure> {
        change_each(&self.store, ids, |found| {
            let mut journal = Journal::decode(&found.record.response).unwrap_or_default();
            let kind = match journal.step(name) {
                _ if found.record.status != 0 => return Err(Failure::Answered),
                Some(step) if matches!(step.latest, Event::Started(_)) => step.kind,
                Some(step) if matches!(settlement, Settlement::Done { .. }) => step.kind,
                _ => {
                    return Err(Failure::Refused(
                        "this record has no unfinished step of that name",
                    ));
                }
            };
            if journal.forbids_rerun_in(found.record.state) {
                return Err(Failure::Refused(
                    "this record may not run again; resolve or release it",
                ));
            }
            let event = match &settlement {
                Settlement::NotDone => Event::NotDone,
                Settlement::Done { value, .. }
                    if journal.size() + value.len() > MAX_JOURNAL_BYTES =>
                {
                    return Err(Failure::Refused("the value is too large for a step"));
                }
                Settlement::Done { key, value } => {
                    serde_json::from_slice::<serde::de::IgnoredAny>(value).map_err(|_| {
                        Failure::Refused("the value is not JSON; a string needs its quotes")
                    })?;
                    Event::Done(seal(found, key)?.close_step(name, value))
                }
            };
            journal.append(name, kind, event);
            let to = if journal.is_open() { State::Unknown } else { State::Released };
            Ok(Change { response: journal.encode(), ..change(found, Some(to)) })
        })
        .await
    }

    /// The records, with no live lease, whose step `name` began in `period` and is unfinished.
    pub async fn interrupted_in(
        &self,
        name: &str,
        period: impl RangeBounds<SystemTime>,
    ) -> Result<Vec<RecordId>, Failure> {
        let (mut ids, mut after) = (Vec::new(), None);
        loop {
            let page = self.store.find(Search::Open { after }).await?;
            let Some(last) = page.last() else { return Ok(ids) };
            after = Some(last.id);
            let entries = page.into_iter().map(|found| Entry::new(found, None));
            let is_wanted = |step: &StepEntry| {
                step.name == name && step.unfinished_since.is_some_and(|at| period.contains(&at))
            };
            ids.extend(
                entries.filter(|entry| entry.steps.iter().any(is_wanted)).map(|entry| entry.id),
            );
        }
    }
}

fn has_finished_step(found: &Found) -> bool {
    let journal = Journal::decode(&found.record.response).unwrap_or_default();
    journal.steps().any(|step| step.kind != StepKind::Read && matches!(step.latest, Event::Done(_)))
}

/// Tests a row's id and key digest against `key`.
fn matches_key(key: IdempotencyKey) -> impl Fn(RecordId, i64) -> bool + Send + Sync {
    let unsalted = key_digest(None, &key);
    move |id, digest| digest == unsalted || digest == key_digest(Some(id), &key)
}

fn seal(found: &Found, key: &IdempotencyKey) -> Result<Seal, Failure> {
    match found.record.fingerprint[..].try_into() {
        _ if found.record.format != FORMAT => {
            Err(Failure::Refused("this record has a newer format; upgrade the binary"))
        }
        _ if !matches_key(key.clone())(found.id, found.key_digest) => {
            Err(Failure::Refused("that is not the key of this record"))
        }
        Ok(fingerprint) => Ok(Seal::for_row(found.id, key, fingerprint)),
        Err(_) => Err(Failure::Refused("this record is damaged; release it")),
    }
}
