//! Running one step, and saving its value.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    claim::{Activity, Busy, ClaimState},
    error::Error,
    journal::{Event, StepKind},
    steps::Visit,
};
use crate::telemetry::Counter;

pub(crate) enum Opened<T> {
    /// An earlier attempt has done it.
    Saved(T),
    Run {
        busy: Busy,
        is_new: bool,
    },
}

/// `rolls_back` is true of an async transaction.
pub(crate) fn open<T: DeserializeOwned>(
    claim: &Arc<ClaimState>,
    name: &str,
    kind: StepKind,
    rolls_back: bool,
) -> Result<Opened<T>, Error> {
    let (busy, visit) =
        claim.start(Activity { step: Some((name.to_owned(), kind)), rolls_back })?;
    let saved = matches!(visit, Visit::Saved(_));
    if let Some(row) = &claim.row {
        row.storage().metrics.count(if saved { Counter::StepsSkipped } else { Counter::StepsRun });
    }
    let Visit::Saved(sealed) = visit else {
        return Ok(Opened::Run { busy, is_new: matches!(visit, Visit::Run) });
    };
    let json = claim.operation.seal.open_step(name, &sealed);
    let value = json.as_ref().and_then(|json| serde_json::from_slice(json).ok());
    value.map(Opened::Saved).ok_or_else(|| {
        let why = if json.is_some() { "has another type" } else { "was altered" };
        tracing::error!(step = ?name, "a step's saved value {why}");
        claim.note_steps_changed();
        Error::StepsChanged
    })
}

/// A step's value as a later attempt would read it, and as it is stored.
pub(crate) fn seal<T>(claim: &ClaimState, name: &str, value: T) -> Result<(T, Bytes), Error>
where
    T: Serialize + DeserializeOwned,
{
    // serde's own message may quote the value.
    let unfit = |_| Error::step(name, "its value does not survive a trip through JSON");
    let json = serde_json::to_vec(&value).map_err(unfit)?;
    let sealed = claim.operation.seal.close_step(name, &json);
    claim.edit_steps(|steps| steps.check_room(name, sealed.len()))?;
    Ok((serde_json::from_slice(&json).map_err(unfit)?, sealed))
}

/// Runs a step of any kind but a transaction.
pub(crate) async fn run<T, E>(
    claim: &Arc<ClaimState>,
    name: &str,
    kind: StepKind,
    work: impl AsyncFnOnce() -> Result<T, E>,
) -> Result<T, E>
where
    T: Serialize + DeserializeOwned,
    E: From<Error>,
{
    let (_busy, is_new) = match open(claim, name, kind, false)? {
        Opened::Saved(value) => return Ok(value),
        Opened::Run { busy, is_new } => (busy, is_new),
    };
    // What an interrupted attempt did in it stays unknown, whatever this one finds.
    let starts = kind.is_outside() && is_new;
    let undo = || claim.edit_steps(|steps| steps.journal.append(name, kind, Event::NotDone));
    if kind.is_outside() {
        // Written even when resumed, since an owner that was overtaken must start nothing.
        let started = claim.save_steps(|steps| {
            if starts {
                steps.note_start(name, kind);
            }
        });
        started.await.inspect_err(|_| _ = starts.then(undo))?;
    } else {
        claim.declare_rerunnable().await?;
    }
    let value = match work().await {
        Ok(value) => value,
        Err(error) => {
            if starts && claim.edit_steps(|steps| steps.had_no_effect) {
                undo();
                // If this fails, the claim's last write carries it.
                let _ = claim.save_steps(|_| ()).await;
            }
            return Err(error);
        }
    };
    claim.crash_point().await;
    let (value, sealed) = seal(claim, name, value)?;
    claim.save_steps(|steps| steps.journal.append(name, kind, Event::Done(sealed))).await?;
    Ok(value)
}
