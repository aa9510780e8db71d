//! The thread that answers the device's requests. Every request gets an answer, whatever fails, so the device never
//! waits for ever. For the same reason it never calls the driver, whose calls may wait for the device.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use crate::backend::{Buffer, Threads, abi};
use crate::cpu::{Crew, lead};
use crate::error::{Error, Result, contain};
use crate::gpu::{Pointer, int, lock};

/// The threads spin for this long after a request. It spans a layer's attention, and the pause between two steps.
const LINGERING: Duration = Duration::from_millis(4);
/// While the device is busy with something long, one thread looks for a request this often.
const NAP: Duration = Duration::from_micros(100);

/// What the host does for one layer.
pub trait Job: Send + Sync {
    /// It may call `has_activations` once the device can take those.
    fn answer(&self, threads: &dyn Threads, tokens: usize, has_activations: &dyn Fn()) -> Result<()>;
    /// Makes the answer NaN. It must not panic.
    fn spoil(&self, tokens: usize);
}

/// [`abi::Mailbox`], as both sides use it at once.
#[repr(C)]
struct Mailbox {
    is_asking: AtomicU32,
    hand_overs: AtomicU32,
    layer: AtomicI32,
    tokens: AtomicI32,
    is_activating: AtomicU32,
}

impl Mailbox {
    fn release_activations(&self) {
        self.is_activating.store(0, Release);
    }

    /// The device may ask again at once, so `is_asking` comes last.
    fn release_all(&self) {
        self.release_activations();
        self.is_asking.store(0, Release);
    }
}

pub const MAILBOX_BYTES: usize = size_of::<abi::Mailbox>();
const _: () = assert!(size_of::<Mailbox>() == MAILBOX_BYTES);

/// What the thread shares with those that enqueue work.
pub struct Desk {
    memory: Box<dyn Buffer>,
    /// By the layers' numbers.
    jobs: Mutex<Vec<Weak<dyn Job>>>,
    /// The mailbox's count of hand-overs, once all that were enqueued have run.
    expected: AtomicU32,
    is_closed: AtomicBool,
    /// How many requests have failed, and why the last did.
    failures: Mutex<(u64, Option<Error>)>,
}

impl Desk {
    pub fn failures(&self) -> (u64, Option<Error>) {
        lock(&self.failures).clone()
    }

    fn mailbox(&self) -> &Mailbox {
        // SAFETY: the promise of `Worker::start`.
        unsafe { &*ptr::with_exposed_provenance(self.memory.pointer().0) }
    }

    fn is_asked(&self) -> bool {
        self.mailbox().is_asking.load(Acquire) != 0
    }

    fn attend(&self, crew: &Crew) {
        while !self.is_closed.load(Acquire) {
            // The count changes after the flag, so it is read first.
            let is_expecting = self.mailbox().hand_overs.load(Acquire) != self.expected.load(Acquire);
            if self.is_asked() {
                contain(|| lead(crew, |team| self.serve(team))).flatten().unwrap_or_else(|error| self.give_up(error));
            } else if is_expecting {
                thread::park_timeout(NAP);
            } else {
                thread::park();
            }
        }
    }

    /// Returns once the requests pause. One that fails stays open.
    fn serve(&self, threads: &dyn Threads) -> Result<()> {
        let (mut latest, mut count) = (Instant::now(), 0);
        while latest.elapsed() < LINGERING && !self.is_closed.load(Relaxed) {
            let hand_overs = self.mailbox().hand_overs.load(Relaxed);
            if self.is_asked() {
                let has_activations = || self.mailbox().release_activations();
                self.request().and_then(|(job, tokens)| job.answer(threads, tokens, &has_activations))?;
                self.mailbox().release_all();
            } else if hand_overs == count {
                hint::spin_loop();
                continue;
            }
            (latest, count) = (Instant::now(), hand_overs);
        }
        Ok(())
    }

    /// The job must be dropped before the answer is given, so that this thread is never its last owner.
    fn request(&self) -> Result<(Arc<dyn Job>, usize)> {
        let [layer, tokens] = [&self.mailbox().layer, &self.mailbox().tokens].map(|word| word.load(Relaxed) as usize);
        let job = lock(&self.jobs).get(layer).and_then(Weak::upgrade);
        let unknown = || Error::Runtime(format!("the GPU asks for layer {layer}, which does not exist"));
        Ok((job.ok_or_else(unknown)?, tokens))
    }

    /// Answers the open request with NaN, and keeps the cause for whoever waits for the result.
    fn give_up(&self, cause: Error) {
        if let Ok((job, tokens)) = self.request() {
            job.spoil(tokens);
        }
        let mut failures = lock(&self.failures);
        *failures = (failures.0 + 1, Some(cause.within("computing experts on the host")));
        self.mailbox().release_all();
    }
}

pub struct Worker {
    pub desk: Arc<Desk>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// # Safety
    /// `mailbox` is [`MAILBOX_BYTES`] of aligned zeros in the host's memory, which the device uses as its header says.
    pub unsafe fn start(mailbox: Box<dyn Buffer>, crew: Crew) -> Result<Self> {
        let desk = Arc::new(Desk {
            memory: mailbox,
            jobs: Mutex::default(),
            expected: 0.into(),
            is_closed: false.into(),
            failures: Mutex::default(),
        });
        let own = Arc::clone(&desk);
        let thread = thread::Builder::new().name("nibble-experts".into()).spawn(move || own.attend(&crew));
        let thread = thread.map_err(|error| Error::Runtime(format!("cannot start a thread for experts: {error}")))?;
        Ok(Self { desk, thread: Some(thread) })
    }

    pub fn mailbox(&self) -> Pointer {
        self.desk.memory.pointer()
    }

    /// Returns the number by which the device asks for `job`.
    pub fn enrol(&self, job: Weak<dyn Job>) -> i32 {
        let mut jobs = lock(&self.desk.jobs);
        let number = jobs.iter().position(|job| job.strong_count() == 0).unwrap_or(jobs.len());
        match jobs.get_mut(number) {
            Some(vacant) => *vacant = job,
            None => jobs.push(job),
        }
        int(number)
    }

    /// Announces hand-overs. It comes before they are enqueued, since enqueueing may wait for the device.
    pub fn expect(&self, hand_overs: u32) {
        self.desk.expected.fetch_add(hand_overs, Release);
        self.wake();
    }

    /// Forgets those that were announced and never enqueued. The device must be idle.
    pub fn settle(&self) {
        while self.desk.is_asked() {
            thread::sleep(NAP);
        }
        self.desk.expected.store(self.desk.mailbox().hand_overs.load(Acquire), Release);
    }

    fn wake(&self) {
        self.thread.iter().for_each(|handle| handle.thread().unpark());
    }
}

/// No hand-over may be left on the device.
impl Drop for Worker {
    fn drop(&mut self) {
        self.desk.is_closed.store(true, Release);
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;
    use crate::backend::Backend;
    use crate::cpu::Cpu;

    /// It fails for two tokens, and panics on every thread for three.
    #[derive(Default)]
    struct Moody {
        answered: AtomicUsize,
        spoilt: AtomicUsize,
    }

    impl Job for Moody {
        fn answer(&self, threads: &dyn Threads, tokens: usize, _: &dyn Fn()) -> Result<()> {
            if tokens == 2 {
                return Err(Error::OutOfMemory("no room".into()));
            }
            threads.run(2, &|_| assert_ne!(tokens, 3, "three"))?;
            self.answered.fetch_add(1, Relaxed);
            Ok(())
        }

        fn spoil(&self, _: usize) {
            self.spoilt.fetch_add(1, Relaxed);
        }
    }

    /// Plays the device, which gets to the hand-over after a `delay`.
    fn ask(worker: &Worker, layer: i32, tokens: i32, delay: Duration) {
        let mailbox = worker.desk.mailbox();
        worker.expect(1);
        thread::sleep(delay);
        mailbox.layer.store(layer, Relaxed);
        mailbox.tokens.store(tokens, Relaxed);
        mailbox.is_activating.store(1, Relaxed);
        mailbox.is_asking.store(1, Release);
        mailbox.hand_overs.fetch_add(1, Release);
        while worker.desk.is_asked() {
            thread::yield_now();
        }
        assert_eq!(mailbox.is_activating.load(Relaxed), 0);
    }

    #[test]
    fn every_request_is_answered_whatever_fails() {
        // SAFETY: new memory holds zeros.
        let worker = unsafe { Worker::start(Cpu.allocate(MAILBOX_BYTES).unwrap(), Crew::new(2).unwrap()) }.unwrap();
        let job = Arc::new(Moody::default());
        let layer = worker.enrol(Arc::downgrade(&job) as _);
        for (layer, tokens, cause) in [(layer, 2, "no room"), (layer, 3, "three"), (-1, 1, "does not exist")] {
            let before = worker.desk.failures().0;
            ask(&worker, layer, tokens, Duration::ZERO);
            let (count, error) = worker.desk.failures();
            assert!(count == before + 1 && error.unwrap().to_string().contains(cause), "{cause}");
        }
        let failures = worker.desk.failures().0;
        [Duration::ZERO, 2 * LINGERING].into_iter().for_each(|delay| ask(&worker, layer, 1, delay));
        assert_eq!((job.answered.load(Relaxed), job.spoilt.load(Relaxed)), (2, 2));
        assert_eq!(worker.desk.failures().0, failures);
    }
}
