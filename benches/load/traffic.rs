//! A closed-loop HTTP/1.1 load generator that leaves the cores to the server.

use std::{
    cell::{Cell, RefCell},
    io::Write,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use memchr::memmem::find;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

#[derive(Clone, Copy)]
pub(crate) enum Keys {
    None,
    Fresh,
    /// Cycles through this many.
    Repeated(u64),
}

#[derive(Clone)]
pub(crate) struct Traffic {
    pub(crate) port: u16,
    pub(crate) path: String,
    pub(crate) connections: usize,
    pub(crate) keys: Keys,
    pub(crate) content_type: &'static str,
    pub(crate) body: Bytes,
}

pub(crate) struct Sample {
    /// Answers with 201 per second.
    pub(crate) rate: f64,
    pub(crate) p50_ms: f64,
    pub(crate) p99_ms: f64,
    pub(crate) created: usize,
    pub(crate) replayed: usize,
    pub(crate) unavailable: usize,
    pub(crate) other: usize,
}

impl Traffic {
    pub(crate) fn new(port: u16, path: &str, connections: usize, keys: Keys) -> Self {
        let body = format!(r#"{{"note":"{}"}}"#, "x".repeat(239)).into();
        Self { port, path: path.into(), connections, keys, content_type: "application/json", body }
    }

    /// Like [`run_while`](Self::run_while), and every answer must be a 201.
    pub(crate) async fn run(&self, duration: Duration) -> Sample {
        let started = Instant::now();
        let sample = self.run_while(|_| started.elapsed() < duration).await;
        assert_eq!((sample.unavailable, sample.other), (0, 0), "{} refused requests", self.path);
        sample
    }

    /// Sends while `go_on` is true of the number of requests so far.
    pub(crate) async fn run_while(&self, go_on: impl Fn(u64) -> bool) -> Sample {
        let mut sockets = Vec::new();
        for _ in 0..self.connections {
            let socket = TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
            socket.set_nodelay(true).unwrap();
            sockets.push(socket);
        }
        let (sent, run) = (Cell::new(0), rand::random::<u64>());
        let (latencies, counts) = (RefCell::new(Vec::new()), [const { Cell::new(0) }; 3]);
        let drive = async |mut socket: TcpStream| {
            let (mut request, mut response) = (Vec::new(), Vec::with_capacity(4096));
            while go_on(sent.get()) {
                self.write_head(&mut request, run, sent.replace(sent.get() + 1));
                let started = Instant::now();
                let mut whole = bytes::Buf::chain(&request[..], &self.body[..]);
                socket.write_all_buf(&mut whole).await.unwrap();
                let head = read_response(&mut socket, &mut response).await;
                let count = |index: usize| counts[index].set(counts[index].get() + 1);
                match &head[9..12] {
                    b"201" => latencies.borrow_mut().push(started.elapsed().as_secs_f32()),
                    b"503" => {
                        count(1);
                        // As `Retry-After` says.
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                    _ => count(2),
                }
                find(head, b"idempotent-replayed").inspect(|_| count(0));
            }
        };
        let started = Instant::now();
        sockets.into_iter().map(drive).collect::<FuturesUnordered<_>>().count().await;
        let (elapsed, mut latencies) = (started.elapsed(), latencies.into_inner());
        latencies.sort_by(f32::total_cmp);
        let quantile = |percent: usize| {
            f64::from(*latencies.get(latencies.len() * percent / 100).unwrap_or(&f32::NAN)) * 1e3
        };
        let [replayed, unavailable, other] = counts.map(Cell::into_inner);
        Sample {
            rate: latencies.len() as f64 / elapsed.as_secs_f64(),
            p50_ms: quantile(50),
            p99_ms: quantile(99),
            created: latencies.len(),
            replayed,
            unavailable,
            other,
        }
    }

    fn write_head(&self, head: &mut Vec<u8>, run: u64, index: u64) {
        let Self { path, content_type, body, .. } = self;
        head.clear();
        let length = body.len();
        write!(head, "POST {path} HTTP/1.1\r\nhost: bench\r\nx-user: bench\r\ncontent-type: {content_type}\r\ncontent-length: {length}\r\n").unwrap();
        match self.keys {
            Keys::None => write!(head, "\r\n"),
            Keys::Fresh => write!(head, "idempotency-key: {run:016x}-{index:019}\r\n\r\n"),
            Keys::Repeated(count) => {
                write!(head, "idempotency-key: {count:016x}-{:019}\r\n\r\n", index % count)
            }
        }
        .unwrap();
    }
}

/// Returns the response's head.
async fn read_response<'a>(socket: &mut TcpStream, buffer: &'a mut Vec<u8>) -> &'a [u8] {
    buffer.clear();
    loop {
        assert_ne!(socket.read_buf(buffer).await.unwrap(), 0, "the server closed the connection");
        let Some(end) = find(buffer, b"\r\n\r\n") else { continue };
        let digits = buffer[find(buffer, b"content-length: ").unwrap() + 16..]
            .iter()
            .take_while(|byte| byte.is_ascii_digit());
        let length = digits.fold(0, |length, digit| length * 10 + usize::from(digit - b'0'));
        if buffer.len() >= end + 4 + length {
            return &buffer[..end];
        }
        buffer.reserve(end + 4 + length - buffer.len());
    }
}
