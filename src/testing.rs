//! Help for an application's own tests. Turn the feature on in `[dev-dependencies]` only.
//!
//! [`crash_at_each_wait`] proves that a handler survives a crash. [`middleware`] and [`claim`]
//! give a [`Claim`] to a handler in a test that is about something else.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use actix_http::Request;
use actix_web::{
    HttpMessage,
    body::{MessageBody, to_bytes},
    dev::{Service, ServiceResponse},
    http::StatusCode,
    test::TestRequest,
};
use bytes::Bytes;
use futures_util::FutureExt;

use crate::{
    engine::{crash::CrashPlan, settings::Abandoned},
    key::{IdempotencyKey, KEY_HEADER, RECORDED_HEADER, REPLAYED_HEADER},
    middleware::{Claim, Idempotency, Principal},
    runtime,
    store::MemoryStore,
};

/// A handler that waits more often than this is taken to wait without end.
const MAX_WAITS: usize = 1_000;
/// How often a caller repeats a request that keeps failing.
const MAX_FAILURES: usize = 3;
/// How often, and how far apart, it repeats one that it is told to retry.
const MAX_RETRIES: usize = 1_000;
const PAUSE: Duration = Duration::from_millis(5);

/// Middleware on an empty [`MemoryStore`], with one caller: `App::new().wrap(testing::middleware())`.
///
/// It has [`Abandoned::RunAgain`], so that a crash test finds each effect that a rerun would repeat.
pub fn middleware() -> Idempotency {
    let builder = Idempotency::builder(MemoryStore::new(), Principal::single_tenant());
    builder.on_abandoned(Abandoned::RunAgain).build().expect("the default settings are valid")
}

/// The claim of a request with no key, for a test that calls a handler directly.
pub fn claim() -> Claim {
    Claim::without_key(&middleware(), TestRequest::post().to_http_request())
}

/// One operation, after its crash and its retries.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Round {
    /// Counts the operations from 1, this one included.
    pub number: usize,
    /// The operation's key.
    pub key: IdempotencyKey,
    /// The status of its last answer.
    pub status: StatusCode,
    /// The body of its last answer.
    pub body: Bytes,
}

/// What went wrong, and after which crash.
#[derive(thiserror::Error)]
#[error("{}: {problem}", self.when())]
#[non_exhaustive]
pub struct CrashFailure {
    /// The wait at which the handler was stopped, from 1; 0 for the first round, which has no crash.
    pub point: usize,
    /// Whether the handler had returned, and only its record was left to write.
    pub had_returned: bool,
    /// The check's panic message, or what the retries got.
    pub problem: String,
}

impl CrashFailure {
    fn when(&self) -> String {
        match (self.point, self.had_returned) {
            (0, _) => "with no crash".into(),
            (point, false) => format!("after a crash at point {point}, where the handler waits"),
            (point, true) => format!("after a crash at point {point}, as the handler returned"),
        }
    }
}

/// As `Display`, since a test shows it through `unwrap`.
impl std::fmt::Debug for CrashFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

/// Runs `request` again and again under new keys, and returns how many crashes it tried.
///
/// The first round has no crash. Each later one stops the handler at the next point where it waits,
/// retries with the same key and no wait for a lease, and calls `check`. It fails if `check`
/// panics, or if the retries end in another status than the first round's. A 409
/// `outcome_unknown` is left for `check` to judge.
///
/// `request` gets the round's number, and must make the same request for the same number. The
/// `Idempotency-Key` header is added to it. Data stays from round to round.
///
/// ```
/// use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
/// use actix_web::{App, test, web};
/// use actix_web_idempotency::testing;
///
/// static MAILS: AtomicUsize = AtomicUsize::new(0);
///
/// # actix_web::rt::System::new().block_on(async {
/// let mail = async || MAILS.fetch_add(1, SeqCst).to_string();
/// let app = App::new().wrap(testing::middleware()).route("/mail", web::post().to(mail));
/// let app = test::init_service(app).await;
///
/// let tested = testing::crash_at_each_wait(
///     &app,
///     |_| test::TestRequest::post().uri("/mail"),
///     async |round| assert_eq!(MAILS.load(SeqCst), round.number, "one mail each"),
/// );
/// // This handler makes its effect in no step, so a crash repeats it.
/// assert!(tested.await.unwrap_err().problem.contains("one mail each"));
/// # });
/// ```
pub async fn crash_at_each_wait<S, B>(
    app: &S,
    request: impl Fn(usize) -> TestRequest,
    mut check: impl AsyncFnMut(&Round),
) -> Result<usize, CrashFailure>
where
    S: Service<Request, Response = ServiceResponse<B>, Error = actix_web::Error>,
    B: MessageBody + 'static,
{
    let mut usual_status = None;
    for point in 0..=MAX_WAITS {
        let (number, key) = (point + 1, IdempotencyKey::random());
        let keyed = || request(number).insert_header((KEY_HEADER, key.clone())).to_request();
        let plan = CrashPlan { at: point, started: Arc::default(), stopped: Arc::default() };
        if point > 0 {
            let doomed = keyed();
            doomed.extensions_mut().insert(plan.clone());
            send(app, doomed).await;
        }
        let stopped = plan.stopped.get();
        if let Some((claim, _)) = stopped {
            // A blocking transaction runs on until its closure returns.
            claim.wait_until_idle().await;
        }
        let had_returned = stopped.is_some_and(|(_, had_returned)| *had_returned);
        let fail = |problem| CrashFailure { point, had_returned, problem };

        let (status, body) = send_until_settled(app, keyed).await;
        let is_unknown = body.windows(15).any(|text| text == b"outcome_unknown");
        let usual = *usual_status.get_or_insert(status);
        if status.is_server_error() || status != usual && !is_unknown {
            return Err(fail(format!("the retries end in {status}: {}", body.escape_ascii())));
        }
        let round = Round { number, key: key.clone(), status, body };
        if let Err(panic) = AssertUnwindSafe(check(&round)).catch_unwind().await {
            let message = panic.downcast_ref::<String>().map(String::as_str);
            let message = message.or(panic.downcast_ref::<&str>().copied());
            return Err(fail(message.unwrap_or("the check panicked").to_owned()));
        }
        match stopped {
            None if point > 0 && plan.started.get().is_none() => {
                return Err(fail(format!("no handler ran under a claim; the answer was {status}")));
            }
            // This run ended before its crash was due.
            None if point > 0 => return Ok(point - 1),
            _ => {}
        }
    }
    let problem = "the handler never stops waiting".to_owned();
    Err(CrashFailure { point: MAX_WAITS, had_returned: false, problem })
}

async fn send_until_settled<S, B>(app: &S, request: impl Fn() -> Request) -> (StatusCode, Bytes)
where
    S: Service<Request, Response = ServiceResponse<B>, Error = actix_web::Error>,
    B: MessageBody + 'static,
{
    let (mut failures, mut retries) = (0, 0);
    loop {
        let (status, asks_to_wait, body) = send(app, request()).await;
        match asks_to_wait {
            true => retries += 1,
            false if status.is_server_error() => failures += 1,
            false => return (status, body),
        }
        if failures == MAX_FAILURES || retries == MAX_RETRIES {
            return (status, body);
        }
        runtime::sleep(PAUSE).await;
    }
}

/// The answer's status, whether it has `Retry-After`, and its body.
async fn send<S, B>(app: &S, request: Request) -> (StatusCode, bool, Bytes)
where
    S: Service<Request, Response = ServiceResponse<B>, Error = actix_web::Error>,
    B: MessageBody + 'static,
{
    let response = match app.call(request).await {
        Ok(response) => response.map_into_boxed_body().into_parts().1,
        Err(error) => error.error_response(),
    };
    let status = response.status();
    let is_final = status.is_success()
        || [REPLAYED_HEADER, RECORDED_HEADER]
            .iter()
            .any(|name| response.headers().contains_key(*name));
    let asks_to_wait = !is_final && response.headers().contains_key("retry-after");
    (status, asks_to_wait, to_bytes(response.into_body()).await.unwrap_or_default())
}
