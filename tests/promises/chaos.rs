//! Clients retry to success while replicas are killed and frozen and the database is crashed.
//!
//! `CHAOS_OPERATIONS` and `CHAOS_FAULTS` set the least that a run must get through.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    time::Instant,
};

use futures_util::{StreamExt, stream};
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::sleep;

use crate::fixture::*;

on_databases!(on_own_server [postgres, mysql]: every_operation_has_one_effect, every_step_has_one_effect);
on_databases!(on_own_server [postgres]: without_the_transaction_an_effect_is_doubled);

const CLIENTS: usize = 24;
/// Short, so that a freeze outlasts it.
const CHAOS_LEASE: Duration = ms(450);

/// Held by each test that saturates the machine. Several at once would miss their leases' timeouts.
pub(crate) static HEAVY_LOAD: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

pub(crate) fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// An operation's key is its body and its tag. Only `/steps` reads the list of steps.
fn operation(port: u16, path: &str, n: usize) -> Call {
    port.post(path, n).body(n.to_string()).with("x-steps", "order:tx,charge:key,mail:once")
}

/// Returns the key and the last reply of each operation.
async fn operate(
    ports: [u16; 3],
    path: &str,
    next: &AtomicUsize,
    stop: &AtomicBool,
) -> Vec<(usize, Reply)> {
    let (client, mut answers) = (Call::client().timeout(CHAOS_LEASE).build().unwrap(), Vec::new());
    while !stop.load(SeqCst) {
        let (n, started) = (next.fetch_add(1, SeqCst), Instant::now());
        for attempt in n.. {
            // The control's faults must find handlers running, however busy the machine is.
            let pause = ms(if path == "/lab" { 100 } else { n as u64 % 8 });
            let call = operation(ports[attempt % 3], path, n).sleeping(pause);
            match async { Reply::read(call.request(&client).send().await?).await }.await {
                Ok(reply) if reply.status == 201 || path == "/steps" && is_unknown(&reply) => {
                    answers.push((n, reply));
                    break;
                }
                Ok(reply) => {
                    assert!(reply.status == 500 || reply.json()["retryable"] == true, "{reply:?}")
                }
                Err(_) => {}
            }
            assert!(started.elapsed() < PATIENCE, "operation {n} is stuck");
            // Without a back-off, the clients could keep a busy machine from ever catching up.
            sleep(ms(20).max(started.elapsed() / 8)).await;
        }
    }
    answers
}

fn is_unknown(reply: &Reply) -> bool {
    reply.status == 409 && reply.json()["code"] == "outcome_unknown"
}

/// Checks that each answered operation replays its own answer, and returns all last replies. The
/// replicas connect to `url`, and `crash` is every fifth fault.
async fn chaos(
    db: &Database,
    url: &str,
    crash: impl Fn(),
    path: &'static str,
    [operations, faults]: [usize; 2],
) -> Vec<(usize, Reply)> {
    let _exclusive = HEAVY_LOAD.lock().await;
    let lease = CHAOS_LEASE.as_millis().to_string();
    let mut labs = join_all((0..3).map(async |_| {
        Lab::with(db, &[("LAB_LEASE_MS", &lease), ("DATABASE_URL", url), RERUN]).await
    }))
    .await;
    let ports = [0, 1, 2].map(|index| labs[index].port());
    let shared = Arc::new((AtomicUsize::new(0), AtomicBool::new(false)));
    let clients: Vec<_> = (0..CLIENTS)
        .map(|_| {
            let shared = Arc::clone(&shared);
            tokio::spawn(async move { operate(ports, path, &shared.0, &shared.1).await })
        })
        .collect();

    let (mut random, mut done) = (StdRng::seed_from_u64(1), [0; 3]);
    for fault in 1..=faults {
        // Each fault meets traffic in full flow.
        let due = shared.0.load(SeqCst) + operations / faults + random.random_range(..CLIENTS);
        eventually("operations go on", async || shared.0.load(SeqCst) >= due).await;
        let (lab, kind) = (&mut labs[random.random_range(..3usize)], [0, 1, 0, 1, 2][fault % 5]);
        match kind {
            0 => lab.restart().await,
            1 => {
                lab.signal(SIGSTOP);
                sleep(CHAOS_LEASE * random.random_range(1..4)).await;
                lab.signal(SIGCONT);
            }
            _ => crash(),
        }
        done[kind] += 1;
    }
    shared.1.store(true, SeqCst);
    let answers: Vec<_> = join_all(clients).await.into_iter().flat_map(Result::unwrap).collect();

    let client = Call::client().build().unwrap();
    let check = async |(n, answer): &(usize, Reply)| {
        let call = operation(ports[n % 3], path, *n);
        Reply::read(call.request(&client).send().await.unwrap()).await.unwrap().replays(answer);
    };
    if path != "/lab" {
        let answered = answers.iter().filter(|(_, reply)| !is_unknown(reply));
        stream::iter(answered).for_each_concurrent(CLIENTS, check).await;
    }
    let ([kills, freezes, crashes], takeovers) = (done, db.records("attempt > 1").await);
    println!(
        "{} operations, {kills} kills, {freezes} freezes, {crashes} database crashes, {takeovers} takeovers",
        answers.len()
    );
    answers
}

pub(crate) fn doubled(mut effects: Vec<Vec<u8>>) -> usize {
    effects.sort();
    effects.windows(2).filter(|pair| pair[0] == pair[1]).count()
}

fn restart(db: &Database) {
    db.server().crash();
    db.server().recover();
}

async fn every_operation_has_one_effect(db: Database) {
    leaves_one_effect_each(&db, &db.url, || restart(&db)).await;
}

pub(crate) async fn leaves_one_effect_each(db: &Database, url: &str, crash: impl Fn()) {
    let (operations, faults) = (setting("CHAOS_OPERATIONS", 1_000), setting("CHAOS_FAULTS", 5));
    let acknowledged = chaos(db, url, crash, "/tx", [operations, faults]).await.len();
    let effects = db.blobs("SELECT tag AS value FROM lab_effects").await;
    assert_eq!((effects.len(), doubled(effects)), (acknowledged, 0));
}

async fn every_step_has_one_effect(db: Database) {
    let least = [setting("CHAOS_OPERATIONS", 500), setting("CHAOS_FAULTS", 5)];
    let replies = chaos(&db, &db.url, || restart(&db), "/steps", least).await;
    let orders = db.blobs("SELECT tag AS value FROM lab_effects").await;
    assert_eq!((orders.len(), doubled(orders)), (replies.len(), 0));

    let runs: Vec<_> =
        db.runs.tags().into_iter().map(|tag| String::from_utf8(tag).unwrap()).collect();
    let charges: HashSet<_> = runs.iter().filter_map(|run| run.split_once("/charge/")).collect();
    let charged: HashSet<_> = charges.iter().map(|(operation, _key)| operation).collect();
    assert_eq!([charges.len(), charged.len()], [replies.len(); 2], "one key for each charge");

    let mails: Vec<_> = runs.iter().filter_map(|run| run.strip_suffix("/mail")).collect();
    let mailed: HashSet<_> = mails.iter().copied().collect();
    assert_eq!(mails.len(), mailed.len(), "no mail is sent twice");
    for (n, reply) in &replies {
        match is_unknown(reply) {
            true => assert!(reply.json()["detail"].to_string().contains("mail"), "{reply:?}"),
            false => assert!(mailed.contains(&*n.to_string()), "{n} has no mail"),
        }
    }
    println!("{} unknown outcomes", replies.iter().filter(|(_, reply)| is_unknown(reply)).count());
}

/// The control: the same check must catch an effect that no transaction covers, a line in a file.
async fn without_the_transaction_an_effect_is_doubled(db: Database) {
    chaos(&db, &db.url, || restart(&db), "/lab", [1_000, 8]).await;
    assert_ne!(doubled(db.runs.tags()), 0);
}
