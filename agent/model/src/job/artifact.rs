//! What is downloaded for a task before its first start.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::support::check_rest;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Artifact {
    pub source: String,
    pub options: BTreeMap<String, String>,
    pub headers: BTreeMap<String, String>,
    pub destination: String,
    /// The destination is the file itself, and not the directory for it.
    pub is_file: bool,
    pub insecure: bool,
}

pub(super) fn read(block: &Cursor<'_>) -> Artifact {
    // `Chown` needs no handling, since downloads always belong to the task's user.
    #[rustfmt::skip]
    check_rest(block, &[
        "GetterSource", "GetterOptions", "GetterHeaders", "GetterMode", "GetterInsecure", "RelativeDest", "Chown",
    ]);
    let source = block.at("GetterSource").text().or_else(|| block.invalid("an artifact needs a `source`"));
    let source = source.unwrap_or_default();
    let options = block.at("GetterOptions");
    let is_file = match block.at("GetterMode").text().as_deref() {
        None | Some("any" | "dir") => false,
        Some("file") => true,
        Some(_) => {
            block.at("GetterMode").invalid("`mode` must be \"any\", \"file\" or \"dir\"").unwrap_or(false)
        }
    };
    let file_name = || source.split('?').next().and_then(|path| path.rsplit('/').next()).filter(|_| is_file);
    let usual = format!("local/{}", file_name().unwrap_or_default());
    Artifact {
        options: options.text_map(),
        headers: block.at("GetterHeaders").text_map(),
        destination: block.at("RelativeDest").text().unwrap_or(usual),
        insecure: block.at("GetterInsecure").is_set(),
        is_file,
        source,
    }
}
