//! Encrypting an answer and authenticating a fingerprint, under the caller's key.

use bytes::{Buf, Bytes};
use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hkdf, hmac,
};

use super::parts::Parts;
use crate::{
    key::IdempotencyKey,
    store::{Record, RecordId},
};

pub(crate) type Digest = [u8; 32];

/// The version of everything that is stored: digests, the seal, and what is inside it.
pub(crate) const FORMAT: i16 = 1;

/// What a retry is told.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    /// Lines of `name:value`, for HTTP.
    pub(crate) head: Bytes,
    /// `None` when omitted.
    pub(crate) body: Option<Bytes>,
}

impl Answer {
    /// Whether the two have the same status and headers, in any order of names.
    pub(crate) fn has_head_of(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|answer| {
            let mut lines: Vec<_> = answer.head.split(|&byte| byte == b'\n').collect();
            lines.sort_by_key(|line| line.split(|&byte| byte == b':').next());
            lines
        });
        self.status == other.status && ours == theirs
    }
}

pub(crate) struct Seal {
    pub(crate) id: RecordId,
    /// The MAC of the request's fingerprint.
    pub(crate) fingerprint: Digest,
    /// Known only for an HTTP request.
    pub(super) parts: Option<Parts>,
    secret: hkdf::Prk,
}

impl Seal {
    /// The seal of a row whose fingerprint's MAC is known.
    pub(crate) fn for_row(id: RecordId, key: &IdempotencyKey, fingerprint: Digest) -> Self {
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, &id.0).extract(key.as_bytes());
        Self { id, fingerprint, parts: None, secret }
    }

    pub(super) fn for_request(id: RecordId, key: &IdempotencyKey, fingerprint: &Digest) -> Self {
        let mut seal = Self::for_row(id, key, [0; 32]);
        let mac = hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA256, &seal.expand(&[b"fingerprint"])),
            fingerprint,
        );
        seal.fingerprint.copy_from_slice(mac.as_ref());
        seal
    }

    fn expand(&self, purpose: &[&[u8]]) -> Digest {
        let mut key = [0; 32];
        let expanded = self.secret.expand(purpose, hkdf::HKDF_SHA256);
        expanded.and_then(|okm| okm.fill(&mut key)).expect("32 bytes are one block of HKDF");
        key
    }

    /// A key that depends only on the record, its key and `label`.
    pub(crate) fn derive_key(&self, label: &str) -> IdempotencyKey {
        let secret = self.expand(&[b"derive:", label.as_bytes()]);
        IdempotencyKey::uuid(std::array::from_fn(|index| secret[index]))
    }

    /// Seals whether the body is kept (1 byte), the head's length (4 bytes), the head and the body.
    pub(crate) fn close(&self, answer: &Answer) -> Bytes {
        let text: [&[u8]; 4] = [
            &[u8::from(answer.body.is_some())],
            &(answer.head.len() as u32).to_be_bytes(),
            &answer.head,
            answer.body.as_deref().unwrap_or_default(),
        ];
        let bound_to = self.bound_to(&answer.status.to_be_bytes(), &self.fingerprint);
        // A key seals a handful of answers at most, so 48 random bits keep their nonces apart.
        let mut nonce: [u8; NONCE_LEN] = rand::random();
        if let Some(parts) = self.parts {
            nonce[..Parts::BYTES].copy_from_slice(&parts.masked(&self.expand(&[b"parts"])));
        }
        encrypt(&self.cipher(b"response"), nonce, bound_to, &text)
    }

    /// The parts in which this request differs from the one whose answer `record` holds.
    pub(super) fn differences(&self, record: &Record) -> Option<String> {
        let parts = self.parts.filter(|_| record.status != 0)?;
        parts.differences(&record.response, &self.expand(&[b"parts"]))
    }

    /// `None` if the row's response, status or fingerprint is not as it was sealed.
    pub(crate) fn open(&self, record: &Record) -> Option<Answer> {
        let bound_to = self.bound_to(&record.status.to_be_bytes(), &record.fingerprint);
        let mut text = decrypt(&self.cipher(b"response"), bound_to, &record.response)?;
        let kept = text.try_get_u8().ok()? == 1;
        let head_len = text.try_get_u32().ok()? as usize;
        let head = (head_len <= text.len()).then(|| text.split_to(head_len))?;
        Some(Answer { status: record.status, head, body: kept.then_some(text) })
    }

    pub(crate) fn close_step(&self, name: &str, value: &[u8]) -> Bytes {
        encrypt(
            &self.cipher(b"step"),
            rand::random(),
            self.bound_to(name.as_bytes(), &self.fingerprint),
            &[value],
        )
    }

    /// `None` if the value was altered, or sealed for another step, request or record.
    pub(crate) fn open_step(&self, name: &str, sealed: &[u8]) -> Option<Bytes> {
        decrypt(&self.cipher(b"step"), self.bound_to(name.as_bytes(), &self.fingerprint), sealed)
    }

    fn cipher(&self, purpose: &[u8]) -> LessSafeKey {
        let key = UnboundKey::new(&AES_256_GCM, &self.expand(&[purpose]));
        LessSafeKey::new(key.expect("AES-256 takes 32 bytes"))
    }

    fn bound_to(&self, status_or_name: &[u8], fingerprint: &[u8]) -> Aad<Vec<u8>> {
        Aad::from([&FORMAT.to_be_bytes(), &self.id.0[..], status_or_name, fingerprint].concat())
    }
}

/// The nonce, the encryption of the joined `text`, and the tag.
fn encrypt(
    cipher: &LessSafeKey,
    nonce: [u8; NONCE_LEN],
    bound_to: Aad<Vec<u8>>,
    text: &[&[u8]],
) -> Bytes {
    let length: usize = text.iter().map(|part| part.len()).sum();
    let mut sealed = Vec::with_capacity(NONCE_LEN + length + AES_256_GCM.tag_len());
    sealed.extend(nonce);
    text.iter().for_each(|part| sealed.extend_from_slice(part));
    let nonce = Nonce::assume_unique_for_key(nonce);
    let tag = cipher.seal_in_place_separate_tag(nonce, bound_to, &mut sealed[NONCE_LEN..]);
    sealed.extend(tag.expect("an answer is far below GCM's 64 GiB").as_ref());
    sealed.into()
}

fn decrypt(cipher: &LessSafeKey, bound_to: Aad<Vec<u8>>, sealed: &[u8]) -> Option<Bytes> {
    let (nonce, sealed) = sealed.split_first_chunk()?;
    let (nonce, mut text) = (Nonce::assume_unique_for_key(*nonce), sealed.to_vec());
    let length = cipher.open_in_place(nonce, bound_to, &mut text).ok()?.len();
    text.truncate(length);
    Some(text.into())
}
