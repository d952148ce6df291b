//! The released version beside today's on one database, as in a rolling upgrade.

use crate::{fixture::*, interruptions::crash_at_gate};

/// Like `on_databases!`, but ignored on SQLite too, and for another reason.
macro_rules! beside_the_release {
    ($($test:ident),+) => {$(
        mod $test {
            on_databases!(@test #[ignore = "needs scripts/outside"] sqlite Sqlite new $test);
            on_databases!(@test #[ignore = "needs PostgreSQL, scripts/outside"] postgres Postgres new $test);
            #[cfg(feature = "mysql")]
            on_databases!(@test #[ignore = "needs MariaDB, scripts/outside"] mysql Mysql new $test);
        }
    )+};
}

beside_the_release!(
    each_replays_the_other,
    no_key_runs_twice,
    an_open_outcome_is_left_alone,
    each_recovers_the_other,
    reported_unknown_outcome_is_not_rerun
);

async fn released(db: &Database, variables: &[(&str, &str)]) -> Lab {
    Lab::of(outside("released-lab"), db, variables).await
}

async fn each_replays_the_other(db: Database) {
    // The release is already serving, with its statements prepared, when today's migrates.
    let old = released(&db, &[]).await;
    let before = old.post("/lab", "before").send().await.ran(201);
    let new = Lab::start(&db).await;
    new.post("/lab", "before").send().await.replays(&before);
    // It must also start again on the new schema, for a rollback.
    let restarted = released(&db, &[]).await;

    for (turn, (first, second)) in
        [(&old, &new), (&new, &old), (&new, &restarted)].iter().enumerate()
    {
        for (path, status) in [("/lab", 201), ("/lab", 402), ("/tx", 201)] {
            let key = format!("{turn}{path}{status}");
            let call = first.post(path, &key).with("x-status", status);
            let answer = call.send().await.ran(status);
            call.to(*second).send().await.replays(&answer);
            assert_eq!(call.to(*second).body("another").send().await.status, 422);
            assert_eq!(db.runs.of(&key), 1);
        }
    }
}

async fn no_key_runs_twice(db: Database) {
    let patient = [("LAB_LEASE_MS", "30000")];
    let labs = [released(&db, &patient).await, Lab::with(&db, &patient).await];
    for (round, path) in ["/lab", "/tx"].repeat(5).into_iter().enumerate() {
        let race = async |number| {
            let key = format!("{round}-{number}");
            let calls = [0, 1, 0, 1].map(|lab| labs[lab].post(path, &key));
            let replies = join_all(calls.iter().map(Call::until_settled)).await;
            assert!(
                replies.iter().all(|reply| reply.status == 201 && reply.body == replies[0].body),
                "{replies:?}"
            );
            assert_eq!(db.runs.of(&key), 1, "{key}");
        };
        join_all((0..10).map(race)).await;
    }
    assert_eq!(db.count("lab_effects").await, 50);
}

async fn an_open_outcome_is_left_alone(db: Database) {
    let short = [("LAB_TTL_MS", "2000")];
    let (old, mut new) = (released(&db, &short).await, Lab::with(&db, &short).await);
    let call = new.post("/lab", "open").with("x-decide", "record");
    let _running = call.sleeping(PATIENCE).spawn();
    db.runs.wait_for("open", 1).await;
    new.kill();

    // Once a later record has been swept, the open one is past its TTL and its lease too.
    old.post("/lab", "later").send().await.ran(201);
    eventually("the released sweep deletes the later record", async || {
        let sweep =
            outside("released-idempotency").arg("sweep").env("DATABASE_URL", &db.url).output();
        assert!(sweep.as_ref().unwrap().status.success(), "{sweep:?}");
        db.count("idempotency_records").await < 2
    })
    .await;
    let reply = call.to(&old).until_settled().await;
    assert_eq!((&reply.json()["code"], db.runs.of("open")), (&"outcome_unknown".into(), 1));
}

async fn each_recovers_the_other(db: Database) {
    let (mut old, mut new) = (released(&db, &[]).await, Lab::start(&db).await);

    // The release reads the rerun marker: a duplicate is in flight, and a retry takes over.
    let (request, gate) = (new.post("/tx", "marker"), Gate::new());
    let _lost = request.held_by(&gate).spawn();
    gate.wait_for(1).await;
    request.to(&old).send().await.rejected(409, "request_in_flight");
    new.restart().await;
    request.to(&old).until_settled().await.ran(201);
    assert_eq!(db.effects("marker").await, 1);

    for (tag, is_old_first) in [("old", true), ("new", false)] {
        let (first, second) = if is_old_first { (&mut old, &new) } else { (&mut new, &old) };
        let request = first.post("/steps", tag).with("x-steps", "order:tx,mail:once,charge:key");
        let _lost = request.with("x-stall", "charge").spawn();
        db.runs.wait_for(&format!("{tag}/charge"), 1).await;
        first.restart().await;
        request.to(second).until_settled().await.ran(201);
        let run_counts = ["order", "mail"].map(|step| db.runs.of(&format!("{tag}/{step}")));
        assert_eq!(run_counts, [1, 1]);
    }
}

async fn reported_unknown_outcome_is_not_rerun(db: Database) {
    let (mut old, new) = (released(&db, &[]).await, Lab::start(&db).await);
    let request = old.post("/lab", "k");
    crash_at_gate(&mut old, &request).await;
    for lab in [&new, &old] {
        request.to(lab).until_settled().await.rejected(409, "outcome_unknown");
    }
    assert_eq!(db.runs.of("k"), 1);
}
