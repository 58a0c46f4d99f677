//! HCL's numbers: binary floating point, with a 512-bit mantissa for whatever is read from text.
//!
//! The precision shows in a job: `"${1 / 3}"` has 155 digits, and an id of 20 digits stays whole.

use std::cmp::Ordering;
use std::fmt;

use num_bigint::{BigInt, BigUint, Sign};
use num_traits::{Float, Signed, ToPrimitive, Zero};

use crate::diagnostic::{Result, fail, shorten};
use crate::limits::exceeded;

const TEXT_PRECISION: u64 = 512;
const MAX_DIGITS: i64 = 1000;

/// `mantissa * 2^exponent`, where the mantissa is odd, or both are zero.
#[derive(Clone, Debug)]
pub(crate) struct Number {
    mantissa: BigInt,
    exponent: i64,
    precision: u64,
}

/// The decimal digits of a magnitude, `0.digits * 10^point`, with no zero at either end.
#[derive(Clone)]
pub(crate) struct Decimal {
    pub digits: String,
    pub point: i64,
}

impl Number {
    /// Rounds to nearest, and ties to even.
    fn new(mantissa: BigInt, mut exponent: i64, precision: u64) -> Number {
        let (sign, mut magnitude) = mantissa.into_parts();
        if let Some(excess) = magnitude.bits().checked_sub(precision).filter(|excess| *excess > 0) {
            let tie = magnitude.trailing_zeros() == Some(excess - 1);
            let up = magnitude.bit(excess - 1) && (!tie || magnitude.bit(excess));
            magnitude = (magnitude >> excess) + u32::from(up);
            exponent += excess as i64;
        }
        let (zeros, exponent) =
            magnitude.trailing_zeros().map_or((0, 0), |zeros| (zeros, exponent + zeros as i64));
        Number { mantissa: BigInt::from_biguint(sign, magnitude >> zeros), exponent, precision }
    }

    fn ratio(top: &BigInt, bottom: &BigInt, exponent: i64, precision: u64) -> Number {
        let shift = precision + 2 + bottom.bits();
        let scaled = top.magnitude() << shift;
        let quotient = &scaled / bottom.magnitude();
        // One more bit records a remainder, so that an inexact quotient never looks like a tie.
        let inexact = &quotient * bottom.magnitude() != scaled;
        let mantissa =
            BigInt::from_biguint(top.sign() * bottom.sign(), (quotient << 1_u32) + u32::from(inexact));
        Number::new(mantissa, exponent - shift as i64 - 1, precision)
    }

    fn scaled(digits: BigInt, power: i64, precision: u64) -> Number {
        let scale = || BigInt::from(10).pow(power.unsigned_abs() as u32);
        match power.cmp(&0) {
            Ordering::Equal => Number::new(digits, 0, precision),
            Ordering::Greater => Number::new(digits * scale(), 0, precision),
            Ordering::Less => Number::ratio(&digits, &scale(), 0, precision),
        }
    }

    pub fn parse(text: &str) -> Result<Number> {
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (mantissa, power) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let digits = [whole, fraction].concat();
        let well_formed = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        let (true, Ok(power)) = (well_formed, power.parse::<i32>().map(i64::from)) else {
            fail!("{:?} is not a number", shorten(text, 60));
        };
        if digits.len() as i64 + power.abs() > MAX_DIGITS {
            return Err(too_many_digits());
        }
        let sign = if text.starts_with('-') { Sign::Minus } else { Sign::Plus };
        let digits = BigInt::from_biguint(sign, digits.parse().unwrap_or_default());
        Ok(Number::scaled(digits, power - fraction.len() as i64, TEXT_PRECISION))
    }

    pub fn from_int(value: BigInt) -> Result<Number> {
        let precision = value.bits().max(64);
        Number::new(value, 0, precision).bounded()
    }

    pub fn from_f64(value: f64) -> Result<Number> {
        if !value.is_finite() {
            fail!("the result is not a finite number");
        }
        let (mantissa, exponent, sign) = value.integer_decode();
        Ok(Number::new(BigInt::from(mantissa) * sign, exponent.into(), 53))
    }

    fn bounded(self) -> Result<Number> {
        let bits = self.exponent + self.mantissa.bits() as i64;
        if bits.abs() > MAX_DIGITS * 10 / 3 { Err(too_many_digits()) } else { Ok(self) }
    }

    /// Both mantissas at one exponent.
    fn align(&self, other: &Number) -> (BigInt, BigInt, i64) {
        let exponent = self.exponent.min(other.exponent);
        let shifted = |number: &Number| &number.mantissa << (number.exponent - exponent);
        (shifted(self), shifted(other), exponent)
    }

    pub fn add(&self, other: &Number) -> Result<Number> {
        let (left, right, exponent) = self.align(other);
        Number::new(left + right, exponent, self.precision.max(other.precision)).bounded()
    }

    pub fn negate(&self) -> Number {
        Number { mantissa: -&self.mantissa, ..*self }
    }

    pub fn multiply(&self, other: &Number) -> Result<Number> {
        let product =
            Number::new(&self.mantissa * &other.mantissa, self.exponent + other.exponent, TEXT_PRECISION);
        let precision = self.precision.max(other.precision).max(product.mantissa.bits());
        Number { precision, ..product }.bounded()
    }

    pub fn divide(&self, other: &Number) -> Result<Number> {
        if other.mantissa.is_zero() {
            fail!("division by zero");
        }
        let precision = self.precision.max(other.precision);
        Number::ratio(&self.mantissa, &other.mantissa, self.exponent - other.exponent, precision).bounded()
    }

    /// The remainder has the sign of `self`. Modulo zero gives `self`, as in Nomad.
    pub fn remainder(&self, other: &Number) -> Result<Number> {
        if other.mantissa.is_zero() {
            return Ok(self.clone());
        }
        let times = Number::from_int(self.divide(other)?.truncate())?;
        self.add(&other.multiply(&times)?.negate())
    }

    fn truncate(&self) -> BigInt {
        BigInt::from_biguint(
            self.mantissa.sign(),
            match self.exponent {
                0.. => self.mantissa.magnitude() << self.exponent,
                _ => self.mantissa.magnitude() >> -self.exponent,
            },
        )
    }

    pub fn floor(&self) -> Result<Number> {
        let below = self.is_negative() && self.exponent < 0;
        Ok(Number::new(self.truncate() - u32::from(below), 0, self.precision))
    }

    pub fn is_negative(&self) -> bool {
        self.mantissa.is_negative()
    }

    /// Whether it prints without a search for its shortest digits.
    pub fn is_plain(&self) -> bool {
        self.exponent >= 0 && self.mantissa.bits() + self.exponent as u64 <= self.precision
    }

    pub fn to_bigint(&self) -> Option<BigInt> {
        (self.exponent >= 0).then(|| self.truncate())
    }

    pub fn to_i128(&self) -> Option<i128> {
        self.to_bigint()?.to_i128()
    }

    pub fn to_f64(&self) -> f64 {
        let Decimal { digits, point } = self.exact();
        let sign = if self.is_negative() { "-" } else { "" };
        format!("{sign}0.{digits}0e{point}").parse().unwrap_or(f64::NAN)
    }

    pub fn compare(&self, other: &Number) -> Ordering {
        let (left, right, _) = self.align(other);
        left.cmp(&right)
    }

    pub fn exact(&self) -> Decimal {
        let places = (-self.exponent).max(0);
        let whole: BigUint =
            (self.mantissa.magnitude() << self.exponent.max(0)) * BigUint::from(5_u32).pow(places as u32);
        let digits = if whole.is_zero() { String::new() } else { whole.to_string() };
        Decimal { point: digits.len() as i64 - places, digits: digits.trim_end_matches('0').to_owned() }
    }

    /// The fewest digits that read back as this number.
    pub fn shortest(&self) -> Decimal {
        let exact = self.exact();
        if self.is_plain() {
            return exact;
        }
        let lengths: Vec<i64> = (1..exact.digits.len().min(200) as i64).collect();
        let too_short = lengths.partition_point(|length| {
            let Decimal { digits, point } = exact.round(*length);
            let power = point - digits.len() as i64;
            let back = Number::scaled(digits.parse().unwrap_or_default(), power, self.precision);
            (back.mantissa.magnitude(), back.exponent) != (self.mantissa.magnitude(), self.exponent)
        });
        lengths.get(too_short).map_or(exact.clone(), |length| exact.round(*length))
    }
}

fn too_many_digits() -> crate::diagnostic::Fault {
    exceeded(format!("this number is longer than the limit of {MAX_DIGITS} digits"))
}

impl Decimal {
    /// Keeps this many leading digits, rounding ties to even.
    pub fn round(&self, length: i64) -> Decimal {
        let Ok(length) = usize::try_from(length) else {
            return Decimal { digits: String::new(), point: 0 };
        };
        let Some((kept, dropped)) = self.digits.split_at_checked(length) else {
            return self.clone();
        };
        let odd = kept.ends_with(['1', '3', '5', '7', '9']);
        if dropped < "5" || (dropped == "5" && !odd) {
            return Decimal { digits: kept.trim_end_matches('0').to_owned(), point: self.point };
        }
        let mut digits = kept.trim_end_matches('9').to_owned();
        match digits.pop() {
            Some(last) => {
                Decimal { digits: format!("{digits}{}", char::from(last as u8 + 1)), point: self.point }
            }
            None => Decimal { digits: "1".to_owned(), point: self.point + 1 },
        }
    }

    /// The digit this far from the first, which is zero beyond either end.
    pub fn digit(&self, index: i64) -> char {
        usize::try_from(index)
            .ok()
            .and_then(|index| self.digits.as_bytes().get(index))
            .map_or('0', |b| char::from(*b))
    }

    /// Written with no exponent, and with `places` digits after the point, or as many as it has.
    pub fn fixed(&self, places: Option<i64>) -> String {
        let places = places.unwrap_or(self.digits.len() as i64 - self.point);
        let mut text: String = (0..self.point).map(|index| self.digit(index)).collect();
        if text.is_empty() {
            text.push('0');
        }
        if places > 0 {
            text.push('.');
            text.extend((0..places).map(|place| self.digit(self.point + place)));
        }
        text
    }
}

impl From<i64> for Number {
    fn from(value: i64) -> Number {
        Number::new(value.into(), 0, 64)
    }
}

/// Fractions of different precision are equal if they print the same.
impl PartialEq for Number {
    fn eq(&self, other: &Number) -> bool {
        let comparable = self.precision == other.precision || self.exponent >= 0 || other.exponent >= 0;
        if comparable { self.compare(other).is_eq() } else { self.to_string() == other.to_string() }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.is_plain() {
            return write!(f, "{}", self.truncate());
        }
        write!(f, "{}{}", if self.is_negative() { "-" } else { "" }, self.shortest().fixed(None))
    }
}
