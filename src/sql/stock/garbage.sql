-- Deleting records that no head names.
--
-- On one server they go with the batch that drops them. A shard knows nothing of the coordinator's snapshots,
-- so there they wait in the relation "garbage" until none of those can name them, and they are long dead.

CREATE TYPE timecrypt._dead AS (stream uuid, chain bigint, first_seq bigint, last_seq bigint, first_second bigint,
                                last_second bigint, tail boolean);

-- Conditions on constants are what shards and the columnstore can use. The latter takes only one at a time.
CREATE FUNCTION timecrypt._delete_records(t timecrypt.catalog, dead timecrypt._dead[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
DECLARE
    at_once integer := 32;
    part record;
BEGIN
    IF timecrypt._has_columnstore(t, 'chunks') OR timecrypt._has_columnstore(t, 'digests') THEN
        at_once := 1;
        PERFORM set_config('timescaledb.max_tuples_decompressed_per_dml_transaction', '0', true);
    END IF;
    FOR part IN SELECT string_agg(condition, ' OR ') AS of_chunks, string_agg(condition, ' OR ') FILTER (WHERE NOT tail) AS of_digests
                FROM unnest(dead) WITH ORDINALITY AS d,
                     format('stream = %L AND time BETWEEN to_timestamp(%s) AND to_timestamp(%s) AND chain = %L AND seq BETWEEN %s AND %s',
                            stream, first_second, last_second, chain, first_seq, last_seq) AS condition
                GROUP BY ordinality / at_once LOOP
        EXECUTE format('DELETE FROM %I.chunks WHERE %s', t.schema_name, part.of_chunks);
        IF part.of_digests IS NOT NULL THEN
            EXECUTE format('DELETE FROM %I.digests WHERE %s', t.schema_name, part.of_digests);
        END IF;
    END LOOP;
END
$$;

CREATE FUNCTION timecrypt._discard(t timecrypt.catalog, dead timecrypt._dead[]) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF timecrypt._is_sharded(t) THEN
        EXECUTE format('INSERT INTO %I.garbage SELECT * FROM unnest($1)', t.schema_name) USING dead;
    ELSE
        PERFORM timecrypt._delete_records(t, dead);
    END IF;
END
$$;

-- The age of the oldest transaction that another session of this database, or a replica, may not see as ended.
CREATE FUNCTION timecrypt._horizon() RETURNS integer
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT pg_stat_clear_snapshot();
    SELECT greatest((SELECT max(greatest(age(backend_xmin), age(backend_xid))) FROM pg_stat_activity
                     WHERE pid <> pg_backend_pid() AND coalesce(datname, current_database()) = current_database()),
                    (SELECT max(age(xmin)) FROM pg_replication_slots), -2147483648)
$$;

-- A batch commits on its shards first, so one that then fails leaves records there. Finding those takes a pass
-- over all records. Their positions are never sealed again.
CREATE FUNCTION timecrypt.find_garbage(table_id bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_partitionwise_aggregate = on
SET lock_timeout = '1s' AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    stored timecrypt._dead[];
BEGIN
    IF NOT timecrypt._may_collect(t) THEN
        RETURN;
    END IF;
    EXECUTE format('SELECT array_agg((stream, chain, a, b, extract(epoch FROM c), extract(epoch FROM d), false)::timecrypt._dead)
                    FROM (%2$s %1$I.chunks GROUP BY 1, 2 UNION %2$s %1$I.digests GROUP BY 1, 2) AS chains(stream, chain, a, b, c, d)',
                   t.schema_name, 'SELECT stream, chain, min(seq), max(seq), min(time), max(time) FROM')
    INTO stored;
    -- This waits for the batches that are between their two commits.
    EXECUTE format('LOCK TABLE %I.heads IN SHARE MODE', t.schema_name);
    EXECUTE format('INSERT INTO %1$I.garbage SELECT stream, chain, lower(seqs), upper(seqs) - 1, first_second, last_second, false
                    FROM unnest($1) AS s, unnest(int8multirange(int8range(first_seq, last_seq + 1)) - (
                        SELECT coalesce(range_agg(int8range(live.first_seq, live.last_seq + 1)), ''{}'')
                        FROM %1$I.heads AS h, timecrypt.spans(h.spans) AS live WHERE h.stream = s.stream AND live.chain = s.chain)) AS seqs',
                   t.schema_name)
    USING stored;
END
$$;
COMMENT ON FUNCTION timecrypt.find_garbage IS 'queues the records on shards that no head names';

CREATE FUNCTION timecrypt.collect_garbage(table_id bytea) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    at_once constant integer := 4096;
    t timecrypt.catalog := timecrypt._table(table_id);
    dead timecrypt._dead[];
BEGIN
    IF NOT timecrypt._may_collect(t) THEN
        RETURN false;
    END IF;
    -- The horizon is taken after the statement's snapshot, so that it covers every reader from before a row was queued.
    EXECUTE format('WITH taken AS (DELETE FROM %1$I.garbage WHERE ctid = ANY (ARRAY(SELECT ctid FROM %1$I.garbage
                                   WHERE since <= $1 AND age(xmin) > (SELECT timecrypt._horizon()) LIMIT $2)) RETURNING *)
                    SELECT array_agg((stream, chain, first_seq, last_seq, first_second, last_second, tail)::timecrypt._dead
                                     ORDER BY stream) FROM taken', t.schema_name)
    INTO dead USING timecrypt._long_dead(), at_once;
    PERFORM timecrypt._delete_records(t, dead);
    RETURN coalesce(cardinality(dead), 0) = at_once;
END
$$;
COMMENT ON FUNCTION timecrypt.collect_garbage IS 'deletes queued records that no snapshot can name, and says whether there may be more';

-- Keeps moves and other collectors out until the transaction ends.
CREATE FUNCTION timecrypt._may_collect(t timecrypt.catalog) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE invalid_transaction_state USING MESSAGE = 'garbage is collected only under READ COMMITTED';
    ELSIF NOT (timecrypt._is_sharded(t) AND pg_get_userbyid(timecrypt._owner(t)) = current_user
               AND timecrypt._owns_shards() AND pg_try_advisory_xact_lock(hashtext('timecrypt.collect_garbage'), hashtext(t.schema_name))) THEN
        RETURN false;
    END IF;
    EXECUTE format('LOCK TABLE %1$I.heads, %1$I.chunks IN ACCESS SHARE MODE', t.schema_name);
    RETURN timecrypt._leaving(t) IS NULL;
END
$$;
