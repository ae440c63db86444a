-- Backups without a superuser.
--
-- pg_dump refuses an ordinary role any table with row security, and only a superuser can restore
-- TimescaleDB's catalog. So rows leave through a function, and return through the table "restore",
-- which keeps none: its trigger puts each where it belongs, with the caller's own privileges.

CREATE TABLE timecrypt.restore (part text NOT NULL, content jsonb NOT NULL, CONSTRAINT needs_its_trigger CHECK (false));
COMMENT ON TABLE timecrypt.restore IS 'takes the rows that timecrypt.backup() gave';
GRANT SELECT, INSERT ON timecrypt.restore TO PUBLIC;

-- The store's tables in which each role has rows of its own.
CREATE FUNCTION timecrypt._shared_parts() RETURNS text[]
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT '{catalog,tombstones,lineages,groups,contributions,column_keys,reader_keys,share_tokens}'::text[]
$$;

-- The relations of an encrypted table that cannot be computed from the others.
CREATE FUNCTION timecrypt._table_parts() RETURNS text[]
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT '{directory,tokens,heads,batches,queued,history,tree,pieces,chunks,digests,nodes,tracks,slabs,checkpoints,images,pages}'::text[]
$$;

CREATE FUNCTION timecrypt._shared_rows() RETURNS TABLE (part text, content jsonb)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET row_security = on AS $$
DECLARE
    relation text;
BEGIN
    FOREACH relation IN ARRAY timecrypt._shared_parts() LOOP
        RETURN QUERY EXECUTE format('SELECT $1, to_jsonb("-") FROM timecrypt.%I AS "-"', relation) USING relation;
    END LOOP;
END
$$;

-- Only the caller's own tables, since reading another role's relations could run that role's code.
CREATE FUNCTION timecrypt.backup() RETURNS TABLE (part text, content jsonb)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET row_security = on SET jit = off SET bytea_output = hex AS $$
DECLARE
    t timecrypt.catalog;
    relation text;
BEGIN
    PERFORM timecrypt._is_ready();
    RETURN QUERY SELECT 'format', to_jsonb(1);
    RETURN QUERY SELECT s.part, s.content - 'role' FROM timecrypt._shared_rows() s WHERE s.content ->> 'role' = current_user;
    FOR t IN SELECT * FROM timecrypt.catalog c WHERE pg_get_userbyid(timecrypt._owner(c)) = current_user ORDER BY c.schema_name LOOP
        PERFORM timecrypt._check_snapshot(t);
        RETURN QUERY SELECT 'table', to_jsonb(t);
        RETURN QUERY SELECT 'access', jsonb_build_object('role', pg_get_userbyid(a.grantee), 'access',
                                CASE WHEN bool_or(a.privilege_type = 'INSERT') THEN 'append' ELSE 'read' END)
                     FROM pg_class c, aclexplode(c.relacl) a
                     WHERE c.oid = format('%I.heads', t.schema_name)::regclass AND a.grantee NOT IN (0, c.relowner)
                     GROUP BY a.grantee;
        FOREACH relation IN ARRAY timecrypt._table_parts() LOOP
            -- A table of format 1 has none.
            CONTINUE WHEN relation IN ('nodes', 'tracks', 'slabs', 'checkpoints') AND to_regclass(format('%I.nodes', t.schema_name)) IS NULL;
            RETURN QUERY EXECUTE format('SELECT $1, to_jsonb("-") FROM %s AS "-" %s', timecrypt._rows_to_keep(t, relation),
                                        CASE relation WHEN 'queued' THEN 'ORDER BY id' END) USING relation;
        END LOOP;
    END LOOP;
    RETURN QUERY SELECT 'end', to_jsonb(true);
END
$$;
COMMENT ON FUNCTION timecrypt.backup IS 'all that the calling role keeps in the store, as rows for timecrypt.restore';

-- From a backup's first row to its last, the setting timecrypt.restoring is "started" or the id of the
-- table that is being filled. pg_dump's rows are those of the shared parts alone, and do not set it.
CREATE FUNCTION timecrypt._restore_row() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = on SET jit = off AS $$
DECLARE
    state text := coalesce(current_setting('timecrypt.restoring', true), '');
    t timecrypt.catalog;
BEGIN
    IF TG_LEVEL = 'STATEMENT' THEN
        IF state <> '' THEN
            RAISE bad_copy_file_format USING MESSAGE = 'the backup is cut short', DETAIL = 'Nothing was restored.';
        END IF;
        RETURN NULL;
    ELSIF state NOT IN ('', 'started') THEN
        t := timecrypt._table(decode(state, 'hex'));
    END IF;

    IF NEW.part IN ('table', 'end') AND t.id IS NOT NULL THEN
        PERFORM timecrypt._complete_restore(t);
    END IF;
    IF NEW.part IN ('images', 'pages') AND timecrypt._is_stock() THEN
        -- They are copies of the table, for oblivious queries.
        RETURN NULL;
    ELSIF NEW.part = 'heads' AND NEW.content -> 'spans' = 'null' AND timecrypt._is_stock() THEN
        RAISE feature_not_supported USING MESSAGE = format('"%s" has the format of release 0.1.0', t.name),
            HINT = 'Run timecrypt upgrade at its old store, and back it up again.';
    ELSIF NEW.part = ANY (timecrypt._shared_parts()) THEN
        EXECUTE format('INSERT INTO timecrypt.%1$I SELECT * FROM jsonb_populate_record(NULL::timecrypt.%1$I, $1)
                        ON CONFLICT DO NOTHING', NEW.part)
        USING jsonb_build_object('role', current_user) || NEW.content;
    ELSIF NEW.part = 'format' AND NEW.content <> to_jsonb(1) THEN
        RAISE feature_not_supported USING MESSAGE = 'the backup has a newer format', HINT = 'Upgrade pg_timecrypt.';
    ELSIF NEW.part = 'format' AND state = '' THEN
        PERFORM set_config('timecrypt.restoring', 'started', true);
    ELSIF NEW.part = 'end' AND state <> '' THEN
        PERFORM set_config('timecrypt.restoring', '', true);
    ELSIF NEW.part = 'table' AND state <> '' THEN
        t := jsonb_populate_record(t, NEW.content);
        PERFORM timecrypt.create_table(t.id, t.name, t.owner_key, t.salt, t.window_seconds, t.columns[2:], t.summed[2:]);
        DELETE FROM timecrypt.tombstones WHERE id = t.id;
        PERFORM set_config('timecrypt.restoring', encode(t.id, 'hex'), true);
    ELSIF NEW.part = 'access' AND t.id IS NOT NULL THEN
        IF EXISTS (SELECT FROM pg_roles WHERE rolname = NEW.content ->> 'role') THEN
            PERFORM timecrypt.set_access(t.id, (NEW.content ->> 'role')::name, NEW.content ->> 'access');
        ELSE
            RAISE WARNING 'role "%" had access to "%", and does not exist here', NEW.content ->> 'role', t.name;
        END IF;
    ELSIF NEW.part = 'queued' AND t.id IS NOT NULL THEN
        EXECUTE format('INSERT INTO %I.queued (nonce) VALUES ($1)', t.schema_name) USING (NEW.content ->> 'nonce')::bytea;
    ELSIF NEW.part = ANY (timecrypt._table_parts()) AND t.id IS NOT NULL THEN
        EXECUTE format('INSERT INTO %1$I.%2$I SELECT * FROM jsonb_populate_record(NULL::%1$I.%2$I, $1)', t.schema_name, NEW.part)
        USING NEW.content;
    ELSE
        RAISE bad_copy_file_format USING MESSAGE = format('a row of the part "%s" is out of place', NEW.part),
            HINT = 'Restore all rows that timecrypt.backup() gave, in their order.';
    END IF;
    RETURN NULL;
END
$$;
CREATE TRIGGER pass_on BEFORE INSERT ON timecrypt.restore FOR EACH ROW EXECUTE FUNCTION timecrypt._restore_row();
CREATE TRIGGER check_end AFTER INSERT ON timecrypt.restore FOR EACH STATEMENT EXECUTE FUNCTION timecrypt._restore_row();
