//! Addresses in S3. Credentials come only from the job, never from the machine or its metadata service.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::Url;
use rusty_s3::actions::ListObjectsV2;
use rusty_s3::{Credentials, S3Action, UrlStyle};

use super::source::Unsupported;

/// How long a signed URL is good for. Each is used at once, but the clocks may differ.
const VALIDITY: Duration = Duration::from_mins(15);

pub struct Bucket {
    bucket: rusty_s3::Bucket,
    credentials: Option<Credentials>,
    version: Option<String>,
    /// The object or the folder that is wanted.
    pub key: String,
}

impl Bucket {
    pub fn new(url: &Url, mut take: impl FnMut(&str) -> Option<String>) -> Result<Self> {
        let path = percent_encoding::percent_decode_str(url.path().trim_matches('/')).decode_utf8_lossy();
        // Amazon's hosts are like `s3.`, `s3-region.` or `s3.region.`, perhaps after the bucket's name.
        let labels: Vec<_> = url
            .host_str()
            .and_then(|host| host.strip_suffix(".amazonaws.com"))
            .unwrap_or_default()
            .split('.')
            .collect();
        let service = labels.iter().rposition(|label| *label == "s3" || label.starts_with("s3-"));
        let region =
            service.and_then(|at| labels[at].strip_prefix("s3-").or(labels[at + 1..].last().copied()));
        let region = take("region").or(region.map(str::to_owned)).unwrap_or_else(|| "us-east-1".into());
        let (name, key) = match service {
            Some(at @ 1..) => (labels[..at].join("."), &*path),
            _ => path.split_once('/').map_or((path.to_string(), ""), |(name, key)| (name.into(), key)),
        };
        ensure!(!name.is_empty(), "an S3 source names a bucket, as in `s3::https://host/bucket/key`");
        let endpoint = match service {
            Some(_) => format!("https://s3.{region}.amazonaws.com"),
            None => url.origin().ascii_serialization(),
        };

        ensure!(
            take("aws_profile").is_none(),
            Unsupported("`aws_profile`; give the keys in the artifact's options".into())
        );
        let credentials =
            match (take("aws_access_key_id"), take("aws_access_key_secret"), take("aws_access_token")) {
                (Some(id), Some(secret), Some(token)) => Some(Credentials::new_with_token(id, secret, token)),
                (Some(id), Some(secret), None) => Some(Credentials::new(id, secret)),
                (None, None, _) => None,
                _ => bail!("`aws_access_key_id` and `aws_access_key_secret` go together"),
            };
        let bucket = rusty_s3::Bucket::new(
            endpoint.parse().context("read the region")?,
            UrlStyle::Path,
            name,
            region,
        )?;
        Ok(Self { bucket, credentials, version: take("version"), key: key.into() })
    }

    pub fn object(&self, key: &str) -> Url {
        let mut action = self.bucket.get_object(self.credentials.as_ref(), key);
        if let Some(version) = self.version.as_ref().filter(|_| key == self.key) {
            action.query_mut().insert("versionId", version);
        }
        action.sign(VALIDITY)
    }

    /// What the keys in the wanted folder start with.
    pub fn prefix(&self) -> String {
        if self.key.is_empty() { String::new() } else { format!("{}/", self.key) }
    }

    /// One page of the folder's keys. `after` is what the page before ended with.
    pub fn listing(&self, after: Option<&str>) -> Url {
        let mut action = self.bucket.list_objects_v2(self.credentials.as_ref());
        action.with_prefix(self.prefix());
        after.into_iter().for_each(|token| action.with_continuation_token(token));
        action.sign(VALIDITY)
    }

    /// Returns the page's keys, and the token for the next page if there is one.
    pub fn read_listing(page: &str) -> Result<(Vec<String>, Option<String>)> {
        let page = ListObjectsV2::parse_response(page).context("read the bucket's list")?;
        Ok((page.contents.into_iter().map(|object| object.key).collect(), page.next_continuation_token))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bucket_and_the_region_are_found_in_each_form_of_address() {
        for (written, object) in [
            ("https://s3.amazonaws.com/b/dir/k", "https://s3.us-east-1.amazonaws.com/b/dir/k"),
            ("https://s3-eu-west-1.amazonaws.com/b/k", "https://s3.eu-west-1.amazonaws.com/b/k"),
            (
                "https://my.b.s3.eu-west-1.amazonaws.com/a%20k",
                "https://s3.eu-west-1.amazonaws.com/my.b/a%20k",
            ),
            ("http://127.0.0.1:9000/b/k", "http://127.0.0.1:9000/b/k"),
        ] {
            let bucket = Bucket::new(&written.parse().unwrap(), |_| None).unwrap();
            assert_eq!(bucket.object(&bucket.key).as_str(), object);
        }
    }
}
