//! A Galera cluster of three nodes, all of which take writes.
//!
//! `GALERA_KEYS` sets how many keys are raced.

use actix_web_idempotency::store::suite;
use futures_util::{StreamExt, stream};

use crate::{
    chaos::{doubled, leaves_one_effect_each, setting},
    fixture::*,
    proxy::Proxy,
    server::Server,
};

async fn cluster() -> Database {
    Database::on(Kind::Mysql, Server::start("galera")).await
}

pub(crate) fn ports(db: &Database) -> [u16; 3] {
    [0, 1, 2].map(|node| db.port() + node)
}

pub(crate) fn node_urls(db: &Database) -> [String; 3] {
    ports(db).map(|port| db.url.replace(&format!(":{}/", db.port()), &format!(":{port}/")))
}

async fn replicas(db: &Database, urls: &[String]) -> Vec<Lab> {
    // Long, so that no lease ends however busy the machine is.
    let start =
        async |url| Lab::with(db, &[("DATABASE_URL", url), ("LAB_LEASE_MS", "30000")]).await;
    join_all(urls.iter().map(String::as_str).map(start)).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Galera"]
async fn a_key_sent_to_every_node_runs_once() {
    let db = cluster().await;
    raced_keys_run_once(&db, &node_urls(&db), setting("GALERA_KEYS", 1_000)).await;
}

/// Sends each key at once to a replica on each of `urls`, half of them in a transaction.
pub(crate) async fn raced_keys_run_once(db: &Database, urls: &[String], keys: usize) {
    let labs = replicas(db, urls).await;
    // The server closes a connection that is idle for 5 s, perhaps under a new request.
    let client = Call::client().pool_idle_timeout(ms(1_000)).build().unwrap();
    let race = async |n: usize| {
        let call = labs[0].post(["/lab", "/tx"][n % 2], n);
        let send = async |lab| Reply::read(call.to(lab).request(&client).send().await?).await;
        let replies = join_all(labs.iter().map(send)).await;
        Reply::sole_run(replies.into_iter().map(Result::unwrap).collect());
    };
    stream::iter(0..keys).for_each_concurrent(16, race).await;
    assert_eq!(doubled(db.runs.tags()), 0);
    db.wait_for_records("status = 201", keys as i64).await;
    assert_eq!(db.count("lab_effects").await, keys as i64 / 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Galera"]
async fn behind_a_balancer_every_retry_is_a_replay() {
    let db = cluster().await;
    let balancer = Proxy::balancing(ports(&db).into());
    let labs = replicas(&db, &vec![balancer.url(&db.url); 2]).await;
    let twice = async |n: usize| {
        let call = labs[n % 2].post(["/lab", "/lab", "/tx"][n % 3], n);
        let first = call.send().await.ran(201);
        call.to(&labs[1 - n % 2]).until_settled().await.replays(&first);
    };
    stream::iter(0..setting("GALERA_KEYS", 1_000)).for_each_concurrent(16, twice).await;
    assert_eq!(doubled(db.runs.tags()), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Galera"]
async fn replicas_on_every_node_migrate_together_and_pass_the_suite() {
    let db = cluster().await;
    for _ in 0..3 {
        db.run(
            "DROP TABLE IF EXISTS idempotency_migrations, idempotency_records, idempotency_leases",
        )
        .await;
        let migrate = async |url: &String| {
            let store = DieselStore::connect(url).await?;
            store.migrate().await?;
            store.check().await
        };
        for migrated in join_all(node_urls(&db).iter().cycle().take(6).map(migrate)).await {
            migrated.unwrap();
        }
    }
    let balancer = Proxy::balancing(ports(&db).into());
    suite::run(DieselStore::connect(&balancer.url(&db.url)).await.unwrap()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Galera"]
async fn every_operation_has_one_effect_though_a_node_is_killed() {
    let db = cluster().await;
    let balancer = Proxy::balancing(ports(&db).into());
    leaves_one_effect_each(&db, &balancer.url(&db.url), || db.server().crash_node(2)).await;
}
