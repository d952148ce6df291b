//! The engine with no HTTP, on a plain multi-threaded runtime.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use actix_web_idempotency::{Abandoned, Error, Job, Manager};
use diesel_async::{AsyncConnection, AsyncPgConnection, SimpleAsyncConnection};

use crate::fixture::*;

on_databases!(new [sqlite, postgres, mysql]: each_job_runs_once_across_tasks);
on_databases!(new [postgres]: a_jobs_transaction_commits_with_its_result, a_drain_waits_for_work_that_follows_its_commit);
on_databases!(new [sqlite]: a_jobs_blocking_transaction_commits_with_its_result);

fn manager() -> Manager {
    Manager::builder(MemoryStore::new()).namespace("jobs").max_response_bytes(100).build().unwrap()
}

async fn each_job_runs_once_across_tasks(db: Database) {
    let manager = Manager::builder(db.store().await)
        .namespace("jobs")
        .wait_for_original(PATIENCE)
        .build()
        .unwrap();
    let tasks = (0..200).map(|n| {
        let manager = manager.clone();
        tokio::spawn(async move { manager.run(Job::new([n % 10]), async |_| (n % 10, n)).await })
    });
    let done: Vec<_> =
        join_all(tasks).await.into_iter().map(|done| done.unwrap().unwrap()).collect();
    assert_eq!(done.iter().filter(|done| !done.replayed).count(), 10);
    for (n, one) in done.iter().enumerate() {
        assert_eq!(one.value, (n as u8 % 10, done[n % 10].value.1));
    }
}

#[tokio::test]
async fn run_records_an_error_and_try_run_frees_the_key() {
    let (manager, failed) = (manager(), || Err::<f64, String>("declined".into()));
    manager.run(Job::new("run"), async |_| failed()).await.unwrap();
    assert_eq!(manager.run(Job::new("run"), async |_| Ok(1.0)).await.unwrap().value, failed());

    manager.try_run(Job::new("try"), async |_| failed()).await.unwrap().unwrap_err();
    for value in [0.1 + 0.2, 7.0] {
        assert_eq!(manager.run(Job::new("try"), async |_| value).await.unwrap().value, 0.1 + 0.2);
    }

    let forbids = manager.try_run(Job::new("forbids"), async |attempt| {
        attempt.forbid_rerun().await.unwrap();
        failed()
    });
    forbids.await.unwrap().unwrap_err();
    assert!(matches!(
        manager.run(Job::new("forbids"), async |_| 1.0).await,
        Err(Error::OutcomeUnknown)
    ));
}

#[tokio::test]
async fn each_refusal_has_its_own_error() {
    let manager = manager();
    manager.run(Job::new("large"), async |_| "x".repeat(101)).await.unwrap();
    manager.run(Job::new("number"), async |_| 1).await.unwrap();
    for (job, code) in [
        (Job::new(""), "key_invalid"),
        (Job::new("k").principal(""), "principal_missing"),
        (Job::new("large"), "result_omitted"),
        (Job::new("number"), "record_unreadable"),
        (Job::new("number").payload("other"), "key_reused"),
    ] {
        assert_eq!(manager.run(job, async |_| String::new()).await.unwrap_err().code(), code);
    }
    assert!(!manager.run(Job::new("number").principal("bob"), async |_| 2).await.unwrap().replayed);
}

#[tokio::test]
async fn a_dropped_or_panicking_job_is_abandoned() {
    let store = MemoryStore::new();
    let builder = || Manager::builder(store.clone()).namespace("jobs").wait_for_original(PATIENCE);
    let [lenient, strict] = [Abandoned::RunAgain, Abandoned::Refuse]
        .map(|on_abandoned| builder().on_abandoned(on_abandoned).build().unwrap());
    let hangs = lenient.run(Job::new("dropped"), |_| std::future::pending::<u32>());
    tokio::time::timeout(ms(50), hangs).await.unwrap_err();
    let manager = lenient.clone();
    let panics = async move {
        manager
            .run(Job::new("panicked"), async |_| -> u32 { panic!("the test asks for this") })
            .await
    };
    assert!(tokio::spawn(panics).await.unwrap_err().is_panic());
    for job in ["dropped", "panicked"].map(Job::new) {
        std::assert_matches!(strict.run(job, async |_| 0).await, Err(Error::OutcomeUnknown));
    }
    let hangs = lenient.run(Job::new("again"), |_| std::future::pending::<u32>());
    tokio::time::timeout(ms(50), hangs).await.unwrap_err();
    let again = lenient.run(Job::new("again"), async |attempt| attempt.attempt());
    assert_eq!(again.await.unwrap().value, 2);
}

#[tokio::test]
async fn running_work_may_start_a_job_during_a_drain() {
    let manager = manager();
    let inner = manager.clone();
    let handler = move || {
        let inner = inner.clone();
        async move {
            inner.run(Job::new("mail"), async |_| "sent".to_owned()).await.map(|done| done.value)
        }
    };
    let app = App::serving(on_memory(), move || web::to(handler.clone()));
    let (started, running) = tokio::sync::oneshot::channel();
    let (go_on, drains) = tokio::sync::oneshot::channel();
    let outer = manager.run(Job::new("outer"), async |_| {
        started.send(()).unwrap();
        drains.await.unwrap();
        manager.run(Job::new("inner"), async |_| 7).await.unwrap().value
    });
    let drain = async {
        running.await.unwrap();
        tokio::join!(biased; manager.drain(), async { go_on.send(()).unwrap() });
    };
    assert_eq!(tokio::join!(outer, drain).0.unwrap().value, 7);
    assert_eq!(app.post("/", "k").send().await.ran(200).body, "sent");
    std::assert_matches!(manager.run(Job::new("new"), async |_| 0).await, Err(Error::ShuttingDown));
}

async fn a_drain_waits_for_work_that_follows_its_commit(db: Database) {
    let (manager, ended) = (
        Manager::builder(db.store().await).namespace("jobs").build().unwrap(),
        AtomicBool::new(false),
    );
    let mut connection = AsyncPgConnection::establish(&db.url).await.unwrap();
    let (committed, may_drain) = tokio::sync::oneshot::channel();
    let job = manager.try_run(Job::new("k"), async |attempt| {
        let done = attempt
            .transaction(&mut connection, async |_| Ok::<_, diesel::result::Error>(()))
            .await;
        committed.send(()).unwrap();
        tokio::task::yield_now().await;
        tokio::task::yield_now().await;
        ended.store(true, SeqCst);
        done
    });
    let drain = async {
        may_drain.await.unwrap();
        manager.drain().await;
        assert!(ended.load(SeqCst));
    };
    tokio::join!(biased; job, drain).0.unwrap().unwrap();
}

async fn with_effects(db: &Database) -> Manager {
    Manager::builder(db.store_with_effects().await).namespace("jobs").build().unwrap()
}

async fn a_jobs_transaction_commits_with_its_result(db: Database) {
    let manager = with_effects(&db).await;
    for (result, wanted, effects) in [(None, None, 0), (Some(1), Some(1), 1), (Some(2), Some(1), 1)]
    {
        let (manager, mut connection) =
            (manager.clone(), AsyncPgConnection::establish(&db.url).await.unwrap());
        let task = tokio::spawn(async move {
            let job = manager.try_run(Job::new("k"), async |attempt| {
                let work = attempt.transaction(&mut connection, async |connection| {
                    connection.batch_execute(INSERT).await?;
                    result.ok_or(diesel::result::Error::NotFound)
                });
                work.await
            });
            job.await.unwrap().ok().map(|done| done.value)
        });
        assert_eq!((task.await.unwrap(), db.effects("k").await), (wanted, effects));
    }
}

async fn a_jobs_blocking_transaction_commits_with_its_result(db: Database) {
    use diesel::{Connection, SqliteConnection, connection::SimpleConnection};
    let manager = with_effects(&db).await;
    for (result, wanted, effects) in [(None, None, 0), (Some(1), Some(1), 1), (Some(2), Some(1), 1)]
    {
        let (manager, url) = (manager.clone(), db.url.clone());
        let task = tokio::spawn(async move {
            let job = manager.try_run(Job::new("k"), async |attempt| {
                let connect = move || SqliteConnection::establish(&url);
                let work = attempt.blocking_transaction(connect, move |connection| {
                    connection.batch_execute(INSERT)?;
                    result.ok_or(Box::<dyn std::error::Error + Send + Sync>::from("no"))
                });
                work.await
            });
            job.await.unwrap().ok().map(|done| done.value)
        });
        assert_eq!((task.await.unwrap(), db.effects("k").await), (wanted, effects));
    }
}
