//! Poolers, standbys and failover.

use std::process::{Command, Stdio};

use crate::{
    fixture::*,
    proxy::{Action, Proxy},
    server::{Server, free_port},
};

on_databases!(on_own_server [postgres]: pgbouncer_in_transaction_mode_works, a_pooler_without_prepared_statements_is_refused, a_promoted_standby_has_every_record);
on_databases!(new [postgres]: a_frozen_first_host_is_passed_over);
#[cfg(feature = "mysql")]
on_databases!(on_own_server [mysql]: a_read_only_server_is_no_working_store);

struct Pooler(std::process::Child);

impl Drop for Pooler {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Puts a PgBouncer in transaction mode in front of `db`.
async fn pgbouncer(db: &mut Database, options: &str) -> Pooler {
    let (port, file) = (free_port(), db.server().folder().join("pgbouncer.ini"));
    // It refuses to run as root.
    let user = if nix::unistd::geteuid().is_root() { "user = nobody" } else { "" };
    let settings = format!(
        "[databases]\n* = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\n{user}\n\
         listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
         pool_mode = transaction\ndefault_pool_size = 5\n{options}\n",
        db.port()
    );
    std::fs::write(&file, settings).unwrap();
    let pooler = Command::new("pgbouncer").arg(file).stderr(Stdio::null()).spawn();
    let pooler = Pooler(pooler.expect("install PgBouncer 1.21 or later"));
    db.url = db.url.replace(&format!(":{}/", db.port()), &format!(":{port}/"));
    eventually("it listens", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok())
        .await;
    pooler
}

async fn a_pooler_without_prepared_statements_is_refused(mut db: Database) {
    db.store().await;
    let direct = db.url.clone();
    for order in ["server_round_robin = 0", "server_round_robin = 1"] {
        let _pooler = pgbouncer(&mut db, &format!("max_prepared_statements = 0\n{order}")).await;
        crate::setups::is_refused(&db, "max_prepared_statements").await;
        db.url.clone_from(&direct);
    }
    for sound in [
        "max_prepared_statements = 0\npool_mode = session",
        "max_prepared_statements = 200\ndefault_pool_size = 1",
    ] {
        let _pooler = pgbouncer(&mut db, sound).await;
        db.store().await.check().await.unwrap();
        db.url.clone_from(&direct);
    }
}

pub(crate) async fn pgbouncer_in_transaction_mode_works(mut db: Database) {
    let _pooler = pgbouncer(&mut db, "max_prepared_statements = 200\nserver_round_robin = 1").await;
    let labs = Lab::pair(&db).await;
    let twice = async |n: usize| {
        let pause = if n == 0 { LEASE } else { Duration::ZERO };
        let call = labs[n % 2].post(["/lab", "/lab", "/tx"][n % 3], n);
        let first = call.sleeping(pause).send().await.ran(201);
        call.to(&labs[1 - n % 2]).until_settled().await.replays(&first);
    };
    join_all((0..150).map(twice)).await;
    db.run("UPDATE idempotency_records SET expires_at = now()").await;
    let sweep = db.command(&["sweep", "--batch-size", "40"]).output().unwrap();
    assert_eq!(
        (&sweep.stdout[..], db.count("lab_effects").await),
        (&b"deleted 150 expired records\n"[..], 50)
    );
    // No setting of ours is left on the server connections that others share.
    for _ in 0..10 {
        assert_eq!(db.count("pg_settings WHERE source = 'session' AND name <> 'application_name' AND name !~* 'timezone|encoding'").await, 0);
    }
}

async fn a_promoted_standby_has_every_record(db: Database) {
    db.store().await;
    let standby = Server::standby_of(db.server());
    db.run("ALTER SYSTEM SET synchronous_standby_names = '*'").await;
    db.run("SELECT pg_reload_conf()").await;
    eventually("replication is synchronous", async || {
        db.count("pg_stat_replication WHERE sync_state = 'sync'").await == 1
    })
    .await;
    let hosts = |hosts: String| db.url.replace(&format!(":{}/", db.port()), &hosts);
    let refusal = DieselStore::connect(&hosts(format!(":{}/", standby.port))).await.unwrap_err();
    assert!(refusal.to_string().contains("read-only"), "{refusal}");

    let missing = hosts(format!(":{},127.0.0.1:{}/no_", db.port(), free_port()));
    let refusal = DieselStore::connect(&missing).await.unwrap_err().to_string();
    assert!(refusal.contains("does not exist") && refusal.contains("refused"), "{refusal}");

    let both = hosts(format!(":{},127.0.0.1:{}/", standby.port, db.port()));
    let store = DieselStore::connect(&both).await.unwrap();
    let app = App::start(settings(store.clone()));
    let calls: Vec<_> = (0..200).map(|n| app.post("/", n).sleeping(ms(n * 5))).collect();
    let firsts: Vec<_> = calls.iter().map(Call::spawn).collect();
    app.runs.wait_for("199", 1).await;
    db.server().crash();
    store.check().await.unwrap_err();
    app.post("/", "new").send().await.rejected(503, "store_unavailable");
    standby.promote();

    app.post("/", "new").until_settled().await.ran(201);
    for (n, (call, first)) in calls.iter().zip(firsts).enumerate() {
        let (first, retry) = (first.await.unwrap().unwrap(), call.until_settled().await);
        if first.status == 201 {
            retry.replays(&first);
        }
        assert_eq!(app.runs.of(&n.to_string()), 1);
    }
}

async fn a_frozen_first_host_is_passed_over(db: Database) {
    let frozen = Proxy::to(db.port());
    frozen.set(|_| Action::Swallow);
    let url = db.url.replace('@', &format!("@127.0.0.1:{},", frozen.port)) + "?connect_timeout=600";
    let store = DieselStore::connect(&url).await.unwrap();
    store.migrate().await.unwrap();
    // Each renewal's time is far less than `connect_timeout`.
    let app = App::start(settings(store).lease(LEASE * 2));
    db.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()").await;
    app.post("/", "k").sleeping(LEASE * 2).until_settled().await.ran(201);
    assert_eq!(db.count("idempotency_leases").await, 1);
    assert!(frozen.accepted() > 0);
}

#[cfg(feature = "mysql")]
async fn a_read_only_server_is_no_working_store(db: Database) {
    let store = db.store().await;
    db.run("SET GLOBAL read_only = ON").await;
    for refusal in
        [store.check().await.unwrap_err(), DieselStore::connect(&db.url).await.unwrap_err()]
    {
        assert!(refusal.to_string().contains("read-only"), "{refusal}");
    }
}
