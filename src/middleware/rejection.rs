//! The answers that the middleware gives in place of the handler's.

use std::{borrow::Cow, sync::Arc};

use actix_web::{
    HttpResponse, ResponseError,
    http::{
        StatusCode,
        header::{HeaderName, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE},
    },
};

use super::headers::set_retryable;
use crate::{
    engine::error::{Error, Refusal},
    store::RecordId,
};

/// Why the middleware answered a request itself. It holds no text from the database.
#[derive(Debug, Clone)]
pub struct Rejection {
    status: StatusCode,
    code: &'static str,
    retryable: bool,
    detail: Cow<'static, str>,
    /// The value of `Retry-After` on a retryable 409 or 503.
    retry_after_seconds: u64,
    record_id: Option<RecordId>,
    docs_url: Option<Arc<str>>,
}

/// Marks the response of a retryable rejection, even when an application's error passes it on.
pub(super) struct TryAgain;

impl Rejection {
    fn new(
        status: u16,
        code: &'static str,
        retryable: bool,
        detail: impl Into<Cow<'static, str>>,
    ) -> Self {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        Self {
            status,
            code,
            retryable,
            detail: detail.into(),
            retry_after_seconds: 1,
            record_id: None,
            docs_url: None,
        }
    }

    pub(super) fn about(self, record: RecordId) -> Self {
        Self { record_id: Some(record), ..self }
    }

    pub(super) fn documented_at(self, docs_url: Option<Arc<str>>) -> Self {
        Self { docs_url, ..self }
    }

    pub(super) fn key_missing(header: Option<&HeaderName>) -> Self {
        let what = header.map_or("a key".into(), |name| format!("the {name} header"));
        let detail = format!("Send {what} with a new UUID, and the same one on each retry.");
        Self::new(400, "key_missing", false, detail)
    }

    pub(super) fn body_too_large(limit: usize) -> Self {
        Self::new(413, "body_too_large", false, format!("Send a body of at most {limit} bytes."))
    }

    pub(super) fn body_timeout() -> Self {
        Self::new(
            408,
            "body_timeout",
            true,
            "The body arrived too slowly. Nothing was done; retry with the same key.",
        )
    }

    pub(super) fn body_incomplete() -> Self {
        Self::new(
            400,
            "body_incomplete",
            true,
            "The body was cut short. Nothing was done; retry with the same key.",
        )
    }

    /// The handler panicked or was cut off.
    pub(super) fn interrupted(code: &'static str, may_run_again: bool) -> Self {
        let detail = match may_run_again {
            true => "The request failed part-way. Retry with the same key.",
            false => {
                "The request failed part-way and may have taken effect. Check before you send it again."
            }
        };
        Self::new(500, code, may_run_again, detail)
    }

    /// The response's status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The reason's stable name, such as `request_in_flight`.
    pub fn code(&self) -> &'static str {
        self.code
    }

    /// Whether the same request with the same key may succeed later.
    pub fn is_retryable(&self) -> bool {
        self.retryable
    }

    /// Tells the caller what to do.
    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// The id of the record that it concerns, as logs and the binary show it.
    pub fn record_id(&self) -> Option<RecordId> {
        self.record_id
    }

    /// The default rendering: `application/problem+json`, as RFC 9457 defines it.
    pub fn to_problem(&self) -> HttpResponse {
        let kind = match self.docs_url.as_deref() {
            Some(url) if url.contains('#') => url.to_owned(),
            Some(url) => format!("{url}#{}", self.code),
            None => "about:blank".to_owned(),
        };
        let mut problem = serde_json::json!({
            "type": kind,
            "title": self.status.canonical_reason(),
            "status": self.status.as_u16(),
            "code": self.code,
            "retryable": self.retryable,
            "detail": self.detail,
            // Stripe-style SDKs look only here.
            "error": { "type": "idempotency_error", "code": self.code, "message": self.detail },
        });
        if let Some(id) = self.record_id {
            problem["record_id"] = id.to_string().into();
        }
        let mut response = HttpResponse::build(self.status);
        self.add_headers(
            response.content_type("application/problem+json").body(problem.to_string()),
        )
    }

    /// Adds the headers that clients act on, whatever the shape of the body.
    pub(super) fn add_headers(&self, mut response: HttpResponse) -> HttpResponse {
        set_retryable(&mut response, self.retryable);
        let advice = match self.status.as_u16() {
            409 | 503 if self.retryable => Some((RETRY_AFTER, self.retry_after_seconds.into())),
            401 => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        if let Some((name, value)) =
            advice.filter(|(name, _)| !response.headers().contains_key(name))
        {
            response.headers_mut().insert(name, value);
        }
        if self.retryable {
            response.extensions_mut().insert(TryAgain);
        }
        response
    }
}

impl From<Refusal> for Rejection {
    fn from(Refusal { error, subject, lease_end }: Refusal) -> Self {
        let particulars = subject.map(|subject| match error {
            Error::KeyReused => format!(" It differs in its {subject}."),
            _ => format!(" It stopped in the step {subject:?}."),
        });
        let mut rejection = Self::from(error);
        rejection.detail.to_mut().extend(particulars);
        if let Some(lease_end) = lease_end {
            rejection.retry_after_seconds =
                lease_end.remaining.as_secs_f64().ceil().max(1.0) as u64;
        }
        rejection
    }
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        let (status, detail) = match &error {
            Error::KeyInvalid(why) => {
                return Self::new(
                    400,
                    error.code(),
                    false,
                    format!("Send one key of 1 to 255 bytes, such as a UUID: {why}."),
                );
            }
            Error::TimedOut => return Self::interrupted(error.code(), false),
            Error::PrincipalMissing => {
                (401, "Authenticate, since an idempotency key belongs to a caller.")
            }
            Error::InFlight | Error::ClaimLost => (
                409,
                "A request with this key is still running. Retry with the same key to get its answer.",
            ),
            Error::KeyReused => (
                422,
                "This key was used for a different request. Repeat that request exactly, or use a new key.",
            ),
            Error::OutcomeUnknown => (
                409,
                "The first request with this key was interrupted and may have taken effect. Check, or ask the API's operator, before you send it with a new key.",
            ),
            Error::RecordUnreadable | Error::ResultOmitted => (
                500,
                "A request with this key was received before, but its answer cannot be read. Check its effect before you send it with a new key.",
            ),
            Error::StoreUnavailable(_) => {
                (503, "Keys cannot be checked at present. Retry with the same key.")
            }
            Error::Overloaded => (503, "The server is too busy. Retry with the same key."),
            Error::ShuttingDown => (503, "The server is shutting down. Retry with the same key."),
            Error::StepsChanged => (
                500,
                "An earlier attempt with this key was made by another version of the server. Ask the API's operator, and keep the key.",
            ),
            Error::Misuse(_) | Error::Step { .. } => {
                (500, "The server is set up wrongly. Tell the API's operator.")
            }
        };
        Self::new(status, error.code(), error.is_retryable(), detail)
    }
}

impl ResponseError for Error {
    fn status_code(&self) -> StatusCode {
        Rejection::from(self.clone()).status
    }

    fn error_response(&self) -> HttpResponse {
        Rejection::from(self.clone()).to_problem()
    }
}
