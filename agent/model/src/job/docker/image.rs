//! The name of an image.

use std::fmt;

/// `[registry/]repository[:tag][@digest]`
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Image {
    pub repository: String,
    /// The digest if the name has one, and otherwise the tag.
    pub version: String,
}

impl Image {
    /// Names go into Docker API URLs, so only the characters that are valid in an image reference are accepted.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix("https://").unwrap_or(text);
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let (repository, tag) = tagged.unwrap_or((name, "latest"));
        let version = digest.unwrap_or(tag);
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '['))
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "_.-:[]".contains(c))
        };
        (repository.split('/').all(is_word) && is_word(version))
            .then(|| Self { repository: repository.into(), version: version.into() })
    }

    /// `None` is Docker Hub.
    pub fn registry(&self) -> Option<&str> {
        let (first, _) = self.repository.split_once('/')?;
        Some(first).filter(|first| {
            (first.contains(['.', ':']) || *first == "localhost")
                && !matches!(*first, "docker.io" | "index.docker.io")
        })
    }

    /// Whether the name may point to a different image than at the last pull.
    pub fn is_latest(&self) -> bool {
        self.version == "latest"
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.repository, if self.version.contains(':') { '@' } else { ':' }, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_its_registry_and_version() {
        for (text, full, registry) in [
            ("redis", "redis:latest", None),
            ("library/redis:7", "library/redis:7", None),
            ("docker.io/a/b:1", "docker.io/a/b:1", None),
            ("localhost:5000/a", "localhost:5000/a:latest", Some("localhost:5000")),
            ("https://r.example/a/b:1@sha256:ab", "r.example/a/b@sha256:ab", Some("r.example")),
        ] {
            let image = Image::parse(text).unwrap();
            assert_eq!((&*image.to_string(), image.registry()), (full, registry));
        }
        for text in ["", "../containers/x", "a?force=1", "a b", "a:", "a//b"] {
            assert_eq!(Image::parse(text), None, "{text}");
        }
    }
}
