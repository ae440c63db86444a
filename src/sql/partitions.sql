-- A partition takes some 10 ms to make, however few its rows. So a write that is spread over many
-- that do not exist yet gets wider ones.

-- Has TimescaleDB make the partitions that hold these times, by passing a row through each.
CREATE FUNCTION timecrypt._touch_partitions(t timecrypt.catalog, seconds bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    nowhere constant uuid := '00000000-0000-0000-0000-000000000000';
BEGIN
    EXECUTE format('INSERT INTO %1$I.chunks (time, stream, chain, seq, link, rows)
                    SELECT to_timestamp(s), $2, 0, 0, $3, $3 FROM unnest($1) AS s;
                    INSERT INTO %1$I.digests (time, stream, chain, seq, rows)
                    SELECT to_timestamp(s), $2, 0, 0, $3 FROM unnest($1) AS s;
                    DELETE FROM %1$I.chunks WHERE stream = $2;
                    DELETE FROM %1$I.digests WHERE stream = $2', t.schema_name)
    USING seconds, nowhere, timecrypt._placeholder();
END
$$;

CREATE FUNCTION timecrypt._set_partition_width(t timecrypt.catalog, seconds bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('SELECT %1$s.set_chunk_time_interval($1, $3), %1$s.set_chunk_time_interval($2, $3)', timecrypt._timescaledb())
    USING format('%I.chunks', t.schema_name)::regclass, format('%I.digests', t.schema_name)::regclass,
          timecrypt._seconds(seconds);
END
$$;

-- "seconds" has a time, counted from 1970, in each partition of the usual width that a write needs.
CREATE FUNCTION timecrypt.make_partitions(table_id bytea, seconds bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning SET jit = off AS $$
DECLARE
    few constant integer := 64;
    most constant integer := 512;
    t timecrypt.catalog := timecrypt._table(table_id);
    usual bigint := timecrypt._partition_seconds(t.window_seconds);
    width bigint := usual;
    covered tstzmultirange;
    missing bigint[];
    present bigint := extract(epoch FROM now());
BEGIN
    IF NOT timecrypt._has_hypertables(t) THEN
        RETURN;
    END IF;
    SELECT range_agg(tstzrange(range_start, range_end)) INTO covered FROM timescaledb_information.chunks
    WHERE hypertable_schema = t.schema_name AND hypertable_name = 'digests';
    missing := ARRAY(SELECT s FROM unnest(seconds) AS s WHERE (covered @> to_timestamp(s)) IS NOT TRUE);
    IF cardinality(missing) <= few THEN
        RETURN;
    ELSIF NOT pg_has_role(timecrypt._owner(t), 'USAGE') THEN
        IF cardinality(missing) > most THEN
            RAISE program_limit_exceeded USING MESSAGE = format('the rows would take %s new partitions', cardinality(missing)),
                DETAIL = format('Only the role that owns the table in the store can make more than %s at once.', most),
                HINT = 'Write them in that role, or a part of their range at a time.';
        END IF;
        RETURN;
    END IF;

    t := timecrypt._own_table(table_id);
    WHILE (SELECT count(DISTINCT floor(s::numeric / width)) FROM unnest(missing) AS s) > few / 2 LOOP
        width := 2 * width;
    END LOOP;
    -- A wide partition ends where another begins, so the rows that are about to come keep a usual one.
    IF (covered @> now()) IS NOT TRUE THEN
        missing := ARRAY(SELECT s FROM unnest(missing) AS s WHERE floor(s::numeric / usual) <> present / usual);
        PERFORM timecrypt._touch_partitions(t, ARRAY[present]);
    END IF;
    PERFORM timecrypt._set_partition_width(t, width);
    PERFORM timecrypt._touch_partitions(t, missing);
    PERFORM timecrypt._set_partition_width(t, usual);
END
$$;
COMMENT ON FUNCTION timecrypt.make_partitions IS 'makes a few wide partitions for a write that would need many new ones';
