//! Reading a request's body ahead of its handler, within limits.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use actix_web::{
    HttpMessage,
    dev::{Payload, ServiceRequest},
    error::PayloadError,
    http::header::CONTENT_LENGTH,
};
use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::io::ReaderStream;

use super::rejection::Rejection;
use crate::{
    engine::{budget::Share, error::Error},
    runtime,
};

const MAX_IN_MEMORY: usize = 1 << 20;
/// Once bodies take this much in all, smaller ones are spooled too. Each connection has buffers
/// of its own besides, so bodies that filled the budget from memory would overrun it.
const CROWDED: usize = 128 << 20;
const MAX_IN_MEMORY_WHEN_CROWDED: usize = 64 << 10;
/// How much goes to or comes from the spool at a time.
const SPOOL_BLOCK: usize = 256 << 10;

pub(super) struct Limits {
    pub(super) max_request: usize,
    pub(super) max_buffered: usize,
    pub(super) idle: Duration,
    pub(super) total: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_request: 64 << 20,
            max_buffered: 1 << 30,
            idle: Duration::from_secs(30),
            total: Duration::from_mins(10),
        }
    }
}

type Turn = Option<SemaphorePermit<'static>>;

pub(super) struct Body {
    kept: Kept,
    /// Of `max_buffered_bytes`. It grows as bytes arrive, so that declaring a length and sending
    /// nothing takes no room from others.
    pub(super) share: Rc<Share>,
}

#[derive(Clone)]
enum Kept {
    Memory(Bytes),
    Spooled(Arc<File>),
}

/// Reads the whole body, showing each chunk to `inspect`.
pub(super) async fn read(
    request: &mut ServiceRequest,
    limits: &Limits,
    mut share: Share,
    mut inspect: impl FnMut(&[u8]),
) -> Result<Body, Rejection> {
    let cap = limits.max_request.min(limits.max_buffered);
    let declared = request.headers().get(CONTENT_LENGTH);
    let declared =
        declared.and_then(|length| length.to_str().ok()?.trim().parse().ok()).unwrap_or(0);
    if declared > cap {
        return Err(Rejection::body_too_large(cap));
    } else if !share.could_grow(declared) {
        return Err(Error::Overloaded.into());
    }

    let (mut payload, started) = (request.take_payload(), Instant::now());
    let (mut memory, mut spool) = (BytesMut::new(), None);
    loop {
        let left =
            limits.total.checked_sub(started.elapsed()).ok_or_else(Rejection::body_timeout)?;
        let chunk = match runtime::timeout(limits.idle.min(left), payload.next()).await {
            Some(Some(Ok(chunk))) => chunk,
            Some(None) if share.amount() >= declared => break,
            Some(Some(Err(PayloadError::Overflow))) => return Err(Rejection::body_too_large(cap)),
            Some(_) => return Err(Rejection::body_incomplete()),
            None => return Err(Rejection::body_timeout()),
        };
        if share.amount() + chunk.len() > cap {
            return Err(Rejection::body_too_large(cap));
        } else if !share.grow(chunk.len()) {
            return Err(Error::Overloaded.into());
        }
        inspect(&chunk);
        memory.extend_from_slice(&chunk);
        if share.amount() > MAX_IN_MEMORY && memory.len() >= SPOOL_BLOCK
            || memory.len() > MAX_IN_MEMORY_WHEN_CROWDED && share.budget().used() > CROWDED
        {
            spool = Some(append(spool, std::mem::take(&mut memory)).await?);
        }
    }
    let kept = match spool {
        None => Kept::Memory(memory.freeze()),
        spool => Kept::Spooled(Arc::new(append(spool, memory).await?)),
    };
    Ok(Body { kept, share: Rc::new(share) })
}

async fn append(spool: Option<File>, bytes: BytesMut) -> Result<File, Rejection> {
    off_worker(move || {
        let mut file = spool.map_or_else(tempfile::tempfile, Ok)?;
        file.write_all(&bytes).map(|()| file)
    })
    .await
}

/// Runs file or CPU work on a blocking thread.
pub(super) async fn off_worker<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Rejection> {
    let done = tokio::task::spawn_blocking(work).await;
    done.unwrap_or_else(|failure| Err(failure.into())).map_err(spool_failed)
}

fn spool_failed(error: io::Error) -> Rejection {
    tracing::error!(%error, "cannot spool a request body; check TMPDIR");
    Error::Overloaded.into()
}

impl Body {
    /// The whole body in memory. Spooled ones take turns, each until its [`Turn`] is dropped.
    pub(super) async fn load(&self) -> Result<(Bytes, Turn), Rejection> {
        const MIB_AT_ONCE: usize = 64;
        static ROOM: Semaphore = Semaphore::const_new(MIB_AT_ONCE);
        match self.kept.clone() {
            Kept::Memory(bytes) => Ok((bytes, None)),
            Kept::Spooled(file) => {
                let turn = ROOM
                    .acquire_many((self.share.amount() >> 20).min(MIB_AT_ONCE) as u32)
                    .await
                    .ok();
                off_worker(move || {
                    let (mut file, mut bytes) = (&*file, Vec::new());
                    file.rewind()?;
                    file.read_to_end(&mut bytes)?;
                    // The handler's payload reads from the same position.
                    file.rewind().map(|()| (bytes.into(), turn))
                })
                .await
            }
        }
    }

    /// A response may keep the payload after its handler has returned, so it keeps the share until
    /// it has been read.
    pub(super) fn to_payload(&self) -> Result<Payload, Rejection> {
        let chunks = match self.kept.clone() {
            Kept::Memory(bytes) if bytes.is_empty() => return Ok(Payload::None),
            Kept::Memory(bytes) => stream::iter([Ok(bytes)]).left_stream(),
            Kept::Spooled(file) => {
                let mut file = file.try_clone().map_err(spool_failed)?;
                file.rewind().map_err(spool_failed)?;
                ReaderStream::with_capacity(tokio::fs::File::from(file), SPOOL_BLOCK).right_stream()
            }
        };
        let chunks =
            stream::unfold((chunks, Rc::clone(&self.share)), async |(mut chunks, share)| {
                Some((chunks.next().await?.map_err(PayloadError::Io), (chunks, share)))
            });
        Ok(Payload::from(chunks.fuse().boxed_local()))
    }
}
