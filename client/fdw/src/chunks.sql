-- The chunks that a hypertable would have: the intervals of its chunk_interval that have rows. The store has no such thing.
-- Times are counted in ticks: microseconds since 1970 in UTC, or the values of an integer time.

CREATE FUNCTION timecrypt._drop_range(relation regclass, from_time timestamptz, to_time timestamptz) RETURNS void
    AS 'MODULE_PATHNAME', 'drop_range_wrapper' LANGUAGE c STRICT;

CREATE FUNCTION timecrypt._from_ticks(ticks numeric) RETURNS timestamptz
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN abs(ticks) = 'infinity' THEN ticks::text::timestamptz
                ELSE to_timestamp(div(ticks, 1000000)::float8) + mod(ticks, 1000000)::float8 * interval '1 microsecond' END
$$;

-- A condition in SQL on a table's time. It is true without a bound.
CREATE FUNCTION timecrypt._compare(relation regclass, operator text, ticks numeric) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET TimeZone = 'UTC' AS $$
    SELECT CASE WHEN ticks IS NULL THEN 'true' ELSE format('%I %s ', timecrypt._time_column(relation), operator) || CASE
        WHEN timecrypt._is_integer(type) THEN trunc(ticks)::text
        ELSE format('%L::%s', timecrypt._from_ticks(ticks), CASE type WHEN 'date'::regtype THEN 'timestamp' ELSE type END) END END
    FROM timecrypt._time_type(relation) AS type
$$;

CREATE FUNCTION timecrypt._age_type(relation regclass) RETURNS regtype
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN timecrypt._is_integer(timecrypt._time_type(relation)) THEN 'bigint' ELSE 'interval' END::regtype
$$;

-- The ticks of an argument of TimescaleDB's, which has the type "type". An interval is an age, and so is an integer if
-- "is_age". TimescaleDB takes a date or a timestamp as UTC, unless it "is_local".
CREATE FUNCTION timecrypt._bound(relation regclass, given text, type regtype, is_age boolean DEFAULT false, is_local boolean DEFAULT false)
RETURNS numeric LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    time_type regtype := timecrypt._time_type(relation);
    is_zoned boolean := time_type = 'timestamptz'::regtype;
    clock text := timecrypt._option(coalesce(timecrypt._source_of(relation), relation), 'integer_now');
    latest numeric;
BEGIN
    type := coalesce(nullif(type, 'unknown'::regtype), time_type);
    IF timecrypt._is_integer(time_type) AND timecrypt._is_integer(type) THEN
        IF NOT is_age THEN
            RETURN given::numeric;
        ELSIF clock IS NULL THEN
            RAISE invalid_parameter_value USING MESSAGE = format('%s has no function for the present time', relation), HINT = 'Call set_integer_now_func.';
        END IF;
        EXECUTE format('SELECT %s()', clock::regproc) INTO latest;
        RETURN latest - given::numeric;
    ELSIF timecrypt._is_integer(time_type) OR type <> ALL (ARRAY[time_type, 'interval', 'date']) AND NOT (is_zoned AND type = 'timestamp'::regtype) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('invalid time argument type "%s"', type),
            HINT = format('Try casting the argument to "%s".', time_type);
    END IF;
    RETURN 1000000 * CASE WHEN type = 'interval'::regtype AND is_zoned THEN extract(epoch FROM now() - given::interval)
                          WHEN type = 'interval'::regtype THEN extract(epoch FROM localtimestamp - given::interval)
                          WHEN type = 'timestamptz'::regtype OR is_zoned AND is_local THEN extract(epoch FROM given::timestamptz)
                          WHEN type = 'date'::regtype THEN extract(epoch FROM given::date) ELSE extract(epoch FROM given::timestamp) END;
END
$$;

CREATE FUNCTION timecrypt._chunk_ticks(relation regclass) RETURNS numeric
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN timecrypt._is_integer(timecrypt._time_type(relation)) THEN coalesce(width, '1000000')::numeric
                ELSE trunc(1000000 * extract(epoch FROM coalesce(width, '7 days')::interval)) END
    FROM timecrypt._option(relation, 'chunk_interval') AS width
$$;

-- Those that lie between the bounds. The ids are above those of any relation.
CREATE FUNCTION timecrypt._chunks(relation regclass, newer_than numeric, older_than numeric)
RETURNS TABLE (id bigint, name text, from_ticks numeric, to_ticks numeric, rows bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET IntervalStyle = postgres AS $$
DECLARE
    width numeric := timecrypt._chunk_ticks(relation);
    is_integer boolean := timecrypt._is_integer(timecrypt._time_type(relation));
BEGIN
    IF newer_than >= older_than THEN
        RAISE invalid_parameter_value USING MESSAGE = 'invalid time range', HINT = 'Make newer_than the earlier.';
    END IF;
    FOR from_ticks, rows IN EXECUTE format(
        'SELECT %s, rows FROM (SELECT %s, count(*) FROM ONLY %s WHERE %s AND %s GROUP BY 1) AS chunks(start, rows) ORDER BY 1',
        CASE WHEN is_integer THEN 'start' ELSE 'trunc(1000000 * extract(epoch FROM start))' END,
        format(CASE WHEN is_integer THEN '%1$I - mod(mod(%1$I, %2$s) + %2$s::numeric, %2$s)' ELSE 'date_bin(''%2$s us'', %1$I, ''epoch'')' END,
               timecrypt._time_column(relation), width),
        relation, timecrypt._compare(relation, '>=', ceil(newer_than / width) * width), timecrypt._compare(relation, '<', floor(older_than / width) * width))
    LOOP
        to_ticks := from_ticks + width;
        name := format('_hyper_%s_%s_chunk', relation::oid, div(from_ticks, width));
        id := x'f0000000'::bigint + (hashtext(name) & x'0fffffff'::integer);
        RETURN NEXT;
    END LOOP;
END
$$;

-- Deletes the chunks between the bounds, and names them.
CREATE FUNCTION timecrypt._drop_chunks(relation regclass, newer_than numeric, older_than numeric) RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    names text[];
    first numeric;
    last numeric;
BEGIN
    IF coalesce(newer_than, older_than) IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'invalid time range for dropping chunks', HINT = 'Give older_than, newer_than or both.';
    END IF;
    SELECT array_agg('_timecrypt_internal.' || c.name), min(c.from_ticks), max(c.to_ticks) INTO names, first, last
    FROM timecrypt._chunks(relation, newer_than, older_than) c;
    IF names IS NOT NULL AND timecrypt._is_integer(timecrypt._time_type(relation)) THEN
        EXECUTE format('DELETE FROM ONLY %s WHERE %s AND %s', relation, timecrypt._compare(relation, '>=', first), timecrypt._compare(relation, '<', last));
    ELSE
        PERFORM timecrypt._drop_range(relation, timecrypt._from_ticks(coalesce(first, 0)), timecrypt._from_ticks(coalesce(last, 0)));
    END IF;
    RETURN QUERY SELECT unnest(names);
END
$$;
