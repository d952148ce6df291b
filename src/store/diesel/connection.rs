//! One connection of any of the databases, and the factory that makes it.

use std::{error::Error, panic::AssertUnwindSafe, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};

use super::{
    connect::{self, Opened, unreachable},
    errors::blame_pooler,
    session::{Reply, Server, Session},
};
use crate::store::{StoreError, StoreErrorKind, within};

/// What a connection factory returns: a database URL as a `String`, or an open diesel-async
/// connection.
pub trait IntoConnection: Send + 'static {
    #[doc(hidden)]
    fn open(self, options: Options) -> BoxFuture<'static, Result<Connection, StoreError>>;
}

/// How connections are opened. Public in name only, which seals [`IntoConnection`].
#[derive(Debug, Clone)]
pub struct Options {
    /// Whether a missing SQLite file is created.
    pub(super) create: bool,
    pub(super) schema: Option<String>,
}

/// Public in name only.
#[expect(private_interfaces)]
pub enum Connection {
    /// To a server.
    Remote(Box<dyn Session>),
    #[cfg(feature = "sqlite")]
    Sqlite(connect::AsyncSqliteConnection),
}

impl IntoConnection for String {
    fn open(self, options: Options) -> Reply<'static, Connection> {
        let asked = connect::Options {
            create: options.create,
            #[cfg(feature = "postgres")]
            postgres_settings: super::postgres::SETTINGS,
            #[cfg(not(feature = "postgres"))]
            postgres_settings: &[],
        };
        Box::pin(async move {
            match connect::open(&self, asked).await? {
                #[cfg(feature = "postgres")]
                Opened::Postgres(connection) => connection.open(options).await,
                #[cfg(feature = "mysql")]
                Opened::Mysql(connection) => connection.open(options).await,
                #[cfg(feature = "sqlite")]
                Opened::Sqlite(connection) => connection.open(options).await,
            }
        })
    }
}

#[cfg(feature = "postgres")]
impl IntoConnection for diesel_async::AsyncPgConnection {
    fn open(self, options: Options) -> Reply<'static, Connection> {
        let session = super::postgres::Postgres::new(self, options.schema.as_deref());
        Box::pin(async { Ok(Connection::Remote(Box::new(session))) })
    }
}

#[cfg(feature = "mysql")]
impl IntoConnection for diesel_async::AsyncMysqlConnection {
    fn open(self, options: Options) -> Reply<'static, Connection> {
        without_schema(options, Connection::Remote(Box::new(super::mysql::MysqlLike::new(self))))
    }
}

#[cfg(feature = "mysql")]
impl IntoConnection for diesel_async::AsyncMariadbConnection {
    fn open(self, options: Options) -> Reply<'static, Connection> {
        without_schema(options, Connection::Remote(Box::new(super::mysql::MysqlLike::new(self))))
    }
}

#[cfg(feature = "sqlite")]
impl IntoConnection for connect::AsyncSqliteConnection {
    fn open(self, options: Options) -> Reply<'static, Connection> {
        without_schema(options, Connection::Sqlite(self))
    }
}

fn without_schema(options: Options, connection: Connection) -> Reply<'static, Connection> {
    let refusal = options.schema.map(|_| super::errors::schema_needs_postgres());
    Box::pin(async { refusal.map_or(Ok(connection), Err) })
}

/// Work for one connection.
pub(super) trait Work<T>:
    for<'a> FnOnce(&'a mut dyn Session) -> Reply<'a, T> + Send + 'static
{
}

impl<T, F> Work<T> for F where
    F: for<'a> FnOnce(&'a mut dyn Session) -> Reply<'a, T> + Send + 'static
{
}

impl Connection {
    /// Runs `work`, for at most `limit` where the driver can be interrupted. A SQLite query must
    /// not be dropped in flight, so neither must this future.
    pub(super) async fn run<T: Send + 'static>(
        &mut self,
        limit: Duration,
        work: impl Work<T>,
    ) -> Result<T, StoreError> {
        match self {
            Self::Remote(session) => within(limit, work(&mut **session)).await,
            #[cfg(feature = "sqlite")]
            Self::Sqlite(connection) => {
                let done = connection.spawn_blocking(|db| Ok(futures_executor::block_on(work(db))));
                done.await.map_err(super::errors::classify)?
            }
        }
    }
}

/// Opens connections.
pub(super) struct Factory(Box<dyn Fn() -> Reply<'static, Connection> + Send + Sync>);

impl Factory {
    pub(super) fn new<Fut, C, E>(
        make: impl Fn() -> Fut + Send + Sync + 'static,
        options: Options,
    ) -> Self
    where
        Fut: Future<Output = Result<C, E>> + Send + 'static,
        C: IntoConnection,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        Self(Box::new(move || {
            let (made, options) = (make(), options.clone());
            Box::pin(async move {
                let made = made.await.map_err(unreachable)?;
                made.open(options).await
            })
        }))
    }

    /// Allows `limit` for each of connecting and setting up.
    pub(super) async fn open(&self, limit: Duration) -> Result<(Connection, Server), StoreError> {
        let opened = async {
            let made = AssertUnwindSafe(async { within(limit, (self.0)()).await }).catch_unwind();
            let made = made.await.map_err(|_| unreachable("the connection factory panicked"))?;
            let mut connection = made.map_err(blame_pooler)?;
            let server = connection.run(limit, |db| db.set_up()).await?;
            Ok((connection, server))
        };
        // `Failed` would tell the caller that its write may have happened.
        opened.await.map_err(|error: StoreError| match error.kind() {
            StoreErrorKind::Failed => unreachable(error),
            _ => error,
        })
    }

    /// Refuses a pooler that loses prepared statements. An idle one hides the fault by reusing
    /// one server connection, so a second client holds that one while `first` is tried again.
    /// Says whether `first` is still usable.
    pub(super) async fn test_pooler(
        &self,
        first: &mut Connection,
        limit: Duration,
    ) -> Result<bool, StoreError> {
        let mut second = match self.open(limit).await {
            Ok((second, _)) => second,
            refused => return only_unsupported(refused).map(|()| true),
        };
        first.run(limit, |db| db.set_up()).await?;
        second.run(limit, |db| db.begin()).await?;
        // A pool of one has no other server connection, and never answers.
        let again = first.run(Duration::from_secs(1), |db| db.set_up()).await;
        second.run(limit, |db| db.roll_back()).await?;
        let answered = again.is_ok();
        only_unsupported(again).map(|()| answered)
    }
}

/// For a test of the set-up, which any other failure leaves undecided.
pub(super) fn only_unsupported<T>(tested: Result<T, StoreError>) -> Result<(), StoreError> {
    tested.err().filter(|error| error.kind() == StoreErrorKind::Unsupported).map_or(Ok(()), Err)
}
