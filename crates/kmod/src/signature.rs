//! The signature that is appended to a module.
//!
//! A signed module is the ELF file, a PKCS#7 message, a 12-byte `struct module_signature` that ends
//! in the message's big-endian length, and a marker. It covers every byte, so any rewrite loses it.

use anyhow::{Context, Result, bail, ensure};
use cms::cert::IssuerAndSerialNumber;
use cms::content_info::{CmsVersion, ContentInfo};
use cms::signed_data::{
    EncapsulatedContentInfo, SignedData, SignerIdentifier, SignerInfo, SignerInfos,
};
use memchr::memmem;
use object::LittleEndian as LE;
use object::read::elf::{FileHeader, SectionHeader};
use serde::Serialize;
use x509_cert::der::asn1::{ObjectIdentifier, OctetString};
use x509_cert::der::{Any, Decode, Encode};
use x509_cert::ext::pkix::SubjectKeyIdentifier;
use x509_cert::spki::AlgorithmIdentifierOwned;

use crate::arch;
use crate::certificate::{Certificate, PublicKey};
use crate::digest::Digest;
use crate::signing_key::SigningKey;

const MARKER: &[u8] = b"~Module signature appended~\n";
/// `struct module_signature` before its length; 2 is `PKEY_ID_PKCS7`.
const TRAILER_START: [u8; 8] = [0, 0, 2, 0, 0, 0, 0, 0];
const DER_SEQUENCE: u8 = 0x30;
const DAMAGED: &str = "its signature is damaged";
const DATA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.7.1");
const SIGNED_DATA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.7.2");

/// What to do about signatures in a rewrite.
pub enum Signatures {
    /// No choice was made, so signed input is an error.
    Refuse,
    Drop,
    /// Signed modules are only decompressed.
    Keep,
    /// Every module is signed. Without a digest, each keeps the one of its old signature, which its
    /// kernel is sure to have built in.
    Sign(Box<SigningKey>, Option<Digest>),
}

/// The error for signed input under [`Signatures::Refuse`].
#[derive(Debug)]
pub struct ChoiceNeeded;

impl std::fmt::Display for ChoiceNeeded {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(
            "it is signed, and any rewrite loses the signature. Choose one of:
  --sign KEY CERT     sign again, with a key that the kernel trusts
  --drop-signatures   write unsigned modules, which a kernel that enforces signatures refuses
  --keep-signatures   only decompress, which keeps the signature and gains little",
        )
    }
}

impl std::error::Error for ChoiceNeeded {}

impl Signatures {
    /// Whether a module's bytes may change.
    pub(crate) fn permit_rewrite(&self, signed: bool) -> Result<bool> {
        match self {
            Self::Refuse if signed => bail!(ChoiceNeeded),
            Self::Keep => Ok(!signed),
            _ => Ok(true),
        }
    }

    pub(crate) fn get_certificate(&self) -> Option<&Certificate> {
        if let Self::Sign(key, _) = self { Some(key.certificate()) } else { None }
    }

    /// The last step of a rewrite. `old` is the signature that the module had.
    pub(crate) fn finish(&self, mut module: Vec<u8>, old: Option<&[u8]>) -> Result<Vec<u8>> {
        if let Self::Sign(key, digest) = self {
            let old = || Digest::from_oid(signer_info(old?).ok()?.digest_alg.oid);
            let message = message(key, digest.or_else(old).unwrap_or(Digest::Sha256), &module)?;
            let length = (message.len() as u32).to_be_bytes();
            module.extend([&message[..], &TRAILER_START, &length, MARKER].concat());
        }
        Ok(module)
    }
}

/// What the kernel's `sign-file` writes: a detached signature without certificates or attributes.
fn message(key: &SigningKey, digest: Digest, module: &[u8]) -> Result<Vec<u8>> {
    let digest_algorithm = AlgorithmIdentifierOwned { oid: digest.oid(), parameters: None };
    let (signature_algorithm, signature) = key.sign(digest, module)?;
    let signer = SignerInfo {
        version: CmsVersion::V1,
        sid: SignerIdentifier::IssuerAndSerialNumber(IssuerAndSerialNumber {
            issuer: key.certificate().issuer.clone(),
            serial_number: key.certificate().serial_number.clone(),
        }),
        digest_alg: digest_algorithm.clone(),
        signed_attrs: None,
        signature_algorithm,
        signature: OctetString::new(signature)?,
        unsigned_attrs: None,
    };
    let signed = SignedData {
        version: CmsVersion::V1,
        digest_algorithms: vec![digest_algorithm].try_into()?,
        encap_content_info: EncapsulatedContentInfo { econtent_type: DATA, econtent: None },
        certificates: None,
        crls: None,
        signer_infos: SignerInfos(vec![signer].try_into()?),
    };
    Ok(ContentInfo { content_type: SIGNED_DATA, content: Any::encode_from(&signed)? }.to_der()?)
}

fn signer_info(message: &[u8]) -> Result<SignerInfo> {
    let content_info = ContentInfo::from_der(message)?;
    let signed: SignedData = content_info.content.decode_as()?;
    let EncapsulatedContentInfo { econtent_type, econtent } = signed.encap_content_info;
    ensure!(
        (content_info.content_type, econtent_type, econtent) == (SIGNED_DATA, DATA, None),
        "it is not a detached PKCS#7 signature"
    );
    signed.signer_infos.0.into_vec().into_iter().next().context("it names no signer")
}

/// Who a signature says it is from. Only the kernel knows whether to believe it.
#[derive(Serialize)]
pub struct Signer {
    pub issuer: Option<String>,
    pub digest: Option<Digest>,
}

impl Signer {
    pub fn of(message: &[u8]) -> Result<Self> {
        let info = signer_info(message).context(DAMAGED)?;
        let issuer = match info.sid {
            SignerIdentifier::IssuerAndSerialNumber(id) => Some(id.issuer.to_string()),
            SignerIdentifier::SubjectKeyIdentifier(_) => None,
        };
        Ok(Self { issuer, digest: Digest::from_oid(info.digest_alg.oid) })
    }
}

/// Fails if `message` names one of `certificates` as its signer, but does not match `module`. The
/// kernel rejects such a module even if it does not enforce signatures.
pub(crate) fn verify<'a>(
    message: &[u8],
    module: &[u8],
    certificates: impl IntoIterator<Item = &'a Certificate>,
) -> Result<()> {
    let info = signer_info(message).context(DAMAGED)?;
    let certificate = certificates.into_iter().find(|certificate| match &info.sid {
        SignerIdentifier::IssuerAndSerialNumber(id) => {
            (&id.issuer, &id.serial_number) == (&certificate.issuer, &certificate.serial_number)
        }
        SignerIdentifier::SubjectKeyIdentifier(id) => {
            matches!(certificate.get::<SubjectKeyIdentifier>(), Ok(Some((_, own))) if own == *id)
        }
    });
    let key = certificate.and_then(PublicKey::read);
    if let (Some(key), Some(digest)) = (key, Digest::from_oid(info.digest_alg.oid)) {
        ensure!(
            key.is_valid_signature(digest, module, info.signature.as_bytes()),
            "{DAMAGED}, or the module was changed after it was signed; reinstall the module"
        );
    }
    Ok(())
}

/// Returns the ELF file and, if it is signed, the last PKCS#7 message, which is the one the kernel
/// checks. Fails if the signature is malformed or incomplete.
pub fn split(file: &[u8]) -> Result<(&[u8], Option<&[u8]>)> {
    let Some(signed) = file.strip_suffix(MARKER) else {
        let trailing_bytes = get_trailing_bytes(file).unwrap_or_default();
        ensure!(
            trailing_bytes.first() != Some(&DER_SEQUENCE)
                && memmem::find(trailing_bytes, MARKER).is_none(),
            "{DAMAGED}: the file does not end with the signature marker; reinstall the module"
        );
        return Ok((file, None));
    };
    let parts = signed.split_last_chunk::<12>().and_then(|(rest, trailer)| {
        let length = u32::from_be_bytes(trailer.strip_prefix(&TRAILER_START)?.try_into().ok()?);
        rest.split_at_checked(rest.len().checked_sub(length as usize)?)
    });
    let (module, message) = parts.context(DAMAGED)?;
    signer_info(message).context(DAMAGED)?;
    Ok((module, Some(message)))
}

/// Returns what follows the last section or the section table of an ELF file.
fn get_trailing_bytes(file: &[u8]) -> Option<&[u8]> {
    let (header, _) = arch::elf_header(file).ok()?;
    let sections = header.section_headers(LE, file).ok().filter(|all| !all.is_empty())?;
    let ranges = sections.iter().filter_map(|section| section.file_range(LE));
    let ranges = ranges.chain([(header.e_shoff(LE), size_of_val(sections) as u64)]);
    file.get(ranges.map(|(offset, size)| offset.saturating_add(size)).max()? as usize..)
}
