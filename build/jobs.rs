//! Runs work in parallel within Cargo's job limit.

use std::sync::{OnceLock, mpsc};
use std::{env, thread};

use jobserver::Client;

use super::Result;

/// Must be called before the process opens a file.
#[allow(unsafe_code)]
pub fn from_cargo() -> Result<Client> {
    // SAFETY: nothing else has taken over the descriptors that Cargo passed, or opened others in their place.
    match unsafe { Client::from_env() } {
        Some(client) => Ok(client),
        None => Ok(Client::new(env::var("NUM_JOBS")?.parse::<usize>()?.saturating_sub(1))?),
    }
}

/// Starts `items` in order, each when a job slot is free, and starts no more after one has failed.
pub fn for_each<T: Sync>(jobs: &Client, items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    // A slot is a token of the jobserver or, as `None`, the one that this process holds by running.
    let (free_slot, slots) = mpsc::channel();
    free_slot.send(None)?;
    let free_token = free_slot.clone();
    let tokens = jobs.clone().into_helper_thread(move |token| {
        if let Ok(token) = token {
            free_token.send(Some(token)).ok();
        }
    })?;
    let failure = OnceLock::new();
    let run = |item, slot: Option<jobserver::Acquired>| {
        if let Err(error) = work(item) {
            failure.set(error).ok();
        }
        if slot.is_none() {
            free_slot.send(None).ok();
        }
    };
    thread::scope(|scope| {
        for item in items {
            tokens.request_token();
            let (Ok(slot), None) = (slots.recv(), failure.get()) else { break };
            let run = &run;
            scope.spawn(move || run(item, slot));
        }
        // Spare tokens go back to Cargo while the last items finish.
        drop((tokens, slots));
    });
    failure.into_inner().map_or(Ok(()), Err)
}
