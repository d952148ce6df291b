//! A server's URL, taken apart. The `url` crate cannot read libpq's lists of hosts.

use std::collections::BTreeMap;

use super::errors::invalid;
use crate::store::StoreError;

/// Settings by name. The parts of a URL have libpq's names: `user`, `password`, `host`, `port`
/// and `dbname`.
pub(super) type Parameters = BTreeMap<String, String>;

/// The parts before the `?` that are not empty, and the query. All are decoded.
pub(super) fn parse(url: &str) -> Result<(Parameters, Parameters), StoreError> {
    let url = url.split_once("://").map_or(url, |(_, rest)| rest);
    let (login, rest) = split_login(url);
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (hosts, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = hosts.split(',').map(split_port).unzip();
    let pairs = query.split('&').filter(|pair| !pair.is_empty());
    let lacks_a_value = pairs.clone().any(|pair| !pair.contains('='));
    let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));

    // Going on would put a piece of the password in an error, or send it as a name.
    let stray_at = database.contains('@') || pairs.clone().any(|(name, _)| name.contains('@'));
    if stray_at || ports.iter().any(|port| !port.is_empty() && port.parse::<u16>().is_err()) {
        return Err(invalid(
            "its port is not a number, or its password holds a / or ? (write %2F and %3F)",
        ));
    } else if lacks_a_value {
        return Err(invalid("write each parameter after the ? as name=value"));
    }
    let (host, port) = (hosts.join(","), ports.join(","));
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &host),
        ("port", &port),
        ("dbname", database),
    ];
    let parts = parts.into_iter().filter(|(_, value)| !value.is_empty());
    Ok((parts.map(decode).collect(), pairs.map(decode).collect()))
}

/// A password may hold a bare `?`, as in libpq, or a bare `@`.
fn split_login(url: &str) -> (&str, &str) {
    let authority = url.split('/').next().unwrap_or(url);
    let Some(first_at) = authority.find('@') else { return ("", url) };
    let end = authority[first_at..].find('?').map_or(authority.len(), |query| first_at + query);
    let last_at = authority[..end].rfind('@').unwrap_or(first_at);
    (&url[..last_at], &url[last_at + 1..])
}

fn split_port(host: &str) -> (&str, &str) {
    let (name, port) = host.rsplit_once(':').filter(|_| !host.ends_with(']')).unwrap_or((host, ""));
    (name.trim_matches(['[', ']']), port)
}

fn decode((name, value): (&str, &str)) -> (String, String) {
    let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into();
    (decode(name), decode(value))
}

/// Removes a switch, and says whether it was on.
pub(super) fn take_switch(parameters: &mut Parameters, name: &str) -> Option<bool> {
    parameters.remove(name).map(|value| !["false", "0"].contains(&&*value))
}

/// An environment variable that is set and not empty.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
