//! Database URLs as people and hosting providers write them.

use std::os::unix::fs::PermissionsExt;

use actix_web_idempotency::connect;
use diesel::ConnectionError;
use diesel_async::{
    SimpleAsyncConnection,
    pooled_connection::{AsyncDieselConnectionManager, ManagerConfig, deadpool::Pool},
};

use crate::{fixture::*, server::free_port};

on_databases!(new [sqlite]: each_spelling_of_a_file_opens_it, a_shared_cache_does_not_lock_the_store_out);
on_databases!(new [sqlite, postgres, mysql]: the_connector_serves_a_pool_of_its_own_database_only);
on_databases!(new [postgres]: an_upgrade_does_not_follow_the_environment_away_from_the_records);
on_databases!(on_own_server [postgres]: libpqs_environment_and_files_fill_what_the_url_leaves_out);
on_databases!(on_own_server [postgres, mysql]: each_spelling_of_a_server_reaches_it);

async fn assert_all_reach(db: &Database, urls: &[String]) {
    db.store().await;
    for url in urls {
        let store =
            DieselStore::connect(url).await.unwrap_or_else(|error| panic!("{url}: {error}"));
        store.check().await.unwrap_or_else(|error| panic!("{url}: {error}"));
    }
}

async fn each_spelling_of_a_file_opens_it(db: Database) {
    let path = &db.url;
    let urls = [
        format!("sqlite://{path}"),
        format!("sqlite:{path}"),
        format!("file:{path}?mode=rw"),
        format!("file://{path}"),
        format!("file://localhost{path}"),
        format!(" \"{path}\"\n"),
    ];
    assert_all_reach(&db, &urls).await;
}

async fn each_spelling_of_a_server_reaches_it(db: Database) {
    const ESCAPED: &str = "p%40ss%2Fw%3Ard%23%3F%25";
    let (name, port) = (db.url.rsplit('/').next().unwrap(), db.port());
    let folder = db.server().folder().display().to_string();
    let (user, urls) = if db.kind == Kind::Postgres {
        let rules =
            "local all all trust\nhost all postgres all trust\nhost all all all scram-sha-256\n";
        std::fs::write(format!("{folder}/data/pg_hba.conf"), rules).unwrap();
        (
            "CREATE USER ann SUPERUSER PASSWORD 'p@ss/w:rd#?%'; CREATE USER bob SUPERUSER PASSWORD 'a@b#c'; SELECT pg_reload_conf()",
            vec![
                format!(
                    "postgresql://ann:{ESCAPED}@127.0.0.1:{port}/{name}?sslmode=prefer&connect_timeout=9\n"
                ),
                format!(
                    "postgres://bob:a@b#c@localhost:{port}/{name}?options=-c%20statement_timeout%3D9000"
                ),
                format!("postgres:///{name}?host={folder}&port={port}&user=postgres"),
                format!(
                    "postgres://postgres@{}:{port}/{name}?sslmode=require",
                    folder.replace('/', "%2F")
                ),
                format!("postgres://postgres@127.0.0.1:{},127.0.0.1:{port}/{name}", free_port()),
                format!("postgres://postgres@:{port}/{name}?hostaddr=127.0.0.1"),
                format!(
                    r"host=127.0.0.1 port = {port} dbname={name} user=ann password='p@ss/w:\rd#?%'"
                ),
                format!(
                    "postgres://postgres@127.0.0.1:{port}/{name}?client_encoding=LATIN1&keepalives_count=3&target_session_attrs=primary&gssencmode=prefer"
                ),
            ],
        )
    } else {
        (
            "CREATE USER ann IDENTIFIED BY 'p@ss/w:rd#?%'; GRANT ALL ON *.* TO ann",
            vec![
                format!(
                    "mysql://ann:{ESCAPED}@127.0.0.1:{port}/{name}?charset=utf8mb4&ssl-mode=PREFERRED"
                ),
                format!("mariadb://root@localhost:{port}/{name}"),
                format!("mysql://root@/{name}?socket={folder}/socket"),
                format!(
                    "mysql://root@localhost/{name}?unix_socket={folder}/socket&local_infile=false"
                ),
                format!(
                    "mysql://root@127.0.0.1:{port}/{name}?unix_socket={folder}/none&parseTime=true"
                ),
            ],
        )
    };
    db.run(user).await;
    assert_all_reach(&db, &urls).await;
    let wrong = DieselStore::connect(&urls[0].replace(ESCAPED, "hunter2")).await.unwrap_err();
    let wrong = format!("{wrong} {wrong:?}");
    assert!(wrong.contains("password") && !wrong.contains("hunter2"), "{wrong}");
}

async fn a_shared_cache_does_not_lock_the_store_out(db: Database) {
    let url = format!("file:{}?cache=shared", db.url);
    db.run("CREATE TABLE notes (text TEXT); PRAGMA journal_mode = WAL").await;
    // In a shared cache, a reader of the schema keeps every other connection from changing it.
    let mut application =
        <diesel::SqliteConnection as diesel::Connection>::establish(&url).unwrap();
    let read = "BEGIN; SELECT * FROM notes";
    diesel::connection::SimpleConnection::batch_execute(&mut application, read).unwrap();
    let store = DieselStore::connect(&url).await.unwrap();
    store.migrate().await.unwrap();
    let app = App::start(settings(store));
    let replies = join_all((0..200).map(async |key| app.post("/", key).send().await)).await;
    assert!(replies.iter().all(|reply| reply.status == 201));
}

async fn the_connector_serves_a_pool_of_its_own_database_only(db: Database) {
    macro_rules! create_through {
        ($connector:path) => {{
            let mut config = ManagerConfig::default();
            config.custom_setup = Box::new($connector);
            let manager = AsyncDieselConnectionManager::new_with_config(&db.url, config);
            let mut connection = Pool::builder(manager).build().unwrap().get().await.unwrap();
            connection.batch_execute("CREATE TABLE notes (text TEXT)").await.unwrap();
        }};
    }
    let mismatch = match db.kind {
        Kind::Sqlite => {
            create_through!(connect::sqlite);
            let timeout =
                diesel::dsl::sql::<diesel::sql_types::Integer>("* FROM pragma_busy_timeout");
            let mut connection = connect::sqlite(&db.url).await.unwrap();
            let timeout =
                diesel_async::RunQueryDsl::get_result(diesel::select(timeout), &mut connection);
            assert_eq!(timeout.await, Ok(5_000));
            connect::postgres(&db.url).await.err()
        }
        Kind::Postgres => {
            create_through!(connect::postgres);
            connect::sqlite(&db.url).await.err()
        }
        Kind::Mysql => {
            #[cfg(feature = "mysql")]
            create_through!(connect::mysql);
            connect::postgres(&db.url).await.err()
        }
    };
    assert_eq!(db.count("notes").await, 0);
    assert!(matches!(mismatch, Some(ConnectionError::InvalidConnectionUrl(_))), "{mismatch:?}");
}

/// Runs `idempotency migrate` with no variables but these, and returns its complaint.
fn migrate(db: &Database, url: &str, variables: &[(&str, &str)]) -> Result<(), String> {
    let mut command = db.command(&["migrate"]);
    command.env_clear().env("HOME", db.folder.path()).env("DATABASE_URL", url);
    let output = command.envs(variables.iter().copied()).output().unwrap();
    output.status.success().ok_or(String::from_utf8(output.stderr).unwrap())
}

async fn libpqs_environment_and_files_fill_what_the_url_leaves_out(db: Database) {
    let (name, port) = (db.url.rsplit('/').next().unwrap(), db.port().to_string());
    let rules = "host all postgres all trust\nhost all all all scram-sha-256\n";
    std::fs::write(db.server().folder().join("data/pg_hba.conf"), rules).unwrap();
    db.run("CREATE USER ann SUPERUSER PASSWORD 'a:b'; CREATE SCHEMA own; SELECT pg_reload_conf()")
        .await;
    let url = format!("postgres://ann@127.0.0.1:{port}/{name}");
    eventually("a password is needed", async || migrate(&db, &url, &[]).is_err()).await;

    let everything = [
        ("PGHOST", "127.0.0.1"),
        ("PGPORT", &port),
        ("PGDATABASE", name),
        ("PGUSER", "ann"),
        ("PGPASSWORD", "a:b"),
        ("PGOPTIONS", "-c search_path=own"),
    ];
    migrate(&db, "connect_timeout=9", &everything).unwrap();
    assert_eq!(db.count("own.idempotency_records").await, 0);
    migrate(&db, &url, &[("PGPASSWORD", "a:b"), ("PGDATABASE", "other"), ("PGUSER", "other")])
        .unwrap();

    let file = db.folder.path().join(".pgpass");
    std::fs::write(&file, format!("# a\n*:1:*:*:wrong\n127.0.0.1:{port}:*:ann:a\\:b\n")).unwrap();
    for (mode, is_read) in [(0o644, false), (0o600, true)] {
        std::fs::set_permissions(&file, PermissionsExt::from_mode(mode)).unwrap();
        assert_eq!(migrate(&db, &url, &[]).is_ok(), is_read);
    }

    let services =
        format!("[a]\nuser=a\n[shop]\nhost=127.0.0.1\nport={port}\ndbname={name}\nuser=ann\n");
    std::fs::write(db.folder.path().join(".pg_service.conf"), services).unwrap();
    migrate(&db, "service=shop", &[("PGDATABASE", "other")]).unwrap();

    for (variable, value, named) in [
        ("PGSERVICE", "missing", "missing"),
        ("PGSSLCRL", "list.pem", "sslcrl"),
        ("PGREQUIREAUTH", "scram-sha-256", "require_auth"),
        ("PGGSSENCMODE", "require", "gssencmode"),
        ("PGTARGETSESSIONATTRS", "standby", "target_session_attrs"),
        ("PGREQUIRESSL", "1", "TLS"),
    ] {
        let refusal = migrate(&db, &url, &[(variable, value)]).unwrap_err();
        assert!(refusal.contains(named), "{variable}: {refusal}");
    }
    for (query, variable, cause) in [
        ("sslmode:require", "", "name=value"),
        ("sslmode", "require", "name=value"),
        ("sslmode=", "require", "sslmode must be"),
        ("requiressl=1", "prefer", "TLS"),
    ] {
        let refusal = migrate(&db, &format!("{url}?{query}"), &[("PGSSLMODE", variable)]);
        assert!(refusal.as_ref().unwrap_err().contains(cause), "{query}: {refusal:?}");
    }
    migrate(&db, &format!("{url}?tcp_user_timeout=9000"), &[("PGSSLROOTCERT", "ca.pem")]).unwrap();
    for typed in ["password=hunter two", "password='hunter", "password=a hunter2=b"] {
        let refusal = migrate(&db, &format!("service=shop {typed}"), &[]).unwrap_err();
        assert!(!refusal.contains("hunter") && !refusal.contains("two"), "{refusal}");
    }
}

async fn an_upgrade_does_not_follow_the_environment_away_from_the_records(db: Database) {
    // With no path, the URL alone leads to the database that has the user's name.
    let (old, new) = (db.url.rsplit('/').next().unwrap(), Database::new(Kind::Postgres).await);
    let new_name = new.url.rsplit('/').next().unwrap();
    db.run(&format!("CREATE USER {old} SUPERUSER PASSWORD 'hunter2'")).await;
    let mut url: reqwest::Url = db.url.parse().unwrap();
    url.set_path("");
    url.set_username(old).and(url.set_password(Some("hunter2"))).unwrap();

    migrate(&db, url.as_str(), &[("PGDATABASE", new_name)]).unwrap();
    assert_eq!(new.records("true").await, 0);

    db.store().await;
    migrate(&db, url.as_str(), &[("PGDATABASE", old), ("PGOPTIONS", "-c work_mem=8MB")]).unwrap();
    let refusal = migrate(&db, url.as_str(), &[("PGDATABASE", new_name)]).unwrap_err();
    assert!(refusal.contains(old) && refusal.contains(new_name) && !refusal.contains("hunter2"));
    let refusal = migrate(&db, url.as_str(), &[("PGOPTIONS", "-c search_path=own")]).unwrap_err();
    assert!(refusal.contains("search_path=own"), "{refusal}");

    // A database that is too busy to be asked may hold them too.
    db.run(&format!("ALTER USER {old} NOSUPERUSER; ALTER DATABASE {old} CONNECTION LIMIT 0")).await;
    let refusal = migrate(&db, url.as_str(), &[("PGDATABASE", new_name)]).unwrap_err();
    assert!(refusal.contains("cannot be asked"), "{refusal}");
    new.run(&format!("DROP OWNED BY {old}; DROP USER {old}")).await;
}
