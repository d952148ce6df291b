//! Running a handler under its claim, and ending the claim by its response.

use std::{cell::Cell, rc::Rc, sync::Arc};

use actix_web::{
    HttpResponse, ResponseError,
    dev::{RequestHead, ServiceRequest, ServiceResponse},
};

use super::{
    capture::{Captured, capture, recording},
    config::Config,
    headers::{disable_sdk_retries, set_flag, set_retryable},
    recordable::Recording,
    rejection::Rejection,
    replay::replay,
    response_class::classify_response,
    stream,
};
use crate::{
    engine::{
        budget::Share,
        ending::{Ending, Outcome, ResponseClass},
        error::Error,
        guard::{ClaimGuard, Conclusion, Interrupted},
        shutdown::Gate,
    },
    key::RECORDED_HEADER,
};

pub(super) async fn execute<Fut: Future<Output = actix_web::Result<ServiceResponse>>>(
    config: Arc<Config>,
    mut guard: ClaimGuard,
    request: ServiceRequest,
    handler: impl FnOnce(ServiceRequest) -> Fut,
    body_share: Rc<Share>,
) -> actix_web::Result<ServiceResponse> {
    // An `Err` brings no request back, and a clone of the request would make routing panic.
    let head = request.head().clone();
    let mut alarm = StopAlarm(Some(&config.engine.gate));
    #[cfg(feature = "testing")]
    let handler = {
        let plan = actix_web::HttpMessage::extensions_mut(&request).remove();
        let claim = Arc::clone(&guard.state);
        |request| crate::engine::crash::run(plan, claim, handler(request))
    };
    let ended = guard.supervise(handler(request)).await;
    alarm.0 = None;
    drop(body_share);
    match ended {
        Ok(Ok(response)) => {
            let (request, response) = response.into_parts();
            let response = respond(&config, guard, &head, config.restyle(response), None).await;
            Ok(ServiceResponse::new(request, response))
        }
        Ok(Err(mut error)) => {
            // Some errors render only once, so outer layers get this rendering.
            let response = respond(&config, guard, &head, error.error_response(), Some(&error));
            let response = Cell::new(Some(response.await));
            error.add_response_mapper(move |again| response.take().unwrap_or(again));
            Err(error)
        }
        Err(interrupted) => {
            let retry_is_safe = guard.conclude(Outcome::Interrupted).retry_is_safe;
            guard.finish(None).await;
            let rejection = match interrupted {
                Interrupted::Panicked(_) => {
                    Rejection::interrupted("handler_panicked", retry_is_safe)
                }
                Interrupted::CutOff(Error::ClaimLost) => Error::ClaimLost.into(),
                Interrupted::CutOff(why) => Rejection::interrupted(why.code(), retry_is_safe),
            };
            tracing::error!(code = rejection.code(), "a keyed handler gave no response");
            Err(Unanswered(Arc::clone(&config), rejection.about(guard.state.operation.id())).into())
        }
    }
}

/// The response that comes back is not whole for its client before the claim's last write has
/// landed, or `record_grace` is up. `error` is one that the response does not carry itself.
async fn respond(
    config: &Config,
    mut guard: ClaimGuard,
    request: &RequestHead,
    mut response: HttpResponse,
    error: Option<&actix_web::Error>,
) -> HttpResponse {
    let id = guard.state.operation.id();
    let refuse = |rejection: Rejection| config.render(rejection.about(id));
    guard.state.confirm_own_commit().await;
    let (status, recording) =
        (response.status().as_u16(), recording(config, request, &response, error));
    let class = classify_response(request, response.head());
    let Conclusion { ending, retry_is_safe, is_withheld } = guard.conclude(match recording {
        Some(recording) => Outcome::Answer { class, recordable: recording != Recording::Release },
        None => Outcome::NoAnswer,
    });
    let committed = guard.state.committed_answer();
    if ending != Ending::Record && committed.as_ref().is_none_or(|answer| answer.status != status) {
        guard.finish(None).await;
        let is_ours =
            error.or(response.error()).is_some_and(|error| error.as_error::<Error>().is_some());
        return match (ending, recording) {
            (Ending::Lost, _) => refuse(Error::ClaimLost.into()),
            (Ending::StepsChanged, _) => refuse(Error::StepsChanged.into()),
            // Our error says "retry", but the handler may have had an effect before it.
            _ if is_withheld || recording.is_none() && !retry_is_safe => {
                refuse(Rejection::interrupted("handler_unfinished", retry_is_safe))
            }
            (_, None) => response,
            _ if class == ResponseClass::Failure => {
                set_retryable(&mut response, retry_is_safe && !is_ours);
                response
            }
            _ => committed.and_then(replay).map_or(response, |committed| {
                tracing::error!(status, "sending the committed response in place of another");
                committed
            }),
        };
    }
    set_flag(&mut response, RECORDED_HEADER, true);
    if status >= 400 {
        disable_sdk_retries(&mut response);
    }
    let recording = recording.unwrap_or(Recording::Record);
    let settings = config.engine.settings();
    match capture(config, &request.method, response, recording) {
        (response, Captured::Whole(answer)) => {
            guard.finish(Some(answer)).await;
            response
        }
        (response, Captured::Head(head)) => {
            guard.record_head(head.clone()).await;
            stream::relay(response, guard, Some(head), settings)
        }
        (response, Captured::Unkept(head)) => {
            guard.finish(Some(head)).await;
            stream::relay(response, guard, None, settings)
        }
    }
}

/// Logs if it is dropped while set, which only a worker that stops can do.
struct StopAlarm<'a>(Option<&'a Gate>);

impl Drop for StopAlarm<'_> {
    fn drop(&mut self) {
        match self.0.map(Gate::is_draining) {
            Some(false) => tracing::error!(
                "a worker stopped under a running keyed handler, with no drain; \
                 pass Idempotency::shutdown_signal to the server"
            ),
            Some(true) => tracing::error!(
                "a worker stopped under a running keyed handler, which outlasted drain_timeout or \
                 lost its client after the server stopped listening"
            ),
            None => {}
        }
    }
}

/// A rejection that must travel as an `Err`, because the request was lost with its handler.
#[derive(thiserror::Error)]
#[error("{}", .1.code())]
struct Unanswered(Arc<Config>, Rejection);

impl std::fmt::Debug for Unanswered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.1.fmt(f)
    }
}

impl ResponseError for Unanswered {
    fn status_code(&self) -> actix_web::http::StatusCode {
        self.1.status()
    }

    fn error_response(&self) -> HttpResponse {
        self.0.render(self.1.clone())
    }
}
