//! Reading a response's body ahead of the caller, since only that shows it to be cut short.

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use reqwest::{Body, Response, ResponseBuilderExt};

/// Reads the body until it ends or reaches `limit`. Returns an equal response, and what was
/// read.
pub(super) async fn read_ahead(
    mut response: Response,
    limit: usize,
) -> reqwest::Result<(Response, Bytes)> {
    let mut read = BytesMut::new();
    let mut ended = false;
    while !ended && read.len() < limit {
        match response.chunk().await? {
            Some(chunk) => read.extend_from_slice(&chunk),
            None => ended = true,
        }
    }
    let read = read.freeze();

    // The builder is the only way to give a response its URL.
    let mut with_url = http::Response::builder().url(response.url().clone());
    let url = with_url.extensions_mut().map(std::mem::take).unwrap_or_default();
    let mut rebuilt = http::Response::<Body>::from(response).map(|rest| match ended {
        true => Body::from(read.clone()),
        false => {
            let rest = Response::from(http::Response::new(rest)).bytes_stream();
            Body::wrap_stream(stream::iter([Ok(read.clone())]).chain(rest))
        }
    });
    rebuilt.extensions_mut().extend(url);
    Ok((rebuilt.into(), read))
}
