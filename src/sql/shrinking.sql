-- Giving back the room of what is gone. A table's owner signs each step first.

CREATE FUNCTION timecrypt._restates(entry bytea) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN pg_catalog.substr(entry, 1, 1) OPERATOR(pg_catalog.=) pg_catalog.decode('02', 'hex');

-- A checkpoint of any size from "first" to "last" keeps its proof for good. It also keeps the history after
-- it, while the table has points from before "until", which counts seconds.
CREATE FUNCTION timecrypt._create_checkpoints(schema_name name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('CREATE TABLE %I.checkpoints (first bigint, last bigint PRIMARY KEY, until bigint NOT NULL)', schema_name);
END
$$;

CREATE FUNCTION timecrypt.note_checkpoint(table_id bytea, events bigint, until bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s name := (timecrypt._table(table_id)).schema_name;
BEGIN
    -- The upgrade of a table of format 1 notes all that it can have.
    IF to_regclass(format('%I.checkpoints', s)) IS NOT NULL THEN
        EXECUTE format('INSERT INTO %I.checkpoints VALUES ($1, $1, $2) ON CONFLICT DO NOTHING', s) USING events, until;
    END IF;
END
$$;
COMMENT ON FUNCTION timecrypt.note_checkpoint IS 'keeps what an audit against a checkpoint of this size needs';

CREATE FUNCTION timecrypt._has_image(table_id bytea) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    has_one boolean;
BEGIN
    EXECUTE format('SELECT EXISTS (SELECT FROM %I.images)', (timecrypt._table(table_id)).schema_name) INTO has_one;
    RETURN has_one;
END
$$;

CREATE FUNCTION timecrypt.begin_restating(table_id bytea, retired uuid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
BEGIN
    EXECUTE format('DELETE FROM %1$I.tokens; DELETE FROM %1$I.pages; DELETE FROM %1$I.images', t.schema_name);
    PERFORM timecrypt._delete_streams(t, retired);
END
$$;
COMMENT ON FUNCTION timecrypt.begin_restating IS 'deletes all tokens and images, and all that is kept of some streams';

-- A small history is left whole, since its audit shows more.
CREATE FUNCTION timecrypt.prunable(table_id bytea, oldest_point bigint) RETURNS bigint
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    s name := (timecrypt._table(table_id)).schema_name;
    events bigint;
    bytes numeric;
BEGIN
    EXECUTE format('SELECT max(h.position) FROM %1$I.history AS h JOIN %1$I.directory AS d ON d.position = h.entry
                    WHERE h.entry IS NOT NULL AND timecrypt._restates(d.entry)
                      AND h.position < (SELECT coalesce(min(first), 2 ^ 62)::bigint FROM %1$I.checkpoints WHERE until > $1)', s)
    INTO events USING oldest_point;
    -- An event has some 500 bytes in indexes and in the tree.
    EXECUTE format('SELECT sum(500 + coalesce(pg_column_size(d.entry), pg_column_size(b.heads)))
                    FROM (SELECT * FROM %1$I.history WHERE position < $1 ORDER BY position LIMIT 1024) AS h
                    LEFT JOIN %1$I.directory AS d ON d.position = h.entry LEFT JOIN %1$I.batches AS b USING (nonce)', s)
    INTO bytes USING events;
    RETURN CASE WHEN bytes >= 256 * 1024 THEN events END;
END
$$;
COMMENT ON FUNCTION timecrypt.prunable IS 'the place of the latest restatement that no checkpoint needs the history before';

CREATE FUNCTION timecrypt.prune_history(table_id bytea, entries bigint, events bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    -- The first row of the directory stays as its lock. A node of the tree is needed while its parent reaches
    -- beyond what is pruned, or has a checkpoint's end within it.
    EXECUTE format($sql$
        WITH gone AS (DELETE FROM %1$I.history WHERE position < $2 RETURNING nonce),
        batches AS (DELETE FROM %1$I.batches WHERE nonce IN (SELECT nonce FROM gone)),
        pieces AS (DELETE FROM %1$I.pieces WHERE nonce IN (SELECT nonce FROM gone)),
        entries AS (DELETE FROM %1$I.directory WHERE position > 0 AND position < $1),
        lock AS (UPDATE %1$I.directory SET entry = '' WHERE position = 0),
        ends AS (SELECT coalesce(range_agg(int8range(first, last + 1)), '{}') AS sizes FROM %1$I.checkpoints)
        DELETE FROM %1$I.tree USING ends WHERE (index / 2 + 1) << (level + 1) <= $2
            AND NOT sizes && int8range(((index / 2) << (level + 1)) + 1, (index / 2 + 1) << (level + 1))$sql$,
        (timecrypt._own_table(table_id)).schema_name)
    USING entries, events;
END
$$;
COMMENT ON FUNCTION timecrypt.prune_history IS 'deletes the entries and events before a restatement';

CREATE FUNCTION timecrypt.drop_empty_partitions(table_id bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning SET lock_timeout = '1s' AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
    p record;
    is_occupied boolean;
    has_dropped boolean := false;
BEGIN
    IF NOT timecrypt._has_hypertables(t) THEN
        RETURN;
    END IF;
    FOR p IN SELECT format('%I.%I', t.schema_name, hypertable_name) AS hypertable, range_start, range_end,
                    format('SELECT EXISTS (SELECT FROM %I.%I)', chunk_schema, chunk_name) AS test
             FROM timescaledb_information.chunks
             WHERE hypertable_schema = t.schema_name AND hypertable_name IN ('chunks', 'digests') AND range_end < now() LOOP
        EXECUTE p.test INTO is_occupied;
        CONTINUE WHEN is_occupied;
        -- Readers and writers come to the heads first, so this waits for them without a deadlock.
        EXECUTE format('LOCK TABLE %I.heads', t.schema_name);
        EXECUTE p.test INTO is_occupied;
        CONTINUE WHEN is_occupied;
        EXECUTE format('SELECT count(*) FROM %s.drop_chunks($1, older_than => $2, newer_than => $3)', timecrypt._timescaledb())
        USING p.hypertable::regclass, p.range_end, p.range_start;
        has_dropped := true;
    END LOOP;
    -- As after a move to the columnstore, this tells the reader of an older snapshot.
    IF has_dropped THEN
        EXECUTE format('TRUNCATE %1$I.placed; INSERT INTO %1$I.placed VALUES (now())', t.schema_name);
    END IF;
EXCEPTION WHEN lock_not_available THEN
    RETURN;
END
$$;
COMMENT ON FUNCTION timecrypt.drop_empty_partitions IS 'drops the partitions of the past that have no rows, unless the table is busy';
