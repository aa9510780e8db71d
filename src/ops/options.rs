//! The user's options, which both routes read alike.

use super::Placing;
use crate::error::{Error, Result};
use crate::quant::Order;

/// What comes before an option's key in a session config entry.
pub const SESSION_PREFIX: &str = "nibble.";

#[derive(Debug, Clone, PartialEq)]
pub struct Options {
    /// The byte order of experts whose node does not state it.
    pub(super) weights_layout: Option<Order>,
    pub(super) accuracy_level: Option<i64>,
    /// The names of the kernel variants to force. The adapters check them, since they know the devices.
    pub variants: Vec<String>,
    /// Which one the custom ops run on, in place of the CPU.
    pub intel_gpu: Option<usize>,
    /// Whether a provider takes the rest of a decoder too; and then whether it fuses nodes, and replays runs.
    pub all_operators: bool,
    pub fusion: bool,
    pub replay: bool,
    /// Whether a region's integer inputs stay on a GPU where only kernels need them.
    pub device_integers: bool,
    pub placing: Placing,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            weights_layout: None,
            accuracy_level: None,
            variants: Vec::new(),
            intel_gpu: None,
            all_operators: true,
            fusion: true,
            replay: true,
            device_integers: false,
            placing: Placing::AUTOMATIC,
        }
    }
}

impl Options {
    /// Reads the `entries` whose keys start with one of `prefixes`. A later prefix wins.
    pub fn parse(entries: &[(String, String)], prefixes: &[&str]) -> Result<Self> {
        let mut options = Self::default();
        for prefix in prefixes {
            for (key, value) in entries.iter().filter_map(|(key, value)| Some((key.strip_prefix(prefix)?, value))) {
                options.set(key, value)?;
            }
        }
        Ok(options)
    }

    /// Whether every node's f32 must keep all of its bits.
    pub fn asks_for_f32(&self) -> bool {
        self.accuracy_level == Some(1)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let unknown = |value: &str, known: &str| {
            Error::Invalid(format!("Nibble option {key}: '{value}' is unknown; known values: {known}"))
        };
        match (key, value) {
            ("weights_layout", "raw") => self.weights_layout = Some(Order::Raw),
            ("weights_layout", "cuda") => self.weights_layout = Some(Order::Sm80),
            ("weights_layout", _) => return Err(unknown(value, "raw, cuda")),
            ("accuracy_level", "0" | "1" | "2" | "3" | "4") => self.accuracy_level = value.parse().ok(),
            ("accuracy_level", _) => return Err(unknown(value, "0, 1, 2, 3, 4")),
            ("device", "xpu") => self.intel_gpu = Some(0),
            ("device", _) => {
                let index = value.strip_prefix("xpu:").and_then(|index| index.parse().ok());
                self.intel_gpu = Some(index.ok_or_else(|| unknown(value, "xpu, xpu:N"))?);
            }
            ("operators", "all" | "quantized") => self.all_operators = value == "all",
            ("operators", _) => return Err(unknown(value, "all, quantized")),
            ("fusion", "0" | "1") => self.fusion = value == "1",
            ("replay", "0" | "1") => self.replay = value == "1",
            ("fusion" | "replay", _) => return Err(unknown(value, "0, 1")),
            ("integers", "checked" | "device") => self.device_integers = value == "device",
            ("integers", _) => return Err(unknown(value, "checked, device")),
            ("variant", _) => self.variants = value.split(',').map(|name| name.trim().to_owned()).collect(),
            _ if self.placing.set(key, value)? => {}
            _ => {
                let known = "weights_layout, accuracy_level, variant, device, operators, fusion, replay, integers";
                let known = format!("{known}, {}", Placing::KEYS);
                return Err(Error::Invalid(format!("Nibble option '{key}' is unknown; known options: {known}")));
            }
        }
        Ok(())
    }
}
