-- What a TimescaleDB database has that pg_dump does not tell, as a JSON object. The variable "moved" has the
-- relations that are to move.
WITH hypertables AS (
    SELECT h.id, c.oid, h.schema_name, h.table_name,
           (SELECT v.oid FROM _timescaledb_catalog.continuous_agg a JOIN pg_namespace n ON n.nspname = a.user_view_schema
            JOIN pg_class v ON (v.relnamespace, v.relname) = (n.oid, a.user_view_name) WHERE a.mat_hypertable_id = h.id) AS view
    FROM _timescaledb_catalog.hypertable h JOIN pg_namespace n ON n.nspname = h.schema_name
    JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, h.table_name)
), dimensions AS (
    SELECT *, id = min(id) OVER (PARTITION BY hypertable_id) AS is_time, column_type = ANY ('{int2,int4,int8}'::regtype[]) AS is_integer
    FROM _timescaledb_catalog.dimension
), relations AS (
    SELECT c.oid::bigint, c.oid::regclass::text AS name, c.relkind, h.id, h.oid AS rows, h.schema_name, h.table_name,
           d.column_name, d.column_type, d.is_integer, d.interval_length, d.integer_now_func_schema, d.integer_now_func
    FROM pg_class c LEFT JOIN hypertables h ON c.oid = coalesce(h.view, h.oid) LEFT JOIN dimensions d ON d.hypertable_id = h.id AND d.is_time
    WHERE (c.relkind IN ('r', 'm', 'S') OR h.view IS NOT NULL)
      AND c.relnamespace::regnamespace::text !~ '^(pg_|information_schema$|_timescaledb_)'
)
SELECT coalesce(jsonb_object_agg(r.oid, jsonb_strip_nulls(jsonb_build_object(
    'name', name,
    'source', CASE WHEN rows IS NOT NULL THEN rows::regclass::text WHEN relkind = 'r' THEN 'ONLY ' || name END,
    'columns', (SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum) FROM pg_attribute
                WHERE attrelid = r.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''),

    -- An expression that numbers a row's slice, and one that turns the number into a condition.
    'slice', CASE WHEN is_integer THEN format('floor(%I / %s::numeric)', column_name, width)
                  WHEN rows IS NOT NULL THEN format('floor(extract(epoch FROM %I) / %s)', column_name, width) END,
    'condition', CASE WHEN rows IS NOT NULL THEN format(
        CASE WHEN is_integer THEN 'format(''%%I >= %%s AND %%1$I < %%3$s'', %L, slice * %s, (slice + 1) * %2$s)'
             ELSE 'format(''%%I >= %%L AND %%1$I < %%3$L'', %L, to_timestamp(slice * %s), to_timestamp((slice + 1) * %2$s))' END,
        column_name, width) END,

    'aggregate', (
        SELECT format('CREATE MATERIALIZED VIEW %s WITH (timescaledb.continuous, timescaledb.materialized_only = %L) AS %s WITH NO DATA;',
                      name, materialized_only::text, rtrim(view_definition, ';'))
        FROM timescaledb_information.continuous_aggregates
        WHERE (materialization_hypertable_schema, materialization_hypertable_name) = (r.schema_name, r.table_name)),
    'hypertable', CASE WHEN relkind = 'r' AND rows IS NOT NULL THEN concat(
        format('SELECT create_hypertable(%L, %L, chunk_time_interval => %s, create_default_indexes => false);', name, column_name, interval_length),
        (SELECT string_agg(format('SELECT add_dimension(%L, %L, %s);', name, d.column_name,
                                  coalesce(d.num_slices::text, 'chunk_time_interval => ' || d.interval_length)), '' ORDER BY d.id)
         FROM dimensions d WHERE d.hypertable_id = r.id AND NOT d.is_time),
        CASE WHEN integer_now_func IS NOT NULL THEN
            format('SELECT set_integer_now_func(%L, %L);', name, format('%I.%I', integer_now_func_schema, integer_now_func)) END,
        (SELECT format('ALTER TABLE %s SET (timescaledb.compress_segmentby = %L);', name,
                       string_agg(quote_ident(attname), ', ' ORDER BY segmentby_column_index))
         FROM timescaledb_information.compression_settings
         WHERE (hypertable_schema, hypertable_name) = (r.schema_name, r.table_name) AND segmentby_column_index IS NOT NULL HAVING count(*) > 0)) END,

    'finish', CASE relkind
        WHEN 'm' THEN format('REFRESH MATERIALIZED VIEW %s;', name)
        WHEN 'S' THEN (
            SELECT format('SELECT setval(%1$L, %2$s) WHERE coalesce(pg_sequence_last_value(%1$L) %3$s %2$s, true);', name, last,
                          CASE WHEN seqincrement > 0 THEN '<' ELSE '>' END)
            FROM pg_sequence, pg_sequence_last_value(CASE WHEN r.oid = ANY (:'moved'::oid[]) THEN r.oid END) AS last
            WHERE seqrelid = r.oid AND last IS NOT NULL)
        ELSE (
            SELECT string_agg(CASE proc_name
                WHEN 'policy_refresh_continuous_aggregate' THEN format(
                    'SELECT add_continuous_aggregate_policy(%L, %L::%s, %L::%3$s, %5$L, if_not_exists => true);',
                    name, config ->> 'start_offset', age, config ->> 'end_offset', schedule_interval)
                WHEN 'policy_retention' THEN format('SELECT add_retention_policy(%L, %L::%s, if_not_exists => true);', name, config ->> 'drop_after', age)
                END, '')
            FROM timescaledb_information.jobs
            WHERE scheduled AND coalesce(config -> 'hypertable_id', config -> 'mat_hypertable_id') = to_jsonb(r.id) AND NOT config ? 'drop_created_before')
        END))), '{}')
    || jsonb_build_object(
        'database', (SELECT format('source_%s_%s', to_hex(system_identifier), oid) FROM pg_database, pg_control_system() WHERE datname = current_database()),
        -- Privileges do not move, and without this a function would be everyone's.
        'private', (SELECT jsonb_object_agg(oid, format('REVOKE ALL ON ROUTINE %s FROM PUBLIC;', oid::regprocedure)) FROM pg_proc
                    WHERE NOT has_function_privilege('public', oid, 'EXECUTE')),
        'left', ARRAY(
            SELECT 'the job ' || application_name FROM timescaledb_information.jobs
            WHERE job_id >= 1000 AND (proc_name NOT LIKE 'policy\_%' OR config ? 'drop_created_before')
            UNION ALL SELECT 'the large objects' WHERE EXISTS (SELECT FROM pg_largeobject_metadata)))
FROM relations r, LATERAL (
    SELECT CASE WHEN is_integer THEN interval_length WHEN column_type = 'date'::regtype THEN 86400 * ceil(interval_length / 864e8)
                ELSE ceil(interval_length / 1e6) END,
           CASE WHEN is_integer THEN 'bigint' ELSE 'interval' END) AS of_time(width, age);
