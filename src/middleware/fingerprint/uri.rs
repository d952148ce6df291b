//! One spelling for each path and query.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// Decodes, to bytes, the escapes that the router decodes. `%25`, `%2F` and `%2B` stay, and a
/// stray `%` is doubled so that it cannot join what follows into one of them.
pub(crate) fn canonical_path(path: &str) -> Vec<u8> {
    let mut pieces = path.as_bytes().split(|&byte| byte == b'%');
    let mut canonical = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let mut byte = [0];
        let escape = piece
            .split_at_checked(2)
            .filter(|(hex, _)| hex::decode_to_slice(hex, &mut byte).is_ok());
        canonical.extend_from_slice(match (escape, &byte) {
            (None, _) => b"%%",
            (_, b"%") => b"%25",
            (_, b"/") => b"%2F",
            (_, b"+") => b"%2B",
            _ => &byte,
        });
        canonical.extend_from_slice(escape.map_or(piece, |(_, rest)| rest));
    }
    canonical
}

/// The decoded names and values, stably sorted by name, each after its length.
pub(crate) fn canonical_query(query: &str) -> Vec<u8> {
    let query = query.replace('+', " ");
    let decode = |text| Cow::from(percent_decode_str(text));
    let pairs = query.split('&').filter(|pair| !pair.is_empty());
    let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let mut pairs: Vec<_> = pairs.map(|(name, value)| [decode(name), decode(value)]).collect();
    pairs.sort_by(|[left, _], [right, _]| left.cmp(right));
    let mut canonical = Vec::new();
    for field in pairs.as_flattened() {
        canonical.extend((field.len() as u64).to_be_bytes());
        canonical.extend_from_slice(field);
    }
    canonical
}
