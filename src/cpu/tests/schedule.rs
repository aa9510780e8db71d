use std::sync::Mutex;

use proptest::prelude::*;

use super::{Pool, seeded};
use crate::cpu::schedule::{self, Grid};

proptest! {
    #![proptest_config(seeded(256))]

    /// Writes from several threads are sound only if this holds.
    #[test]
    fn pieces_cover_each_unit_once(
        (jobs, units, grain, grains) in (0..7usize, 1..70usize, 1..5usize, 1..9usize),
        (threads, cost) in (1..6usize, prop_oneof![0..1usize << 20, Just(usize::MAX)]),
    ) {
        let (grid, pieces) = (Grid { jobs, units, grain, widest: grain * grains, cost }, Mutex::new(Vec::new()));
        let record = |(): &mut (), job, piece| pieces.lock().unwrap().push((job, piece));
        schedule::run(&Pool(threads), grid, || Ok(()), record).unwrap();
        let mut covered = Vec::new();
        for (job, piece) in pieces.into_inner().unwrap() {
            prop_assert!(piece.start % grain == 0 && piece.end <= units && (1..=grid.widest).contains(&piece.len()));
            covered.extend(piece.map(|unit| job * units + unit));
        }
        covered.sort_unstable();
        prop_assert_eq!(covered, Vec::from_iter(0..jobs * units));
    }
}
