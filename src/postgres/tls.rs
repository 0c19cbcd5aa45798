//! TLS with libpq's meanings, which are not the web's: encryption, the issuer and the host name are asked for
//! separately, and a self-signed certificate with only a common name, as Postgres's manual makes one, must work.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;
use x509_cert::TbsCertificate;
use x509_cert::der::oid::db::{rfc4519::COMMON_NAME, rfc5280::ID_CE_SUBJECT_ALT_NAME};
use x509_cert::der::{Decode, Encode};

use crate::{Error, Result};

/// libpq's `sslmode`, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl SslMode {
    pub const NAMES: [(&str, Self); 6] = [
        ("disable", Self::Disable),
        ("allow", Self::Allow),
        ("prefer", Self::Prefer),
        ("require", Self::Require),
        ("verify-ca", Self::VerifyCa),
        ("verify-full", Self::VerifyFull),
    ];
}

/// The TLS parameters of a URL.
#[derive(Clone)]
pub(super) struct Tls {
    pub mode: SslMode,
    pub system_roots: bool,
    pub roots: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// Where libpq looks for the files that are not named.
    pub directory: Option<PathBuf>,
}

impl Tls {
    /// Reads the files anew, so that a renewed certificate needs no restart.
    pub fn connector(&self) -> Result<MakeRustlsConnect> {
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange, and is much lighter to build")]
        let provider = Arc::new(crypto::ring::default_provider());
        let verifier = Verifier {
            roots: self.trusted()?,
            check_name: self.mode == SslMode::VerifyFull,
            algorithms: provider.signature_verification_algorithms,
        };
        let identity = self.identity(&provider)?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(Error::session)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        Ok(MakeRustlsConnect::new(match identity {
            Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
            None => builder.with_no_client_auth(),
        }))
    }

    fn file(&self, named: Option<&PathBuf>, usual: &str) -> Option<PathBuf> {
        named.cloned().or_else(|| Some(self.directory.as_ref()?.join(usual)).filter(|path| path.exists()))
    }

    /// As in libpq, the issuer is checked in every mode once there are roots to check it against.
    fn trusted(&self) -> Result<Option<Arc<Roots>>> {
        static SYSTEM: LazyLock<Arc<Roots>> =
            LazyLock::new(|| Roots::new(rustls_native_certs::load_native_certs().certs));
        if self.system_roots {
            return Ok(Some(SYSTEM.clone()));
        }
        match self.file(self.roots.as_ref(), "root.crt") {
            Some(path) => Ok(Some(Roots::new(certificates("sslrootcert", &path)?))),
            None if self.mode < SslMode::VerifyCa => Ok(None),
            None => Err(Error::session("there is no root certificate to verify the server against")
                .fix("add sslrootcert=<the CA's file> to the database URL, or sslrootcert=system for a public CA")),
        }
    }

    fn identity(&self, provider: &CryptoProvider) -> Result<Option<CertifiedKey>> {
        let Some(certificate) = self.file(self.certificate.as_ref(), "postgresql.crt") else { return Ok(None) };
        let path = self.file(self.key.as_ref(), "postgresql.key").ok_or_else(|| {
            Error::session("the client certificate has no key").fix("add sslkey=<its key file> to the database URL")
        })?;
        let key = PrivateKeyDer::from_pem_file(&path).map_err(|cause| unreadable("sslkey", &path, cause))?;
        let key = provider.key_provider.load_private_key(key).map_err(|cause| unreadable("sslkey", &path, cause))?;
        Ok(Some(CertifiedKey::new(certificates("sslcert", &certificate)?, key)))
    }
}

fn certificates(parameter: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(unreadable(parameter, path, "it holds no certificate")),
        read => read.map_err(|cause| unreadable(parameter, path, cause)),
    }
}

fn unreadable(parameter: &str, path: &Path, cause: impl Display) -> Error {
    Error::session(format_args!("cannot use {}: {cause}", path.display()))
        .fix(format_args!("point {parameter} at a readable, unencrypted PEM file"))
}

/// Words a failed TLS handshake.
pub(super) fn failure(error: &std::io::Error) -> Error {
    use CertificateError::{Expired, ExpiredContext, NotValidForName, NotValidForNameContext};
    let fix = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) => {
            "connect by a host name that the server's certificate lists, or use sslmode=verify-ca"
        }
        Some(rustls::Error::InvalidCertificate(Expired | ExpiredContext { .. })) => "renew the server's certificate",
        Some(rustls::Error::InvalidCertificate(_)) => {
            "point sslrootcert at the CA that signed the server's certificate, which must be X.509 version 3"
        }
        _ => {
            "check that the server offers TLS 1.2 or later, and that it trusts the issuer of sslcert if that is set; \
             or use sslmode=disable"
        }
    };
    Error::session(format_args!("TLS failed: {error}")).fix(fix)
}

#[derive(Debug)]
struct Roots {
    store: RootCertStore,
    certificates: Vec<CertificateDer<'static>>,
}

impl Roots {
    fn new(certificates: Vec<CertificateDer<'static>>) -> Arc<Self> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(certificates.iter().cloned());
        Arc::new(Self { store, certificates })
    }
}

#[derive(Debug)]
struct Verifier {
    roots: Option<Arc<Roots>>,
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
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(certificate)?;
        // A self-signed certificate is usually marked as a CA, which the web's rules forbid a server to present.
        if roots.certificates.contains(certificate) {
            let validity = fields(certificate)?.validity;
            let [from, until] = [validity.not_before, validity.not_after].map(|at| at.to_unix_duration().as_secs());
            if !(from..=until).contains(&now.as_secs()) {
                return Err(CertificateError::Expired.into());
            }
        } else {
            verify_server_cert_signed_by_trust_anchor(&parsed, &roots.store, intermediates, now, self.algorithms.all)?;
        }
        if self.check_name
            && let Err(mismatch) = verify_server_name(&parsed, name)
            && !is_named_only_by_common_name(&fields(certificate)?, &name.to_str())
        {
            return Err(mismatch);
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        // By the bare key, because rustls cannot parse the version 1 certificates that `openssl x509 -req` makes.
        let key = fields(certificate)?.subject_public_key_info.to_der().map_err(|_| CertificateError::BadEncoding)?;
        crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn fields(certificate: &CertificateDer<'_>) -> Result<TbsCertificate, CertificateError> {
    let parsed = x509_cert::Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?;
    Ok(parsed.tbs_certificate)
}

/// libpq falls back on the common name of a certificate that has no alternative names.
fn is_named_only_by_common_name(certificate: &TbsCertificate, host: &str) -> bool {
    let mut attributes = certificate.subject.0.iter().flat_map(|part| part.0.iter());
    !certificate.extensions.iter().flatten().any(|extension| extension.extn_id == ID_CE_SUBJECT_ALT_NAME)
        && attributes.find(|attribute| attribute.oid == COMMON_NAME).is_some_and(|attribute| {
            let (name, host) = match (attribute.value.value(), host.split_once('.')) {
                ([b'*', b'.', domain @ ..], Some((_, host_domain))) => (domain, host_domain),
                (name, _) => (name, host),
            };
            name.eq_ignore_ascii_case(host.as_bytes())
        })
}
