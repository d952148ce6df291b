//! Databases that crash, go silent or lose replies.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::{
    fixture::*,
    proxy::{Action, Proxy},
};

on_databases!(on_own_server [postgres, mysql]:
    service_resumes_after_a_crash_with_nothing_lost,
);
on_databases!(new [postgres, mysql]:
    a_silent_database_gives_503_and_leaves_no_claim,
    a_lost_reply_to_a_commit_doubles_nothing,
    a_replica_that_goes_silent_before_its_commit_frees_the_key,
    a_distant_database_takes_a_burst,
    renewals_leave_a_silent_connection,
);
on_databases!(new [sqlite]: a_locked_file_gives_503);

async fn service_resumes_after_a_crash_with_nothing_lost(db: Database) {
    let lab = Lab::start(&db).await;
    let before = lab.post("/lab", "before").send().await.ran(201);
    let gate = Gate::new();
    let during = lab.post("/strict", "during").held_by(&gate).spawn();
    db.runs.wait_for("during", 1).await;
    db.server().crash();
    gate.open();

    let refusal = lab.post("/lab", "refused").send().await.rejected(503, "store_unavailable");
    assert_eq!((refusal.header("retry-after"), db.runs.of("refused")), (Some("1"), 0));
    lab.unkeyed("/lab").send().await.ran(201);
    let during = during.await.unwrap().unwrap().ran(201);

    db.server().recover();
    lab.post("/lab", "before").until_settled().await.replays(&before);
    lab.post("/strict", "during").until_settled().await.replays(&during);
    lab.post("/lab", "refused").until_settled().await.ran(201);
}

async fn a_silent_database_gives_503_and_leaves_no_claim(db: Database) {
    db.store().await;
    let proxy = Proxy::to(db.port());
    let store = DieselStore::connect(&proxy.url(&db.url)).await.unwrap();
    let strict = settings(store).on_abandoned(actix_web_idempotency::Abandoned::Refuse);
    let app = App::start(strict.store_timeout(ms(1_000)));
    for (key, replies_only) in [("lost", false), ("landed", true)] {
        app.post("/warm", key).with("x-tag", "").send().await.ran(201);
        proxy.set(
            move |packet| {
                if replies_only && packet.to_server { Action::Pass } else { Action::Swallow }
            },
        );
        app.post("/", key).send().await.rejected(503, "store_unavailable");
        assert_eq!(app.runs.of(key), 0);
        // The old connections stay silent for good.
        let old = proxy.accepted();
        proxy.set(
            move |packet| if packet.connection < old { Action::Swallow } else { Action::Pass },
        );
        app.post("/", key).until_settled().await.ran(201);
    }
}

/// Spoils one connection from its `nth` commit on: the commit itself, or only its reply.
fn spoil_commit(proxy: &Proxy, nth: usize, passes: bool, then: fn() -> Action) -> Arc<AtomicBool> {
    let (commits, victim, spoiled) =
        (AtomicUsize::new(0), AtomicUsize::new(usize::MAX), Arc::new(AtomicBool::new(false)));
    let report = Arc::clone(&spoiled);
    proxy.set(move |packet| {
        // On PostgreSQL a lone claim or record commits by itself. It is known by its 11 or 8
        // parameters, the first of 8 bytes.
        let signs =
            ["COMMIT\0", "\u{3}COMMIT", "\u{1}\0\u{b}\0\0\0\u{8}", "\u{1}\0\u{8}\0\0\0\u{8}"];
        // So it does on MySQL, where the signs are the method, and the status before an id.
        let commits_here = signs.iter().any(|sign| packet.holds(sign))
            || packet.holds("\u{4}POST") && packet.bytes.get(4) == Some(&0x17)
            || packet.bytes.windows(9).any(|bytes| bytes == [201, 0, 0, 0, 0, 0, 0, 0, 32]);
        if packet.to_server && commits_here && commits.fetch_add(1, SeqCst) + 1 == nth {
            victim.store(packet.connection, SeqCst);
            spoiled.store(true, SeqCst);
            return if passes { Action::Pass } else { then() };
        }
        if packet.connection == victim.load(SeqCst) { then() } else { Action::Pass }
    });
    report
}

async fn a_lost_reply_to_a_commit_doubles_nothing(db: Database) {
    let fates: [fn() -> Action; 2] = [|| Action::Cut(0), || Action::Swallow];
    let cases = [("/strict", 1), ("/strict", 2), ("/tx", 1), ("/tx", 2)];
    let cases = cases.into_iter().flat_map(|case| fates.map(|fate| (case, fate)));
    let check = async |(n, ((path, nth), fate))| {
        let (proxy, key) = (Proxy::to(db.port()), format!("k{n}"));
        let lab = Lab::with(
            &db,
            &[("DATABASE_URL", &proxy.url(&db.url)), ("LAB_LEASE_MS", "3000"), RERUN],
        )
        .await;
        lab.post(path, format!("warm{n}")).send().await.ran(201);
        let spoiled = spoil_commit(&proxy, nth, true, fate);
        let call = lab.post(path, &key);
        let first = call.send().await;
        assert!(spoiled.load(SeqCst));
        let last = call.until_settled().await;
        if first.status == 201 {
            last.replays(&first);
        }
        assert_eq!((last.status, db.runs.of(&key)), (201, 1), "{path} {nth}: {first:?}");
        assert_eq!(db.effects(&key).await, i64::from(path == "/tx"));
    };
    join_all(cases.enumerate().map(check)).await;
}

async fn a_replica_that_goes_silent_before_its_commit_frees_the_key(db: Database) {
    let (proxy, rival) = (Proxy::to(db.port()), Lab::with_reruns(&db).await);
    for nth in [1, 2] {
        let mut lab = Lab::with(&db, &[("DATABASE_URL", &proxy.url(&db.url)), RERUN]).await;
        lab.post("/tx/warm", nth).with("x-tag", "").send().await.ran(201);
        let spoiled = spoil_commit(&proxy, nth, false, || Action::Swallow);
        let call = lab.post("/tx", nth);
        let _lost = call.spawn();
        eventually("it commits", async || spoiled.load(SeqCst)).await;
        lab.kill();
        call.to(&rival).until_settled().await.ran(201);
        assert_eq!(db.effects(&nth.to_string()).await, 1);
    }
}

async fn a_distant_database_takes_a_burst(db: Database) {
    db.store().await;
    let proxy = Proxy::to(db.port());
    proxy.set(|packet| if packet.to_server { Action::Delay(ms(12)) } else { Action::Pass });
    let store = DieselStore::connect(&proxy.url(&db.url)).await.unwrap();
    let app = App::start(settings(store).store_timeout(ms(2_000)));
    let calls: Vec<_> = (0..300).map(|n| app.post("/", n)).collect();
    for reply in join_all(calls.iter().map(Call::until_settled)).await {
        reply.ran(201);
    }
    db.wait_for_records("status = 201", 300).await;
}

async fn a_locked_file_gives_503(db: Database) {
    let app = App::start(settings(db.store().await).store_timeout(ms(300)));
    let mut writer = db.session().await;
    writer.run("BEGIN IMMEDIATE").await.unwrap();
    app.post("/", "k").send().await.rejected(503, "store_unavailable");
    app.unkeyed("/").send().await.ran(201);
    writer.run("COMMIT").await.unwrap();
    app.post("/", "k").until_settled().await.ran(201);
    assert_eq!(app.runs.of("k"), 1);
}

async fn renewals_leave_a_silent_connection(db: Database) {
    let (proxy, rival) = (Proxy::to(db.port()), Lab::start(&db).await);
    let owner =
        Lab::with(&db, &[("DATABASE_URL", &proxy.url(&db.url)), ("LAB_LEASE_MS", "3000")]).await;
    let call = owner.post("/lab", "k");
    let first = call.sleeping(ms(6_000)).spawn();
    db.runs.wait_for("k", 1).await;
    let old = proxy.accepted();
    proxy.set(move |packet| if packet.connection < old { Action::Swallow } else { Action::Pass });
    call.to(&rival).until_settled().await.replays(&first.await.unwrap().unwrap());
}
