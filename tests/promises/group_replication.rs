//! A MySQL replication group of three nodes. It is slow to start, so one test takes it through
//! each state.

use actix_web_idempotency::store::suite;

use crate::{
    chaos::{leaves_one_effect_each, setting},
    fixture::*,
    galera::{node_urls, ports, raced_keys_run_once},
    proxy::Proxy,
    server::Server,
    setups::is_refused,
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs MySQL, in GROUP_REPLICATION_BIN"]
async fn one_primary_keeps_the_promises_through_a_failover_and_several_are_refused() {
    // The weakest level, and the default before MySQL 8.4.
    let eventual = vec!["--group-replication-consistency=EVENTUAL".into()];
    let mut db = Database::on(Kind::Mysql, Server::start_with("group", |_| eventual)).await;
    let urls = node_urls(&db);

    let store = db.store().await;
    suite::run(store.clone()).await.unwrap();
    db.run("DELETE FROM idempotency_records").await;
    // A group takes no table without a primary key.
    db.run("CREATE TABLE lab_effects (tag TEXT, id SERIAL INVISIBLE PRIMARY KEY)").await;
    raced_keys_run_once(&db, &vec![db.url.clone(); 3], setting("GROUP_KEYS", 300)).await;
    let on_secondary = DieselStore::connect(&urls[1]).await.unwrap_err().to_string();
    assert!(on_secondary.contains("use the primary"), "{on_secondary}");

    db.run("SELECT group_replication_switch_to_multi_primary_mode()").await;
    is_refused(&db, "several primaries").await;
    assert!(store.check().await.unwrap_err().to_string().contains("several primaries"));
    db.run("SELECT group_replication_switch_to_single_primary_mode(@@server_uuid)").await;
    store.check().await.unwrap();

    db.run("CREATE USER app; GRANT ALL ON `idempotency%`.* TO app").await;
    let blind = DieselStore::connect(&db.url.replace("root@", "app@")).await.unwrap_err();
    assert!(blind.to_string().contains("grant SELECT"), "{blind}");

    db.run("DELETE FROM idempotency_records; DELETE FROM lab_effects").await;
    let follows_primary = Proxy::failing_over(ports(&db)[..2].into());
    let url = follows_primary.url(&db.url);
    db.url.clone_from(&urls[1]);
    db.run("SET GLOBAL group_replication_member_weight = 100").await;
    leaves_one_effect_each(&db, &url, || db.server().crash_node(0)).await;

    // As after a restart that does not rejoin.
    db.url.clone_from(&urls[2]);
    db.run("STOP GROUP_REPLICATION; SET GLOBAL read_only = OFF").await;
    is_refused(&db, "outside its replication group").await;
}
