-- Moving records to their shards, while they are read and written.
--
-- begin_move sends new records to the new place, and has reads look in both. What is left in the old one
-- no longer changes, so copy_leaving needs no lock and can be repeated. end_move drops it. Only the first and
-- the last take locks, briefly, and they give way to whoever holds the table.

-- What is on its way: "coordinator" for the table's own relations, or else a partition's name, which no other move has.
CREATE FUNCTION timecrypt._leaving(t timecrypt.catalog) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce((SELECT 'coordinator' FROM pg_class WHERE relname = 'leaving_chunks' AND relkind = 'r'
                     AND relnamespace = to_regnamespace(quote_ident(t.schema_name))),
                    (SELECT partition::text FROM timecrypt.sharded, timecrypt._partitions('leaving_chunks_' || name) WHERE id = t.id))
$$;

CREATE FUNCTION timecrypt._leave_coordinator(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('LOCK TABLE %1$I.heads; ALTER TABLE %1$I.chunks RENAME TO leaving_chunks;
                    ALTER TABLE %1$I.digests RENAME TO leaving_digests;
                    TRUNCATE %1$I.placed; INSERT INTO %1$I.placed VALUES (now())', t.schema_name);
    PERFORM timecrypt._provide_shards(t.id);
    PERFORM timecrypt._show_shards(t);
END
$$;

CREATE FUNCTION timecrypt._drop_local_records(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('LOCK TABLE %1$I.heads; DROP TABLE %1$I.leaving_chunks; DROP TABLE %1$I.leaving_digests', t.schema_name);
    PERFORM timecrypt._show_shards(t);
END
$$;

-- A table leaves the coordinator in the very role that owns it, and its slots move in that of the store's owner.
-- Gives what is leaving, or NULL if there is nothing more that this role can move.
CREATE FUNCTION timecrypt.begin_move(table_id bytea) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '200ms' SET client_min_messages = warning AS $$
DECLARE
    t timecrypt.catalog;
    suffix text;
    slot timecrypt.slots;
    relation text;
    old regclass;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('timecrypt.move'), hashtext(encode(table_id, 'hex')));
    t := timecrypt._table(table_id);
    IF NOT timecrypt._owns_shards() THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = 'another copy of the coordinator may be using the shards';
    ELSIF NOT timecrypt._is_sharded(t) OR timecrypt._leaving(t) = 'coordinator' THEN
        IF pg_get_userbyid(timecrypt._owner(t)) <> current_user OR NOT EXISTS (SELECT FROM timecrypt.slots) THEN
            RETURN NULL;
        END IF;
        PERFORM timecrypt._leave_coordinator(timecrypt._own_table(table_id)) WHERE NOT timecrypt._is_sharded(t);
        RETURN 'coordinator';
    ELSIF NOT has_schema_privilege('timecrypt_shards', 'CREATE') THEN
        RETURN NULL;
    END IF;

    SELECT name INTO suffix FROM timecrypt.sharded WHERE id = table_id;
    SELECT s.* INTO slot FROM timecrypt._partitions('chunks_' || suffix) p JOIN timecrypt.slots s USING (remainder)
    WHERE p.shard <> s.shard ORDER BY remainder LIMIT 1;
    IF FOUND AND timecrypt._leaving(t) IS NULL THEN
        EXECUTE format('LOCK TABLE ONLY timecrypt_shards.chunks_%1$s, ONLY timecrypt_shards.leaving_chunks_%1$s,
                                   ONLY timecrypt_shards.digests_%1$s, ONLY timecrypt_shards.leaving_digests_%1$s', suffix);
        -- With the columns that it has now.
        t := timecrypt._table(table_id);
        FOREACH relation IN ARRAY '{chunks,digests}'::text[] LOOP
            SELECT partition INTO old FROM timecrypt._partitions(relation || '_' || suffix) WHERE remainder = slot.remainder;
            EXECUTE format('ALTER TABLE timecrypt_shards.%1$s DETACH PARTITION %2$s;
                            ALTER TABLE timecrypt_shards.leaving_%1$s ATTACH PARTITION %2$s FOR VALUES WITH (MODULUS %3$s, REMAINDER %4$s)',
                           relation || '_' || suffix, old, (SELECT count(*) FROM timecrypt.slots), slot.remainder);
            PERFORM timecrypt._add_partition(t, relation, slot);
        END LOOP;
    END IF;
    RETURN timecrypt._leaving(t);
END
$$;
COMMENT ON FUNCTION timecrypt.begin_move IS 'has the next part of a table that is not on its shard take its new records there';

-- Touching a role's relations can run its code.
CREATE FUNCTION timecrypt._check_mover(t timecrypt.catalog, leaving text) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF leaving = 'coordinator' AND pg_get_userbyid(timecrypt._owner(t)) <> current_user THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of encrypted table "%s"', t.name);
    END IF;
END
$$;

CREATE FUNCTION timecrypt.copy_leaving(table_id bytea, leaving text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_async_append = off AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    pattern text := CASE leaving WHEN 'coordinator' THEN quote_ident(t.schema_name) || '.%s'
                    ELSE (SELECT 'timecrypt_shards.%s_' || name FROM timecrypt.sharded WHERE id = table_id) END;
    relation text;
BEGIN
    PERFORM timecrypt._check_mover(t, leaving);
    -- This keeps new columns out, and then looks for those that have come.
    EXECUTE format('LOCK TABLE %s IN ROW EXCLUSIVE MODE', format(pattern, 'chunks'));
    t := timecrypt._table(table_id);
    FOREACH relation IN ARRAY '{chunks,digests}'::text[] LOOP
        EXIT WHEN timecrypt._leaving(t) IS DISTINCT FROM leaving;
        EXECUTE format('INSERT INTO %s (%s) SELECT %2$s FROM %s ON CONFLICT DO NOTHING', format(pattern, relation),
                       timecrypt._column_list(t, relation), format(pattern, 'leaving_' || relation));
    END LOOP;
END
$$;
COMMENT ON FUNCTION timecrypt.copy_leaving IS 'copies the records that are leaving';

-- "copied" is a transaction that began after the copy had committed. One that is older may have a snapshot of the new
-- shard without the copy, so until those have ended this does nothing, and gives false.
CREATE FUNCTION timecrypt.end_move(table_id bytea, leaving text, copied xid8) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '200ms' SET client_min_messages = warning AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    suffix text := (SELECT name FROM timecrypt.sharded WHERE id = table_id);
    p record;
BEGIN
    PERFORM timecrypt._check_mover(t, leaving);
    IF timecrypt._horizon() >= age(copied::xid) THEN
        RETURN false;
    END IF;
    PERFORM pg_advisory_xact_lock(hashtext('timecrypt.move'), hashtext(encode(table_id, 'hex')));
    IF timecrypt._leaving(t) IS DISTINCT FROM leaving THEN
        RETURN true;
    ELSIF leaving = 'coordinator' THEN
        PERFORM timecrypt._drop_local_records(t);
        RETURN true;
    END IF;
    FOR p IN SELECT * FROM timecrypt._partitions('leaving_chunks_' || suffix)
             UNION ALL SELECT * FROM timecrypt._partitions('leaving_digests_' || suffix) LOOP
        EXECUTE format('DROP FOREIGN TABLE %s', p.partition);
        INSERT INTO timecrypt.abandoned VALUES (p.shard, p.remote);
    END LOOP;
    RETURN true;
END
$$;
COMMENT ON FUNCTION timecrypt.end_move IS 'drops the records that have been copied';

CREATE VIEW timecrypt.unbalanced AS
SELECT t.name, pg_catalog.pg_get_userbyid(timecrypt._owner(t)) AS owner, t.id FROM timecrypt.catalog t
WHERE EXISTS (SELECT FROM timecrypt.slots) AND (timecrypt._leaving(t) IS NOT NULL OR EXISTS (
    SELECT remainder, shard FROM timecrypt.slots
    EXCEPT SELECT p.remainder, p.shard FROM timecrypt.sharded s, timecrypt._partitions('chunks_' || s.name) p WHERE s.id = t.id));
COMMENT ON VIEW timecrypt.unbalanced IS 'the tables with records that are not on their shards yet';
GRANT SELECT ON timecrypt.unbalanced TO PUBLIC;
