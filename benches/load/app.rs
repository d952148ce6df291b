//! The server under load: one process with two workers, holding ours and the baseline.

use std::{
    env,
    error::Error,
    net::TcpStream,
    process::{Child, Command},
    sync::LazyLock,
    time::Duration,
};

use actix_web::{
    App, HttpRequest, HttpResponse, HttpServer,
    web::{self, Bytes, Data},
};
use actix_web_idempotency::{
    Abandoned, Claim, DieselStore, Fingerprint, Idempotency, MemoryStore, Principal, Sweep,
};
use diesel::{ExpressionMethods, r2d2};
use diesel_async::{
    AsyncConnection, AsyncPgConnection, RunQueryDsl,
    async_connection_wrapper::AsyncConnectionWrapper,
    pooled_connection::{AsyncDieselConnectionManager, ManagerConfig, RecyclingMethod, deadpool},
};
use futures_util::StreamExt;
use rand::{RngExt, distr::Alphanumeric};

use crate::{server, textbook::Textbook};

diesel::table!(effects (amount) { amount -> Integer });

type Pool = deadpool::Pool<AsyncPgConnection>;
/// Like `PgConnection`, it does its own I/O on the calling thread, but it needs no libpq.
type BlockingConnection = AsyncConnectionWrapper<AsyncPgConnection>;
type BlockingPool = r2d2::Pool<r2d2::ConnectionManager<BlockingConnection>>;

pub(crate) struct Running {
    child: Child,
    pub(crate) port: u16,
}

impl Running {
    /// `settings` are `TTL_MS`, `LEASE_MS`, `SWEEP_MS` and `NO_TEXTBOOK`.
    pub(crate) fn start(url: &str, settings: &[(&str, &str)]) -> Self {
        let port = server::free_port();
        let mut command = Command::new(env::current_exe().unwrap());
        let mut child = command
            .args(["serve", url, &port.to_string()])
            .envs(settings.iter().copied())
            .spawn()
            .unwrap();
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            assert!(child.try_wait().unwrap().is_none(), "the server exited");
            std::thread::sleep(Duration::from_millis(20));
        }
        Self { child, port }
    }

    pub(crate) fn memory_mib(&self) -> f64 {
        server::memory_mib(self.child.id(), "VmRSS").unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn answer(size: usize) -> HttpResponse {
    // PostgreSQL would compress a repeated byte to nothing, which no real answer allows.
    static FILLER: LazyLock<Vec<u8>> =
        LazyLock::new(|| rand::rng().sample_iter(Alphanumeric).take(1 << 20).collect());
    HttpResponse::Created().content_type("application/json").body(&FILLER[..size])
}

/// Of as many bytes as the path says, if it does.
fn answer_for(request: &HttpRequest) -> HttpResponse {
    answer(request.match_info().get("size").map_or(300, |size| size.parse().unwrap()))
}

async fn plain(_body: Bytes) -> HttpResponse {
    answer(300)
}

/// Takes a body of any size, waits as the path says, and answers with as many bytes as it says.
async fn shaped(path: web::Path<(usize, u64)>, mut body: web::Payload) -> HttpResponse {
    while body.next().await.is_some() {}
    if path.1 > 0 {
        tokio::time::sleep(Duration::from_millis(path.1)).await;
    }
    answer(path.0)
}

async fn insert(connection: &mut AsyncPgConnection) -> diesel::QueryResult<usize> {
    diesel::insert_into(effects::table).values(effects::amount.eq(1)).execute(connection).await
}

type Outcome = Result<HttpResponse, Box<dyn Error>>;

async fn our_insert(request: HttpRequest, claim: Claim, pool: Data<Pool>, _body: Bytes) -> Outcome {
    let work = async |connection: &mut deadpool::Object<_>| {
        Ok(insert(connection).await.map(|_| answer_for(&request))?)
    };
    claim.transaction(&mut pool.get().await?, work).await
}

async fn bare_insert(pool: Data<Pool>, _body: Bytes) -> Outcome {
    pool.get().await?.transaction(async |connection| insert(connection).await).await?;
    Ok(answer(300))
}

async fn own_insert(claim: Claim, pool: Data<Pool>, _body: Bytes) -> Outcome {
    let (record, mut connection) = (claim.recorder().prepare(answer(300)), pool.get().await?);
    let recorded = connection.transaction(async |connection| {
        insert(connection).await?;
        record.write(connection).await
    });
    Ok(recorded.await?.into())
}

fn blocking_insert(connection: &mut BlockingConnection) -> diesel::QueryResult<usize> {
    let insert = diesel::insert_into(effects::table).values(effects::amount.eq(1));
    diesel::RunQueryDsl::execute(insert, connection)
}

type BlockingFailure = Box<dyn Error + Send + Sync>;

async fn our_blocking_insert(claim: Claim, pool: Data<BlockingPool>, _body: Bytes) -> Outcome {
    let work = |connection: &mut r2d2::PooledConnection<_>| {
        Ok::<_, BlockingFailure>(blocking_insert(connection).map(|_| answer(300))?)
    };
    claim.blocking_transaction(move || pool.get(), work).await.map_err(|error| error as _)
}

async fn bare_blocking_insert(pool: Data<BlockingPool>, _body: Bytes) -> Outcome {
    let work = move || Ok(diesel::Connection::transaction(&mut *pool.get()?, blocking_insert)?);
    web::block(work).await?.map_err(|error: BlockingFailure| error as Box<dyn Error>)?;
    Ok(answer(300))
}

async fn their_insert(request: HttpRequest, body: Bytes, store: Data<Textbook>) -> Outcome {
    store.insert_exactly_once(&request, &body, answer_for(&request)).await
}

/// Runs as many outside steps as the path says, each with a value of as many bytes as it says.
async fn stepped(claim: Claim, path: web::Path<(usize, usize)>, _body: Bytes) -> Outcome {
    for step in 0..path.0 {
        let value = async |_| Ok::<_, Box<dyn Error>>("x".repeat(path.1));
        claim.step_with_key(&step.to_string(), value).await?;
    }
    Ok(answer(300))
}

/// Like [`stepped`], and each step is a transaction with one insert.
async fn stepped_inserts(
    claim: Claim,
    path: web::Path<(usize, usize)>,
    pool: Data<Pool>,
    _body: Bytes,
) -> Outcome {
    for step in 0..path.0 {
        let work = async |connection: &mut deadpool::Object<_>| {
            insert(connection).await.map(|_| "x".repeat(path.1))
        };
        claim.step_transaction(&step.to_string(), &mut pool.get().await?, work).await?;
    }
    Ok(answer(300))
}

/// Leaves its step `mail` for an operator to settle.
async fn interrupted(claim: Claim, _body: Bytes) -> Outcome {
    claim.step_once("mail", async || Err::<(), Box<dyn Error>>("no reply".into())).await?;
    Ok(answer(300))
}

async fn their_plain(
    request: HttpRequest,
    body: Bytes,
    store: Data<Textbook>,
) -> actix_web::Result<HttpResponse> {
    store.serve(&request, &body, async { answer_for(&request) }).await
}

pub(crate) async fn serve(url: String, port: u16) -> Result<(), Box<dyn Error>> {
    let millis =
        |name| env::var(name).ok().map(|value| Duration::from_millis(value.parse().unwrap()));
    let store = DieselStore::connect(&url).await?;
    store.migrate().await?;
    let caller = || Principal::trusted_header("X-User");
    // One caller may have half of the places.
    let mut ours = Idempotency::builder(store.clone(), caller()).max_running(20_000);
    if let Some(ttl) = millis("TTL_MS") {
        ours = ours.ttl(ttl);
    }
    if let Some(lease) = millis("LEASE_MS") {
        ours = ours.lease(lease);
    }
    let ours = ours.build()?;
    let rerunnable = Idempotency::builder(store.clone(), caller());
    let rerunnable = rerunnable.on_abandoned(Abandoned::RunAgain).build()?;
    let json =
        Idempotency::builder(store.clone(), caller()).fingerprint(Fingerprint::json()).build()?;
    let memory = Idempotency::builder(MemoryStore::new(), caller()).build()?;
    millis("SWEEP_MS").map(|interval| Sweep::new().spawn(store, interval));
    let sqlite = (!url.contains("://")).then(|| Textbook::sqlite(&url));
    let has_textbook = env::var("NO_TEXTBOOK").is_err();
    let blocking_pool = (BlockingPool::builder().max_size(16).min_idle(Some(0)))
        .test_on_check_out(false)
        .build_unchecked(r2d2::ConnectionManager::new(&url));

    let server = HttpServer::new(move || {
        let mut config = ManagerConfig::default();
        config.recycling_method = RecyclingMethod::Fast;
        let pool =
            Pool::builder(AsyncDieselConnectionManager::new_with_config(&url, config)).max_size(8);
        let (url, sqlite) = (url.clone(), sqlite.clone());
        let mut app = App::new()
            .app_data(Data::new(pool.build().unwrap()))
            .app_data(Data::new(blocking_pool.clone()));
        if has_textbook {
            app = app.data_factory(move || {
                let (url, sqlite) = (url.clone(), sqlite.clone());
                async move {
                    match sqlite {
                        Some(connection) => Ok(Textbook::Sqlite(connection)),
                        #[cfg(feature = "mysql")]
                        None if url.starts_with("mysql") => {
                            crate::textbook_mysql::Connections::open(&url)
                                .await
                                .map(Textbook::Mysql)
                        }
                        None => Textbook::postgres(&url).await,
                    }
                }
            });
        }
        // Paths of one length, and no route behind a pattern, so that routing favours none.
        app.route("/ours", web::post().to(plain).wrap(ours.clone()))
            .route("/bare", web::post().to(plain))
            .route("/book", web::post().to(their_plain))
            .route("/heap", web::post().to(plain).wrap(memory.clone()))
            .route("/ours/insert", web::post().to(our_insert).wrap(rerunnable.clone()))
            .route("/mark/insert", web::post().to(our_insert).wrap(ours.clone()))
            .route("/bare/insert", web::post().to(bare_insert))
            .route("/owns/insert", web::post().to(own_insert).wrap(rerunnable.clone()))
            .route("/book/insert", web::post().to(their_insert))
            .route("/ours/thread", web::post().to(our_blocking_insert).wrap(rerunnable.clone()))
            .route("/bare/thread", web::post().to(bare_blocking_insert))
            .route("/fail", web::post().to(interrupted).wrap(ours.clone()))
            .route("/ours/insert/{size}", web::post().to(our_insert).wrap(rerunnable.clone()))
            .route("/book/insert/{size}", web::post().to(their_insert))
            .route("/rows/{count}/{size}", web::post().to(stepped_inserts).wrap(rerunnable.clone()))
            .route("/step/{count}/{size}", web::post().to(stepped).wrap(ours.clone()))
            .route("/ours/{size}/{sleep}", web::post().to(shaped).wrap(ours.clone()))
            .route("/json/{size}/{sleep}", web::post().to(shaped).wrap(json.clone()))
            .route("/bare/{size}/{sleep}", web::post().to(shaped))
            .route("/book/{size}/0", web::post().to(their_plain))
    });
    Ok(server.workers(2).backlog(16_384).bind(("127.0.0.1", port))?.run().await?)
}
