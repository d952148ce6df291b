//! The key and the header names, shared by the server and the client.

use std::fmt;

use actix_web::{
    HttpMessage,
    error::ParseError,
    http::header::{
        Header, HeaderMap, HeaderName, HeaderValue, InvalidHeaderValue, TryIntoHeaderValue,
    },
};
use bytes::Bytes;

pub(crate) const KEY_HEADER: &str = "idempotency-key";
/// Read only where [`KEY_HEADER`] is expected and absent.
pub(crate) const FALLBACK_KEY_HEADER: &str = "x-idempotency-key";
pub(crate) const REPLAYED_HEADER: &str = "idempotent-replayed";
pub(crate) const BODY_OMITTED_HEADER: &str = "idempotency-body-omitted";
pub(crate) const RECORDED_HEADER: &str = "idempotency-recorded";
pub(crate) const RETRYABLE_HEADER: &str = "idempotency-retryable";

const MAX_KEY_BYTES: usize = 255;
/// What JavaScript and Python send for an unset variable. All of such a client's operations would
/// share one key.
const PLACEHOLDERS: [&[u8]; 3] = [b"undefined", b"null", b"None"];

/// Names one operation across all its attempts: 1 to 255 opaque, case-sensitive bytes.
///
/// It is a typed header for awc and a request extension for the reqwest layers. The key
/// unseals its record, so `Debug` hides it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct IdempotencyKey(Bytes);

/// Why some bytes are not a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The key has no bytes.
    #[error("the idempotency key is empty")]
    Empty,
    /// The key has more than 255 bytes.
    #[error("the idempotency key is longer than {MAX_KEY_BYTES} bytes")]
    TooLong,
    /// The value opens with `"` but is no RFC 8941 String.
    #[error("the idempotency key opens with a quote but is not a valid RFC 8941 String")]
    BadlyQuoted,
    /// The header's value is `undefined`, `null` or `None`, which a client sends for an unset key.
    #[error("the idempotency key is `undefined`, `null` or `None`, so the client has not set it")]
    Placeholder,
    /// The request has key headers that differ.
    #[error("the request carries two different idempotency keys")]
    Conflicting,
}

impl IdempotencyKey {
    /// Takes `key` as it is, for example one saved with a pending operation.
    pub fn new(key: impl AsRef<[u8]>) -> Result<Self, KeyError> {
        match key.as_ref() {
            [] => Err(KeyError::Empty),
            key if key.len() > MAX_KEY_BYTES => Err(KeyError::TooLong),
            key => Ok(Self(Bytes::copy_from_slice(key))),
        }
    }

    /// Mints a version 4 UUID.
    pub fn random() -> Self {
        Self::uuid(rand::random())
    }

    pub(crate) fn uuid(random: [u8; 16]) -> Self {
        let uuid = uuid::Builder::from_random_bytes(random).into_uuid();
        Self(uuid.to_string().into())
    }

    /// Reads a header's value, bare or quoted: `"abc"` is the same key as `abc`. So is
    /// `abc, abc`, which a proxy makes of a repeated header; quote a key that looks like that.
    /// A bare `undefined`, `null` or `None` is [`KeyError::Placeholder`].
    pub fn from_header_value(value: &[u8]) -> Result<Self, KeyError> {
        let mut copies = value.split(|&byte| byte == b',');
        if copies.all(|copy| PLACEHOLDERS.contains(&copy.trim_ascii())) {
            return Err(KeyError::Placeholder);
        }
        Self::unfolded(value).map_or_else(|| Self::from_item(value), Ok)
    }

    /// The key of which `value` is two or more copies, joined by commas. It may hold commas itself.
    fn unfolded(value: &[u8]) -> Option<Self> {
        memchr::memchr(b',', value)?;
        let pieces: Vec<_> = value.split(|&byte| byte == b',').collect();
        let sizes =
            (1..pieces.len().min(MAX_KEY_BYTES + 2)).filter(|size| pieces.len() % size == 0);
        sizes.into_iter().find_map(|size| {
            let mut copies =
                pieces.chunks(size).map(|copy| Self::from_item(&copy.join(&b',')).ok());
            let first = copies.next()??;
            copies.all(|copy| copy.as_ref() == Some(&first)).then_some(first)
        })
    }

    fn from_item(value: &[u8]) -> Result<Self, KeyError> {
        let value = value.trim_ascii();
        if !value.starts_with(b"\"") {
            return Self::new(value);
        }
        let parser = sfv::Parser::new(value).with_version(sfv::Version::Rfc8941);
        let item: sfv::Item = parser.parse().map_err(|_| KeyError::BadlyQuoted)?;
        let string = item.bare_item.as_string().ok_or(KeyError::BadlyQuoted)?;
        Self::new(string.as_str())
    }

    /// The one key among a request's headers called `name`, if it has any.
    pub(crate) fn from_headers(
        headers: &HeaderMap,
        name: &HeaderName,
    ) -> Result<Option<Self>, KeyError> {
        let mut values = headers.get_all(name);
        if values.len() == 0 && name.as_str() == KEY_HEADER {
            values = headers.get_all(FALLBACK_KEY_HEADER);
        }
        let mut found = None;
        for value in values {
            let key = Self::from_header_value(value.as_bytes())?;
            if found.as_ref().is_some_and(|found| *found != key) {
                return Err(KeyError::Conflicting);
            }
            found = Some(key);
        }
        Ok(found)
    }

    /// The key's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The header value that reads back as this key, if there is one.
    pub(crate) fn header_value(&self) -> Result<HeaderValue, InvalidHeaderValue> {
        let key = self.as_bytes();
        if Self::from_header_value(key).as_ref() == Ok(self) {
            return HeaderValue::from_bytes(key);
        }
        let text = String::from_utf8_lossy(key);
        match sfv::StringRef::from_str(&text) {
            Ok(text) => HeaderValue::from_str(&sfv::ItemSerializer::new(text).finish()),
            // Sent bare it would arrive as another key, and this error has no constructor.
            Err(_) => HeaderValue::from_bytes(b"\0"),
        }
    }
}

impl fmt::Debug for IdempotencyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("IdempotencyKey(..)")
    }
}

/// Writes the key as text, with bytes that are not UTF-8 replaced.
impl fmt::Display for IdempotencyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(&self.0).fmt(f)
    }
}

impl AsRef<[u8]> for IdempotencyKey {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl TryIntoHeaderValue for IdempotencyKey {
    type Error = InvalidHeaderValue;

    fn try_into_value(self) -> Result<HeaderValue, Self::Error> {
        self.header_value()
    }
}

impl Header for IdempotencyKey {
    fn name() -> HeaderName {
        HeaderName::from_static(KEY_HEADER)
    }

    fn parse<M: HttpMessage>(message: &M) -> Result<Self, ParseError> {
        let key = Self::from_headers(message.headers(), &Self::name());
        key.ok().flatten().ok_or(ParseError::Header)
    }
}
