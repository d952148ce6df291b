//! libpq's parameters in the driver's terms. Each is honoured, harmless to drop, or refused.

use std::{path::PathBuf, time::Duration};

use rand::seq::SliceRandom;
use rustls::ClientConfig;
use tokio_postgres::{
    Config,
    config::{LoadBalanceHosts, SslMode, TargetSessionAttrs},
};

use super::{
    errors::invalid,
    libpq::{in_home, password_in},
    target::is_keyword,
    tls::{Tls, Verify},
    url::{Parameters, take_switch},
};
use crate::store::StoreError;

/// Where builds of libpq look for a socket when no host is named.
const DEFAULT_SOCKETS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// One configuration for each host, in the order to try them, and TLS if any may use it.
pub(super) fn read(
    mut parameters: Parameters,
) -> Result<(Vec<Config>, Option<ClientConfig>), StoreError> {
    let (mode, tls) = take_tls(&mut parameters)?;
    let send_name = take_switch(&mut parameters, "sslsni").unwrap_or(true);
    let password_file = parameters.remove("passfile").map(PathBuf::from).or(in_home(".pgpass"));
    let places = take_places(&mut parameters)?;
    let mut shared = shared_config(parameters)?;
    if places.len() > 1 {
        shared.target_session_attrs(TargetSessionAttrs::ReadWrite);
    }
    let user = shared.get_user().map(String::from).or_else(|| whoami::username().ok());
    let user = user.unwrap_or_default();

    let mut hosts = Vec::new();
    for Place { name, address, port } in places {
        let mut host = shared.clone();
        // Like libpq, use no TLS on a Unix socket.
        let is_socket = name.starts_with('/') && address.is_none();
        host.host(&name).port(port).ssl_mode(if is_socket { SslMode::Disable } else { mode });
        if let Some(address) = address {
            host.hostaddr(address.parse().map_err(|_| invalid("hostaddr is not an IP address"))?);
        }
        if let (None, Some(file)) = (shared.get_password(), &password_file) {
            let name = if DEFAULT_SOCKETS.contains(&&*name) { "localhost" } else { &name };
            let database = shared.get_dbname().unwrap_or(&user);
            if let Some(password) = password_in(file, [name, &port.to_string(), database, &user]) {
                host.password(password);
            }
        }
        hosts.push(host);
    }
    if shared.get_load_balance_hosts() == LoadBalanceHosts::Random {
        hosts.shuffle(&mut rand::rng());
    }
    if hosts.iter().all(|host| host.get_ssl_mode() == SslMode::Disable) {
        return Ok((hosts, None));
    }
    let mut tls = tls.config()?;
    (tls.alpn_protocols, tls.enable_sni) = (vec![b"postgresql".to_vec()], send_name);
    Ok((hosts, Some(tls)))
}

struct Place {
    name: String,
    address: Option<String>,
    port: u16,
}

fn take_places(parameters: &mut Parameters) -> Result<Vec<Place>, StoreError> {
    let lists =
        ["host", "hostaddr", "port"].map(|name| parameters.remove(name).unwrap_or_default());
    let [names, addresses, ports] = lists.each_ref().map(|list| Vec::from_iter(list.split(',')));
    let count = names.len().max(addresses.len());
    let fits = |list: &[&str]| list.len() == count || list == [""];
    if !fits(&names) || !fits(&addresses) || !(fits(&ports) || ports.len() == 1) {
        return Err(invalid("host, hostaddr and port list different numbers of hosts"));
    }
    let mut places = Vec::new();
    for index in 0..count {
        let [name, address, port] = [&names, &addresses, &ports]
            .map(|list| Some(list[index % list.len()].trim()).filter(|item| !item.is_empty()));
        let port = port.map_or(Ok(5432), str::parse);
        let port = port.map_err(|_| invalid("its port is not a number"))?;
        for name in name.or(address).map_or(DEFAULT_SOCKETS.into(), |name| vec![name]) {
            places.push(Place { name: name.into(), address: address.map(String::from), port });
        }
    }
    Ok(places)
}

fn shared_config(mut parameters: Parameters) -> Result<Config, StoreError> {
    if let Some(name) = parameters.remove("fallback_application_name") {
        parameters.entry("application_name".into()).or_insert(name);
    }
    // Older releases of the driver read this one as seconds.
    let user_timeout = parameters.remove("tcp_user_timeout").map(|ms| ms.parse()).transpose();
    let user_timeout = user_timeout.map_err(|_| invalid("tcp_user_timeout is not a number"))?;
    let mut text = String::new();
    for (name, value) in &parameters {
        let (name, value) = match (name.as_str(), value.as_str()) {
            ("keepalives_count", count) => ("keepalives_retries", count),
            ("target_session_attrs", "primary") => (&**name, "read-write"),
            passed @ (
                "user"
                | "password"
                | "dbname"
                | "options"
                | "application_name"
                | "connect_timeout"
                | "keepalives"
                | "keepalives_idle"
                | "keepalives_interval"
                | "keepalives_retries"
                | "channel_binding"
                | "sslnegotiation"
                | "load_balance_hosts"
                | "target_session_attrs",
                _,
            ) => passed,
            // Diesel sets UTF-8 itself, and the rest tune what is not in use.
            (
                "client_encoding"
                | "sslcompression"
                | "sslpassword"
                | "sslkeylogfile"
                | "krbsrvname"
                | "gsslib"
                | "gssdelegation"
                | "max_protocol_version",
                _,
            )
            | ("gssencmode", "disable" | "prefer")
            | ("min_protocol_version", "3.0")
            | ("replication", "false" | "off" | "no" | "0")
            | ("ssl_max_protocol_version", "TLSv1.3")
            | ("sslcertmode", "allow") => continue,
            (name, _) if is_keyword(name) => {
                return Err(invalid(format!("{name} is not supported as it is set")));
            }
            // It may be a piece of a password.
            _ => return Err(invalid("it has a parameter whose name libpq does not know")),
        };
        text += &format!("{name}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'"));
    }
    let mut config: Config = text.parse().map_err(invalid)?;
    if let Some(ms @ 1..) = user_timeout {
        config.tcp_user_timeout(Duration::from_millis(ms));
    }
    Ok(config)
}

fn take_tls(parameters: &mut Parameters) -> Result<(SslMode, Tls), StoreError> {
    let named_roots = parameters.remove("sslrootcert");
    let public_roots = named_roots.as_deref() == Some("system");
    let default = if public_roots { "require" } else { "prefer" };
    let roots = named_roots.map(PathBuf::from).or(in_home(".postgresql/root.crt"));
    let roots = roots.filter(|_| !public_roots);

    let (mode, verify) = match parameters.remove("sslmode").as_deref().unwrap_or(default) {
        "disable" => (SslMode::Disable, Verify::Nothing),
        // A failed check would only lead to clear text.
        "allow" | "prefer" => (SslMode::Prefer, Verify::Nothing),
        "require" | "verify-ca" if roots.is_some() => (SslMode::Require, Verify::Chain),
        "require" if !public_roots => (SslMode::Require, Verify::Nothing),
        "require" | "verify-full" => (SslMode::Require, Verify::ChainAndName),
        // With public roots alone, anyone's certificate would pass.
        "verify-ca" => return Err(invalid("sslmode=verify-ca needs a file in sslrootcert")),
        _ => {
            return Err(invalid(
                "sslmode must be disable, allow, prefer, require, verify-ca or verify-full",
            ));
        }
    };
    if verify != Verify::Nothing && in_home(".postgresql/root.crl").is_some() {
        return Err(invalid("~/.postgresql/root.crl is not supported"));
    }
    let allow_tls12 = match parameters.remove("ssl_min_protocol_version").as_deref() {
        None | Some("TLSv1" | "TLSv1.1" | "TLSv1.2") => true,
        Some("TLSv1.3") => false,
        Some(_) => return Err(invalid("ssl_min_protocol_version must be TLSv1.2 or TLSv1.3")),
    };
    let mut file = |name, default| parameters.remove(name).map(PathBuf::from).or(in_home(default));
    let certificate = file("sslcert", ".postgresql/postgresql.crt");
    let key = file("sslkey", ".postgresql/postgresql.key").filter(|_| certificate.is_some());
    Ok((mode, Tls { verify, roots, certificate, key, allow_tls12 }))
}
