-- Moving old partitions to TimescaleDB's columnstore, which only the Community edition has.

CREATE FUNCTION timecrypt._has_columnstore(t timecrypt.catalog, hypertable name) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF timecrypt._timescaledb() IS NULL THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM timescaledb_information.hypertables
                   WHERE hypertable_schema = t.schema_name AND hypertable_name = hypertable AND compression_enabled);
END
$$;

CREATE FUNCTION timecrypt._move_to_columnstore(t timecrypt.catalog, older_than timestamptz, at_most integer)
RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = error AS $$
DECLARE
    p record;
    moved integer := 0;
BEGIN
    -- A partition is due if it has never moved (status bit 1), or has taken rows since (bit 8).
    FOR p IN SELECT c.hypertable_name, partition FROM timescaledb_information.chunks c,
                 CAST(format('%I.%I', c.chunk_schema, c.chunk_name) AS regclass) AS partition
             WHERE c.hypertable_schema = t.schema_name AND c.hypertable_name IN ('chunks', 'digests')
               AND c.range_end <= older_than
             ORDER BY c.range_end, c.hypertable_name LOOP
        EXIT WHEN moved >= at_most;
        CONTINUE WHEN _timescaledb_functions.chunk_status(p.partition) & 9 = 1;
        -- Readers and writers come to the heads first, so this waits for them without a deadlock.
        EXECUTE format('LOCK TABLE %I.heads', t.schema_name);
        IF NOT timecrypt._has_columnstore(t, p.hypertable_name) THEN
            EXECUTE format('ALTER TABLE %I.%I SET (timescaledb.compress, timescaledb.compress_segmentby = ''stream'',
                                                   timescaledb.compress_orderby = ''time, seq'')',
                           t.schema_name, p.hypertable_name);
        END IF;
        EXECUTE format('SELECT %s.compress_chunk($1)', timecrypt._timescaledb()) USING p.partition;
        moved := moved + 1;
    END LOOP;
    -- An older snapshot now misses rows, which its reader would take for tampering. It misses the
    -- row of a table that has been truncated as well, and that is how timecrypt.read can tell.
    IF moved > 0 THEN
        EXECUTE format('TRUNCATE %1$I.placed; INSERT INTO %1$I.placed VALUES (now())', t.schema_name);
    END IF;
    RETURN moved;
END
$$;

CREATE FUNCTION timecrypt.move_to_columnstore(table_id bytea, older_than interval, at_most integer DEFAULT NULL)
RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
BEGIN
    IF NOT timecrypt._has_hypertables(t) THEN
        RAISE feature_not_supported USING MESSAGE = 'the columnstore needs the Community edition of TimescaleDB',
            DETAIL = 'The table was made without TimescaleDB, or is on shards.';
    ELSIF current_setting('timescaledb.license') <> 'timescale' THEN
        RAISE feature_not_supported USING MESSAGE = 'the columnstore needs the Community edition of TimescaleDB',
            DETAIL = 'This store runs the Apache edition.';
    ELSIF older_than IS NULL OR older_than < interval '0' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'the age of partitions must not be null or negative';
    END IF;
    RETURN timecrypt._as_owner(t, format('timecrypt._move_to_columnstore(t, %L, %L)',
                                         to_json(now() - older_than) #>> '{}', at_most));
END
$$;
COMMENT ON FUNCTION timecrypt.move_to_columnstore IS 'moves the partitions that ended this long ago; returns their number';
