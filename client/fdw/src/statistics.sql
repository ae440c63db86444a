-- Histograms, declared statistics and retention.

CREATE TYPE timecrypt.bin_counts AS (edges float8[], counts bigint[]);
COMMENT ON TYPE timecrypt.bin_counts IS 'a histogram: the counts below the first edge, and from each edge up to the next';
CREATE TYPE timecrypt.quantile AS (estimate float8, low float8, high float8);
COMMENT ON TYPE timecrypt.quantile IS 'an approximate quantile, and the bounds of the exact one';

CREATE FUNCTION timecrypt._histogram_step(internal, float8, float8[]) RETURNS internal
    AS 'MODULE_PATHNAME', 'histogram_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._histogram_final(internal) RETURNS timecrypt.bin_counts
    AS 'MODULE_PATHNAME', 'histogram_final_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE AGGREGATE timecrypt.histogram(value float8, edges float8[]) (
    sfunc = timecrypt._histogram_step, stype = internal, finalfunc = timecrypt._histogram_final, parallel = safe);
COMMENT ON AGGREGATE timecrypt.histogram(float8, float8[]) IS 'counts values in the bins between edges';

CREATE FUNCTION timecrypt.edges(bins text) RETURNS float8[]
    AS 'MODULE_PATHNAME', 'edges_of_bins_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.edges(text) IS 'the edges of bins such as "linear 40 200 16" or "log 1 1000 3"';
CREATE FUNCTION timecrypt.edges(relation regclass, field text) RETURNS float8[]
    AS 'MODULE_PATHNAME', 'edges_of_field_wrapper' LANGUAGE c STABLE STRICT;
COMMENT ON FUNCTION timecrypt.edges(regclass, text) IS 'the edges of the histogram that was last declared for a field';

CREATE FUNCTION timecrypt.frequencies(histogram timecrypt.bin_counts)
RETURNS TABLE (low float8, high float8, count bigint, share float8)
    AS 'MODULE_PATHNAME', 'frequencies_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE ROWS 20;
COMMENT ON FUNCTION timecrypt.frequencies IS 'every bin of a histogram, in order';
CREATE FUNCTION timecrypt.top_bins(histogram timecrypt.bin_counts, n integer)
RETURNS TABLE (low float8, high float8, count bigint, share float8)
    AS 'MODULE_PATHNAME', 'top_bins_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE ROWS 5;
COMMENT ON FUNCTION timecrypt.top_bins IS 'the n highest bins that hold a value, highest first';
CREATE FUNCTION timecrypt.bottom_bins(histogram timecrypt.bin_counts, n integer)
RETURNS TABLE (low float8, high float8, count bigint, share float8)
    AS 'MODULE_PATHNAME', 'bottom_bins_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE ROWS 5;
COMMENT ON FUNCTION timecrypt.bottom_bins IS 'the n lowest bins that hold a value, lowest first';
CREATE FUNCTION timecrypt.approx_quantile(histogram timecrypt.bin_counts, fraction float8) RETURNS timecrypt.quantile
    AS 'MODULE_PATHNAME', 'approx_quantile_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.approx_quantile IS 'estimates percentile_cont from a histogram, and bounds it';

CREATE FUNCTION timecrypt.add_statistics(relation regclass, statistics text) RETURNS void
    AS 'MODULE_PATHNAME', 'add_statistics_wrapper' LANGUAGE c STRICT;
COMMENT ON FUNCTION timecrypt.add_statistics IS 'declares histograms, trends and filters, and computes them for stored points';
CREATE FUNCTION timecrypt.statistics(relation regclass) RETURNS SETOF text
    AS 'MODULE_PATHNAME', 'statistics_wrapper' LANGUAGE c STRICT ROWS 10;
COMMENT ON FUNCTION timecrypt.statistics IS 'the declared statistics of a table';

CREATE FUNCTION timecrypt.allow_search(relation regclass, allowed boolean DEFAULT true, confirm boolean DEFAULT false) RETURNS void
    AS 'MODULE_PATHNAME', 'allow_search_wrapper' LANGUAGE c STRICT;
COMMENT ON FUNCTION timecrypt.allow_search IS 'lets conditions on values fetch only the windows that can match, which shows the store those';

CREATE FUNCTION timecrypt.set_retention(relation regclass, policy text) RETURNS void
    AS 'MODULE_PATHNAME', 'set_retention_wrapper' LANGUAGE c;
COMMENT ON FUNCTION timecrypt.set_retention IS 'signs a retention policy, or with NULL none; maintenance applies it';
CREATE FUNCTION timecrypt.retention(relation regclass) RETURNS text
    AS 'MODULE_PATHNAME', 'retention_wrapper' LANGUAGE c STRICT;
COMMENT ON FUNCTION timecrypt.retention IS 'the retention policy of a table';

CREATE FUNCTION timecrypt.roll_up(relation regclass, INOUT from_time timestamptz, INOUT to_time timestamptz,
                                  every interval DEFAULT NULL) RETURNS SETOF record
    AS 'MODULE_PATHNAME', 'roll_up_wrapper' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION timecrypt.roll_up IS 'deletes the points of a range for good, and keeps their statistics';
CREATE FUNCTION timecrypt.rolled_up(relation regclass)
RETURNS TABLE (from_time timestamptz, to_time timestamptz, every interval)
    AS 'MODULE_PATHNAME', 'rolled_up_wrapper' LANGUAGE c STRICT ROWS 10;
COMMENT ON FUNCTION timecrypt.rolled_up IS 'the ranges of a table whose points are gone';
