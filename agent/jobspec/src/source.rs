//! Reading text: the one place that deals with size, encoding and line ends.

use std::io::Read;
use std::ops::Range;
use std::path::Path;

use crate::diagnostic::{Error, ErrorKind, Excerpts, Fault, Span};
use crate::limits::{MAX_BYTES, too_large};

/// A file's text, with no byte order mark and with `\n` line ends.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub name: String,
    pub text: String,
}

/// Reads one byte more than the limit at most, so an endless file is refused quickly.
pub(crate) fn read_bounded(reader: impl Read) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Source {
    pub fn read(path: &Path) -> Result<Source, Error> {
        let (name, bytes) = if path == Path::new("-") {
            ("<stdin>".to_owned(), read_bounded(std::io::stdin().lock()))
        } else {
            (path.display().to_string(), std::fs::File::open(path).and_then(read_bounded))
        };
        let bytes = bytes.map_err(|error| {
            Fault::new(format!("cannot read {name}: {error}")).kind(ErrorKind::Io).into_error(None)
        })?;
        Source::new(&name, &bytes)
    }

    pub fn new(name: &str, bytes: &[u8]) -> Result<Source, Error> {
        if bytes.len() > MAX_BYTES {
            return Err(too_large(name).help("fetch large files with an `artifact` block").into_error(None));
        }
        let decoded = match bytes {
            [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
            [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
            [0xef, 0xbb, 0xbf, rest @ ..] | rest => utf8(rest),
        };
        let source = |text: String| {
            // A lone CR ends a line only in a file that has no LF.
            let line_end = if text.contains('\n') { "\r\n" } else { "\r" };
            Source { name: name.to_owned(), text: text.replace(line_end, "\n") }
        };
        decoded.map(source).map_err(|valid| {
            let source = source(valid + "\u{fffd}");
            let span = Span { start: source.text.len() - '\u{fffd}'.len_utf8(), end: source.text.len() };
            let fault = Fault::new("the file is not valid UTF-8").kind(ErrorKind::Syntax);
            fault.at(span).help("save it as UTF-8").into_error(Some(&source))
        })
    }

    pub fn is_json(&self) -> bool {
        // No HCL file starts with `{` or `[`. Leading comments are skipped, so that the JSON reader can report them.
        let mut lines = self.text.lines().map(str::trim_start);
        let first = lines.find(|line| !line.is_empty() && !line.starts_with('#') && !line.starts_with("//"));
        first.is_some_and(|line| line.starts_with(['{', '[']))
    }
}

impl Excerpts for Source {
    fn name(&self) -> &str {
        &self.name
    }

    fn line_at(&self, span: Span) -> (usize, &str, Range<usize>) {
        let text = self.text.trim_end();
        let start = text.floor_char_boundary(span.start);
        let first = text[..start].rfind('\n').map_or(0, |newline| newline + 1);
        let last = text[start..].find('\n').map_or(text.len(), |newline| start + newline);
        // A minified file is one line, of which only the part near the span is ever shown.
        let last = last.min(text.floor_char_boundary(start + 200));
        let end = text.floor_char_boundary(span.end).clamp(start, last);
        (text[..first].matches('\n').count() + 1, &text[first..last], start - first..end - first)
    }
}

/// The text, or as an error the part of it that is valid.
fn utf8(bytes: &[u8]) -> Result<String, String> {
    std::str::from_utf8(bytes)
        .map(str::to_owned)
        .map_err(|error| String::from_utf8_lossy(&bytes[..error.valid_up_to()]).into_owned())
}

/// Windows PowerShell's `>` writes UTF-16 with a byte order mark.
fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, odd) = bytes.as_chunks();
    let mut text = String::new();
    for decoded in char::decode_utf16(pairs.iter().copied().map(unit)) {
        match decoded {
            Ok(c) => text.push(c),
            Err(_) => return Err(text),
        }
    }
    if odd.is_empty() { Ok(text) } else { Err(text) }
}
