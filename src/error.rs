//! The one error type, split by what the caller should do about it.

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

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

/// Keeps a panic from unwinding into the host.
pub fn contain<T>(body: impl FnOnce() -> T) -> Result<T> {
    fn describe(panic: &(dyn Any + Send)) -> &str {
        let formatted = || panic.downcast_ref::<String>().map(String::as_str);
        panic.downcast_ref::<&str>().copied().or_else(formatted).unwrap_or("unknown cause")
    }
    catch_unwind(AssertUnwindSafe(body))
        .map_err(|panic| Error::Runtime(format!("internal error in Nibble: {}", describe(&*panic))))
}
