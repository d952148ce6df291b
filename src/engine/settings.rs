//! The settings that the middleware and the `Manager` share.

use std::time::Duration;

use super::error::BuildError;

const DAY: Duration = Duration::from_hours(24);

/// The least default of `idle_timeout`, so that a short lease does not shorten it.
const MIN_DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// What a retry does after an attempt was interrupted: by a crash, a panic, `handler_timeout` or a
/// dropped job.
///
/// With any variant, `forbid_rerun` and an unfinished [`step_once`](crate::Steps::step_once)
/// prevent a rerun, and a returned 5xx or a job's `Err` releases the key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Abandoned {
    /// One retry runs the work again if that is known to be safe: the attempt had begun a step or
    /// the claim's transaction, or the scope has `retry_failures(true)`. Otherwise retries get
    /// `outcome_unknown` until an operator resolves or releases the record.
    ///
    /// The first step or transaction costs one write, which declares the **whole** handler or job
    /// rerunnable.
    #[default]
    RunAgainIfSafe,
    /// One retry always runs the work again. Use it where every effect is in a transaction, a
    /// step or a `Recorder`'s transaction, or is sent with a derived key. It saves the write of
    /// [`RunAgainIfSafe`](Self::RunAgainIfSafe), and also recovers from a crash before that write.
    RunAgain,
    /// Retries always get `outcome_unknown`, and the record never expires, even with no retry.
    Refuse,
}

/// Which interface an engine serves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Workload {
    /// Requests with a key in a header.
    Requests,
    /// Requests whose key `key_from` finds. Others can know such a key, and forge a request.
    RequestsWithPublicKeys,
    Jobs,
}

/// How long the owner of an expired `lease` has to renew it once a retry has arrived.
pub(crate) fn get_grace_period(lease: Duration) -> Duration {
    lease / 2
}

#[derive(Debug, Clone)]
pub(crate) struct Settings {
    pub(crate) workload: Workload,
    pub(crate) ttl: Duration,
    pub(crate) lease: Duration,
    pub(crate) namespace: String,
    pub(crate) max_response_bytes: usize,
    pub(crate) wait_for_original: Duration,
    pub(crate) on_abandoned: Abandoned,
    pub(crate) handler_timeout: Duration,
    pub(crate) max_running: usize,
    pub(crate) store_timeout: Duration,
    pub(crate) record_grace: Duration,
    pub(crate) drain_timeout: Duration,
    pub(crate) max_replay_bytes: usize,
    pub(crate) retry_failures: bool,
    pub(crate) step_key_ttl: Option<Duration>,
    pub(crate) idle_timeout: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            workload: Workload::Requests,
            ttl: DAY,
            lease: Duration::from_secs(6),
            namespace: String::new(),
            max_response_bytes: 1 << 20,
            wait_for_original: Duration::ZERO,
            on_abandoned: Abandoned::default(),
            handler_timeout: Duration::from_mins(15),
            max_running: 10_000,
            store_timeout: Duration::from_secs(5),
            record_grace: Duration::from_secs(1),
            drain_timeout: Duration::from_secs(30),
            max_replay_bytes: 64 << 20,
            retry_failures: false,
            step_key_ttl: None,
            idle_timeout: None,
        }
    }
}

impl Settings {
    pub(super) fn step_key_ttl(&self) -> Duration {
        self.step_key_ttl.unwrap_or(self.ttl.min(DAY))
    }

    pub(crate) fn idle_timeout(&self) -> Duration {
        self.idle_timeout.unwrap_or(self.lease.max(MIN_DEFAULT_IDLE_TIMEOUT))
    }

    /// How long a final write is retried: for as long as its record could matter.
    pub(super) fn write_retry_limit(&self) -> Duration {
        self.ttl.max(self.idle_timeout() * 10)
    }

    /// The longest backoff of a retried write, which must fit several times into a grace period.
    pub(super) fn max_write_backoff(&self) -> Duration {
        (self.lease / 10).min(Duration::from_secs(1))
    }

    /// Whether an interrupted attempt runs again only if its record has a journal.
    pub(super) fn rerun_requires_journal(&self) -> bool {
        self.on_abandoned == Abandoned::RunAgainIfSafe && !self.retry_failures
    }

    pub(super) fn validate(&self) -> Result<(), BuildError> {
        let (ms, decades) = (Duration::from_millis(1), DAY * 36_500);
        for (setting, value, least, most, range) in [
            ("ttl", self.ttl, ms, decades, "1 ms to 100 years"),
            ("lease", self.lease, ms * 10, DAY, "10 ms to 24 hours"),
            ("idle_timeout", self.idle_timeout(), ms, DAY, "1 ms to 24 hours"),
            ("handler_timeout", self.handler_timeout, ms, Duration::MAX, "1 ms or more"),
            ("store_timeout", self.store_timeout, ms, DAY, "1 ms to 24 hours"),
            ("wait_for_original", self.wait_for_original, Duration::ZERO, DAY, "at most 24 hours"),
        ] {
            if !(least..=most).contains(&value) {
                return Err(BuildError::new(setting, format!("must be {range}, not {value:?}")));
            }
        }
        if self.max_response_bytes > 256 << 20 {
            return Err(BuildError::new("max_response_bytes", "must be at most 256 MiB"));
        }
        if self.max_running == 0 {
            return Err(BuildError::new("max_running", "must be at least 1"));
        }
        Ok(())
    }
}

/// Gives a builder with a field `engine: Settings` its methods for those settings.
macro_rules! engine_setters {
    () => {
        engine_setters! {
            /// How long a key is remembered, from its claim. Default: 24 hours. Make it longer
            /// than any client keeps retrying.
            ttl: std::time::Duration,
            /// How long a claim stays valid without a renewal; it is renewed every third of this.
            /// Default: 6 s. After a crash, a retry learns the outcome once the lease and a grace
            /// period of half a lease have passed. Raise it if the process can pause for longer.
            lease: std::time::Duration,
            /// The largest body or result that is kept. Default: 1 MiB. A larger one reaches
            /// its first caller whole and is omitted from replays; the work never runs again.
            max_response_bytes: usize,
            /// How long a duplicate waits for the first answer before it is told that the key
            /// is in flight. Default: not at all. Set it for callers that cannot retry.
            wait_for_original: std::time::Duration,
            /// What a retry does after a crash. Default:
            /// [`RunAgainIfSafe`](crate::Abandoned::RunAgainIfSafe).
            on_abandoned: $crate::Abandoned,
            /// How long after its claim the work is dropped. Retries are then treated as after a
            /// crash; see `on_abandoned`. Default: 15 minutes.
            handler_timeout: std::time::Duration,
            /// The most keyed operations at once, with their streams and unwritten records.
            /// Default: 10,000. They outlive their connections, so the server's own limit does
            /// not bound them. A caller may start more only while it has fewer than are free, so
            /// one alone gets half; a single tenant gets all. Replays need none.
            max_running: usize,
            /// How long a claim may take before the caller is refused. Default: 5 s.
            store_timeout: std::time::Duration,
            /// How long an answer waits for its record, so that an immediate retry is a replay.
            /// Default: 1 s. Zero answers first and records after.
            record_grace: std::time::Duration,
            /// How long a drain waits for running work and its records. Default: 30 s. A drain
            /// that covers several settings takes the longest.
            drain_timeout: std::time::Duration,
            /// The most bytes of stored answers over 8 KiB that are being replayed at once.
            /// Default: 64 MiB. Further replays wait, and get `overloaded` after half of
            /// `store_timeout`. Callers share it as they share `max_running`.
            max_replay_bytes: usize,
        }

        /// How long the services that `step_with_key` calls remember a key. An interrupted step
        /// that first began longer ago is an unknown outcome. Default: the shorter of `ttl` and
        /// 24 hours.
        pub fn step_key_ttl(mut self, ttl: std::time::Duration) -> Self {
            self.engine.step_key_ttl = Some(ttl);
            self
        }

        /// How long a transaction's `BEGIN` or `COMMIT` may wait for its reply, how long the
        /// database keeps an idle transaction that has written the record, and how long a
        /// response stream is read after its client has disconnected. The first two are at least
        /// 2 s. A record also stays this long after its last write, or for `ttl` if that is
        /// shorter. Default: the longer of 30 s and `lease`.
        pub fn idle_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.engine.idle_timeout = Some(timeout);
            self
        }
    };
    ($($(#[$doc:meta])+ $name:ident: $type:ty,)+) => {$(
        $(#[$doc])+
        pub fn $name(mut self, $name: $type) -> Self {
            self.engine.$name = $name;
            self
        }
    )+};
}
pub(crate) use engine_setters;
