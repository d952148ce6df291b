//! Finding out who is calling.

use std::{fmt, sync::Arc};

use actix_web::{
    FromRequest, HttpRequest, HttpResponse,
    dev::Payload,
    http::{
        StatusCode,
        header::{self, HeaderName},
    },
};
use futures_util::future::LocalBoxFuture;

use super::headers::header_name;
use crate::engine::{
    error::BuildError,
    identity::{Caller, PrincipalId},
};

/// The error is the answer to send.
type Found = Result<Option<Caller>, Box<HttpResponse>>;
type Extract = dyn Fn(&HttpRequest) -> LocalBoxFuture<'static, Found> + Send + Sync;
type Inspect = dyn Fn(&HttpRequest) -> Option<Caller> + Send + Sync;

/// Says who a request is from, so that one caller can never get another's response.
///
/// It must give the same id on every attempt: a user's id, not a token. It runs before the body
/// is read and before a replay. Nothing inside the wrap runs on a replay, so check access here
/// or outside the wrap. An unknown caller with a key gets 401 `principal_missing`.
#[derive(Clone)]
pub struct Principal {
    source: Source,
    anonymous: bool,
}

#[derive(Clone)]
enum Source {
    Extractor(Arc<Extract>),
    Request(Arc<Inspect>),
    Header(Result<HeaderName, BuildError>),
}

impl Principal {
    fn new(source: Source) -> Self {
        Self { source, anonymous: false }
    }

    /// Takes the id from any extractor that does not read the body. If the extractor fails, its
    /// error is the answer. It sees the `app_data` of the wrap's own level and outer ones.
    pub fn extractor<T, Id>(id: impl Fn(T) -> Id + Send + Sync + 'static) -> Self
    where
        T: FromRequest + 'static,
        Id: PrincipalId,
    {
        let id = Arc::new(id);
        Self::new(Source::Extractor(Arc::new(move |request| {
            let (extracted, id) = (T::from_request(request, &mut Payload::None), Arc::clone(&id));
            Box::pin(async move {
                Ok(Caller::named(&id(extracted.await.map_err(HttpResponse::from_error)?)))
            })
        })))
    }

    /// Takes the id from the request, for example from what outer middleware put in its
    /// extensions. Return `None` for an unknown caller.
    pub fn from_fn<Id: PrincipalId>(
        id: impl Fn(&HttpRequest) -> Id + Send + Sync + 'static,
    ) -> Self {
        Self::new(Source::Request(Arc::new(move |request| Caller::named(&id(request)))))
    }

    /// Treats everyone as one caller: whoever repeats a key and its request gets the response.
    pub fn single_tenant() -> Self {
        Self::new(Source::Request(Arc::new(|_| Some(Caller::Sole))))
    }

    /// Takes the id from a header that a gateway sets and clients cannot. A request that has it
    /// twice, with different values, is from an unknown caller.
    ///
    /// `build` refuses `Authorization` and `Cookie`: a token that is refreshed between attempts
    /// would be a new caller, and the handler would run again.
    pub fn trusted_header(name: impl AsRef<str>) -> Self {
        let name = header_name("principal", name.as_ref()).and_then(|name| match name {
            header::AUTHORIZATION | header::PROXY_AUTHORIZATION | header::COOKIE => Err(BuildError::new(
                "principal",
                format!("cannot be the {name} header, which may change between attempts; use Principal::extractor"),
            )),
            name => Ok(name),
        });
        Self::new(Source::Header(name))
    }

    /// Accepts unknown callers, as sign-up must. A replay to one needs both the key and the
    /// same request; the same key with another request is another operation.
    #[must_use]
    pub fn or_anonymous(self) -> Self {
        Self { anonymous: true, ..self }
    }

    pub(super) fn validate(&self) -> Result<(), BuildError> {
        match &self.source {
            Source::Header(Err(error)) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    pub(super) async fn identify(&self, request: &HttpRequest) -> Found {
        let caller = match &self.source {
            Source::Extractor(extract) => match extract(request).await {
                Err(refusal) if self.anonymous && means_unknown(refusal.status()) => None,
                found => found?,
            },
            Source::Request(inspect) => inspect(request),
            Source::Header(name) => name.as_ref().ok().and_then(|name| {
                let mut values =
                    request.headers().get_all(name).map(|value| value.as_bytes().trim_ascii());
                let first = values.next()?;
                Caller::named(&first).filter(|_| values.all(|value| value == first))
            }),
        };
        Ok(caller.or(self.anonymous.then_some(Caller::Anonymous)))
    }
}

/// A failure to find out is not an unknown caller: the retry would be known, and run again.
fn means_unknown(status: StatusCode) -> bool {
    let transient = [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS];
    (status.is_client_error() || status.is_redirection()) && !transient.contains(&status)
}

impl fmt::Debug for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Principal").field("anonymous", &self.anonymous).finish_non_exhaustive()
    }
}
