//! The statement that records an answer inside the application's transaction.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::{records::bind_change, session::Server, sql::Sql, statement::Statement};
use crate::store::{Change, Dialect};

/// The SQL with which the application's transaction records an answer in a store's table. See
/// [`Store::transaction_sql`](crate::Store::transaction_sql).
#[derive(Debug, Clone, Default)]
pub struct TransactionSql(Table);

#[derive(Debug, Clone, Default)]
enum Table {
    /// Wherever the application's connection finds the usual names.
    #[default]
    Usual,
    /// Shared with the store, which keeps it up to date.
    On(Arc<Mutex<Server>>),
    None,
}

impl TransactionSql {
    pub(super) fn on(server: Arc<Mutex<Server>>) -> Self {
        Self(Table::On(server))
    }

    pub(crate) fn without_table() -> Self {
        Self(Table::None)
    }

    fn server(&self) -> Option<Server> {
        if let Table::On(server) = &self.0 { Some(server.lock().clone()) } else { None }
    }

    /// Applies `change` on a connection of this `dialect`; `None` if the store has no table. On
    /// PostgreSQL the statement raises if the change does not apply, and elsewhere counts no row.
    pub(crate) fn record<'a>(&self, dialect: Dialect, change: &'a Change) -> Option<Statement<'a>> {
        static USUAL: LazyLock<[Sql; 3]> = LazyLock::new(|| {
            [Dialect::Postgres, Dialect::Mysql, Dialect::Sqlite].map(|one| Sql::new(one, None))
        });
        let name = if dialect == Dialect::Postgres { "update_in_transaction" } else { "update" };
        let statement = match (&self.0, self.server()) {
            (Table::None, _) => return None,
            (_, Some(server)) if server.sql.dialect == dialect => server.sql.statement(name),
            _ => USUAL.iter().find(|sql| sql.dialect == dialect)?.statement(name),
        };
        Some(bind_change(statement, change))
    }

    /// Whether the store has a table, and has not said on which database.
    pub(crate) fn is_default(&self) -> bool {
        matches!(self.0, Table::Usual)
    }

    /// The store's database, if it is known.
    pub(crate) fn dialect(&self) -> Option<Dialect> {
        self.server().map(|server| server.sql.dialect)
    }

    /// Whether the application's connection may lead to a node that has yet to see the claim.
    pub(crate) fn is_galera(&self) -> bool {
        self.server().is_some_and(|server| server.is_galera)
    }

    /// The longest response that the server takes in one statement.
    pub(crate) fn max_response_bytes(&self) -> usize {
        self.server().map_or(usize::MAX, |server| server.max_response_bytes)
    }
}
