//! An artifact's address, in go-getter's notation: `git::https://host/repo//within?ref=v1`.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Url;
use taskward_model::job::Artifact;

use super::checksum::{Checksum, Expected};
use super::s3::Bucket;
use super::unpack::Format;

pub enum Protocol {
    Http,
    Git { reference: Option<String>, depth: Option<u32>, ssh_key: Option<Vec<u8>> },
    S3(Box<Bucket>),
}

pub struct Source {
    pub protocol: Protocol,
    /// The URL without the parts that we interpret ourselves.
    pub url: Url,
    /// The subdirectory that is wanted. Its names may be patterns.
    pub within: PathBuf,
    pub checksum: Option<Expected>,
    pub format: Option<Format>,
    pub file_name: String,
}

/// The source is one that Nomad takes.
#[derive(Debug, thiserror::Error)]
#[error("Taskward does not support {0}")]
pub struct Unsupported(pub String);

const FORGES: [&str; 3] = ["github.com/", "gitlab.com/", "bitbucket.org/"];

/// Returns the kind of source and its URL, which the shorthands for forges, SSH and S3 leave out.
fn detect(written: &str) -> Result<(&str, Url)> {
    let (forced, text) = written.split_once("::").filter(|(forced, _)| !forced.contains(['/', '['])).unzip();
    let text = text.unwrap_or(written);
    let host = text.split('/').next().unwrap_or_default();
    let (kind, whole) = match text.split_once("://") {
        Some(("s3", rest)) => ("s3", format!("https://{rest}")),
        Some(("git" | "ssh", _)) => ("git", text.to_owned()),
        Some((scheme, _)) => (scheme, text.to_owned()),
        None if FORGES.iter().any(|forge| text.starts_with(forge)) => {
            // What follows the owner and the repository is a subdirectory, except where groups can nest.
            let parts: Vec<_> = text.splitn(4, '/').collect();
            let is_deep =
                parts.len() == 4 && !text.contains("//") && host != "gitlab.com" && !parts[2].contains('?');
            (
                "git",
                if is_deep {
                    format!("https://{}//{}", parts[..3].join("/"), parts[3])
                } else {
                    format!("https://{text}")
                },
            )
        }
        None if let Some((login, path)) = text.split_once(':').filter(|(login, _)| login.contains('@')) => {
            ("git", format!("ssh://{login}/{}", path.strip_prefix('/').unwrap_or(path)))
        }
        None if host.ends_with(".amazonaws.com") => ("s3", format!("https://{text}")),
        None if host.ends_with("googleapis.com") => bail!(Unsupported("`gcs` artifacts".into())),
        None if forced.is_some() => ("https", format!("https://{text}")),
        None => bail!("an artifact's source starts with `http://`, `https://`, `git::` or `s3::`"),
    };
    let kind = forced.unwrap_or(kind);
    let schemes = match kind {
        "git" => &["http", "https", "git", "ssh"][..],
        "http" | "https" | "s3" => &["http", "https"],
        other => bail!(Unsupported(format!("`{other}` artifacts"))),
    };
    let url = Url::parse(&whole).context("an artifact's source is not a URL")?;
    ensure!(schemes.contains(&url.scheme()), Unsupported(format!("`{}` artifacts", url.scheme())));
    Ok((kind, url))
}

impl Source {
    pub fn read(artifact: &Artifact) -> Result<Self> {
        let (kind, mut url) = detect(artifact.source.trim())?;
        let path = url.path().to_owned();
        let (path, within) = path.split_once("//").unwrap_or((&path, ""));
        url.set_path(path);
        let decoded = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy();

        let mut options: BTreeMap<String, String> =
            url.query_pairs().into_owned().chain(artifact.options.clone()).collect();
        let mut take = |name: &str| options.remove(name).filter(|value| !value.is_empty());
        let (checksum, archive, file_name) = (take("checksum"), take("archive"), take("filename"));
        let protocol = match kind {
            "git" => git(take)?,
            "s3" => Protocol::S3(Bucket::new(&url, take)?.into()),
            _ => Protocol::Http,
        };
        ensure!(
            checksum.is_none() || kind != "git",
            "a repository has no `checksum`; name a commit as its `ref`"
        );
        keep_in_query(&mut url, |name| options.contains_key(name) && !artifact.options.contains_key(name));
        for (name, value) in options.iter().filter(|(name, _)| artifact.options.contains_key(*name)) {
            url.query_pairs_mut().append_pair(name, value);
        }

        let last = decoded(path.rsplit('/').next().unwrap_or_default());
        let (format, stem) = match archive.as_deref() {
            Some("false") => (None, &*last),
            Some(name) => {
                let (format, _) = Format::of(&format!(".{name}"))
                    .with_context(|| format!("{name:?} is not a kind of archive"))?;
                (Some(format), &*last)
            }
            None => Format::of(&last).map_or((None, &*last), |(format, stem)| (Some(format), stem)),
        };
        let file_name = file_name.unwrap_or_else(|| if stem.is_empty() { "download" } else { stem }.into());
        ensure!(!file_name.contains('/') && file_name != "..", "{file_name:?} cannot be a file's name");
        let within = PathBuf::from(&*decoded(within));
        ensure!(
            within.components().all(|part| matches!(part, Component::Normal(_))),
            "{within:?} is not within the artifact"
        );
        let checksum = checksum.as_deref().map(Expected::read).transpose()?;
        Ok(Self { protocol, url, within, checksum, format, file_name })
    }

    /// The checksum, if the job itself gives it.
    pub fn known_checksum(&self) -> Option<&Checksum> {
        if let Some(Expected::Given(checksum)) = &self.checksum { Some(checksum) } else { None }
    }
}

fn git(mut take: impl FnMut(&str) -> Option<String>) -> Result<Protocol> {
    let reference = take("ref");
    ensure!(reference.as_ref().is_none_or(|name| !name.starts_with('-')), "a `ref` cannot start with a dash");
    // A `+` in a query has become a space.
    let ssh_key = take("sshkey")
        .map(|key| BASE64_STANDARD.decode(key.trim().replace(' ', "+").replace(['\r', '\n'], "")));
    Ok(Protocol::Git {
        reference,
        depth: take("depth").map(|text| text.parse()).transpose().context("read `depth`")?,
        ssh_key: ssh_key.transpose().ok().context("`sshkey` must be a private key in Base64")?,
    })
}

/// The remaining parameters stay exactly as written, since the URL may be signed.
fn keep_in_query(url: &mut Url, is_kept: impl Fn(&str) -> bool) {
    let Some(query) = url.query() else { return };
    let is_kept = |pair: &&str| form_urlencoded::parse(pair.as_bytes()).all(|(name, _)| is_kept(&name));
    let kept: Vec<_> = query.split('&').filter(is_kept).collect();
    let query = (!kept.is_empty()).then(|| kept.join("&"));
    url.set_query(query.as_deref());
}

/// Omits the user, password and query, any of which may be a secret.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = self.url.port().map(|port| format!(":{port}")).unwrap_or_default();
        write!(
            f,
            "{}://{}{port}{}",
            self.url.scheme(),
            self.url.host_str().unwrap_or_default(),
            self.url.path()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shorthands_stand_for_whole_urls() {
        for (written, kind, url) in [
            ("github.com/a/b/docs?ref=v1", "git", "https://github.com/a/b//docs?ref=v1"),
            ("github.com/a/b?ref=x/y", "git", "https://github.com/a/b?ref=x/y"),
            ("gitlab.com/a/b/c//docs", "git", "https://gitlab.com/a/b/c//docs"),
            ("git@example.com:a/b.git", "git", "ssh://git@example.com/a/b.git"),
            ("git::ssh://ada@example.com:2222/b", "git", "ssh://ada@example.com:2222/b"),
            ("bucket.s3-eu-west-1.amazonaws.com/key", "s3", "https://bucket.s3-eu-west-1.amazonaws.com/key"),
            ("s3://bucket.s3.amazonaws.com/key", "s3", "https://bucket.s3.amazonaws.com/key"),
            ("https://bucket.s3.amazonaws.com/key", "https", "https://bucket.s3.amazonaws.com/key"),
        ] {
            let (found, whole) = detect(written).unwrap();
            assert_eq!((found, whole.as_str()), (kind, url));
        }
    }

    #[test]
    fn the_server_gets_the_query_as_written_less_our_options_and_with_the_others() {
        for (query, options, sent) in [
            ("?z=a%20b&a=1&a=2&flag", &[][..], Some("z=a%20b&a=1&a=2&flag")),
            ("?z=a%20b&archive=false&a=1&a=2", &[], Some("z=a%20b&a=1&a=2")),
            ("?z=a%20b&a=1&a=2", &[("filename", "x")], Some("z=a%20b&a=1&a=2")),
            ("?a=1&z=2", &[("a", "3"), ("b", "&")], Some("z=2&a=3&b=%26")),
            ("?archive=false", &[], None),
        ] {
            let artifact = Artifact {
                source: format!("https://example.com/app{query}"),
                options: options.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
                headers: BTreeMap::new(),
                destination: "local".into(),
                is_file: false,
                insecure: false,
            };
            assert_eq!(Source::read(&artifact).unwrap().url.query(), sent, "{query}");
        }
    }
}
