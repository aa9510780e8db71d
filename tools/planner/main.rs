//! Measures every kernel variant on this GPU, fits the planner's cost model to that, and checks the planner's choices.

mod fit;
mod record;
mod shapes;
mod sweep;

use std::error::Error;
use std::process::ExitCode;

use record::{PLANNER, Sweep};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "usage:
  nibble-planner sweep > SWEEP             time every variant on the shapes that the model is fitted to
  nibble-planner fit SWEEP > FITTED.rs     fit the model; the result replaces src/gpu/plan/fitted.rs
  nibble-planner check                     time the planner beside every variant, on other shapes";

/// Prints each cell's choice over its best variant, and their geometric mean.
fn check() -> Result<()> {
    let sweep = sweep::run(&shapes::held_out(), |_| {})?;
    let mut logs = Vec::new();
    for cell in sweep.samples.chunk_by(|a, b| (a.shape, a.tokens) == (b.shape, b.tokens)) {
        let (planned, forced): (Vec<_>, Vec<_>) = cell.iter().partition(|sample| sample.variant == PLANNER);
        let best = forced.iter().min_by(|a, b| a.micros.total_cmp(&b.micros)).ok_or("no variant ran")?;
        let ratio = planned[0].micros / best.micros;
        println!("{best}  planner {:.2}  ratio {ratio:.3}", planned[0].micros);
        logs.push(ratio.ln());
    }
    let mean = (logs.iter().sum::<f32>() / logs.len() as f32).exp();
    let worst = logs.iter().copied().fold(f32::MIN, f32::max).exp();
    println!("{}: {} cells, planner over best variant {mean:.3} (worst {worst:.3})", sweep.device, logs.len());
    Ok(())
}

fn run(arguments: &[&str]) -> Result<()> {
    match arguments {
        ["sweep"] => print!("{}", sweep::run(&shapes::fitted(), |shape| eprintln!("{shape}"))?),
        ["fit", path] => {
            let text = std::fs::read_to_string(path).map_err(|error| format!("{path}: {error}"))?;
            print!("{}", fit::source(&text.parse::<Sweep>()?)?);
        }
        ["check"] => check()?,
        _ => return Err(USAGE.into()),
    }
    Ok(())
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let result = run(&Vec::from_iter(arguments.iter().map(String::as_str)));
    result.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
