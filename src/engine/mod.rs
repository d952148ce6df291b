//! A claim's life, from winning a key to its last write. It knows no HTTP and no SQL.
//!
//! `docs/architecture.md` defines the terms, and follows one request through these files.

pub(crate) mod acquire;
pub(crate) mod budget;
pub(crate) mod claim;
#[cfg(feature = "testing")]
pub(crate) mod crash;
mod decide;
pub(crate) mod ending;
pub(crate) mod error;
pub(crate) mod guard;
pub(crate) mod identity;
pub(crate) mod journal;
mod leases;
pub(crate) mod parts;
pub(crate) mod seal;
pub(crate) mod settings;
pub(crate) mod shutdown;
pub(crate) mod step;
pub(crate) mod steps;
mod storage;
mod unused_claim;
pub(crate) mod waiters;
mod writer;
