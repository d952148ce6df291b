//! Copying what is to be recorded out of a response.

use actix_web::{
    HttpResponse,
    body::{BodySize, BoxBody, MessageBody},
    dev::RequestHead,
    http::Method,
};
use bytes::Bytes;

use super::{
    config::Config,
    recordable::{Exchange, Recording},
    rejection::TryAgain,
    replay,
};
use crate::engine::{error::Error, seal::Answer};

pub(super) enum Captured {
    Whole(Answer),
    /// The body is a stream, to be recorded as it goes out.
    Head(Answer),
    /// The body is a stream that is not recorded.
    Unkept(Answer),
}

/// The policy's decision, or `None` for one of our retryable errors: replaying "try again" would
/// make it a lie. `error` is one that the response does not carry itself.
pub(super) fn recording(
    config: &Config,
    request: &RequestHead,
    response: &HttpResponse,
    error: Option<&actix_web::Error>,
) -> Option<Recording> {
    let error = error.or(response.error());
    // The error survives a mapper that replaces the response, and the mark an application's error.
    let ours = error.and_then(|error| error.as_error::<Error>());
    if ours.is_some_and(Error::is_retryable) || response.extensions().contains::<TryAgain>() {
        return None;
    }
    let body_size = response.body().size();
    Some(config.recordable.decide(&Exchange {
        request,
        response: response.head(),
        body_size,
        error,
    }))
}

/// Does not wait for the body.
pub(super) fn capture(
    config: &Config,
    method: &Method,
    response: HttpResponse,
    recording: Recording,
) -> (HttpResponse, Captured) {
    let head = replay::head_of(response.head(), &config.replay_headers);
    let size = response.body().size();
    let cap = config.engine.settings().max_response_bytes as u64;
    // The server never polls these bodies, or the client waits for none.
    if size.is_eof() || matches!(head.status, 204 | 205 | 304) {
        return (response, Captured::Whole(Answer { body: Some(Bytes::new()), ..head }));
    }
    let kept =
        recording != Recording::WithoutBody && !matches!(size, BodySize::Sized(size) if size > cap);
    let (response, body) = response.into_parts();
    match body.try_into_bytes() {
        Ok(bytes) => (
            response.set_body(BoxBody::new(bytes.clone())),
            Captured::Whole(Answer { body: kept.then_some(bytes), ..head }),
        ),
        Err(body) if method == Method::HEAD => (response.set_body(body), Captured::Whole(head)),
        Err(body) if kept => (response.set_body(body), Captured::Head(head)),
        Err(body) => (response.set_body(body), Captured::Unkept(head)),
    }
}

/// What a transaction whose closure made `response` is to commit.
#[cfg(feature = "diesel-store")]
pub(super) fn judge(
    config: &Config,
    claim: &crate::engine::claim::ClaimState,
    request: &RequestHead,
    response: HttpResponse,
) -> Result<(HttpResponse, crate::transaction::core::Verdict), Error> {
    use crate::{engine::claim::Commit, transaction::core::Verdict};

    let class = super::response_class::classify_response(request, response.head());
    let (response, commit) = match recording(config, request, &response, None) {
        None | Some(Recording::Release) => (response, None),
        Some(recording) => match capture(config, &request.method, response, recording) {
            (response, Captured::Head(head)) => (response, Some(Commit::Head(head))),
            (response, Captured::Whole(answer) | Captured::Unkept(answer)) => {
                (response, Some(Commit::Answer(answer)))
            }
        },
    };
    Ok((response, Verdict::on_answer(claim, class, commit)?))
}
