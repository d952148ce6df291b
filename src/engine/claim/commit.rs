//! What the application's transaction has committed for a claim, or may have.

#![cfg_attr(not(feature = "diesel-store"), allow(dead_code))]

use bytes::Bytes;

use super::ClaimState;
use crate::{
    engine::{journal::Event, seal::Answer, writer::Written},
    store::{Change, State, within},
};

/// What a transaction writes to the row.
#[derive(Clone)]
pub(crate) enum Commit {
    Answer(Answer),
    /// An answer whose body is a stream, and follows.
    Head(Answer),
    /// The value of the step that is under way.
    Step(Bytes),
}

impl ClaimState {
    /// The change that a transaction must commit along with its writes, if there is a row.
    pub(crate) fn prepare_commit(&self, commit: &Commit, max_bytes: usize) -> Option<Change> {
        let (row, seal) = (self.row.as_ref()?, &self.operation.seal);
        let mut progress = self.progress.lock();
        progress.facts.commit_in_doubt = true;
        Some(match commit {
            Commit::Answer(answer) => {
                let answer = self.capped(answer.clone(), max_bytes);
                row.answer(seal, &answer, State::Recorded)
            }
            Commit::Head(head) => row.answer(seal, head, State::Streaming),
            Commit::Step(value) => {
                let mut journal = progress.steps.journal.clone();
                if let Some((name, kind)) = progress.activity.as_ref().and_then(|a| a.step.as_ref())
                {
                    journal.append(name, *kind, Event::Done(value.clone()));
                }
                row.checkpoint(&journal)
            }
        })
    }

    /// Notes what a transaction committed, or `None` if it surely did not.
    pub(crate) fn note_commit(&self, commit: Option<Commit>) {
        let progress = &mut *self.progress.lock();
        progress.facts.commit_in_doubt = false;
        match (commit, progress.activity.as_ref().and_then(|activity| activity.step.as_ref())) {
            (Some(Commit::Step(value)), Some((name, kind))) => {
                progress.steps.journal.append(name, *kind, Event::Done(value));
            }
            (answer, _) => progress.committed = answer,
        }
    }

    /// A transaction was undone with no error for the work, which may now claim a success.
    pub(crate) fn note_unseen_rollback(&self) {
        self.progress.lock().facts.rolled_back_unseen = true;
    }

    /// Notes what the application may commit by itself. Of several tries, only the last one that
    /// `is_written` can have committed, since each write found the row unanswered.
    pub(crate) fn note_own_commit(&self, own: &(Commit, Change), is_written: bool) {
        let own_commit = &mut self.progress.lock().own_commit;
        if is_written || own_commit.is_none() {
            *own_commit = Some(own.clone());
        }
    }

    /// The change was never sent, so the handler's response is recorded as any other is.
    pub(crate) fn forget_own_commit(&self) {
        let mut progress = self.progress.lock();
        (progress.own_commit, progress.facts.commit_in_doubt) = (None, false);
    }

    /// Finds out whether the application committed the change that it was given.
    pub(crate) async fn confirm_own_commit(&self) {
        let own_commit = self.progress.lock().own_commit.take();
        let Some(((commit, change), row)) = own_commit.zip(self.row.as_ref()) else { return };
        // Writing it again succeeds only if it is there, under our token.
        let (limit, again) = (change.timeout, Change { from: &[State::Recorded], ..change });
        match within(limit, row.writer.write(again, None, limit)).await {
            Ok(Written::Applied) => self.note_commit(Some(commit)),
            Ok(_) => {
                self.note_commit(None);
                self.note_unseen_rollback();
                if let Ok(false) = self.still_holds().await {
                    self.lose();
                }
            }
            Err(error) => tracing::warn!(%error, "the handler's own commit cannot be confirmed"),
        }
    }

    pub(in crate::engine) fn committed(&self) -> Option<Commit> {
        self.progress.lock().committed.clone()
    }

    pub(crate) fn committed_answer(&self) -> Option<Answer> {
        match self.committed()? {
            Commit::Answer(answer) | Commit::Head(answer) => Some(answer),
            Commit::Step(_) => None,
        }
    }
}
