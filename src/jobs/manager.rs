//! Running a job once, and replaying its result.

use std::{fmt, panic::resume_unwind, sync::Arc};

use serde::{Serialize, de::DeserializeOwned};
use tracing::{Instrument, field::display};

use super::attempt::{Attempt, answer_for};
use crate::{
    engine::{
        acquire::Engine,
        claim::ClaimState,
        ending::{Ending, Outcome, ResponseClass},
        error::{BuildError, Error},
        guard::{ClaimGuard, Conclusion, Interrupted},
        identity::{Caller, Fields, Identity, Operation, PrincipalId},
        seal::Digest,
        settings::{Settings, Workload, engine_setters},
        shutdown,
        waiters::Start,
    },
    key::{IdempotencyKey, KeyError},
    store::{AnyStore, Store},
    telemetry,
};

/// Runs a closure once per key and replays its result, for queue consumers and jobs.
///
/// It has the middleware's leases, seal and transaction. Its futures are `Send` when the
/// closure's are, and need a Tokio runtime only for the blocking transaction.
///
/// ```
/// use actix_web_idempotency::{Job, Manager, MemoryStore};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let manager = Manager::builder(MemoryStore::new()).namespace("receipts").build()?;
///
/// let first = manager.run(Job::new("event-17"), async |_| "sent".to_owned()).await?;
/// let again = manager.run(Job::new("event-17"), async |_| "sent twice".to_owned()).await?;
/// assert_eq!((first.replayed, again.replayed, &*again.value), (false, true, "sent"));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Manager(Arc<Engine>);

/// The settings of a [`Manager`].
#[must_use]
pub struct ManagerBuilder {
    store: Arc<dyn AnyStore>,
    engine: Settings,
    namespace: Option<String>,
}

/// Names one piece of work for a [`Manager`].
#[derive(Clone)]
#[must_use]
pub struct Job {
    key: Result<IdempotencyKey, KeyError>,
    caller: Option<Caller>,
    fingerprint: Digest,
}

/// The result of a job.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Done<T> {
    /// What the closure returned, now or the first time.
    pub value: T,
    /// Whether it comes from the record.
    pub replayed: bool,
}

impl Job {
    /// A job known by `key`, of 1 to 255 bytes.
    pub fn new(key: impl AsRef<[u8]>) -> Self {
        Self {
            key: IdempotencyKey::new(key),
            caller: Some(Caller::Sole),
            fingerprint: Digest::default(),
        }
    }

    /// Whose job it is, where several parties choose keys. Default: one sole party.
    pub fn principal(self, principal: impl PrincipalId) -> Self {
        Self { caller: Caller::named(&principal), ..self }
    }

    /// What the job is about. The same key with another payload is [`Error::KeyReused`].
    pub fn payload(self, payload: impl AsRef<[u8]>) -> Self {
        Self { fingerprint: Fields::default().push(payload).finish(), ..self }
    }
}

impl ManagerBuilder {
    engine_setters!();

    /// Names this kind of job, and is required. Two managers with one namespace share their keys,
    /// so the second would skip a job that the first has run. Changing it forgets every key.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// Checks the settings.
    pub fn build(self) -> Result<Manager, BuildError> {
        let problem = "is required: name this kind of job, or give \"\" to keep the records of a \
                       Manager that had none";
        let namespace = self.namespace.ok_or_else(|| BuildError::new("namespace", problem))?;
        let settings = Settings { namespace, workload: Workload::Jobs, ..self.engine };
        Engine::start(self.store, settings).map(Manager)
    }
}

impl Manager {
    /// Starts from the default settings. Give it a [`namespace`](ManagerBuilder::namespace).
    pub fn builder(store: impl Store) -> ManagerBuilder {
        ManagerBuilder { store: Arc::new(store), engine: Settings::default(), namespace: None }
    }

    /// Runs `work` unless the job has a record, and records whatever it returns as JSON, an
    /// `Err` too. [`Attempt::release`] overrules that.
    ///
    /// The result must survive a trip through JSON: `Some(())` replays as `None`, and a NaN as
    /// [`Error::RecordUnreadable`].
    ///
    /// Dropping the future drops the work. After that, a panic or a crash, the job runs again
    /// only if [`on_abandoned`](ManagerBuilder::on_abandoned) allows it; otherwise the result is
    /// [`Error::OutcomeUnknown`]. A call may wait up to 3 s for a crashed attempt's grace period.
    pub async fn run<T, Fut>(
        &self,
        job: Job,
        work: impl FnOnce(Attempt<T>) -> Fut,
    ) -> Result<Done<T>, Error>
    where
        T: Serialize + DeserializeOwned,
        Fut: Future<Output = T>,
    {
        let work = |attempt| async move { Ok::<T, !>(work(attempt).await) };
        let Ok(done) = self.try_run(job, work).await?;
        Ok(done)
    }

    /// Like [`run`](Self::run), but an `Err` is returned unrecorded, and the same job may run
    /// again at once. After [`Attempt::forbid_rerun`] it leaves [`Error::OutcomeUnknown`] instead.
    pub async fn try_run<T, E, Fut>(
        &self,
        job: Job,
        work: impl FnOnce(Attempt<T>) -> Fut,
    ) -> Result<Result<Done<T>, E>, Error>
    where
        T: Serialize + DeserializeOwned,
        Fut: Future<Output = Result<T, E>>,
    {
        let span = telemetry::span();
        let run = async {
            let identity = Identity {
                namespace: &self.0.settings().namespace,
                kind: "manager",
                caller: job.caller.ok_or(Error::PrincipalMissing)?,
                route: [b"", b""],
                key: &job.key?,
                fingerprint: job.fingerprint,
                parts: None,
            };
            let operation = Operation::new(&identity, "JOB", identity.namespace);
            span.record("record_id", display(operation.id()));
            // Noted first, since this future may be dropped.
            let outer = ClaimState::current();
            outer.as_ref().inspect(|outer| outer.note_job(operation.id(), true));
            let result = self.claim_and_run(&operation, work).await;
            let is_pending = match &result {
                Ok(done) => done.is_err(),
                Err(Error::TimedOut | Error::OutcomeUnknown | Error::StepsChanged) => true,
                Err(error) => error.is_retryable(),
            };
            outer.inspect(|outer| outer.note_job(operation.id(), is_pending));
            result
        };
        let result = run.instrument(span.clone()).await;
        let outcome = match &result {
            Ok(Ok(Done { replayed: true, .. })) => "replayed",
            Ok(_) => "executed",
            Err(error) => error.code(),
        };
        self.0.storage.metrics.outcome(&span, outcome);
        result
    }

    async fn claim_and_run<T, E, Fut>(
        &self,
        operation: &Arc<Operation>,
        work: impl FnOnce(Attempt<T>) -> Fut,
    ) -> Result<Result<Done<T>, E>, Error>
    where
        T: Serialize + DeserializeOwned,
        Fut: Future<Output = Result<T, E>>,
    {
        match self.0.begin(operation).await.map_err(|refusal| refusal.error)? {
            Start::Run(guard) => execute(guard, work).await,
            Start::Replay(answer) => {
                let json = answer.body.ok_or(Error::ResultOmitted)?;
                let value = serde_json::from_slice(&json).map_err(|_| Error::RecordUnreadable)?;
                Ok(Ok(Done { value, replayed: true }))
            }
        }
    }

    /// See [`Idempotency::shutdown_signal`](crate::Idempotency::shutdown_signal).
    pub fn shutdown_signal(&self) -> impl Future<Output = ()> + Send + use<> {
        shutdown::shutdown_signal()
    }

    /// See [`Idempotency::drain`](crate::Idempotency::drain).
    pub async fn drain(&self) {
        self.0.gate.drain().await;
    }
}

async fn execute<T: Serialize, E, Fut: Future<Output = Result<T, E>>>(
    mut guard: ClaimGuard,
    work: impl FnOnce(Attempt<T>) -> Fut,
) -> Result<Result<Done<T>, E>, Error> {
    let attempt = Attempt::new(Arc::clone(&guard.state));
    let ended = guard.supervise(async { work(attempt).await }).await;
    let (outcome, value) = match &ended {
        Ok(Ok(value)) => {
            (Outcome::Answer { class: ResponseClass::Success, recordable: true }, Some(value))
        }
        Ok(Err(_)) => (Outcome::NoAnswer, None),
        Err(_) => (Outcome::Interrupted, None),
    };
    let Conclusion { ending, is_withheld, .. } = guard.conclude(outcome);
    let answer = value.filter(|_| ending == Ending::Record).map(answer_for);
    guard.finish(answer).await;
    match (ended, ending) {
        (Err(Interrupted::Panicked(panic)), _) => resume_unwind(panic),
        (Err(Interrupted::CutOff(why)), _) => Err(why),
        (Ok(_), Ending::Lost) => Err(Error::ClaimLost),
        (Ok(_), Ending::StepsChanged) => Err(Error::StepsChanged),
        (Ok(_), _) if is_withheld => {
            Err(Error::Misuse("the job gave a result, but its transaction did not finish"))
        }
        (Ok(result), _) => Ok(result.map(|value| Done { value, replayed: false })),
    }
}

impl fmt::Debug for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Manager").field(self.0.settings()).finish()
    }
}
