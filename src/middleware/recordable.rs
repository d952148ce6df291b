//! Deciding which responses a retry gets back.

use actix_web::{
    body::BodySize,
    dev::{RequestHead, ResponseHead},
};

use super::response_class::classify_response;
use crate::engine::ending::ResponseClass;

/// Decides what becomes of a response. Closures over [`Exchange`] implement it.
///
/// ```
/// use actix_web_idempotency::{Exchange, RecordStatuses, Recordable, Recording};
///
/// let policy = |exchange: &Exchange<'_>| match RecordStatuses::Final.decide(exchange) {
///     Recording::Record if exchange.request.uri.path() == "/tokens" => Recording::WithoutBody,
///     usual => usual,
/// };
/// # fn check(_: impl Recordable) {} check(policy);
/// ```
pub trait Recordable: Send + Sync + 'static {
    /// Called before the response goes out, and inside the claim's transaction.
    fn decide(&self, exchange: &Exchange<'_>) -> Recording;
}

impl<F: Fn(&Exchange<'_>) -> Recording + Send + Sync + 'static> Recordable for F {
    fn decide(&self, exchange: &Exchange<'_>) -> Recording {
        self(exchange)
    }
}

/// What a [`Recordable`] sees.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Exchange<'a> {
    /// The request's method, URI and headers.
    pub request: &'a RequestHead,
    /// The response's status and headers.
    pub response: &'a ResponseHead,
    /// The size of the response's body, if known.
    pub body_size: BodySize,
    /// The error that the response was made from.
    pub error: Option<&'a actix_web::Error>,
}

/// What becomes of a response.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recording {
    /// Retries get it back.
    Record,
    /// Retries get its status and `Idempotency-Body-Omitted: true`. For secrets shown once.
    WithoutBody,
    /// It is not recorded, and a retry runs the handler again.
    Release,
}

/// Policies that go by the status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum RecordStatuses {
    /// Everything below 500, with three exceptions:
    ///
    /// - What asks for the same request again: 405, 408, 421, 425, 429, a 4xx with `Retry-After`,
    ///   and a 307 or 308 to the request's own path and query, on another host or with
    ///   `Retry-After`.
    /// - What turns on a header that is outside the fingerprint, and that the caller may correct:
    ///   401, 403, 406, 407, 411, 412, 415, 416, 417, 426, 428 and 431.
    /// - A 404 with no body, which is actix's answer to an unknown route in a rolling deploy.
    #[default]
    Final,
    /// Everything below 500.
    Below500,
    /// Only 2xx and 3xx, except a 307 or 308 that asks for the same request again.
    Success,
    /// Everything.
    All,
}

impl Recordable for RecordStatuses {
    fn decide(&self, exchange: &Exchange<'_>) -> Recording {
        let status = exchange.response.status.as_u16();
        let class = classify_response(exchange.request, exchange.response);
        let recorded = match (self, status) {
            (Self::Final, 401 | 403 | 405..=407 | 411 | 412 | 415..=417 | 426 | 428 | 431) => false,
            (Self::Final, 404) if exchange.body_size.is_eof() => false,
            (Self::Final, _) => {
                matches!(class, ResponseClass::Success | ResponseClass::ClientError)
            }
            (Self::Below500, _) => status < 500,
            (Self::Success, _) => status >= 200 && class == ResponseClass::Success,
            (Self::All, _) => true,
        };
        if recorded { Recording::Record } else { Recording::Release }
    }
}
