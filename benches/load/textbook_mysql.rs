//! The textbook store's statements on MySQL or MariaDB. Each is prepared, and commits by itself.

use actix_web::HttpResponse;
use deadpool::unmanaged::Pool;
use mysql_async::{Conn, Opts, OptsBuilder, Statement, prelude::Queryable};

use crate::textbook::{CONNECTIONS_PER_WORKER, Failure, answer_again};

const TABLE: &str = "CREATE TABLE IF NOT EXISTS textbook (
    id BINARY(32) PRIMARY KEY, fingerprint BINARY(32) NOT NULL, expires_at DATETIME NOT NULL,
    status SMALLINT, body LONGBLOB, INDEX (expires_at))";

pub(crate) struct Connections(Pool<(Conn, [Statement; 3])>);

impl Connections {
    pub(crate) async fn open(url: &str) -> Result<Self, Failure> {
        // The driver would leave for the server's Unix socket, past any proxy.
        let server = Opts::from_url(url.split('?').next().unwrap_or(url))?;
        let options = OptsBuilder::from_opts(server).prefer_socket(false);
        let mut connections = Vec::new();
        for _ in 0..CONNECTIONS_PER_WORKER {
            let mut db = Conn::new(options.clone()).await?;
            db.query_drop(TABLE).await?;
            db.query_drop("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED").await?;
            let statements = [
                db.prep(
                    "INSERT IGNORE INTO textbook VALUES (?, ?, NOW() + INTERVAL 1 DAY, NULL, NULL)",
                )
                .await?,
                db.prep("SELECT fingerprint, status, body FROM textbook WHERE id = ?").await?,
                db.prep("UPDATE textbook SET status = ?, body = ? WHERE id = ?").await?,
            ];
            connections.push((db, statements));
        }
        Ok(Self(Pool::from(connections)))
    }

    /// `None` if the key is new.
    pub(crate) async fn insert(
        &self,
        id: &[u8],
        fingerprint: &[u8],
    ) -> Result<Option<HttpResponse>, Failure> {
        let (db, [insert, select, _]) = &mut *self.0.get().await?;
        db.exec_drop(&*insert, (id, fingerprint)).await?;
        if db.affected_rows() == 1 {
            return Ok(None);
        }
        let row: Option<(Vec<u8>, _, _)> = db.exec_first(&*select, (id,)).await?;
        let (stored, status, body) = row.ok_or("the row is gone")?;
        answer_again(stored == fingerprint, status, body).map(Some)
    }

    pub(crate) async fn update(&self, id: &[u8], status: u16, body: &[u8]) -> Result<(), Failure> {
        let (db, [.., update]) = &mut *self.0.get().await?;
        Ok(db.exec_drop(&*update, (status, body, id)).await?)
    }
}
