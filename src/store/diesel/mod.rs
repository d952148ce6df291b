//! The store on PostgreSQL, SQLite, MySQL and MariaDB. `docs/store.md` is the tour.
// Each database uses a part of what is shared here.
#![cfg_attr(
    not(all(feature = "postgres", feature = "sqlite", feature = "mysql", feature = "cli")),
    allow(dead_code, unused_imports, unused_macros, unused_variables)
)]

mod batcher;
mod builder;
mod citus;
pub(crate) mod connect;
mod connection;
mod errors;
pub(crate) mod inspect;
mod migrate;
#[cfg(feature = "mysql")]
mod mysql;
mod pool;
#[cfg(feature = "postgres")]
mod postgres;
mod records;
mod row;
/// The store's tables on PostgreSQL, as `diesel print-schema` gives them, for reports and tests
/// that read them with Diesel's query builder. Only the store should write to them.
#[cfg(feature = "postgres")]
#[allow(missing_docs)]
pub mod schema;
mod session;
mod shards;
mod sql;
#[cfg(feature = "sqlite")]
mod sqlite;
pub(crate) mod statement;
mod store;
mod transaction;

pub(crate) use self::inspect::migrations_for;
pub use self::{
    builder::DieselStoreBuilder, connection::IntoConnection, statement::SupportedBackend,
    store::DieselStore, transaction::TransactionSql,
};
