//! An artifact's checksum, from the job or from a file of checksums.

use std::fmt;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use reqwest::Url;
use sha2::Digest;

pub enum Expected {
    Given(Checksum),
    Listed(Url),
}

/// In hexadecimal. Its length says which kind it is.
#[derive(Clone)]
pub struct Checksum(String);

impl Expected {
    pub fn read(text: &str) -> Result<Self> {
        match text.strip_prefix("file:") {
            Some(list) => {
                let url = Url::parse(list).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
                Ok(Self::Listed(
                    url.context("a `file:` checksum needs a URL that starts with `http://` or `https://`")?,
                ))
            }
            None => Checksum::read(text).map(Self::Given),
        }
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

    /// Finds the file at this path in what `sha256sum` and its like print. A checksum alone stands for any file.
    pub fn find(list: &str, path: &str) -> Result<Self> {
        let of_line = |line: &str| {
            let tagged = line.split_once(" (").and_then(|(_, rest)| rest.rsplit_once(") = "));
            let (name, hex) = tagged
                .or(line.split_once(char::is_whitespace).map(|(hex, name)| (name, hex)))
                .unwrap_or(("", line));
            let name = name.trim_start().trim_start_matches('*').trim_start_matches("./");
            (name.is_empty() || path.ends_with(&format!("/{name}"))).then(|| Self::read(hex).ok())?
        };
        let mut lines = list.trim_start_matches('\u{feff}').lines();
        lines.find_map(|line| of_line(line.trim())).context("the file of checksums has none for it")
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
    fn a_list_is_read_however_it_was_saved() {
        let (other, own) = ("0".repeat(32), "a".repeat(32));
        for list in [
            format!("{other}  my-app.zip\n\n{own}  app.zip\n"),
            format!("\u{feff}{} *./v1/app.zip\r\n", own.to_uppercase()),
            format!("# sums\nMD5 (app.zip) = {own}"),
        ] {
            assert_eq!(Checksum::find(&list, "/v1/app.zip").unwrap().to_string(), own, "{list}");
        }
    }
}
