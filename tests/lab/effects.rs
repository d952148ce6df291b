//! The application's own pool, and its table `lab_effects`.

use std::{
    error::Error,
    panic::{AssertUnwindSafe, resume_unwind},
};

use actix_web::HttpResponse;
use actix_web_idempotency::Claim;
use diesel::{ConnectionError, ExpressionMethods, QueryResult, SqliteConnection};
use diesel_async::{
    AsyncConnection, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection, TransactionManager,
    pooled_connection::{
        AsyncDieselConnectionManager, ManagerConfig, RecyclingMethod, deadpool::Pool,
    },
    sync_connection_wrapper::SyncConnectionWrapper,
};
use futures_util::FutureExt;

diesel::table!(lab_effects (tag) { tag -> Text });

const CREATE: &str = "CREATE TABLE IF NOT EXISTS lab_effects (tag TEXT NOT NULL)";

type AsyncSqliteConnection = SyncConnectionWrapper<SqliteConnection>;

pub(crate) enum Effects {
    Postgres(Pool<AsyncPgConnection>),
    Sqlite(Pool<AsyncSqliteConnection>),
    #[cfg(feature = "mysql")]
    Mysql(Pool<diesel_async::AsyncMysqlConnection>),
}

macro_rules! on_any_pool {
    ($effects:expr, $pool:ident => $work:expr) => {
        match $effects {
            Effects::Postgres($pool) => $work,
            Effects::Sqlite($pool) => $work,
            #[cfg(feature = "mysql")]
            Effects::Mysql($pool) => $work,
        }
    };
}

macro_rules! insert {
    ($tag:expr, $connection:expr) => {
        diesel::insert_into(lab_effects::table)
            .values(lab_effects::tag.eq($tag))
            .execute($connection)
            .await
    };
}

impl Effects {
    pub(crate) async fn connect(
        url: &str,
        size: usize,
        pings: bool,
    ) -> Result<Self, Box<dyn Error>> {
        macro_rules! pool {
            ($url:expr, $config:expr) => {{
                let mut config = $config;
                if !pings {
                    config.recycling_method = RecyclingMethod::Fast;
                }
                let manager = AsyncDieselConnectionManager::new_with_config($url, config);
                Pool::builder(manager).max_size(size).build()?
            }};
        }
        let mut create = CREATE.to_owned();
        let effects = match url.split_once("://") {
            Some(("postgres" | "postgresql", _)) => {
                create = format!("SELECT pg_advisory_xact_lock(1); {CREATE}");
                Self::Postgres(pool!(url, ManagerConfig::default()))
            }
            #[cfg(feature = "mysql")]
            Some(("mysql" | "mariadb", rest)) => {
                // The driver would leave for the server's Unix socket, past any proxy.
                let server = rest.split('?').next().unwrap_or(rest);
                Self::Mysql(pool!(
                    format!("mysql://{server}?prefer_socket=false"),
                    ManagerConfig::default()
                ))
            }
            _ => {
                let mut config = ManagerConfig::default();
                config.custom_setup = Box::new(|url| Box::pin(open_sqlite(url)));
                Self::Sqlite(pool!(url, config))
            }
        };
        // diesel-async reads fewer URLs than the store does, and only `/tx` needs this pool.
        let created = async {
            on_any_pool!(&effects, pool => pool.get().await?.batch_execute(&create).await?);
            Ok::<_, Box<dyn Error>>(())
        };
        if let Err(error) = created.await {
            tracing::warn!(%error, "/tx will fail");
        }
        Ok(effects)
    }

    /// Inserts `tag` and then answers, both inside the claim's transaction.
    pub(crate) async fn insert_and(
        &self,
        claim: &Claim,
        tag: &str,
        answer: impl Future<Output = HttpResponse>,
    ) -> actix_web::Result<HttpResponse> {
        on_any_pool!(self, pool => {
            let mut connection = pool.get().await.map_err(failed)?;
            claim.transaction(&mut connection, async |connection| {
                insert!(tag, connection).map_err(failed)?;
                Ok(answer.await)
            }).await
        })
    }

    /// Inserts `tag` and then makes a value, both inside the step's transaction.
    pub(crate) async fn insert_in_step(
        &self,
        claim: &Claim,
        name: &str,
        tag: &str,
        value: impl Future<Output = actix_web::Result<String>>,
    ) -> actix_web::Result<String> {
        on_any_pool!(self, pool => {
            let mut connection = pool.get().await.map_err(failed)?;
            claim.step_transaction(name, &mut connection, async |connection| {
                insert!(tag, connection).map_err(failed)?;
                value.await
            }).await
        })
    }

    /// Like `insert_and`, in a transaction that it opens itself. Diesel's `transaction` would need
    /// an `answer` that is `Send`.
    pub(crate) async fn insert_in_own_transaction(
        &self,
        claim: &Claim,
        tag: &str,
        serializable: bool,
        answer: impl Future<Output = HttpResponse>,
    ) -> actix_web::Result<HttpResponse> {
        type Manager<C> = <C as AsyncConnection>::TransactionManager;
        async fn end<C: AsyncConnection>(connection: &mut C, commits: bool) -> QueryResult<()> {
            match commits {
                true => Manager::<C>::commit_transaction(connection).await,
                false => Manager::<C>::rollback_transaction(connection).await,
            }
        }
        async fn begin<C: AsyncConnection>(
            connection: &mut C,
            [before, after]: [&str; 2],
        ) -> QueryResult<()> {
            connection.batch_execute(before).await?;
            Manager::<C>::begin_transaction(connection).await?;
            connection.batch_execute(after).await
        }
        let level = "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE";
        let around_begin = match self {
            Self::Postgres(_) if serializable => ["SELECT 1", level],
            #[cfg(feature = "mysql")]
            Self::Mysql(_) if serializable => [level, "SELECT 1"],
            _ => ["SELECT 1"; 2],
        };
        on_any_pool!(self, pool => {
            let (mut connection, mut status) = (pool.get().await.map_err(failed)?, None);
            begin(&mut connection, around_begin).await.map_err(failed)?;
            let written = AssertUnwindSafe(async {
                insert!(tag, &mut connection)?;
                let response = answer.await;
                status = Some(response.status());
                claim.recorder().prepare(response).write(&mut connection).await
            });
            let written = written.catch_unwind().await;
            end(&mut connection, matches!(written, Ok(Ok(_)))).await.map_err(failed)?;
            match (written.unwrap_or_else(|panic| resume_unwind(panic)), status) {
                (Ok(recorded), _) => Ok(recorded.into()),
                (Err(_), Some(status)) if status.as_u16() >= 400 => Ok(HttpResponse::new(status)),
                (Err(error), _) => Err(failed(error)),
            }
        })
    }

    pub(crate) async fn insert_unprotected(&self, tag: &str) -> actix_web::Result<()> {
        on_any_pool!(self, pool => {
            let mut connection = pool.get().await.map_err(failed)?;
            let inserted = connection.transaction(async |connection| insert!(tag, connection));
            inserted.await.map(drop).map_err(failed)
        })
    }
}

fn failed(error: impl std::fmt::Display) -> actix_web::Error {
    tracing::warn!(%error, "the transaction failed");
    actix_web::error::ErrorInternalServerError("the transaction failed")
}

async fn open_sqlite(url: &str) -> Result<AsyncSqliteConnection, ConnectionError> {
    let mut connection = AsyncSqliteConnection::establish(url).await?;
    let patient = connection.batch_execute("PRAGMA busy_timeout = 30000").await;
    patient.map(|()| connection).map_err(ConnectionError::CouldntSetupConfiguration)
}
