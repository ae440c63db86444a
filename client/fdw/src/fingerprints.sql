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
