//! Running a claim's work, and seeing to its last write however that work ends.

use std::{
    any::Any,
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::Arc,
    task::Poll,
};

use futures_util::FutureExt;

use super::{
    claim::{ClaimState, Commit, Ownership},
    ending::{Ending, Outcome, is_withheld},
    error::Error,
    leases::LeaseGuard,
    seal::Answer,
    shutdown::{Admission, Gate},
    writer::Written,
};
use crate::{
    runtime,
    store::{Change, State},
    telemetry::Counter,
};

/// Answers for a won claim. Dropping it ends the claim, as a crash would if its work had begun.
pub(crate) struct ClaimGuard {
    pub(crate) state: Arc<ClaimState>,
    /// A stream and the final write keep it too.
    admission: Arc<Admission>,
    /// Present until it goes to the last write.
    lease: Option<LeaseGuard>,
    after_crash: bool,
    started: bool,
    /// The head of a streamed answer. Without a body by the end, it is recorded alone.
    head: Option<Answer>,
}

/// Why work gave no result.
pub(crate) enum Interrupted {
    Panicked(Box<dyn Any + Send>),
    /// It timed out, or lost its claim.
    CutOff(Error),
}

/// A claim's ending, and what its caller may do next.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Conclusion {
    pub(crate) ending: Ending,
    /// Whether a retry is known to repeat no effect.
    pub(crate) retry_is_safe: bool,
    /// The work's answer may be false, and must not reach its caller.
    pub(crate) is_withheld: bool,
}

impl ClaimGuard {
    pub(super) fn new(
        state: Arc<ClaimState>,
        admission: Admission,
        lease: LeaseGuard,
        after_crash: bool,
    ) -> Self {
        let (admission, lease) = (Arc::new(admission), Some(lease));
        Self { state, admission, lease, after_crash, started: false, head: None }
    }

    pub(crate) fn gate(&self) -> &Arc<Gate> {
        &self.admission.gate
    }

    fn count(&self, counter: Counter) {
        self.state.row.as_ref().inspect(|row| row.storage().metrics.count(counter));
    }

    /// Runs the claim's work until it ends, panics, outlasts `handler_timeout` or loses its claim.
    pub(crate) async fn supervise<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<T, Interrupted> {
        self.started = true;
        if self.after_crash {
            self.count(Counter::Takeovers);
            tracing::warn!(self.state.attempt, "running again after an abandoned attempt");
        }
        let state = &self.state;
        let mut slot = pin!(Some(AssertUnwindSafe(work).catch_unwind()));
        let work = poll_fn(|cx| {
            slot.as_mut().as_pin_mut().map_or(Poll::Pending, |work| state.enter(|| work.poll(cx)))
        });
        let watchdog = async {
            state.stop(tokio::select! {
                biased;
                () = runtime::sleep(state.time_left()) => Error::TimedOut,
                () = self.claim_is_lost() => Error::ClaimLost,
            });
            std::future::pending().await
        };
        let ended = tokio::select! {
            biased;
            ended = work => ended.map_err(Interrupted::Panicked),
            never = watchdog => never,
            why = state.wait_until_stopped() => Err(Interrupted::CutOff(why)),
        };
        // Dropping a SQLite query in flight panics on an actix worker.
        let _ = catch_unwind(AssertUnwindSafe(|| slot.set(None)));
        ended
    }

    async fn claim_is_lost(&self) {
        while let Some(lease) = &self.lease {
            lease.not_held().await;
            if self.state.lose() {
                return;
            }
        }
    }

    /// Chooses the claim's ending. [`finish`](Self::finish) then writes it.
    pub(crate) fn conclude(&self, outcome: Outcome) -> Conclusion {
        let (ending, facts) = self.state.end(outcome);
        let row = self.state.row.as_ref();
        let retry_is_safe = match ending {
            Ending::Record | Ending::Committed | Ending::Lost => true,
            Ending::Unknown | Ending::StepsChanged => false,
            // Such work has said where its effects are.
            _ if outcome == Outcome::NoAnswer
                && (facts.has_steps || facts.forbid_asked || facts.marker_write_failed) =>
            {
                true
            }
            _ => {
                facts.release_asked || row.is_some_and(|row| row.storage().settings.retry_failures)
            }
        };
        let is_withheld = is_withheld(outcome, facts);
        if is_withheld {
            tracing::error!(
                "withholding an answer, since its transaction was dropped or rolled back, or may \
                 have committed another"
            );
        }
        Conclusion { ending, retry_is_safe, is_withheld }
    }

    /// Stores the head of an answer whose body is still to come, unless a transaction has.
    pub(crate) async fn record_head(&mut self, head: Answer) {
        let row = self.state.row.as_ref().filter(|_| self.state.committed().is_none());
        let change = row.map(|row| row.answer(&self.state.operation.seal, &head, State::Streaming));
        self.head = Some(head);
        if let Some(change) = change {
            let state = Arc::clone(&self.state);
            self.wait_for_write(async move { _ = persist(&state, change, None).await }).await;
        }
    }

    /// Makes the last write, with `answer` if one is to be recorded. Waits up to `record_grace`
    /// for it to land, so that an immediate retry sees it.
    pub(crate) async fn finish(&mut self, answer: Option<Answer>) {
        if let Some(write) = self.last_write(answer) {
            self.wait_for_write(write).await;
        }
    }

    async fn wait_for_write(&self, write: impl Future<Output = ()> + Send + 'static) {
        let write = runtime::unstoppable(write);
        let grace = self.state.row.as_ref().map(|row| row.storage().settings.record_grace);
        if let Some(grace) = grace.filter(|grace| !grace.is_zero()) {
            runtime::timeout(grace, write).await;
        }
    }

    fn last_write(&mut self, answer: Option<Answer>) -> Option<impl Future<Output = ()> + use<>> {
        let (lease, state) = (self.lease.take()?, Arc::clone(&self.state));
        let dropped = if self.started { Outcome::Interrupted } else { Outcome::NotStarted };
        let (ending, row) = (state.end(dropped).0, state.row.as_ref()?);
        let (change, head) = match ending {
            Ending::Lost => {
                report_lost(row);
                return None;
            }
            Ending::Record => self.record(row, answer.or(self.head.clone())?, State::HELD),
            Ending::Committed => self.rewrite_committed(row, answer.or(self.head.clone()))?,
            _ => (state.give_up(ending)?, None),
        };
        if ending == Ending::Unknown {
            tracing::error!(record_id = %row.owner.id, "an operation's outcome is unknown; it waits for an operator");
        } else if change.to == Some(State::Unknown) {
            tracing::warn!(record_id = %row.owner.id, "an operation stopped after an outside step; it waits for a retry or an operator");
        }
        // The lease is renewed, and a drain waits, until the write has landed.
        let held = (lease, Arc::clone(&self.admission), self.gate().track_write());
        Some(async move {
            let written = persist(&state, change, head).await;
            match (ending, written, &state.row) {
                (Ending::Record, Some(Written::Applied), _) => state.note_recorded(),
                // A release may follow a commit whose reply was lost, so only an answer can tell.
                (Ending::Record, Some(Written::NotApplied), Some(row)) => report_lost(row),
                _ => {}
            }
            drop(held);
        })
    }

    /// The change that records `answer`, and the answer's head if it has a body to leave out.
    fn record(
        &self,
        row: &Ownership,
        answer: Answer,
        from: &'static [State],
    ) -> (Change, Option<Answer>) {
        let mut answer = self.state.capped(answer, usize::MAX);
        let change = row.answer(&self.state.operation.seal, &answer, State::Recorded);
        (Change { from, ..change }, answer.body.take().map(|_| answer))
    }

    /// Makes a committed record match the answer that left, which inner middleware may have
    /// changed. A committed stream gets its body this way, or ends without one.
    fn rewrite_committed(
        &self,
        row: &Ownership,
        sent: Option<Answer>,
    ) -> Option<(Change, Option<Answer>)> {
        let (committed, is_whole) = match self.state.committed()? {
            Commit::Answer(answer) => (answer, true),
            Commit::Head(head) => (head, false),
            Commit::Step(_) => return None,
        };
        let mut sent = sent.unwrap_or_else(|| committed.clone());
        sent.body.take_if(|_| is_whole && committed.body.is_none());
        if !sent.has_head_of(&committed) || is_whole && sent.body != committed.body {
            tracing::warn!(
                "a response changed after its transaction had committed it, so its record is \
                 rewritten; change it in the transaction's closure, or outside the wrap"
            );
        } else if is_whole {
            return None;
        }
        Some(self.record(row, sent, &[State::Streaming, State::Recorded]))
    }
}

impl Drop for ClaimGuard {
    fn drop(&mut self) {
        if let Some(write) = self.last_write(None) {
            runtime::spawn(write);
        }
    }
}

/// Repeats a write for as long as its record could matter.
async fn persist(state: &ClaimState, change: Change, head: Option<Answer>) -> Option<Written> {
    let (row, from) = (state.row.as_ref()?, change.from);
    let without_body = head.map(|head| {
        move || Change { from, ..row.answer(&state.operation.seal, &head, State::Recorded) }
    });
    let give_up_after = row.storage().settings.write_retry_limit();
    let written =
        row.writer.write(change, without_body.as_ref().map(|make| make as _), give_up_after);
    let record_id = row.owner.id;
    let report =
        |error: &_| tracing::error!(%record_id, %error, "gave up on an idempotency record");
    written.await.inspect_err(report).ok()
}

fn report_lost(row: &Ownership) {
    row.storage().metrics.count(Counter::ClaimsLost);
    tracing::error!(record_id = %row.owner.id, "an idempotency claim was lost while its work ran");
}
