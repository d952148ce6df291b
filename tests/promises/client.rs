//! The reqwest layers, against real servers.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use actix_web::{
    dev::ServiceResponse,
    middleware::{ErrorHandlerResponse, ErrorHandlers},
};
use actix_web_idempotency::{
    IdempotencyKey,
    client::{GaveUp, KeyLayer, ResponseExt, RetryLayer, same_origin_redirects},
};
use futures_util::{StreamExt, stream};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reqwest::multipart::Form;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, RequestBuilder};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    fixture::*,
    proxy::{Action, Proxy},
};

on_databases!(new [sqlite, postgres]: a_thousand_operations_survive_a_bad_network);

fn eager() -> RetryLayer {
    RetryLayer::new().backoff(ms(1), ms(20))
}

fn client(retry: RetryLayer, timeout: Duration) -> ClientWithMiddleware {
    retry.client(Call::client().timeout(timeout)).unwrap()
}

/// Answers each request with the next of `replies`, then closes. An empty one is a lost answer.
/// Each is a status, then lines of headers.
async fn scripted(replies: &[&str]) -> (u16, Arc<parking_lot::Mutex<Vec<String>>>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, seen) =
        (listener.local_addr().unwrap().port(), Arc::<parking_lot::Mutex<Vec<_>>>::default());
    let (replies, log) =
        (Vec::from_iter(replies.iter().map(|reply| reply.replace('\n', "\r\n"))), seen.clone());
    tokio::spawn(async move {
        for reply in replies {
            let (mut socket, mut head) = (listener.accept().await.unwrap().0, Vec::new());
            while !head.ends_with(b"\r\n\r\n") {
                head.push(socket.read_u8().await.unwrap());
            }
            log.lock().push(String::from_utf8(head).unwrap());
            if !reply.is_empty() {
                let reply = format!("HTTP/1.1 {reply}\r\nconnection: close\r\n\r\nwhy");
                socket.write_all(reply.as_bytes()).await.unwrap();
            }
        }
    });
    (port, seen)
}

fn keyed(client: &ClientWithMiddleware, site: &impl Site, path: &str, key: &str) -> RequestBuilder {
    let request = client.post(site.url(path)).header("x-user", "ann").header("x-tag", key);
    request.with_extension(IdempotencyKey::new(key).unwrap())
}

async fn a_thousand_operations_survive_a_bad_network(db: Database) {
    let lab = Lab::start(&db).await;
    let (proxy, random) =
        (Proxy::to(lab.port()), parking_lot::Mutex::new(StdRng::seed_from_u64(1)));
    proxy.set(move |packet| match random.lock().random_range(0..100) {
        0..6 => Action::Cut(0),
        6..12 => Action::Cut(packet.bytes.len().saturating_sub(20)),
        12 => Action::Swallow,
        _ => Action::Pass,
    });
    let client = client(eager(), ms(1_500));
    let operation = async |n: usize| {
        let key = n.to_string();
        let response =
            keyed(&client, &proxy.port, "/tx", &key).body(key.clone()).send().await.unwrap();
        let reply = Reply::read(response).await.unwrap();
        assert_eq!(reply.json()["sha256"], hex::encode(Sha256::digest(&key)));
        lab.post("/tx", n).body(key).send().await.replays(&reply);
        reply.is_replay()
    };
    let replayed: Vec<_> =
        stream::iter(0..1_000).map(operation).buffer_unordered(16).collect().await;
    assert!(replayed.into_iter().filter(|replayed| *replayed).count() > 50);
    let distinct = db.count("(SELECT DISTINCT tag FROM lab_effects) tags").await;
    assert_eq!((db.count("lab_effects").await, distinct), (1_000, 1_000));
}

#[tokio::test]
async fn a_slow_handler_behind_a_short_timeout_ends_in_the_replay() {
    let plain =
        on_memory().on_rejection(|rejection| HttpResponse::build(rejection.status()).finish());
    let (apps, client) =
        ([on_memory(), plain].map(App::start), client(RetryLayer::new(), ms(1_000)));
    let check = async |app: &App| {
        let response =
            keyed(&client, app, "/", "k").header("x-sleep-ms", 3_000).send().await.unwrap();
        assert!(response.is_replay() && !response.is_body_omitted());
        assert_eq!((response.url().as_str(), app.runs.of("k")), (&*app.url("/"), 1));
    };
    join_all(apps.iter().map(check)).await;
}

#[tokio::test]
async fn answers_and_unkeyed_requests_are_not_retried() {
    let (store, client) = (Spy::new(), client(eager(), PATIENCE));
    let app = App::start(settings(store.clone()).max_response_bytes(1_000));
    let unkeyed = client.post(app.url("/")).header("x-tag", "none").header("x-status", 503);
    assert_eq!(unkeyed.send().await.unwrap().status(), 503);
    assert_eq!((app.runs.of("none"), store.begins()), (1, 0));

    app.post("/", "recorded")
        .body("")
        .with("x-decide", "record")
        .with("x-status", 503)
        .send()
        .await;
    app.post("/", "reused").send().await;
    app.post("/", "large").body("").with("x-size", 1_001).send().await;
    for (key, status) in [("own", 409), ("recorded", 503), ("reused", 422), ("large", 201)] {
        let before = store.begins();
        let response = keyed(&client, &app, "/", key).header("x-status", 409).send().await.unwrap();
        assert_eq!((response.status().as_u16(), store.begins() - before), (status, 1));
        assert_eq!(response.is_body_omitted(), key == "large");
    }
}

#[tokio::test]
async fn giving_up_returns_the_key_and_retry_after_is_honoured() {
    let (app, client) =
        (App::start(on_memory().retry_failures(true)), client(eager().deadline(ms(700)), PATIENCE));
    for (status, retry_after) in [
        (408, "0"),
        (429, "0"),
        (502, "0"),
        (503, "60"),
        (503, "Fri, 01 Jan 2100 00:00:00 GMT"),
        (503, "18446744073709551615"),
    ] {
        let request = keyed(&client, &app, "/", retry_after).header("x-status", status);
        let request = request.header("x-reply", format!("Retry-After: {retry_after}"));
        let error = request.send().await.unwrap_err();
        let gave_up = GaveUp::within(&error).unwrap();
        assert_eq!(
            (gave_up.key.to_string(), gave_up.status.unwrap().as_u16()),
            (retry_after.into(), status)
        );
        assert_eq!(gave_up.attempts > 1, retry_after == "0");
    }
}

#[tokio::test]
async fn a_body_that_cannot_be_cloned_is_retried_only_through_the_closure() {
    let (app, client) = (App::start(on_memory().retry_failures(true)), client(eager(), PATIENCE));
    let form = |key| {
        let request = Call::client()
            .build()
            .unwrap()
            .post(app.url("/"))
            .header("x-user", "ann")
            .header("x-tag", key);
        RequestBuilder::from_parts(
            client.clone(),
            request.multipart(Form::new().text("a", "b")).build().unwrap(),
        )
    };
    let once = form("once").with_extension(IdempotencyKey::random()).header("x-status", 503);
    assert_eq!((once.send().await.unwrap().status().as_u16(), app.runs.of("once")), (503, 1));

    let (attempts, key) = (AtomicUsize::new(0), IdempotencyKey::random());
    let attempt = || async {
        let status = if attempts.fetch_add(1, SeqCst) < 2 { 503 } else { 201 };
        Ok(form("again").header("x-status", status))
    };
    assert_eq!(eager().send(key.clone(), attempt).await.unwrap().status(), 201);
    assert!(eager().send(key, attempt).await.unwrap().is_replay());
    assert_eq!(app.runs.of("again"), 3);
}

/// Stands for a layer whose token cannot be refreshed after this many requests.
struct FailsAfter(AtomicUsize);

#[async_trait::async_trait]
impl reqwest_middleware::Middleware for FailsAfter {
    async fn handle(
        &self,
        request: reqwest::Request,
        extensions: &mut http::Extensions,
        next: reqwest_middleware::Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        match self.0.fetch_sub(1, SeqCst) {
            0 => Err(reqwest_middleware::Error::middleware(std::io::Error::other("no token"))),
            _ => next.run(request, extensions).await,
        }
    }
}

#[tokio::test]
async fn an_error_after_an_attempt_was_sent_holds_the_key() {
    let app = App::start(on_memory().retry_failures(true));
    for sent in [0, 1] {
        let layered = ClientBuilder::from_client(client(eager(), PATIENCE));
        let layered = layered.with(FailsAfter(sent.into())).build();
        let from_a_layer = keyed(&layered, &app, "/", "k").header("x-status", 503).send().await;

        let (plain, built) = (client(eager(), PATIENCE), AtomicUsize::new(0));
        let build = || async {
            let request = keyed(&plain, &app, "/", "k").header("x-status", 503);
            (built.fetch_add(1, SeqCst) < sent)
                .then_some(request)
                .ok_or(std::io::Error::other("no file"))
        };
        let from_building = eager().send(IdempotencyKey::random(), build).await;
        for error in [from_a_layer, from_building].map(Result::unwrap_err) {
            let has_cause = GaveUp::within(&error).map(|gave_up| gave_up.error.is_some());
            assert_eq!(has_cause, (sent > 0).then_some(true), "{error}");
        }
    }
}

#[tokio::test]
async fn an_error_in_following_a_redirect_holds_the_key() {
    let follows = Call::client().redirect(reqwest::redirect::Policy::limited(2)).build().unwrap();
    let (app, client) =
        (App::start(on_memory()), ClientBuilder::new(follows).with(eager()).build());
    let loops =
        keyed(&client, &app, "/", "k").header("x-status", 307).header("x-reply", "Location: /");
    assert_eq!(GaveUp::within(&loops.send().await.unwrap_err()).unwrap().attempts, 1);
}

#[tokio::test]
async fn the_layers_follow_a_changed_header_name_and_stream_past_their_buffer() {
    let app = App::start(on_memory().header_name("x-key").require_key(true));
    let start = || ClientBuilder::new(Call::client().build().unwrap());
    let keys = start().with(KeyLayer::new().header_name("x-key".parse().unwrap())).build();
    let retries =
        start().with(eager().header_name("x-key".parse().unwrap()).max_buffered_bytes(10)).build();
    let send = async |client| {
        let response = keyed(client, &app, "/", "k").header("x-size", 900_000).send().await;
        Reply::read(response.unwrap()).await.unwrap()
    };
    let first = send(&keys).await.ran(201);
    send(&retries).await.replays(&first);
}

#[tokio::test]
async fn a_refused_connection_is_retried() {
    let (client, closed) =
        (client(eager().deadline(ms(700)), PATIENCE), crate::server::free_port());
    let error = keyed(&client, &closed, "/", "k").send().await.unwrap_err();
    let gave_up = GaveUp::within(&error).unwrap();
    assert!(gave_up.attempts > 1 && gave_up.error.as_ref().unwrap().is_connect());
}

#[tokio::test]
async fn a_response_is_returned_only_if_it_tells_what_became_of_the_operation() {
    const LOST: &str = "";
    const IN_FLIGHT: &str = "409\nidempotency-retryable: true";
    const UNKNOWN: &str = "409\nidempotency-retryable: false";
    const UNSAFE: &str = "500\nidempotency-retryable: false";
    const REUSED: &str = "422\nidempotency-retryable: false";
    const MOVED: &str = "307\nlocation: /elsewhere";
    const SEE_OTHER: &str = "303\nlocation: /elsewhere";
    // The replies, and the status that is returned or given up on, with whether a retry may help.
    type Outcome = Result<u16, (u16, bool)>;
    let cases: &[(&[&str], Outcome)] = &[
        (&["401"], Ok(401)),
        (&[REUSED], Ok(422)),
        (&["429", "401"], Ok(401)),
        (&["502", "500\nidempotency-retryable: true", "201"], Ok(201)),
        (&["503\nidempotency-recorded: true"], Ok(503)),
        (&[LOST, "402\nidempotency-recorded: true"], Ok(402)),
        (&[LOST, "404\nidempotent-replayed: true"], Ok(404)),
        (&[SEE_OTHER], Ok(303)),
        (&[LOST, &format!("{SEE_OTHER}\nidempotent-replayed: true")], Ok(303)),
        (&["301\nlocation: /login"], Ok(301)),
        (&["302\nlocation: /login"], Ok(302)),
        (&[MOVED, "200"], Err((200, true))),
        (&[MOVED, "201\nidempotency-recorded: true"], Ok(201)),
        (&["307\nlocation: /"], Ok(307)),
        (&["409\nretry-after: 0", "423\nretry-after: 0", "425", "201"], Ok(201)),
        (&["408\nretry-after: 0"], Err((408, false))),
        (&["503", "504", "201"], Ok(201)),
        (&["408\nidempotency-retryable: true", "201"], Ok(201)),
        (&["408\nidempotency-retryable: false"], Err((408, false))),
        (&["408"], Err((408, false))),
        (&["500"], Err((500, false))),
        (&["501"], Err((501, false))),
        (&["500\ncontent-length: 99"], Err((500, false))),
        (&[LOST, SEE_OTHER], Err((303, true))),
        (&[UNSAFE], Err((500, false))),
        (&[&format!("{UNSAFE}\ncontent-length: 99")], Err((500, false))),
        (&[UNKNOWN], Err((409, false))),
        (&[LOST, UNKNOWN], Err((409, false))),
        (&[LOST, "401"], Err((401, true))),
        (&[LOST, "429", "403"], Err((403, true))),
        (&["201\ncontent-length: 99", "404"], Err((404, true))),
        (&["504", "412"], Err((412, true))),
        (&[IN_FLIGHT, "413"], Err((413, true))),
        (&[LOST, REUSED], Err((422, true))),
        (&[LOST, "302"], Err((302, true))),
        (&[LOST, MOVED, "200"], Err((200, true))),
        (&[MOVED, "404"], Err((404, true))),
    ];
    for (replies, expected) in cases {
        let (port, seen) = scripted(replies).await;
        let sent =
            keyed(&client(eager().deadline(ms(9_000)), PATIENCE), &port, "/", "k").send().await;
        let outcome = sent.map(|response| response.status().as_u16()).map_err(|error| {
            let gave_up = GaveUp::within(&error).unwrap();
            assert_eq!(gave_up.key.to_string(), "k");
            assert!(gave_up.body == "why" || gave_up.error.is_some(), "{gave_up:?}");
            (gave_up.status.unwrap().as_u16(), gave_up.retryable)
        });
        assert_eq!((outcome, seen.lock().len()), (*expected, replies.len()), "{replies:?}");
    }
}

#[tokio::test]
async fn a_key_follows_a_redirect_only_within_its_origin() {
    let client = client(eager(), PATIENCE);
    for status in [301, 302, 303, 307, 308] {
        let (other, leaked) = scripted(&["200"]).await;
        let away = format!("{status}\nlocation: {}", other.url("/"));
        let (port, seen) = scripted(&["307\nlocation: /near", &away]).await;
        let response = keyed(&client, &port, "/", "k").send().await.unwrap();
        assert_eq!((response.status().as_u16(), leaked.lock().len()), (status, 0));
        assert!(!response.is_final() && seen.lock()[1].contains("idempotency-key: k"));
    }
}

#[tokio::test]
async fn only_unkeyed_request_follows_redirect_as_get() {
    let client = client(eager(), PATIENCE);
    for status in [301, 302, 303] {
        let redirect = format!("{status}\nlocation: /login");
        let (port, seen) = scripted(&[&redirect, &redirect, &redirect, &redirect, "200"]).await;
        let response = keyed(&client, &port, "/", "k").send().await.unwrap();
        assert_eq!((response.status().as_u16(), response.is_final()), (status, false));

        // This client has the policy and no layer.
        let http = Call::client().redirect(same_origin_redirects()).build().unwrap();
        let plain = ClientBuilder::new(http).build();
        let build_request = || async { Ok(plain.post(port.url("/"))) };
        let response = eager().send(IdempotencyKey::random(), build_request).await.unwrap();
        assert_eq!((response.status().as_u16(), seen.lock().len()), (status, 2));

        let prefixed = client.post(port.url("/")).header("x-idempotency-key", "k");
        assert_eq!(prefixed.send().await.unwrap().status(), status);
        assert_eq!(client.get(port.url("/")).send().await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn recorded_redirect_is_final() {
    let (app, client) = (App::start(on_memory()), client(eager(), PATIENCE));
    let request = keyed(&client, &app, "/", "k").header("x-status", 303);
    let response = request.header("x-reply", "Location: /orders/1").send().await.unwrap();
    assert!(response.status() == 303 && response.is_final() && !response.is_replay());
}

#[tokio::test]
async fn handler_failure_is_not_retried_when_outer_middleware_drops_headers() {
    let rebuild = |response: ServiceResponse| {
        let rebuilt = HttpResponse::build(response.status()).body("sorry");
        Ok(ErrorHandlerResponse::Response(response.into_response(rebuilt).map_into_left_body()))
    };
    let idempotency = on_memory().build().unwrap();
    let app = App::with(move |app| {
        let route = web::to(crate::handler::steered).wrap(idempotency.clone());
        app.route("/", route.wrap(ErrorHandlers::new().default_handler(rebuild)));
    });
    let client = client(eager(), PATIENCE);
    for status in ["408", "500"] {
        let error = keyed(&client, &app, "/", status).header("x-status", status).send().await;
        assert!(!GaveUp::within(&error.unwrap_err()).unwrap().retryable);
        assert_eq!(app.runs.of(status), 1);
    }
}

#[tokio::test]
async fn a_handlers_failure_is_retried_only_if_it_is_said_to_be_safe() {
    let (careful, safe) = (App::start(on_memory()), App::start(on_memory().retry_failures(true)));
    let client = client(eager().deadline(ms(2_000)), PATIENCE);
    let fail = async |app: &App, key: &str, header: &str, decision: &str| {
        let request =
            keyed(&client, app, "/", key).header(header, 500).header("x-decide", decision);
        let error = request.send().await.unwrap_err();
        let gave_up = GaveUp::within(&error).unwrap();
        assert_eq!((gave_up.status.unwrap().as_u16(), gave_up.key.to_string()), (500, key.into()));
        (gave_up.retryable, app.runs.of(key) > 1)
    };
    let each = async |header| {
        let released = format!("{header}-released");
        let outcomes = tokio::join!(
            fail(&careful, header, header, ""),
            fail(&careful, &released, header, "release"),
            fail(&safe, header, header, ""),
        );
        assert_eq!(outcomes, ((false, false), (true, true), (true, true)), "{header}");
    };
    join_all(["x-status", "x-panic"].map(each)).await;
}

#[tokio::test]
async fn after_a_lost_answer_only_the_handlers_recorded_one_is_returned() {
    let (app, client) = (App::start(on_memory()), client(eager(), PATIENCE));
    for (key, status, expected) in [("declined", 402, Some(402)), ("expired", 401, None)] {
        let proxy = Proxy::to(app.port());
        proxy.set(|packet| if packet.connection == 0 { Action::Cut(0) } else { Action::Pass });
        let sent = keyed(&client, &proxy.port, "/", key).header("x-status", status).send().await;
        let gave_up = sent.as_ref().err().and_then(GaveUp::within);
        assert_eq!(gave_up.is_some(), expected.is_none());
        let answer = sent.ok().filter(|response| response.is_final() && !response.is_replay());
        assert_eq!(answer.map(|response| response.status().as_u16()), expected);
    }
}
