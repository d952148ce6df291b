//! Load over real HTTP, on database servers that it starts itself with default settings.
//!
//! `cargo bench --bench load` runs the usual cases; name others after `--`. `BENCH_SECONDS` and
//! `BENCH_ROUNDS` set the length and number of each side's turns, and `BENCH_POSTGRES` gives the
//! server options, such as `-c shared_buffers=4GB`.

mod app;
mod compare;
mod endurance;
#[path = "../../tests/support/proxy.rs"]
#[expect(dead_code)]
mod proxy;
mod rates;
#[path = "../../tests/support/server.rs"]
#[expect(dead_code)]
mod server;
mod textbook;
#[cfg(feature = "mysql")]
mod textbook_mysql;
mod traffic;

use futures_util::{FutureExt, future::LocalBoxFuture};

const USUAL: [&str; 5] = ["postgres", "transaction", "distant", "sqlite", "overhead"];

const ROWS: &str = "SELECT count(*) FROM idempotency_records";
const BYTES: &str = "SELECT pg_total_relation_size('idempotency_records')";

/// As many as the default `max_wal_size` holds.
const LOG_FILES: usize = 64;

struct Postgres {
    client: tokio_postgres::Client,
    server: server::Server,
}

impl Postgres {
    async fn start() -> Self {
        let options = std::env::var("BENCH_POSTGRES").unwrap_or_default();
        let server = server::Server::start_with("postgres", |_| vec![options]);
        let (client, connection) =
            tokio_postgres::connect(&server.url, tokio_postgres::NoTls).await.unwrap();
        tokio::spawn(connection);
        let database = Self { client, server };
        database.run(textbook::POSTGRES_TABLE).await;
        database.run("CREATE TABLE effects (id bigserial PRIMARY KEY, amount integer)").await;
        // A server in use recycles its log files. A new one stalls every commit to make each.
        for _ in 0..LOG_FILES {
            database.run("INSERT INTO effects DEFAULT VALUES; SELECT pg_switch_wal()").await;
        }
        database.run("CHECKPOINT").await;
        database
    }

    fn url(&self) -> &str {
        &self.server.url
    }

    async fn run(&self, sql: &str) {
        self.client.batch_execute(sql).await.unwrap();
    }

    async fn bytes_per_row(&self) -> i64 {
        self.number(BYTES).await / self.number(ROWS).await
    }

    async fn number(&self, sql: &str) -> i64 {
        self.client.query_one(sql, &[]).await.unwrap().get(0)
    }
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut names: Vec<_> = std::env::args().skip(1).filter(|name| name != "--bench").collect();
    match &names[..] {
        [serve, url, port] if serve == "serve" => {
            return app::serve(url.clone(), port.parse()?).await;
        }
        [] => names.extend(USUAL.map(String::from)),
        _ => {}
    }
    let (_, most_files) =
        nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE)?;
    nix::sys::resource::setrlimit(
        nix::sys::resource::Resource::RLIMIT_NOFILE,
        most_files,
        most_files,
    )?;

    macro_rules! cases {
        ($($module:ident::$name:ident),+) => { [$((stringify!($name), (|| $module::$name().boxed_local()) as fn() -> LocalBoxFuture<'static, ()>)),+] };
    }
    let cases = cases![
        rates::postgres,
        rates::transaction,
        rates::steps,
        rates::distant,
        rates::sqlite,
        rates::overhead,
        rates::mysql,
        rates::sizes,
        rates::uploads,
        endurance::sweep,
        endurance::settle,
        endurance::overload,
        endurance::slow,
        endurance::growth,
        endurance::soak
    ];
    for name in names {
        let known = || format!("the cases are {}", cases.map(|(name, _)| name).join(", "));
        let (_, case) = cases.iter().find(|(known, _)| *known == name).ok_or_else(known)?;
        // Returning drops the case, which stops its servers.
        tokio::select! {
            () = case() => {}
            _ = tokio::signal::ctrl_c() => return Err("interrupted".into()),
        }
    }
    Ok(())
}
