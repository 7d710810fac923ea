//! Numbers as `JSON.parse` reads them, except that long integers keep all their digits.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

#[derive(Debug, Clone)]
pub struct Decimal {
    value: f64,
    /// Without an exponent or redundant zeros.
    text: String,
}

impl Decimal {
    /// Parses a JSON number.
    pub fn parse(text: &str) -> Self {
        let value: f64 = text.parse().unwrap_or(f64::MAX);
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let is_integer = !whole.contains(['e', 'E']) && fraction.bytes().all(|digit| digit == b'0');
        if is_integer && value.is_normal() { Self { value, text: whole.into() } } else { value.into() }
    }

    pub fn value(&self) -> f64 {
        self.value
    }

    pub fn get_text(&self) -> &str {
        &self.text
    }

    /// The next double. As an inclusive bound, it excludes texts that round to the exclusive bound.
    pub fn next_up(&self) -> Self {
        self.add_to_big_integer(1).unwrap_or_else(|| self.value.next_up().into())
    }

    pub fn next_down(&self) -> Self {
        self.add_to_big_integer(-1).unwrap_or_else(|| self.value.next_down().into())
    }

    /// Returns `None` unless this is an integer with more digits than its double has.
    fn add_to_big_integer(&self, addend: i128) -> Option<Self> {
        let integer = self.text.parse::<i128>().ok().filter(|_| self.text != self.value.to_string())?;
        Some(Self::parse(&integer.checked_add(addend)?.to_string()))
    }

    pub fn negated(&self) -> Self {
        Self::parse(&self.text.strip_prefix('-').map_or_else(|| format!("-{}", self.text), str::to_owned))
    }

    /// The digits before and after the point.
    pub fn digits(&self) -> (&str, &str) {
        let magnitude = self.text.trim_start_matches('-');
        magnitude.split_once('.').unwrap_or((magnitude, ""))
    }
}

impl From<f64> for Decimal {
    fn from(value: f64) -> Self {
        // Adding zero turns -0 into 0.
        let value = value.clamp(f64::MIN, f64::MAX) + 0.0;
        Self { value, text: value.to_string() }
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        // Different texts have the same double only if both are integers.
        self.value.total_cmp(&other.value).then_with(|| {
            let magnitude_order = (self.text.len(), &self.text).cmp(&(other.text.len(), &other.text));
            if self.value < 0.0 { magnitude_order.reverse() } else { magnitude_order }
        })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Decimal {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Decimal {}

impl Hash for Decimal {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.value.to_bits().hash(state);
    }
}

/// The divisor `units / 10^scale`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Divisor {
    pub units: u64,
    pub scale: usize,
}

impl Divisor {
    pub const ONE: Self = Self { units: 1, scale: 0 };

    /// Returns `None` unless the divisor is above zero and below 2^64.
    pub fn new(divisor: &Decimal) -> Option<Self> {
        let (whole, fraction) = divisor.digits();
        let units = format!("{whole}{fraction}").parse().ok().filter(|_| divisor.value > 0.0)?;
        Some(Self { units, scale: fraction.len() })
    }

    pub fn divides(self, number: &Decimal) -> bool {
        let (whole, fraction) = number.digits();
        let Some(padding) = self.scale.checked_sub(fraction.len()) else { return false };
        let digits = whole.bytes().chain(fraction.bytes()).chain(std::iter::repeat_n(b'0', padding));
        digits.fold(0, |rest, digit| (rest * 10 + u128::from(digit - b'0')) % u128::from(self.units)) == 0
    }
}
