//! The two ways in which connecting fails. Neither may repeat a URL, which can hold a password.

use std::error::Error;

use crate::store::{StoreError, StoreErrorKind};

pub(crate) fn invalid(why: impl Into<Box<dyn Error + Send + Sync>>) -> StoreError {
    StoreError::new(StoreErrorKind::InvalidUrl, why)
}

pub(crate) fn unreachable(why: impl Into<Box<dyn Error + Send + Sync>>) -> StoreError {
    StoreError::new(StoreErrorKind::Unreachable, why)
}
