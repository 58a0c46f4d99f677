//! An artifact's address, in go-getter's notation: `git::https://host/repo//within?ref=v1`.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::{Component, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use reqwest::Url;
use sha2::Digest;
use taskward_model::job::Artifact;

use super::unpack::Format;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http,
    Git,
}

#[derive(Debug, PartialEq)]
pub struct Source {
    pub protocol: Protocol,
    /// The URL without the parts that we interpret ourselves.
    pub url: Url,
    /// The subdirectory that is wanted.
    pub within: PathBuf,
    pub checksum: Option<Checksum>,
    pub format: Option<Format>,
    pub file_name: String,
    pub reference: Option<String>,
    pub depth: Option<u32>,
}

#[derive(Debug, PartialEq)]
pub struct Checksum(String);

impl Source {
    pub fn read(artifact: &Artifact) -> Result<Self> {
        let text = artifact.source.trim();
        let (protocol, text) = match text.split_once("::").filter(|(forced, _)| !forced.contains(['/', '[']))
        {
            Some(("git", rest)) => (Protocol::Git, rest),
            Some(("http" | "https", rest)) => (Protocol::Http, rest),
            Some((other, _)) => bail!("Taskward does not support `{other}` artifacts"),
            None if ["github.com/", "gitlab.com/", "git@", "git://"]
                .iter()
                .any(|start| text.starts_with(start)) =>
            {
                (Protocol::Git, text)
            }
            None => (Protocol::Http, text),
        };
        let whole = match (protocol, text.split_once(':')) {
            _ if text.contains("://") => text.to_owned(),
            (Protocol::Git, Some((host, path))) if host.contains('@') => format!("ssh://{host}/{path}"),
            (Protocol::Git, _) => format!("https://{text}"),
            (Protocol::Http, _) => bail!("an artifact's source starts with `http://`, `https://` or `git::`"),
        };
        let mut url = Url::parse(&whole).context("an artifact's source is not a URL")?;
        let schemes =
            if protocol == Protocol::Git { &["http", "https", "git"][..] } else { &["http", "https"] };
        ensure!(schemes.contains(&url.scheme()), "Taskward does not support `{}` artifacts", url.scheme());

        let path = url.path().to_owned();
        let (path, within) = path.split_once("//").unwrap_or((&path, ""));
        url.set_path(path);
        let mut options: BTreeMap<String, String> =
            url.query_pairs().into_owned().chain(artifact.options.clone()).collect();
        let mut take = |name| options.remove(name);
        let (checksum, archive, file_name) = (take("checksum"), take("archive"), take("filename"));
        let (reference, depth) =
            if protocol == Protocol::Git { (take("ref"), take("depth")) } else { (None, None) };
        keep_in_query(&mut url, |name| options.contains_key(name) && !artifact.options.contains_key(name));
        for (name, value) in options.iter().filter(|(name, _)| artifact.options.contains_key(*name)) {
            url.query_pairs_mut().append_pair(name, value);
        }

        let last = percent_encoding::percent_decode_str(path.rsplit('/').next().unwrap_or_default())
            .decode_utf8_lossy();
        let (format, stem) = match archive.as_deref() {
            Some("false") => (None, &*last),
            Some(name) => (
                Some(
                    Format::of(&format!(".{name}"))
                        .with_context(|| format!("{name:?} is not a kind of archive"))?
                        .0,
                ),
                &*last,
            ),
            None => Format::of(&last).map_or((None, &*last), |(format, stem)| (Some(format), stem)),
        };
        let file_name = file_name.unwrap_or_else(|| if stem.is_empty() { "download" } else { stem }.into());
        ensure!(!file_name.contains('/') && file_name != "..", "{file_name:?} cannot be a file's name");
        let within = PathBuf::from(within);
        ensure!(
            within.components().all(|part| matches!(part, Component::Normal(_))),
            "{within:?} is not within the artifact"
        );
        ensure!(
            checksum.is_none() || protocol == Protocol::Http,
            "a repository has no `checksum`; name a commit as its `ref`"
        );
        ensure!(
            reference.as_ref().is_none_or(|name| !name.starts_with('-')),
            "a `ref` cannot start with a dash"
        );
        let (checksum, depth) = (
            checksum.as_deref().map(Checksum::read).transpose()?,
            depth.map(|text| text.parse()).transpose(),
        );
        Ok(Self {
            protocol,
            url,
            within,
            checksum,
            format,
            file_name,
            reference,
            depth: depth.context("read `depth`")?,
        })
    }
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

impl Checksum {
    fn read(text: &str) -> Result<Self> {
        let (kind, hex) =
            text.trim().split_once(':').map_or((None, text.trim()), |(kind, hex)| (Some(kind), hex));
        let kinds = [("md5", 32), ("sha1", 40), ("sha256", 64), ("sha512", 128)];
        let is_known = kinds
            .into_iter()
            .any(|(name, digits)| digits == hex.len() && kind.is_none_or(|kind| kind == name));
        ensure!(
            is_known && hex.bytes().all(|digit| digit.is_ascii_hexdigit()),
            "a checksum is `md5:`, `sha1:`, `sha256:` or `sha512:` and its digits, unlike {text:?}"
        );
        Ok(Self(hex.to_lowercase()))
    }

    pub fn check(&self, contents: impl Read) -> Result<()> {
        let found = match self.0.len() {
            32 => hash::<md5::Md5>(contents),
            40 => hash::<sha1::Sha1>(contents),
            64 => hash::<sha2::Sha256>(contents),
            _ => hash::<sha2::Sha512>(contents),
        }?;
        ensure!(found == self.0, "its checksum is {found}, and the job says {self}");
        Ok(())
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn hash<D: Digest>(mut contents: impl Read) -> Result<String> {
    let (mut hash, mut buffer) = (D::new(), vec![0; 1 << 16]);
    while let count @ 1.. = contents.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hex::encode(hash.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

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
