//! The one error type, split by what the caller should do about it.

use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Error {
    /// The model, an input or an option is wrong. Always reported.
    Invalid(String),
    /// The node may be valid, but we do not run it. A provider declines it; a custom op fails.
    Unsupported(String),
    /// An allocation failed. The session stays usable.
    OutOfMemory(String),
    /// The device, its driver or ONNX Runtime failed.
    Runtime(String),
}

impl Error {
    /// Puts `context` (a node's name, say) in front of the message.
    #[must_use]
    pub fn within(mut self, context: impl fmt::Display) -> Self {
        let (Self::Invalid(text) | Self::Unsupported(text) | Self::OutOfMemory(text) | Self::Runtime(text)) = &mut self;
        *text = format!("{context}: {text}");
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Invalid(text) | Self::Unsupported(text) | Self::OutOfMemory(text) | Self::Runtime(text)) = self;
        f.write_str(text)
    }
}

impl std::error::Error for Error {}
