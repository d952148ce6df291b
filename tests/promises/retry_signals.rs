//! What responses tell clients about retrying, and which responses ask for a retry themselves.

use actix_web::HttpRequest;
use actix_web_idempotency::{Error, RecordStatuses};

use crate::fixture::*;

on_databases!(new [sqlite, postgres, mysql]: redirect_to_same_target_rolls_back_transaction);

#[track_caller]
fn assert_sdk_retries_disabled(response: &Reply, is_disabled: bool) {
    let values = ["stripe-should-retry", "x-should-retry"].map(|name| response.header(name));
    assert_eq!(values, [is_disabled.then_some("false"); 2], "{response:?}");
}

#[tokio::test]
async fn sdk_retries_are_disabled_where_unsafe_or_useless() {
    let custom =
        on_memory().on_rejection(|rejection| HttpResponse::build(rejection.status()).finish());
    for app in [on_memory(), custom].map(App::start) {
        let recorded_failure = app.post("/", "forbids").with("x-decide", "record");
        for request in [
            app.post("/", "fails").with("x-status", 500),
            app.post("/", "times out").with("x-status", 408),
            app.post("/", "panics").with("x-panic", 1),
            app.post("/", "conflicts").with("x-status", 409),
            recorded_failure.with("x-status", 503),
        ] {
            assert_sdk_retries_disabled(&request.send().await, true);
            // A rerun that fails again, an unknown outcome or a replay.
            assert_sdk_retries_disabled(&request.send().await, true);
            assert_sdk_retries_disabled(&request.body("other").send().await, true);
        }

        let gate = Gate::new();
        let _running = app.post("/", "running").held_by(&gate).spawn();
        gate.wait_for(1).await;
        for request in [
            app.post("/", "running"),
            app.post("/", "succeeds"),
            app.post("/", "throttled").with("x-status", 429),
            app.post("/", "released").with("x-decide", "release").with("x-status", 500),
        ] {
            assert_sdk_retries_disabled(&request.send().await, false);
        }
    }
}

#[tokio::test]
async fn handler_408_is_marked_like_5xx() {
    for retry_failures in [false, true] {
        let app = App::start(on_memory().retry_failures(retry_failures));
        let response = app.post("/", "k").with("x-status", 408).send().await.ran(408);
        assert_eq!(response.header("idempotency-retryable"), Some(&*retry_failures.to_string()));
    }
}

#[tokio::test]
async fn response_that_asks_for_same_request_keeps_only_fingerprint() {
    let app = App::start(on_memory());
    for (index, (status, header)) in [
        (408, "X-None: 1"),
        (425, "X-None: 1"),
        (429, "X-None: 1"),
        (409, "Retry-After: 1"),
        (423, "Retry-After: Fri, 01 Jan 2100 00:00:00 GMT"),
        (307, "Location: http://leader.example:8080/orders/a?x=1&y=2"),
        (307, "Location: //leader.example/orders/%61?y=2&x=1#top"),
        (308, "Location: https://127.0.0.1:1/orders/a?x=1&y=2"),
    ]
    .into_iter()
    .enumerate()
    {
        let request = app.post("/orders/a?x=1&y=2", index);
        let first = request.with("x-status", status).with("x-reply", header).send().await;
        assert_eq!(first.ran(status).header("idempotency-recorded"), None, "{header}");
        request.body("").send().await.rejected(422, "key_reused");
        request.send().await.ran(201);
    }
}

#[tokio::test]
async fn other_redirects_and_accepted_responses_are_recorded() {
    let app = App::start(on_memory());
    for (index, (status, header)) in [
        (307, "Location: /orders/1"),
        (307, "Location: http://leader.example/orders/1"),
        (307, "Location: /orders"),
        (308, &*format!("Location: {}", app.url("/orders"))),
        (307, "Location: /orders?page=2"),
        (308, "Location: http://[bad"),
        (307, "X-None: 1"),
        (302, "Location: /orders"),
        (303, "Location: /orders"),
        (202, "Retry-After: 5"),
        (303, "Retry-After: 5"),
    ]
    .into_iter()
    .enumerate()
    {
        let request = app.post("/orders", index);
        let first = request.with("x-status", status).with("x-reply", header).send().await;
        request.send().await.replays(&first.ran(status));
    }
}

#[tokio::test]
async fn redirect_to_own_url_asks_for_retry_only_with_retry_after() {
    let app = App::start(on_memory());
    let request = app.post("/orders", "k").with("host", "shop.example");
    let redirecting =
        request.with("x-status", 307).with("x-reply", "Location: https://shop.example:443/orders");
    redirecting.and("x-reply", "Retry-After: 1").send().await.ran(307);
    let first = redirecting.send().await.ran(307);
    request.send().await.replays(&first);
}

async fn redirect_to_same_target_rolls_back_transaction(db: Database) {
    let lab = Lab::start(&db).await;
    let request = lab.post("/tx", "k");
    let redirecting = request.with("x-status", 307).with("x-reply", "Location: http://leader/tx");
    redirecting.send().await.ran(307);
    request.send().await.ran(201);
    assert_eq!(db.effects("k").await, 1);
}

fn build_webhook_settings() -> IdempotencyBuilder {
    on_memory().key_from(|_, _| Some("event-1"))
}

#[tokio::test]
async fn forged_webhook_does_not_block_real_event() {
    let app = App::start(build_webhook_settings());
    for status in [400, 401, 404, 409, 422, 429] {
        let request = app.unkeyed(&format!("/{status}"));
        request.body("forged").with("x-status", status).send().await.ran(status);
        request.body("real").with("x-status", status).send().await.ran(status);
        let first = request.body("real").send().await.ran(201);
        request.body("real").send().await.replays(&first);
    }
    let explicit = App::start(build_webhook_settings().recordable(RecordStatuses::Final));
    let first = explicit.unkeyed("/").with("x-status", 400).send().await.ran(400);
    explicit.unkeyed("/").send().await.replays(&first);
}

#[tokio::test]
async fn webhook_error_keeps_fingerprint_after_possible_effect() {
    let reject = async |claim: Claim, request: HttpRequest| {
        let work = async || Ok::<_, Error>(());
        match request.path() {
            "/read" => claim.step_read("secret", work).await?,
            "/once" => claim.step_once("mail", work).await?,
            _ => drop(claim.derive_key("bank")),
        }
        Ok::<_, Error>(HttpResponse::BadRequest().finish())
    };
    let app = App::serving(build_webhook_settings(), move || web::to(reject));
    for (path, expected) in [("/read", 400), ("/once", 422), ("/derives", 422)] {
        app.unkeyed(path).send().await.ran(400);
        assert_eq!(app.unkeyed(path).body("other").send().await.status, expected, "{path}");
    }
}
