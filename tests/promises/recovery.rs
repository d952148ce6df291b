//! How soon a retry learns the outcome after a crash, and what the short lease must not break.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use actix_web_idempotency::Abandoned;
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use tokio::time::sleep;

use crate::{chaos::setting, crashes::wait_for_leases_to_lapse, fixture::*, server::Server};

on_databases!(new [sqlite, postgres, mysql, citus]:
    first_retry_after_lease_gets_outcome,
    retry_after_reports_remaining_lease_and_grace_period,
);
on_databases!(new [sqlite]: grace_period_wait_ignores_store_timeout_and_holds_no_permit);
on_databases!(new [sqlite, postgres, mysql]: slow_handler_keeps_key_under_overload);
on_databases!(on_own_server [postgres, mysql]: slow_handler_keeps_key_through_outage);

on_databases!(on_own_server [postgres]: grace_period_does_not_start_while_commits_stall);

/// The default lease.
const DEFAULT_LEASE: Duration = Duration::from_secs(6);

fn get_retry_after(response: &Reply) -> u64 {
    response.header("retry-after").unwrap().parse().unwrap()
}

async fn first_retry_after_lease_gets_outcome(db: Database) {
    let (mut lab, gate) = (Lab::with_defaults(&db, &[]).await, Gate::new());
    let requests = ["/lab", "/wait", "/tx"].map(|path| lab.post(path, path));
    for (index, request) in requests.iter().enumerate() {
        let _lost = request.held_by(&gate).spawn();
        gate.wait_for(index + 1).await;
    }
    lab.restart().await;
    // The documented time, and not a condition, is the subject of this test.
    sleep(Duration::from_secs(8)).await;

    let [plain, waiting, transaction] = requests;
    // This one arrives during the grace period that another retry has started.
    let second_retry = async {
        let grace_periods = "idempotency_leases WHERE last_call";
        eventually("grace periods start", async || db.count(grace_periods).await == 3).await;
        plain.send().await
    };
    let responses = tokio::join!(plain.send(), waiting.send(), second_retry, transaction.send());
    for response in [responses.0, responses.1, responses.2] {
        response.rejected(409, "outcome_unknown");
    }
    responses.3.ran(201);
    assert_eq!((db.runs.of("/lab"), db.effects("/tx").await), (1, 1));
}

async fn retry_after_reports_remaining_lease_and_grace_period(db: Database) {
    let (lab, gate) = (Lab::with(&db, &[("LAB_LEASE_MS", "1000000")]).await, Gate::new());
    let request = lab.post("/lab", "k");
    let _running = request.held_by(&gate).spawn();
    gate.wait_for(1).await;
    let send_retry = async || request.send().await.rejected(409, "request_in_flight");
    assert_eq!(get_retry_after(&send_retry().await), 1);

    let in_400_seconds = match db.kind {
        Kind::Sqlite => "strftime('%Y-%m-%d %H:%M:%f', 'now', '+400 seconds')",
        Kind::Postgres => "now() + make_interval(secs => 400)",
        Kind::Mysql => "UTC_TIMESTAMP(6) + INTERVAL 400 SECOND",
    };
    let end_lease_at = async |time| {
        db.run(&format!("UPDATE idempotency_records SET lease_until = (SELECT {time})")).await;
    };
    end_lease_at(in_400_seconds).await;
    std::assert_matches!(get_retry_after(&send_retry().await), 340..=400);

    end_lease_at(db.now()).await;
    wait_for_leases_to_lapse(&db).await;
    assert_eq!(get_retry_after(&send_retry().await), 500);
    std::assert_matches!(get_retry_after(&send_retry().await), 440..=500);
}

async fn grace_period_wait_ignores_store_timeout_and_holds_no_permit(db: Database) {
    let (mut lab, gate) = (Lab::start(&db).await, Gate::new());
    let _lost = lab.post("/lab", "k").held_by(&gate).spawn();
    gate.wait_for(1).await;
    lab.kill();
    wait_for_leases_to_lapse(&db).await;

    let settings = settings(db.store().await).on_abandoned(Abandoned::RunAgain);
    let app = App::start(settings.store_timeout(ms(2_000)).max_running(1));
    let retry = app.post("/lab", "k").spawn();
    let grace_periods = "idempotency_leases WHERE last_call";
    eventually("the grace period starts", async || db.count(grace_periods).await == 1).await;
    app.post("/lab", "other").until_settled().await.ran(201);
    assert_eq!(app.runs.of("k"), 0);
    retry.await.unwrap().unwrap().ran(201);
}

#[tokio::test]
async fn short_lease_does_not_shorten_idle_timeout_of_stream() {
    let app = App::start(on_memory().lease(ms(600)));
    let request = app.post("/", "k").with("x-chunk-ms", 1_000).body("");
    let socket = request.send_head(b"/", "content-length: 0").await;
    app.runs.wait_for("k", 1).await;
    socket.set_zero_linger().unwrap();
    drop(socket);
    request.until_settled().await.replayed(201);
}

async fn grace_period_does_not_start_while_commits_stall(db: Database) {
    let (owner, other, gate) = (Lab::start(&db).await, Lab::with_reruns(&db).await, Gate::new());
    let request = owner.post("/lab", "k");
    let first = request.held_by(&gate).spawn();
    gate.wait_for(1).await;
    // Frozen, the owner stands for one that reconnects slowly after the outage.
    owner.signal(SIGSTOP);
    db.require_synchronous_standby().await;
    wait_for_leases_to_lapse(&db).await;
    assert_eq!(request.to(&other).send().await.json()["retryable"], true);

    let _standby = Server::standby_of(db.server());
    let stalled = "pg_stat_activity WHERE wait_event = 'SyncRep'";
    eventually("stalled commits finish", async || db.count(stalled).await == 0).await;
    assert_eq!(db.count("idempotency_leases WHERE last_call").await, 0);
    gate.open();
    owner.signal(SIGCONT);
    let first = first.await.unwrap().unwrap().ran(201);
    request.to(&other).until_settled().await.replays(&first);
}

/// Runs `disturb` while a slow handler's duplicates are sent to another replica, all with the
/// default settings. Each duplicate must be told to retry, and get the replay in the end.
async fn assert_slow_handler_keeps_key(db: &Database, disturb: impl AsyncFnOnce(&Lab)) {
    let (owner, other) = (Lab::with_defaults(db, &[]).await, Lab::with_defaults(db, &[]).await);
    let (request, gate) = (owner.post("/lab", "slow"), Gate::new());
    let client = Call::client().timeout(PATIENCE * 10).build().unwrap();
    let first = tokio::spawn(request.held_by(&gate).request(&client).send());
    gate.wait_for(1).await;
    let (duplicate, is_done) = (request.to(&other), AtomicBool::new(false));
    let send_duplicates = async {
        while !is_done.load(SeqCst) {
            let response = duplicate.send().await;
            assert_eq!(response.json()["retryable"], true, "{response:?}");
            sleep(ms(50)).await;
        }
    };
    tokio::join!(send_duplicates, async {
        disturb(&owner).await;
        is_done.store(true, SeqCst);
    });
    gate.open();
    let first = Reply::read(first.await.unwrap().unwrap()).await.unwrap().ran(201);
    duplicate.until_settled().await.replays(&first);
    assert_eq!(db.runs.of("slow"), 1);
}

/// `OUTAGE_SECONDS` sets the length of the outage.
async fn slow_handler_keeps_key_through_outage(db: Database) {
    assert_slow_handler_keeps_key(&db, async |_| {
        db.server().crash();
        sleep(Duration::from_secs(setting("OUTAGE_SECONDS", 10) as u64)).await;
        db.server().recover();
        // Long enough for a duplicate to start a grace period and wait it out.
        sleep(DEFAULT_LEASE).await;
    })
    .await;
}

/// `OVERLOAD_CLIENTS` and `OVERLOAD_SECONDS` set the load.
async fn slow_handler_keeps_key_under_overload(db: Database) {
    let _exclusive = crate::chaos::HEAVY_LOAD.lock().await;
    assert_slow_handler_keeps_key(&db, async |owner| {
        let client = Call::client().build().unwrap();
        let send_requests = |_| {
            let (client, port) = (client.clone(), owner.port());
            async move {
                loop {
                    let request = port.post("/bench", rand::random::<u128>());
                    if let Ok(response) = request.request(&client).send().await {
                        let _ = response.bytes().await;
                    }
                }
            }
        };
        let clients = (0..setting("OVERLOAD_CLIENTS", 400)).map(send_requests);
        let _clients: tokio::task::JoinSet<()> = clients.collect();
        sleep(Duration::from_secs(setting("OVERLOAD_SECONDS", 11) as u64)).await;
    })
    .await;
    assert!(db.records("path = '/bench'").await > 400);
}
