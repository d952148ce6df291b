//! Connecting to MySQL or MariaDB from a URL that Diesel or diesel-async accepts.

use std::path::PathBuf;

use mysql_async::{Conn, Opts, OptsBuilder, UrlError};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    errors::{invalid, unreachable},
    tls::{Tls, Verify},
    tunnel::{self, Failure},
    url::{self, Parameters, take_switch, variable},
};
use crate::store::StoreError;

pub(super) async fn open(url: &str) -> Result<Conn, StoreError> {
    let (mut parts, mut query) = url::parse(url)?;
    let (tls, optional) = take_tls(&mut query)?;
    let host = parts.remove("host").unwrap_or("localhost".into());
    if host.contains(',') {
        return Err(invalid("a MySQL URL names one host"));
    }
    // Diesel uses its `unix_socket` only for `localhost`; `socket` is diesel-async's.
    let is_local = host == "localhost";
    let socket = query.remove("unix_socket").filter(|_| is_local).or(query.remove("socket"));
    let port = parts.get("port").and_then(|port| port.parse().ok());
    let moved_by = if is_local { "MYSQL_UNIX_PORT" } else { "MYSQL_TCP_PORT" };
    if socket.is_none() && port.is_none() && variable(moved_by).is_some() {
        return Err(invalid(format!("{moved_by} is not read; write a port or unix_socket")));
    }
    // A Unix socket needs no TLS.
    let tls = tls.filter(|_| socket.is_none());

    let options = OptsBuilder::from_opts(driver_options(query)?)
        .ip_or_hostname(host)
        .tcp_port(port.unwrap_or(3306))
        .socket(socket)
        .prefer_socket(false)
        .user(parts.remove("user"))
        .pass(parts.remove("password").or_else(|| variable("MYSQL_PWD")))
        .db_name(parts.remove("dbname").map(|name| name.trim_end_matches('/').to_owned()))
        // Diesel caches statements, and a write that changes nothing still counts.
        .stmt_cache_size(0)
        .client_found_rows(true);
    if let Some(tls) = tls {
        match tunnel::connect(options.clone().into(), tls.config()?).await {
            Err(Failure::NoTls | Failure::Handshake(_)) if optional => {}
            connected => return connected.map_err(unreachable),
        }
    }
    Conn::new(options).await.map_err(unreachable)
}

/// Like Diesel, this passes over parameters that it does not know, `local_infile` and `charset`
/// among them. It refuses those that seem to choose the database or its security.
fn driver_options(mut query: Parameters) -> Result<Opts, StoreError> {
    let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
    let pairs = query.iter().map(|(name, value)| format!("{}={}&", encode(name), encode(value)));
    match Opts::from_url(&format!("mysql://localhost?{}", pairs.collect::<String>())) {
        Err(UrlError::UnknownParameter { param }) => {
            let weighty =
                ["ssl", "tls", "cert", "host", "port", "sock", "user", "pass", "database", "db"];
            if weighty.iter().any(|word| param.to_ascii_lowercase().contains(word)) {
                return Err(invalid(format!("the parameter {param} is not supported")));
            }
            query.remove(&param);
            driver_options(query)
        }
        options => options.map_err(invalid),
    }
}

/// Takes the TLS parameters out of `query`, and says whether the connection may do without.
fn take_tls(query: &mut Parameters) -> Result<(Option<Tls>, bool), StoreError> {
    let [required, ssl, check_chain, check_name, _] =
        ["require_ssl", "ssl", "verify_ca", "verify_identity", "built_in_roots"]
            .map(|name| take_switch(query, name));
    let [mode, roots, certificate, key] = ["mode", "ca", "cert", "key"].map(|name| {
        let spellings = ["ssl-", "ssl_", "ssl"].map(|prefix| format!("{prefix}{name}"));
        let is_spelling = |given: &String| spellings.contains(&given.to_ascii_lowercase());
        let given = query.keys().find(|given| is_spelling(given))?.clone();
        query.remove(&given)
    });
    let mode = mode.map(|mode| mode.to_ascii_uppercase().replace('-', "_"));
    let required = required.or(ssl) == Some(true);
    let (verify, optional) = match mode.as_deref() {
        None if required && check_chain == Some(false) => (Verify::Nothing, false),
        None if required && check_name == Some(false) => (Verify::Chain, false),
        None if required => (Verify::ChainAndName, false),
        None | Some("VERIFY_CA") if roots.is_some() => (Verify::Chain, false),
        None | Some("PREFERRED") => (Verify::Nothing, true),
        Some("DISABLED") => return Ok((None, false)),
        Some("REQUIRED") => (Verify::Nothing, false),
        Some("VERIFY_CA") => return Err(invalid("ssl-mode=VERIFY_CA needs ssl-ca")),
        Some("VERIFY_IDENTITY") => (Verify::ChainAndName, false),
        Some(_) => {
            return Err(invalid(
                "ssl-mode must be DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY",
            ));
        }
    };
    let [roots, certificate, key] = [roots, certificate, key].map(|file| file.map(PathBuf::from));
    Ok((Some(Tls { verify, roots, certificate, key, allow_tls12: true }), optional))
}
