-- Views for an administrator. A figure is NULL unless the role has the privileges of the table's owner.

-- The figures that `expression` gives about "t", or NULL. Any role can damage a table of its own,
-- and that must not hide the others.
CREATE FUNCTION timecrypt._measure(t timecrypt.catalog, expression text) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_has_role(timecrypt._owner(t), 'USAGE') THEN
        RETURN timecrypt._as_owner(t, expression);
    END IF;
    RETURN NULL;
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'cannot measure encrypted table "%"', t.name USING DETAIL = SQLERRM;
    RETURN NULL;
END
$$;

-- The bytes of a table, hypertable or continuous aggregate, with indexes.
CREATE FUNCTION timecrypt._size(relation text) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    bytes bigint;
BEGIN
    IF timecrypt._timescaledb() IS NULL THEN
        RETURN pg_total_relation_size(relation::regclass);
    END IF;
    EXECUTE format('SELECT coalesce(%s.hypertable_size($1), pg_total_relation_size($1))', timecrypt._timescaledb())
    INTO bytes USING relation::regclass;
    RETURN bytes;
END
$$;

CREATE FUNCTION timecrypt._usage(t timecrypt.catalog, OUT streams bigint, OUT records bigint,
                                 OUT tail_records bigint, OUT chunk_bytes bigint, OUT digest_bytes bigint,
                                 OUT rollup_bytes bigint, OUT log_bytes bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('SELECT count(DISTINCT stream), coalesce(sum(last_seq - first_seq + 1), 0),
                           coalesce(sum(last_seq - first_seq + 1) FILTER (WHERE tail), 0)
                    FROM %I.heads LEFT JOIN timecrypt.spans(%s) ON true', t.schema_name,
                   CASE WHEN timecrypt._is_stock() THEN 'spans' ELSE 'head' END)
    INTO streams, records, tail_records;
    IF to_regclass(format('%I.slabs', t.schema_name)) IS NOT NULL THEN
        -- A slab waits for compaction as a tail's record does. The first of a track may be absorbed.
        EXECUTE format('SELECT $1 + waiting, $2 + waiting
                        FROM (SELECT count(*) - count(DISTINCT track) FROM %I.slabs WHERE sheet = -1) AS slabs(waiting)', t.schema_name)
        INTO records, tail_records USING records, tail_records;
    END IF;
    chunk_bytes := timecrypt._size(format('%I.chunks', t.schema_name));
    digest_bytes := timecrypt._size(format('%I.digests', t.schema_name))
                    + coalesce(pg_total_relation_size(to_regclass(format('%I.nodes', t.schema_name))), 0);
    SELECT coalesce(sum(timecrypt._size(relation)), 0) INTO rollup_bytes FROM timecrypt._levels(t);
    SELECT sum(pg_total_relation_size(to_regclass(format('%I.%I', t.schema_name, relation)))) INTO log_bytes
    FROM unnest('{directory,tokens,heads,batches,pieces,dirty,tracks,slabs}'::text[]) AS relation;
END
$$;

CREATE VIEW timecrypt.tables AS
SELECT t.name, t.schema_name, pg_catalog.pg_get_userbyid(timecrypt._owner(t)) AS owner,
       timecrypt._seconds(t.window_seconds) AS window_length, u.*,
       u.chunk_bytes + u.digest_bytes + u.rollup_bytes + u.log_bytes AS total_bytes, t.id
FROM timecrypt.catalog t,
     pg_catalog.jsonb_to_record(timecrypt._measure(t, 'to_jsonb(timecrypt._usage(t))'))
         AS u(streams bigint, records bigint, tail_records bigint, chunk_bytes bigint, digest_bytes bigint,
              rollup_bytes bigint, log_bytes bigint);
COMMENT ON VIEW timecrypt.tables IS 'encrypted tables and their sizes';

CREATE VIEW timecrypt.fields AS
SELECT t.name AS table_name, t.schema_name, (c.subscript - 1)::integer AS column_id, c.column_name, c.has_digests
FROM timecrypt.catalog t,
     ROWS FROM (pg_catalog.unnest(t.columns), pg_catalog.unnest(t.summed))
         WITH ORDINALITY AS c(column_name, has_digests, subscript)
WHERE c.column_name IS NOT NULL;
COMMENT ON VIEW timecrypt.fields IS 'the columns that hold each table''s chunks and digests';

GRANT SELECT ON timecrypt.tables, timecrypt.fields TO PUBLIC;
