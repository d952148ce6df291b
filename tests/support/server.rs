//! A database server that one test or benchmark has to itself.

use std::{
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
    sync::atomic::{AtomicU16, Ordering},
};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/database");

/// A port below the ephemeral range, so no outgoing connection takes it while its server is down.
pub(crate) fn free_port() -> u16 {
    free_ports(1)
}

/// The first of `count` in a row.
fn free_ports(count: u16) -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let start = (std::process::id() % 40) as u16 * 500;
    let next = || 10_000 + (start + NEXT.fetch_add(count, Ordering::Relaxed)) % 20_000;
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let mut firsts = std::iter::repeat_with(next).take(20_000);
    firsts.find(|&first| (first..first + count).all(is_free)).expect("free ports")
}

pub(crate) struct Server {
    pub(crate) url: String,
    pub(crate) port: u16,
    kind: &'static str,
    options: Vec<String>,
    folder: tempfile::TempDir,
}

impl Server {
    /// `kind` is `postgres`, `mysql`, `galera` or `group`. A cluster's URL and port are its first
    /// node's.
    pub(crate) fn start(kind: &'static str) -> Self {
        Self::start_with(kind, |_| Vec::new())
    }

    /// `options` may put files in the server's folder.
    pub(crate) fn start_with(
        kind: &'static str,
        options: impl FnOnce(&Path) -> Vec<String>,
    ) -> Self {
        let mut server = Self::stopped(kind);
        server.options = options(server.folder());
        server.url = server.recover();
        server
    }

    pub(crate) fn standby_of(primary: &Self) -> Self {
        let mut server = Self::stopped(primary.kind);
        server.url = server.script("standby", &[server.port.to_string(), primary.port.to_string()]);
        server
    }

    fn stopped(kind: &'static str) -> Self {
        // `scripts/test` stops whatever it finds under this prefix when it is interrupted.
        let mut builder = tempfile::Builder::new();
        let folder =
            builder.prefix(kind).permissions(PermissionsExt::from_mode(0o755)).tempdir().unwrap();
        let port = free_ports(if ["galera", "group"].contains(&kind) { 12 } else { 1 });
        Self { url: String::new(), port, kind, options: Vec::new(), folder }
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn crash(&self) {
        self.script("crash", &[]);
    }

    #[allow(dead_code, reason = "only the tests of clusters need it")]
    pub(crate) fn crash_node(&self, node: usize) {
        let folder = self.folder().join(format!("node{node}"));
        assert!(
            Command::new(SCRIPT).args(["crash", "mysql"]).arg(folder).status().unwrap().success()
        );
    }

    pub(crate) fn recover(&self) -> String {
        self.script("start", &[&[self.port.to_string()], &self.options[..]].concat())
    }

    pub(crate) fn promote(&self) {
        self.script("promote", &[]);
    }

    fn script(&self, action: &str, arguments: &[String]) -> String {
        let mut script = Command::new(SCRIPT);
        let output =
            script.args([action, self.kind]).arg(self.folder()).args(arguments).output().unwrap();
        assert!(
            output.status.success() || std::thread::panicking(),
            "{action}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.crash();
    }
}

/// A line of `/proc/PID/status`, such as `VmRSS`, in MiB.
pub(crate) fn memory_mib(pid: u32, line: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status.split(line).nth(1)?.split_whitespace().nth(1)?;
    Some(kib.parse::<f64>().ok()? / 1024.0)
}
