//! Duplicates that wait for the first answer.

use actix_web_idempotency::{Job, Manager};

use crate::fixture::*;

on_databases!(new [sqlite, postgres, mysql]: duplicates_on_any_replica_get_the_first_answer);

async fn duplicates_on_any_replica_get_the_first_answer(db: Database) {
    let labs = Lab::pair(&db).await;
    let duplicate = async |n: usize| labs[n % 2].post("/wait", "k").sleeping(ms(500)).send().await;
    let replies = join_all((0..100).map(duplicate)).await;
    assert!(replies.iter().all(|reply| reply.status == 201));
    Reply::sole_run(replies);
}

#[tokio::test]
async fn a_wait_ends_in_409_and_a_different_request_does_not_wait() {
    let store = MemoryStore::new();
    let [brief, long] = [ms(100), PATIENCE * 2]
        .map(|wait| App::start(settings(store.clone()).wait_for_original(wait)));
    let _running = brief.post("/", "k").sleeping(PATIENCE * 2).spawn();
    brief.runs.wait_for("k", 1).await;
    brief.post("/", "k").send().await.rejected(409, "request_in_flight");
    long.post("/", "k").body("other").send().await.rejected(422, "key_reused");
}

#[tokio::test]
async fn one_waiter_runs_when_the_first_attempt_is_released() {
    let store = Spy::new();
    let app = App::start(settings(store.clone()).wait_for_original(PATIENCE));
    let call = app.post("/", "k");
    let gate = Gate::new();
    let _failing = call.with("x-status", 503).held_by(&gate).spawn();
    app.runs.wait_for("k", 1).await;
    let (replies, ()) = tokio::join!(join_all((0..20).map(|_| call.send())), async {
        eventually("a duplicate waits", async || store.begins() > 1).await;
        gate.open();
    });
    assert!(replies.iter().all(|reply| reply.status == 201));
    Reply::sole_run(replies);
}

#[tokio::test]
async fn a_thousand_waiters_cost_the_store_what_one_does() {
    let store = Spy::new();
    let manager = Manager::builder(store.clone())
        .namespace("jobs")
        .wait_for_original(PATIENCE)
        .build()
        .unwrap();
    let calls_for = async |waiters: usize| {
        let (before, job) = (store.begins(), Job::new(waiters.to_string()));
        let run = || manager.run(job.clone(), async |_| tokio::time::sleep(ms(1_000)).await);
        let done = join_all((0..=waiters).map(|_| run())).await;
        assert_eq!(
            done.into_iter().filter(|done| done.as_ref().unwrap().replayed).count(),
            waiters
        );
        store.begins() - before
    };
    let (one, thousand) = (calls_for(1).await, calls_for(1_000).await);
    assert!(thousand <= 2 * one, "{thousand} calls against {one}");
}
