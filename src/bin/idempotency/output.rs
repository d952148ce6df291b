//! Results and progress, for people and for programs.

use std::{
    io::{IsTerminal, Write},
    time::{Duration, SystemTime},
};

use actix_web_idempotency::operator::{Entry, Results, Status, StepEntry};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde_json::{Value, json};

/// A result in both forms.
pub(crate) struct Report {
    pub(crate) text: String,
    pub(crate) json: Value,
    /// Printed even with `--quiet`.
    pub(crate) alert: Option<String>,
    /// Makes the command fail after the result is printed.
    pub(crate) failure: Option<String>,
}

impl Report {
    pub(crate) fn new(text: impl Into<String>, json: Value) -> Self {
        Self { text: text.into(), json, alert: None, failure: None }
    }

    pub(crate) fn status(status: Status) -> Self {
        let Status { recorded, running, released, abandoned, waiting, expired, .. } = status;
        let size = HumanBytes(status.table_bytes);
        let lag = humantime::format_duration(Duration::from_secs(status.sweep_lag_seconds));
        let text = format!(
            "recorded   {recorded}\nrunning    {running}\nreleased   {released}\n\
             abandoned  {abandoned}, of which {waiting} wait for an operator\n\
             expired    {expired}\nsize       {size}\nsweep lag  {lag}"
        );
        Self::new(text, json!(status))
    }

    /// The JSON has a list of ids, or one id alone if the command `names_one`.
    pub(crate) fn results(verb: &str, names_one: bool, results: Results) -> Self {
        let (mut done, mut failures) = (Vec::new(), Vec::new());
        for (id, result) in &results {
            match result {
                Ok(()) => done.push(id.to_string()),
                Err(failure) => failures.push(format!("{id}: {failure}")),
            }
        }
        let text: Vec<_> = done.iter().map(|id| format!("{verb} {id}")).collect();
        let text = if results.is_empty() { "no record matches".into() } else { text.join("\n") };
        let done = if names_one { json!(done.first()) } else { json!(done) };
        let failure = (!failures.is_empty()).then(|| failures.join("; "));
        Self { failure, ..Self::new(text, json!({ verb: done })) }
    }

    pub(crate) fn abandoned(entries: &[Entry]) -> Self {
        let lines = |entry: &Entry| {
            let Entry { id, claimed_at, method, path, .. } = entry;
            let line = format!("{id}  {}  {method} {path}", time(*claimed_at));
            escape(line.as_bytes()) + &step_lines(entry, "  ")
        };
        let text = entries.iter().map(lines).collect::<Vec<_>>().join("\n");
        Self::new(text, entries.iter().map(as_json).collect())
    }

    pub(crate) fn entries(entries: &[Entry], with_body: bool) -> Self {
        let (mut blocks, mut objects) = (Vec::new(), Vec::new());
        for entry in entries {
            let Entry { id, state, attempt, .. } = entry;
            let mut object = as_json(entry);
            let request = escape(format!("{} {}", entry.method, entry.path).as_bytes());
            let forbidden = if entry.rerun_forbidden { ", rerun forbidden" } else { "" };
            let mut text = format!(
                "id       {id}\nrequest  {request}\nstate    {state}{forbidden}\nattempt  {attempt}\n\
                 claimed  {}\nupdated  {}\nexpires  {}{}",
                time(entry.claimed_at),
                time(entry.updated_at),
                entry.expires_at.map_or("not while its outcome is open".into(), time),
                step_lines(entry, "step     "),
            );
            if let Some(status) = entry.status {
                let note = entry.body_state.unwrap_or("sealed; give the key to read it");
                let mut shown = format!("({note})");
                if let Some(body) = entry.body.as_ref().filter(|_| with_body) {
                    shown = escape(body);
                    match str::from_utf8(body) {
                        Ok(body) => object["body"] = json!(body),
                        Err(_) => object["body_hex"] = json!(hex::encode(body)),
                    }
                }
                text += &format!("\nstatus   {status}\nbody     {shown}");
            }
            blocks.push(text);
            objects.push(object);
        }
        Self::new(blocks.join("\n\n"), objects.into())
    }

    pub(crate) fn print(&self, as_json: bool, quiet: bool) -> std::io::Result<()> {
        let mut stdout = std::io::stdout();
        if as_json {
            return writeln!(stdout, "{}", escape_json(&self.json.to_string()));
        }
        let text = Some(&self.text).filter(|text| !quiet && !text.is_empty());
        text.into_iter().chain(&self.alert).try_for_each(|text| writeln!(stdout, "{text}"))
    }
}

fn time(at: SystemTime) -> String {
    // RFC 3339 ends with the year 9999.
    let latest = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_seconds(at.min(latest)).to_string()
}

fn step_state(step: &StepEntry) -> &'static str {
    if step.unfinished_since.is_some() { "started" } else { "done" }
}

fn step_lines(entry: &Entry, label: &str) -> String {
    let line = |step: &StepEntry| {
        let since = step.unfinished_since.map(|at| format!(" {}", time(at))).unwrap_or_default();
        let (name, kind) = (escape(step.name.as_bytes()), json!(step.kind));
        format!(
            "\n{label}{name} ({}): {}{since}",
            kind.as_str().unwrap_or_default(),
            step_state(step)
        )
    };
    entry.steps.iter().map(line).collect()
}

fn as_json(entry: &Entry) -> Value {
    let step = |step: &StepEntry| {
        let started_at = step.unfinished_since.map(time);
        json!({ "name": step.name, "kind": step.kind, "state": step_state(step), "started_at": started_at })
    };
    json!({
        "id": entry.id.to_string(),
        "state": entry.state,
        "method": entry.method,
        "path": entry.path,
        "attempt": entry.attempt,
        "rerun_forbidden": entry.rerun_forbidden,
        "status": entry.status,
        "claimed_at": time(entry.claimed_at),
        "updated_at": time(entry.updated_at),
        "expires_at": entry.expires_at.map(time),
        "steps": entry.steps.iter().map(step).collect::<Value>(),
        "body_state": entry.body_state,
    })
}

/// Control characters, and those that reorder the text around them.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Makes other people's bytes safe for a terminal.
pub(crate) fn escape(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if is_unsafe(c) { text.extend(c.escape_default()) } else { text.push(c) }
        }
        text += &chunk.invalid().escape_ascii().to_string();
    }
    text
}

/// serde_json escapes only the control characters of ASCII.
fn escape_json(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for c in json.chars() {
        if is_unsafe(c) { text += &format!("\\u{:04x}", u32::from(c)) } else { text.push(c) }
    }
    text
}

/// Shows on stderr that `work` goes on: a spinner on a terminal, else a line every ten seconds.
pub(crate) async fn with_progress<T>(
    quiet: bool,
    doing: &'static str,
    work: impl AsyncFnOnce(&ProgressBar) -> T,
) -> T {
    let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})");
    let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::new_spinner() };
    let bar = bar
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
        .with_message(doing);
    let show = async {
        for tick in (0..100).cycle() {
            tokio::time::sleep(Duration::from_millis(100)).await;
            bar.tick();
            if tick == 7 && !quiet && !std::io::stderr().is_terminal() {
                let _ = writeln!(std::io::stderr(), "{}…", bar.message());
            }
        }
        std::future::pending().await
    };
    let result = tokio::select! { result = work(&bar) => result, result = show => result };
    bar.finish_and_clear();
    result
}
