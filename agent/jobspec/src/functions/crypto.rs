//! Hashes, UUIDs and RSA decryption.

use num_bigint::BigUint;
use sha2::Digest;
use uuid::Uuid;

use super::encoding::{decode_base64, utf8};
use super::{Arguments, Function, function};
use crate::diagnostic::{Fault, Result};
use crate::limits::{MAX_WORK, exceeded};
use crate::value::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    function("bcrypt", 1..=2, bcrypt),
    function("md5", 1..=1, hash::<md5::Md5>),
    function("rsadecrypt", 2..=2, rsadecrypt),
    function("sha1", 1..=1, hash::<sha1::Sha1>),
    function("sha256", 1..=1, hash::<sha2::Sha256>),
    function("sha512", 1..=1, hash::<sha2::Sha512>),
    function("uuidv4", 0..=0, |_| Ok(Uuid::new_v4().to_string().into())),
    function("uuidv5", 2..=2, uuidv5),
];

fn hash<D: Digest>(arguments: &Arguments) -> Result<Value> {
    Ok(hex::encode(D::digest(&*arguments.text(0)?)).into())
}

fn bcrypt(arguments: &Arguments) -> Result<Value> {
    const MAX_COST: i64 = 14;
    let given = if arguments.values.len() == 2 { arguments.int(1)? } else { 0 };
    // Go replaces any cost below its minimum, 4, with its default.
    let cost = if given < 4 { 10 } else { given };
    if cost > MAX_COST {
        return Err(exceeded(format!("the cost is above the limit of {MAX_COST}")));
    }
    arguments.host.charge(MAX_WORK >> (MAX_COST + 1 - cost))?;
    let password = arguments.text(0)?;
    if password.len() > 72 {
        return Err(Fault::new("the password is longer than 72 bytes"));
    }
    let hash =
        bcrypt::hash_with_result(&*password, cost as u32).map_err(|error| Fault::new(error.to_string()))?;
    Ok(hash.format_for_version(bcrypt::Version::TwoA).into())
}

fn uuidv5(arguments: &Arguments) -> Result<Value> {
    let namespace = arguments.get(0, |value| match &*value.to_text()? {
        "dns" => Ok(Uuid::NAMESPACE_DNS),
        "url" => Ok(Uuid::NAMESPACE_URL),
        "oid" => Ok(Uuid::NAMESPACE_OID),
        "x500" => Ok(Uuid::NAMESPACE_X500),
        other => Uuid::parse_str(other).map_err(|_| value.expected("dns, url, oid, x500 or a UUID")),
    })?;
    let digest = sha1::Sha1::new().chain_update(namespace).chain_update(&*arguments.text(1)?).finalize();
    Ok(uuid::Builder::from_sha1_bytes(std::array::from_fn(|index| digest[index]))
        .into_uuid()
        .to_string()
        .into())
}

/// PKCS #1 v1.5. Not constant-time, which is harmless where the caller supplies the key and sees the result.
fn rsadecrypt(arguments: &Arguments) -> Result<Value> {
    const MAX_BITS: u64 = 8192;
    let ciphertext = BigUint::from_bytes_be(&decode_base64(&arguments.text(0)?)?);
    let (modulus, exponent) = private_key(&arguments.text(1)?)
        .filter(|(modulus, exponent)| (512..=MAX_BITS).contains(&modulus.bits()) && exponent < modulus)
        .ok_or_else(|| {
            Fault::new(format!("expected an unencrypted `RSA PRIVATE KEY` of 512 to {MAX_BITS} bits"))
        })?;
    arguments.host.charge((modulus.bits().pow(3) >> 14) as usize)?;
    // The padded message is 0, 2, eight or more bytes that are not 0, then 0. The first 0 is lost here.
    let padded = ciphertext.modpow(&exponent, &modulus).to_bytes_be();
    let well_formed = ciphertext < modulus
        && padded.len() as u64 + 1 == modulus.bits().div_ceil(8)
        && padded.first() == Some(&2);
    match padded.iter().position(|byte| *byte == 0) {
        Some(end @ 9..) if well_formed => utf8(padded[end + 1..].to_vec()),
        _ => Err(Fault::new("the text was not encrypted for this key")),
    }
}

/// The modulus and private exponent: the second and fourth integers of RFC 8017's `RSAPrivateKey`.
fn private_key(pem: &str) -> Option<(BigUint, BigUint)> {
    let body = pem.split_once("-----BEGIN RSA PRIVATE KEY-----")?.1.split_once("-----END")?.0;
    let der = decode_base64(&body.split_whitespace().collect::<String>()).ok()?;
    let mut fields = der_value(&mut der.as_slice(), 0x30)?;
    let mut integer = || der_value(&mut fields, 0x02).map(BigUint::from_bytes_be);
    let (_version, modulus, _public, private) = (integer()?, integer()?, integer()?, integer()?);
    Some((modulus, private))
}

fn der_value<'a>(input: &mut &'a [u8], tag: u8) -> Option<&'a [u8]> {
    let (length, rest) = match input.strip_prefix(&[tag])? {
        [length @ ..=0x7f, rest @ ..] | [0x81, length, rest @ ..] => (usize::from(*length), rest),
        [0x82, high, low, rest @ ..] => (usize::from(u16::from_be_bytes([*high, *low])), rest),
        _ => return None,
    };
    let (value, rest) = rest.split_at_checked(length)?;
    *input = rest;
    Some(value)
}
