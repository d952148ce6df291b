//! A claim's life in one process: the handler's say, interruptions, limits and lost clients.

use actix_web::{
    body::BoxBody,
    dev::{ServiceRequest, ServiceResponse},
    error::ErrorGatewayTimeout,
    middleware::{Next, from_fn},
};
use actix_web_idempotency::Abandoned;
use futures_util::stream;
use serde_json::json;

use crate::{fixture::*, handler::steered};

on_databases!(new [sqlite]: the_binary_knows_a_claim_by_its_id);
on_databases!(new [sqlite, postgres, mysql, citus]: a_handler_outlives_a_reset, a_slow_handler_is_never_overtaken);

/// Answers with what its claim says, or panics as the query asks.
async fn introspect(claim: Claim, request: actix_web::HttpRequest) -> HttpResponse {
    assert!(!request.headers().contains_key("x-panic"), "the test asks for this");
    if request.headers().contains_key("x-release") {
        claim.release();
    }
    let [bank, mail] = ["bank", "mail"].map(|label| claim.derive_key(label).to_string());
    let id = claim.id().map(|id| id.to_string());
    HttpResponse::Ok()
        .json(json!({ "attempt": claim.attempt(), "bank": bank, "mail": mail, "id": id }))
}

#[tokio::test]
async fn the_handler_can_overrule_the_policy() {
    let app = App::start(on_memory());
    let forbidding = app.post("/", "forbids").with("x-decide", "record");
    let first = forbidding.with("x-status", 503).send().await.ran(503);
    forbidding.send().await.replays(&first);

    let panicking = forbidding.with("idempotency-key", "panics");
    let first = panicking.with("x-panic", 1).send().await.rejected(500, "handler_panicked");
    assert_eq!(first.json()["retryable"], false);
    panicking.send().await.rejected(409, "outcome_unknown");

    for _ in 0..2 {
        app.post("/", "releases").with("x-decide", "release").send().await.ran(201);
    }
}

#[tokio::test]
async fn a_release_yields_to_a_forbidden_rerun() {
    let both = async |claim: Claim| {
        claim.release();
        claim.forbid_rerun().await.map(|()| "done")
    };
    let app = App::serving(on_memory(), move || web::to(both));
    let first = app.post("/", "k").send().await.ran(200);
    app.post("/", "k").send().await.replays(&first);
}

#[tokio::test]
async fn forbid_rerun_in_a_stream_succeeds_only_once_it_is_stored() {
    let store = Spy::new();
    let streaming = async |claim: Claim| {
        let chunk = async move {
            Ok::<_, std::io::Error>(claim.forbid_rerun().await.is_ok().to_string().into())
        };
        HttpResponse::Ok().streaming(stream::once(chunk))
    };
    let hasty = settings(store.clone()).record_grace(Duration::ZERO).store_timeout(ms(200));
    let app = App::serving(hasty, move || web::to(streaming));
    assert_eq!(app.post("/", "up").send().await.body, "true");
    store.fail_changes(true);
    assert_eq!(app.post("/", "down").send().await.body, "false");
}

#[tokio::test]
async fn attempts_are_counted_and_derived_keys_hold_across_them() {
    let settings = on_memory().on_abandoned(Abandoned::RunAgain);
    let app = App::serving(settings, || web::to(introspect));
    let call = app.post("/", "k");
    let first = call.with("x-release", 1).send().await.json();
    call.with("x-panic", 1).send().await.rejected(500, "handler_panicked");
    let released_takeover = call.with("x-release", 1).send().await.json();
    let last = call.send().await.json();
    assert_eq!([&first["attempt"], &released_takeover["attempt"], &last["attempt"]], [1, 3, 4]);
    assert_eq!((&first["bank"], &first["id"]), (&last["bank"], &last["id"]));
    assert_ne!(first["bank"], first["mail"]);

    let (bobs, unkeyed) = (call.with("x-user", "bob").send().await.json(), app.unkeyed("/"));
    assert_ne!(first["bank"], bobs["bank"]);
    let unkeyed = [unkeyed.send().await.json(), unkeyed.send().await.json()];
    assert!(unkeyed[0]["id"].is_null() && unkeyed[0]["bank"] != unkeyed[1]["bank"]);
}

#[tokio::test]
async fn a_panic_or_a_timeout_abandons_the_claim_at_once() {
    for on_abandoned in [Abandoned::RunAgain, Abandoned::RunAgainIfSafe, Abandoned::Refuse] {
        let app = App::start(on_memory().handler_timeout(ms(1_000)).on_abandoned(on_abandoned));
        for (header, code) in [("x-panic", "handler_panicked"), ("x-sleep-ms", "handler_timeout")] {
            app.post("/", code).with(header, 600_000).send().await.rejected(500, code);
            let retry = app.post("/", code).send().await;
            match on_abandoned {
                Abandoned::RunAgain => drop(retry.ran(201)),
                _ => assert_eq!(retry.rejected(409, "outcome_unknown").header("retry-after"), None),
            }
        }
    }
}

#[tokio::test]
async fn max_running_sheds_load() {
    let app = App::start(on_memory().max_running(2));
    let _running = ["a", "b"].map(|key| {
        app.post("/", key).with("x-user", key).with("x-tag", "slow").sleeping(PATIENCE).spawn()
    });
    app.runs.wait_for("slow", 2).await;
    let refusal = app.post("/", "c").send().await.rejected(503, "overloaded");
    assert_eq!((refusal.header("retry-after"), app.runs.of("c")), (Some("1"), 0));
    app.unkeyed("/").send().await.ran(201);
}

#[tokio::test]
async fn a_record_outlives_its_completion_even_past_its_ttl() {
    let app = App::start(on_memory().ttl(ms(1_500)));
    let first = app.post("/", "k").sleeping(ms(1_600)).send().await.ran(201);
    app.post("/", "k").send().await.replays(&first);
}

async fn a_handler_outlives_a_reset(db: Database) {
    let lab = Lab::start(&db).await;
    for path in ["/lab", "/tx"] {
        let call = lab.post(path, "tcp").with("x-tag", path).body("");
        let socket = call.sleeping(ms(300)).send_head(path.as_bytes(), "content-length: 0").await;
        db.runs.wait_for(path, 1).await;
        socket.set_zero_linger().unwrap();
        drop(socket);
        call.until_settled().await.replayed(201);

        let (call, http2) =
            (call.with("idempotency-key", "h2"), Call::client().http2_prior_knowledge());
        let http2 = http2.build().unwrap();
        tokio::select! {
            early = call.sleeping(ms(1_000)).request(&http2).send() => panic!("{early:?}"),
            () = db.runs.wait_for(path, 2) => {}
        }
        call.until_settled().await.replayed(201);
        assert_eq!(db.runs.of(path), 2);
    }
    assert_eq!(db.effects("/tx").await, 2);
}

#[tokio::test]
async fn a_handler_outlives_an_outer_timeout() {
    async fn impatient(
        request: ServiceRequest,
        next: Next<BoxBody>,
    ) -> actix_web::Result<ServiceResponse> {
        tokio::time::timeout(ms(200), next.call(request)).await.map_err(ErrorGatewayTimeout)?
    }
    let idempotency = on_memory().build().unwrap();
    let app = App::with(move |app| {
        app.route("/", web::to(steered).wrap(idempotency.clone()).wrap(from_fn(impatient)));
    });
    assert_eq!(app.post("/", "k").sleeping(ms(600)).send().await.status, 504);
    app.post("/", "k").until_settled().await.replayed(201);
    assert_eq!(app.runs.of("k"), 1);
}

async fn a_slow_handler_is_never_overtaken(db: Database) {
    // Its TTL ends long before it does, and sweeps run throughout.
    let brief = [("LAB_TTL_MS", "1500")];
    let (owner, rival) = (Lab::with(&db, &brief).await, Lab::with(&db, &brief).await);
    let sweeps = actix_web_idempotency::Sweep::new().spawn(db.store().await, ms(100));
    let call = owner.post("/lab", "k");
    let first = call.sleeping(LEASE * 4).spawn();
    db.runs.wait_for("k", 1).await;
    call.to(&rival).until_settled().await.replays(&first.await.unwrap().unwrap());
    sweeps.abort();
}

async fn the_binary_knows_a_claim_by_its_id(db: Database) {
    let app = App::serving(settings(db.store().await), || web::to(introspect));
    let answer = app.post("/charges", "k").send().await.json();
    let shown = db.command(&["show", answer["id"].as_str().unwrap()]).output().unwrap();
    assert!(String::from_utf8_lossy(&shown.stdout).contains("POST /charges"), "{shown:?}");
}
