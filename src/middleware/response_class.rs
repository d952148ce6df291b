//! What a handler's response says about its operation.

use actix_web::{
    dev::{RequestHead, ResponseHead},
    http::header::{HOST, LOCATION, RETRY_AFTER},
};
use url::Url;

use super::fingerprint::uri::{canonical_path, canonical_query};
use crate::engine::ending::ResponseClass;

pub(super) fn classify_response(request: &RequestHead, response: &ResponseHead) -> ResponseClass {
    match response.status.as_u16() {
        // A handler's 408 reports its own timeout, which may have come after an effect.
        408 | 500.. => ResponseClass::Failure,
        421 | 425 | 429 => ResponseClass::RetryRequest,
        400.. if response.headers.contains_key(RETRY_AFTER) => ResponseClass::RetryRequest,
        400.. => ResponseClass::ClientError,
        307 | 308 if redirect_asks_for_retry(request, response) == Some(true) => {
            ResponseClass::RetryRequest
        }
        _ => ResponseClass::Success,
    }
}

/// Whether `Location` has the request's path and query, and either another host or `Retry-After`.
/// A plain redirect to the request's own URL is usually `Redirect::to` after an effect, which a
/// client that follows it would repeat. `None` if `Location` is missing or no URL.
fn redirect_asks_for_retry(request: &RequestHead, response: &ResponseHead) -> Option<bool> {
    let host_header = || request.headers.get(HOST)?.to_str().ok();
    let host = request.uri.authority().map(|host| host.as_str()).or_else(host_header);
    let target = request.uri.path_and_query()?;
    let request_url =
        Url::parse(&format!("http://{}{target}", host.unwrap_or("localhost"))).ok()?;
    let location = str::from_utf8(response.headers.get(LOCATION)?.as_bytes()).ok()?;
    let redirect_url = request_url.join(location).ok()?;

    let canonicalize =
        |url: &Url| (canonical_path(url.path()), canonical_query(url.query().unwrap_or_default()));
    let is_same_target = canonicalize(&request_url) == canonicalize(&redirect_url);
    // The request's scheme is unknown, so either default port counts as no port.
    let get_port = |url: &Url| url.port().filter(|port| ![80, 443].contains(port));
    let is_same_host = request_url.host() == redirect_url.host()
        && get_port(&request_url) == get_port(&redirect_url);
    Some(is_same_target && (!is_same_host || response.headers.contains_key(RETRY_AFTER)))
}
