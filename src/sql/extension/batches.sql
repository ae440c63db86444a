-- Writing and reading.
--
-- A batch is one transaction: lock_streams, then put_piece any number of times, then append_batch.

CREATE FUNCTION timecrypt.put_piece(table_id bytea, nonce bytea, number integer, leaves bytea,
                                    chunks bytea, digests bytea, nodes bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET work_mem = '32MB' AS $$
DECLARE
    insertion constant text := 'INSERT INTO %I.%I (time, stream, chain, seq, %s, %s) SELECT * FROM timecrypt._unpack($1, $2, $3)
                                AS record(time timestamptz, stream uuid, chain bigint, seq bigint, %s, %s)';
    t timecrypt.catalog := timecrypt._table(table_id);
BEGIN
    IF octet_length(leaves) > 1 THEN
        EXECUTE format('INSERT INTO %I.pieces VALUES ($1, $2, $3)', t.schema_name) USING nonce, number, leaves;
    END IF;
    IF octet_length(chunks) > 1 THEN
        EXECUTE format(insertion, t.schema_name, 'chunks', 'link', timecrypt._columns(t, false, '%I'),
                       'link bytea', timecrypt._columns(t, false, '%I bytea'))
        USING chunks, t.window_seconds, string_to_array(timecrypt._columns(t, false, '%2$s'), ',')::bigint[];
    END IF;
    IF octet_length(digests) > 1 THEN
        EXECUTE timecrypt._marking_dirty(t, format(
            insertion, t.schema_name, 'digests', 'extremes, digests_proof, extremes_proof', timecrypt._columns(t, true, '%I'),
            'extremes bytea[], digests_proof bytea, extremes_proof bytea', timecrypt._columns(t, true, '%I bytea')))
        USING digests, t.window_seconds, string_to_array(timecrypt._columns(t, true, '%2$s'), ',')::bigint[];
    END IF;
    IF octet_length(nodes) > 1 THEN
        EXECUTE format('INSERT INTO %I.nodes SELECT * FROM timecrypt._unpack_nodes($1)', t.schema_name) USING nodes;
    END IF;
END
$$;
COMMENT ON FUNCTION timecrypt.put_piece IS 'stores some records and nodes of a batch; they count once append_batch has run';

-- A node that stays has closed, and leaves its digests to the rollups. Any other has a new version.
CREATE FUNCTION timecrypt.retire_nodes(table_id bytea, streams uuid[], chains bigint[], levels smallint[],
                                       last_seqs bigint[], stay boolean[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_hashjoin = off SET enable_mergejoin = off AS $$
BEGIN
    EXECUTE format('WITH old AS (SELECT * FROM unnest($1, $2, $3, $4, $5) AS old(stream, chain, level, last_seq, stays)),
                    closed AS (UPDATE %1$I.nodes AS n SET digests = NULL FROM old WHERE stays AND %2$s)
                    DELETE FROM %1$I.nodes AS n USING old WHERE NOT stays AND %2$s', (timecrypt._table(table_id)).schema_name,
                   '(n.stream, n.chain, n.level, n.last_seq) = (old.stream, old.chain, old.level, old.last_seq)')
    USING streams, chains, levels, last_seqs, stay;
END
$$;
COMMENT ON FUNCTION timecrypt.retire_nodes IS 'tidies the nodes that were open before a batch extended their chains';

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

-- Deletes the records that the stored heads hold and the new ones do not, however many of them
-- are in the columnstore. A node that holds dead and live ones keeps its children, and loses its totals.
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
    FOR d IN EXECUTE format('SELECT stream, new.head, dead.* FROM unnest($1, $2) AS new(stream, head)
                             JOIN %I.heads AS old USING (stream), timecrypt._dead_records(old.head, new.head, $3) AS dead',
                            t.schema_name) USING streams, heads, t.window_seconds LOOP
        EXECUTE from_chunks USING d.stream, d.from_time, d.to_time, d.chain, d.first_seq, d.last_seq;
        CONTINUE WHEN d.tail;
        from_digests := coalesce(from_digests, timecrypt._marking_dirty(t, format(deletion, t.schema_name, 'digests')));
        EXECUTE from_digests USING d.stream, d.from_time, d.to_time, d.chain, d.first_seq, d.last_seq;
        EXECUTE format('DELETE FROM %1$I.nodes AS n WHERE %2$s AND NOT EXISTS (
                            SELECT FROM timecrypt.spans($5) AS live
                            WHERE live.chain = $2 AND live.first_seq <= n.last_seq AND n.first_seq <= live.last_seq);
                        UPDATE %1$I.nodes SET digests = NULL, extremes = NULL WHERE %2$s AND extremes IS NOT NULL',
                       t.schema_name, 'stream = $1 AND chain = $2 AND last_seq >= $3 AND first_seq <= $4')
        USING d.stream, d.chain, d.first_seq, d.last_seq, d.head;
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

CREATE FUNCTION timecrypt.read(table_id bytea, request bytea) RETURNS SETOF bytea
    AS 'MODULE_PATHNAME', 'read_wrapper' LANGUAGE c STABLE STRICT
    SET search_path = pg_catalog, pg_temp SET jit = off
    -- Its plans are kept, so they must suit a table of any size. Their bounds exclude partitions already.
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
    SET timescaledb.enable_chunk_append = off SET timescaledb.enable_constraint_aware_append = off;
COMMENT ON FUNCTION timecrypt.read IS 'heads, nodes, summed digests and chunks for one query, in one snapshot';
