//! Records the launches of a run that repeats, so that the device gets them in one call from then on.
#![allow(unsafe_code, reason = "a recording holds addresses")]

use super::step::Launch;
use crate::error::Result;
use crate::gpu::{Device, Recording, Stream};

/// The runtime's own allocations may take turns at a few addresses, and a session may have several callers.
const MAX_KEPT: usize = 8;
/// With more, launching takes little of the time, and a recording would keep its own large scratch.
const MAX_ROWS: usize = 256;

type Launches = Vec<(usize, Launch)>;

enum State {
    SeenOnce,
    Recorded(Recording),
    Unrecordable,
}

/// Recent runs, the latest last.
#[derive(Default)]
pub struct Replays(Vec<(Launches, State)>);

impl Replays {
    /// Gets `launches` to the device's stream, by `enqueue` or by a recording of it, and says which it was.
    ///
    /// # Safety
    /// The addresses in `launches` are valid, and `enqueue` depends on nothing else that has changed or gone.
    pub unsafe fn run(
        &mut self,
        device: &'static Device,
        launches: Launches,
        enqueue: impl Fn(&Launches, Stream) -> Result<()>,
    ) -> Result<&'static str> {
        let is_large = |(_, launch): &(usize, Launch)| matches!(launch, &Launch::Layer { rows, .. } if rows > MAX_ROWS);
        if launches.is_empty() || launches.iter().any(is_large) {
            return enqueue(&launches, device.stream()?).map(|()| "direct");
        }
        let before = self.0.iter().rposition(|(seen, _)| *seen == launches).map(|index| self.0.remove(index).1);
        let (state, how) = match before {
            None => (State::SeenOnce, "direct"),
            // If the cause lasts, the direct launches below report it.
            Some(State::SeenOnce) => match Recording::of(device, |stream| enqueue(&launches, stream)) {
                Ok(recording) => (State::Recorded(recording), "recorded"),
                Err(_) => (State::Unrecordable, "direct"),
            },
            Some(state @ State::Recorded(_)) => (state, "replayed"),
            Some(State::Unrecordable) => (State::Unrecordable, "direct"),
        };
        match &state {
            // SAFETY: equal launches have equal addresses, which the caller vouches for.
            State::Recorded(recording) => unsafe { recording.replay() }?,
            _ => enqueue(&launches, device.stream()?)?,
        }
        if self.0.len() == MAX_KEPT {
            self.0.remove(0);
        }
        self.0.push((launches, state));
        Ok(how)
    }
}
