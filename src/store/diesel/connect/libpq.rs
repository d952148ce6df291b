//! What libpq would make of a connection string, the service file and the environment.

use std::path::{Path, PathBuf};

use super::{
    errors::invalid,
    target::{is_keyword, is_keyword_form},
    url::{self, Parameters, take_switch, variable},
};
use crate::store::StoreError;

/// Each parameter that has a variable, apart from those that would be ignored.
const VARIABLES: &[(&str, &str)] = &[
    ("application_name", "PGAPPNAME"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("dbname", "PGDATABASE"),
    ("gssencmode", "PGGSSENCMODE"),
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("options", "PGOPTIONS"),
    ("passfile", "PGPASSFILE"),
    ("password", "PGPASSWORD"),
    ("port", "PGPORT"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("requiressl", "PGREQUIRESSL"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("sslcert", "PGSSLCERT"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslkey", "PGSSLKEY"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslsni", "PGSSLSNI"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("user", "PGUSER"),
];

/// What the connection string itself says.
pub(super) fn parse(text: &str) -> Result<Parameters, StoreError> {
    if is_keyword_form(text) {
        return parse_keywords(text)
            .ok_or_else(|| invalid("write each setting as name=value, or as name='a value'"));
    }
    let (mut parameters, query) = url::parse(text)?;
    parameters.extend(query);
    // JDBC's spelling. It must not weaken a mode from the environment.
    let verifies = variable("PGSSLMODE").is_some_and(|mode| mode.starts_with("verify"));
    let has_public_roots = parameters.get("sslrootcert").is_some_and(|root| root == "system");
    if take_switch(&mut parameters, "ssl") == Some(true) && !verifies && !has_public_roots {
        parameters.entry("sslmode".into()).or_insert("require".into());
    }
    Ok(parameters)
}

fn parse_keywords(mut text: &str) -> Option<Parameters> {
    let mut parameters = Parameters::new();
    while !text.is_empty() {
        let (name, rest) = text.split_once('=').filter(|(name, _)| is_keyword(name.trim()))?;
        let quoted = rest.trim_start().strip_prefix('\'');
        let (mut rest, mut value) = (quoted.unwrap_or(rest.trim_start()).chars(), String::new());
        loop {
            match (rest.next(), quoted) {
                (Some('\\'), _) => value.extend(rest.next()),
                (Some('\''), Some(_)) | (None, None) => break,
                (Some(space), None) if space.is_ascii_whitespace() => break,
                (other, _) => value.push(other?),
            }
        }
        parameters.insert(name.trim().into(), value);
        text = rest.as_str().trim_start();
    }
    Some(parameters)
}

/// Fills what `given` leaves out: first from its service, then from the environment.
pub(super) fn complete(mut given: Parameters) -> Result<Parameters, StoreError> {
    let set = |&(name, key): &(&str, &str)| Some((name.to_owned(), variable(key)?));
    let environment = VARIABLES.iter().filter_map(set).collect();
    let service = given.remove("service").or_else(|| variable("PGSERVICE"));
    let service = service.as_deref().map(read_service).transpose()?.unwrap_or_default();
    let names_roots = given.get("sslrootcert").is_some_and(|roots| !roots.is_empty());

    let mut parameters = Parameters::new();
    for mut source in [environment, service, given] {
        if take_switch(&mut source, "requiressl") == Some(true) {
            source.entry("sslmode".into()).or_insert("require".into());
        }
        parameters.extend(source);
    }
    // An empty mode stays, to be refused: it may be a variable that a script failed to expand.
    parameters.retain(|name, value| !value.is_empty() || name == "sslmode");
    if names_roots {
        parameters.entry("sslmode".into()).or_insert("require".into());
    }
    Ok(parameters)
}

fn read_service(name: &str) -> Result<Parameters, StoreError> {
    let own = variable("PGSERVICEFILE").map(PathBuf::from).or_else(|| in_home(".pg_service.conf"));
    let shared = variable("PGSYSCONFDIR").map(|folder| Path::new(&folder).join("pg_service.conf"));
    let section = |file| {
        let (text, heading) = (std::fs::read_to_string(file).ok()?, format!("[{name}]"));
        let mut lines = text.lines().map(str::trim).filter(|line| !line.starts_with('#'));
        lines.find(|line| line.starts_with(&heading))?;
        let lines = lines.take_while(|line| !line.starts_with('[')).filter(|line| !line.is_empty());
        let mut parameters = Parameters::new();
        for (name, value) in lines.map(|line| line.split_once('=').unwrap_or((line, "?"))) {
            parameters.entry(name.into()).or_insert(value.into());
        }
        Some(parameters)
    };
    own.into_iter().chain(shared).find_map(section).ok_or_else(|| {
        invalid(format!(
            "the service {name:?} is not in PGSERVICEFILE, ~/.pg_service.conf or PGSYSCONFDIR"
        ))
    })
}

/// A file in the user's home folder, if it exists.
pub(super) fn in_home(path: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(path)).filter(|file| file.is_file())
}

/// The password on the first line of `file` that matches a host, port, database and user.
pub(super) fn password_in(file: &Path, wanted: [&str; 4]) -> Option<String> {
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&file.metadata().ok()?) & 0o077 != 0 {
        tracing::warn!(?file, "the password file is ignored, since others can read it; chmod 600");
        return None;
    }
    let text = std::fs::read_to_string(file).ok()?;
    let mut lines = text.lines().filter(|line| !line.starts_with('#')).map(fields);
    let matches =
        |line: &[String]| line.iter().zip(wanted).all(|(is, ours)| is == "*" || is == ours);
    lines.find(|line| line.len() > 4 && matches(line)).map(|mut line| line.swap_remove(4))
}

fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut line) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = line.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(line.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}
