//! TLS as libpq and the `mysql` client check it, on rustls.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    version::{TLS12, TLS13},
};

use super::errors::invalid;
use crate::store::StoreError;

/// How much of the server's certificate is checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verify {
    Nothing,
    Chain,
    ChainAndName,
}

pub(super) struct Tls {
    pub(super) verify: Verify,
    /// The CAs to trust in place of the system's.
    pub(super) roots: Option<PathBuf>,
    pub(super) certificate: Option<PathBuf>,
    pub(super) key: Option<PathBuf>,
    pub(super) allow_tls12: bool,
}

impl Tls {
    pub(super) fn config(self) -> Result<ClientConfig, StoreError> {
        let provider = provider().ok_or_else(|| {
            invalid(
                "the built-in TLS does not run on this processor; turn on the `ring-tls` feature, \
                 install a rustls provider before connecting, or disable TLS in the URL",
            )
        })?;
        let roots = match (self.verify, self.roots) {
            (Verify::Nothing, _) => None,
            (_, Some(file)) => Some(certificates(&file)?),
            (_, None) => Some(rustls_native_certs::load_native_certs().certs),
        };
        if roots.as_ref().is_some_and(Vec::is_empty) {
            return Err(invalid(
                "this system has no CA certificates; install them, or name a file",
            ));
        }
        let verifier = Verifier {
            roots,
            check_name: self.verify == Verify::ChainAndName,
            algorithms: provider.signature_verification_algorithms,
        };
        let versions: &[_] = if self.allow_tls12 { &[&TLS13, &TLS12] } else { &[&TLS13] };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(versions)
            .map_err(invalid)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        match (self.certificate, self.key) {
            (None, None) => Ok(builder.with_no_client_auth()),
            (Some(chain), Some(key)) => {
                let key = PrivateKeyDer::from_pem_file(&key).map_err(|error| {
                    invalid(format!("{key:?} must hold an unencrypted PEM key: {error}"))
                })?;
                builder.with_client_auth_cert(certificates(&chain)?, key).map_err(invalid)
            }
            _ => Err(invalid("a client certificate and its key go together")),
        }
    }
}

/// The application's provider if it has installed one, and otherwise one that needs no feature
/// of rustls. Installing it would make the application's own `install_default` fail.
#[allow(unreachable_code)]
fn provider() -> Option<Arc<CryptoProvider>> {
    if let Some(installed) = CryptoProvider::get_default() {
        return Some(Arc::clone(installed));
    }
    // graviola panics without these instructions.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("aes")
        && is_x86_feature_detected!("pclmulqdq")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("adx")
        && is_x86_feature_detected!("avx2")
    {
        return Some(Arc::new(rustls_graviola::default_provider()));
    }
    #[cfg(target_arch = "aarch64")]
    if std::arch::is_aarch64_feature_detected!("aes")
        && std::arch::is_aarch64_feature_detected!("pmull")
        && std::arch::is_aarch64_feature_detected!("sha2")
    {
        return Some(Arc::new(rustls_graviola::default_provider()));
    }
    #[cfg(feature = "ring-tls")]
    #[allow(deprecated, reason = "it has no post-quantum key exchange, but runs everywhere")]
    return Some(Arc::new(crypto::ring::default_provider()));
    None
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, StoreError> {
    match CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(invalid(format!("{file:?} holds no PEM certificate"))),
        found => found.map_err(|error| invalid(format!("{file:?}: {error}"))),
    }
}

#[derive(Debug)]
struct Verifier {
    roots: Option<Vec<CertificateDer<'static>>>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            let mut anchors = RootCertStore::empty();
            anchors.add_parsable_certificates(roots.iter().cloned());
            match verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &anchors,
                intermediates,
                now,
                self.algorithms.all,
            ) {
                // A self-signed certificate is often marked as a CA, which webpki refuses of a
                // server. It says so only of one that is within its dates.
                Err(error)
                    if roots.contains(certificate)
                        && error.to_string().contains("CaUsedAsEndEntity") => {}
                verified => verified?,
            }
            if self.check_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
