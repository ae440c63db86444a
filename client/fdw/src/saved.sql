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
