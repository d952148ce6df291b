//! The baseline at its best: insert, run the handler, update. On a server its statements are
//! prepared once, its connections live on the worker that uses them, and it does not ping on checkout.

use std::sync::{Arc, Mutex};

use actix_web::{
    HttpRequest, HttpResponse,
    body::to_bytes,
    error::ErrorInternalServerError,
    http::StatusCode,
    web::{self, Bytes},
};
use deadpool::unmanaged::Pool;
use diesel::{
    Connection, RunQueryDsl, SqliteConnection, connection::SimpleConnection, sql_types::Binary,
};
use futures_util::future::try_join;
use sha2::{Digest, Sha256};
use tokio_postgres::{Client, NoTls, Statement, types::ToSql};

/// Two workers make the pool of 16.
pub(crate) const CONNECTIONS_PER_WORKER: usize = 8;

pub(crate) const POSTGRES_TABLE: &str = "
    CREATE TABLE IF NOT EXISTS textbook (
        id bytea PRIMARY KEY, fingerprint bytea NOT NULL, expires_at timestamptz NOT NULL,
        status smallint, body bytea);
    CREATE INDEX IF NOT EXISTS textbook_expiry ON textbook (expires_at)";

pub(crate) type Failure = Box<dyn std::error::Error>;

pub(crate) enum Textbook {
    Postgres(Pool<(Client, [Statement; 4])>),
    Sqlite(Arc<Mutex<SqliteConnection>>),
    #[cfg(feature = "mysql")]
    Mysql(crate::textbook_mysql::Connections),
}

impl Textbook {
    pub(crate) async fn postgres(url: &str) -> Result<Self, Failure> {
        let mut connections = Vec::new();
        for _ in 0..CONNECTIONS_PER_WORKER {
            let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
            actix_web::rt::spawn(connection);
            let statements = [
                client.prepare("INSERT INTO textbook VALUES ($1, $2, now() + interval '1 day') ON CONFLICT DO NOTHING").await?,
                client.prepare("SELECT fingerprint, status, body FROM textbook WHERE id = $1").await?,
                client.prepare("UPDATE textbook SET status = $2, body = $3 WHERE id = $1").await?,
                client.prepare("INSERT INTO effects (amount) VALUES (1)").await?,
            ];
            connections.push((client, statements));
        }
        Ok(Self::Postgres(Pool::from(connections)))
    }

    pub(crate) fn sqlite(path: &str) -> Arc<Mutex<SqliteConnection>> {
        let mut connection = SqliteConnection::establish(path).unwrap();
        let table = "PRAGMA busy_timeout = 5000; PRAGMA synchronous = FULL;
            CREATE TABLE textbook (id BLOB PRIMARY KEY, fingerprint BLOB, expires_at INTEGER, body BLOB);
            CREATE INDEX textbook_expiry ON textbook (expires_at)";
        connection.batch_execute(table).unwrap();
        Arc::new(Mutex::new(connection))
    }

    pub(crate) async fn serve(
        &self,
        request: &HttpRequest,
        body: &[u8],
        handler: impl Future<Output = HttpResponse>,
    ) -> actix_web::Result<HttpResponse> {
        let id = id_of(request);
        let served = async {
            if let Some(earlier) = self.insert(id.clone(), Sha256::digest(body).to_vec()).await? {
                return Ok(earlier);
            }
            let (response, body) = handler.await.into_parts();
            let body = to_bytes(body).await?;
            self.update(id, response.status(), body.clone()).await?;
            Ok::<_, Failure>(response.set_body(body).map_into_boxed_body())
        };
        served.await.map_err(ErrorInternalServerError)
    }

    /// The textbook way to exactly once: the key, the effect and the answer in one transaction.
    /// It pipelines what a failure cannot make unsafe, which leaves three round trips.
    pub(crate) async fn insert_exactly_once(
        &self,
        request: &HttpRequest,
        body: &[u8],
        answer: HttpResponse,
    ) -> Result<HttpResponse, Failure> {
        let Self::Postgres(pool) = self else { return Err("it needs PostgreSQL".into()) };
        let (client, [insert, _, update, effect]) = &*pool.get().await?;
        let (id, fingerprint) = (id_of(request), Sha256::digest(body).to_vec());
        let key: [&(dyn ToSql + Sync); 2] = [&id, &fingerprint];
        let ((), inserted) =
            try_join(client.batch_execute("BEGIN"), client.execute(insert, &key)).await?;
        assert_eq!(inserted, 1, "this case sends only new keys");
        client.execute(effect, &[]).await?;
        let (response, body) = answer.into_parts();
        let body = to_bytes(body).await?;
        let record: [&(dyn ToSql + Sync); 3] = [&id, &201_i16, &&body[..]];
        try_join(client.execute(update, &record), client.batch_execute("COMMIT")).await?;
        Ok(response.set_body(body).map_into_boxed_body())
    }

    /// `None` if the key is new.
    async fn insert(
        &self,
        id: Vec<u8>,
        fingerprint: Vec<u8>,
    ) -> Result<Option<HttpResponse>, Failure> {
        match self {
            Self::Sqlite(connection) => {
                let insert = "INSERT INTO textbook VALUES (?1, ?2, unixepoch() + 86400, NULL)";
                on_sqlite(connection, insert, id, fingerprint).await.map(|()| None)
            }
            Self::Postgres(pool) => {
                let (client, [insert, select, ..]) = &*pool.get().await?;
                if client.execute(insert, &[&id, &fingerprint]).await? == 1 {
                    return Ok(None);
                }
                let row = client.query_one(select, &[&id]).await?;
                answer_again(row.get::<_, &[u8]>(0) == fingerprint, row.get(1), row.get(2))
                    .map(Some)
            }
            #[cfg(feature = "mysql")]
            Self::Mysql(connections) => connections.insert(&id, &fingerprint).await,
        }
    }

    async fn update(&self, id: Vec<u8>, status: StatusCode, body: Bytes) -> Result<(), Failure> {
        match self {
            Self::Sqlite(connection) => {
                on_sqlite(
                    connection,
                    "UPDATE textbook SET body = ?2 WHERE id = ?1",
                    id,
                    body.into(),
                )
                .await
            }
            Self::Postgres(pool) => {
                let (client, [_, _, update, _]) = &*pool.get().await?;
                client.execute(update, &[&id, &(status.as_u16() as i16), &&body[..]]).await?;
                Ok(())
            }
            #[cfg(feature = "mysql")]
            Self::Mysql(connections) => connections.update(&id, status.as_u16(), &body).await,
        }
    }
}

/// The answer to a key that has a row.
pub(crate) fn answer_again(
    is_same_request: bool,
    status: Option<i16>,
    body: Option<Vec<u8>>,
) -> Result<HttpResponse, Failure> {
    Ok(match status {
        _ if !is_same_request => HttpResponse::UnprocessableEntity().finish(),
        None => HttpResponse::Conflict().finish(),
        Some(status) => HttpResponse::build(StatusCode::from_u16(status as u16)?)
            .content_type("application/json")
            .insert_header(("idempotent-replayed", "true"))
            .body(body.unwrap_or_default()),
    })
}

fn id_of(request: &HttpRequest) -> Vec<u8> {
    let header = |name| request.headers().get(name).map_or(&[][..], |value| value.as_bytes());
    Sha256::digest([header("x-user"), header("idempotency-key")].join(&0)).to_vec()
}

async fn on_sqlite(
    connection: &Arc<Mutex<SqliteConnection>>,
    sql: &'static str,
    id: Vec<u8>,
    value: Vec<u8>,
) -> Result<(), Failure> {
    let connection = Arc::clone(connection);
    let statement = diesel::sql_query(sql).bind::<Binary, _>(id).bind::<Binary, _>(value);
    web::block(move || statement.execute(&mut *connection.lock().unwrap())).await??;
    Ok(())
}
