//! A payments API in which a charge and its idempotency record commit together.
//!
//! `cargo run --example charges` prints a `curl` command; run that twice. The data goes to the
//! SQLite file `payments.db`, or to the one in `DATABASE_URL`. The port is `PORT`, or 8080.

use std::{env, error::Error, num::NonZeroU32};

use actix_web::{App, HttpResponse, HttpServer, ResponseError, web};
use actix_web_idempotency::{
    Abandoned, Claim, DieselStore, Fingerprint, Idempotency, IdempotencyKey, Principal, connect,
};
use diesel::{Insertable, SqliteConnection};
use diesel_async::{
    RunQueryDsl, SimpleAsyncConnection,
    pooled_connection::{AsyncDieselConnectionManager, ManagerConfig, deadpool},
    sync_connection_wrapper::SyncConnectionWrapper,
};
use serde::{Deserialize, Serialize};

// For PostgreSQL, use `AsyncPgConnection` here and `connect::postgres` below.
pub(crate) type Pool = deadpool::Pool<SyncConnectionWrapper<SqliteConnection>>;

mod schema {
    diesel::table!(charges { id -> Text, amount -> BigInt });
}

/// Its text goes to the caller, so it leaves the cause out.
#[derive(Debug, thiserror::Error)]
#[error("the database failed")]
enum ApiError {
    Pool(#[from] deadpool::PoolError),
    Query(#[from] diesel::result::Error),
}

impl ResponseError for ApiError {}

#[derive(Deserialize)]
struct NewCharge {
    amount: NonZeroU32,
}

#[derive(Insertable, Serialize)]
#[diesel(table_name = schema::charges)]
struct Charge {
    id: String,
    amount: i64,
}

async fn create_charge(
    claim: Claim,
    pool: web::Data<Pool>,
    new: web::Json<NewCharge>,
) -> Result<HttpResponse, ApiError> {
    let id = format!("ch_{:032x}", rand::random::<u128>());
    let charge = Charge { id, amount: new.amount.get().into() };

    let mut connection = pool.get().await?;
    let insert = claim.transaction(&mut connection, async |connection| {
        diesel::insert_into(schema::charges::table).values(&charge).execute(connection).await?;
        Ok(HttpResponse::Created().json(&charge))
    });
    insert.await
}

/// The routes, apart from the server so that a test can call them.
pub(crate) fn configure(app: &mut web::ServiceConfig, pool: &Pool, idempotency: &Idempotency) {
    let v1 = web::scope("/v1").route("/charges", web::post().to(create_charge));
    app.app_data(web::Data::new(pool.clone())).service(v1.wrap(idempotency.clone()));
}

/// The application's own pool, on the same database as the store.
pub(crate) async fn open_pool(url: &str) -> Result<Pool, Box<dyn Error>> {
    let mut config = ManagerConfig::default();
    config.custom_setup = Box::new(connect::sqlite);
    let manager = AsyncDieselConnectionManager::new_with_config(url, config);
    // SQLite has one writer, so more connections would only wait for its lock.
    let pool = Pool::builder(manager).max_size(1).build()?;
    // A real application does this in a migration.
    let create = "CREATE TABLE IF NOT EXISTS charges (id TEXT PRIMARY KEY, amount BIGINT NOT NULL)";
    pool.get().await?.batch_execute(create).await?;
    Ok(pool)
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).init();
    let url = env::var("DATABASE_URL").unwrap_or_else(|_| "payments.db".into());
    let port = env::var("PORT").unwrap_or_else(|_| "8080".into());

    let pool = open_pool(&url).await?;
    let store = DieselStore::connect(&url).await?;
    store.migrate().await?;

    // The header stands in for a login; `Principal::extractor` takes your own.
    let idempotency = Idempotency::builder(store, Principal::trusted_header("X-Account"))
        .require_key(true)
        .fingerprint(Fingerprint::json())
        // Every write is in the claim's transaction, so a rerun after a crash is safe.
        .on_abandoned(Abandoned::RunAgain)
        .build()?;
    let shutdown = idempotency.shutdown_signal();

    let app = move || App::new().configure(|app| configure(app, &pool, &idempotency));
    let server = HttpServer::new(app)
        .shutdown_signal(shutdown)
        .bind(format!("127.0.0.1:{port}"))
        .map_err(|error| format!("cannot listen on port {port}; set PORT: {error}"))?;

    println!("Run this twice. The second answer has `idempotent-replayed: true` and the same id.");
    println!(
        "curl -i http://{}/v1/charges -H 'X-Account: acme' -H 'Idempotency-Key: {}' \
         -H 'Content-Type: application/json' -d '{{\"amount\":1999}}'",
        server.addrs()[0],
        IdempotencyKey::random(),
    );
    Ok(server.run().await?)
}
