-- The views for an administrator that need the extension.

CREATE FUNCTION timecrypt._rollup_status(t timecrypt.catalog)
RETURNS TABLE (level integer, bytes bigint, refreshed timestamptz, lag interval)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    relation text;
    by_hand timestamptz;
    by_policy timestamptz;
    below timestamptz := 'infinity';
BEGIN
    EXECUTE format('SELECT max(started) FROM %I.refreshed', t.schema_name) INTO by_hand;
    FOR level, relation IN SELECT l.level, l.relation FROM timecrypt._levels(t) l ORDER BY 1 LOOP
        bytes := timecrypt._size(relation);
        SELECT max(s.last_run_started_at) INTO by_policy
        FROM timescaledb_information.continuous_aggregates c
        JOIN timescaledb_information.job_stats s ON (s.hypertable_schema, s.hypertable_name) IN (
            (c.view_schema, c.view_name), (c.materialization_hypertable_schema, c.materialization_hypertable_name))
        WHERE c.view_schema = t.schema_name AND c.view_name = 'rollup_' || level AND s.last_run_status = 'Success';
        -- A level is no fresher than the one that it sums.
        below := least(below, greatest(by_hand, by_policy, '-infinity'));
        refreshed := nullif(below, '-infinity');
        EXECUTE format('SELECT coalesce(clock_timestamp() - min(received), ''0'') FROM %I.batches WHERE received > $1',
                       t.schema_name)
        INTO lag USING below;
        RETURN NEXT;
    END LOOP;
END
$$;

CREATE VIEW timecrypt.rollups AS
SELECT t.name AS table_name, CASE WHEN timecrypt._is_continuous(t) THEN 'continuous aggregate' ELSE 'table' END AS kind,
       l.level, l.relation, l.width, s.bytes, s.refreshed, s.lag
FROM timecrypt.catalog t
CROSS JOIN timecrypt._measure(t, 'SELECT jsonb_agg(s) FROM timecrypt._rollup_status(t) s') AS measured
CROSS JOIN timecrypt._levels(t) l
LEFT JOIN pg_catalog.jsonb_to_recordset(measured) AS s(level integer, bytes bigint, refreshed timestamptz, lag interval)
    ON s.level = l.level;
COMMENT ON VIEW timecrypt.rollups IS 'each rollup, and the age of the oldest batch that came after its last refresh';

-- The three views below say what a table's directory says. The store checks no signature.

CREATE FUNCTION timecrypt._entries(t timecrypt.catalog) RETURNS bytea[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    entries bytea[];
BEGIN
    EXECUTE format('SELECT ARRAY(SELECT entry FROM %I.directory ORDER BY position)', t.schema_name) INTO entries;
    RETURN entries;
END
$$;

CREATE VIEW timecrypt.views AS
SELECT t.name AS table_name, v.name, v.streams,
       (SELECT pg_catalog.array_agg(t.columns[id + 1]) FROM pg_catalog.unnest(v.column_ids) AS id) AS fields,
       v.from_time, v.to_time, v.resolution, v.opens, v.dropped
FROM timecrypt.catalog t,
     pg_catalog.jsonb_to_recordset(timecrypt._measure(t, 'SELECT jsonb_agg(v) FROM timecrypt._list_views(timecrypt._entries(t)) v'))
         AS v(name text, streams bigint, column_ids integer[], from_time timestamptz, to_time timestamptz,
              resolution text, opens text[], dropped boolean);
COMMENT ON VIEW timecrypt.views IS 'the views of each table, without their filters on tags; not verified';

CREATE VIEW timecrypt.grants AS
SELECT t.name AS table_name, g.*
FROM timecrypt.catalog t,
     pg_catalog.jsonb_to_recordset(timecrypt._measure(t, 'SELECT jsonb_agg(g) FROM timecrypt._list_grants(timecrypt._entries(t)) g'))
         AS g(view_name text, reader text, group_name text, revoked boolean);
COMMENT ON VIEW timecrypt.grants IS 'who has or had each view; not verified';

CREATE VIEW timecrypt.writers AS
SELECT t.name AS table_name, w.writer, w.streams, w.expires, timecrypt._seconds(w.lifetime) AS lifetime, w.revoked
FROM timecrypt.catalog t,
     pg_catalog.jsonb_to_recordset(timecrypt._measure(t, 'SELECT jsonb_agg(w) FROM timecrypt._list_writers(timecrypt._entries(t)) w'))
         AS w(writer text, streams bigint, expires timestamptz, lifetime bigint, revoked boolean);
COMMENT ON VIEW timecrypt.writers IS 'the certificates of each table''s writers; not verified';

GRANT SELECT ON timecrypt.rollups, timecrypt.views, timecrypt.grants, timecrypt.writers TO PUBLIC;
