//! Spans and metrics. The metrics compile to nothing without the `metrics` feature.
#![cfg_attr(not(feature = "metrics"), allow(unused))]

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::store::AnyStore;

pub(crate) const STORE_ERRORS: &str = "idempotency_store_errors";
pub(crate) const SWEPT: &str = "idempotency_swept";

const WATCH_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy)]
pub(crate) enum Counter {
    RecordFailures,
    BodiesOmitted,
    ClaimsLost,
    Takeovers,
    StoreErrors,
    StepsRun,
    StepsSkipped,
}

/// In the order of [`Counter`].
const NAMES: [&str; 7] = [
    "idempotency_record_failures",
    "idempotency_bodies_omitted",
    "idempotency_claims_lost",
    "idempotency_takeovers",
    STORE_ERRORS,
    "idempotency_steps_run",
    "idempotency_steps_skipped",
];

/// One engine's metrics, labelled with its namespace.
pub(crate) struct Metrics {
    namespace: Arc<str>,
}

impl Metrics {
    /// Shows each counter at zero, or an alert on its increase would miss the first event.
    pub(crate) fn new(namespace: &str) -> Self {
        let metrics = Self { namespace: namespace.into() };
        NAMES.iter().for_each(|name| metrics.add(name, 0));
        for outcome in ["outcome_unknown", "record_unreadable", "steps_changed", "unprotected"] {
            metrics.add_requests(outcome, 0);
        }
        count(SWEPT, 0);
        metrics
    }

    pub(crate) fn count(&self, counter: Counter) {
        self.add(NAMES[counter as usize], 1);
    }

    /// Notes how a keyed request or job ended.
    pub(crate) fn outcome(&self, span: &tracing::Span, outcome: &'static str) {
        span.record("outcome", outcome);
        self.add_requests(outcome, 1);
    }

    pub(crate) fn store_latency(&self, operation: &'static str, started: Instant) {
        #[cfg(feature = "metrics")]
        metrics::histogram!("idempotency_store_seconds", "operation" => operation, "namespace" => self.namespace.clone())
            .record(started.elapsed());
    }

    /// Keeps the gauge of unknown outcomes current, since no retry need come to reveal one.
    pub(crate) fn watch_open_outcomes(&self, store: &Arc<dyn AnyStore>) {
        let store = Arc::downgrade(store);
        #[cfg(feature = "metrics")]
        crate::runtime::spawn(async move {
            while let Some(store) = store.upgrade() {
                if let Ok(Some(records)) = store.count_open().await {
                    waiting(records);
                }
                tokio::time::sleep(WATCH_INTERVAL).await;
            }
        });
    }

    fn add(&self, name: &'static str, by: u64) {
        #[cfg(feature = "metrics")]
        metrics::counter!(name, "namespace" => self.namespace.clone()).increment(by);
    }

    fn add_requests(&self, outcome: &'static str, by: u64) {
        #[cfg(feature = "metrics")]
        metrics::counter!("idempotency_requests", "outcome" => outcome, "namespace" => self.namespace.clone())
            .increment(by);
    }
}

/// Counts for the sweep, which serves every namespace.
pub(crate) fn count(name: &'static str, by: u64) {
    #[cfg(feature = "metrics")]
    metrics::counter!(name).increment(by);
}

/// Notes how many records have an unknown outcome, and so wait for an operator.
pub(crate) fn waiting(records: u64) {
    #[cfg(feature = "metrics")]
    metrics::gauge!("idempotency_outcomes_unknown").set(records as f64);
}

/// The span of one keyed request or job.
pub(crate) fn span() -> tracing::Span {
    use tracing::field::Empty;
    tracing::info_span!("idempotency", outcome = Empty, record_id = Empty)
}
