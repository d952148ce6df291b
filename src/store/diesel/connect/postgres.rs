//! Connecting to the PostgreSQL database that libpq would reach.

use std::{collections::BTreeSet, time::Duration};

use diesel::{dsl::sql, sql_types::Text};
use diesel_async::{AsyncPgConnection, RunQueryDsl};
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio_postgres::{
    Client, Config, Connection, Error, NoTls, Socket, config::SslMode, error::SqlState,
    tls::MakeTlsConnect,
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{
    errors::{invalid, unreachable},
    libpq, postgres_config,
    target::is_keyword_form,
    url::Parameters,
};
use crate::{
    runtime,
    store::{StoreError, within},
};

/// How long a host has to itself before the next is tried as well. Waiting out a silent one
/// could take longer than any caller waits.
const HEAD_START: Duration = Duration::from_millis(250);
/// The parameters that decide which table a name refers to.
const TARGET: [&str; 6] = ["host", "hostaddr", "port", "dbname", "user", "options"];

type Settings<'a> = &'a [(&'a str, &'a str)];

pub(super) async fn open(url: &str) -> Result<AsyncPgConnection, StoreError> {
    connect(libpq::complete(libpq::parse(url)?)?, &[]).await
}

pub(super) async fn open_for_store(
    url: &str,
    settings: Settings<'_>,
) -> Result<AsyncPgConnection, StoreError> {
    let given = libpq::parse(url)?;
    let mut parameters = libpq::complete(given.clone())?;
    parameters.entry("fallback_application_name".into()).or_insert("idempotency".into());
    // Version 0.1 went by the URL alone, and refused the keyword and service forms. If its records
    // are where that leads, and the environment leads elsewhere, every key would run again.
    static HARMLESS: Mutex<BTreeSet<[String; 2]>> = Mutex::new(BTreeSet::new());
    let mut alone = given;
    alone.retain(|_, value| !value.is_empty());
    let places = [describe(&alone), describe(&parameters)];
    let is_new_form = is_keyword_form(url) || alone.contains_key("service");
    if is_new_form || places[0] == places[1] || HARMLESS.lock().contains(&places) {
        return connect(parameters, settings).await;
    }
    let tls = parameters.iter().filter(|(name, _)| name.starts_with("ssl"));
    alone.extend(tls.map(|(name, value)| (name.clone(), value.clone())));
    let before = former_table(alone).await;
    let mut connection = connect(parameters, settings).await?;
    let finding = match before {
        Err(error) => format!("which may hold idempotency_records and cannot be asked ({error})"),
        Ok(table) if table.is_empty() || table == records_table(&mut connection).await? => {
            HARMLESS.lock().insert(places);
            return Ok(connection);
        }
        Ok(_) => "which holds idempotency_records".into(),
    };
    let [alone, completed] = places;
    Err(invalid(format!(
        "the URL alone leads to [{alone}], {finding}, but the PG* variables lead to \
         [{completed}]; write the one that you mean into the URL"
    )))
}

/// The table that the URL alone leads to. If it leads nowhere, 0.1 could not have started on it.
async fn former_table(alone: Parameters) -> Result<String, StoreError> {
    let look = async {
        match connect(alone, &[]).await {
            Ok(mut connection) => records_table(&mut connection).await,
            Err(error) if is_busy(&error) => Err(error),
            Err(_) => Ok(String::new()),
        }
    };
    within(Duration::from_secs(2), look).await
}

/// Whether the server is there, but full, starting or stopping.
fn is_busy(error: &StoreError) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<Error>());
    let state = cause.and_then(Error::code).map_or("", SqlState::code);
    state.starts_with("53") || state.starts_with("57")
}

fn describe(parameters: &Parameters) -> String {
    let given = |name: &&str| Some(format!("{name}={}", parameters.get(*name)?));
    TARGET.iter().filter_map(given).collect::<Vec<_>>().join(" ")
}

/// The same text by every route to one table, or none if the table is missing.
async fn records_table(connection: &mut AsyncPgConnection) -> Result<String, StoreError> {
    let identity = "COALESCE(extract(epoch FROM pg_postmaster_start_time()) || ' ' \
        || current_database() || ' ' || to_regclass('idempotency_records')::oid, '')";
    diesel::select(sql::<Text>(identity)).get_result(connection).await.map_err(unreachable)
}

async fn connect(
    parameters: Parameters,
    settings: Settings<'_>,
) -> Result<AsyncPgConnection, StoreError> {
    match postgres_config::read(parameters)? {
        (hosts, Some(tls)) => race(hosts, MakeRustlsConnect::new(tls), settings).await,
        (hosts, None) => race(hosts, NoTls, settings).await,
    }
}

async fn race<T: MakeTlsConnect<Socket, Stream: Send + 'static> + Clone>(
    hosts: Vec<Config>,
    tls: T,
    settings: Settings<'_>,
) -> Result<AsyncPgConnection, StoreError> {
    let mut hosts = hosts.into_iter();
    let (mut tries, mut failures) = (FuturesUnordered::new(), Vec::new());
    let (client, driver) = loop {
        tries.extend(hosts.next().map(|host| tuned_handshake(host, tls.clone(), settings)));
        let limit = if hosts.len() > 0 { HEAD_START } else { Duration::MAX };
        match runtime::timeout(limit, tries.next()).await {
            Some(Some(Ok(connected))) => break connected,
            Some(Some(Err(error))) => failures.push(unreachable(error)),
            Some(None) if failures.len() == 1 => return Err(failures.remove(0)),
            Some(None) => {
                let failures: Vec<_> = failures.iter().map(StoreError::to_string).collect();
                return Err(unreachable(failures.join("; ")));
            }
            None => {}
        }
    };
    AsyncPgConnection::try_from_client_and_connection(client, driver).await.map_err(unreachable)
}

/// A server takes our settings for the whole session. A pooler refuses or drops them.
async fn tuned_handshake<T: MakeTlsConnect<Socket> + Clone>(
    host: Config,
    tls: T,
    settings: Settings<'_>,
) -> Result<(Client, Connection<Socket, T::Stream>), Error> {
    if settings.is_empty() {
        return handshake(host, tls).await;
    }
    let ours: String = settings.iter().map(|(name, value)| format!(" -c {name}={value}")).collect();
    let mut tuned = host.clone();
    tuned.options(host.get_options().unwrap_or_default().to_owned() + &ours);
    match handshake(tuned, tls.clone()).await {
        // Class 28 is a refused login, which would be refused again.
        Err(error) if error.code().is_some_and(|code| !code.code().starts_with("28")) => {
            handshake(host, tls).await
        }
        connected => connected,
    }
}

async fn handshake<T: MakeTlsConnect<Socket> + Clone>(
    mut host: Config,
    tls: T,
) -> Result<(Client, Connection<Socket, T::Stream>), Error> {
    let connected = host.connect(tls.clone()).await;
    if host.get_ssl_mode() == SslMode::Prefer && connected.as_ref().is_err_and(failed_over_tls) {
        return host.ssl_mode(SslMode::Disable).connect(tls).await.or_else(|clear| {
            match clear.code() {
                // The refusal of a connection in clear would hide why TLS failed.
                Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) | None => connected,
                Some(_) => Err(clear),
            }
        });
    }
    connected
}

/// Whether the handshake failed, or `pg_hba.conf` may want no TLS.
fn failed_over_tls(error: &Error) -> bool {
    error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
        || error.to_string().contains("TLS handshake")
}
