//! A request's way through the middleware.

use std::{
    cell::OnceCell,
    future::{Ready, ready},
    rc::Rc,
    sync::Arc,
};

use actix_service::{Service, Transform, forward_ready};
use actix_web::{
    HttpMessage, HttpRequest, HttpResponse,
    body::{EitherBody, MessageBody},
    dev::{ServiceRequest, ServiceResponse},
};
use futures_util::{
    TryFutureExt,
    future::{Either, LocalBoxFuture, MapOk},
};
use tracing::{Instrument, Span, field::display};

use super::{
    claim::Mark,
    config::{Config, Idempotency, OnStoreError},
    execute::execute,
    identify::{Refused, identify},
    rejection::Rejection,
    replay::replay,
};
use crate::{
    engine::{
        budget::Share,
        claim::ClaimState,
        error::{Error, Refusal},
        guard::ClaimGuard,
        waiters::Start,
    },
    key::IdempotencyKey,
    runtime::Unstoppable,
    steps::Steps,
    telemetry,
};

type ServiceResult<B = actix_web::body::BoxBody> = Result<ServiceResponse<B>, actix_web::Error>;

impl<S, B> Transform<S, ServiceRequest> for Idempotency
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = actix_web::Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = actix_web::Error;
    type Transform = IdempotencyService<S>;
    type InitError = ();
    type Future = Ready<Result<Self::Transform, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        ready(Ok(IdempotencyService {
            inner: Rc::new(service),
            idempotency: Rc::new(self.clone()),
        }))
    }
}

/// The service that [`Idempotency`] makes on each worker.
pub struct IdempotencyService<S> {
    inner: Rc<S>,
    idempotency: Rc<Idempotency>,
}

impl<S, B> Service<ServiceRequest> for IdempotencyService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = actix_web::Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = actix_web::Error;
    type Future = Either<
        MapOk<S::Future, fn(ServiceResponse<B>) -> Self::Response>,
        LocalBoxFuture<'static, ServiceResult<EitherBody<B>>>,
    >;

    forward_ready!(inner);

    fn call(&self, request: ServiceRequest) -> Self::Future {
        let Some(key) = triage(&self.idempotency, &request) else {
            return Either::Left(
                self.inner.call(request).map_ok(ServiceResponse::map_into_left_body),
            );
        };
        let (inner, idempotency) = (Rc::clone(&self.inner), Rc::clone(&self.idempotency));
        let handler =
            move |request| async move { Ok(inner.call(request).await?.map_into_boxed_body()) };
        Either::Right(Box::pin(async move {
            let span = telemetry::span();
            let response =
                serve(idempotency, request, key, handler, &span).instrument(span.clone());
            Ok(response.await?.map_into_right_body())
        }))
    }
}

/// The key in the request's header, or `Ok(None)` if `key_from` is to find it.
type KeyHeader = Result<Option<IdempotencyKey>, Rejection>;

fn mark(
    idempotency: &Rc<Idempotency>,
    request: &ServiceRequest,
    is_covered: bool,
    steps: Option<Steps>,
) {
    let (idempotency, steps) =
        (Rc::clone(idempotency), steps.map_or_else(OnceCell::new, OnceCell::from));
    request.extensions_mut().insert(Mark { idempotency, is_covered, steps });
}

/// `None` if the request passes through.
fn triage(idempotency: &Rc<Idempotency>, request: &ServiceRequest) -> Option<KeyHeader> {
    let (config, options, method) = (&idempotency.0, &idempotency.0.options, request.method());
    if let Some(outer) = request.extensions().get::<Mark>() {
        if Arc::ptr_eq(&outer.idempotency.0, config) {
            return None;
        } else if outer.is_covered {
            let why = "two different Idempotency values cover one request; keep one, or skip it in the outer";
            return Some(Err(Error::misuse(why).into()));
        }
    }
    let is_covered =
        config.covers(method) && !options.skip.as_ref().is_some_and(|skip| skip(request));
    if is_covered {
        match IdempotencyKey::from_headers(request.headers(), &config.key_header) {
            _ if options.key_from.is_some() => return Some(Ok(None)),
            Ok(None) if config.requires_key(method) => {
                return Some(Err(Rejection::key_missing(Some(&config.key_header))));
            }
            Ok(None) => {}
            key => return Some(key.map_err(|invalid| Error::from(invalid).into())),
        }
    }
    mark(idempotency, request, is_covered && config.expects_key(method), None);
    None
}

/// What is done for a covered request.
enum Plan {
    Run(ClaimGuard, Rc<Share>),
    Replay(HttpResponse),
    /// It has no key, or the store is down and the settings let it run.
    RunWithoutClaim(Option<Steps>),
}

async fn serve<Fut: Future<Output = ServiceResult> + 'static>(
    idempotency: Rc<Idempotency>,
    mut request: ServiceRequest,
    key: KeyHeader,
    handler: impl FnOnce(ServiceRequest) -> Fut + 'static,
    span: &Span,
) -> ServiceResult {
    let config = &idempotency.0;
    let report = |outcome| config.engine.storage.metrics.outcome(span, outcome);
    let response = match plan(config, &mut request, key, span).await {
        Ok(Plan::Run(guard, body_share)) => {
            report("executed");
            mark(&idempotency, &request, true, Some(Steps::new(Arc::clone(&guard.state))));
            let run = execute(Arc::clone(config), guard, request, handler, body_share);
            return Unstoppable::new(Box::pin(run), |rest| outlive_client(config, rest)).await;
        }
        Ok(Plan::RunWithoutClaim(steps)) => {
            steps.as_ref().inspect(|_| report("unprotected"));
            mark(&idempotency, &request, true, steps);
            let (request, response) = handler(request).await?.into_parts();
            return Ok(ServiceResponse::new(request, config.restyle(response)));
        }
        Ok(Plan::Replay(response)) => {
            report("replayed");
            response
        }
        Err(Refused::Ours(rejection)) => {
            report(rejection.code());
            config.render(rejection)
        }
        Err(Refused::Theirs(response)) => {
            report(Error::PrincipalMissing.code());
            *response
        }
    };
    Ok(request.into_response(response))
}

async fn plan(
    config: &Config,
    request: &mut ServiceRequest,
    key: KeyHeader,
    span: &Span,
) -> Result<Plan, Refused> {
    let Some(keyed) = identify(config, request, key?).await? else {
        return Ok(Plan::RunWithoutClaim(None));
    };
    let request: &HttpRequest = request.request();
    let operation = keyed.operation(config, request, false).await?;
    span.record("record_id", display(operation.id()));
    let mut start = config.engine.begin(&operation).await;
    // The record may be from before a change between the raw and the JSON fingerprint.
    if let Err(Refusal { error: Error::KeyReused, subject, .. }) = &mut start
        && keyed.has_other_form(config)
    {
        let other = keyed.operation(config, request, true).await?;
        match Box::pin(config.engine.begin(&other)).await {
            // In the form that the record does not have, the body always seems to differ.
            Err(Refusal { error: Error::KeyReused, subject: other, .. }) => {
                *subject = subject.take().into_iter().chain(other).min_by_key(String::len);
            }
            // The key is known to be in use, so this must not end in an unprotected run.
            Err(Refusal { error: error @ Error::StoreUnavailable(_), .. }) => {
                return Err(error.into());
            }
            other => start = other,
        }
    }
    let refusal = match start {
        Ok(Start::Run(guard)) => return Ok(Plan::Run(guard, keyed.into_share())),
        Ok(Start::Replay(answer)) => match replay(answer) {
            Some(response) => return Ok(Plan::Replay(response)),
            None => Error::RecordUnreadable.into(),
        },
        Err(Refusal { error: Error::StoreUnavailable(error), .. })
            if config.options.on_store_error == OnStoreError::RunUnprotected =>
        {
            let steps = Steps::new(ClaimState::without_row(operation));
            return Ok(Plan::RunWithoutClaim(Some(Steps { unprotected: Some(error), ..steps })));
        }
        Err(refusal) => refusal,
    };
    if let Refusal { error: Error::KeyReused, subject, .. } = &refusal {
        tracing::warn!(differs = subject, "a key came back with a different request");
    }
    Err(Rejection::from(refusal).about(operation.id()).into())
}

/// Lets a handler finish after a reset or an outer timeout has dropped its request.
fn outlive_client(config: &Config, rest: impl Future + 'static) {
    // With no runtime the worker itself is stopping, and dropping the rest abandons the claim.
    if tokio::runtime::Handle::try_current().is_ok() {
        let drain_token = config.engine.gate.block_drain();
        actix_web::rt::spawn(async { drop((rest.await, drain_token)) }.in_current_span());
    }
}
