//! Reading header names from settings, and writing our own headers.

use actix_web::{
    HttpResponse,
    http::header::{HeaderName, HeaderValue},
};

use crate::{engine::error::BuildError, key::RETRYABLE_HEADER};

pub(super) fn header_name(setting: &'static str, name: &str) -> Result<HeaderName, BuildError> {
    let parsed = name.trim().parse();
    parsed.map_err(|_| BuildError::new(setting, format!("holds {name:?}, which is no header name")))
}

pub(super) fn set_flag(response: &mut HttpResponse, name: &'static str, value: bool) {
    let value = HeaderValue::from_static(if value { "true" } else { "false" });
    response.headers_mut().insert(HeaderName::from_static(name), value);
}

/// Stops the SDKs that retry every 408, 409 and 5xx unless one of these headers is `false`.
pub(super) fn disable_sdk_retries(response: &mut HttpResponse) {
    set_flag(response, "stripe-should-retry", false);
    set_flag(response, "x-should-retry", false);
}

/// Tells the client whether it is safe and useful to send the request again.
pub(super) fn set_retryable(response: &mut HttpResponse, is_retryable: bool) {
    set_flag(response, RETRYABLE_HEADER, is_retryable);
    if !is_retryable {
        disable_sdk_retries(response);
    }
}
