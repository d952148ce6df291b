//! A handler's handle on its claim.

use std::{
    cell::OnceCell,
    future::{Ready, ready},
    ops::Deref,
    rc::Rc,
    sync::Arc,
};

use actix_web::{FromRequest, HttpMessage, HttpRequest, dev::Payload};

use super::config::{Config, Idempotency};
use crate::{
    engine::{claim::ClaimState, error::Error, identity::Operation},
    key::IdempotencyKey,
    steps::Steps,
    store::RecordId,
};

/// What the middleware leaves in the extensions of each request that it sees.
pub(super) struct Mark {
    pub(super) idempotency: Rc<Idempotency>,
    /// False if it was skipped, or its method is not covered.
    pub(super) is_covered: bool,
    /// With no key, this is made only if a handler asks for it.
    pub(super) steps: OnceCell<Steps>,
}

/// Lets a handler steer what becomes of its request's key. It has the methods of [`Steps`] too.
///
/// It also extracts on a request with no key, so one handler serves both. On a route that the
/// middleware does not wrap it fails with a logged 500. It holds the `HttpRequest`, so extract
/// it in handlers and not in middleware that runs before routing.
#[derive(Clone)]
#[cfg_attr(not(feature = "diesel-store"), expect(dead_code))]
pub struct Claim {
    pub(super) steps: Steps,
    pub(super) config: Arc<Config>,
    pub(super) request: HttpRequest,
}

impl Deref for Claim {
    type Target = Steps;

    fn deref(&self) -> &Steps {
        &self.steps
    }
}

impl Claim {
    #[cfg(feature = "testing")]
    pub(crate) fn without_key(idempotency: &Idempotency, request: HttpRequest) -> Self {
        let steps = Steps::new(ClaimState::without_row(Operation::random()));
        Self { steps, config: Arc::clone(&idempotency.0), request }
    }

    /// The record id that logs and the binary show; `None` if the request has no key.
    pub fn id(&self) -> Option<RecordId> {
        (self.state.row.is_some() || self.unprotected.is_some()).then(|| self.state.operation.id())
    }

    /// 1 at first, and one more for each run after a 5xx, a crash or another failure that kept the
    /// key. Above 1, an earlier run may have had its effect.
    pub fn attempt(&self) -> u32 {
        self.state.attempt
    }

    /// A key for a call to another service: a UUID that is the same on every attempt, and
    /// differs by `label`. With no key on the request, it is new for each request.
    ///
    /// It does not allow a rerun after a crash; [`Abandoned::RunAgain`](crate::Abandoned::RunAgain)
    /// does. A rerun is harmless only if the call's parameters are the same too; see
    /// [`step_with_key`](Steps::step_with_key).
    pub fn derive_key(&self, label: &str) -> IdempotencyKey {
        self.state.derive_key(label)
    }

    /// Notes durably that the work must not run again. Call it before an effect that cannot be
    /// undone, and go on only if it succeeds.
    ///
    /// From then on any response of the handler's is recorded, a 5xx too. A crash, a panic, a
    /// timeout or one of this crate's retryable errors leaves `outcome_unknown`. It fails inside
    /// the claim's transaction and on a request that runs unprotected. Dropping the future counts
    /// as failing.
    pub async fn forbid_rerun(&self) -> Result<(), Error> {
        self.require_protection()?;
        self.state.forbid_rerun().await
    }

    /// Says that the request may safely run again. Its response is not recorded, and a 5xx tells
    /// the caller to retry. The claim's transaction then rolls back, and fails if its response is
    /// a success.
    ///
    /// It does nothing after a rerun was forbidden, or after that transaction committed.
    pub fn release(&self) {
        self.state.ask_release();
    }
}

impl FromRequest for Claim {
    type Error = Error;
    type Future = Ready<Result<Self, Error>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let without_key = || Steps::new(ClaimState::without_row(Operation::random()));
        let claim = request.extensions().get::<Mark>().map(|mark| Self {
            steps: mark.steps.get_or_init(without_key).clone(),
            config: Arc::clone(&mark.idempotency.0),
            request: request.clone(),
        });
        let unwrapped =
            || Error::misuse("a handler takes a Claim, but no Idempotency wraps its route");
        ready(claim.ok_or_else(unwrapped))
    }
}
