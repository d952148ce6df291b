//! Sending a key, and only to the origin that it is for.

use http::{Extensions, HeaderName, HeaderValue};
use reqwest::{Request, Response, redirect::Policy};
use reqwest_middleware::{Error, Middleware, Next};

use crate::{
    IdempotencyKey,
    key::{FALLBACK_KEY_HEADER, KEY_HEADER},
};

tokio::task_local! {
    /// Whether the request being sent has a key. A redirect policy is not shown the request.
    static IS_KEYED: bool;
}

/// Follows up to ten redirects within one origin, and returns any other as the response.
///
/// A request with a key follows only a 307 or a 308 to a new URL. Any other status would turn it
/// into a GET, whose response, such as a login page, says nothing about the operation.
///
/// reqwest's default policy takes every header but its own few to the other origin, and a layer
/// cannot change that. [`RetryLayer::client`](super::RetryLayer::client) sets this one; set it on
/// a client that you build yourself.
pub fn same_origin_redirects() -> Policy {
    Policy::custom(|attempt| {
        let is_same_origin =
            attempt.previous().first().is_some_and(|url| url.origin() == attempt.url().origin());
        let keeps_method = matches!(attempt.status().as_u16(), 307 | 308);
        // Each round of a loop could run the handler again.
        let is_loop = attempt.previous().contains(attempt.url());
        let is_keyed = IS_KEYED.try_get().unwrap_or(false);
        if is_same_origin && (!is_keyed || keeps_method && !is_loop) {
            Policy::default().redirect(attempt)
        } else {
            attempt.stop()
        }
    })
}

/// Lets [`same_origin_redirects`] know whether the request that `send` sends has a key.
pub(super) async fn scope_redirects<T>(is_keyed: bool, send: impl Future<Output = T>) -> T {
    IS_KEYED.scope(is_keyed, send).await
}

/// Sends the [`IdempotencyKey`] in a request's extensions as its header.
///
/// It never invents a key, since only the caller knows where an operation begins, and it never
/// touches the body. Give its client [`same_origin_redirects`].
#[derive(Debug, Clone)]
pub struct KeyLayer {
    pub(super) header: HeaderName,
}

impl Default for KeyLayer {
    fn default() -> Self {
        Self { header: HeaderName::from_static(KEY_HEADER) }
    }
}

impl KeyLayer {
    /// A layer for `Idempotency-Key`.
    pub fn new() -> Self {
        Self::default()
    }

    /// The header that carries the key.
    #[must_use]
    pub fn header_name(self, header: HeaderName) -> Self {
        Self { header }
    }

    pub(super) fn apply(
        &self,
        request: &mut Request,
        extensions: &mut Extensions,
    ) -> Result<(), Error> {
        if let Some(key) = extensions.get::<IdempotencyKey>() {
            let value = key.header_value().map_err(Error::middleware)?;
            let mut value = HeaderValue::from_bytes(value.as_bytes()).map_err(Error::middleware)?;
            value.set_sensitive(true);
            request.headers_mut().insert(&self.header, value);
        }
        Ok(())
    }

    /// Sends the request, and reports a client that let its key go to another origin.
    pub(super) async fn run(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        let is_keyed = request.headers().contains_key(&self.header)
            || self.header == KEY_HEADER && request.headers().contains_key(FALLBACK_KEY_HEADER);
        let origin = is_keyed.then(|| request.url().origin());
        let response = scope_redirects(is_keyed, next.run(request, extensions)).await?;
        if origin.is_some_and(|origin| origin != response.url().origin()) {
            tracing::error!(
                host = response.url().host_str(),
                "an idempotency key went to another origin; build the client with \
                 `RetryLayer::client`, or give it `same_origin_redirects()`"
            );
        }
        Ok(response)
    }
}

#[async_trait::async_trait]
impl Middleware for KeyLayer {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        self.apply(&mut request, extensions)?;
        self.run(request, extensions, next).await
    }
}
