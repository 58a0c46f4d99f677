//! Sprig's passwords, ciphers, keys and certificates. Most give a new result at each rendering.

use std::time::{Duration, SystemTime};

use aws_lc_rs::cipher::{
    AES_256, DecryptionContext, PaddedBlockDecryptingKey, PaddedBlockEncryptingKey, UnboundCipherKey,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, RsaKeySize,
};

use super::Sprig;
use crate::arguments::{Argument, Rest};
use crate::fault::{Fault, Result};
use crate::functions::encodings::decode_standard;
use crate::value::{Text, Value, structure, text};

/// The library's own words are left out, since they may quote a key.
fn failed<E>(_: E) -> Fault {
    "cannot use what it was given".into()
}

pub(super) fn add(sprig: &mut Sprig<'_>) {
    sprig.add("bcrypt", |password: Text| bcrypt(&password));
    sprig.add("htpasswd", |user: String, password: Text| {
        bcrypt(&password).map(|hash| format!("{user}:{hash}"))
    });
    sprig.add("derivePassword", derive_password);
    sprig.add("encryptAES", |password: Text, plain: Text| {
        let mut bytes = plain.to_vec();
        let key = PaddedBlockEncryptingKey::cbc_pkcs7(aes_key(&password)?).map_err(failed)?;
        let context = key.encrypt(&mut bytes).map_err(failed)?;
        let vector: &[u8] = (&context).try_into().map_err(failed)?;
        Result::Ok(if plain.is_empty() {
            String::new()
        } else {
            BASE64_STANDARD.encode([vector, &bytes].concat())
        })
    });
    sprig.add("decryptAES", |password: Text, encrypted: Text| {
        let mut bytes = decode_standard(&encrypted)?;
        let Some((vector, rest)) = bytes.split_first_chunk_mut::<16>() else { return Ok(Vec::new()) };
        let key = PaddedBlockDecryptingKey::cbc_pkcs7(aes_key(&password)?).map_err(failed)?;
        key.decrypt(rest, DecryptionContext::Iv128((*vector).into()))
            .map(|plain| plain.to_vec())
            .map_err(failed)
    });

    sprig.add("genPrivateKey", |kind: String| match &*kind {
        "" | "rsa" => rsa_key(RsaKeySize::_4096),
        "ecdsa" => Ok(KeyPair::generate().map_err(failed)?.serialize_pem()),
        "ed25519" => Ok(KeyPair::generate_for(&rcgen::PKCS_ED25519).map_err(failed)?.serialize_pem()),
        _ => Err("makes \"rsa\", \"ecdsa\" and \"ed25519\" keys".into()),
    });
    sprig.add("buildCustomCert", |certificate: Text, key: Text| {
        Result::Ok(pair(decode_standard(&certificate)?, decode_standard(&key)?))
    });
    sprig.add("genCA genCAWithKey", |name: String, days: i64, Rest(more): Rest<Value>| {
        let mut subject = subject(name, Vec::new(), days)?;
        subject.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        subject.key_usages.push(KeyUsagePurpose::KeyCertSign);
        issue(&subject, more)
    });
    sprig.add(
        "genSelfSignedCert genSelfSignedCertWithKey genSignedCert genSignedCertWithKey",
        |name: String, addresses: Vec<String>, hosts: Vec<String>, days: i64, Rest(more): Rest<Value>| {
            issue(&subject(name, [addresses, hosts].concat(), days)?, more)
        },
    );
}

fn bcrypt(password: &[u8]) -> Result<String> {
    Ok(bcrypt::non_truncating_hash_with_result(password, 10)
        .map_err(failed)?
        .format_for_version(bcrypt::Version::TwoA))
}

/// The password itself is the key, cut or filled with zeroes.
fn aes_key(password: &[u8]) -> Result<UnboundCipherKey> {
    let mut key = password.to_vec();
    key.resize(32, 0);
    UnboundCipherKey::new(&AES_256, &key).map_err(failed)
}

/// Version 3 of the Master Password algorithm.
fn derive_password(counter: i64, kind: String, password: Text, user: Text, site: Text) -> Result<String> {
    let shapes: Vec<String> = match &*kind {
        "long" => {
            let syllables = ["vvv", "cvv", "vcv", "vvc", "ccv", "vcc", "cvc"];
            let shape = |ends: &str, at| {
                let mut parts: Vec<_> = ends.chars().map(|end| format!("Cvc{end}")).collect();
                parts.insert(at, "no".into());
                parts.concat()
            };
            syllables.iter().flat_map(|ends| [1, 2, 3].map(|at| shape(ends, at))).collect()
        }
        "maximum" => vec![format!("ano{}", "x".repeat(17)), format!("a{}no", "x".repeat(17))],
        "medium" => vec!["CvcnoCvc".into(), "CvcCvcno".into()],
        "basic" => vec!["aaanaaan".into(), "aannaaan".into(), "aaannaaa".into()],
        "short" => vec!["Cvcn".into()],
        "pin" => vec!["nnnn".into()],
        _ => return Err("was given an unknown kind of password".into()),
    };
    let scoped =
        |name: &[u8]| [b"com.lyndir.masterpassword", &(name.len() as u32).to_be_bytes()[..], name].concat();
    let mut key = [0; 64];
    scrypt::scrypt(&password, &scoped(&user), &scrypt::Params::new(15, 8, 2).map_err(failed)?, &mut key)
        .map_err(failed)?;
    let mac = Hmac::<sha2::Sha256>::new_from_slice(&key).map_err(failed)?;
    let seed =
        mac.chain_update(scoped(&site)).chain_update((counter as u32).to_be_bytes()).finalize().into_bytes();

    const ANY: &[u8] = b"AEIOUaeiouBCDFGHJKLMNPQRSTVWXYZbcdfghjklmnpqrstvwxyz0123456789!@#$%^&*()";
    let letter = |(class, &number): (char, &u8)| {
        let letters = match class {
            'v' => &ANY[5..10],
            'C' => &ANY[10..31],
            'c' => &ANY[31..52],
            'a' => &ANY[..52],
            'n' => &ANY[52..62],
            'o' => b"@&%?,=[]_:-+*$#!'^~;()/.",
            _ => ANY,
        };
        char::from(letters[usize::from(number) % letters.len()])
    };
    Ok(shapes[usize::from(seed[0]) % shapes.len()].chars().zip(&seed[1..]).map(letter).collect())
}

fn rsa_key(size: RsaKeySize) -> Result<String> {
    Ok(KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size).map_err(failed)?.serialize_pem())
}

fn pair(certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Value {
    structure("sprig.certificate", [("Cert", text(certificate)), ("Key", text(key))])
}

fn subject(name: String, alternatives: Vec<String>, days: i64) -> Result<CertificateParams> {
    let mut subject = CertificateParams::new(alternatives).map_err(failed)?;
    subject.distinguished_name = DistinguishedName::new();
    subject.distinguished_name.push(DnType::CommonName, name);
    let (now, days) = (
        SystemTime::now(),
        u64::try_from(days).ok().filter(|&days| days < 1_000_000).ok_or("is given days out of range")?,
    );
    (subject.not_before, subject.not_after) = (now.into(), (now + Duration::from_hours(24 * days)).into());
    subject.key_usages = vec![KeyUsagePurpose::KeyEncipherment, KeyUsagePurpose::DigitalSignature];
    subject.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    Ok(subject)
}

/// `more` may hold the authority that signs, and the subject's key.
fn issue(subject: &CertificateParams, more: Vec<Value>) -> Result {
    let (authority, key): (Vec<_>, Vec<_>) = more.into_iter().partition(|it| matches!(it, Value::Struct(_)));
    let pem = key.into_iter().next().map_or_else(|| rsa_key(RsaKeySize::_2048), String::read)?;
    let key = KeyPair::from_pem(&pem).map_err(failed)?;
    let certificate = match authority.first() {
        Some(authority) => {
            let field = |name| String::read(authority.field(name).cloned().unwrap_or_default());
            let signer = KeyPair::from_pem(&field("Key")?).map_err(failed)?;
            subject.signed_by(&key, &Issuer::from_ca_cert_pem(&field("Cert")?, signer).map_err(failed)?)
        }
        None => subject.self_signed(&key),
    };
    Ok(pair(certificate.map_err(failed)?.pem(), pem))
}
