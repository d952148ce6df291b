//! Duplicates that wait for the first answer, and take turns to ask the store for it.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    error::{Error, LeaseEnd, Refusal},
    seal::{Answer, Digest, Seal},
};
use crate::runtime;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// What a try at a key leads to.
pub(crate) enum Start<Claim> {
    Run(Claim),
    Replay(Answer),
}

type Line = Arc<tokio::sync::Mutex<Watch>>;

/// The lines by fingerprint MAC, which is the same only for one record and one request.
#[derive(Default)]
pub(super) struct Waiters(Mutex<HashMap<Digest, (Line, usize)>>);

/// What the waiter at the front knows, and leaves to the next.
#[derive(Default)]
struct Watch {
    /// When the key was last found in flight, and how long to pause after that.
    in_flight: Option<(Instant, Duration)>,
    /// What the store said then, if the owner had missed a renewal.
    lease_end: Option<LeaseEnd>,
    /// The last other result, and when it came. Only those who waited by then may use it.
    result: Option<(Instant, Result<Answer, Refusal>)>,
}

struct InLine<'a> {
    waiters: &'a Waiters,
    request: Digest,
}

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        let mut lines = self.waiters.0.lock();
        let last = lines.get_mut(&self.request).is_some_and(|(_, length)| {
            *length -= 1;
            *length == 0
        });
        if last {
            lines.remove(&self.request);
        }
    }
}

impl Waiters {
    pub(super) async fn wait<Claim, F: Future<Output = Result<Start<Claim>, Refusal>>>(
        &self,
        seal: &Seal,
        limit: Duration,
        try_once: impl Fn() -> F,
    ) -> Result<Start<Claim>, Refusal> {
        let (joined, request) = (Instant::now(), seal.fingerprint);
        let line = {
            let mut lines = self.0.lock();
            let (line, length) = lines.entry(request).or_default();
            *length += 1;
            Arc::clone(line)
        };
        let _in_line = InLine { waiters: self, request };
        let mut watch = runtime::timeout(limit, line.lock()).await.ok_or(Error::InFlight)?;
        if let Some((_, result)) = watch.result.as_ref().filter(|(at, _)| *at >= joined) {
            return result.clone().map(Start::Replay);
        }
        loop {
            let mut pause = FIRST_PAUSE;
            if let Some((seen, last_pause)) = watch.in_flight {
                let left = limit.saturating_sub(joined.elapsed());
                let due_in = last_pause.saturating_sub(seen.elapsed());
                runtime::sleep(due_in.min(left)).await;
                if left <= due_in {
                    return Err(watch.lease_end.map_or(Error::InFlight.into(), Refusal::from));
                }
                pause = LONGEST_PAUSE.min(last_pause * 2);
            }
            let result = match try_once().await {
                Ok(Start::Run(claim)) => {
                    watch.in_flight = Some((Instant::now(), FIRST_PAUSE));
                    watch.lease_end = None;
                    return Ok(Start::Run(claim));
                }
                Ok(Start::Replay(answer)) => Ok(answer),
                // Someone is known to run it, so this must not end in an unprotected run.
                Err(Refusal { error: Error::StoreUnavailable(_), .. })
                    if watch.in_flight.is_some() =>
                {
                    Err(Error::InFlight.into())
                }
                Err(refusal) => Err(refusal),
            };
            if let Err(Refusal { error: Error::InFlight, lease_end, .. }) = result {
                watch.in_flight = Some((Instant::now(), pause));
                watch.lease_end = lease_end;
            } else {
                *watch =
                    Watch { result: Some((Instant::now(), result.clone())), ..Watch::default() };
                return result.map(Start::Replay);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;
    use crate::{IdempotencyKey, RecordId};

    #[tokio::test]
    async fn waiters_that_give_up_or_are_dropped_leave_nothing_behind() {
        let seal = Seal::for_row(RecordId([0; 32]), &IdempotencyKey::random(), [0; 32]);
        let waiters = Waiters::default();
        let wait = |limit| {
            waiters.wait(&seal, limit, async || Err::<Start<()>, _>(Error::InFlight.into()))
        };
        let patient = join_all((0..500).map(|_| wait(Duration::MAX)));
        let hasty = join_all((0..500).map(|_| wait(FIRST_PAUSE)));
        tokio::select! {
            biased;
            _ = patient => unreachable!(),
            ended = hasty => assert!(ended.iter().all(|end| matches!(end, Err(Refusal { error: Error::InFlight, .. })))),
        }
        assert!(waiters.0.lock().is_empty());
    }
}
