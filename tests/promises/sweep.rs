//! The sweep, as a command, a call and a task.

use std::process::Stdio;

use actix_web_idempotency::{Job, Manager, Sweep};
use nix::{
    sys::signal::{Signal::SIGTERM, kill},
    unistd::Pid,
};

use crate::fixture::*;

on_databases!(new [sqlite, postgres, mysql, citus]:
    two_sweeps_under_traffic_delete_exactly_the_expired_rows,
    a_sweep_stops_cleanly,
    the_background_task_keeps_sweeping,
    rows_of_an_older_replica_expire_only_with_an_answer,
);
on_databases!(new [postgres, mysql, citus]: a_sweep_passes_over_locked_rows);

on_databases!(on_own_server [postgres]: a_sweep_takes_smaller_steps_beside_other_writers);

/// Makes `count` expired records.
async fn expire(db: &Database, count: usize) {
    let manager = Manager::builder(db.store().await).namespace("jobs").ttl(ms(1)).build().unwrap();
    let keys: Vec<[u8; 16]> = (0..count).map(|_| rand::random()).collect();
    for some in keys.chunks(200) {
        join_all(
            some.iter().map(async |key| manager.run(Job::new(key), async |_| ()).await.unwrap()),
        )
        .await;
    }
    db.wait_for_records(
        &format!("method = 'JOB' AND (expires_at >= {} OR status IS NULL)", db.now()),
        0,
    )
    .await;
}

fn start(db: &Database, options: &[&str]) -> std::process::Child {
    db.command(&["sweep", "--json"]).args(options).stdout(Stdio::piped()).spawn().unwrap()
}

fn report(sweep: std::process::Child) -> (i64, bool) {
    let output = sweep.wait_with_output().unwrap();
    assert!(output.status.success());
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    (report["deleted"].as_i64().unwrap(), report["finished"] == true)
}

async fn two_sweeps_under_traffic_delete_exactly_the_expired_rows(db: Database) {
    expire(&db, 3_000).await;
    let dry = db.command(&["sweep", "--dry-run"]).output().unwrap();
    assert_eq!(dry.stdout, b"would delete 3000 expired records\n");
    let lab = Lab::start(&db).await;
    let mut sweeps = [(); 2].map(|()| start(&db, &["--batch-size", "37"]));
    let mut answers = Vec::new();
    while answers.len() < 10 || sweeps.iter_mut().any(|sweep| sweep.try_wait().unwrap().is_none()) {
        answers.push(lab.post("/lab", answers.len()).send().await.ran(201));
    }
    assert_eq!(sweeps.map(|sweep| report(sweep).0).iter().sum::<i64>(), 3_000);
    assert_eq!(db.records("TRUE").await, answers.len() as i64);
    for (n, first) in answers.iter().enumerate() {
        lab.post("/lab", n).send().await.replays(first);
    }
}

async fn a_sweep_stops_cleanly(db: Database) {
    expire(&db, 5_000).await;
    assert_eq!(report(start(&db, &["--batch-size", "7", "--max-duration", "0s"])), (7, false));
    let sweep = start(&db, &["--batch-size", "1"]);
    eventually("it deletes", async || db.records("TRUE").await < 4_993).await;
    kill(Pid::from_raw(sweep.id() as i32), SIGTERM).unwrap();
    let (deleted, finished) = report(sweep);
    assert_eq!((db.records("TRUE").await, finished), (4_993 - deleted, false));

    let quiet = db.command(&["sweep", "--quiet"]).output().unwrap();
    assert!(quiet.status.success() && quiet.stdout.is_empty() && quiet.stderr.is_empty());
    assert_eq!(db.records("TRUE").await, 0);
}

async fn a_sweep_takes_smaller_steps_beside_other_writers(db: Database) {
    let steps = async || {
        let store = db.store().await;
        expire(&db, 2_000).await;
        let mut totals = Vec::new();
        let sweep = Sweep::new().batch_size(40);
        sweep
            .run_until(&store, std::future::pending(), |so_far| totals.push(so_far.deleted))
            .await
            .unwrap();
        assert_eq!(totals.last(), Some(&2_000));
        totals.windows(2).filter(|pair| pair[1] - pair[0] == 10).count()
    };
    // Autovacuum may write a few times.
    assert!(steps().await < 10);
    let mut writer = db.session().await;
    let writes = async {
        loop {
            writer.run("SELECT txid_current()").await.unwrap();
        }
    };
    tokio::select! {
        // A store that connects while the machine is busy takes the server for a distant one.
        () = eventually("a sweep gives way", async || steps().await >= 10) => {}
        () = writes => {}
    }
}

async fn the_background_task_keeps_sweeping(db: Database) {
    // Its first sweeps fail, for want of a table.
    let task = Sweep::new().spawn(DieselStore::connect(&db.url).await.unwrap(), ms(20));
    for _ in 0..2 {
        expire(&db, 10).await;
        db.wait_for_records("TRUE", 0).await;
    }
    task.abort();
}

async fn rows_of_an_older_replica_expire_only_with_an_answer(db: Database) {
    let store = db.store().await;
    let distant = "expires_at > '2500-01-01'";
    expire(&db, 30).await;
    db.run("UPDATE idempotency_records SET state = 32, status = NULL, method = 'POST'").await;
    expire(&db, 5).await;
    let report = Sweep::new().batch_size(7).run(&store).await.unwrap();
    assert_eq!((report.deleted, report.waiting, db.records(distant).await), (5, 30, 30));

    // The released binary resolves a row without a thought for its expiry.
    db.run("UPDATE idempotency_records SET state = 64, status = 204").await;
    let report = Sweep::new().run(&store).await.unwrap();
    assert_eq!((report.deleted, report.waiting, db.records(distant).await), (0, 0, 0));
}

async fn a_sweep_passes_over_locked_rows(db: Database) {
    expire(&db, 1).await;
    db.run(
        "INSERT INTO idempotency_leases (id, token, lease_until, last_call) \
            SELECT id, token, expires_at, FALSE FROM idempotency_records",
    )
    .await;
    let mut rival = db.session().await;
    rival.run("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED").await.unwrap();
    let lock = "BEGIN; UPDATE idempotency_records SET attempt = 2; UPDATE idempotency_leases SET last_call = TRUE";
    rival.run(lock).await.unwrap();
    expire(&db, 20).await;
    assert_eq!(Sweep::new().run(&db.store().await).await.unwrap().deleted, 20);
    rival.run("ROLLBACK").await.unwrap();
    assert_eq!(Sweep::new().run(&db.store().await).await.unwrap().deleted, 1);
    assert_eq!(db.count("idempotency_leases").await, 0);
}
