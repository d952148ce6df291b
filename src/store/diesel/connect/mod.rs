//! Opens the database that a URL names, as a plain diesel-async connection.

mod errors;
#[cfg(feature = "postgres")]
mod libpq;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "postgres")]
mod postgres_config;
pub mod setup;
#[cfg(feature = "sqlite")]
mod sqlite;
mod target;
#[cfg(feature = "database-tls")]
mod tls;
#[cfg(feature = "mysql")]
mod tunnel;
#[cfg(feature = "database-tls")]
mod url;

pub(super) use self::errors::{invalid, unreachable};
#[cfg(feature = "sqlite")]
pub(super) use self::sqlite::AsyncSqliteConnection;
pub(crate) use self::target::dialect_of;
use crate::store::{Dialect, StoreError};

/// An open connection.
#[allow(clippy::large_enum_variant, reason = "it is taken apart at once")]
pub(super) enum Opened {
    #[cfg(feature = "postgres")]
    Postgres(diesel_async::AsyncPgConnection),
    #[cfg(feature = "mysql")]
    Mysql(diesel_async::AsyncMysqlConnection),
    #[cfg(feature = "sqlite")]
    Sqlite(AsyncSqliteConnection),
}

/// What the store asks of a connection, beyond its URL.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Options {
    /// Whether a missing SQLite file is created.
    pub(super) create: bool,
    /// Asked for at start-up, and done without if a pooler refuses them.
    pub(super) postgres_settings: &'static [(&'static str, &'static str)],
}

pub(super) async fn open(url: &str, options: Options) -> Result<Opened, StoreError> {
    let url = target::trim(url);
    match dialect_of(url)? {
        #[cfg(feature = "postgres")]
        Dialect::Postgres => {
            postgres::open_for_store(url, options.postgres_settings).await.map(Opened::Postgres)
        }
        #[cfg(feature = "mysql")]
        Dialect::Mysql => {
            let connection = diesel_async::AsyncMysqlConnection::try_from(mysql::open(url).await?);
            connection.await.map(Opened::Mysql).map_err(unreachable)
        }
        #[cfg(feature = "sqlite")]
        Dialect::Sqlite => sqlite::open(url, options.create).await.map(Opened::Sqlite),
        #[allow(unreachable_patterns, reason = "`dialect_of` refuses what this build lacks")]
        _ => Err(invalid("this build lacks its database")),
    }
}
