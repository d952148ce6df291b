//! The server of the `checkout` example, on PostgreSQL.

#[path = "../../examples/checkout/services.rs"]
mod services;
#[path = "../../examples/checkout/shop.rs"]
mod shop;

use actix_web_idempotency::connect::postgres as connect;
use diesel_async::AsyncPgConnection as Connection;

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    shop::serve().await
}
