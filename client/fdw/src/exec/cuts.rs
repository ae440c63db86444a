//! Works out, from a bucket function's arguments as they are now, where the library should cut time.
//!
//! A wrong guess costs time and not correctness: each stretch is checked against the function
//! itself, and the fallback is a bucket for each distinct time.

use super::context::Context;
use crate::pg;
use crate::plan::recipe::Bucket;
use crate::types::{datum_time, time_datum};
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{AnyNumeric, FromDatum, IntoDatum};
use timecrypt::jiff::tz::{Offset, TimeZone};
use timecrypt::{Buckets, Timestamp};

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;
/// Where `time_bucket` counts from unless told otherwise: 2000-01-03.
const DEFAULT_ORIGIN: i64 = 10_959 * DAY;

/// The length of an interval without months, or of a number of seconds. `datum` must be of the type `oid`.
pub unsafe fn fixed_micros(oid: Oid, datum: Datum) -> Option<i64> {
    let seconds = match oid {
        pg_sys::INTERVALOID => {
            let interval = &*datum.cast_mut_ptr::<pg_sys::Interval>();
            return i64::from(interval.day)
                .checked_mul(DAY)?
                .checked_add(interval.time)
                .filter(|_| interval.month == 0);
        }
        pg_sys::NUMERICOID => AnyNumeric::from_datum(datum, false)?.to_string().parse().ok()?,
        pg_sys::FLOAT8OID => f64::from_datum(datum, false)?,
        _ => return None,
    };
    Some((seconds * 1e6).round() as i64)
}

/// Buckets for a unit of `date_trunc`. For a longer unit, years do.
fn of_unit(unit: &str) -> Option<Buckets> {
    let width = match unit.to_ascii_lowercase().trim_end_matches('s') {
        "millisecond" => "1ms",
        "second" => "1s",
        "minute" => "1m",
        "hour" => "1h",
        "day" => "1d",
        "week" => "1w",
        "month" => "1mo",
        "quarter" => "3mo",
        "year" | "decade" | "century" | "millennium" => "1y",
        _ => return None,
    };
    width.parse().ok()
}

/// The zone whose offsets are those that `offset_at` gives. To PostgreSQL a name may be a place,
/// an abbreviation or a POSIX rule.
fn zone_like(name: &str, offset_at: impl Fn(Timestamp) -> i64) -> Option<TimeZone> {
    let probes = [0, 7300, 7480, 19_737, 19_919]
        .map(|day| Timestamp::from_micros(day * DAY))
        .map(|time| (time, offset_at(time)));
    let fixed = Offset::from_seconds((probes[0].1 / SECOND) as i32).map(TimeZone::fixed);
    let agrees = |zone: &TimeZone| {
        probes.iter().all(|(time, offset)| i64::from(zone.to_offset(time.to_jiff()).seconds()) * SECOND == *offset)
    };
    [TimeZone::get(name), TimeZone::posix(name), fixed].into_iter().flatten().find(agrees)
}

unsafe fn zone(context: &Context, bucket: &Bucket) -> Option<TimeZone> {
    let offset =
        |local: Option<Datum>, time: Timestamp| local.map_or(0, |local| datum_time(local).micros() - time.micros());
    let call = pgrx::direct_function_call_as_datum;
    if let Some(zone) = bucket.zone {
        let name = String::from_datum(context.evaluate(zone)?, false)?;
        zone_like(&name, |time| {
            offset(call(pg_sys::timestamptz_zone, &[name.as_str().into_datum(), Some(time_datum(time))]), time)
        })
    } else if bucket.in_session_zone {
        let name = pg::text(pg_sys::pg_get_timezone_name(pg_sys::session_timezone));
        zone_like(&name, |time| offset(call(pg_sys::timestamptz_timestamp, &[Some(time_datum(time))]), time))
    } else {
        Some(TimeZone::UTC)
    }
}

pub unsafe fn has_steady_clock(context: &Context, bucket: &Bucket) -> bool {
    zone(context, bucket).is_some_and(|zone| zone.following(Timestamp::STORABLE.start.to_jiff()).next().is_none())
}

pub unsafe fn guess(context: &Context, bucket: &Bucket) -> Option<Buckets> {
    let zone = zone(context, bucket)?;
    let Some(width) = bucket.width else { return Some(of_unit("day")?.in_zone(zone)) };
    let (oid, width) = (context.type_of(width), context.evaluate(width)?);
    let (buckets, default_origin) = match (oid, fixed_micros(oid, width)) {
        (pg_sys::TEXTOID, _) => return Some(of_unit(<&str>::from_datum(width, false)?)?.in_zone(zone)),
        (pg_sys::INTERVALOID, Some(micros)) => (Buckets::micros(micros), DEFAULT_ORIGIN),
        (pg_sys::INTERVALOID, None) => {
            (Buckets::months((*width.cast_mut_ptr::<pg_sys::Interval>()).month.into()), DEFAULT_ORIGIN)
        }
        (_, micros) => (Buckets::micros(micros?), 0),
    };
    let on_local_clock =
        |time: Timestamp| time.micros().saturating_add(i64::from(zone.to_offset(time.to_jiff()).seconds()) * SECOND);
    let origin = bucket
        .origin
        .and_then(|origin| context.evaluate(origin))
        .map_or(default_origin, |origin| on_local_clock(datum_time(origin)));
    let offset = bucket.offset.and_then(|offset| context.evaluate(offset));
    // Without a zone of its own, the function counts an offset's days on the session's clocks.
    let is_of_session = bucket.zone.is_none() && context.shape.time().codec.oid == pg_sys::TIMESTAMPTZOID;
    let has_days = offset.is_some_and(|offset| (*offset.cast_mut_ptr::<pg_sys::Interval>()).day != 0);
    if has_days && is_of_session && !has_steady_clock(context, &Bucket { in_session_zone: true, ..*bucket }) {
        return None;
    }
    let offset = offset.map_or(Some(0), |offset| fixed_micros(pg_sys::INTERVALOID, offset))?;
    Some(buckets.ok()?.with_origin(Timestamp::from_micros(origin.checked_add(offset)?)).in_zone(zone))
}
