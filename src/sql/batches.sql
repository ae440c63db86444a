-- Writing and reading.
--
-- A batch is one transaction: lock_streams, then put_piece any number of times, then append_batch.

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

CREATE FUNCTION timecrypt.put_piece(table_id bytea, nonce bytea, number integer, leaves bytea,
                                    chunks bytea, digests bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET work_mem = '32MB' AS $$
DECLARE
    insertion constant text := 'INSERT INTO %I.%I (time, stream, chain, seq, %I, %s) SELECT * FROM timecrypt._unpack($1, $2, $3)
                                AS record(time timestamptz, stream uuid, chain bigint, seq bigint, %3$I %5$s, %6$s)';
    t timecrypt.catalog := timecrypt._table(table_id);
BEGIN
    EXECUTE format('INSERT INTO %I.pieces VALUES ($1, $2, $3)', t.schema_name) USING nonce, number, leaves;
    EXECUTE format(insertion, t.schema_name, 'chunks', 'link', timecrypt._columns(t, false, '%I'),
                   'bytea', timecrypt._columns(t, false, '%I bytea'))
    USING chunks, t.window_seconds, string_to_array(timecrypt._columns(t, false, '%2$s'), ',')::bigint[];
    IF octet_length(digests) > 1 THEN
        EXECUTE timecrypt._marking_dirty(t, format(insertion, t.schema_name, 'digests', 'extremes', timecrypt._columns(t, true, '%I'),
                                                   'bytea[]', timecrypt._columns(t, true, '%I bytea')))
        USING digests, t.window_seconds, string_to_array(timecrypt._columns(t, true, '%2$s'), ',')::bigint[];
    END IF;
END
$$;
COMMENT ON FUNCTION timecrypt.put_piece IS 'stores some records of a batch; they count once append_batch has run';

-- Makes an INSERT or DELETE on the digests queue its buckets, where the rollups need that.
CREATE FUNCTION timecrypt._marking_dirty(t timecrypt.catalog, change text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF timecrypt._is_continuous(t) THEN
        RETURN change;
    END IF;
    RETURN format('WITH changed AS (%s RETURNING stream, time)
                   INSERT INTO %I.dirty SELECT DISTINCT stream, date_bin(%L, time, ''epoch'') FROM changed',
                  change, t.schema_name, (timecrypt._ladder(t.window_seconds))[1] || ' seconds');
END
$$;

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

-- Deletes the records that the stored heads hold and the new ones do not, however many of them
-- are in the columnstore.
CREATE FUNCTION timecrypt._delete_dead(t timecrypt.catalog, streams uuid[], heads bytea[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
SET timescaledb.max_tuples_decompressed_per_dml_transaction = 0 AS $$
DECLARE
    deletion constant text := 'DELETE FROM %I.%I WHERE stream = $1 AND time >= $2 AND time < $3
                               AND chain = $4 AND seq BETWEEN $5 AND $6';
    from_chunks text := format(deletion, t.schema_name, 'chunks');
    from_digests text;
    d record;
BEGIN
    FOR d IN EXECUTE format('SELECT stream, dead.* FROM unnest($1, $2) AS new(stream, head)
                             JOIN %I.heads AS old USING (stream), timecrypt._dead_records(old.head, new.head, $3) AS dead',
                            t.schema_name) USING streams, heads, t.window_seconds LOOP
        EXECUTE from_chunks USING d.stream, d.from_time, d.to_time, d.chain, d.first_seq, d.last_seq;
        CONTINUE WHEN d.tail;
        from_digests := coalesce(from_digests, timecrypt._marking_dirty(t, format(deletion, t.schema_name, 'digests')));
        EXECUTE from_digests USING d.stream, d.from_time, d.to_time, d.chain, d.first_seq, d.last_seq;
        EXECUTE format('DELETE FROM %I.summaries WHERE stream = $1 AND chain = $2 AND last_seq >= $3 AND seq <= $4',
                       t.schema_name) USING d.stream, d.chain, d.first_seq, d.last_seq;
    END LOOP;
END
$$;

CREATE FUNCTION timecrypt.append_batch(table_id bytea, nonce bytea, batch bytea, leaves bytea, heads bytea[],
                                       may_drop boolean DEFAULT true) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET work_mem = '32MB' AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    swapped bigint;
BEGIN
    IF may_drop THEN
        PERFORM timecrypt._delete_dead(t, ARRAY(SELECT timecrypt._head_stream(head) FROM unnest(heads) AS head), heads);
    END IF;
    EXECUTE format('WITH new AS (SELECT timecrypt._head_stream(head) AS stream, timecrypt._head_version(head) AS version, head
                                 FROM (SELECT unnest($1)) AS new(head)),
                    updated AS (UPDATE %1$I.heads AS old SET version = new.version, head = new.head FROM new
                                WHERE old.stream = new.stream AND old.version = new.version - 1 RETURNING 1),
                    inserted AS (INSERT INTO %1$I.heads SELECT * FROM new WHERE version = 1
                                 ON CONFLICT DO NOTHING RETURNING 1)
                    SELECT (SELECT count(*) FROM updated) + (SELECT count(*) FROM inserted)', t.schema_name)
    INTO swapped USING heads;
    IF swapped IS DISTINCT FROM cardinality(heads) THEN
        RAISE serialization_failure USING MESSAGE = format('a stream of "%s" has changed', t.name),
            DETAIL = 'A head of the batch does not follow the stored one.';
    END IF;
    EXECUTE format('WITH queued AS (INSERT INTO %1$I.queued (nonce) VALUES ($1))
                    INSERT INTO %1$I.batches (nonce, batch, leaves, heads) VALUES ($1, $2, $3, $4)', t.schema_name)
    USING nonce, batch, leaves, ARRAY(SELECT timecrypt._head_body(unnest(heads)));
END
$$;
COMMENT ON FUNCTION timecrypt.append_batch IS 'swaps in a batch''s heads, and deletes the records that they drop; lock_streams comes first';

CREATE FUNCTION timecrypt.put_summaries(table_id bytea, stream uuid, widths bigint[], windows bigint[], chains bigint[],
                                        first_seqs bigint[], last_seqs bigint[], summaries bytea[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
BEGIN
    EXECUTE format('INSERT INTO %I.summaries
                    SELECT $1, width, to_timestamp(start * $2), chain, seq, last_seq, summary
                    FROM unnest($3, $4, $5, $6, $7, $8) AS new(width, start, chain, seq, last_seq, summary)
                    ON CONFLICT (stream, width, time, chain, seq)
                    DO UPDATE SET last_seq = excluded.last_seq, summary = excluded.summary', t.schema_name)
    USING stream, t.window_seconds, widths, windows, chains, first_seqs, last_seqs, summaries;
END
$$;
COMMENT ON FUNCTION timecrypt.put_summaries IS 'caches the sealed extremes of buckets of one stream';

CREATE FUNCTION timecrypt.read(table_id bytea, request bytea) RETURNS SETOF bytea
    AS 'MODULE_PATHNAME', 'read_wrapper' LANGUAGE c STABLE STRICT
    SET search_path = pg_catalog, pg_temp SET jit = off
    -- Its plans are kept, so they must suit a table of any size. Their bounds exclude partitions already.
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
    SET timescaledb.enable_chunk_append = off SET timescaledb.enable_constraint_aware_append = off;
COMMENT ON FUNCTION timecrypt.read IS 'heads, summed digests, links and chunks for one query, in one snapshot';

-- A batch's own row has number -1, and comes before its pieces.
CREATE FUNCTION timecrypt.read_log(table_id bytea, nonces bytea[])
RETURNS TABLE (nonce bytea, number integer, batch bytea, leaves bytea)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT nonce, -1, batch, leaves FROM %1$I.batches WHERE nonce = ANY ($1)
                                 UNION ALL SELECT nonce, number, NULL, leaves FROM %1$I.pieces WHERE nonce = ANY ($1)
                                 ORDER BY 1, 2', (timecrypt._table(table_id)).schema_name)
    USING nonces;
END
$$;
COMMENT ON FUNCTION timecrypt.read_log IS 'signed batches with the hashes of their records';
