//! Claims for code with no HTTP: queue consumers, webhooks and background work.

pub(crate) mod attempt;
pub(crate) mod manager;
