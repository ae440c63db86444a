//! The aggregate `timecrypt.histogram` over rows, and the functions on its result.

use crate::error::{self, OrRaise, report};
use crate::pg::{self, Part};
use pgrx::prelude::*;
use pgrx::{Internal, PgMemoryContexts};
use timecrypt::{Bin, Bins, Histogram};

/// A `timecrypt.bin_counts`.
type Counts<'a> = pgrx::composite_type!('a, "timecrypt.bin_counts");

fn invalid(message: &str) -> ! {
    report(error::INVALID_PARAMETER, message).raise()
}

/// `edges` is `None` if the array or one of its elements is NULL.
pub fn bins_of(edges: Option<Vec<f64>>) -> Bins {
    Bins::new(edges.unwrap_or_else(|| invalid("the edges of a histogram must not be null"))).or_raise()
}

fn floats(array: Option<Array<'_, f64>>) -> Option<Vec<f64>> {
    array?.iter().collect()
}

/// # Safety
/// `call` must be what PostgreSQL passed to a function that it called through an `FmgrInfo`.
unsafe fn result_type(call: pg_sys::FunctionCallInfo) -> pg_sys::Oid {
    // SAFETY: the caller's promise.
    pg::result_type(unsafe { (*(*call).flinfo).fn_oid })
}

/// `oid` is that of `timecrypt.bin_counts`. Like a sum, a histogram of no values is NULL.
pub fn counts<'a>(oid: pg_sys::Oid, histogram: &Histogram, memory: pg::Memory<'a>) -> Option<pg::Datum<'a>> {
    if histogram.count() == 0 {
        return None;
    }
    let edges: Vec<_> = histogram.bins().iter().skip(1).map(|bin| bin.low).collect();
    let counts: Vec<_> = histogram.bins().iter().map(|bin| bin.count as i64).collect();
    pg::composite(oid, [Part::Floats(edges), Part::Integers(counts)], memory)
}

/// A user can make a `bin_counts` by hand, so its counts are checked.
fn histogram_of(counts: &Counts<'_>) -> Histogram {
    let bins = bins_of(floats(counts.get_by_name("edges").ok().flatten()));
    let counts: Option<Array<'_, i64>> = counts.get_by_name("counts").ok().flatten();
    let counts = counts.and_then(|counts| counts.iter().map(|count| u64::try_from(count?).ok()).collect());
    let is_sound = |counts: &Vec<u64>| {
        counts.len() == bins.edges().len() + 1
            && counts.iter().try_fold(0_i64, |total, &count| total.checked_add_unsigned(count)).is_some()
    };
    let counts = counts.filter(is_sound).unwrap_or_else(|| {
        invalid("a histogram must have one count more than edges, none negative and with a total that fits bigint")
    });
    Histogram::new(&bins, &counts)
}

struct State {
    bins: Bins,
    counts: Vec<u64>,
}

impl State {
    fn new(edges: Option<Array<'_, f64>>) -> Self {
        let bins = bins_of(floats(edges));
        Self { counts: vec![0; bins.edges().len() + 1], bins }
    }

    fn check_same(&self, edges: Option<Array<'_, f64>>) {
        if !edges.is_some_and(|edges| edges.as_slice().is_ok_and(|edges| edges == self.bins.edges())) {
            invalid("the edges of a histogram must be the same for all rows of a group");
        }
    }
}

#[pg_extern(sql = false)]
unsafe fn histogram_step(
    mut state: Internal,
    value: Option<f64>,
    edges: Option<Array<'_, f64>>,
    call: pg_sys::FunctionCallInfo,
) -> Internal {
    let mut memory = std::ptr::null_mut();
    // SAFETY: PostgreSQL passes the call.
    if unsafe { pg_sys::AggCheckCallContext(call, &mut memory) } == 0 {
        error!("histogram_step was called outside an aggregate");
    }
    // SAFETY: only this function makes the aggregate's state, and does so in the aggregate's memory.
    match unsafe { state.get::<State>() } {
        Some(known) => known.check_same(edges),
        None => {
            let first = PgMemoryContexts::For(memory).leak_and_drop_on_delete(State::new(edges));
            state = Some(pg_sys::Datum::from(first)).into();
        }
    }
    // SAFETY: as above.
    if let Some((State { bins, counts }, value)) = unsafe { state.get_mut() }.zip(value) {
        counts[bins.position(value)] += 1;
    }
    state
}

#[pg_extern(sql = false)]
unsafe fn histogram_final(state: Internal, call: pg_sys::FunctionCallInfo) -> Option<Internal> {
    // SAFETY: PostgreSQL passes the call, and keeps the memory. The state is that of `histogram_step`.
    let (state, oid, memory) = unsafe { (state.get::<State>()?, result_type(call), pg::Memory::current()) };
    counts(oid, &Histogram::new(&state.bins, &state.counts), memory).map(pg::Datum::returned)
}

#[pg_extern(sql = false)]
fn edges_of_bins(bins: &str) -> Vec<f64> {
    bins.parse::<Bins>().or_raise().edges().to_vec()
}

fn rows(histogram: &Histogram, bins: Vec<Bin>) -> TableIterator<'static, (f64, f64, i64, Option<f64>)> {
    let row = |bin: &Bin| (bin.low, bin.high, bin.count as i64, histogram.share(bin));
    TableIterator::new(bins.iter().map(row).collect::<Vec<_>>())
}

fn how_many(n: i32) -> usize {
    n.try_into().unwrap_or_else(|_| invalid("the number of bins must not be negative"))
}

#[pg_extern(sql = false)]
fn frequencies(
    counts: pgrx::composite_type!("timecrypt.bin_counts"),
) -> TableIterator<'static, (name!(low, f64), name!(high, f64), name!(count, i64), name!(share, Option<f64>))> {
    let histogram = histogram_of(&counts);
    rows(&histogram, histogram.bins().to_vec())
}

#[pg_extern(sql = false)]
fn top_bins(
    counts: pgrx::composite_type!("timecrypt.bin_counts"),
    n: i32,
) -> TableIterator<'static, (name!(low, f64), name!(high, f64), name!(count, i64), name!(share, Option<f64>))> {
    let histogram = histogram_of(&counts);
    rows(&histogram, histogram.top(how_many(n)))
}

#[pg_extern(sql = false)]
fn bottom_bins(
    counts: pgrx::composite_type!("timecrypt.bin_counts"),
    n: i32,
) -> TableIterator<'static, (name!(low, f64), name!(high, f64), name!(count, i64), name!(share, Option<f64>))> {
    let histogram = histogram_of(&counts);
    rows(&histogram, histogram.bottom(how_many(n)))
}

#[pg_extern(sql = false)]
unsafe fn approx_quantile(
    counts: pgrx::composite_type!("timecrypt.bin_counts"),
    fraction: f64,
    call: pg_sys::FunctionCallInfo,
) -> Option<Internal> {
    if !(0.0..=1.0).contains(&fraction) {
        report(b"22003", format!("quantile {fraction} is not between 0 and 1")).raise();
    }
    let quantile = histogram_of(&counts).quantile(fraction)?;
    // SAFETY: PostgreSQL passes the call, and keeps the memory.
    let (oid, memory) = unsafe { (result_type(call), pg::Memory::current()) };
    pg::composite(oid, [quantile.estimate, quantile.low, quantile.high].map(Part::Float), memory)
        .map(pg::Datum::returned)
}
