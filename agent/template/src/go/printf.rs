//! Reads the format of Go's `printf`. As in Go, a mistake in it shows in the output and is no error.

use bstr::ByteSlice;

use super::fmt::{Flags, with_type, with_verb};
use crate::value::Value;

const MAX_WIDTH: usize = 1_000_000;

struct Printer<'a> {
    format: &'a [u8],
    values: &'a [Value],
    next: usize,
    /// Once a value is chosen by its number, unused values are not complained about.
    is_reordered: bool,
    has_bad_index: bool,
    output: Vec<u8>,
}

pub fn printf(format: &[u8], values: &[Value]) -> Vec<u8> {
    let mut printer =
        Printer { format, values, next: 0, is_reordered: false, has_bad_index: false, output: Vec::new() };
    while let Some((before, after)) = printer.format.split_once_str("%") {
        printer.output.extend(before);
        printer.format = after;
        printer.directive();
    }
    printer.output.extend(printer.format);
    if printer.next < values.len() && !printer.is_reordered {
        let unused: Vec<_> = values[printer.next..].iter().map(with_type).collect();
        printer.output.extend([b"%!(EXTRA ", &unused.join(&b", "[..])[..], b")"].concat());
    }
    printer.output
}

impl Printer<'_> {
    fn take(&mut self, byte: u8) -> bool {
        self.format.strip_prefix(&[byte]).map(|rest| self.format = rest).is_some()
    }

    fn digits(&mut self) -> Option<usize> {
        let (digits, rest) =
            self.format.split_at(self.format.iter().take_while(|byte| byte.is_ascii_digit()).count());
        self.format = rest;
        digits.to_str().ok()?.parse().ok().filter(|&number| number <= MAX_WIDTH)
    }

    /// Reads `[n]`, which chooses the next value.
    fn index(&mut self) {
        if self.take(b'[') {
            self.is_reordered = true;
            match (self.digits().filter(|number| (1..=self.values.len()).contains(number)), self.take(b']')) {
                (Some(number), true) => self.next = number - 1,
                _ => self.has_bad_index = true,
            }
        }
    }

    /// Reads a width or a precision, which `*` takes from the values.
    fn size(&mut self, complaint: &str) -> Option<i64> {
        self.index();
        if !self.take(b'*') {
            return self.digits().map(|size| size as i64);
        }
        let value = self.values.get(self.next).inspect(|_| self.next += 1);
        match value {
            Some(&Value::Int(size)) if size.unsigned_abs() <= MAX_WIDTH as u64 => Some(size),
            _ => {
                self.output.extend(complaint.bytes());
                None
            }
        }
    }

    fn directive(&mut self) {
        let (marks, rest) =
            self.format.split_at(self.format.iter().take_while(|byte| b"+-# 0".contains(byte)).count());
        let [plus, minus, sharp, space, zero] = b"+-# 0".map(|mark| marks.contains(&mark));
        (self.format, self.has_bad_index) = (rest, false);
        let width = self.size("%!(BADWIDTH)").unwrap_or(0);
        let precision = self
            .take(b'.')
            .then(|| self.size("%!(BADPREC)").unwrap_or(0))
            .and_then(|size| size.try_into().ok());
        let flags = Flags {
            plus,
            minus: minus || width < 0,
            sharp,
            space,
            zero,
            width: width.unsigned_abs() as usize,
            precision,
        };
        self.index();
        let Some((_, end, verb)) = self.format.char_indices().next() else {
            return self.output.extend(b"%!(NOVERB)");
        };
        self.format = &self.format[end..];
        let text = match self.values.get(self.next) {
            _ if verb == '%' => b"%".into(),
            _ if self.has_bad_index => format!("%!{verb}(BADINDEX)").into(),
            None => format!("%!{verb}(MISSING)").into(),
            Some(value) => {
                self.next += 1;
                with_verb(value, verb, flags)
            }
        };
        self.output.extend(text);
    }
}
