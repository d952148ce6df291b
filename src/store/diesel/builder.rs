//! Making a [`DieselStore`].

use std::{error::Error, future::ready};

use super::{
    connection::{Factory, IntoConnection, Options, only_unsupported},
    errors::unsupported,
    migrate,
    pool::{CONNECT_TIMEOUT, Pool},
    store::{DieselStore, detached},
};
use crate::store::StoreError;

/// The settings of a [`DieselStore`].
///
/// ```no_run
/// # async fn example() -> Result<(), actix_web_idempotency::store::StoreError> {
/// let store = actix_web_idempotency::DieselStore::builder()
///     .max_connections(4)
///     .schema("idempotency")
///     .connect("postgres://app@localhost/shop")
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct DieselStoreBuilder {
    max_connections: usize,
    options: Options,
}

impl DieselStore {
    /// Starts from the default settings.
    pub fn builder() -> DieselStoreBuilder {
        DieselStoreBuilder { max_connections: 16, options: Options { create: true, schema: None } }
    }

    /// [Connects](DieselStoreBuilder::connect) with the default settings.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        Self::builder().connect(url).await
    }

    /// [Uses a factory](DieselStoreBuilder::from_factory) with the default settings.
    pub async fn from_factory<Fut, C, E>(
        factory: impl Fn() -> Fut + Send + Sync + 'static,
    ) -> Result<Self, StoreError>
    where
        Fut: Future<Output = Result<C, E>> + Send + 'static,
        C: IntoConnection,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        Self::builder().from_factory(factory).await
    }
}

impl DieselStoreBuilder {
    /// The most connections that the store holds, from 4 to 1,000. Default: 16. Lower it where
    /// the server allows few.
    ///
    /// A connection that timed out counts for as long as the server still runs its statement.
    /// One is kept back to ask the server about those, so requests use one fewer.
    pub fn max_connections(mut self, limit: usize) -> Self {
        self.max_connections = limit;
        self
    }

    /// The PostgreSQL schema of the store's tables, which [`migrate`](DieselStore::migrate)
    /// creates. The name is taken as it is, in its case. Other databases refuse this setting.
    ///
    /// Default: wherever the connection's `search_path` leads.
    pub fn schema(mut self, name: impl Into<String>) -> Self {
        self.options.schema = Some(name.into());
        self
    }

    /// Whether a missing SQLite file is created.
    pub(crate) fn create(mut self, create: bool) -> Self {
        self.options.create = create;
        self
    }

    /// Connects to `postgres://…`, `postgresql://…`, `mysql://…`, `mariadb://…`, `sqlite://…`
    /// or the path of a SQLite file, which is created if need be.
    ///
    /// TLS follows the URL: `sslmode` and `sslrootcert` for PostgreSQL, `ssl-mode` and `ssl-ca`
    /// for MySQL and MariaDB. A server that the store cannot work on is refused, with the cause.
    pub async fn connect(self, url: &str) -> Result<DieselStore, StoreError> {
        let url = url.to_owned();
        self.from_factory(move || ready(Ok::<_, !>(url.clone()))).await
    }

    /// Calls `factory` for each new connection, which suits passwords that rotate. It returns a
    /// URL or an open diesel-async connection, and runs on the crate's own thread.
    ///
    /// ```no_run
    /// # async fn example() -> Result<(), actix_web_idempotency::store::StoreError> {
    /// let store = actix_web_idempotency::DieselStore::builder()
    ///     .from_factory(|| tokio::fs::read_to_string("/run/secrets/database-url"))
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub async fn from_factory<Fut, C, E>(
        self,
        factory: impl Fn() -> Fut + Send + Sync + 'static,
    ) -> Result<DieselStore, StoreError>
    where
        Fut: Future<Output = Result<C, E>> + Send + 'static,
        C: IntoConnection,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        let Self { max_connections, options } = self;
        // With fewer, a sweep and a large answer could keep a renewal waiting.
        if !(4..=1_000).contains(&max_connections) {
            return Err(unsupported("`max_connections` must be from 4 to 1,000"));
        }
        options.schema.as_deref().map(migrate::check_schema).transpose()?;
        detached(async move {
            let pool = Pool::start(Factory::new(factory, options), max_connections).await?;
            only_unsupported(
                pool.run(None, CONNECT_TIMEOUT, |db| Box::pin(migrate::pending(db))).await,
            )?;
            Ok(DieselStore::new(pool, max_connections))
        })
        .await
    }
}
