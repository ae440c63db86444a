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
