//! Messages to the user, through the runtime's logger.

use super::{Api, c_string, call, fetch, sys};

#[derive(Clone, Copy)]
pub struct Logger {
    api: Api,
    logger: *const sys::OrtLogger,
}

impl Logger {
    /// # Safety
    /// `logger` is null, which drops every message, or outlives this value and its copies.
    pub unsafe fn new(api: Api, logger: *const sys::OrtLogger) -> Self {
        Self { api, logger }
    }

    pub fn is_verbose(self) -> bool {
        // SAFETY: the promise made to `new`.
        let level = || unsafe { fetch!(self.api, Logger_GetLoggingSeverityLevel(self.logger)) };
        !self.logger.is_null() && level() == Ok(sys::ORT_LOGGING_LEVEL_VERBOSE)
    }

    pub fn verbose(self, message: &str) {
        self.log(sys::ORT_LOGGING_LEVEL_VERBOSE, message);
    }

    pub fn info(self, message: &str) {
        self.log(sys::ORT_LOGGING_LEVEL_INFO, message);
    }

    pub fn warning(self, message: &str) {
        self.log(sys::ORT_LOGGING_LEVEL_WARNING, message);
    }

    fn log(self, level: sys::OrtLoggingLevel, message: &str) {
        if self.logger.is_null() {
            return;
        }
        let (message, source) = (c_string(message), c"nibble".as_ptr());
        // A failure to log has nowhere to be reported.
        // SAFETY: the promise made to `new`; the strings outlive the call.
        let _ = unsafe {
            call!(self.api, Logger_LogMessage(self.logger, level, message.as_ptr(), source, 0, c"".as_ptr()))
        };
    }
}
