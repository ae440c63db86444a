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
