//! Telling from a URL which kind of database it names.

use super::errors::invalid;
use crate::store::{Dialect, StoreError};

/// Secret files end in a newline, and some env files keep their quotes.
pub(super) fn trim(url: &str) -> &str {
    let url = url.trim();
    let unquoted = |quote| url.strip_prefix(quote)?.strip_suffix(quote);
    unquoted('"').or(unquoted('\'')).unwrap_or(url)
}

/// Whether this is libpq's `host=db dbname=shop`.
pub(super) fn is_keyword_form(url: &str) -> bool {
    url.split_once('=').is_some_and(|(name, _)| is_keyword(name.trim_end()))
}

pub(super) fn is_keyword(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
}

/// The kind of database that `url` names, without connecting.
pub(crate) fn dialect_of(url: &str) -> Result<Dialect, StoreError> {
    let url = trim(url);
    let scheme = url.split_once("://").map_or("", |(scheme, _)| scheme);
    let scheme = if is_keyword_form(url) { "postgres" } else { scheme };
    let (dialect, feature, is_built) = match scheme.to_ascii_lowercase().as_str() {
        "" if url.is_empty() => return Err(invalid("it is empty")),
        // Opening one of these as a file would give each replica a private store.
        "" if looks_like_a_server(url) => {
            return Err(invalid(
                "it looks like a server's address; start it with postgres:// or mysql://, \
                 or with sqlite:// if it is a file",
            ));
        }
        "postgres" | "postgresql" => (Dialect::Postgres, "postgres", cfg!(feature = "postgres")),
        "mysql" | "mariadb" => (Dialect::Mysql, "mysql", cfg!(feature = "mysql")),
        "" | "sqlite" | "file" => (Dialect::Sqlite, "sqlite", cfg!(feature = "sqlite")),
        _ => {
            return Err(invalid(
                "it must start with postgres://, mysql://, mariadb:// or sqlite://, or be a path",
            ));
        }
    };
    let lacking = || format!("this build of actix-web-idempotency lacks the `{feature}` feature");
    is_built.then_some(dialect).ok_or_else(|| invalid(lacking()))
}

fn looks_like_a_server(text: &str) -> bool {
    let first = text.split(['/', '\\', '?']).next().unwrap_or_default();
    let is_file = ["sqlite:", "file:", ":memory:"].iter().any(|prefix| text.starts_with(prefix));
    let is_drive = first.len() == 2 && first.ends_with(':');
    let has_password = text.split_once('@').is_some_and(|(login, _)| login.contains(':'));
    !is_file && !is_drive && (has_password || first.contains([':', '@', '=', '$']))
}
