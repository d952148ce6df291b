//! The actix-web half: it turns requests into operations and responses into answers.

mod builder;
mod capture;
mod claim;
mod config;
mod execute;
mod fingerprint;
mod headers;
mod identify;
mod principal;
mod recordable;
#[cfg(feature = "diesel-store")]
mod recorder;
mod rejection;
mod replay;
mod request_body;
mod response_class;
mod service;
mod stream;
#[cfg(feature = "diesel-store")]
mod transaction;

#[cfg(feature = "diesel-store")]
pub(crate) use self::fingerprint::uri::canonical_path;
#[cfg(feature = "diesel-store")]
pub use self::recorder::{PendingRecord, Recorded, Recorder};
pub use self::{
    builder::IdempotencyBuilder,
    claim::Claim,
    config::{Idempotency, KeyScope, OnStoreError},
    fingerprint::Fingerprint,
    principal::Principal,
    recordable::{Exchange, RecordStatuses, Recordable, Recording},
    rejection::Rejection,
};
