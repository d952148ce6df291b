//! The handler, and the headers that steer it.

use std::{fs::File, io::Write, str::FromStr, time::Duration};

use actix_web::{
    Error, HttpRequest, HttpResponse,
    http::StatusCode,
    rt::time::sleep,
    web::{Bytes, Data, Payload},
};
use actix_web_idempotency::{Claim, IdempotencyKey, Isolation};
use futures_util::{StreamExt, stream};
use sha2::{Digest, Sha256};

use crate::effects::Effects;

pub(crate) struct Runs(pub(crate) Option<File>);

impl Runs {
    pub(crate) fn note(&self, line: &[u8]) -> std::io::Result<()> {
        self.0.as_ref().map_or(Ok(()), |mut file| file.write_all(&[line, b"\n"].concat()))
    }
}

pub(crate) fn header<T: FromStr>(request: &HttpRequest, name: &str) -> Option<T> {
    request.headers().get(name)?.to_str().ok()?.parse().ok()
}

pub(crate) async fn bench(_body: Bytes) -> HttpResponse {
    bench_answer()
}

/// The pool of `/bench/tx` and `/bare/tx`.
pub(crate) struct BenchPool(pub(crate) Effects);

pub(crate) async fn bench_tx(
    _body: Bytes,
    claim: Claim,
    pool: Data<BenchPool>,
) -> Result<HttpResponse, Error> {
    pool.0.insert_and(&claim, "bench", async { bench_answer() }).await
}

pub(crate) async fn bare_tx(_body: Bytes, pool: Data<BenchPool>) -> Result<HttpResponse, Error> {
    pool.0.insert_unprotected("bare").await.map(|()| bench_answer())
}

fn bench_answer() -> HttpResponse {
    const ANSWER: [u8; 300] = {
        let mut answer = [b'x'; 300];
        answer.split_at_mut(7).0.copy_from_slice(br#"{"id":""#);
        answer.split_at_mut(298).1.copy_from_slice(br#""}"#);
        answer
    };
    HttpResponse::Created().content_type("application/json").body(Bytes::from_static(&ANSWER))
}

pub(crate) async fn steered(
    request: HttpRequest,
    body: Payload,
    claim: Claim,
    runs: Data<Runs>,
) -> Result<HttpResponse, Error> {
    let digest = start(&request, body, &claim, &runs).await?;
    Ok(finish(&request, &digest).await)
}

pub(crate) async fn in_transaction(
    request: HttpRequest,
    body: Payload,
    mut claim: Claim,
    runs: Data<Runs>,
    effects: Data<Effects>,
) -> Result<HttpResponse, Error> {
    let digest = start(&request, body, &claim, &runs).await?;
    if request.headers().contains_key("x-serializable") {
        claim = claim.isolation(Isolation::Serializable);
    }
    let tag: String = header(&request, "x-tag").unwrap_or_default();
    effects.insert_and(&claim, &tag, finish(&request, &digest)).await
}

pub(crate) async fn in_own_transaction(
    request: HttpRequest,
    body: Payload,
    claim: Claim,
    runs: Data<Runs>,
    effects: Data<Effects>,
) -> Result<HttpResponse, Error> {
    let digest = start(&request, body, &claim, &runs).await?;
    let tag: String = header(&request, "x-tag").unwrap_or_default();
    let serializable = request.headers().contains_key("x-serializable");
    effects.insert_in_own_transaction(&claim, &tag, serializable, finish(&request, &digest)).await
}

/// Hashes the body, obeys `X-Decide`, and notes the run under its `X-Tag`.
async fn start(
    request: &HttpRequest,
    mut body: Payload,
    claim: &Claim,
    runs: &Runs,
) -> Result<String, Error> {
    let mut digest = Sha256::new();
    while let Some(chunk) = body.next().await {
        digest.update(chunk?);
    }
    decide(request, claim).await?;
    runs.note(request.headers().get("x-tag").map_or(&[], |tag| tag.as_bytes()))?;
    Ok(hex::encode(digest.finalize()))
}

pub(crate) async fn decide(request: &HttpRequest, claim: &Claim) -> Result<(), Error> {
    match header::<String>(request, "x-decide").as_deref() {
        Some("record") => claim.forbid_rerun().await?,
        Some("release") => claim.release(),
        _ => {}
    }
    Ok(())
}

/// Obeys `X-Wait-For` and `X-Sleep-Ms`.
pub(crate) async fn pause(request: &HttpRequest) {
    if let Some(file) = header::<std::path::PathBuf>(request, "x-wait-for") {
        // So that a test can tell how many wait.
        let _ = File::create(file.with_extension(IdempotencyKey::random().to_string()));
        while !file.exists() {
            sleep(Duration::from_millis(5)).await;
        }
    }
    if let Some(millis) = header(request, "x-sleep-ms").filter(|&millis| millis > 0) {
        sleep(Duration::from_millis(millis)).await;
    }
}

/// Obeys `X-Sleep-Ms` and `X-Panic`, and answers as `X-Status`, `X-Reply`, `X-Size`,
/// `X-Chunk-Ms` and `X-Break` say.
async fn finish(request: &HttpRequest, digest: &str) -> HttpResponse {
    pause(request).await;
    assert!(!request.headers().contains_key("x-panic"), "X-Panic asks for this");

    let status = header(request, "x-status").unwrap_or(StatusCode::CREATED);
    let mut response = HttpResponse::build(status);
    response.content_type("application/json");
    for reply in request.headers().get_all("x-reply") {
        let mut halves = reply.as_bytes().splitn(2, |&byte| byte == b':').map(<[u8]>::trim_ascii);
        match (halves.next().unwrap_or_default(), halves.next().unwrap_or_default()) {
            header if header.0.eq_ignore_ascii_case(b"content-type") => {
                response.insert_header(header)
            }
            header => response.append_header(header),
        };
    }
    if status == StatusCode::NO_CONTENT {
        return response.finish();
    }

    let json = format!(r#"{{"run":"{}","sha256":"{digest}"}}"#, IdempotencyKey::random());
    let size = header(request, "x-size").unwrap_or(0).max(json.len());
    // Bytes `from..to` of the JSON, padded with spaces.
    let piece = move |from: usize, to: usize| {
        let mut piece = json.as_bytes()[from.min(json.len())..to.min(json.len())].to_vec();
        piece.resize(to - from, b' ');
        Bytes::from(piece)
    };
    let Some(pause) = header(request, "x-chunk-ms").map(Duration::from_millis) else {
        return response.body(piece(0, size));
    };
    let breaks = request.headers().contains_key("x-break");
    // A large chunk goes out in blocks, so that the fixture's own memory stays flat.
    const BLOCK: usize = 256 << 10;
    let blocks = (0..4).flat_map(move |chunk| {
        let (from, to) = (size * chunk / 4, size * (chunk + 1) / 4);
        (from..to)
            .step_by(BLOCK)
            .map(move |start| (chunk > 0 && start == from, start, to.min(start + BLOCK)))
    });
    response.streaming(stream::iter(blocks).then(move |(follows_pause, from, to)| {
        let block = piece(from, to);
        async move {
            if follows_pause {
                sleep(pause).await;
            }
            if follows_pause && breaks { Err("X-Break asks for this") } else { Ok(block) }
        }
    }))
}
