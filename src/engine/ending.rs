//! What becomes of a claim when its work ends. This is the only place that chooses.

/// What the work did.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// Its caller left, or was refused, before it began.
    NotStarted,
    /// It gave a response or a result, which the policy calls `recordable` or not.
    Answer { class: ResponseClass, recordable: bool },
    /// It gave nothing that could be replayed: a job's `Err`, or one of our retryable errors.
    NoAnswer,
    /// It panicked, timed out or was dropped.
    Interrupted,
}

/// What a response, or a job's result, says about the operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ResponseClass {
    /// Its effects took place.
    Success,
    /// The request was rejected, and the client may correct it.
    ClientError,
    /// The client is asked to send the same request again.
    RetryRequest,
    /// The work failed, possibly after an effect.
    Failure,
}

/// What else is known about the claim.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Facts {
    /// Another attempt, or an operator, has taken the key.
    pub(crate) lost: bool,
    /// The application's transaction has committed the answer.
    pub(crate) committed: bool,
    /// That transaction, or a step's, may have committed: it is committing, or got no reply.
    pub(crate) commit_in_doubt: bool,
    /// A transaction's writes were undone, and the work got no error from it.
    pub(crate) rolled_back_unseen: bool,
    pub(crate) release_asked: bool,
    pub(crate) rerun_forbidden: bool,
    /// The work has called `forbid_rerun`, so it had no effect before that succeeded.
    pub(crate) forbid_asked: bool,
    /// The work declared itself rerunnable, and was stopped because that could not be stored.
    pub(crate) marker_write_failed: bool,
    /// The setting is `Abandoned::Refuse`.
    pub(crate) refuses_takeover: bool,
    /// This is a later attempt, or a key was derived. Another request must not inherit either.
    pub(crate) bound_to_request: bool,
    /// Others can know the key, so a forged request must not keep it from the real one.
    pub(crate) has_public_key: bool,
    pub(crate) has_steps: bool,
    /// A step other than a read has begun, and was not undone.
    pub(crate) step_may_have_effect: bool,
    /// A step that an earlier attempt began has not been reached.
    pub(crate) skipped_a_step: bool,
    /// A step did not match the journal.
    pub(crate) steps_changed: bool,
    /// An outside step has begun and not finished.
    pub(crate) step_pending: bool,
    /// A job that the work started is not done, and may yet be.
    pub(crate) job_pending: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// Store the answer, for retries to replay.
    Record,
    /// The answer is stored already.
    Committed,
    /// Forget the key.
    Delete,
    /// Let the same request run again at once, and refuse any other.
    Release,
    /// Leave it as a crash would, without the wait for its lease.
    Abandon,
    /// Refuse retries until an operator acts.
    Unknown,
    /// Keep the steps for code that matches them, and answer `steps_changed`.
    StepsChanged,
    /// The row is not ours to write.
    Lost,
}

/// Whether the work's answer may be false, so that its caller must get an error instead.
pub(crate) fn is_withheld(outcome: Outcome, facts: Facts) -> bool {
    let Outcome::Answer { class, .. } = outcome else { return false };
    let is_suspect = facts.commit_in_doubt && class != ResponseClass::Failure
        || facts.rolled_back_unseen && class == ResponseClass::Success;
    is_suspect && !facts.committed
}

/// Whether a different request with this key must get `key_reused` after an unrecorded response.
fn keeps_fingerprint(class: ResponseClass, facts: Facts) -> bool {
    let may_have_effect =
        class == ResponseClass::Failure || facts.bound_to_request || facts.step_may_have_effect;
    let expects_same_request = class == ResponseClass::RetryRequest || facts.has_steps;
    may_have_effect || expects_same_request && !facts.has_public_key
}

pub(crate) fn choose(outcome: Outcome, facts: Facts) -> Ending {
    let released = facts.release_asked && !facts.rerun_forbidden;
    let outcome = match outcome {
        _ if is_withheld(outcome, facts) => Outcome::NoAnswer,
        // However it is worded, such an answer says "not finished", and must not be replayed.
        Outcome::Answer { class, .. }
            if class != ResponseClass::Success && (facts.job_pending || facts.step_pending) =>
        {
            Outcome::NoAnswer
        }
        Outcome::Answer { .. } if facts.job_pending && facts.has_steps => Outcome::NoAnswer,
        outcome => outcome,
    };
    match outcome {
        _ if facts.committed => Ending::Committed,
        _ if facts.lost => Ending::Lost,
        _ if facts.steps_changed => Ending::StepsChanged,
        Outcome::Answer { recordable, .. } if facts.rerun_forbidden || recordable && !released => {
            if facts.skipped_a_step {
                Ending::StepsChanged
            } else {
                Ending::Record
            }
        }
        _ if facts.rerun_forbidden => Ending::Unknown,
        Outcome::Interrupted if released => Ending::Release,
        Outcome::Interrupted if facts.refuses_takeover => Ending::Unknown,
        Outcome::Interrupted => Ending::Abandon,
        Outcome::NotStarted if !facts.bound_to_request => Ending::Delete,
        Outcome::Answer { class, .. } if !keeps_fingerprint(class, facts) => Ending::Delete,
        _ => Ending::Release,
    }
}

#[cfg(test)]
mod tests {
    use super::{Ending::*, ResponseClass::*, *};

    #[test]
    fn each_outcome_has_its_ending() {
        let answer = |class, recordable| Outcome::Answer { class, recordable };
        let outcomes = [
            answer(Success, true),
            answer(ClientError, true),
            answer(ClientError, false),
            answer(Failure, false),
            Outcome::NoAnswer,
            Outcome::Interrupted,
        ];
        type Row = (fn(&mut Facts), [Ending; 6]);
        #[rustfmt::skip]
        let table: [Row; 17] = [
            (|_| (),                         [Record, Record, Delete, Release, Release, Abandon]),
            (|f| f.bound_to_request = true,  [Record, Record, Release, Release, Release, Abandon]),
            (|f| f.has_steps = true,         [Record, Record, Release, Release, Release, Abandon]),
            (|f| f.refuses_takeover = true,  [Record, Record, Delete, Release, Release, Unknown]),
            (|f| f.release_asked = true,     [Delete, Delete, Delete, Release, Release, Release]),
            (|f| f.rerun_forbidden = true,   [Record, Record, Record, Record, Unknown, Unknown]),
            (|f| f.job_pending = true,       [Record, Release, Release, Release, Release, Abandon]),
            (|f| f.step_pending = true,      [Record, Release, Release, Release, Release, Abandon]),
            (|f| f.commit_in_doubt = true,   [Release, Release, Release, Release, Release, Abandon]),
            (|f| f.rolled_back_unseen = true, [Release, Record, Delete, Release, Release, Abandon]),
            (|f| f.lost = true,              [Lost; 6]),
            (|f| f.committed = true,         [Committed; 6]),
            (|f| f.steps_changed = true,     [StepsChanged; 6]),
            (|f| (f.release_asked, f.rerun_forbidden) = (true, true),
                                             [Record, Record, Record, Record, Unknown, Unknown]),
            (|f| (f.release_asked, f.has_steps) = (true, true), [Release; 6]),
            (|f| (f.job_pending, f.has_steps) = (true, true),
                                             [Release, Release, Release, Release, Release, Abandon]),
            (|f| (f.skipped_a_step, f.has_steps) = (true, true),
                                             [StepsChanged, StepsChanged, Release, Release, Release, Abandon]),
        ];
        for (set, endings) in table {
            let mut facts = Facts::default();
            set(&mut facts);
            assert_eq!(outcomes.map(|outcome| choose(outcome, facts)), endings, "{facts:?}");
        }
        for (bound_to_request, ending) in [(false, Delete), (true, Release)] {
            let facts = Facts { bound_to_request, ..Facts::default() };
            assert_eq!(choose(Outcome::NotStarted, facts), ending);
        }
    }

    #[test]
    fn public_key_keeps_fingerprint_only_after_possible_effect() {
        let public = Facts { has_public_key: true, ..Facts::default() };
        for (facts, expected) in [
            (Facts::default(), [false, true, true]),
            (public, [false, false, true]),
            (Facts { has_steps: true, ..public }, [false, false, true]),
            (Facts { has_steps: true, step_may_have_effect: true, ..public }, [true; 3]),
            (Facts { bound_to_request: true, ..public }, [true; 3]),
        ] {
            let classes = [ClientError, RetryRequest, Failure];
            assert_eq!(classes.map(|class| keeps_fingerprint(class, facts)), expected, "{facts:?}");
        }
    }
}
