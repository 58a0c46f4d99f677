//! Mutual TLS, as Nomad's agents use it among themselves.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::{
    self, ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

#[derive(Clone)]
pub struct TlsFiles {
    pub authority: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// Without this check, any certificate from the authority is accepted as a server's, even a client's.
    pub verify_server_name: bool,
    pub only_tls13: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("read {} as PEM: {}", .0.display(), .1)]
    Read(PathBuf, pem::Error),
    #[error("use {}: {}", .0.display(), .1)]
    Unusable(PathBuf, rustls::Error),
    #[error("the region {0:?} cannot be part of a certificate's name")]
    Region(String),
}

#[derive(Clone)]
pub struct Tls {
    pub files: TlsFiles,
    connector: TlsConnector,
    /// The expected name, which is the same for every server, whatever address is dialled.
    server: ServerName<'static>,
}

/// The side of TLS that an HTTP port needs.
#[derive(Clone)]
pub struct Acceptor(TlsAcceptor);

impl TlsFiles {
    fn roots(&self) -> Result<RootCertStore, TlsError> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(&self.authority)? {
            roots.add(certificate).map_err(unusable(&self.authority))?;
        }
        Ok(roots)
    }

    fn key(&self) -> Result<PrivateKeyDer<'static>, TlsError> {
        read_pem(&self.key)
            .and_then(|text| PrivateKeyDer::from_pem_slice(&text))
            .map_err(|error| TlsError::Read(self.key.clone(), error))
    }

    fn versions(&self) -> &'static [&'static rustls::SupportedProtocolVersion] {
        const NEWEST: &[&rustls::SupportedProtocolVersion] = &[&rustls::version::TLS13];
        if self.only_tls13 { NEWEST } else { rustls::DEFAULT_VERSIONS }
    }
}

fn unusable(path: &Path) -> impl FnOnce(rustls::Error) -> TlsError {
    |error| TlsError::Unusable(path.into(), error)
}

impl Acceptor {
    /// Blocks on the files. With `verifies_clients`, each client must show a certificate from the authority.
    pub fn load(files: &TlsFiles, verifies_clients: bool) -> Result<Self, TlsError> {
        let provider = Arc::new(crypto::aws_lc_rs::default_provider());
        let verifier = match verifies_clients {
            true => WebPkiClientVerifier::builder_with_provider(files.roots()?.into(), Arc::clone(&provider))
                .build()
                .map_err(|error| unusable(&files.authority)(rustls::Error::General(error.to_string())))?,
            false => WebPkiClientVerifier::no_client_auth(),
        };
        let builder = ServerConfig::builder_with_provider(provider).with_protocol_versions(files.versions());
        let builder = builder.map_err(unusable(&files.certificate))?.with_client_cert_verifier(verifier);
        let config = builder.with_single_cert(certificates(&files.certificate)?, files.key()?);
        Ok(Self(Arc::new(config.map_err(unusable(&files.key))?).into()))
    }

    pub async fn accept(
        &self,
        tcp: TcpStream,
    ) -> std::io::Result<tokio_rustls::server::TlsStream<TcpStream>> {
        self.0.accept(tcp).await
    }
}

impl Tls {
    /// Blocks on the files.
    pub fn load(files: TlsFiles, region: &str) -> Result<Self, TlsError> {
        let (roots, provider) = (files.roots()?, Arc::new(crypto::aws_lc_rs::default_provider()));
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(files.versions());
        let builder = builder.map_err(unusable(&files.certificate))?;
        let builder = match files.verify_server_name {
            true => builder.with_root_certificates(roots),
            false => {
                builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyName { roots, algorithms }))
            }
        };
        let config = builder.with_client_auth_cert(certificates(&files.certificate)?, files.key()?);
        Ok(Self {
            connector: Arc::new(config.map_err(unusable(&files.key))?).into(),
            server: format!("server.{region}.nomad")
                .try_into()
                .map_err(|_| TlsError::Region(region.into()))?,
            files,
        })
    }

    pub(crate) async fn handshake(&self, tcp: TcpStream) -> std::io::Result<TlsStream<TcpStream>> {
        self.connector.connect(self.server.clone(), tcp).await
    }
}

fn read_pem(path: &Path) -> Result<Vec<u8>, pem::Error> {
    let bytes = std::fs::read(path).map_err(pem::Error::Io)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let all =
        read_pem(path).and_then(|text| CertificateDer::pem_slice_iter(&text).collect::<Result<Vec<_>, _>>());
    all.and_then(|all| if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) })
        .map_err(|error| TlsError::Read(path.into(), error))
}

/// Checks all of a server's certificate but its name.
#[derive(Debug)]
struct AnyName {
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(certificate)?;
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            chain,
            now,
            self.algorithms.all,
        )?;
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
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
