-- The locks that a batch takes, and the directory that they guard.

CREATE FUNCTION timecrypt.lock_streams(table_id bytea, streams uuid[], with_directory boolean DEFAULT false)
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    known bigint;
BEGIN
    -- A writer that has been stopped, or whose machine is gone, must not hold its locks for good.
    IF current_setting('idle_in_transaction_session_timeout') = '0' THEN
        PERFORM set_config('idle_in_transaction_session_timeout', '60s', true);
    END IF;
    EXECUTE format('SELECT count(*) FROM %I.heads WHERE stream = ANY ($1)', t.schema_name)
    INTO known USING streams;
    -- A new stream has no head to lock, and goes in the directory.
    IF with_directory OR known < cardinality(streams) THEN
        EXECUTE format('SELECT FROM %I.directory WHERE position = 0 FOR UPDATE', t.schema_name);
    END IF;
    EXECUTE format('SELECT count(*) FROM (SELECT FROM %I.heads WHERE stream = ANY ($1) ORDER BY stream FOR UPDATE) AS locked',
                   t.schema_name)
    USING streams;
END
$$;
COMMENT ON FUNCTION timecrypt.lock_streams IS 'waits until no other batch can change these streams';

CREATE FUNCTION timecrypt.append_entries(table_id bytea, first_position bigint, entries bytea[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    length bigint;
BEGIN
    PERFORM timecrypt.lock_streams(table_id, '{}', with_directory => true);
    EXECUTE format('SELECT coalesce(max(position) + 1, 0) FROM %I.directory', t.schema_name) INTO length;
    IF first_position IS DISTINCT FROM length THEN
        RAISE serialization_failure USING MESSAGE = format('the directory of "%s" has changed', t.name),
            DETAIL = format('It has %s entries, and the writer expected %s.', length, first_position);
    END IF;
    EXECUTE format('INSERT INTO %I.directory SELECT $1 + n - 1, entry FROM unnest($2) WITH ORDINALITY AS new(entry, n)',
                   t.schema_name)
    USING length, entries;
END
$$;
COMMENT ON FUNCTION timecrypt.append_entries IS 'extends a table''s directory, unless another writer did first';

-- Whatever moves records past older snapshots locks the heads and truncates "placed", which those then see empty.
CREATE FUNCTION timecrypt._check_snapshot(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    is_whole boolean;
BEGIN
    EXECUTE format('SELECT FROM %I.heads LIMIT 0', t.schema_name);
    EXECUTE format('SELECT EXISTS (SELECT FROM %I.placed)', t.schema_name) INTO is_whole;
    IF NOT is_whole THEN
        RAISE serialization_failure USING HINT = 'Read again.', DETAIL = 'The snapshot would miss its rows.',
            MESSAGE = 'a partition has been dropped or has moved since the snapshot was taken';
    END IF;
END
$$;
