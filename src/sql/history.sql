-- A table's history: its directory entries and batches in one order, under a Merkle tree (RFC 6962).
--
-- Writers only queue their batches, so they never wait for each other here.

CREATE FUNCTION timecrypt.extend_history(table_id bytea) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    s name := (timecrypt._table(table_id)).schema_name;
    size bigint;
    added bigint;
    joined bigint;
    level integer := 0;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('timecrypt.extend_history'), hashtext(s));
    EXECUTE format('SELECT coalesce(max(position) + 1, 0) FROM %I.history', s) INTO size;
    -- Entries go first, so each batch follows the directory that it names.
    EXECUTE format($sql$
        WITH taken AS (DELETE FROM %1$I.queued RETURNING id, nonce),
        events AS (
            SELECT $1 + row_number() OVER (ORDER BY kind, number) - 1 AS position, entry, nonce, kind, body
            FROM (SELECT decode('00', 'hex') AS kind, position AS number, position AS entry, NULL::bytea AS nonce, entry AS body
                  FROM %1$I.directory WHERE position > (SELECT coalesce(max(entry), -1) FROM %1$I.history)
                  UNION ALL SELECT decode('01', 'hex'), id, NULL, nonce, batch FROM taken JOIN %1$I.batches USING (nonce)) AS new),
        listed AS (INSERT INTO %1$I.history SELECT position, entry, nonce FROM events)
        INSERT INTO %1$I.tree SELECT 0, position, sha256(decode('00', 'hex') || kind || body) FROM events$sql$, s)
    USING size;
    GET DIAGNOSTICS added = ROW_COUNT;
    joined := added;
    WHILE joined > 0 LOOP
        EXECUTE format($sql$
            INSERT INTO %1$I.tree SELECT $1 + 1, l.index / 2, sha256(decode('01', 'hex') || l.hash || r.hash)
            FROM %1$I.tree AS l JOIN %1$I.tree AS r ON r.level = $1 AND r.index = l.index + 1 AND r.index > $2
            WHERE l.level = $1 AND l.index >= $2 AND l.index %% 2 = 0$sql$, s)
        USING level, (size >> level) / 2 * 2;
        GET DIAGNOSTICS joined = ROW_COUNT;
        level := level + 1;
    END LOOP;
    RETURN size + added;
END
$$;
COMMENT ON FUNCTION timecrypt.extend_history IS 'gives new entries and batches their places in the history, and returns its size';

CREATE FUNCTION timecrypt.read_tree(table_id bytea, levels integer[], indices bigint[]) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT hash FROM unnest($1, $2) WITH ORDINALITY AS wanted(level, index, n)
                                 JOIN %I.tree USING (level, index) ORDER BY n', (timecrypt._table(table_id)).schema_name)
    USING levels, indices;
END
$$;
COMMENT ON FUNCTION timecrypt.read_tree IS 'the hashes of whole subtrees of the history, which make up proofs';

-- Kinds: 0 an entry, 1 a batch, and after each batch 2 its leaves, 3 each piece's leaves, 4 each head.
-- What has no place yet comes last, with NULL there.
CREATE FUNCTION timecrypt.read_history(table_id bytea, only_position bigint DEFAULT NULL)
RETURNS TABLE (place bigint, kind integer, body bytea)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    RETURN QUERY EXECUTE format($sql$
        WITH events AS (
            SELECT position, 0 AS stage, position AS number, entry, nonce FROM %1$I.history WHERE $1 IS NULL OR position = $1
            UNION ALL SELECT NULL, 1, position, position, NULL FROM %1$I.directory
                      WHERE $1 IS NULL AND position > (SELECT coalesce(max(entry), -1) FROM %1$I.history)
            UNION ALL SELECT NULL, 2, id, NULL, nonce FROM %1$I.queued WHERE $1 IS NULL)
        SELECT e.position, part.kind, part.body FROM events AS e, LATERAL (
            SELECT 0 AS kind, d.entry AS body FROM %1$I.directory AS d WHERE d.position = e.entry
            UNION ALL SELECT k.* FROM %1$I.batches AS b,
                LATERAL (VALUES (1, b.batch), (2, b.leaves) UNION ALL SELECT 4, unnest(b.heads)) AS k WHERE b.nonce = e.nonce
            UNION ALL SELECT 3, p.leaves FROM %1$I.pieces AS p WHERE p.nonce = e.nonce) AS part
        WHERE $1 IS NULL OR part.kind < 2 ORDER BY e.stage, e.number, part.kind$sql$, (timecrypt._table(table_id)).schema_name)
    USING only_position;
END
$$;
COMMENT ON FUNCTION timecrypt.read_history IS 'the whole history, or one event of it';

-- Everything that is kept of one stream, with cells by column id. Kinds: 0 a rollup's row, with its width in
-- seconds as its level; 1 a node, from the top down; 2 a record's two rows side by side.
CREATE FUNCTION timecrypt.read_stream(table_id bytea, stream uuid)
RETURNS TABLE (kind integer, seconds bigint, level bigint, chain bigint, seq bigint, parts bytea[], chunks bytea[],
               digests bytea[], extremes bytea[])
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    chunk_cells text;
    digest_cells text;
    l record;
BEGIN
    PERFORM timecrypt._check_snapshot(t);
    SELECT string_agg(CASE WHEN c.name IS NULL THEN 'NULL::bytea' ELSE format('c.%I', c.name) END, ', ' ORDER BY c.n),
           string_agg(CASE WHEN c.summed THEN format('d.%I::bytea', c.name) ELSE 'NULL::bytea' END, ', ' ORDER BY c.n)
    INTO chunk_cells, digest_cells FROM unnest(t.columns, t.summed) WITH ORDINALITY AS c(name, summed, n);
    FOR l IN SELECT * FROM timecrypt._levels(t) LOOP
        RETURN QUERY EXECUTE format('SELECT 0, extract(epoch FROM time)::bigint, extract(epoch FROM $2)::bigint, chain, 0::bigint,
                                            NULL::bytea[], NULL::bytea[], ARRAY[%s], NULL::bytea[] FROM %s AS d WHERE stream = $1',
                                    digest_cells, l.relation)
        USING stream, l.width;
    END LOOP;
    RETURN QUERY EXECUTE format('SELECT 1, 0::bigint, level::bigint, chain, last_seq, ARRAY[children, digests_proof, extremes_proof],
                                        NULL::bytea[], digests, extremes
                                 FROM %I.nodes WHERE stream = $1 ORDER BY level DESC', t.schema_name)
    USING stream;
    RETURN QUERY EXECUTE format('SELECT 2, extract(epoch FROM time)::bigint, 0::bigint, chain, seq,
                                        ARRAY[c.link, d.digests_proof, d.extremes_proof], ARRAY[%2$s], ARRAY[%3$s], d.extremes
                                 FROM (SELECT * FROM %1$s AS c WHERE stream = $1) AS c
                                 FULL JOIN (SELECT * FROM %4$s AS d WHERE stream = $1) AS d USING (time, chain, seq)
                                 ORDER BY time, seq', timecrypt._rows(t, 'chunks'), chunk_cells, digest_cells,
                                timecrypt._rows(t, 'digests'))
    USING stream;
END
$$;
COMMENT ON FUNCTION timecrypt.read_stream IS 'all rows of one stream, for an audit';
