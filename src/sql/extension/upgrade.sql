-- The store's part in bringing a table from format 1 to format 2. Its owner's client does the rest.

-- Gives a field the name that it would have had if its own had been reserved.
CREATE FUNCTION timecrypt._move_field_aside(t timecrypt.catalog, name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    subscript integer := array_position(t.columns, name);
    renaming text := format('RENAME %I TO field_%s', name, subscript - 1);
BEGIN
    EXECUTE format('ALTER TABLE %I.chunks %s', t.schema_name, renaming);
    UPDATE timecrypt.catalog SET columns[subscript] = 'field_' || subscript - 1 WHERE id = t.id;
    IF t.summed[subscript] THEN
        EXECUTE format('ALTER TABLE %I.digests %s', t.schema_name, renaming);
    END IF;
END
$$;

CREATE FUNCTION timecrypt.upgrade_table(table_id bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
    granted record;
BEGIN
    IF to_regclass(format('%I.nodes', t.schema_name)) IS NOT NULL THEN
        RETURN;
    END IF;
    EXECUTE format('LOCK TABLE %I.heads', t.schema_name);
    PERFORM timecrypt._move_field_aside(t, name) FROM unnest(t.columns) AS name WHERE name IN ('digests_proof', 'extremes_proof');
    EXECUTE format('ALTER TABLE %I.digests ADD digests_proof bytea, ADD extremes_proof bytea', t.schema_name);
    PERFORM timecrypt._as_owner(t, 'timecrypt._create_nodes(t.schema_name)');
    PERFORM timecrypt._as_owner(t, 'timecrypt._create_checkpoints(t.schema_name)');
    PERFORM timecrypt._as_owner(t, 'timecrypt._create_feeds(t.schema_name)');
    -- Release 0.1.0 did not note its checkpoints, so any size can be that of one.
    EXECUTE format('INSERT INTO %1$I.checkpoints
                    SELECT 1, count(*), coalesce((SELECT extract(epoch FROM max(time)) + 1 FROM %1$I.chunks), 0) FROM %1$I.history
                    HAVING count(*) > 0', t.schema_name);
    FOR granted IN SELECT a.privilege_type, CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END AS name
                   FROM pg_class c, aclexplode(c.relacl) a WHERE c.oid = format('%I.summaries', t.schema_name)::regclass LOOP
        EXECUTE format('GRANT %1$s ON %2$I.nodes, %2$I.tracks TO %3$s', granted.privilege_type, t.schema_name, granted.name);
        IF granted.privilege_type <> 'UPDATE' THEN
            EXECUTE format('GRANT %s ON %I.slabs TO %s', granted.privilege_type, t.schema_name, granted.name);
        END IF;
        IF granted.privilege_type = 'SELECT' THEN
            EXECUTE format('GRANT SELECT, INSERT ON %I.checkpoints TO %s', t.schema_name, granted.name);
        END IF;
    END LOOP;
    EXECUTE format('DROP TABLE %I.summaries', t.schema_name);
    PERFORM timecrypt.rebuild_rollups(table_id);
END
$$;
COMMENT ON FUNCTION timecrypt.upgrade_table IS 'gives a table of format 1 the relations of format 2';

CREATE FUNCTION timecrypt.clear_streams(table_id bytea, streams uuid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
SET timescaledb.max_tuples_decompressed_per_dml_transaction = 0 AS $$
BEGIN
    EXECUTE format('DELETE FROM %1$I.chunks WHERE stream = ANY ($1); DELETE FROM %1$I.digests WHERE stream = ANY ($1)',
                   (timecrypt._table(table_id)).schema_name)
    USING streams;
END
$$;
COMMENT ON FUNCTION timecrypt.clear_streams IS 'deletes the records of streams, for a batch that stores them again with their proofs';
