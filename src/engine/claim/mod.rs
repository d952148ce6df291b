//! A claim's state while its work runs. Only this folder changes it.

mod commit;
mod cut_off;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

pub(crate) use self::commit::Commit;
use super::{
    decide::Inheritance,
    ending::{Ending, Facts, Outcome, choose},
    error::Error,
    identity::Operation,
    journal::{Journal, StepKind},
    seal::{Answer, Seal},
    settings::{Abandoned, Workload},
    steps::{StepProgress, Visit},
    storage::Storage,
    writer::{Writer, Written},
};
use crate::{
    key::IdempotencyKey,
    store::{Change, Owner, RecordId, State, within},
    telemetry::Counter,
};

tokio::task_local!(static CURRENT: Arc<ClaimState>);

/// Shared by the work, through `Claim` or `Attempt`, and by its `ClaimGuard`.
///
/// A request with no key has one too, with no row. So the same rules decide what it commits.
pub(crate) struct ClaimState {
    pub(crate) operation: Arc<Operation>,
    pub(crate) attempt: u32,
    pub(crate) row: Option<Ownership>,
    /// The claim whose work started this one, as a job.
    outer: Option<Arc<Self>>,
    progress: Mutex<Progress>,
    changed: Notify,
}

/// The right to write one row.
pub(crate) struct Ownership {
    pub(super) writer: Arc<Writer>,
    pub(super) owner: Owner,
    claimed_at: Instant,
}

#[derive(Default)]
struct Progress {
    facts: Facts,
    steps: StepProgress,
    activity: Option<Activity>,
    /// Async transactions of this claim and its jobs. They must roll back before work is dropped.
    open_transactions: usize,
    /// A crash test is watching.
    has_crash_points: bool,
    /// What the application's transaction committed as the answer.
    committed: Option<Commit>,
    /// What the application has written into a transaction of its own, which may not commit.
    own_commit: Option<(Commit, Change)>,
    pending_jobs: Vec<RecordId>,
    cut_off: Option<Error>,
    ending: Option<Ending>,
}

/// The step or transaction that is under way. There is at most one.
#[derive(Debug, Clone)]
pub(crate) struct Activity {
    pub(crate) step: Option<(String, StepKind)>,
    /// It is an async transaction, which must roll back before its work is dropped.
    pub(crate) rolls_back: bool,
}

/// Ends an [`Activity`] when it is dropped.
pub(crate) struct Busy(pub(crate) Arc<ClaimState>);

impl Ownership {
    pub(crate) fn storage(&self) -> &Storage {
        &self.writer.storage
    }

    /// The change that stores `answer`.
    pub(super) fn answer(&self, seal: &Seal, answer: &Answer, state: State) -> Change {
        let change = self.storage().change(self.owner, Some(state), seal.close(answer));
        Change { status: answer.status, max_stored: usize::MAX, ..change }
    }

    /// The change that stores `journal`, and leaves the claim running.
    fn checkpoint(&self, journal: &Journal) -> Change {
        let refuses = self.storage().settings.on_abandoned == Abandoned::Refuse;
        let state = if refuses || journal.is_open() { State::Forbidden } else { State::Running };
        self.storage().change(self.owner, Some(state), journal.encode())
    }
}

impl Progress {
    fn facts(&self) -> Facts {
        Facts {
            committed: self.committed.is_some(),
            skipped_a_step: self.steps.skipped().is_some(),
            step_pending: self.steps.journal.has_unfinished_step(),
            step_may_have_effect: self.steps.journal.may_have_effect(),
            job_pending: !self.pending_jobs.is_empty(),
            ..self.facts
        }
    }
}

impl ClaimState {
    pub(super) fn new(
        operation: Arc<Operation>,
        writer: Arc<Writer>,
        owner: Owner,
        outer: Option<Arc<Self>>,
        Inheritance { attempt, journal, .. }: Inheritance,
    ) -> Arc<Self> {
        let settings = &writer.storage.settings;
        let facts = Facts {
            refuses_takeover: settings.on_abandoned == Abandoned::Refuse,
            bound_to_request: attempt > 1,
            has_public_key: settings.workload == Workload::RequestsWithPublicKeys,
            has_steps: journal.has_step_entries(),
            ..Facts::default()
        };
        let progress =
            Progress { facts, steps: StepProgress::resume(journal), ..Progress::default() };
        let row = Some(Ownership { writer, owner, claimed_at: Instant::now() });
        Arc::new(Self {
            operation,
            attempt,
            row,
            outer,
            progress: progress.into(),
            changed: Notify::new(),
        })
    }

    pub(crate) fn without_row(operation: Arc<Operation>) -> Arc<Self> {
        let (progress, changed) = Default::default();
        Arc::new(Self { operation, attempt: 1, row: None, outer: None, progress, changed })
    }

    /// Polls the claim's work or stream, so that a job which it starts can find the claim.
    pub(crate) fn enter<T>(self: &Arc<Self>, poll: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(Arc::clone(self), poll)
    }

    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT.try_get().ok()
    }

    /// This claim, and those whose work it is part of.
    fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |claim| claim.outer.as_deref())
    }

    /// What is left of `handler_timeout`.
    pub(crate) fn time_left(&self) -> Duration {
        self.row.as_ref().map_or(Duration::MAX, |row| {
            row.storage().settings.handler_timeout.saturating_sub(row.claimed_at.elapsed())
        })
    }

    pub(crate) fn derive_key(&self, label: &str) -> IdempotencyKey {
        self.progress.lock().facts.bound_to_request = true;
        self.operation.seal.derive_key(label)
    }

    pub(crate) fn ask_release(&self) {
        self.progress.lock().facts.release_asked = true;
    }

    /// Notes whether a job that the work started is still to be done.
    pub(crate) fn note_job(&self, job: RecordId, is_pending: bool) {
        let pending = &mut self.progress.lock().pending_jobs;
        pending.retain(|other| *other != job);
        pending.extend(is_pending.then_some(job));
    }

    pub(crate) async fn forbid_rerun(&self) -> Result<(), Error> {
        {
            let mut progress = self.progress.lock();
            progress.facts.forbid_asked = true;
            let in_transaction = progress.activity.as_ref().is_some_and(|activity| {
                activity.step.as_ref().is_none_or(|(_, kind)| *kind == StepKind::Transaction)
            });
            if in_transaction {
                let why = "forbid_rerun cannot be called inside the claim's transaction";
                return Err(Error::misuse(why));
            } else if progress.facts.rerun_forbidden || progress.committed.is_some() {
                return Ok(());
            } else if progress.facts.commit_in_doubt && progress.facts.has_steps {
                return Err(Error::InFlight);
            }
        }
        self.save_steps(|steps| steps.journal.set_rerun_forbidden(true)).await?;
        let mut progress = self.progress.lock();
        // An ending that was chosen meanwhile may free the key, whatever was written.
        let stands = progress.ending.is_none_or(|ending| ending == Ending::Record);
        progress.facts.rerun_forbidden = stands;
        stands.ok_or(Error::ClaimLost)
    }

    /// Stores a non-empty journal, if the settings need one to run the work again after a crash.
    pub(crate) async fn declare_rerunnable(&self) -> Result<(), Error> {
        let Some(row) = &self.row else { return Ok(()) };
        let is_required = row.storage().settings.rerun_requires_journal() && {
            let progress = self.progress.lock();
            progress.steps.journal.is_empty() && !progress.facts.rerun_forbidden
        };
        if is_required {
            let saved = self.save_steps(|steps| steps.journal.append_rerun_marker()).await;
            saved.inspect_err(|_| self.progress.lock().facts.marker_write_failed = true)?;
        }
        Ok(())
    }

    /// Starts the claim's transaction, or a step.
    pub(crate) fn start(self: &Arc<Self>, activity: Activity) -> Result<(Busy, Visit), Error> {
        let mut progress = self.progress.lock();
        let misuse = |problem: &'static str| match &activity.step {
            Some((name, _)) => Error::step(name, problem),
            None => Error::misuse(problem),
        };
        if progress.committed.is_some() || progress.ending == Some(Ending::Record) {
            return Err(misuse("this claim's answer is already committed"));
        } else if progress.facts.lost || progress.cut_off.is_some() || progress.ending.is_some() {
            return Err(Error::ClaimLost);
        } else if let Some(other) = &progress.activity {
            return Err(match (&other.step, &activity.step) {
                (Some((name, _)), None) => {
                    Error::step(name, "a transaction began inside or beside it")
                }
                _ => misuse("it began inside or beside another step or the claim's transaction"),
            });
        }
        let visit = match &activity.step {
            None => Visit::Run,
            Some(_) if progress.facts.steps_changed => return Err(Error::StepsChanged),
            Some(_) if progress.facts.commit_in_doubt => return Err(Error::InFlight),
            Some(_) if self.row.as_ref().is_some_and(|row| !row.storage().store.keeps_steps()) => {
                return Err(misuse("this Store does not keep steps; see Store::keeps_steps"));
            }
            Some((name, kind)) => {
                let visit = progress.steps.visit(name, *kind);
                progress.facts.has_steps = true;
                progress.facts.steps_changed = matches!(visit, Err(Error::StepsChanged));
                visit?
            }
        };
        let rolls_back = activity.rolls_back;
        progress.activity = Some(activity);
        drop(progress);
        for claim in self.lineage().filter(|_| rolls_back) {
            claim.progress.lock().open_transactions += 1;
        }
        Ok((Busy(Arc::clone(self)), visit))
    }

    /// A saved value cannot be read by this code.
    pub(crate) fn note_steps_changed(&self) {
        self.progress.lock().facts.steps_changed = true;
    }

    pub(crate) fn edit_steps<T>(&self, edit: impl FnOnce(&mut StepProgress) -> T) -> T {
        edit(&mut self.progress.lock().steps)
    }

    /// Edits the journal and stores it. If that fails, the claim's last write still carries it.
    pub(crate) async fn save_steps(
        &self,
        edit: impl FnOnce(&mut StepProgress),
    ) -> Result<(), Error> {
        let change = {
            let mut progress = self.progress.lock();
            edit(&mut progress.steps);
            self.row.as_ref().map(|row| row.checkpoint(&progress.steps.journal))
        };
        match change {
            Some(change) => self.write_now(change).await,
            None => Ok(()),
        }
    }

    /// Writes a change that the work waits for.
    pub(crate) async fn write_now(&self, change: Change) -> Result<(), Error> {
        let Some(row) = &self.row else { return Ok(()) };
        let limit = change.timeout;
        let written = within(limit, row.writer.write(change, None, limit)).await;
        // A longer journal or a stream's head may have landed first, and does as well.
        let is_held = match written.map_err(Error::StoreUnavailable)? {
            Written::Applied => true,
            _ => self.still_holds().await?,
        };
        if !is_held {
            self.lose();
        }
        is_held.ok_or(Error::ClaimLost)
    }

    pub(crate) async fn still_holds(&self) -> Result<bool, Error> {
        let Some(row) = &self.row else { return Ok(true) };
        row.storage().still_holds(row.owner).await.map_err(Error::StoreUnavailable)
    }

    /// What `outcome` would lead to if a transaction committed it now.
    pub(crate) fn ending_for(&self, outcome: Outcome) -> Ending {
        let facts = self.progress.lock().facts();
        choose(outcome, Facts { commit_in_doubt: false, rolled_back_unseen: false, ..facts })
    }

    /// Omits a body over `max_response_bytes` or `max_bytes`, and counts the omission.
    pub(super) fn capped(&self, mut answer: Answer, max_bytes: usize) -> Answer {
        if let Some(storage) = self.row.as_ref().map(Ownership::storage) {
            answer
                .body
                .take_if(|body| body.len() > storage.settings.max_response_bytes.min(max_bytes));
            if answer.body.is_none() {
                storage.metrics.count(Counter::BodiesOmitted);
            }
        }
        answer
    }

    /// The answer is stored, so no other attempt can start.
    pub(super) fn note_recorded(&self) {
        self.progress.lock().facts.rerun_forbidden = true;
    }

    /// Notes that the row is no longer held, and says whether that means it was taken from us.
    /// It does not if our own answer may have ended it.
    pub(crate) fn lose(&self) -> bool {
        let mut progress = self.progress.lock();
        progress.facts.lost |= !progress.facts.commit_in_doubt && progress.committed.is_none();
        progress.facts.lost
    }

    /// Chooses the ending. Only the first call counts.
    pub(super) fn end(&self, outcome: Outcome) -> (Ending, Facts) {
        let mut progress = self.progress.lock();
        let facts = progress.facts();
        let ending = *progress.ending.get_or_insert_with(|| choose(outcome, facts));
        if let Some(step) = progress.steps.skipped().filter(|_| ending == Ending::StepsChanged) {
            tracing::error!(
                ?step,
                "the code no longer reaches a step that an earlier attempt began"
            );
        }
        (ending, facts)
    }

    /// The last write of a claim that ends with no answer.
    pub(super) fn give_up(&self, ending: Ending) -> Option<Change> {
        let (row, progress) = (self.row.as_ref()?, &mut *self.progress.lock());
        let journal = &mut progress.steps.journal;
        journal.set_rerun_forbidden(ending == Ending::Unknown || progress.facts.rerun_forbidden);
        let to = match ending {
            Ending::Record | Ending::Committed | Ending::Lost => return None,
            Ending::Delete => None,
            _ if journal.is_open() => Some(State::Unknown),
            Ending::Abandon => Some(State::Abandoned),
            _ => Some(State::Released),
        };
        let mut change = row.storage().change(row.owner, to, journal.encode());
        let is_rerunnable = !row.storage().settings.rerun_requires_journal() || !journal.is_empty();
        if to == Some(State::Abandoned) && !is_rerunnable {
            // A retry that was told `outcome_unknown` has made the row Forbidden, which must not
            // start to expire again.
            change.from = &[State::Running];
        }
        Some(change)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let rolled_back = self.0.progress.lock().activity.take().is_some_and(|it| it.rolls_back);
        for claim in self.0.lineage() {
            claim.progress.lock().open_transactions -= usize::from(rolled_back);
            claim.changed.notify_waiters();
        }
    }
}
