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
