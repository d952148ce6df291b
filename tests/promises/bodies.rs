//! Request bodies: intact for the handler, and refused past a limit.

use std::{collections::HashMap, io::Write, task::Poll};

use actix_multipart::Multipart;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::multipart::{Form, Part};
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;

use crate::fixture::*;

on_databases!(new [sqlite]: sixteen_large_uploads_stay_out_of_memory, a_failed_spool_is_a_503);

fn noise(length: usize) -> Bytes {
    let period: Vec<u8> = (0..251).collect();
    Bytes::from(period.repeat(length / 251 + 1)).slice(..length)
}

fn hash(body: &[u8]) -> String {
    hex::encode(Sha256::digest(body))
}

#[tokio::test]
async fn a_body_is_the_same_however_it_travels() {
    let app = App::start(on_memory());
    let http2 = Call::client().http2_prior_knowledge().build().unwrap();
    for length in [0, 1, 1 << 20, (1 << 20) + 1, 3_333_333] {
        let (body, call) = (noise(length), app.post("/", length));
        let chunks: Vec<Result<_, std::io::Error>> =
            body.chunks(70_001).map(|chunk| Ok(body.slice_ref(chunk))).collect();
        let chunked = call
            .request(&Call::client().build().unwrap())
            .body(reqwest::Body::wrap_stream(stream::iter(chunks)));
        let first = Reply::read(chunked.send().await.unwrap()).await.unwrap().ran(201);
        assert_eq!(first.json()["sha256"], hash(&body));
        let call = call.body(body.clone());
        call.send().await.replays(&first);
        let over_http2 = async |call: &Call| {
            Reply::read(call.request(&http2).send().await.unwrap()).await.unwrap()
        };
        over_http2(&call).await.replays(&first);
        let fresh = over_http2(&call.with("x-user", "bob")).await.ran(201);
        assert_eq!(fresh.json()["sha256"], hash(&body));
        call.body([&body[..], b"!"].concat()).send().await.rejected(422, "key_reused");
    }
}

#[tokio::test]
async fn expect_continue_is_answered() {
    let app = App::start(on_memory());
    let mut socket = app
        .post("/", "k")
        .with("expect", "100-continue")
        .send_head(b"/", "content-length: 3")
        .await;
    assert_eq!(Reply::from_socket(&mut socket).await.status, 100);
    socket.write_all(b"abc").await.unwrap();
    assert_eq!(Reply::from_socket(&mut socket).await.ran(201).json()["sha256"], hash(b"abc"));
}

#[tokio::test]
async fn extractors_get_the_body_compressed_or_not() {
    type Fields = HashMap<String, String>;
    let idempotency = on_memory().build().unwrap();
    let app = App::with(move |app| {
        let routes = web::scope("")
            .route("/json", web::to(async |json: web::Json<Fields>| json["a"].clone()))
            .route("/form", web::to(async |form: web::Form<Fields>| form["a"].clone()))
            .route("/bytes", web::to(async |bytes: Bytes| bytes));
        app.service(routes.wrap(idempotency.clone()));
    });
    for (path, kind, body) in [
        ("/json", "application/json", r#"{"a":"é"}"#),
        ("/form", "application/x-www-form-urlencoded", "a=%C3%A9"),
        ("/bytes", "text/plain", "é"),
    ] {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(body.as_bytes()).unwrap();
        let compressed =
            app.post(path, "gzip").with("content-encoding", "gzip").body(gzip.finish().unwrap());
        for call in [app.post(path, "plain").body(body), compressed] {
            let first = call.with("content-type", kind).send().await.ran(200);
            assert_eq!(first.body, "é");
            call.with("content-type", kind).send().await.replays(&first);
        }
    }
}

#[tokio::test]
async fn multipart_counts_by_its_parts() {
    async fn hash_parts(mut form: Multipart) -> actix_web::Result<String> {
        let mut all = Vec::new();
        while let Some(part) = form.try_next().await? {
            all.extend(part.try_collect::<Vec<_>>().await?.concat());
        }
        Ok(hash(&all))
    }
    let (app, client) =
        (App::serving(on_memory(), || web::to(hash_parts)), Call::client().build().unwrap());
    for length in [10, 2 << 20] {
        // Each form picks a boundary of its own.
        let send = async |file: &[u8], name: &'static str| {
            let form = Form::new()
                .text("note", "hi")
                .part("file", Part::bytes(file.to_vec()).file_name(name));
            let request = app.post("/", length).request(&client).multipart(form);
            Reply::read(request.send().await.unwrap()).await.unwrap()
        };
        let mut file = noise(length).to_vec();
        let first = send(&file, "a.bin").await.ran(200);
        assert_eq!(first.body, hash(&[b"hi", &file[..]].concat()));
        send(&file, "a.bin").await.replays(&first);
        send(&file, "b.bin").await.rejected(422, "key_reused");
        file[length / 2] ^= 1;
        send(&file, "a.bin").await.rejected(422, "key_reused");
    }
    let malformed = app.post("/", "bad").with("content-type", "multipart/form-data; boundary=b");
    let first = malformed.body("--b\r\nno end").send().await.ran(400);
    malformed.body("--b\r\nno end").send().await.replays(&first);
    malformed.body("--b\r\nno End").send().await.rejected(422, "key_reused");
}

#[tokio::test]
async fn a_body_past_a_limit_is_refused_with_no_claim() {
    let store = Spy::new();
    let app =
        App::start(settings(store.clone()).max_request_bytes(100).body_timeout(ms(500), ms(1_000)));
    let call = app.post("/", "k");
    let mut declared = call.send_head(b"/", "content-length: 101").await;
    Reply::from_socket(&mut declared).await.rejected(413, "body_too_large");

    let mut chunked = call.send_head(b"/", "transfer-encoding: chunked").await;
    chunked.write_all(format!("65\r\n{}\r\n", "x".repeat(101)).as_bytes()).await.unwrap();
    Reply::from_socket(&mut chunked).await.rejected(413, "body_too_large");

    let mut idle = call.send_head(b"/", "content-length: 9").await;
    Reply::from_socket(&mut idle).await.rejected(408, "body_timeout");

    let mut trickle = call.send_head(b"/", "content-length: 100").await;
    while tokio::time::timeout(ms(100), trickle.peek(&mut [0])).await.is_err() {
        trickle.write_all(b"x").await.unwrap();
    }
    Reply::from_socket(&mut trickle).await.rejected(408, "body_timeout");

    let mut cut = call.send_head(b"/", "content-length: 9").await;
    cut.write_all(b"half").await.unwrap();
    cut.shutdown().await.unwrap();
    Reply::from_socket(&mut cut).await.rejected(400, "body_incomplete");

    assert_eq!(store.begins(), 0);
    call.body(noise(100)).send().await.ran(201);
}

#[tokio::test]
async fn bodies_share_one_budget_and_give_it_back() {
    // The handler meets the test here twice: as it starts, and before it ends.
    let meeting = Arc::new(tokio::sync::Barrier::new(2));
    let met = meeting.clone();
    let handler = move |request: actix_web::HttpRequest, _body: Bytes| {
        let meeting = met.clone();
        async move {
            for _ in (0..2).filter(|_| request.path() == "/holds") {
                meeting.wait().await;
            }
            HttpResponse::Created().finish()
        }
    };
    let app = App::serving(on_memory().max_buffered_bytes(1_000), move || web::to(handler.clone()));
    let holder = app.post("/holds", "k").with("x-user", "bob").body(noise(600)).spawn();
    meeting.wait().await;
    let call = app.post("/", "k").body(noise(600));
    call.send().await.rejected(503, "overloaded");
    meeting.wait().await;
    holder.await.unwrap().unwrap().ran(201);
    call.send().await.ran(201);
}

#[tokio::test]
async fn a_body_that_a_response_keeps_counts_against_the_budget() {
    let keeps = async |body: web::Payload| {
        let never = stream::pending();
        HttpResponse::Ok().streaming(never.chain(body))
    };
    for size in [600, 2 << 20] {
        let app =
            App::serving(on_memory().max_buffered_bytes(size * 3 / 2), move || web::to(keeps));
        let _first = app.post("/", "first").body(noise(size)).open().await.unwrap();
        let mut second =
            app.post("/", "second").send_head(b"/", &format!("content-length: {size}")).await;
        Reply::from_socket(&mut second).await.rejected(503, "overloaded");
    }
}

#[tokio::test]
async fn a_body_that_a_response_has_read_is_given_back() {
    let reads = async |mut body: web::Payload| {
        let echo = stream::poll_fn(move |cx| match body.poll_next_unpin(cx) {
            Poll::Ready(None) => Poll::Pending,
            chunk => chunk,
        });
        HttpResponse::Ok().streaming(echo)
    };
    let app = App::serving(on_memory().max_buffered_bytes(1_000), move || web::to(reads));
    let send = async |key| app.post("/", key).body(noise(600)).open().await.unwrap();
    let _first = send("first").await;
    eventually("there is room", async || send("second").await.status() == 200).await;
}

async fn sixteen_large_uploads_stay_out_of_memory(db: Database) {
    let (lab, body) = (Lab::start(&db).await, noise(20 << 20));
    let (before, wanted) = (lab.peak_mib(), hash(&body));
    let upload = async |n| lab.post("/lab", n).body(body.clone()).send().await.ran(201);
    for reply in join_all((0..16).map(upload)).await {
        assert_eq!(reply.json()["sha256"], wanted);
    }
    assert!(lab.peak_mib() - before < 64.0, "{before} MiB grew to {}", lab.peak_mib());
}

async fn a_failed_spool_is_a_503(db: Database) {
    let lab = Lab::with(&db, &[("TMPDIR", &format!("{}.missing", db.url))]).await;
    lab.post("/lab", "k").body(noise((1 << 20) + 1)).send().await.rejected(503, "overloaded");
    assert_eq!(db.records("TRUE").await, 0);
}
