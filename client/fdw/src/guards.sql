-- The encrypted tables, what keeps a time series from staying in plaintext unasked, and what keeps a copy of the
-- gateway from removing rows.

CREATE FUNCTION timecrypt._access_method(internal) RETURNS table_am_handler
    AS 'MODULE_PATHNAME', 'access_method_wrapper' LANGUAGE c;
CREATE ACCESS METHOD timecrypt TYPE TABLE HANDLER timecrypt._access_method;
COMMENT ON ACCESS METHOD timecrypt IS 'keeps a table''s rows encrypted in a pg_timecrypt store';

CREATE VIEW timecrypt._tables AS
SELECT c.oid AS id, c.relnamespace AS schema, c.relname AS name, c.relowner AS owner, v.oid AS server, l.label::jsonb AS options
FROM pg_seclabel l JOIN pg_class c ON c.oid = l.objoid JOIN pg_foreign_server v ON v.srvname = l.label::jsonb ->> 'server'
WHERE l.provider = 'timecrypt' AND l.classoid = 'pg_class'::regclass AND c.relpersistence <> 't';
GRANT SELECT ON timecrypt._tables TO PUBLIC;

CREATE TABLE timecrypt.encrypted_database (server name NOT NULL, is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only));
COMMENT ON TABLE timecrypt.encrypted_database IS 'the server for new tables with a time column, in every schema but "local"';
SELECT pg_catalog.pg_extension_config_dump('timecrypt.encrypted_database', '');
CREATE VIEW timecrypt._guarded_schemas AS
SELECT n.oid AS id, d.server FROM timecrypt.encrypted_database d, pg_catalog.pg_namespace n
WHERE n.nspname !~ '^(local$|information_schema$|pg_|_timescaledb_)';
GRANT SELECT ON timecrypt.encrypted_database, timecrypt._guarded_schemas TO PUBLIC;

-- The server on which the time series of a schema are encrypted.
CREATE FUNCTION timecrypt._server_of(schema oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce((SELECT server FROM timecrypt._encrypted_schemas WHERE id = schema),
                    (SELECT server FROM timecrypt._guarded_schemas WHERE id = schema))
$$;

CREATE FUNCTION timecrypt._check_server(server name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_foreign_server v JOIN pg_foreign_data_wrapper w ON w.oid = v.srvfdw
                   WHERE v.srvname = server AND w.fdwname = 'timecrypt_fdw') THEN
        RAISE undefined_object USING MESSAGE = format('timecrypt_fdw has no server "%s"', server);
    END IF;
END
$$;

-- The plaintext time series in schemas where a new one would be encrypted, but for those of extensions.
CREATE FUNCTION timecrypt._plaintext_series() RETURNS oid[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH RECURSIVE times(id) AS (
        SELECT unnest('{date,timestamp,timestamptz}'::regtype[])::oid
        UNION SELECT t.oid FROM pg_type t JOIN times ON t.typbasetype = times.id)
    SELECT ARRAY(
        SELECT c.oid FROM pg_class c
        WHERE c.relnamespace IN (SELECT id FROM timecrypt._encrypted_schemas UNION SELECT id FROM timecrypt._guarded_schemas)
          AND c.relkind IN ('r', 'm') AND c.oid NOT IN (SELECT id FROM timecrypt._tables)
          AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND atttypid IN (TABLE times) AND NOT EXISTS (
              SELECT FROM pg_index WHERE indrelid = c.oid AND (indisunique OR indisexclusion) AND attnum <> ALL (indkey[:indnkeyatts - 1])))
          AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e')))
$$;

CREATE FUNCTION timecrypt._refuse_series(plain regclass) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE feature_not_supported USING MESSAGE = format('%s would be a time series in plaintext', plain),
        HINT = 'Make an encrypted table with CREATE TABLE and fill it with INSERT, or use the schema "local".';
END
$$;

CREATE FUNCTION timecrypt.encrypt_schema(schema regnamespace, server name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM timecrypt._check_server(server), timecrypt._lock_schemas();
    INSERT INTO timecrypt.encrypted_schemas VALUES ((SELECT nspname FROM pg_namespace WHERE oid = schema), server)
    ON CONFLICT ON CONSTRAINT encrypted_schemas_pkey DO UPDATE SET server = excluded.server;
    PERFORM timecrypt._refuse_series(oid) FROM pg_class WHERE relnamespace = schema AND oid IN (SELECT unnest(timecrypt._plaintext_series()));
END
$$;
COMMENT ON FUNCTION timecrypt.encrypt_schema IS 'has every time series in a schema encrypted on a server';

CREATE FUNCTION timecrypt.encrypt_database(server name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM timecrypt._check_server(server);
    INSERT INTO timecrypt.encrypted_database VALUES (server) ON CONFLICT (is_only) DO UPDATE SET server = excluded.server;
END
$$;
COMMENT ON FUNCTION timecrypt.encrypt_database IS 'has every new time series encrypted, outside the schema "local"';

-- Without the library's hooks, a new time series would stay in plaintext.
CREATE FUNCTION timecrypt._check_library() RETURNS void
    AS 'MODULE_PATHNAME', 'check_library_wrapper' LANGUAGE c;
CREATE FUNCTION timecrypt._need_library() RETURNS event_trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM timecrypt.encrypted_database) OR EXISTS (SELECT FROM timecrypt.encrypted_schemas) THEN
        PERFORM timecrypt._check_library();
    END IF;
END
$$;
CREATE EVENT TRIGGER timecrypt_need_library ON ddl_command_start
    WHEN TAG IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE MATERIALIZED VIEW', 'CREATE SCHEMA',
                 'ALTER TABLE', 'ALTER MATERIALIZED VIEW', 'DROP TABLE', 'DROP INDEX')
    EXECUTE FUNCTION timecrypt._need_library();
ALTER EVENT TRIGGER timecrypt_need_library ENABLE ALWAYS;

-- The hooks do not follow a schema's new name or a type's new attribute to its tables. Those that were there
-- before the database was encrypted stay, so such a statement fails only if it leaves one more.
CREATE FUNCTION timecrypt._guard_series() RETURNS event_trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_EVENT = 'ddl_command_start' THEN
        PERFORM set_config('timecrypt.plaintext_series', timecrypt._plaintext_series()::text, true);
    ELSE
        PERFORM timecrypt._refuse_series(id) FROM unnest(timecrypt._plaintext_series()) AS id
        WHERE id <> ALL (coalesce(nullif(current_setting('timecrypt.plaintext_series', true), ''), '{}')::oid[]);
    END IF;
END
$$;
CREATE EVENT TRIGGER timecrypt_before_series ON ddl_command_start WHEN TAG IN ('ALTER SCHEMA', 'ALTER TYPE')
    EXECUTE FUNCTION timecrypt._guard_series();
CREATE EVENT TRIGGER timecrypt_after_series ON ddl_command_end WHEN TAG IN ('ALTER SCHEMA', 'ALTER TYPE')
    EXECUTE FUNCTION timecrypt._guard_series();
ALTER EVENT TRIGGER timecrypt_before_series ENABLE ALWAYS;
ALTER EVENT TRIGGER timecrypt_after_series ENABLE ALWAYS;

-- Another table that shows the store's table "stored", and that has the owner of "relation" or else is the caller's.
CREATE FUNCTION timecrypt._namesake(relation oid, on_server oid, stored text) RETURNS text
LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT min(t.id::regclass::text) FROM timecrypt._tables t
    WHERE t.id <> relation AND t.server = on_server AND t.options ->> 'table_name' = stored AND timecrypt._server_of(t.schema) IS NOT NULL
      AND t.owner = coalesce((SELECT relowner FROM pg_class WHERE oid = relation), (SELECT oid FROM pg_roles WHERE rolname = current_user))
$$;

-- The name in the store for a new table. A store has no schemas, and a table that is renamed keeps its name there.
CREATE FUNCTION timecrypt._free_name(server oid, schema oid, name text) RETURNS text
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    free text := name;
    tries integer := 0;
BEGIN
    WHILE timecrypt._namesake(0, server, free) IS NOT NULL LOOP
        tries := tries + 1;
        free := concat((SELECT nspname FROM pg_namespace WHERE oid = schema), '_', name, '_' || nullif(tries, 1));
    END LOOP;
    RETURN free;
END
$$;

CREATE FUNCTION timecrypt._is_hypertable(relation oid) RETURNS boolean
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF to_regclass('_timescaledb_catalog.hypertable') IS NULL THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM _timescaledb_catalog.hypertable h JOIN pg_namespace n ON n.nspname = h.schema_name
                   JOIN pg_class c ON (c.relnamespace, c.relname) = (n.oid, h.table_name) WHERE c.oid = relation);
END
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
    SELECT min(attrelid::regclass::text) FROM pg_attribute JOIN timecrypt._tables t ON t.id = attrelid JOIN pg_class c ON c.oid = t.id
    WHERE atttypid IN (TABLE holders) OR c.reloftype = type
$$;

CREATE FUNCTION timecrypt._gateway_id() RETURNS text
    AS 'MODULE_PATHNAME', 'gateway_id_wrapper' LANGUAGE c STABLE;

CREATE FUNCTION timecrypt.adopt(relation regclass DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM timecrypt._set_option(t.id, 'gateway', timecrypt._gateway_id()) FROM timecrypt._tables t
    WHERE coalesce(t.id = relation, pg_has_role(t.owner, 'USAGE'));
    IF NOT FOUND AND relation IS NOT NULL THEN
        RAISE undefined_table USING MESSAGE = format('%s is not an encrypted table', relation);
    END IF;
END
$$;
COMMENT ON FUNCTION timecrypt.adopt IS 'lets a restored gateway remove rows of one encrypted table, or of all that the caller owns';
