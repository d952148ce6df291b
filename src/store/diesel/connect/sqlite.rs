//! Opening a SQLite file from its path or URI.

use diesel::{Connection, SqliteConnection};
use diesel_async::sync_connection_wrapper::SyncConnectionWrapper;

use super::errors::unreachable;
use crate::store::StoreError;

pub(crate) type AsyncSqliteConnection = SyncConnectionWrapper<SqliteConnection>;

pub(super) async fn open(url: &str, create: bool) -> Result<AsyncSqliteConnection, StoreError> {
    let (path, name) = match after_scheme(url) {
        Some(uri) => {
            let uri = uri.split('#').next().unwrap_or(uri);
            let (path, query) = uri.split_once('?').unwrap_or((uri, ""));
            let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
            // A shared cache locks whole tables and never waits. The last `cache` wins.
            (decoded.into_owned(), format!("file:{path}?{query}&cache=private"))
        }
        None => (url.to_owned(), url.to_owned()),
    };
    if !create && !std::path::Path::new(&path).is_file() {
        return Err(unreachable(format!(
            "there is no SQLite file at {path:?}; correct the path, or create it with \
             `idempotency migrate`"
        )));
    }
    let opened = tokio::task::spawn_blocking(move || SqliteConnection::establish(&name))
        .await
        .map_err(unreachable)?;
    let connection = opened.map_err(|error| {
        unreachable(format!("{path:?}: {error}; its folder must exist and be writable"))
    })?;
    Ok(AsyncSqliteConnection::new(connection))
}

/// The path and query of a URI, or `None` for a plain path.
fn after_scheme(url: &str) -> Option<&str> {
    let (scheme, rest) = url.split_once(':')?;
    match &*scheme.to_ascii_lowercase() {
        // Diesel reads `sqlite://localhost/a.db` as a relative path.
        "file" if rest.starts_with("//localhost/") => rest.strip_prefix("//localhost"),
        "file" | "sqlite" => Some(rest.strip_prefix("//").unwrap_or(rest)),
        _ => None,
    }
}
