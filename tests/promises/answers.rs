//! What passes through, what is refused, and how a refusal looks.

use actix_web::{
    http::Method,
    test::{TestRequest, call_service, init_service},
};
use actix_web_idempotency::OnStoreError;
use serde_json::json;

use crate::{fixture::*, handler::steered};

#[tokio::test]
async fn what_is_not_covered_passes_through_with_no_store_call() {
    let store = Spy::new();
    let app = App::start(settings(store.clone()).skip(|request| request.path() == "/skipped"));
    let keyed = app.post("/", "k");
    for call in [app.unkeyed("/"), keyed.method("GET"), app.post("/skipped", "")] {
        for _ in 0..2 {
            let reply = call.body("abc").with("x-decide", "record").send().await.ran(201);
            assert!(reply.json()["sha256"].as_str().unwrap().starts_with("ba7816bf"));
        }
    }
    assert_eq!(store.begins(), 0);
    for call in ["POST", "PUT", "PATCH", "DELETE"].map(|method| keyed.method(method)) {
        let first = call.send().await.ran(201);
        call.send().await.replays(&first);
    }
}

#[tokio::test]
async fn methods_and_the_header_name_can_be_changed() {
    let app = App::start(
        on_memory().methods([Method::PUT]).header_name("X-Request-Key").require_key(true),
    );
    let call = app.post("/", "k").method("PUT");
    let refusal = call.send().await.rejected(400, "key_missing");
    assert!(refusal.json()["detail"].as_str().unwrap().contains("x-request-key"));
    call.method("POST").send().await.ran(201);
    let first = call.with("x-request-key", "k").send().await.ran(201);
    call.with("x-request-key", "k").send().await.replays(&first);
}

#[tokio::test]
async fn a_running_key_gets_409_and_a_reused_one_422() {
    let app = App::start(on_memory());
    let call = app.post("/", "k");
    let _running = call.sleeping(PATIENCE).spawn();
    app.runs.wait_for("k", 1).await;
    let busy = call.send().await.rejected(409, "request_in_flight");
    assert_eq!((busy.header("retry-after"), &busy.json()["retryable"]), (Some("1"), &json!(true)));
    call.body("other").send().await.rejected(422, "key_reused");

    app.post("/", "recorded").send().await.ran(201);
    app.post("/", "abandoned").with("x-panic", 1).send().await.rejected(500, "handler_panicked");
    for key in ["recorded", "abandoned"] {
        app.post("/", key).body("other").send().await.rejected(422, "key_reused");
    }
}

#[tokio::test]
async fn a_bad_key_gets_400_with_its_cause() {
    let app = App::start(on_memory());
    let two = app.post("/", "a").and("idempotency-key", "b");
    for (call, cause) in [
        (app.post("/", ""), "empty"),
        (app.post("/", "\"\""), "empty"),
        (app.post("/", "k".repeat(256)), "longer"),
        (app.post("/", "\"open"), "quote"),
        (two, "two different"),
    ] {
        let problem = call.send().await.rejected(400, "key_invalid").json();
        assert!(problem["detail"].as_str().unwrap().contains(cause), "{problem}");
    }
    app.post("/", "k".repeat(255)).send().await.ran(201);
    let first = app.post("/", "abc").send().await.ran(201);
    app.post("/", "\"abc\";p=1").and("idempotency-key", "abc").send().await.replays(&first);
    app.post("/", "ABC").send().await.ran(201);
}

#[tokio::test]
async fn a_rejection_is_a_problem_with_no_database_text() {
    let store = Spy::new();
    store.fail_claims(true);
    let app = App::start(settings(store).docs_url("https://example.com/keys"));
    let reply = app.post("/", "k").send().await;
    let detail = "Keys cannot be checked at present. Retry with the same key.";
    let problem = json!({
        "type": "https://example.com/keys#store_unavailable", "title": "Service Unavailable",
        "status": 503, "code": "store_unavailable", "retryable": true, "detail": detail,
        "error": { "type": "idempotency_error", "code": "store_unavailable", "message": detail },
        "record_id": "d39d481e795b54ccc7bb906821af15fb9ef9d9ddbee6c2adf70eddb59bb376a3",
    });
    assert_eq!((reply.status, reply.json()), (503, problem));
    assert_eq!(reply.header("content-type"), Some("application/problem+json"));
    assert_eq!((reply.header("retry-after"), app.runs.of("k")), (Some("1"), 0));
}

#[tokio::test]
async fn on_rejection_replaces_the_rendering() {
    let store = Spy::new();
    let app =
        App::start(settings(store.clone()).store_timeout(ms(200)).on_rejection(|rejection| {
            HttpResponse::build(rejection.status()).body(rejection.code())
        }));
    assert_eq!(app.post("/", "").send().await.body, "key_invalid");
    // The handler returns this error itself.
    store.fail_changes(true);
    let reply = app.post("/", "k").with("x-decide", "record").send().await;
    assert_eq!((reply.status, reply.header("retry-after")), (503, Some("1")));
    assert_eq!((&reply.body[..], app.runs.of("k")), (&b"store_unavailable"[..], 0));
}

#[tokio::test]
async fn running_unprotected_is_opt_in() {
    let store = Spy::new();
    store.fail_claims(true);
    let app = App::start(settings(store).on_store_error(OnStoreError::RunUnprotected));
    for _ in 0..2 {
        app.post("/", "k").send().await.ran(201);
    }
    app.post("/", "k").with("x-decide", "record").send().await.rejected(503, "store_unavailable");
    assert_eq!(app.runs.of("k"), 2);
}

#[test]
fn build_names_a_bad_setting() {
    let trusting = |name| Idempotency::builder(MemoryStore::new(), Principal::trusted_header(name));
    for (builder, setting) in [
        (on_memory().ttl(Duration::ZERO), "ttl"),
        (on_memory().ttl(Duration::MAX), "ttl"),
        (on_memory().lease(Duration::ZERO), "lease"),
        (on_memory().store_timeout(Duration::MAX), "store_timeout"),
        (on_memory().handler_timeout(Duration::ZERO), "handler_timeout"),
        (on_memory().body_timeout(Duration::ZERO, PATIENCE), "body_timeout"),
        (on_memory().max_running(0), "max_running"),
        (on_memory().max_response_bytes(usize::MAX), "max_response_bytes"),
        (on_memory().methods([]), "methods"),
        (on_memory().header_name("two words"), "header_name"),
        (on_memory().replay_headers(["Set-Cookie"]), "replay_headers"),
        (on_memory().docs_url(""), "docs_url"),
        (trusting("Authorization"), "principal"),
        (trusting("cookie"), "principal"),
    ] {
        assert_eq!(builder.build().unwrap_err().setting, setting);
    }
}

#[tokio::test]
async fn the_largest_settings_work() {
    let most = Duration::MAX;
    let app = App::start(
        on_memory()
            .handler_timeout(most)
            .record_grace(most)
            .body_timeout(most, most)
            .max_request_bytes(usize::MAX)
            .max_buffered_bytes(usize::MAX)
            .max_running(usize::MAX),
    );
    let call = app.post("/", "k").sleeping(ms(1)).with("x-chunk-ms", 1).body(vec![0; 2 << 20]);
    let first = call.send().await.ran(201);
    call.send().await.replays(&first);
}

#[actix_web::test]
async fn it_wraps_an_app_a_scope_a_resource_and_a_route() {
    let wrap = on_memory().build().unwrap();
    let created = || web::post().to(HttpResponse::Created);
    let whole =
        init_service(actix_web::App::new().wrap(wrap.clone()).route("/app", created())).await;
    let parts = actix_web::App::new()
        .service(web::scope("/scope").wrap(wrap.clone()).route("", created()))
        .service(web::resource("/resource").wrap(wrap.clone()).route(created()))
        .route("/route", created().wrap(wrap));
    let parts = init_service(parts).await;
    for replayed in [false, true] {
        for path in ["/app", "/scope", "/resource", "/route"] {
            let request = TestRequest::post().uri(path).insert_header(("x-user", "ann"));
            let request = request.insert_header(("idempotency-key", "k")).to_request();
            let response = match path {
                "/app" => call_service(&whole, request).await.map_into_boxed_body(),
                _ => call_service(&parts, request).await,
            };
            assert_eq!(response.status(), 201);
            assert_eq!(response.headers().contains_key("idempotent-replayed"), replayed, "{path}");
        }
    }
}

#[tokio::test]
async fn a_request_is_claimed_once_under_nested_wraps() {
    let store = Spy::new();
    let [outer, other] = [(); 2].map(|()| settings(store.clone()).build().unwrap());
    let app = App::with(move |app| {
        let inner = web::scope("/in")
            .route("/same", web::to(steered).wrap(outer.clone()))
            .route("/other", web::to(steered).wrap(other.clone()));
        app.service(inner.wrap(outer.clone())).route("/unwrapped", web::to(steered));
    });
    let first = app.post("/in/same", "k").send().await.ran(201);
    assert_eq!(store.begins(), 1);
    app.post("/in/same", "k").send().await.replays(&first);
    app.post("/in/other", "k").send().await.rejected(500, "misconfigured");
    app.post("/unwrapped", "k").send().await.rejected(500, "misconfigured");
    assert_eq!(app.runs.of("k"), 1);
}
