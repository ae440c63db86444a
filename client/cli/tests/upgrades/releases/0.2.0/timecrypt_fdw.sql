-- For the whole script, so that no name in it can mean an object that another role made.
SET LOCAL search_path = pg_catalog, pg_temp;

-- Created here, and not through the control file, so that a schema which another role made first
-- is an error.
CREATE SCHEMA timecrypt;
GRANT USAGE ON SCHEMA timecrypt TO PUBLIC;

CREATE FUNCTION timecrypt._fdw_handler() RETURNS fdw_handler
    AS 'MODULE_PATHNAME', 'handler_wrapper' LANGUAGE c STRICT;
CREATE FUNCTION timecrypt._fdw_validator(text[], oid) RETURNS void
    AS 'MODULE_PATHNAME', 'validator_wrapper' LANGUAGE c STRICT;
CREATE FOREIGN DATA WRAPPER timecrypt_fdw HANDLER timecrypt._fdw_handler VALIDATOR timecrypt._fdw_validator;
COMMENT ON FOREIGN DATA WRAPPER timecrypt_fdw IS 'reads and writes the encrypted tables of a pg_timecrypt store';

CREATE FUNCTION timecrypt.maintain(relation regclass) RETURNS bigint
    AS 'MODULE_PATHNAME', 'maintain_wrapper' LANGUAGE c STRICT;
COMMENT ON FUNCTION timecrypt.maintain IS 'compacts all tails and does the worker''s round now; returns the rows compacted';

-- It holds names, since pg_upgrade refuses a regnamespace. The event triggers below keep them current.
CREATE TABLE timecrypt.encrypted_schemas (schema name PRIMARY KEY, server name NOT NULL);
COMMENT ON TABLE timecrypt.encrypted_schemas IS 'the schemas in which CREATE TABLE and DROP TABLE act on encrypted tables';
SELECT pg_catalog.pg_extension_config_dump('timecrypt.encrypted_schemas', '');
CREATE VIEW timecrypt._encrypted_schemas AS
SELECT n.oid AS id, s.server FROM timecrypt.encrypted_schemas s JOIN pg_catalog.pg_namespace n ON n.nspname = s.schema;
GRANT SELECT ON timecrypt.encrypted_schemas, timecrypt._encrypted_schemas TO PUBLIC;

-- Whoever changes a schema's name or its row must see every other such change, or the two would part.
CREATE FUNCTION timecrypt._lock_schemas() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        RAISE feature_not_supported USING MESSAGE = 'a schema cannot be altered or encrypted at this isolation level',
            HINT = 'Use a transaction that is READ COMMITTED.';
    END IF;
    LOCK timecrypt.encrypted_schemas IN SHARE ROW EXCLUSIVE MODE;
END
$$;

-- A name that no schema has is forgotten before ALTER SCHEMA, so after it that can only be the old name.
CREATE FUNCTION timecrypt._follow_schemas() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_EVENT = 'ddl_command_start' THEN
        PERFORM timecrypt._lock_schemas();
    END IF;
    IF TG_EVENT = 'ddl_command_end' THEN
        UPDATE timecrypt.encrypted_schemas SET schema = n.nspname
        FROM pg_event_trigger_ddl_commands() c JOIN pg_namespace n ON n.oid = c.objid
        WHERE NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = schema);
    ELSE
        DELETE FROM timecrypt.encrypted_schemas WHERE NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = schema);
    END IF;
END
$$;
CREATE EVENT TRIGGER timecrypt_forget_schemas ON sql_drop WHEN TAG IN ('DROP SCHEMA', 'DROP OWNED')
    EXECUTE FUNCTION timecrypt._follow_schemas();
CREATE EVENT TRIGGER timecrypt_before_rename ON ddl_command_start WHEN TAG IN ('ALTER SCHEMA')
    EXECUTE FUNCTION timecrypt._follow_schemas();
CREATE EVENT TRIGGER timecrypt_after_rename ON ddl_command_end WHEN TAG IN ('ALTER SCHEMA')
    EXECUTE FUNCTION timecrypt._follow_schemas();
ALTER EVENT TRIGGER timecrypt_forget_schemas ENABLE ALWAYS;
ALTER EVENT TRIGGER timecrypt_before_rename ENABLE ALWAYS;
ALTER EVENT TRIGGER timecrypt_after_rename ENABLE ALWAYS;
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
-- Views of encrypted tables. Each call acts as the identity of the caller's own user mapping.

-- The servers that the current role may use and has a mapping for.
CREATE FUNCTION timecrypt._servers() RETURNS TABLE (id oid, name text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT s.oid, s.srvname::text FROM pg_foreign_server s JOIN pg_foreign_data_wrapper w ON w.oid = s.srvfdw
    WHERE w.fdwname = 'timecrypt_fdw' AND has_server_privilege(s.oid, 'USAGE')
      AND EXISTS (SELECT FROM pg_user_mappings m WHERE m.srvid = s.oid AND (m.umuser = 0 OR m.usename = current_user))
$$;

-- The one of those with this name, or for NULL the only one.
CREATE FUNCTION timecrypt._server(wanted text) RETURNS oid
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    ids oid[] := ARRAY(SELECT id FROM timecrypt._servers() WHERE name = coalesce(wanted, name));
BEGIN
    IF cardinality(ids) = 0 THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied to manage views',
            DETAIL = format('The role "%s" needs USAGE on %s, and a user mapping for it.', current_user,
                            coalesce('the server "' || wanted || '"', 'a server of timecrypt_fdw'));
    ELSIF cardinality(ids) > 1 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'this role has user mappings for several stores',
            HINT = 'Name one with the argument server => ''...''.';
    END IF;
    RETURN ids[1];
END
$$;

CREATE FUNCTION timecrypt.create_view(policy jsonb, server text DEFAULT NULL) RETURNS void
    AS 'MODULE_PATHNAME', 'create_view_wrapper' LANGUAGE c;
COMMENT ON FUNCTION timecrypt.create_view IS 'creates a view of an encrypted table from its policy, at once';

CREATE FUNCTION timecrypt.grant_view(view_name text, public_key text DEFAULT NULL, group_name text DEFAULT NULL,
                                     store_role text DEFAULT NULL, confirm boolean DEFAULT false,
                                     server text DEFAULT NULL) RETURNS void
    AS 'MODULE_PATHNAME', 'grant_view_wrapper' LANGUAGE c;
COMMENT ON FUNCTION timecrypt.grant_view IS 'gives a view''s keys to a reader or a group, at once';

CREATE FUNCTION timecrypt.revoke_view(view_name text, public_key text DEFAULT NULL, group_name text DEFAULT NULL,
                                      server text DEFAULT NULL) RETURNS void
    AS 'MODULE_PATHNAME', 'revoke_view_wrapper' LANGUAGE c;
COMMENT ON FUNCTION timecrypt.revoke_view IS 'takes a view from a reader or a group, for what is written from now on';

CREATE FUNCTION timecrypt.drop_view(view_name text, server text DEFAULT NULL) RETURNS void
    AS 'MODULE_PATHNAME', 'drop_view_wrapper' LANGUAGE c;
COMMENT ON FUNCTION timecrypt.drop_view IS 'revokes a view from all its readers and frees its name, at once';

CREATE FUNCTION timecrypt.erase(table_name text, tags jsonb DEFAULT '{}', before timestamptz DEFAULT NULL,
                                server text DEFAULT NULL) RETURNS text
    AS 'MODULE_PATHNAME', 'erase_wrapper' LANGUAGE c;
COMMENT ON FUNCTION timecrypt.erase IS 'deletes streams or their old rows and destroys their keys, at once; returns a signed receipt';

CREATE FUNCTION timecrypt._list_views(server text) RETURNS jsonb
    AS 'MODULE_PATHNAME', 'views_wrapper' LANGUAGE c STRICT;

CREATE VIEW timecrypt.views AS
SELECT v.name, v.table_name, v.filter, v.streams, v.fields, v.from_time, v.to_time, v.resolution, v.stats, v.groups,
       s.name AS server, v.tags
FROM timecrypt._servers() s,
     pg_catalog.jsonb_to_recordset(timecrypt._list_views(s.name))
         AS v(name text, table_name text, filter text, streams bigint, fields text[], from_time timestamptz,
              to_time timestamptz, resolution text, stats text[], groups text[], tags text[]);
COMMENT ON VIEW timecrypt.views IS 'the views that the current role''s identity has made or holds, verified';

CREATE VIEW timecrypt.grants AS
SELECT v.name AS view_name, v.table_name, g.*, s.name AS server
FROM timecrypt._servers() s,
     pg_catalog.jsonb_to_recordset(timecrypt._list_views(s.name)) AS v(name text, table_name text, grants jsonb),
     pg_catalog.jsonb_to_recordset(v.grants) AS g(public_key text, group_name text, revoked boolean);
COMMENT ON VIEW timecrypt.grants IS 'who has or had each of those views';

GRANT SELECT ON timecrypt.views, timecrypt.grants TO PUBLIC;
-- Histograms, declared statistics and retention.

CREATE TYPE timecrypt.bin_counts AS (edges float8[], counts bigint[]);
COMMENT ON TYPE timecrypt.bin_counts IS 'a histogram: the counts below the first edge, and from each edge up to the next';
CREATE TYPE timecrypt.quantile AS (estimate float8, low float8, high float8);
COMMENT ON TYPE timecrypt.quantile IS 'an approximate quantile, and the bounds of the exact one';

CREATE FUNCTION timecrypt._histogram_step(internal, float8, float8[]) RETURNS internal
    AS 'MODULE_PATHNAME', 'histogram_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._histogram_final(internal) RETURNS timecrypt.bin_counts
    AS 'MODULE_PATHNAME', 'histogram_final_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE AGGREGATE timecrypt.histogram(value float8, edges float8[]) (
    sfunc = timecrypt._histogram_step, stype = internal, finalfunc = timecrypt._histogram_final, parallel = safe);
COMMENT ON AGGREGATE timecrypt.histogram(float8, float8[]) IS 'counts values in the bins between edges';

CREATE FUNCTION timecrypt.edges(bins text) RETURNS float8[]
    AS 'MODULE_PATHNAME', 'edges_of_bins_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.edges(text) IS 'the edges of bins such as "linear 40 200 16" or "log 1 1000 3"';
CREATE FUNCTION timecrypt.edges(relation regclass, field text) RETURNS float8[]
    AS 'MODULE_PATHNAME', 'edges_of_field_wrapper' LANGUAGE c STABLE STRICT;
COMMENT ON FUNCTION timecrypt.edges(regclass, text) IS 'the edges of the histogram that was last declared for a field';

CREATE FUNCTION timecrypt.frequencies(histogram timecrypt.bin_counts)
RETURNS TABLE (low float8, high float8, count bigint, share float8)
    AS 'MODULE_PATHNAME', 'frequencies_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE ROWS 20;
COMMENT ON FUNCTION timecrypt.frequencies IS 'every bin of a histogram, in order';
CREATE FUNCTION timecrypt.top_bins(histogram timecrypt.bin_counts, n integer)
RETURNS TABLE (low float8, high float8, count bigint, share float8)
    AS 'MODULE_PATHNAME', 'top_bins_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE ROWS 5;
COMMENT ON FUNCTION timecrypt.top_bins IS 'the n highest bins that hold a value, highest first';
CREATE FUNCTION timecrypt.bottom_bins(histogram timecrypt.bin_counts, n integer)
RETURNS TABLE (low float8, high float8, count bigint, share float8)
    AS 'MODULE_PATHNAME', 'bottom_bins_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE ROWS 5;
COMMENT ON FUNCTION timecrypt.bottom_bins IS 'the n lowest bins that hold a value, lowest first';
CREATE FUNCTION timecrypt.approx_quantile(histogram timecrypt.bin_counts, fraction float8) RETURNS timecrypt.quantile
    AS 'MODULE_PATHNAME', 'approx_quantile_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.approx_quantile IS 'estimates percentile_cont from a histogram, and bounds it';

CREATE FUNCTION timecrypt.add_statistics(relation regclass, statistics text) RETURNS void
    AS 'MODULE_PATHNAME', 'add_statistics_wrapper' LANGUAGE c STRICT;
COMMENT ON FUNCTION timecrypt.add_statistics IS 'declares histograms, trends and filters, and computes them for stored points';
CREATE FUNCTION timecrypt.statistics(relation regclass) RETURNS SETOF text
    AS 'MODULE_PATHNAME', 'statistics_wrapper' LANGUAGE c STRICT ROWS 10;
COMMENT ON FUNCTION timecrypt.statistics IS 'the declared statistics of a table';

CREATE FUNCTION timecrypt.allow_search(relation regclass, allowed boolean DEFAULT true, confirm boolean DEFAULT false) RETURNS void
    AS 'MODULE_PATHNAME', 'allow_search_wrapper' LANGUAGE c STRICT;
COMMENT ON FUNCTION timecrypt.allow_search IS 'lets conditions on values fetch only the windows that can match, which shows the store those';

CREATE FUNCTION timecrypt.set_retention(relation regclass, policy text) RETURNS void
    AS 'MODULE_PATHNAME', 'set_retention_wrapper' LANGUAGE c;
COMMENT ON FUNCTION timecrypt.set_retention IS 'signs a retention policy, or with NULL none; maintenance applies it';
CREATE FUNCTION timecrypt.retention(relation regclass) RETURNS text
    AS 'MODULE_PATHNAME', 'retention_wrapper' LANGUAGE c STRICT;
COMMENT ON FUNCTION timecrypt.retention IS 'the retention policy of a table';

CREATE FUNCTION timecrypt.roll_up(relation regclass, INOUT from_time timestamptz, INOUT to_time timestamptz,
                                  every interval DEFAULT NULL) RETURNS SETOF record
    AS 'MODULE_PATHNAME', 'roll_up_wrapper' LANGUAGE c ROWS 1;
COMMENT ON FUNCTION timecrypt.roll_up IS 'deletes the points of a range for good, and keeps their statistics';
CREATE FUNCTION timecrypt.rolled_up(relation regclass)
RETURNS TABLE (from_time timestamptz, to_time timestamptz, every interval)
    AS 'MODULE_PATHNAME', 'rolled_up_wrapper' LANGUAGE c STRICT ROWS 10;
COMMENT ON FUNCTION timecrypt.rolled_up IS 'the ranges of a table whose points are gone';
-- What TimescaleDB's functions and parameters do to an encrypted table. Each takes the caller's rights.

CREATE FUNCTION timecrypt._columns(relation regclass, role text) RETURNS text[]
    AS 'MODULE_PATHNAME', 'columns_wrapper' LANGUAGE c STRICT;
CREATE FUNCTION timecrypt._encrypt_by(relation regclass, time_column text, unit text) RETURNS void
    AS 'MODULE_PATHNAME', 'encrypt_by_wrapper' LANGUAGE c;
CREATE FUNCTION timecrypt._stored_bytes(relation regclass) RETURNS bigint
    AS 'MODULE_PATHNAME', 'stored_bytes_wrapper' LANGUAGE c STRICT;
CREATE FUNCTION timecrypt._retain(relation regclass, policy text) RETURNS void
    AS 'MODULE_PATHNAME', 'retain_wrapper' LANGUAGE c;

CREATE FUNCTION timecrypt._option(relation regclass, name text) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT label::jsonb ->> name FROM pg_seclabel WHERE (objoid, classoid, provider) = (relation, 'pg_class'::regclass, 'timecrypt')
$$;

CREATE FUNCTION timecrypt._set_option(relation regclass, name text, value text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('ALTER TABLE %s OPTIONS (%s %I %s)', relation, CASE WHEN value IS NULL THEN 'DROP' END, name, quote_literal(value));
END
$$;

-- For a domain, its base.
CREATE FUNCTION timecrypt._type_of(relation regclass, name text) RETURNS regtype
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    type regtype;
BEGIN
    WITH RECURSIVE types(id) AS (SELECT atttypid FROM pg_attribute WHERE attrelid = relation AND attname = name AND attnum > 0
                                 UNION ALL SELECT typbasetype FROM pg_type JOIN types ON oid = id)
    SELECT id INTO type FROM pg_type JOIN types ON oid = id WHERE typbasetype = 0;
    IF NOT FOUND THEN
        RAISE undefined_column USING MESSAGE = format('column "%s" does not exist', name);
    END IF;
    RETURN type;
END
$$;

CREATE FUNCTION timecrypt._time_column(relation regclass) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(timecrypt._option(relation, 'time'), (timecrypt._columns(relation, 'time'))[1])
$$;

CREATE FUNCTION timecrypt._time_type(relation regclass) RETURNS regtype
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$ SELECT timecrypt._type_of(relation, timecrypt._time_column(relation)) $$;

CREATE FUNCTION timecrypt._is_integer(type regtype) RETURNS boolean
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$ SELECT type = ANY ('{int2,int4,int8}'::regtype[]) $$;

-- The unit in which a chunk of an integer time would last from an hour to a month. No answer depends on it.
CREATE FUNCTION timecrypt._unit(relation regclass, time_column text, width text) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT (ARRAY['s', 'ms', 'us', 'ns'])[1 + width_bucket(coalesce(substring(width FROM '^[0-9]+$')::numeric, 0), '{3e6,3e9,3e12}'::numeric[])]
    WHERE timecrypt._is_integer(timecrypt._type_of(relation, time_column))
$$;

-- No answer depends on which columns are tags, so a statement that comes too late for that does not fail.
CREATE FUNCTION timecrypt._set_tags(relation regclass, tags text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM timecrypt._type_of(relation, tag) FROM unnest(tags) AS tag;
    PERFORM timecrypt._set_option(relation, 'tags', (SELECT coalesce(string_agg(DISTINCT tag, ','), '') FROM unnest(tags) AS tag));
EXCEPTION WHEN invalid_parameter_value THEN
    RAISE NOTICE 'the tags of % stay %', relation, timecrypt._columns(relation, 'tag')
        USING DETAIL = 'No float, numeric or JSON can be a tag, and a column with values changes its role only by a rewrite.',
              HINT = 'ALTER TABLE ... SET (timecrypt.tags = ''...'') rewrites the table.';
END
$$;

-- As TimescaleDB does, it takes a number for microseconds, and a month for 30 days.
CREATE FUNCTION timecrypt._set_chunk_interval(relation regclass, given text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
DECLARE
    type regtype := timecrypt._time_type(relation);
    is_number boolean := given ~ '^-?[0-9]+$';
    width interval;
    months integer;
BEGIN
    IF timecrypt._is_integer(type) THEN
        given := coalesce(given, CASE type::text WHEN 'smallint' THEN '10000' WHEN 'integer' THEN '100000' ELSE '1000000' END);
        IF NOT is_number OR given::numeric NOT BETWEEN 1 AND 2::numeric ^ (SELECT 8 * typlen - 1 FROM pg_type WHERE oid = type) - 1 THEN
            RAISE invalid_parameter_value USING MESSAGE = format('the interval of chunks must be a positive %s', type);
        END IF;
    ELSE
        width := CASE WHEN is_number THEN given || ' microseconds' ELSE coalesce(given, nullif(current_setting('timescaledb.default_chunk_time_interval', true), ''), '7 days') END;
        months := 12 * extract(year FROM width) + extract(month FROM width);
        given := width + make_interval(months => -months, days => 30 * months);
        IF width <= '0' THEN
            RAISE invalid_parameter_value USING MESSAGE = 'the interval of chunks must be positive';
        END IF;
    END IF;
    PERFORM timecrypt._set_option(relation, 'chunk_interval', given);
END
$$;

-- An index that TimescaleDB would make, and that a later statement may name.
CREATE FUNCTION timecrypt._default_index(relation regclass, columns text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_index WHERE indrelid = relation AND columns = ARRAY(
        SELECT attname::text FROM unnest(indkey) WITH ORDINALITY AS key(number, at)
        LEFT JOIN pg_attribute ON (attrelid, attnum) = (relation, number) ORDER BY at) COLLATE "default")
    THEN
        EXECUTE format('CREATE INDEX ON %s (%s DESC)', relation, (SELECT string_agg(quote_ident(name), ', ') FROM unnest(columns) AS name));
    END IF;
END
$$;

CREATE FUNCTION timecrypt._create_hypertable(relation regclass, time_column text, width text, has_index boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unit text := timecrypt._unit(relation, time_column, width);
    is_encrypted boolean := timecrypt._option(relation, 'server') IS NOT NULL;
BEGIN
    IF unit IS NULL AND timecrypt._type_of(relation, time_column) <> ALL ('{timestamptz,timestamp,date}'::regtype[]) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('invalid type for dimension "%s"', time_column),
            HINT = 'Use an integer, timestamp, or date type.';
    ELSIF NOT is_encrypted OR timecrypt._time_column(relation) <> time_column THEN
        PERFORM timecrypt._encrypt_by(relation, time_column, unit);
    END IF;
    PERFORM timecrypt._set_option(relation, 'time', time_column) WHERE timecrypt._option(relation, 'time') IS NULL;
    EXECUTE format('ALTER TABLE %s ALTER %I SET NOT NULL', relation, time_column);
    PERFORM timecrypt._set_chunk_interval(relation, width);
    PERFORM timecrypt._default_index(relation, ARRAY[time_column]) WHERE has_index;
END
$$;

-- A range may have a value for each row, so only a hash dimension becomes a tag.
CREATE FUNCTION timecrypt._add_dimension(relation regclass, name text, is_hash boolean, may_skip boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known text[] := string_to_array(timecrypt._option(relation, 'dimensions'), ',');
BEGIN
    PERFORM timecrypt._type_of(relation, name);
    IF name = ANY (known || timecrypt._time_column(relation)) THEN
        IF NOT may_skip THEN
            RAISE SQLSTATE 'TS160' USING MESSAGE = format('column "%s" is already a dimension', name);
        END IF;
        RAISE NOTICE 'column "%" is already a dimension, skipping', name;
        RETURN false;
    END IF;
    PERFORM timecrypt._set_option(relation, 'dimensions', array_to_string(known || name, ','));
    PERFORM timecrypt._set_tags(relation, timecrypt._columns(relation, 'tag') || name) WHERE is_hash;
    RETURN true;
END
$$;

-- Rows are always compressed, in the order of their time, so most of these are only noted.
CREATE FUNCTION timecrypt._set_parameters(relation regclass, names text[], settings text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tags text[];
BEGIN
    IF 'hypertable' = ANY (names) THEN
        PERFORM timecrypt._create_hypertable(relation, timecrypt._time_column(relation), NULL,
                                             coalesce(settings[array_position(names, 'create_default_indexes')]::boolean, true));
    END IF;
    FOR at IN 1..cardinality(names) LOOP
        IF names[at] = 'chunk_interval' THEN
            PERFORM timecrypt._set_chunk_interval(relation, CASE WHEN timecrypt._is_integer(timecrypt._time_type(relation))
                                                                 THEN settings[at] ELSE settings[at]::interval::text END);
        ELSIF names[at] ~ '^(compress_)?segment_?by$' THEN
            tags := ARRAY(SELECT (parse_ident(name[1]))[1] FROM regexp_matches(settings[at], '((?:"[^"]*"|[^,"])+)', 'g') AS name);
            PERFORM timecrypt._set_tags(relation, tags), timecrypt._set_option(relation, 'segmentby', array_to_string(tags, ',')),
                    timecrypt._set_option(relation, 'compress', 'true');
        ELSIF names[at] ~ '^(compress_)?order_?by$' THEN
            PERFORM timecrypt._set_option(relation, 'orderby', settings[at]), timecrypt._set_option(relation, 'compress', 'true');
        ELSIF names[at] ~ '^(compress|(enable_)?columnstore)$' THEN
            PERFORM timecrypt._set_option(relation, 'compress', settings[at]::boolean::text);
        ELSIF names[at] NOT IN ('hypertable', 'create_default_indexes', 'compress_chunk_time_interval', 'associated_schema', 'associated_table_prefix') THEN
            RAISE feature_not_supported USING MESSAGE = format('parameter "timescaledb.%s" does not apply to an encrypted table', names[at]),
                HINT = 'Leave it out.';
        END IF;
    END LOOP;
END
$$;

-- An id that no hypertable, dimension or job of TimescaleDB's has, nor is -1.
CREATE FUNCTION timecrypt._id(relation regclass, policy text) RETURNS integer
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT -2 - relation::oid::bigint % 500000000 * 4 - coalesce(array_position('{drop_after,compress_after,refresh}', policy), 0)
$$;

-- Adds or removes a policy. "function" is TimescaleDB's, and "given" has its arguments by their names.
CREATE FUNCTION timecrypt._answer_policy(function text, relation regclass, given jsonb, age text, age_type regtype) RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres SET DateStyle = ISO AS $$
DECLARE
    policy text := CASE WHEN function ~ 'retention' THEN 'drop_after' WHEN function ~ 'aggregate' THEN 'refresh' ELSE 'compress_after' END;
    time_type regtype := timecrypt._time_type(relation);
    -- The store expires rows by its own time, whichever client maintains it.
    is_stored boolean := policy = 'drop_after' AND NOT timecrypt._is_integer(time_type);
    present text := CASE WHEN is_stored THEN timecrypt.retention(relation) ELSE timecrypt._option(relation, policy) END;
    problem text := format('%s policy %s for hypertable %s', split_part(function, '_', 2),
                           CASE WHEN present IS NULL THEN 'not found' ELSE 'already exists' END, relation);
    longest interval;
BEGIN
    IF (present IS NULL) <> (function LIKE 'add%') THEN
        IF NOT coalesce(given ->> 'if_exists', given ->> 'if_not_exists')::boolean THEN
            RAISE USING MESSAGE = problem, ERRCODE = CASE WHEN present IS NULL THEN 'undefined_object' ELSE 'duplicate_object' END;
        END IF;
        RAISE NOTICE '%, skipping', problem;
        RETURN -1;
    ELSIF function LIKE 'remove%' THEN
        age := NULL;
    ELSIF policy = 'refresh' THEN
        PERFORM timecrypt._bound(relation, given ->> key, timecrypt._age_type(relation), true) FROM unnest('{start_offset,end_offset}'::text[]) AS key;
        age := jsonb_build_object('start_offset', given -> 'start_offset', 'end_offset', given -> 'end_offset',
                                  'schedule_interval', given -> 'schedule_interval', 'next_start', given -> 'initial_start');
    ELSIF policy = 'compress_after' THEN
        age := coalesce(age, '');
    ELSIF age IS NULL OR NOT (CASE WHEN is_stored THEN age_type = 'interval'::regtype ELSE timecrypt._is_integer(age_type) END) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('drop_after must be of type %s', timecrypt._age_type(relation));
    ELSE
        PERFORM timecrypt._bound(relation, age, age_type, true);
    END IF;
    IF is_stored THEN
        -- The longest that the calendar and a local clock can make it, so that no row goes early.
        longest := age::interval + CASE time_type WHEN 'timestamptz'::regtype THEN interval '0' WHEN 'date'::regtype THEN '36 hours' ELSE '12 hours' END;
        PERFORM timecrypt._retain(relation, 'points ' || ceil(extract(epoch FROM longest) + 64800 * extract(year FROM longest)
                                                              + 86400 * extract(month FROM longest)) || 's');
    END IF;
    PERFORM timecrypt._set_option(relation, policy, age);
    RETURN timecrypt._id(relation, policy);
END
$$;

-- The functions that only read. "given" and "types" are as in _answer.
CREATE FUNCTION timecrypt._answer_question(function text, relation regclass, given jsonb, types oid[]) RETURNS jsonb[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    number bigint;
    sizes constant jsonb := '{"index_bytes": 0, "toast_bytes": 0, "chunk_schema": "_timecrypt_internal"}';
BEGIN
    CASE function
    WHEN 'approximate_row_count' THEN
        EXECUTE format('SELECT count(*) FROM %s', relation) INTO number;
    WHEN 'show_chunks' THEN
        RETURN ARRAY(SELECT to_jsonb(c.id) FROM timecrypt._chunks(relation, timecrypt._bound(relation, given ->> 'newer_than', types[3]),
                                                                  timecrypt._bound(relation, given ->> 'older_than', types[2])) c);
    WHEN 'chunks_detailed_size' THEN
        number := timecrypt._stored_bytes(relation);
        RETURN ARRAY(SELECT sizes || jsonb_build_object('chunk_name', name, 'table_bytes', bytes, 'total_bytes', bytes) FROM (
            SELECT c.name, (number::numeric * c.rows / sum(c.rows) OVER ())::bigint FROM timecrypt._chunks(relation, NULL, NULL) c) AS c(name, bytes));
    ELSE
        number := timecrypt._stored_bytes(relation);
    END CASE;
    RETURN ARRAY[CASE WHEN function ~ 'detailed' THEN sizes || jsonb_build_object('table_bytes', number, 'total_bytes', number) ELSE to_jsonb(number) END];
END
$$;

-- The functions that only an owner may call.
CREATE FUNCTION timecrypt._answer_command(function text, relation regclass, given jsonb, types oid[]) RETURNS jsonb[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Such as range//time//1 day//-, where the last part is a partitioning function.
    dimension text[] := regexp_match(given ->> 'dimension', '^(range|hash)//(.*)//(.*)//-$');
    name text := coalesce(dimension[2], given ->> 'time_column_name', given ->> 'column_name');
    space text := given ->> 'partitioning_column';
    may_skip boolean := given ->> 'if_not_exists';
    has_index boolean := given ->> 'create_default_indexes';
    class pg_class := (SELECT c FROM pg_class c WHERE c.oid = relation);
    is_new boolean := timecrypt._option(relation, 'chunk_interval') IS NULL;
    has_rows boolean;
BEGIN
    IF given ? 'dimension' AND dimension IS NULL THEN
        RAISE feature_not_supported USING MESSAGE = format('a partitioning function does not apply to encrypted table %s', relation), HINT = 'Leave it out.';
    ELSIF coalesce(given ->> 'number_partitions', CASE dimension[1] WHEN 'hash' THEN dimension[3] END,
                   CASE WHEN space IS NOT NULL OR function = 'set_number_partitions' THEN '0' END)::integer NOT BETWEEN 1 AND 32767 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'a dimension must have from 1 to 32767 partitions';
    END IF;
    CASE function
    WHEN 'create_hypertable' THEN
        IF NOT is_new AND NOT may_skip THEN
            RAISE SQLSTATE 'TS110' USING MESSAGE = format('table "%s" is already a hypertable', class.relname);
        ELSIF NOT is_new THEN
            RAISE NOTICE 'table "%" is already a hypertable, skipping', class.relname;
        ELSE
            IF timecrypt._option(relation, 'server') IS NULL AND NOT (given ->> 'migrate_data')::boolean THEN
                EXECUTE format('SELECT EXISTS (SELECT FROM %s)', relation) INTO has_rows;
            END IF;
            IF has_rows THEN
                RAISE feature_not_supported USING MESSAGE = format('table "%s" is not empty', class.relname),
                    HINT = 'You can migrate data by specifying ''migrate_data => true'' when calling this function.';
            ELSIF name IS NULL OR dimension[1] = 'hash' THEN
                RAISE invalid_parameter_value USING MESSAGE = 'the first dimension must be a range of a column';
            END IF;
            PERFORM timecrypt._create_hypertable(relation, name, coalesce(nullif(dimension[3], '-'), given ->> 'chunk_time_interval'), has_index);
            PERFORM timecrypt._add_dimension(relation, space, true, false) WHERE space IS NOT NULL;
            PERFORM timecrypt._default_index(relation, ARRAY[space, name]) WHERE space IS NOT NULL AND has_index;
        END IF;
    WHEN 'add_dimension' THEN
        IF dimension IS NULL AND (given ? 'number_partitions') = (given ? 'chunk_time_interval') THEN
            RAISE invalid_parameter_value USING MESSAGE = 'must specify either the number of partitions or an interval';
        END IF;
        is_new := timecrypt._add_dimension(relation, name, dimension[1] = 'hash' OR given ? 'number_partitions', may_skip);
    WHEN 'set_chunk_time_interval', 'set_partitioning_interval' THEN
        PERFORM timecrypt._set_chunk_interval(relation, coalesce(given ->> 'chunk_time_interval', given ->> 'partition_interval', '0'))
        WHERE coalesce(given ->> 'dimension_name' = timecrypt._time_column(relation), true);
    WHEN 'set_number_partitions' THEN
    WHEN 'set_integer_now_func' THEN
        IF timecrypt._option(relation, 'integer_now') IS NOT NULL AND NOT (given ->> 'replace_if_exists')::boolean THEN
            RAISE duplicate_object USING MESSAGE = format('custom time function already set for hypertable "%s"', class.relname);
        ELSIF NOT timecrypt._is_integer(timecrypt._time_type(relation)) THEN
            RAISE invalid_parameter_value USING MESSAGE = 'custom time function not supported';
        END IF;
        PERFORM timecrypt._set_option(relation, 'integer_now', given ->> 'integer_now_func');
    WHEN 'drop_chunks' THEN
        RETURN ARRAY(SELECT to_jsonb(chunk) FROM timecrypt._drop_chunks(
            relation, timecrypt._bound(relation, given ->> 'newer_than', types[3]), timecrypt._bound(relation, given ->> 'older_than', types[2])) AS chunk);
    WHEN 'refresh_continuous_aggregate' THEN
        PERFORM timecrypt._refresh(relation, timecrypt._bound(relation, given ->> 'window_start', types[2], is_local => true),
                                   timecrypt._bound(relation, given ->> 'window_end', types[3], is_local => true));
    ELSE
        name := timecrypt._answer_policy(function, relation, given, coalesce(given ->> 'drop_after', given ->> 'compress_after', given ->> 'after'), types[2]);
        RETURN ARRAY[CASE function WHEN 'remove_compression_policy' THEN to_jsonb(name <> '-1') ELSE to_jsonb(name) END];
    END CASE;
    RETURN ARRAY[jsonb_build_object('hypertable_id', timecrypt._id(relation, ''), 'dimension_id', timecrypt._id(relation, ''), 'created', is_new,
                                    'schema_name', (SELECT nspname FROM pg_namespace WHERE oid = class.relnamespace),
                                    'table_name', class.relname, 'column_name', name)];
END
$$;

-- Answers a call of one of TimescaleDB's functions, whose arguments come as text. It gives the values of all
-- rows in turn. Arguments and values are found by name, since signatures differ between versions.
CREATE FUNCTION timecrypt._answer(called oid, relation regclass, texts text[], types oid[]) RETURNS text[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p pg_proc := (SELECT p FROM pg_proc p WHERE p.oid = called);
    given jsonb := jsonb_strip_nulls(jsonb_object(p.proargnames[:p.pronargs], texts)) - p.proargnames[1];
    class pg_class := (SELECT c FROM pg_class c WHERE c.oid = relation);
    refused text;
    answers jsonb[];
BEGIN
    SELECT min(key) INTO refused FROM jsonb_object_keys(given) AS key
    WHERE key IN ('partitioning_func', 'time_partitioning_func', 'drop_created_before') OR p.proname ~ '_chunks$' AND key LIKE 'created%'
       OR CASE WHEN p.proname = 'add_retention_policy' AND key = 'initial_start' THEN (given ->> key)::timestamptz > now() END;
    IF refused IS NOT NULL THEN
        RAISE feature_not_supported USING MESSAGE = format('this "%s" does not apply to encrypted table %s', refused, relation), HINT = 'Leave it out.';
    ELSIF (p.proname ~ '^convert|compress_chunk') <> (class.oid IS NULL) THEN
        RAISE undefined_table USING MESSAGE = format('%s is not a %s', relation, CASE WHEN class.oid IS NULL THEN 'hypertable' ELSE 'chunk' END);
    ELSIF class.oid IS NULL OR class.relkind = 'i' THEN
        -- Every chunk is compressed, and every index empty.
        RETURN ARRAY[CASE WHEN class.oid IS NULL THEN relation::text ELSE '0' END];
    ELSIF p.proname ~ 'continuous_aggregate' AND class.relkind <> 'v' THEN
        RAISE invalid_parameter_value USING MESSAGE = format('%s is not a continuous aggregate', relation);
    END IF;
    relation := coalesce(timecrypt._rows_of(relation), relation);
    IF p.proname ~ '_size$|^show_|^approximate_' THEN
        answers := timecrypt._answer_question(p.proname, relation, given, types);
    ELSIF pg_has_role(class.relowner, 'USAGE') THEN
        answers := timecrypt._answer_command(p.proname, relation, given, types);
    ELSE
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of hypertable "%s"', class.relname);
    END IF;
    RETURN ARRAY(SELECT CASE WHEN key IS NULL THEN answer #>> '{}' ELSE answer ->> key END
                 FROM unnest(answers) WITH ORDINALITY AS a(answer, at)
                 LEFT JOIN unnest(p.proargnames[p.pronargs + 1:]) WITH ORDINALITY AS k(key, place) ON true ORDER BY at, place);
END
$$;
-- The chunks that a hypertable would have: the intervals of its chunk_interval that have rows. The store has no such thing.
-- Times are counted in ticks: microseconds since 1970 in UTC, or the values of an integer time.

CREATE FUNCTION timecrypt._drop_range(relation regclass, from_time timestamptz, to_time timestamptz) RETURNS void
    AS 'MODULE_PATHNAME', 'drop_range_wrapper' LANGUAGE c STRICT;

CREATE FUNCTION timecrypt._from_ticks(ticks numeric) RETURNS timestamptz
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN abs(ticks) = 'infinity' THEN ticks::text::timestamptz
                ELSE to_timestamp(div(ticks, 1000000)::float8) + mod(ticks, 1000000)::float8 * interval '1 microsecond' END
$$;

-- A condition in SQL on a table's time. It is true without a bound.
CREATE FUNCTION timecrypt._compare(relation regclass, operator text, ticks numeric) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET TimeZone = 'UTC' AS $$
    SELECT CASE WHEN ticks IS NULL THEN 'true' ELSE format('%I %s ', timecrypt._time_column(relation), operator) || CASE
        WHEN timecrypt._is_integer(type) THEN trunc(ticks)::text
        ELSE format('%L::%s', timecrypt._from_ticks(ticks), CASE type WHEN 'date'::regtype THEN 'timestamp' ELSE type END) END END
    FROM timecrypt._time_type(relation) AS type
$$;

CREATE FUNCTION timecrypt._age_type(relation regclass) RETURNS regtype
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN timecrypt._is_integer(timecrypt._time_type(relation)) THEN 'bigint' ELSE 'interval' END::regtype
$$;

-- The ticks of an argument of TimescaleDB's, which has the type "type". An interval is an age, and so is an integer if
-- "is_age". TimescaleDB takes a date or a timestamp as UTC, unless it "is_local".
CREATE FUNCTION timecrypt._bound(relation regclass, given text, type regtype, is_age boolean DEFAULT false, is_local boolean DEFAULT false)
RETURNS numeric LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    time_type regtype := timecrypt._time_type(relation);
    is_zoned boolean := time_type = 'timestamptz'::regtype;
    clock text := timecrypt._option(coalesce(timecrypt._source_of(relation), relation), 'integer_now');
    latest numeric;
BEGIN
    type := coalesce(nullif(type, 'unknown'::regtype), time_type);
    IF timecrypt._is_integer(time_type) AND timecrypt._is_integer(type) THEN
        IF NOT is_age THEN
            RETURN given::numeric;
        ELSIF clock IS NULL THEN
            RAISE invalid_parameter_value USING MESSAGE = format('%s has no function for the present time', relation), HINT = 'Call set_integer_now_func.';
        END IF;
        EXECUTE format('SELECT %s()', clock::regproc) INTO latest;
        RETURN latest - given::numeric;
    ELSIF timecrypt._is_integer(time_type) OR type <> ALL (ARRAY[time_type, 'interval', 'date']) AND NOT (is_zoned AND type = 'timestamp'::regtype) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('invalid time argument type "%s"', type),
            HINT = format('Try casting the argument to "%s".', time_type);
    END IF;
    RETURN 1000000 * CASE WHEN type = 'interval'::regtype AND is_zoned THEN extract(epoch FROM now() - given::interval)
                          WHEN type = 'interval'::regtype THEN extract(epoch FROM localtimestamp - given::interval)
                          WHEN type = 'timestamptz'::regtype OR is_zoned AND is_local THEN extract(epoch FROM given::timestamptz)
                          WHEN type = 'date'::regtype THEN extract(epoch FROM given::date) ELSE extract(epoch FROM given::timestamp) END;
END
$$;

CREATE FUNCTION timecrypt._chunk_ticks(relation regclass) RETURNS numeric
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN timecrypt._is_integer(timecrypt._time_type(relation)) THEN coalesce(width, '1000000')::numeric
                ELSE trunc(1000000 * extract(epoch FROM coalesce(width, '7 days')::interval)) END
    FROM timecrypt._option(relation, 'chunk_interval') AS width
$$;

-- Those that lie between the bounds. The ids are above those of any relation.
CREATE FUNCTION timecrypt._chunks(relation regclass, newer_than numeric, older_than numeric)
RETURNS TABLE (id bigint, name text, from_ticks numeric, to_ticks numeric, rows bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET IntervalStyle = postgres AS $$
DECLARE
    width numeric := timecrypt._chunk_ticks(relation);
    is_integer boolean := timecrypt._is_integer(timecrypt._time_type(relation));
BEGIN
    IF newer_than >= older_than THEN
        RAISE invalid_parameter_value USING MESSAGE = 'invalid time range', HINT = 'Make newer_than the earlier.';
    END IF;
    FOR from_ticks, rows IN EXECUTE format(
        'SELECT %s, rows FROM (SELECT %s, count(*) FROM ONLY %s WHERE %s AND %s GROUP BY 1) AS chunks(start, rows) ORDER BY 1',
        CASE WHEN is_integer THEN 'start' ELSE 'trunc(1000000 * extract(epoch FROM start))' END,
        format(CASE WHEN is_integer THEN '%1$I - mod(mod(%1$I, %2$s) + %2$s::numeric, %2$s)' ELSE 'date_bin(''%2$s us'', %1$I, ''epoch'')' END,
               timecrypt._time_column(relation), width),
        relation, timecrypt._compare(relation, '>=', ceil(newer_than / width) * width), timecrypt._compare(relation, '<', floor(older_than / width) * width))
    LOOP
        to_ticks := from_ticks + width;
        name := format('_hyper_%s_%s_chunk', relation::oid, div(from_ticks, width));
        id := x'f0000000'::bigint + (hashtext(name) & x'0fffffff'::integer);
        RETURN NEXT;
    END LOOP;
END
$$;

-- Deletes the chunks between the bounds, and names them.
CREATE FUNCTION timecrypt._drop_chunks(relation regclass, newer_than numeric, older_than numeric) RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    names text[];
    first numeric;
    last numeric;
BEGIN
    IF coalesce(newer_than, older_than) IS NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'invalid time range for dropping chunks', HINT = 'Give older_than, newer_than or both.';
    END IF;
    SELECT array_agg('_timecrypt_internal.' || c.name), min(c.from_ticks), max(c.to_ticks) INTO names, first, last
    FROM timecrypt._chunks(relation, newer_than, older_than) c;
    IF names IS NOT NULL AND timecrypt._is_integer(timecrypt._time_type(relation)) THEN
        EXECUTE format('DELETE FROM ONLY %s WHERE %s AND %s', relation, timecrypt._compare(relation, '>=', first), timecrypt._compare(relation, '<', last));
    ELSE
        PERFORM timecrypt._drop_range(relation, timecrypt._from_ticks(coalesce(first, 0)), timecrypt._from_ticks(coalesce(last, 0)));
    END IF;
    RETURN QUERY SELECT unnest(names);
END
$$;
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
-- What `timecrypt status` shows, for the identity of the caller's own user mapping.

CREATE FUNCTION timecrypt._status(server text) RETURNS jsonb
    AS 'MODULE_PATHNAME', 'status_wrapper' LANGUAGE c STRICT;

CREATE VIEW timecrypt.status AS
SELECT s.name AS server, t.*
FROM timecrypt._servers() s,
     pg_catalog.jsonb_to_recordset(timecrypt._status(s.name))
         AS t(table_name text, reachable boolean, newest_row timestamptz, waiting_rows numeric, waiting_records numeric,
              certificate_ends timestamptz, last_audit timestamptz, last_checkpoint timestamptz, failed_verifications bigint,
              problems text[]);
COMMENT ON VIEW timecrypt.status IS 'how the store, in the row without a table, and the current role''s tables are doing';
GRANT SELECT ON timecrypt.status TO PUBLIC;
-- Tells when someone has changed a relation's definition. `timecrypt gateway` then saves that in the store.
-- What the worker copies from the store is no news to another gateway, and must not replace what it has.

-- The names that an object and its indexes, rules, defaults and the like refer to. Spelling their definitions out
-- would wait for locks.
CREATE FUNCTION timecrypt._names_used(catalog regclass, object oid) RETURNS text[]
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT DISTINCT pg_describe_object(refclassid, refobjid, refobjsubid) FROM pg_depend WHERE (classid, objid) IN (
        SELECT catalog::oid, object UNION ALL
        SELECT classid, objid FROM pg_depend WHERE (refclassid, refobjid) = (catalog, object) AND deptype IN ('a', 'i')
            AND classid <> 'pg_type'::regclass AND NOT (classid = 'pg_class'::regclass AND deptype = 'i')) ORDER BY 1)
$$;

CREATE FUNCTION timecrypt._fingerprint(relation oid) RETURNS text
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT md5(concat_ws('|', c.oid, c.oid::regclass, c.relowner, c.relacl, c.reloptions, c.relrowsecurity, c.relforcerowsecurity,
        c.relam, c.relispartition, c.relispopulated, timecrypt._names_used('pg_class', relation),
        ARRAY(SELECT ROW(attname, atttypid, atttypmod, attcollation, attnotnull, attidentity, attgenerated, attacl)::text
              FROM pg_attribute WHERE attrelid = relation AND attnum > 0 ORDER BY attnum),
        ARRAY(SELECT ROW(o.oid, o.relname, o.relacl, (SELECT indisvalid FROM pg_index WHERE indexrelid = o.oid))::text
              FROM pg_depend d JOIN pg_class o ON (d.classid, d.objid) = ('pg_class'::regclass, o.oid)
              WHERE (d.refclassid, d.refobjid) = ('pg_class'::regclass, relation) AND o.relkind IN ('i', 'I', 'S') ORDER BY 1),
        ARRAY(SELECT k::text FROM pg_constraint k WHERE conrelid = relation ORDER BY 1),
        ARRAY(SELECT d::text FROM pg_attrdef d WHERE adrelid = relation ORDER BY 1),
        ARRAY(SELECT t::text FROM pg_trigger t WHERE tgrelid = relation AND NOT tgisinternal ORDER BY 1),
        ARRAY(SELECT r::text FROM pg_rewrite r WHERE ev_class = relation ORDER BY 1),
        ARRAY(SELECT p::text FROM pg_policy p WHERE polrelid = relation ORDER BY 1),
        ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = relation ORDER BY 1),
        ARRAY(SELECT objsubid || description FROM pg_description WHERE (objoid, classoid) = (relation, 'pg_class'::regclass) ORDER BY 1),
        (SELECT s::text FROM pg_sequence s WHERE seqrelid = relation),
        (SELECT concat(options - '{gateway,revision,followed,awaited,refresh}'::text[], (options ->> 'refresh')::jsonb - 'next_start')
         FROM timecrypt._tables WHERE id = relation)))
    FROM pg_class c WHERE c.oid = relation
$$;

-- The fingerprint as of the last change that was not the worker's, or '-' for a table that only the worker has made.
-- The option "followed" has that one, and the one that the worker has left.
CREATE FUNCTION timecrypt._last_edit(relation oid) RETURNS text
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce((SELECT split_part(options ->> 'followed', ' ', 1) FROM timecrypt._tables
                     WHERE id = relation AND split_part(options ->> 'followed', ' ', 2) = present), present)
    FROM timecrypt._fingerprint(relation) AS present
$$;

CREATE FUNCTION timecrypt._note_followed(relation regclass, last_edit text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT timecrypt._set_option(relation, 'followed', last_edit || ' ' || timecrypt._fingerprint(relation))
$$;
-- What the worker does in a database after maintaining its tables: it shows what other clients have made, and runs policies.

CREATE TABLE timecrypt.followed (owner name, server name, schema name NOT NULL, PRIMARY KEY (owner, server));
COMMENT ON TABLE timecrypt.followed IS 'the schemas in which the tables that other clients make appear';
SELECT pg_catalog.pg_extension_config_dump('timecrypt.followed', '');
CREATE VIEW timecrypt._own_followed AS SELECT * FROM timecrypt.followed WHERE owner = current_user WITH CHECK OPTION;
-- The store's tables that were shown and have been removed here alone.
CREATE TABLE timecrypt._hidden (server name, name text, PRIMARY KEY (server, name));
SELECT pg_catalog.pg_extension_config_dump('timecrypt._hidden', '');
GRANT SELECT ON timecrypt.followed, timecrypt._hidden TO PUBLIC;
GRANT SELECT, INSERT, DELETE ON timecrypt._own_followed TO PUBLIC;

CREATE FUNCTION timecrypt.follow(server name, schema regnamespace) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM timecrypt._check_server(server);
    DELETE FROM timecrypt._own_followed f WHERE f.server = follow.server;
    INSERT INTO timecrypt._own_followed SELECT current_user, follow.server, nspname FROM pg_namespace WHERE oid = follow.schema;
END
$$;
COMMENT ON FUNCTION timecrypt.follow IS 'has the tables that the caller can read in a store appear in a schema, or for NULL in none';

-- Its lock also keeps the worker from finding a new table in the store before that is committed here.
CREATE FUNCTION timecrypt._hide(on_server text, stored text, is_hidden boolean) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM timecrypt._hidden WHERE (server, name) = (on_server, stored) AND NOT is_hidden;
    INSERT INTO timecrypt._hidden SELECT on_server, stored WHERE is_hidden ON CONFLICT DO NOTHING;
$$;

CREATE FUNCTION timecrypt._await_new_tables() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$ LOCK timecrypt._hidden IN SHARE ROW EXCLUSIVE MODE $$;

-- Imports the tables that are shown nowhere, under any name.
CREATE FUNCTION timecrypt._follow_tables(on_server name, target name, shows_hidden boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    earlier oid[];
BEGIN
    PERFORM timecrypt._await_new_tables();
    earlier := ARRAY(SELECT id FROM timecrypt._tables);
    EXECUTE format('IMPORT FOREIGN SCHEMA timecrypt %s FROM SERVER %I INTO %I', (
        SELECT 'EXCEPT (' || string_agg(quote_ident(name), ', ') || ')' FROM (
            SELECT relname::text COLLATE "default" FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = target
            UNION SELECT options ->> 'table_name' FROM timecrypt._tables WHERE options ->> 'server' = on_server
            UNION SELECT name FROM timecrypt._hidden WHERE server = on_server AND NOT shows_hidden) AS shown(name)), on_server, target);
    PERFORM timecrypt._note_followed(t.id, '-') FROM timecrypt._tables t JOIN pg_class c ON c.oid = t.id
    WHERE t.id <> ALL (earlier) AND age(c.xmin) <= 0 AND pg_get_userbyid(t.owner) = current_user;
END
$$;

CREATE FUNCTION timecrypt._differences(relation regclass) RETURNS text[]
    AS 'MODULE_PATHNAME', 'differences_wrapper' LANGUAGE c STRICT;

CREATE FUNCTION timecrypt._follow_columns(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    command text;
    last_edit text;
BEGIN
    IF timecrypt._differences(relation) <> '{}' THEN
        -- A transaction here may be between its commit in the store and its own.
        EXECUTE format('LOCK %s', relation);
        last_edit := timecrypt._last_edit(relation);
        FOREACH command IN ARRAY timecrypt._differences(relation) LOOP
            EXECUTE format('ALTER TABLE %s %s', relation, command);
        END LOOP;
        PERFORM timecrypt._note_followed(relation, last_edit);
    END IF;
END
$$;

CREATE FUNCTION timecrypt._run_policies(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET DateStyle = ISO AS $$
DECLARE
    refresh jsonb := timecrypt._option(relation, 'refresh');
    type regtype := timecrypt._age_type(relation);
    oldest numeric;
BEGIN
    IF refresh IS NOT NULL AND coalesce((refresh ->> 'next_start')::timestamptz <= now(), true) THEN
        PERFORM timecrypt._refresh(relation, timecrypt._bound(relation, refresh ->> 'start_offset', type, true),
                                   timecrypt._bound(relation, refresh ->> 'end_offset', type, true));
        PERFORM timecrypt._set_option(relation, 'refresh', (refresh || jsonb_build_object(
            'next_start', now() + (refresh ->> 'schedule_interval')::interval))::text);
    END IF;
    IF timecrypt._is_integer(type) THEN
        oldest := timecrypt._bound(relation, timecrypt._option(relation, 'drop_after'), type, true);
        PERFORM timecrypt._drop_chunks(relation, NULL, oldest) WHERE oldest IS NOT NULL;
    END IF;
END
$$;

-- An oblivious server is asked nothing unbidden, and a copy of a gateway runs no policies.
CREATE FUNCTION timecrypt._due_jobs() RETURNS TABLE (owner oid, statement text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH users AS (
        SELECT DISTINCT r.oid AS id, r.rolname AS name, v.oid AS server, v.srvname FROM pg_user_mappings m
        JOIN pg_foreign_server v ON v.oid = m.srvid JOIN pg_roles r ON m.umuser IN (0, r.oid)
        WHERE NOT coalesce('oblivious=true' = ANY (v.srvoptions), false))
    SELECT u.id, format('SELECT timecrypt._follow_tables(%L, %L, false)', f.server, f.schema)
    FROM timecrypt.followed f JOIN users u ON (u.name, u.srvname) = (f.owner, f.server) JOIN pg_namespace ON nspname = f.schema
    UNION ALL SELECT u.id, format('SELECT timecrypt.%s(%s)', job, t.id)
    FROM timecrypt._tables t JOIN users u ON (u.id, u.server) = (t.owner, t.server) JOIN pg_class c ON c.oid = t.id,
         unnest('{_follow_columns,_run_policies}'::text[]) AS job
    WHERE CASE job WHEN '_follow_columns' THEN c.relkind = 'r' AND NOT t.options ? 'bucket'
                   ELSE (t.options ? 'refresh' OR t.options ?& '{drop_after,unit}') AND t.options ->> 'gateway' = timecrypt._gateway_id() END
$$;

-- A job that would hold up an application waits for the next round.
CREATE FUNCTION timecrypt._run_job(statement text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '200ms' AS $$
BEGIN
    EXECUTE statement;
EXCEPTION
    -- A failed verification is logged as it is counted.
    WHEN lock_not_available OR SQLSTATE 'TC001' THEN
    -- Another message might have a row's values, and this one goes to the log.
    WHEN OTHERS THEN RAISE WARNING 'a job of timecrypt failed with %: %', SQLSTATE, statement USING HINT = 'timecrypt.catch_up() shows the error.';
END
$$;

CREATE FUNCTION timecrypt.catch_up() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    job text;
BEGIN
    FOR job IN SELECT statement FROM timecrypt._due_jobs() WHERE pg_get_userbyid(owner) = current_user LOOP
        EXECUTE job;
    END LOOP;
END
$$;
COMMENT ON FUNCTION timecrypt.catch_up IS 'shows what other clients have made, and runs the caller''s policies that are due, now';
-- The catalog's side of what `timecrypt gateway` saves in the store, and restores from there. A superuser calls these.

-- Making an object can run code that its owner has chosen, so its owner makes it, and cannot get back the caller's rights.
-- The tables of a dump are made without the store.
CREATE FUNCTION timecrypt._run_as(owner regrole, statements text, is_dump boolean) RETURNS void
    AS 'MODULE_PATHNAME', 'run_as_wrapper' LANGUAGE c STRICT;
REVOKE ALL ON FUNCTION timecrypt._run_as FROM PUBLIC;

-- For what may be there already, or may need what is yet to come.
CREATE FUNCTION timecrypt._try_as(owner text, statements text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM timecrypt._run_as(owner::regrole, statements, true);
EXCEPTION WHEN lock_not_available THEN RAISE; WHEN OTHERS THEN
END
$$;

CREATE FUNCTION timecrypt._is_users(catalog regclass, object oid, schema oid) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT (SELECT nspname !~ '^(pg_|information_schema$|_timescaledb_|timescaledb_|timecrypt$)' FROM pg_namespace WHERE oid = schema)
       AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, objsubid) = (catalog, object, 0) AND deptype IN ('e', 'i'))
$$;

CREATE FUNCTION timecrypt._describe_role(role name) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object('login', rolcanlogin, 'inherit', rolinherit, 'bypassrls', rolbypassrls, 'limit', rolconnlimit,
        'password', rolpassword, 'until', nullif(rolvaliduntil, 'infinity') AT TIME ZONE 'UTC' || '+00',
        'groups', ARRAY(SELECT DISTINCT pg_get_userbyid(roleid) FROM pg_auth_members WHERE member = r.oid ORDER BY 1),
        'settings', ARRAY(SELECT unnest(setconfig) FROM pg_db_role_setting WHERE (setrole, setdatabase) = (r.oid, 0) ORDER BY 1))
    FROM pg_authid r WHERE rolname = role
$$;

-- Each part that is saved by itself, with its kind and a fingerprint. "rest" is all that is no role, function or relation.
CREATE FUNCTION timecrypt._parts() RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT jsonb_build_object('gateway', timecrypt._gateway_id(),
        'is_copy', EXISTS (SELECT FROM timecrypt._tables WHERE options ->> 'gateway' IS DISTINCT FROM timecrypt._gateway_id()),
        'has_tables', EXISTS (SELECT FROM timecrypt._tables),
        'parts', jsonb_object_agg(name, jsonb_build_object('kind', kind, 'owner', owner::regrole, 'fingerprint', fingerprint, 'id', id::bigint)))
    FROM (
        SELECT 'role ' || rolname, 'role', NULL::oid, NULL::oid, md5(timecrypt._describe_role(rolname)::text) FROM pg_roles
        WHERE NOT rolsuper AND rolname !~ '^(pg_|gateway$|reader$)'
        UNION ALL SELECT 'logins', 'logins', NULL, NULL, md5(concat(timecrypt._describe_role('gateway'), timecrypt._describe_role('reader')))
        UNION ALL SELECT 'function ' || oid::regprocedure, 'function', proowner, NULL, md5(concat(p, timecrypt._names_used('pg_proc', oid))) FROM pg_proc p
        WHERE oid >= 16384 AND prokind <> 'a' AND timecrypt._is_users('pg_proc', oid, pronamespace)
        UNION ALL SELECT 'relation ' || oid::regclass,
            CASE WHEN relkind = 'v' THEN 'view' WHEN t.options ->> 'gateway' = timecrypt._gateway_id() THEN 'encrypted' WHEN t.id IS NOT NULL THEN 'copied'
                 WHEN relkind IN ('S', 'p', 'f') THEN 'rowless' ELSE 'ordinary' END, relowner, oid,
            -- A first word for what twins share.
            concat(CASE WHEN relkind <> 'v' AND t.id IS NULL THEN md5(concat(oid::regclass, relowner, relacl, relrowsecurity, relforcerowsecurity,
                ARRAY(SELECT attnum || attacl::text FROM pg_attribute WHERE attrelid = c.oid AND attacl IS NOT NULL ORDER BY 1),
                ARRAY(SELECT p::text FROM pg_policy p WHERE polrelid = c.oid ORDER BY 1))) || ' ' END, timecrypt._last_edit(oid))
        FROM pg_class c LEFT JOIN timecrypt._tables t ON t.id = c.oid
        WHERE oid >= 16384 AND relkind IN ('r', 'v', 'm', 'S', 'p', 'f') AND timecrypt._is_users('pg_class', oid, relnamespace)
            AND (relkind <> 'S' OR NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'a')))
            -- TimescaleDB's own, in plaintext, are not whole without its catalog.
            AND NOT timecrypt._is_hypertable(oid) AND (relkind <> 'v' OR timecrypt._names_used('pg_class', oid)::text !~ '_timescaledb_internal')
        UNION ALL SELECT 'rest', 'rest', NULL, NULL, md5(concat((SELECT datacl FROM pg_database WHERE datname = current_database()),
            ARRAY(SELECT n::text FROM pg_namespace n WHERE timecrypt._is_users('pg_namespace', oid, oid) ORDER BY 1),
            ARRAY(SELECT t::text FROM pg_type t WHERE oid >= 16384 AND timecrypt._is_users('pg_type', oid, typnamespace) ORDER BY 1),
            ARRAY(SELECT oid FROM pg_constraint WHERE contypid >= 16384 ORDER BY 1), ARRAY(SELECT e::text FROM pg_enum e ORDER BY 1),
            ARRAY(SELECT a::text FROM pg_default_acl a ORDER BY 1), ARRAY(SELECT extname FROM pg_extension ORDER BY 1),
            ARRAY(SELECT aggfnoid FROM pg_aggregate WHERE aggfnoid >= 16384 ORDER BY 1)))
    ) AS parts(name, kind, owner, id, fingerprint) WHERE fingerprint <> '-'
$$;

-- A dump has no statement for a type that is there and lacks a label.
CREATE FUNCTION timecrypt._describe_labels() RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(string_agg(format('ALTER TYPE %s ADD VALUE IF NOT EXISTS %L %s;', type, label, 'BEFORE ' || quote_literal(next)), E'\n' ORDER BY type, place DESC), '')
    FROM (SELECT enumtypid::regtype, enumlabel, lead(enumlabel) OVER (PARTITION BY enumtypid ORDER BY enumsortorder), enumsortorder
          FROM pg_enum) AS labels(type, label, next, place)
$$;

CREATE FUNCTION timecrypt._restore_role(role name, saved jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    present jsonb := timecrypt._describe_role(role);
    item text;
    command text;
BEGIN
    IF present IS NULL THEN
        EXECUTE format('CREATE ROLE %I', role);
    ELSIF (SELECT rolsuper FROM pg_roles WHERE rolname = role) THEN
        RAISE duplicate_object USING MESSAGE = format('the role "%s" is a superuser here', role);
    END IF;
    EXECUTE format('ALTER ROLE %1$I %2$sLOGIN %3$sINHERIT %4$sBYPASSRLS CONNECTION LIMIT %5$s PASSWORD %6$L VALID UNTIL %7$L; ALTER ROLE %1$I RESET ALL',
        role, CASE saved ->> 'login' WHEN 'false' THEN 'NO' END, CASE saved ->> 'inherit' WHEN 'false' THEN 'NO' END,
        CASE saved ->> 'bypassrls' WHEN 'false' THEN 'NO' END, (saved ->> 'limit')::integer, saved ->> 'password', coalesce(saved ->> 'until', 'infinity'));
    FOR item IN SELECT jsonb_array_elements_text(present -> 'groups') EXCEPT SELECT jsonb_array_elements_text(saved -> 'groups') LOOP
        EXECUTE format('REVOKE %I FROM %I', item, role);
    END LOOP;
    FOR item IN SELECT jsonb_array_elements_text(saved -> 'groups') EXCEPT SELECT jsonb_array_elements_text(present -> 'groups') LOOP
        EXECUTE format('GRANT %I TO %I', item, role);
    END LOOP;
    FOR item IN SELECT jsonb_array_elements_text(saved -> 'settings') LOOP
        -- A path is a list, which a literal would make one name of. The role has chosen its text.
        command := format('ALTER ROLE %I SET %I %s', role, split_part(item, '=', 1), CASE WHEN item LIKE 'search\_path=%' THEN
            'TO ' || (SELECT coalesce(string_agg(quote_literal(coalesce(replace(name[1], '""', '"'), lower(name[2]))), ', '), quote_literal(''))
                      FROM regexp_matches(substr(item, 13), '"((?:[^"]|"")*)"|([^,\s]+)', 'g') AS name)
            ELSE 'TO ' || quote_literal(substr(item, strpos(item, '=') + 1)) END);
        EXECUTE command;
    END LOOP;
END
$$;

-- The views and tables that are built on a relation, each after those that it needs.
CREATE FUNCTION timecrypt._built_on(relation regclass) RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH RECURSIVE built(id, depth) AS (
        SELECT relation::oid, 0 UNION SELECT other, depth + 1 FROM built, LATERAL (
            SELECT ev_class FROM pg_depend d JOIN pg_rewrite r ON (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid)
            WHERE (d.refclassid, d.refobjid) IN (('pg_class'::regclass, id), ('pg_type'::regclass, (SELECT reltype FROM pg_class WHERE oid = id)))
            UNION SELECT conrelid FROM pg_constraint WHERE confrelid = id
            UNION SELECT inhrelid FROM pg_inherits WHERE inhparent = id) AS found(other)
        WHERE other NOT IN (id, relation) AND depth < 100)
    SELECT ARRAY(SELECT id::regclass::text FROM built WHERE depth > 0 GROUP BY id ORDER BY max(depth))
$$;

-- Removes a view or an encrypted table from this gateway alone. Nothing that keeps rows here goes with it, and
-- no change since `last_edit`.
CREATE FUNCTION timecrypt._remove(relation regclass, last_edit text) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp SET check_function_bodies = off AS $$
DECLARE
    options jsonb := (SELECT t.options FROM timecrypt._tables t WHERE id = relation);
BEGIN
    IF options IS NULL AND (SELECT relkind FROM pg_class WHERE oid = relation) <> 'v' THEN
        RAISE wrong_object_type USING MESSAGE = format('%s is in the way, and keeps its rows on this gateway', relation);
    ELSIF timecrypt._last_edit(relation) <> last_edit THEN
        RAISE serialization_failure USING MESSAGE = format('%s has just been changed here', relation);
    END IF;
    EXECUTE format('DROP %s %s', CASE WHEN options IS NULL THEN 'VIEW' ELSE 'FOREIGN TABLE' END, relation);
    PERFORM timecrypt._hide(options ->> 'server', options ->> 'table_name', false);
END
$$;

-- Makes a table that was restored from its dump this gateway's.
CREATE FUNCTION timecrypt._take_over(relation regclass) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own timecrypt._tables := (SELECT t FROM timecrypt._tables t WHERE id = relation);
BEGIN
    IF own.id IS NOT NULL THEN
        PERFORM timecrypt._run_as(own.owner, format('REFRESH MATERIALIZED VIEW %s', relation), true) FROM pg_class WHERE oid = relation AND relkind = 'm';
        PERFORM timecrypt.adopt(relation);
        -- The worker may have shown it under its name in the store.
        PERFORM timecrypt._remove(t.id, '-') FROM timecrypt._tables t
        WHERE t.id <> relation AND (t.server, t.options -> 'table_name') = (own.server, own.options -> 'table_name')
          AND timecrypt._last_edit(t.id) = '-' AND timecrypt._built_on(t.id) = '{}';
        PERFORM timecrypt._run_as(own.owner, format('SELECT timecrypt._bring_up(%s)', own.id::oid), false) WHERE NOT own.options ? 'bucket';
    END IF;
    -- An aggregate's rows whose view is yet to be restored are not what is left of one that was dropped.
    PERFORM timecrypt._set_option(rows, 'awaited', CASE WHEN view IS NULL THEN 'true' END) FROM timecrypt._aggregates
    WHERE relation IN (rows, view) AND (view IS NULL) <> options ? 'awaited';
END
$$;

-- Brings a restored table's columns and sequences up to what the store has.
CREATE FUNCTION timecrypt._bring_up(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = on AS $$
DECLARE
    serial record;
BEGIN
    PERFORM timecrypt._follow_columns(relation) FROM pg_class WHERE oid = relation AND relkind = 'r';
    FOR serial IN SELECT a.attname, s.seqrelid FROM pg_attribute a, pg_sequence s
                  WHERE a.attrelid = relation AND a.atttypid = ANY ('{int2,int4,int8}'::regtype[]) AND s.seqincrement > 0
                    AND has_sequence_privilege(s.seqrelid, 'UPDATE') AND (
                      s.seqrelid = pg_get_serial_sequence(relation::text, a.attname)::regclass OR EXISTS (
                          SELECT FROM pg_attrdef f JOIN pg_depend d ON (d.classid, d.objid) = ('pg_attrdef'::regclass, f.oid)
                          WHERE (f.adrelid, f.adnum, d.refobjid) = (relation, a.attnum, s.seqrelid))) LOOP
        EXECUTE format('SELECT setval($1, max(%1$I)) FROM %2$s HAVING max(%1$I) > coalesce(pg_sequence_last_value($1), 0)', serial.attname, relation)
        USING serial.seqrelid::regclass;
    END LOOP;
END
$$;

-- A role with tables here would take their rows with it.
CREATE FUNCTION timecrypt._remove_role(role name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET check_function_bodies = off AS $$
DECLARE
    id oid := (SELECT oid FROM pg_roles WHERE rolname = role AND NOT rolsuper);
    kept regclass := (SELECT min(oid) FROM pg_class WHERE relowner = id AND relkind IN ('r', 'm') AND relpersistence <> 't'
                      AND oid NOT IN (SELECT t.id FROM timecrypt._tables t));
BEGIN
    IF kept IS NOT NULL THEN
        RAISE dependent_objects_still_exist USING MESSAGE = format('the role "%s" owns %s, which keeps its rows on this gateway', role, kept);
    ELSIF id IS NOT NULL THEN
        EXECUTE format('DROP OWNED BY %1$I; DROP SERVER IF EXISTS %2$I CASCADE; DROP ROLE %1$I', role, 'store of ' || role);
        DELETE FROM timecrypt.followed WHERE owner = role;
        DELETE FROM timecrypt._hidden WHERE server = 'store of ' || role;
    END IF;
END
$$;
-- Privileges and policies as `timecrypt gateway` saves them. A dump only grants; these are restored by difference, so that what was
-- revoked on one gateway is revoked on all.

-- Those of a part. Each is `prefix GRANT privilege ON object TO grantee`.
CREATE FUNCTION timecrypt._privileges(part text) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH named AS (
        SELECT CASE WHEN part LIKE 'relation %' THEN to_regclass(substr(part, 10)) END AS relation,
               CASE WHEN part LIKE 'function %' THEN to_regprocedure(substr(part, 10)) END AS routine
    ), lists(prefix, object, columns, acl) AS (
        SELECT '', concat(CASE relkind WHEN 'S' THEN 'SEQUENCE ' END, oid::regclass), '',
               coalesce(relacl, acldefault(CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner))
        FROM pg_class, named WHERE oid = relation OR relkind = 'S' AND oid IN (
            SELECT objid FROM pg_depend WHERE (classid, refobjid) = ('pg_class'::regclass, relation) AND deptype IN ('a', 'i'))
        UNION ALL SELECT '', relation::text, format(' (%I)', attname), attacl FROM pg_attribute, named WHERE attrelid = relation AND NOT attisdropped
        UNION ALL SELECT '', 'ROUTINE ' || routine, '', coalesce(proacl, acldefault('f', proowner)) FROM pg_proc, named WHERE oid = routine
        UNION ALL SELECT '', format('DATABASE %I', datname), '', coalesce(datacl, acldefault('d', datdba)) FROM pg_database
        WHERE part = 'rest' AND datname = current_database()
        UNION ALL SELECT '', 'SCHEMA ' || oid::regnamespace, '', coalesce(nspacl, acldefault('n', nspowner)) FROM pg_namespace
        WHERE part = 'rest' AND timecrypt._is_users('pg_namespace', oid, oid)
        UNION ALL SELECT '', 'TYPE ' || oid::regtype, '', coalesce(typacl, acldefault('T', typowner)) FROM pg_type
        WHERE part = 'rest' AND oid >= 16384 AND timecrypt._is_users('pg_type', oid, typnamespace)
        UNION ALL SELECT concat('ALTER DEFAULT PRIVILEGES FOR ROLE ', r.oid::regrole, ' IN SCHEMA ' || nullif(defaclnamespace, 0)::regnamespace),
               objects, '', coalesce(defaclacl, acldefault(translate(kind, 'S', 's')::"char", r.oid))
        FROM pg_roles r CROSS JOIN unnest('{r,S,f,T,n}'::text[], '{TABLES,SEQUENCES,FUNCTIONS,TYPES,SCHEMAS}'::text[]) AS kinds(kind, objects)
        CROSS JOIN (VALUES (true), (false)) AS scopes(is_global)
        LEFT JOIN pg_default_acl ON (defaclrole, defaclobjtype::text, defaclnamespace = 0) = (r.oid, kind, is_global)
        WHERE part = 'rest' AND r.rolname !~ '^pg_' AND (is_global OR defaclacl IS NOT NULL)
    )
    SELECT to_jsonb(ARRAY(
        SELECT DISTINCT ARRAY[prefix, privilege_type || columns, object, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'),
                              CASE WHEN is_grantable THEN 'WITH GRANT OPTION' ELSE '' END]
        FROM lists, aclexplode(acl) WHERE grantee NOT IN (SELECT oid FROM pg_roles WHERE rolsuper AND oid <> 10) ORDER BY 1))
$$;

-- It leaves alone a schema, a type or a role that `saved` does not know of.
CREATE FUNCTION timecrypt._restore_privileges(part text, saved jsonb, only_revokes boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    item jsonb;
BEGIN
    FOR item IN SELECT jsonb_array_elements(timecrypt._privileges(part)) EXCEPT SELECT jsonb_array_elements(saved) LOOP
        CONTINUE WHEN part = 'rest' AND item ->> 0 !~ ' IN SCHEMA ' AND NOT jsonb_path_exists(saved, 'strict $[*] ? (@[0] == $p && @[2] == $o)',
                                                                                           jsonb_build_object('p', item -> 0, 'o', item -> 2));
        EXECUTE format('%s REVOKE %s ON %s FROM %s CASCADE', item ->> 0, item ->> 1, item ->> 2, item ->> 3);
    END LOOP;
    FOR item IN SELECT jsonb_array_elements(saved) EXCEPT SELECT jsonb_array_elements(timecrypt._privileges(part)) LOOP
        EXIT WHEN only_revokes;
        BEGIN
            EXECUTE format('%s GRANT %s ON %s TO %s %s', item ->> 0, item ->> 1, item ->> 2, item ->> 3, item ->> 4);
        EXCEPTION WHEN undefined_object OR invalid_schema_name THEN
            -- A type may need a function that is yet to come, and the rest is restored again after that.
            IF part <> 'rest' THEN RAISE; END IF;
        END;
    END LOOP;
END
$$;

-- Who owns a table, and which of its rows each role gets.
CREATE FUNCTION timecrypt._describe_policies(relation regclass) RETURNS jsonb
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object('schema', relnamespace::regnamespace::text, 'name', relname, 'owner', relowner::regrole::text,
        'enabled', relrowsecurity, 'forced', relforcerowsecurity, 'policies', ARRAY(
            SELECT format('CREATE POLICY %I ON %s AS %s FOR %s TO %s %s %s', polname, relation,
                CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
                CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE' WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
                (SELECT string_agg(name, ', ' ORDER BY name) FROM unnest(polroles) AS role, coalesce(nullif(role, 0)::regrole::text, 'PUBLIC') AS name),
                'USING (' || pg_get_expr(polqual, polrelid) || ')', 'WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')')
            FROM pg_policy WHERE polrelid = relation ORDER BY polname))
    FROM pg_class WHERE oid = relation
$$;

-- Gives a table the name and the owner of its twin on another gateway.
CREATE FUNCTION timecrypt._follow_twin(relation regclass, saved jsonb) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own pg_class := (SELECT c FROM pg_class c WHERE oid = relation);
BEGIN
    IF own.relname <> saved ->> 'name' THEN
        EXECUTE format('ALTER TABLE %s RENAME TO %I', relation, saved ->> 'name');
    END IF;
    IF own.relnamespace <> (saved ->> 'schema')::regnamespace THEN
        EXECUTE format('ALTER TABLE %s SET SCHEMA %s', relation, (saved ->> 'schema')::regnamespace);
    END IF;
    IF own.relowner <> (saved ->> 'owner')::regrole THEN
        EXECUTE format('ALTER TABLE %s OWNER TO %s', relation, (saved ->> 'owner')::regrole);
    END IF;
END
$$;

-- It locks the table only if there is a difference.
CREATE FUNCTION timecrypt._restore_policies(relation regclass, saved jsonb) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF timecrypt._describe_policies(relation) <> saved THEN
        PERFORM timecrypt._run_as(relowner, array_to_string(
            format('ALTER TABLE %s %s ROW LEVEL SECURITY, %s FORCE ROW LEVEL SECURITY', relation,
                   CASE saved ->> 'enabled' WHEN 'false' THEN 'DISABLE' ELSE 'ENABLE' END, CASE saved ->> 'forced' WHEN 'false' THEN 'NO' END)
            || ARRAY(SELECT format('DROP POLICY %I ON %s', polname, relation) FROM pg_policy WHERE polrelid = relation)
            || ARRAY(SELECT jsonb_array_elements_text(saved -> 'policies')), '; '), true)
        FROM pg_class WHERE oid = relation;
    END IF;
END
$$;

-- For a table that cannot be given the policies that it has on another gateway. With row security and no policy, a role gets no row.
CREATE FUNCTION timecrypt._close(relation regclass, saved jsonb) RETURNS void
LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT timecrypt._restore_policies(relation, own || jsonb_build_object('enabled', true, 'forced', saved -> 'forced', 'policies', '[]'::jsonb))
    FROM timecrypt._describe_policies(relation) AS own
    WHERE saved -> 'enabled' = 'true' AND own - '{schema,name,owner}'::text[] <> saved - '{schema,name,owner}'::text[]
$$;
-- Quantiles and statistics over time, under the names that TimescaleDB's Toolkit has for them.

CREATE TYPE timecrypt.bounds AS (count_low bigint, count_high bigint, sum_low float8, sum_high float8);
COMMENT ON TYPE timecrypt.bounds IS 'true bounds of the number and the sum of some values';

CREATE FUNCTION timecrypt._sketch_step(internal, float8) RETURNS internal
    AS 'MODULE_PATHNAME', 'sketch_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._weight_step(internal, text, timestamptz, float8) RETURNS internal
    AS 'MODULE_PATHNAME', 'weight_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._counter_step(internal, timestamptz, float8) RETURNS internal
    AS 'MODULE_PATHNAME', 'counter_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._word_step(internal, timestamptz, text) RETURNS internal
    AS 'MODULE_PATHNAME', 'word_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._number_step(internal, timestamptz, bigint) RETURNS internal
    AS 'MODULE_PATHNAME', 'number_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._join_courses(text[]) RETURNS text
    AS 'MODULE_PATHNAME', 'join_courses_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._of_sketch(text, text, float8) RETURNS float8[]
    AS 'MODULE_PATHNAME', 'of_sketch_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._of_course(text, text) RETURNS float8
    AS 'MODULE_PATHNAME', 'of_course_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._end_of_course(text, boolean) RETURNS timestamptz
    AS 'MODULE_PATHNAME', 'end_of_course_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

-- They go in the extension's schema, where queries look for Toolkit's, unless that has them already.
DO $do$
DECLARE
    home regnamespace := (SELECT extnamespace FROM pg_catalog.pg_extension WHERE extname OPERATOR(pg_catalog.=) 'timecrypt_fdw');
    item record;
BEGIN
    SET LOCAL search_path = pg_catalog, pg_temp;
    IF to_regtype(home || '.uddsketch') IS NOT NULL THEN
        RETURN;
    END IF;
    FOR item IN SELECT unnest('{uddsketch,timeweightsummary,countersummary,stateagg}'::text[]) AS type LOOP
        EXECUTE format($$
            CREATE TYPE %1$s.%2$s;
            CREATE FUNCTION timecrypt._%2$s_in(cstring) RETURNS %1$s.%2$s AS 'textin' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
            CREATE FUNCTION timecrypt._%2$s_out(%1$s.%2$s) RETURNS cstring AS 'textout' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
            CREATE FUNCTION timecrypt._%2$s_recv(internal) RETURNS %1$s.%2$s AS 'textrecv' LANGUAGE internal STABLE STRICT PARALLEL SAFE;
            CREATE FUNCTION timecrypt._%2$s_send(%1$s.%2$s) RETURNS bytea AS 'textsend' LANGUAGE internal STABLE STRICT PARALLEL SAFE;
            CREATE TYPE %1$s.%2$s (input = timecrypt._%2$s_in, output = timecrypt._%2$s_out, receive = timecrypt._%2$s_recv,
                                   send = timecrypt._%2$s_send, like = text);
            CREATE FUNCTION timecrypt._%2$s_final(internal) RETURNS %1$s.%2$s
                AS 'MODULE_PATHNAME', 'summary_final_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE$$, home, item.type);
    END LOOP;
    FOR item IN SELECT * FROM (VALUES
        ('percentile_agg(value float8)', 'sketch', 'uddsketch'),
        ('time_weight(method text, ts timestamptz, value float8)', 'weight', 'timeweightsummary'),
        ('counter_agg(ts timestamptz, value float8)', 'counter', 'countersummary'),
        ('state_agg(ts timestamptz, value text)', 'word', 'stateagg'),
        ('state_agg(ts timestamptz, value bigint)', 'number', 'stateagg')) AS aggregates(call, step, type) LOOP
        EXECUTE format('CREATE AGGREGATE %s.%s (sfunc = timecrypt._%s_step, stype = internal, finalfunc = timecrypt._%s_final, parallel = safe)',
                       home, item.call, item.step, item.type);
    END LOOP;
    EXECUTE format($$
        CREATE FUNCTION timecrypt._add_sketches(%1$s.uddsketch, %1$s.uddsketch) RETURNS %1$s.uddsketch
            AS 'MODULE_PATHNAME', 'add_sketches_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
        CREATE AGGREGATE %1$s.rollup(sketch %1$s.uddsketch) (sfunc = timecrypt._add_sketches, stype = %1$s.uddsketch, parallel = safe)$$, home);

    FOR item IN SELECT * FROM (VALUES
        ('timecrypt.approx_quantile(sketch @.uddsketch, fraction float8)', 'timecrypt.quantile',
         $$(SELECT ROW(q[1], q[2], q[3])::timecrypt.quantile FROM timecrypt._of_sketch(sketch::text, 'approx_quantile', fraction) AS q)$$),
        ('timecrypt.above(sketch @.uddsketch, threshold float8)', 'timecrypt.bounds',
         $$(SELECT ROW(b[1], b[2], b[3], b[4])::timecrypt.bounds FROM timecrypt._of_sketch(sketch::text, 'above', threshold) AS b)$$),
        ('timecrypt.below(sketch @.uddsketch, threshold float8)', 'timecrypt.bounds',
         $$(SELECT ROW(b[1], b[2], b[3], b[4])::timecrypt.bounds FROM timecrypt._of_sketch(sketch::text, 'below', threshold) AS b)$$),
        ('@.approx_percentile(percentile float8, sketch @.uddsketch)', 'float8', $$(timecrypt._of_sketch(sketch::text, 'approx_quantile', percentile))[1]$$),
        ('@.approx_percentile_array(percentiles float8[], sketch @.uddsketch)', 'float8[]',
         'ARRAY(SELECT @.approx_percentile(p, sketch) FROM unnest(percentiles) WITH ORDINALITY AS u(p, n) ORDER BY n)'),
        ('@.num_vals(sketch @.uddsketch)', 'float8', $$(timecrypt._of_sketch(sketch::text, 'num_vals', 0))[1]$$),
        ('@.mean(sketch @.uddsketch)', 'float8', $$(timecrypt._of_sketch(sketch::text, 'mean', 0))[1]$$),
        ('@.error(sketch @.uddsketch)', 'float8', $$(timecrypt._of_sketch(sketch::text, 'error', 0))[1]$$),
        ('@.approx_percentile_rank(value float8, sketch @.uddsketch)', 'float8',
         '(SELECT 0.5 + (b.count_low + b.count_high - a.count_low - a.count_high) / 4.0 / @.num_vals(sketch)
           FROM timecrypt.below(sketch, value) AS b, timecrypt.above(sketch, value) AS a)'),
        ('@.average(tws @.timeweightsummary)', 'float8', $$timecrypt._of_course(tws::text, 'average')$$),
        ($$@.integral(tws @.timeweightsummary, unit text DEFAULT 'second')$$, 'float8',
         $$timecrypt._of_course(tws::text, 'integral') / date_part('epoch', ('1 ' || unit)::interval)$$),
        ('@.delta(summary @.countersummary)', 'float8', $$timecrypt._of_course(summary::text, 'delta')$$),
        ('@.rate(summary @.countersummary)', 'float8', $$timecrypt._of_course(summary::text, 'rate')$$),
        ('@.time_delta(summary @.countersummary)', 'float8', $$timecrypt._of_course(summary::text, 'time_delta')$$),
        ('@.num_resets(summary @.countersummary)', 'bigint', $$timecrypt._of_course(summary::text, 'num_resets')$$),
        ('@.duration_in(agg @.stateagg, state text)', 'interval',
         $$justify_hours(coalesce(agg::text::jsonb ->> state, '0')::float8 * interval '1 microsecond')$$),
        ('@.duration_in(agg @.stateagg, state bigint)', 'interval', '@.duration_in(agg, state::text)')) AS own(call, result, body)
    UNION ALL SELECT replace(call, '#', type), replace(result, '#', type), replace(body, '#', type)
    FROM unnest('{timeweightsummary,countersummary}'::text[]) AS type, (VALUES
        ('@.first_val(summary @.#)', 'float8', $$timecrypt._of_course(summary::text, 'first_val')$$),
        ('@.last_val(summary @.#)', 'float8', $$timecrypt._of_course(summary::text, 'last_val')$$),
        ('@.first_time(summary @.#)', 'timestamptz', 'timecrypt._end_of_course(summary::text, false)'),
        ('@.last_time(summary @.#)', 'timestamptz', 'timecrypt._end_of_course(summary::text, true)'),
        ('timecrypt._join(summaries @.#[])', '@.#', 'timecrypt._join_courses(summaries::text[])::@.#')) AS shared(call, result, body) LOOP
        EXECUTE replace(format('CREATE FUNCTION %s RETURNS %s LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE RETURN %s', item.call, item.result, item.body),
                        '@', home::text);
    END LOOP;
    FOR item IN SELECT unnest('{timeweightsummary,countersummary}'::text[]) AS type LOOP
        EXECUTE format('CREATE AGGREGATE %1$s.rollup(summary %1$s.%2$s) (sfunc = array_append, stype = %1$s.%2$s[], finalfunc = timecrypt._join, parallel = safe)',
                       home, item.type);
    END LOOP;
END
$do$;
