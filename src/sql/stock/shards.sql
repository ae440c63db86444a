-- Shards: other servers that keep the chunks and digests, as hash partitions by stream under postgres_fdw.
--
-- Whoever owns a foreign table can point it at any table of its shard. So the store's owner has them all, in the
-- schema timecrypt_shards, and a table's role gets the views "chunks" and "digests" on its own. It also gets
-- "leaving_chunks" and "leaving_digests", with the records that have yet to be copied to where new ones go.

CREATE SCHEMA timecrypt_shards;
GRANT USAGE ON SCHEMA timecrypt_shards TO PUBLIC;

CREATE TABLE timecrypt.shards (
    number integer PRIMARY KEY,
    token uuid NOT NULL UNIQUE,
    address text NOT NULL,
    -- These tell the coordinator that added it from a copy; see leases.sql.
    coordinator text NOT NULL,
    tenant uuid NOT NULL DEFAULT gen_random_uuid(),
    lease uuid,
    next_lease uuid NOT NULL DEFAULT gen_random_uuid(),
    renewed timestamptz
);
COMMENT ON TABLE timecrypt.shards IS 'the servers that keep records; each is the foreign server shard_NUMBER';

CREATE TABLE timecrypt.slots (remainder integer PRIMARY KEY, shard integer NOT NULL REFERENCES timecrypt.shards);
COMMENT ON TABLE timecrypt.slots IS 'the shard on which each hash partition belongs';

CREATE TABLE timecrypt.sharded (
    id bytea PRIMARY KEY,
    name text NOT NULL UNIQUE DEFAULT left(replace(gen_random_uuid()::text, '-', ''), 24)
);
COMMENT ON TABLE timecrypt.sharded IS 'the tables that are on shards, with what the names of their relations end in';

CREATE TABLE timecrypt.abandoned (shard integer NOT NULL, relation text NOT NULL, since timestamptz NOT NULL DEFAULT now());
COMMENT ON TABLE timecrypt.abandoned IS 'the relations on shards that are to be dropped';

CREATE TABLE timecrypt.settings AS SELECT interval '1 hour' AS keep_garbage;
COMMENT ON TABLE timecrypt.settings IS 'how long shards keep dead records, and so how far back the coordinator can go';

GRANT SELECT ON timecrypt.shards, timecrypt.slots, timecrypt.sharded, timecrypt.abandoned, timecrypt.settings TO PUBLIC;

CREATE FUNCTION timecrypt._is_sharded(t timecrypt.catalog) RETURNS boolean
LANGUAGE sql STABLE RETURN EXISTS (SELECT FROM timecrypt.sharded WHERE id = t.id);

-- It commits just before this transaction does.
CREATE FUNCTION timecrypt._on_shard(shard integer, statement text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM timecrypt._note_use_of_shards();
    EXECUTE format('INSERT INTO timecrypt_shards.statements_%s VALUES ($1)', shard) USING statement;
END
$$;

-- A transaction keeps the snapshot of a shard that it first took, also where the coordinator's moves on.
CREATE FUNCTION timecrypt._note_use_of_shards() RETURNS pg_snapshot
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT set_config('timecrypt.shards_since', coalesce(nullif(current_setting('timecrypt.shards_since', true), ''),
                                                         pg_current_snapshot()::text), true)::pg_snapshot
$$;

CREATE FUNCTION timecrypt._check_shards_have(transactions xid8[]) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    since pg_snapshot := timecrypt._note_use_of_shards();
BEGIN
    IF EXISTS (SELECT FROM unnest(transactions) AS written WHERE written IS DISTINCT FROM pg_current_xact_id_if_assigned()
               AND pg_visible_in_snapshot(written, pg_current_snapshot()) AND NOT pg_visible_in_snapshot(written, since)) THEN
        RAISE serialization_failure USING MESSAGE = 'a stream has changed since this transaction first used the shards';
    END IF;
    RETURN true;
END
$$;

-- The names of a relation's columns after its key, and their types.
CREATE FUNCTION timecrypt._record_columns(t timecrypt.catalog, relation text) RETURNS TABLE (name text, type text)
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT name, type FROM (VALUES ('chunks', 'link', 'bytea'), ('digests', 'extremes', 'bytea[]'),
                                   ('digests', 'digests_proof', 'bytea'), ('digests', 'extremes_proof', 'bytea')) AS own(of, name, type)
    WHERE of = relation
    UNION ALL SELECT name, 'bytea' FROM unnest(t.columns, t.summed) AS c(name, summed)
    WHERE name IS NOT NULL AND (summed OR relation = 'chunks')
$$;

CREATE FUNCTION timecrypt._column_list(t timecrypt.catalog, relation text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN (SELECT 'time, stream, chain, seq, ' || string_agg(quote_ident(name), ', ') FROM timecrypt._record_columns(t, relation));

CREATE FUNCTION timecrypt._key_columns() RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'time timestamptz NOT NULL, stream uuid NOT NULL, chain bigint NOT NULL, seq bigint NOT NULL';

-- The partitions of a relation in timecrypt_shards.
CREATE FUNCTION timecrypt._partitions(parent text) RETURNS TABLE (partition regclass, remainder integer, shard integer, remote text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT c.oid::regclass, part[2]::integer, part[3]::integer, part[1]
    FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid, regexp_match(c.relname, '^(.*_([0-9]+))_on_([0-9]+)$') AS part
    WHERE inhparent = to_regclass('timecrypt_shards.' || parent) ORDER BY 2
$$;

-- The SQL that gives a table on a shard all columns that it lacks. Ciphertext does not compress.
CREATE FUNCTION timecrypt._widening(t timecrypt.catalog, relation text, remote text) RETURNS text
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('ALTER TABLE timecrypt_records.%1$s %2$s; ALTER TABLE timecrypt_records.%1$s %3$s;', remote,
                  string_agg(format('ADD IF NOT EXISTS %I %s', name, type), ', '), string_agg(format('ALTER %I SET STORAGE EXTERNAL', name), ', '))
    FROM timecrypt._record_columns(t, relation)
$$;

CREATE FUNCTION timecrypt._add_partition(t timecrypt.catalog, relation text, slot timecrypt.slots) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parent text := (SELECT format('%s_%s', relation, name) FROM timecrypt.sharded WHERE id = t.id);
    remote text := format('%s_%s', parent, slot.remainder);
BEGIN
    PERFORM timecrypt._on_shard(slot.shard, format(
        'CREATE TABLE IF NOT EXISTS timecrypt_records.%s (%s, PRIMARY KEY (stream, time, seq, chain)) WITH (toast_tuple_target = 8160); %s',
        remote, timecrypt._key_columns(), timecrypt._widening(t, relation, remote)));
    EXECUTE format($sql$CREATE FOREIGN TABLE timecrypt_shards.%1$s_on_%2$s PARTITION OF timecrypt_shards.%3$s
                        FOR VALUES WITH (MODULUS %4$s, REMAINDER %5$s) SERVER shard_%2$s
                        OPTIONS (schema_name 'timecrypt_records', table_name %1$L)$sql$,
                   remote, slot.shard, parent, (SELECT count(*) FROM timecrypt.slots), slot.remainder);
END
$$;

-- Unlike to_regclass, this needs no access to the schema.
CREATE FUNCTION timecrypt._has_relation(t timecrypt.catalog, relation name) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE (nspname, relname) = (t.schema_name, relation));

-- The session's role may be an administrator's that runs another's code, so its callers also ask for a state of the
-- table that only its owner can bring about.
CREATE FUNCTION timecrypt._check_caller_owns(t timecrypt.catalog, is_asked_for boolean) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (is_asked_for AND pg_has_role(session_user, timecrypt._owner(t), 'MEMBER')) IS NOT TRUE THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of encrypted table "%s"', t.name);
    END IF;
END
$$;

-- Gives a table its relations on the shards, or gives those its new columns. It touches nothing of the table's role.
CREATE FUNCTION timecrypt._provide_shards(table_id bytea) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    is_new boolean;
    suffix text;
    relation text;
    parent text;
BEGIN
    PERFORM timecrypt._check_caller_owns(t, timecrypt._has_relation(t, 'leaving_chunks'));
    INSERT INTO timecrypt.sharded (id) VALUES (table_id) ON CONFLICT DO NOTHING;
    is_new := FOUND;
    SELECT name INTO suffix FROM timecrypt.sharded WHERE id = table_id;
    FOREACH relation IN ARRAY '{chunks,digests}'::text[] LOOP
        FOREACH parent IN ARRAY ARRAY[format('%s_%s', relation, suffix), format('leaving_%s_%s', relation, suffix)] LOOP
            IF is_new THEN
                EXECUTE format('CREATE TABLE timecrypt_shards.%1$s (%2$s) PARTITION BY HASH (stream);
                                GRANT SELECT, INSERT, UPDATE, DELETE ON timecrypt_shards.%1$s TO %3$s',
                               parent, timecrypt._key_columns(), timecrypt._owner(t)::regrole);
            END IF;
            EXECUTE (SELECT format('ALTER TABLE timecrypt_shards.%s %s', parent, string_agg(format('ADD IF NOT EXISTS %I %s', name, type), ', '))
                     FROM timecrypt._record_columns(t, relation));
            PERFORM timecrypt._on_shard(shard, string_agg(timecrypt._widening(t, relation, remote), ' '))
            FROM timecrypt._partitions(parent) GROUP BY shard;
        END LOOP;
        PERFORM timecrypt._add_partition(t, relation, slots) FROM timecrypt.slots WHERE is_new;
    END LOOP;
END
$$;

-- What is on the shards stays until the transaction that dropped the table is known to have committed.
CREATE FUNCTION timecrypt._abandon_shards(table_id bytea) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    suffix text;
    parent text;
BEGIN
    PERFORM timecrypt._check_caller_owns(t, NOT timecrypt._has_relation(t, 'heads'));
    DELETE FROM timecrypt.sharded WHERE id = table_id RETURNING name INTO STRICT suffix;
    FOREACH parent IN ARRAY '{chunks_,digests_,leaving_chunks_,leaving_digests_}'::text[] LOOP
        INSERT INTO timecrypt.abandoned SELECT shard, remote FROM timecrypt._partitions(parent || suffix);
        EXECUTE format('DROP TABLE timecrypt_shards.%s', parent || suffix);
    END LOOP;
END
$$;

-- Makes or widens the table's views, but for those whose names its own tables still have.
CREATE FUNCTION timecrypt._show_shards(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    relation text;
    granted record;
BEGIN
    FOREACH relation IN ARRAY '{chunks,digests,leaving_chunks,leaving_digests}'::text[] LOOP
        CONTINUE WHEN (SELECT relkind = 'r' FROM pg_class WHERE oid = to_regclass(format('%I.%I', t.schema_name, relation)));
        EXECUTE format('CREATE OR REPLACE VIEW %I.%I AS TABLE timecrypt_shards.%2$s_%s', t.schema_name, relation,
                       (SELECT name FROM timecrypt.sharded WHERE id = t.id));
        EXECUTE format('ALTER VIEW %I.%I OWNER TO %s', t.schema_name, relation, timecrypt._owner(t)::regrole);
        FOR granted IN SELECT a.privilege_type, CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END AS name
                       FROM pg_class c, aclexplode(c.relacl) a WHERE c.oid = format('%I.nodes', t.schema_name)::regclass
                       AND (a.privilege_type = 'SELECT' OR a.privilege_type IN ('INSERT', 'DELETE') AND relation !~ '^leaving') LOOP
            EXECUTE format('GRANT %s ON %I.%I TO %s', granted.privilege_type, t.schema_name, relation, granted.name);
        END LOOP;
    END LOOP;
END
$$;

-- Adds a shard and gives it its share of the slots, or gives a known one new options. It also takes the shard
-- over from another copy of this coordinator.
CREATE FUNCTION timecrypt.add_shard(shard_token uuid, shard_address text, server_options text, user_options text,
                                    may_replace boolean) RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    all_slots constant integer := 12;
    tuning constant text := $sql$async_capable 'true', parallel_commit 'true', batch_size '500', fetch_size '1000',
                                 options '-c synchronous_commit=on -c statement_timeout=0'$sql$;
    shard_number integer;
    old text;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('timecrypt.add_shard'));
    SELECT number, address INTO shard_number, old FROM timecrypt.shards WHERE token = shard_token;
    IF old <> shard_address AND NOT may_replace THEN
        RAISE duplicate_object USING MESSAGE = format('that database is shard_%s, or a copy of it', shard_number),
            DETAIL = format('The store has it at %s. A copy lacks what has been written since it was made.', old);
    ELSIF FOUND THEN
        UPDATE timecrypt.shards SET address = shard_address, coordinator = timecrypt._coordinator() WHERE number = shard_number;
        SELECT string_agg('DROP ' || option_name, ', ') INTO old FROM pg_foreign_server, pg_options_to_table(srvoptions)
        WHERE srvname = 'shard_' || shard_number;
        EXECUTE format('ALTER SERVER shard_%1$s OPTIONS (%2$s); ALTER SERVER shard_%1$s OPTIONS (%3$s, %4$s);
                        DROP USER MAPPING FOR PUBLIC SERVER shard_%1$s', shard_number, old, server_options, tuning);
    ELSE
        SELECT count(*) + 1 INTO shard_number FROM timecrypt.shards;
        IF shard_number > all_slots THEN
            RAISE program_limit_exceeded USING MESSAGE = format('a store can have at most %s shards', all_slots);
        END IF;
        INSERT INTO timecrypt.shards VALUES (shard_number, shard_token, shard_address, timecrypt._coordinator());
        EXECUTE format($sql$CREATE SERVER shard_%1$s FOREIGN DATA WRAPPER postgres_fdw OPTIONS (%2$s, %3$s);
                            CREATE FOREIGN TABLE timecrypt_shards.statements_%1$s (statement text) SERVER shard_%1$s
                            OPTIONS (schema_name 'timecrypt_records', table_name 'statements');
                            CREATE FOREIGN TABLE timecrypt_shards.leases_%1$s (tenant uuid, lease uuid) SERVER shard_%1$s
                            OPTIONS (schema_name 'timecrypt_records', table_name 'leases')$sql$,
                       shard_number, server_options, tuning);
        INSERT INTO timecrypt.slots SELECT generate_series(0, all_slots - 1), 1 WHERE shard_number = 1;
        FOR taken IN 1..CASE WHEN shard_number > 1 THEN all_slots / shard_number ELSE 0 END LOOP
            UPDATE timecrypt.slots SET shard = shard_number WHERE remainder = (
                SELECT max(remainder) FROM timecrypt.slots GROUP BY shard ORDER BY count(*) DESC, shard LIMIT 1);
        END LOOP;
    END IF;
    -- No other role has USAGE on the server, so the mapping serves only the foreign tables here.
    EXECUTE format('CREATE USER MAPPING FOR PUBLIC SERVER shard_%s OPTIONS (%s%s)', shard_number, user_options,
                   CASE WHEN current_setting('is_superuser')::boolean THEN $sql$, password_required 'false'$sql$ END);
    UPDATE timecrypt.shards SET lease = gen_random_uuid(), next_lease = DEFAULT, renewed = now() WHERE number = shard_number;
    PERFORM timecrypt._on_shard(number, format('SELECT timecrypt_records.let(%L, %L, %L)', token, tenant, lease))
    FROM timecrypt.shards WHERE number = shard_number;
    RETURN shard_number;
END
$$;
COMMENT ON FUNCTION timecrypt.add_shard IS 'makes a prepared database a shard; moves then bring it its records';
