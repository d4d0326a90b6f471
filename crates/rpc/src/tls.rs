//! TLS 1.3 with raw Ed25519 keys (RFC 7250): no certificates, and so nothing that expires.

use std::sync::Arc;

use flashweave_keys::{Key, PublicKey};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, NamedGroup,
    ServerConfig, SignatureScheme,
};

/// The DER that precedes an Ed25519 key in a SubjectPublicKeyInfo, and its seed in PKCS #8 (RFC 8410).
const PUBLIC_PREFIX: [u8; 12] =
    [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];
const PRIVATE_PREFIX: [u8; 16] = [
    0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20,
];

pub(crate) fn client(key: &Key) -> Arc<ClientConfig> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("ring has TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(OnlyKey(key.cluster)))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(own(key))));
    config.resumption = Resumption::disabled();
    config.into()
}

pub(crate) fn server(key: &Key) -> Arc<ServerConfig> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("ring has TLS 1.3")
        .with_client_cert_verifier(Arc::new(AnyKey))
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own(key))));
    (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    config.into()
}

pub(crate) fn public_key(der: &[u8]) -> Result<PublicKey, Error> {
    let key = der.strip_prefix(&PUBLIC_PREFIX).and_then(|key| key.try_into().ok());
    Ok(PublicKey(key.ok_or(CertificateError::BadEncoding)?))
}

#[expect(
    deprecated,
    reason = "it has no post-quantum key exchange; aws-lc has, and takes minutes to build"
)]
fn provider() -> Arc<CryptoProvider> {
    let mut provider = ring::default_provider();
    // A server that has P-384 insists on it, and a thousand clients then cost it seconds.
    provider.kx_groups.retain(|group| group.name() == NamedGroup::X25519);
    provider.into()
}

fn own(key: &Key) -> Arc<CertifiedKey> {
    let private = [&PRIVATE_PREFIX[..], key.signing_seed().bytes()].concat();
    let signer = ring::sign::any_eddsa_type(&private.into()).expect("any 32 bytes are a seed");
    Arc::new(CertifiedKey::new(vec![[&PUBLIC_PREFIX[..], &key.public().0].concat().into()], signer))
}

/// What a client accepts.
#[derive(Debug)]
struct OnlyKey(PublicKey);

/// What a server accepts, as far as TLS goes. Its service then looks the key up.
#[derive(Debug)]
struct AnyKey;

/// The methods that both of rustls's verifiers have.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            match public_key(key)?.has_signed(message, signed.signature()) {
                true => Ok(HandshakeSignatureValid::assertion()),
                false => Err(CertificateError::BadSignature.into()),
            }
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for OnlyKey {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match public_key(key)? == self.0 {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(CertificateError::UnknownIssuer.into()),
        }
    }

    verify_signatures!();
}

impl ClientCertVerifier for AnyKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        public_key(key).map(|_| ClientCertVerified::assertion())
    }

    verify_signatures!();
}
