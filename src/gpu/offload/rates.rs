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
const KERNEL_SHARE: f64 = 0.9;
/// Once under way, the cores read so much faster than in the measure, which has a request's start and end in it.
const STEADY_GAIN: f64 = 1.15;
/// What the cores take for a request, beside reading the weights.
const REQUEST_SECONDS: f64 = 28e-6;
/// The same for a fetch.
const FETCH_SECONDS: f64 = 30e-6;
/// What the device takes for FC2, once it has the fetched weights and the host's activations.
const FC2_SECONDS: f64 = 15e-6;
/// If the host has a share of FC2 too, the device then waits for it once more.
const WAIT_SECONDS: f64 = 6e-6;
/// A fetched share is a multiple of one in so many.
const SHARES: u8 = 20;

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
        let shared_ram_bytes = shared.bytes_per_second;
        // The bus cannot speed the cores up. If it seems to, another program has disturbed the first measure.
        Ok(Self { bus_bytes, ram_bytes: ram_bytes.max(shared_ram_bytes), shared_ram_bytes, products })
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

    /// The share of FC2 with which a token's layer is fastest on average, if each of its `top_k` routes is the host's
    /// by this `chance`. The sizes are one expert's, here and below.
    pub fn fetched_share(self, top_k: usize, chance: f64, sizes: [f64; 2]) -> f64 {
        let odds = binomial(top_k, chance);
        let mean =
            |share| (0..).zip(&odds).map(|(routes, odds)| odds * self.seconds(routes, share, sizes)).sum::<f64>();
        let shares = (0..=SHARES).map(|step| f64::from(step) / f64::from(SHARES));
        shares.min_by(|&one, &other| mean(one).total_cmp(&mean(other))).unwrap_or_default()
    }

    /// From a request for so many `routes` until their outputs are whole, with that `share` of FC2 fetched.
    fn seconds(self, routes: u32, share: f64, [fc1, fc2]: [f64; 2]) -> f64 {
        let (routes, ram_bytes) = (f64::from(routes), if share > 0.0 { self.shared_ram_bytes } else { self.ram_bytes });
        let cores = |bytes: f64| REQUEST_SECONDS + routes * bytes / (STEADY_GAIN * ram_bytes);
        let fetch = FETCH_SECONDS + routes * share * fc2 / (KERNEL_SHARE * self.bus_bytes);
        let (host, device) = (cores(fc1 + (1.0 - share) * fc2), fetch.max(cores(fc1)) + FC2_SECONDS);
        match share {
            0.0 => host,
            1.0 => device,
            _ => host.max(device + WAIT_SECONDS),
        }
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

/// The odds of each number of successes.
fn binomial(trials: usize, chance: f64) -> Vec<f64> {
    (0..trials).fold(vec![1.0], |odds, _| {
        let (failed, succeeded) = (odds.iter().chain(&[0.0]), [0.0].iter().chain(&odds));
        failed.zip(succeeded).map(|(same, fewer)| same * (1.0 - chance) + fewer * chance).collect()
    })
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
        let share = |bus_bytes: f64| Rates { bus_bytes, ..roomy }.fetched_share(4, 1.0, EXPERT);
        // With 0.4, the device takes 689 us for four routes and the cores 756. With 0.45, they take 769 and 742.
        assert_eq!([share(13e9), share(50e9)], [0.4, 1.0]);
        assert_eq!(binomial(3, 0.25), [27.0, 27.0, 9.0, 1.0].map(|ways| ways / 64.0));
    }

    #[test]
    fn nothing_is_fetched_of_small_or_rare_experts_or_where_the_cores_alone_fill_the_ram() {
        let roomy = Rates { shared_ram_bytes: 58e9, ..DESKTOP };
        assert!(roomy.fetched_share(4, 0.5, EXPERT) > 0.0);
        assert_eq!(roomy.fetched_share(4, 0.5, EXPERT.map(|bytes| bytes / 10.0)), 0.0);
        assert_eq!(roomy.fetched_share(4, 0.05, EXPERT), 0.0);
        assert_eq!(DESKTOP.fetched_share(4, 0.5, EXPERT), 0.0);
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
