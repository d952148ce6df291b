//! The stored format. A failure here means that a release would forget its users' keys.

use actix_web_idempotency::{Fingerprint, Job, Manager};

use crate::fixture::*;

on_databases!(new [sqlite]: digests_and_the_seal_match_a_second_implementation);
on_databases!(new [sqlite, postgres, mysql]: the_records_of_format_1_open_whole);

/// Each row's path, id and fingerprint, computed in Python from `docs/architecture.md`.
const GOLDEN: [[&str; 3]; 5] = [
    [
        "/raw",
        "aa027db80dff9f269fbc2f6e93cd785a6e5436d7f35c935f5906a9b3b2f1cf38",
        "b120734e8a86ddd0a96117ccb6f5477f5af5ee99475e7e8444aa00fb9d335378",
    ],
    [
        "/json",
        "510b2d76d046f6a3715f7f687d7f92aac8ac4be1f70574c6ead865160f182073",
        "e1c5715375578342c4e89cf3b124eedd9b1bc5ddb20fabe1857519cf1858ca19",
    ],
    [
        "/parts",
        "d9b32b7ef3f1a4574f35027712213b7764c4ab21657c2da66bb1b1ee120f18ce",
        "c649be02eb2be3091845c85131a9087114db8e8b900fb962ecce89f514b6dfa9",
    ],
    [
        "/anonymous",
        "5b7a4dee68fc08d97bbbc9563f3f9802aa1461f5e298935cca576b615907ad09",
        "2935f12b0be56a7d47d8dc0f46004bf4c06710a73ed61efaa251917c89063bbc",
    ],
    [
        "shop",
        "57858ca046e6203ee872001debdbbe47646fd64866ea08fd9558e6c8a32c5549",
        "d793dcd3a2c7041cd4ef274d20d6cbc3995c85150d79a516b4a00c50b4df81db",
    ],
];
const KEY_DIGESTS: [i64; 5] = [
    -1133998632029728862,
    -9086481006771793129,
    589242555803925505,
    7653241450275660667,
    -4285504515944398956,
];
const DERIVED_KEY: &str = "f440ed9c-403a-4433-9a6c-843f159963c3";
const SEALED: &str = "000102030405060708090a0b4243cb9dd1cc072a7c314902518721a2f495b465\
                      ea5e057cc650d11f1136f6b095594f1974074f19256ae31fc1e505be09";

async fn digests_and_the_seal_match_a_second_implementation(db: Database) {
    let store = db.store().await;
    let settings =
        Idempotency::builder(store.clone(), Principal::trusted_header("x-user").or_anonymous());
    let derive =
        async |claim: Claim| HttpResponse::Created().body(claim.derive_key("bank").to_string());
    let app =
        App::serving(settings.namespace("shop").fingerprint(Fingerprint::json()), move || {
            web::to(derive)
        });
    let post = |path, kind, body: &str| {
        app.post(path, "golden").with("content-type", kind).body(body.to_owned())
    };

    let raw = post("/raw?b=x+y&a=1", "Text/Plain; charset=utf-8", "hello");
    assert_eq!(raw.send().await.body, DERIVED_KEY);
    let json = format!(r#"{{"b": {{"k": "{}"}}, "a": [1.0, "\u00e9"]}}"#, "v".repeat(300));
    post("/json", "application/json", &json).send().await;
    post("/parts", "multipart/form-data; boundary=b", "--b\r\nname: a\r\n\r\none\r\n--b--\r\n")
        .send()
        .await;
    app.post("/anonymous", "golden").without("x-user").send().await;
    let manager = Manager::builder(store).namespace("shop").build().unwrap();
    manager
        .run(Job::new("golden").principal((7, "ann")).payload("hello"), async |_| ())
        .await
        .unwrap();

    for ([path, id, fingerprint], digest) in GOLDEN.into_iter().zip(KEY_DIGESTS) {
        let row = format!(
            "path = '{path}' AND id = x'{id}' AND fingerprint = x'{fingerprint}' AND key_digest = {digest}"
        );
        assert_eq!(db.records(&row).await, 1, "{path}");
    }
    db.run(&format!("UPDATE idempotency_records SET response = x'{SEALED}'")).await;
    let replay = raw.send().await.replayed(201);
    assert_eq!(
        (replay.header("location"), &replay.body[..]),
        (Some("/1"), &b"sealed elsewhere"[..])
    );
}

async fn the_records_of_format_1_open_whole(db: Database) {
    let dump = format!("tests/fixtures/format-1/{:?}.sql", db.kind).to_lowercase();
    db.run(&std::fs::read_to_string(dump).unwrap()).await;
    let lab = Lab::with_reruns(&db).await;
    let answer = lab.post("/lab/recorded?a=1", "k").send().await.replayed(201);
    assert_eq!(
        answer.json()["sha256"],
        "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a"
    );
    assert_eq!(answer.header("location"), Some("/charges/1"));
    let problem =
        lab.post("/lab/recorded?a=2", "k").send().await.rejected(422, "key_reused").json();
    assert!(!problem["detail"].as_str().unwrap().contains("differs"), "{problem}");
    lab.post("/lab/omitted", "k").send().await.replays_without_body(201);
    lab.post("/lab/resolved", "k").send().await.replays_without_body(202);
    lab.post("/lab/forbidden", "k").until_settled().await.rejected(409, "outcome_unknown");
    // These rows' key digests have no salt.
    let shown = db.command(&["show", "k", "--json"]).output().unwrap().stdout;
    assert_eq!(serde_json::from_slice::<Vec<serde_json::Value>>(&shown).unwrap().len(), 5);
    assert_eq!(db.runs.of("k"), 0);
    lab.post("/lab/abandoned", "k").send().await.ran(201);
    assert_eq!(db.records("attempt = 2").await, 1);
}
