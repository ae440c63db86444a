-- The rows that the views of timescaledb_information have for encrypted tables.

CREATE VIEW timecrypt._hypertables AS
SELECT t.id::regclass AS id, t.options, pg_get_userbyid(t.owner) AS owner, a.view, t.options ->> 'time' AS time_column,
       string_to_array(t.options ->> 'dimensions', ',') AS dimensions, coalesce(t.options ->> 'compress' = 'true', false) AS is_compressed,
       jsonb_build_object('hypertable_schema', n.nspname, 'hypertable_name', t.name) AS names
FROM timecrypt._tables t JOIN pg_namespace n ON n.oid = t.schema LEFT JOIN timecrypt._aggregates a ON a.rows = t.id
WHERE t.options ?| '{chunk_interval,bucket}';
GRANT SELECT ON timecrypt._hypertables TO PUBLIC;

-- None of a table that the caller cannot read.
CREATE FUNCTION timecrypt._known_chunks(relation regclass) RETURNS TABLE (name text, from_ticks numeric, to_ticks numeric)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT c.name, c.from_ticks, c.to_ticks FROM timecrypt._chunks(relation, NULL, NULL) c;
EXCEPTION WHEN insufficient_privilege OR undefined_object THEN
END
$$;

-- An array of objects, whose keys are the columns of the view "listing".
CREATE FUNCTION timecrypt._information(listing text) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    h timecrypt._hypertables;
    type regtype;
    is_integer boolean;
    face jsonb;
    own jsonb;
    listed jsonb := '[]';
BEGIN
    FOR h IN SELECT * FROM timecrypt._hypertables ORDER BY id LOOP
        type := timecrypt._time_type(h.id);
        is_integer := timecrypt._is_integer(type);
        face := (SELECT jsonb_build_object('hypertable_schema', nspname, 'hypertable_name', relname)
                 FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = h.view);
        CASE listing
        WHEN 'hypertables' THEN
            SELECT jsonb_agg(to_jsonb(r)) INTO own FROM (
                SELECT h.owner, 1 + coalesce(cardinality(h.dimensions), 0) AS num_dimensions, h.is_compressed AS compression_enabled,
                       (SELECT count(*) FROM timecrypt._known_chunks(h.id)) AS num_chunks, h.time_column AS primary_dimension,
                       type AS primary_dimension_type WHERE face IS NULL) r;
        WHEN 'dimensions' THEN
            SELECT jsonb_agg(to_jsonb(r)) INTO own FROM (
                SELECT at AS dimension_number, name AS column_name, timecrypt._type_of(h.id, name) AS column_type,
                       CASE at WHEN 1 THEN 'Time' ELSE 'Space' END AS dimension_type,
                       CASE WHEN at = 1 AND NOT is_integer THEN justify_hours((h.options ->> 'chunk_interval')::interval) END AS time_interval,
                       CASE WHEN at = 1 AND is_integer THEN h.options ->> 'chunk_interval' END AS integer_interval,
                       CASE at WHEN 1 THEN (parse_ident(h.options ->> 'integer_now'))[2] END AS integer_now_func
                FROM unnest(h.time_column || h.dimensions) WITH ORDINALITY AS d(name, at)) r;
        WHEN 'chunks' THEN
            SELECT jsonb_agg(to_jsonb(r)) INTO own FROM (
                SELECT '_timecrypt_internal' AS chunk_schema, c.name AS chunk_name, h.time_column AS primary_dimension,
                       type AS primary_dimension_type, h.is_compressed,
                       CASE WHEN NOT is_integer THEN timecrypt._from_ticks(c.from_ticks) END AS range_start,
                       CASE WHEN NOT is_integer THEN timecrypt._from_ticks(c.to_ticks) END AS range_end,
                       CASE WHEN is_integer THEN greatest(c.from_ticks, -9223372036854775808) END AS range_start_integer,
                       CASE WHEN is_integer THEN least(c.to_ticks, 9223372036854775807) END AS range_end_integer
                FROM timecrypt._known_chunks(h.id) c) r;
        WHEN 'continuous_aggregates' THEN
            SELECT jsonb_agg(to_jsonb(r)) INTO own FROM (
                SELECT nspname AS hypertable_schema, relname AS hypertable_name, face ->> 'hypertable_schema' AS view_schema,
                       face ->> 'hypertable_name' AS view_name, h.owner AS view_owner, h.is_compressed AS compression_enabled,
                       (h.options ->> 'bucket')::jsonb -> 'is_live' IS DISTINCT FROM 'true' AS materialized_only,
                       h.names ->> 'hypertable_schema' AS materialization_hypertable_schema, true AS finalized,
                       h.names ->> 'hypertable_name' AS materialization_hypertable_name, pg_get_viewdef(a.query) AS view_definition
                FROM timecrypt._aggregates a, pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                WHERE a.rows = h.id AND c.oid = (SELECT timecrypt._source_of(h.id, is_direct => true))) r;
        WHEN 'jobs' THEN
            SELECT jsonb_agg(to_jsonb(r) || coalesce(face, '{}')) INTO own FROM (
                SELECT timecrypt._id(h.id, policy) AS job_id, format('%s Policy [%s]', title, timecrypt._id(h.id, policy)) AS application_name,
                       '_timescaledb_functions' AS proc_schema, proc_name, quote_ident(h.owner) AS owner, true AS scheduled, false AS fixed_schedule,
                       config - '{schedule_interval,next_start}'::text[] AS config, config ->> 'next_start' AS next_start,
                       coalesce(config ->> 'schedule_interval', current_setting('timecrypt.maintenance_interval')) AS schedule_interval
                FROM (VALUES ('drop_after', 'Retention', 'policy_retention'), ('compress_after', 'Columnstore', 'policy_compression'),
                             ('refresh', 'Refresh Continuous Aggregate', 'policy_refresh_continuous_aggregate')) AS p(policy, title, proc_name),
                     LATERAL (SELECT CASE policy WHEN 'refresh' THEN (h.options ->> policy)::jsonb
                                                 ELSE jsonb_build_object(policy, h.options -> policy) END) AS c(config)
                WHERE h.options ? policy) r;
        WHEN 'compression_settings' THEN
            SELECT jsonb_agg(to_jsonb(r)) INTO own FROM (
                SELECT name, at, NULL, NULL, NULL FROM string_to_table(h.options ->> 'segmentby', ',') WITH ORDINALITY AS s(name, at)
                UNION ALL SELECT h.time_column, NULL, 1, false, true
            ) AS r(attname, segmentby_column_index, orderby_column_index, orderby_asc, orderby_nullsfirst) WHERE h.is_compressed;
        ELSE
            own := jsonb_build_array(jsonb_build_object('hypertable', h.id, 'segmentby', h.options -> 'segmentby', 'orderby', h.options -> 'orderby'));
        END CASE;
        listed := listed || coalesce((SELECT jsonb_agg(h.names || value) FROM jsonb_array_elements(own)), '[]');
    END LOOP;
    RETURN listed;
END
$$;
