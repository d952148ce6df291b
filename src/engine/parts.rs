//! A few bits for each part of a request, so that a 422 can say which part differs.
//!
//! They are kept, masked, in the nonce of the sealed answer. There they cost no space, and a
//! release that does not know them passes over them. This is stored format.

use sha2::{Digest, Sha256};

const NAMES: [&str; 5] = ["route", "query", "media type", "headers", "body"];
const BITS: usize = 9;
const ONE_PART: u64 = (1 << BITS) - 1;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Parts(u64);

impl Parts {
    /// How much of a nonce they take.
    pub(super) const BYTES: usize = 6;

    /// Takes the parts in the order of [`NAMES`], each as pieces to be joined.
    pub(crate) fn of(parts: [&[&[u8]]; 5]) -> Self {
        let tag = |pieces: &[&[u8]]| {
            let digest = pieces.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
            u64::from(u16::from_be_bytes([digest[0], digest[1]])) & ONE_PART
        };
        Self(parts.iter().rev().fold(0, |tags, part| tags << BITS | tag(part)))
    }

    /// Without the key, and so the mask, the bytes say nothing about the request.
    pub(super) fn masked(self, mask: &[u8; 32]) -> [u8; Self::BYTES] {
        std::array::from_fn(|index| self.0.to_le_bytes()[index] ^ mask[index])
    }

    /// The names of the parts that differ from those in `stored`, if they can be told.
    pub(super) fn differences(self, stored: &[u8], mask: &[u8; 32]) -> Option<String> {
        let pairs = stored.first_chunk::<{ Self::BYTES }>()?.iter().zip(self.masked(mask));
        let changed =
            pairs.rev().fold(0, |bits, (theirs, ours)| bits << 8 | u64::from(theirs ^ ours));
        let differs = |index: &usize| changed >> (index * BITS) & ONE_PART != 0;
        let names: Vec<_> = (0..NAMES.len()).filter(differs).map(|index| NAMES[index]).collect();
        // A nonce that holds no parts is random, and so differs nearly everywhere.
        let holds_parts = changed >> (NAMES.len() * BITS) == 0 && names.len() < NAMES.len() - 1;
        (holds_parts && !names.is_empty()).then(|| names.join(" and "))
    }
}
