//! `format` and `formatlist`, whose verbs follow Go's.

use std::iter::Peekable;
use std::str::Chars;

use unicode_segmentation::UnicodeSegmentation;

use super::encoding::to_json_text;
use super::{Arguments, Function, MANY, function};
use crate::diagnostic::{Fault, Result, fail};
use crate::limits::{MAX_WEIGHT, check_weight};
use crate::value::{Decimal, Number, Value};

pub(super) const FUNCTIONS: &[Function] = &[
    function("format", 1..=MANY, |a| format(&a.text(0)?, &a.values[1..]).map(Value::from)),
    function("formatlist", 1..=MANY, formatlist),
];

fn formatlist(arguments: &Arguments) -> Result<Value> {
    let (pattern, values) = (arguments.text(0)?, &arguments.values[1..]);
    let mut lengths = values.iter().filter_map(|value| Some(value.as_seq().ok()?.items.len()));
    let rows = lengths.next().unwrap_or(1);
    if lengths.any(|length| length != rows) {
        fail!("the lists differ in length");
    }
    let line = |row: usize| {
        let cell =
            |value: &Value| if let Value::Seq(seq) = value { seq.items[row].clone() } else { value.clone() };
        let cells: Vec<Value> = values.iter().map(cell).collect();
        let line = format(&pattern, &cells)?;
        arguments.host.charge(pattern.len() + line.len() + cells.iter().map(Value::weight).sum::<usize>())?;
        Ok(line)
    };
    (0..rows).map(line).collect::<Result<Vec<_>>>().map(Value::strings)
}

fn format(pattern: &str, values: &[Value]) -> Result<String> {
    let (mut out, mut chars) = (String::new(), pattern.chars().peekable());
    let (mut next, mut used, mut handled) = (0, 0, 0);
    while let Some(c) = chars.next() {
        if c != '%' || chars.next_if_eq(&'%').is_some() {
            out.push(c);
            continue;
        }
        let verb = Verb::read(&mut chars)?;
        let index = verb.argument.unwrap_or(next);
        let Some(value) = values.get(index) else {
            fail!("`%{}` needs value {}, but there are {}", verb.letter, index + 1, values.len());
        };
        handled += value.weight() + verb.width + verb.precision.unwrap_or(0);
        check_weight(handled)?;
        out.push_str(&verb.apply(value).map_err(|fault| fault.context(format!("`%{}`", verb.letter)))?);
        (next, used) = (index + 1, used.max(index + 1));
    }
    if used < values.len() {
        fail!("the pattern uses {used} of the {} values", values.len());
    }
    Ok(out)
}

/// `%[flags][width][.precision][[argument]]letter`
struct Verb {
    flags: String,
    width: usize,
    precision: Option<usize>,
    argument: Option<usize>,
    letter: char,
}

impl Verb {
    fn read(chars: &mut Peekable<Chars>) -> Result<Verb> {
        let number = |chars: &mut Peekable<Chars>| {
            let digits = std::iter::from_fn(|| chars.next_if(char::is_ascii_digit)?.to_digit(10));
            digits.fold(0, |sum: usize, digit| (sum * 10 + digit as usize).min(MAX_WEIGHT))
        };
        let malformed = || Fault::new("malformed verb in the pattern").help("write `%%` for a percent sign");
        let flags = std::iter::from_fn(|| chars.next_if(|c| "0#-+ ".contains(*c))).collect();
        let width = number(chars);
        let precision = chars.next_if_eq(&'.').map(|_| number(chars));
        let mut argument = None;
        if chars.next_if_eq(&'[').is_some() {
            argument = Some(number(chars).checked_sub(1).ok_or_else(malformed)?);
            chars.next_if_eq(&']').ok_or_else(malformed)?;
        }
        Ok(Verb { flags, width, precision, argument, letter: chars.next().ok_or_else(malformed)? })
    }

    fn has(&self, flag: char) -> bool {
        self.flags.contains(flag)
    }

    fn apply(&self, value: &Value) -> Result<String> {
        let text = match (self.letter, value) {
            ('v', Value::String(text)) if !self.has('#') => text.to_string(),
            ('v', Value::Number(number)) if !self.has('#') => {
                format!("{}{}", if number.is_negative() { "-" } else { "" }, general(number, None))
            }
            ('v', _) => to_json_text(value),
            ('t', _) => return Ok(value.to_bool()?.to_string()),
            ('s' | 'q', _) => {
                let longest = self.precision.filter(|precision| *precision > 0).unwrap_or(usize::MAX);
                let text: String = value.to_text()?.graphemes(true).take(longest).collect();
                if self.letter == 'q' { to_json_text(&text.into()) } else { text }
            }
            ('b' | 'd' | 'o' | 'x' | 'X', _) => return self.integer(value),
            ('e' | 'E' | 'f' | 'g' | 'G', _) => return Ok(self.float(&value.to_number()?)),
            _ => fail!("there is no such verb"),
        };
        let fill = if self.has('0') { "0" } else { " " }
            .repeat(self.width.saturating_sub(text.graphemes(true).count()));
        Ok(if self.has('-') { text + &fill } else { fill + &text })
    }

    fn integer(&self, value: &Value) -> Result<String> {
        let number = value.to_number()?;
        let whole = number.to_bigint().ok_or_else(|| value.expected("a whole number"))?;
        let (radix, prefix) = match self.letter {
            'b' => (2, "0b"),
            'o' => (8, "0"),
            'd' => (10, ""),
            _ => (16, "0x"),
        };
        let digits = whole.magnitude().to_str_radix(radix);
        let digits = "0".repeat(self.precision.unwrap_or(0).saturating_sub(digits.len())) + &digits;
        Ok(self.signed(&number, if self.has('#') { prefix } else { "" }, &digits, self.precision.is_none()))
    }

    fn float(&self, number: &Number) -> String {
        let precision = self.precision.map(|precision| precision as i64);
        let (exact, places) = (number.exact(), precision.unwrap_or(6));
        let digits = match self.letter {
            'e' | 'E' => scientific(&exact.round(places + 1), places),
            'f' => exact.round(exact.point + places).fixed(Some(places)),
            _ => general(number, precision),
        };
        self.signed(number, "", &digits, true)
    }

    fn signed(&self, number: &Number, prefix: &str, digits: &str, zeros_allowed: bool) -> String {
        let sign = if number.is_negative() {
            Some("-")
        } else {
            ["+", " "].into_iter().find(|sign| self.flags.contains(sign))
        };
        let sign = sign.unwrap_or_default();
        let missing = self.width.saturating_sub(sign.len() + prefix.len() + digits.len());
        let text = match (self.has('-'), self.has('0') && zeros_allowed) {
            (true, _) => [sign, prefix, digits, &" ".repeat(missing)].concat(),
            (_, true) => [sign, prefix, &"0".repeat(missing), digits].concat(),
            _ => [&" ".repeat(missing), sign, prefix, digits].concat(),
        };
        if self.letter.is_ascii_uppercase() { text.to_ascii_uppercase() } else { text }
    }
}

fn scientific(decimal: &Decimal, places: i64) -> String {
    let power = if decimal.digits.is_empty() { 0 } else { decimal.point - 1 };
    format!("{}e{power:+03}", Decimal { point: 1, ..decimal.clone() }.fixed(Some(places)))
}

/// `%g`: with an exponent only for the very large and the very small.
fn general(number: &Number, precision: Option<i64>) -> String {
    let precision = precision.map(|precision| precision.max(1));
    let decimal = precision.map_or_else(|| number.shortest(), |precision| number.exact().round(precision));
    if (-4..precision.unwrap_or(6)).contains(&(decimal.point - 1)) {
        decimal.fixed(None)
    } else {
        scientific(&decimal, decimal.digits.len() as i64 - 1)
    }
}
