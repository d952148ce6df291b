//! Whether a retry runs the work again after a crash, a panic, a timeout or a dropped job.

use std::{
    future::pending,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use actix_web_idempotency::{Abandoned, Attempt, Error, Job, Manager, Sweep};
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};

use crate::{crashes::wait_for_leases_to_lapse, fixture::*};

on_databases!(new [sqlite, postgres, mysql, citus]:
    crash_reruns_only_handlers_with_journal,
    scope_that_allows_reruns_recovers_any_handler,
    unknown_outcome_expires_only_until_retry_reports_it,
    frozen_owner_records_response_after_unknown_outcome,
    transaction_writes_marker_only_where_reruns_are_undeclared,
);

on_databases!(new [sqlite]: failed_marker_write_is_retryable);

const ALL_VARIANTS: [Abandoned; 3] =
    [Abandoned::RunAgainIfSafe, Abandoned::RunAgain, Abandoned::Refuse];

/// Kills and restarts `lab` while the handler of `request` waits at a gate.
pub(crate) async fn crash_at_gate(lab: &mut Lab, request: &Call) {
    let gate = Gate::new();
    let _lost = request.held_by(&gate).spawn();
    gate.wait_for(1).await;
    lab.restart().await;
}

async fn crash_reruns_only_handlers_with_journal(db: Database) {
    let mut lab = Lab::start(&db).await;
    let [plain, recorder, transaction] = ["/lab", "/own", "/tx"].map(|path| lab.post(path, path));
    let forbidden = lab.post("/tx", "forbidden").with("x-decide", "record");
    let before_step = lab.post("/steps", "early").with("x-steps", "price:read");
    for request in [&plain, &recorder, &transaction, &forbidden, &before_step] {
        crash_at_gate(&mut lab, request).await;
    }
    let in_step = |kind| lab.post("/steps", kind).with("x-steps", format!("first:{kind}"));
    let in_steps = ["read", "key", "once", "tx"].map(|kind| (kind, in_step(kind)));
    for (kind, request) in &in_steps {
        let _lost = request.with("x-stall", "first").spawn();
        db.runs.wait_for(&format!("{kind}/first"), 1).await;
    }
    lab.restart().await;

    let [(_, read), (_, with_key), (_, once), (_, step_transaction)] = in_steps;
    for request in [plain, recorder, forbidden, before_step, once] {
        request.until_settled().await.rejected(409, "outcome_unknown");
    }
    for request in [transaction, read, with_key, step_transaction] {
        request.until_settled().await.ran(201);
    }
    assert_eq!(["/lab", "/own", "forbidden", "once/first"].map(|tag| db.runs.of(tag)), [1; 4]);
    assert_eq!([db.effects("/tx").await, db.effects("tx/first").await], [1, 1]);
}

async fn scope_that_allows_reruns_recovers_any_handler(db: Database) {
    let mut lab = Lab::with_reruns(&db).await;
    let before_step = lab.post("/steps", "k").with("x-steps", "price:read");
    let requests = [lab.post("/lab", "k"), lab.post("/own", "k"), before_step];
    for request in &requests {
        crash_at_gate(&mut lab, request).await;
    }
    for request in requests {
        request.until_settled().await.ran(201);
    }
}

async fn unknown_outcome_expires_only_until_retry_reports_it(db: Database) {
    let mut lab = Lab::start(&db).await;
    for key in ["retried", "ignored"] {
        let panicking = lab.post("/lab/panics", key).with("x-panic", 1);
        panicking.send().await.rejected(500, "handler_panicked");
        let killed = lab.post("/lab/killed", key);
        crash_at_gate(&mut lab, &killed).await;
    }
    let paths = ["/lab/panics", "/lab/killed"];
    for path in paths {
        lab.post(path, "retried").until_settled().await.rejected(409, "outcome_unknown");
    }
    wait_for_leases_to_lapse(&db).await;

    // A day passes for each record that can expire.
    let expire = "SET expires_at = '2000-01-01 00:00:00' WHERE expires_at < '2500-01-01'";
    db.run(&format!("UPDATE idempotency_records {expire}")).await;
    let report = Sweep::new().run(&db.store().await).await.unwrap();
    assert_eq!((report.deleted, report.waiting), (2, 2));
    let permissive = Lab::with_reruns(&db).await;
    for path in paths {
        permissive.post(path, "retried").send().await.rejected(409, "outcome_unknown");
        lab.post(path, "ignored").send().await.ran(201);
    }
}

async fn frozen_owner_records_response_after_unknown_outcome(db: Database) {
    let ([owner, other], gate) = (Lab::pair(&db).await, Gate::new());
    let requests =
        [owner.post("/lab", "responds"), owner.post("/lab", "panics").with("x-panic", 1)];
    let [responding, panicking] = requests.each_ref().map(|request| request.held_by(&gate).spawn());
    gate.wait_for(2).await;
    owner.signal(SIGSTOP);
    for request in &requests {
        request.to(&other).until_settled().await.rejected(409, "outcome_unknown");
    }
    gate.open();
    owner.signal(SIGCONT);

    let first = responding.await.unwrap().unwrap().ran(201);
    panicking.await.unwrap().unwrap().rejected(500, "handler_panicked");
    db.wait_for_records("status = 201", 1).await;
    requests[0].to(&other).send().await.replays(&first);
    // The panic has not made the record expire again.
    assert_eq!(db.records("status IS NULL AND expires_at > '2500-01-01'").await, 1);
    requests[1].to(&other).until_settled().await.rejected(409, "outcome_unknown");
}

async fn transaction_writes_marker_only_where_reruns_are_undeclared(db: Database) {
    for (lab, path, expected) in [
        (Lab::start(&db).await, "/lab/default", 0),
        (Lab::start(&db).await, "/tx/default", 1),
        (Lab::with_reruns(&db).await, "/tx/declared", 0),
    ] {
        let gate = Gate::new();
        let first = lab.post(path, "k").held_by(&gate).spawn();
        gate.wait_for(1).await;
        let has_journal = format!("path = '{path}' AND length(response) > 0");
        assert_eq!(db.records(&has_journal).await, expected, "{path}");
        gate.open();
        first.await.unwrap().unwrap().ran(201);
    }
    // The marker does not bind the key to a request that was rejected.
    let lab = Lab::start(&db).await;
    lab.post("/tx", "k").with("x-status", 403).send().await.ran(403);
    lab.post("/tx", "k").body("corrected").send().await.ran(201);
}

async fn failed_marker_write_is_retryable(db: Database) {
    let effects = Arc::new(crate::effects::Effects::connect(&db.url, 1, false).await.unwrap());
    let handler = move |claim: Claim| {
        let effects = Arc::clone(&effects);
        async move { effects.insert_and(&claim, "k", async { HttpResponse::Created().finish() }).await }
    };
    let store = Spy::new();
    let settings = settings(store.clone()).store_timeout(ms(200));
    let app = App::serving(settings, move || web::to(handler.clone()));
    store.fail_changes(true);
    app.post("/", "k").send().await.rejected(503, "store_unavailable");
    assert_eq!(db.effects("k").await, 0);
    store.fail_changes(false);
    app.post("/", "k").until_settled().await.ran(201);
}

#[tokio::test]
async fn retry_failures_allows_rerun_unless_scope_refuses() {
    for on_abandoned in ALL_VARIANTS {
        let app = App::start(on_memory().on_abandoned(on_abandoned).retry_failures(true));
        let first = app.post("/", "k").with("x-panic", 1).send().await;
        let expected = if on_abandoned == Abandoned::Refuse { (false, 409) } else { (true, 201) };
        let retry = app.post("/", "k").send().await;
        assert_eq!((first.json()["retryable"] == true, retry.status), expected);
    }
}

#[tokio::test]
async fn safety_is_not_inferred_from_other_requests() {
    let handler = async |claim: Claim, body: String| {
        assert_ne!(body, "panic", "the test asks for this");
        claim.step_read("price", async || Ok::<_, Error>(body)).await
    };
    let app = App::serving(on_memory(), move || web::to(handler));
    app.post("/", "first").send().await.ran(200);
    app.post("/", "second").body("panic").send().await.rejected(500, "handler_panicked");
    app.post("/", "second").body("panic").send().await.rejected(409, "outcome_unknown");
}

#[tokio::test]
async fn interrupted_job_runs_again_only_if_safe() {
    for on_abandoned in ALL_VARIANTS {
        let builder = Manager::builder(MemoryStore::new()).namespace("jobs");
        let manager = builder.on_abandoned(on_abandoned).build().unwrap();
        for (key, has_step) in [("plain", false), ("step", true)] {
            let (started, has_started) = tokio::sync::oneshot::channel();
            let hang = async |attempt: Attempt<u32>| {
                if has_step {
                    attempt.step_read("price", async || Ok::<_, Error>(1)).await.unwrap();
                }
                started.send(()).unwrap();
                pending().await
            };
            tokio::select! {
                result = manager.run(Job::new(key), hang) => panic!("{result:?}"),
                _ = has_started => {}
            }
            let mut retry = Err(Error::InFlight);
            eventually("the dropped job's claim ends", async || {
                let finish = async |attempt: Attempt<u32>| {
                    attempt.step_read("price", async || Ok::<_, Error>(2)).await.unwrap()
                };
                retry = manager.run(Job::new(key), finish).await;
                !matches!(retry, Err(Error::InFlight))
            })
            .await;
            let expected = match (on_abandoned, has_step) {
                (Abandoned::Refuse, _) | (Abandoned::RunAgainIfSafe, false) => {
                    Err("outcome_unknown")
                }
                (_, has_step) => Ok(if has_step { 1 } else { 2 }),
            };
            let actual = retry.map(|done| done.value).map_err(|error| error.code());
            assert_eq!(actual, expected, "{on_abandoned:?}, {key}");
        }
    }
}

#[tokio::test]
async fn step_does_not_start_unless_marker_is_stored() {
    let store = Spy::new();
    let builder = Manager::builder(store.clone()).namespace("jobs");
    let manager = builder.store_timeout(ms(100)).record_grace(Duration::ZERO).build().unwrap();
    let run_count = AtomicUsize::new(0);
    store.fail_changes(true);
    let result = manager.try_run(Job::new("k"), async |attempt| {
        attempt.step_read("price", async || Ok::<_, Error>(run_count.fetch_add(1, SeqCst))).await
    });
    std::assert_matches!(result.await, Ok(Err(Error::StoreUnavailable(_))));
    assert_eq!(run_count.load(SeqCst), 0);
}

#[tokio::test]
async fn unknown_outcome_is_reported_only_once_record_is_kept() {
    let store = Spy::new();
    let policy = actix_web_idempotency::OnStoreError::RunUnprotected;
    let app = App::start(settings(store.clone()).on_store_error(policy));
    app.post("/", "k").with("x-panic", 1).send().await.rejected(500, "handler_panicked");
    store.fail_changes(true);
    app.post("/", "k").send().await.rejected(409, "request_in_flight");
    store.fail_changes(false);
    app.post("/", "k").send().await.rejected(409, "outcome_unknown");
    assert_eq!(app.runs.of("k"), 1);
}
