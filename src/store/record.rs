//! What a store is given and what it gives back.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use bytes::Bytes;

/// Identifies a record: a digest of the namespace, the caller, the route and the key.
///
/// Logs and the binary show it as 64 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordId(pub [u8; 32]);

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for RecordId {
    type Err = ParseRecordIdError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The length rules out a leading `0x`, which a key may have.
        let id = hex::FromHex::from_hex(text).ok().filter(|_| text.len() == 64);
        id.map(Self).ok_or(ParseRecordIdError)
    }
}

/// A text is not a [`RecordId`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("a record's id is 64 hexadecimal digits")]
#[non_exhaustive]
pub struct ParseRecordIdError;

/// One attempt's right to write one row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner {
    /// The row.
    pub id: RecordId,
    /// Random, and new for each attempt.
    pub token: i64,
}

/// How far a row has come. The codes are bits, so SQL can test for a set of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum State {
    /// A handler runs.
    #[default]
    Running = 1,
    /// A handler runs, and has forbidden a rerun.
    Forbidden = 2,
    /// The response's head is stored and its body is on the way.
    Streaming = 4,
    /// The answer is stored.
    Recorded = 8,
    /// The owner gave up without an answer.
    Abandoned = 16,
    /// The owner gave up without an answer, after forbidding a rerun.
    Unknown = 32,
    /// An operator stored a status, with nothing sealed.
    Resolved = 64,
    /// The owner let go without an answer. The same request may run again at once, and the
    /// fingerprint still keeps another request out.
    Released = 128,
}

impl State {
    pub(crate) const ALL: &[Self] = &[
        Self::Running,
        Self::Forbidden,
        Self::Streaming,
        Self::Recorded,
        Self::Abandoned,
        Self::Unknown,
        Self::Resolved,
        Self::Released,
    ];
    pub(crate) const HELD: &[Self] = &[Self::Running, Self::Forbidden, Self::Streaming];
    pub(crate) const UNANSWERED: &[Self] = &[Self::Running, Self::Forbidden];

    /// The number to store.
    pub fn code(self) -> i16 {
        self as i16
    }

    /// The state with this code.
    pub fn from_code(code: i16) -> Option<Self> {
        Self::ALL.iter().copied().find(|state| state.code() == code)
    }

    /// Whether a row in this state has an owner and a lease.
    pub fn is_held(self) -> bool {
        Self::HELD.contains(&self)
    }

    /// Whether the outcome is open: an effect may have happened, and no answer says so. Such a
    /// row never expires.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Forbidden | Self::Unknown)
    }
}

/// What a row's lease says about its owner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Lease {
    /// The row is held, and its lease or last call has not ended.
    #[default]
    Live,
    /// The row is held, its lease has ended, and no last call was made since.
    Lapsed,
    /// The row is not held, or its last call has ended.
    Over,
}

/// A row as [`Store::begin`](super::Store::begin) found it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// From [`NewClaim::format`].
    pub format: i16,
    /// The token of the latest claim.
    pub token: i64,
    /// From [`NewClaim::fingerprint`].
    pub fingerprint: Bytes,
    /// 1, or from [`Takeover::attempt`].
    pub attempt: u32,
    /// How far it has come.
    pub state: State,
    /// From [`Change::status`]; 0 until then.
    pub status: u16,
    /// From [`Change::response`] or [`Takeover::response`]; empty until then.
    pub response: Bytes,
    /// The length of a response that was left out for exceeding [`NewClaim::max_read`], or 0.
    pub unread: usize,
    /// The lease, now.
    pub lease: Lease,
    /// The time until a [`Lease::Live`] lease or grace period ends; otherwise zero.
    pub lease_remaining: Duration,
    /// Whether the lease is [`Lease::Live`] only because of a [grace period](Renewal::last_call).
    pub in_grace_period: bool,
    /// Whether its expiry has come, whatever the lease says. Unspecified while the state
    /// [is open](State::is_open).
    pub past_expiry: bool,
}

impl Record {
    /// The row that `claim` makes.
    pub fn claimed(claim: &NewClaim, attempt: u32) -> Self {
        let mut record = Self {
            format: claim.format,
            token: claim.owner.token,
            fingerprint: Bytes::copy_from_slice(&claim.fingerprint),
            attempt,
            state: claim.state,
            past_expiry: claim.ttl.is_zero(),
            ..Self::default()
        };
        record.set_lease(claim.lease, false);
        record
    }

    /// Sets [`lease`](Self::lease), [`lease_remaining`](Self::lease_remaining) and
    /// [`in_grace_period`](Self::in_grace_period) for the record's state. `remaining` is the time
    /// until the latest lease ends, and `is_grace_period` says whether a retry granted that lease.
    pub fn set_lease(&mut self, remaining: Duration, is_grace_period: bool) {
        self.lease = match self.state.is_held() {
            true if !remaining.is_zero() => Lease::Live,
            true if !is_grace_period => Lease::Lapsed,
            _ => Lease::Over,
        };
        let is_live = self.lease == Lease::Live;
        self.lease_remaining = if is_live { remaining } else { Duration::ZERO };
        self.in_grace_period = is_live && is_grace_period;
    }

    /// Whether it counts as absent: past its expiry, with no live lease and no open outcome.
    pub fn is_expired(&self) -> bool {
        self.past_expiry && self.lease != Lease::Live && !self.state.is_open()
    }
}

/// A claim to write.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct NewClaim {
    /// The row's id and token.
    pub owner: Owner,
    /// The row's state: [`State::Running`] or [`State::Forbidden`]. A write that cancels an
    /// unconfirmed claim has [`State::Released`] or [`State::Unknown`].
    pub state: State,
    /// The version of the stored format.
    pub format: i16,
    /// A MAC of the request's fingerprint.
    pub fingerprint: [u8; 32],
    /// Lets an operator who has the key find the row.
    pub key_digest: i64,
    /// For operators: printable ASCII, at most 1,024 bytes.
    pub method: String,
    /// For operators: printable ASCII, at most 1,024 bytes.
    pub path: String,
    /// The row expires this long from now.
    pub ttl: Duration,
    /// The lease ends this long from now.
    pub lease: Duration,
    /// A stored response up to this long must be returned. A longer one may be left out, with its
    /// length in [`Record::unread`].
    pub max_read: usize,
    /// How long the caller will wait.
    pub timeout: Duration,
}

/// The result of [`Store::begin`](super::Store::begin).
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Begun {
    /// The claim was inserted.
    Claimed,
    /// A row has this id, and nothing was written.
    Found(Record),
}

/// A claim to write over an abandoned or expired row.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Takeover {
    /// The new claim. The row takes its state, and has no status.
    pub claim: Arc<NewClaim>,
    /// The attempt to store.
    pub attempt: u32,
    /// The token that the row must still have.
    pub seen_token: i64,
    /// The state that the row must still have.
    pub seen_state: State,
    /// The row's response must be at most this long.
    pub max_stored: usize,
    /// Its new response: the steps that earlier attempts saved, or empty.
    pub response: Bytes,
}

impl Takeover {
    /// Whether the takeover's conditions hold for `record`.
    pub fn applies_to(&self, record: &Record) -> bool {
        (record.token, record.state) == (self.seen_token, self.seen_state)
            && record.response.len().max(record.unread) <= self.max_stored
            && record.lease != Lease::Live
    }
}

/// Leases to extend.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Renewal {
    /// Whose leases.
    pub owners: Vec<Owner>,
    /// They end this long from now.
    pub lease: Duration,
    /// Set when a retry, not the owner, extends a lapsed lease. If this extension ends
    /// unrenewed, the lease is [`Lease::Over`].
    pub last_call: bool,
    /// How long the caller will wait.
    pub timeout: Duration,
}

/// A conditional write to one row.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Change {
    /// The row, and the token it must have.
    pub owner: Owner,
    /// The row must be in one of these states.
    pub from: &'static [State],
    /// Its response must be at most this long. Saved steps only ever grow, so this keeps a late
    /// write from undoing a newer one.
    pub max_stored: usize,
    /// Its new state, which may be the one it has, or `None` to delete it.
    pub to: Option<State>,
    /// Its new status; 0 for none.
    pub status: u16,
    /// Its new sealed response, or the saved steps of a row with no answer; empty for none.
    pub response: Bytes,
    /// Its expiry moves out to this long from now, unless it is later already.
    pub keep: Duration,
    /// How long the caller will wait.
    pub timeout: Duration,
}

impl Change {
    /// Whether the change's conditions hold for `record`.
    pub fn applies_to(&self, record: &Record) -> bool {
        record.token == self.owner.token
            && self.from.contains(&record.state)
            && record.response.len().max(record.unread) <= self.max_stored
    }
}

/// One step of a sweep.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct SweepBatch {
    /// The most rows to delete.
    pub limit: u32,
    /// The previous step's [`Swept::resume`], or 0 at first.
    pub resume: i64,
}

/// How a sweep shares the store with other writers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum SweepPace {
    /// Each step follows the last at once.
    #[default]
    Full,
    /// A step locks all other writers out, so it is followed by a rest of half its length.
    TakeTurns,
    /// Others are writing. A step is a quarter of the size, and is followed by a rest of its own
    /// length, up to 100 ms.
    GiveWay,
}

/// What one step of a sweep did.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Swept {
    /// Rows deleted.
    pub deleted: u64,
    /// `None` when nothing is left. Otherwise any value that helps the next step to continue.
    pub resume: Option<i64>,
}
