//! The `idempotency` binary: migrations, the sweep, and the commands for whoever is on call.

mod arguments;
mod output;

use std::{
    io::{ErrorKind, Write},
    ops::Bound,
    process::ExitCode,
    time::Duration,
};

use actix_web_idempotency::{
    DieselStore, IdempotencyKey, Store, Sweep,
    operator::{self, Body, Entry, Failure, MAX_FOUND, Operator, Settlement},
};
use clap::CommandFactory;
use indicatif::ProgressBar;
use serde_json::json;

use self::{
    arguments::{Arguments, Command},
    output::{Report, escape, with_progress},
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Arguments { database_url, schema, json, quiet, command } = Arguments::read();
    let Some(url) = database_url.filter(|url| !url.trim().is_empty()) else {
        let missing = clap::error::ErrorKind::MissingRequiredArgument;
        Arguments::command().error(missing, "set DATABASE_URL, or pass --database-url").exit();
    };
    let schema = schema.as_deref().filter(|name| !name.is_empty());
    // Cron mails whatever a job prints, so a sweep shows progress on a terminal only.
    let unattended = matches!(command, Command::Sweep { .. })
        && !std::io::IsTerminal::is_terminal(&std::io::stderr());
    let result = with_progress(quiet || unattended, "connecting", async |bar| {
        run(command, &url, schema, bar).await
    })
    .await;
    let failure = match result {
        Ok(report) => match report.print(json, quiet) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Some(error.to_string()),
            _ => report.failure,
        },
        Err(failure) => Some(failure.to_string()),
    };
    failure.map_or(ExitCode::SUCCESS, |failure| {
        let _ =
            writeln!(std::io::stderr(), "error: {}", escape(failure.replace('\n', " ").as_bytes()));
        ExitCode::FAILURE
    })
}

async fn run(
    command: Command,
    url: &str,
    schema: Option<&str>,
    bar: &ProgressBar,
) -> Result<Report, Failure> {
    let settings = || match schema {
        Some(name) => DieselStore::builder().schema(name),
        None => DieselStore::builder(),
    };
    let connect = async |doing: &'static str| {
        Operator::connect(settings(), url).await.inspect(|_| bar.set_message(doing))
    };
    Ok(match command {
        Command::Migrate { export: Some(folder), .. } => {
            let written = operator::export_migrations(url, schema, &folder)?;
            let written: Vec<_> =
                written.iter().map(|folder| folder.display().to_string()).collect();
            Report::new(format!("wrote {}", written.join(", ")), json!({ "exported": written }))
        }
        Command::Migrate { check: true, .. } => {
            match connect("checking").await?.pending_migrations().await? {
                pending if pending.is_empty() => {
                    Report::new("up to date", json!({ "pending": [] }))
                }
                pending => Report {
                    failure: Some(format!(
                        "{} is pending; run `idempotency migrate`",
                        pending.join(", ")
                    )),
                    ..Report::new("", json!({ "pending": pending }))
                },
            }
        }
        Command::Migrate { distribute, .. } => {
            let store = settings().connect(url).await?;
            bar.set_message("migrating");
            let applied = store.migrate().await?;
            let mut text = format!("applied {}", counted(applied as u64, "migration"));
            let mut json = json!({ "applied": applied });
            if distribute {
                bar.set_message("distributing");
                let was_due = store.distribute().await?;
                text += if was_due { "; distributed the tables" } else { "; already distributed" };
                json["distributed"] = was_due.into();
            }
            Report::new(text, json)
        }
        Command::Sweep { dry_run: true, .. } => {
            let operator = connect("counting").await?;
            let expired = operator.count_expired().await?;
            let open = operator.store().count_open().await?.unwrap_or_default();
            let text = format!("would delete {}", counted(expired, "expired record"));
            Report {
                alert: waiting(open),
                ..Report::new(text, json!({ "expired": expired, "waiting": open }))
            }
        }
        Command::Sweep { batch_size, max_duration, .. } => {
            let operator = connect("sweeping").await?;
            let sweep = Sweep::new()
                .batch_size(batch_size)
                .max_duration(max_duration.unwrap_or(Duration::MAX));
            let deleted = |count| format!("deleted {}", counted(count, "expired record"));
            let report = sweep.run_until(operator.store(), operator::termination(), |so_far| {
                bar.set_message(deleted(so_far.deleted))
            });
            let report = report.await?;
            let rest = if report.finished { "" } else { "; stopped before the end" };
            Report {
                alert: waiting(report.waiting),
                ..Report::new(deleted(report.deleted) + rest, json!(report))
            }
        }
        Command::Status => Report::status(connect("counting the records").await?.status().await?),
        Command::Show { key: Some(key), body, principal, namespace, all, .. } => {
            let operator = connect("searching the records").await?;
            let mut entries = match key.to_string().parse() {
                Ok(id) if principal.is_empty() => Vec::from_iter(operator.find(id).await?),
                _ => Vec::new(),
            };
            if entries.is_empty() {
                entries = operator.find_by_key(&key).await?;
            }
            if !principal.is_empty() {
                entries.retain(|entry| belongs_to(entry, &principal, &key, &namespace));
            }
            let is_ambiguous = body && !all && principal.is_empty() && entries.len() > 1;
            let failure = match entries.len() {
                0 if !principal.is_empty() => {
                    Some("no record has this key, principal and namespace")
                }
                0 => Some(
                    "no record has this key or id; it was never used, was released, or was swept",
                ),
                _ if is_ambiguous => Some(
                    "these records may belong to different callers; \
                     for their bodies, add --principal or --all",
                ),
                _ => None,
            };
            Report {
                failure: failure.map(Into::into),
                ..Report::entries(&entries, body && !is_ambiguous)
            }
        }
        Command::Show { key: None, .. } => {
            let entries = connect("searching the records").await?.abandoned().await?;
            if entries.len() == MAX_FOUND {
                bar.suspend(|| {
                    eprintln!(
                        "these are the oldest {MAX_FOUND}; `idempotency status` counts them all"
                    )
                });
            }
            Report::abandoned(&entries)
        }
        Command::Release { ids, force } => {
            let results = connect("releasing").await?.release(&ids, force).await?;
            Report::results("released", ids.len() == 1, results)
        }
        Command::Resolve { ids, status, body, key, content_type } => {
            let body = body.zip(key).map(|(file, key)| match std::fs::read(&file) {
                Ok(bytes) => Ok(Body { key, content_type, bytes: bytes.into() }),
                Err(error) => Err(Failure::File(file, error)),
            });
            let results =
                connect("resolving").await?.resolve(&ids, status, body.transpose()?).await?;
            let mut report = Report::results("resolved", ids.len() == 1, results);
            report.json["status"] = status.as_u16().into();
            report
        }
        Command::Settle { mut ids, step, value, key, since, until, .. } => {
            let operator = connect("settling").await?;
            if let Some(since) = since {
                let period =
                    (Bound::Included(since), until.map_or(Bound::Unbounded, Bound::Excluded));
                ids = operator.interrupted_in(&step, period).await?;
            }
            let done =
                value.zip(key).map(|(value, key)| Settlement::Done { key, value: value.into() });
            let results = operator.settle_step(&ids, &step, done.unwrap_or(Settlement::NotDone));
            Report::results("settled", false, results.await?)
        }
    })
}

/// A part that reads as a UUID may have been one, or its text.
fn belongs_to(entry: &Entry, parts: &[String], key: &IdempotencyKey, namespace: &str) -> bool {
    (0..16_u8).any(|as_uuid| {
        let parts = parts.iter().zip(0..).map(|(part, index)| match uuid::Uuid::parse_str(part) {
            Ok(uuid) if index < 4 && as_uuid >> index & 1 == 1 => uuid.as_bytes().to_vec(),
            _ => part.as_bytes().to_vec(),
        });
        match &parts.collect::<Vec<_>>()[..] {
            [a] => entry.belongs_to(a, key, namespace),
            [a, b] => entry.belongs_to((a, b), key, namespace),
            [a, b, c] => entry.belongs_to((a, b, c), key, namespace),
            [a, b, c, d] => entry.belongs_to((a, b, c, d), key, namespace),
            _ => false,
        }
    })
}

fn waiting(records: u64) -> Option<String> {
    let records = (records > 0).then(|| counted(records, "record"))?;
    Some(format!("{records} with an unknown outcome kept; see `idempotency show --abandoned`"))
}

fn counted(count: u64, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
