//! Time and allocations for one call of each interface, with no database server.

use std::{alloc::System, process::Command, time::Instant};

use actix_web::{App, HttpResponse, HttpServer, test, web};
use actix_web_idempotency::{
    Error, Fingerprint, Idempotency, IdempotencyKey, Job, Manager, MemoryStore, Principal,
    client::{KeyLayer, RetryLayer},
};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const ROUNDS: usize = 7;

/// Prints the median round. `call` gets a number that it has not had before.
async fn measure(label: &str, calls: usize, mut call: impl AsyncFnMut(usize)) {
    let mut rounds = Vec::new();
    for round in 0..ROUNDS {
        let (region, started) = (Region::new(ALLOCATOR), Instant::now());
        for n in 0..calls {
            call(round * calls + n).await;
        }
        let change = region.change();
        rounds.push((started.elapsed(), change.allocations + change.reallocations));
    }
    rounds.sort();
    let (time, allocations) = rounds[ROUNDS / 2];
    println!(
        "| {label} | {:.1} | {} |",
        time.as_secs_f64() * 1e6 / calls as f64,
        allocations / calls
    );
}

async fn answer(size: web::Path<usize>, _body: web::Bytes) -> HttpResponse {
    static FILLER: [u8; 1 << 23] = [b'7'; 1 << 23];
    HttpResponse::Created().content_type("application/json").body(&FILLER[..*size])
}

async fn middleware() {
    let builder = || Idempotency::builder(MemoryStore::new(), Principal::trusted_header("x-user"));
    let found = builder().key_from(|request, _| request.headers().get("x-event-id-here").cloned());
    let headers = builder().fingerprint(Fingerprint::raw().with_headers(["x-user", "accept"]));
    let app = App::new()
        .route("/ours/{size}", web::post().to(answer).wrap(builder().build().unwrap()))
        .route("/from/{size}", web::post().to(answer).wrap(found.build().unwrap()))
        .route("/head/{size}", web::post().to(answer).wrap(headers.build().unwrap()))
        .route("/bare/{size}", web::post().to(answer));
    let app = test::init_service(app).await;
    for (label, path, header) in [
        ("Request, unwrapped", "/bare/300", "x-not-a-key-here"),
        ("Request, no key", "/ours/300", "x-not-a-key-here"),
        ("Request, first use of a key", "/ours/300", "idempotency-key"),
        ("Request, replay", "/ours/300", "idempotency-key"),
        ("Request, first use, `key_from`", "/from/300", "x-event-id-here"),
        ("Request, first use, `with_headers`", "/head/300", "idempotency-key"),
    ] {
        measure(label, 20_000, async |n| {
            let request = test::TestRequest::post().uri(path).set_payload(&[b'x'; 250][..]);
            let request = request.insert_header(("x-user", "ann")).insert_header((header, n));
            assert_eq!(test::call_service(&app, request.to_request()).await.status(), 201);
        })
        .await;
    }
}

async fn manager() {
    for (size, calls) in [(10, 20_000), (900_000, 50)] {
        let (manager, value) = (
            Manager::builder(MemoryStore::new()).namespace("jobs").build().unwrap(),
            "x".repeat(size),
        );
        for (kind, replayed) in [("first run", false), ("replay", true)] {
            measure(&format!("`Manager`, {kind}, {size} bytes"), calls, async |n| {
                let done = manager.run(Job::new(n.to_be_bytes()), async |_| value.clone()).await;
                assert_eq!(done.unwrap().replayed, replayed);
            })
            .await;
        }
    }
}

async fn steps() {
    for (steps, calls) in [(3, 5_000), (1_000, 10)] {
        let manager = Manager::builder(MemoryStore::new()).namespace("jobs").build().unwrap();
        measure(&format!("`Manager`, {steps} outside steps"), calls, async |n| {
            let work = manager.try_run(Job::new(n.to_be_bytes()), async |attempt| {
                for step in 0..steps {
                    attempt.step_once(&step.to_string(), async || Ok::<_, Error>(step)).await?;
                }
                Ok::<_, Error>(())
            });
            work.await.unwrap().unwrap();
        })
        .await;
    }
}

async fn client() {
    let server = HttpServer::new(|| App::new().route("/{size}", web::post().to(answer)));
    let server = server.workers(1).bind(("127.0.0.1", 0)).unwrap();
    let address = server.addrs()[0];
    tokio::spawn(server.run());
    let plain = || {
        reqwest_middleware::ClientBuilder::new(
            reqwest::Client::builder().no_proxy().build().unwrap(),
        )
    };
    let layered = plain().with(KeyLayer::new()).with(RetryLayer::new());
    let clients = [("no layers", plain().build()), ("both layers", layered.build())];
    for (size, calls) in [(300, 2_000), (7_000_000, 30)] {
        for (kind, client) in &clients {
            measure(&format!("Client on loopback, {kind}, {size} bytes"), calls, async |_| {
                let request = client.post(format!("http://{address}/{size}")).body("{}");
                let response = request.with_extension(IdempotencyKey::random()).send().await;
                assert_eq!(response.unwrap().bytes().await.unwrap().len(), size);
            })
            .await;
        }
    }
}

async fn binary() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["migrate", "sweep"] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_idempotency"));
        command.args([name, "--quiet"]).env("DATABASE_URL", folder.path().join("costs.db"));
        let label = format!("`idempotency {name}` with nothing to do, SQLite");
        measure(&label, 20, async |_| assert!(command.status().unwrap().success())).await;
    }
}

#[actix_web::main]
async fn main() {
    println!("\n| One call | µs | Allocations in this process |\n|---|--:|--:|");
    middleware().await;
    manager().await;
    steps().await;
    client().await;
    binary().await;
}
