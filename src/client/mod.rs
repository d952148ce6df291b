//! The caller's half, as layers for reqwest-middleware.
//!
//! ```no_run
//! use actix_web_idempotency::{
//!     IdempotencyKey,
//!     client::{ResponseExt, RetryLayer},
//! };
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = RetryLayer::new().client(reqwest::Client::builder())?;
//!
//! // One key for each operation. Save it with the operation if your process may restart.
//! let key = IdempotencyKey::random();
//! let request = client.post("http://127.0.0.1:8080/v1/charges").body("…");
//! let response = request.with_extension(key).send().await?;
//! println!("{}, replayed: {}", response.status(), response.is_replay());
//! # Ok(()) }
//! ```
//!
//! reqwest-middleware passes extensions on only through `send()`, not `build()` and `execute()`.

mod buffer;
mod keys;
mod retry;

use reqwest::Response;

pub use self::{
    keys::{KeyLayer, same_origin_redirects},
    retry::{GaveUp, RetryLayer},
};
use crate::key::{BODY_OMITTED_HEADER, RECORDED_HEADER, REPLAYED_HEADER};

/// What a response says about its request's key.
pub trait ResponseExt {
    /// Whether this is the stored answer to an earlier attempt.
    fn is_replay(&self) -> bool;

    /// Whether this is a replay whose body was not kept.
    fn is_body_omitted(&self) -> bool;

    /// Whether this is the operation's own result: a success, or an answer that the server has
    /// recorded. After a [`GaveUp`], keep the key until a response is final.
    fn is_final(&self) -> bool;
}

impl ResponseExt for Response {
    fn is_replay(&self) -> bool {
        self.headers().get(REPLAYED_HEADER).is_some_and(|value| value == "true")
    }

    fn is_body_omitted(&self) -> bool {
        self.headers().get(BODY_OMITTED_HEADER).is_some_and(|value| value == "true")
    }

    fn is_final(&self) -> bool {
        self.status().is_success()
            || self.is_replay()
            || self.headers().contains_key(RECORDED_HEADER)
    }
}
