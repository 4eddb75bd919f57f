//! X.509 certificates and their public keys.

use memchr::memmem;
use p384::ecdsa::signature::hazmat::PrehashVerifier;
use p384::pkcs8::DecodePublicKey;
use rsa::RsaPublicKey;
use x509_cert::der::{Decode, Encode, SliceReader};

use crate::digest::Digest;

pub(crate) type Certificate = x509_cert::TbsCertificate;

/// Returns the version 3 certificates that are embedded in `image`.
pub(crate) fn find_all(image: &[u8]) -> Vec<Certificate> {
    /// The version field and the tag of the serial number, which follow a 4-byte `SEQUENCE` header.
    const FIRST_FIELDS: &[u8] = b"\xa0\x03\x02\x01\x02\x02";
    let certificates = memmem::find_iter(image, FIRST_FIELDS).filter_map(|offset| {
        let data = &image[offset.checked_sub(4)?..];
        Certificate::decode(&mut SliceReader::new(&data[..data.len().min(1 << 16)]).ok()?).ok()
    });
    certificates.collect()
}

#[derive(PartialEq)]
pub(crate) enum PublicKey {
    Rsa(RsaPublicKey),
    P256(p256::ecdsa::VerifyingKey),
    P384(p384::ecdsa::VerifyingKey),
}

impl PublicKey {
    /// Returns `None` for a key of another algorithm.
    pub fn read(certificate: &Certificate) -> Option<Self> {
        let der = certificate.subject_public_key_info.to_der().ok()?;
        (DecodePublicKey::from_public_key_der(&der).map(Self::Rsa))
            .or_else(|_| DecodePublicKey::from_public_key_der(&der).map(Self::P256))
            .or_else(|_| DecodePublicKey::from_public_key_der(&der).map(Self::P384))
            .ok()
    }

    pub fn is_valid_signature(&self, digest: Digest, data: &[u8], signature: &[u8]) -> bool {
        let hash = digest.compute(data);
        match self {
            Self::Rsa(key) => key.verify(digest.get_rsa_padding(), &hash, signature).is_ok(),
            Self::P256(key) => p256::ecdsa::Signature::from_der(signature)
                .is_ok_and(|signature| key.verify_prehash(&hash, &signature).is_ok()),
            Self::P384(key) => p384::ecdsa::Signature::from_der(signature)
                .is_ok_and(|signature| key.verify_prehash(&hash, &signature).is_ok()),
        }
    }
}
