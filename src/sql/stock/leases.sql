-- Only one coordinator may delete from the shards. A restored copy of it has the same addresses and passwords, and
-- what is dead for one of the two may be live for the other.
--
-- Most copies differ in what _coordinator gives. A snapshot of a disk does not, so each shard also keeps a lease that
-- its coordinator replaces as it goes. One that finds a lease which is not its own ends it, for both. Dead records
-- are kept for long enough that this comes first.

CREATE FUNCTION timecrypt._coordinator() RETURNS text LANGUAGE sql STABLE
RETURN format('%s %s %s', (pg_control_system()).system_identifier, (pg_control_checkpoint()).timeline_id,
              (SELECT oid FROM pg_database WHERE datname = current_database()));

CREATE FUNCTION timecrypt._owns_shards() RETURNS boolean
LANGUAGE sql STABLE RETURN NOT EXISTS (SELECT FROM timecrypt.shards WHERE lease IS NULL OR coordinator <> timecrypt._coordinator());

-- What was given up after this may be live in a standby or a backup of the coordinator.
CREATE FUNCTION timecrypt._long_dead() RETURNS timestamptz
LANGUAGE sql STABLE RETURN now() - (SELECT max(keep_garbage) FROM timecrypt.settings);

-- A shard commits first, so it may have the next lease already.
CREATE FUNCTION timecrypt.tend_shards() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s timecrypt.shards;
    held uuid;
    statement text;
BEGIN
    FOR s IN SELECT * FROM timecrypt.shards WHERE lease IS NOT NULL AND coordinator = timecrypt._coordinator()
             AND renewed <= now() - (now() - timecrypt._long_dead()) / 60 ORDER BY number FOR NO KEY UPDATE SKIP LOCKED LOOP
        PERFORM timecrypt._note_use_of_shards();
        EXECUTE format('UPDATE timecrypt_shards.leases_%s SET lease = CASE WHEN lease IN ($1, $2) THEN $2 END
                        WHERE tenant = $3 RETURNING lease', s.number)
        INTO held USING s.lease, s.next_lease, s.tenant;
        UPDATE timecrypt.shards SET lease = held, next_lease = DEFAULT, renewed = now() WHERE number = s.number;
    END LOOP;
    IF NOT timecrypt._owns_shards() THEN
        RETURN false;
    END IF;
    FOR s IN SELECT * FROM timecrypt.shards WHERE number IN (SELECT shard FROM timecrypt.abandoned WHERE since <= timecrypt._long_dead())
             ORDER BY number FOR NO KEY UPDATE SKIP LOCKED LOOP
        WITH taken AS (DELETE FROM timecrypt.abandoned WHERE shard = s.number AND since <= timecrypt._long_dead() RETURNING relation)
        SELECT 'DROP TABLE IF EXISTS ' || string_agg('timecrypt_records.' || relation, ', ') INTO statement FROM taken;
        PERFORM timecrypt._on_shard(s.number, statement) WHERE statement IS NOT NULL;
    END LOOP;
    RETURN true;
END
$$;
COMMENT ON FUNCTION timecrypt.tend_shards IS 'renews the leases, drops what is left of tables and moves, and says whether it may';
