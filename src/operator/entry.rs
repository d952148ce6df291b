//! One record, as an operator sees it.

use std::time::SystemTime;

use bytes::Bytes;

use crate::{
    engine::{
        identity::{Caller, Identity, Operation, PrincipalId},
        journal::{Event, Journal, StepKind},
        seal::{Answer, Seal},
    },
    key::IdempotencyKey,
    middleware::canonical_path,
    store::{Lease, RecordId, State, diesel::inspect::Found},
};

/// One record. Its text comes from callers, so escape it before you show it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Entry {
    /// The id that logs and rejections show.
    pub id: RecordId,
    /// `running`, `recorded`, `released`, `abandoned` or `expired`.
    pub state: &'static str,
    /// The request's method, or `JOB`.
    pub method: String,
    /// The request's path, or the job's namespace.
    pub path: String,
    /// How many times it has been run.
    pub attempt: u32,
    /// Whether its handler may not run again.
    pub rerun_forbidden: bool,
    /// The answer's status, if it has one.
    pub status: Option<u16>,
    /// When its latest attempt began.
    pub claimed_at: SystemTime,
    /// When it last changed.
    pub updated_at: SystemTime,
    /// `None` while its outcome is open, since it is then kept.
    pub expires_at: Option<SystemTime>,
    /// The steps that were begun. An answer replaces them.
    pub steps: Vec<StepEntry>,
    /// What unsealing the answer showed, if the key was given: `kept`, `omitted` or `unreadable`.
    pub body_state: Option<&'static str>,
    /// The answer's body, if the key was given and it was kept.
    pub body: Option<Bytes>,
}

/// One step of a record that has no answer.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct StepEntry {
    /// The name that the handler gave it.
    pub name: String,
    /// How it may be repeated.
    pub kind: StepKind,
    /// When it first began, if it has not finished.
    pub unfinished_since: Option<SystemTime>,
}

impl Entry {
    pub(super) fn new(found: Found, key: Option<&IdempotencyKey>) -> Self {
        let record = &found.record;
        let status = Some(record.status).filter(|&status| status != 0);
        let answer = key.filter(|_| status.is_some());
        let answer = answer.map(|key| Seal::for_row(found.id, key, [0; 32]).open(record));
        let journal = Journal::decode(&record.response).unwrap_or_default();
        let steps = journal.steps().map(|step| StepEntry {
            name: step.name.clone(),
            kind: step.kind,
            unfinished_since: match step.latest {
                Event::Started(at) => Some(at),
                _ => None,
            },
        });
        Self {
            id: found.id,
            state: match record.state {
                _ if record.is_expired() => "expired",
                _ if record.lease == Lease::Live => "running",
                State::Recorded | State::Streaming | State::Resolved => "recorded",
                State::Released => "released",
                _ => "abandoned",
            },
            attempt: record.attempt,
            rerun_forbidden: journal.forbids_rerun_in(record.state),
            status,
            claimed_at: found.claimed_at,
            updated_at: found.updated_at,
            expires_at: (!record.state.is_open()).then_some(found.expires_at),
            steps: steps.collect(),
            body_state: answer.as_ref().map(|answer| match answer {
                Some(Answer { body: Some(_), .. }) => "kept",
                None if record.state != State::Resolved => "unreadable",
                _ => "omitted",
            }),
            body: answer.flatten().and_then(|answer| answer.body),
            method: found.method,
            path: found.path,
        }
    }

    /// Whether `principal` made it with `key`. `namespace` is the middleware's; a job's record
    /// names its own. It cannot tell for a path of over 1,024 bytes.
    pub fn belongs_to(
        &self,
        principal: impl PrincipalId,
        key: &IdempotencyKey,
        namespace: &str,
    ) -> bool {
        let Some(caller) = Caller::named(&principal) else { return false };
        let path = canonical_path(&self.path);
        let job_namespace = percent_encoding::percent_decode_str(&self.path).decode_utf8_lossy();
        let no_route: [&[u8]; 2] = [b"", b""];
        let ways = [
            (namespace, "http", [self.method.as_bytes(), &path]),
            (namespace, "http", no_route),
            (&*job_namespace, "manager", no_route),
        ];
        ways.into_iter().any(|(namespace, kind, route)| {
            let identity =
                Identity { namespace, kind, caller, route, key, fingerprint: [0; 32], parts: None };
            Operation::new(&identity, "", "").id() == self.id
        })
    }
}
