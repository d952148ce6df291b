//! Lending out connections, within a limit that holds as the server counts.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit as Slot, Semaphore, oneshot};

use super::{
    connect::unreachable,
    connection::{Connection, Factory, Work},
    errors::blames_a_worker,
    session::Server,
    shards::Worker,
    statement::Value,
};
use crate::store::{StoreError, StoreErrorKind, within};

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection that was idle for this long must answer a ping before it is trusted with a
/// write: a NAT may have forgotten it. The ping has as long again, and a few round trips.
const TRUSTED_IDLE: Duration = Duration::from_millis(500);
/// How long a server that has refused a connection is left alone, while another one works.
const REOPEN_PAUSE: Duration = Duration::from_millis(250);

/// Connections that open on demand. Use it on the crate's own runtime only, and let each call
/// finish: a connection dies with the runtime that opened it, and a dropped query runs on.
pub(super) struct Pool {
    factory: Factory,
    /// One for each connection that the server may count. The last is only ever taken to ask
    /// about the abandoned ones, so it is there when all the others are.
    slots: Arc<Semaphore>,
    max_open: usize,
    /// Each open connection has a clone.
    open: Arc<()>,
    state: Mutex<State>,
    pub(super) round_trip: Duration,
    /// As the newest connection or check saw it.
    pub(super) server: Arc<Mutex<Server>>,
}

#[derive(Default)]
struct State {
    idle: Vec<Pooled>,
    /// First come, first served, so that a stream of batches cannot starve a renewal.
    waiting: VecDeque<oneshot::Sender<Pooled>>,
    abandoned: Vec<Abandoned>,
    /// Each Citus worker's part of the slots, by its size too, since workers come and go.
    shares: HashMap<(Worker, usize), Arc<Semaphore>>,
    /// The last attempt to open a connection, if it failed.
    refusal: Option<(Instant, StoreError)>,
}

/// A connection that we closed in mid-statement. The server may still be running the statement,
/// for as long as a synchronous standby is away.
struct Abandoned {
    session_id: i64,
    share: Option<Slot>,
    _slot: Slot,
}

struct Pooled {
    connection: Connection,
    session_id: i64,
    last_used: Instant,
    slot: Slot,
    _open: Arc<()>,
}

impl Pool {
    /// Opens the first connection, and measures the round trip on it.
    pub(super) async fn start(factory: Factory, max_open: usize) -> Result<Arc<Self>, StoreError> {
        let (mut connection, mut server) = factory.open(CONNECT_TIMEOUT).await?;
        if server.may_be_pooled && !factory.test_pooler(&mut connection, CONNECT_TIMEOUT).await? {
            (connection, server) = factory.open(CONNECT_TIMEOUT).await?;
        }
        let mut round_trip = Duration::MAX;
        for _ in 0..3 {
            let started = Instant::now();
            connection.run(CONNECT_TIMEOUT, |db| db.script("SELECT 1")).await?;
            round_trip = round_trip.min(started.elapsed());
        }
        let pool = Self {
            factory,
            slots: Arc::new(Semaphore::new(max_open)),
            max_open,
            open: Arc::default(),
            state: Mutex::default(),
            round_trip,
            server: Arc::new(Mutex::new(server.clone())),
        };
        let slot = Arc::clone(&pool.slots).try_acquire_owned().map_err(unreachable)?;
        pool.add(connection, server, slot);
        Ok(Arc::new(pool))
    }

    /// Runs `work` on a connection, allowing `limit` for each of getting one and working. On
    /// Citus, `worker` is the one whose rows it needs.
    pub(super) async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        worker: Option<Worker>,
        limit: Duration,
        work: impl Work<T>,
    ) -> Result<T, StoreError> {
        use StoreErrorKind::{Contended, Failed, Rejected};
        let lent = async { Ok((self.take_share(worker, limit).await?, self.get(limit).await?)) };
        let (share, mut pooled) = tokio::time::timeout(limit, lent).await.map_err(|_| {
            let refusal = self.state.lock().refusal.clone();
            refusal.map_or_else(|| unreachable(format!("no answer in {limit:?}")), |(_, why)| why)
        })??;
        let result = pooled.connection.run(limit, work).await;
        match result.as_ref().map(drop).map_err(|error| (error.kind(), blames_a_worker(error))) {
            Ok(()) => self.put_back(pooled),
            Err((Contended | Rejected, _) | (_, true)) => {
                if pooled.connection.run(limit, |db| db.roll_back()).await.is_ok() {
                    self.put_back(pooled);
                }
            }
            Err((Failed, _)) if matches!(pooled.connection, Connection::Remote(_)) => {
                let mut state = self.state.lock();
                let Pooled { session_id, slot: _slot, .. } = pooled;
                state.abandoned.push(Abandoned { session_id, share, _slot });
                // The idle ones lead to the same silent or demoted server.
                state.idle.clear();
            }
            Err(_) => {}
        }
        result
    }

    /// Keeps a Citus worker that stalls from taking the slots that the others need.
    async fn take_share(
        self: &Arc<Self>,
        worker: Option<Worker>,
        limit: Duration,
    ) -> Result<Option<Slot>, StoreError> {
        let size_of = |worker| self.server.lock().shards.share_of(worker, self.max_open - 1);
        let Some((worker, size)) = worker.zip(worker.and_then(size_of)) else { return Ok(None) };
        let new = || Arc::new(Semaphore::new(size));
        let share = Arc::clone(self.state.lock().shares.entry((worker, size)).or_insert_with(new));
        let stalled = || {
            let state = self.state.lock();
            let slots = state.abandoned.iter().filter_map(|it| it.share.as_ref());
            slots.filter(|slot| Arc::ptr_eq(slot.semaphore(), &share)).count()
        };
        if share.available_permits() == 0 && stalled() > 0 {
            let mut pooled = self.get(limit).await?;
            self.free_abandoned(&mut pooled.connection, limit).await.map_err(unreachable)?;
            self.put_back(pooled);
            if stalled() == size {
                return Err(unreachable(
                    "a Citus worker still runs statements that timed out; is its synchronous \
                     standby away?",
                ));
            }
        }
        share.acquire_owned().await.map(Some).map_err(unreachable)
    }

    /// Takes an idle connection, or else whichever is first returned or opened.
    async fn get(self: &Arc<Self>, limit: Duration) -> Result<Pooled, StoreError> {
        while let Some(mut pooled) = self.take_idle() {
            if self.still_works(&mut pooled, limit).await {
                return Ok(pooled);
            }
        }
        let (sender, turn) = oneshot::channel();
        {
            let waiting = &mut self.state.lock().waiting;
            waiting.retain(|waiter| !waiter.is_closed());
            waiting.push_back(sender);
        }
        tokio::select! {
            biased;
            Ok(pooled) = turn => Ok(pooled),
            refusal = self.keep_opening(limit) => Err(refusal),
        }
    }

    fn take_idle(&self) -> Option<Pooled> {
        self.state.lock().idle.pop()
    }

    async fn still_works(&self, pooled: &mut Pooled, limit: Duration) -> bool {
        #[allow(irrefutable_let_patterns, reason = "it depends on the features")]
        let Connection::Remote(session) = &mut pooled.connection else { return true };
        if session.is_broken() {
            return false;
        } else if pooled.last_used.elapsed() < TRUSTED_IDLE {
            return true;
        }
        // The caller needs time left over to open another.
        let limit = TRUSTED_IDLE.min(limit / 2) + self.round_trip * 4;
        let answers = within(limit, session.script("SELECT 1")).await.is_ok();
        if !answers {
            // Those that were idle for longer are silent too.
            self.state.lock().idle.retain(|other| other.last_used > pooled.last_used);
        }
        answers
    }

    /// Opens connections as slots come free. It ends only if that fails while none works.
    async fn keep_opening(self: &Arc<Self>, limit: Duration) -> StoreError {
        // A short limit would never see a distant server through its handshake.
        let limit = limit.clamp(Duration::from_secs(2), CONNECT_TIMEOUT);
        loop {
            let Some(slot) = self.free_slot() else {
                tokio::time::sleep(Duration::from_millis(20)).await;
                continue;
            };
            let is_last = self.slots.available_permits() == 0;
            // On a task of its own, so that it serves the next caller if this one has left.
            let opened = tokio::spawn(Arc::clone(self).open(slot, is_last, limit)).await;
            if let Err(refusal) = opened.unwrap_or_else(|panic| Err(unreachable(panic)))
                && !self.has_connections()
            {
                return refusal;
            }
        }
    }

    fn has_connections(&self) -> bool {
        Arc::strong_count(&self.open) > 1
    }

    fn free_slot(&self) -> Option<Slot> {
        let state = self.state.lock();
        let just_refused =
            state.refusal.as_ref().is_some_and(|(at, _)| at.elapsed() < REOPEN_PAUSE);
        let reserved = usize::from(state.abandoned.is_empty());
        if just_refused && self.has_connections() || self.slots.available_permits() <= reserved {
            return None;
        }
        Arc::clone(&self.slots).try_acquire_owned().ok()
    }

    /// The connection in the last slot stays only if it finds another slot free.
    async fn open(
        self: Arc<Self>,
        slot: Slot,
        is_last: bool,
        limit: Duration,
    ) -> Result<(), StoreError> {
        let opened = async {
            let (mut connection, server) = self.factory.open(limit).await?;
            self.free_abandoned(&mut connection, limit).await.map_err(unreachable)?;
            if is_last && self.slots.available_permits() == 0 {
                drop(connection);
                // The slot stays taken while the server ends the session.
                tokio::time::sleep(REOPEN_PAUSE).await;
                return Err(unreachable(
                    "the server still runs statements that timed out, and they fill \
                     max_connections; is a synchronous standby away?",
                ));
            }
            self.add(connection, server, slot);
            Ok(())
        };
        let opened = opened.await;
        self.state.lock().refusal = opened.clone().err().map(|why| (Instant::now(), why));
        opened
    }

    /// Frees the slots of the abandoned connections that the server no longer works for. None is
    /// cancelled: that would make a commit visible which no standby has.
    async fn free_abandoned(
        &self,
        connection: &mut Connection,
        limit: Duration,
    ) -> Result<(), StoreError> {
        let asked: Vec<i64> = self.state.lock().abandoned.iter().map(|it| it.session_id).collect();
        if asked.is_empty() {
            return Ok(());
        }
        let ids = Value::Ints(asked.clone());
        let rows = connection
            .run(limit, |db| db.load(db.sql().statement("busy_sessions").bind("session_ids", ids)));
        let rows = match rows.await {
            // A server that will not tell must not keep the store from ever reconnecting.
            Err(error) if super::errors::is_refusal(&error) => Vec::new(),
            rows => rows?,
        };
        let busy = rows.iter().map(|row| row.int("session_id")).collect::<Result<Vec<i64>, _>>()?;
        let may_be_busy = |id| busy.contains(&id) || !asked.contains(&id);
        self.state.lock().abandoned.retain(|it| may_be_busy(it.session_id));
        Ok(())
    }

    fn add(&self, connection: Connection, server: Server, slot: Slot) {
        let (session_id, _open) = (server.session_id, Arc::clone(&self.open));
        *self.server.lock() = server;
        self.put_back(Pooled { connection, session_id, last_used: Instant::now(), slot, _open });
    }

    fn put_back(&self, mut pooled: Pooled) {
        pooled.last_used = Instant::now();
        let mut state = self.state.lock();
        while let Some(waiter) = state.waiting.pop_front() {
            match waiter.send(pooled) {
                Ok(()) => return,
                Err(unwanted) => pooled = unwanted,
            }
        }
        if state.idle.len() <= self.max_open / 2 {
            state.idle.push(pooled);
        }
    }
}
