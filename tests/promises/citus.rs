//! Tables that Citus has distributed. Other files run their tests there too, as `citus`.
//!
//! Most tests take a cluster of two workers or more from `TEST_CITUS_URL`. Those that kill or add a
//! worker start their own, and run if `TEST_CITUS_INSTALLED` says that the local PostgreSQL has
//! Citus. The rest run the same SQL on plain PostgreSQL.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use actix_web_idempotency::store::{StoreErrorKind, suite};
use futures_util::{StreamExt, stream};

use crate::{
    chaos::{doubled, leaves_one_effect_each},
    fixture::*,
    server::Server,
    setups::is_refused,
    topology::pgbouncer_in_transaction_mode_works,
};

on_databases!(new [citus]: passes_the_suite, every_node_serves_the_same_keys, the_binary_works);
on_databases!(new [postgres]:
    its_sql_passes_the_suite_without_it,
    only_citus_can_distribute,
    engines_that_lack_its_sql_are_refused_by_name,
);

/// As much of Citus as the store calls. It moves nothing, and names two workers for the rows.
const STAND_IN: &str = "
    CREATE TABLE pg_dist_partition (logicalrelid regclass, partmethod text, repmodel text);
    CREATE TABLE pg_dist_shard (logicalrelid regclass, shardid integer, shardminvalue text);
    CREATE TABLE pg_dist_placement AS SELECT n AS shardid, n AS groupid FROM generate_series(1, 2) n;
    CREATE FUNCTION create_distributed_table(regclass, text, colocate_with text) RETURNS void
        AS $$ INSERT INTO pg_dist_shard VALUES ($1, 1, '-2147483648'), ($1, 2, '0') $$ LANGUAGE sql;
    CREATE FUNCTION create_distributed_function(regproc, text = '', colocate_with text = '')
        RETURNS void AS '' LANGUAGE sql;
    CREATE FUNCTION create_reference_table(regclass) RETURNS void AS '' LANGUAGE sql;
    CREATE FUNCTION truncate_local_data_after_distributing_table(regclass) RETURNS void
        AS '' LANGUAGE sql";

async fn passes_the_suite(db: Database) {
    suite::run(db.store().await).await.unwrap();
}

async fn its_sql_passes_the_suite_without_it(db: Database) {
    db.run(STAND_IN).await;
    let store = db.store().await;
    assert_eq!(
        [store.distribute().await.unwrap(), store.distribute().await.unwrap()],
        [true, false]
    );
    suite::run(store.clone()).await.unwrap();

    // That was Citus's SQL, and each batch had the rows of one worker.
    db.run("TRUNCATE idempotency_records").await;
    let app = App::start(settings(store.clone()));
    join_all((0..200).map(async |n| app.post("/", n).send().await.ran(201))).await;
    let mixed = "(SELECT FROM idempotency_records GROUP BY xmin::text \
        HAVING count(DISTINCT hashvarlena(id) < 0) > 1) commits";
    db.run("CREATE FUNCTION hashvarlena(bytea) RETURNS integer AS 'hashvarlena' LANGUAGE internal")
        .await;
    assert_eq!(db.count(mixed).await, 0);
    db.run("DROP FUNCTION idempotency_write").await;
    app.post("/", "k").send().await.rejected(503, "store_unavailable");
    let refusal = store.check().await.unwrap_err().to_string();
    assert!(refusal.contains("migrate --distribute"), "{refusal}");
    assert!(store.distribute().await.unwrap());
    app.post("/", "k").send().await.ran(201);
}

async fn only_citus_can_distribute(db: Database) {
    let refusal = db.store().await.distribute().await.unwrap_err();
    assert_eq!(refusal.kind(), StoreErrorKind::Unsupported, "{refusal}");
    let output = db.command(&["migrate", "--distribute"]).output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("Citus"));
}

async fn engines_that_lack_its_sql_are_refused_by_name(mut db: Database) {
    db.url += "?options=-csearch_path%3Dpublic,pg_catalog";
    let versions = [
        ("CockroachDB CCL v24.3.1", "CockroachDB"),
        ("PostgreSQL 15.2-YB-2.25.0.0-b0", "YugabyteDB"),
    ];
    for (version, name) in versions {
        let function = "CREATE OR REPLACE FUNCTION version() RETURNS text LANGUAGE sql";
        db.run(&format!("{function} AS $$ SELECT '{version}' $$")).await;
        is_refused(&db, name).await;
    }
}

async fn texts(db: &Database, column: &str, from: &str) -> Vec<String> {
    let rows = db.blobs(&format!("SELECT ({column})::text::bytea AS value FROM {from}")).await;
    rows.into_iter().map(|row| String::from_utf8(row).unwrap()).collect()
}

async fn every_node_serves_the_same_keys(db: Database) {
    let mut labs = vec![Lab::start(&db).await];
    for node in texts(&db, "nodename || ':' || nodeport", "pg_dist_node WHERE groupid > 0").await {
        let (mut url, (host, port)) =
            (db.url.parse::<reqwest::Url>().unwrap(), node.rsplit_once(':').unwrap());
        url.set_host(Some(host)).unwrap();
        url.set_port(port.parse().ok()).unwrap();
        let store = DieselStore::connect(url.as_str()).await.unwrap();
        assert!(!store.distribute().await.unwrap());
        store.check().await.unwrap();
        let elsewhere = DieselStore::builder().schema("idempotency_test_on_a_worker");
        let refusal = elsewhere.connect(url.as_str()).await.unwrap().migrate().await.unwrap_err();
        assert!(refusal.to_string().contains("on the coordinator"), "{refusal}");
        labs.push(Lab::with(&db, &[("DATABASE_URL", url.as_str())]).await);
        if labs.len() == 2 {
            suite::run(store).await.unwrap();
        }
    }
    let race = async |n: usize| {
        let call = labs[0].post(["/lab", "/tx"][n % 2], n);
        Reply::sole_run(join_all(labs.iter().map(async |lab| call.to(lab).send().await)).await);
    };
    stream::iter(0..300).for_each_concurrent(8, race).await;
    assert_eq!((doubled(db.runs.tags()), db.count("lab_effects").await), (0, 150));
}

async fn the_binary_works(db: Database) {
    let lab = Lab::start(&db).await;
    lab.post("/lab/done", "done").send().await.ran(201);
    lab.post("/strict/open", "open").with("x-panic", 1).send().await;
    db.wait_for_records("state IN (8, 32)", 2).await;
    let id = &texts(&db, "encode(id, 'hex')", "idempotency_records WHERE state = 32").await[0];
    for (arguments, part) in [
        (&["migrate", "--distribute"][..], "already distributed"),
        (&["migrate", "--check"], "up to date"),
        (&["status", "--json"], r#""waiting":1"#),
        (&["show", "done"], "/lab/done"),
        (&["show", "--abandoned"], "/strict/open"),
        (&["settle", "--step", "s", "--not-done", "--since", "2020-01-01T00:00:00Z"], ""),
        (&["sweep", "--dry-run"], "would delete 0"),
        (&["resolve", id, "--status", "200"], "resolved"),
        (&["release", id, "--force"], "released"),
    ] {
        let output = db.command(arguments).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout).replace(": ", ":");
        assert!(output.status.success() && text.contains(part), "{arguments:?}: {output:?}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs TEST_CITUS_URL"]
async fn tables_in_use_are_distributed_with_their_records() {
    let db = Database::schema_on_citus().await;
    let lab = Lab::start(&db).await;
    under_traffic(&db, &lab, async || {
        let mut command = db.command(&["migrate", "--distribute"]);
        let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
        assert_eq!(output.stdout, b"applied 0 migrations; distributed the tables\n", "{output:?}");
    })
    .await;
    assert_eq!(
        db.count("pg_dist_partition WHERE logicalrelid = 'idempotency_records'::regclass").await,
        1
    );
}

/// Makes a change while clients retry each operation to success. Each must run once, and replay.
async fn under_traffic(db: &Database, lab: &Lab, change: impl AsyncFnOnce()) {
    let (next, stop) = (AtomicUsize::new(0), AtomicBool::new(false));
    let client = async |_| {
        let mut answers = Vec::new();
        while !stop.load(SeqCst) {
            let call = lab.post("/lab", next.fetch_add(1, SeqCst));
            eventually("an operation succeeds", async || {
                let reply = call.send().await;
                assert!([201, 409, 503].contains(&reply.status), "{reply:?}");
                (reply.status == 201).then(|| answers.push((call.clone(), reply))).is_some()
            })
            .await;
        }
        answers
    };
    let traffic_goes_on = async || {
        let due = next.load(SeqCst) + 200;
        eventually("operations go on", async || next.load(SeqCst) > due).await;
    };
    let (answers, ()) = tokio::join!(join_all((0..8).map(client)), async {
        traffic_goes_on().await;
        change().await;
        traffic_goes_on().await;
        stop.store(true, SeqCst);
    });
    let answers: Vec<_> = answers.into_iter().flatten().collect();
    db.wait_for_records("status = 201", answers.len() as i64).await;
    let replays = async |(call, first): &(Call, Reply)| call.send().await.replays(first);
    stream::iter(&answers).for_each_concurrent(8, replays).await;
    assert_eq!(doubled(db.runs.tags()), 0);
    println!("{} operations", answers.len());
}

/// A coordinator, and workers on servers of their own.
struct Cluster {
    db: Database,
    workers: Vec<Server>,
}

impl Cluster {
    fn node() -> Server {
        let settings = [
            "shared_preload_libraries=citus",
            "citus.enable_statistics_collection=off",
            "citus.local_hostname=127.0.0.1",
            "citus.node_conninfo=sslmode=disable",
            "citus.shard_count=12",
            // A commit in two phases that a crash cut short keeps its locks until this.
            "citus.recover_2pc_interval=500",
            "citus.background_task_queue_interval=200",
            "wal_level=logical",
        ];
        Server::start_with("postgres", |_| settings.map(|setting| format!("-c{setting}")).into())
    }

    async fn start() -> Self {
        let db = Database::on(Kind::Postgres, Self::node()).await;
        db.run("CREATE EXTENSION citus").await;
        db.run(&format!("SELECT citus_set_coordinator_host('127.0.0.1', {})", db.port())).await;
        let mut cluster = Self { db, workers: Vec::new() };
        for _ in 0..2 {
            let worker = Self::node();
            cluster.add(&worker).await;
            cluster.workers.push(worker);
        }
        cluster.db.distribute().await;
        cluster
    }

    async fn add(&self, worker: &Server) {
        let name = self.db.url.rsplit('/').next().unwrap();
        Session::open(&worker.url).await.run(&format!("CREATE DATABASE {name}")).await.unwrap();
        let url = format!("postgres://postgres@127.0.0.1:{}/{name}", worker.port);
        Session::open(&url).await.run("CREATE EXTENSION citus").await.unwrap();
        self.db.run(&format!("SELECT citus_add_node('127.0.0.1', {})", worker.port)).await;
    }

    /// The `path` of each record that this worker has.
    async fn paths_on(&self, worker: &Server) -> Vec<String> {
        let from = format!(
            "(SELECT id, path FROM idempotency_records OFFSET 0) r JOIN pg_dist_shard_placement \
             ON shardid = get_shard_id_for_distribution_column('idempotency_records', id) \
             WHERE nodeport = {}",
            worker.port
        );
        texts(&self.db, "path", &from).await
    }

    /// How many commits in two phases the nodes have begun, by their write-ahead logs.
    fn two_phase_commits(&self) -> usize {
        let prepared = |node: &Server| {
            let logs = std::fs::read_dir(node.folder().join("data/pg_wal")).unwrap();
            let logs = logs.filter_map(|log| std::fs::read(log.unwrap().path()).ok());
            // Citus names each of them `citus_` and the number of the node that began it.
            let names = |log: Vec<u8>| {
                ["citus_0_", "citus_1_", "citus_2_", "citus_3_"]
                    .map(|name| memchr::memmem::find_iter(&log, name).count())
            };
            logs.flat_map(names).sum::<usize>()
        };
        self.workers.iter().map(prepared).sum()
    }

    /// Sends new keys, and says whether all of them committed in one phase.
    async fn commits_in_one_phase(&self, lab: &Lab) -> bool {
        let before = self.two_phase_commits();
        let send = async |_| drop(lab.post("/lab", rand::random::<u64>()).send().await.ran(201));
        stream::iter(0..300).for_each_concurrent(32, send).await;
        self.two_phase_commits() == before
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs TEST_CITUS_INSTALLED"]
async fn a_pooler_may_stand_before_the_coordinator() {
    let Cluster { db, workers: _workers } = Cluster::start().await;
    pgbouncer_in_transaction_mode_works(db).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs TEST_CITUS_INSTALLED"]
async fn a_schema_and_a_role_that_owns_nothing_work() {
    let Cluster { db, .. } = &Cluster::start().await;
    let output = db.command(&["migrate", "--schema", "keys", "--distribute"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    db.run(
        "CREATE ROLE store LOGIN; GRANT USAGE ON SCHEMA keys TO store;
         GRANT SELECT ON keys.idempotency_migrations TO store;
         GRANT SELECT, INSERT, UPDATE, DELETE ON keys.idempotency_records, keys.idempotency_leases TO store",
    )
    .await;
    let url = db.url.replace("postgres@", "store@");
    let store = DieselStore::builder().schema("keys").connect(&url).await.unwrap();
    assert!(!store.distribute().await.unwrap());
    store.check().await.unwrap();
    suite::run(store).await.unwrap();
    assert_eq!(db.records("TRUE").await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs TEST_CITUS_INSTALLED"]
async fn no_worker_that_is_down_makes_a_replica_unready() {
    let Cluster { db, workers } = &Cluster::start().await;
    let store = db.store().await;
    for worker in workers {
        worker.crash();
        store.check().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs TEST_CITUS_INSTALLED"]
async fn a_worker_that_is_down_fails_only_its_own_keys() {
    let cluster = Cluster::start().await;
    let (Cluster { db, workers }, gate) = (&cluster, Gate::new());
    let lab = Lab::start(db).await;
    let call = |n: usize| lab.post(&format!("/lab/{n}"), n);
    let held: Vec<_> = (0..40).map(|n| call(n).held_by(&gate).spawn()).collect();
    db.wait_for_records("state = 1", 40).await;
    let lost = cluster.paths_on(&workers[0]).await;
    workers[0].crash();

    // For longer than a lease and its grace period, so the other worker's must be renewed.
    let crashed = std::time::Instant::now();
    while crashed.elapsed() < LEASE * 3 {
        for (n, reply) in join_all((0..40).map(async |n| (n, call(n).send().await))).await {
            match lost.contains(&format!("/lab/{n}")) {
                true => reply.rejected(503, "store_unavailable"),
                false => reply.rejected(409, "request_in_flight"),
            };
        }
    }
    assert_eq!(lab.unkeyed("/ready").method("GET").send().await.status, 200);
    let during = join_all((40..140).map(async |n| (n, call(n).send().await))).await;

    workers[0].recover();
    gate.open();
    for (n, first) in join_all(held).await.into_iter().enumerate() {
        call(n).until_settled().await.replays(&first.unwrap().unwrap().ran(201));
    }
    for (n, _) in &during {
        assert_eq!(call(*n).until_settled().await.status, 201);
    }
    let lost = cluster.paths_on(&workers[0]).await;
    for (n, reply) in during {
        assert_eq!(reply.status, if lost.contains(&format!("/lab/{n}")) { 503 } else { 201 });
    }
    assert_eq!(doubled(db.runs.tags()), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs TEST_CITUS_INSTALLED"]
async fn a_worker_that_is_down_hides_no_lost_claim_on_another() {
    let cluster = Cluster::start().await;
    let (Cluster { db, workers }, gate) = (&cluster, Gate::new());
    let lab = Lab::start(db).await;
    let mut held: Vec<_> =
        (0..40).map(|n| lab.post(&format!("/lab/{n}"), n).held_by(&gate).spawn()).collect();
    gate.wait_for(40).await;
    let path = cluster.paths_on(&workers[1]).await.remove(0);
    let row = format!("idempotency_records WHERE path = '{path}'");
    let id = texts(db, "encode(id, 'hex')", &row).await.remove(0);
    workers[0].crash();

    db.run(&format!(r"UPDATE idempotency_records SET token = 0 WHERE id = '\x{id}'")).await;
    let overtaken = held.remove(path["/lab/".len()..].parse().unwrap());
    overtaken.await.unwrap().unwrap().rejected(409, "request_in_flight");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs TEST_CITUS_INSTALLED"]
async fn a_count_that_waits_for_a_worker_leaves_a_replica_ready() {
    let Cluster { db, workers } = &Cluster::start().await;
    let store = DieselStore::builder().max_connections(4).connect(&db.url).await.unwrap();
    let on_worker = format!(
        "pg_dist_shard JOIN pg_dist_shard_placement USING (shardid) \
         WHERE logicalrelid = 'idempotency_records'::regclass AND nodeport = {}",
        workers[0].port
    );
    let shard = texts(db, "shard_name(logicalrelid, shardid)", &on_worker).await.remove(0);
    let url = db.url.replace(&format!(":{}/", db.port()), &format!(":{}/", workers[0].port));
    let mut holder = Session::open(&url).await;
    let lock = format!("BEGIN; SET LOCAL citus.enable_manual_changes_to_shards = on; LOCK {shard}");
    holder.run(&lock).await.unwrap();

    let (counts, ()) = tokio::join!(join_all((0..3).map(|_| store.count_open())), async {
        let waiting = "citus_stat_activity WHERE wait_event = 'relation'";
        eventually("a count waits", async || db.count(waiting).await > 0).await;
        store.check().await.unwrap();
        holder.run("COMMIT").await.unwrap();
    });
    assert!(counts.iter().all(|count| matches!(count, Ok(Some(0)))), "{counts:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs TEST_CITUS_INSTALLED"]
async fn a_worker_that_stalls_leaves_connections_for_the_others() {
    for max_connections in [16, 4] {
        stall_a_worker(max_connections).await;
    }
}

async fn stall_a_worker(max_connections: usize) {
    let cluster = Cluster::start().await;
    let (Cluster { db, workers }, gate) = (&cluster, Gate::new());
    let store = DieselStore::builder().max_connections(max_connections).connect(&db.url).await;
    let app = App::start(settings(store.unwrap()).lease(LEASE).store_timeout(ms(500)));
    let call = |n: usize| app.post(&format!("/{n}"), n);
    let held: Vec<_> = (0..40).map(|n| call(n).held_by(&gate).spawn()).collect();
    gate.wait_for(40).await;
    let stalled = cluster.paths_on(&workers[0]).await;
    let mut admin = Session::open(&workers[0].url).await;
    admin.run("ALTER SYSTEM SET synchronous_standby_names = '*'").await.unwrap();
    admin.run("SELECT pg_reload_conf()").await.unwrap();

    // Long enough for new claims and renewals that time out to take every connection.
    let (began, mut next) = (std::time::Instant::now(), 40..);
    let (mut retries, mut served) = (0, 0);
    while began.elapsed() < LEASE * 10 {
        join_all(next.by_ref().take(8).map(async |n| call(n).send().await)).await;
        let others = (0..40).filter(|n| !stalled.contains(&format!("/{n}"))).take(4);
        for reply in join_all(others.map(async |n| call(n).send().await)).await {
            (retries, served) = (retries + 1, served + usize::from(reply.status == 409));
        }
    }
    // A busy machine may fail a few within the short timeout.
    assert!(served * 4 > retries * 3, "{served} of {retries}");
    assert_eq!(db.count("idempotency_leases WHERE last_call").await, 0);

    admin.run("ALTER SYSTEM RESET synchronous_standby_names").await.unwrap();
    admin.run("SELECT pg_reload_conf()").await.unwrap();
    gate.open();
    for (n, first) in join_all(held).await.into_iter().enumerate() {
        call(n).until_settled().await.replays(&first.unwrap().unwrap().ran(201));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs TEST_CITUS_INSTALLED"]
async fn every_operation_has_one_effect_though_workers_are_killed() {
    let (Cluster { db, workers }, crashes) = (Cluster::start().await, AtomicUsize::new(0));
    let crash = || {
        let node = [&workers[0], &workers[1], db.server()][crashes.fetch_add(1, SeqCst) % 3];
        node.crash();
        node.recover();
    };
    leaves_one_effect_each(&db, &db.url, crash).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs TEST_CITUS_INSTALLED"]
async fn a_rebalance_loses_no_record_and_commits_return_to_one_phase() {
    let mut cluster = Cluster::start().await;
    let (lab, third) = (Lab::start(&cluster.db).await, Cluster::node());
    under_traffic(&cluster.db, &lab, async || {
        cluster.add(&third).await;
        // The application's table has no key, which a move beside writes needs.
        cluster.db.run("DROP TABLE lab_effects").await;
        cluster.db.run("SELECT citus_rebalance_start()").await;
        cluster.db.run("SELECT citus_rebalance_wait()").await;
    })
    .await;
    cluster.workers.push(third);
    eventually("the store follows the shards", async || cluster.commits_in_one_phase(&lab).await)
        .await;
    assert!(cluster.commits_in_one_phase(&lab).await);

    let all = cluster.db.records("TRUE").await as f64;
    for worker in &cluster.workers {
        let share = cluster.paths_on(worker).await.len() as f64 / all;
        assert!((0.25..0.42).contains(&share), "{share}");
    }
    // The control: a write to several workers does count.
    let before = cluster.two_phase_commits();
    cluster.db.run("UPDATE idempotency_records SET attempt = 1").await;
    assert!(cluster.two_phase_commits() > before);
}
