-- Tells when someone has changed a relation's definition. `timecrypt gateway` then saves that in the store.
-- What the worker copies from the store is no news to another gateway, and must not replace what it has.

CREATE FUNCTION timecrypt._fingerprint(relation oid) RETURNS text
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT md5(concat_ws('|', c.oid, c.oid::regclass, c.relowner, c.relacl, c.reloptions, c.relrowsecurity, c.relforcerowsecurity,
        c.relam, c.relispartition, c.relispopulated,
        ARRAY(SELECT ROW(attname, atttypid, atttypmod, attcollation, attnotnull, attidentity, attgenerated, attacl)::text
              FROM pg_attribute WHERE attrelid = relation AND attnum > 0 ORDER BY attnum),
        ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = relation ORDER BY 1),
        ARRAY(SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = relation ORDER BY 1),
        ARRAY(SELECT adnum || pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = relation ORDER BY 1),
        ARRAY(SELECT tgenabled::text || pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = relation AND NOT tgisinternal ORDER BY 1),
        ARRAY(SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = relation ORDER BY 1),
        ARRAY(SELECT p::text FROM pg_policy p WHERE polrelid = relation ORDER BY 1),
        ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = relation ORDER BY 1),
        ARRAY(SELECT objsubid || description FROM pg_description WHERE (objoid, classoid) = (relation, 'pg_class'::regclass) ORDER BY 1),
        (SELECT s::text FROM pg_sequence s WHERE seqrelid = relation),
        (SELECT concat(options - '{gateway,revision,followed,refresh}'::text[], (options ->> 'refresh')::jsonb - 'next_start')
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
