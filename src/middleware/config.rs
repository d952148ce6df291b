//! The middleware, with its checked settings.

use std::{fmt, sync::Arc};

use actix_web::{
    HttpRequest, HttpResponse,
    dev::ServiceRequest,
    http::{Method, header::HeaderName},
};

use super::{
    fingerprint::Fingerprint, principal::Principal, recordable::Recordable, rejection::Rejection,
    request_body::Limits,
};
use crate::{
    engine::{acquire::Engine, budget::Budget, error::Error, shutdown},
    key::{IdempotencyKey, KeyError},
};

/// Middleware that runs a request once per `Idempotency-Key` and replays its answer.
///
/// Build it once, outside `HttpServer::new`, and wrap an `App`, `Scope`, `Resource` or `Route`
/// in a clone. The [crate's guide](crate) has an example.
#[derive(Clone)]
pub struct Idempotency(pub(super) Arc<Config>);

impl Idempotency {
    /// For `HttpServer::shutdown_signal`. At SIGTERM or SIGINT it [drains](Self::drain) every
    /// `Idempotency` and `Manager` in the process, and then resolves.
    ///
    /// Without it, actix stops a worker once its connections close, and so kills a handler
    /// whose client has gone.
    pub fn shutdown_signal(&self) -> impl Future<Output = ()> + Send + use<> {
        shutdown::shutdown_signal()
    }

    /// Prepares the process to stop. Call it before you stop the server. It covers every
    /// `Idempotency` and `Manager` on the same store, so with several stores, drain them all.
    ///
    /// From then on `store.check()` fails, and requests are still served. A new job gets
    /// [`Error::ShuttingDown`], unless a running keyed handler or job awaits it.
    ///
    /// It waits up to `drain_timeout` for the operations that were running, for those that begin
    /// during that wait, and for handlers whose client has disconnected. Dropping the future ends
    /// that wait.
    ///
    /// The shutdown of the main runtime then waits up to `drain_timeout` for records that are still
    /// unwritten. So return from `main`, and do not call `process::exit`. Under `#[tokio::main]`,
    /// call this on that runtime and not in a handler.
    pub async fn drain(&self) {
        self.0.engine.gate.drain().await;
    }
}

impl fmt::Debug for Idempotency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Idempotency").field(self.0.engine.settings()).finish()
    }
}

/// How far one key reaches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum KeyScope {
    /// One caller, method and path. The same key on another route is another operation.
    #[default]
    Route,
    /// One caller. The same key on another route gets 422 `key_reused`.
    Principal,
}

/// What a keyed request gets when the store is down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum OnStoreError {
    /// 503 `store_unavailable`; the handler does not run.
    #[default]
    Refuse,
    /// The handler runs with no claim and no record, so an effect can repeat.
    RunUnprotected,
}

type Skip = dyn Fn(&ServiceRequest) -> bool + Send + Sync;
type FindKey =
    dyn Fn(&HttpRequest, &[u8]) -> Result<Option<IdempotencyKey>, KeyError> + Send + Sync;
type Render = dyn Fn(&Rejection) -> HttpResponse + Send + Sync;

/// The settings that need no checking.
pub(super) struct Options {
    pub(super) principal: Principal,
    /// `None` for the default.
    pub(super) methods: Option<Vec<Method>>,
    pub(super) key_from: Option<Box<FindKey>>,
    pub(super) require_key: bool,
    pub(super) skip: Option<Box<Skip>>,
    pub(super) key_scope: KeyScope,
    pub(super) fingerprint: Fingerprint,
    pub(super) on_rejection: Option<Box<Render>>,
    pub(super) docs_url: Option<Arc<str>>,
    pub(super) on_store_error: OnStoreError,
    pub(super) body: Limits,
}

pub(super) struct Config {
    pub(super) engine: Arc<Engine>,
    pub(super) key_header: HeaderName,
    pub(super) replay_headers: Vec<HeaderName>,
    pub(super) recordable: Box<dyn Recordable>,
    pub(super) bodies: Arc<Budget>,
    pub(super) options: Options,
}

impl Config {
    pub(super) fn covers(&self, method: &Method) -> bool {
        const DEFAULT: &[Method] = &[Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
        self.options.methods.as_deref().unwrap_or(DEFAULT).contains(method)
    }

    /// Callers take a PUT to be safe to repeat, so it needs a key only if `methods` names it.
    pub(super) fn expects_key(&self, method: &Method) -> bool {
        method != Method::PUT || self.options.methods.is_some()
    }

    pub(super) fn requires_key(&self, method: &Method) -> bool {
        self.options.require_key && self.expects_key(method)
    }

    pub(super) fn render(&self, rejection: impl Into<Rejection>) -> HttpResponse {
        let rejection = rejection.into().documented_at(self.options.docs_url.clone());
        match &self.options.on_rejection {
            Some(render) => rejection.add_headers(render(&rejection)),
            None => rejection.to_problem(),
        }
    }

    /// Applies `on_rejection` and `docs_url` to one of our errors that a handler returned.
    pub(super) fn restyle(&self, response: HttpResponse) -> HttpResponse {
        let Some(error) = response.error().and_then(|error| error.as_error::<Error>()).cloned()
        else {
            return response;
        };
        let (styled, body) = self.render(error).into_parts();
        response.map_body(|head, _| {
            head.status = styled.status();
            head.headers.retain(|name, _| !name.as_str().starts_with("content-"));
            for (name, value) in styled.headers() {
                head.headers.insert(name.clone(), value.clone());
            }
            body
        })
    }
}
