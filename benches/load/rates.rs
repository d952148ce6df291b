//! Requests per second, beside a baseline.

use std::time::Duration;

use crate::{
    Postgres,
    app::Running,
    compare::{chart, compare, heading, turn},
    proxy::{Action, Proxy},
    server::Server,
    traffic::{Keys, Traffic},
};

const REPLAYS: Keys = Keys::Repeated(4096);

async fn against_textbook(app: &Running, connections: usize, keys: Keys) -> (String, [f64; 2]) {
    let kind = if matches!(keys, Keys::Fresh) { "first requests" } else { "replays" };
    let label =
        format!("{kind}, {connections} connection{}", if connections == 1 { "" } else { "s" });
    let side = |path| Traffic::new(app.port, path, connections, keys);
    let rates = compare(&label, side("/ours"), side("/book")).await;
    (label, rates)
}

pub(crate) async fn postgres() {
    let database = Postgres::start().await;
    let app = Running::start(database.url(), &[]);
    heading("PostgreSQL", "Textbook");
    let (mut rows, mut sizes) = (Vec::new(), Vec::new());
    for (connections, keys) in
        [(1, Keys::Fresh), (16, Keys::Fresh), (64, Keys::Fresh), (256, Keys::Fresh), (64, REPLAYS)]
    {
        // So that no row of figures depends on those before it.
        database.run("TRUNCATE idempotency_records, textbook").await;
        rows.push(against_textbook(&app, connections, keys).await);
        if matches!(keys, Keys::Fresh) {
            sizes.push(format!("{} at {connections}", database.bytes_per_row().await));
        }
    }
    println!("\nBytes per row, by connections: {}.", sizes.join(", "));
    std::fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/chart.svg"), chart(&rows)).unwrap();
}

pub(crate) fn two_ms_from(server: &Server) -> Proxy {
    let proxy = Proxy::to(server.port);
    proxy.set(|packet| {
        if packet.to_server { Action::Delay(Duration::from_millis(2)) } else { Action::Pass }
    });
    proxy
}

pub(crate) async fn transaction() {
    let database = Postgres::start().await;
    let far = two_ms_from(&database.server).url(database.url());
    heading("One insert, 64 connections, a pool of 16", "Baseline");
    for (place, url) in [("2 ms away", &*far), ("on loopback", database.url())] {
        let app = Running::start(url, &[]);
        for (label, ours, baseline) in [
            ("`claim.transaction` and no middleware", "/ours/insert", "/bare/insert"),
            ("the same without `RunAgain`, and no middleware", "/mark/insert", "/bare/insert"),
            ("`claim.transaction` and textbook exactly once", "/ours/insert", "/book/insert"),
            ("`blocking_transaction` and no middleware", "/ours/thread", "/bare/thread"),
            ("`Recorder` and no middleware", "/owns/insert", "/bare/insert"),
        ] {
            database.run("TRUNCATE idempotency_records, textbook, effects").await;
            let side = |path| Traffic::new(app.port, path, 64, Keys::Fresh);
            compare(&format!("{label}, {place}"), side(ours), side(baseline)).await;
        }
    }
    let app = Running::start(database.url(), &[]);
    heading("`claim.transaction` on loopback, 16 connections", "Textbook exactly once");
    for size in [3_000, 70_000, 1 << 20] {
        let side =
            |name| Traffic::new(app.port, &format!("/{name}/insert/{size}"), 16, Keys::Fresh);
        compare(&format!("answers of {size} bytes"), side("ours"), side("book")).await;
    }
}

pub(crate) async fn steps() {
    let database = Postgres::start().await;
    let app = Running::start(database.url(), &[("NO_TEXTBOOK", "1")]);
    heading("Steps", "No steps");
    let mut costs = Vec::new();
    for (kind, route) in [("outside", "step"), ("transaction", "rows")] {
        for (count, size, connections) in
            [(3, 36, 64), (20, 36, 64), (1_000, 36, 1), (100, 10_000, 1)]
        {
            let label = format!("{count} {kind} steps of {size} bytes, {connections} connections");
            let side = |path: &str| Traffic::new(app.port, path, connections, Keys::Fresh);
            let [rate, without] =
                compare(&label, side(&format!("/{route}/{count}/{size}")), side("/ours")).await;
            costs.push(format!(
                "{:.0} with {label}",
                (1e6 / rate - 1e6 / without) / f64::from(count)
            ));
        }
    }
    println!("\nµs that each step adds: {}.", costs.join("; "));
}

pub(crate) async fn distant() {
    let database = Postgres::start().await;
    let proxy = two_ms_from(&database.server);
    let app = Running::start(&proxy.url(database.url()), &[]);
    heading("PostgreSQL 2 ms away", "Textbook");
    let few = Keys::Repeated(256);
    for (connections, keys) in
        [(1, Keys::Fresh), (8, Keys::Fresh), (64, Keys::Fresh), (1, few), (8, few)]
    {
        against_textbook(&app, connections, keys).await;
    }
}

pub(crate) async fn sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let app = Running::start(folder.path().join("bench.db").to_str().unwrap(), &[]);
    heading("SQLite", "Textbook");
    against_textbook(&app, 1, Keys::Fresh).await;
    against_textbook(&app, 64, Keys::Fresh).await;
}

pub(crate) async fn mysql() {
    let server = Server::start("mysql");
    let app = Running::start(&server.url, &[]);
    heading("MySQL or MariaDB", "Textbook");
    for (connections, keys) in [(1, Keys::Fresh), (64, Keys::Fresh), (64, REPLAYS)] {
        against_textbook(&app, connections, keys).await;
    }

    let far = Running::start(&two_ms_from(&server).url(&server.url), &[]);
    heading("MySQL or MariaDB 2 ms away", "Textbook");
    for connections in [1, 64] {
        against_textbook(&far, connections, Keys::Fresh).await;
    }

    // Both start on empty tables.
    let (server, database) = (Server::start("mysql"), Postgres::start().await);
    let [app, on_postgres] =
        [&*server.url, database.url()].map(|url| Running::start(url, &[("NO_TEXTBOOK", "1")]));
    heading("MySQL or MariaDB", "Ours on PostgreSQL");
    let side = |app: &Running| Traffic::new(app.port, "/ours", 64, Keys::Fresh);
    compare("first requests, 64 connections", side(&app), side(&on_postgres)).await;
}

pub(crate) async fn overhead() {
    let folder = tempfile::tempdir().unwrap();
    let app = Running::start(folder.path().join("bench.db").to_str().unwrap(), &[]);
    heading("64 connections", "Unwrapped");
    let side = |path, keys| Traffic::new(app.port, path, 64, keys);
    compare("no key", side("/ours", Keys::None), side("/bare", Keys::None)).await;
    compare(
        "first requests on `MemoryStore`",
        side("/heap", Keys::Fresh),
        side("/bare", Keys::Fresh),
    )
    .await;
}

pub(crate) async fn sizes() {
    let database = Postgres::start().await;
    let app = Running::start(database.url(), &[]);
    heading("PostgreSQL, 16 connections", "Textbook");
    let cases = [0, 3_000, 70_000, 1 << 20].map(|size| ("first requests", size, Keys::Fresh));
    let replays = [
        ("replays", 70_000, Keys::Repeated(64)),
        ("replays", 1 << 20, Keys::Repeated(64)),
        ("one hot key", 300, Keys::Repeated(1)),
    ];
    for (index, (kind, size, keys)) in cases.into_iter().chain(replays).enumerate() {
        // The textbook store's keys span paths.
        let keys = if let Keys::Repeated(count @ 2..) = keys {
            Keys::Repeated(count + index as u64)
        } else {
            keys
        };
        let side = |name| Traffic::new(app.port, &format!("/{name}/{size}/0"), 16, keys);
        compare(&format!("{kind}, answers of {size} bytes"), side("ours"), side("book")).await;
    }
}

pub(crate) async fn uploads() {
    let database = Postgres::start().await;
    let app = Running::start(database.url(), &[]);
    println!(
        "\n| Request body, one connection | KiB | Wrapped ms | Unwrapped ms | Added ns per byte |\n|---|--:|--:|--:|--:|"
    );
    let object = r#"{"sku":"A-1042","price":19.99,"tags":["a","b"],"note":"two\nlines"},"#;
    let part = "--cut\r\ncontent-disposition: form-data; name=\"f\"\r\n\r\n";
    for (kind, route, content_type, [open, filler, close]) in [
        ("raw", "ours", "application/octet-stream", ["", "x", ""]),
        (
            "multipart",
            "ours",
            "multipart/form-data; boundary=cut",
            [part, "x\r\n-", "\r\n--cut--\r\n"],
        ),
        ("`Fingerprint::json()`", "json", "application/json", ["[", object, "0]"]),
    ] {
        for kib in [100, 3_000, 65_000] {
            let body = bytes::Bytes::from(
                [open, &filler.repeat(kib * 1024 / filler.len()), close].concat(),
            );
            let mut medians = Vec::new();
            for name in [route, "bare"] {
                let traffic = Traffic::new(app.port, &format!("/{name}/300/0"), 1, Keys::Fresh);
                medians.push(
                    Traffic { content_type, body: body.clone(), ..traffic }
                        .run(turn())
                        .await
                        .p50_ms,
                );
            }
            let added = (medians[0] - medians[1]) * 1e6 / body.len() as f64;
            println!("| {kind} | {kib} | {:.2} | {:.2} | {added:.1} |", medians[0], medians[1]);
        }
    }
}
