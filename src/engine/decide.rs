//! What to do about a row that has our id. This is the only place that decides.

use std::time::SystemTime;

use super::{
    error::{Error, LeaseEnd, Refusal},
    journal::Journal,
    seal::{Answer, FORMAT, Seal},
    settings::{Abandoned, Settings},
};
use crate::store::{Lease, Record, State};

pub(super) enum Decision {
    Replay(Answer),
    /// Overwrite the row.
    TakeOver(Inheritance),
    /// Our own write made this row, and its reply was lost.
    Won(Inheritance),
    /// The store left out a response of this many bytes, and it is needed.
    Read(usize),
    /// The lease has lapsed, perhaps only because the database was down. Give its owner a grace
    /// period; meanwhile the key is in flight.
    GrantGrace,
    /// The outcome is unknown, but the row would expire. Move it to this state, which does not.
    KeepOpen(State),
}

/// What an attempt has from those before it.
#[derive(Debug, Clone)]
pub(super) struct Inheritance {
    pub(super) attempt: u32,
    pub(super) journal: Journal,
    /// The attempt before it crashed, panicked or timed out.
    pub(super) after_crash: bool,
}

impl Inheritance {
    pub(super) fn none() -> Self {
        Self { attempt: 1, journal: Journal::default(), after_crash: false }
    }
}

/// `token` is that of the claim which found `record`.
pub(super) fn decide(
    record: &Record,
    seal: &Seal,
    token: i64,
    settings: &Settings,
) -> Result<Decision, Refusal> {
    let is_ours = record.token == token && record.state.is_held();
    let refuses = settings.on_abandoned == Abandoned::Refuse;
    let vanished = matches!(record.state, State::Running | State::Abandoned);
    if record.is_expired() && !(is_ours || refuses && vanished) {
        return Ok(Decision::TakeOver(Inheritance::none()));
    } else if record.format != FORMAT {
        return Err(Error::RecordUnreadable.into());
    }
    // Opened first, since the seal tells an altered fingerprint from a different request.
    let contents = (record.unread == 0).then(|| open(record, seal).ok_or(Error::RecordUnreadable));
    let contents = contents.transpose()?;
    if record.fingerprint != seal.fingerprint[..] {
        return Err(Refusal::with_subject(Error::KeyReused, seal.differences(record)));
    }
    let journal = match (record.lease, contents) {
        (Lease::Live, _) if !is_ours => return Err(build_in_flight_error(record, settings)),
        (Lease::Lapsed, _) if !is_ours => return Ok(Decision::GrantGrace),
        (_, None) => return Ok(Decision::Read(record.unread)),
        (_, Some(Contents::Answer(answer))) => return Ok(Decision::Replay(answer)),
        (_, Some(Contents::Steps(journal))) => journal,
    };
    if is_ours {
        let attempt = record.attempt;
        return Ok(Decision::Won(Inheritance { attempt, journal, after_crash: false }));
    }
    if let Some(step) = journal.unknown_step(settings.step_key_ttl(), SystemTime::now()) {
        return Err(Refusal::with_subject(Error::OutcomeUnknown, Some(step.name.clone())));
    }
    let is_rerun_unsafe = refuses || settings.rerun_requires_journal() && journal.is_empty();
    match record.state {
        state if journal.forbids_rerun_in(state) => Err(Error::OutcomeUnknown.into()),
        State::Forbidden if refuses => Err(Error::OutcomeUnknown.into()),
        State::Running if is_rerun_unsafe => Ok(Decision::KeepOpen(State::Forbidden)),
        State::Abandoned if is_rerun_unsafe => Ok(Decision::KeepOpen(State::Unknown)),
        state => Ok(Decision::TakeOver(Inheritance {
            attempt: record.attempt.saturating_add(1),
            journal,
            after_crash: vanished || state.is_held(),
        })),
    }
}

fn build_in_flight_error(record: &Record, settings: &Settings) -> Refusal {
    // A healthy owner always has two thirds of its lease left, less the latency of a renewal.
    let has_missed_renewal = record.lease_remaining < settings.lease * 3 / 5;
    if record.in_grace_period || has_missed_renewal {
        LeaseEnd { remaining: record.lease_remaining, is_grace_period: record.in_grace_period }
            .into()
    } else {
        Error::InFlight.into()
    }
}

enum Contents {
    Answer(Answer),
    Steps(Journal),
}

/// `None` if the row was altered.
fn open(record: &Record, seal: &Seal) -> Option<Contents> {
    match record.state {
        State::Recorded | State::Streaming => seal.open(record).map(Contents::Answer),
        State::Resolved => {
            let head = Default::default();
            Some(Contents::Answer(Answer { status: record.status, head, body: None }))
        }
        _ if record.status != 0 => None,
        _ => Journal::decode(&record.response).map(Contents::Steps),
    }
}
