//! Which answers are kept, and what of them.

use actix_web::{
    ResponseError,
    body::{BoxBody, SizedStream},
    dev::{ServiceRequest, ServiceResponse},
    error::InternalError,
    middleware::{Next, from_fn},
};
use actix_web_idempotency::{Error, Exchange, RecordStatuses, Recording};
use futures_util::stream;

use crate::{fixture::*, handler::steered};

#[cfg(feature = "mysql")]
on_databases!(on_own_server [mysql]: a_body_that_the_database_cannot_take_is_omitted);

#[tokio::test]
async fn each_preset_records_its_statuses() {
    let all = [200, 204, 302, 400, 401, 403, 404, 405, 408, 409, 422, 425, 429, 500, 503];
    for (policy, recorded) in [
        (RecordStatuses::Final, &[200, 204, 302, 400, 404, 409, 422][..]),
        (RecordStatuses::Below500, &all[..13]),
        (RecordStatuses::Success, &all[..3]),
        (RecordStatuses::All, &all),
    ] {
        let app = App::start(on_memory().recordable(policy));
        for status in all {
            let first = app.post("/", status).with("x-status", status).send().await.ran(status);
            let retry = app.post("/", status).send().await;
            if recorded.contains(&status) { retry.replays(&first) } else { drop(retry.ran(201)) }
        }
    }
}

#[tokio::test]
async fn an_unknown_route_is_not_recorded() {
    let store = MemoryStore::new();
    let old = App::serving(settings(store.clone()), || web::to(HttpResponse::NotFound));
    old.post("/new", "k").send().await.ran(404);
    App::start(settings(store)).post("/new", "k").send().await.ran(201);
}

#[tokio::test]
async fn a_policy_can_keep_a_secret_out() {
    let app = App::start(on_memory().recordable(|exchange: &Exchange<'_>| {
        match exchange.request.uri.path() {
            "/tokens" => Recording::WithoutBody,
            _ => Recording::Release,
        }
    }));
    assert!(!app.post("/tokens", "k").send().await.ran(201).body.is_empty());
    app.post("/tokens", "k").send().await.replays_without_body(201);
}

#[tokio::test]
async fn an_inner_error_counts_by_its_status_and_arrives_unchanged() {
    async fn refuse(
        request: ServiceRequest,
        _: Next<BoxBody>,
    ) -> actix_web::Result<ServiceResponse> {
        let status = request.path()[1..].parse().unwrap();
        // This kind of error renders only once.
        Err(InternalError::from_response("no", HttpResponse::build(status).body("theirs")).into())
    }
    let app = App::serving(on_memory(), || web::to(steered).wrap(from_fn(refuse)));
    let first = app.post("/402", "k").send().await.ran(402);
    assert_eq!(first.body, "theirs");
    app.post("/402", "k").send().await.replays(&first);
    for _ in 0..2 {
        assert_eq!(app.post("/503", "k").send().await.ran(503).body, "theirs");
    }
}

#[tokio::test]
async fn only_allowed_headers_replay_and_they_replay_intact() {
    let app = App::start(on_memory().replay_headers(["X-Charge", "X-Hop"]));
    let every_byte: Vec<u8> = (0x21..=0xff).filter(|&byte| byte != 0x7f).chain(*b" \tz").collect();
    let kept = [
        "content-encoding",
        "content-language",
        "content-disposition",
        "content-location",
        "location",
        "etag",
        "last-modified",
        "link",
        "link",
        "cache-control",
        "retry-after",
        "vary",
        "content-range",
        "content-security-policy",
        "x-content-type-options",
        "x-charge",
    ];
    let mut call = app.post("/", "k").and("x-reply", "Connection: x-hop").and("x-reply", "link:");
    for (n, name) in kept.iter().chain(&["set-cookie", "x-other", "x-hop"]).enumerate() {
        call = call.and("x-reply", [format!("{name}: {n}").as_bytes(), &every_byte].concat());
    }
    let (first, replay) = (call.send().await.ran(201), call.send().await);
    for name in kept.into_iter().chain(["content-type"]) {
        assert!(first.headers.contains_key(name));
        assert_eq!(replay.headers.get_all(name), first.headers.get_all(name));
    }
    for name in ["set-cookie", "x-other", "x-hop"] {
        assert!(first.headers.contains_key(name) && !replay.headers.contains_key(name), "{name}");
    }
}

#[tokio::test]
async fn a_body_over_the_cap_arrives_whole_and_replays_omitted() {
    let app = App::start(on_memory().max_response_bytes(1_000));
    for call in [app.post("/whole", "k"), app.post("/streamed", "k").with("x-chunk-ms", 1)] {
        let fits = call.with("idempotency-key", "fits").with("x-size", 1_000);
        let first = fits.send().await.ran(201);
        fits.send().await.replays(&first);

        let large = ["ETag: \"1\"", "Content-Language: en", "Location: /1"]
            .iter()
            .fold(call.with("x-size", 1_001), |call, header| call.and("x-reply", header));
        assert_eq!(large.send().await.ran(201).body.len(), 1_001);
        let replay = large.send().await;
        replay.replays_without_body(201);
        let headers = ["etag", "content-language", "location"].map(|name| replay.header(name));
        assert_eq!(headers, [None, None, Some("/1")]);
    }
}

#[tokio::test]
async fn the_last_byte_waits_for_the_record() {
    let store = Spy::new();
    let sized = async || {
        let chunks = stream::iter(["ab", "cd"].map(|chunk| Ok::<_, std::io::Error>(chunk.into())));
        HttpResponse::Created().body(SizedStream::new(4, chunks))
    };
    let patient = || settings(store.clone()).record_grace(PATIENCE);
    let (app, sized) = (App::start(patient()), App::serving(patient(), move || web::to(sized)));
    let calls = [
        app.post("/", 1),
        app.post("/", 2).with("x-status", 204),
        app.post("/", 3).with("x-status", 500),
        sized.post("/", 4),
    ];
    for call in calls {
        let shut = store.gate.write().await;
        let mut first = call.spawn();
        tokio::time::timeout(ms(200), &mut first).await.unwrap_err();
        drop(shut);
        let first = first.await.unwrap().unwrap();
        assert_eq!(call.send().await.is_replay(), first.status != 500);
    }
}

#[tokio::test]
async fn a_failed_write_costs_the_caller_nothing_and_lands_later() {
    for grace in [Duration::ZERO, ms(50)] {
        let store = Spy::new();
        let app = App::start(settings(store.clone()).record_grace(grace));
        store.fail_changes(true);
        let first = app.post("/", "kept").send().await.ran(201);
        app.post("/", "freed").with("x-status", 500).send().await.ran(500);
        eventually("writes are retried", async || store.failures() > 4).await;
        for key in ["kept", "freed"] {
            app.post("/", key).send().await.rejected(409, "request_in_flight");
        }
        store.fail_changes(false);
        app.post("/", "kept").until_settled().await.replays(&first);
        app.post("/", "freed").until_settled().await.ran(201);
    }
}

#[tokio::test]
async fn past_the_backlog_bound_bodies_are_dropped_and_completions_are_not() {
    let store = Spy::new();
    let app = App::start(settings(store.clone()).record_grace(ms(1)).max_response_bytes(20 << 20));
    store.fail_changes(true);
    for n in 0..8 {
        app.post("/", n).with("x-size", 20 << 20).send().await.ran(201);
    }
    store.fail_changes(false);
    for n in 0..6 {
        assert_eq!(app.post("/", n).until_settled().await.body.len(), 20 << 20);
    }
    app.post("/", 6).until_settled().await.replays_without_body(201);
}

#[tokio::test]
async fn the_backlog_bound_covers_slow_writes_too() {
    let store = Spy::new();
    let app = App::start(settings(store.clone()).record_grace(ms(1)).max_response_bytes(50 << 20));
    let shut = store.gate.write().await;
    for n in 0..4 {
        app.post("/", n).with("x-size", 50 << 20).send().await.ran(201);
    }
    drop(shut);
    assert_eq!(app.post("/", 1).until_settled().await.body.len(), 50 << 20);
    app.post("/", 2).until_settled().await.replays_without_body(201);
}

#[cfg(feature = "mysql")]
async fn a_body_that_the_database_cannot_take_is_omitted(db: Database) {
    db.run("SET GLOBAL max_allowed_packet = 2097152").await;
    let app = App::start(settings(db.store().await).max_response_bytes(8 << 20));
    assert_eq!(
        app.post("/", "k").with("x-size", 4 << 20).send().await.ran(201).body.len(),
        4 << 20
    );
    app.post("/", "k").until_settled().await.replays_without_body(201);
}

#[tokio::test]
async fn a_policy_sees_the_error_behind_a_response() {
    let policy = |exchange: &Exchange<'_>| match exchange.error.map(ToString::to_string).as_deref()
    {
        Some("declined") => Recording::Record,
        _ => Recording::Release,
    };
    let fail = async |why: String| Err::<String, _>(actix_web::error::ErrorBadGateway(why));
    let app = App::serving(on_memory().recordable(policy), move || web::to(fail));
    for why in ["declined", "busy"] {
        let call = app.post("/", why).body(why);
        call.send().await.ran(502);
        assert_eq!(call.send().await.is_replay(), why == "declined");
    }
}

#[tokio::test]
async fn a_try_again_of_ours_is_not_recorded_when_the_application_passes_it_on() {
    let busy = async || Error::InFlight.error_response();
    let settings = on_memory().recordable(RecordStatuses::All).retry_failures(true);
    let app = App::serving(settings, move || web::to(busy));
    for _ in 0..2 {
        assert!(!app.post("/", "k").send().await.rejected(409, "request_in_flight").is_replay());
    }
}
