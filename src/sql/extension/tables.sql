-- What the shared functions on tables leave to each kind of store. stock/tables.sql has the same names.

CREATE FUNCTION timecrypt._is_stock() RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN false;

CREATE FUNCTION timecrypt._as_role(role oid, query text) RETURNS text
    AS 'MODULE_PATHNAME', 'as_role_wrapper' LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp;

CREATE FUNCTION timecrypt._complete_table(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A continuous aggregate refreshes by time alone.
    EXECUTE format('CREATE INDEX ON %I.digests (time)', t.schema_name);
    PERFORM timecrypt._create_rollups(t);
END
$$;

-- A continuous aggregate cannot get a column that its proof depends on. So new ones take over the old ones' rows,
-- which have the first "width" columns, and still hash to what their nodes say.
CREATE FUNCTION timecrypt._widen_continuous(t timecrypt.catalog, width integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    narrow timecrypt.catalog :=
        jsonb_populate_record(t, jsonb_build_object('columns', t.columns[:width], 'summed', t.summed[:width]));
    l record;
BEGIN
    FOR l IN SELECT * FROM timecrypt._levels(t) LOOP
        EXECUTE format('ALTER MATERIALIZED VIEW %s RENAME TO narrow_%s', l.relation, l.level);
    END LOOP;
    PERFORM timecrypt._create_rollups(t);
    FOR l IN SELECT level, materialization_hypertable_schema AS home, materialization_hypertable_name AS name
             FROM timecrypt._levels(t) JOIN timescaledb_information.continuous_aggregates
             ON view_schema = t.schema_name AND view_name = 'rollup_' || level ORDER BY level DESC LOOP
        EXECUTE format('INSERT INTO %1$I.%2$I (%3$s) SELECT %3$s FROM %4$I.narrow_%5$s', l.home, l.name,
                       'time, stream, chain, digests_proof, ' || timecrypt._columns(narrow, true, '%I'), t.schema_name, l.level);
        EXECUTE format('DROP MATERIALIZED VIEW %I.narrow_%s', t.schema_name, l.level);
    END LOOP;
END
$$;

-- "t" is the table without its new columns.
CREATE FUNCTION timecrypt._follow_columns(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    l record;
    c record;
BEGIN
    IF NOT timecrypt._is_continuous(t) THEN
        FOR c IN SELECT new.* FROM timecrypt._table(t.id) AS wider,
                     unnest(wider.columns, wider.summed) WITH ORDINALITY AS new(name, summed, subscript)
                 WHERE new.summed AND new.subscript > cardinality(t.columns) LOOP
            FOR l IN SELECT * FROM timecrypt._levels(t) LOOP
                EXECUTE format('ALTER TABLE %s ADD %I timecrypt.digest', l.relation, c.name);
            END LOOP;
        END LOOP;
    ELSIF true = ANY ((timecrypt._table(t.id)).summed[cardinality(t.columns) + 1:]) THEN
        PERFORM timecrypt._as_owner(t, format('timecrypt._widen_continuous(t, %s)', cardinality(t.columns)));
    END IF;
END
$$;

CREATE FUNCTION timecrypt._delete_streams(t timecrypt.catalog, retired uuid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off
SET timescaledb.max_tuples_decompressed_per_dml_transaction = 0 AS $$
DECLARE
    occupied uuid[];
BEGIN
    EXECUTE format('WITH gone AS (DELETE FROM %I.heads WHERE stream = ANY ($1) RETURNING stream, head)
                    SELECT array_agg(stream) FROM gone WHERE EXISTS (SELECT FROM timecrypt.spans(head))', t.schema_name)
    INTO occupied USING retired;
    IF occupied IS NOT NULL THEN
        EXECUTE format('DELETE FROM %1$I.chunks WHERE stream = ANY ($1); DELETE FROM %1$I.nodes WHERE stream = ANY ($1)',
                       t.schema_name) USING occupied;
        EXECUTE timecrypt._marking_dirty(t, format('DELETE FROM %I.digests WHERE stream = ANY ($1)', t.schema_name))
        USING occupied;
    END IF;
END
$$;

CREATE FUNCTION timecrypt._drop_records(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM timecrypt._drop_rollups(t);
    EXECUTE format('DROP TABLE IF EXISTS %I.chunks', t.schema_name);
    EXECUTE format('DROP TABLE IF EXISTS %I.digests', t.schema_name);
END
$$;

-- What to put after FROM for the rows of one of a table's relations.
CREATE FUNCTION timecrypt._rows(t timecrypt.catalog, relation text) RETURNS text
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%I.%I', t.schema_name, relation)
$$;

-- Likewise for a backup, which has all that a stock store needs: outlines, digests as bytea, and the sums of closed nodes.
CREATE FUNCTION timecrypt._rows_to_keep(t timecrypt.catalog, relation text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF relation = 'heads' THEN
        RETURN format('(SELECT *, timecrypt._outline_head(head) AS spans FROM %I.heads)', t.schema_name);
    ELSIF relation = 'digests' THEN
        RETURN (SELECT format('(SELECT %s FROM %I.digests)', string_agg(format(
                           CASE atttypid WHEN 'timecrypt.digest'::regtype THEN '%I::bytea' ELSE '%I' END, attname), ', '), t.schema_name)
                FROM pg_attribute WHERE attrelid = timecrypt._rows(t, relation)::regclass AND attnum > 0 AND NOT attisdropped);
    ELSIF relation = 'nodes' THEN
        RETURN format($sql$(
            SELECT stream, chain, first_seq, last_seq, level, digests_proof, extremes_proof, extremes, children, runs, first_window,
                   last_window, CASE WHEN digests IS NOT NULL OR extremes IS NULL THEN digests ELSE (
                       SELECT ARRAY[%2$s] FROM %1$I.digests AS d
                       WHERE d.stream = "-".stream AND d.chain = "-".chain AND d.seq BETWEEN "-".first_seq AND "-".last_seq
                         AND d.time BETWEEN to_timestamp("-".first_window * %3$s) AND to_timestamp("-".last_window * %3$s)) END AS digests
            FROM (SELECT n.*, runs, runs[5] AS first_window, runs[cardinality(runs)] AS last_window
                  FROM %1$I.nodes AS n, timecrypt._outline_node(children) AS runs) AS "-")$sql$,
            t.schema_name,
            (SELECT string_agg(CASE WHEN c.summed THEN format('timecrypt.sum(d.%I)::bytea', c.name) ELSE 'NULL' END, ', ' ORDER BY c.n)
             FROM unnest(t.columns, t.summed) WITH ORDINALITY AS c(name, summed, n)),
            t.window_seconds);
    END IF;
    RETURN timecrypt._rows(t, relation);
END
$$;

CREATE FUNCTION timecrypt._complete_restore(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT timecrypt._is_continuous(t) THEN
        PERFORM timecrypt._mark_all_dirty(t);
    END IF;
END
$$;
