//! A test fixture: an application on the crate's public API whose handler is steered by request
//! headers. It holds no idempotency logic of its own.
//!
//! It reads `DATABASE_URL`, `LAB_PORT`, `LAB_RUNS` (a file that gets a line for each run of the
//! handler), and optionally `LAB_TTL_MS`, `LAB_LEASE_MS`, `LAB_IDLE_MS`, `LAB_RERUN` and
//! `LAB_SCHEMA`. The principal is `X-User`.

mod effects;
mod handler;
mod steps;

use std::{env, error::Error, fs::OpenOptions, time::Duration};

use actix_web::{App, HttpResponse, HttpServer, web};
use actix_web_idempotency::{Abandoned, DieselStore, Idempotency, Principal};

fn millis(variable: &str) -> Result<Option<Duration>, Box<dyn Error>> {
    let value = env::var(variable).ok().map(|value| value.parse());
    Ok(value.transpose()?.map(Duration::from_millis))
}

async fn ready(store: web::Data<DieselStore>) -> HttpResponse {
    match store.check().await {
        Ok(()) => HttpResponse::Ok().finish(),
        Err(_) => HttpResponse::ServiceUnavailable().finish(),
    }
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(std::io::stderr)
        .init();
    let url = env::var("DATABASE_URL")?;
    let store = match env::var("LAB_SCHEMA") {
        Ok(schema) => DieselStore::builder().schema(schema).connect(&url).await?,
        Err(_) => DieselStore::connect(&url).await?,
    };
    store.migrate().await?;
    let effects = web::Data::new(effects::Effects::connect(&url, 4, true).await?);
    let bench =
        web::Data::new(handler::BenchPool(effects::Effects::connect(&url, 16, false).await?));
    let runs =
        env::var_os("LAB_RUNS").map(|path| OpenOptions::new().create(true).append(true).open(path));
    let runs = web::Data::new(handler::Runs(runs.transpose()?));

    let (ttl, lease) = (millis("LAB_TTL_MS")?, millis("LAB_LEASE_MS")?);
    let idle_timeout = millis("LAB_IDLE_MS")?;
    let allows_reruns = env::var("LAB_RERUN").is_ok_and(|value| value == "1");
    let builder = || {
        let mut builder = Idempotency::builder(store.clone(), Principal::trusted_header("X-User"));
        if let Some(ttl) = ttl {
            builder = builder.ttl(ttl);
        }
        if let Some(lease) = lease {
            builder = builder.lease(lease);
        }
        if let Some(timeout) = idle_timeout {
            builder = builder.idle_timeout(timeout);
        }
        if allows_reruns {
            builder = builder.on_abandoned(Abandoned::RunAgain);
        }
        builder
    };
    let plain = builder().build()?;
    let strict = builder().require_key(true).on_abandoned(Abandoned::Refuse).build()?;
    let waiting = builder().wait_for_original(Duration::from_secs(5)).build()?;
    let shutdown = plain.shutdown_signal();

    HttpServer::new(move || {
        let scope = |path, idempotency: &Idempotency, handler| {
            web::scope(path).wrap(idempotency.clone()).default_service(handler)
        };
        App::new()
            .app_data(effects.clone())
            .app_data(runs.clone())
            .app_data(bench.clone())
            .app_data(web::Data::new(store.clone()))
            .route("/bench", web::post().to(handler::bench).wrap(plain.clone()))
            .route("/bare", web::post().to(handler::bench))
            .route("/bench/tx", web::post().to(handler::bench_tx).wrap(plain.clone()))
            .route("/bare/tx", web::post().to(handler::bare_tx))
            .route("/ready", web::get().to(ready))
            .route("/health", web::get().to(HttpResponse::Ok))
            .service(scope("/lab", &plain, web::to(handler::steered)))
            .service(scope("/strict", &strict, web::to(handler::steered)))
            .service(scope("/wait", &waiting, web::to(handler::steered)))
            .service(scope("/tx", &plain, web::to(handler::in_transaction)))
            .service(scope("/own", &plain, web::to(handler::in_own_transaction)))
            .service(scope("/steps", &plain, web::to(steps::run_steps)))
    })
    .workers(2)
    .shutdown_signal(shutdown)
    .bind(("127.0.0.1", env::var("LAB_PORT")?.parse()?))?
    .run()
    .await?;
    Ok(())
}
