//! The store's way of connecting, for your own diesel-async pool.
//!
//! diesel-async reads neither `sslmode=verify-full` nor libpq's environment, and its PostgreSQL
//! connections have no TLS. Each function here fits `ManagerConfig::custom_setup`, so that one URL
//! leads the store and the pool to one database, with the same security.
//!
//! ```no_run
//! # #[cfg(feature = "postgres")]
//! # fn example(url: &str) -> Result<(), Box<dyn std::error::Error>> {
//! use diesel_async::pooled_connection::{AsyncDieselConnectionManager, ManagerConfig, deadpool::Pool};
//!
//! let mut config = ManagerConfig::default();
//! config.custom_setup = Box::new(actix_web_idempotency::connect::postgres);
//! let pool = Pool::builder(AsyncDieselConnectionManager::new_with_config(url, config)).build()?;
//! # Ok(()) }
//! ```

use diesel::{ConnectionError, ConnectionResult};
use futures_util::future::BoxFuture;

use super::target::{dialect_of, trim};
use crate::store::{Dialect, StoreError, StoreErrorKind};

/// Connects to PostgreSQL as libpq would.
#[cfg(feature = "postgres")]
pub fn postgres(url: &str) -> BoxFuture<'_, ConnectionResult<diesel_async::AsyncPgConnection>> {
    Box::pin(open(url, Dialect::Postgres, super::postgres::open(trim(url))))
}

/// Connects to MySQL or MariaDB, as Diesel's `Mysql` backend.
#[cfg(feature = "mysql")]
pub fn mysql(url: &str) -> BoxFuture<'_, ConnectionResult<diesel_async::AsyncMysqlConnection>> {
    Box::pin(async {
        let connection = open(url, Dialect::Mysql, super::mysql::open(trim(url))).await?;
        diesel_async::AsyncMysqlConnection::try_from(connection).await
    })
}

/// Connects to MariaDB, as Diesel's `Mariadb` backend.
#[cfg(feature = "mysql")]
pub fn mariadb(url: &str) -> BoxFuture<'_, ConnectionResult<diesel_async::AsyncMariadbConnection>> {
    Box::pin(async {
        let connection = open(url, Dialect::Mysql, super::mysql::open(trim(url))).await?;
        diesel_async::AsyncMariadbConnection::try_from(connection).await
    })
}

/// Opens or creates a SQLite file, and waits up to 5 s whenever another writer holds its lock.
/// Diesel's own connections fail at once with "database is locked" while the store writes.
#[cfg(feature = "sqlite")]
pub fn sqlite(url: &str) -> BoxFuture<'_, ConnectionResult<super::sqlite::AsyncSqliteConnection>> {
    use diesel_async::SimpleAsyncConnection;
    Box::pin(async {
        let opened = open(url, Dialect::Sqlite, super::sqlite::open(trim(url), true));
        let mut connection = opened.await?;
        // Dropping a SQLite query in flight would panic on an actix worker.
        let waits = crate::runtime::spawn(async move {
            connection.batch_execute("PRAGMA busy_timeout = 5000").await.map(|()| connection)
        });
        let waits = waits.await.map_err(|error| ConnectionError::BadConnection(error.to_string()));
        waits?.map_err(ConnectionError::CouldntSetupConfiguration)
    })
}

async fn open<C>(
    url: &str,
    wanted: Dialect,
    connect: impl Future<Output = Result<C, StoreError>>,
) -> ConnectionResult<C> {
    let convert = |error: StoreError| match error.kind() {
        StoreErrorKind::InvalidUrl => ConnectionError::InvalidConnectionUrl(error.to_string()),
        _ => ConnectionError::BadConnection(error.to_string()),
    };
    let named = dialect_of(url).map_err(convert)?;
    if named != wanted {
        let why = format!("the URL is for {named:?}, and this pool is for {wanted:?}");
        return Err(ConnectionError::InvalidConnectionUrl(why));
    }
    connect.await.map_err(convert)
}
