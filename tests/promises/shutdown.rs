//! Stopping a replica: it serves for as long as it listens, and loses no handler or record.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use nix::sys::signal::Signal::{self, SIGINT, SIGTERM};
use tokio::{io::AsyncWriteExt, net::TcpStream};

use crate::fixture::*;

on_databases!(new [sqlite, postgres, mysql, citus]:
    signal_fails_readiness_and_keeps_serving,
    handler_that_loses_client_during_drain_finishes,
);
on_databases!(new [sqlite, postgres]: replica_under_load_stops_without_rejecting_requests);
on_databases!(new [sqlite]:
    drain_waits_for_request_that_began_during_it,
    exit_waits_for_record_of_request_served_after_drain,
);

async fn start_drain(lab: &Lab, signal: Signal) {
    let ready = lab.unkeyed("/ready").method("GET");
    assert_eq!(ready.send().await.status, 200);
    lab.signal(signal);
    eventually("readiness fails", async || ready.send().await.status == 503).await;
}

/// Sends `request` to `/lab`, and returns its connection once its handler waits at `gate`.
async fn send_until_gate(request: &Call, gate: &Gate) -> TcpStream {
    let socket = request.held_by(gate).send_head(b"/lab", "content-length: 0").await;
    gate.wait_for(1).await;
    socket
}

fn reset_connection(socket: TcpStream) {
    socket.set_zero_linger().unwrap();
}

async fn signal_fails_readiness_and_keeps_serving(db: Database) {
    for signal in [SIGTERM, SIGINT] {
        let (mut lab, gate) = (Lab::start(&db).await, Gate::new());
        let [before, detached, during] = ["before", "detached", "during"]
            .map(|key| lab.post("/lab", format!("{signal} {key}")).body(""));
        let first = before.send().await.ran(201);
        reset_connection(send_until_gate(&detached, &gate).await);
        start_drain(&lab, signal).await;

        before.send().await.replays(&first);
        let served = during.send().await.ran(201);
        gate.open();
        assert!(lab.exit().await.success());

        lab.restart().await;
        during.send().await.replays(&served);
        detached.send().await.replayed(201);
    }
}

async fn handler_that_loses_client_during_drain_finishes(db: Database) {
    let (mut lab, [early_gate, late_gate]) = (Lab::start(&db).await, [(); 2].map(|()| Gate::new()));
    let [early, late] = ["early", "late"].map(|key| lab.post("/lab", key).body(""));
    let early_socket = send_until_gate(&early, &early_gate).await;
    start_drain(&lab, SIGTERM).await;
    reset_connection(early_socket);
    reset_connection(send_until_gate(&late, &late_gate).await);
    late.send().await.rejected(409, "request_in_flight");

    // From then on only the handler that began during the drain keeps the server running.
    early_gate.open();
    early.until_settled().await.replayed(201);
    late.send().await.rejected(409, "request_in_flight");
    late_gate.open();
    assert!(lab.exit().await.success());
    lab.restart().await;
    late.send().await.replayed(201);
}

async fn replica_under_load_stops_without_rejecting_requests(db: Database) {
    let mut lab = Lab::start(&db).await;
    let (port, served_count, has_exited) =
        (lab.port(), AtomicUsize::new(0), AtomicBool::new(false));
    let run_client = async |_| {
        while !has_exited.load(SeqCst) {
            let request = port.post("/lab", rand::random::<u128>()).sleeping(ms(50));
            match request.try_send().await {
                Ok(response) => drop((response.ran(201), served_count.fetch_add(1, SeqCst))),
                Err(_) => tokio::time::sleep(ms(10)).await,
            }
        }
    };
    let stop = async {
        eventually("requests are served", async || served_count.load(SeqCst) > 100).await;
        lab.signal(SIGTERM);
        let signalled_count = served_count.load(SeqCst);
        assert!(lab.exit().await.success());
        has_exited.store(true, SeqCst);
        signalled_count
    };
    let (_, signalled_count) = tokio::join!(join_all((0..16).map(run_client)), stop);
    // Waiting for a moment with no handler running would serve thousands more.
    assert!(served_count.load(SeqCst) - signalled_count < 500, "{served_count:?}");
    assert_eq!(db.records("status IS NULL").await, 0);
    assert_eq!(db.records("status = 201").await, served_count.load(SeqCst) as i64);
}

async fn drain_waits_for_request_that_began_during_it(db: Database) {
    let (mut lab, [early_gate, late_gate]) = (Lab::start(&db).await, [(); 2].map(|()| Gate::new()));
    let [early, late] = ["early", "late"].map(|key| lab.post("/lab", key).body(""));
    let mut early_socket = send_until_gate(&early, &early_gate).await;
    start_drain(&lab, SIGTERM).await;
    let late_socket = send_until_gate(&late, &late_gate).await;
    early_gate.open();
    Reply::from_socket(&mut early_socket).await.ran(201);
    early.send().await.replayed(201);

    reset_connection(late_socket);
    tokio::time::timeout(ms(500), lab.exit()).await.expect_err("a handler is running");
    late_gate.open();
    assert!(lab.exit().await.success());
    lab.restart().await;
    late.send().await.replayed(201);
}

async fn exit_waits_for_record_of_request_served_after_drain(db: Database) {
    let (mut lab, late_gate) = (Lab::start(&db).await, Gate::new());
    let request = lab.post("/lab", "late");
    let without_body = request.held_by(&late_gate).with("expect", "100-continue");
    let mut socket = without_body.send_head(b"/lab", "content-length: 2").await;
    assert_eq!(Reply::from_socket(&mut socket).await.status, 100);
    lab.signal(SIGTERM);
    let health = lab.unkeyed("/health").method("GET");
    eventually("the listener closes", async || health.try_send().await.is_err()).await;
    socket.write_all(b"{}").await.unwrap();
    late_gate.wait_for(1).await;

    let mut writer = db.session().await;
    writer.run("BEGIN IMMEDIATE").await.unwrap();
    late_gate.open();
    let first = Reply::from_socket(&mut socket).await.ran(201);
    drop(socket);
    tokio::time::timeout(ms(1_500), lab.exit()).await.expect_err("the record is unwritten");
    writer.run("COMMIT").await.unwrap();
    assert!(lab.exit().await.success());
    lab.restart().await;
    request.send().await.replays(&first);
}

#[tokio::test]
async fn drain_waits_for_records_of_every_scope_on_store() {
    let store = Spy::new();
    let idempotency = settings(store.clone()).build().unwrap();
    let app = App::start(settings(store.clone()).record_grace(Duration::ZERO));
    let blocked_writes = store.gate.write().await;
    let first = app.post("/", "k").send().await.ran(201);
    let mut drain = std::pin::pin!(idempotency.drain());
    tokio::time::timeout(ms(100), &mut drain).await.unwrap_err();
    app.post("/", "new").send().await.ran(201);
    drop(blocked_writes);
    drain.await;
    app.post("/", "k").send().await.replays(&first);
}

#[test]
fn system_shutdown_waits_for_records_after_drain_on_worker() {
    let store = Spy::new();
    let idempotency = settings(store.clone()).record_grace(Duration::ZERO).build().unwrap();
    let system = actix_web::rt::System::new();
    let app = App::start(settings(store.clone()).record_grace(Duration::ZERO));
    let first = system.block_on(async {
        // Like an actix worker, this thread belongs to the system and has its own runtime.
        let current = actix_web::rt::System::current();
        let worker = std::thread::spawn(move || {
            actix_web::rt::System::set_current(current);
            actix_web::rt::Runtime::new().unwrap().block_on(idempotency.drain());
        });
        worker.join().unwrap();
        store.fail_changes(true);
        app.post("/", "k").send().await.ran(201)
    });
    let is_shut_down = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while store.failures() < 8 {
                std::thread::sleep(ms(5));
            }
            let was_shut_down = is_shut_down.load(SeqCst);
            store.fail_changes(false);
            assert!(!was_shut_down, "the record was still unwritten");
        });
        drop(system);
        is_shut_down.store(true, SeqCst);
    });
    actix_web::rt::System::new().block_on(app.post("/", "k").send()).replays(&first);
}
