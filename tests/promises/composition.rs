//! Beside other middleware, in the order that the guide gives.

use actix_cors::Cors;
use actix_identity::{Identity, IdentityMiddleware};
use actix_session::{SessionMiddleware, storage::CookieSessionStore};
use actix_web::{
    HttpMessage, HttpRequest,
    cookie::Key,
    dev::{ServiceRequest, ServiceResponse},
    error::ErrorUnauthorized,
    middleware::{Compress, ErrorHandlerResponse, ErrorHandlers, NormalizePath},
};
use actix_web_httpauth::{extractors::bearer::BearerAuth, middleware::HttpAuthentication};
use tracing_actix_web::TracingLogger;

use crate::{fixture::*, handler::steered};

macro_rules! inside {
    ($settings:expr, $($outer:expr),+) => {{
        let idempotency = $settings.build().unwrap();
        App::with(move |app| {
            let inner = web::scope("/v1").wrap(idempotency.clone()).route("/charges", web::to(steered));
            let log_in = async |request: HttpRequest, name: String| {
                Identity::login(&request.extensions(), name).map(|_| "")
            };
            app.service(web::scope("").service(inner).route("/login", web::to(log_in))$(.wrap($outer))+);
        })
    }};
}

#[tokio::test]
async fn cors_decorates_replays_and_rejections() {
    let app = inside!(
        on_memory(),
        Cors::default()
            .allow_any_origin()
            .allow_any_method()
            .allowed_headers(["idempotency-key"])
            .expose_headers(["idempotent-replayed"])
    );
    let call = app.post("/v1/charges", "k").with("origin", "https://one.example");
    let preflight = call.method("OPTIONS").with("access-control-request-method", "POST");
    preflight.with("access-control-request-headers", "idempotency-key").send().await.ran(200);
    call.send().await.ran(201);
    let call = call.with("origin", "https://two.example");
    for reply in [
        call.send().await.replayed(201),
        call.body("other").send().await.rejected(422, "key_reused"),
    ] {
        assert_eq!(reply.header("access-control-allow-origin"), Some("https://two.example"));
        assert_eq!(reply.header("access-control-expose-headers"), Some("idempotent-replayed"));
    }
}

#[tokio::test]
async fn compress_encodes_for_each_caller() {
    let app = inside!(on_memory(), Compress::default());
    let call = app.post("/v1/charges", "k").with("x-size", 5_000);
    let first = call.with("accept-encoding", "gzip").send().await.ran(201);
    let plain = std::io::read_to_string(flate2::read::GzDecoder::new(&first.body[..])).unwrap();
    let replay = call.send().await.replayed(201);
    assert_eq!((replay.header("content-encoding"), &replay.body[..]), (None, plain.as_bytes()));
}

#[tokio::test]
async fn normalize_path_makes_two_spellings_one() {
    let app = inside!(on_memory(), NormalizePath::trim());
    let first = app.post("/v1//charges/", "k").send().await.ran(201);
    app.post("/v1/charges", "k").send().await.replays(&first);
}

#[tokio::test]
async fn error_handlers_see_first_answers_replays_and_rejections() {
    fn stamp<B>(mut response: ServiceResponse<B>) -> actix_web::Result<ErrorHandlerResponse<B>> {
        response.headers_mut().append("x-seen".parse().unwrap(), 1.into());
        Ok(ErrorHandlerResponse::Response(response.map_into_left_body()))
    }
    let app = inside!(on_memory(), ErrorHandlers::new().default_handler(stamp));
    let call = app.post("/v1/charges", "k").with("x-status", 402);
    for reply in
        [call.send().await.ran(402), call.send().await.replayed(402), call.body("").send().await]
    {
        assert_eq!(reply.headers.get_all("x-seen").iter().count(), 1);
    }
}

#[tokio::test]
async fn a_tracing_logger_changes_no_answer() {
    let app = inside!(on_memory().retry_failures(true), TracingLogger::default());
    let call = app.post("/v1/charges", "k");
    call.with("x-panic", 1).send().await.rejected(500, "handler_panicked");
    let first = call.send().await.ran(201);
    call.send().await.replays(&first);
}

#[tokio::test]
async fn a_refreshed_bearer_token_is_the_same_caller() {
    #[derive(Clone)]
    struct User(String);
    async fn verify(
        request: ServiceRequest,
        token: BearerAuth,
    ) -> Result<ServiceRequest, (actix_web::Error, ServiceRequest)> {
        let Some((user, _)) = token.token().split_once('.') else {
            return Err((ErrorUnauthorized("revoked"), request));
        };
        request.extensions_mut().insert(User(user.into()));
        Ok(request)
    }
    let principal = Principal::extractor(|user: web::ReqData<User>| user.into_inner().0);
    let app = inside!(
        Idempotency::builder(MemoryStore::new(), principal),
        HttpAuthentication::bearer(verify)
    );
    let with =
        |token| app.post("/v1/charges", "k").with("authorization", format!("Bearer {token}"));
    let first = with("ann.1").send().await.ran(201);
    with("ann.2").send().await.replays(&first);
    with("bob.1").send().await.ran(201);
    with("ann").send().await.ran(401);
}

#[tokio::test]
async fn a_new_session_is_the_same_caller() {
    let principal = Principal::extractor(|identity: Identity| identity.id().ok());
    let app = inside!(
        Idempotency::builder(MemoryStore::new(), principal),
        IdentityMiddleware::default(),
        SessionMiddleware::new(CookieSessionStore::default(), Key::from(&[7; 64]))
    );
    let call = app.post("/v1/charges", "k");
    let logged_in = async |name| {
        let reply = app.unkeyed("/login").body(name).send().await;
        call.with("cookie", reply.header("set-cookie").unwrap().split(';').next().unwrap())
            .send()
            .await
    };
    let first = logged_in("ann").await.ran(201);
    logged_in("ann").await.replays(&first);
    logged_in("bob").await.ran(201);
    call.send().await.ran(401);
}
