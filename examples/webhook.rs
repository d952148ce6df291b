//! Handles each webhook event once, by the id in its body, with `Manager` and no middleware.
//!
//! `cargo run --example webhook` prints a `curl` command; run that twice. The records go to
//! `webhook.db`. The port is `PORT`, or 8080.

use std::{env, error::Error, time::Duration};

use actix_web::{App, HttpResponse, HttpServer, error::ErrorInternalServerError, post, rt, web};
use actix_web_idempotency::{DieselStore, IdempotencyKey, Job, Manager};
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
struct Event {
    id: String,
    #[serde(rename = "type")]
    kind: String,
}

/// The effect that must not repeat. It returns a receipt's number.
async fn send_receipt(event: &Event) -> u32 {
    println!("sending a receipt for {:?} ({:?})", event.id, event.kind);
    rand::random()
}

// A real endpoint checks the sender's signature first.
#[post("/webhook")]
async fn receive(
    manager: web::Data<Manager>,
    event: web::Json<Event>,
) -> actix_web::Result<HttpResponse> {
    // On its own task, the job outlives a sender that hangs up.
    let job = rt::spawn(async move {
        manager.run(Job::new(&event.id), async |_| send_receipt(&event).await).await
    });
    // A delivery that overlaps the first gets 409, so its sender tries again later. After a crash
    // in the job, deliveries get 409 `outcome_unknown` until an operator acts.
    let done = job.await.map_err(|_| ErrorInternalServerError("the event's handler failed"))??;
    Ok(HttpResponse::Ok().json(json!({ "receipt": done.value, "replayed": done.replayed })))
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let port = env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let store = DieselStore::connect("webhook.db").await?;
    store.migrate().await?;

    // Remember an event for longer than its sender redelivers it.
    let week = Duration::from_hours(7 * 24);
    let manager = web::Data::new(Manager::builder(store).namespace("webhook").ttl(week).build()?);
    let shutdown = manager.shutdown_signal();

    let server = HttpServer::new(move || App::new().app_data(manager.clone()).service(receive))
        .shutdown_signal(shutdown)
        .bind(("127.0.0.1", port))?;

    let event =
        json!({ "id": format!("evt_{}", IdempotencyKey::random()), "type": "invoice.paid" });
    println!("Run this twice. The second answer has `\"replayed\":true` and the same receipt.");
    println!(
        "curl -i http://{}/webhook -H 'Content-Type: application/json' -d '{event}'",
        server.addrs()[0],
    );
    Ok(server.run().await?)
}
