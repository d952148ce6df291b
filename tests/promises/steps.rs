//! A handler with several steps resumes where it stopped.

use std::{cell::Cell, future::pending};

use actix_web_idempotency::{Attempt, Error, Job, Manager, Sweep};
use diesel::{Connection, connection::SimpleConnection};
use futures_util::FutureExt;
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use serde_json::{Value, json};

use crate::fixture::*;

on_databases!(new [sqlite, postgres, mysql, citus]:
    a_kill_inside_or_after_each_step_repeats_no_effect,
    a_failed_step_is_resumed_at_once_by_the_same_request,
    a_woken_owner_starts_no_step_and_saves_none,
    changed_steps_are_refused_and_the_record_is_kept,
    values_are_sealed_and_bound_to_their_step_and_record,
    an_operator_settles_a_step_and_the_retry_goes_on,
    steps_are_kept_while_open_and_end_with_their_record,
);

const CHECKOUT: &str = "order:tx,charge:key,mail:once";
on_databases!(new [postgres]: the_lab_and_the_binary_keep_to_their_schema);

fn checkout(lab: &Lab, key: &str) -> Call {
    lab.post("/steps", key).with("x-steps", CHECKOUT)
}

/// The orders, the different keys that the provider saw, and the mails.
async fn effects(db: &Database, key: &str) -> (i64, usize, usize) {
    let mut keys = db.runs.tags();
    keys.retain(|line| {
        line.starts_with(format!("{key}/charge/").as_bytes()) && !line.ends_with(b"/saved")
    });
    keys.dedup();
    (db.effects(&format!("{key}/order")).await, keys.len(), db.runs.of(&format!("{key}/mail")))
}

#[track_caller]
fn command(db: &Database, arguments: &[&str]) -> Result<Value, String> {
    let output = db.command(arguments).arg("--json").output().unwrap();
    match output.status.success() {
        true => Ok(serde_json::from_slice(&output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

async fn a_kill_inside_or_after_each_step_repeats_no_effect(db: Database) {
    let (mut lab, mut calls) = (Lab::start(&db).await, Vec::new());
    // Last comes the open transaction, which on SQLite holds up all others.
    for step in ["mail", "charge", "order"] {
        for (header, line) in [("x-stall-after", "/saved"), ("x-stall", "")] {
            let key = format!("{header}-{step}");
            drop(checkout(&lab, &key).with(header, step).spawn());
            db.runs.wait_for(&format!("{key}/{step}{line}"), 1).await;
            calls.push((checkout(&lab, &key), key));
        }
    }
    lab.restart().await;
    for (call, key) in calls {
        let reply = call.until_settled().await;
        if key == "x-stall-mail" {
            let problem = reply.rejected(409, "outcome_unknown").json();
            assert!(problem["detail"].as_str().unwrap().contains("\"mail\""), "{problem}");
        } else {
            call.send().await.replays(&reply.ran(201));
        }
        assert_eq!(effects(&db, &key).await, (1, 1, 1), "{key}");
        assert_eq!(db.runs.of(&format!("{key}/charge")), 1 + usize::from(key == "x-stall-charge"));
    }
}

async fn a_failed_step_is_resumed_at_once_by_the_same_request(db: Database) {
    let lab = Lab::start(&db).await;
    let call = checkout(&lab, "k");
    for (failing, status) in [
        (call.with("x-fail", "order"), 502),
        (call.with("x-fail", "charge"), 502),
        (call.with("x-status", 429), 429),
        (call.with("x-decide", "release"), 201),
    ] {
        failing.send().await.ran(status);
        call.body("other").send().await.rejected(422, "key_reused");
    }
    let (released, last) =
        (call.with("x-decide", "release").send().await, call.send().await.ran(201));
    assert_eq!((released.json(), effects(&db, "k").await), (last.json(), (1, 1, 1)));

    let unkeyed = checkout(&lab, "none").without("idempotency-key");
    for _ in 0..2 {
        unkeyed.send().await.ran(201);
    }
    assert_eq!(effects(&db, "none").await, (2, 2, 2));
}

async fn a_woken_owner_starts_no_step_and_saves_none(db: Database) {
    // No renewal falls due after it wakes, so only each step's own write can stop it.
    let (owner, rival) =
        (Lab::with(&db, &[("LAB_LEASE_MS", "600000")]).await, Lab::with_reruns(&db).await);
    let kinds = ["tx", "key", "once", "read"];
    let call = |kind| owner.post("/steps", kind).with("x-steps", format!("first:{kind},mail:once"));
    let gate = Gate::new();
    let frozen = kinds.map(|kind| call(kind).held_by(&gate).spawn());
    gate.wait_for(4).await;
    owner.signal(SIGSTOP);
    db.run(&format!("UPDATE idempotency_records SET lease_until = {}", db.now())).await;
    let winners =
        join_all(kinds.map(async |kind| call(kind).to(&rival).until_settled().await.ran(201)))
            .await;
    gate.open();
    owner.signal(SIGCONT);
    for ((kind, late), winner) in kinds.into_iter().zip(frozen).zip(winners) {
        late.await.unwrap().unwrap().rejected(409, "request_in_flight");
        call(kind).send().await.replays(&winner);
        assert_eq!(db.runs.of(&format!("{kind}/mail")), 1);
    }
    assert_eq!(
        (db.effects("tx/first").await, db.runs.of("key/first"), db.runs.of("once/first")),
        (1, 1, 1)
    );
}

async fn changed_steps_are_refused_and_the_record_is_kept(db: Database) {
    let lab = Lab::start(&db).await;
    let with = |steps| lab.post("/steps", "k").with("x-steps", steps);
    with("order:tx,charge:key").with("x-status", 503).send().await.ran(503);
    let (renamed, removed, other_kind) = ("order:tx,pay:key", "order:tx", "order:tx,charge:once");
    for steps in [renamed, removed, other_kind, "", "new:once,order:tx,charge:key"] {
        with(steps).send().await.rejected(500, "steps_changed");
    }
    with("").with("x-status", 409).send().await.rejected(500, "steps_changed");
    assert_eq!(db.runs.of("k/pay") + db.runs.of("k/new"), 0);
    with("charge:key,order:tx,mail:once").send().await.ran(201);
    assert_eq!((effects(&db, "k").await, db.runs.of("k/charge")), ((1, 1, 1), 1));

    let manager = Manager::builder(db.store().await).namespace("types").build().unwrap();
    let as_text = manager.try_run(Job::new("k"), async |job: Attempt<()>| {
        job.step_read("price", async || Ok::<_, Error>("ten".to_owned())).await?;
        Err(Error::TimedOut)
    });
    as_text.await.unwrap().unwrap_err();
    // The job hides the step's error, and is refused all the same.
    let as_number = manager.run(Job::new("k"), async |job| {
        job.step_read("price", async || Ok::<_, Error>(10)).await.is_ok()
    });
    std::assert_matches!(as_number.await, Err(Error::StepsChanged));
}

async fn values_are_sealed_and_bound_to_their_step_and_record(db: Database) {
    let lab = Lab::start(&db).await;
    let call =
        |path: &str| lab.post(path, "k").with("x-steps", "a:key,b:key").with("x-status", 503);
    let values = call("/steps/swapped").send().await.json();
    call("/steps/moved").send().await;
    let select = "SELECT response AS value FROM idempotency_records WHERE path = '/steps/swapped'";
    let mut journal = db.blobs(select).await.remove(0);
    for value in ["a", "b"].map(|name| values[name].as_str().unwrap()) {
        assert_eq!(memchr::memmem::find(&journal, value.as_bytes()), None);
    }
    let store = async |path, journal: &[u8]| {
        let hex = hex::encode(journal);
        let blob =
            if db.kind == Kind::Postgres { format!("'\\x{hex}'") } else { format!("x'{hex}'") };
        db.run(&format!("UPDATE idempotency_records SET response = {blob} WHERE path = '{path}'"))
            .await;
        call(path).send().await.rejected(500, "steps_changed");
    };
    store("/steps/moved", &journal).await;
    // After the magic, each step has two entries of 10 and 74 bytes, with its name in the fourth.
    for at in [9, 19, 93, 103] {
        journal[at] ^= b'a' ^ b'b';
    }
    store("/steps/swapped", &journal).await;
    assert_eq!(db.runs.of("k/a"), 2);
}

async fn an_operator_settles_a_step_and_the_retry_goes_on(db: Database) {
    let lab = Lab::start(&db).await;
    let keys = ["sent", "unsent", "outage-1", "outage-2"];
    for key in keys {
        checkout(&lab, key).with("x-fail", "mail").send().await.ran(502);
        checkout(&lab, key).send().await.rejected(409, "outcome_unknown");
    }
    let listed = command(&db, &["show", "--abandoned"]).unwrap();
    let steps =
        listed[0]["steps"].as_array().unwrap().iter().map(|step| [&step["name"], &step["state"]]);
    assert_eq!(
        json!(steps.collect::<Vec<_>>()),
        json!([["order", "done"], ["charge", "done"], ["mail", "started"]])
    );
    let [sent, unsent] = ["sent", "unsent"]
        .map(|key| command(&db, &["show", key]).unwrap()[0]["id"].as_str().unwrap().to_owned());

    let done = |step, value, key| {
        command(&db, &["settle", &sent, "--step", step, "--value", value, "--key", key])
    };
    for (refused, cause) in [
        (done("mail", "\"m-1\"", "wrong"), "not the key"),
        (done("mail", "m-1", "sent"), "not JSON"),
        (done("refund", "1", "sent"), "no unfinished step"),
        (command(&db, &["settle", &sent, "--step", "charge", "--not-done"]), "no unfinished step"),
        (command(&db, &["release", &sent]), "--force"),
    ] {
        assert!(refused.unwrap_err().contains(cause));
    }
    done("mail", "\"a slip\"", "sent").unwrap();
    done("mail", "\"m-1\"", "sent").unwrap();
    assert_eq!(checkout(&lab, "sent").send().await.ran(201).json()["mail"], "m-1");
    command(&db, &["settle", &unsent, "--step", "mail", "--not-done"]).unwrap();

    let settle = ["settle", "--step", "mail", "--not-done", "--since"];
    let since = |time| command(&db, &[&settle[..], &[time]].concat()).unwrap();
    let before_it = ["2020-01-01T00:00:00Z", "--until", "2021-01-01T00:00:00Z"];
    assert_eq!(command(&db, &[&settle[..], &before_it].concat()).unwrap()["settled"], json!([]));
    assert_eq!(since("2999-01-01 00:00:00"), json!({ "settled": [] }));
    assert_eq!(since("2020-01-01T00:00:00Z")["settled"].as_array().unwrap().len(), 2);
    for key in &keys[1..] {
        checkout(&lab, key).send().await.ran(201);
        assert_eq!(effects(&db, key).await, (1, 1, 2));
    }
}

async fn steps_are_kept_while_open_and_end_with_their_record(db: Database) {
    let lab = Lab::with(&db, &[("LAB_TTL_MS", "1000")]).await;
    let call = |key| checkout(&lab, key);
    call("open").with("x-fail", "charge").send().await.ran(502);
    for key in ["swept", "expired"] {
        call(key)
            .with("x-steps", "order:tx,price:read")
            .with("x-status", 503)
            .send()
            .await
            .ran(503);
    }
    db.wait_for_records(&format!("expires_at < {}", db.now()), 2).await;
    call("expired").send().await.ran(201);
    let report = Sweep::new().run(&db.store().await).await.unwrap();
    assert!(report.deleted >= 1 && report.waiting == 1, "{report:?}");
    // By now the provider may have forgotten the key.
    let problem = call("open").send().await.rejected(409, "outcome_unknown").json();
    command(&db, &["release", "--force", problem["record_id"].as_str().unwrap()]).unwrap();
    for key in ["open", "swept"] {
        call(key).send().await.ran(201);
    }
    for key in ["open", "swept", "expired"] {
        assert_eq!(db.effects(&format!("{key}/order")).await, 2);
    }
}

async fn the_lab_and_the_binary_keep_to_their_schema(db: Database) {
    let lab = Lab::with(&db, &[("LAB_SCHEMA", "Our Keys")]).await;
    let first = checkout(&lab, "k").send().await.ran(201);
    checkout(&lab, "k").send().await.replays(&first);
    lab.post("/bench/tx", "k").send().await.ran(201);
    assert_eq!(db.count("\"Our Keys\".idempotency_records").await, 2);
    let found = command(&db, &["--schema", "Our Keys", "show", "k"]).unwrap();
    assert_eq!(found.as_array().unwrap().len(), 2);
    assert!(command(&db, &["show", "k"]).unwrap_err().contains("migrate"));
}

fn manager(store: impl Store) -> Manager {
    Manager::builder(store).namespace("steps").build().unwrap()
}

async fn ok<T>(value: T) -> Result<T, Error> {
    Ok(value)
}

#[tokio::test]
async fn a_misuse_or_a_limit_names_the_step() {
    let manager = manager(MemoryStore::new());
    for (case, cause) in [
        ("twice", "used twice"),
        ("inside", "inside or beside"),
        ("beside", "inside or beside"),
        ("nan", "JSON"),
        ("large", "bytes"),
        ("many", "at most 1000"),
        ("", "1 to 255"),
    ] {
        let job = manager.try_run(Job::new([case, "!"].concat()), async |job: Attempt<()>| {
            let step = || {
                job.step_read(case, async || {
                    tokio::task::yield_now().await;
                    ok(()).await
                })
            };
            match case {
                "twice" => step().await.and(step().await),
                "inside" => job.step_read("outer", async || step().await).await,
                "beside" => tokio::join!(biased; step(), step()).1,
                "nan" => job.step_read(case, async || ok(f64::NAN).await).await.map(drop),
                "large" => {
                    job.step_read(case, async || ok("x".repeat(2 << 20)).await).await.map(drop)
                }
                _ => {
                    for n in 0..1_000 {
                        job.step_read(&n.to_string(), async || ok("x".repeat(1 << 10)).await)
                            .await?;
                    }
                    step().await
                }
            }
        });
        let error = job.await.unwrap().unwrap_err();
        assert!(
            matches!(&error, Error::Step { name, problem } if name == case && problem.contains(cause)),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_step_that_had_no_effect_may_run_again_but_settles_no_earlier_run() {
    let store = MemoryStore::new();
    let manager = manager(store.clone());
    let run = async |key, had_no_effect| {
        let job = manager.try_run(Job::new(key), async |job: Attempt<()>| {
            let fail = async || {
                if had_no_effect {
                    job.step_had_no_effect();
                }
                Err(Error::TimedOut)
            };
            match key {
                "once" => job.step_once("mail", fail).await,
                _ => job.step_with_key("charge", async |_| fail().await).await,
            }
        });
        job.await.unwrap().unwrap_err();
        store.count_open().await.unwrap().unwrap()
    };
    assert_eq!([run("once", true).await, run("once", true).await, run("key", true).await], [0; 3]);
    assert_eq!([run("key", false).await, run("key", true).await], [1; 2]);
}

#[tokio::test]
async fn a_step_fails_before_its_closure_on_a_store_that_cannot_keep_it() {
    let store = Spy::new();
    store.fail_changes(true);
    let hasty =
        Manager::builder(store.clone()).namespace("").store_timeout(ms(100)).record_grace(ms(1));
    let mails =
        async |job: Attempt<()>| job.step_once("mail", async || panic!("it must not run")).await;
    let down: Result<_, Error> =
        hasty.build().unwrap().try_run(Job::new("k"), mails).await.unwrap();
    std::assert_matches!(down, Err(Error::StoreUnavailable(_)));
    store.fail_changes(false);
    let patient =
        Manager::builder(store).namespace("").wait_for_original(PATIENCE).build().unwrap();
    let retry = patient
        .try_run(Job::new("k"), async |job| job.step_once("mail", async || ok(7).await).await);
    assert_eq!(retry.await.unwrap().unwrap().value, 7);

    let old: Result<_, Error> =
        manager(old_store::BeforeSteps::default()).try_run(Job::new("k"), mails).await.unwrap();
    assert!(old.unwrap_err().to_string().contains("does not keep steps"));
}

#[tokio::test]
async fn a_job_that_runs_elsewhere_is_never_recorded_as_still_running() {
    let jobs = manager(MemoryStore::new());
    let inner = jobs.clone();
    let handler = move |claim: Claim, status: String| {
        let jobs = inner.clone();
        async move {
            if status == "202" {
                claim.step_read("order", async || ok(1).await).await?;
            }
            Ok::<_, Error>(match jobs.run(Job::new("order"), async |_| ()).await {
                Ok(_) => HttpResponse::Created().finish(),
                Err(_) => HttpResponse::new(status.parse().unwrap()),
            })
        }
    };
    let app = App::serving(on_memory(), move || web::to(handler.clone()));
    let call = |status: u16| app.post("/", status).body(status.to_string());
    let meanwhile = async |_| {
        _ = join_all([202, 409].map(async |status| call(status).send().await.ran(status))).await
    };
    jobs.run(Job::new("order"), meanwhile).await.unwrap();
    for status in [202, 409] {
        call(status).send().await.ran(201);
    }
}

#[tokio::test]
async fn a_refusal_is_not_final_while_a_step_or_a_job_is_unfinished() {
    let jobs = manager(MemoryStore::new());
    let handler = move |claim: Claim, case: String| {
        let jobs = jobs.clone();
        async move {
            let (job, fail) = (Job::new(&*case), async || Err::<(), _>(Error::TimedOut));
            match &*case {
                "once" => drop(claim.step_once("charge", fail).await),
                "key" => drop(claim.step_with_key("charge", async |_| fail().await).await),
                "failed job" => drop(jobs.try_run(job, async |_| fail().await).await),
                _ => drop(jobs.run(job, async |_| pending::<()>().await).now_or_never()),
            }
            HttpResponse::PaymentRequired().finish()
        }
    };
    let app = App::serving(on_memory(), move || web::to(handler.clone()));
    for case in ["key", "failed job", "dropped job", "once"] {
        let call = app.post("/", case).body(case);
        assert_eq!(call.send().await.ran(402).header("idempotency-recorded"), None);
        match case {
            "once" => call.send().await.rejected(409, "outcome_unknown"),
            _ => call.send().await.ran(402),
        };
    }
}

#[tokio::test]
async fn our_error_invites_a_retry_only_if_the_handler_has_said_where_its_effects_are() {
    let handler = async |claim: Claim, case: String| {
        match &*case {
            "steps" => claim.step_read("order", async || ok(()).await).await?,
            "released" => claim.release(),
            _ => {}
        }
        Err::<String, _>(Error::InFlight)
    };
    let app = App::serving(on_memory(), move || web::to(handler));
    for case in ["steps", "released"] {
        app.post("/", case).body(case).send().await.rejected(409, "request_in_flight");
    }
    let plain = app.post("/", "k").send().await.rejected(500, "handler_unfinished");
    assert_eq!(plain.json()["retryable"], false);
}

#[tokio::test]
async fn a_failed_step_may_be_tried_again_at_once_and_stays_failed_once_it_is_passed() {
    let manager = manager(MemoryStore::new());
    let (coupons, charges) = (Cell::new(0), Cell::new(0));
    let succeed_at = async |runs: &Cell<u8>, run| {
        runs.set(runs.get() + 1);
        (runs.get() >= run).ok_or(Error::TimedOut)
    };
    let work = async |job: Attempt<bool>| {
        let coupon = job.step_read("coupon", async || succeed_at(&coupons, 2).await).await;
        let charge = || job.step_with_key("charge", async |_| succeed_at(&charges, 4).await);
        if charge().await.is_err() {
            charge().await?;
        }
        ok(coupon.is_ok()).await
    };
    manager.try_run(Job::new("k"), work).await.unwrap().unwrap_err();
    let had_coupon = manager.try_run(Job::new("k"), work).await.unwrap().unwrap().value;
    assert_eq!((had_coupon, coupons.get(), charges.get()), (false, 1, 4));
}

#[tokio::test]
async fn a_step_is_not_resumed_once_its_provider_may_have_forgotten_its_key() {
    let manager = Manager::builder(MemoryStore::new()).namespace("").step_key_ttl(ms(50));
    let manager = manager.build().unwrap();
    let fail = async |job: Attempt<()>| {
        job.step_with_key("charge", async |_| Err::<(), _>(Error::TimedOut)).await
    };
    eventually("the step is too old to resume", async || {
        matches!(manager.try_run(Job::new("k"), fail).await, Err(Error::OutcomeUnknown))
    })
    .await;
}

#[tokio::test]
async fn a_blocking_step_commits_once() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("app.db").display().to_string();
    let store = DieselStore::connect(&format!("sqlite://{path}")).await.unwrap();
    store.migrate().await.unwrap();
    let manager = manager(store);
    let work = async |job: Attempt<()>| {
        let path = path.clone();
        let connect = move || Ok::<_, Failure>(diesel::SqliteConnection::establish(&path)?);
        // A second run would find the table there.
        let create = |db: &mut diesel::SqliteConnection| {
            Ok::<_, Failure>(db.batch_execute("CREATE TABLE orders (id INTEGER)")?)
        };
        job.blocking_step_transaction("order", connect, create).await?;
        (job.attempt() > 1).ok_or(Failure::from("stopped"))
    };
    let first = manager.try_run(Job::new("k"), work).await.unwrap();
    assert_eq!(first.unwrap_err().to_string(), "stopped");
    manager.try_run(Job::new("k"), work).await.unwrap().unwrap();
}

type Failure = Box<dyn std::error::Error + Send + Sync>;

mod old_store {
    use std::sync::Arc;

    use actix_web_idempotency::store::*;

    /// Has only the methods that a store needs.
    #[derive(Default)]
    pub(super) struct BeforeSteps(MemoryStore);

    impl Store for BeforeSteps {
        async fn begin(&self, claim: Arc<NewClaim>) -> Result<Begun, StoreError> {
            self.0.begin(claim).await
        }

        async fn take_over(&self, takeover: Takeover) -> Result<bool, StoreError> {
            self.0.take_over(takeover).await
        }

        async fn renew(&self, renewal: Renewal) -> Result<Vec<Owner>, StoreError> {
            self.0.renew(renewal).await
        }

        async fn settle(&self, change: Change) -> Result<bool, StoreError> {
            self.0.settle(change).await
        }

        async fn sweep(&self, batch: SweepBatch) -> Result<Swept, StoreError> {
            self.0.sweep(batch).await
        }
    }
}
