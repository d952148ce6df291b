//! Spans and metrics. A binary of its own, because the recorder and the subscriber are global.

use std::{collections::BTreeMap, time::Duration};

use actix_web::{App, HttpResponse, test, web};
use actix_web_idempotency::{
    Attempt, Error, Idempotency, Job, Manager, MemoryStore, Principal, Sweep,
};
use metrics_util::debugging::{DebugValue, DebuggingRecorder, Snapshotter};
use tracing_subscriber::fmt::format::FmtSpan;

#[path = "promises/fixture/spy.rs"]
#[expect(dead_code)]
mod spy;

#[actix_web::test]
async fn each_outcome_is_counted_and_traced_with_no_secret() {
    let (recorder, log_file) = (DebuggingRecorder::new(), tempfile::NamedTempFile::new().unwrap());
    let metrics = recorder.snapshotter();
    recorder.install().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    subscriber.with_span_events(FmtSpan::CLOSE).with_writer(log_file.reopen().unwrap()).init();

    let store = spy::Spy::new();
    let idempotency = Idempotency::builder(store.clone(), Principal::trusted_header("x-user"));
    let idempotency = idempotency.max_response_bytes(20).build().unwrap();
    let echo = web::to(async |body: String| HttpResponse::Created().body(body));
    let app = test::init_service(App::new().wrap(idempotency).default_service(echo)).await;
    let post = async |key, body| {
        let request = test::TestRequest::post().insert_header(("x-user", "secret-user"));
        let request = request.insert_header(("idempotency-key", key)).set_payload(body);
        test::call_service(&app, request.to_request()).await;
    };
    post("secret-1", "secret-body").await;
    post("secret-1", "secret-body").await;
    post("secret-1", "secret-other").await;
    post("secret-2", "a secret body over the cap").await;
    store.fail_claims(true);
    post("secret-3", "").await;
    store.fail_claims(false);

    // An owner that cannot renew or record is overtaken, and learns so later.
    let jobs = || Manager::builder(store.clone()).namespace("jobs").lease(Duration::from_secs(1));
    let owner = jobs().record_grace(Duration::ZERO).build().unwrap();
    let rival = jobs().on_abandoned(actix_web_idempotency::Abandoned::RunAgain);
    let rival = rival.wait_for_original(Duration::from_secs(60)).build().unwrap();
    store.fail_changes(true);
    owner.run(Job::new("secret-4"), async |_| ()).await.unwrap();
    rival.run(Job::new("secret-4"), async |_| store.fail_changes(false)).await.unwrap();
    owner.drain().await;

    let brief = MemoryStore::new();
    let manager = Manager::builder(brief.clone())
        .namespace("jobs")
        .ttl(Duration::from_millis(1))
        .build()
        .unwrap();
    manager.run(Job::new("secret-5"), async |_| ()).await.unwrap();
    while Sweep::new().run(&brief).await.unwrap().deleted == 0 {}

    let counts = read(&metrics);
    for (name, count) in [
        ("requests executed", 2),
        ("requests executed jobs", 3),
        ("requests replayed", 1),
        ("requests key_reused", 1),
        ("requests store_unavailable", 1),
        ("requests outcome_unknown", 0),
        ("bodies_omitted", 1),
        ("record_failures jobs", 1),
        ("takeovers jobs", 1),
        ("claims_lost jobs", 1),
        ("swept", 1),
        ("store_seconds take_over jobs", 1),
    ] {
        assert_eq!(counts.get(name), Some(&count), "{name} in {counts:?}");
    }
    assert!(counts["store_errors"] == 1 && counts["store_errors jobs"] >= 1);

    let log = std::fs::read_to_string(&log_file).unwrap();
    let spans: Vec<_> = log.lines().filter(|line| line.contains("close")).collect();
    assert_eq!(spans.len(), 8, "{log}");
    assert!(spans.iter().all(|span| span.contains("record_id=") && span.contains("outcome=")));
    assert!(!log.contains("secret"), "{log}");

    steps_and_unknown_outcomes_are_counted(&metrics).await;
    work_that_a_stop_leaves_unfinished_is_logged(&log_file).await;
}

async fn steps_and_unknown_outcomes_are_counted(metrics: &Snapshotter) {
    let store = MemoryStore::new();
    let jobs = || Manager::builder(store.clone()).namespace("steps").build().unwrap();
    let work = async |job: Attempt<()>| {
        job.step_read("price", async || Ok::<_, Error>(1)).await?;
        if job.attempt() == 1 {
            return Err(Error::TimedOut);
        }
        job.step_once("mail", async || Err(Error::TimedOut)).await
    };
    let first = jobs();
    for _ in 0..2 {
        first.try_run(Job::new("k"), work).await.unwrap().unwrap_err();
    }
    let counts = read(metrics);
    assert_eq!((counts["steps_run steps"], counts["steps_skipped steps"]), (2, 1));

    // A replica reads the gauge as it starts, with no retry needed.
    let _second = jobs();
    let gauge = async {
        while read(metrics).get("outcomes_unknown") != Some(&1) {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), gauge).await.unwrap();
}

async fn work_that_a_stop_leaves_unfinished_is_logged(log: &tempfile::NamedTempFile) {
    let logged = |text| std::fs::read_to_string(log).unwrap().matches(text).count();
    for drains in [true, false] {
        // The handler runs on a task of its own, which ends with its runtime.
        let worker = std::thread::spawn(move || {
            actix_web::rt::System::new().block_on(async {
                let settings = Idempotency::builder(MemoryStore::new(), Principal::single_tenant());
                let idempotency = settings.drain_timeout(Duration::from_millis(1)).build().unwrap();
                let (started, mut has_started) = tokio::sync::mpsc::unbounded_channel();
                let hang = web::to(move || {
                    started.send(()).unwrap();
                    std::future::pending::<String>()
                });
                let app = App::new().wrap(idempotency.clone()).default_service(hang);
                let app = test::init_service(app).await;
                let request = test::TestRequest::post().insert_header(("idempotency-key", "k"));
                tokio::select! {
                    _ = test::call_service(&app, request.to_request()) => panic!("it hangs"),
                    _ = has_started.recv() => {}
                }
                if drains {
                    idempotency.drain().await;
                }
            })
        });
        worker.join().unwrap();
        assert_eq!(logged("keyed operations unfinished"), 1);
        assert_eq!(logged("with no drain"), usize::from(!drains));
    }
}

/// Each metric by its name and labels.
fn read(metrics: &Snapshotter) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for (key, _, _, value) in metrics.snapshot().into_vec() {
        let name = key.key().name().trim_start_matches("idempotency_");
        let name = key
            .key()
            .labels()
            .fold(name.to_owned(), |name, label| format!("{name} {}", label.value()).trim().into());
        counts.insert(
            name,
            match value {
                DebugValue::Counter(count) => count as usize,
                DebugValue::Histogram(samples) => samples.len(),
                DebugValue::Gauge(value) => value.0 as usize,
            },
        );
    }
    counts
}
