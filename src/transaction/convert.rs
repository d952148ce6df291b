//! Letting a transaction's closure use the error and response types that its handler has.
//!
//! `Via` is a marker that the compiler infers. It keeps the implementations for actix's own types
//! apart from the blanket ones.

use std::fmt::Display;

use actix_web::{
    HttpResponse,
    body::MessageBody,
    error::InternalError,
    http::{StatusCode, header::HeaderMap},
};
use bytes::Bytes;
use diesel::result::Error as DieselError;

use crate::engine::error::Error;

#[doc(hidden)]
pub enum Plain {}
#[doc(hidden)]
pub enum Actix {}

/// An error type that a transaction can return: one with `From<diesel::result::Error>`, or
/// `actix_web::Error`.
#[diagnostic::on_unimplemented(
    message = "a transaction cannot report its own failure as `{Self}`",
    note = "return `actix_web::Result`, or implement `From<diesel::result::Error>` for `{Self}`"
)]
pub trait TransactionError<Via>: Sized {
    #[doc(hidden)]
    fn from_diesel(error: DieselError) -> Self;
}

#[diagnostic::do_not_recommend]
impl<E: From<DieselError>> TransactionError<Plain> for E {
    fn from_diesel(error: DieselError) -> Self {
        error.into()
    }
}

impl TransactionError<Actix> for actix_web::Error {
    fn from_diesel(error: DieselError) -> Self {
        match Error::within(&error) {
            Some(ours) => ours.clone().into(),
            None => opaque(error),
        }
    }
}

/// A 500 that keeps the database's text for the log.
fn opaque(cause: impl Display) -> actix_web::Error {
    tracing::error!(%cause, "the claim's transaction failed");
    InternalError::from_response(cause.to_string(), HttpResponse::InternalServerError().finish())
        .into()
}

impl Error {
    /// Finds one of these errors, such as [`ClaimLost`](Self::ClaimLost), in a transaction's.
    pub fn within(error: &DieselError) -> Option<&Self> {
        match error {
            DieselError::QueryBuilderError(cause) => cause.downcast_ref(),
            _ => None,
        }
    }
}

/// An error type that can also report a blocking transaction's failure to get a connection.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be made from `{ConnectError}`, the error of getting a connection",
    note = "return `actix_web::Result`, implement `From<{ConnectError}>`, or `map_err` in the first closure"
)]
pub trait BlockingError<ConnectError, Via>: TransactionError<Via> {
    #[doc(hidden)]
    fn from_connect(error: ConnectError) -> Self;
}

#[diagnostic::do_not_recommend]
impl<E: From<DieselError> + From<C>, C> BlockingError<C, Plain> for E {
    fn from_connect(error: C) -> Self {
        error.into()
    }
}

impl<C: Display> BlockingError<C, Actix> for actix_web::Error {
    fn from_connect(error: C) -> Self {
        opaque(error)
    }
}

/// A value that can leave a blocking thread: a `Send` one, an `HttpResponse` whose body is no
/// stream, or an `actix_web::Error`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot leave the blocking thread",
    note = "return an `HttpResponse`, an `actix_web::Error`, or a type that is `Send + 'static`"
)]
pub trait CrossThread<Via>: Sized + 'static {
    #[doc(hidden)]
    fn pack(self) -> Packed<Self>;
}

/// Makes the value again, on another thread.
#[doc(hidden)]
pub struct Packed<T>(Box<dyn FnOnce() -> T + Send>);

impl<T> Packed<T> {
    pub(crate) fn unpack(self) -> T {
        self.0()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Send + 'static> CrossThread<Plain> for T {
    fn pack(self) -> Packed<T> {
        Packed(Box::new(move || self))
    }
}

impl CrossThread<Actix> for HttpResponse {
    fn pack(self) -> Packed<Self> {
        let parts = ResponseParts::of(self);
        Packed(Box::new(move || parts.map_or_else(Self::from_error, ResponseParts::join)))
    }
}

impl CrossThread<Actix> for actix_web::Error {
    fn pack(self) -> Packed<Self> {
        let (text, parts) = (self.to_string(), ResponseParts::of(HttpResponse::from_error(self)));
        Packed(Box::new(move || match parts {
            Ok(parts) => InternalError::from_response(text, parts.join()).into(),
            Err(ours) => ours.into(),
        }))
    }
}

/// A response in a form that is `Send`.
pub(crate) struct ResponseParts(StatusCode, HeaderMap, Bytes);

impl ResponseParts {
    /// One of our own errors comes back as itself, since the middleware must still know it.
    pub(crate) fn of(response: HttpResponse) -> Result<Self, Error> {
        if let Some(ours) = response.error().and_then(|error| error.as_error::<Error>()) {
            return Err(ours.clone());
        }
        let (mut head, body) = response.into_parts();
        let streams = |_| Error::misuse("a streamed response cannot be made on another thread");
        let body = body.try_into_bytes().map_err(streams)?;
        Ok(Self(head.status(), std::mem::take(head.headers_mut()), body))
    }

    pub(crate) fn join(self) -> HttpResponse {
        let mut response = HttpResponse::with_body(self.0, self.2.boxed());
        *response.headers_mut() = self.1;
        response
    }
}
