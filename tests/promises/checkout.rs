//! The `checkout` example, killed inside and after each of its steps.

use crate::fixture::*;

on_databases!(new [sqlite, postgres, mysql]: a_retry_finishes_the_order, the_background_loop_finishes_the_order);

const POINTS: [&str; 6] =
    ["in-order", "after-order", "in-charge", "after-charge", "in-receipt", "after-receipt"];

async fn start(db: &Database, crash_at: &str) -> Lab {
    let mut command = example(match db.kind {
        Kind::Sqlite => "checkout",
        Kind::Postgres => "checkout-postgres",
        Kind::Mysql => "checkout-mysql",
    });
    command.arg("serve").env("DATABASE_URL", &db.url).env("LEDGER", db.runs.path());
    command.env("CRASH_AT", crash_at);
    Lab::run(command, "PORT").await
}

/// Returns each request that was cut short. Earlier orders are hidden from each server's background
/// loop, so that it dies in its own.
async fn crash_at_each_point(db: &Database) -> Vec<Call> {
    let mut calls = Vec::new();
    for point in POINTS {
        let mut doomed = start(db, point).await;
        let call = doomed.post("/checkout", point).with("x-account", "acme");
        let call = call.with("content-type", "application/json").body(r#"{"amount":1999}"#);
        // On a busy machine the short lease can run out before the point is reached.
        eventually("it crashes", async || call.try_send().await.is_err()).await;
        assert_eq!(std::os::unix::process::ExitStatusExt::signal(&doomed.exit().await), Some(9));
        db.run("UPDATE orders SET charge = 'held back'").await;
        calls.push(call);
    }
    calls
}

/// The orders, the charges and the receipts.
async fn effects(db: &Database) -> [usize; 3] {
    let lines = |kind: &[u8]| db.runs.tags().iter().filter(|line| line.starts_with(kind)).count();
    [db.count("orders").await as usize, lines(b"charge"), lines(b"receipt")]
}

async fn a_retry_finishes_the_order(db: Database) {
    let (calls, shop) = (crash_at_each_point(&db).await, start(&db, "").await);
    for (point, call) in POINTS.into_iter().zip(calls) {
        let reply = call.to(&shop).until_settled().await;
        match point {
            "in-receipt" => assert_eq!(
                reply.rejected(409, "outcome_unknown").header("idempotency-recorded"),
                None
            ),
            _ => assert!(reply.ran(201).json()["charge"].is_string()),
        }
    }
    assert_eq!((effects(&db).await, db.count("orders WHERE charge LIKE 'ch%'").await), ([6; 3], 5));
}

async fn the_background_loop_finishes_the_order(db: Database) {
    crash_at_each_point(&db).await;
    db.run("UPDATE orders SET charge = NULL").await;
    let _shop = start(&db, "").await;
    eventually("orders are paid", async || db.count("orders WHERE charge IS NOT NULL").await == 4)
        .await;
    assert_eq!(effects(&db).await, [5; 3]);
    let listed = db.command(&["show", "--abandoned"]).output().unwrap().stdout;
    assert_eq!(String::from_utf8(listed).unwrap().matches("receipt (once): started").count(), 1);
}

#[test]
fn the_demonstration_runs_with_one_command() {
    let output = example("checkout").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        text.contains("201 Created") && text.ends_with("Orders: 2. Charges: 2. Receipts: 2.\n"),
        "{output:?}"
    );
}
