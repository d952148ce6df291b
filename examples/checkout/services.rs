//! A mock card provider and a mock mailer. What they have done is in a file, the ledger, so it
//! outlives the process as a real service's records would.

use std::{fs, io::Write, path::PathBuf};

use actix_web_idempotency::IdempotencyKey;
use nix::sys::signal::{Signal, raise};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refused {
    #[error("the provider says that this key was used with other parameters")]
    KeyReused,
    #[error("the service is down")]
    Down(#[from] std::io::Error),
}

pub(crate) struct Services {
    ledger: PathBuf,
}

impl Services {
    pub(crate) fn at(ledger: impl Into<PathBuf>) -> Self {
        Self { ledger: ledger.into() }
    }

    /// The lines that start with `kind`: `charge` or `receipt`.
    pub(crate) fn done(&self, kind: &str) -> Vec<String> {
        let ledger = fs::read_to_string(&self.ledger).unwrap_or_default();
        ledger.lines().filter(|line| line.starts_with(kind)).map(String::from).collect()
    }

    /// As Stripe does, it repeats its answer to a known key, unless the parameters differ.
    pub(crate) async fn charge(
        &self,
        key: IdempotencyKey,
        order: &str,
        amount: i64,
    ) -> Result<String, Refused> {
        let line = format!("charge {key} for {order}: {amount}");
        match self.done(&format!("charge {key} ")).first() {
            Some(earlier) if *earlier != line => return Err(Refused::KeyReused),
            Some(_) => {}
            None => self.note(&line)?,
        }
        reply("in-charge").await;
        Ok(format!("ch_{key}"))
    }

    /// It takes no key, so each call sends another mail.
    pub(crate) async fn send_receipt(&self, order: &str) -> Result<(), Refused> {
        self.note(&format!("receipt for {order}"))?;
        reply("in-receipt").await;
        Ok(())
    }

    fn note(&self, line: &str) -> std::io::Result<()> {
        let mut ledger = fs::File::options().create(true).append(true).open(&self.ledger)?;
        ledger.write_all(format!("{line}\n").as_bytes())
    }
}

/// The effect has happened, and the reply is on its way.
async fn reply(point: &str) {
    crash_if_asked(point);
    tokio::task::yield_now().await;
}

/// Kills the process if `CRASH_AT` names this point.
pub(crate) fn crash_if_asked(point: &str) {
    if std::env::var("CRASH_AT").is_ok_and(|asked| asked == point) {
        let _ = raise(Signal::SIGKILL);
    }
}
