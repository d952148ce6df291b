//! Telling whether two requests are the same. All of it is stored format.

mod json;
mod multipart;
#[cfg(test)]
mod properties;
pub(super) mod uri;

use std::{fmt, sync::Arc};

use actix_web::{
    HttpMessage, HttpRequest,
    dev::ServiceRequest,
    http::header::{CONTENT_TYPE, HeaderName},
};
use sha2::{Digest as _, Sha256};

use super::{
    headers::header_name,
    rejection::Rejection,
    request_body::{self, Body, Limits, off_worker},
};
use crate::engine::{
    budget::Share, error::BuildError, identity::Fields, parts::Parts, seal::Digest,
};

/// JSON up to this size is hashed on the worker, in well under a millisecond.
const SMALL_JSON: usize = 32 << 10;

type Describe = dyn Fn(&HttpRequest, &[u8]) -> Digest + Send + Sync;

/// What makes two requests the same. A key that comes back with a different request gets 422.
///
/// The method and the path always count. A known caller's retry of the same bytes is recognised
/// across a change between [`raw`](Self::raw) and [`json`](Self::json). After any other change,
/// retries of earlier requests get 422 until their keys expire.
#[derive(Clone, Default)]
pub struct Fingerprint {
    kind: Kind,
    headers: Vec<Result<HeaderName, BuildError>>,
}

#[derive(Clone, Default)]
enum Kind {
    #[default]
    Raw,
    Json,
    Custom(Arc<Describe>),
}

impl Fingerprint {
    /// The query in any order of names, the media type, and the body's bytes.
    /// `multipart/form-data` counts by its parts, since each attempt picks a new boundary.
    pub fn raw() -> Self {
        Self::default()
    }

    /// Like [`raw`](Self::raw), but a body with a JSON media type may differ in member order,
    /// white space and string escapes. Numbers count as written, so `1.0` is not `1`. JSON that
    /// is invalid, compressed or over 128 levels deep counts by its bytes.
    pub fn json() -> Self {
        Self { kind: Kind::Json, ..Self::default() }
    }

    /// Whatever `describe` returns for the request and its body, in place of the query, the
    /// media type and the body. It runs on the worker, with the whole body in memory.
    pub fn from_fn<T: AsRef<[u8]>>(
        describe: impl Fn(&HttpRequest, &[u8]) -> T + Send + Sync + 'static,
    ) -> Self {
        let describe = move |request: &_, body: &_| Sha256::digest(describe(request, body)).into();
        Self { kind: Kind::Custom(Arc::new(describe)), ..Self::default() }
    }

    /// Counts these request headers too, such as an API version or an on-behalf-of account. Name
    /// none that may change between attempts.
    #[must_use]
    pub fn with_headers(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.headers
            .extend(names.into_iter().map(|name| header_name("fingerprint", name.as_ref())));
        self.headers.sort_by_key(|name| name.as_ref().ok().map(HeaderName::to_string));
        self.headers.dedup();
        self
    }

    pub(super) fn validate(&self) -> Result<(), BuildError> {
        self.headers.iter().try_for_each(|name| name.clone().map(drop))
    }

    pub(super) fn has_other_form(&self, contents: &Contents) -> bool {
        contents.is_json() && !matches!(self.kind, Kind::Custom(_))
    }

    /// `path` is canonical. `other_form` swaps `raw` and `json`.
    pub(super) async fn take(
        &self,
        request: &HttpRequest,
        path: &[u8],
        contents: &Contents,
        other_form: bool,
    ) -> Result<(Digest, Parts), Rejection> {
        let (method, mut fields) = (request.method().as_str().as_bytes(), Fields::default());
        fields.push(method).push(path);
        let (query, media_type, body) = if let Kind::Custom(describe) = &self.kind {
            let described = describe(request, &contents.body.load().await?.0);
            fields.push(described);
            (Vec::new(), &[][..], described)
        } else {
            let query = uri::canonical_query(request.query_string());
            let (form, body) =
                contents.digest(matches!(self.kind, Kind::Json) != other_form).await?;
            fields.push(&query).push(&contents.media_type).push(form).push(body);
            (query, &contents.media_type[..], body)
        };
        let mut headers = Vec::new();
        for name in self.headers.iter().flatten() {
            // Joined as a hop may fold them. A header that is absent adds nothing.
            let values = request.headers().get_all(name);
            let items = values.flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
            let items: Vec<_> = items.map(<[u8]>::trim_ascii).collect();
            if !items.is_empty() {
                let value = items.join(&b',');
                fields.push(name).push(&value);
                headers.extend([name.as_ref(), &value[..], b"\n"].concat());
            }
        }
        let parts = Parts::of([&[method, path], &[&query], &[media_type], &[&headers], &[&body]]);
        Ok((fields.finish(), parts))
    }
}

/// A request's body, read whole and hashed on the way.
pub(super) struct Contents {
    pub(super) body: Body,
    media_type: Vec<u8>,
    raw: Digest,
    parts: Option<Digest>,
}

impl Contents {
    pub(super) async fn read(
        request: &mut ServiceRequest,
        limits: &Limits,
        share: Share,
    ) -> Result<Self, Rejection> {
        let content_type =
            request.headers().get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
        let media_type = content_type.split(|&byte| byte == b';').next().unwrap_or_default();
        let media_type = media_type.trim_ascii().to_ascii_lowercase();
        let mut parts = (media_type == b"multipart/form-data")
            .then(|| {
                multipart::Parts::new(request.mime_type().ok()??.get_param("boundary")?.as_str())
            })
            .flatten()
            .map(Box::new);

        let mut raw = Sha256::new();
        let body = request_body::read(request, limits, share, |chunk| {
            raw.update(chunk);
            parts.iter_mut().for_each(|parts| parts.update(chunk));
        })
        .await?;
        let parts = parts.and_then(|parts| parts.finish());
        Ok(Self { body, media_type, raw: raw.finalize().into(), parts })
    }

    fn is_json(&self) -> bool {
        self.media_type.ends_with(b"/json") || self.media_type.ends_with(b"+json")
    }

    /// The form in which the body counts, and its digest in that form.
    async fn digest(&self, reads_json: bool) -> Result<(&'static str, Digest), Rejection> {
        let understood = if reads_json && self.is_json() {
            let digest = match self.body.load().await? {
                (text, _) if text.len() <= SMALL_JSON => json::digest(&text),
                (text, turn) => off_worker(move || Ok((json::digest(&text), turn))).await?.0,
            };
            digest.map(|digest| ("json", digest))
        } else {
            self.parts.map(|digest| ("parts", digest))
        };
        Ok(understood.unwrap_or(("raw", self.raw)))
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            Kind::Raw => "Fingerprint::raw()",
            Kind::Json => "Fingerprint::json()",
            Kind::Custom(_) => "Fingerprint::from_fn(..)",
        })
    }
}
