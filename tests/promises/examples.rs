//! The examples do what they say.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use crate::fixture::*;

on_databases!(new [sqlite]: charges_prints_a_command_that_replays, webhook_handles_an_event_once);

/// Starts a server, and runs the `curl` line that it prints twice.
async fn curl_twice(name: &str, db: &Database) -> (Lab, [String; 2]) {
    let mut command = example(name);
    command.current_dir(&db.folder).stdout(Stdio::piped()).env_remove("DATABASE_URL");
    let mut server = Lab::run(command, "PORT").await;
    let mut lines =
        BufReader::new(server.child.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
    let curl = lines.find(|line| line.starts_with("curl")).unwrap();
    let run =
        |()| Command::new("sh").args(["-c", &curl]).env("no_proxy", "*").output().unwrap().stdout;
    (server, [(); 2].map(run).map(|output| String::from_utf8(output).unwrap()))
}

async fn charges_prints_a_command_that_replays(db: Database) {
    let (_server, [first, second]) = curl_twice("charges", &db).await;
    assert!(first.starts_with("HTTP/1.1 201") && second.contains("idempotent-replayed: true"));
    assert_eq!(first.lines().last(), second.lines().last());
    #[cfg(feature = "reqwest")]
    {
        let client = example("client").env("PORT", _server.port().to_string()).output().unwrap();
        assert!(String::from_utf8_lossy(&client.stdout).contains("a replay"), "{client:?}");
    }
}

async fn webhook_handles_an_event_once(db: Database) {
    let (_server, [first, second]) = curl_twice("webhook", &db).await;
    assert!(
        first.contains("\"replayed\":false") && second.contains("\"replayed\":true"),
        "{first}{second}"
    );
}

#[test]
fn the_custom_store_passes_the_suite() {
    assert!(example("custom_store").output().unwrap().status.success());
}
