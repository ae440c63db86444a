-- Views for an administrator. A figure is NULL where the role may not read the table.

CREATE FUNCTION timecrypt._may_read(t timecrypt.catalog) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                   WHERE n.nspname = t.schema_name AND c.relname = 'heads'
                     AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'))
$$;

-- The bytes of a table, hypertable or continuous aggregate, with indexes.
CREATE FUNCTION timecrypt._size(relation text) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    bytes bigint;
BEGIN
    EXECUTE format('SELECT coalesce(%s.hypertable_size($1), pg_total_relation_size($1))', timecrypt._timescaledb())
    INTO bytes USING relation::regclass;
    RETURN bytes;
END
$$;

-- Refuses to run a view that a table's owner has put in the place of a relation: whoever looks at
-- every table, a superuser above all, would run that owner's code.
CREATE FUNCTION timecrypt._plain_table(t timecrypt.catalog, relation text) RETURNS regclass
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    found_as regclass := format('%I.%I', t.schema_name, relation);
BEGIN
    EXECUTE format('LOCK TABLE %s IN ACCESS SHARE MODE', found_as);
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = found_as AND relkind = 'r' AND NOT relrowsecurity
                   AND NOT relhassubclass) THEN
        RAISE wrong_object_type USING MESSAGE = format('%s is not a plain table', found_as);
    END IF;
    RETURN found_as;
END
$$;

CREATE FUNCTION timecrypt._usage(t timecrypt.catalog, OUT streams bigint, OUT records bigint,
                                 OUT tail_records bigint, OUT chunk_bytes bigint, OUT digest_bytes bigint,
                                 OUT rollup_bytes bigint, OUT log_bytes bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT timecrypt._may_read(t) THEN
        RETURN;
    END IF;
    EXECUTE format('SELECT count(DISTINCT stream), coalesce(sum(last_seq - first_seq + 1), 0),
                           coalesce(sum(last_seq - first_seq + 1) FILTER (WHERE tail), 0)
                    FROM %s LEFT JOIN timecrypt.spans(head) ON true', timecrypt._plain_table(t, 'heads'))
    INTO streams, records, tail_records;
    chunk_bytes := timecrypt._size(format('%I.chunks', t.schema_name));
    digest_bytes := timecrypt._size(format('%I.digests', t.schema_name));
    SELECT sum(timecrypt._size(relation)) INTO rollup_bytes FROM timecrypt._levels(t);
    SELECT sum(pg_total_relation_size(format('%I.%I', t.schema_name, relation))) INTO log_bytes
    FROM unnest('{directory,heads,batches,pieces,dirty}'::text[]) AS relation;
END
$$;

CREATE VIEW timecrypt.tables AS
SELECT t.name, t.schema_name, pg_catalog.pg_get_userbyid(n.nspowner) AS owner,
       timecrypt._seconds(t.window_seconds) AS window_length, u.*,
       u.chunk_bytes + u.digest_bytes + u.rollup_bytes + u.log_bytes AS total_bytes, t.id
FROM timecrypt.catalog t LEFT JOIN pg_catalog.pg_namespace n ON n.nspname = t.schema_name, timecrypt._usage(t) u;
COMMENT ON VIEW timecrypt.tables IS 'encrypted tables and their sizes';

CREATE VIEW timecrypt.fields AS
SELECT t.name AS table_name, t.schema_name, (c.subscript - 1)::integer AS column_id, c.column_name, c.has_digests
FROM timecrypt.catalog t,
     ROWS FROM (pg_catalog.unnest(t.columns), pg_catalog.unnest(t.summed))
         WITH ORDINALITY AS c(column_name, has_digests, subscript)
WHERE c.column_name IS NOT NULL;
COMMENT ON VIEW timecrypt.fields IS 'the columns that hold each table''s chunks and digests';

CREATE FUNCTION timecrypt._rollup_status(t timecrypt.catalog)
RETURNS TABLE (level integer, relation text, width interval, bytes bigint, refreshed timestamptz, lag interval)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    by_hand timestamptz;
    by_policy timestamptz;
    below timestamptz := 'infinity';
BEGIN
    FOR level, relation, width IN SELECT l.level, l.relation, l.width FROM timecrypt._levels(t) l ORDER BY 1 LOOP
        IF timecrypt._may_read(t) THEN
            bytes := timecrypt._size(relation);
            EXECUTE format('SELECT max(started) FROM %s', timecrypt._plain_table(t, 'refreshed')) INTO by_hand;
            SELECT max(s.last_run_started_at) INTO by_policy
            FROM timescaledb_information.continuous_aggregates c
            JOIN timescaledb_information.job_stats s ON (s.hypertable_schema, s.hypertable_name) IN (
                (c.view_schema, c.view_name), (c.materialization_hypertable_schema, c.materialization_hypertable_name))
            WHERE c.view_schema = t.schema_name AND c.view_name = 'rollup_' || level AND s.last_run_status = 'Success';
            -- A level is no fresher than the one that it sums.
            below := least(below, greatest(by_hand, by_policy, '-infinity'));
            refreshed := nullif(below, '-infinity');
            EXECUTE format('SELECT coalesce(clock_timestamp() - min(received), ''0'') FROM %s WHERE received > $1',
                           timecrypt._plain_table(t, 'batches'))
            INTO lag USING below;
        END IF;
        RETURN NEXT;
    END LOOP;
END
$$;

CREATE VIEW timecrypt.rollups AS
SELECT t.name AS table_name,
       CASE WHEN timecrypt._is_continuous(t) THEN 'continuous aggregate' ELSE 'table' END AS kind, s.*
FROM timecrypt.catalog t, timecrypt._rollup_status(t) s;
COMMENT ON VIEW timecrypt.rollups IS 'each rollup, and the age of the oldest batch that came after its last refresh';

GRANT SELECT ON timecrypt.tables, timecrypt.fields, timecrypt.rollups TO PUBLIC;
