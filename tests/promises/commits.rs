//! A success from the transaction means a commit, with or without a key.

use std::error::Error;

use actix_web::{
    HttpRequest,
    body::{BoxBody, to_bytes},
    dev::{ServiceRequest, ServiceResponse},
    error::{ErrorBadRequest, ErrorInternalServerError, ErrorPaymentRequired},
    middleware::{Next, from_fn},
};
use diesel::{Connection, SqliteConnection, connection::SimpleConnection};
use diesel_async::{AsyncConnection, AsyncPgConnection, SimpleAsyncConnection};
use futures_util::{StreamExt, stream};

use crate::{effects::Effects, fixture::*};

on_databases!(new [sqlite, postgres, mysql, citus]:
    what_cannot_commit_is_no_success,
    a_caught_failure_is_answered_and_recorded,
    a_handler_cannot_contradict_its_transaction,
    a_dropped_transaction_frees_its_locks_and_is_no_success,
    only_the_own_transaction_that_committed_is_replayed,
    the_record_follows_what_inner_middleware_sends,
    a_timeout_during_a_query_frees_the_connection_and_its_locks,
    an_own_transaction_commits_with_its_record,
    an_own_transaction_that_rolls_back_is_no_success,
    a_test_transaction_and_a_memory_store_work,
);
on_databases!(new [postgres, mysql, citus]: a_lost_claim_is_an_error_and_a_409);
on_databases!(new [postgres]: a_commit_in_doubt_gets_no_final_answer, an_own_transaction_that_is_doomed_is_no_success);
on_databases!(new [postgres]: the_search_path_does_not_matter, an_own_transaction_takes_any_closure_and_driver);
on_databases!(new [postgres, citus]: an_own_transaction_that_is_left_open_frees_its_key);
on_databases!(new [sqlite]: blocking_code_uses_the_types_of_actix, a_store_that_hides_its_sql_confirms_no_record);
#[cfg(feature = "mysql")]
on_databases!(on_own_server [mysql]: a_body_that_no_packet_holds_is_omitted, a_hidden_rollback_commits_nothing);

type Outcome = Result<HttpResponse, Box<dyn Error>>;

/// Serves `$handler` with the claim, the path and a connection from a pool of one.
macro_rules! serving {
    ($db:expr, $settings:expr, |$claim:ident, $path:ident, $connection:ident| $handler:block $(, $wrap:expr)?) => {{
        let pool = Arc::new(Effects::connect(&$db.url, 1, false).await.unwrap());
        let handler = move |$claim: Claim, request: HttpRequest| {
            let pool = pool.clone();
            async move {
                let $path = request.path();
                let outcome: Outcome = on_any_pool!(&*pool, pool => {
                    let $connection = &mut pool.get().await?;
                    $handler
                });
                outcome
            }
        };
        App::serving($settings, move || web::to(handler.clone())$(.wrap($wrap))?)
    }};
}

fn with_and_without_a_key(app: &App, path: &str) -> [Call; 2] {
    [app.post(path, "k"), app.unkeyed(path)]
}

async fn what_cannot_commit_is_no_success(db: Database) {
    let app = serving!(db, settings(db.store().await), |claim, path, connection| {
        if path == "/twice" {
            claim.transaction(connection, async |_| Ok::<_, Box<dyn Error>>("first")).await?;
        }
        let work = claim.transaction(connection, async |connection| -> Outcome {
            connection.batch_execute(INSERT).await?;
            match path {
                "/savepoint" => {
                    let (began, has_begun) = tokio::sync::oneshot::channel();
                    let nested = connection.transaction(async |_| {
                        began.send(()).unwrap();
                        std::future::pending::<diesel::QueryResult<()>>().await
                    });
                    tokio::select! { _ = nested => {}, _ = has_begun => {} }
                }
                "/released" | "/declined" => claim.release(),
                "/ignored" => drop(connection.batch_execute("SELECT * FROM missing").await),
                "/ended" => connection.batch_execute("ROLLBACK").await?,
                _ => {}
            }
            Ok(HttpResponse::new(if path == "/declined" { "402" } else { "201" }.parse()?))
        });
        work.await
    });
    let mut cases = vec![
        ("/savepoint", 500),
        ("/released", 500),
        ("/declined", 402),
        ("/ended", 500),
        ("/twice", 500),
    ];
    // Elsewhere a failed statement does not doom its transaction.
    cases.extend((db.kind == Kind::Postgres).then_some(("/ignored", 500)));
    for (path, status) in cases {
        for call in with_and_without_a_key(&app, path) {
            let reply = call.send().await;
            assert_eq!((reply.status, db.effects("k").await), (status, 0), "{path}: {reply:?}");
        }
    }
    assert_eq!(db.records("status = 201").await, 0);
    app.post("/", "k").send().await.ran(201);
    assert_eq!(db.effects("k").await, 1);
}

async fn a_caught_failure_is_answered_and_recorded(db: Database) {
    db.run("CREATE TABLE names (name INTEGER PRIMARY KEY)").await;
    db.run("INSERT INTO names VALUES (1)").await;
    let app = serving!(db, settings(db.store().await), |claim, _path, connection| {
        let work = claim.transaction(connection, async |connection| -> Outcome {
            connection.batch_execute(INSERT).await?;
            connection.batch_execute("INSERT INTO names VALUES (1)").await.unwrap_err();
            Ok(HttpResponse::Conflict().body("taken"))
        });
        work.await
    });
    let [keyed, unkeyed] = with_and_without_a_key(&app, "/");
    let first = keyed.send().await.ran(409);
    assert_eq!(first.header("idempotency-recorded"), Some("true"));
    keyed.send().await.replays(&first);
    let with_a_key = db.effects("k").await;
    unkeyed.send().await.ran(409);
    assert_eq!(
        (with_a_key, db.effects("k").await),
        if db.kind == Kind::Postgres { (0, 0) } else { (1, 2) }
    );
}

async fn a_handler_cannot_contradict_its_transaction(db: Database) {
    let app = serving!(db, settings(db.store().await), |claim, path, connection| {
        let (inside, outside) = path[1..].split_once('/').unwrap();
        let work = claim.transaction(connection, async |connection| -> Outcome {
            connection.batch_execute(INSERT).await?;
            Ok(HttpResponse::build(inside.parse()?).body("inside"))
        });
        work.await?;
        Ok(HttpResponse::build(outside.parse()?).body("outside"))
    });
    app.post("/403/201", "k").send().await.rejected(500, "handler_unfinished");
    assert_eq!(db.effects("k").await, 0);
    for (path, status) in [("/200/201", 200), ("/201/400", 201)] {
        for _ in 0..2 {
            let reply = app.post(path, "k").send().await;
            assert_eq!((reply.status, &reply.body[..]), (status, &b"inside"[..]));
        }
    }
    assert_eq!(db.effects("k").await, 2);
}

async fn a_dropped_transaction_frees_its_locks_and_is_no_success(db: Database) {
    let app = serving!(db, settings(db.store().await), |claim, path, connection| {
        let (wrote, has_written) = tokio::sync::oneshot::channel();
        let work = claim.transaction(connection, async |connection| -> Outcome {
            connection.batch_execute(INSERT).await?;
            if path == "/dropped" {
                wrote.send(()).unwrap();
                std::future::pending::<()>().await;
            }
            Ok(HttpResponse::Created().finish())
        });
        tokio::select! {
            response = work => response,
            Ok(()) = has_written => Ok(HttpResponse::Accepted().finish()),
        }
    });
    app.post("/dropped", "k").send().await.rejected(500, "handler_unfinished");
    app.post("/", "k").send().await.ran(201);
    assert_eq!(db.effects("k").await, 1);
}

async fn a_commit_in_doubt_gets_no_final_answer(db: Database) {
    let (give_up, store) = (Arc::new(tokio::sync::Notify::new()), db.store().await);
    let gives_up = give_up.clone();
    let pool = Arc::new(Effects::connect(&db.url, 1, false).await.unwrap());
    let handler = move |claim: Claim| {
        let (pool, gives_up) = (pool.clone(), gives_up.clone());
        async move {
            on_any_pool!(&*pool, pool => {
                let connection = &mut pool.get().await?;
                let work = claim.transaction(connection, async |connection| -> Outcome {
                    connection.batch_execute(INSERT).await?;
                    Ok(HttpResponse::Created().finish())
                });
                tokio::select! {
                    response = work => response,
                    () = gives_up.notified() => Ok(HttpResponse::Conflict().body("not paid")),
                }
            })
        }
    };
    let app = App::serving(settings(store), move || web::to(handler.clone()));
    db.run("CREATE FUNCTION held() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_advisory_xact_lock(7); RETURN NULL; END $$").await;
    db.run("CREATE CONSTRAINT TRIGGER held AFTER INSERT ON lab_effects INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION held()").await;
    let mut holder = AsyncPgConnection::establish(&db.url).await.unwrap();
    holder.batch_execute("SELECT pg_advisory_lock(7)").await.unwrap();

    let call = app.post("/", "k");
    let (first, ()) = tokio::join!(call.send(), async {
        let waiting = "EXISTS (SELECT FROM pg_stat_activity \
                       WHERE wait_event = 'advisory' AND datname = current_database())";
        db.wait_for_records(waiting, 1).await;
        give_up.notify_one();
    });
    first.rejected(500, "handler_unfinished");
    drop(holder);
    db.wait_for_records("status = 201", 1).await;
    call.send().await.replayed(201);
}

async fn only_the_own_transaction_that_committed_is_replayed(db: Database) {
    let app = serving!(db, settings(db.store().await), |claim, path, connection| {
        let (recorder, mut last) = (claim.recorder(), None);
        for number in 1..=3 {
            let tried = connection.transaction(async |connection| {
                connection.batch_execute(INSERT).await?;
                let record = recorder.prepare(HttpResponse::Created().body(number.to_string()));
                let recorded = record.write(connection).await?;
                let is_due = path[1..] == number.to_string();
                is_due.then_some(recorded).ok_or(diesel::result::Error::RollbackTransaction)
            });
            last = tried.await.ok().or(last);
        }
        Ok(last.unwrap().into())
    });
    for number in ["1", "2", "3"] {
        let call = app.post(&format!("/{number}"), "k");
        let first = call.send().await.ran(201);
        assert_eq!(call.send().await.replayed(201).body, number);
        assert_eq!(first.body, number);
    }
    assert_eq!(db.effects("k").await, 3);
}

async fn an_own_transaction_that_is_doomed_is_no_success(db: Database) {
    let app = serving!(db, settings(db.store().await), |claim, _path, connection| {
        let recorder = claim.recorder();
        let work = connection.transaction(async |connection| {
            connection.batch_execute("SELECT * FROM missing").await.unwrap_err();
            let record = recorder.prepare(HttpResponse::Created().finish());
            record.write(connection).await
        });
        Ok(work.await?.into())
    });
    for call in with_and_without_a_key(&app, "/") {
        assert_eq!(call.send().await.status, 500);
    }
}

async fn a_lost_claim_is_an_error_and_a_409(db: Database) {
    let (url, went_on) = (db.url.clone(), Arc::new(std::sync::atomic::AtomicBool::new(false)));
    let (seen, rival) =
        (went_on.clone(), Arc::new(Effects::connect(&url, 1, false).await.unwrap()));
    let pool = Arc::new(Effects::connect(&url, 1, false).await.unwrap());
    let handler = move |claim: Claim| {
        let (pool, rival, went_on) = (pool.clone(), rival.clone(), went_on.clone());
        async move {
            let overtake = async {
                let steal = "UPDATE idempotency_records SET token = token + 1";
                on_any_pool!(&*rival, pool => pool.get().await.unwrap().batch_execute(steal).await.unwrap());
                HttpResponse::Created().finish()
            };
            pool.insert_and(&claim, "k", overtake).await.map_err(ErrorBadRequest)?;
            went_on.store(true, std::sync::atomic::Ordering::SeqCst);
            Ok::<_, actix_web::Error>("done")
        }
    };
    let app = App::serving(settings(db.store().await), move || web::to(handler.clone()));
    app.post("/", "k").send().await.rejected(409, "request_in_flight");
    assert_eq!((seen.load(std::sync::atomic::Ordering::SeqCst), db.effects("k").await), (false, 0));
}

async fn the_record_follows_what_inner_middleware_sends(db: Database) {
    async fn mask(
        request: ServiceRequest,
        next: Next<BoxBody>,
    ) -> actix_web::Result<ServiceResponse> {
        let (request, response) = next.call(request).await?.into_parts();
        let masked =
            String::from_utf8_lossy(&to_bytes(response.into_body()).await?).replace('4', "*");
        let mut response = HttpResponse::Created();
        response.insert_header(("location", "/masked"));
        let response = match request.path().ends_with("to-stream") {
            true => response.streaming(stream::iter([masked.into()]).map(Ok::<_, std::io::Error>)),
            false => response.body(masked),
        };
        Ok(ServiceResponse::new(request, response))
    }
    let app = serving!(
        db,
        settings(db.store().await),
        |claim, path, connection| {
            let mut response = HttpResponse::Created();
            let response = match path.starts_with("/stream") {
                true => {
                    response.streaming(stream::iter(["4242".into()]).map(Ok::<_, std::io::Error>))
                }
                false => response.body("4242"),
            };
            claim.transaction(connection, async |_| Ok(response)).await
        },
        from_fn(mask)
    );
    for path in ["/whole-to-whole", "/whole-to-stream", "/stream-to-whole", "/stream-to-stream"] {
        let first = app.post(path, "k").send().await.ran(201);
        let replay = app.post(path, "k").send().await;
        replay.replays(&first);
        assert_eq!((&replay.body[..], replay.header("location")), (&b"*2*2"[..], Some("/masked")));
    }
}

async fn a_timeout_during_a_query_frees_the_connection_and_its_locks(db: Database) {
    let settings = settings(db.store().await).handler_timeout(ms(1_000)).store_timeout(ms(3_000));
    db.run("CREATE TABLE slow (query TEXT)").await;
    let app = serving!(db, settings, |claim, path, connection| {
        let slow = match path {
            "/Postgres" => "SELECT pg_sleep(2)",
            "/Mysql" => "SELECT SLEEP(2)",
            "/Sqlite" => {
                "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 8000000) SELECT count(*) FROM n"
            }
            _ => "SELECT 1",
        };
        let work = claim.transaction(connection, async |connection| -> Outcome {
            connection.batch_execute(INSERT).await?;
            loop {
                connection.batch_execute(slow).await?;
                if path == "/" {
                    return Ok(HttpResponse::Created().finish());
                }
            }
        });
        work.await
    });
    app.post(&format!("/{:?}", db.kind), "slow").send().await.rejected(500, "handler_timeout");
    // Nothing has touched the pool since, so only a rollback can have freed SQLite's lock.
    db.run("INSERT INTO slow VALUES ('written')").await;
    for key in 0..3 {
        let first = app.post("/", key).send().await.ran(201);
        app.post("/", key).send().await.replays(&first);
    }
    assert_eq!(db.effects("k").await, 3);
}

#[cfg(feature = "mysql")]
async fn a_body_that_no_packet_holds_is_omitted(db: Database) {
    db.run("SET GLOBAL max_allowed_packet = 1048576").await;
    let lab = Lab::start(&db).await;
    for path in ["/tx", "/own"] {
        let call = lab.post(path, path).with("x-size", 1 << 20);
        assert_eq!(call.send().await.ran(201).body.len(), 1 << 20);
        call.send().await.replays_without_body(201);
        assert_eq!(db.effects(path).await, 1);
    }
}

/// A deadlock ends MySQL's transaction as `ROLLBACK` does, and a closure may ignore its error.
#[cfg(feature = "mysql")]
async fn a_hidden_rollback_commits_nothing(db: Database) {
    let app = serving!(db, settings(db.store().await), |claim, _path, connection| {
        let work = claim.transaction(connection, async |connection| -> Outcome {
            connection.batch_execute("ROLLBACK").await?;
            connection.batch_execute(INSERT).await?;
            Ok(HttpResponse::Created().finish())
        });
        let failed = work.await.is_err();
        connection.batch_execute("INSERT INTO lab_effects VALUES ('autocommit')").await?;
        Ok(HttpResponse::new(if failed { "500" } else { "201" }.parse()?))
    });
    for call in with_and_without_a_key(&app, "/") {
        call.send().await.ran(500);
    }
    assert_eq!((db.effects("k").await, db.effects("autocommit").await), (0, 2));
}

async fn the_search_path_does_not_matter(db: Database) {
    let app = serving!(db, settings(db.store().await), |claim, _path, connection| {
        connection.batch_execute("SET search_path = pg_catalog").await?;
        let work = claim.transaction(connection, async |connection| -> Outcome {
            connection
                .batch_execute(
                    "SET LOCAL search_path = ''; INSERT INTO public.lab_effects VALUES ('k')",
                )
                .await?;
            Ok(HttpResponse::Created().finish())
        });
        work.await
    });
    let first = app.post("/", "k").send().await.ran(201);
    app.post("/", "k").send().await.replays(&first);
}

async fn an_own_transaction_commits_with_its_record(db: Database) {
    let lab = Lab::start(&db).await;
    for (call, tag) in
        [(lab.post("/own", "k"), "k"), (lab.unkeyed("/own").with("x-tag", "none"), "none")]
    {
        call.with("x-status", 503).send().await.ran(503);
        assert_eq!(call.with("x-decide", "release").send().await.status, 500);
        assert_eq!(db.effects(tag).await, 0);
        call.send().await.ran(201);
        assert_eq!(db.effects(tag).await, 1);
    }
    lab.post("/own", "k").send().await.replayed(201);
}

async fn an_own_transaction_that_rolls_back_is_no_success(db: Database) {
    let app = serving!(db, settings(db.store().await), |claim, path, connection| {
        let (recorder, mut kept) = (claim.recorder(), None);
        let record = recorder.prepare(HttpResponse::Created().finish());
        if path == "/outside" {
            return Ok(record.write(connection).await?.into());
        }
        let ignored = connection.transaction(async |connection| {
            connection.batch_execute(INSERT).await?;
            kept = Some(record.write(connection).await?);
            Err::<(), _>(diesel::result::Error::RollbackTransaction)
        });
        ignored.await.unwrap_err();
        Ok(kept.unwrap().into())
    });
    for path in ["/", "/", "/outside"] {
        let reply = app.post(path, "k").send().await;
        assert_eq!((reply.status, reply.is_replay()), (500, false), "{reply:?}");
    }
    assert_eq!((db.effects("k").await, db.records("status IS NOT NULL").await), (0, 0));
}

async fn an_own_transaction_that_is_left_open_frees_its_key(db: Database) {
    let left_open = Arc::new(parking_lot::Mutex::new(None));
    let handler = move |claim: Claim, url: String| {
        let left_open = Arc::clone(&left_open);
        async move {
            let (client, connection) = tokio_postgres::connect(&url, tokio_postgres::NoTls).await?;
            tokio::spawn(connection);
            let record = claim.recorder().prepare(HttpResponse::Created().finish());
            client.batch_execute(&format!("BEGIN; {INSERT}; {}", record.sql())).await?;
            if claim.attempt() == 1 {
                *left_open.lock() = Some(client);
                return Outcome::Err("frozen before its commit".into());
            }
            client.batch_execute("COMMIT").await?;
            Ok(record.confirm(1)?.into())
        }
    };
    let settings = settings(db.store_with_effects().await).lease(LEASE);
    let app = App::serving(settings, move || web::to(handler.clone()));
    let call = app.post("/", "k").body(db.url.clone());
    assert_eq!(call.send().await.status, 500);
    call.until_settled().await.ran(201);
    assert_eq!(db.effects("k").await, 1);
}

async fn an_own_transaction_takes_any_closure_and_driver(db: Database) {
    async fn handler(claim: Claim, request: HttpRequest, url: String) -> Outcome {
        let recorder = claim.recorder();
        if request.path() == "/builder" {
            let mut connection = AsyncPgConnection::establish(&url).await?;
            let mut builder = connection.build_transaction().serializable();
            let recorded = builder.run(async |connection| {
                connection.batch_execute(INSERT).await?;
                let record = recorder.prepare(HttpResponse::Created().body("paid"));
                record.write(connection).await
            });
            return Ok(recorded.await?.into());
        }
        let (mut client, connection) = tokio_postgres::connect(&url, tokio_postgres::NoTls).await?;
        tokio::spawn(connection);
        let transaction = client.transaction().await?;
        transaction.execute(INSERT, &[]).await?;
        let record = recorder.prepare(HttpResponse::Created().body("paid"));
        let rows = transaction.execute(&record.sql(), &[]).await?;
        let recorded = record.confirm(rows)?;
        transaction.commit().await?;
        Ok(recorded.into())
    }
    let app = App::serving(settings(db.store_with_effects().await), || web::to(handler));
    for path in ["/builder", "/driver"] {
        let call = app.post(path, "k").body(db.url.clone());
        let first = call.send().await.ran(201);
        call.send().await.replays(&first);
        app.unkeyed(path).body(db.url.clone()).send().await.ran(201);
    }
    assert_eq!(db.effects("k").await, 4);
}

async fn a_store_that_hides_its_sql_confirms_no_record(db: Database) {
    use actix_web_idempotency::store::*;
    struct Wrapper(DieselStore);
    impl Store for Wrapper {
        async fn begin(&self, claim: Arc<NewClaim>) -> Result<Begun, StoreError> {
            self.0.begin(claim).await
        }
        async fn take_over(&self, takeover: Takeover) -> Result<bool, StoreError> {
            self.0.take_over(takeover).await
        }
        async fn renew(&self, renewal: Renewal) -> Result<Vec<Owner>, StoreError> {
            self.0.renew(renewal).await
        }
        async fn settle(&self, change: Change) -> Result<bool, StoreError> {
            self.0.settle(change).await
        }
        async fn sweep(&self, batch: SweepBatch) -> Result<Swept, StoreError> {
            self.0.sweep(batch).await
        }
    }
    async fn handler(claim: Claim) -> Outcome {
        Ok(claim.recorder().prepare(HttpResponse::Created().finish()).confirm(1)?.into())
    }
    let app = App::serving(settings(Wrapper(db.store().await)), || web::to(handler));
    let reply = app.post("/", "k").send().await.ran(500);
    assert!(String::from_utf8_lossy(&reply.body).contains("transaction_sql"), "{reply:?}");
    assert_eq!(db.records("status IS NOT NULL").await, 0);
}

async fn blocking_code_uses_the_types_of_actix(db: Database) {
    async fn handler(
        claim: Claim,
        request: HttpRequest,
        url: String,
    ) -> actix_web::Result<HttpResponse> {
        let (path, connect) =
            (request.path().to_owned(), move || SqliteConnection::establish(&url));
        if path == "/own" {
            let recorder = claim.recorder();
            let recorded = web::block(move || {
                connect().unwrap().transaction(|connection| {
                    connection.batch_execute(INSERT)?;
                    recorder.prepare(HttpResponse::Created().finish()).write_blocking(connection)
                })
            });
            return Ok(recorded.await?.map_err(ErrorInternalServerError)?.into());
        }
        let work = claim.blocking_transaction(connect, move |connection| {
            connection.batch_execute(INSERT).map_err(ErrorInternalServerError)?;
            match &*path {
                "/declined" => Err(ErrorPaymentRequired("no funds")),
                _ => Ok(HttpResponse::Created().insert_header(("location", "/1")).body("paid")),
            }
        });
        work.await
    }
    let app = App::serving(settings(db.store_with_effects().await), || web::to(handler));
    for (path, status, body, effects) in
        [("/declined", 402, "no funds", 0), ("/", 201, "paid", 1), ("/own", 201, "", 2)]
    {
        let call = app.post(path, "k").body(db.url.clone());
        let first = call.send().await.ran(status);
        call.send().await.replays(&first);
        assert_eq!((&first.body[..], db.effects("k").await), (body.as_bytes(), effects));
    }
    let unreachable = app.post("/", "other").body("/no/such/folder/file").send().await.ran(500);
    assert_eq!(unreachable.body, "");
}

async fn a_test_transaction_and_a_memory_store_work(db: Database) {
    let store = db.store().await;
    let mut cases = vec![(on_memory(), "/commits", 1), (on_memory(), "/test", 0)];
    // On SQLite a test's transaction keeps the store from writing to the same file.
    cases.extend((db.kind != Kind::Sqlite).then(|| (settings(store), "/test", 0)));
    for (settings, path, effects) in cases {
        let app = serving!(db, settings, |claim, path, connection| {
            if path == "/test" {
                connection.begin_test_transaction().await?;
            }
            let fails = claim.transaction(connection, async |connection| -> Outcome {
                connection.batch_execute("INSERT INTO lab_effects VALUES ('undone')").await?;
                Err("no".into())
            });
            fails.await.unwrap_err();
            let work = claim.transaction(connection, async |connection| -> Outcome {
                connection.transaction(async |nested| nested.batch_execute(INSERT).await).await?;
                Ok(HttpResponse::Created().body("paid"))
            });
            let response = work.await?;
            let rows =
                diesel::dsl::sql::<diesel::sql_types::BigInt>("(SELECT COUNT(*) FROM lab_effects)");
            let rows: i64 =
                diesel_async::RunQueryDsl::get_result(diesel::select(rows), connection).await?;
            assert_eq!(rows, 1);
            Ok(response)
        });
        let first = app.post(path, "k").send().await.ran(201);
        app.post(path, "k").send().await.replays(&first);
        assert_eq!(db.effects("k").await, effects);
        if effects > 0 {
            db.run("DELETE FROM lab_effects").await;
        }
    }
}
