//! A TCP proxy on loopback that delays, drops and cuts as a rule says.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, RwLock,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

/// What one read returned.
pub(crate) struct Packet<'a> {
    /// Counts up from 0.
    pub(crate) connection: usize,
    pub(crate) to_server: bool,
    pub(crate) bytes: &'a [u8],
}

impl Packet<'_> {
    pub(crate) fn holds(&self, text: &str) -> bool {
        memchr::memmem::find(self.bytes, text.as_bytes()).is_some()
    }
}

pub(crate) enum Action {
    Pass,
    Delay(Duration),
    /// Loses the bytes, and tells neither side.
    Swallow,
    /// Passes this many bytes and closes both sides.
    Cut(usize),
}

type Rule = Arc<dyn Fn(&Packet<'_>) -> Action + Send + Sync>;

pub(crate) struct Proxy {
    pub(crate) port: u16,
    target: u16,
    rule: Arc<RwLock<Rule>>,
    accepted: Arc<AtomicUsize>,
}

impl Proxy {
    pub(crate) fn to(target: u16) -> Self {
        Self::balancing(vec![target])
    }

    /// Gives each connection to the next of `targets` that takes it.
    pub(crate) fn balancing(targets: Vec<u16>) -> Self {
        Self::start(targets, true)
    }

    /// Gives each connection to the first of `targets` that takes it.
    #[allow(dead_code, reason = "only the tests of MySQL need it")]
    pub(crate) fn failing_over(targets: Vec<u16>) -> Self {
        Self::start(targets, false)
    }

    fn start(targets: Vec<u16>, rotates: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let pass: Rule = Arc::new(|_| Action::Pass);
        let proxy = Self {
            port: listener.local_addr().unwrap().port(),
            target: targets[0],
            rule: Arc::new(RwLock::new(pass)),
            accepted: Arc::default(),
        };
        let (rule, accepted) = (Arc::clone(&proxy.rule), Arc::clone(&proxy.accepted));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let connection = accepted.fetch_add(1, Ordering::SeqCst);
                let first = if rotates { connection % targets.len() } else { 0 };
                let turns = targets.iter().cycle().skip(first);
                let connect = |&port| TcpStream::connect(("127.0.0.1", port)).ok();
                let Some(server) = turns.take(targets.len()).find_map(connect) else { continue };
                for (from, to, to_server) in [(&client, &server, true), (&server, &client, false)] {
                    let (from, to, rule) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), Arc::clone(&rule));
                    thread::spawn(move || relay(from, to, connection, to_server, &rule));
                }
            }
        });
        proxy
    }

    pub(crate) fn set(&self, rule: impl Fn(&Packet<'_>) -> Action + Send + Sync + 'static) {
        *self.rule.write().unwrap() = Arc::new(rule);
    }

    /// How many connections it has taken.
    pub(crate) fn accepted(&self) -> usize {
        self.accepted.load(Ordering::SeqCst)
    }

    /// A database's `url`, led through the proxy in clear.
    pub(crate) fn url(&self, url: &str) -> String {
        let url = url.replace(&format!(":{}/", self.target), &format!(":{}/", self.port));
        let joint = if url.contains('?') { '&' } else { '?' };
        format!(
            "{url}{joint}sslmode={}",
            if url.starts_with("postgres") { "disable" } else { "disabled" }
        )
    }
}

fn relay(
    mut from: TcpStream,
    to: TcpStream,
    connection: usize,
    to_server: bool,
    rule: &RwLock<Rule>,
) {
    let _ = to.set_nodelay(true);
    // Delayed bytes leave from a second thread, so that delays overlap as they do on a wire.
    let (later, delayed) = mpsc::channel::<(Instant, Vec<u8>)>();
    let waiting = AtomicUsize::new(0);
    let mut silent = false;
    thread::scope(|scope| {
        scope.spawn(|| {
            for (due, bytes) in delayed {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                let _ = (&to).write_all(&bytes);
                waiting.fetch_sub(1, Ordering::SeqCst);
            }
        });
        let mut buffer = vec![0; 1 << 16];
        loop {
            let bytes = from.read(&mut buffer).map_or(&[][..], |length| &buffer[..length]);
            let rule = Arc::clone(&rule.read().unwrap());
            let delay = match rule(&Packet { connection, to_server, bytes }) {
                // A network that loses bytes loses the close as well.
                Action::Swallow if bytes.is_empty() => break silent = true,
                _ if bytes.is_empty() => break,
                Action::Swallow => continue,
                Action::Pass if waiting.load(Ordering::SeqCst) == 0 => {
                    let _ = (&to).write_all(bytes);
                    continue;
                }
                Action::Pass => Duration::ZERO,
                Action::Delay(delay) => delay,
                Action::Cut(length) => {
                    let _ = (&to).write_all(&bytes[..length.min(bytes.len())]);
                    let _ = from.shutdown(Shutdown::Both);
                    break;
                }
            };
            waiting.fetch_add(1, Ordering::SeqCst);
            let _ = later.send((Instant::now() + delay, bytes.to_vec()));
        }
        drop(later);
    });
    if !silent {
        let _ = to.shutdown(Shutdown::Write);
    }
}
