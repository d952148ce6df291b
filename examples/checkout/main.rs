//! Kills a checkout in the middle, twice, and shows that each order is still charged once.
//!
//! Run `cargo run --example checkout`. The code to copy is in `shop.rs`.

mod services;
mod shop;

use std::{env, error::Error, net::TcpListener, process::Command, time::Duration};

use actix_web::rt::time::sleep;
use actix_web_idempotency::{IdempotencyKey, connect::sqlite as connect};
use diesel_async::sync_connection_wrapper::SyncConnectionWrapper;

use self::services::Services;

type Connection = SyncConnectionWrapper<diesel::SqliteConnection>;

const PAUSE: Duration = Duration::from_millis(100);

/// This program as a server, until it is dropped.
struct Server(std::process::Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn Error>> {
    if env::args().any(|argument| argument == "serve") {
        return shop::serve().await;
    }
    let folder = tempfile::tempdir()?;
    let (ledger, port) =
        (folder.path().join("ledger"), TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
    let services = Services::at(&ledger);
    let start = async |crash_at: &str| {
        let mut command = Command::new(env::current_exe()?);
        command.arg("serve").env("DATABASE_URL", folder.path().join("shop.db"));
        command.env("LEDGER", &ledger).env("PORT", port.to_string()).env("CRASH_AT", crash_at);
        let mut server = Server(command.spawn()?);
        while std::net::TcpStream::connect(("127.0.0.1", port)).is_err()
            && server.0.try_wait()?.is_none()
        {
            sleep(PAUSE).await;
        }
        Ok::<_, std::io::Error>(server)
    };
    let post = |key: &IdempotencyKey| {
        let request = awc::Client::new().post(format!("http://127.0.0.1:{port}/checkout"));
        let request = request.insert_header(("X-Account", "acme")).insert_header(key.clone());
        request.send_json(&serde_json::json!({ "amount": 1999 }))
    };

    for (crash_at, comes_back, orders) in [("in-charge", true, 1), ("after-order", false, 2)] {
        let (key, doomed) = (IdempotencyKey::random(), start(crash_at).await?);
        let lost = post(&key).await.err().ok_or("the server did not crash")?;
        println!("\nThe server is killed at `{crash_at}`. Its caller sees: {lost}");
        drop(doomed);
        let _server = start("").await?;
        if comes_back {
            let mut response = post(&key).await?;
            while response.headers().contains_key("retry-after") {
                sleep(PAUSE).await;
                response = post(&key).await?;
            }
            let body = response.body().await?;
            println!(
                "The retry goes on from there: {} {}",
                response.status(),
                str::from_utf8(&body)?
            );
        } else {
            println!("This caller never comes back, so the background loop finishes the order.");
        }
        while services.done("receipt").len() < orders {
            sleep(PAUSE).await;
        }
        let [charges, receipts] = ["charge", "receipt"].map(|kind| services.done(kind).len());
        println!("Orders: {orders}. Charges: {charges}. Receipts: {receipts}.");
    }
    Ok(())
}
