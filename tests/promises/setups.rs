//! Databases that are set up in unusual ways. Each works, or is refused at start-up by name.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use actix_web_idempotency::{
    Sweep,
    store::{StoreErrorKind, schema::*, suite},
};
use diesel::{ExpressionMethods, QueryDsl};
use diesel_async::{AsyncConnection, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection};

use crate::{
    fixture::*,
    proxy::{Action, Proxy},
};

on_databases!(new [sqlite, postgres, mysql]:
    a_dropped_table_is_refused_until_it_is_made_again,
    the_second_migration_keeps_open_outcomes_and_can_be_repeated_and_undone,
);
on_databases!(new [postgres, mysql]: the_second_migration_waits_for_no_open_transaction);
on_databases!(new [sqlite, mysql]: a_schema_is_refused_where_there_are_none);
on_databases!(new [postgres]:
    a_schema_of_any_name_holds_the_tables,
    the_transaction_finds_tables_that_are_newer_than_the_store,
    schema_rs_has_every_column,
);
on_databases!(on_own_server [postgres]: gateway_roles_lose_their_grants_and_others_keep_theirs);
on_databases!(new [mysql]: no_variable_is_set_to_default);
on_databases!(on_own_server [mysql]: sql_safe_updates_breaks_nothing);

/// Asserts that `connect` and `migrate --check` both fail, and give `cause`.
pub(crate) async fn is_refused(db: &Database, cause: &str) {
    let refusal = DieselStore::connect(&db.url).await.unwrap_err();
    assert_eq!(refusal.kind(), StoreErrorKind::Unsupported, "{refusal}");
    assert!(refusal.to_string().contains(cause), "{refusal}");
    let checked = db.command(&["migrate", "--check"]).output().unwrap();
    let message = String::from_utf8_lossy(&checked.stderr);
    assert!(!checked.status.success() && message.contains(cause), "{message}");
}

fn migration(db: &Database, number: usize, file: &str) -> String {
    let folder = std::fs::read_dir(format!("migrations/{:?}", db.kind).to_lowercase()).unwrap();
    let mut folders: Vec<_> = folder.map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    std::fs::read_to_string(folders[number - 1].join(file)).unwrap()
}

async fn a_dropped_table_is_refused_until_it_is_made_again(db: Database) {
    let store = db.store().await;
    let mut drops = vec!["DROP TABLE idempotency_records", "DROP TABLE idempotency_leases"];
    drops.extend((db.kind == Kind::Postgres).then_some("DROP FUNCTION idempotency_record"));
    for drop in drops {
        db.run(drop).await;
        is_refused(&db, "was dropped").await;
        for refusal in [store.check().await.unwrap_err(), store.migrate().await.unwrap_err()] {
            assert!(refusal.to_string().contains("was dropped"), "{refusal}");
        }
        db.run("DROP TABLE idempotency_migrations").await;
        store.migrate().await.unwrap();
        store.check().await.unwrap();
    }
}

async fn the_second_migration_keeps_open_outcomes_and_can_be_repeated_and_undone(db: Database) {
    let store = db.store().await;
    let app = App::start(settings(store.clone()));
    for path in ["/open", "/answered"] {
        app.post(path, "k").send().await.ran(201);
    }
    db.wait_for_records("status = 201", 2).await;
    db.run(&migration(&db, 2, "down.sql")).await;
    assert_eq!(store.check().await.unwrap_err().kind(), StoreErrorKind::NotMigrated);
    db.run("UPDATE idempotency_records SET state = 32 WHERE path = '/open'").await;

    assert_eq!(store.migrate().await.unwrap(), 1);
    // In a transaction, as the Diesel CLI runs them.
    for number in [1, 2] {
        db.run(&format!("BEGIN;\n{}\nCOMMIT;", migration(&db, number, "up.sql"))).await;
    }
    store.check().await.unwrap();
    let moved_once = "expires_at > '2500-01-01' AND expires_at < '3500-01-01'";
    assert_eq!(db.records(moved_once).await, 1);
    assert_eq!(db.records("path = '/answered' AND expires_at < '2500-01-01'").await, 1);
}

async fn the_second_migration_waits_for_no_open_transaction(db: Database) {
    runs_once(&App::start(settings(db.store().await))).await;
    db.run(&migration(&db, 2, "down.sql")).await;
    let mut rival = db.session().await;
    rival.run("BEGIN; UPDATE idempotency_records SET attempt = 2").await.unwrap();
    let up = format!("BEGIN;\n{}\nCOMMIT;", migration(&db, 2, "up.sql"));
    tokio::time::timeout(PATIENCE, db.run(&up)).await.unwrap();
    assert_eq!(db.count("idempotency_migrations").await, 2);
}

async fn a_schema_is_refused_where_there_are_none(db: Database) {
    let refusal = DieselStore::builder().schema("s").connect(&db.url).await.unwrap_err();
    assert!(refusal.to_string().contains("`schema` is for PostgreSQL"), "{refusal}");
}

/// An app that answers in `claim.transaction`, on a connection that first runs `set_up`.
fn transacting(store: DieselStore, url: &str, set_up: &'static str) -> App {
    let url = url.to_owned();
    App::serving(settings(store), move || {
        let url = url.clone();
        web::to(move |claim: Claim| {
            let url = url.clone();
            async move {
                let mut connection = AsyncPgConnection::establish(&url).await?;
                connection.batch_execute(set_up).await?;
                let answer = HttpResponse::Created().body(rand::random::<u64>().to_string());
                let answer = async |_: &mut _| Ok::<_, Box<dyn std::error::Error>>(answer);
                claim.transaction(&mut connection, answer).await
            }
        })
    })
}

async fn runs_once(app: &App) {
    let first = app.post("/", "k").send().await.ran(201);
    app.post("/", "k").send().await.replays(&first);
}

const HOSTILE_SESSION: &str = "SET search_path = ''; SET standard_conforming_strings = off";

async fn a_schema_of_any_name_holds_the_tables(db: Database) {
    let connect = |name: &str| DieselStore::builder().schema(name).connect(&db.url);
    for name in ["", "$user", "pg_temp", "a\0b", &"x".repeat(64)] {
        let refusal = connect(name).await.unwrap_err();
        assert!(refusal.to_string().contains("cannot be the `schema`"), "{refusal}");
    }
    let odd = "A \"b\"; 'c' \\ $$ :id $1 %s, /*schema*/\n-- é SAVEPOINT";
    let stores = join_all([odd; 3].map(connect)).await.into_iter().map(Result::unwrap);
    let stores: Vec<_> = stores.collect();
    let applied = join_all(stores.iter().map(DieselStore::migrate)).await;
    assert_eq!(applied.into_iter().map(Result::unwrap).sum::<usize>(), 2);

    stores[0].check().await.unwrap();
    runs_once(&transacting(stores[0].clone(), &db.url, HOSTILE_SESSION)).await;
    suite::run(stores[1].clone()).await.unwrap();
    let ours = "pg_tables WHERE tablename LIKE 'idempotency%'";
    assert_eq!(db.count(&format!("{ours} AND schemaname LIKE 'A %'")).await, 3);
    assert_eq!(db.count(ours).await, 3);
}

async fn the_transaction_finds_tables_that_are_newer_than_the_store(db: Database) {
    let early = DieselStore::connect(&db.url).await.unwrap();
    db.store().await;
    runs_once(&transacting(early, &db.url, HOSTILE_SESSION)).await;
}

async fn schema_rs_has_every_column(db: Database) {
    type Time = diesel::data_types::PgTimestamp;
    type Bytes = Vec<u8>;
    #[rustfmt::skip]
    type Record = (
        i64, i64, Time, Time, Time, Time, i32, i16, i16, Option<i16>,
        Bytes, Bytes, String, String, Option<Bytes>,
    );
    runs_once(&App::start(settings(db.store().await))).await;
    let connection = &mut AsyncPgConnection::establish(&db.url).await.unwrap();
    let answered = idempotency_records::table.filter(idempotency_records::status.eq(201));
    assert_eq!(answered.load::<Record>(connection).await.unwrap().len(), 1);
    idempotency_leases::table.load::<(i64, Time, bool, Bytes)>(connection).await.unwrap();
    idempotency_migrations::table.load::<(i32,)>(connection).await.unwrap();
    let columns = "information_schema.columns WHERE table_name LIKE 'idempotency%'";
    assert_eq!(db.count(columns).await, 15 + 4 + 1);
}

async fn gateway_roles_lose_their_grants_and_others_keep_theirs(db: Database) {
    db.run(
        "CREATE ROLE anon; CREATE ROLE authenticated; CREATE ROLE store LOGIN; CREATE ROLE app LOGIN;
         ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO anon, authenticated;
         ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC",
    )
    .await;
    db.run(&migration(&db, 1, "up.sql")).await;
    db.run(
        "GRANT SELECT ON idempotency_migrations TO store;
         GRANT SELECT, INSERT, UPDATE, DELETE ON idempotency_records, idempotency_leases TO store;
         GRANT SELECT, INSERT, UPDATE ON idempotency_records TO app",
    )
    .await;
    let granted = "information_schema.table_privileges WHERE grantee IN ('anon', 'authenticated')";
    assert_ne!(db.count(granted).await, 0);
    db.store().await;
    assert_eq!(db.count(granted).await, 0);
    let call = "SET ROLE anon; SELECT idempotency_record('', 0, 0, 0, 0, 0, '', 0)";
    let refusal = db.session().await.run(call).await.unwrap_err().to_string();
    assert!(refusal.contains("permission denied"), "{refusal}");

    let url = |role| db.url.replace("postgres@", role);
    let store = DieselStore::connect(&url("store@")).await.unwrap();
    assert_eq!(store.migrate().await.unwrap(), 0);
    store.check().await.unwrap();
    runs_once(&transacting(store.clone(), &url("app@"), "SELECT 1")).await;
    Sweep::new().run(&store).await.unwrap();

    for table in ["idempotency_records", "idempotency_leases"] {
        for right in ["SELECT", "INSERT", "UPDATE", "DELETE"] {
            db.run(&format!("REVOKE {right} ON {table} FROM store")).await;
            let refusal = store.check().await.unwrap_err().to_string();
            assert!(refusal.contains(&format!("permission denied for table {table}")), "{refusal}");
            db.run(&format!("GRANT {right} ON {table} TO store")).await;
        }
    }
}

/// Vitess refuses that form.
#[cfg_attr(not(feature = "mysql"), expect(dead_code))]
async fn no_variable_is_set_to_default(db: Database) {
    let (proxy, seen) = (Proxy::to(db.port()), Arc::new(AtomicBool::new(false)));
    let noted = Arc::clone(&seen);
    proxy.set(move |packet| {
        noted.fetch_or(packet.to_server && packet.holds("= DEFAULT"), SeqCst);
        Action::Pass
    });
    let lab = Lab::with(&db, &[("DATABASE_URL", &proxy.url(&db.url))]).await;
    for path in ["/lab", "/tx"] {
        lab.post(path, "k").send().await.ran(201);
    }
    assert!(!seen.load(SeqCst));
}

#[cfg_attr(not(feature = "mysql"), expect(dead_code))]
async fn sql_safe_updates_breaks_nothing(db: Database) {
    db.run("SET GLOBAL sql_safe_updates = 1").await;
    for number in [1, 2] {
        db.run(&migration(&db, number, "up.sql")).await;
    }
    suite::run(db.store().await).await.unwrap();
    Lab::start(&db).await.post("/tx", "k").send().await.ran(201);
}

#[cfg(feature = "mysql")]
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs MariaDB"]
async fn a_server_that_could_not_record_is_refused() {
    for (options, cause) in [
        // MariaDB reports whatever version it is told to.
        (["--version=5.7.44", "--skip-log-bin"], "upgrade to 8.0"),
        (["--version=10.5.27-MariaDB", "--skip-log-bin"], "upgrade to 10.6"),
        (["--binlog-format=STATEMENT", "--log-bin=binary"], "ROW or MIXED"),
    ] {
        let server = crate::server::Server::start_with("mysql", |_| options.map(Into::into).into());
        is_refused(&Database::on(Kind::Mysql, server).await, cause).await;
    }
}
