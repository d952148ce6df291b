//! Hashing a multipart body as it arrives, leaving out only its boundary.
//!
//! The body is cut at each delimiter and the pieces are hashed as they are, headers and all. No
//! part is parsed, so no difference that a handler's parser might see is lost.

use memchr::memmem::Finder;
use sha2::{Digest as _, Sha256};

use crate::engine::{identity::Fields, seal::Digest};

/// The end of a body: what follows the last delimiter, with the line break that may end it.
const CLOSE: &[u8] = b"--\r\n";

pub(super) struct Parts {
    delimiter: Finder<'static>,
    /// Bytes that may be the start of a delimiter.
    unread: Vec<u8>,
    pieces: Pieces,
}

#[derive(Default)]
struct Pieces {
    all: Fields,
    count: usize,
    malformed: bool,
    current: Sha256,
    /// The current piece's first bytes: one more than [`CLOSE`] has, at most.
    opening: Vec<u8>,
}

impl Pieces {
    fn extend(&mut self, bytes: &[u8]) {
        self.current.update(bytes);
        self.opening.extend(bytes.iter().take(CLOSE.len() + 1 - self.opening.len()));
    }

    fn cut(&mut self) {
        // The first piece is the preamble. Every other ends its delimiter's line first.
        self.malformed |=
            self.count > 0 && !matches!(self.opening.first(), Some(b'\r' | b' ' | b'\t'));
        self.all.push(self.current.finalize_reset());
        self.opening.clear();
        self.count += 1;
    }
}

impl Parts {
    /// `None` for a boundary far beyond RFC 2046's 70 bytes, since each chunk costs its length.
    pub(super) fn new(boundary: &str) -> Option<Self> {
        (boundary.len() <= 200).then(|| Self {
            delimiter: Finder::new(&format!("\r\n--{boundary}")).into_owned(),
            // The first delimiter needs no line break before it.
            unread: b"\r\n".to_vec(),
            pieces: Pieces::default(),
        })
    }

    pub(super) fn update(&mut self, chunk: &[u8]) {
        self.unread.extend_from_slice(chunk);
        let (mut read, length) = (0, self.delimiter.needle().len());
        for found in self.delimiter.find_iter(&self.unread) {
            self.pieces.extend(&self.unread[read..found]);
            self.pieces.cut();
            read = found + length;
        }
        let safe = self.unread.len().saturating_sub(length - 1).max(read);
        self.pieces.extend(&self.unread[read..safe]);
        self.unread.drain(..safe);
    }

    /// `None` if the body is malformed.
    pub(super) fn finish(self) -> Option<Digest> {
        let mut pieces = self.pieces;
        pieces.extend(&self.unread);
        let closed = pieces.count > 0 && !pieces.malformed && pieces.opening.starts_with(b"--");
        let epilogue = match &pieces.opening[..] {
            b"--" | CLOSE => Digest::default(),
            _ => pieces.current.finalize().into(),
        };
        closed.then(|| pieces.all.push(epilogue).finish())
    }
}
