//! The application's writes and the record, committed together.

use std::error::Error;

use actix_web::{HttpRequest, http::StatusCode};
use actix_web_idempotency::{Isolation, store::SupportedBackend};
use diesel::{
    SqliteConnection,
    connection::SimpleConnection,
    r2d2::{ConnectionManager, CustomizeConnection, Pool, R2D2Connection},
};
use diesel_async::{
    AsyncConnection, AsyncPgConnection, SimpleAsyncConnection,
    async_connection_wrapper::AsyncConnectionWrapper,
};

use crate::fixture::*;

on_databases!(new [sqlite, postgres, mysql, citus]:
    the_writes_and_the_record_commit_together_or_not_at_all,
    a_pool_of_four_serves_120_transactions,
    the_blocking_form_gives_the_same_guarantee,
);
on_databases!(new [postgres, mysql, citus]: an_open_transaction_delays_no_other_key, serializable_rarely_aborts);
on_databases!(new [postgres]: misuse_is_refused_and_a_commit_stands, the_isolation_level_holds_past_a_lease);
on_databases!(new [sqlite]: a_blocked_worker_is_no_deadlock);

#[cfg(feature = "mysql")]
on_databases!(new [mysql]: mariadbs_backend_holds_the_level_and_leaves_the_session_as_it_was);

type Outcome = Result<HttpResponse, Box<dyn Error>>;

async fn the_writes_and_the_record_commit_together_or_not_at_all(db: Database) {
    let lab = Lab::start(&db).await;
    for (call, tag) in
        [(lab.post("/tx", "k"), "k"), (lab.unkeyed("/tx").with("x-tag", "none"), "none")]
    {
        call.with("x-status", 503).send().await.ran(503);
        call.with("x-status", 429).send().await.ran(429);
        // With no key, a panic closes the connection as it does without the middleware.
        assert!(
            call.with("x-panic", 1).try_send().await.ok().is_none_or(|reply| reply.status == 500)
        );
        assert_eq!(db.effects(tag).await, 0);
        call.send().await.ran(201);
        assert_eq!(db.effects(tag).await, 1);
    }
    lab.post("/tx", "k").send().await.replayed(201);

    lab.post("/tx", "freed")
        .with("x-decide", "release")
        .send()
        .await
        .rejected(500, "misconfigured");
    assert_eq!(db.effects("freed").await, 0);
    let large = lab.post("/tx", "large").with("x-size", 2 << 20);
    assert_eq!(large.send().await.ran(201).body.len(), 2 << 20);
    large.send().await.replays_without_body(201);
}

async fn a_pool_of_four_serves_120_transactions(db: Database) {
    let lab = Lab::with(&db, &[("LAB_LEASE_MS", "10000")]).await;
    let call =
        async |n| lab.post("/tx", n).with("x-tag", "k").sleeping(ms(5)).send().await.ran(201);
    join_all((0..120).map(call)).await;
    assert_eq!((db.effects("k").await, db.records("status = 201").await), (120, 120));
}

async fn an_open_transaction_delays_no_other_key(db: Database) {
    let lab = Lab::start(&db).await;
    let stuck = lab.post("/tx", "stuck").sleeping(PATIENCE * 2).spawn();
    db.runs.wait_for("stuck", 1).await;
    for n in 0..20 {
        lab.post("/tx", "stuck").send().await.rejected(409, "request_in_flight");
        lab.post("/tx", n).send().await.ran(201);
    }
    assert!(!stuck.is_finished());
}

async fn serializable_rarely_aborts(db: Database) {
    let labs = Lab::pair(&db).await;
    let client = async |client: usize| {
        let mut aborted = 0;
        for n in 0..50 {
            let pause = if client < 4 && n == 1 { LEASE * 3 / 2 } else { ms(1) };
            let call =
                labs[client % 2].post("/tx", format!("{client}-{n}")).with("x-serializable", 1);
            aborted += usize::from(call.sleeping(pause).send().await.status != 201);
        }
        aborted
    };
    let aborted: usize = join_all((0..12).map(client)).await.into_iter().sum();
    assert!(aborted < 6, "{aborted} of 600");
    assert_eq!(db.count("lab_effects").await, 600 - aborted as i64);
}

async fn misuse_is_refused_and_a_commit_stands(db: Database) {
    async fn handler(claim: Claim, request: HttpRequest, url: String) -> Outcome {
        let mut connection = AsyncPgConnection::establish(&url).await?;
        if request.path() == "/nested" {
            use diesel_async::TransactionManager;
            diesel_async::AnsiTransactionManager::begin_transaction(&mut connection).await?;
        }
        let response = claim.transaction(&mut connection, async |connection| -> Outcome {
            connection.batch_execute(INSERT).await?;
            match request.path() {
                "/forbids" => claim.forbid_rerun().await?,
                "/fails" => Err("the work failed")?,
                "/hangs" => std::future::pending().await,
                _ => {}
            }
            Ok(HttpResponse::Created().body("committed"))
        });
        response.await?;
        Err("a failure after the commit".into())
    }
    let store = db.store_with_effects().await;
    let app = App::serving(settings(store).handler_timeout(ms(3_000)), || web::to(handler));
    let elsewhere = Database::new(db.kind).await;
    elsewhere.store_with_effects().await;
    for (path, url, cause) in [
        ("/nested", &db.url, "while a transaction is open"),
        ("/forbids", &db.url, "inside the claim's transaction"),
        ("/fails", &db.url, "the work failed"),
        ("/hangs", &db.url, "handler_timeout"),
        ("/elsewhere", &elsewhere.url, "the store's database"),
        ("/commits", &db.url, "after the commit"),
    ] {
        assert_eq!(db.effects("k").await + elsewhere.effects("k").await, 0);
        let reply = app.post(path, "k").body(url.clone()).send().await;
        assert!(
            reply.status == 500 && String::from_utf8_lossy(&reply.body).contains(cause),
            "{reply:?}"
        );
    }
    let replay = app.post("/commits", "k").body(db.url.clone()).send().await.replayed(201);
    assert_eq!((&replay.body[..], db.effects("k").await), (&b"committed"[..], 1));
    assert_eq!(elsewhere.records("TRUE").await, 0);
}

async fn the_isolation_level_holds_past_a_lease(db: Database) {
    async fn handler(claim: Claim, url: String) -> Outcome {
        let mut connection = AsyncPgConnection::establish(&url).await?;
        let claim = claim.isolation(Isolation::RepeatableRead);
        claim
            .transaction(&mut connection, async |connection| -> Outcome {
                let note =
                    "INSERT INTO lab_effects VALUES (current_setting('transaction_isolation'))";
                connection.batch_execute(note).await?;
                tokio::time::sleep(LEASE * 2).await;
                Ok(HttpResponse::Created().finish())
            })
            .await
    }
    let app =
        App::serving(settings(db.store_with_effects().await).lease(LEASE), || web::to(handler));
    app.post("/", "k").body(db.url.clone()).send().await.ran(201);
    assert_eq!((db.effects("repeatable read").await, db.count("idempotency_leases").await), (1, 1));
}

#[derive(Debug)]
struct Patient;

impl CustomizeConnection<SqliteConnection, diesel::r2d2::Error> for Patient {
    fn on_acquire(&self, connection: &mut SqliteConnection) -> Result<(), diesel::r2d2::Error> {
        connection
            .batch_execute("PRAGMA busy_timeout = 30000")
            .map_err(diesel::r2d2::Error::QueryError)
    }
}

async fn blocking_app(db: &Database, pool_size: u32) -> App {
    /// Synchronous connections that need no C library.
    fn wrapped<C>(url: &str, size: u32) -> Pool<ConnectionManager<AsyncConnectionWrapper<C>>>
    where
        AsyncConnectionWrapper<C>: R2D2Connection + 'static,
    {
        let pool = Pool::builder().max_size(size).build(ConnectionManager::new(url)).unwrap();
        // Each has a runtime, which may not be dropped inside the test's.
        std::mem::forget(pool.clone());
        pool
    }
    let store = db.store_with_effects().await;
    match db.kind {
        Kind::Postgres => serve_blocking(store, wrapped::<AsyncPgConnection>(&db.url, pool_size)),
        #[cfg(feature = "mysql")]
        Kind::Mysql => {
            serve_blocking(store, wrapped::<diesel_async::AsyncMysqlConnection>(&db.url, pool_size))
        }
        _ => {
            let pool = Pool::builder().max_size(pool_size).connection_customizer(Box::new(Patient));
            serve_blocking(store, pool.build(ConnectionManager::new(&db.url)).unwrap())
        }
    }
}

/// The path says what the work does. `/blocks` stalls the worker until the pool has room.
fn serve_blocking<C>(store: DieselStore, pool: Pool<ConnectionManager<C>>) -> App
where
    C: R2D2Connection<Backend: SupportedBackend> + 'static,
{
    let handler = move |claim: Claim, request: HttpRequest| {
        let (pool, rival, path) = (pool.clone(), pool.clone(), request.path().to_owned());
        async move {
            let (started, has_started) = std::sync::mpsc::channel();
            let work = claim.blocking_transaction(
                move || pool.get(),
                move |connection| {
                    connection.batch_execute(INSERT)?;
                    let _ = started.send(());
                    assert_ne!(path, "/panics", "the test asks for this");
                    let status = if path == "/releases" {
                        StatusCode::BAD_GATEWAY
                    } else {
                        StatusCode::CREATED
                    };
                    let made = (web::Json(rand::random::<u32>()), status);
                    (path != "/fails")
                        .then_some(made)
                        .ok_or(Box::<dyn Error + Send + Sync>::from("no"))
                },
            );
            let block = async {
                if request.path() == "/blocks" {
                    has_started.recv().unwrap();
                    rival.get().unwrap();
                }
            };
            futures_util::join!(work, block).0.map_err(actix_web::error::ErrorInternalServerError)
        }
    };
    App::serving(settings(store), move || web::to(handler.clone()))
}

async fn the_blocking_form_gives_the_same_guarantee(db: Database) {
    let app = blocking_app(&db, 4).await;
    for (path, status) in [("/fails", 500), ("/panics", 500), ("/releases", 502)] {
        assert_eq!((app.post(path, "k").send().await.status, db.effects("k").await), (status, 0));
    }
    let twice = async |n| {
        let first = app.post("/", n).send().await.ran(201);
        app.post("/", n).send().await.replays(&first);
    };
    join_all((0..120).map(twice)).await;
    app.unkeyed("/").send().await.ran(201);
    assert_eq!(db.effects("k").await, 121);
}

async fn a_blocked_worker_is_no_deadlock(db: Database) {
    let reply = blocking_app(&db, 1).await.post("/blocks", "k").send().await.ran(500);
    assert!(String::from_utf8_lossy(&reply.body).contains("too many"), "{reply:?}");
    assert_eq!((db.effects("k").await, db.records("status IS NOT NULL").await), (0, 0));
}

#[cfg(feature = "mysql")]
async fn mariadbs_backend_holds_the_level_and_leaves_the_session_as_it_was(db: Database) {
    use diesel::{dsl::sql, select, sql_types::BigInt};
    use diesel_async::{AsyncMariadbConnection, RunQueryDsl};
    async fn handler(claim: Claim, request: HttpRequest, url: String) -> Outcome {
        let (mut ours, mut other) = (
            AsyncMariadbConnection::establish(&url).await?,
            AsyncMariadbConnection::establish(&url).await?,
        );
        let number = |query: &str| select(sql::<BigInt>(&format!("CAST(({query}) AS SIGNED)")));
        let rows = || number("SELECT COUNT(*) FROM lab_effects");
        ours.batch_execute("SET SESSION wait_timeout = 1234").await?;
        let level = if request.path() == "/repeatable" {
            Isolation::RepeatableRead
        } else {
            Isolation::ReadCommitted
        };
        let claim = claim.isolation(level);
        let response = claim.transaction(&mut ours, async |connection| {
            let before: i64 = rows().get_result(connection).await?;
            other.batch_execute(INSERT).await?;
            tokio::time::sleep(LEASE).await;
            rows().get_result(connection).await.map(|after: i64| web::Json(after - before))
        });
        let response = response.await?;
        assert_eq!(number("@@wait_timeout").get_result::<i64>(&mut ours).await?, 1234);
        Ok(response)
    }
    db.store_with_effects().await;
    let url = db.url.replace("mysql://", "mariadb://");
    let factory_url = url.clone();
    let store = DieselStore::from_factory(move || {
        let url = factory_url.clone();
        async move { AsyncMariadbConnection::establish(&url).await }
    });
    let app = App::serving(settings(store.await.unwrap()).lease(LEASE), || web::to(handler));
    for (path, rows_seen) in [("/repeatable", "0"), ("/committed", "1")] {
        let call = app.post(path, "k").body(url.clone());
        assert_eq!(call.send().await.ran(200).body, rows_seen);
        call.send().await.replayed(200);
    }
}
