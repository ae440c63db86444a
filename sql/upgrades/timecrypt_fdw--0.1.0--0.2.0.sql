SET LOCAL search_path = pg_catalog, pg_temp;

CREATE TABLE timecrypt.encrypted_database (server name NOT NULL, is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only));
COMMENT ON TABLE timecrypt.encrypted_database IS 'the server for new tables with a time column, in every schema but "local"';
SELECT pg_catalog.pg_extension_config_dump('timecrypt.encrypted_database', '');

CREATE VIEW timecrypt._guarded_schemas AS
SELECT n.oid AS id, d.server FROM timecrypt.encrypted_database d, pg_catalog.pg_namespace n
WHERE n.nspname !~ '^(local$|information_schema$|pg_|_timescaledb_)';
GRANT SELECT ON timecrypt.encrypted_database, timecrypt._guarded_schemas TO PUBLIC;

CREATE FUNCTION timecrypt.encrypt_database(server name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_foreign_server v JOIN pg_foreign_data_wrapper w ON w.oid = v.srvfdw
                   WHERE v.srvname = encrypt_database.server AND w.fdwname = 'timecrypt_fdw') THEN
        RAISE undefined_object USING MESSAGE = format('timecrypt_fdw has no server "%s"', server);
    END IF;
    INSERT INTO timecrypt.encrypted_database VALUES (server) ON CONFLICT (is_only) DO UPDATE SET server = excluded.server;
END
$$;
COMMENT ON FUNCTION timecrypt.encrypt_database IS 'has every new table with a time column encrypted or refused, outside the schema "local"';

CREATE FUNCTION timecrypt._plaintext_series() RETURNS oid[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH RECURSIVE times(id) AS (
        SELECT unnest('{date,timestamp,timestamptz}'::regtype[])::oid
        UNION SELECT t.oid FROM pg_type t JOIN times ON t.typbasetype = times.id)
    SELECT ARRAY(SELECT c.oid FROM pg_class c JOIN timecrypt._guarded_schemas s ON s.id = c.relnamespace
                 WHERE c.relkind IN ('r', 'p', 'm')
                   AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND atttypid IN (TABLE times))
                   AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e')))
$$;

CREATE FUNCTION timecrypt._guard_series() RETURNS event_trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    plain regclass;
BEGIN
    IF NOT EXISTS (SELECT FROM timecrypt.encrypted_database) THEN
        RETURN;
    ELSIF TG_EVENT = 'ddl_command_start' THEN
        PERFORM set_config('timecrypt.plaintext_series', timecrypt._plaintext_series()::text, true);
        RETURN;
    END IF;
    SELECT id INTO plain FROM unnest(timecrypt._plaintext_series()) AS id
    WHERE id <> ALL (coalesce(nullif(current_setting('timecrypt.plaintext_series', true), ''), '{}')::oid[]);
    IF FOUND THEN
        RAISE feature_not_supported USING MESSAGE = format('%s would be a time series in plaintext', plain),
            HINT = 'Make an encrypted table with CREATE TABLE and fill it with INSERT, or use the schema "local".';
    END IF;
END
$$;

CREATE EVENT TRIGGER timecrypt_before_series ON ddl_command_start
    WHEN TAG IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE MATERIALIZED VIEW', 'CREATE SCHEMA',
                 'ALTER TABLE', 'ALTER MATERIALIZED VIEW', 'ALTER SCHEMA', 'ALTER TYPE')
    EXECUTE FUNCTION timecrypt._guard_series();

CREATE EVENT TRIGGER timecrypt_after_series ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE MATERIALIZED VIEW', 'CREATE SCHEMA',
                 'ALTER TABLE', 'ALTER MATERIALIZED VIEW', 'ALTER SCHEMA', 'ALTER TYPE')
    EXECUTE FUNCTION timecrypt._guard_series();
ALTER EVENT TRIGGER timecrypt_before_series ENABLE ALWAYS;
ALTER EVENT TRIGGER timecrypt_after_series ENABLE ALWAYS;

CREATE OR REPLACE FUNCTION timecrypt._namesake(relation oid, stored text) RETURNS text
LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT min(c.oid::regclass::text) FROM pg_class c JOIN pg_foreign_table t ON t.ftrelid = c.oid
    WHERE c.relnamespace IN (SELECT id FROM timecrypt._encrypted_schemas UNION SELECT id FROM timecrypt._guarded_schemas)
      AND c.oid <> relation AND ('table_name=' || stored) = ANY (t.ftoptions) AND (c.relowner, t.ftserver) = (
        SELECT relowner, ftserver FROM pg_class JOIN pg_foreign_table ON ftrelid = oid WHERE oid = relation)
$$;

CREATE FUNCTION timecrypt._for_timescaledb(relation regclass, function_name text) RETURNS regclass
    AS 'MODULE_PATHNAME', 'for_timescaledb_wrapper' LANGUAGE c STABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._constraints(relation oid) RETURNS TABLE (kind text, name text, condition text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT 'check', conname::text, pg_get_expr(conbin, conrelid) FROM pg_constraint
    WHERE conrelid = relation AND contype = 'c' AND convalidated
    UNION ALL SELECT 'not null', attname::text, format('%I IS NOT NULL', attname) FROM pg_attribute
    WHERE attrelid = relation AND attnum > 0 AND attnotnull
    UNION ALL SELECT 'partition', '', bound FROM pg_get_partition_constraintdef(relation) AS bound WHERE bound IS NOT NULL
$$;

-- An encrypted table with values of a type, at any depth.
CREATE FUNCTION timecrypt._table_with_type(type oid) RETURNS text
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH RECURSIVE holders(id) AS (
        SELECT type UNION SELECT holder FROM holders, LATERAL (
            SELECT oid FROM pg_type WHERE id IN (typelem, typbasetype)
            UNION ALL SELECT unnest(ARRAY[rngtypid, rngmultitypid]) FROM pg_range WHERE rngsubtype = id
            UNION ALL SELECT c.reltype FROM pg_depend d JOIN pg_class c ON c.oid = d.objid
                      WHERE (d.refclassid, d.refobjid, d.classid) = ('pg_type'::regclass, id, 'pg_class'::regclass)) AS found(holder))
    SELECT min(a.attrelid::regclass::text) FROM pg_attribute a JOIN pg_foreign_table t ON t.ftrelid = a.attrelid
    JOIN pg_foreign_server v ON v.oid = t.ftserver JOIN pg_foreign_data_wrapper w ON w.oid = v.srvfdw
    WHERE w.fdwname = 'timecrypt_fdw' AND a.atttypid IN (TABLE holders)
$$;

-- Whether a new column of a type would not be NULL in a plaintext table's rows, or might not be allowed to.
CREATE FUNCTION timecrypt._shuns_null(type oid) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('SELECT NULL::%s', type::regtype);
    RETURN (SELECT typdefault IS NOT NULL FROM pg_type WHERE oid = type);
EXCEPTION WHEN not_null_violation OR check_violation THEN
    RETURN true;
END
$$;

CREATE FUNCTION timecrypt._gateway_id() RETURNS text
    AS 'MODULE_PATHNAME', 'gateway_id_wrapper' LANGUAGE c STABLE;

CREATE FUNCTION timecrypt.adopt(relation regclass DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t record;
BEGIN
    FOR t IN SELECT c.oid::regclass AS name, EXISTS (SELECT FROM unnest(f.ftoptions) AS o WHERE o LIKE 'gateway=%') AS has_one
             FROM pg_class c JOIN pg_foreign_table f ON f.ftrelid = c.oid JOIN pg_foreign_server v ON v.oid = f.ftserver
             JOIN pg_foreign_data_wrapper w ON w.oid = v.srvfdw
             WHERE w.fdwname = 'timecrypt_fdw'
               AND coalesce(c.oid = relation, pg_has_role(c.relowner, 'USAGE') AND c.relpersistence <> 't') LOOP
        EXECUTE format('ALTER FOREIGN TABLE %s OPTIONS (%s gateway %L)', t.name, CASE WHEN t.has_one THEN 'SET' ELSE 'ADD' END,
                       timecrypt._gateway_id());
    END LOOP;
    IF NOT FOUND AND relation IS NOT NULL THEN
        RAISE undefined_table USING MESSAGE = format('%s is not an encrypted table', relation);
    END IF;
END
$$;
COMMENT ON FUNCTION timecrypt.adopt IS 'lets a restored gateway remove rows of one encrypted table, or of all that the caller owns';

-- A gateway that is updated in place is the one that declared its tables.
SELECT timecrypt.adopt();

CREATE OR REPLACE VIEW timecrypt.views AS
SELECT v.name, v.table_name, v.filter, v.streams, v.fields, v.from_time, v.to_time, v.resolution, v.stats, v.groups,
       s.name AS server, v.tags
FROM timecrypt._servers() s,
     pg_catalog.jsonb_to_recordset(timecrypt._list_views(s.name))
         AS v(name text, table_name text, filter text, streams bigint, fields text[], from_time timestamptz,
              to_time timestamptz, resolution text, stats text[], groups text[], tags text[]);

CREATE FUNCTION timecrypt.erase(table_name text, tags jsonb DEFAULT '{}', before timestamptz DEFAULT NULL,
                                server text DEFAULT NULL) RETURNS text
    AS 'MODULE_PATHNAME', 'erase_wrapper' LANGUAGE c;
COMMENT ON FUNCTION timecrypt.erase IS 'deletes streams or their old rows and destroys their keys, at once; returns a signed receipt';
