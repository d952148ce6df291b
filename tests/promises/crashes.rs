//! Replicas that are killed or frozen.

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};

use crate::fixture::*;

on_databases!(new [sqlite, postgres, mysql, citus]:
    one_of_twenty_retries_takes_over_after_grace_period,
    a_crash_that_may_not_be_rerun_is_an_unknown_outcome,
    a_woken_owner_cannot_touch_the_winners_record,
    a_lapsed_lease_is_still_its_owners,
);
on_databases!(new [postgres, mysql, citus]: a_woken_owners_transaction_rolls_back);

pub(crate) async fn wait_for_leases_to_lapse(db: &Database) {
    for table in ["idempotency_records", "idempotency_leases"] {
        let live = format!("{table} WHERE lease_until > {}", db.now());
        eventually("leases lapse", async || db.count(&live).await == 0).await;
    }
}

async fn one_of_twenty_retries_takes_over_after_grace_period(db: Database) {
    let (mut doomed, labs) = (Lab::start(&db).await, Lab::pair(&db).await);
    let call = doomed.post("/tx", "k");
    let gate = Gate::new();
    let _lost = call.held_by(&gate).spawn();
    gate.wait_for(1).await;
    doomed.kill();
    wait_for_leases_to_lapse(&db).await;

    Reply::sole_run(join_all((0..20).map(async |n| call.to(&labs[n % 2]).send().await)).await);
    assert_eq!(
        (db.runs.of("k"), db.effects("k").await, db.records("attempt = 2").await),
        (2, 1, 1)
    );
}

async fn a_crash_that_may_not_be_rerun_is_an_unknown_outcome(db: Database) {
    let mut lab = Lab::start(&db).await;
    let calls = [lab.post("/strict", "k"), lab.post("/lab", "k").with("x-decide", "record")];
    let _lost = calls.each_ref().map(|call| call.sleeping(PATIENCE).spawn());
    db.runs.wait_for("k", 2).await;
    lab.restart().await;
    for call in calls {
        call.until_settled().await.rejected(409, "outcome_unknown");
        call.body("other").send().await.rejected(422, "key_reused");
    }
    assert_eq!(db.runs.of("k"), 2);
}

/// Freezes `owner` in the handlers of `calls`, and wakes it while another replica runs them, when
/// only the token tells the two apart. Returns what the owner's callers then get.
async fn freeze_and_overtake(db: &Database, owner: &Lab, calls: &[Call]) -> Vec<Reply> {
    let (rival, [first, second]) = (Lab::with_reruns(db).await, [(); 2].map(|()| Gate::new()));
    let calls: Vec<_> = calls.iter().map(|call| call.with("x-tag", "k")).collect();
    let frozen: Vec<_> = calls.iter().map(|call| call.held_by(&first).spawn()).collect();
    first.wait_for(calls.len()).await;
    owner.signal(SIGSTOP);
    let retries: Vec<_> =
        calls.iter().map(|call| call.to(&rival).without("x-status").held_by(&second)).collect();
    let wake = async {
        db.runs.wait_for("k", calls.len() * 2).await;
        first.open();
        owner.signal(SIGCONT);
        let late = join_all(frozen).await;
        second.open();
        late.into_iter().map(|reply| reply.unwrap().unwrap()).collect()
    };
    let (winners, late) = tokio::join!(join_all(retries.iter().map(Call::until_settled)), wake);
    for (retry, winner) in retries.iter().zip(winners) {
        retry.to(owner).send().await.replays(&winner.ran(201));
    }
    late
}

async fn a_woken_owner_cannot_touch_the_winners_record(db: Database) {
    let owner = Lab::start(&db).await;
    let calls =
        [owner.post("/lab", "records"), owner.post("/lab", "releases").with("x-status", 503)];
    let late = freeze_and_overtake(&db, &owner, &calls).await;
    // A renewal may find the claim lost, and cut the handler off, before it answers.
    assert!(
        [201, 409].contains(&late[0].status) && [503, 409].contains(&late[1].status),
        "{late:?}"
    );
}

async fn a_woken_owners_transaction_rolls_back(db: Database) {
    let owner = Lab::start(&db).await;
    let calls = [owner.post("/tx", "plain"), owner.post("/tx", "strict").with("x-serializable", 1)];
    for late in freeze_and_overtake(&db, &owner, &calls).await {
        late.rejected(409, "request_in_flight");
    }
    assert_eq!(db.effects("k").await, 2);
}

async fn a_lapsed_lease_is_still_its_owners(db: Database) {
    let lab = Lab::start(&db).await;
    let call = lab.post("/tx", "k");
    let gate = Gate::new();
    let first = call.held_by(&gate).spawn();
    gate.wait_for(1).await;
    lab.signal(SIGSTOP);
    wait_for_leases_to_lapse(&db).await;
    gate.open();
    lab.signal(SIGCONT);
    let first = first.await.unwrap().unwrap().ran(201);
    call.send().await.replays(&first);
    assert_eq!(db.effects("k").await, 1);
}
