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
