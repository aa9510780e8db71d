//! Lets several threads write to separate parts of one matrix.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

use super::Threads;
use super::schedule::{self, Grid};
use crate::error::Result;
use crate::quant::cpu::zeroed;

/// A row-major matrix, cut into a grid: a job owns a band of rows, and a unit a band of columns.
pub struct Bands<'a, T> {
    pub data: &'a mut [T],
    pub stride: usize,
    /// Job `j` owns the rows `starts[j]..starts[j + 1]`.
    pub starts: &'a [usize],
    /// The columns of each unit. The last unit may have fewer.
    pub unit_columns: usize,
}

/// The rectangle that one piece of work may write.
pub struct Window<'a, T> {
    /// The matrix's rows that it covers.
    rows: Range<usize>,
    columns: Range<usize>,
    matrix: &'a Shared<'a, T>,
}

struct Shared<'a, T> {
    data: *mut T,
    stride: usize,
    starts: &'a [usize],
    unit_columns: usize,
    places: Option<&'a [u32]>,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the data is reached only through windows, which never overlap.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<T> Window<'_, T> {
    /// The window's part of its row `index`, counted from its top.
    #[inline]
    pub fn row(&mut self, index: usize) -> &mut [T] {
        assert!(index < self.rows.len());
        let row = self.rows.start + index;
        let start =
            self.matrix.places.map_or(row, |places| places[row] as usize) * self.matrix.stride + self.columns.start;
        // SAFETY: `fill` keeps every window inside the matrix and apart from the others; `&mut self` is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.matrix.data.add(start), self.columns.len()) }
    }
}

impl<T> Shared<'_, T> {
    /// The schedule hands out each unit of each job once, which is what keeps the windows apart.
    fn window(&self, job: usize, units: &Range<usize>) -> Window<'_, T> {
        let column = |unit: usize| unit.saturating_mul(self.unit_columns).min(self.stride);
        let (rows, columns) = (self.starts[job]..self.starts[job + 1], column(units.start)..column(units.end));
        Window { rows, columns, matrix: self }
    }
}

impl<'a, T: Send> Bands<'a, T> {
    /// Runs `work(state, job, units, window)` over `grid`, as [`schedule::run`] does.
    pub fn fill<S>(
        self,
        threads: &dyn Threads,
        grid: Grid,
        state: impl Fn() -> Result<S> + Sync,
        work: impl Fn(&mut S, usize, Range<usize>, Window<T>) + Sync,
    ) -> Result<()> {
        self.fill_scattered(None, threads, grid, state, work)
    }

    /// The same, where the row that `starts` counts as `r` lies at row `places[r]` of the data.
    pub fn fill_scattered<S>(
        self,
        places: Option<&'a [u32]>,
        threads: &dyn Threads,
        grid: Grid,
        state: impl Fn() -> Result<S> + Sync,
        work: impl Fn(&mut S, usize, Range<usize>, Window<T>) + Sync,
    ) -> Result<()> {
        let matrix = self.shared(grid, places)?;
        schedule::run(threads, grid, state, |state, job, units| {
            work(state, job, units.clone(), matrix.window(job, &units));
        })
    }

    /// As [`Self::fill`], and fills a [scattered](Self::fill_scattered) matrix too, if there is one.
    pub fn fill_beside<S, U: Send>(
        self,
        other: Option<(Bands<U>, &[u32])>,
        threads: &dyn Threads,
        grid: Grid,
        state: impl Fn() -> Result<S> + Sync,
        work: impl Fn(&mut S, usize, Range<usize>, Window<T>, Option<Window<U>>) + Sync,
    ) -> Result<()> {
        let other = other.map(|(bands, places)| bands.shared(grid, Some(places))).transpose()?;
        self.fill(threads, grid, state, |state, job, units, window| {
            work(state, job, units.clone(), window, other.as_ref().map(|other| other.window(job, &units)));
        })
    }

    fn shared(self, grid: Grid, places: Option<&'a [u32]>) -> Result<Shared<'a, T>> {
        let Self { data, stride, starts, unit_columns } = self;
        if let Some(places) = places {
            let mut is_taken = zeroed::<bool>(data.len() / stride)?;
            assert!(places.iter().all(|&place| !std::mem::replace(&mut is_taken[place as usize], true)));
        }
        assert!(starts.is_sorted() && starts[grid.jobs] <= data.len() / stride);
        Ok(Shared { data: data.as_mut_ptr(), stride, starts, unit_columns, places, borrow: PhantomData })
    }
}
