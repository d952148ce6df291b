//! Reading and writing the key's header.

use actix_web::http::header::TryIntoHeaderValue;
use actix_web_idempotency::IdempotencyKey;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::Value;

use crate::fixture::*;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_value_is_refused_or_a_key_that_reads_back(value in proptest::string::bytes_regex(r#"(?s-u)"?([ a"\\;=]{0,6}|.{0,300})"?"#).unwrap()) {
        if let Ok(key) = IdempotencyKey::from_header_value(&value) {
            prop_assert!((1..=255).contains(&key.as_bytes().len()));
            if let Ok(written) = key.clone().try_into_value() {
                prop_assert_eq!(IdempotencyKey::from_header_value(written.as_bytes()), Ok(key));
            }
        }
    }

    #[test]
    fn a_quoted_key_is_its_text(text in "[ -~]{1,255}") {
        let quoted = format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
        prop_assert_eq!(IdempotencyKey::from_header_value(quoted.as_bytes()), IdempotencyKey::new(text));
    }
}

#[test]
#[ignore = "needs a copy of httpwg/structured-field-tests"]
fn public_vectors() {
    let folder = std::env::var("STRUCTURED_FIELD_TESTS");
    let folder = folder.as_deref().unwrap_or("../shared/data/structured-field-tests");
    let mut checked = 0;
    for file in ["string.json", "string-generated.json"] {
        let vectors = std::fs::read(format!("{folder}/{file}")).unwrap();
        for vector in serde_json::from_slice::<Vec<Value>>(&vectors).unwrap() {
            let raw = vector["raw"][0].as_str().unwrap();
            // A bare value is a key as it stands, and two lines are two keys.
            if raw.starts_with('"') && vector["raw"][1].is_null() {
                let wanted =
                    vector["expected"][0].as_str().filter(|text| (1..=255).contains(&text.len()));
                let found = IdempotencyKey::from_header_value(raw.as_bytes()).ok();
                assert_eq!(
                    found.map(|key| key.to_string()).as_deref(),
                    wanted,
                    "{}",
                    vector["name"]
                );
                checked += 1;
            }
        }
    }
    assert!(checked > 250, "{checked}");
}

#[actix_web::test]
async fn the_key_is_a_typed_header_for_awc() {
    let (app, key) = (App::start(on_memory()), IdempotencyKey::new(" spaced \"key\"").unwrap());
    for replayed in [false, true] {
        let request = awc::Client::new().post(app.url("/")).insert_header(("x-user", "ann"));
        let response = request.insert_header(key.clone()).send().await.unwrap();
        assert_eq!(response.headers().contains_key("idempotent-replayed"), replayed);
    }
    assert!(!format!("{key:?}").contains("spaced"));
}

#[tokio::test]
async fn prefixed_header_is_used_only_when_default_header_is_absent() {
    let app = App::start(on_memory().require_key(true));
    let prefixed = app.unkeyed("/").with("x-idempotency-key", "k");
    let first = prefixed.send().await.ran(201);
    prefixed.send().await.replays(&first);
    app.post("/", "k").with("x-idempotency-key", "other").send().await.replays(&first);
    prefixed.with("x-idempotency-key", "").send().await.rejected(400, "key_invalid");

    let custom = App::start(on_memory().header_name("x-key").require_key(true));
    prefixed.to(&custom).send().await.rejected(400, "key_missing");
}

#[tokio::test]
async fn placeholder_header_values_are_rejected() {
    let app = App::start(on_memory());
    for value in ["undefined", "null", "None", "null, null"] {
        for name in ["idempotency-key", "x-idempotency-key"] {
            let request = app.unkeyed("/").with(name, value).with("x-tag", "rejected");
            let response = request.send().await.rejected(400, "key_invalid");
            assert!(response.json()["detail"].to_string().contains("has not set it"));
        }
    }
    assert_eq!(app.runs.of("rejected"), 0);
    for value in ["NULL", "none", "nil", "null-1", "undefined,1", "\"null\""] {
        app.post("/", value).send().await.ran(201);
    }
}
