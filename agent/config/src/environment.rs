//! The variables that configure the clients of Consul and Vault. Each stands for a setting, which a file overrides.

use std::path::Path;

use crate::Location;
use crate::syntax::{Entry, Value};

const CONSUL: [(&str, &str); 11] = [
    ("CONSUL_HTTP_ADDR", "address"),
    ("CONSUL_HTTP_TOKEN", "token"),
    ("CONSUL_HTTP_TOKEN_FILE", "token_file"),
    ("CONSUL_HTTP_AUTH", "auth"),
    ("CONSUL_HTTP_SSL", "ssl"),
    ("CONSUL_HTTP_SSL_VERIFY", "verify_ssl"),
    ("CONSUL_CACERT", "ca_file"),
    ("CONSUL_CAPATH", "ca_path"),
    ("CONSUL_CLIENT_CERT", "cert_file"),
    ("CONSUL_CLIENT_KEY", "key_file"),
    ("CONSUL_TLS_SERVER_NAME", "tls_server_name"),
];

const VAULT: [(&str, &str); 9] = [
    ("VAULT_ADDR", "address"),
    ("VAULT_TOKEN", "token"),
    ("VAULT_NAMESPACE", "namespace"),
    ("VAULT_SKIP_VERIFY", "tls_skip_verify"),
    ("VAULT_CACERT", "ca_file"),
    ("VAULT_CAPATH", "ca_path"),
    ("VAULT_CLIENT_CERT", "cert_file"),
    ("VAULT_CLIENT_KEY", "key_file"),
    ("VAULT_TLS_SERVER_NAME", "tls_server_name"),
];

pub fn entries() -> Vec<Entry> {
    let entry = |key: &str, variable: &str, value| Entry {
        key: key.into(),
        place: Location { order: 0, file: Path::new(variable).into(), line: 0 },
        value,
    };
    let block = |name, variables: &[(&str, &str)]| {
        let setting = |&(variable, key)| {
            let text = std::env::var(variable).ok().filter(|text| !text.is_empty())?;
            Some(entry(key, variable, Value::Scalar(text)))
        };
        entry(name, "the environment", Value::Object(variables.iter().filter_map(setting).collect()))
    };
    vec![block("consul", &CONSUL), block("vault", &VAULT)]
}
