//! TLS to MySQL, through a relay on loopback.
//!
//! mysql_async takes no TLS configuration and no stream. Its own TLS installs a rustls provider
//! for the whole process, or panics. So it speaks in clear to this relay, which adds the TLS.

use std::{io, net::Ipv4Addr, sync::Arc};

use mysql_async::{Conn, Opts, OptsBuilder};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

/// The second byte of the capability flags holds `CLIENT_SSL`.
const CLIENT_SSL: u8 = 0x08;
/// The part of a login before the user's name. Sent alone, it asks for TLS.
const LOGIN_HEAD: usize = 32;
const OK: u8 = 0x00;
const ERROR: u8 = 0xff;
/// What `caching_sha2_password` says when it knows the password, and when it wants it whole.
const PASSWORD_KNOWN: &[u8] = &[1, 3];
const PASSWORD_WANTED: &[u8] = &[1, 4];

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("the server does not offer SSL")]
    NoTls,
    #[error("the TLS handshake failed")]
    Handshake(#[source] io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Driver(#[from] mysql_async::Error),
}

#[derive(Clone)]
struct Relay {
    options: Opts,
    tls: TlsConnector,
    /// The driver's user name. Any local process can reach the relay, and no other knows this.
    secret: String,
}

type Streams = (TcpStream, TlsStream<TcpStream>);

pub(super) async fn connect(options: Opts, tls: ClientConfig) -> Result<Conn, Failure> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let secret = hex::encode(rand::random::<[u8; 16]>());
    let local = OptsBuilder::from_opts(options.clone())
        .ip_or_hostname(Ipv4Addr::LOCALHOST.to_string())
        .tcp_port(listener.local_addr()?.port())
        .user(Some(&secret));
    let relay = Relay { options, tls: Arc::new(tls).into(), secret };
    let accept = async move {
        let streams = relay.log_in(listener.accept().await?.0).await?;
        // The driver connects again only to cancel a query of this connection.
        tokio::spawn(async move {
            tokio::select! {
                () = pass_on(streams) => {}
                _ = relay.serve(listener) => {}
            }
        });
        Ok::<_, Failure>(())
    };
    // The relay first, since it knows why the driver was cut off.
    let (_, connection) = futures_util::try_join!(accept, async { Ok(Conn::new(local).await?) })?;
    Ok(connection)
}

impl Relay {
    async fn serve(&self, listener: TcpListener) {
        while let Ok((driver, _)) = listener.accept().await {
            if let Ok(streams) = self.log_in(driver).await {
                tokio::spawn(pass_on(streams));
            }
        }
        std::future::pending().await
    }

    /// Passes the login on. The server counts one packet more than the driver: the TLS request.
    async fn log_in(&self, mut driver: TcpStream) -> Result<Streams, Failure> {
        let host = self.options.ip_or_hostname();
        let mut server = TcpStream::connect((host, self.options.tcp_port())).await?;
        driver.set_nodelay(true)?;
        server.set_nodelay(true)?;

        let (_, greeting) = read(&mut server).await?;
        if let [ERROR, _, _, message @ ..] = &greeting[..] {
            return Err(io::Error::other(String::from_utf8_lossy(message)).into());
        }
        // The flags come 13 bytes after the server's version.
        let flags = memchr::memchr(0, &greeting).and_then(|end| greeting.get(end + 15));
        if flags.is_none_or(|flags| flags & CLIENT_SSL == 0) {
            return Err(Failure::NoTls);
        }
        write(&mut driver, 0, &greeting).await?;

        let (_, mut login) = read(&mut driver).await?;
        let name = LOGIN_HEAD..LOGIN_HEAD + self.secret.len();
        if login.get(name.clone()) != Some(self.secret.as_bytes()) {
            return Err(io::Error::other("another process connected to the TLS relay").into());
        }
        login.splice(name, self.options.user().unwrap_or_default().bytes());
        login[1] |= CLIENT_SSL;
        write(&mut server, 1, &login[..LOGIN_HEAD]).await?;
        let host = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let mut server = self.tls.connect(host, server).await.map_err(Failure::Handshake)?;
        write(&mut server, 2, &login).await?;

        let mut to_driver = 2_u8;
        loop {
            let (number, packet) = read(&mut server).await?;
            let next = number.wrapping_add(1);
            // The driver, which sees no TLS, would ask for an RSA key that the server will not give.
            let wants_password = packet == PASSWORD_WANTED;
            write(&mut driver, to_driver, if wants_password { PASSWORD_KNOWN } else { &packet })
                .await?;
            to_driver = to_driver.wrapping_add(1);
            if matches!(packet[..], [OK | ERROR, ..]) {
                return Ok((driver, server));
            } else if wants_password {
                let password = format!("{}\0", self.options.pass().unwrap_or_default());
                write(&mut server, next, password.as_bytes()).await?;
            } else if packet != PASSWORD_KNOWN {
                write(&mut server, next, &read(&mut driver).await?.1).await?;
                to_driver = to_driver.wrapping_add(1);
            }
        }
    }
}

/// Ends with either side, so that a silent server holds no socket open.
async fn pass_on((mut driver, server): Streams) {
    let (mut from_driver, mut to_driver) = driver.split();
    let (mut from_server, mut to_server) = tokio::io::split(server);
    tokio::select! {
        _ = copy(&mut from_driver, &mut to_server) => {}
        _ = copy(&mut from_server, &mut to_driver) => {}
    }
}

/// A packet's number and payload.
async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<(u8, Vec<u8>)> {
    let head = stream.read_u32_le().await?;
    let mut payload = vec![0; head as usize & 0xff_ffff];
    stream.read_exact(&mut payload).await?;
    Ok(((head >> 24) as u8, payload))
}

async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    number: u8,
    payload: &[u8],
) -> io::Result<()> {
    let head = u32::from(number) << 24 | payload.len() as u32;
    stream.write_all(&[&head.to_le_bytes(), payload].concat()).await?;
    stream.flush().await
}
