//! The shared suite on every store, and what only `DieselStore` does.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use actix_web_idempotency::{
    Job, Manager,
    store::{suite::Violation, *},
};
use tokio::sync::Semaphore;

use crate::{
    fixture::{Store, *},
    proxy::{Action, Proxy},
};

on_databases!(new [sqlite, postgres, mysql]:
    passes_the_suite,
    six_replicas_migrate_at_once,
    check_names_a_missing_migration,
    a_row_that_the_database_refuses_fails_no_other,
);
on_databases!(new [postgres]: a_table_that_grows_from_empty_is_never_scanned);
on_databases!(new [postgres, mysql]: a_locked_row_delays_no_other_key, a_batch_passes_over_its_locked_rows);
on_databases!(new [postgres, mysql]: a_burst_takes_fewer_round_trips_than_it_has_keys);
on_databases!(on_own_server [postgres, mysql]: the_factory_serves_each_new_connection);
on_databases!(new [sqlite]: a_read_only_file_fails_the_check, leases_are_renewed_beside_a_busy_writer);

#[tokio::test(flavor = "multi_thread")]
async fn memory_passes_the_suite() {
    suite::run(MemoryStore::new()).await.unwrap();
}

async fn passes_the_suite(db: Database) {
    suite::run(db.store().await).await.unwrap();
}

/// Looks for a row and then writes one, with a gap between.
#[derive(Default)]
struct NonAtomic(MemoryStore, parking_lot::Mutex<std::collections::HashSet<RecordId>>);

impl Store for NonAtomic {
    async fn begin(&self, claim: Arc<NewClaim>) -> Result<Begun, StoreError> {
        let (id, absent) = (claim.owner.id, !self.1.lock().contains(&claim.owner.id));
        tokio::time::sleep(ms(1)).await;
        self.1.lock().insert(id);
        self.0.begin(claim).await.map(|found| if absent { Begun::Claimed } else { found })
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

#[tokio::test(flavor = "multi_thread")]
async fn a_non_atomic_store_fails_the_suite() {
    let result = suite::run(NonAtomic::default()).await;
    assert!(
        matches!(&result, Err(Violation::Wrong(why)) if why.contains("simultaneous claims")),
        "{result:?}"
    );
}

async fn six_replicas_migrate_at_once(db: Database) {
    let migrate = async || DieselStore::connect(&db.url).await?.migrate().await;
    let applied = join_all((0..6).map(|_| migrate())).await;
    assert_eq!(applied.into_iter().map(Result::unwrap).sum::<usize>(), 2);
    assert!(db.session().await.run("SELECT 1 FROM __diesel_schema_migrations").await.is_err());
    let labs = join_all((0..6).map(|_| Lab::start(&db))).await;
    labs[5].post("/tx", "k").send().await.ran(201);
}

async fn check_names_a_missing_migration(db: Database) {
    let store = DieselStore::connect(&db.url).await.unwrap();
    let app = App::start(settings(store.clone()));
    let down = format!("migrations/{:?}/0001-10-10-000001_idempotency_records/down.sql", db.kind);
    for _ in 0..2 {
        let error = store.check().await.unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::NotMigrated);
        assert!(error.to_string().contains("000001_idempotency_records"), "{error}");
        app.post("/", "k").send().await.rejected(503, "store_unavailable");

        assert_eq!(store.migrate().await.unwrap(), 2);
        store.check().await.unwrap();
        app.post("/", "k").send().await.ran(201);
        db.run(&std::fs::read_to_string(down.to_lowercase()).unwrap()).await;
    }
}

async fn a_row_that_the_database_refuses_fails_no_other(db: Database) {
    let app = App::start(settings(db.store().await));
    db.run(match db.kind {
        Kind::Sqlite => {
            "CREATE TRIGGER picky BEFORE INSERT ON idempotency_records \
            WHEN new.path = '/bad' BEGIN SELECT RAISE(ABORT, 'CHECK constraint failed'); END"
        }
        _ => "ALTER TABLE idempotency_records ADD CONSTRAINT picky CHECK (path <> '/bad')",
    })
    .await;
    let path = |n| if n % 10 == 5 { "/bad" } else { "/good" };
    let replies = join_all((0..60).map(async |n| (path(n), app.post(path(n), n).send().await)));
    for (path, reply) in replies.await {
        assert_eq!(reply.status, if path == "/bad" { 503 } else { 201 });
    }
}

/// An app whose handler at `/gated` waits for `gate`. It answers with a random body.
pub(crate) fn gated(settings: IdempotencyBuilder, gate: &Arc<Semaphore>) -> App {
    let gate = Arc::clone(gate);
    App::serving(settings, move || {
        let gate = Arc::clone(&gate);
        web::to(move |request: actix_web::HttpRequest| {
            let gate = Arc::clone(&gate);
            async move {
                if request.path() == "/gated" {
                    gate.acquire().await.unwrap().forget();
                }
                HttpResponse::Created().body(rand::random::<u64>().to_string())
            }
        })
    })
}

async fn a_locked_row_delays_no_other_key(db: Database) {
    let gate = Arc::new(Semaphore::new(0));
    let app = gated(settings(db.store().await), &gate);
    let (locked, mut rival) = (app.post("/gated", "locked"), db.session().await);
    let first = locked.spawn();
    db.wait_for_records("TRUE", 1).await;
    let id = hex::encode(&db.blobs("SELECT id AS value FROM idempotency_records").await[0]);
    let id = if db.kind == Kind::Postgres { format!("'\\x{id}'") } else { format!("x'{id}'") };
    rival
        .run(&format!("BEGIN; UPDATE idempotency_records SET attempt = 2 WHERE id = {id}"))
        .await
        .unwrap();

    gate.add_permits(1);
    let first = first.await.unwrap().unwrap().ran(201);
    for n in 0..20 {
        let other = app.post("/", n);
        let (duplicate, ran) = tokio::join!(locked.send(), other.send());
        duplicate.rejected(409, "request_in_flight");
        other.send().await.replays(&ran);
    }
    rival.run("ROLLBACK").await.unwrap();
    locked.until_settled().await.replays(&first);
}

async fn a_batch_passes_over_its_locked_rows(db: Database) {
    let (store, mut rival) = (db.store().await, db.session().await);
    let builder = |namespace| {
        Manager::builder(store.clone()).namespace(namespace).record_grace(Duration::ZERO)
    };
    let managers = ["locked", "free"].map(|namespace| builder(namespace).build().unwrap());
    // Every job ends at one moment, every other one with a record and the rest with a release.
    let end = tokio::sync::Barrier::new(101);
    let jobs = join_all((0..100_u8).map(|n| {
        let (manager, end) = (&managers[usize::from(n >= 10)], &end);
        manager.try_run(Job::new([n]), move |_| async move {
            end.wait().await;
            (n % 2 == 0).then_some(n).ok_or(())
        })
    }));
    let lock = async {
        db.wait_for_records("TRUE", 100).await;
        rival.run("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED").await.unwrap();
        rival
            .run("BEGIN; UPDATE idempotency_records SET attempt = 2 WHERE path = 'locked'")
            .await
            .unwrap();
        end.wait().await;
    };
    tokio::join!(jobs, lock);
    db.wait_for_records("status = 200", 45).await;
    db.wait_for_records("state = 1", 10).await;
    rival.run("ROLLBACK").await.unwrap();
    db.wait_for_records("status = 200", 50).await;
    db.wait_for_records("state = 1", 0).await;
}

async fn a_burst_takes_fewer_round_trips_than_it_has_keys(db: Database) {
    db.store().await;
    let (proxy, sent) = (Proxy::to(db.port()), Arc::new(AtomicUsize::new(0)));
    let store = DieselStore::builder().max_connections(4).connect(&proxy.url(&db.url)).await;
    let (manager, count) =
        (Manager::builder(store.unwrap()).namespace("burst").build().unwrap(), Arc::clone(&sent));
    proxy.set(move |packet| {
        count.fetch_add(packet.to_server.into(), SeqCst);
        if packet.to_server { Action::Delay(ms(20)) } else { Action::Pass }
    });
    let job =
        |n: u16| manager.try_run(Job::new(n.to_be_bytes()), move |_| async move { Ok::<_, ()>(n) });
    join_all((0..500).map(job)).await;
    db.wait_for_records("status = 200", 500).await;
    assert!(sent.load(SeqCst) < 500, "{sent:?}");
}

async fn the_factory_serves_each_new_connection(db: Database) {
    let (url, panics) =
        (Arc::new(parking_lot::Mutex::new(db.url.clone())), Arc::new(AtomicBool::new(false)));
    let (current, panicking) = (url.clone(), panics.clone());
    let store = DieselStore::from_factory(move || {
        assert!(!panicking.load(SeqCst), "the test asks for this");
        std::future::ready(Ok::<_, std::io::Error>(current.lock().clone()))
    });
    let store = store.await.unwrap();
    store.migrate().await.unwrap();
    let app = App::start(settings(store));
    let call = app.post("/", "k");
    let first = call.send().await.ran(201);

    panics.store(true, SeqCst);
    db.server().crash();
    db.server().recover();
    call.send().await.rejected(503, "store_unavailable");
    *url.lock() = db.url.replace("://", "://stale_");
    panics.store(false, SeqCst);
    call.send().await.rejected(503, "store_unavailable");
    *url.lock() = db.url.clone();
    call.until_settled().await.replays(&first);
}

async fn a_read_only_file_fails_the_check(db: Database) {
    let _writer = db.store().await;
    let store = DieselStore::connect(&format!("sqlite://{}?mode=ro", db.url)).await.unwrap();
    let error = store.check().await.unwrap_err().to_string();
    assert!(error.contains("readonly"), "{error}");
}

async fn leases_are_renewed_beside_a_busy_writer(db: Database) {
    let gate = Arc::new(Semaphore::new(0));
    let app = gated(settings(db.store().await).lease(LEASE * 2), &gate);
    let call = app.post("/gated", "slow");
    let first = call.spawn();
    db.wait_for_records("TRUE", 1).await;
    let mut writer = db.session().await;
    let outlived = format!("idempotency_records WHERE lease_until < {}", db.now());
    eventually("the first lease has ended", async || {
        // The pauses are the writer's load: it holds the lock most of the time.
        writer.run("BEGIN IMMEDIATE").await.unwrap();
        let (reply, ()) = tokio::join!(call.send(), tokio::time::sleep(ms(250)));
        reply.rejected(409, "request_in_flight");
        writer.run("COMMIT").await.unwrap();
        tokio::time::sleep(ms(30)).await;
        db.count(&outlived).await == 1
    })
    .await;
    assert_eq!(db.count("idempotency_leases WHERE NOT last_call").await, 1);
    gate.add_permits(1);
    let first = first.await.unwrap().unwrap().ran(201);
    call.until_settled().await.replays(&first);
}

/// On a session that has our settings and, as behind a pooler, on one that lacks them.
async fn a_table_that_grows_from_empty_is_never_scanned(db: Database) {
    use diesel_async::{AsyncConnection, AsyncPgConnection};
    let (direct, url) = (db.store().await, db.url.clone());
    let made = DieselStore::from_factory(move || {
        let url = url.clone();
        async move { AsyncPgConnection::establish(&url).await }
    });
    db.run("VACUUM ANALYZE").await;
    for store in [direct, made.await.unwrap()] {
        suite::run(store).await.unwrap();
    }
    // Each session reports its counts as it ends.
    let sessions =
        "pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'";
    eventually("the stores close", async || db.count(sessions).await == 1).await;
    // Walking a whole index would be as bad, and would read many rows for each scan.
    let by_id = "pg_stat_user_tables WHERE relname = 'idempotency_records' \
                 AND seq_tup_read = 0 AND idx_scan > 1000 AND idx_tup_fetch < 2 * idx_scan";
    assert_eq!(db.count(by_id).await, 1);
}
