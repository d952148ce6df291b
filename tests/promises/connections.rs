//! Servers with no connection to spare, networks that forget or crawl, and large answers.

use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::SeqCst};

use actix_web_idempotency::store::StoreErrorKind;
use tokio::sync::Semaphore;

use crate::{
    fixture::*,
    proxy::{Action, Proxy},
    server::Server,
    stores::gated,
};

on_databases!(on_own_server [postgres]:
    one_working_connection_serves_batches_and_renewals,
    the_limit_holds_while_a_synchronous_standby_is_away,
);
on_databases!(new [postgres, mysql]:
    a_request_outlives_connections_that_a_nat_forgot,
    a_large_answer_lands_over_a_slow_link_and_delays_no_other,
);
on_databases!(new [postgres]: a_large_answer_lands_over_a_slow_link_with_no_session_settings);
on_databases!(new [sqlite, postgres, mysql]:
    four_connections_are_enough,
    refusals_do_not_read_large_answers,
);

async fn one_working_connection_serves_batches_and_renewals(db: Database) {
    db.store().await;
    db.run(
        "CREATE ROLE app LOGIN CONNECTION LIMIT 1; GRANT ALL ON ALL TABLES IN SCHEMA public TO app",
    )
    .await;
    let store = DieselStore::connect(&db.url.replace("postgres@", "app@")).await.unwrap();
    let gate = Arc::new(Semaphore::new(0));
    let app = gated(settings(store).lease(LEASE), &gate);
    let (call, next) = (app.post("/gated", "slow"), AtomicUsize::new(0));
    let first = call.spawn();
    let renewed_long = "idempotency_leases l JOIN idempotency_records r USING (id) \
        WHERE NOT last_call AND l.lease_until > r.lease_until + interval '3 s'";
    eventually("the lease is renewed under traffic", async || {
        let burst = (0..40).map(async |_| app.post("/", next.fetch_add(1, SeqCst)).send().await);
        join_all(burst).await.into_iter().for_each(|reply| drop(reply.ran(201)));
        db.count(renewed_long).await == 1
    })
    .await;
    gate.add_permits(1);
    call.until_settled().await.replays(&first.await.unwrap().unwrap());
}

async fn the_limit_holds_while_a_synchronous_standby_is_away(db: Database) {
    db.store().await;
    let url = format!("{}?application_name=limited", db.url);
    let store = DieselStore::builder().max_connections(6).connect(&url).await.unwrap();
    let app = App::start(settings(store.clone()).store_timeout(ms(300)));
    db.run("ALTER SYSTEM SET synchronous_standby_names = '*'").await;
    db.run("SELECT pg_reload_conf()").await;

    let sessions = "pg_stat_activity WHERE application_name = 'limited'";
    let (next, most, mut refusals) = (AtomicUsize::new(0), AtomicI64::new(0), 0);
    eventually("timed-out statements fill the limit", async || {
        let burst = (0..8).map(async |_| app.post("/", next.fetch_add(1, SeqCst)).send().await);
        let (_, open) = tokio::join!(join_all(burst), db.count(sessions));
        most.fetch_max(open, SeqCst);
        let checked = store.check().await;
        refusals += u8::from(checked.is_err_and(|why| why.to_string().contains("standby")));
        refusals == 3
    })
    .await;
    assert!(most.load(SeqCst) <= 6, "{most:?}");
    let waiting = db.count(&format!("{sessions} AND wait_event = 'SyncRep'")).await;
    assert!((1..=5).contains(&waiting), "{waiting}");

    let _standby = Server::standby_of(db.server());
    app.post("/", "after").until_settled().await.ran(201);
}

async fn four_connections_are_enough(db: Database) {
    let connect = |limit| DieselStore::builder().max_connections(limit).connect(&db.url);
    let refusal = connect(3).await.unwrap_err();
    assert_eq!(refusal.kind(), StoreErrorKind::Unsupported);
    assert!(refusal.to_string().contains("max_connections"), "{refusal}");
    let store = connect(4).await.unwrap();
    store.migrate().await.unwrap();
    actix_web_idempotency::store::suite::run(store).await.unwrap();
}

async fn a_request_outlives_connections_that_a_nat_forgot(db: Database) {
    db.store().await;
    let proxy = Proxy::to(db.port());
    let app = App::start(settings(DieselStore::connect(&proxy.url(&db.url)).await.unwrap()));
    join_all((0..50).map(async |n| app.post("/", n).send().await.ran(201))).await;
    db.wait_for_records("status = 201", 50).await;
    let old = proxy.accepted();
    proxy.set(move |packet| if packet.connection < old { Action::Swallow } else { Action::Pass });
    // No NAT forgets a connection that has not been idle.
    tokio::time::sleep(ms(1_000)).await;
    app.post("/", "next").send().await.ran(201);
}

/// A link that carries 100 kB a second on each connection, and a count of what it has carried.
fn slow_link(db: &Database) -> (Proxy, Arc<AtomicUsize>) {
    let (proxy, sent) = (Proxy::to(db.port()), Arc::new(AtomicUsize::new(0)));
    let count = Arc::clone(&sent);
    proxy.set(move |packet| {
        if packet.to_server {
            count.fetch_add(packet.bytes.len(), SeqCst);
            std::thread::sleep(ms(packet.bytes.len() as u64 / 100));
        }
        Action::Pass
    });
    (proxy, sent)
}

async fn lands_once(db: &Database, store: DieselStore, sent: &AtomicUsize) {
    let app = App::start(settings(store));
    let call = app.post("/large", "large").with("x-size", 900_000);
    let first = call.send().await.ran(201);
    app.post("/", "small").send().await.ran(201);
    db.wait_for_records("path = '/large' AND status = 201", 1).await;
    call.until_settled().await.replays(&first);
    assert!(sent.load(SeqCst) < 1_000_000, "{sent:?}");
}

async fn a_large_answer_lands_over_a_slow_link_and_delays_no_other(db: Database) {
    db.store().await;
    let (proxy, sent) = slow_link(&db);
    lands_once(&db, DieselStore::connect(&proxy.url(&db.url)).await.unwrap(), &sent).await;
}

/// As behind a pooler, where each write is inside a transaction with a limit on silence.
async fn a_large_answer_lands_over_a_slow_link_with_no_session_settings(db: Database) {
    use diesel_async::{AsyncConnection, AsyncPgConnection};
    db.store().await;
    let (proxy, sent) = slow_link(&db);
    let url = proxy.url(&db.url);
    let store = DieselStore::from_factory(move || {
        let url = url.clone();
        async move { AsyncPgConnection::establish(&url).await }
    });
    lands_once(&db, store.await.unwrap(), &sent).await;
}

async fn refusals_do_not_read_large_answers(db: Database) {
    // Either is far more than the bound, and MySQL takes long to write them.
    let keys = if db.kind == Kind::Postgres { 500 } else { 150 };
    let writer = Lab::start(&db).await;
    let call = |lab: &Lab, n| lab.post("/lab", n).with("x-size", 1_040_000);
    for n in 0..keys {
        call(&writer, n).send().await.ran(201);
    }
    db.wait_for_records("length(response) > 1000000", keys as i64).await;

    let lab = Lab::start(&db).await;
    call(&lab, 0).send().await.replayed(201);
    let before = lab.peak_mib();
    let refuse = async |n| call(&lab, n).body("other").until_settled().await.status;
    assert_eq!(join_all((0..keys).map(refuse)).await, vec![422; keys]);
    let added = lab.peak_mib() - before;
    println!("{keys} refusals added {added:.0} MiB");
    assert!(added < 64.0, "{added}");
}
