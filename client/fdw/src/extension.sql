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

-- Fails if one of these relations is in an encrypted schema and would keep its rows elsewhere than
-- in a store.
CREATE FUNCTION timecrypt._refuse_plaintext(relations oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    plain regclass;
BEGIN
    SELECT c.oid INTO plain FROM pg_class c JOIN timecrypt._encrypted_schemas s ON s.id = c.relnamespace
    WHERE c.oid = ANY (relations) AND c.relkind IN ('r', 'p', 'm', 'f') AND NOT EXISTS (
        SELECT FROM pg_foreign_table t JOIN pg_foreign_server v ON v.oid = t.ftserver
        JOIN pg_foreign_data_wrapper w ON w.oid = v.srvfdw WHERE t.ftrelid = c.oid AND w.fdwname = 'timecrypt_fdw');
    IF FOUND THEN
        RAISE feature_not_supported USING MESSAGE = format('%s would be a plaintext table in an encrypted schema', plain),
            HINT = 'Make an encrypted table with CREATE TABLE and fill it with INSERT, or use another schema.';
    END IF;
END
$$;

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

CREATE FUNCTION timecrypt.encrypt_schema(schema regnamespace, server name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_foreign_server v JOIN pg_foreign_data_wrapper w ON w.oid = v.srvfdw
                   WHERE v.srvname = encrypt_schema.server AND w.fdwname = 'timecrypt_fdw') THEN
        RAISE undefined_object USING MESSAGE = format('timecrypt_fdw has no server "%s"', server);
    END IF;
    PERFORM timecrypt._lock_schemas();
    INSERT INTO timecrypt.encrypted_schemas VALUES ((SELECT nspname FROM pg_namespace WHERE oid = schema), server)
    ON CONFLICT ON CONSTRAINT encrypted_schemas_pkey DO UPDATE SET server = excluded.server;
    PERFORM timecrypt._refuse_plaintext(ARRAY(SELECT oid FROM pg_class WHERE relnamespace = schema));
END
$$;
COMMENT ON FUNCTION timecrypt.encrypt_schema IS 'makes CREATE TABLE in a schema create encrypted tables on a server';

-- The backstop for whatever the library's hook does not translate or refuse.
CREATE FUNCTION timecrypt._after_ddl() RETURNS event_trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM timecrypt._refuse_plaintext(ARRAY(
        SELECT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_class'::regclass));
END
$$;
CREATE EVENT TRIGGER timecrypt_refuse_plaintext ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE MATERIALIZED VIEW', 'CREATE FOREIGN TABLE',
                 'IMPORT FOREIGN SCHEMA', 'ALTER TABLE', 'ALTER MATERIALIZED VIEW', 'ALTER FOREIGN TABLE')
    EXECUTE FUNCTION timecrypt._after_ddl();
ALTER EVENT TRIGGER timecrypt_refuse_plaintext ENABLE ALWAYS;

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
