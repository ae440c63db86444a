-- What the shared functions on tables leave to each kind of store. extension/tables.sql has the same names.

-- Nodes keep their sums, so there are no rollups.
CREATE FUNCTION timecrypt._levels(t timecrypt.catalog) RETURNS TABLE (relation text, width interval)
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT NULL::text, NULL::interval WHERE false
$$;

-- No table here has ever had format 1.
CREATE FUNCTION timecrypt.upgrade_table(table_id bytea) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT FROM timecrypt._own_table(table_id)
$$;

CREATE FUNCTION timecrypt._complete_table(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('ALTER TABLE %1$I.heads ADD spans bigint[] NOT NULL, ADD written xid8;
                    ALTER TABLE %1$I.nodes ADD first_window bigint NOT NULL, ADD last_window bigint NOT NULL, ADD runs bigint[] NOT NULL;
                    CREATE TABLE %1$I.garbage (stream uuid NOT NULL, chain bigint NOT NULL, first_seq bigint NOT NULL,
                        last_seq bigint NOT NULL, first_second bigint NOT NULL, last_second bigint NOT NULL, tail boolean NOT NULL,
                        since timestamptz NOT NULL DEFAULT now());
                    CREATE INDEX ON %1$I.garbage (since)',
                   t.schema_name);
    -- So that no table is made beside the first shard, which would not see it.
    PERFORM pg_advisory_xact_lock_shared(hashtext('timecrypt.add_shard'));
    IF EXISTS (SELECT FROM timecrypt.slots) THEN
        PERFORM timecrypt._leave_coordinator(t);
        PERFORM timecrypt._drop_local_records(t);
    END IF;
END
$$;

CREATE FUNCTION timecrypt._follow_columns(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF timecrypt._is_sharded(t) THEN
        PERFORM timecrypt._provide_shards(t.id);
        PERFORM timecrypt._show_shards(t);
    END IF;
END
$$;

CREATE FUNCTION timecrypt._delete_streams(t timecrypt.catalog, retired uuid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    dead timecrypt._dead[];
BEGIN
    EXECUTE format('WITH gone AS (DELETE FROM %1$I.heads WHERE stream = ANY ($1) RETURNING stream, spans),
                    nodes AS (DELETE FROM %1$I.nodes WHERE stream = ANY ($1))
                    SELECT array_agg((stream, chain, first_seq, last_seq, first_window * $2, last_window * $2, tail)::timecrypt._dead)
                    FROM gone, timecrypt.spans(spans)', t.schema_name)
    INTO dead USING retired, t.window_seconds;
    PERFORM timecrypt._discard(t, dead);
END
$$;

CREATE FUNCTION timecrypt._drop_records(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    FOR statement IN SELECT format('DROP %s %s', CASE relkind WHEN 'v' THEN 'VIEW' ELSE 'TABLE' END, oid::regclass) FROM pg_class
                     WHERE relnamespace = to_regnamespace(quote_ident(t.schema_name))
                       AND relname IN ('chunks', 'digests', 'leaving_chunks', 'leaving_digests', 'garbage') LOOP
        EXECUTE statement;
    END LOOP;
    IF timecrypt._is_sharded(t) THEN
        PERFORM timecrypt._abandon_shards(t.id);
    END IF;
END
$$;

-- What to put after FROM for the rows of one of a table's relations. Shards also have records that no head
-- names, and during a move some twice.
CREATE FUNCTION timecrypt._rows(t timecrypt.catalog, relation text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF relation NOT IN ('chunks', 'digests') OR NOT timecrypt._is_sharded(t) THEN
        RETURN format('%I.%I', t.schema_name, relation);
    END IF;
    RETURN format('(SELECT DISTINCT ON ("-".stream, "-".time, "-".seq, "-".chain) "-".*
                    FROM (SELECT %3$s FROM %1$I.%2$I UNION ALL SELECT %3$s FROM %1$I.leaving_%2$s) AS "-"
                    JOIN %1$I.heads AS h ON h.stream = "-".stream
                    WHERE EXISTS (SELECT FROM timecrypt.spans(h.spans) AS live
                                  WHERE live.chain = "-".chain AND "-".seq BETWEEN live.first_seq AND live.last_seq))',
                  t.schema_name, relation, timecrypt._column_list(t, relation));
END
$$;

CREATE FUNCTION timecrypt._rows_to_keep(t timecrypt.catalog, relation text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE relation WHEN 'heads' THEN format('(SELECT stream, version, head, spans FROM %I.heads)', t.schema_name)
                         ELSE timecrypt._rows(t, relation) END
$$;

CREATE FUNCTION timecrypt._complete_restore(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('ANALYZE %1$I.heads, %1$I.nodes', t.schema_name);
END
$$;
