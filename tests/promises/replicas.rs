//! One run and one answer for each key, across processes.

use crate::fixture::*;

on_databases!(new [sqlite, postgres, mysql, citus]:
    forty_duplicates_run_once,
    a_replay_survives_kill,
    an_immediate_retry_elsewhere_is_a_replay,
    an_expired_key_is_free_for_one_of_thirty,
    any_byte_works_or_is_refused,
    a_dump_reveals_nothing,
    a_tampered_row_is_unreadable,
);

async fn forty_duplicates_run_once(db: Database) {
    let labs = Lab::pair(&db).await;
    for key in ["a", "b", "c", "d", "e"] {
        let duplicate =
            async |n: usize| labs[n % 2].post("/lab", key).sleeping(ms(50)).send().await;
        Reply::sole_run(join_all((0..40).map(duplicate)).await);
        assert_eq!(db.runs.of(key), 1);
    }
}

async fn a_replay_survives_kill(db: Database) {
    let mut lab = Lab::start(&db).await;
    let call = lab.post("/lab/charges", "k").and("x-reply", b"Location: /caf\xe9:\t\"1\"");
    let first = call.send().await.ran(201);
    lab.restart().await;
    let replay = call.send().await;
    replay.replays(&first);
    assert_eq!(replay.headers["location"].as_bytes(), b"/caf\xe9:\t\"1\"");
    assert_eq!(db.runs.of("k"), 1);
}

async fn an_immediate_retry_elsewhere_is_a_replay(db: Database) {
    let [one, other] = Lab::pair(&db).await;
    for n in 0..60 {
        let mut call = one.post(["/lab", "/tx"][n % 2], n);
        if n % 3 == 0 {
            call = call.with("x-chunk-ms", 0);
        }
        call.with("x-status", 503).send().await.ran(503);
        let first = call.to(&other).send().await.ran(201);
        call.send().await.replays(&first);
    }
}

async fn an_expired_key_is_free_for_one_of_thirty(db: Database) {
    let (brief, labs) = (Lab::with(&db, &[("LAB_TTL_MS", "200")]).await, Lab::pair(&db).await);
    brief.post("/lab", "k").body("another request").send().await.ran(201);
    db.wait_for_records(&format!("expires_at < {}", db.now()), 1).await;
    let racer = async |n: usize| labs[n % 2].post("/lab", "k").send().await;
    Reply::sole_run(join_all((0..30).map(racer)).await);
    assert_eq!((db.runs.of("k"), db.records("attempt = 1").await), (2, 1));
}

async fn any_byte_works_or_is_refused(db: Database) {
    let lab = Lab::start(&db).await;
    let send = async |call: &Call, target: &[u8]| {
        Reply::from_socket(&mut call.send_head(target, "content-length: 0").await).await
    };
    let call = lab.post("/lab", "k");
    send(&call, b"/lab/query").await.ran(201);
    for byte in 0..=255 {
        let (raw, escaped) = ([b'a', byte, b'z'], format!("%{byte:02X}").into_bytes());
        let cases = [
            (call.without("idempotency-key").and("idempotency-key", raw), b"/lab/key".to_vec()),
            (call.without("x-user").and("x-user", raw), b"/lab/user".to_vec()),
            (call.clone(), [b"/lab/raw/", &raw[..]].concat()),
            (call.clone(), [b"/lab/escaped/", &escaped[..]].concat()),
            (call.clone(), [b"/lab/query?", &raw[..]].concat()),
            (call.with("idempotency-key", byte), [b"/lab/query?q=", &escaped[..]].concat()),
        ];
        let check = async |(call, target): &(Call, Vec<u8>)| match send(call, target).await {
            // actix refuses what is not HTTP before any middleware sees it.
            reply if reply.status == 400 && reply.body.is_empty() => {}
            reply if reply.status == 422 => drop(reply.rejected(422, "key_reused")),
            reply => send(call, target).await.replays(&reply.ran(201)),
        };
        join_all(cases.iter().map(check)).await;
        let neighbour = format!("/lab/query?q=%{:02X}", byte ^ 1);
        send(&cases[5].0, neighbour.as_bytes()).await.rejected(422, "key_reused");
    }
    assert!(db.records("TRUE").await > 1_000);
}

async fn a_dump_reveals_nothing(db: Database) {
    let lab = Lab::start(&db).await;
    let call = lab.post("/lab/visible?secret-query", "secret-key").with("x-user", "secret-user");
    let first = call.body("secret-body").with("x-reply", "Location: /secret-place").send().await;
    let first = first.ran(201).json();
    let dump = match db.kind {
        Kind::Sqlite => ["", "-wal"].map(|end| std::fs::read(db.url.clone() + end).unwrap()).into(),
        Kind::Postgres => db.blobs("SELECT record_send(r) AS value FROM idempotency_records r").await,
        Kind::Mysql => {
            db.blobs("SELECT CONCAT(id, fingerprint, method, path, response) AS value FROM idempotency_records").await
        }
    };
    let holds = |text: &[u8]| memchr::memmem::find(&dump.concat(), text).is_some();
    let [run, hash] = ["run", "sha256"].map(|name| first[name].as_str().unwrap());
    assert!(holds(b"/lab/visible"));
    for secret in [b"secret", run.as_bytes(), hash.as_bytes(), &hex::decode(hash).unwrap()] {
        assert!(!holds(secret), "{}", secret.escape_ascii());
    }
}

async fn a_tampered_row_is_unreadable(db: Database) {
    let lab = Lab::start(&db).await;
    lab.post("/lab/other", "other").send().await.ran(201);
    let anothers = "response = (SELECT response FROM (\
        SELECT DISTINCT response FROM idempotency_records WHERE path = '/lab/other') other)";
    let changes = [
        "status = 200",
        "status = -1",
        "status = NULL",
        "response = NULL",
        "response = substr(response, 2)",
        anothers,
        "fingerprint = id",
        "format = 2",
        "state = 3",
        "state = 16",
        "attempt = -1",
    ];
    for (n, change) in changes.iter().enumerate() {
        let call = lab.post(&format!("/lab/{n}"), n);
        call.send().await.ran(201);
        db.run(&format!("UPDATE idempotency_records SET {change} WHERE path = '/lab/{n}'")).await;
        call.send().await.rejected(500, "record_unreadable");
        assert_eq!(db.runs.of(&n.to_string()), 1, "{change}");
    }
}
