-- Reading: the frames that the extension's timecrypt.read gives, found by outlines.
--
-- The rules for which parts are owed are those of Request::parts. A reply that departs from them does not verify.
--
-- A *run* is consecutive children of one level. Arrays of two dimensions hold what is in progress:
--   spans:  stream's subscript, index in the head, chain, first and last position, windows in a record, how it is read
--   runs:   span's subscript, level, first and last position, first and last window
--   pieces: stream's subscript, index in the head, chain, first and last position, first and last second, span's subscript

-- An item up to its cells. These have no SET clause, so that they are inlined.
CREATE FUNCTION timecrypt._item(kind integer, level integer, cells integer, stream bigint, span bigint, seq bigint, part bytea)
RETURNS bytea LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN int8send(((kind << 24 | (level << 16) | cells)::bigint << 32) + stream - 1) || int8send((span << 32) + length(part))
       || int8send(seq) || part;

CREATE FUNCTION timecrypt._cell(cell bytea) RETURNS bytea LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN coalesce(int4send(length(cell)) || cell, int4send(0));

-- The SQL for the cells of some columns of a record. One that is newer than the snapshot has none. Joining
-- them by halves spares copying each once for every cell after it.
CREATE FUNCTION timecrypt._cells_of(columns text[], ids integer[], of_extremes boolean) RETURNS text
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    half integer := cardinality(ids) / 2;
BEGIN
    IF half > 0 THEN
        RETURN format('(%s || %s)', timecrypt._cells_of(columns, ids[:half], of_extremes),
                      timecrypt._cells_of(columns, ids[half + 1:], of_extremes));
    ELSIF cardinality(ids) = 0 THEN
        RETURN $sql$''::bytea$sql$;
    END IF;
    RETURN format('timecrypt._cell(%s)', CASE WHEN of_extremes THEN format('"-".extremes[%s]', ids[1] + 1)
                                              ELSE coalesce('"-".' || quote_ident(columns[ids[1] + 1]), 'NULL') END);
END
$$;

-- The SQL that gives "items" for each record of the pieces $1, where $2 are the streams and $3 the positions to read
-- of each span, or NULL for all. On one server that is an index scan for each piece.
CREATE FUNCTION timecrypt._fetch_here(t timecrypt.catalog, relation text, items text, filter text, is_tail boolean) RETURNS text
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN format('SELECT found.* FROM generate_subscripts($1, 1) AS at, LATERAL (
                       SELECT %s FROM %I.%I AS "-" WHERE "-".stream = $2[$1[at.at][1]] AND "-".chain = $1[at.at][3]
                       AND "-".time BETWEEN to_timestamp($1[at.at][6]) AND to_timestamp($1[at.at][7])
                       AND "-".seq BETWEEN $1[at.at][4] AND $1[at.at][5] %s %s OFFSET 0) AS found',
                  CASE relation WHEN 'digests' THEN format($sql$string_agg(%s, '')$sql$, items) ELSE items END, t.schema_name,
                  relation, filter, CASE WHEN is_tail THEN 'ORDER BY "-".time DESC, "-".seq DESC' END);
END
$$;

-- On shards it is one scan of each, all at once, and of none that has none of the streams.
CREATE FUNCTION timecrypt._fetch_from_shards(t timecrypt.catalog, relation text, items text, filter text, is_tail boolean,
                                             pieces bigint[], streams uuid[]) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wanted text;
BEGIN
    SELECT string_agg(format('stream = ANY (%L) AND time >= to_timestamp(%s) AND time < to_timestamp(%s)', ids, lower(seconds),
                             upper(seconds)), ' OR ')
    INTO wanted FROM (
        SELECT seconds, array_agg(stream) AS ids FROM (
            SELECT streams[pieces[at][1]] AS stream, unnest(range_agg(int8range(pieces[at][6], pieces[at][7] + t.window_seconds))) AS seconds
            FROM generate_subscripts(pieces, 1) AS at GROUP BY 1) AS joined GROUP BY 1) AS alike;
    RETURN format('WITH "-" AS MATERIALIZED (SELECT * FROM (%s) AS "-" WHERE %s)
                   SELECT %s %s FROM "-" JOIN (SELECT at, generate_series($1[at][4] >> 6, $1[at][5] >> 6) AS block
                                               FROM generate_subscripts($1, 1) AS at) AS at
                       ON ("-".stream, "-".chain, "-".seq >> 6) = ($2[$1[at.at][1]], $1[at.at][3], at.block)
                   WHERE "-".time BETWEEN to_timestamp($1[at.at][6]) AND to_timestamp($1[at.at][7])
                     AND "-".seq BETWEEN $1[at.at][4] AND $1[at.at][5] %s ORDER BY at.at, "-".seq %s',
                  format('SELECT %3$s FROM %1$I.%2$I UNION ALL SELECT %3$s FROM %1$I.leaving_%2$s', t.schema_name, relation,
                         (SELECT string_agg(DISTINCT name[1], ', ')
                          FROM regexp_matches('"-".stream "-".chain "-".seq "-".time ' || items, '"-"[.]([a-z0-9_]+|(?:"[^"]*")+)', 'g') AS name)),
                  wanted, 'DISTINCT ON (at.at, "-".seq)', items, filter, CASE WHEN is_tail THEN 'DESC' END);
END
$$;

-- Gives the heads and parts of "streams", which are those of the request from the index "skipped" on. A statement calls
-- it for one group of streams after another, so that the reader can open each while the next is read. The first
-- call gives the directory too, and the setting timecrypt.budget has what is left for the next.
--
-- The plan's stretches are between "borders", each with a width of buckets, or 0 for points, and their origin.
-- "cuts" are the plan's start and the windows where it turns from points to sums or back, points first.
--
-- Its plans are kept for as long as it is called for one table, whose schema it puts on the path.
CREATE FUNCTION timecrypt.read(table_id bytea, known_entries bigint, streams uuid[], skipped integer, is_last boolean,
                               listed bigint[], borders bigint[], widths bigint[], origins bigint[], cuts bigint[],
                               digest_ids integer[], extreme_ids integer[], chunk_ids integer[], budget bigint,
                               since bigint, points_before bigint, grain integer, stamps bytea) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_nestloop = on SET enable_memoize = off
SET max_parallel_workers_per_gather = 0 AS $$
#variable_conflict use_column
DECLARE
    version constant bytea := decode('02', 'hex');
    nodes_at_once constant integer := 256;
    runs_at_once constant integer := 256;
    -- How a span is read, and the kinds of pieces.
    by_plan constant integer := 0;
    as_points constant integer := 1;
    as_tail constant integer := 2;
    plan_start constant bigint := borders[1];
    plan_end constant bigint := borders[cardinality(borders)];
    wants_totals constant boolean := cardinality(digest_ids) + cardinality(extreme_ids) > 0;
    wants_nothing constant boolean := NOT wants_totals AND cardinality(chunk_ids) = 0;
    t timecrypt.catalog;
    is_sharded boolean;
    is_whole boolean;
    frame bytea;
    size bigint;
    open_spans bigint[];
    positions int8multirange[];
    -- The runs of nodes that wait, the most nodes that one of those may have, and the runs of records.
    waiting bigint[];
    widest bigint := 1;
    ready bigint[];
    taken integer;
    more record;
    pieces bigint[];
    query text;
    filter text;
BEGIN
    IF skipped > 0 AND budget IS NOT NULL THEN
        budget := current_setting('timecrypt.budget')::bigint;
        IF budget < 0 THEN
            RETURN;
        END IF;
    END IF;
    SELECT c AS t, EXISTS (SELECT FROM timecrypt.sharded s WHERE s.id = c.id) AS is_sharded INTO more FROM timecrypt.catalog c
    WHERE c.id = table_id AND current_setting('timescaledb.restoring', true) IS DISTINCT FROM 'on';
    IF NOT FOUND THEN
        PERFORM timecrypt._table(table_id);
    END IF;
    t := more.t;
    is_sharded := more.is_sharded;
    -- PostgreSQL would pass over such a schema on the path.
    IF NOT has_schema_privilege(t.schema_name, 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied for schema %s', t.schema_name);
    END IF;
    query := set_config('search_path', format('pg_catalog, %I, pg_temp', t.schema_name), true);

    IF skipped = 0 THEN
        SELECT coalesce(max(position) + 1, 0) INTO size FROM directory;
        IF size > known_entries THEN
            -- Nobody needs what comes before the latest restatement.
            RETURN QUERY SELECT version || decode('00', 'hex') || timecrypt._cell(entry) FROM directory
                WHERE position >= coalesce((SELECT max(position) FROM directory
                                            WHERE position >= known_entries AND timecrypt._restates(entry)), known_entries)
                ORDER BY position;
        END IF;
        frame := version || decode('01', 'hex') || int8send(size);
        RETURN NEXT frame;
    END IF;

    WITH found AS MATERIALIZED (
        SELECT wanted.n, h.* FROM unnest(streams) WITH ORDINALITY AS wanted(id, n),
            LATERAL (SELECT head, spans, written FROM heads WHERE stream = wanted.id OFFSET 0) AS h
        WHERE stamps = '' OR substr(head, length(head) - 7) <> substr(stamps, 8 * (skipped + wanted.n::integer) - 7, 8)),
    read AS (
        SELECT row_number() OVER () AS s, n, at / 12 - 1 AS span, spans[at - 11:at] AS v FROM (
            SELECT n, spans, generate_series(12, cardinality(spans), 12) AS at FROM found WHERE plan_start < plan_end) AS outlined
        WHERE spans[at - 8] < plan_end AND spans[at - 7] >= plan_start AND (since = 0 OR spans[at - 5] <> 1 AND spans[at - 6] >= since))
    SELECT (SELECT string_agg(decode('02', 'hex') || int4send(skipped + n::integer - 1) || timecrypt._cell(head), '') FROM found),
           array_agg(ARRAY[n, span, v[1], v[2], v[3], greatest(v[7] - 1, 1),
                           CASE WHEN v[7] = 1 THEN as_tail WHEN v[7] = 0 AND v[6] < points_before THEN as_points ELSE by_plan END]),
           array_agg(ARRAY[s, v[8], v[9], v[10], v[11], v[12]]) FILTER (WHERE v[8] > 0),
           array_agg(CASE v[7] WHEN 1 THEN ARRAY[s, 0, v[2], v[3], v[4], v[5]] ELSE ARRAY[s, 0, v[9], v[10], v[11], v[12]] END)
               FILTER (WHERE v[8] = 0),
           plan_start >= plan_end OR EXISTS (SELECT FROM placed),
           CASE WHEN is_sharded AND plan_start < plan_end THEN timecrypt._check_shards_have(ARRAY(SELECT written FROM found)) END
    INTO frame, open_spans, waiting, ready, is_whole FROM read;
    IF NOT is_whole THEN
        PERFORM timecrypt._check_snapshot(t);
    ELSIF frame IS NOT NULL THEN
        frame := version || frame;
        RETURN NEXT frame;
    END IF;
    IF cardinality(listed) > 0 THEN
        SELECT array_agg(coalesce(chains.seqs * int8multirange(int8range(open_spans[s][4], open_spans[s][5] + 1)), '{}') ORDER BY s)
        INTO positions FROM generate_subscripts(open_spans, 1) AS s LEFT JOIN (
            SELECT listed[at - 2] AS chain, range_agg(int8range(listed[at - 1], listed[at], '[]')) AS seqs
            FROM generate_series(3, cardinality(listed), 3) AS at GROUP BY 1) AS chains ON chains.chain = open_spans[s][3];
    END IF;

    <<reply>>
    WHILE waiting IS NOT NULL OR ready IS NOT NULL LOOP
        IF waiting IS NOT NULL THEN
            -- The latest runs first, which bounds how many wait, here and in the reader.
            taken := greatest(array_length(waiting, 1) - greatest(nodes_at_once / widest, 1), 0);
            WITH found AS MATERIALIZED (
                SELECT s, level, CASE WHEN opens THEN length(children) END AS bytes, CASE WHEN opens THEN runs END AS runs,
                       CASE WHEN opens THEN timecrypt._item(3, level, 0, skipped + n, span, last_seq, children) ELSE '' END
                       || CASE WHEN sums AND cardinality(digest_ids) > 0 THEN
                               timecrypt._item(4, level, cardinality(digest_ids), skipped + n, span, last_seq, digests_proof)
                               || CASE cardinality(digest_ids) WHEN 1 THEN timecrypt._cell(digests[digest_ids[1] + 1])
                                  WHEN 2 THEN timecrypt._cell(digests[digest_ids[1] + 1]) || timecrypt._cell(digests[digest_ids[2] + 1])
                                  ELSE (SELECT string_agg(timecrypt._cell(digests[id + 1]), '') FROM unnest(digest_ids) AS id) END
                          ELSE '' END
                       || CASE WHEN sums AND cardinality(extreme_ids) > 0 THEN
                               timecrypt._item(5, level, cardinality(extreme_ids), skipped + n, span, last_seq, extremes_proof)
                               || (SELECT string_agg(timecrypt._cell(extremes[id + 1]), '') FROM unnest(extreme_ids) AS id)
                          ELSE '' END AS items
                FROM (SELECT waiting[at][1] AS s, waiting[at][2] AS run_level, waiting[at][3] AS a, waiting[at][4] AS b
                      FROM generate_series(taken + 1, array_length(waiting, 1)) AS at OFFSET 0) AS run,
                LATERAL (SELECT open_spans[s][1] AS n, open_spans[s][2] AS span, open_spans[s][3] AS span_chain,
                                open_spans[s][4] AS span_first, open_spans[s][5] AS span_last, open_spans[s][6] AS reach,
                                wants_totals AND open_spans[s][7] = by_plan AS has_cells, positions[s] AS seqs OFFSET 0) AS of_span,
                LATERAL (
                    SELECT *, CASE WHEN wants_nothing THEN NOT (is_listed AND first_window >= plan_start AND last_window < plan_end)
                                   WHEN has_totals AND is_listed AND grain = 0 THEN last_window + reach > least(
                                       borders[stretch + 1], first_window + widths[stretch]
                                       - ((first_window - origins[stretch]) % widths[stretch] + widths[stretch]) % widths[stretch])
                                   ELSE true END AS opens FROM (
                        SELECT *, has_cells AND is_live AND digests_proof <> '' AND coalesce(widths[stretch], 0) > 0 AS has_totals,
                               is_live AND (seqs IS NULL OR seqs @> int8range(first_seq, last_seq + 1)) AS is_listed FROM (
                            SELECT *, width_bucket(first_window, borders) AS stretch,
                                   first_seq >= span_first AND last_seq <= span_last AS is_live FROM nodes
                            WHERE stream = streams[n] AND chain = span_chain AND level = run_level::smallint
                              AND last_seq BETWEEN greatest(a, span_first) AND b AND first_seq <= span_last
                              AND last_window >= plan_start AND first_window < plan_end
                              AND (seqs IS NULL OR seqs && int8range(first_seq, last_seq + 1)) OFFSET 0) AS node) AS placed OFFSET 0) AS node,
                LATERAL (SELECT has_totals AND (grain = 2 OR NOT opens) AS sums) AS decided)
            SELECT (SELECT string_agg(items, '') FROM found) AS frame, (SELECT sum(bytes) FROM found) AS bytes,
                   array_agg(run) FILTER (WHERE run[2] > 0) AS nodes, max(count) FILTER (WHERE run[2] > 0) AS widest,
                   array_agg(run) FILTER (WHERE run[2] = 0) AS records
            INTO more FROM (
                SELECT s || runs[at - 5] || runs[at - 3:at] AS run, runs[at - 4] AS count
                FROM (SELECT ARRAY[s] AS s, level, runs, generate_series(6, cardinality(runs), 6) AS at FROM found WHERE runs IS NOT NULL) AS opened
                WHERE runs[at - 5] < level AND runs[at - 1] < plan_end AND runs[at] >= plan_start OFFSET 0) AS below;
            budget := budget - coalesce(more.bytes, 0);
            EXIT WHEN budget < 0;
            IF more.frame <> '' THEN
                frame := version || more.frame;
                RETURN NEXT frame;
            END IF;
            waiting := CASE WHEN taken > 0 THEN waiting[:taken] END || more.nodes;
            widest := greatest(CASE WHEN taken > 0 THEN widest END, more.widest, 1);
            ready := ready || more.records;
        END IF;
        CONTINUE WHEN ready IS NULL OR waiting IS NOT NULL AND array_length(ready, 1) < runs_at_once;

        FOR more IN
            SELECT kind, array_agg(ARRAY[open_spans[s][1], open_spans[s][2], open_spans[s][3], first_seq, last_seq,
                                         a * t.window_seconds, b * t.window_seconds, s]) AS pieces,
                   min(a) * t.window_seconds AS first_second, max(b) * t.window_seconds AS last_second
            FROM (SELECT s, first_seq, last_seq, CASE how WHEN by_plan THEN cut % 2 ELSE how END AS kind,
                         CASE how WHEN by_plan THEN greatest(a, cuts[cut]) ELSE a END AS a,
                         CASE how WHEN by_plan THEN least(b, cuts[cut + 1] - 1) ELSE b END AS b
                  FROM (SELECT *, generate_series(CASE how WHEN by_plan THEN width_bucket(a, cuts) ELSE 1 END,
                                                  CASE how WHEN by_plan THEN width_bucket(b, cuts) ELSE 1 END) AS cut
                        FROM (SELECT s, how, greatest(ready[at][3], open_spans[s][4]) AS first_seq,
                                     least(ready[at][4], open_spans[s][5]) AS last_seq, greatest(ready[at][5], plan_start) AS a,
                                     least(ready[at][6], CASE WHEN how <> as_tail THEN plan_end - 1 END) AS b
                              FROM (SELECT at, ready[at][1] AS s, open_spans[ready[at][1]][7] AS how
                                    FROM generate_subscripts(ready, 1) AS at) AS run
                              WHERE how = as_tail OR NOT wants_nothing OFFSET 0) AS clipped
                        WHERE first_seq <= last_seq AND a <= b
                          AND (positions IS NULL OR positions[s] && int8range(first_seq, last_seq + 1))) AS cut) AS piece
            WHERE a <= b GROUP BY kind
        LOOP
            pieces := more.pieces;
            query := format('timecrypt._item(%%s, 0, %%s, %s + $1[at.at][1], $1[at.at][2], "-".seq, "-".%%s) || %%s', skipped);
            filter := CASE WHEN positions IS NULL THEN 'true' ELSE '"-".seq <@ $3[$1[at.at][8]]' END;
            IF more.kind = by_plan THEN
                query := concat_ws(' || ', CASE WHEN cardinality(digest_ids) > 0 THEN
                    format(query, 4, cardinality(digest_ids), 'digests_proof', timecrypt._cells_of(t.columns, digest_ids, false)) END,
                    CASE WHEN cardinality(extreme_ids) > 0 THEN
                    format(query, 5, cardinality(extreme_ids), 'extremes_proof', timecrypt._cells_of(t.columns, extreme_ids, true)) END);
            ELSIF more.kind = as_points THEN
                query := format(query, 3, cardinality(chunk_ids), 'link', timecrypt._cells_of(t.columns, chunk_ids, false));
            ELSE
                -- The later records of a tail only lead to the earlier ones.
                query := format('CASE WHEN %s AND "-".time < to_timestamp(%s) THEN %s ELSE %s END', filter,
                                least(plan_end::numeric * t.window_seconds, more.last_second + 1),
                                format(query, 3, cardinality(chunk_ids), 'link', timecrypt._cells_of(t.columns, chunk_ids, false)),
                                format(query, 3, 0, 'link', $sql$''::bytea$sql$));
                filter := 'true';
            END IF;
            -- Constant bounds leave out a hypertable's other partitions.
            filter := format('AND %s AND "-".time BETWEEN to_timestamp(%s) AND to_timestamp(%s)', filter, more.first_second, more.last_second);
            query := CASE WHEN is_sharded
                THEN timecrypt._fetch_from_shards(t, CASE more.kind WHEN by_plan THEN 'digests' ELSE 'chunks' END, query, filter,
                                                  more.kind = as_tail, pieces, streams)
                ELSE timecrypt._fetch_here(t, CASE more.kind WHEN by_plan THEN 'digests' ELSE 'chunks' END, query, filter,
                                           more.kind = as_tail) END;
            FOR frame IN EXECUTE query USING pieces, streams, positions LOOP
                CONTINUE WHEN frame IS NULL;
                IF more.kind <> by_plan THEN
                    budget := budget - length(frame);
                    EXIT reply WHEN budget < 0;
                END IF;
                frame := version || frame;
                RETURN NEXT frame;
            END LOOP;
        END LOOP;
        ready := NULL;
    END LOOP;

    IF budget IS NOT NULL THEN
        query := set_config('timecrypt.budget', budget::text, true);
    END IF;
    IF budget < 0 THEN
        frame := version || decode('06', 'hex');
        RETURN NEXT frame;
    ELSIF is_last THEN
        frame := version || decode('07', 'hex') || int8send(0) || int8send(0);
        RETURN NEXT frame;
    END IF;
END
$$;
COMMENT ON FUNCTION timecrypt.read IS 'heads, nodes, digests and chunks for some streams of a query';
