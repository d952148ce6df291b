//! `kill -9` under load, with default settings and clients that make three attempts.
//!
//! `KILL_COUNT` sets the number of kills, and `KILL_BACKOFF_MS` the clients' backoff after a
//! connection error. `--nocapture` prints the outcomes.

use std::{
    collections::HashMap,
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Instant,
};

use tokio::time::sleep;

use crate::{
    chaos::{HEAVY_LOAD, doubled, setting},
    fixture::*,
};

on_databases!(new [sqlite, postgres, mysql]: no_effect_is_repeated);

const PATHS: [&str; 3] = ["/lab", "/tx", "/steps"];
const MAX_ATTEMPTS: usize = 3;
const MAX_CONCURRENT_OPERATIONS: usize = 24;
static BACKOFF: LazyLock<Duration> = LazyLock::new(|| ms(setting("KILL_BACKOFF_MS", 3_000) as u64));

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Succeeded,
    Unknown,
    /// The attempts were used up while the key was still in flight.
    GaveUp,
}

struct Operation {
    path: &'static str,
    outcome: Outcome,
    /// From the first attempt's connection error, if it had one, to the last response.
    recovery_time: Option<Duration>,
}

/// Sends each attempt to the next replica, as a load balancer would.
async fn run_operation(client: reqwest::Client, ports: [u16; 2], number: usize) -> Operation {
    let path = PATHS[number % PATHS.len()];
    let (mut outcome, mut interrupted_at) = (Outcome::GaveUp, None);
    let mut delay = Duration::ZERO;
    for attempt in 0..MAX_ATTEMPTS {
        sleep(delay).await;
        let request = ports[(number + attempt) % 2].post(path, format!("{path}-{number}"));
        let request = request.with("x-steps", "order:tx,charge:key,mail:once").sleeping(ms(10));
        match async { Reply::read(request.request(&client).send().await?).await }.await {
            Ok(response) if response.status == 201 => outcome = Outcome::Succeeded,
            Ok(response) if response.json()["code"] == "outcome_unknown" => {
                outcome = Outcome::Unknown;
            }
            Ok(response) => {
                let seconds = response.header("retry-after").map(str::parse);
                delay = Duration::from_secs(seconds.expect("a retryable response").unwrap());
            }
            Err(error) => {
                if !error.is_connect() {
                    interrupted_at.get_or_insert_with(Instant::now);
                }
                delay = *BACKOFF;
            }
        }
        if outcome != Outcome::GaveUp {
            break;
        }
    }
    Operation { path, outcome, recovery_time: interrupted_at.map(|time| time.elapsed()) }
}

async fn no_effect_is_repeated(db: Database) {
    let _exclusive = HEAVY_LOAD.lock().await;
    let mut labs = [Lab::with_defaults(&db, &[]).await, Lab::with_defaults(&db, &[]).await];
    let ports = labs.each_ref().map(Site::port);
    let (started_count, is_done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let client = Call::client().build().unwrap();
    let run_client = async |_| {
        let mut tasks = Vec::new();
        while !is_done.load(SeqCst) {
            let number = started_count.fetch_add(1, SeqCst);
            let (finished, has_finished) = tokio::sync::oneshot::channel::<()>();
            let operation = run_operation(client.clone(), ports, number);
            tasks.push(tokio::spawn(async move { (operation.await, drop(finished)).0 }));
            // An operation that waits to retry does not hold up the load.
            let _ = tokio::time::timeout(ms(1_000), has_finished).await;
        }
        join_all(tasks).await
    };
    let kill_replicas = async {
        for index in 0..setting("KILL_COUNT", 2) {
            let due = started_count.load(SeqCst) + 300;
            eventually("operations start", async || started_count.load(SeqCst) >= due).await;
            labs[index % 2].restart().await;
        }
        is_done.store(true, SeqCst);
    };
    let clients = join_all((0..MAX_CONCURRENT_OPERATIONS).map(run_client));
    let (results, ()) = tokio::join!(clients, kill_replicas);
    let operations: Vec<_> = results.into_iter().flatten().map(Result::unwrap).collect();
    PATHS.into_iter().for_each(|path| print_outcomes(&operations, path));
    assert!(operations.iter().any(|operation| operation.recovery_time.is_some()));

    let mut run_counts = HashMap::<_, usize>::new();
    for tag in db.runs.tags() {
        if tag.starts_with(b"/lab-") || tag.ends_with(b"/mail") {
            *run_counts.entry(String::from_utf8(tag).unwrap()).or_default() += 1;
        }
    }
    assert!(!run_counts.is_empty());
    run_counts.retain(|_, count| *count > 1);
    assert_eq!(run_counts, HashMap::new(), "plain handlers and `step_once` that ran twice");
    assert_eq!(doubled(db.blobs("SELECT tag AS value FROM lab_effects").await), 0);
}

fn print_outcomes(operations: &[Operation], path: &str) {
    let operations: Vec<_> = operations.iter().filter(|operation| operation.path == path).collect();
    let count =
        |outcome| operations.iter().filter(|operation| operation.outcome == outcome).count();
    let interrupted_count =
        operations.iter().filter(|operation| operation.recovery_time.is_some()).count();
    let decided = operations.iter().filter(|operation| operation.outcome != Outcome::GaveUp);
    let mut times: Vec<_> = decided.filter_map(|operation| operation.recovery_time).collect();
    times.sort();
    println!(
        "{path}: {} operations, {interrupted_count} interrupted, {} unknown, {} gave up; \
         time to the outcome: median {:.1?}, maximum {:.1?}",
        operations.len(),
        count(Outcome::Unknown),
        count(Outcome::GaveUp),
        times.get(times.len() / 2).copied().unwrap_or_default(),
        times.last().copied().unwrap_or_default(),
    );
}
