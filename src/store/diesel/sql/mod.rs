//! The statements in the `.sql` files beside this one, by name.

use std::{collections::HashMap, sync::Arc};

use super::statement::{Statement, Template};
use crate::store::Dialect;

macro_rules! files {
    ($database:literal) => {
        [
            include_str!(concat!($database, "/records.sql")),
            include_str!(concat!($database, "/leases.sql")),
            include_str!(concat!($database, "/sweep.sql")),
            include_str!(concat!($database, "/operator.sql")),
            include_str!(concat!($database, "/session.sql")),
        ]
    };
}

/// One database's statements.
#[derive(Debug)]
pub(super) struct Sql {
    pub(super) dialect: Dialect,
    /// The PostgreSQL schema that the statements name.
    pub(super) schema: Option<String>,
    templates: HashMap<&'static str, Arc<Template>>,
}

impl Sql {
    pub(super) fn new(dialect: Dialect, schema: Option<&str>) -> Self {
        let files = match dialect {
            Dialect::Postgres => files!("postgres"),
            Dialect::Mysql => files!("mysql"),
            Dialect::Sqlite => files!("sqlite"),
        };
        Self::parse(dialect, schema, &files)
    }

    /// For PostgreSQL tables that Citus has distributed.
    pub(super) fn distributed(schema: Option<&str>) -> Self {
        let files = [&files!("postgres")[..], &[include_str!("postgres/citus/statements.sql")]];
        Self::parse(Dialect::Postgres, schema, &files.concat())
    }

    /// Of two statements with one name, the later is kept.
    fn parse(dialect: Dialect, schema: Option<&str>, files: &[&'static str]) -> Self {
        let prefix = schema.map(|name| quote(name) + ".").unwrap_or_default();
        let templates = files
            .iter()
            .flat_map(|file| file.split("-- name: ").skip(1))
            .filter_map(|section| section.split_once('\n'))
            .map(|(name, sql)| (name.trim(), Arc::new(Template::parse(sql, dialect, &prefix))));
        Self { dialect, schema: schema.map(String::from), templates: templates.collect() }
    }

    /// The statement under `-- name: {name}`, which this database must have.
    pub(super) fn statement<'a>(&self, name: &'static str) -> Statement<'a> {
        Statement::new(name, Arc::clone(&self.templates[name]))
    }
}

/// A name as a PostgreSQL identifier.
pub(super) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
