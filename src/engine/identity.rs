//! Who asks for what: principals, record ids and the digests behind them.
//!
//! All of it is stored format. A change here forgets every stored key.

use std::{borrow::Cow, rc::Rc, sync::Arc};

use percent_encoding::{CONTROLS, percent_encode};
use sha2::{Digest as _, Sha256};

use super::{
    parts::Parts,
    seal::{Digest, Seal},
};
use crate::{key::IdempotencyKey, store::RecordId};

/// SHA-256 over fields that each follow their length, so that none can run into the next.
#[derive(Debug, Default, Clone)]
pub struct Fields(Sha256);

impl Fields {
    pub(crate) fn push(&mut self, field: impl AsRef<[u8]>) -> &mut Self {
        self.0.update((field.as_ref().len() as u64).to_be_bytes());
        self.0.update(field);
        self
    }

    pub(crate) fn finish(&mut self) -> Digest {
        self.0.finalize_reset().into()
    }
}

/// An id for the caller that never changes: a string, an integer, a UUID or its bytes, or a tuple of them.
///
/// `None`, an empty string, or a tuple that holds either, is an unknown caller. An integer is
/// the same caller as its decimal text, so widening an id's type forgets no key.
pub trait PrincipalId {
    /// Hashes the parts, and says whether all are present.
    #[doc(hidden)]
    fn hash_into(&self, fields: &mut Fields) -> bool;
}

macro_rules! principal_ids {
    ($this:ident => $bytes:expr; $($type:ty),+) => {$(
        impl PrincipalId for $type {
            fn hash_into(&self, fields: &mut Fields) -> bool {
                let $this = self;
                let bytes = $bytes;
                fields.push(&bytes);
                !bytes.is_empty()
            }
        }
    )+};
}
principal_ids!(text => text.as_bytes(); str, String, Cow<'_, str>, uuid::Uuid);
principal_ids!(bytes => bytes; [u8], Vec<u8>, [u8; 16], [u8; 32]);
principal_ids!(number => number.to_string(); u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

macro_rules! pointer_ids {
    ($($type:ty),+) => {$(
        impl<T: PrincipalId + ?Sized> PrincipalId for $type {
            fn hash_into(&self, fields: &mut Fields) -> bool {
                T::hash_into(self, fields)
            }
        }
    )+};
}
pointer_ids!(&T, Box<T>, Rc<T>, Arc<T>);

macro_rules! tuple_ids {
    ($(($($part:ident $index:tt),+))+) => {$(
        impl<$($part: PrincipalId),+> PrincipalId for ($($part,)+) {
            fn hash_into(&self, fields: &mut Fields) -> bool {
                $(self.$index.hash_into(fields))&&+
            }
        }
    )+};
}
tuple_ids!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));

impl<T: PrincipalId> PrincipalId for Option<T> {
    fn hash_into(&self, fields: &mut Fields) -> bool {
        self.as_ref().is_some_and(|id| id.hash_into(fields))
    }
}

/// Whose keys a key is among.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Caller {
    Named(Digest),
    /// The only caller there is.
    Sole,
    /// Told from other unknown callers by the request alone.
    Anonymous,
}

impl Caller {
    pub(crate) fn named(id: &impl PrincipalId) -> Option<Self> {
        let mut fields = Fields::default();
        id.hash_into(&mut fields).then(|| Self::Named(fields.finish()))
    }
}

/// All that identifies an operation.
pub(crate) struct Identity<'a> {
    pub(crate) namespace: &'a str,
    /// `http` or `manager`.
    pub(crate) kind: &'static str,
    pub(crate) caller: Caller,
    /// The method and canonical path, or two empty fields where keys span routes.
    pub(crate) route: [&'a [u8]; 2],
    pub(crate) key: &'a IdempotencyKey,
    pub(crate) fingerprint: Digest,
    pub(crate) parts: Option<Parts>,
}

/// An operation as the store may know it, with the keys to its record.
pub(crate) struct Operation {
    pub(crate) seal: Seal,
    pub(super) caller: Caller,
    pub(super) key_digest: i64,
    pub(super) method: String,
    pub(super) path: String,
}

impl Operation {
    /// `method` and `path` are what operators will see.
    pub(crate) fn new(identity: &Identity<'_>, method: &str, path: &str) -> Arc<Self> {
        let mut id = Fields::default();
        id.push(identity.namespace).push(identity.kind);
        match &identity.caller {
            Caller::Named(digest) => id.push("named").push(digest),
            Caller::Sole => id.push("sole").push(""),
            Caller::Anonymous => id.push("anonymous").push(identity.fingerprint),
        };
        id.push(identity.route[0]).push(identity.route[1]).push(identity.key);
        let id = RecordId(id.finish());
        let mut seal = Seal::for_request(id, identity.key, &identity.fingerprint);
        seal.parts = identity.parts;
        Arc::new(Self {
            seal,
            caller: identity.caller,
            key_digest: key_digest(Some(id), identity.key),
            method: printable(method),
            path: printable(path),
        })
    }

    /// Stands in for the operation of a request that has no key.
    pub(crate) fn random() -> Arc<Self> {
        let key = IdempotencyKey::random();
        let seal = Seal::for_row(RecordId([0; 32]), &key, [0; 32]);
        let (method, path) = Default::default();
        Arc::new(Self { seal, caller: Caller::Anonymous, key_digest: 0, method, path })
    }

    pub(crate) fn id(&self) -> RecordId {
        self.seal.id
    }
}

/// Lets an operator who has the key find its rows. With the row's id as `salt`, one guess tests
/// one row. Rows from release 0.1 have no salt.
pub(crate) fn key_digest(salt: Option<RecordId>, key: &IdempotencyKey) -> i64 {
    let mut fields = Fields::default();
    fields.push("key").push(key);
    if let Some(id) = salt {
        fields.push(id.0);
    }
    let digest = fields.finish();
    i64::from_be_bytes(std::array::from_fn(|index| digest[index]))
}

fn printable(text: &str) -> String {
    let mut text = percent_encode(text.as_bytes(), CONTROLS).to_string();
    text.truncate(1024);
    text
}
