//! `provider before|after|never URL...` connects to each URL, and installs its own rustls provider
//! before that, after it or never.
#![allow(deprecated, reason = "applications still rely on rustls's implicit provider")]

use actix_web_idempotency::DieselStore;
use rustls::crypto::CryptoProvider;

fn install() {
    #[cfg(feature = "aws-lc-rs")]
    rustls::crypto::aws_lc_rs::default_provider().install_default().unwrap();
    #[cfg(all(feature = "ring", not(feature = "aws-lc-rs")))]
    rustls::crypto::ring::default_provider().install_default().unwrap();
}

#[actix_web::main]
async fn main() {
    let mut arguments = std::env::args().skip(1);
    let installs = arguments.next().unwrap();
    if installs == "before" {
        install();
    }
    for url in arguments {
        let store = DieselStore::connect(&url).await.unwrap();
        store.migrate().await.unwrap();
    }
    if installs != "before" {
        assert!(CryptoProvider::get_default().is_none(), "the store installed a provider");
    }
    if installs == "after" {
        install();
    }
    // This panics if the crate has turned on the other provider's feature.
    if cfg!(feature = "ring") != cfg!(feature = "aws-lc-rs") {
        rustls::ServerConfig::builder();
    }
}
