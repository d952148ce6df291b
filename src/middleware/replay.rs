//! Which headers are stored, and how an answer becomes a response again.

use actix_web::{
    HttpResponse,
    body::{BoxBody, SizedStream},
    dev::ResponseHead,
    http::{
        StatusCode,
        header::{
            CONNECTION, CONTENT_SECURITY_POLICY, ETAG, HeaderName, HeaderValue, LAST_MODIFIED,
        },
    },
};
use bytes::Bytes;
use futures_util::stream;

use super::headers::disable_sdk_retries;
use crate::{
    engine::seal::Answer,
    key::{BODY_OMITTED_HEADER, RECORDED_HEADER, REPLAYED_HEADER},
};

/// The server copies each chunk that it is given, outside the replay budget.
const CHUNK_BYTES: usize = 64 << 10;

pub(super) const DEFAULT_HEADERS: [&str; 15] = [
    "content-type",
    "content-encoding",
    "content-language",
    "content-disposition",
    "content-location",
    "location",
    "etag",
    "last-modified",
    "link",
    "cache-control",
    "retry-after",
    "vary",
    "content-range",
    "content-security-policy",
    "x-content-type-options",
];

pub(super) const NEVER_STORED: [&str; 14] = [
    "set-cookie",
    "content-length",
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    RECORDED_HEADER,
    REPLAYED_HEADER,
    BODY_OMITTED_HEADER,
];

/// The status and allowed headers of a response, with its body omitted.
pub(super) fn head_of(response: &ResponseHead, allowed: &[HeaderName]) -> Answer {
    let hop_by_hop = |name: &HeaderName| {
        let listed = response.headers.get_all(CONNECTION);
        let mut listed = listed.flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
        listed.any(|listed| listed.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
    };
    let mut head = Vec::with_capacity(64);
    // A header's name holds no colon, and its value no line feed.
    for (name, value) in &response.headers {
        if allowed.contains(name) && !hop_by_hop(name) {
            for part in [name.as_str().as_bytes(), b":", value.as_bytes(), b"\n"] {
                head.extend_from_slice(part);
            }
        }
    }
    Answer { status: response.status.as_u16(), head: head.into(), body: None }
}

/// `None` if the answer is no HTTP response.
pub(super) fn replay(answer: Answer) -> Option<HttpResponse> {
    let (yes, omitted) = (HeaderValue::from_static("true"), answer.body.is_none());
    let body = in_chunks(answer.body.unwrap_or_default());
    let mut response = HttpResponse::with_body(StatusCode::from_u16(answer.status).ok()?, body);
    let headers = response.headers_mut();
    for line in answer.head.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
        let (name, value) = line.split_at(memchr::memchr(b':', line)?);
        let name = HeaderName::from_bytes(name).ok()?;
        let describes_body = name == ETAG
            || name == LAST_MODIFIED
            || name.as_str().starts_with("content-") && name != CONTENT_SECURITY_POLICY;
        if !(omitted && describes_body) {
            headers.append(
                name,
                HeaderValue::from_maybe_shared(answer.head.slice_ref(&value[1..])).ok()?,
            );
        }
    }
    if omitted {
        headers.insert(HeaderName::from_static(BODY_OMITTED_HEADER), yes.clone());
    }
    headers.insert(HeaderName::from_static(REPLAYED_HEADER), yes);
    if answer.status >= 400 {
        disable_sdk_retries(&mut response);
    }
    Some(response)
}

fn in_chunks(body: Bytes) -> BoxBody {
    let length = body.len();
    if length <= 2 * CHUNK_BYTES {
        return BoxBody::new(body);
    }
    let chunk = move |at| Ok::<_, !>(body.slice(at..length.min(at + CHUNK_BYTES)));
    let chunks = stream::iter((0..length).step_by(CHUNK_BYTES).map(chunk));
    BoxBody::new(SizedStream::new(length as u64, chunks))
}
