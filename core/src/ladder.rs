//! The bucket widths at which digests are downsampled.

const MAX_FAN_OUT: u64 = 64;
/// A rollup of fewer windows than this would cost more to keep than it saves.
const MIN_FIRST_FAN_OUT: u64 = 8;
const DAY: u64 = 86_400;

/// The widths of the rollup levels for a window of `window` seconds, finest first, in seconds.
///
/// Each is a multiple of the one before, by at most 64. The ladder passes through the minute, the
/// hour and the day where it can, since those are what people group by. Buckets count from 1970.
pub fn ladder(window: u32) -> Vec<u64> {
    let mut levels = Vec::new();
    let mut width = u64::from(window.max(1));
    while levels.is_empty() || width < 30 * DAY || (levels.len() < 2 && width < 365 * DAY) {
        let least = if levels.is_empty() { MIN_FIRST_FAN_OUT } else { 2 };
        let unit = [60, 3600, DAY].into_iter().find(|unit| unit % width == 0 && unit / width >= least);
        let towards = |unit: u64| (least..=MAX_FAN_OUT).rev().find(|fan_out| (unit / width).is_multiple_of(*fan_out));
        width *= unit.and_then(towards).unwrap_or(32);
        levels.push(width);
    }
    levels
}

/// The width in windows of the buckets in an image's index, for windows of this many seconds. They count from 1970.
pub fn index_width(window: u32) -> i64 {
    let widths = ladder(window).into_iter().map(|seconds| (seconds / u64::from(window)) as i64);
    widths.reduce(|narrower, wider| if narrower < 48 { wider } else { narrower }).unwrap_or(1)
}

/// The time that one partition of a hypertable covers, in seconds.
pub fn partition(window: u32) -> u64 {
    (2048 * u64::from(window)).next_multiple_of(7 * DAY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usual_windows_pass_through_usual_units() {
        assert_eq!(ladder(1), [60, 3600, DAY, 32 * DAY]);
        assert_eq!(ladder(10), [600, 3600, DAY, 32 * DAY]);
        assert_eq!(ladder(3600), [DAY, 32 * DAY]);
        assert_eq!(ladder(86_400), [32 * DAY, 1024 * DAY]);
    }

    #[test]
    fn every_ladder_nests_with_a_bounded_fan_out() {
        for window in (1..5000).chain([86_399, 604_800, 31_622_400]) {
            let mut below = u64::from(window);
            for width in ladder(window) {
                assert!(width % below == 0 && (2..=MAX_FAN_OUT).contains(&(width / below)), "{window}");
                below = width;
            }
        }
    }
}
