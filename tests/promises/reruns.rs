//! No second run goes unnoticed: what a failure leaves behind, and what time cannot settle.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use actix_web::http::Method;
use actix_web_idempotency::{Abandoned, Error, Job, Manager, Sweep};
use serde_json::json;

use crate::fixture::*;

on_databases!(new [sqlite, postgres, mysql, citus]:
    a_failure_keeps_the_key_for_its_request,
    an_unknown_outcome_outlasts_its_ttl_and_an_answer_restores_it,
    an_owner_that_has_lost_its_row_is_cut_off,
    an_owner_whose_answer_is_committed_runs_on,
);

async fn a_failure_keeps_the_key_for_its_request(db: Database) {
    let lab = Lab::start(&db).await;
    for path in ["/lab", "/strict", "/tx"] {
        let call = lab.post(path, "k").body("100");
        call.with("x-status", 502).send().await.ran(502);
        call.body("90000").send().await.rejected(422, "key_reused");
        call.with("x-status", 429).send().await.ran(429);
        call.body("90000").send().await.rejected(422, "key_reused");
        call.send().await.ran(201);
    }
    assert_eq!(db.records("attempt = 3").await, 3);
}

#[tokio::test]
async fn derived_key_binds_unrecorded_client_error_to_its_request() {
    let refuse = async |claim: Claim, request: actix_web::HttpRequest| {
        if request.path() == "/derives" {
            claim.derive_key("bank");
        }
        HttpResponse::Forbidden().finish()
    };
    let app = App::serving(on_memory(), move || web::to(refuse));
    for (path, status) in [("/derives", 422), ("/", 403)] {
        app.post(path, "k").send().await.ran(403);
        assert_eq!(app.post(path, "k").body("other").send().await.status, status);
    }
}

#[tokio::test]
async fn a_failure_is_retryable_only_if_the_handler_or_its_scope_says_so() {
    for (setting, releases) in [(false, false), (false, true), (true, false)] {
        let app = App::start(on_memory().retry_failures(setting));
        let call = app.post("/", "k").with("x-decide", if releases { "release" } else { "" });
        let is_safe = setting || releases;
        let failed =
            call.with("x-status", 500).and("x-reply", "Idempotency-Retryable: true").send().await;
        assert_eq!(failed.header("idempotency-retryable"), Some(&*is_safe.to_string()));
        let panicked = call.with("x-panic", 1).send().await.rejected(500, "handler_panicked");
        assert_eq!(panicked.json()["retryable"], is_safe);
    }
}

#[tokio::test]
async fn a_put_is_covered_and_needs_a_key_only_if_methods_names_it() {
    let app = App::start(on_memory().require_key(true));
    let first = app.post("/", "k").method("PUT").send().await.ran(201);
    app.post("/", "k").method("PUT").send().await.replays(&first);
    app.unkeyed("/").method("PUT").send().await.ran(201);
    let named = App::start(on_memory().require_key(true).methods([Method::PUT]));
    named.unkeyed("/").method("PUT").send().await.rejected(400, "key_missing");
}

#[tokio::test]
async fn a_folded_header_is_the_same_key() {
    let app = App::start(on_memory());
    let long = "k".repeat(255);
    for key in ["k", "a,b", "a, b, a", ",x", &long] {
        let first = app.post("/", key).send().await.ran(201);
        for folded in
            [format!("{key}, {key}"), format!("{key},{key},{key}"), format!("\"{key}\", \"{key}\"")]
        {
            app.post("/", folded).send().await.replays(&first);
        }
    }
    app.post("/", "\"k, k\"").send().await.ran(201);
}

#[tokio::test]
async fn a_refusal_that_turns_on_another_header_is_not_final() {
    let app = App::start(on_memory());
    for status in [406, 407, 411, 412, 415, 416, 417, 421, 426, 428, 431] {
        app.post("/", status).with("x-status", status).send().await.ran(status);
        app.post("/", status).send().await.ran(201);
    }
}

#[tokio::test]
async fn after_forbid_rerun_anything_but_an_answer_is_an_unknown_outcome() {
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    let handler = move |claim: Claim, how: String| {
        counted.fetch_add(1, SeqCst);
        async move {
            claim.forbid_rerun().await?;
            match &*how {
                "panics" => panic!("the test asks for this"),
                "hangs" => std::future::pending().await,
                _ => Err::<String, _>(Error::Overloaded),
            }
        }
    };
    let settings = on_memory().handler_timeout(ms(500)).retry_failures(true);
    let app = App::serving(settings, move || web::to(handler.clone()));
    for how in ["panics", "hangs", "is busy"] {
        let call = app.post("/", how).body(how);
        let first = call.send().await;
        assert_eq!((first.status, &first.json()["retryable"]), (500, &json!(false)));
        assert!(!call.send().await.rejected(409, "outcome_unknown").is_replay());
    }
    assert_eq!(runs.load(SeqCst), 3);
}

async fn an_unknown_outcome_outlasts_its_ttl_and_an_answer_restores_it(db: Database) {
    let mut lab = Lab::with(&db, &[("LAB_TTL_MS", "300")]).await;
    let forbids = |key| lab.post("/lab", key).with("x-decide", "record");
    let unknown = [
        forbids("killed"),
        lab.post("/strict", "killed"),
        forbids("panics"),
        lab.post("/strict", "panics"),
    ];
    let others = [
        forbids("answers"),
        lab.post("/strict", "answers"),
        lab.post("/strict", "fails").with("x-status", 500),
        lab.post("/lab", "rerun").with("x-panic", 1),
    ];
    let _killed = [0, 1].map(|n| unknown[n].sleeping(PATIENCE).spawn());
    for call in unknown[2..].iter().map(|call| call.with("x-panic", 1)).chain(others) {
        call.send().await;
    }
    db.runs.wait_for("killed", 2).await;
    lab.restart().await;

    // The released sweep and server go by the expiry alone.
    db.wait_for_records(&format!("expires_at > {}", db.now()), 4).await;
    let store = db.store().await;
    eventually("leases lapse", async || Sweep::new().run(&store).await.unwrap().waiting == 4).await;
    assert_eq!(db.records("TRUE").await, 4);
    let quiet = db.command(&["sweep", "--quiet"]).output().unwrap();
    assert!(
        quiet.status.success() && quiet.stdout.starts_with(b"4 records with an unknown outcome"),
        "{quiet:?}"
    );
    let listed = db.command(&["show", "--abandoned", "--json"]).output().unwrap().stdout;
    let listed: Vec<serde_json::Value> = serde_json::from_slice(&listed).unwrap();
    for call in &unknown {
        call.until_settled().await.rejected(409, "outcome_unknown");
    }

    let ids = listed.iter().map(|entry| entry["id"].as_str().unwrap());
    assert!(db.command(&["resolve", "--status", "202"]).args(ids).status().unwrap().success());
    for call in unknown {
        call.send().await.replays_without_body(202);
    }
    assert_eq!(db.records("expires_at < '2100-01-01'").await, 4);
}

#[tokio::test]
async fn a_refused_takeover_is_kept_whoever_wrote_the_claim() {
    let store = MemoryStore::new();
    let lenient = App::start(settings(store.clone()).ttl(ms(1)));
    lenient.post("/", "k").with("x-panic", 1).send().await.rejected(500, "handler_panicked");
    let strict = App::start(settings(store.clone()).on_abandoned(Abandoned::Refuse));
    strict.post("/", "k").send().await.rejected(409, "outcome_unknown");
    let report = Sweep::new().run(&store).await.unwrap();
    assert_eq!((report.deleted, report.waiting), (0, 1));
}

async fn an_owner_that_has_lost_its_row_is_cut_off(db: Database) {
    let lab = Lab::start(&db).await;
    // SQLite's open transaction would keep the test from changing the row.
    let paths = if db.kind == Kind::Sqlite { &["/lab"][..] } else { &["/lab", "/tx"] };
    for change in
        ["UPDATE idempotency_records SET token = token + 1", "DELETE FROM idempotency_records"]
    {
        for path in paths {
            let key = format!("{change}{path}");
            let running = lab.post(path, &key).sleeping(PATIENCE * 2).spawn();
            db.runs.wait_for(&key, 1).await;
            db.run(change).await;
            running.await.unwrap().unwrap().rejected(409, "request_in_flight");
        }
    }
    assert_eq!(db.count("lab_effects").await, 0);
}

async fn an_owner_whose_answer_is_committed_runs_on(db: Database) {
    let pool = Arc::new(crate::effects::Effects::connect(&db.url, 1, false).await.unwrap());
    let handler = move |claim: Claim, request: actix_web::HttpRequest| {
        let (pool, answer) = (pool.clone(), async { HttpResponse::Created().finish() });
        async move {
            let response = match request.path() {
                "/own" => pool.insert_in_own_transaction(&claim, "k", false, answer).await,
                _ => pool.insert_and(&claim, "k", answer).await,
            };
            // Several renewals find the row answered meanwhile.
            tokio::time::sleep(LEASE).await;
            response
        }
    };
    let app =
        App::serving(settings(db.store().await).lease(LEASE), move || web::to(handler.clone()));
    join_all(["/", "/own"].map(async |path| app.post(path, "k").send().await.ran(201))).await;
}

#[tokio::test]
async fn a_manager_needs_a_namespace_and_a_failed_job_keeps_its_payload() {
    let builder = || Manager::builder(MemoryStore::new());
    assert_eq!(builder().build().unwrap_err().setting, "namespace");
    let manager = builder().namespace("").build().unwrap();
    let job = |payload| Job::new("k").payload(payload);
    manager.try_run(job("100"), async |_| Err::<u32, _>(())).await.unwrap().unwrap_err();
    std::assert_matches!(manager.run(job("90000"), async |_| 0).await, Err(Error::KeyReused));
    assert_eq!(manager.run(job("100"), async |attempt| attempt.attempt()).await.unwrap().value, 2);
}
