//! Claiming a key, or learning why not.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    budget::{Budget, Share},
    claim::ClaimState,
    decide::{Decision, Inheritance, decide},
    ending::Outcome,
    error::{BuildError, Error, LeaseEnd, Refusal},
    guard::ClaimGuard,
    identity::Operation,
    leases::Leases,
    seal::{Answer, FORMAT},
    settings::{Abandoned, Settings, Workload, get_grace_period},
    shutdown::{Admission, Gate},
    storage::Storage,
    unused_claim::{ClaimReleaser, UnusedClaim},
    waiters::{Start, Waiters},
    writer::{Writer, pauses_up_to},
};
use crate::{
    runtime,
    store::{
        AnyStore, Begun, Change, NewClaim, Owner, Record, State, StoreError, StoreErrorKind,
        Takeover,
    },
    telemetry::Counter,
};

/// A stored answer up to this size is read with the claim, and takes none of the replay budget.
const SMALL_ANSWER_BYTES: usize = 8 << 10;

/// The longest rest of a grace period that a retry waits out. A longer one gets `Retry-After`.
const MAX_GRACE_WAIT: Duration = Duration::from_secs(3);

/// What the middleware and the `Manager` are both made of.
pub(crate) struct Engine {
    pub(crate) storage: Arc<Storage>,
    pub(crate) gate: Arc<Gate>,
    writer: Arc<Writer>,
    leases: Arc<Leases>,
    replays: Arc<Budget>,
    releaser: ClaimReleaser,
    waiters: Waiters,
}

/// One try at a key, under one token.
struct Contender<'a> {
    storage: &'a Storage,
    replays: &'a Arc<Budget>,
    operation: &'a Operation,
    claim: Arc<NewClaim>,
    may_run: bool,
    /// What a write that got no reply may have won, and that write if it was a takeover.
    in_doubt: Option<(Inheritance, Option<Takeover>)>,
    replay_share: Option<Share>,
}

impl Engine {
    pub(crate) fn start(
        store: Arc<dyn AnyStore>,
        settings: Settings,
    ) -> Result<Arc<Self>, BuildError> {
        settings.validate()?;
        let Settings { max_running, drain_timeout, max_replay_bytes, .. } = settings;
        let storage = Storage::new(store, settings);
        storage.metrics.watch_open_outcomes(&storage.store);
        Ok(Arc::new(Self {
            gate: Gate::open(max_running, Arc::clone(&storage.store), drain_timeout),
            writer: Writer::new(Arc::clone(&storage)),
            leases: Leases::start(Arc::clone(&storage)),
            replays: Budget::new(max_replay_bytes),
            releaser: ClaimReleaser::new(Arc::clone(&storage)),
            waiters: Waiters::default(),
            storage,
        }))
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.storage.settings
    }

    /// Dropping the future leaves no claim behind.
    pub(crate) async fn begin(
        self: &Arc<Self>,
        operation: &Arc<Operation>,
    ) -> Result<Start<ClaimGuard>, Refusal> {
        let acquire = || self.acquire_after_grace_period(operation);
        match self.settings().wait_for_original {
            Duration::ZERO => acquire().await,
            limit => self.waiters.wait(&operation.seal, limit, acquire).await,
        }
    }

    /// Waits out another attempt's grace period, so that this retry learns the outcome. The wait
    /// is outside `store_timeout` and holds no permit.
    async fn acquire_after_grace_period(
        self: &Arc<Self>,
        operation: &Arc<Operation>,
    ) -> Result<Start<ClaimGuard>, Refusal> {
        let mut waited = Duration::ZERO;
        loop {
            match self.try_once(operation).await {
                // The margin allows a second, short wait if the database's clock runs slow.
                Err(Refusal {
                    lease_end: Some(LeaseEnd { remaining, is_grace_period: true }),
                    ..
                }) if waited + remaining <= MAX_GRACE_WAIT + Duration::from_millis(50) => {
                    runtime::sleep(remaining).await;
                    waited += remaining;
                }
                // The key is known to be in use, so this must not end in an unprotected run.
                Err(Refusal { error: Error::StoreUnavailable(_), .. }) if !waited.is_zero() => {
                    return Err(Error::InFlight.into());
                }
                result => return result,
            }
        }
    }

    async fn try_once(
        self: &Arc<Self>,
        operation: &Arc<Operation>,
    ) -> Result<Start<ClaimGuard>, Refusal> {
        let admission = self.gate.admit(operation.caller);
        let outer = ClaimState::current();
        // Running work may start jobs during a drain, since rejecting one would fail it part-way.
        let is_top_level_job = self.settings().workload == Workload::Jobs && outer.is_none();
        if is_top_level_job && admission.is_during_drain {
            return Err(Error::ShuttingDown.into());
        }
        let limit = self.settings().store_timeout;
        let claim = Arc::clone(self).try_claim(Arc::clone(operation), outer, admission);
        let start = runtime::timeout(limit, runtime::unstoppable(claim)).await;
        let start = start
            .unwrap_or_else(|| Err(Error::StoreUnavailable(StoreError::timed_out(limit)).into()));
        start.inspect_err(|refusal| self.report(refusal))
    }

    fn report(&self, Refusal { error, subject, .. }: &Refusal) {
        match error {
            Error::StoreUnavailable(error) => {
                self.storage.metrics.count(Counter::StoreErrors);
                tracing::warn!(%error, "cannot claim an idempotency key");
            }
            Error::RecordUnreadable => tracing::error!(
                "an idempotency record is unreadable; it was altered, or a newer release wrote it"
            ),
            Error::OutcomeUnknown => {
                tracing::warn!(step = subject, "a retry found an unknown outcome")
            }
            _ => {}
        }
    }

    /// Always runs to its end, so that it can give back a claim that nobody waits for. With no
    /// permit in `admission` it may still replay.
    async fn try_claim(
        self: Arc<Self>,
        operation: Arc<Operation>,
        outer: Option<Arc<ClaimState>>,
        admission: Admission,
    ) -> Result<Start<ClaimGuard>, Refusal> {
        self.releaser.check_capacity().map_err(Error::StoreUnavailable)?;
        let (settings, started) = (self.settings(), Instant::now());
        let owner = Owner { id: operation.id(), token: rand::random() };
        let refuses = settings.on_abandoned == Abandoned::Refuse;
        let claim = Arc::new(NewClaim {
            owner,
            state: if refuses { State::Forbidden } else { State::Running },
            format: FORMAT,
            fingerprint: operation.seal.fingerprint,
            key_digest: operation.key_digest,
            method: operation.method.clone(),
            path: operation.path.clone(),
            max_read: SMALL_ANSWER_BYTES,
            ttl: settings.ttl,
            lease: settings.lease,
            timeout: settings.store_timeout,
        });
        let mut contender = Contender {
            storage: &self.storage,
            replays: &self.replays,
            operation: &operation,
            claim,
            may_run: admission.permit.is_some(),
            in_doubt: None,
            replay_share: None,
        };
        let result = contender.contend(started).await;
        let state = |won| {
            ClaimState::new(operation.clone(), self.writer.clone(), owner, outer.clone(), won)
        };
        let (unused, refusal) = match result {
            Ok(Start::Replay(answer)) => return Ok(Start::Replay(answer)),
            Ok(Start::Run(won)) if contender.may_run => {
                let (lease, after_crash) = (self.leases.keep(owner, started), won.after_crash);
                let guard = ClaimGuard::new(state(won), admission, lease, after_crash);
                // The reply was so slow that the lease may have lapsed on its way here.
                if started.elapsed() > settings.lease && !guard.state.still_holds().await? {
                    return Err(Error::InFlight.into());
                }
                return Ok(Start::Run(guard));
            }
            Ok(Start::Run(won)) => (Some((won, None)), Error::Overloaded.into()),
            Err(refusal) => (contender.in_doubt, refusal),
        };
        if let Some((won, takeover)) = unused
            && let state = state(won)
            && let Some(release) = state.give_up(state.ending_for(Outcome::NotStarted))
        {
            let unused = UnusedClaim { claim: contender.claim, takeover, release };
            let (engine, write_token) = (Arc::clone(&self), self.gate.track_write());
            runtime::spawn(async move {
                engine.releaser.release(unused).await;
                drop(write_token);
            });
        }
        Err(refusal)
    }
}

impl Contender<'_> {
    /// Repeats [`claim_or_read`](Self::claim_or_read) while it loses races.
    async fn contend(&mut self, started: Instant) -> Result<Start<Inheritance>, Refusal> {
        let (mut pauses, mut lost_races, mut reconnected) = (None, 0, false);
        let timeout = self.storage.settings.store_timeout;
        loop {
            match self.claim_or_read().await {
                Ok(Some(start)) => return Ok(start),
                // The row stays locked: its owner is committing, or froze while it did.
                Ok(None) if lost_races == 8 => return Err(Error::InFlight.into()),
                Ok(None) => lost_races += 1,
                Err(Refusal { error: Error::StoreUnavailable(error), .. }) => match error.kind() {
                    StoreErrorKind::Contended if started.elapsed() < timeout => {}
                    // A broken connection gets one successor. The token makes that safe.
                    StoreErrorKind::Failed if started.elapsed() < timeout && !reconnected => {
                        reconnected = true;
                    }
                    StoreErrorKind::Overloaded => return Err(Error::Overloaded.into()),
                    StoreErrorKind::Unreadable => return Err(Error::RecordUnreadable.into()),
                    _ => return Err(Error::StoreUnavailable(error).into()),
                },
                Err(refusal) => return Err(refusal),
            }
            let pauses = pauses.get_or_insert_with(|| pauses_up_to(Duration::from_millis(20)));
            runtime::sleep(pauses.next().unwrap_or_default()).await;
        }
    }

    /// Claims or reads the row, and acts on it. `None` if it changed in between.
    async fn claim_or_read(&mut self) -> Result<Option<Start<Inheritance>>, Refusal> {
        loop {
            let begun = self.storage.begin(Arc::clone(&self.claim)).await;
            if begun.as_ref().is_err_and(StoreError::may_have_written) {
                self.in_doubt.get_or_insert((Inheritance::none(), None));
            }
            let record = match begun.map_err(Error::StoreUnavailable)? {
                Begun::Claimed => return Ok(Some(Start::Run(Inheritance::none()))),
                Begun::Found(record) => record,
            };
            let (seal, token) = (&self.operation.seal, self.claim.owner.token);
            let their_owner = Owner { id: seal.id, token: record.token };
            let length = match decide(&record, seal, token, &self.storage.settings)? {
                Decision::Replay(answer) if self.has_room_for(record.response.len()) => {
                    return Ok(Some(Start::Replay(self.counted(answer))));
                }
                Decision::Replay(_) => record.response.len(),
                Decision::Read(length) if length > self.claim.max_read => length,
                Decision::Read(_) => return Ok(None),
                Decision::Won(won) => return Ok(Some(Start::Run(won))),
                Decision::TakeOver(_) if !self.may_run => return Err(Error::Overloaded.into()),
                Decision::TakeOver(next) => return self.take_over(&record, next).await,
                Decision::GrantGrace => {
                    let granted = self.storage.grant_grace(their_owner).await.map(|()| true);
                    let remaining = get_grace_period(self.storage.settings.lease);
                    let lease_end = LeaseEnd { remaining, is_grace_period: true };
                    return reject_if_written(granted, lease_end.into());
                }
                Decision::KeepOpen(state) => {
                    let from =
                        if state.is_held() { &[State::Running] } else { &[State::Abandoned] };
                    let change = self.storage.change(their_owner, Some(state), record.response);
                    let kept = self.storage.settle(Change { from, ..change }).await;
                    return reject_if_written(kept, Error::OutcomeUnknown.into());
                }
            };
            drop((record, self.replay_share.take()));
            let room = self.replays.take(self.operation.caller, length);
            let room = runtime::timeout(self.storage.settings.store_timeout / 2, room).await;
            self.replay_share = Some(room.ok_or(Error::Overloaded)?);
            Arc::make_mut(&mut self.claim).max_read = length;
        }
    }

    async fn take_over(
        &mut self,
        seen: &Record,
        next: Inheritance,
    ) -> Result<Option<Start<Inheritance>>, Refusal> {
        let mut claim = Arc::clone(&self.claim);
        if next.journal.is_open() {
            Arc::make_mut(&mut claim).state = State::Forbidden;
        }
        let takeover = Takeover {
            claim,
            attempt: next.attempt,
            seen_token: seen.token,
            seen_state: seen.state,
            response: next.journal.encode(),
            // The old owner may wake, and save a step that we have not seen.
            max_stored: seen.response.len().max(seen.unread),
        };
        match self.storage.take_over(takeover.clone()).await {
            Ok(won) => Ok(won.then_some(Start::Run(next))),
            Err(error) => {
                if error.may_have_written() {
                    self.in_doubt = Some((next, Some(takeover)));
                }
                Err(Error::StoreUnavailable(error).into())
            }
        }
    }

    fn has_room_for(&mut self, length: usize) -> bool {
        if length > SMALL_ANSWER_BYTES && self.replay_share.is_none() {
            self.replay_share = self.replays.try_take(self.operation.caller, length);
        }
        length <= SMALL_ANSWER_BYTES || self.replay_share.is_some()
    }

    /// Makes the answer's body keep its share of the replay budget until it has been sent.
    fn counted(&mut self, mut answer: Answer) -> Answer {
        struct Counted(Bytes, #[expect(dead_code)] Share);
        impl AsRef<[u8]> for Counted {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        if let Some(share) = self.replay_share.take() {
            // The head is a slice of the same buffer, and would keep all of it.
            answer.head = Bytes::copy_from_slice(&answer.head);
            answer.body = answer.body.map(|body| Bytes::from_owner(Counted(body, share)));
        }
        answer
    }
}

/// Returns `refusal` only if the write that makes it true has applied, and `Ok(None)` if the row
/// must be read again.
fn reject_if_written(
    written: Result<bool, StoreError>,
    refusal: Refusal,
) -> Result<Option<Start<Inheritance>>, Refusal> {
    match written {
        Ok(true) => Err(refusal),
        Ok(false) => Ok(None),
        Err(error) if error.is_contended() => Ok(None),
        Err(error) => {
            tracing::warn!(%error, "cannot update the record of an interrupted attempt");
            // Not `StoreUnavailable`, which could lead to an unprotected run.
            Err(Error::InFlight.into())
        }
    }
}
