//! How fast the bus and the host's cores are, and so which work each should get.
//!
//! Streaming rounds differently from computing on the host. So a machine's rates are measured once and kept, and every load decides alike.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;
use std::{env, fs, process};

use super::ring::Ring;
use crate::backend::{Buffer, Transfer};
use crate::cpu::{self, Crew};
use crate::error::Result;
use crate::gpu::pinned::Pinned;
use crate::gpu::{Device, Pointer, lock};
use crate::problem;

const MAX_STREAM_TOKENS: usize = 1024;
const MAX_PROBE_BYTES: usize = 16 << 20;
/// The first ones wake a link that was saving power.
const PROBES: usize = 12;
/// The bus is kept busy for this long, which covers the measure of the RAM.
const BUSY_SECONDS: f64 = 0.15;
/// A kernel reads across the bus at this share of the copy engine's rate.
const KERNEL_SHARE: f64 = 0.85;
/// Once under way, the cores read so much faster than in the measure, which has a request's start and end in it.
const STEADY_GAIN: f64 = 1.15;
/// What the cores take for a request, beside reading the weights.
const REQUEST_SECONDS: f64 = 35e-6;
/// A fetch begins so long after the request.
const FETCH_SECONDS: f64 = 10e-6;
/// With a fetch, a layer's FC2 runs after the wait for the host.
const FC2_SECONDS: f64 = 20e-6;

/// All are per second.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rates {
    bus_bytes: f64,
    ram_bytes: f64,
    /// What the cores get of the RAM while the bus reads it too.
    shared_ram_bytes: f64,
    products: f64,
}

impl Rates {
    /// Where nothing can be written, they are kept for as long as the process lives.
    ///
    /// The probe lands in a new `ring`, since a placement leaves no other room. Small copies are slower, so a small
    /// ring has rates of its own.
    pub fn of_this_machine(device: &'static Device, crew: &Crew, ring: &mut Ring) -> Result<Self> {
        static KNOWN: Mutex<Vec<(String, Rates)>> = Mutex::new(Vec::new());
        let (slot, slot_bytes) = ring.spare_slot()?;
        let probe_bytes = MAX_PROBE_BYTES.min(1 << slot_bytes.ilog2());
        let gpu = device.name().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
        let fastest = cpu::variant_names().pop().unwrap_or_default();
        let name = format!("{gpu}-{}-{fastest}-{}-{probe_bytes}", device.index(), crew.threads());
        let mut known = lock(&KNOWN);
        if let Some((_, rates)) = known.iter().find(|(other, _)| *other == name) {
            return Ok(*rates);
        }
        let file = folder().map(|folder| folder.join(&name));
        let rates = match file.as_deref().and_then(Self::read) {
            Some(rates) => rates,
            // SAFETY: the probe fits the slot, which no launch uses yet.
            None => unsafe { Self::measure(device, crew, slot.pointer(), probe_bytes) }?,
        };
        let rates = file.and_then(|file| rates.keep(&file)).unwrap_or(rates);
        known.push((name, rates));
        Ok(rates)
    }

    /// # Safety
    /// `to` has so many `bytes` of the device's memory, which nothing else uses.
    unsafe fn measure(device: &'static Device, crew: &Crew, to: Pointer, bytes: usize) -> Result<Self> {
        let cpu::Rates { bytes_per_second: ram_bytes, products_per_second: products } = cpu::Rates::measure(crew)?;
        let from = Pinned::new(device, bytes)?;
        let copy = Transfer { to, from: from.pointer(), bytes };
        let (stream, mut bus_bytes) = (device.copy_streams.copier(device)?, 0.0_f64);
        for _ in 0..PROBES {
            let start = Instant::now();
            // SAFETY: the stream is the device's, and both sides are ours.
            unsafe { device.copy_and_wait(stream, &[copy]) }?;
            bus_bytes = bus_bytes.max(bytes as f64 / start.elapsed().as_secs_f64());
        }
        let copies = (BUSY_SECONDS * bus_bytes) as usize / bytes;
        // SAFETY: as above, and both sides live until the wait.
        let shared = unsafe {
            let enqueued = (0..copies).try_for_each(|_| device.copy(stream, to, copy.from, bytes));
            let shared = enqueued.and_then(|()| cpu::Rates::measure(crew));
            device.synchronize(stream).and(shared)
        }?;
        Ok(Self { bus_bytes, ram_bytes, shared_ram_bytes: shared.bytes_per_second, products })
    }

    fn read(file: &Path) -> Option<Self> {
        let text = fs::read_to_string(file).ok()?;
        let rates =
            text.split_whitespace().map(|word| word.parse().ok().filter(|rate: &f64| rate.is_normal() && *rate > 0.0));
        let [bus_bytes, ram_bytes, shared_ram_bytes, products] = rates.collect::<Option<Vec<_>>>()?.try_into().ok()?;
        Some(Self { bus_bytes, ram_bytes, shared_ram_bytes, products })
    }

    /// Returns what the file then holds, which is another process's measure if that came first.
    fn keep(self, file: &Path) -> Option<Self> {
        Self::read(file).or_else(|| {
            let draft = file.with_extension(process::id().to_string());
            fs::create_dir_all(file.parent()?).ok()?;
            let Self { bus_bytes, ram_bytes, shared_ram_bytes, products } = self;
            fs::write(&draft, format!("{bus_bytes} {ram_bytes} {shared_ram_bytes} {products}\n")).ok()?;
            fs::rename(&draft, file).ok().map(|()| self)
        })
    }

    /// The share of FC2 that the bus should take of so many `routes`: that with which it ends when the cores do, or
    /// none if they are faster alone. The sizes are one expert's, here and below.
    pub fn fetched_share(self, routes: f64, [fc1, fc2]: [f64; 2]) -> f64 {
        let [alone, shared] = [self.ram_bytes, self.shared_ram_bytes].map(|rate| STEADY_GAIN * rate);
        let cores = |bytes: f64, rate: f64| REQUEST_SECONDS + routes * bytes / rate;
        let seconds_per_share = routes * fc2 * (1.0 / (KERNEL_SHARE * self.bus_bytes) + 1.0 / shared);
        let share = ((cores(fc1 + fc2, shared) - FETCH_SECONDS) / seconds_per_share).min(1.0);
        let together = cores(fc1 + (1.0 - share) * fc2, shared) + FC2_SECONDS;
        if together < cores(fc1 + fc2, alone) { share } else { 0.0 }
    }

    /// The host's share of the experts multiplies both times alike, so it does not matter. A lone token never streams.
    pub fn stream_tokens(self, problem: &problem::Moe, [fc1, fc2]: [f64; 2]) -> usize {
        let [experts, top_k] = [problem.experts, problem.top_k].map(|count| count as f64);
        let all_bytes = experts * (fc1 + fc2);
        let route_products = (problem.hidden * problem.inter * (problem.activation.inputs_per_value() + 1)) as f64;
        // Reading and multiplying overlap, but not wholly. This fits the times from 2 to 128 tokens.
        let on_host = |tokens: usize| {
            let share_read = 1.0 - (1.0 - top_k / experts).powi(tokens as i32);
            (share_read * all_bytes / self.ram_bytes).hypot(tokens as f64 * top_k * route_products / self.products)
        };
        (2..MAX_STREAM_TOKENS)
            .find(|&tokens| on_host(tokens) >= all_bytes / self.bus_bytes)
            .unwrap_or(MAX_STREAM_TOKENS)
    }
}

fn folder() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    Some(chosen.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("nibble/rates"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::float::Float;
    use crate::problem::{Activation, Function, Gate, Routing, Shared};

    const EXPERT: [f64; 2] = [28e6 / 3.0, 14e6 / 3.0];
    const DESKTOP: Rates = Rates { bus_bytes: 25e9, ram_bytes: 60e9, shared_ram_bytes: 38e9, products: 300e9 };

    #[test]
    fn the_slower_the_host_is_beside_the_bus_the_sooner_a_layer_streams() {
        let problem = problem::Moe {
            float: Float::F16,
            experts: 32,
            hidden: 2880,
            inter: 2880,
            top_k: 4,
            routing: Routing::Softmax { normalize: true },
            activation: Activation { function: Function::Relu, gate: Some(Gate::PLAIN) },
            int8_activations: false,
            shared: Shared::NONE,
        };
        let tokens = |rates: Rates| rates.stream_tokens(&problem, EXPERT);
        // The copy takes 17.9 ms, reading all experts 7.5, and a token's products 0.332.
        assert_eq!(tokens(DESKTOP), 50);
        // Four tokens read 41% of the experts, and this RAM has 40% of the bus's rate.
        assert_eq!(tokens(Rates { ram_bytes: 10e9, ..DESKTOP }), 4);
        assert_eq!(tokens(Rates { bus_bytes: 1e15, ..DESKTOP }), 2);
        assert_eq!(tokens(Rates { bus_bytes: 1.0, ..DESKTOP }), MAX_STREAM_TOKENS);
    }

    #[test]
    fn the_bus_takes_what_it_can_fetch_while_the_cores_read_the_rest() {
        let roomy = Rates { shared_ram_bytes: 58e9, ..DESKTOP };
        let slow_bus = Rates { bus_bytes: 13e9, ..roomy };
        let fetched = slow_bus.fetched_share(2.0, EXPERT) * 2.0 * EXPERT[1];
        let [bus, cores] = [
            FETCH_SECONDS + fetched / (KERNEL_SHARE * 13e9),
            REQUEST_SECONDS + (28e6 - fetched) / (STEADY_GAIN * 58e9),
        ];
        assert!((bus - cores).abs() < 1e-9, "{bus} and {cores}");
        assert_eq!(Rates { bus_bytes: 50e9, ..roomy }.fetched_share(2.0, EXPERT), 1.0);
    }

    #[test]
    fn nothing_is_fetched_of_small_experts_or_where_the_cores_alone_fill_the_ram() {
        assert_eq!(DESKTOP.fetched_share(2.0, EXPERT), 0.0);
        let roomy = Rates { shared_ram_bytes: 58e9, ..DESKTOP };
        assert_eq!(roomy.fetched_share(2.0, EXPERT.map(|bytes| bytes / 10.0)), 0.0);
    }

    #[test]
    fn the_first_measure_stays_unless_its_file_is_damaged() {
        let folder = env::temp_dir().join(format!("nibble-rates-{}", process::id()));
        let (file, later) = (folder.join("gpu"), Rates { bus_bytes: 1e9 / 3.0, ..DESKTOP });
        assert_eq!([DESKTOP.keep(&file), later.keep(&file)], [Some(DESKTOP); 2]);
        for damaged in ["", "1 2 3", "1 2 3 NaN", "1 -2 3 4", "1 2 3 4 5"] {
            fs::write(&file, damaged).unwrap();
            assert_eq!([Rates::read(&file), later.keep(&file), Rates::read(&file)], [None, Some(later), Some(later)]);
        }
        fs::remove_dir_all(folder).unwrap();
    }
}
