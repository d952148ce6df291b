//! Applying the migrations without touching the application's `__diesel_schema_migrations`.

use super::{
    errors::{contended, schema_needs_postgres, unsupported},
    session::{Session, only_row},
    sql::quote,
};
use crate::store::{Dialect, StoreError, StoreErrorKind};

/// One folder under `migrations/`. Its `up.sql` notes its position, counted from 1, in
/// `idempotency_migrations`.
#[derive(Debug)]
pub(crate) struct Migration {
    pub(crate) name: &'static str,
    pub(crate) up: String,
    pub(crate) down: String,
}

/// The name, `up.sql` and `down.sql` of each migration. The early date keeps them below an
/// application's own, so that its `diesel migration revert` never picks one of ours.
macro_rules! files {
    ($database:literal) => {
        files!($database:
            "0001-10-10-000001_idempotency_records",
            "0001-10-10-000002_idempotency_open_outcomes")
    };
    ($database:literal: $($name:literal),+) => {
        [$([
            $name,
            include_str!(concat!("../../../migrations/", $database, "/", $name, "/up.sql")),
            include_str!(concat!("../../../migrations/", $database, "/", $name, "/down.sql")),
        ]),+]
    };
}

/// Refuses a name that PostgreSQL would cut short, or read as something else.
pub(super) fn check_schema(name: &str) -> Result<(), StoreError> {
    let is_special = name == "$user" || name.starts_with("pg_") || name.contains('\0');
    match (1..=63).contains(&name.len()) && !is_special {
        true => Ok(()),
        false => Err(unsupported(format!(
            "{name:?} cannot be the `schema`: it takes 1 to 63 bytes and no NUL, and PostgreSQL \
             reserves `$user` and names that start with `pg_`"
        ))),
    }
}

/// Runs `sql` in a schema, which is created if need be, and then restores the `search_path`.
fn in_schema(schema: Option<&str>, sql: &str) -> String {
    let Some(schema) = schema.map(quote) else { return sql.to_owned() };
    // CREATE SCHEMA IF NOT EXISTS would need the right to create one even where it exists.
    format!(
        "SELECT set_config('idempotency.search_path', current_setting('search_path'), false);\n\
         SET search_path TO {schema};\n\
         DO $$ BEGIN\n    \
             IF current_schema() IS NULL THEN\n        \
                 EXECUTE 'CREATE SCHEMA ' || current_setting('search_path');\n    \
             END IF;\n\
         END $$;\n\n\
         {sql}\n\
         SELECT set_config('search_path', current_setting('idempotency.search_path'), false);\n"
    )
}

/// All migrations of one database, in order.
pub(super) fn all(dialect: Dialect, schema: Option<&str>) -> Result<Vec<Migration>, StoreError> {
    let files = match dialect {
        Dialect::Postgres => files!("postgres"),
        _ if schema.is_some() => return Err(schema_needs_postgres()),
        Dialect::Mysql => files!("mysql"),
        Dialect::Sqlite => files!("sqlite"),
    };
    let migration = |[name, up, down]: [&'static str; 3]| Migration {
        name,
        up: in_schema(schema, up),
        down: in_schema(schema, down),
    };
    Ok(files.map(migration).into())
}

/// The migrations that have not been applied. It fails if what the others made is gone.
pub(super) async fn pending(db: &mut dyn Session) -> Result<Vec<Migration>, StoreError> {
    let is_missing = |error: &StoreError| error.kind() == StoreErrorKind::NotMigrated;
    let applied: usize = match db.load(db.sql().statement("version")).await {
        Err(error) if is_missing(&error) => 0,
        rows => only_row(rows?)?.int("version")?,
    };
    let has_function = applied >= 2 && db.sql().dialect == Dialect::Postgres;
    let probes = [(applied >= 1, "probe_tables"), (has_function, "probe_function")];
    for (_, probe) in probes.into_iter().filter(|(due, _)| *due) {
        db.load(db.sql().statement(probe)).await.map_err(
            |error| match std::error::Error::source(&error).filter(|_| is_missing(&error)) {
                Some(cause) => unsupported(format!(
                    "something that a migration made was dropped ({cause}); restore it from a \
                     backup, or drop the table idempotency_migrations and migrate again"
                )),
                None => error,
            },
        )?;
    }
    let all = all(db.sql().dialect, db.sql().schema.as_deref())?;
    Ok(all.into_iter().skip(applied).collect())
}

/// Applies what is pending, and returns how many that was.
pub(super) async fn apply(db: &mut dyn Session) -> Result<usize, StoreError> {
    // The usual start takes no lock and needs no right to create tables.
    if pending(db).await?.is_empty() {
        return Ok(0);
    }
    db.lock_migrations().await?;
    let applied = apply_locked(db).await;
    // After a failure, this must release MySQL's lock and commit nothing.
    if applied.is_err() {
        db.roll_back().await?;
    }
    let unlocked = db.unlock_migrations().await;
    let applied = applied.and_then(|applied| unlocked.map(|()| applied))?;
    // Galera can drop a statement of a script in silence, when it loses to another node.
    if pending(db).await?.is_empty() { Ok(applied) } else { Err(contended()) }
}

async fn apply_locked(db: &mut dyn Session) -> Result<usize, StoreError> {
    // A failed query would end PostgreSQL's transaction, so make sure that the next one works.
    let versions =
        "CREATE TABLE IF NOT EXISTS idempotency_migrations (version INTEGER NOT NULL PRIMARY KEY);";
    db.script(&in_schema(db.sql().schema.as_deref(), versions)).await?;
    let pending = pending(db).await?;
    for migration in &pending {
        db.script(&migration.up).await?;
    }
    Ok(pending.len())
}
