//! Sends one charge twice through the reqwest layers, and gets the same answer both times.
//!
//! Start `cargo run --example charges`, then `cargo run --example client --features reqwest`.
//! Both use the port `PORT`, or 8080.

use std::{env, error::Error, process::ExitCode, time::Duration};

use actix_web_idempotency::{
    IdempotencyKey,
    client::{GaveUp, ResponseExt, RetryLayer},
};

async fn charge_twice() -> Result<(), Box<dyn Error>> {
    let port = env::var("PORT").unwrap_or_else(|_| "8080".into());
    let url = format!("http://127.0.0.1:{port}/v1/charges");

    // The timeout bounds one attempt, and the deadline all of them.
    let http = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(2));
    let client = RetryLayer::new().deadline(Duration::from_secs(5)).client(http)?;

    // The key names the operation, so it is made once, outside whatever repeats.
    let key = IdempotencyKey::random();
    for turn in ["first", "second"] {
        let request = client
            .post(&url)
            .header("X-Account", "acme")
            .header("Content-Type", "application/json")
            .body(r#"{"amount":1999}"#)
            .with_extension(key.clone());
        let response = request.send().await.map_err(|error| match GaveUp::within(&error) {
            // A real client saves `gave_up.key`, and sends the charge again later under it.
            Some(gave_up) => format!("{gave_up}; is the charges example on port {port}?"),
            None => error.to_string(),
        })?;
        let response = response.error_for_status()?;
        let origin = if response.is_replay() { "a replay" } else { "newly made" };
        println!("{turn}: {}, {origin}: {}", response.status(), response.text().await?);
    }
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    let charged = charge_twice().await.inspect_err(|error| eprintln!("error: {error}"));
    charged.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
