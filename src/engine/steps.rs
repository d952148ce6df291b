//! Which steps this attempt may run, given those that earlier attempts began.

use std::{collections::HashSet, time::SystemTime};

use bytes::Bytes;

use super::{
    error::Error,
    journal::{Event, Journal, Step, StepKind},
};

pub(crate) const MAX_STEPS: usize = 1_000;
/// For names and values together, as they are stored.
pub(crate) const MAX_JOURNAL_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(crate) struct StepProgress {
    pub(crate) journal: Journal,
    /// Begun by earlier attempts and not yet reached by this one, the first of them last.
    ahead: Vec<String>,
    visited: HashSet<String>,
    /// The step that this attempt reached last.
    latest: Option<(String, StepKind)>,
    /// The closure of the step under way has said that nothing happened.
    pub(crate) had_no_effect: bool,
}

pub(crate) enum Visit {
    /// An earlier attempt saved this sealed value.
    Saved(Bytes),
    Run,
    /// An earlier attempt was interrupted in it.
    RunAgain,
}

impl StepProgress {
    pub(super) fn resume(journal: Journal) -> Self {
        let mut ahead: Vec<_> = journal.steps().map(|step| step.name.clone()).collect();
        ahead.reverse();
        Self { journal, ahead, ..Self::default() }
    }

    /// The first step that an earlier attempt began and this one has not reached.
    pub(super) fn skipped(&self) -> Option<&str> {
        self.ahead.last().map(String::as_str)
    }

    pub(super) fn visit(&mut self, name: &str, kind: StepKind) -> Result<Visit, Error> {
        if !(1..=255).contains(&name.len()) {
            return Err(Error::step(name, "a name has 1 to 255 bytes"));
        } else if !self.is_another_try(name) {
            self.move_on_to(name, kind)?;
        }
        let visit = match (self.journal.step(name), self.skipped()) {
            (Some(step), _) if step.kind != kind => {
                tracing::error!(step = ?name, was = ?step.kind, is = ?kind, "a step has changed its kind");
                return Err(Error::StepsChanged);
            }
            (Some(step), _) => match &step.latest {
                Event::Done(value) => Visit::Saved(value.clone()),
                _ => Visit::RunAgain,
            },
            // The steps that followed rest on its failure, so it fails again.
            (None, Some(_)) if self.journal.has_failed(name) => {
                let problem = "it failed in an earlier attempt, which went on without it".into();
                return Err(Error::Step { name: name.to_owned(), problem });
            }
            (None, Some(skipped)) => {
                tracing::error!(step = ?name, ?skipped, "a new step comes before one that an earlier attempt began");
                return Err(Error::StepsChanged);
            }
            (None, None) => self.check_room(name, 0).map(|()| Visit::Run)?,
        };
        if let Some(position) = self.ahead.iter().rposition(|ahead| ahead == name) {
            self.ahead.remove(position);
        }
        self.had_no_effect = false;
        Ok(visit)
    }

    /// Whether `name` has just failed, and is of a kind that may run again.
    fn is_another_try(&self, name: &str) -> bool {
        let may_run_again =
            |step: &Step| step.kind != StepKind::Once && !matches!(step.latest, Event::Done(_));
        self.latest.as_ref().is_some_and(|(latest, _)| latest == name)
            && self.journal.step(name).is_none_or(may_run_again)
    }

    fn move_on_to(&mut self, name: &str, kind: StepKind) -> Result<(), Error> {
        if self.visited.contains(name) {
            return Err(Error::step(name, "its name is used twice"));
        } else if self.visited.len() == MAX_STEPS {
            return Err(Error::step(name, format!("an operation has at most {MAX_STEPS} steps")));
        }
        self.visited.insert(name.to_owned());
        if let Some((left, kind)) = self.latest.replace((name.to_owned(), kind))
            && self.journal.step(&left).is_none()
            && !self.journal.has_failed(&left)
        {
            self.journal.append(&left, kind, Event::NotDone);
        }
        Ok(())
    }

    pub(crate) fn check_room(&self, name: &str, value_bytes: usize) -> Result<(), Error> {
        let fits = self.journal.size() + name.len() + value_bytes <= MAX_JOURNAL_BYTES;
        let too_large = || format!("an operation's steps hold at most {MAX_JOURNAL_BYTES} bytes");
        fits.ok_or_else(|| Error::step(name, too_large()))
    }

    pub(crate) fn note_start(&mut self, name: &str, kind: StepKind) {
        self.journal.append(name, kind, Event::Started(SystemTime::now()));
    }
}
