-- Writing. A batch is one transaction: lock_streams, then put_leaves and put_rows any number of times, then append_batch.

CREATE FUNCTION timecrypt.put_leaves(table_id bytea, nonce bytea, number integer, leaves bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('INSERT INTO %I.pieces VALUES ($1, $2, $3)', (timecrypt._table(table_id)).schema_name) USING nonce, number, leaves;
END
$$;
COMMENT ON FUNCTION timecrypt.put_leaves IS 'stores what the log has of some records of a batch';

-- "numbers" and "cells" hold one column after another, each with a value for each of "streams".
--   numbers: chain, last position and last window; for nodes also level, first position and first window
--   cells:   the three parts; then "width" chunks or digests by column id; then, but for chunks, as many extremes
CREATE FUNCTION timecrypt.put_rows(table_id bytea, relation text, streams uuid[], numbers bigint[], cells bytea[],
                                   width integer, runs text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    n integer := cardinality(streams);
    sources text[] := '{"unnest($1) AS stream", "unnest($4) AS runs"}';
    own text[] := '{}';
    extremes text[] := '{}';
    targets text;
    selected text;
BEGIN
    FOR at IN 0..cardinality(numbers) / n - 1 LOOP
        sources := sources || format('unnest($2[%s:%s]) AS n%s', at * n + 1, at * n + n, at);
    END LOOP;
    FOR at IN 0..cardinality(cells) / n - 1 LOOP
        sources := sources || format('unnest($3[%s:%s]) AS c%s', at * n + 1, at * n + n, at);
    END LOOP;
    FOR id IN 0..width - 1 LOOP
        own := own || ('c' || 3 + id);
        extremes := extremes || ('c' || 3 + width + id);
    END LOOP;

    IF relation = 'nodes' THEN
        targets := 'last_seq, last_window, level, first_seq, first_window, runs, children, digests_proof, extremes_proof, digests, extremes';
        selected := format('n1, n2, n3, n4, n5, runs::bigint[], c0, coalesce(c1, ''''), coalesce(c2, ''''),
                            CASE WHEN c1 IS NOT NULL THEN ARRAY[%s]::bytea[] END, CASE WHEN c2 IS NOT NULL THEN ARRAY[%s]::bytea[] END',
                           array_to_string(own, ', '), array_to_string(extremes, ', '));
    ELSE
        targets := 'seq, time, ' || CASE relation WHEN 'chunks' THEN 'link' ELSE 'digests_proof, extremes_proof, extremes' END;
        selected := format('n1, to_timestamp(n2 * %s), ', t.window_seconds)
                    || CASE relation WHEN 'chunks' THEN 'c0' ELSE format('c1, c2, ARRAY[%s]', array_to_string(extremes, ', ')) END;
        FOR subscript IN 1..least(width, cardinality(t.columns)) LOOP
            CONTINUE WHEN t.columns[subscript] IS NULL OR NOT (t.summed[subscript] OR relation = 'chunks');
            targets := targets || ', ' || quote_ident(t.columns[subscript]);
            selected := selected || ', ' || own[subscript];
        END LOOP;
        PERFORM timecrypt._note_use_of_shards() WHERE timecrypt._is_sharded(t);
    END IF;
    EXECUTE format('INSERT INTO %I.%I (stream, chain, %s) SELECT stream, n0, %s FROM (SELECT %s) AS new',
                   t.schema_name, relation, targets, selected, array_to_string(sources, ', '))
    USING streams, numbers, cells, runs;
END
$$;
COMMENT ON FUNCTION timecrypt.put_rows IS 'stores some chunks, digests or nodes of a batch; they count once append_batch has run';

CREATE FUNCTION timecrypt.retire_nodes(table_id bytea, streams uuid[], chains bigint[], levels smallint[],
                                       last_seqs bigint[], stay boolean[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_hashjoin = off SET enable_mergejoin = off AS $$
BEGIN
    EXECUTE format('DELETE FROM %I.nodes AS n USING unnest($1, $2, $3, $4, $5) AS old(stream, chain, level, last_seq, stays)
                    WHERE NOT stays AND (n.stream, n.chain, n.level, n.last_seq) = (old.stream, old.chain, old.level, old.last_seq)',
                   (timecrypt._table(table_id)).schema_name)
    USING streams, chains, levels, last_seqs, stay;
END
$$;
COMMENT ON FUNCTION timecrypt.retire_nodes IS 'deletes the nodes that have a new version';

-- For each head, "places" has its version, and where its body starts and how long that is. For each range of records
-- that the heads drop, "dropped" has its head's subscript, its chain, its first and last position and window, and 1 for a tail.
CREATE FUNCTION timecrypt.append_batch(table_id bytea, nonce bytea, batch bytea, leaves bytea, streams uuid[], heads bytea[],
                                       outlines text[], places bigint[], dropped bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET work_mem = '32MB' AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    swapped bigint;
    dead timecrypt._dead[];
BEGIN
    EXECUTE format('WITH new AS (SELECT stream, $4[3 * n - 2] AS version, head, outline::bigint[] AS spans, pg_current_xact_id() AS written
                                 FROM (SELECT unnest($1), unnest($2), unnest($3), generate_series(1, cardinality($1)))
                                     AS new(stream, head, outline, n)),
                    updated AS (UPDATE %1$I.heads AS old SET version = new.version, head = new.head, spans = new.spans, written = new.written
                                FROM new WHERE old.stream = new.stream AND old.version = new.version - 1 RETURNING 1),
                    inserted AS (INSERT INTO %1$I.heads SELECT * FROM new WHERE version = 1 ON CONFLICT DO NOTHING RETURNING 1)
                    SELECT (SELECT count(*) FROM updated) + (SELECT count(*) FROM inserted)', t.schema_name)
    INTO swapped USING streams, heads, outlines, places;
    IF swapped IS DISTINCT FROM cardinality(heads) THEN
        RAISE serialization_failure USING MESSAGE = format('a stream of "%s" has changed', t.name),
            DETAIL = 'A head of the batch does not follow the stored one.';
    END IF;
    EXECUTE format('WITH queued AS (INSERT INTO %1$I.queued (nonce) VALUES ($1))
                    INSERT INTO %1$I.batches (nonce, batch, leaves, heads) VALUES ($1, $2, $3, $4)', t.schema_name)
    USING nonce, batch, leaves, ARRAY(SELECT substr(head, places[3 * n - 1]::integer, places[3 * n]::integer)
                                      FROM (SELECT unnest(heads), generate_series(1, cardinality(heads))) AS new(head, n));
    IF cardinality(dropped) = 0 THEN
        RETURN;
    END IF;

    dead := ARRAY(SELECT (streams[dropped[at - 6]], dropped[at - 5], dropped[at - 4], dropped[at - 3], dropped[at - 2] * t.window_seconds,
                          dropped[at - 1] * t.window_seconds, dropped[at] = 1)::timecrypt._dead
                  FROM generate_series(7, cardinality(dropped), 7) AS at);
    PERFORM timecrypt._discard(t, dead);
    PERFORM timecrypt._discard_nodes(t, dead);
END
$$;
COMMENT ON FUNCTION timecrypt.append_batch IS 'swaps in a batch''s heads, and discards the records that they drop; lock_streams comes first';

-- A node that holds dead and live records keeps its children, and loses its totals.
CREATE FUNCTION timecrypt._discard_nodes(t timecrypt.catalog, dead timecrypt._dead[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_hashjoin = off SET enable_mergejoin = off AS $$
BEGIN
    EXECUTE format('DELETE FROM %1$I.nodes AS n USING unnest($1) AS d WHERE %2$s AND NOT EXISTS (
                        SELECT FROM %1$I.heads AS h, timecrypt.spans(h.spans) AS live WHERE h.stream = n.stream
                        AND live.chain = n.chain AND live.first_seq <= n.last_seq AND n.first_seq <= live.last_seq OFFSET 0);
                    UPDATE %1$I.nodes AS n SET digests = NULL, extremes = NULL FROM unnest($1) AS d WHERE %2$s AND extremes IS NOT NULL',
                   t.schema_name,
                   'NOT d.tail AND n.stream = d.stream AND n.chain = d.chain AND n.last_seq >= d.first_seq AND n.first_seq <= d.last_seq')
    USING dead;
END
$$;
