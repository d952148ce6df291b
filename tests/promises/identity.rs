//! Whose key a key is, and when two requests are the same.

use actix_web::{HttpRequest, http::header::Date};
use actix_web_idempotency::{Fingerprint, KeyScope};

use crate::fixture::*;

/// Sends the target unchanged, where a client would tidy it.
async fn send_to(app: &App, target: &str, key: &str) -> Reply {
    let call = app.post("", key);
    Reply::from_socket(&mut call.send_head(target.as_bytes(), "content-length: 0").await).await
}

#[tokio::test]
async fn callers_never_share_a_key() {
    let app = App::start(on_memory());
    let call = app.post("/", "k");
    call.send().await.ran(201);
    call.with("x-user", "bob").send().await.ran(201);
    for unknown in [call.without("x-user"), call.with("x-user", ""), call.and("x-user", "bob")] {
        let refusal = unknown.send().await.rejected(401, "principal_missing");
        assert_eq!(refusal.header("www-authenticate"), Some("Bearer"));
    }
    // It is refused with its body unsent.
    let mut socket = call.without("x-user").send_head(b"/", "content-length: 9").await;
    Reply::from_socket(&mut socket).await.rejected(401, "principal_missing");
}

#[tokio::test]
async fn the_parts_of_a_principal_do_not_run_together() {
    let principal = Principal::from_fn(|request: &HttpRequest| {
        let (tenant, user) = request.headers().get("x-user")?.to_str().ok()?.split_once('/')?;
        Some((tenant.to_owned(), user.to_owned()))
    });
    let app = App::start(Idempotency::builder(MemoryStore::new(), principal));
    let call = app.post("/", "k");
    call.with("x-user", "a/bc").send().await.ran(201);
    call.with("x-user", "ab/c").send().await.ran(201);
    call.with("x-user", "a/").send().await.rejected(401, "principal_missing");
}

#[tokio::test]
async fn an_extractor_runs_before_a_replay_and_keeps_its_own_error() {
    let principal = Principal::extractor(|date: web::Header<Date>| date.to_string());
    let app = App::start(Idempotency::builder(MemoryStore::new(), principal));
    let call = app.post("/", "k").with("date", "Sun, 06 Nov 1994 08:49:37 GMT");
    let first = call.send().await.ran(201);
    call.send().await.replays(&first);
    let refusal = call.without("date").send().await;
    assert_eq!((refusal.status, refusal.json()), (400, serde_json::Value::Null));
}

#[tokio::test]
async fn a_single_tenant_is_one_caller() {
    let app = App::start(Idempotency::builder(MemoryStore::new(), Principal::single_tenant()));
    let first = app.post("/", "k").send().await.ran(201);
    app.post("/", "k").without("x-user").send().await.replays(&first);
}

#[tokio::test]
async fn an_anonymous_replay_needs_the_key_and_the_request() {
    let principal = Principal::trusted_header("x-user").or_anonymous();
    let app = App::start(Idempotency::builder(MemoryStore::new(), principal));
    app.post("/", "k").send().await.ran(201);
    let call = app.post("/", "k").without("x-user");
    let first = call.send().await.ran(201);
    call.body("other").send().await.ran(201);
    call.send().await.replays(&first);
}

#[tokio::test]
async fn namespaces_and_routes_keep_keys_apart() {
    let store = MemoryStore::new();
    let [plain, named] =
        ["", "billing"].map(|name| App::start(settings(store.clone()).namespace(name)));
    for call in [
        plain.post("/a", "k"),
        plain.post("/b", "k"),
        plain.post("/a", "k").method("PATCH"),
        named.post("/a", "k"),
    ] {
        call.send().await.ran(201);
    }
    let wide = App::start(settings(store).key_scope(KeyScope::Principal));
    wide.post("/a", "k").send().await.ran(201);
    wide.post("/b", "k").send().await.rejected(422, "key_reused");
    wide.post("/a", "k").method("PATCH").send().await.rejected(422, "key_reused");
}

#[tokio::test]
async fn paths_and_queries_count_as_they_are_decoded() {
    let app = App::start(on_memory());
    for (one, same) in [
        ("/charges", "/%63harges"),
        ("/%c3%A9%2f", "/%C3%a9%2F"),
        ("/q?a=1&b=x+y", "/q?b=x%20y&%61=1"),
    ] {
        let first = send_to(&app, one, "k").await.ran(201);
        send_to(&app, same, "k").await.replays(&first);
    }
    for path in ["/a/b", "/a%2Fb", "/a%%32Fb", "/a%252Fb", "/%FF", "/%FE"] {
        send_to(&app, path, "k").await.ran(201);
    }
    for (one, other) in
        [("a=1&a=2", "a=2&a=1"), ("a=%FF", "a=%FE"), ("a=+", "a=%2B"), ("a=1&b", "a=1%26b")]
    {
        send_to(&app, &format!("/?{one}"), one).await.ran(201);
        send_to(&app, &format!("/?{other}"), one).await.rejected(422, "key_reused");
    }
}

#[tokio::test]
async fn the_raw_fingerprint_takes_the_media_type_and_the_bytes() {
    let app = App::start(on_memory());
    let call = app.post("/", "k").with("content-type", "application/json");
    let first = call.send().await.ran(201);
    call.with("content-type", "Application/JSON ; charset=utf-8").send().await.replays(&first);
    call.with("content-type", "text/plain").send().await.rejected(422, "key_reused");
    call.body("{ }").send().await.rejected(422, "key_reused");
}

#[tokio::test]
async fn the_json_fingerprint_ignores_layout_and_keeps_numbers() {
    let app = App::start(on_memory().fingerprint(Fingerprint::json()));
    for padding in [0, 2 << 20] {
        let call = app.post("/", padding).with("content-type", "application/json");
        let with = |body: &str| call.body(body.to_owned() + &" ".repeat(padding));
        let first = with(r#"{"a":9007199254740993,"b":["é"]}"#).send().await.ran(201);
        with(r#"{ "b": ["\u00e9"], "a": 9007199254740993 }"#).send().await.replays(&first);
        for other in [r#"{"a":9007199254740992,"b":["é"]}"#, "{", &"[".repeat(100_000)] {
            with(other).send().await.rejected(422, "key_reused");
        }
    }
}

#[tokio::test]
async fn a_closure_replaces_the_fingerprint() {
    let first_byte = Fingerprint::from_fn(|_, body| body[..1].to_vec());
    let app = App::start(on_memory().fingerprint(first_byte));
    let first = app.post("/", "k").body("a1").send().await.ran(201);
    app.post("/?other", "k").body("a2").send().await.replays(&first);
    app.post("/", "k").body("b1").send().await.rejected(422, "key_reused");
}

#[tokio::test]
async fn a_principal_may_change_its_type() {
    let (store, id) = (MemoryStore::new(), uuid::Uuid::from_u128(7));
    let send = async |principal| {
        App::start(Idempotency::builder(store.clone(), principal)).post("/", "k").send().await
    };
    let first = send(Principal::from_fn(move |_| (7_u8, id))).await.ran(201);
    send(Principal::from_fn(move |_| ("7", id.into_bytes()))).await.replays(&first);
    send(Principal::from_fn(move |_| (8_i64, id))).await.ran(201);
}

#[tokio::test]
async fn only_a_refused_caller_counts_as_anonymous() {
    /// Fails with the status in the path, and overrides only the response, as many errors do.
    #[derive(Debug, thiserror::Error)]
    #[error("no")]
    struct Login(actix_web::http::StatusCode);
    impl actix_web::ResponseError for Login {
        fn error_response(&self) -> HttpResponse {
            HttpResponse::new(self.0)
        }
    }
    impl actix_web::FromRequest for Login {
        type Error = Self;
        type Future = std::future::Ready<Result<Self, Self>>;
        fn from_request(request: &HttpRequest, _: &mut actix_web::dev::Payload) -> Self::Future {
            std::future::ready(Err(Self(request.path()[1..].parse().unwrap())))
        }
    }
    let principal = Principal::extractor(|_: Login| 1).or_anonymous();
    let app = App::start(Idempotency::builder(MemoryStore::new(), principal));
    app.post("/401", "k").send().await.ran(201);
    app.post("/503", "k").send().await.ran(503);
}

#[tokio::test]
async fn named_headers_count_in_any_fingerprint() {
    for fingerprint in [Fingerprint::raw(), Fingerprint::json(), Fingerprint::from_fn(|_, _| "")] {
        let app = App::start(on_memory().fingerprint(fingerprint.with_headers(["Api-Version"])));
        let call = app.post("/", "k");
        let first = call.and("api-version", "1").and("api-version", "2").send().await.ran(201);
        call.with("api-version", "1, 2").with("x-other", 1).send().await.replays(&first);
        for other in [call.with("api-version", "2"), call] {
            other.send().await.rejected(422, "key_reused");
        }
    }
    let bad = on_memory().fingerprint(Fingerprint::raw().with_headers(["two words"]));
    assert_eq!(bad.build().unwrap_err().setting, "fingerprint");
}

#[tokio::test]
async fn the_same_bytes_replay_across_a_change_between_raw_and_json() {
    let store = MemoryStore::new();
    let apps = [Fingerprint::raw(), Fingerprint::json()];
    let apps = apps.map(|fingerprint| App::start(settings(store.clone()).fingerprint(fingerprint)));
    for (before, after) in [(0, 1), (1, 0)] {
        for padding in [0, 2 << 20] {
            let call =
                apps[before].post("/", before + padding).with("content-type", "application/json");
            let call = call.body(r#"{ "a": 1 }"#.to_owned() + &" ".repeat(padding));
            let first = call.send().await.ran(201);
            call.to(&apps[after]).send().await.replays(&first);
            call.to(&apps[after]).body(r#"{ "a": 2 }"#).send().await.rejected(422, "key_reused");
        }
    }
}

#[tokio::test]
async fn the_key_can_come_from_the_body() {
    let field = |_: &HttpRequest, body: &[u8]| {
        Some(body.strip_prefix(b"key=")?.split(|&byte| byte == b'&').next()?.to_vec())
    };
    let app = App::start(on_memory().key_from(field));
    for padding in [0, 2 << 20] {
        let body = format!("key={padding}&{}", "x".repeat(padding));
        let first = app.unkeyed("/").body(body.clone()).send().await.ran(201);
        assert_eq!(
            first.json()["sha256"],
            hex::encode(<sha2::Sha256 as sha2::Digest>::digest(&body))
        );
        app.post("/", "ignored").body(body).send().await.replays(&first);
    }
    let stranger = app.unkeyed("/").without("x-user");
    assert!(
        stranger.body("abc").send().await.ran(201).json()["sha256"]
            .as_str()
            .unwrap()
            .starts_with("ba7816bf")
    );
    stranger.body("key=k").send().await.rejected(401, "principal_missing");
    app.unkeyed("/").body("key=").send().await.rejected(400, "key_invalid");
    let strict = App::start(on_memory().key_from(field).require_key(true));
    strict.post("/", "ignored").send().await.rejected(400, "key_missing");
}

#[tokio::test]
async fn a_422_names_the_part_that_differs_and_no_other() {
    for fingerprint in [Fingerprint::raw(), Fingerprint::json()] {
        let settings = on_memory().key_scope(KeyScope::Principal);
        let app = App::start(settings.fingerprint(fingerprint.with_headers(["api-version"])));
        let at = |path| app.post(path, "k").with("content-type", "application/json");
        at("/").send().await.ran(201);
        for (call, parts) in [
            (at("/other"), "route"),
            (at("/").method("PATCH"), "route"),
            (at("/?a=1"), "query"),
            (at("/").with("content-type", "application/other+json"), "media type"),
            (at("/").with("api-version", 2), "headers"),
            (at("/").body("[]"), "body"),
            (at("/?a=1").body("[]"), "query and body"),
        ] {
            let problem = call.send().await.rejected(422, "key_reused").json();
            let detail = problem["detail"].as_str().unwrap();
            assert!(detail.ends_with(&format!("It differs in its {parts}.")), "{detail}");
        }
    }
}
