//! The options that say how much of a GPU a session may take, and what the host does for the rest.

use std::ops::RangeInclusive;

use crate::error::{Error, Result};

/// A smaller number without a unit was meant as gigabytes or megabytes.
const LEAST_PLAIN_BYTES: f64 = 200_000.0;
const MAX_THREADS: usize = 1024;

/// `None` leaves the choice to the provider.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Placing {
    /// The most that the process may hold on the GPU.
    pub gpu_memory: Option<usize>,
    /// What to leave there for caches and working memory.
    pub gpu_reserve: Option<usize>,
    /// The share of every mixture's experts that is to be on the host.
    pub host_share: Option<f64>,
    pub host_threads: Option<usize>,
    pub stream_tokens: Option<usize>,
    pub expert_cache: bool,
    pub fetch_fc2: Option<f64>,
    /// Whether the load stops once the placement is known.
    pub is_dry_run: bool,
    /// Whether weights that had to go to the host are worth a warning. A caller may tell the user itself.
    pub warns: bool,
}

impl Placing {
    pub const AUTOMATIC: Self = Self {
        gpu_memory: None,
        gpu_reserve: None,
        host_share: None,
        host_threads: None,
        stream_tokens: None,
        expert_cache: true,
        fetch_fc2: None,
        is_dry_run: false,
        warns: true,
    };
    pub(super) const KEYS: &str = "gpu_memory, gpu_reserve, host_experts, host_threads, stream_tokens, expert_cache, \
                                   fetch_fc2, placement_only, placement_log";

    /// Says whether `key` is one of [`Self::KEYS`].
    pub(super) fn set(&mut self, key: &str, value: &str) -> Result<bool> {
        let given = Some(value.trim()).filter(|&value| value != "auto");
        let set = match key {
            "gpu_memory" => given.map(cap).transpose().map(|bytes| self.gpu_memory = bytes),
            "gpu_reserve" => given.map(size).transpose().map(|bytes| self.gpu_reserve = bytes),
            "host_experts" => given.map(share).transpose().map(|share| self.host_share = share),
            "host_threads" => count(given, 1..=MAX_THREADS).map(|count| self.host_threads = count),
            "stream_tokens" => count(given, 1..=i32::MAX as usize).map(|count| self.stream_tokens = count),
            "expert_cache" => flag(value).map(|flag| self.expert_cache = flag),
            "fetch_fc2" => given.map(share).transpose().map(|share| self.fetch_fc2 = share),
            "placement_only" => flag(value).map(|flag| self.is_dry_run = flag),
            "placement_log" => flag(value).map(|flag| self.warns = flag),
            _ => return Ok(false),
        };
        set.map(|()| true).map_err(|fault| Error::Invalid(format!("Nibble option {key}: '{value}' {fault}")))
    }

    /// Whether it forces any expert to the host.
    pub fn forces_host(&self) -> bool {
        self.host_share.is_some_and(|share| share > 0.0)
    }
}

/// A value, or what is wrong with its text.
type Parsed<T> = std::result::Result<T, String>;

fn size(text: &str) -> Parsed<usize> {
    let malformed = || "is not a size such as 10GB, 7.5GiB or 512MB".to_owned();
    let (number, unit) = text.split_at(text.find(|sign| !matches!(sign, '0'..='9' | '.')).unwrap_or(text.len()));
    let (number, unit) = (number.parse::<f64>().map_err(|_| malformed())?, unit.trim().to_lowercase());
    if unit.is_empty() && number > 0.0 && number < LEAST_PLAIN_BYTES {
        let likely = if number < 1000.0 { "GB" } else { "MB" };
        return Err(format!("has no unit, and so would be bytes: write {text}{likely}, if that is meant"));
    }
    let prefix = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) =
        prefix.strip_suffix('i').filter(|rest| !rest.is_empty()).map_or((prefix, 1e3), |it| (it, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix).ok_or_else(malformed)?;
    let bytes = (number * f64::powi(base, power as i32)).round();
    if bytes < 2f64.powi(60) { Ok(bytes as usize) } else { Err("is too large".into()) }
}

fn cap(text: &str) -> Parsed<usize> {
    match size(text)? {
        0 => Err("leaves nothing on the GPU: choose the CPU as the device, or leave the option out for no cap".into()),
        bytes => Ok(bytes),
    }
}

fn share(text: &str) -> Parsed<f64> {
    let share = text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| "is neither auto nor a share from 0 to 1".into())
}

fn count(text: Option<&str>, range: RangeInclusive<usize>) -> Parsed<Option<usize>> {
    let fault = || format!("is neither auto nor a whole number from {} to {}", range.start(), range.end());
    text.map(|text| text.parse().ok().filter(|count| range.contains(count)).ok_or_else(fault)).transpose()
}

fn flag(text: &str) -> Parsed<bool> {
    matches!(text, "0" | "1").then_some(text == "1").ok_or_else(|| "is unknown; known values: 0, 1".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_users_write_them() {
        let sizes = [
            ("10GB", 10_000_000_000),
            ("10 gb", 10_000_000_000),
            ("8G", 8_000_000_000),
            ("4.1GB", 4_100_000_000),
            ("7.5GiB", 15 << 29),
            ("2Gi", 2 << 30),
            ("512MB", 512_000_000),
            (".5 MiB", 1 << 19),
            ("8B", 8),
            ("0", 0),
            ("3000000001", 3_000_000_001),
        ];
        sizes.into_iter().for_each(|(text, bytes)| assert_eq!(size(text), Ok(bytes), "{text}"));
        for text in ["", "GB", "-1GB", "1.2.3GB", "10 GBs", "1iB", "1e9", "nan", "50%", "8", "0.5", "9999999TB", "8é"]
        {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
