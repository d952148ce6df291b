//! A checkout that writes an order, charges a card and sends a receipt, each once.
//!
//! The handler's one step writes the order. The rest is a job, keyed by the order's id, so that a
//! background loop can finish the order of a caller who never comes back.

use std::{env, error::Error, time::Duration};

use actix_web::{App, HttpResponse, HttpServer, ResponseError, http::StatusCode, web};
use actix_web_idempotency::{
    self as idempotency, Abandoned, Claim, DieselStore, Idempotency, Job, Manager, Principal,
};
use diesel::{ExpressionMethods, Insertable, QueryDsl, Queryable};
use diesel_async::{
    RunQueryDsl, SimpleAsyncConnection,
    pooled_connection::{AsyncDieselConnectionManager, ManagerConfig, deadpool},
};
use serde::{Deserialize, Serialize};

use super::{
    Connection, connect,
    services::{Refused, Services, crash_if_asked},
};

/// Short, so that the demonstration need not wait long after a crash. Keep the default.
const LEASE: Duration = Duration::from_secs(1);

diesel::table!(orders { id -> Text, amount -> BigInt, charge -> Nullable<Text> });

#[derive(Deserialize)]
struct Cart {
    amount: u32,
}

#[derive(Insertable, Queryable, Serialize, Deserialize)]
struct Order {
    id: String,
    amount: i64,
    /// `None` until it is paid.
    charge: Option<String>,
}

pub(crate) struct Shop {
    pool: deadpool::Pool<Connection>,
    idempotency: Idempotency,
    jobs: Manager,
    pub(crate) services: Services,
}

async fn checkout(
    claim: Claim,
    shop: web::Data<Shop>,
    cart: web::Json<Cart>,
) -> Result<HttpResponse, ShopError> {
    // A retry gets this order back, with the same id, and inserts no other.
    let order = claim
        .step_transaction("order", &mut shop.pool.get().await?, async |connection| {
            let id = format!("or_{:032x}", rand::random::<u128>());
            let order = Order { id, amount: cart.amount.into(), charge: None };
            diesel::insert_into(orders::table).values(&order).execute(connection).await?;
            crash_if_asked("in-order");
            Ok::<_, ShopError>(order)
        })
        .await?;
    crash_if_asked("after-order");
    let charge = fulfil(&shop, &order).await?;
    Ok(HttpResponse::Created().json(Order { charge: Some(charge), ..order }))
}

/// Returns the id of the order's charge.
async fn fulfil(shop: &Shop, order: &Order) -> Result<String, ShopError> {
    let job = shop.jobs.try_run(Job::new(&order.id), async |job| {
        let charge = async |key| {
            Ok::<_, ShopError>(shop.services.charge(key, &order.id, order.amount).await?)
        };
        let charge = job.step_with_key("charge", charge).await?;
        crash_if_asked("after-charge");

        let mail = async || Ok::<_, ShopError>(shop.services.send_receipt(&order.id).await?);
        job.step_once("receipt", mail).await?;
        crash_if_asked("after-receipt");

        job.transaction(&mut shop.pool.get().await?, async |connection| {
            let paid =
                diesel::update(orders::table.find(&order.id)).set(orders::charge.eq(&charge));
            paid.execute(connection).await?;
            Ok::<_, ShopError>(charge.clone())
        })
        .await
    });
    Ok(job.await??.value)
}

/// Every replica may run this, since one attempt at a time holds each job.
async fn finish_pending_orders(shop: &Shop) -> Result<(), ShopError> {
    let pending = orders::table.filter(orders::charge.is_null());
    let pending: Vec<Order> = pending.load(&mut shop.pool.get().await?).await?;
    for order in pending {
        match fulfil(shop, &order).await {
            Ok(_) | Err(ShopError::Idempotency(idempotency::Error::InFlight)) => {}
            Err(error) => tracing::warn!(order.id, %error, "an order is still pending"),
        }
    }
    Ok(())
}

impl Shop {
    pub(crate) async fn open(
        url: &str,
        services: Services,
    ) -> Result<web::Data<Self>, Box<dyn Error>> {
        let store = DieselStore::connect(url).await?;
        store.migrate().await?;
        let mut config = ManagerConfig::default();
        config.custom_setup = Box::new(connect);
        let pool =
            deadpool::Pool::builder(AsyncDieselConnectionManager::new_with_config(url, config))
                .build()?;
        let create = "CREATE TABLE IF NOT EXISTS orders (
            id VARCHAR(40) NOT NULL PRIMARY KEY, amount BIGINT NOT NULL, charge VARCHAR(40))";
        pool.get().await?.batch_execute(create).await?;

        // Every effect is in a step, so a job may run again and callers may retry after any failure.
        let jobs = Manager::builder(store.clone()).namespace("fulfil");
        let jobs = jobs.on_abandoned(Abandoned::RunAgain).lease(LEASE).build()?;
        let idempotency = Idempotency::builder(store, Principal::trusted_header("X-Account"));
        let idempotency =
            idempotency.require_key(true).retry_failures(true).lease(LEASE).build()?;
        Ok(web::Data::new(Self { pool, idempotency, jobs, services }))
    }
}

pub(crate) fn configure(app: &mut web::ServiceConfig, shop: &web::Data<Shop>) {
    let route = web::post().to(checkout).wrap(shop.idempotency.clone());
    app.app_data(shop.clone()).route("/checkout", route);
}

/// Serves the database in `DATABASE_URL` on the port `PORT`.
pub(crate) async fn serve() -> Result<(), Box<dyn Error>> {
    let shop = Shop::open(&env::var("DATABASE_URL")?, Services::at(env::var("LEDGER")?)).await?;
    let (shutdown, background) = (shop.idempotency.shutdown_signal(), shop.clone());
    actix_web::rt::spawn(async move {
        loop {
            actix_web::rt::time::sleep(LEASE * 2).await;
            if let Err(error) = finish_pending_orders(&background).await {
                tracing::warn!(%error, "cannot list the pending orders");
            }
        }
    });
    let server = HttpServer::new(move || App::new().configure(|app| configure(app, &shop)));
    let server =
        server.shutdown_signal(shutdown).bind(("127.0.0.1", env::var("PORT")?.parse()?))?;
    Ok(server.run().await?)
}

#[derive(Debug, thiserror::Error)]
enum ShopError {
    #[error(transparent)]
    Idempotency(#[from] idempotency::Error),
    #[error(transparent)]
    Service(#[from] Refused),
    #[error("the database is unavailable")]
    Pool(#[from] deadpool::PoolError),
    #[error("the database failed")]
    Query(#[from] diesel::result::Error),
}

impl ResponseError for ShopError {
    fn error_response(&self) -> HttpResponse {
        match self {
            Self::Idempotency(error) => error.error_response(),
            Self::Service(_) => HttpResponse::BadGateway().body(self.to_string()),
            _ => HttpResponse::build(StatusCode::SERVICE_UNAVAILABLE).body(self.to_string()),
        }
    }
}
