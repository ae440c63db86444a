-- A continuous aggregate of an encrypted table is a view of two things in the schema _timecrypt_internal: an encrypted
-- table with its rows, and a view with its query. The first view's label names them.

CREATE SCHEMA _timecrypt_internal;
GRANT USAGE, CREATE ON SCHEMA _timecrypt_internal TO PUBLIC;

CREATE VIEW timecrypt._aggregates AS
SELECT l.objoid::regclass AS view, t.id::regclass AS rows, q.oid::regclass AS query, t.options
FROM timecrypt._tables t
LEFT JOIN pg_class q ON (q.relnamespace, q.relname, q.relowner) = (t.schema, t.name || '_query', t.owner)
LEFT JOIN pg_seclabel l ON l.provider = 'timecrypt' AND l.label = jsonb_build_object('aggregate', t.name)::text
WHERE t.schema = '_timecrypt_internal'::regnamespace AND t.options ? 'bucket';
GRANT SELECT ON timecrypt._aggregates TO PUBLIC;

CREATE FUNCTION timecrypt._rows_of(relation regclass) RETURNS regclass
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$ SELECT rows FROM timecrypt._aggregates WHERE view = relation $$;

-- For the rows of an aggregate, the table that its query reads. Unless it "is_direct", that is no other aggregate's.
CREATE FUNCTION timecrypt._source_of(relation regclass, is_direct boolean DEFAULT false) RETURNS regclass
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source regclass;
BEGIN
    SELECT t.id INTO source FROM timecrypt._aggregates a JOIN pg_rewrite r ON r.ev_class = a.query
    JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = ('pg_rewrite'::regclass, r.oid, 'pg_class'::regclass)
    JOIN timecrypt._tables t ON t.id = coalesce(timecrypt._rows_of(d.refobjid), d.refobjid) WHERE a.rows = relation;
    RETURN CASE WHEN is_direct OR source IS NULL THEN source ELSE coalesce(timecrypt._source_of(source), source) END;
END
$$;

-- Either way the view depends on the query, and so goes with the table that it is of.
CREATE FUNCTION timecrypt._view_definition(rows regclass, query regclass, is_live boolean) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT format(CASE WHEN is_live THEN 'TABLE %1$s UNION ALL SELECT * FROM %2$s WHERE %3$I > (SELECT coalesce(max(%3$I), %4$s) FROM %1$s)'
                       ELSE 'SELECT * FROM %1$s WHERE NULL::%2$s IS NULL' END, rows, query, timecrypt._time_column(rows),
                  CASE WHEN timecrypt._is_integer(timecrypt._time_type(rows)) THEN '-9223372036854775808' ELSE '''-infinity''' END)
$$;

-- Brings the whole buckets between two bounds up to date, and writes only those that have changed.
CREATE FUNCTION timecrypt._refresh(relation regclass, first numeric, last numeric) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET extra_float_digits = 1 AS $$
DECLARE
    bucket jsonb := timecrypt._option(relation, 'bucket');
    zone text := coalesce(bucket ->> 'zone', 'UTC');
BEGIN
    IF timecrypt._is_integer(timecrypt._time_type(relation)) THEN
        last := last - (bucket ->> 'width')::numeric;
    ELSE
        last := 1000000 * extract(epoch FROM (timecrypt._from_ticks(last) AT TIME ZONE zone - (bucket ->> 'width')::interval) AT TIME ZONE zone);
    END IF;
    IF first > last THEN
        RAISE invalid_parameter_value USING MESSAGE = 'refresh window too small', DETAIL = 'The refresh window must cover at least one bucket of data.';
    END IF;
    EXECUTE format('LOCK %s IN SHARE ROW EXCLUSIVE MODE', relation);
    EXECUTE format(
        'WITH fresh AS MATERIALIZED (SELECT * FROM %2$s WHERE %4$s),
              stale AS MATERIALIZED (SELECT * FROM %1$s WHERE %4$s),
              changed AS (SELECT bucket FROM (SELECT %3$I, ROW(fresh.*)::text, 1 FROM fresh UNION ALL SELECT %3$I, ROW(stale.*)::text, -1 FROM stale)
                          AS both_sides(bucket, whole, side) GROUP BY bucket, whole HAVING sum(side) <> 0),
              gone AS (DELETE FROM %1$s WHERE %4$s AND %3$I IN (TABLE changed) RETURNING 1)
         INSERT INTO %1$s SELECT * FROM fresh WHERE %3$I IN (TABLE changed) AND (SELECT count(*) FROM gone) >= 0',
        relation, (SELECT query FROM timecrypt._aggregates WHERE rows = relation), timecrypt._time_column(relation),
        timecrypt._compare(relation, '>=', first) || ' AND ' || timecrypt._compare(relation, '<=', last));
END
$$;

-- Follows ALTER MATERIALIZED VIEW, which had these parameters of TimescaleDB's.
CREATE FUNCTION timecrypt._alter_aggregate(relation regclass, names text[], settings text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    a timecrypt._aggregates := (SELECT a FROM timecrypt._aggregates a WHERE a.view = relation);
    owner regrole := (SELECT relowner FROM pg_class WHERE oid = relation);
BEGIN
    FOR at IN 1..cardinality(names) LOOP
        IF names[at] = 'materialized_only' THEN
            EXECUTE format('CREATE OR REPLACE VIEW %s (%s) AS %s', relation,
                           (SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = relation AND attnum > 0),
                           timecrypt._view_definition(a.rows, a.query, NOT settings[at]::boolean));
            PERFORM timecrypt._set_option(a.rows, 'bucket', (timecrypt._option(a.rows, 'bucket')::jsonb
                                                             || jsonb_build_object('is_live', NOT settings[at]::boolean))::text);
        ELSIF names[at] NOT IN ('create_group_indexes', 'finalized') THEN
            PERFORM timecrypt._set_parameters(a.rows, names[at:at], settings[at:at]);
        END IF;
    END LOOP;
    IF owner <> (SELECT relowner FROM pg_class WHERE oid = a.rows) THEN
        EXECUTE format('ALTER TABLE %1$s OWNER TO %3$s; ALTER VIEW %2$s OWNER TO %3$s', a.rows, a.query, owner);
    END IF;
END
$$;

-- "keys" are the places of the columns that the query groups by, and "time_at" that of its bucket.
CREATE FUNCTION timecrypt._create_aggregate(source oid, schema oid, view_name text, columns text[], definition text, keys smallint[],
                                            time_at smallint, width text, zone text, names text[], settings text[], has_data boolean,
                                            has_all_keys boolean)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
DECLARE
    table_of timecrypt._tables := (SELECT t FROM timecrypt._tables t WHERE t.id = coalesce(timecrypt._rows_of(source), source));
    view text := format('%s.%I', schema::regnamespace, view_name);
    stem text := '_aggregate_' || left(md5(gen_random_uuid()::text), 12);
    rows text := '_timecrypt_internal.' || stem;
    query regclass;
    bucket jsonb;
BEGIN
    EXECUTE format('CREATE VIEW %s_query %s AS %s', rows, (SELECT '(' || string_agg(quote_ident(name), ', ') || ')' FROM unnest(columns) AS name), definition);
    query := rows || '_query';
    EXECUTE format('SELECT jsonb_build_object(''width'', (%s)::text, ''zone'', %s)', width, coalesce(zone, 'NULL')) INTO bucket;
    EXECUTE format(
        'CREATE TABLE %s WITH (timecrypt.server = %L, timecrypt.table_name = %L, timecrypt.time = %L, timecrypt.tags = %L, timecrypt.window = ''1d'' %s)
         AS TABLE %s WITH NO DATA',
        rows, table_of.options ->> 'server', timecrypt._free_name(table_of.server, schema, view_name),
        (SELECT attname FROM pg_attribute WHERE (attrelid, attnum) = (query, time_at)),
        (SELECT coalesce(string_agg(attname, ','), '') FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
         WHERE attrelid = query AND attnum = ANY (keys) AND attnum <> time_at AND attname !~ ',|^ | $'
           AND (t.typcategory IN ('S', 'E', 'B') OR t.oid = ANY ('{int2,int4,int8,uuid}'::regtype[]))),
        ', timecrypt.unit = ' || quote_literal(table_of.options ->> 'unit'), query);
    PERFORM timecrypt._set_option(rows, 'bucket', bucket::text);
    -- Two gateways share no lock, and only a key keeps both from adding the same new bucket.
    IF has_all_keys THEN
        BEGIN
            EXECUTE format('ALTER TABLE %s ADD UNIQUE NULLS NOT DISTINCT (%s)', rows,
                           (SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute WHERE attrelid = query AND attnum = ANY (keys)));
        EXCEPTION WHEN feature_not_supported OR undefined_object THEN
        END;
    END IF;
    PERFORM timecrypt._set_chunk_interval(rows, (10 * timecrypt._chunk_ticks(table_of.id))::text) WHERE NOT table_of.options ? 'unit';
    EXECUTE format('CREATE VIEW %s AS %s', view, timecrypt._view_definition(rows, query, false));
    EXECUTE format('SECURITY LABEL FOR timecrypt ON VIEW %s IS %L', view, jsonb_build_object('aggregate', stem));
    PERFORM timecrypt._alter_aggregate(view, names, settings);
    PERFORM timecrypt._refresh(rows, NULL, NULL) WHERE has_data;
END
$$;

-- Drops what is left of the caller's aggregates whose views have gone. In a dump, the views come last.
CREATE FUNCTION timecrypt._sweep_aggregates(keeps_rows boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    a timecrypt._aggregates;
BEGIN
    LOOP
        SELECT x.* INTO a FROM timecrypt._aggregates x JOIN pg_class c ON c.oid = x.rows
        WHERE x.view IS NULL AND NOT x.options ? 'awaited' AND pg_has_role(c.relowner, 'USAGE') AND current_setting('check_function_bodies')::boolean;
        EXIT WHEN NOT FOUND;
        -- So that the sweep after each of these statements passes over it.
        PERFORM timecrypt._set_option(a.rows, 'bucket', NULL);
        EXECUTE concat('DROP VIEW ' || a.query || ' CASCADE; ', 'DROP ',
                       CASE WHEN keeps_rows OR (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = a.rows) <> current_user
                                 OR a.options ->> 'gateway' IS DISTINCT FROM timecrypt._gateway_id() THEN 'FOREIGN ' END, 'TABLE ', a.rows, ' CASCADE');
    END LOOP;
END
$$;
