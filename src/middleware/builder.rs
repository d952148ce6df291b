//! The middleware's settings.

use std::{sync::Arc, time::Duration};

use actix_web::{HttpRequest, HttpResponse, dev::ServiceRequest, http::Method};

use super::{
    config::{Config, Idempotency, KeyScope, OnStoreError, Options},
    fingerprint::Fingerprint,
    headers::header_name,
    principal::Principal,
    recordable::{RecordStatuses, Recordable},
    rejection::Rejection,
    replay,
    request_body::Limits,
};
use crate::{
    engine::{
        acquire::Engine,
        budget::Budget,
        error::BuildError,
        settings::{Settings, Workload, engine_setters},
    },
    key::{IdempotencyKey, KEY_HEADER},
    store::{AnyStore, Store},
};

/// The settings of an [`Idempotency`].
#[must_use]
pub struct IdempotencyBuilder {
    store: Arc<dyn AnyStore>,
    engine: Settings,
    key_header: String,
    replay_headers: Vec<String>,
    /// `None` for the default, which depends on `key_from`.
    recordable: Option<Box<dyn Recordable>>,
    options: Options,
}

impl Idempotency {
    /// Starts from the default settings. `principal` says whose key a key is.
    pub fn builder(store: impl Store, principal: Principal) -> IdempotencyBuilder {
        IdempotencyBuilder {
            store: Arc::new(store),
            engine: Settings::default(),
            key_header: KEY_HEADER.into(),
            replay_headers: replay::DEFAULT_HEADERS.map(String::from).into(),
            recordable: None,
            options: Options {
                principal,
                methods: None,
                key_from: None,
                require_key: false,
                skip: None,
                key_scope: KeyScope::default(),
                fingerprint: Fingerprint::default(),
                on_rejection: None,
                docs_url: None,
                on_store_error: OnStoreError::default(),
                body: Limits::default(),
            },
        }
    }
}

impl IdempotencyBuilder {
    engine_setters!();

    /// Keeps services that share a table apart. Default: empty. Changing it forgets every key.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.engine.namespace = namespace.into();
        self
    }

    /// Whether clients are told to retry after a handler's unrecorded 5xx or 408, a panic or a
    /// timeout. Default: only if the handler called [`release`](crate::Claim::release). Set it where
    /// every effect is made in the claim's transaction or in a step.
    ///
    /// It declares reruns safe, so under the default `on_abandoned` a retry also runs the handler
    /// again after a crash.
    pub fn retry_failures(mut self, is_safe: bool) -> Self {
        self.engine.retry_failures = is_safe;
        self
    }

    /// The methods to cover, in place of the default: POST, PUT, PATCH and DELETE.
    pub fn methods(mut self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.options.methods = Some(methods.into_iter().collect());
        self
    }

    /// Whether a covered request with no key gets 400 `key_missing`. Default: it passes through.
    /// A PUT needs one only if [`methods`](Self::methods) names it.
    pub fn require_key(mut self, required: bool) -> Self {
        self.options.require_key = required;
        self
    }

    /// Lets requests for which `skip` is true pass through, key or no key.
    pub fn skip(mut self, skip: impl Fn(&ServiceRequest) -> bool + Send + Sync + 'static) -> Self {
        self.options.skip = Some(Box::new(skip));
        self
    }

    /// The header that carries the key. Default: `Idempotency-Key`, or `X-Idempotency-Key` if a
    /// request has only that.
    pub fn header_name(mut self, name: impl AsRef<str>) -> Self {
        self.key_header = name.as_ref().into();
        self
    }

    /// Takes the key from the request and its body, in place of the header: a form's hidden field,
    /// or a webhook's event id. `None` means that it has no key.
    ///
    /// Every covered request is then read whole, and `find` runs on the worker.
    ///
    /// Such a key is no secret, so a forged request must not block the real one. By default only
    /// successes are recorded, and a 4xx other than 408 leaves the key free for any request,
    /// unless an effect may have begun: in a step, with a derived key or in an earlier attempt.
    /// A 5xx or a panic binds the key to its request, so verify the signature before anything else.
    pub fn key_from<K: AsRef<[u8]>>(
        mut self,
        find: impl Fn(&HttpRequest, &[u8]) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        self.options.key_from = Some(Box::new(move |request, body| {
            find(request, body).map(IdempotencyKey::new).transpose()
        }));
        self
    }

    /// How far one key reaches. Default: [`KeyScope::Route`]. Changing it forgets every key.
    pub fn key_scope(mut self, scope: KeyScope) -> Self {
        self.options.key_scope = scope;
        self
    }

    /// What makes two requests the same. Default: [`Fingerprint::raw`].
    pub fn fingerprint(mut self, fingerprint: Fingerprint) -> Self {
        self.options.fingerprint = fingerprint;
        self
    }

    /// Which responses are recorded. Default: [`RecordStatuses::Final`], or
    /// [`RecordStatuses::Success`] with [`key_from`](Self::key_from).
    pub fn recordable(mut self, policy: impl Recordable) -> Self {
        self.recordable = Some(Box::new(policy));
        self
    }

    /// Adds to the response headers that replay. The list starts with `Content-Type`,
    /// `Content-Encoding`, `Content-Language`, `Content-Disposition`, `Content-Location`,
    /// `Content-Range`, `Content-Security-Policy`, `X-Content-Type-Options`, `Location`, `ETag`,
    /// `Last-Modified`, `Link`, `Cache-Control`, `Retry-After` and `Vary`. `build` rejects
    /// `Set-Cookie`, `Content-Length` and hop-by-hop headers.
    pub fn replay_headers(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.replay_headers.extend(names.into_iter().map(|name| name.as_ref().into()));
        self
    }

    /// Renders rejections in place of `application/problem+json`. `Idempotency-Retryable`,
    /// `Retry-After` and the headers that stop an SDK's retries are still added.
    pub fn on_rejection(
        mut self,
        render: impl Fn(&Rejection) -> HttpResponse + Send + Sync + 'static,
    ) -> Self {
        self.options.on_rejection = Some(Box::new(render));
        self
    }

    /// Your page on idempotency. A problem's `type` is this URL, with the code as its fragment
    /// unless it has one. Default: none.
    pub fn docs_url(mut self, url: impl AsRef<str>) -> Self {
        self.options.docs_url = Some(url.as_ref().trim().into());
        self
    }

    /// The largest body of a keyed request, which is read whole before its handler runs.
    /// Default: 64 MiB. Past 1 MiB a body is spooled to an unlinked file in `TMPDIR`, and past
    /// 64 KiB while bodies take 128 MiB in all.
    pub fn max_request_bytes(mut self, bytes: usize) -> Self {
        self.options.body.max_request = bytes;
        self
    }

    /// The most bytes of request bodies held at once, memory and disk together. Default: 1 GiB.
    /// Past it, requests get 503 `overloaded`; one that could never fit gets 413. Callers
    /// share it as they share `max_running`.
    pub fn max_buffered_bytes(mut self, bytes: usize) -> Self {
        self.options.body.max_buffered = bytes;
        self
    }

    /// How long a request's body may go without a byte, and how long it may take in all.
    /// Default: 30 s and 10 minutes.
    pub fn body_timeout(mut self, idle: Duration, total: Duration) -> Self {
        (self.options.body.idle, self.options.body.total) = (idle, total);
        self
    }

    /// What happens when the store is down. Default: [`OnStoreError::Refuse`].
    pub fn on_store_error(mut self, choice: OnStoreError) -> Self {
        self.options.on_store_error = choice;
        self
    }

    /// Checks the settings.
    pub fn build(self) -> Result<Idempotency, BuildError> {
        let options = self.options;
        options.principal.validate()?;
        options.fingerprint.validate()?;
        if options.methods.as_ref().is_some_and(Vec::is_empty) {
            return Err(BuildError::new("methods", "must name at least one method"));
        }
        if options.body.idle.is_zero() || options.body.total.is_zero() {
            return Err(BuildError::new("body_timeout", "must be more than zero"));
        }
        let is_spaced = |url: &str| url.is_empty() || url.contains(char::is_whitespace);
        if options.docs_url.as_deref().is_some_and(is_spaced) {
            return Err(BuildError::new("docs_url", "must be a URL"));
        }
        let mut replay_headers = Vec::new();
        for name in &self.replay_headers {
            let name = header_name("replay_headers", name)?;
            if replay::NEVER_STORED.contains(&name.as_str()) {
                return Err(BuildError::new(
                    "replay_headers",
                    format!("holds {name}, which is never stored"),
                ));
            } else if !replay_headers.contains(&name) {
                replay_headers.push(name);
            }
        }
        let (workload, default_recordable) = match options.key_from {
            Some(_) => (Workload::RequestsWithPublicKeys, RecordStatuses::Success),
            None => (Workload::Requests, RecordStatuses::Final),
        };
        Ok(Idempotency(Arc::new(Config {
            key_header: header_name("header_name", &self.key_header)?,
            engine: Engine::start(self.store, Settings { workload, ..self.engine })?,
            recordable: self.recordable.unwrap_or_else(|| Box::new(default_recordable)),
            bodies: Budget::new(options.body.max_buffered),
            replay_headers,
            options,
        })))
    }
}
