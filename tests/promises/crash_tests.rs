//! The `testing` feature passes the examples, and catches the usual mistakes.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use actix_web::{
    error::{ErrorBadGateway, ErrorInternalServerError},
    test::{TestRequest, call_service, init_service},
};
use actix_web_idempotency::{
    Abandoned,
    connect::sqlite as connect,
    testing::{self, CrashFailure, Round, crash_at_each_wait},
};
use diesel::{Connection as _, SqliteConnection, connection::SimpleConnection};
use diesel_async::{AsyncConnection, AsyncPgConnection, SimpleAsyncConnection};

use self::services::Services;
use crate::fixture::*;

#[path = "../../examples/checkout/services.rs"]
mod services;
#[path = "../../examples/checkout/shop.rs"]
#[expect(dead_code)]
mod shop;

#[path = "../../examples/charges.rs"]
mod charges;

type Connection = diesel_async::sync_connection_wrapper::SyncConnectionWrapper<SqliteConnection>;

fn post(path: &str) -> TestRequest {
    let request = TestRequest::post().uri(path).insert_header(("x-account", "acme"));
    request.insert_header(("x-user", "ann")).set_json(serde_json::json!({ "amount": 1999 }))
}

async fn crash_test(
    settings: IdempotencyBuilder,
    route: actix_web::Route,
    check: impl AsyncFnMut(&Round),
) -> Result<usize, CrashFailure> {
    let idempotency = settings.on_abandoned(Abandoned::RunAgain).build().unwrap();
    let app = actix_web::App::new().wrap(idempotency).route("/", route);
    crash_at_each_wait(&init_service(app).await, |_| post("/"), check).await
}

#[actix_web::test]
async fn charges_passes() {
    let db = Database::new(Kind::Sqlite).await;
    let pool = charges::open_pool(&db.url).await.unwrap();
    let idempotency = settings(db.store().await).on_abandoned(Abandoned::RunAgain).build().unwrap();
    let app = actix_web::App::new().configure(|app| charges::configure(app, &pool, &idempotency));
    let check = async |round: &Round| assert_eq!(db.count("charges").await, round.number as i64);
    let crashes =
        crash_at_each_wait(&init_service(app).await, |_| post("/v1/charges"), check).await;
    assert!(crashes.unwrap() >= 2);
}

#[actix_web::test]
async fn checkout_passes() {
    let db = Database::new(Kind::Sqlite).await;
    let shop =
        shop::Shop::open(&db.url, Services::at(db.folder.path().join("ledger"))).await.unwrap();
    let app =
        init_service(actix_web::App::new().configure(|app| shop::configure(app, &shop))).await;
    let (mut receipts, mut unknown) = (0, 0);
    let check = async |round: &Round| {
        assert_eq!(db.count("orders").await, round.number as i64);
        assert_eq!(shop.services.done("charge").len(), round.number);
        let before = std::mem::replace(&mut receipts, shop.services.done("receipt").len());
        unknown += usize::from(round.status == 409);
        assert!(receipts - before == 1 || receipts == before && round.status == 409);
    };
    let crashes = crash_at_each_wait(&app, |_| post("/checkout"), check).await.unwrap();
    assert!(crashes >= 8 && (1..crashes / 2).contains(&unknown), "{unknown} of {crashes}");
}

#[actix_web::test]
#[ignore = "needs PostgreSQL"]
async fn a_second_connection_inside_the_transaction_is_caught() {
    for uses_its_own in [false, true] {
        let db = Database::new(Kind::Postgres).await;
        let url = db.url.clone();
        let handler = move |claim: Claim| {
            let url = url.clone();
            async move {
                let connect = async || AsyncPgConnection::establish(&url).await.unwrap();
                let (mut first, mut second) = (connect().await, connect().await);
                let work = claim.transaction(&mut first, async |first| {
                    let connection = if uses_its_own { &mut second } else { first };
                    connection.batch_execute(INSERT).await.map_err(ErrorInternalServerError)?;
                    Ok::<_, actix_web::Error>("done")
                });
                work.await
            }
        };
        let check = async |round: &Round| assert_eq!(db.effects("k").await, round.number as i64);
        let tested =
            crash_test(settings(db.store_with_effects().await), web::to(handler), check).await;
        assert_eq!(tested.is_err(), uses_its_own, "{tested:?}");
    }
}

#[actix_web::test]
async fn a_second_connection_inside_the_blocking_transaction_is_caught() {
    // On SQLite a second connection to the same file would only wait for the first.
    let (db, other) = (Database::new(Kind::Sqlite).await, Database::new(Kind::Sqlite).await);
    other.store_with_effects().await;
    let urls = [db.url.clone(), other.url.clone()];
    let handler = move |claim: Claim| {
        let [ours, theirs] = urls.clone();
        let repository =
            move || SqliteConnection::establish(&theirs).unwrap().batch_execute(INSERT);
        let work = move |_: &mut _| repository().map(|()| "done").map_err(ErrorInternalServerError);
        let connect = move || {
            let mut connection = SqliteConnection::establish(&ours).unwrap();
            connection.batch_execute("PRAGMA busy_timeout = 5000").map(|()| connection)
        };
        async move { claim.blocking_transaction(connect, work).await }
    };
    let check =
        async |round: &Round| assert_eq!(other.effects("k").await, round.number as i64, "rows");
    let failure =
        crash_test(settings(db.store().await), web::to(handler), check).await.unwrap_err();
    assert!(
        failure.to_string().starts_with("after a crash at point 1")
            && failure.problem.contains("rows"),
        "{failure}"
    );
}

#[actix_web::test]
async fn an_outside_call_in_no_step_is_caught() {
    for in_a_step in [false, true] {
        let mails = Arc::new(AtomicUsize::new(0));
        let sent = mails.clone();
        let handler = move |claim: Claim| {
            let sent = sent.clone();
            let mail =
                async move || Ok::<_, actix_web::Error>(sent.fetch_add(1, SeqCst).to_string());
            async move { if in_a_step { claim.step_once("mail", mail).await } else { mail().await } }
        };
        let check = async |round: &Round| assert!(mails.load(SeqCst) <= round.number);
        let tested = crash_test(on_memory(), web::to(handler), check).await;
        assert_eq!(tested.err().map(|failure| failure.had_returned), (!in_a_step).then_some(true));
    }
}

#[actix_web::test]
async fn a_derived_key_with_changing_parameters_is_caught() {
    let folder = tempfile::tempdir().unwrap();
    let services = Arc::new(Services::at(folder.path().join("ledger")));
    let handler = move |claim: Claim| {
        let (services, order) = (services.clone(), rand::random::<u64>().to_string());
        async move {
            services.charge(claim.derive_key("card"), &order, 1).await.map_err(ErrorBadGateway)
        }
    };
    let failure = crash_test(on_memory(), web::to(handler), async |_| {}).await.unwrap_err();
    assert!(failure.point == 1 && failure.problem.contains("other parameters"), "{failure}");
}

#[actix_web::test]
async fn a_route_that_is_not_wrapped_does_not_pass() {
    let app = init_service(actix_web::App::new().route("/", web::to(HttpResponse::Ok))).await;
    let failure = crash_at_each_wait(&app, |_| post("/"), async |_| {}).await.unwrap_err();
    assert!(failure.problem.contains("no handler ran under a claim"), "{failure}");
}

#[actix_web::test]
async fn one_line_gives_a_handler_its_claim() {
    async fn handler(claim: Claim) -> actix_web::Result<String> {
        claim.step_once("mail", async || Ok("sent".to_owned())).await
    }
    assert_eq!(handler(testing::claim()).await.unwrap(), "sent");
    let app = actix_web::App::new().wrap(testing::middleware()).route("/", web::to(handler));
    assert_eq!(call_service(&init_service(app).await, post("/").to_request()).await.status(), 200);
}

#[actix_web::test]
async fn a_repository_that_takes_the_recorder_passes() {
    let (db, apart) = (Database::new(Kind::Sqlite).await, Database::new(Kind::Sqlite).await);
    apart.store_with_effects().await;
    for (db, settings) in [(&db, settings(db.store_with_effects().await)), (&apart, on_memory())] {
        let url = db.url.clone();
        let handler = move |claim: Claim| {
            let (url, recorder) = (url.clone(), claim.recorder());
            let repository = move || {
                let mut connection = SqliteConnection::establish(&url).unwrap();
                connection.batch_execute("PRAGMA busy_timeout = 5000")?;
                connection.immediate_transaction(|connection| {
                    connection.batch_execute(INSERT)?;
                    recorder.prepare(HttpResponse::Created().finish()).write_blocking(connection)
                })
            };
            async { web::block(repository).await?.map_err(ErrorInternalServerError) }
        };
        let check = async |round: &Round| assert_eq!(db.effects("k").await, round.number as i64);
        crash_test(settings, web::to(handler), check).await.unwrap();
    }
}
