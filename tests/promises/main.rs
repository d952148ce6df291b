//! The crate's promises, tested on real sockets, processes and databases.
//!
//! Tests that need a database server are ignored unless `scripts/test` runs them.

#[path = "../lab/effects.rs"]
#[expect(dead_code)]
#[macro_use]
mod effects;
#[macro_use]
mod fixture;
#[path = "../lab/handler.rs"]
#[expect(dead_code)]
mod handler;
#[path = "../support/proxy.rs"]
mod proxy;
#[path = "../support/server.rs"]
mod server;

mod answers;
mod bodies;
mod chaos;
mod checkout;
mod citus;
mod claims;
mod cli;
#[cfg(feature = "reqwest")]
mod client;
mod commits;
mod composition;
mod connections;
mod crash_tests;
mod crashes;
mod examples;
mod fairness;
mod format;
#[cfg(feature = "mysql")]
mod galera;
#[cfg(feature = "mysql")]
mod group_replication;
mod identity;
mod interruptions;
mod keys;
mod kill_under_load;
mod manager;
mod outages;
mod recording;
mod recovery;
mod released;
mod replicas;
mod reruns;
mod retry_signals;
mod setups;
mod shutdown;
mod steps;
mod stores;
mod streams;
mod sweep;
mod tls;
mod topology;
mod transactions;
mod unused_claims;
mod urls;
mod waiting;
