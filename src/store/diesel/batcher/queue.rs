//! The claims and changes that wait, and how a batch is cut from them.

use std::{
    collections::{BTreeMap, VecDeque, btree_map::Entry},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use crate::store::{
    Begun, Change, NewClaim, Record, RecordId, StoreError, StoreErrorKind,
    diesel::{
        errors::contended,
        session::{Batch, Written},
    },
    time_to_send,
};

/// A batch takes no further change once it writes this much.
const MAX_WRITE_BYTES: usize = 1 << 20;
/// The most that a batch reads, unless one claim alone asks for more.
const MAX_READ_BYTES: usize = 2 << 20;

pub(super) struct Job<In, Out> {
    pub(super) input: In,
    pub(super) queued: Instant,
    pub(super) reply: oneshot::Sender<Result<Out, StoreError>>,
}

impl<In, Out> Job<In, Out> {
    fn answer(self, result: Result<Out, StoreError>) {
        // A caller that left has made its own arrangements.
        let _ = self.reply.send(result);
    }
}

type ClaimJob = Job<Arc<NewClaim>, Begun>;
type ChangeJob = Job<Change, bool>;

impl ClaimJob {
    /// Whether it would likely land after its caller gave up, and cost a release too.
    fn is_late(&self, now: Instant) -> bool {
        now - self.queued > self.input.timeout / 2
    }
}

/// The jobs of one batch. They go by id, so that two batches never lock in opposite orders.
#[derive(Default)]
pub(super) struct Jobs {
    /// Only the first claim for an id is sent; the others learn from its result.
    claims: BTreeMap<RecordId, (ClaimJob, Vec<ClaimJob>)>,
    changes: BTreeMap<RecordId, ChangeJob>,
    /// The largest `max_read` among the claims.
    max_read: usize,
}

impl Jobs {
    pub(super) fn len(&self) -> usize {
        self.claims.len() + self.changes.len()
    }

    /// Whether the batch can take `claim` and still read no more than it should.
    fn can_read(&self, claim: &NewClaim) -> bool {
        let rows = self.claims.len() + usize::from(!self.claims.contains_key(&claim.owner.id));
        rows == 1 || self.max_read.max(claim.max_read) <= MAX_READ_BYTES / rows
    }

    fn split_off_half(&mut self) -> Self {
        let mut half = Self { max_read: self.max_read, ..Self::default() };
        while half.len() < self.len() {
            match self.claims.pop_last() {
                Some(claim) => half.claims.extend([claim]),
                None => half.changes.extend(self.changes.pop_last()),
            }
        }
        half
    }

    /// What to send, and the longest that a caller waits for it.
    pub(super) fn batch(&self) -> (Batch, Duration) {
        let batch = Batch {
            claims: self.claims.values().map(|(job, _)| Arc::clone(&job.input)).collect(),
            changes: self.changes.values().map(|job| job.input.clone()).collect(),
            // A small batch has room to spare, which saves its large replays a second read.
            max_read: self.max_read.max(MAX_READ_BYTES / self.claims.len().max(1)),
        };
        let timeouts = batch.claims.iter().map(|claim| claim.timeout);
        let limit = timeouts.chain(batch.changes.iter().map(|change| change.timeout)).max();
        // A change's timeout allows for its own bytes, and not for those that travel with it.
        let sizes = batch.changes.iter().map(|change| change.response.len());
        let others = sizes.clone().sum::<usize>() - sizes.max().unwrap_or(0);
        (batch, limit.unwrap_or_default().saturating_add(time_to_send(others)))
    }

    pub(super) fn are_wanted(&self) -> bool {
        self.claims.values().any(|(job, _)| !job.is_late(Instant::now()))
            || self.changes.values().any(|job| !job.reply.is_closed())
    }

    pub(super) fn answer(self, written: Written) {
        for (job, applied) in self.changes.into_values().zip(written.changes) {
            job.answer(applied);
        }
        for ((first, others), begun) in self.claims.into_values().zip(written.claims) {
            for job in others {
                job.answer(match &begun {
                    Ok(Begun::Claimed) => Ok(Begun::Found(Record::claimed(&first.input, 1))),
                    other => other.clone(),
                });
            }
            first.answer(begun);
        }
    }

    pub(super) fn fail(self, error: &StoreError) {
        // `Failed` would leave each claim that was never sent to be released, all on one row.
        let unsent =
            if error.kind() == StoreErrorKind::Failed { contended() } else { error.clone() };
        for (first, others) in self.claims.into_values() {
            others.into_iter().for_each(|job| job.answer(Err(unsent.clone())));
            first.answer(Err(error.clone()));
        }
        (self.changes.into_values()).for_each(|job| job.answer(Err(error.clone())));
    }
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) claims: VecDeque<ClaimJob>,
    pub(super) changes: VecDeque<ChangeJob>,
    /// The parts of batches that were cut, by kind or because one of their rows made them fail.
    halves: VecDeque<Jobs>,
    pub(super) closed: bool,
}

impl Queue {
    pub(super) fn retry_in_halves(&mut self, mut jobs: Jobs) {
        let half = jobs.split_off_half();
        self.halves.extend([jobs, half]);
    }

    /// Keeps one kind of write in `jobs`: updates, deletions or claims. The others go next.
    pub(super) fn keep_one_kind(&mut self, mut jobs: Jobs) -> Jobs {
        let (updates, deletions) = std::mem::take(&mut jobs.changes)
            .into_iter()
            .partition(|(_, job)| job.input.to.is_some());
        let of = |changes| Jobs { changes, ..Jobs::default() };
        let mut kinds =
            [of(updates), of(deletions), jobs].into_iter().filter(|jobs| jobs.len() > 0);
        let first = kinds.next().unwrap_or_default();
        self.halves.extend(kinds);
        first
    }

    /// Changes have room of their own in each batch, so they never starve behind claims.
    pub(super) fn next_batch(&mut self, max_rows: usize) -> Option<Jobs> {
        if let Some(half) = self.halves.pop_front() {
            return Some(half);
        }
        let (mut jobs, mut bytes) = (Jobs::default(), 0);
        while jobs.changes.len() < max_rows
            && bytes < MAX_WRITE_BYTES
            && let Some(job) = self.changes.pop_front()
        {
            match jobs.changes.entry(job.input.owner.id) {
                _ if job.reply.is_closed() => {}
                Entry::Vacant(slot) => bytes += slot.insert(job).input.response.len(),
                Entry::Occupied(_) => job.answer(Err(contended())),
            }
        }
        // Each claim makes a change. With equal room, a backlog of changes would never shrink.
        let max_claims = if self.changes.is_empty() { max_rows } else { max_rows.div_ceil(4) };
        let now = Instant::now();
        while jobs.claims.len() < max_claims
            && self.claims.front().is_some_and(|job| jobs.can_read(&job.input))
            && let Some(job) = self.claims.pop_front()
        {
            jobs.max_read = jobs.max_read.max(job.input.max_read);
            match jobs.claims.entry(job.input.owner.id) {
                _ if job.is_late(now) => {
                    job.answer(Err(StoreError::new(
                        StoreErrorKind::Unreachable,
                        "it is not keeping up",
                    )));
                }
                Entry::Vacant(slot) => drop(slot.insert((job, Vec::new()))),
                Entry::Occupied(slot) => slot.into_mut().1.push(job),
            }
        }
        (jobs.len() > 0).then_some(jobs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Owner, State};

    type Answer<T> = oneshot::Receiver<Result<T, StoreError>>;

    fn push<In, Out>(line: &mut VecDeque<Job<In, Out>>, input: In) -> Answer<Out> {
        let (reply, answer) = oneshot::channel();
        line.push_back(Job { input, queued: Instant::now(), reply });
        answer
    }

    fn owner(id: u8) -> Owner {
        Owner { id: RecordId([id; 32]), token: rand::random() }
    }

    fn claim(id: u8) -> Arc<NewClaim> {
        Arc::new(NewClaim {
            owner: owner(id),
            state: State::Running,
            max_read: 0,
            format: 1,
            fingerprint: [0; 32],
            key_digest: 0,
            method: String::new(),
            path: String::new(),
            ttl: Duration::MAX,
            lease: Duration::MAX,
            timeout: Duration::MAX,
        })
    }

    fn release(id: u8) -> Change {
        Change {
            owner: owner(id),
            from: State::HELD,
            max_stored: 0,
            to: None,
            status: 0,
            response: Default::default(),
            keep: Duration::MAX,
            timeout: Duration::MAX,
        }
    }

    #[test]
    fn only_the_claim_that_was_sent_is_in_doubt_after_a_failure() {
        use StoreErrorKind::{Contended, Failed};
        let mut queue = Queue::default();
        let answers = [7; 3].map(|id| push(&mut queue.claims, claim(id)));
        queue.next_batch(8).unwrap().fail(&StoreError::timed_out(Duration::ZERO));
        let kinds = answers.map(|mut answer| answer.try_recv().unwrap().unwrap_err().kind());
        assert_eq!(kinds, [Failed, Contended, Contended]);
    }

    #[test]
    fn a_batch_reads_a_bounded_amount_and_what_each_claim_asked_for() {
        let mut queue = Queue::default();
        let asked = [(1, 8_192), (1, 3 << 20), (2, 1 << 20), (3, 8_192), (4, 8_192)];
        let _waiting = asked.map(|(id, max_read)| {
            push(&mut queue.claims, Arc::new(NewClaim { max_read, ..(*claim(id)).clone() }))
        });
        let batches = std::iter::from_fn(|| queue.next_batch(8)).map(|jobs| jobs.batch().0);
        let reads: Vec<_> = batches.map(|batch| (batch.claims.len(), batch.max_read)).collect();
        assert_eq!(reads, [(1, 3 << 20), (2, 1 << 20), (1, 2 << 20)]);
    }

    #[test]
    fn claims_give_way_while_changes_are_behind() {
        let mut queue = Queue::default();
        let _waiting: Vec<_> = (0..12)
            .map(|id| (push(&mut queue.claims, claim(id)), push(&mut queue.changes, release(id))))
            .collect();
        let batches = std::iter::from_fn(|| queue.next_batch(8));
        let rows: Vec<_> = batches.map(|jobs| (jobs.changes.len(), jobs.claims.len())).collect();
        assert_eq!(rows, [(8, 2), (4, 8), (0, 2)]);
    }
}
