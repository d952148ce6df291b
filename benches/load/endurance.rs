//! Large tables, sweeps, overload and long runs.

use std::{
    process::{Command, Stdio},
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::{
    BYTES, Postgres, ROWS,
    app::Running,
    compare::turn,
    proxy::{Action, Proxy},
    rates::two_ms_from,
    server::memory_mib,
    traffic::{Keys, Traffic},
};

const BINARY: &str = env!("CARGO_BIN_EXE_idempotency");

fn live(app: &Running) -> Traffic {
    Traffic::new(app.port, "/ours", 64, Keys::Fresh)
}

/// Ten million rows, grown from none with no restart.
pub(crate) async fn growth() {
    let database = Postgres::start().await;
    let app = Running::start(database.url(), &[("NO_TEXTBOOK", "1")]);
    // The planner now believes the table to be empty.
    database.run("VACUUM ANALYZE idempotency_records").await;
    let scans =
        "SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 'idempotency_records'";
    println!(
        "\n| Rows | First requests /s | p99 ms | Bytes per row | Rows read by sequential scans |\n|--:|--:|--:|--:|--:|"
    );
    let mut rows = 0;
    for goal in [100_000].into_iter().chain((1..=10).map(|millions| millions * 1_000_000)) {
        let sample = live(&app).run_while(|sent| rows + sent < goal).await;
        rows += sample.created as u64;
        assert_eq!(rows, goal);
        let per_row = database.number(BYTES).await as u64 / rows;
        println!(
            "| up to {rows} | {:.0} | {:.1} | {per_row} | {} |",
            sample.rate,
            sample.p99_ms,
            database.number(scans).await
        );
    }
    println!("\n| Command, on ten million rows | Seconds |\n|---|--:|");
    let id = "0".repeat(64);
    for command in [
        &["migrate", "--check"][..],
        &["release", &id],
        &["sweep"],
        &["status"],
        &["show", "a-key"],
        &["show", "--abandoned"],
    ] {
        let started = Instant::now();
        let output =
            Command::new(BINARY).args(command).env("DATABASE_URL", database.url()).output();
        let message = String::from_utf8(output.unwrap().stderr).unwrap();
        let has_failed = message.contains("error") && !message.contains("no record");
        assert!(!has_failed, "{command:?}: {message}");
        println!(
            "| `{}` | {:.2} |",
            command.join(" ").replace(&id, "ID"),
            started.elapsed().as_secs_f64()
        );
    }
}

/// A million expired rows, swept and plainly deleted.
pub(crate) async fn sweep() {
    let database = Postgres::start().await;
    let app = Running::start(database.url(), &[("NO_TEXTBOOK", "1")]);
    let fill = async || {
        database.run("TRUNCATE idempotency_records").await;
        database.run("INSERT INTO idempotency_records
             SELECT n, n, at, at, at, at, 1, 1, 8, 201, sha256(int8send(n)), sha256(''), 'POST', '/ours', repeat('x', 360)::bytea
             FROM generate_series(1::bigint, 1000000) n, LATERAL (SELECT now() - interval '1 day' + n * interval '1 ms' AS at) t").await;
        database.run("VACUUM ANALYZE idempotency_records").await;
        database.run("CHECKPOINT").await;
    };
    let start_sweep = || {
        let mut sweep = Command::new(BINARY);
        sweep
            .arg("sweep")
            .env("DATABASE_URL", database.url())
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };

    fill().await;
    let started = Instant::now();
    database.run("DELETE FROM idempotency_records WHERE expires_at <= now()").await;
    let plain = started.elapsed().as_secs_f64();

    fill().await;
    let (started, mut sweep, mut peak) = (Instant::now(), start_sweep(), 0.0);
    while sweep.try_wait().unwrap().is_none() {
        peak = memory_mib(sweep.id(), "VmHWM").unwrap_or(peak);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let swept = started.elapsed().as_secs_f64();
    assert_eq!(database.number(ROWS).await, 0);

    fill().await;
    live(&app).run(turn()).await;
    let before = live(&app).run(turn()).await;
    let sweep = Mutex::new(start_sweep());
    let over = std::cell::Cell::new(false);
    let during = live(&app)
        .run_while(|sent| {
            over.set(
                over.get()
                    || sent % 256 == 0 && sweep.lock().unwrap().try_wait().unwrap().is_some(),
            );
            !over.get()
        })
        .await;
    println!(
        "\nSweep of a million rows: {swept:.2} s in {peak:.0} MiB; one plain DELETE: {plain:.2} s; ratio {:.2}. \
         Live p99 at 64 connections: {:.1} ms before, {:.1} ms meanwhile; ratio {:.2}.",
        swept / plain,
        before.p99_ms,
        during.p99_ms,
        during.p99_ms / before.p99_ms,
    );
}

/// The binary on the records that a provider's outage leaves, with the database 2 ms away.
pub(crate) async fn settle() {
    const RECORDS: u64 = 3_000;
    let database = Postgres::start().await;
    let app = Running::start(database.url(), &[("NO_TEXTBOOK", "1")]);
    Traffic::new(app.port, "/fail", 64, Keys::Fresh).run_while(|sent| sent < RECORDS).await;
    let far = two_ms_from(&database.server).url(database.url());
    let ids = "SELECT encode(id, 'hex') FROM idempotency_records";
    let ids = database.client.query(ids, &[]).await.unwrap();
    let ids: Vec<&str> = ids.iter().map(|row| row.get(0)).collect();
    println!("\n| Command, on {RECORDS} interrupted steps | Seconds |\n|---|--:|");
    for (command, ids) in
        [("settle --step mail --not-done --since 2020-01-01T00:00:00Z", &[][..]), ("release", &ids)]
    {
        let (started, mut binary) = (Instant::now(), Command::new(BINARY));
        let output = binary.args(command.split(' ')).args(ids).env("DATABASE_URL", &far).output();
        assert!(output.unwrap().status.success(), "{command}");
        println!("| `{command}` | {:.2} |", started.elapsed().as_secs_f64());
    }
    assert_eq!(database.number(ROWS).await, 0);
}

/// A throttled database and a stalled one, with slow handlers running throughout.
pub(crate) async fn overload() {
    const VACUUMS: &str = "SELECT count(*) FROM pg_stat_user_tables
        WHERE GREATEST(last_autovacuum, last_autoanalyze) > now() - interval '1 s'
            OR EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'autovacuum worker')";
    let database = Postgres::start().await;
    let proxy = Proxy::to(database.server.port);
    let app = Running::start(&proxy.url(database.url()), &[("NO_TEXTBOOK", "1")]);
    let rate = async || format!("{:.0}", live(&app).run(Duration::from_secs(1)).await.rate);
    rate().await;
    println!(
        "\n| Database, 6,000 connections | Served /s | 503s /s | MiB (and unanswered claims) at each sixth | Slow handlers kept | /s before | /s in each second from the 2nd after (* with autovacuum) |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    for (name, bytes_per_second, seconds) in [("throttled", 100_000.0, 120), ("stalled", 0.0, 60)] {
        let (before, length) = (rate().await, Duration::from_secs(seconds));
        let slow = Traffic::new(
            app.port,
            &format!("/ours/300/{}000", seconds + 10),
            100,
            Keys::Repeated(100 + bytes_per_second as u64),
        );
        let trouble = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let (started, wire) = (Instant::now(), Mutex::new(Instant::now()));
            let end = started + length;
            proxy.set(move |packet| {
                if !packet.to_server || Instant::now() > end {
                    return Action::Pass;
                }
                let mut free_at = wire.lock().unwrap();
                let takes =
                    Duration::try_from_secs_f64(packet.bytes.len() as f64 / bytes_per_second);
                *free_at = takes.map_or(end, |takes| Instant::now().max(*free_at) + takes).min(end);
                Action::Delay(free_at.saturating_duration_since(Instant::now()))
            });
            let flood = Traffic { connections: 6_000, ..live(&app) };
            let watch = async {
                let mut memory = Vec::new();
                for sixth in 1..=6 {
                    tokio::time::sleep_until((started + length * sixth / 6).into()).await;
                    let unanswered = database.number(&format!("{ROWS} WHERE state = 1")).await;
                    memory.push(format!("{:.0} ({unanswered})", app.memory_mib()));
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
                let mut rates = Vec::new();
                for _ in 0..6 {
                    let rate = rate().await;
                    rates.push(rate + if database.number(VACUUMS).await > 0 { "*" } else { "" });
                }
                (memory.join(", "), rates.join(", "))
            };
            tokio::join!(flood.run_while(|_| Instant::now() < end), watch)
        };
        let (_, (flood, (memory, after))) =
            tokio::join!(slow.run_while(|sent| sent < 100), trouble);
        let kept = slow.run_while(|sent| sent < 100).await.replayed;
        println!(
            "| {name} for {seconds} s | {:.0} | {} | {memory} | {kept} of 100 | {before} | {after} |",
            flood.rate,
            flood.unavailable as u64 / seconds,
        );
    }
}

/// Ten thousand handlers that each outlast several leases.
pub(crate) async fn slow() {
    let database = Postgres::start().await;
    let app = Running::start(database.url(), &[("NO_TEXTBOOK", "1"), ("LEASE_MS", "3000")]);
    let lapsed = "SELECT count(*) FROM idempotency_records r LEFT JOIN idempotency_leases l USING (id, token)
                  WHERE r.state = 1 AND GREATEST(r.lease_until, l.lease_until) < now()";
    let watch = async {
        let mut most = (0, 0.0_f64);
        for _ in 0..14 {
            tokio::time::sleep(Duration::from_secs(1)).await;
            most = (most.0.max(database.number(lapsed).await), most.1.max(app.memory_mib()));
        }
        most
    };
    let traffic = Traffic::new(app.port, "/ours/300/12000", 10_000, Keys::Fresh);
    let (sample, (lapsed, memory)) = tokio::join!(traffic.run_while(|sent| sent < 10_000), watch);
    println!(
        "\n10,000 handlers of 12 s on a 3 s lease: {} answered, p99 {:.1} s, at most {lapsed} leases lapsed, {memory:.0} MiB.",
        sample.created,
        sample.p99_ms / 1e3,
    );
}

/// Ten minutes of traffic with a TTL of 10 s and the sweep on.
pub(crate) async fn soak() {
    let database = Postgres::start().await;
    let app = Running::start(
        database.url(),
        &[("NO_TEXTBOOK", "1"), ("TTL_MS", "10000"), ("SWEEP_MS", "2000")],
    );
    println!(
        "\n| Minute | First requests /s | Rows | Table MiB | Process MiB |\n|--:|--:|--:|--:|--:|"
    );
    for minute in 1..=10 {
        let rate = live(&app).run(Duration::from_secs(60)).await.rate;
        let (rows, table) = (database.number(ROWS).await, database.number(BYTES).await >> 20);
        println!("| {minute} | {rate:.0} | {rows} | {table} | {:.0} |", app.memory_mib());
    }
}
