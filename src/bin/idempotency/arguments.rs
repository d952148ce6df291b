//! The command line.

use std::{
    ffi::OsString,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use actix_web::http::{StatusCode, header::HeaderValue};
use actix_web_idempotency::{IdempotencyKey, KeyError, RecordId, Sweep};
use clap::{
    Parser, Subcommand,
    builder::{OsStringValueParser, TypedValueParser},
    error::{ContextKind, ContextValue},
    value_parser,
};

use crate::output::escape;

/// Migrates, sweeps and inspects the records of actix-web-idempotency.
#[derive(Parser)]
#[command(name = "idempotency", version)]
pub(crate) struct Arguments {
    /// postgres://…, mysql://…, mariadb://…, sqlite://… or the path of a SQLite file
    #[arg(long, env = "DATABASE_URL", hide_env_values = true, global = true, value_name = "URL")]
    pub(crate) database_url: Option<String>,
    /// The PostgreSQL schema of the tables, if the store was given one
    #[arg(long, env = "IDEMPOTENCY_SCHEMA", global = true, value_name = "NAME")]
    pub(crate) schema: Option<String>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Print nothing but errors, and how many records wait for an operator
    #[arg(long, short, global = true)]
    pub(crate) quiet: bool,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Apply pending migrations
    Migrate {
        /// Apply none, and fail if any is pending
        #[arg(long)]
        check: bool,
        /// Apply none, and write them into an application's Diesel folder
        #[arg(long, value_name = "DIR", conflicts_with = "check")]
        export: Option<PathBuf>,
        /// Also spread the tables over a Citus cluster; run it on the coordinator
        #[arg(long, conflicts_with_all = ["check", "export"])]
        distribute: bool,
    },
    /// Delete expired records
    Sweep {
        /// The most rows per transaction
        #[arg(long, default_value_t = Sweep::DEFAULT_BATCH_SIZE, value_parser = value_parser!(u32).range(1..=1_000_000))]
        batch_size: u32,
        /// Stop after this long, such as 90s or 5m
        #[arg(long, value_parser = duration)]
        max_duration: Option<Duration>,
        /// Count expired records, and delete none
        #[arg(long)]
        dry_run: bool,
    },
    /// Count the records by state, and say how far the sweep is behind
    Status,
    /// Show what happened to a key, or list abandoned claims
    Show {
        /// An idempotency key, or a record id
        #[arg(required_unless_present = "abandoned", value_parser = OsStringValueParser::new().try_map(key))]
        key: Option<IdempotencyKey>,
        /// List the claims that have no answer and no live lease
        #[arg(long, conflicts_with_all = ["key", "body"])]
        abandoned: bool,
        /// Print the response's body too
        #[arg(long)]
        body: bool,
        /// Show only this caller's records; repeat it for each part of a tuple
        #[arg(long, value_name = "ID", requires = "key")]
        principal: Vec<String>,
        /// The middleware's namespace, if it has one
        #[arg(long, default_value = "", hide_default_value = true, requires = "principal")]
        namespace: String,
        /// Print the bodies even if the key has several records
        #[arg(long, requires = "body")]
        all: bool,
    },
    /// Delete records, so that a retry runs the handler from its start
    Release {
        /// Record ids, from `show` or the logs
        #[arg(value_name = "ID", required = true, value_parser = record_id)]
        ids: Vec<RecordId>,
        /// Delete a record even if it has an answer or a finished step, whose effect may then repeat
        #[arg(long)]
        force: bool,
    },
    /// Record the answer of abandoned claims whose effect did happen
    Resolve {
        /// Record ids, from `show` or the logs
        #[arg(value_name = "ID", required = true, value_parser = record_id)]
        ids: Vec<RecordId>,
        /// The HTTP status that retries get
        #[arg(long, value_parser = value_parser!(u16).range(200..600).try_map(StatusCode::from_u16))]
        status: StatusCode,
        /// The body that retries get; without one it counts as omitted
        #[arg(long, value_name = "FILE", requires = "key")]
        body: Option<PathBuf>,
        /// The request's idempotency key, which seals the body
        #[arg(long, requires = "body", value_parser = OsStringValueParser::new().try_map(key))]
        key: Option<IdempotencyKey>,
        /// The body's type
        #[arg(long, default_value = "application/json", requires = "body")]
        content_type: HeaderValue,
    },
    /// Say whether an interrupted step had its effect, so that a retry goes on
    Settle {
        /// Record ids, from `show` or the logs
        #[arg(value_name = "ID", required_unless_present = "since", value_parser = record_id)]
        ids: Vec<RecordId>,
        /// The step's name
        #[arg(long, value_name = "NAME")]
        step: String,
        /// It had no effect, and a retry runs it
        #[arg(long, required_unless_present = "value", conflicts_with = "value")]
        not_done: bool,
        /// It had its effect, and would have returned this
        #[arg(
            long,
            value_name = "JSON",
            requires = "key",
            conflicts_with = "since",
            allow_hyphen_values = true
        )]
        value: Option<String>,
        /// The request's idempotency key, which seals the value
        #[arg(long, requires = "value", value_parser = OsStringValueParser::new().try_map(key))]
        key: Option<IdempotencyKey>,
        /// In place of ids: every record whose step began from this time on, in UTC
        #[arg(long, value_name = "TIME", conflicts_with = "ids", value_parser = time)]
        since: Option<SystemTime>,
        /// And before this time
        #[arg(long, value_name = "TIME", requires = "since", value_parser = time)]
        until: Option<SystemTime>,
    },
}

impl Arguments {
    /// Parses the command line, or exits with a message that repeats no URL.
    pub(crate) fn read() -> Self {
        Self::try_parse().unwrap_or_else(|mut error| {
            let shown = |text: &str| match text.contains("://") || text.contains(['@', '=']) {
                true => ContextValue::String("(hidden; a URL goes after --database-url)".into()),
                false => ContextValue::String(escape(text.as_bytes())),
            };
            for kind in
                [ContextKind::InvalidArg, ContextKind::InvalidValue, ContextKind::InvalidSubcommand]
            {
                if let Some(ContextValue::String(text)) = error.get(kind) {
                    error.insert(kind, shown(text));
                }
            }
            error.exit()
        })
    }
}

/// A bare number is seconds.
fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}

fn time(text: &str) -> Result<SystemTime, &'static str> {
    humantime::parse_rfc3339_weak(text.trim())
        .map_err(|_| "write a time in UTC, as 2027-01-31T09:30:00Z")
}

fn key(text: OsString) -> Result<IdempotencyKey, KeyError> {
    IdempotencyKey::from_header_value(text.as_encoded_bytes())
}

fn record_id(text: &str) -> Result<RecordId, &'static str> {
    let digits = text.trim().trim_start_matches("\\x").trim_start_matches("0x");
    digits
        .parse()
        .map_err(|_| "a record id is 64 hexadecimal digits; `idempotency show KEY` finds it")
}
