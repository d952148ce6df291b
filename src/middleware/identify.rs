//! Finding out who asks for what: the caller, the key and the request's fingerprint.

use std::{rc::Rc, sync::Arc};

use actix_web::{HttpRequest, HttpResponse, dev::ServiceRequest};

use super::{
    config::{Config, KeyScope},
    fingerprint::{Contents, uri::canonical_path},
    rejection::Rejection,
};
use crate::{
    engine::{
        budget::Share,
        error::Error,
        identity::{Caller, Identity, Operation},
    },
    key::IdempotencyKey,
};

/// Why the handler does not run.
pub(super) enum Refused {
    Ours(Rejection),
    /// The principal's extractor failed.
    Theirs(Box<HttpResponse>),
}

impl<T: Into<Rejection>> From<T> for Refused {
    fn from(rejection: T) -> Self {
        Self::Ours(rejection.into())
    }
}

/// A request whose key and caller are known, and whose body has been read.
pub(super) struct Keyed {
    key: IdempotencyKey,
    caller: Caller,
    path: Vec<u8>,
    contents: Contents,
}

/// `key` is `None` if `key_from` is to find it. The result is `None` if it finds none, and the
/// request passes through. Either way the request keeps its body.
pub(super) async fn identify(
    config: &Config,
    request: &mut ServiceRequest,
    mut key: Option<IdempotencyKey>,
) -> Result<Option<Keyed>, Refused> {
    let options = &config.options;
    let caller = match options.principal.identify(request.request()).await {
        Ok(caller) => caller.ok_or(Error::PrincipalMissing.into()),
        Err(refusal) => Err(Refused::Theirs(refusal)),
    };
    let payer = match caller {
        Err(refusal) if key.is_some() => return Err(refusal),
        // A request that turns out to have no key needs no principal.
        Err(_) => Caller::Anonymous,
        Ok(caller) => caller,
    };
    let contents = Contents::read(request, &options.body, config.bodies.empty_share(payer)).await?;
    if let Some(find) = &options.key_from {
        key = find(request.request(), &contents.body.load().await?.0).map_err(Error::from)?;
    }
    request.set_payload(contents.body.to_payload()?);
    match key {
        Some(key) => {
            let path = canonical_path(request.uri().path());
            Ok(Some(Keyed { key, caller: caller?, path, contents }))
        }
        None if config.requires_key(request.method()) => Err(Rejection::key_missing(None).into()),
        None => Ok(None),
    }
}

impl Keyed {
    /// `other_form` takes a JSON body as bytes where the setting is JSON, and the reverse.
    pub(super) async fn operation(
        &self,
        config: &Config,
        request: &HttpRequest,
        other_form: bool,
    ) -> Result<Arc<Operation>, Rejection> {
        let (options, method) = (&config.options, request.method().as_str());
        let fingerprint = options.fingerprint.take(request, &self.path, &self.contents, other_form);
        let (fingerprint, parts) = fingerprint.await?;
        let identity = Identity {
            namespace: &config.engine.settings().namespace,
            kind: "http",
            caller: self.caller,
            route: match options.key_scope {
                KeyScope::Route => [method.as_bytes(), &self.path],
                KeyScope::Principal => [b"", b""],
            },
            key: &self.key,
            fingerprint,
            parts: Some(parts),
        };
        Ok(Operation::new(&identity, method, request.uri().path()))
    }

    pub(super) fn has_other_form(&self, config: &Config) -> bool {
        config.options.fingerprint.has_other_form(&self.contents)
    }

    /// The body's share of `max_buffered_bytes`, for the handler to keep while it runs.
    pub(super) fn into_share(self) -> Rc<Share> {
        self.contents.body.share
    }
}
