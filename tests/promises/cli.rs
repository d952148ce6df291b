//! The operator's commands.

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use serde_json::{Value, json};

use crate::{fixture::*, server::free_port};

on_databases!(new [sqlite, postgres, mysql]:
    migrate_checks_applies_and_exports,
    status_and_show_tell_what_happened,
    release_and_resolve_end_an_unknown_outcome,
    release_spares_an_answer_unless_forced,
);
on_databases!(new [sqlite, postgres, mysql, citus]: each_of_many_ids_gets_its_own_result);
on_databases!(new [sqlite]:
    an_owner_whose_lease_has_lapsed_gets_a_last_call,
    show_tells_principals_apart,
    stored_text_cannot_drive_the_terminal,
    mistakes_are_named_and_create_nothing,
    no_message_holds_a_password,
);

/// Asserts the exit status, and returns stdout on success and stderr on failure.
#[track_caller]
fn run(db: &Database, arguments: &[&str], status: i32) -> String {
    let output = db.command(arguments).current_dir(&db.folder).output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{arguments:?}: {output:?}");
    String::from_utf8(if status == 0 { output.stdout } else { output.stderr }).unwrap()
}

#[track_caller]
fn as_json(db: &Database, arguments: &[&str]) -> Value {
    run(db, &[arguments, &["--json"]].concat(), 0).parse().unwrap()
}

fn id_of(db: &Database, key: &str) -> String {
    as_json(db, &["show", key])[0]["id"].as_str().unwrap().into()
}

async fn migrate_checks_applies_and_exports(db: Database) {
    db.run("CREATE TABLE theirs (n INTEGER)").await;
    assert!(run(&db, &["migrate", "--check"], 1).contains("000001_idempotency_records"));
    for command in [&["sweep"][..], &["status"], &["show", "k"], &["release", &"0".repeat(64)]] {
        assert!(run(&db, command, 1).contains("run `idempotency migrate`"));
    }
    assert_eq!(as_json(&db, &["migrate"]), json!({ "applied": 2 }));
    assert_eq!(run(&db, &["migrate"], 0), "applied 0 migrations\n");
    assert_eq!(as_json(&db, &["migrate", "--check"]), json!({ "pending": [] }));

    let exported = as_json(&db, &["migrate", "--export", "migrations"]);
    let folder = |n: usize| db.folder.path().join(exported["exported"][n].as_str().unwrap());
    let scripts = [
        (0, "up.sql", 0),
        (1, "up.sql", 0),
        (1, "down.sql", 1),
        (0, "down.sql", 1),
        (0, "up.sql", 1),
        (1, "up.sql", 0),
    ];
    for (n, file, status) in scripts {
        db.run(&std::fs::read_to_string(folder(n).join(file)).unwrap()).await;
        run(&db, &["migrate", "--check"], status);
    }
}

async fn status_and_show_tell_what_happened(db: Database) {
    let (lab, brief) = (Lab::start(&db).await, Lab::with(&db, &[("LAB_TTL_MS", "1")]).await);
    let first = lab.post("/lab/charges", "done").send().await;
    lab.post("/lab/charges", "done").with("x-user", "bob").send().await;
    lab.post("/strict", "lost").with("x-panic", 1).send().await;
    brief.post("/lab", "old").send().await;
    let _running = lab.post("/lab", "slow").sleeping(PATIENCE).spawn();
    db.runs.wait_for("slow", 1).await;

    let status = as_json(&db, &["status"]);
    assert_eq!(
        ["recorded", "running", "abandoned", "expired"].map(|state| &status[state]),
        [2, 1, 1, 1]
    );
    assert!(
        status["table_bytes"].as_u64() > Some(0) && status["sweep_lag_seconds"].as_u64() < Some(60)
    );
    for (key, state) in
        [("done", "recorded"), ("slow", "running"), ("lost", "abandoned"), ("old", "expired")]
    {
        assert_eq!(as_json(&db, &["show", key])[0]["state"], state);
    }
    assert!(run(&db, &["show", "done", "--body"], 1).contains("--principal"));
    let anns = as_json(&db, &["show", "done", "--body", "--principal", "ann"]);
    assert_eq!(
        (anns[0]["body"].as_str().unwrap(), &anns[1]),
        (str::from_utf8(&first.body).unwrap(), &Value::Null)
    );
    let shown = as_json(&db, &["show", "done", "--body", "--all"]);
    assert_eq!((&shown[1]["path"], &shown[1]["status"]), (&json!("/lab/charges"), &json!(201)));
    assert_eq!(shown[0]["body"].as_str().unwrap(), first.body);
    assert!(!run(&db, &["show", "done"], 0).contains("sha256"));
    assert_eq!(
        as_json(&db, &["show", "--abandoned"]),
        as_json(&db, &["show", &id_of(&db, "lost")])
    );
    assert!(run(&db, &["show", "unused"], 1).contains("no record"));
    for command in [&["release"][..], &["resolve", "--status", "201"]] {
        assert!(run(&db, &[command, &[&id_of(&db, "slow")]].concat(), 1).contains("claim is live"));
    }
}

async fn release_and_resolve_end_an_unknown_outcome(db: Database) {
    let mut lab = Lab::start(&db).await;
    let keys = ["freed", "bare", "whole"];
    let _lost =
        keys.map(|key| lab.post("/strict", key).with("x-tag", "k").sleeping(PATIENCE).spawn());
    db.runs.wait_for("k", 3).await;
    lab.restart().await;
    eventually("leases lapse", async || as_json(&db, &["status"])["abandoned"] == 3).await;
    let [freed, bare, whole] = keys.map(|key| id_of(&db, key));

    assert_eq!(as_json(&db, &["release", &freed]), json!({ "released": freed }));
    lab.post("/strict", "freed").send().await.ran(201);

    run(&db, &["resolve", &bare, "--status", "202"], 0);
    lab.post("/strict", "bare").send().await.replays_without_body(202);
    assert!(run(&db, &["resolve", &bare, "--status", "200"], 1).contains("already has an answer"));

    std::fs::write(db.folder.path().join("answer"), "{\"id\":7}").unwrap();
    let resolve = |key| ["resolve", &whole, "--status", "201", "--body", "answer", "--key", key];
    assert!(run(&db, &resolve("wrong"), 1).contains("not the key"));
    assert_eq!(as_json(&db, &resolve("whole"))["status"], 201);
    assert_eq!(lab.post("/strict", "whole").send().await.replayed(201).json(), json!({ "id": 7 }));
    lab.post("/strict", "whole").body("other").send().await.rejected(422, "key_reused");
}

async fn an_owner_whose_lease_has_lapsed_gets_a_last_call(db: Database) {
    let lab = Lab::with(&db, &[("LAB_LEASE_MS", "6000")]).await;
    let _running = lab.post("/lab", "k").sleeping(PATIENCE).spawn();
    db.runs.wait_for("k", 1).await;
    lab.signal(SIGSTOP);
    eventually("its lease lapses", async || as_json(&db, &["status"])["abandoned"] == 1).await;
    let mut release = db.command(&["release", &id_of(&db, "k")]);
    let mut release = release.stderr(std::process::Stdio::null()).spawn().unwrap();
    eventually("the last call", async || db.count("idempotency_leases WHERE last_call").await == 1)
        .await;
    lab.signal(SIGCONT);
    assert_eq!((release.wait().unwrap().code(), db.records("TRUE").await), (Some(1), 1));
}

async fn each_of_many_ids_gets_its_own_result(db: Database) {
    use actix_web_idempotency::operator::{Failure, Operator};
    let (mut dead, live) =
        (Lab::start(&db).await, Lab::with(&db, &[("LAB_LEASE_MS", "600000")]).await);
    let gate = Gate::new();
    for n in 0..50 {
        dead.post("/lab/lapsed", n).held_by(&gate).spawn();
        live.post("/lab/live", n).held_by(&gate).spawn();
        live.post("/lab/answered", n).send().await.ran(201);
        live.post("/strict/unknown", n).with("x-panic", 1).send().await;
    }
    gate.wait_for(100).await;
    dead.kill();
    let operator = Operator::new(db.store().await);
    eventually("leases lapse", async || operator.status().await.unwrap().abandoned == 100).await;

    let ids = db.blobs("SELECT id AS value FROM idempotency_records ORDER BY id").await;
    let ids = ids.iter().map(hex::encode).chain(["0".repeat(64)]);
    let ids: Vec<_> = ids.map(|id| id.parse().unwrap()).collect();
    let results = operator.release(&ids.repeat(2), false).await.unwrap();
    assert_eq!(results.iter().map(|(id, _)| *id).collect::<Vec<_>>(), ids);
    for (id, result) in results {
        let path = operator.find(id).await.unwrap().map(|entry| entry.path);
        match (result, path.as_deref()) {
            (Ok(()) | Err(Failure::NotFound), None)
            | (Err(Failure::Live), Some("/lab/live"))
            | (Err(Failure::Answered), Some("/lab/answered")) => {}
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(db.records("TRUE").await, 100);
}

async fn stored_text_cannot_drive_the_terminal(db: Database) {
    const HOSTILE: &str = "\u{1b}[2J\u{9b}\u{202e}\r\u{7f}";
    let app = App::serving(settings(db.store().await), || web::to(async || HOSTILE));
    app.post("/", "k").send().await;
    db.run(&format!("UPDATE idempotency_records SET path = '{HOSTILE}'")).await;
    for form in [&["show", "k", "--body"][..], &["show", "k", "--body", "--json"]] {
        let shown = run(&db, form, 0);
        assert_eq!(shown.matches("[2J").count(), 2);
        assert!(!shown.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r', '\u{7f}']), "{shown:?}");
    }
    assert_eq!(as_json(&db, &["show", "k", "--body"])[0]["body"], HOSTILE);
}

async fn mistakes_are_named_and_create_nothing(db: Database) {
    let id = "0".repeat(64);
    for command in
        [&["sweep"][..], &["status"], &["show", "k"], &["migrate", "--check"], &["release", &id]]
    {
        assert!(run(&db, command, 1).contains("there is no SQLite file at"));
    }
    for (url, cause) in [
        (&*format!("postgres://u@127.0.0.1:{}/d", free_port()), "refused"),
        ("redis://127.0.0.1", "must start with"),
        ("u:p@127.0.0.1/d", "looks like a server"),
        ("postgres://127.0.0.1:port/d", "port is not a number"),
        ("postgres://127.0.0.1/d?sslmode=on", "sslmode must be"),
        (":memory:", "keeps nothing"),
        ("missing/folder.db", "folder must exist"),
    ] {
        let message = run(&db, &["migrate", "--database-url", url], 1);
        assert!(message.contains(cause), "{message}");
    }
    for misuse in [
        &[][..],
        &["show"],
        &["release", "7"],
        &["sweep", "--batch-size", "0"],
        &["status", "--database-url", ""],
    ] {
        run(&db, misuse, 2);
    }
    assert_eq!(std::fs::read_dir(&db.folder).unwrap().count(), 0);
}

async fn no_message_holds_a_password(db: Database) {
    let server = format!("127.0.0.1:{}/d", free_port());
    for login in [
        "postgres://u:hunter2",
        "mysql://u:hunter2",
        "postgres://u:hunter2/x",
        "postgres://u:hunter2?x",
        "mysql://u:x#hunter2",
        "postgres//u:hunter2",
        "//u:hunter2",
        "pg://u:hunter2",
    ] {
        let url = format!("{login}@{server}");
        for (arguments, status) in [
            (&["status", "--database-url", &url][..], 1),
            (&["status", &url], 2),
            (&[&url], 2),
            (&["release", &url], 2),
        ] {
            let message = run(&db, arguments, status);
            assert!(!message.contains("hunter2"), "{message}");
        }
    }
}

async fn release_spares_an_answer_unless_forced(db: Database) {
    let lab = Lab::with(&db, &[("LAB_LEASE_MS", "6000")]).await;
    let gate = Gate::new();
    let late = lab.post("/lab", "late").held_by(&gate).spawn();
    db.runs.wait_for("late", 1).await;
    lab.signal(SIGSTOP);
    eventually("its lease lapses", async || as_json(&db, &["status"])["abandoned"] == 1).await;
    let id = id_of(&db, "late");
    let mut release = db.command(&["release", &id]);
    let mut release = release.stderr(std::process::Stdio::null()).spawn().unwrap();
    eventually("it waits", async || db.count("idempotency_leases WHERE last_call").await == 1)
        .await;
    gate.open();
    lab.signal(SIGCONT);
    let first = late.await.unwrap().unwrap();
    assert_eq!(release.wait().unwrap().code(), Some(1));
    lab.post("/lab", "late").send().await.replays(&first);

    // One refusal does not hold back the others.
    lab.post("/strict", "lost").with("x-panic", 1).send().await;
    assert!(run(&db, &["release", &id, &id_of(&db, "lost")], 1).contains("--force"));
    assert_eq!(db.records("TRUE").await, 1);
    run(&db, &["release", "--force", &id], 0);
    assert_eq!(db.records("TRUE").await, 0);
}

async fn show_tells_principals_apart(db: Database) {
    use actix_web_idempotency::{Job, KeyScope, Manager};
    let (store, user) = (db.store().await, uuid::Uuid::from_u128(7));
    for scope in [KeyScope::Route, KeyScope::Principal] {
        let settings = Idempotency::builder(store.clone(), Principal::from_fn(move |_| (42, user)));
        App::start(settings.namespace("shop").key_scope(scope))
            .post("/caf%C3%A9", "k")
            .send()
            .await;
    }
    let manager = Manager::builder(store).namespace("jobs").build().unwrap();
    for job in [Job::new("k").principal((42, user)), Job::new("k").principal(43)] {
        manager.run(job, async |_| ()).await.unwrap();
    }
    let theirs =
        ["show", "k", "--namespace", "shop", "--principal", "42", "--principal", &user.to_string()];
    assert_eq!(as_json(&db, &theirs).as_array().unwrap().len(), 3);
    assert!(run(&db, &["show", "k", "--principal", "42"], 1).contains("no record"));
}
