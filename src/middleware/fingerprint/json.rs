//! Hashing JSON without regard to member order, white space or string escapes.
//!
//! serde_json checks the text. Walking it is left to this module, because serde_json keeps a
//! number's digits only with a feature that would change the application's own parsing.

use sha2::{Digest as _, Sha256};

use crate::engine::seal::Digest;

const MAX_DEPTH: usize = 128;
/// An object longer than this is replaced by its digest, so nesting copies no byte twice.
const MAX_INLINE: usize = 256;

/// `None` unless `text` is JSON.
pub(super) fn digest(text: &[u8]) -> Option<Digest> {
    serde_json::from_slice::<serde::de::IgnoredAny>(text).ok()?;
    let mut walk = Walk {
        rest: text,
        canonical: Vec::with_capacity(text.len()),
        members: Vec::new(),
        sorted: Vec::new(),
    };
    walk.value(0)?;
    Some(Sha256::digest(walk.canonical).into())
}

struct Walk<'a> {
    rest: &'a [u8],
    /// Compact JSON with a comma after every value, members sorted, and strings as serde_json
    /// writes them.
    canonical: Vec<u8>,
    /// For the members of the open objects: where each starts, its name ends, and it ends.
    members: Vec<[usize; 3]>,
    sorted: Vec<u8>,
}

impl Walk<'_> {
    /// The next byte that is no white space or separator.
    fn peek(&mut self) -> Option<u8> {
        let start = self.rest.iter().position(|byte| !b" \t\r\n,:".contains(byte))?;
        self.rest = &self.rest[start..];
        self.rest.first().copied()
    }

    fn copy(&mut self, length: usize) -> Option<()> {
        self.canonical.extend_from_slice(self.rest.split_off(..length)?);
        Some(())
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        match self.peek()? {
            b'[' | b'{' if depth == MAX_DEPTH => return None,
            b'"' => self.string()?,
            b'{' => self.object(depth + 1)?,
            b'[' => {
                self.copy(1)?;
                while self.peek()? != b']' {
                    self.value(depth + 1)?;
                }
                self.copy(1)?;
            }
            _ => {
                let end = self.rest.iter().position(|byte| b" \t\r\n,]}".contains(byte));
                self.copy(end.unwrap_or(self.rest.len()))?;
            }
        }
        self.canonical.push(b',');
        Some(())
    }

    fn string(&mut self) -> Option<()> {
        let (mut end, mut escaped) = (1, false);
        loop {
            end += memchr::memchr2(b'"', b'\\', self.rest.get(end..)?)?;
            if self.rest[end] == b'"' {
                break;
            }
            (end, escaped) = (end + 2, true);
        }
        if !escaped {
            return self.copy(end + 1);
        }
        let text: String = serde_json::from_slice(self.rest.split_off(..=end)?).ok()?;
        serde_json::to_writer(&mut self.canonical, &text).ok()
    }

    fn object(&mut self, depth: usize) -> Option<()> {
        self.copy(1)?;
        let (start, outer_members) = (self.canonical.len(), self.members.len());
        while self.peek()? != b'}' {
            let name_start = self.canonical.len();
            self.string()?;
            let name_end = self.canonical.len();
            self.value(depth)?;
            self.members.push([name_start, name_end, self.canonical.len()]);
        }
        // Stable, since parsers differ on which of two equal names wins.
        self.members[outer_members..]
            .sort_by_key(|&[start, name_end, _]| &self.canonical[start..name_end]);
        self.sorted.clear();
        for [start, _, end] in self.members.drain(outer_members..) {
            self.sorted.extend_from_slice(&self.canonical[start..end]);
        }
        self.canonical.truncate(start);
        if self.sorted.len() > MAX_INLINE {
            self.canonical.push(b'#');
            self.canonical.extend(Sha256::digest(&self.sorted));
        } else {
            self.canonical.extend_from_slice(&self.sorted);
        }
        self.copy(1)
    }
}
