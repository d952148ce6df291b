#![doc = include_str!("guide.md")]

#[cfg(feature = "reqwest")]
pub mod client;
mod engine;
mod jobs;
mod key;
mod middleware;
#[cfg(feature = "diesel-store")]
pub mod operator;
mod runtime;
mod steps;
pub mod store;
mod sweep;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "diesel-store")]
mod transaction;

pub use self::{
    engine::{
        error::{BuildError, Error},
        identity::PrincipalId,
        settings::Abandoned,
    },
    jobs::{
        attempt::Attempt,
        manager::{Done, Job, Manager, ManagerBuilder},
    },
    key::{IdempotencyKey, KeyError},
    middleware::{
        Claim, Exchange, Fingerprint, Idempotency, IdempotencyBuilder, KeyScope, OnStoreError,
        Principal, RecordStatuses, Recordable, Recording, Rejection,
    },
    steps::Steps,
    store::{MemoryStore, RecordId, Store},
    sweep::{Sweep, SweepReport},
};
#[cfg(feature = "diesel-store")]
pub use self::{
    middleware::{PendingRecord, Recorded, Recorder},
    store::{DieselStore, diesel::connect::setup as connect},
    transaction::{
        convert::{BlockingError, CrossThread, TransactionError},
        scripts::Isolation,
    },
};

/// Compiles the Rust in the manual.
#[cfg(all(
    doctest,
    feature = "postgres",
    feature = "sqlite",
    feature = "reqwest",
    feature = "testing"
))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/architecture.md")]
#[doc = include_str!("../docs/callers.md")]
#[doc = include_str!("../docs/connecting.md")]
#[doc = include_str!("../docs/databases.md")]
#[doc = include_str!("../docs/guarantees.md")]
#[doc = include_str!("../docs/operations.md")]
#[doc = include_str!("../docs/performance.md")]
#[doc = include_str!("../docs/steps.md")]
struct Manual;
