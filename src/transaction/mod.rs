//! Committing the application's writes and the record together, on the application's connection.
//!
//! `core.rs` begins, commits and rolls back through any `Driver`. The two other forms adapt
//! Diesel's async and blocking connections to it.

pub(crate) mod asynchronous;
pub(crate) mod blocking;
pub(crate) mod convert;
pub(crate) mod core;
mod diesel_driver;
pub(crate) mod entry;
pub(crate) mod scripts;
