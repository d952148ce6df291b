//! TLS against real servers with a private CA.

use std::{os::unix::fs::PermissionsExt, path::Path};

use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};

use crate::{fixture::*, server::Server};

/// Writes `ca.pem`, an unrelated `other.pem`, and the certificate and key of `localhost`.
fn write_certificates(folder: &Path, self_signed: bool) {
    let authority = |file: &str| {
        let mut parameters = CertificateParams::new(["localhost".into()]).unwrap();
        parameters.distinguished_name.push(rcgen::DnType::CommonName, file);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = KeyPair::generate().unwrap();
        let pems = [parameters.self_signed(&key).unwrap().pem(), key.serialize_pem()];
        std::fs::write(folder.join(file), &pems[0]).unwrap();
        (Issuer::new(parameters, key), pems)
    };
    authority("other.pem");
    let (issuer, mut pems) = authority("ca.pem");
    if !self_signed {
        let (parameters, key) =
            (CertificateParams::new(["localhost".into()]).unwrap(), KeyPair::generate().unwrap());
        pems = [parameters.signed_by(&key, &issuer).unwrap().pem(), key.serialize_pem()];
    }
    for (file, pem) in ["server.pem", "server.key"].into_iter().zip(pems) {
        std::fs::write(folder.join(file), pem).unwrap();
        std::fs::set_permissions(folder.join(file), PermissionsExt::from_mode(0o600)).unwrap();
    }
}

/// Each case is a host, a query in which `~` is the server's folder, and the cause of its
/// refusal, if any.
async fn try_each(server: &Server, cases: &[(&str, &str, &str)]) {
    for (host, query, cause) in cases {
        let query = query.replace('~', server.folder().to_str().unwrap());
        let url = format!("{}?{query}", server.url.replace("127.0.0.1", host));
        let refusal = DieselStore::connect(&url).await.err().map(|error| error.to_string());
        let refusal = refusal.unwrap_or_default();
        assert!(
            refusal.contains(cause) && refusal.is_empty() == cause.is_empty(),
            "{url}: {refusal}"
        );
    }
}

fn postgres_with_tls(self_signed: bool) -> Server {
    Server::start_with("postgres", |folder| {
        write_certificates(folder, self_signed);
        std::fs::write(
            folder.join("hba"),
            "hostssl template1 all all trust clientcert=verify-ca\nhostssl all all all trust\n",
        )
        .unwrap();
        let folder = folder.display();
        vec![format!(
            "-c ssl=on -c ssl_cert_file={folder}/server.pem -c ssl_key_file={folder}/server.key -c ssl_ca_file={folder}/ca.pem -c hba_file={folder}/hba"
        )]
    })
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_verifies_as_much_as_the_url_asks() {
    for self_signed in [false, true] {
        let server = postgres_with_tls(self_signed);
        let untrusted = "invalid peer certificate";
        try_each(
            &server,
            &[
                ("localhost", "sslmode=verify-full&sslrootcert=~/ca.pem", ""),
                ("127.0.0.1", "sslmode=verify-full&sslrootcert=~/ca.pem", "not valid for name"),
                ("127.0.0.1", "sslmode=verify-ca&sslrootcert=~/ca.pem", ""),
                ("localhost", "sslmode=verify-full&sslrootcert=~/other.pem", untrusted),
                ("localhost", "sslmode=verify-ca&sslrootcert=~/other.pem", untrusted),
                ("localhost", "sslmode=require&sslrootcert=~/other.pem", untrusted),
                ("localhost", "sslrootcert=~/other.pem", untrusted),
                ("127.0.0.1", "sslrootcert=~/ca.pem&ssl_min_protocol_version=TLSv1.3", ""),
                ("localhost", "sslrootcert=system", untrusted),
                ("localhost", "sslmode=verify-full", untrusted),
                ("localhost", "sslmode=verify-full&sslrootcert=~/missing.pem", "missing.pem"),
                ("127.0.0.1", "sslmode=require", ""),
                ("127.0.0.1", "", ""),
                ("127.0.0.1", "sslmode=disable", "no encryption"),
            ],
        )
        .await;
        let identity = "dbname=template1&sslcert=~/server.pem&sslkey=~/server.key";
        try_each(
            &server,
            &[
                ("localhost", identity, ""),
                ("localhost", "dbname=template1&sslmode=require", "client certificate"),
            ],
        )
        .await;
        for (root, status) in [("ca.pem", 0), ("other.pem", 1)] {
            let mut migrate = std::process::Command::new(env!("CARGO_BIN_EXE_idempotency"));
            migrate.args(["migrate", "--database-url", &server.url]).env("PGSSLMODE", "verify-ca");
            let output = migrate.env("PGSSLROOTCERT", server.folder().join(root)).output().unwrap();
            assert_eq!(output.status.code(), Some(status), "{output:?}");
        }
    }
}

#[cfg(feature = "mysql")]
fn mysql_with_tls() -> Server {
    Server::start_with("mysql", |folder| {
        write_certificates(folder, false);
        std::fs::write(
            folder.join("init.sql"),
            "CREATE USER ann REQUIRE X509;\nGRANT ALL ON *.* TO ann;\n",
        )
        .unwrap();
        let folder = folder.display();
        vec![
            format!("--ssl-cert={folder}/server.pem"),
            format!("--ssl-key={folder}/server.key"),
            format!("--ssl-ca={folder}/ca.pem"),
            format!("--init-file={folder}/init.sql"),
            "--require-secure-transport=ON".into(),
        ]
    })
}

#[cfg(feature = "mysql")]
#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn mysql_verifies_as_much_as_the_url_asks() {
    let mut server = mysql_with_tls();
    try_each(
        &server,
        &[
            ("localhost", "ssl-mode=VERIFY_IDENTITY&ssl-ca=~/ca.pem", ""),
            ("127.0.0.1", "ssl-mode=VERIFY_IDENTITY&ssl-ca=~/ca.pem", "not valid for name"),
            ("127.0.0.1", "ssl-mode=VERIFY_CA&ssl-ca=~/ca.pem", ""),
            ("localhost", "ssl-mode=VERIFY_IDENTITY&ssl-ca=~/other.pem", "UnknownIssuer"),
            ("127.0.0.1", "ssl-ca=~/other.pem", "UnknownIssuer"),
            ("localhost", "ssl-mode=VERIFY_IDENTITY", "UnknownIssuer"),
            ("localhost", "ssl-ca=~/missing.pem", "missing.pem"),
            ("127.0.0.1", "ssl_mode=verify_ca&ssl_ca=~/ca.pem", ""),
            ("127.0.0.1", "require_ssl=true", "UnknownIssuer"),
            ("127.0.0.1", "require_ssl=true&verify_ca=false", ""),
            ("127.0.0.1", "useSSL=true", "useSSL is not supported"),
            ("127.0.0.1", "ssl-mode=required", ""),
            ("127.0.0.1", "", ""),
            ("127.0.0.1", "ssl-mode=DISABLED", "ERROR"),
        ],
    )
    .await;
    server.url = server.url.replace("root@", "ann@");
    let identity = "ssl-cert=~/server.pem&ssl-key=~/server.key";
    try_each(&server, &[("localhost", identity, ""), ("localhost", "", "Access denied")]).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_never_runs_in_clear_when_asked_for_tls() {
    let by_address = "sslmode=require&host=~&hostaddr=127.0.0.1";
    let with_root = "sslrootcert=~/ca.pem";
    let queries = ["sslmode=require", "sslmode=verify-full", "ssl=true", with_root, by_address];
    let server = Server::start("postgres");
    write_certificates(server.folder(), false);
    try_each(&server, &queries.map(|query| ("127.0.0.1", query, "does not support TLS"))).await;
}

#[cfg(feature = "mysql")]
#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn mysql_never_runs_in_clear_when_asked_for_tls() {
    let server =
        Server::start_with("mysql", |_| vec!["--loose-skip-ssl".into(), "--tls-version=".into()]);
    let queries = ["ssl-mode=REQUIRED", "ssl-mode=VERIFY_IDENTITY", "require_ssl=true"];
    try_each(&server, &queries.map(|query| ("127.0.0.1", query, "SSL"))).await;
}

#[cfg(feature = "mysql")]
#[tokio::test]
#[ignore = "needs MySQL or MariaDB"]
async fn mysql_over_tls_takes_each_kind_of_login_and_can_cancel_a_query() {
    use actix_web_idempotency::connect;
    use diesel::{dsl::sql, sql_types::BigInt};
    use diesel_async::{RunQueryDsl, SimpleAsyncConnection};

    let server = mysql_with_tls();
    let mut root = connect::mysql(&server.url).await.unwrap();
    // MariaDB switches to this plugin mid-login. MySQL's default asks for the whole password once.
    let plugin = match root.batch_execute("INSTALL SONAME 'auth_ed25519'").await {
        Ok(()) => "VIA ed25519 USING PASSWORD('secret')",
        Err(_) => "WITH caching_sha2_password BY 'secret'",
    };
    let users = format!("CREATE USER eve IDENTIFIED {plugin}; GRANT ALL ON *.* TO eve");
    root.batch_execute(&users).await.unwrap();
    let as_eve = |password| server.url.replace("root@", &format!("eve:{password}@"));
    let refusal = connect::mysql(&as_eve("wrong")).await.err().unwrap().to_string();
    assert!(refusal.contains("Access denied"), "{refusal}");
    connect::mariadb(&as_eve("secret")).await.unwrap();
    let mut eve = connect::mysql(&as_eve("secret")).await.unwrap();

    let large = diesel::select(sql::<diesel::sql_types::Text>("REPEAT('x', 3000000)"));
    assert_eq!(large.get_result::<String>(&mut eve).await.unwrap().len(), 3_000_000);

    let token = eve.cancel_token();
    let cancel = async {
        let sleepers =
            "(SELECT COUNT(*) FROM information_schema.processlist WHERE info LIKE 'DO SL%')";
        eventually("the query runs", async || {
            diesel::select(sql::<BigInt>(sleepers)).get_result(&mut root).await == Ok(1_i64)
        })
        .await;
        token.cancel_query().await.unwrap();
    };
    let both = async { tokio::join!(eve.batch_execute("DO SLEEP(600)"), cancel) };
    assert!(tokio::time::timeout(PATIENCE, both).await.is_ok());
}

/// `tests/outside` is an application with its own choice of rustls's features.
#[cfg(feature = "mysql")]
#[test]
#[ignore = "needs PostgreSQL, MySQL or MariaDB, and `scripts/outside`"]
fn outside_an_application_keeps_its_own_tls_provider() {
    let urls = [
        (postgres_with_tls(false), "sslmode=verify-full&sslrootcert"),
        (mysql_with_tls(), "ssl-mode=VERIFY_IDENTITY&ssl-ca"),
    ]
    .map(|(server, query)| {
        let (url, folder) = (server.url.replace("127.0.0.1", "localhost"), server.folder());
        (format!("{url}?{query}={}/ca.pem", folder.display()), server)
    });
    for providers in ["neither", "ring", "aws-lc-rs", "both"] {
        for installs in ["before", "after", "never"] {
            let mut application = outside(&format!("provider-{providers}"));
            let output = application.args([installs, &urls[0].0, &urls[1].0]).output().unwrap();
            assert!(output.status.success(), "{providers}, {installs}: {output:?}");
        }
    }
}
