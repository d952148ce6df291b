//! Each canonical form agrees on two inputs exactly when they mean the same.

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{json, multipart::Parts, uri};

/// Few enough values that two draws are often equal, and all of them troublesome.
fn text() -> impl Strategy<Value = Vec<u8>> {
    vec(select(b"aF2%&=+ /\xff".as_slice()), 0..3)
}

/// Spells each byte plainly where it may and `coin` says to, and else as an escape.
fn spell(bytes: &[u8], coin: &mut impl Iterator<Item = bool>) -> String {
    let spell = |&byte: &u8| match (byte, coin.next() == Some(true)) {
        (b' ', true) => "+".into(),
        (b'a' | b'F' | b'2' | b'/', true) => char::from(byte).into(),
        (_, true) => format!("%{byte:02x}"),
        _ => format!("%{byte:02X}"),
    };
    bytes.iter().map(spell).collect()
}

fn value() -> impl Strategy<Value = Value> {
    let long = "x".repeat(300);
    let leaves =
        json!([null, true, 0, -1, 1.5, 9007199254740993_u64, "", "1", "\",", "é\\", "#", long]);
    select(leaves.as_array().cloned().unwrap_or_default()).prop_recursive(3, 12, 3, |inner| {
        let members = vec((select(&["", "a", "\"", "a\":"][..]), inner.clone()), 0..3);
        prop_oneof![vec(inner, 0..3).prop_map(Value::from), members.prop_map(Value::from_iter)]
    })
}

/// Members in reverse, wide spacing, and every character escaped.
fn respell(value: &Value) -> String {
    let string = |text: &str| {
        let escapes: String = text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect();
        format!("\"{escapes}\"")
    };
    match value {
        Value::String(text) => string(text),
        Value::Array(all) => {
            format!("[ {}\t]", all.iter().map(respell).collect::<Vec<_>>().join(" ,\n"))
        }
        Value::Object(all) => {
            let members = all
                .iter()
                .rev()
                .map(|(name, value)| format!("{} : {}", string(name), respell(value)));
            format!("{{\r{} }}", members.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn queries(mut one in vec((text(), text()), 0..4), other in vec((text(), text()), 0..4), coins in vec(any::<bool>(), 50)) {
        let mut coins = coins.into_iter();
        let mut canonical = |pairs: &[(Vec<u8>, Vec<u8>)]| {
            let pairs = pairs.iter().map(|(name, value)| spell(name, &mut coins) + "=" + &spell(value, &mut coins));
            uri::canonical_query(&pairs.collect::<Vec<_>>().join("&"))
        };
        let (original, reversed) = (canonical(&one), one.iter().rev().cloned().collect());
        one.sort_by_key(|(name, _)| name.clone());
        for mut rival in [other, reversed] {
            let same = canonical(&rival) == original;
            rival.sort_by_key(|(name, _)| name.clone());
            prop_assert_eq!(same, rival == one);
        }
    }

    #[test]
    fn paths_that_route_apart_stay_apart(paths in vec("(/|%|2|F|5|%32|%2F|%25){0,3}", 2..20)) {
        let routed = |path| actix_web::dev::Url::new(format!("/{path}").parse().unwrap()).path().to_owned();
        for pair in paths.windows(2) {
            if uri::canonical_path(&pair[0]) == uri::canonical_path(&pair[1]) {
                prop_assert_eq!(routed(&pair[0]), routed(&pair[1]));
            }
        }
    }

    #[test]
    fn json_values(one in value(), other in value()) {
        let digest = json::digest(one.to_string().as_bytes());
        prop_assert!(digest.is_some());
        prop_assert_eq!(digest, json::digest(respell(&one).as_bytes()));
        prop_assert_eq!(digest == json::digest(respell(&other).as_bytes()), one == other);
    }

    #[test]
    fn any_text_is_json_or_refused(text in r#"[\[\]{}",: 1\\u]{0,9}"#) {
        prop_assert_eq!(json::digest(text.as_bytes()).is_some(), text.parse::<Value>().is_ok());
    }

    #[test]
    fn multipart_bodies(forms in vec(vec("(\r\n|-|x){0,4}", 1..3), 2), chunk in 1..20_usize) {
        let digest = |parts: &[String], boundary, chunk| {
            let body: String = parts.iter().map(|part| format!("--{boundary}\r\n{part}\r\n")).collect();
            let mut hashed = Parts::new(boundary)?;
            format!("{body}--{boundary}--\r\n").as_bytes().chunks(chunk).for_each(|chunk| hashed.update(chunk));
            hashed.finish()
        };
        let one = digest(&forms[0], "b", usize::MAX);
        prop_assert!(one.is_some());
        prop_assert_eq!(one, digest(&forms[0], "--another", chunk));
        prop_assert_eq!(one == digest(&forms[1], "c", chunk), forms[0] == forms[1]);
    }
}
