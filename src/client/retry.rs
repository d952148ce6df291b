//! Repeating a keyed request until its answer arrives whole.

use std::time::{Duration, Instant, SystemTime};

use actix_web::http::header::HttpDate;
use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use http::{Extensions, HeaderMap, HeaderName, StatusCode, header::RETRY_AFTER};
use reqwest::{Request, Response, Url};
use reqwest_middleware::{
    ClientBuilder, ClientWithMiddleware, Error, Middleware, Next, RequestBuilder,
};

use super::{
    buffer::read_ahead,
    keys::{KeyLayer, same_origin_redirects, scope_redirects},
};
use crate::{
    IdempotencyKey,
    key::{RECORDED_HEADER, REPLAYED_HEADER, RETRYABLE_HEADER},
};

/// Retries requests that carry a key, in their extensions or their header.
///
/// It retries after a connection error, a timeout or a response cut short, and after an error
/// that the server marks as retryable. With no mark, it retries a gateway's 502, 503 or 504, a 425,
/// a 429 and a 4xx with `Retry-After`. Any other unmarked 5xx or 408 may be a handler's whose header
/// was removed, so it is not retried. It honours `Retry-After`.
///
/// It returns a response only if that tells what became of the operation, and otherwise
/// [`GaveUp`]: after a handler's 5xx that is not safe to retry, say, or when a 401 follows an
/// attempt whose answer was lost.
///
/// A body that cannot be cloned, such as a stream or a multipart form, is sent once; use
/// [`send`](Self::send) for those. Set a timeout on the client too, so that a silent connection
/// does not use up the deadline.
#[derive(Debug, Clone)]
pub struct RetryLayer {
    key: KeyLayer,
    deadline: Duration,
    pauses: ExponentialBuilder,
    max_buffered_bytes: usize,
}

/// The operation may or may not have happened, so keep its key.
///
/// If [`retryable`](Self::retryable) is set, send it again later with that key, until a response
/// [is final](super::ResponseExt::is_final).
#[derive(Debug, thiserror::Error)]
#[error("gave up on a keyed request at attempt {attempts}; it may have taken effect")]
#[non_exhaustive]
pub struct GaveUp {
    /// The operation's key.
    pub key: IdempotencyKey,
    /// How often it was sent.
    pub attempts: u32,
    /// False if a retry may be unsafe, or the server said that it is of no use. Check the operation's
    /// effect, or ask the API's operator, before you send it again.
    pub retryable: bool,
    /// The status of the last attempt that ended, if it got one.
    pub status: Option<StatusCode>,
    /// That attempt's headers.
    pub headers: HeaderMap,
    /// That attempt's body, as far as [`RetryLayer::max_buffered_bytes`] let it be read.
    pub body: Bytes,
    /// The error of the last attempt that ended or could not be built, if it had one.
    #[source]
    pub error: Option<Error>,
}

impl GaveUp {
    /// Finds it in the error of a request's `send()`.
    pub fn within(error: &Error) -> Option<&Self> {
        match error {
            Error::Middleware(error) => error.downcast_ref(),
            Error::Reqwest(_) => None,
        }
    }
}

/// Marks a request that [`RetryLayer::send`] already retries.
#[derive(Clone)]
struct Retried;

impl Default for RetryLayer {
    fn default() -> Self {
        let layer = Self {
            key: KeyLayer::new(),
            deadline: Duration::from_secs(120),
            pauses: ExponentialBuilder::new().with_jitter().without_max_times(),
            max_buffered_bytes: 16 << 20,
        };
        layer.backoff(Duration::from_millis(100), Duration::from_secs(4))
    }
}

impl RetryLayer {
    /// A layer with the default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Builds a client that has this layer and keeps keys from following a redirect to another
    /// origin. That replaces the redirect policy of `http` with [`same_origin_redirects`].
    ///
    /// To add layers, pass the client to [`ClientBuilder::from_client`].
    pub fn client(self, http: reqwest::ClientBuilder) -> reqwest::Result<ClientWithMiddleware> {
        Ok(ClientBuilder::new(http.redirect(same_origin_redirects()).build()?).with(self).build())
    }

    /// The header that carries the key. Default: `Idempotency-Key`.
    #[must_use]
    pub fn header_name(self, header: HeaderName) -> Self {
        Self { key: self.key.header_name(header), ..self }
    }

    /// The time for all attempts together. Default: 2 minutes, which outlasts the lease of a
    /// server that has crashed.
    #[must_use]
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// The pause between attempts, which doubles from `first` to `longest`. Jitter adds up to
    /// as much again. Default: 100 ms to 4 s.
    #[must_use]
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { pauses: self.pauses.with_min_delay(first).with_max_delay(longest), ..self }
    }

    /// How much of a response is read before it is returned, to see whether it is cut short.
    /// Default: 16 MiB. The rest streams; zero suits responses that should stream throughout.
    #[must_use]
    pub fn max_buffered_bytes(self, max_buffered_bytes: usize) -> Self {
        Self { max_buffered_bytes, ..self }
    }

    /// The same retries for a request that `build` makes anew for each attempt.
    ///
    /// Dropping the future stops them, and leaves it open whether the operation happened.
    pub async fn send<Fut>(
        &self,
        key: IdempotencyKey,
        mut build: impl FnMut() -> Fut,
    ) -> Result<Response, Error>
    where
        Fut: Future<Output = std::io::Result<RequestBuilder>>,
    {
        let mut retries = Retries::new(self, key.clone());
        loop {
            let prepared = build().await.map_err(Error::middleware).and_then(|mut builder| {
                let mut extensions = std::mem::take(builder.extensions());
                extensions.insert(key.clone());
                extensions.insert(Retried);
                let (client, request) = builder.build_split();
                let mut request = request?;
                self.key.apply(&mut request, &mut extensions)?;
                Ok((client, request, extensions))
            });
            let (client, request, mut extensions) =
                prepared.map_err(|error| retries.fail(error))?;
            let url = request.url().clone();
            let send =
                scope_redirects(true, client.execute_with_extensions(request, &mut extensions));
            if let Some(answer) = retries.attempt(&url, send).await? {
                return Ok(answer);
            }
        }
    }
}

#[async_trait::async_trait]
impl Middleware for RetryLayer {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        // A retry without the header would be unsafe, so this does not count on a key layer.
        self.key.apply(&mut request, extensions)?;
        let key = request
            .headers()
            .get(&self.key.header)
            .filter(|_| extensions.get::<Retried>().is_none());
        if let Some(key) =
            key.and_then(|key| IdempotencyKey::from_header_value(key.as_bytes()).ok())
        {
            let mut retries = Retries::new(self, key);
            while let Some(copy) = request.try_clone() {
                let send = self.key.run(copy, extensions, next.clone());
                if let Some(answer) = retries.attempt(request.url(), send).await? {
                    return Ok(answer);
                }
            }
        }
        self.key.run(request, extensions, next).await
    }
}

struct Retries<'a> {
    layer: &'a RetryLayer,
    started: Instant,
    pauses: backon::ExponentialBackoff,
    /// Whether an attempt so far may have had its effect.
    open: bool,
    /// What the caller gets if there is no further attempt.
    last: GaveUp,
}

impl<'a> Retries<'a> {
    fn new(layer: &'a RetryLayer, key: IdempotencyKey) -> Self {
        let (headers, body) = Default::default();
        let last =
            GaveUp { key, attempts: 0, retryable: true, status: None, headers, body, error: None };
        Self { layer, started: Instant::now(), pauses: layer.pauses.build(), open: false, last }
    }

    /// The answer, or `None` once it is time for the next attempt.
    async fn attempt(
        &mut self,
        url: &Url,
        send: impl Future<Output = Result<Response, Error>>,
    ) -> Result<Option<Response>, Error> {
        self.last.attempts += 1;
        match tokio::time::timeout(self.time_left(), self.receive(url, send)).await {
            Ok(Ok((Verdict::Answer, response))) => return Ok(Some(response)),
            Ok(Ok((Verdict::Retry, _))) => {}
            Ok(Err(error)) if is_transient(&error) && self.last.retryable => {
                self.open |= !error.is_connect();
                self.last.error = Some(error);
            }
            Ok(Err(error)) => return Err(self.fail(error)),
            Ok(Ok((Verdict::GiveUp, _))) | Err(_) => return Err(self.give_up()),
        }
        let pause = self.pauses.next().max(retry_after(&self.last.headers)).unwrap_or_default();
        if pause >= self.time_left() {
            return Err(self.give_up());
        }
        tokio::time::sleep(pause).await;
        Ok(None)
    }

    async fn receive(
        &mut self,
        url: &Url,
        send: impl Future<Output = Result<Response, Error>>,
    ) -> Result<(Verdict, Response), Error> {
        let sent = send.await;
        let last = &mut self.last;
        (last.status, last.headers, last.body, last.error) = Default::default();
        let response = sent?;
        let status = response.status();
        (last.status, last.headers) = (Some(status), response.headers().clone());

        // Only the path tells, since an inner layer may choose the host or sign the query.
        let redirected = url.path() != response.url().path();
        let is_failure = status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT;
        // A 409 may be an attempt in flight, or one whose outcome is unknown.
        let may_have_run = is_failure || status == StatusCode::CONFLICT;
        let is_gateway_status = matches!(status.as_u16(), 502..=504);
        let asks_for_retry = matches!(status.as_u16(), 425 | 429)
            || status.is_client_error() && last.headers.contains_key(RETRY_AFTER);
        let allows_retry = |marked: Option<bool>| match marked {
            Some(is_retryable) => is_retryable || !may_have_run,
            None => is_gateway_status || !is_failure,
        };
        // Noted before the body is read, since a cut one must not bring a retry.
        let marked = last.headers.get(RETRYABLE_HEADER).map(|value| value == "true");
        last.retryable = allows_retry(marked);

        // A rejection must be read to be known, whatever the limit.
        let is_error = status.as_u16() >= 400;
        let least = if is_error { 4096 } else { 0 };
        let (response, body) =
            read_ahead(response, self.layer.max_buffered_bytes.max(least)).await?;
        let marked = marked.or_else(|| is_error.then(|| retryable_member(&body))?);
        last.body = body;
        last.retryable = allows_retry(marked);

        let recorded =
            [REPLAYED_HEADER, RECORDED_HEADER].iter().any(|mark| last.headers.contains_key(*mark));
        let verdict = match status.as_u16() {
            _ if recorded => Verdict::Answer,
            // A gateway's redirect may end at a login page.
            ..300 if !redirected => Verdict::Answer,
            _ if !last.retryable => Verdict::GiveUp,
            400.. if marked == Some(true) => Verdict::Retry,
            _ if marked.is_none() && (is_gateway_status || asks_for_retry) => Verdict::Retry,
            // The redirect itself may have been the handler's answer.
            ..300 | 400.. if redirected => Verdict::GiveUp,
            _ if self.open => Verdict::GiveUp,
            _ => Verdict::Answer,
        };
        self.open |= may_have_run || redirected;
        Ok((verdict, response))
    }

    fn time_left(&self) -> Duration {
        self.layer.deadline.saturating_sub(self.started.elapsed())
    }

    /// Ends with an error that no retry would cure. What was sent may still have had its effect.
    fn fail(&mut self, error: Error) -> Error {
        let was_answered = self.last.status.is_some() || error.is_redirect() || error.is_status();
        if !self.open && !was_answered {
            return error;
        }
        self.last.error = Some(error);
        self.give_up()
    }

    fn give_up(&mut self) -> Error {
        let blank = Self::new(self.layer, self.last.key.clone()).last;
        Error::middleware(std::mem::replace(&mut self.last, blank))
    }
}

enum Verdict {
    Answer,
    Retry,
    GiveUp,
}

fn is_transient(error: &Error) -> bool {
    error.is_connect()
        || error.is_timeout()
        || error.is_request()
        || error.is_body()
        || error.is_decode()
}

/// What the body of one of the middleware's rejections says.
fn retryable_member(body: &[u8]) -> Option<bool> {
    let problem: serde_json::Value = serde_json::from_slice(body).ok()?;
    problem["retryable"].as_bool().filter(|_| problem["error"]["type"] == "idempotency_error")
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    value.parse().map(Duration::from_secs).ok().or_else(|| {
        SystemTime::from(value.parse::<HttpDate>().ok()?).duration_since(SystemTime::now()).ok()
    })
}
