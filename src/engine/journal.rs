//! The steps of an operation, kept in its row until an answer replaces them. This is stored format.
//!
//! A journal only grows, so its length tells a write that arrives late from a newer one.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use bytes::{Buf, BufMut, Bytes};

use crate::store::State;

const MAGIC: &[u8] = b"steps1";
const RERUN_MARKER: &str = "";

/// How a step may be repeated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(unreachable_pub, reason = "the operator's API shows it")]
pub enum StepKind {
    /// `step_transaction`, or its blocking form.
    Transaction = 1,
    /// `step_read`.
    Read = 2,
    /// `step_with_key`.
    WithKey = 3,
    /// `step_once`.
    Once = 4,
}

impl StepKind {
    /// Whether it has an effect that no rollback reaches.
    pub(crate) fn is_outside(self) -> bool {
        matches!(self, Self::WithKey | Self::Once)
    }
}

/// What happened to a step.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Event {
    Started(SystemTime),
    /// With its sealed value.
    Done(Bytes),
    /// It had no effect, and counts as never begun.
    NotDone,
}

#[derive(Debug, Clone)]
pub(crate) struct Step {
    pub(crate) name: String,
    pub(crate) kind: StepKind,
    pub(crate) latest: Event,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Journal {
    entries: Vec<u8>,
    /// In the order of their first entries.
    steps: Vec<Step>,
    positions: HashMap<String, usize>,
    rerun_forbidden: bool,
}

impl Journal {
    /// `None` if `stored` is neither empty nor a journal.
    pub(crate) fn decode(stored: &Bytes) -> Option<Self> {
        let mut journal = Self::default();
        if stored.is_empty() {
            return Some(journal);
        }
        let mut rest = stored.slice_ref(stored.strip_prefix(MAGIC)?);
        let take = |rest: &mut Bytes, length| (length <= rest.len()).then(|| rest.split_to(length));
        while let Ok(tag) = rest.try_get_u8() {
            if let 4 | 5 = tag {
                journal.set_rerun_forbidden(tag == 4);
                continue;
            }
            let kinds = [StepKind::Transaction, StepKind::Read, StepKind::WithKey, StepKind::Once];
            let kind = *kinds.get(usize::from(rest.try_get_u8().ok()?).checked_sub(1)?)?;
            let length = rest.try_get_u8().ok()?;
            let name = take(&mut rest, length.into())?;
            let event = match tag {
                1 => Event::Started(
                    SystemTime::UNIX_EPOCH + Duration::from_millis(rest.try_get_uint(6).ok()?),
                ),
                2 => {
                    let length = rest.try_get_u32().ok()?;
                    Event::Done(take(&mut rest, length as usize)?)
                }
                3 => Event::NotDone,
                _ => return None,
            };
            journal.append(str::from_utf8(&name).ok()?, kind, event);
        }
        Some(journal).filter(|journal| !journal.is_empty())
    }

    /// Empty without steps, which leaves a plain record that every release can read.
    pub(crate) fn encode(&self) -> Bytes {
        if self.is_empty() { Bytes::new() } else { [MAGIC, &self.entries].concat().into() }
    }

    /// `name` has at most 255 bytes.
    pub(crate) fn append(&mut self, name: &str, kind: StepKind, event: Event) {
        let tag = match event {
            Event::Started(_) => 1,
            Event::Done(_) => 2,
            Event::NotDone => 3,
        };
        self.entries.extend([tag, kind as u8, name.len() as u8]);
        self.entries.extend(name.as_bytes());
        match &event {
            Event::Started(at) => {
                let since = at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
                self.entries.put_uint(since.as_millis() as u64, 6);
            }
            Event::Done(value) => {
                self.entries.put_u32(value.len() as u32);
                self.entries.extend_from_slice(value);
            }
            Event::NotDone => {}
        }
        let step = Step { name: name.to_owned(), kind, latest: event };
        match self.positions.get(name) {
            Some(&position) => self.steps[position] = step,
            None => {
                self.positions.insert(name.to_owned(), self.steps.len());
                self.steps.push(step);
            }
        }
    }

    /// Makes the journal non-empty, which allows a rerun. No step has an empty name, and a 0.2
    /// replica reads the entry as a step that never began.
    pub(crate) fn append_rerun_marker(&mut self) {
        self.append(RERUN_MARKER, StepKind::Read, Event::NotDone);
    }

    pub(crate) fn set_rerun_forbidden(&mut self, forbidden: bool) {
        if forbidden != self.rerun_forbidden {
            self.entries.push(if forbidden { 4 } else { 5 });
            self.rerun_forbidden = forbidden;
        }
    }

    /// A row with steps is open from its first outside step on, so there the journal says whether
    /// it may run again. Without steps, the row's state does.
    pub(crate) fn forbids_rerun_in(&self, state: State) -> bool {
        self.rerun_forbidden || self.is_empty() && state.is_open()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Whether it has an entry other than the rerun marker.
    pub(crate) fn has_step_entries(&self) -> bool {
        self.steps.iter().any(|step| step.name != RERUN_MARKER)
    }

    /// Whether a step has had an effect, or may have.
    pub(crate) fn may_have_effect(&self) -> bool {
        self.steps().any(|step| step.kind != StepKind::Read)
    }

    pub(crate) fn size(&self) -> usize {
        self.entries.len()
    }

    /// The steps that count as begun.
    pub(crate) fn steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(|step| step.latest != Event::NotDone)
    }

    pub(crate) fn step(&self, name: &str) -> Option<&Step> {
        let step = self.steps.get(*self.positions.get(name)?);
        step.filter(|step| step.latest != Event::NotDone)
    }

    /// Whether the step was tried, and had no effect.
    pub(crate) fn has_failed(&self, name: &str) -> bool {
        self.positions.contains_key(name) && self.step(name).is_none()
    }

    pub(crate) fn has_unfinished_step(&self) -> bool {
        self.steps().any(|step| matches!(step.latest, Event::Started(_)))
    }

    /// Whether something may have happened that only an answer or an operator can settle.
    pub(crate) fn is_open(&self) -> bool {
        self.rerun_forbidden || self.steps().any(|step| step.kind.is_outside())
    }

    /// An interrupted step that must not run again. Its provider forgets a key after `key_ttl`.
    pub(crate) fn unknown_step(&self, key_ttl: Duration, now: SystemTime) -> Option<&Step> {
        self.steps().find(|step| match step.latest {
            Event::Started(at) => {
                step.kind == StepKind::Once || now.duration_since(at).is_ok_and(|age| age > key_ttl)
            }
            _ => false,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    fn entry() -> impl Strategy<Value = (&'static str, StepKind, Event, bool)> {
        let at = SystemTime::UNIX_EPOCH + Duration::from_millis(1_800_000_000_123);
        let events = vec![Event::Started(at), Event::Done("value".into()), Event::NotDone];
        let kinds = vec![StepKind::Transaction, StepKind::Read, StepKind::WithKey, StepKind::Once];
        (select(vec!["a", "é", "\0\n"]), select(kinds), select(events), any::<bool>())
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn it_only_grows_and_reads_back(entries in vec(entry(), 1..9)) {
            let mut journal = Journal::default();
            for (name, kind, event, forbidden) in entries {
                let before = journal.encode();
                journal.set_rerun_forbidden(forbidden);
                journal.append(name, kind, event.clone());
                let stored = journal.encode();
                prop_assert!(stored.len() > before.len() && stored.starts_with(&before));
                let read = Journal::decode(&stored).unwrap();
                prop_assert_eq!((read.encode(), read.rerun_forbidden), (stored, forbidden));
                let latest = read.step(name).map_or(Event::NotDone, |step| step.latest.clone());
                prop_assert_eq!(latest, event);
            }
        }

        #[test]
        fn other_bytes_are_refused_or_are_a_journal(tail in vec(0..7_u8, 0..24)) {
            let stored = Bytes::from([MAGIC, &tail].concat());
            if let Some(journal) = Journal::decode(&stored) {
                prop_assert!(!journal.is_empty() && journal.encode().len() <= stored.len());
            }
        }
    }
}
