//! Responses whose body is a stream.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use actix_web::body::SizedStream;
use actix_web_idempotency::{Exchange, Job, Manager, Recording};
use bytes::Bytes;
use diesel_async::{AsyncConnection, AsyncPgConnection};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::fixture::*;

on_databases!(new [sqlite]: a_gibibyte_streams_in_flat_memory);
on_databases!(new [sqlite, postgres, mysql]: a_stream_whose_process_dies_replays_without_its_body);
on_databases!(new [postgres]:
    a_transactions_unrecorded_stream_is_finished_without_its_caller,
    a_stream_that_was_rolled_back_is_dropped_with_its_caller,
);

#[tokio::test]
async fn a_stream_arrives_chunk_by_chunk_and_holds_its_key() {
    let app = App::start(on_memory());
    let call = app.post("/", "k");
    let mut first = call.with("x-chunk-ms", 600_000).open().await.unwrap();
    assert!(first.chunk().await.unwrap().unwrap().starts_with(b"{\"run\""));
    call.send().await.rejected(409, "request_in_flight");
}

#[tokio::test]
async fn a_broken_stream_is_never_replayed_in_part() {
    let app = App::start(on_memory());
    let call = app.post("/", "k");
    call.with("x-chunk-ms", 10).with("x-break", 1).try_send().await.unwrap_err();
    call.send().await.replays_without_body(201);
    assert_eq!(app.runs.of("k"), 1);
}

#[tokio::test]
async fn a_stream_whose_caller_leaves_is_read_on_for_one_lease() {
    let app = App::start(on_memory().idle_timeout(LEASE));
    let leave = async |call: Call| {
        let mut socket = call.send_head(b"/", "content-length: 0").await;
        assert_eq!(Reply::from_socket(&mut socket).await.status, 201);
        socket.set_zero_linger().unwrap();
        drop(socket);
        call.body("").until_settled().await
    };
    let replay = leave(app.post("/", "brief").with("x-chunk-ms", 50)).await.replayed(201);
    assert!(replay.json()["sha256"].is_string());
    leave(app.post("/", "endless").with("x-chunk-ms", 600_000)).await.replays_without_body(201);
}

async fn a_stream_whose_process_dies_replays_without_its_body(db: Database) {
    let mut lab = Lab::start(&db).await;
    let calls = ["/lab", "/tx"].map(|path| lab.post(path, path).with("x-chunk-ms", 600_000));
    let _heads = [calls[0].open().await.unwrap(), calls[1].open().await.unwrap()];
    lab.restart().await;
    for call in calls {
        call.until_settled().await.replays_without_body(201);
    }
    assert_eq!((db.runs.of("/lab"), db.runs.of("/tx"), db.effects("/tx").await), (1, 1, 1));
}

async fn a_gibibyte_streams_in_flat_memory(db: Database) {
    let lab = Lab::start(&db).await;
    let (call, before) =
        (lab.post("/lab", "k").with("x-size", 1 << 30).with("x-chunk-ms", 0), lab.peak_mib());
    let chunks = call.open().await.unwrap().bytes_stream();
    assert_eq!(chunks.fold(0, async |sum, chunk| sum + chunk.unwrap().len()).await, 1 << 30);
    assert!(lab.peak_mib() - before < 32.0, "{before} MiB grew to {}", lab.peak_mib());
    call.send().await.replays_without_body(201);
}

/// Twenty slow chunks of ten bytes, and then an effect.
fn lines_then_effect(sized: bool, effects: &Arc<AtomicUsize>) -> HttpResponse {
    let effects = Arc::clone(effects);
    let lines = stream::iter(0..=20).filter_map(move |line| {
        let effects = Arc::clone(&effects);
        async move {
            tokio::time::sleep(ms(10)).await;
            effects.fetch_add(usize::from(line == 20), SeqCst);
            (line < 20).then_some(Ok::<_, Infallible>(Bytes::from("a line ...")))
        }
    });
    match sized {
        true => HttpResponse::Created().body(SizedStream::new(200, lines)),
        false => HttpResponse::Created().streaming(lines),
    }
}

fn endless_stream<T: 'static>(kept: T) -> HttpResponse {
    HttpResponse::Created().streaming(stream::unfold(kept, async |kept| {
        tokio::time::sleep(ms(10)).await;
        Some((Ok::<_, Infallible>(Bytes::from("more")), kept))
    }))
}

fn without_bodies(settings: IdempotencyBuilder) -> IdempotencyBuilder {
    settings.recordable(|_: &Exchange<'_>| Recording::WithoutBody)
}

#[tokio::test]
async fn a_stream_is_finished_without_its_caller_whatever_is_recorded() {
    for sized in [false, true] {
        for settings in
            [on_memory(), on_memory().max_response_bytes(15), without_bodies(on_memory())]
        {
            let effects = Arc::new(AtomicUsize::new(0));
            let counted = Arc::clone(&effects);
            let handler = move || std::future::ready(lines_then_effect(sized, &counted));
            let app = App::serving(settings, move || web::to(handler.clone()));
            drop(app.post("/", "leaves").open().await.unwrap());
            eventually("the stream ends", async || effects.load(SeqCst) == 1).await;
            assert_eq!(app.post("/", "stays").send().await.ran(201).body.len(), 200);
        }
    }
}

async fn a_transactions_unrecorded_stream_is_finished_without_its_caller(db: Database) {
    let effects = Arc::new(AtomicUsize::new(0));
    let (url, counted) = (db.url.clone(), Arc::clone(&effects));
    let handler = move |claim: Claim| {
        let (url, response) = (url.clone(), lines_then_effect(false, &counted));
        async move {
            let mut connection = AsyncPgConnection::establish(&url).await.unwrap();
            let work = async |_: &mut _| Ok::<_, diesel::result::Error>(response);
            claim.transaction(&mut connection, work).await.unwrap()
        }
    };
    let app =
        App::serving(without_bodies(settings(db.store().await)), move || web::to(handler.clone()));
    drop(app.post("/", "k").open().await.unwrap());
    eventually("the stream ends", async || effects.load(SeqCst) == 1).await;
}

async fn a_stream_that_was_rolled_back_is_dropped_with_its_caller(db: Database) {
    let (url, (alive, mut dropped)) =
        (db.url.clone(), tokio::sync::mpsc::unbounded_channel::<()>());
    let alive = Arc::new(parking_lot::Mutex::new(Some(alive)));
    let handler = move |claim: Claim| {
        let (url, alive) = (url.clone(), alive.lock().take());
        async move {
            let mut connection = AsyncPgConnection::establish(&url).await.unwrap();
            let mut response = endless_stream(alive);
            *response.status_mut() = actix_web::http::StatusCode::BAD_GATEWAY;
            let work = async |_: &mut _| Ok::<_, diesel::result::Error>(response);
            claim.transaction(&mut connection, work).await.unwrap()
        }
    };
    let settings = settings(db.store().await).lease(PATIENCE * 2);
    let app = App::serving(settings, move || web::to(handler.clone()));
    drop(app.post("/", "k").open().await.unwrap());
    assert_eq!(tokio::time::timeout(PATIENCE, dropped.recv()).await, Ok(None));
}

#[tokio::test]
async fn a_stream_may_start_jobs_during_a_drain() {
    let manager = Manager::builder(MemoryStore::new()).namespace("jobs").build().unwrap();
    manager.drain().await;
    let handler = move || {
        let manager = manager.clone();
        let job = async move { manager.run(Job::new("line"), async |_| 7).await };
        let line = stream::once(job).map_ok(|done| Bytes::from(done.value.to_string()));
        std::future::ready(HttpResponse::Created().streaming(line))
    };
    for settings in [on_memory(), without_bodies(on_memory())] {
        let handler = handler.clone();
        let app = App::serving(settings, move || web::to(handler.clone()));
        assert_eq!(app.post("/", "k").send().await.ran(201).body, "7");
    }
}

#[tokio::test]
async fn a_drain_waits_for_an_unrecorded_stream() {
    let (store, effects) = (MemoryStore::new(), Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&effects);
    let handler = move || std::future::ready(lines_then_effect(false, &counted));
    let app =
        App::serving(without_bodies(settings(store.clone())), move || web::to(handler.clone()));
    drop(app.post("/", "k").open().await.unwrap());
    settings(store).build().unwrap().drain().await;
    assert_eq!(effects.load(SeqCst), 1);
}

#[tokio::test]
async fn an_endless_stream_keeps_one_place_until_its_caller_leaves_or_its_time_is_up() {
    let endless = async |body: String| match &*body {
        "brief" => HttpResponse::Created().finish(),
        _ => endless_stream(()),
    };
    let lease = || on_memory().idle_timeout(LEASE).max_running(2).max_response_bytes(20);
    for (settings, leaves) in [(lease(), true), (lease().handler_timeout(LEASE * 3), false)] {
        let app = App::serving(settings, move || web::to(endless));
        let first = app.post("/", "first").open().await.unwrap();
        let second = app.post("/", "second").with("x-user", "bob").open().await.unwrap();
        assert_eq!(second.status(), 201);
        let third = app.post("/", "third").with("x-user", "cy").body("brief");
        third.send().await.rejected(503, "overloaded");
        let _stay = (!leaves).then_some([first, second]);
        third.until_settled().await.ran(201);
    }
}

#[tokio::test]
async fn tiny_chunks_arrive_in_order_on_both_sides_of_the_cap() {
    let numbers = || (0..100_000_u32).map(|n| Bytes::copy_from_slice(&n.to_be_bytes()));
    let handler = move || async move {
        HttpResponse::Created().streaming(stream::iter(numbers().map(Ok::<_, Infallible>)))
    };
    for cap in [1 << 20, 200_002] {
        let app = App::serving(on_memory().max_response_bytes(cap), move || web::to(handler));
        let (first, replay) = (app.post("/", "k").send().await, app.post("/", "k").send().await);
        assert!(first.body == numbers().collect::<Vec<_>>().concat());
        match cap > first.body.len() {
            true => replay.replays(&first),
            false => replay.replays_without_body(201),
        }
    }
}
