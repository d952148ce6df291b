//! One caller cannot use up what all share.

use tokio::io::AsyncWriteExt;

use crate::fixture::*;

on_databases!(new [sqlite, postgres, mysql]: replays_of_large_answers_stay_within_their_budget);
on_databases!(new [sqlite]: unfinished_uploads_stay_within_their_limit_and_leave_room);

#[tokio::test]
async fn slow_requests_leave_room_for_others_and_for_replays() {
    let anyone = Principal::trusted_header("x-user").or_anonymous();
    for (principal, user, admitted) in
        [(anyone.clone(), "ann", 4), (anyone, "", 4), (Principal::single_tenant(), "ann", 8)]
    {
        let app = App::start(Idempotency::builder(MemoryStore::new(), principal).max_running(8));
        let call = |key: usize| app.post("/", key).with("x-user", user).with("x-tag", "run");
        let first = call(100).send().await.ran(201);
        let _running: Vec<_> =
            (0..admitted).map(|key| call(key).sleeping(PATIENCE).spawn()).collect();
        app.runs.wait_for("run", admitted + 1).await;
        call(101).send().await.rejected(503, "overloaded");
        call(100).send().await.replays(&first);
        let other = call(102).with("x-user", "bob").send().await;
        assert_eq!(other.status, if admitted == 8 { 503 } else { 201 });
    }
}

async fn unfinished_uploads_stay_within_their_limit_and_leave_room(db: Database) {
    let lab = Lab::start(&db).await;
    let (before, most, mut sockets) = (lab.peak_mib(), vec![0; (1 << 20) - 1], Vec::new());
    let upload = async |n| {
        let mut socket = lab.post("/lab", n).send_head(b"/lab", "content-length: 1048576").await;
        // The server closes one that it has refused.
        let _ = socket.write_all(&most).await;
        socket
    };
    for n in 0..530 {
        sockets.push(upload(n).await);
    }
    eventually("the caller is refused", async || {
        lab.post("/lab", "small").send().await.status == 503
    })
    .await;
    lab.post("/lab", "k").with("x-user", "bob").body(vec![0; 3 << 20]).send().await.ran(201);
    assert!(lab.peak_mib() - before < 512.0, "{before} MiB grew to {}", lab.peak_mib());
}

async fn replays_of_large_answers_stay_within_their_budget(db: Database) {
    let writer = Lab::start(&db).await;
    for key in 0..100 {
        writer.post("/lab", key).with("x-size", 1 << 20).send().await.ran(201);
    }
    let lab = Lab::start(&db).await;
    let before = lab.peak_mib();
    let retry = async |n: usize| {
        let call = lab.post("/lab", n % 100);
        assert_eq!(call.until_settled().await.replayed(201).body.len(), 1 << 20);
    };
    let other = async { lab.post("/lab", "other").send().await.ran(201) };
    tokio::join!(join_all((0..400).map(retry)), other);
    // 64 MiB of answers, each with a copy while it is unsealed, and the connections' buffers.
    assert!(lab.peak_mib() - before < 200.0, "{before} MiB grew to {}", lab.peak_mib());
}
