//! Encodings and digests.

use base64::engine::general_purpose::{GeneralPurpose, PAD};
use base64::{Engine, alphabet};
use bstr::ByteSlice;
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256, Sha512};

use super::Table;
use crate::arguments::Rest;
use crate::fault::{Fault, Result};
use crate::go::json::{self, Style};
use crate::go::{spew, toml, yaml};
use crate::value::{Text, Value, map};

const STANDARD: GeneralPurpose =
    GeneralPurpose::new(&alphabet::STANDARD, PAD.with_decode_allow_trailing_bits(true));
const URL: GeneralPurpose =
    GeneralPurpose::new(&alphabet::URL_SAFE, PAD.with_decode_allow_trailing_bits(true));

pub(super) fn add(table: &mut Table) {
    table.add("base64Encode sprig_b64enc", |s: Text| STANDARD.encode(&**s));
    table.add("base64URLEncode", |s: Text| URL.encode(&**s));
    table.add("base64Decode sprig_b64dec", |s: Text| decode(&STANDARD, &s));
    table.add("base64URLDecode", |s: Text| decode(&URL, &s));
    table.add("sprig_b32enc", |s: Text| data_encoding::BASE32.encode(&s));
    table.add("sprig_b32dec", |s: Text| {
        data_encoding::BASE32.decode(&s).map_err(|_| Fault::from("was given what is not Base32"))
    });

    table.add("md5sum", |s: Text| hex::encode(md5::Md5::digest(&**s)));
    table.add("sprig_sha1sum", |s: Text| hex::encode(sha1::Sha1::digest(&**s)));
    table.add("sha256Hex sprig_sha256sum", |s: Text| hex::encode(Sha256::digest(&**s)));
    table.add("sprig_sha512sum", |s: Text| hex::encode(Sha512::digest(&**s)));
    table.add("sprig_adler32sum", |s: Text| adler2::adler32_slice(&s).to_string());
    table.add("hmacSHA256Hex", |message: Text, secret: Text| {
        let mac = Hmac::<Sha256>::new_from_slice(&secret).map_err(|_| Fault::from("cannot use that key"))?;
        Result::Ok(hex::encode(mac.chain_update(&**message).finalize().into_bytes()))
    });

    table.add("parseJSON", |s: Text| if s.is_empty() { Ok(map([])) } else { json::decode(&s) });
    table.add("sprig_mustFromJson", |s: Text| json::decode(&s));
    table.add("sprig_fromJson", |s: Text| json::decode(&s).unwrap_or_default());
    for (names, is_indented, escapes_html) in [
        ("toJSON sprig_toJson sprig_mustToJson", false, true),
        ("toJSONPretty sprig_toPrettyJson sprig_mustToPrettyJson", true, true),
        ("toUnescapedJSON sprig_toRawJson sprig_mustToRawJson", false, false),
        ("toUnescapedJSONPretty", true, false),
    ] {
        table.add(names, move |value: Value| json::encode(&value, Style { is_indented, escapes_html }));
    }
    table.add("parseYAML", |s: String| if s.is_empty() { Ok(map([])) } else { yaml::decode(&s) });
    table.add("spew_sdump", |Rest(values): Rest<Value>| {
        values.iter().map(|it| spew::dump(it, 0) + "\n").collect::<String>()
    });
    // These print to the agent's own output in Nomad, and add nothing to the file.
    table.add("spew_dump spew_printf", |_: Rest<Value>| "");
    table.add("toYAML", |value: Value| yaml::encode(&value));
    table.add("toTOML", |value: Value| toml::encode(&value));
}

pub(super) fn decode_standard(encoded: &[u8]) -> Result<Vec<u8>> {
    decode(&STANDARD, encoded)
}

/// Go skips line ends.
fn decode(engine: &GeneralPurpose, encoded: &[u8]) -> Result<Vec<u8>> {
    engine
        .decode(encoded.replace("\r", "").replace("\n", ""))
        .map_err(|_| "was given what is not Base64".into())
}
