//! A private key and its certificate, of the kinds that the kernel verifies: RSA or ECDSA.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use p384::ecdsa::signature::hazmat::PrehashSigner;
use p384::pkcs8::DecodePrivateKey;
use rsa::RsaPrivateKey;
use rsa::pkcs1::DecodeRsaPrivateKey;
use rsa::rand_core::OsRng;
use rsa::traits::PublicKeyParts;
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::der::{Any, Decode};
use x509_cert::spki::AlgorithmIdentifierOwned;

use crate::certificate::{Certificate, PublicKey};
use crate::compression::read_expanded;
use crate::digest::Digest;

const RSA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.1");

pub struct SigningKey {
    secret: Secret,
    certificate: Certificate,
}

enum Secret {
    Rsa(RsaPrivateKey),
    P256(p256::ecdsa::SigningKey),
    P384(p384::ecdsa::SigningKey),
}

impl SigningKey {
    /// Each file may be PEM or DER, and both may be one file, as `certs/signing_key.pem` is.
    pub fn open(key: &Path, certificate: &Path) -> Result<Self> {
        let secret = read_der(key, "PRIVATE KEY")
            .and_then(|found| Secret::parse(&found[0]))
            .with_context(|| format!("cannot read the key {}", key.display()))?;
        let parse = |der: &Vec<u8>| {
            x509_cert::Certificate::from_der(der).context("not an X.509 certificate")
        };
        let chain: Vec<x509_cert::Certificate> = read_der(certificate, "CERTIFICATE")
            .and_then(|found| found.iter().map(parse).collect())
            .with_context(|| format!("cannot read the certificate {}", certificate.display()))?;
        // A kernel would refuse every module, and only at the next boot.
        let matching = (chain.into_iter().map(|certificate| certificate.tbs_certificate))
            .find(|certificate| PublicKey::read(certificate) == Some(secret.get_public_key()))
            .with_context(|| {
                format!("{} is not the certificate of {}", certificate.display(), key.display())
            })?;
        Ok(Self { secret, certificate: matching })
    }

    pub(crate) fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    pub(crate) fn sign(
        &self,
        digest: Digest,
        data: &[u8],
    ) -> Result<(AlgorithmIdentifierOwned, Vec<u8>)> {
        let hash = digest.compute(data);
        let ecdsa = AlgorithmIdentifierOwned { oid: digest.get_ecdsa_oid(), parameters: None };
        match &self.secret {
            Secret::Rsa(key) => {
                // The random numbers only blind the private key; the signature is deterministic.
                let signature = key.sign_with_rng(&mut OsRng, digest.get_rsa_padding(), &hash)?;
                Ok((
                    AlgorithmIdentifierOwned { oid: RSA, parameters: Some(Any::null()) },
                    signature,
                ))
            }
            Secret::P256(key) => {
                let signature: p256::ecdsa::DerSignature = key.sign_prehash(&hash)?;
                Ok((ecdsa, signature.as_bytes().to_vec()))
            }
            Secret::P384(key) => {
                let signature: p384::ecdsa::DerSignature = key.sign_prehash(&hash)?;
                Ok((ecdsa, signature.as_bytes().to_vec()))
            }
        }
    }
}

impl Secret {
    /// `der` is PKCS#8, or the older form for its algorithm.
    fn parse(der: &[u8]) -> Result<Self> {
        use {p256::SecretKey as P256, p384::SecretKey as P384};
        if let Ok(key) =
            RsaPrivateKey::from_pkcs8_der(der).or_else(|_| RsaPrivateKey::from_pkcs1_der(der))
            && (2048..=4096).contains(&key.n().bits())
        {
            Ok(Self::Rsa(key))
        } else if let Ok(key) = P256::from_pkcs8_der(der).or_else(|_| P256::from_sec1_der(der)) {
            Ok(Self::P256(key.into()))
        } else if let Ok(key) = P384::from_pkcs8_der(der).or_else(|_| P384::from_sec1_der(der)) {
            Ok(Self::P384(key.into()))
        } else {
            bail!(
                "not an RSA key of 2048 to 4096 bits or an ECDSA key on P-256 or P-384; \
                 if it has a passphrase, write it out with `openssl pkey` first"
            )
        }
    }

    fn get_public_key(&self) -> PublicKey {
        match self {
            Self::Rsa(key) => PublicKey::Rsa(key.to_public_key()),
            Self::P256(key) => PublicKey::P256(*key.verifying_key()),
            Self::P384(key) => PublicKey::P384(*key.verifying_key()),
        }
    }
}

/// The PEM blocks whose label ends in `label`, or the whole file if it is DER. Never empty.
fn read_der(path: &Path, label: &str) -> Result<Vec<Vec<u8>>> {
    let file = read_expanded(path)?;
    let blocks = pem::parse_many(&file)?;
    if blocks.is_empty() {
        return Ok(vec![file]);
    }
    let matching = blocks.into_iter().filter(|block| block.tag().ends_with(label));
    let found: Vec<_> = matching.map(pem::Pem::into_contents).collect();
    ensure!(!found.is_empty(), "it holds no {}", label.to_lowercase());
    Ok(found)
}
