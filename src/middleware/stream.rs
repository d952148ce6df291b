//! Sending a streamed body, recording it meanwhile, and finishing it if its caller leaves.
//!
//! A task reads the stream at its own pace, so a slow or absent client delays no record. It
//! holds at most `max_response_bytes`; past that, the client reads the rest itself.

use std::{
    cell::RefCell,
    error::Error,
    future::{pending, poll_fn},
    pin::{Pin, pin},
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use actix_web::{
    HttpResponse,
    body::{BodySize, BoxBody, MessageBody},
};
use bytes::{Bytes, BytesMut};
use futures_util::{FutureExt, future::FusedFuture};
use tokio::{
    sync::mpsc,
    task::{consume_budget, yield_now},
};
use tracing::Instrument;

use crate::{
    engine::{claim::ClaimState, guard::ClaimGuard, seal::Answer, settings::Settings},
    runtime,
};

/// How long a stream that nobody reads may keep its worker from other requests.
const LONGEST_TURN: Duration = Duration::from_millis(1);

type Chunk = Result<Bytes, Box<dyn Error>>;

enum Piece {
    Chunk(Chunk),
    /// The client reads the rest from the [`Source`].
    Rest,
}

/// Takes charge of an answer's stream. With no `head`, its record has no body and is done.
pub(super) fn relay(
    response: HttpResponse,
    guard: ClaimGuard,
    head: Option<Answer>,
    settings: &Settings,
) -> HttpResponse {
    response.map_body(|_, body| {
        let (client, pieces) = mpsc::channel(1);
        let (size, claim) = (body.size(), Arc::clone(&guard.state));
        let source = Source { size, body: Rc::new(RefCell::new(Some(body))), claim };
        let (idle_timeout, cap) = (settings.idle_timeout(), settings.max_response_bytes);
        let pump = Pump { source: source.clone(), client, idle_timeout, cap };
        actix_web::rt::spawn(pump.run(guard, head).in_current_span());
        BoxBody::new(Relay { source, pieces, reads_source: false })
    })
}

/// The handler's stream. It is dropped once it has ended, failed or panicked.
#[derive(Clone)]
struct Source {
    size: BodySize,
    body: Rc<RefCell<Option<BoxBody>>>,
    claim: Arc<ClaimState>,
}

impl Source {
    fn poll_next(&self, cx: &mut Context<'_>) -> Poll<Option<Chunk>> {
        let Some(mut body) = self.body.take() else {
            return Poll::Ready(None);
        };
        let chunk = self.claim.enter(|| Pin::new(&mut body).poll_next(cx));
        if matches!(chunk, Poll::Pending | Poll::Ready(Some(Ok(_)))) {
            self.body.replace(Some(body));
        }
        chunk
    }

    fn has_ended(&self) -> bool {
        self.body.borrow().is_none()
    }

    async fn next(&self) -> Option<Chunk> {
        // A stream that is always ready must not keep other tasks from running.
        consume_budget().await;
        poll_fn(|cx| self.poll_next(cx)).await
    }
}

struct Pump {
    source: Source,
    client: mpsc::Sender<Piece>,
    /// How long the stream is read after its client has disconnected.
    idle_timeout: Duration,
    /// The largest body that is recorded.
    cap: usize,
}

impl Pump {
    async fn run(self, mut guard: ClaimGuard, head: Option<Answer>) {
        let gate = Arc::clone(guard.gate());
        let caller_gone = async {
            self.client.closed().await;
            let _drain_token = gate.block_drain();
            runtime::sleep(self.idle_timeout).await;
            tracing::warn!(
                "dropping an unfinished stream, idle_timeout ({:?}) after its client disconnected",
                self.idle_timeout
            );
        };
        let mut caller_gone = pin!(caller_gone.fuse());
        let unsent = match head {
            Some(head) => self.record(&mut guard, head, caller_gone.as_mut()).await,
            None => Vec::new(),
        };
        let guard = (!self.source.has_ended()).then_some(guard);
        // A caller that reads slowly must not keep its place for longer than a handler may.
        let keep_place = async {
            runtime::sleep(self.source.claim.time_left()).await;
            drop(guard);
            pending().await
        };
        if !caller_gone.is_terminated() {
            tokio::select! {
                biased;
                () = caller_gone => {}
                () = keep_place => {}
                () = self.finish(unsent) => {}
            }
        }
    }

    async fn finish(&self, unsent: Vec<Chunk>) {
        for piece in unsent.into_iter().map(Piece::Chunk).chain([Piece::Rest]) {
            let _ = self.client.send(piece).await;
        }
        // A retry is told that the work is done, and some of it may be in the stream.
        self.client.closed().await;
        let mut turn = Instant::now();
        while self.source.next().await.is_some() {
            if turn.elapsed() > LONGEST_TURN {
                yield_now().await;
                turn = Instant::now();
            }
        }
    }

    /// Reads and sends until the body is recorded or omitted. Returns what the client is owed.
    async fn record(
        &self,
        guard: &mut ClaimGuard,
        head: Answer,
        caller_gone: impl Future,
    ) -> Vec<Chunk> {
        let mut deadline = pin!(runtime::timeout(self.source.claim.time_left(), caller_gone));
        let (mut copy, mut sent) = (BytesMut::new(), 0);
        let (whole_length, last) = loop {
            let chunk = tokio::select! {
                biased;
                _ = &mut deadline => break (None, None),
                // What a slow client has missed goes as one chunk, however many it came in.
                Ok(room) = self.client.reserve(), if sent < copy.len() => {
                    room.send(Piece::Chunk(Ok(Bytes::copy_from_slice(&copy[sent..]))));
                    sent = copy.len();
                    continue;
                }
                chunk = self.source.next() => chunk,
            };
            match chunk {
                Some(Ok(chunk)) if copy.len() + chunk.len() <= self.cap => {
                    copy.extend_from_slice(&chunk)
                }
                Some(oversized_or_broken) => break (None, Some(oversized_or_broken)),
                None => break ((self.source.size == BodySize::Stream).then_some(copy.len()), None),
            }
            // The client has a sized body at its last byte, so that chunk waits for the record.
            if let BodySize::Sized(size) = self.source.size
                && copy.len() as u64 >= size
            {
                break (Some(size as usize), None);
            }
        };
        let copy = copy.freeze();
        guard
            .finish(Some(Answer { body: whole_length.map(|length| copy.slice(..length)), ..head }))
            .await;
        (sent < copy.len()).then(|| Ok(copy.slice(sent..))).into_iter().chain(last).collect()
    }
}

/// The body that the server sees.
struct Relay {
    source: Source,
    pieces: mpsc::Receiver<Piece>,
    reads_source: bool,
}

impl MessageBody for Relay {
    type Error = Box<dyn Error>;

    fn size(&self) -> BodySize {
        self.source.size
    }

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Chunk>> {
        if !self.reads_source {
            match ready!(self.pieces.poll_recv(cx)) {
                Some(Piece::Chunk(chunk)) => return Poll::Ready(Some(chunk)),
                Some(Piece::Rest) => self.reads_source = true,
                // A clean end would pass a part of the body off as the whole.
                None => return Poll::Ready(Some(Err("the response's stream panicked".into()))),
            }
        }
        self.source.poll_next(cx)
    }
}
