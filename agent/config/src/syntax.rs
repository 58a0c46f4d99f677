//! Parses HCL 1 and JSON into one tree.
//!
//! HCL 2 libraries reject much of what agent files contain (quoted keys, commas, literal `${`), and
//! JSON libraries give no line for a key. Messages never quote a value, since it may be a token.

use crate::{Error, Location};

const MAX_DEPTH: usize = 32;

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: String,
    pub place: Location,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    /// A string, number or boolean. HCL 1 converts freely between them, so only the text is kept.
    Scalar(String),
    List(Vec<Value>),
    /// Labels nest: `a "b" { }` is `a { b { } }`, as it is in JSON.
    Object(Vec<Entry>),
}

/// As in Nomad, the first character decides the syntax, and the file's name does not.
pub fn parse(text: &str, start: Location) -> Result<Vec<Entry>, Error> {
    let json = text.trim_start().starts_with('{');
    let mut parser = Parser { rest: text, place: start, json };
    parser.skip_blanks()?;
    let entries = if json { parser.object(0)? } else { parser.entries(0)? };
    parser.skip_blanks()?;
    match parser.peek() {
        None => Ok(entries),
        Some('}') => Err(parser.error("this `}` closes nothing; remove it")),
        Some(_) => Err(parser.error("there is text after the JSON object; move it inside")),
    }
}

struct Parser<'a> {
    rest: &'a str,
    place: Location,
    json: bool,
}

fn error_at(place: &Location, problem: impl Into<String>) -> Error {
    Error::Syntax { place: place.clone(), problem: problem.into() }
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '-' | '.')
}

fn is_number(word: &str) -> bool {
    let digits = word.strip_prefix('-').unwrap_or(word);
    match digits.strip_prefix("0x").or(digits.strip_prefix("0X")) {
        Some(hex) => !hex.is_empty() && hex.chars().all(|c| c.is_ascii_hexdigit()),
        None => digits.starts_with(|c: char| c.is_ascii_digit() || c == '.') && digits.parse::<f64>().is_ok(),
    }
}

impl<'a> Parser<'a> {
    fn error(&self, problem: impl Into<String>) -> Error {
        error_at(&self.place, problem)
    }

    fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    fn advance(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.place.line += taken.matches('\n').count();
        self.rest = rest;
        taken
    }

    fn next(&mut self) -> Option<char> {
        self.peek().inspect(|c| _ = self.advance(c.len_utf8()))
    }

    fn eat(&mut self, text: &str) -> bool {
        let found = self.rest.starts_with(text);
        if found {
            self.advance(text.len());
        }
        found
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        self.advance(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()))
    }

    fn skip_blanks(&mut self) -> Result<(), Error> {
        loop {
            self.take_while(|c| c.is_ascii_whitespace());
            if self.eat("#") || self.eat("//") {
                self.take_while(|c| c != '\n');
            } else if self.eat("/*") {
                let end =
                    self.rest.find("*/").ok_or_else(|| self.error("this comment never ends; add `*/`"))?;
                self.advance(end + 2);
            } else {
                return Ok(());
            }
        }
    }

    fn check_depth(&self, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(self.error(format!("nesting is over the limit of {MAX_DEPTH} levels")));
        }
        Ok(())
    }

    fn object(&mut self, depth: usize) -> Result<Vec<Entry>, Error> {
        let opened = self.place.clone();
        self.eat("{");
        let entries = self.entries(depth)?;
        if !self.eat("}") {
            return Err(error_at(&opened, "this `{` is never closed; add `}`"));
        }
        Ok(entries)
    }

    /// Reads up to a `}` or the end of the file.
    fn entries(&mut self, depth: usize) -> Result<Vec<Entry>, Error> {
        let mut entries = Vec::new();
        loop {
            self.skip_blanks()?;
            if matches!(self.peek(), None | Some('}')) {
                return Ok(entries);
            }
            entries.extend(self.entry(depth + 1)?);
            self.skip_blanks()?;
            self.eat(",");
        }
    }

    fn entry(&mut self, depth: usize) -> Result<Option<Entry>, Error> {
        let place = self.place.clone();
        let key = self.key()?.ok_or_else(|| self.error("expected the name of a setting"))?;
        self.skip_blanks()?;
        let value = if self.eat(if self.json { ":" } else { "=" }) {
            self.value(depth)?
        } else if self.json {
            return Err(error_at(&place, format!("expected `:` after {key:?}")));
        } else {
            let problem = || error_at(&place, format!("expected `=` and a value, or a block, after {key:?}"));
            Some(self.labelled_block(depth)?.ok_or_else(problem)?)
        };
        Ok(value.map(|value| Entry { key, place, value }))
    }

    fn key(&mut self) -> Result<Option<String>, Error> {
        match self.peek() {
            Some('"') => self.string().map(Some),
            Some(c) if c.is_alphabetic() || c == '_' => Ok(Some(self.take_while(is_word).to_owned())),
            _ => Ok(None),
        }
    }

    fn labelled_block(&mut self, depth: usize) -> Result<Option<Value>, Error> {
        self.check_depth(depth)?;
        self.skip_blanks()?;
        if self.peek() == Some('{') {
            return Ok(Some(Value::Object(self.object(depth)?)));
        }
        let place = self.place.clone();
        let Some(key) = self.key()? else { return Ok(None) };
        Ok(self.labelled_block(depth + 1)?.map(|value| Value::Object(vec![Entry { key, place, value }])))
    }

    /// `None` is JSON's `null`, which sets nothing.
    fn value(&mut self, depth: usize) -> Result<Option<Value>, Error> {
        self.check_depth(depth)?;
        self.skip_blanks()?;
        Ok(Some(match self.peek() {
            Some('{') => Value::Object(self.object(depth)?),
            Some('[') => Value::List(self.list(depth)?),
            Some('"') => Value::Scalar(self.string()?),
            _ if self.eat("<<") => Value::Scalar(self.heredoc()?),
            _ => match self.take_while(|c| is_word(c) || c == '+') {
                "null" if self.json => return Ok(None),
                word if word == "true" || word == "false" || is_number(word) => Value::Scalar(word.into()),
                _ => return Err(self.error("expected a value; text needs double quotes")),
            },
        }))
    }

    fn list(&mut self, depth: usize) -> Result<Vec<Value>, Error> {
        let opened = self.place.clone();
        self.eat("[");
        let mut items = Vec::new();
        let mut separated = true;
        loop {
            self.skip_blanks()?;
            if self.eat("]") {
                return Ok(items);
            } else if matches!(self.peek(), None | Some('}')) {
                return Err(error_at(&opened, "this `[` is never closed; add `]`"));
            } else if self.eat(",") {
                separated = true;
            } else if separated {
                items.extend(self.value(depth + 1)?);
                separated = false;
            } else {
                return Err(self.error("expected `,` or `]` after an item of a list"));
            }
        }
    }

    fn string(&mut self) -> Result<String, Error> {
        let opened = self.place.clone();
        let quoted = self.rest;
        self.eat("\"");
        // Bytes, because `\x` and octal escapes spell a character one byte at a time.
        let mut bytes = Vec::new();
        // Inside `${ }` everything is literal, quotes and line ends too.
        let mut braces = 0_usize;
        loop {
            let c = match self.next() {
                Some(c) if c != '\n' || braces > 0 => c,
                _ if braces > 0 => {
                    return Err(error_at(&opened, "`${` is never closed in this string; add `}`"));
                }
                _ => return Err(error_at(&opened, "this string never ends; add `\"`")),
            };
            match c {
                '"' if braces == 0 => break,
                '\\' if self.json => _ = self.next(),
                '\\' if braces == 0 => {
                    let problem = "this string has an unknown escape; write a backslash as `\\\\`";
                    self.escape(&mut bytes).ok_or_else(|| error_at(&opened, problem))?;
                    continue;
                }
                '$' if !self.json && braces == 0 && self.eat("{") => {
                    braces = 1;
                    bytes.extend(b"${");
                    continue;
                }
                '{' if braces > 0 => braces += 1,
                '}' if braces > 0 => braces -= 1,
                _ => {}
            }
            bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes());
        }
        if self.json {
            return serde_json::from_str(&quoted[..quoted.len() - self.rest.len()]).map_err(|_| {
                error_at(
                    &opened,
                    "this string is not valid JSON; escape its backslashes and control characters",
                )
            });
        }
        String::from_utf8(bytes).map_err(|_| error_at(&opened, "the escapes in this string are not UTF-8"))
    }

    fn escape(&mut self, bytes: &mut Vec<u8>) -> Option<()> {
        let byte = match self.next()? {
            'a' => 0x07,
            'b' => 0x08,
            'f' => 0x0c,
            'n' => b'\n',
            'r' => b'\r',
            't' => b'\t',
            'v' => 0x0b,
            '\\' => b'\\',
            '"' => b'"',
            'x' => self.digits(2, 16)?.try_into().ok()?,
            first @ '0'..='7' => (first.to_digit(8)? * 64 + self.digits(2, 8)?).try_into().ok()?,
            letter @ ('u' | 'U') => {
                let c = char::from_u32(self.digits(if letter == 'u' { 4 } else { 8 }, 16)?)?;
                bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes());
                return Some(());
            }
            _ => return None,
        };
        bytes.push(byte);
        Some(())
    }

    fn digits(&mut self, count: usize, radix: u32) -> Option<u32> {
        (0..count).try_fold(0, |sum, _| Some(sum * radix + self.next()?.to_digit(radix)?))
    }

    fn heredoc(&mut self) -> Result<String, Error> {
        let opened = self.place.clone();
        let indented = self.eat("-");
        let marker = self.take_while(|c| c.is_alphanumeric() || c == '_');
        if marker.is_empty() || !self.eat("\n") {
            return Err(error_at(
                &opened,
                "a heredoc starts with a marker that ends its line, such as `<<EOF`",
            ));
        }
        let mut lines: Vec<&str> = Vec::new();
        while !self.rest.is_empty() {
            let line = self.take_while(|c| c != '\n');
            if let Some(indent) = line.strip_suffix(marker).filter(|indent| indent.trim().is_empty()) {
                // Unlike HCL 2, `<<-` removes the closing marker's indent, and only if every line has it.
                let strip = indented && lines.iter().all(|line| line.starts_with(indent));
                let skip = if strip { indent.len() } else { 0 };
                return Ok(lines.iter().flat_map(|line| [&line[skip..], "\n"]).collect());
            }
            lines.push(line);
            self.eat("\n");
        }
        Err(error_at(&opened, format!("this heredoc never ends; add a line with only `{marker}`")))
    }
}
