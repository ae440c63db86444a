-- The type timecrypt.digest and its aggregate.

-- For the whole script, so that no name in it can mean an object that another role made.
SET LOCAL search_path = pg_catalog, pg_temp;

-- Created here, and not through the control file, so that a schema which another role made first
-- is an error.
CREATE SCHEMA timecrypt;
GRANT USAGE ON SCHEMA timecrypt TO PUBLIC;

CREATE TYPE timecrypt.digest;

CREATE FUNCTION timecrypt._digest_in(cstring) RETURNS timecrypt.digest
    AS 'MODULE_PATHNAME', 'digest_in_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._digest_out(timecrypt.digest) RETURNS cstring
    AS 'MODULE_PATHNAME', 'digest_out_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._digest_recv(internal) RETURNS timecrypt.digest
    AS 'MODULE_PATHNAME', 'digest_recv_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._digest_send(timecrypt.digest) RETURNS bytea
    AS 'byteasend' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;

-- Ciphertext does not compress, and a digest is read whenever its row is.
CREATE TYPE timecrypt.digest (
    INPUT = timecrypt._digest_in,
    OUTPUT = timecrypt._digest_out,
    RECEIVE = timecrypt._digest_recv,
    SEND = timecrypt._digest_send,
    INTERNALLENGTH = VARIABLE,
    STORAGE = main
);
COMMENT ON TYPE timecrypt.digest IS 'statistics under additive encryption, with homomorphic MAC tags';

CREATE FUNCTION timecrypt.digest(bytea) RETURNS timecrypt.digest
    AS 'MODULE_PATHNAME', 'digest_from_bytea_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.digest(bytea) IS 'checks and converts';
CREATE CAST (bytea AS timecrypt.digest) WITH FUNCTION timecrypt.digest(bytea) AS ASSIGNMENT;
CREATE CAST (timecrypt.digest AS bytea) WITHOUT FUNCTION;

CREATE FUNCTION timecrypt._sum_step(internal, timecrypt.digest) RETURNS internal
    AS 'MODULE_PATHNAME', 'sum_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._sum_combine(internal, internal) RETURNS internal
    AS 'MODULE_PATHNAME', 'sum_combine_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._sum_serialize(internal) RETURNS bytea
    AS 'MODULE_PATHNAME', 'sum_final_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._sum_deserialize(bytea, internal) RETURNS internal
    AS 'MODULE_PATHNAME', 'sum_deserialize_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._sum_final(internal) RETURNS timecrypt.digest
    AS 'MODULE_PATHNAME', 'sum_final_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE AGGREGATE timecrypt.sum(timecrypt.digest) (
    STYPE = internal,
    SSPACE = 512,
    SFUNC = timecrypt._sum_step,
    COMBINEFUNC = timecrypt._sum_combine,
    SERIALFUNC = timecrypt._sum_serialize,
    DESERIALFUNC = timecrypt._sum_deserialize,
    FINALFUNC = timecrypt._sum_final,
    PARALLEL = SAFE
);
COMMENT ON AGGREGATE timecrypt.sum(timecrypt.digest) IS 'adds ciphertext and tags';
-- What can be seen of the byte formats without a key.

CREATE FUNCTION timecrypt.runs(timecrypt.digest)
    RETURNS TABLE (stream uuid, column_id integer, chain bigint, first_seq bigint, last_seq bigint,
                   first_window bigint, last_window bigint)
    AS 'MODULE_PATHNAME', 'runs_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE ROWS 1;
COMMENT ON FUNCTION timecrypt.runs IS 'the stretches of records that went into a digest';

CREATE FUNCTION timecrypt.spans(head bytea)
    RETURNS TABLE (chain bigint, first_seq bigint, last_seq bigint, first_window bigint,
                   last_window bigint, tail boolean)
    AS 'MODULE_PATHNAME', 'spans_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE ROWS 2;
COMMENT ON FUNCTION timecrypt.spans IS 'the stretches of records that a head calls live';

-- Functions whose names start with an underscore serve the others and may change.

CREATE FUNCTION timecrypt._head_stream(head bytea) RETURNS uuid
    AS 'MODULE_PATHNAME', 'head_stream_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._head_version(head bytea) RETURNS bigint
    AS 'MODULE_PATHNAME', 'head_version_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._dead_records(old_head bytea, new_head bytea, window_seconds integer)
    RETURNS TABLE (chain bigint, first_seq bigint, last_seq bigint, from_time timestamptz,
                   to_time timestamptz, tail boolean)
    AS 'MODULE_PATHNAME', 'dead_records_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE ROWS 1;

CREATE FUNCTION timecrypt._unpack(piece bytea, window_seconds integer, subscripts bigint[]) RETURNS SETOF record
    AS 'MODULE_PATHNAME', 'unpack_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._unpack_nodes(piece bytea)
    RETURNS TABLE (stream uuid, chain bigint, first_seq bigint, last_seq bigint, level smallint, digests_proof bytea,
                   extremes_proof bytea, digests bytea[], extremes bytea[], children bytea)
    AS 'MODULE_PATHNAME', 'unpack_nodes_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._ladder(window_seconds integer) RETURNS bigint[]
    AS 'MODULE_PATHNAME', 'ladder_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._partition_seconds(window_seconds integer) RETURNS bigint
    AS 'MODULE_PATHNAME', 'partition_seconds_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._list_views(entries bytea[])
    RETURNS TABLE (name text, streams bigint, column_ids integer[], from_time timestamptz, to_time timestamptz,
                   resolution text, opens text[], dropped boolean)
    AS 'MODULE_PATHNAME', 'views_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._list_grants(entries bytea[])
    RETURNS TABLE (view_name text, reader text, group_name text, revoked boolean)
    AS 'MODULE_PATHNAME', 'grants_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._list_writers(entries bytea[])
    RETURNS TABLE (writer text, streams bigint, expires timestamptz, lifetime bigint, revoked boolean)
    AS 'MODULE_PATHNAME', 'writers_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._head_body(head bytea) RETURNS bytea
    AS 'MODULE_PATHNAME', 'head_body_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

-- A digest that is well formed, and of no record.
CREATE FUNCTION timecrypt._placeholder() RETURNS bytea
    AS 'MODULE_PATHNAME', 'placeholder_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;

-- The numbers that a stock store keeps beside a head and a node. NULL for a head of format 1.
CREATE FUNCTION timecrypt._outline_head(head bytea) RETURNS bigint[]
    AS 'MODULE_PATHNAME', 'outline_head_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._outline_node(children bytea) RETURNS bigint[]
    AS 'MODULE_PATHNAME', 'outline_node_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
-- The list of encrypted tables. Each has a schema of its own, which its creator owns.
--
-- What a role can do to a table is what it has been granted on that schema. Only the functions that make
-- relations on shards are SECURITY DEFINER.

CREATE TABLE timecrypt.catalog (
    -- The hash of owner_key, name and salt, which is how a client checks them.
    id bytea PRIMARY KEY CHECK (octet_length(id) = 32),
    name text NOT NULL CHECK (octet_length(name) BETWEEN 1 AND 1024),
    owner_key bytea NOT NULL CHECK (octet_length(owner_key) <= 256),
    salt bytea NOT NULL CHECK (octet_length(salt) <= 64),
    schema_name name NOT NULL UNIQUE,
    window_seconds integer NOT NULL CHECK (window_seconds BETWEEN 1 AND 366 * 86400),
    -- Element n + 1 is about column id n: its name in the relations (NULL for a tag), and whether
    -- it has digests.
    columns text[] NOT NULL DEFAULT '{rows}',
    summed boolean[] NOT NULL DEFAULT '{true}'
);
COMMENT ON TABLE timecrypt.catalog IS 'the encrypted tables, and the schema of each';

ALTER TABLE timecrypt.catalog ENABLE ROW LEVEL SECURITY;
CREATE POLICY anyone_lists ON timecrypt.catalog FOR SELECT USING (true);
CREATE POLICY owner_changes ON timecrypt.catalog USING (EXISTS (
    SELECT FROM pg_catalog.pg_namespace
    WHERE nspname = schema_name AND pg_catalog.pg_has_role(nspowner, 'USAGE')));
GRANT SELECT, INSERT, UPDATE (columns, summed), DELETE ON timecrypt.catalog TO PUBLIC;

-- A client that has seen a table's tombstone refuses that table from then on.
CREATE TABLE timecrypt.tombstones (
    id bytea CHECK (octet_length(id) = 32),
    name text NOT NULL CHECK (octet_length(name) BETWEEN 1 AND 1024),
    owner_key bytea NOT NULL CHECK (octet_length(owner_key) = 64),
    salt bytea NOT NULL CHECK (octet_length(salt) <= 64),
    role name DEFAULT current_user,
    tombstone bytea NOT NULL CHECK (octet_length(tombstone) BETWEEN 1 AND 256),
    PRIMARY KEY (id, role)
);
COMMENT ON TABLE timecrypt.tombstones IS 'the tables that were dropped, each with its owner''s signature on that';
ALTER TABLE timecrypt.tombstones ENABLE ROW LEVEL SECURITY;
CREATE POLICY anyone_reads ON timecrypt.tombstones FOR SELECT USING (true);
CREATE POLICY own_rows ON timecrypt.tombstones USING (role = current_user);
GRANT SELECT, INSERT, DELETE ON timecrypt.tombstones TO PUBLIC;

-- How others learn that an identity has replaced its key. They verify each lineage.
CREATE TABLE timecrypt.lineages (
    present bytea CHECK (octet_length(present) = 64),
    role name DEFAULT current_user,
    keys bytea[] NOT NULL CHECK (cardinality(keys) <= 1024),
    lineage bytea NOT NULL CHECK (octet_length(lineage) <= 16777216),
    PRIMARY KEY (present, role)
);
COMMENT ON TABLE timecrypt.lineages IS 'the signed steps from each key of an identity to the next';
ALTER TABLE timecrypt.lineages ENABLE ROW LEVEL SECURITY;
CREATE POLICY anyone_reads ON timecrypt.lineages FOR SELECT USING (true);
CREATE POLICY own_rows ON timecrypt.lineages FOR INSERT WITH CHECK (role = current_user);
GRANT SELECT, INSERT ON timecrypt.lineages TO PUBLIC;

-- True, or an error. A session that began during a restore takes hypertables for plain tables until
-- it ends, so no other would find what it writes.
CREATE FUNCTION timecrypt._is_ready() RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('timescaledb.restoring', true)::boolean THEN
        RAISE cannot_connect_now USING MESSAGE = 'the store is being restored',
            HINT = 'Connect again after timescaledb_post_restore().';
    END IF;
    RETURN true;
END
$$;

CREATE FUNCTION timecrypt._table(table_id bytea) RETURNS timecrypt.catalog
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog;
BEGIN
    SELECT * INTO t FROM timecrypt.catalog WHERE id = table_id AND timecrypt._is_ready();
    IF NOT FOUND THEN
        RAISE undefined_table USING MESSAGE = 'encrypted table does not exist',
            DETAIL = format('No table has the id %s.', encode(table_id, 'hex'));
    END IF;
    RETURN t;
END
$$;

-- Like _table, but for a change that only the owner may make. Such changes wait for each other.
CREATE FUNCTION timecrypt._own_table(table_id bytea) RETURNS timecrypt.catalog
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog;
BEGIN
    SELECT * INTO t FROM timecrypt.catalog WHERE id = table_id AND timecrypt._is_ready() FOR UPDATE;
    IF NOT FOUND THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('must be owner of encrypted table "%s"', (timecrypt._table(table_id)).name);
    END IF;
    RETURN t;
END
$$;

CREATE FUNCTION timecrypt._owner(t timecrypt.catalog) RETURNS oid
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT nspowner FROM pg_namespace WHERE nspname = t.schema_name
$$;

-- Evaluates an expression about "t" with the privileges of the table's owner and no others, since
-- touching the owner's relations can run the owner's code.
CREATE FUNCTION timecrypt._as_owner(t timecrypt.catalog, expression text) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT timecrypt._as_role(timecrypt._owner(t),
                              format('SELECT (%s)::text FROM timecrypt._table(%L) AS t', expression, t.id))
$$;

CREATE FUNCTION timecrypt.table_id(table_name text) RETURNS bytea
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    ids bytea[] := ARRAY(SELECT id FROM timecrypt.catalog WHERE name = table_name);
BEGIN
    IF cardinality(ids) = 0 THEN
        RAISE undefined_table USING MESSAGE = format('encrypted table "%s" does not exist', table_name);
    ELSIF cardinality(ids) > 1 THEN
        RAISE ambiguous_alias USING MESSAGE = format('several owners have a table "%s"', table_name),
            HINT = 'Take the id from timecrypt.tables.';
    END IF;
    RETURN ids[1];
END
$$;
COMMENT ON FUNCTION timecrypt.table_id IS 'the id of the only encrypted table with this name';

-- Joins format(pattern, name, subscript) over a table's stored columns, or those with digests.
CREATE FUNCTION timecrypt._columns(t timecrypt.catalog, only_summed boolean, pattern text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts text[];
BEGIN
    -- Every batch calls this several times, and a loop needs no plan.
    FOR subscript IN 1..cardinality(t.columns) LOOP
        IF t.columns[subscript] IS NOT NULL AND (t.summed[subscript] OR NOT only_summed) THEN
            parts := array_append(parts, format(pattern, t.columns[subscript], subscript));
        END IF;
    END LOOP;
    RETURN array_to_string(parts, ', ');
END
$$;

-- The schema that TimescaleDB was installed in, quoted. A stock store may have none.
CREATE FUNCTION timecrypt._timescaledb() RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'timescaledb'
$$;

CREATE FUNCTION timecrypt._seconds(seconds bigint) RETURNS interval
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
    SELECT (seconds::text || ' seconds')::interval
$$;

CREATE FUNCTION timecrypt._has_hypertables(t timecrypt.catalog) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF timecrypt._timescaledb() IS NULL THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM timescaledb_information.hypertables
                   WHERE hypertable_schema = t.schema_name AND hypertable_name = 'chunks');
END
$$;
-- Rollups: digests summed by (bucket, stream, chain), in the relations rollup_1, rollup_2, ...
--
-- They are disposable caches. With TimescaleDB's Community edition they are continuous aggregates.
-- Otherwise they are tables, which refresh_rollups fills from the queue "dirty".

CREATE FUNCTION timecrypt._levels(t timecrypt.catalog)
RETURNS TABLE (level integer, relation text, source text, width interval)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT n::integer, format('%I.rollup_%s', t.schema_name, n),
           format('%I.%s', t.schema_name, CASE n WHEN 1 THEN 'digests' ELSE 'rollup_' || n - 1 END),
           timecrypt._seconds(seconds)
    FROM unnest(timecrypt._ladder(t.window_seconds)) WITH ORDINALITY AS ladder(seconds, n)
$$;

CREATE FUNCTION timecrypt._is_continuous(t timecrypt.catalog) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (SELECT FROM pg_class WHERE relname = 'rollup_1' AND relkind = 'v'
                   AND relnamespace = to_regnamespace(quote_ident(t.schema_name)));
END
$$;

-- An expression for the proof of a rollup's row, where `sum` is the pattern of a column's sum. With it, a read
-- takes a closed node's digests from the rollup alone.
CREATE FUNCTION timecrypt._proof_of_sums(t timecrypt.catalog, sum text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT $sql$decode('0200', 'hex')$sql$ || string_agg(
               format($sql$ || coalesce(decode(%L, 'hex') || sha256(decode('02', 'hex') || %s::bytea), '')$sql$,
                      CASE WHEN id < 128 THEN '' ELSE to_hex(id % 128 + 128) END
                          || lpad(to_hex(CASE WHEN id < 128 THEN id ELSE id / 128 END), 2, '0'),
                      format(sum, c.name)), '' ORDER BY id)
    FROM unnest(t.columns, t.summed) WITH ORDINALITY AS c(name, summed, n), LATERAL (SELECT n - 1) AS number(id) WHERE c.summed
$$;

-- Queues every bucket that has digests.
CREATE FUNCTION timecrypt._mark_all_dirty(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('INSERT INTO %1$I.dirty SELECT DISTINCT stream, date_bin($1, time, $2) FROM %1$I.digests',
                   t.schema_name)
    USING timecrypt._seconds((timecrypt._ladder(t.window_seconds))[1]), timestamptz 'epoch';
END
$$;

-- A rollup has few rows for its time, and a partition for each would take longer to make than they do.
CREATE FUNCTION timecrypt._widen_rollups(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format($sql$
        SELECT count(%s.set_chunk_time_interval(
                   format('%%I.%%I', materialization_hypertable_schema, materialization_hypertable_name)::regclass, $2))
        FROM timescaledb_information.continuous_aggregates WHERE view_schema = $1 AND view_name ~ '^rollup_[0-9]+$'$sql$,
        timecrypt._timescaledb())
    USING t.schema_name, interval '365000 days';
END
$$;

-- TimescaleDB keeps a bucket's origin and width as text, which other sessions must read alike.
CREATE FUNCTION timecrypt._create_rollups(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning
SET DateStyle = 'ISO' SET IntervalStyle = 'postgres' SET TimeZone = 'UTC' AS $$
DECLARE
    continuous boolean := current_setting('timescaledb.license') = 'timescale';
    l record;
    reader record;
BEGIN
    FOR l IN SELECT * FROM timecrypt._levels(t) ORDER BY level LOOP
        IF continuous THEN
            EXECUTE format($sql$
                CREATE MATERIALIZED VIEW %s WITH (timescaledb.continuous, timescaledb.materialized_only,
                                                  timescaledb.create_group_indexes = false) AS
                SELECT %s.time_bucket(%L::interval, time, origin => '1970-01-01 00:00Z'::timestamptz) AS time,
                       stream, chain, %s AS digests_proof, %s
                FROM %s GROUP BY 1, 2, 3 WITH NO DATA$sql$,
                l.relation, timecrypt._timescaledb(), l.width, timecrypt._proof_of_sums(t, 'timecrypt.sum(%I)'),
                timecrypt._columns(t, true, 'timecrypt.sum(%1$I) AS %1$I'), l.source);
            -- A policy runs as the owner, so an owner that cannot log in refreshes by hand.
            IF (SELECT rolcanlogin FROM pg_roles WHERE rolname = current_user) THEN
                EXECUTE format('SELECT %s.add_continuous_aggregate_policy($1, NULL, NULL, $2,
                                    initial_start => $3, buckets_per_batch => 0)', timecrypt._timescaledb())
                USING l.relation::regclass, interval '5 minutes', now() + interval '1 minute' * (l.level + 1);
            END IF;
        ELSE
            EXECUTE format('CREATE TABLE %s (time timestamptz NOT NULL, stream uuid NOT NULL,
                                chain bigint NOT NULL, digests_proof bytea, %s) WITH (toast_tuple_target = 8160)',
                           l.relation, timecrypt._columns(t, true, '%I timecrypt.digest'));
        END IF;
        EXECUTE format('CREATE INDEX ON %s (stream, time)', l.relation);

        -- Whoever may read the digests may read their sums.
        FOR reader IN
            SELECT CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END AS name
            FROM pg_class c, aclexplode(c.relacl) a
            WHERE c.oid = format('%I.digests', t.schema_name)::regclass AND a.privilege_type = 'SELECT'
        LOOP
            EXECUTE format('GRANT SELECT ON %s TO %s', l.relation, reader.name);
        END LOOP;
    END LOOP;

    EXECUTE format('DELETE FROM %1$I.dirty; DELETE FROM %1$I.refreshed', t.schema_name);
    IF continuous THEN
        PERFORM timecrypt._widen_rollups(t);
    ELSE
        PERFORM timecrypt._mark_all_dirty(t);
    END IF;
END
$$;

CREATE FUNCTION timecrypt._drop_rollups(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    kind text := CASE WHEN timecrypt._is_continuous(t) THEN 'MATERIALIZED VIEW' ELSE 'TABLE' END;
    l record;
BEGIN
    FOR l IN SELECT * FROM timecrypt._levels(t) ORDER BY level DESC LOOP
        EXECUTE format('DROP %s IF EXISTS %s', kind, l.relation);
    END LOOP;
END
$$;

CREATE FUNCTION timecrypt.rebuild_rollups(table_id bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
BEGIN
    -- In the order in which readers take their locks, so that the two cannot deadlock.
    EXECUTE format('LOCK TABLE %I.heads', t.schema_name);
    PERFORM timecrypt._drop_rollups(t);
    -- The rollups belong to the table's owner, also when a superuser rebuilds them.
    PERFORM timecrypt._as_owner(t, 'timecrypt._create_rollups(t)');
END
$$;
COMMENT ON FUNCTION timecrypt.rebuild_rollups IS 'replaces the rollups by empty ones, of the kind that this edition offers';

-- Sums the buckets of some queued rows again, at every level. Returns whether the queue held more.
CREATE FUNCTION timecrypt._refresh_some(t timecrypt.catalog) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    at_once constant integer := 20000;
    streams uuid[];
    buckets timestamptz[];
    taken integer;
    l record;
BEGIN
    -- This keeps add_columns out, and then looks for what it has added: a rollup row that lacked a
    -- column of its records would never verify.
    EXECUTE format('LOCK TABLE %1$I.heads IN ACCESS SHARE MODE; LOCK TABLE %1$I.refreshed IN EXCLUSIVE MODE',
                   t.schema_name);
    t := timecrypt._table(t.id);
    EXECUTE format('WITH taken AS (
                        DELETE FROM %1$I.dirty WHERE ctid = ANY (ARRAY(SELECT ctid FROM %1$I.dirty LIMIT $1))
                        RETURNING *)
                    SELECT array_agg(stream), array_agg(time), count(*) FROM taken', t.schema_name)
    INTO streams, buckets, taken USING at_once;

    FOR l IN SELECT * FROM timecrypt._levels(t) WHERE taken > 0 ORDER BY level LOOP
        SELECT array_agg(stream ORDER BY stream, bucket), array_agg(bucket ORDER BY stream, bucket)
        INTO streams, buckets
        FROM (SELECT DISTINCT stream, date_bin(l.width, bucket, 'epoch') AS bucket
              FROM unnest(streams, buckets) AS queued(stream, bucket)) AS wider;

        EXECUTE format('DELETE FROM %s AS old USING unnest($1, $2) AS d(stream, time)
                        WHERE old.stream = d.stream AND old.time = d.time', l.relation)
        USING streams, buckets;
        EXECUTE format('INSERT INTO %s (time, stream, chain, digests_proof, %s)
                        SELECT d.time, d.stream, sums.* FROM unnest($1, $2) AS d(stream, time), LATERAL (
                            SELECT chain, %s, %s FROM %s AS s
                            WHERE s.stream = d.stream AND s.time >= d.time AND s.time < d.time + $3
                              AND s.time >= $4 AND s.time < $5
                            GROUP BY chain) AS sums',
                       l.relation, timecrypt._columns(t, true, '%I'), timecrypt._proof_of_sums(t, 'timecrypt.sum(s.%I)'),
                       timecrypt._columns(t, true, 'timecrypt.sum(s.%I)'), l.source)
        USING streams, buckets, l.width,
              (SELECT min(b) FROM unnest(buckets) b), (SELECT max(b) FROM unnest(buckets) b) + l.width;
    END LOOP;
    RETURN taken = at_once;
END
$$;

CREATE FUNCTION timecrypt._note_refresh(t timecrypt.catalog, started timestamptz) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('WITH old AS (DELETE FROM %1$I.refreshed) INSERT INTO %1$I.refreshed VALUES ($1)', t.schema_name)
    USING started;
END
$$;

-- A refresh commits, so it cannot be called through EXECUTE, and TimescaleDB's schema has to be
-- written into a procedure's body. Newer versions commit every ten buckets unless told otherwise,
-- which on a fine level is hundreds of transactions, most of them empty.
DO $do$
BEGIN
    EXECUTE pg_catalog.format(
        'CREATE PROCEDURE timecrypt._refresh_continuous(relation regclass) LANGUAGE plpgsql AS %L',
        pg_catalog.format($body$
            BEGIN
                IF EXISTS (SELECT FROM pg_catalog.pg_proc
                           WHERE proname = 'refresh_continuous_aggregate' AND 'options' = ANY (proargnames)
                             AND pronamespace = %1$L::pg_catalog.regnamespace) THEN
                    CALL %1$s.refresh_continuous_aggregate(relation, NULL, NULL, options => '{"buckets_per_batch": 0}');
                ELSE
                    CALL %1$s.refresh_continuous_aggregate(relation, NULL, NULL);
                END IF;
            END$body$, timecrypt._timescaledb()));
END
$do$;

-- A procedure that commits cannot have a SET clause, so this one sets its path in each transaction.
CREATE PROCEDURE timecrypt.refresh_rollups(table_id bytea)
LANGUAGE plpgsql AS $$
DECLARE
    t timecrypt.catalog;
    started pg_catalog.timestamptz := pg_catalog.clock_timestamp();
    relation pg_catalog.text;
BEGIN
    SET LOCAL search_path = pg_catalog, pg_temp;
    t := timecrypt._own_table(table_id);
    COMMIT;
    SET LOCAL search_path = pg_catalog, pg_temp;
    IF timecrypt._is_continuous(t) THEN
        FOREACH relation IN ARRAY ARRAY(SELECT l.relation FROM timecrypt._levels(t) l ORDER BY level) LOOP
            SET LOCAL client_min_messages = warning;
            CALL timecrypt._refresh_continuous(relation::regclass);
            SET LOCAL search_path = pg_catalog, pg_temp;
        END LOOP;
    ELSE
        WHILE timecrypt._as_owner(t, 'timecrypt._refresh_some(t)')::boolean LOOP
            COMMIT;
            SET LOCAL search_path = pg_catalog, pg_temp;
        END LOOP;
    END IF;
    PERFORM timecrypt._as_owner(t, format('timecrypt._note_refresh(t, %L)', to_json(started) #>> '{}'));
END
$$;
COMMENT ON PROCEDURE timecrypt.refresh_rollups IS 'brings every rollup of a table up to date';
-- What the shared functions on tables leave to each kind of store. stock/tables.sql has the same names.

CREATE FUNCTION timecrypt._is_stock() RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN false;

CREATE FUNCTION timecrypt._as_role(role oid, query text) RETURNS text
    AS 'MODULE_PATHNAME', 'as_role_wrapper' LANGUAGE c STRICT SET search_path = pg_catalog, pg_temp;

CREATE FUNCTION timecrypt._complete_table(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A continuous aggregate refreshes by time alone.
    EXECUTE format('CREATE INDEX ON %I.digests (time)', t.schema_name);
    PERFORM timecrypt._create_rollups(t);
END
$$;

-- A continuous aggregate cannot get a column that its proof depends on. So new ones take over the old ones' rows,
-- which have the first "width" columns, and still hash to what their nodes say.
CREATE FUNCTION timecrypt._widen_continuous(t timecrypt.catalog, width integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    narrow timecrypt.catalog :=
        jsonb_populate_record(t, jsonb_build_object('columns', t.columns[:width], 'summed', t.summed[:width]));
    l record;
BEGIN
    FOR l IN SELECT * FROM timecrypt._levels(t) LOOP
        EXECUTE format('ALTER MATERIALIZED VIEW %s RENAME TO narrow_%s', l.relation, l.level);
    END LOOP;
    PERFORM timecrypt._create_rollups(t);
    FOR l IN SELECT level, materialization_hypertable_schema AS home, materialization_hypertable_name AS name
             FROM timecrypt._levels(t) JOIN timescaledb_information.continuous_aggregates
             ON view_schema = t.schema_name AND view_name = 'rollup_' || level ORDER BY level DESC LOOP
        EXECUTE format('INSERT INTO %1$I.%2$I (%3$s) SELECT %3$s FROM %4$I.narrow_%5$s', l.home, l.name,
                       'time, stream, chain, digests_proof, ' || timecrypt._columns(narrow, true, '%I'), t.schema_name, l.level);
        EXECUTE format('DROP MATERIALIZED VIEW %I.narrow_%s', t.schema_name, l.level);
    END LOOP;
END
$$;

-- "t" is the table without its new columns.
CREATE FUNCTION timecrypt._follow_columns(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    l record;
    c record;
BEGIN
    IF NOT timecrypt._is_continuous(t) THEN
        FOR c IN SELECT new.* FROM timecrypt._table(t.id) AS wider,
                     unnest(wider.columns, wider.summed) WITH ORDINALITY AS new(name, summed, subscript)
                 WHERE new.summed AND new.subscript > cardinality(t.columns) LOOP
            FOR l IN SELECT * FROM timecrypt._levels(t) LOOP
                EXECUTE format('ALTER TABLE %s ADD %I timecrypt.digest', l.relation, c.name);
            END LOOP;
        END LOOP;
    ELSIF true = ANY ((timecrypt._table(t.id)).summed[cardinality(t.columns) + 1:]) THEN
        PERFORM timecrypt._as_owner(t, format('timecrypt._widen_continuous(t, %s)', cardinality(t.columns)));
    END IF;
END
$$;

CREATE FUNCTION timecrypt._delete_streams(t timecrypt.catalog, retired uuid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off
SET timescaledb.max_tuples_decompressed_per_dml_transaction = 0 AS $$
DECLARE
    occupied uuid[];
BEGIN
    EXECUTE format('WITH gone AS (DELETE FROM %I.heads WHERE stream = ANY ($1) RETURNING stream, head)
                    SELECT array_agg(stream) FROM gone WHERE EXISTS (SELECT FROM timecrypt.spans(head))', t.schema_name)
    INTO occupied USING retired;
    IF occupied IS NOT NULL THEN
        EXECUTE format('DELETE FROM %1$I.chunks WHERE stream = ANY ($1); DELETE FROM %1$I.nodes WHERE stream = ANY ($1)',
                       t.schema_name) USING occupied;
        EXECUTE timecrypt._marking_dirty(t, format('DELETE FROM %I.digests WHERE stream = ANY ($1)', t.schema_name))
        USING occupied;
    END IF;
END
$$;

CREATE FUNCTION timecrypt._drop_records(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM timecrypt._drop_rollups(t);
    EXECUTE format('DROP TABLE IF EXISTS %I.chunks', t.schema_name);
    EXECUTE format('DROP TABLE IF EXISTS %I.digests', t.schema_name);
END
$$;

-- What to put after FROM for the rows of one of a table's relations.
CREATE FUNCTION timecrypt._rows(t timecrypt.catalog, relation text) RETURNS text
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%I.%I', t.schema_name, relation)
$$;

-- Likewise for a backup, which has all that a stock store needs: outlines, digests as bytea, and the sums of closed nodes.
CREATE FUNCTION timecrypt._rows_to_keep(t timecrypt.catalog, relation text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF relation = 'heads' THEN
        RETURN format('(SELECT *, timecrypt._outline_head(head) AS spans FROM %I.heads)', t.schema_name);
    ELSIF relation = 'digests' THEN
        RETURN (SELECT format('(SELECT %s FROM %I.digests)', string_agg(format(
                           CASE atttypid WHEN 'timecrypt.digest'::regtype THEN '%I::bytea' ELSE '%I' END, attname), ', '), t.schema_name)
                FROM pg_attribute WHERE attrelid = timecrypt._rows(t, relation)::regclass AND attnum > 0 AND NOT attisdropped);
    ELSIF relation = 'nodes' THEN
        RETURN format($sql$(
            SELECT stream, chain, first_seq, last_seq, level, digests_proof, extremes_proof, extremes, children, runs, first_window,
                   last_window, CASE WHEN digests IS NOT NULL OR extremes IS NULL THEN digests ELSE (
                       SELECT ARRAY[%2$s] FROM %1$I.digests AS d
                       WHERE d.stream = "-".stream AND d.chain = "-".chain AND d.seq BETWEEN "-".first_seq AND "-".last_seq
                         AND d.time BETWEEN to_timestamp("-".first_window * %3$s) AND to_timestamp("-".last_window * %3$s)) END AS digests
            FROM (SELECT n.*, runs, runs[5] AS first_window, runs[cardinality(runs)] AS last_window
                  FROM %1$I.nodes AS n, timecrypt._outline_node(children) AS runs) AS "-")$sql$,
            t.schema_name,
            (SELECT string_agg(CASE WHEN c.summed THEN format('timecrypt.sum(d.%I)::bytea', c.name) ELSE 'NULL' END, ', ' ORDER BY c.n)
             FROM unnest(t.columns, t.summed) WITH ORDINALITY AS c(name, summed, n)),
            t.window_seconds);
    END IF;
    RETURN timecrypt._rows(t, relation);
END
$$;

CREATE FUNCTION timecrypt._complete_restore(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT timecrypt._is_continuous(t) THEN
        PERFORM timecrypt._mark_all_dirty(t);
    END IF;
END
$$;
-- Creating, widening, sharing and dropping encrypted tables.

-- The nodes of each chain's tree. A row never changes but to lose its totals, so that each version has its own.
CREATE FUNCTION timecrypt._create_nodes(schema_name name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('CREATE TABLE %1$I.nodes (stream uuid, chain bigint, first_seq bigint NOT NULL, last_seq bigint, level smallint,
                                             digests_proof bytea NOT NULL, extremes_proof bytea NOT NULL, digests bytea[],
                                             extremes bytea[], children bytea NOT NULL, PRIMARY KEY (stream, chain, level, last_seq))
                        WITH (toast_tuple_target = 8160);
                    ALTER TABLE %1$I.nodes ALTER digests SET STORAGE EXTERNAL, ALTER extremes SET STORAGE EXTERNAL,
                                           ALTER children SET STORAGE EXTERNAL', schema_name);
END
$$;

CREATE FUNCTION timecrypt._make_hypertables(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('SELECT count(*) FROM unnest($1) AS relation, %1$s.create_hypertable(
                        relation::regclass, %1$s.by_range(''time'', $2), migrate_data => true, create_default_indexes => false)',
                   timecrypt._timescaledb())
    USING ARRAY[format('%I.chunks', t.schema_name), format('%I.digests', t.schema_name)],
          timecrypt._seconds(timecrypt._partition_seconds(t.window_seconds));
END
$$;

CREATE FUNCTION timecrypt.create_table(table_id bytea, table_name text, owner_key bytea, salt bytea,
                                       window_seconds integer, column_names text[], summed boolean[])
RETURNS name
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    s name := 'tc_' || left(regexp_replace(lower(table_name), '[^a-z0-9_]+', '_', 'g'), 40);
BEGIN
    PERFORM timecrypt._is_ready();
    -- Two clients of one owner must not both find a name free.
    PERFORM pg_advisory_xact_lock(hashtext('timecrypt.create_table'), hashtext(s));
    IF EXISTS (SELECT FROM timecrypt.catalog c JOIN pg_namespace n ON n.nspname = c.schema_name
               WHERE c.name = table_name AND c.owner_key = create_table.owner_key
                 AND pg_has_role(n.nspowner, 'USAGE')) THEN
        RAISE duplicate_table USING MESSAGE = format('encrypted table "%s" already exists', table_name);
    END IF;
    IF to_regnamespace(s) IS NOT NULL OR EXISTS (SELECT FROM timecrypt.catalog WHERE schema_name = s) THEN
        s := s || '_' || left(encode(table_id, 'hex'), 12);
    END IF;

    EXECUTE format('CREATE SCHEMA %I', s);
    INSERT INTO timecrypt.catalog VALUES (table_id, table_name, owner_key, salt, s, window_seconds);
    -- toast_tuple_target keeps PostgreSQL from trying to compress ciphertext. Heads are updated by
    -- every batch, so they leave room on their pages and have no index on what changes.
    EXECUTE format($sql$
        CREATE TABLE %1$I.directory (position bigint PRIMARY KEY CHECK (position >= 0), entry bytea NOT NULL);
        CREATE TABLE %1$I.tokens (hash bytea PRIMARY KEY, token bytea NOT NULL);
        CREATE TABLE %1$I.heads (stream uuid PRIMARY KEY, version bigint NOT NULL, head bytea NOT NULL)
            WITH (fillfactor = 40, toast_tuple_target = 8160);
        CREATE TABLE %1$I.batches (nonce bytea PRIMARY KEY, received timestamptz NOT NULL DEFAULT clock_timestamp(),
                                   batch bytea NOT NULL, leaves bytea NOT NULL, heads bytea[] NOT NULL);
        CREATE INDEX ON %1$I.batches (received);
        CREATE TABLE %1$I.queued (id bigint GENERATED ALWAYS AS IDENTITY, nonce bytea NOT NULL);
        CREATE TABLE %1$I.history (position bigint PRIMARY KEY, entry bigint, nonce bytea);
        CREATE INDEX ON %1$I.history (entry) WHERE entry IS NOT NULL;
        CREATE TABLE %1$I.tree (level integer, index bigint, hash bytea NOT NULL, PRIMARY KEY (level, index));
        CREATE TABLE %1$I.pieces (nonce bytea, number integer, leaves bytea NOT NULL, PRIMARY KEY (nonce, number));
        CREATE TABLE %1$I.chunks (time timestamptz NOT NULL, stream uuid NOT NULL, chain bigint NOT NULL,
                                  seq bigint NOT NULL, link bytea NOT NULL, rows bytea NOT NULL)
            WITH (toast_tuple_target = 8160);
        CREATE TABLE %1$I.digests (time timestamptz NOT NULL, stream uuid NOT NULL, chain bigint NOT NULL,
                                   seq bigint NOT NULL, extremes bytea[], rows timecrypt.digest NOT NULL,
                                   digests_proof bytea, extremes_proof bytea)
            WITH (toast_tuple_target = 8160);
        CREATE TABLE %1$I.images (id bigint PRIMARY KEY, built timestamptz NOT NULL, width integer NOT NULL,
                                  with_points boolean NOT NULL, pages integer NOT NULL, root bytea NOT NULL,
                                  manifest bytea NOT NULL);
        CREATE TABLE %1$I.pages (image bigint, number integer, page bytea NOT NULL, PRIMARY KEY (image, number))
            WITH (toast_tuple_target = 8160);
        ALTER TABLE %1$I.images ALTER manifest SET STORAGE EXTERNAL;
        ALTER TABLE %1$I.pages ALTER page SET STORAGE PLAIN;
        CREATE TABLE %1$I.dirty (stream uuid NOT NULL, time timestamptz NOT NULL);
        CREATE TABLE %1$I.refreshed (started timestamptz NOT NULL);
        CREATE TABLE %1$I.placed AS SELECT now() AS time;
        ALTER TABLE %1$I.directory ALTER entry SET STORAGE EXTERNAL;
        ALTER TABLE %1$I.tokens ALTER token SET STORAGE EXTERNAL;
        ALTER TABLE %1$I.batches ALTER leaves SET STORAGE EXTERNAL;
        ALTER TABLE %1$I.pieces ALTER leaves SET STORAGE EXTERNAL;
        ALTER TABLE %1$I.chunks ALTER rows SET STORAGE EXTERNAL;
        ALTER TABLE %1$I.digests ALTER extremes SET STORAGE EXTERNAL$sql$, s);
    -- The heads of one batch have much in common, and pglz would take longer than storing them does.
    IF (SELECT 'lz4' = ANY (enumvals) FROM pg_settings WHERE name = 'default_toast_compression') THEN
        EXECUTE format('ALTER TABLE %I.batches ALTER heads SET COMPRESSION lz4', s);
    END IF;
    IF timecrypt._timescaledb() IS NOT NULL THEN
        PERFORM timecrypt._make_hypertables(timecrypt._table(table_id));
    END IF;
    EXECUTE format('CREATE INDEX ON %1$I.chunks (stream, time, seq); CREATE INDEX ON %1$I.digests (stream, time, seq)', s);

    PERFORM timecrypt._create_nodes(s);
    PERFORM timecrypt._create_checkpoints(s);
    PERFORM timecrypt._create_feeds(s);
    PERFORM timecrypt._add_columns(table_id, column_names, summed);
    PERFORM timecrypt._complete_table(timecrypt._table(table_id));
    RETURN s;
END
$$;
COMMENT ON FUNCTION timecrypt.create_table IS 'creates an encrypted table and returns its schema';

-- Gives the next column ids to column_names. A NULL name takes an id and no room: it is a tag.
CREATE FUNCTION timecrypt._add_columns(table_id bytea, column_names text[], has_digests boolean[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    reserved constant text[] := '{time,stream,chain,seq,link,extremes,digests_proof,extremes_proof,tableoid,xmin,cmin,xmax,cmax,ctid}';
    t record := timecrypt._own_table(table_id);
    -- Records that are on their way to shards have other names, and those that have arrived no tables here.
    prefix text := (SELECT left(relname, -length('chunks')) FROM pg_class WHERE relname IN ('chunks', 'leaving_chunks')
                    AND relkind = 'r' AND relnamespace = quote_ident(t.schema_name)::regnamespace);
    c record;
BEGIN
    FOR c IN SELECT * FROM unnest(column_names, has_digests) AS new(name, summed) LOOP
        IF c.name = ANY (reserved || t.columns) OR c.name = '' OR octet_length(c.name) > 63
           OR c.name ~ '^(field_[0-9]+$|_ts_meta)' THEN
            c.name := 'field_' || cardinality(t.columns);
        END IF;
        IF c.name IS NOT NULL AND prefix IS NOT NULL THEN
            EXECUTE format('ALTER TABLE %I.%schunks ADD %I bytea', t.schema_name, prefix, c.name);
            -- TimescaleDB refuses this beside a columnstore. All it saves is a vain try at compressing.
            IF prefix = '' AND NOT timecrypt._has_columnstore(t, 'chunks') THEN
                EXECUTE format('ALTER TABLE %I.chunks ALTER %I SET STORAGE EXTERNAL', t.schema_name, c.name);
            END IF;
            IF c.summed THEN
                EXECUTE format('ALTER TABLE %I.%sdigests ADD %I timecrypt.digest', t.schema_name, prefix, c.name);
            END IF;
        END IF;
        t.columns := array_append(t.columns, c.name);
        t.summed := array_append(t.summed, c.name IS NOT NULL AND c.summed IS TRUE);
    END LOOP;
    UPDATE timecrypt.catalog SET columns = t.columns, summed = t.summed WHERE id = table_id;
END
$$;

CREATE FUNCTION timecrypt.add_columns(table_id bytea, column_names text[], summed boolean[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
BEGIN
    -- Readers and writers come to the heads first, so this waits for them without a deadlock.
    EXECUTE format('LOCK TABLE %I.heads', t.schema_name);
    -- It gives way to a copy of records, which can be long, since readers and writers wait behind it.
    IF timecrypt._is_stock() THEN
        PERFORM set_config('lock_timeout', '5s', true);
    END IF;
    PERFORM timecrypt._add_columns(table_id, column_names, summed);
    PERFORM timecrypt._follow_columns(t);
END
$$;
COMMENT ON FUNCTION timecrypt.add_columns IS 'makes room for more columns of an encrypted table';

CREATE FUNCTION timecrypt.drop_table(table_id bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
BEGIN
    -- No CASCADE: whatever a user built on the table stops this with PostgreSQL's own message.
    EXECUTE format('DROP TABLE IF EXISTS %1$I.directory, %1$I.heads, %1$I.batches, %1$I.pieces, %1$I.dirty,
                    %1$I.refreshed, %1$I.placed, %1$I.tokens, %1$I.summaries, %1$I.queued, %1$I.history, %1$I.tree',
                   t.schema_name);
    EXECUTE format('DROP TABLE IF EXISTS %1$I.images, %1$I.pages, %1$I.nodes, %1$I.checkpoints, %1$I.tracks, %1$I.slabs', t.schema_name);
    PERFORM timecrypt._drop_records(t);
    DELETE FROM timecrypt.catalog WHERE id = table_id;
    EXECUTE format('DROP SCHEMA IF EXISTS %I', t.schema_name);
END
$$;
COMMENT ON FUNCTION timecrypt.drop_table IS 'drops an encrypted table with all its data';

CREATE FUNCTION timecrypt.set_access(table_id bytea, grantee name, access text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
    relation text;
BEGIN
    IF access IS NULL OR access NOT IN ('none', 'read', 'append') THEN
        RAISE invalid_parameter_value USING MESSAGE = format('unknown access "%s"', access),
            HINT = 'Use none, read or append.';
    END IF;
    IF grantee = pg_get_userbyid(timecrypt._owner(t)) THEN
        RETURN;
    END IF;
    PERFORM timecrypt.upgrade_table(table_id);
    EXECUTE format('REVOKE ALL ON SCHEMA %I FROM %I', t.schema_name, grantee);
    IF access <> 'none' THEN
        EXECUTE format('GRANT USAGE ON SCHEMA %I TO %I', t.schema_name, grantee);
    END IF;
    -- One by one, since TimescaleDB passes a grant on to partitions and continuous aggregates.
    FOR relation IN SELECT c.oid::regclass::text FROM pg_class c
                    WHERE c.relnamespace = quote_ident(t.schema_name)::regnamespace AND c.relkind IN ('r', 'v') LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %I', relation, grantee);
        IF access <> 'none' THEN
            EXECUTE format('GRANT SELECT ON %s TO %I', relation, grantee);
        END IF;
    END LOOP;
    IF access <> 'none' THEN
        EXECUTE format('GRANT INSERT ON %I.checkpoints TO %I', t.schema_name, grantee);
    END IF;
    IF access = 'append' THEN
        -- A writer deletes when it compacts, and locks the directory's first row to add streams.
        EXECUTE format('GRANT INSERT ON %1$I.batches, %1$I.pieces, %1$I.dirty, %1$I.tokens TO %2$I;
                        GRANT INSERT, UPDATE ON %1$I.heads TO %2$I;
                        GRANT INSERT, UPDATE (position) ON %1$I.directory TO %2$I;
                        GRANT INSERT, UPDATE, DELETE ON %1$I.nodes, %1$I.tracks TO %2$I;
                        GRANT INSERT ON %1$I.history, %1$I.tree TO %2$I;
                        GRANT INSERT, DELETE ON %1$I.queued, %1$I.slabs TO %2$I;
                        GRANT INSERT, DELETE ON %1$I.chunks TO %2$I;
                        GRANT INSERT, DELETE ON %1$I.digests TO %2$I', t.schema_name, grantee);
        IF timecrypt._is_stock() THEN
            EXECUTE format('GRANT INSERT ON %I.garbage TO %I', t.schema_name, grantee);
        END IF;
    END IF;
END
$$;
COMMENT ON FUNCTION timecrypt.set_access IS 'issues the ordinary GRANTs that let a role read, or also append';
-- The locks that a batch takes, and the directory that they guard.

CREATE FUNCTION timecrypt.lock_streams(table_id bytea, streams uuid[], with_directory boolean DEFAULT false)
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    known bigint;
BEGIN
    -- A writer that has been stopped, or whose machine is gone, must not hold its locks for good.
    IF current_setting('idle_in_transaction_session_timeout') = '0' THEN
        PERFORM set_config('idle_in_transaction_session_timeout', '60s', true);
    END IF;
    EXECUTE format('SELECT count(*) FROM %I.heads WHERE stream = ANY ($1)', t.schema_name)
    INTO known USING streams;
    -- A new stream has no head to lock, and goes in the directory.
    IF with_directory OR known < cardinality(streams) THEN
        EXECUTE format('SELECT FROM %I.directory WHERE position = 0 FOR UPDATE', t.schema_name);
    END IF;
    EXECUTE format('SELECT count(*) FROM (SELECT FROM %I.heads WHERE stream = ANY ($1) ORDER BY stream FOR UPDATE) AS locked',
                   t.schema_name)
    USING streams;
END
$$;
COMMENT ON FUNCTION timecrypt.lock_streams IS 'waits until no other batch can change these streams';

CREATE FUNCTION timecrypt.append_entries(table_id bytea, first_position bigint, entries bytea[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    length bigint;
BEGIN
    PERFORM timecrypt.lock_streams(table_id, '{}', with_directory => true);
    EXECUTE format('SELECT coalesce(max(position) + 1, 0) FROM %I.directory', t.schema_name) INTO length;
    IF first_position IS DISTINCT FROM length THEN
        RAISE serialization_failure USING MESSAGE = format('the directory of "%s" has changed', t.name),
            DETAIL = format('It has %s entries, and the writer expected %s.', length, first_position);
    END IF;
    EXECUTE format('INSERT INTO %I.directory SELECT $1 + n - 1, entry FROM unnest($2) WITH ORDINALITY AS new(entry, n)',
                   t.schema_name)
    USING length, entries;
END
$$;
COMMENT ON FUNCTION timecrypt.append_entries IS 'extends a table''s directory, unless another writer did first';

-- Whatever moves records past older snapshots locks the heads and truncates "placed", which those then see empty.
CREATE FUNCTION timecrypt._check_snapshot(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    is_whole boolean;
BEGIN
    EXECUTE format('SELECT FROM %I.heads LIMIT 0', t.schema_name);
    EXECUTE format('SELECT EXISTS (SELECT FROM %I.placed)', t.schema_name) INTO is_whole;
    IF NOT is_whole THEN
        RAISE serialization_failure USING HINT = 'Read again.', DETAIL = 'The snapshot would miss its rows.',
            MESSAGE = 'a partition has been dropped or has moved since the snapshot was taken';
    END IF;
END
$$;
-- Feeds: the slabs of small commits, until compaction has absorbed them.
--
-- A track's id is 64 times its writer's number, plus its index. A slab is the row with sheet -1.
--
-- The functions that each commit and each query calls put the table's schema on their path, so that their
-- plans are kept. Those plans are made while the relations are small, and must not scan them later.

CREATE FUNCTION timecrypt._create_feeds(schema_name name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('CREATE TABLE %1$I.tracks (track bigint PRIMARY KEY, number bigint NOT NULL) WITH (fillfactor = 10);
                    CREATE TABLE %1$I.slabs (track bigint, sheet integer, number bigint, body bytea NOT NULL,
                                             PRIMARY KEY (track, sheet, number)) WITH (toast_tuple_target = 8160);
                    ALTER TABLE %1$I.slabs ALTER body SET STORAGE EXTERNAL', schema_name);
END
$$;

-- It has no SET clause, which would undo its work.
CREATE FUNCTION timecrypt._enter_schema(table_id bytea) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    s pg_catalog.name;
BEGIN
    SELECT schema_name INTO s FROM timecrypt.catalog WHERE id OPERATOR(pg_catalog.=) table_id
        AND coalesce(pg_catalog.current_setting('timescaledb.restoring', true) OPERATOR(pg_catalog.=) 'off', true);
    IF NOT FOUND THEN
        PERFORM timecrypt._table(table_id);
    ELSIF NOT pg_catalog.has_schema_privilege(s::pg_catalog.text, 'USAGE') THEN
        -- PostgreSQL would pass over such a schema on the path.
        RAISE insufficient_privilege USING MESSAGE = pg_catalog.format('permission denied for schema %s', s);
    END IF;
    RETURN pg_catalog.set_config('search_path', pg_catalog.format('pg_catalog, %I, pg_temp', s), true);
END
$$;

-- It comes before all other locks of its table.
CREATE FUNCTION timecrypt.lock_feeds(table_id bytea, only_track bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF only_track IS NULL THEN
        PERFORM pg_advisory_xact_lock(hashtext('timecrypt.lock_feeds'), hashtext(encode(table_id, 'hex')));
    ELSE
        PERFORM pg_advisory_xact_lock_shared(hashtext('timecrypt.lock_feeds'), hashtext(encode(table_id, 'hex')));
        PERFORM pg_advisory_xact_lock(hashtextextended(encode(table_id, 'hex'), only_track));
    END IF;
END
$$;
COMMENT ON FUNCTION timecrypt.lock_feeds IS 'waits until nobody else can add a slab to one track, or with NULL to any';

-- Without "entries", the caller holds the track's lock and has read the directory and the feed since. Otherwise it
-- may not know of a restore, and a slab that names what is gone would make the table unreadable.
CREATE FUNCTION timecrypt.append_slab(table_id bytea, entries bigint, opening bytea, known bigint[], to_track bigint,
                                      new_number bigint, slab bytea, sheets bytea[]) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    unused text := timecrypt._enter_schema(table_id);
BEGIN
    IF entries IS NOT NULL THEN
        -- As in lock_feeds. An assignment spares the executor.
        unused := pg_advisory_xact_lock_shared(hashtext('timecrypt.lock_feeds'), hashtext(encode(table_id, 'hex')));
        unused := pg_advisory_xact_lock(hashtextextended(encode(table_id, 'hex'), to_track));
        IF current_setting('transaction_isolation') <> 'read committed' THEN
            RETURN false;
        END IF;
        IF cardinality(known) > 0 THEN
            PERFORM FROM tracks WHERE track BETWEEN to_track - to_track % 64 AND to_track - to_track % 64 + 63
                AND number >= known[track % 64 + 1]
                HAVING count(*) < cardinality(array_remove(known, NULL));
            IF FOUND THEN
                RETURN false;
            END IF;
        END IF;
    END IF;
    IF new_number = 1 THEN
        INSERT INTO tracks SELECT to_track, 1 WHERE entries IS NULL OR (
                SELECT position = entries - 1 AND substring(entry FOR length(opening)) = opening
                FROM directory ORDER BY position DESC LIMIT 1)
            ON CONFLICT DO NOTHING;
    ELSE
        UPDATE tracks SET number = new_number WHERE track = to_track AND number = new_number - 1 AND (entries IS NULL OR (
                SELECT position = entries - 1 AND substring(entry FOR length(opening)) = opening
                FROM directory ORDER BY position DESC LIMIT 1));
    END IF;
    IF NOT FOUND AND entries IS NULL THEN
        RAISE serialization_failure USING MESSAGE = 'a feed has changed', DETAIL = 'The slab does not follow the stored one.';
    ELSIF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO slabs VALUES (to_track, -1, new_number, slab);
    IF cardinality(sheets) > 0 THEN
        INSERT INTO slabs SELECT to_track, n - 1, new_number, body
            FROM (SELECT unnest(sheets), generate_series(1, cardinality(sheets))) AS new(body, n) WHERE body <> '';
    END IF;
    RETURN true;
END
$$;
COMMENT ON FUNCTION timecrypt.append_slab IS 'extends a track, unless the feed or the directory is not as the writer saw it';

-- "firsts" has 64 numbers for each writer, one for each of its tracks.
CREATE FUNCTION timecrypt.read_feeds(table_id bytea, writers bigint[], firsts bigint[]) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    unused text := timecrypt._enter_schema(table_id);
BEGIN
    RETURN QUERY SELECT body FROM generate_subscripts(writers, 1) AS at,
        LATERAL (SELECT * FROM tracks WHERE track BETWEEN 64 * writers[at] AND 64 * writers[at] + 63 OFFSET 0) AS t,
        LATERAL (SELECT body FROM slabs AS s WHERE s.track = t.track AND sheet = -1
                 AND s.number BETWEEN least(firsts[64 * at - 63 + t.track % 64], t.number) AND t.number
                 ORDER BY s.number OFFSET 0) AS found;
END
$$;
COMMENT ON FUNCTION timecrypt.read_feeds IS 'the slabs of some writers from given numbers on, and the last of each track in any case';

CREATE FUNCTION timecrypt.read_sheets(table_id bytea, of_tracks bigint[], numbers bigint[], sheets integer[]) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET enable_bitmapscan = off SET work_mem = '32MB' AS $$
DECLARE
    unused text := timecrypt._enter_schema(table_id);
BEGIN
    RETURN QUERY SELECT body FROM generate_subscripts(sheets, 1) AS at,
        LATERAL (SELECT body FROM slabs WHERE track = of_tracks[at] AND sheet = sheets[at] AND number = numbers[at] OFFSET 0) AS found;
END
$$;
COMMENT ON FUNCTION timecrypt.read_sheets IS 'sheets of slabs, in the order in which they are asked for';

CREATE FUNCTION timecrypt.count_slabs(table_id bytea, writer bigint) RETURNS bigint
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    unused text := timecrypt._enter_schema(table_id);
BEGIN
    RETURN (SELECT coalesce(sum(number - (SELECT min(number) FROM slabs AS s WHERE s.track = t.track AND sheet = -1)), 0)
            FROM tracks AS t WHERE track BETWEEN 64 * writer AND 64 * writer + 63);
END
$$;
COMMENT ON FUNCTION timecrypt.count_slabs IS 'about how many slabs of a writer wait for compaction';

-- The last absorbed slab stays without its sheets, since the next one and the heads name it. A number beyond
-- a track's end deletes the track.
CREATE FUNCTION timecrypt.drop_slabs(table_id bytea, of_tracks bigint[], absorbed bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    -- Two clients that tidy at once would meet each other's rows in any order.
    PERFORM pg_advisory_xact_lock(hashtext('timecrypt.drop_slabs'), hashtext(encode(table_id, 'hex')));
    EXECUTE format('WITH gone AS (SELECT * FROM unnest($1, $2) AS gone(track, number)),
        ended AS (DELETE FROM %1$I.tracks AS t USING gone WHERE t.track = gone.track AND t.number < gone.number)
        DELETE FROM %1$I.slabs AS s USING gone WHERE s.track = gone.track AND (s.number, -1) < (gone.number, s.sheet)',
        (timecrypt._table(table_id)).schema_name) USING of_tracks, absorbed;
END
$$;
COMMENT ON FUNCTION timecrypt.drop_slabs IS 'deletes the slabs that every head has absorbed';
-- Writing and reading.
--
-- A batch is one transaction: lock_streams, then put_piece any number of times, then append_batch.

CREATE FUNCTION timecrypt.put_piece(table_id bytea, nonce bytea, number integer, leaves bytea,
                                    chunks bytea, digests bytea, nodes bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET work_mem = '32MB' AS $$
DECLARE
    insertion constant text := 'INSERT INTO %I.%I (time, stream, chain, seq, %s, %s) SELECT * FROM timecrypt._unpack($1, $2, $3)
                                AS record(time timestamptz, stream uuid, chain bigint, seq bigint, %s, %s)';
    t timecrypt.catalog := timecrypt._table(table_id);
BEGIN
    IF octet_length(leaves) > 1 THEN
        EXECUTE format('INSERT INTO %I.pieces VALUES ($1, $2, $3)', t.schema_name) USING nonce, number, leaves;
    END IF;
    IF octet_length(chunks) > 1 THEN
        EXECUTE format(insertion, t.schema_name, 'chunks', 'link', timecrypt._columns(t, false, '%I'),
                       'link bytea', timecrypt._columns(t, false, '%I bytea'))
        USING chunks, t.window_seconds, string_to_array(timecrypt._columns(t, false, '%2$s'), ',')::bigint[];
    END IF;
    IF octet_length(digests) > 1 THEN
        EXECUTE timecrypt._marking_dirty(t, format(
            insertion, t.schema_name, 'digests', 'extremes, digests_proof, extremes_proof', timecrypt._columns(t, true, '%I'),
            'extremes bytea[], digests_proof bytea, extremes_proof bytea', timecrypt._columns(t, true, '%I bytea')))
        USING digests, t.window_seconds, string_to_array(timecrypt._columns(t, true, '%2$s'), ',')::bigint[];
    END IF;
    IF octet_length(nodes) > 1 THEN
        EXECUTE format('INSERT INTO %I.nodes SELECT * FROM timecrypt._unpack_nodes($1)', t.schema_name) USING nodes;
    END IF;
END
$$;
COMMENT ON FUNCTION timecrypt.put_piece IS 'stores some records and nodes of a batch; they count once append_batch has run';

-- A node that stays has closed, and leaves its digests to the rollups. Any other has a new version.
CREATE FUNCTION timecrypt.retire_nodes(table_id bytea, streams uuid[], chains bigint[], levels smallint[],
                                       last_seqs bigint[], stay boolean[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET enable_hashjoin = off SET enable_mergejoin = off AS $$
BEGIN
    EXECUTE format('WITH old AS (SELECT * FROM unnest($1, $2, $3, $4, $5) AS old(stream, chain, level, last_seq, stays)),
                    closed AS (UPDATE %1$I.nodes AS n SET digests = NULL FROM old WHERE stays AND %2$s)
                    DELETE FROM %1$I.nodes AS n USING old WHERE NOT stays AND %2$s', (timecrypt._table(table_id)).schema_name,
                   '(n.stream, n.chain, n.level, n.last_seq) = (old.stream, old.chain, old.level, old.last_seq)')
    USING streams, chains, levels, last_seqs, stay;
END
$$;
COMMENT ON FUNCTION timecrypt.retire_nodes IS 'tidies the nodes that were open before a batch extended their chains';

-- Makes an INSERT or DELETE on the digests queue its buckets, where the rollups need that.
CREATE FUNCTION timecrypt._marking_dirty(t timecrypt.catalog, change text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF timecrypt._is_continuous(t) THEN
        RETURN change;
    END IF;
    RETURN format('WITH changed AS (%s RETURNING stream, time)
                   INSERT INTO %I.dirty SELECT DISTINCT stream, date_bin(%L, time, ''epoch'') FROM changed',
                  change, t.schema_name, (timecrypt._ladder(t.window_seconds))[1] || ' seconds');
END
$$;

-- Deletes the records that the stored heads hold and the new ones do not, however many of them
-- are in the columnstore. A node that holds dead and live ones keeps its children, and loses its totals.
CREATE FUNCTION timecrypt._delete_dead(t timecrypt.catalog, streams uuid[], heads bytea[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
SET timescaledb.max_tuples_decompressed_per_dml_transaction = 0 AS $$
DECLARE
    deletion constant text := 'DELETE FROM %I.%I WHERE stream = $1 AND time >= $2 AND time < $3
                               AND chain = $4 AND seq BETWEEN $5 AND $6';
    from_chunks text := format(deletion, t.schema_name, 'chunks');
    from_digests text;
    d record;
BEGIN
    FOR d IN EXECUTE format('SELECT stream, new.head, dead.* FROM unnest($1, $2) AS new(stream, head)
                             JOIN %I.heads AS old USING (stream), timecrypt._dead_records(old.head, new.head, $3) AS dead',
                            t.schema_name) USING streams, heads, t.window_seconds LOOP
        EXECUTE from_chunks USING d.stream, d.from_time, d.to_time, d.chain, d.first_seq, d.last_seq;
        CONTINUE WHEN d.tail;
        from_digests := coalesce(from_digests, timecrypt._marking_dirty(t, format(deletion, t.schema_name, 'digests')));
        EXECUTE from_digests USING d.stream, d.from_time, d.to_time, d.chain, d.first_seq, d.last_seq;
        EXECUTE format('DELETE FROM %1$I.nodes AS n WHERE %2$s AND NOT EXISTS (
                            SELECT FROM timecrypt.spans($5) AS live
                            WHERE live.chain = $2 AND live.first_seq <= n.last_seq AND n.first_seq <= live.last_seq);
                        UPDATE %1$I.nodes SET digests = NULL, extremes = NULL WHERE %2$s AND extremes IS NOT NULL',
                       t.schema_name, 'stream = $1 AND chain = $2 AND last_seq >= $3 AND first_seq <= $4')
        USING d.stream, d.chain, d.first_seq, d.last_seq, d.head;
    END LOOP;
END
$$;

CREATE FUNCTION timecrypt.append_batch(table_id bytea, nonce bytea, batch bytea, leaves bytea, heads bytea[],
                                       may_drop boolean DEFAULT true) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off SET work_mem = '32MB' AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    swapped bigint;
BEGIN
    IF may_drop THEN
        PERFORM timecrypt._delete_dead(t, ARRAY(SELECT timecrypt._head_stream(head) FROM unnest(heads) AS head), heads);
    END IF;
    EXECUTE format('WITH new AS (SELECT timecrypt._head_stream(head) AS stream, timecrypt._head_version(head) AS version, head
                                 FROM (SELECT unnest($1)) AS new(head)),
                    updated AS (UPDATE %1$I.heads AS old SET version = new.version, head = new.head FROM new
                                WHERE old.stream = new.stream AND old.version = new.version - 1 RETURNING 1),
                    inserted AS (INSERT INTO %1$I.heads SELECT * FROM new WHERE version = 1
                                 ON CONFLICT DO NOTHING RETURNING 1)
                    SELECT (SELECT count(*) FROM updated) + (SELECT count(*) FROM inserted)', t.schema_name)
    INTO swapped USING heads;
    IF swapped IS DISTINCT FROM cardinality(heads) THEN
        RAISE serialization_failure USING MESSAGE = format('a stream of "%s" has changed', t.name),
            DETAIL = 'A head of the batch does not follow the stored one.';
    END IF;
    EXECUTE format('WITH queued AS (INSERT INTO %1$I.queued (nonce) VALUES ($1))
                    INSERT INTO %1$I.batches (nonce, batch, leaves, heads) VALUES ($1, $2, $3, $4)', t.schema_name)
    USING nonce, batch, leaves, ARRAY(SELECT timecrypt._head_body(unnest(heads)));
END
$$;
COMMENT ON FUNCTION timecrypt.append_batch IS 'swaps in a batch''s heads, and deletes the records that they drop; lock_streams comes first';

CREATE FUNCTION timecrypt.read(table_id bytea, request bytea) RETURNS SETOF bytea
    AS 'MODULE_PATHNAME', 'read_wrapper' LANGUAGE c STABLE STRICT
    SET search_path = pg_catalog, pg_temp SET jit = off
    -- Its plans are kept, so they must suit a table of any size. Their bounds exclude partitions already.
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
    SET timescaledb.enable_chunk_append = off SET timescaledb.enable_constraint_aware_append = off;
COMMENT ON FUNCTION timecrypt.read IS 'heads, nodes, summed digests and chunks for one query, in one snapshot';
-- What sharing keeps in the store. Clients check all of it by hashes and signatures.

CREATE FUNCTION timecrypt.put_token(table_id bytea, hash bytea, token bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('INSERT INTO %I.tokens VALUES ($1, $2)', (timecrypt._table(table_id)).schema_name) USING hash, token;
END
$$;
COMMENT ON FUNCTION timecrypt.put_token IS 'stores a sealed token; it counts once the directory names its hash';

CREATE FUNCTION timecrypt.read_tokens(table_id bytea, hashes bytea[]) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT token FROM %I.tokens WHERE hash = ANY ($1)', (timecrypt._table(table_id)).schema_name)
    USING hashes;
END
$$;
COMMENT ON FUNCTION timecrypt.read_tokens IS 'the sealed tokens with these hashes';

CREATE FUNCTION timecrypt.add_access(table_id bytea, role name, access text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    heads text := format('%I.heads', (timecrypt._own_table(table_id)).schema_name);
BEGIN
    IF access = 'none' OR access = 'read' AND has_table_privilege(role, heads, 'INSERT') THEN
        RETURN;
    END IF;
    PERFORM timecrypt.set_access(table_id, role, access);
END
$$;
COMMENT ON FUNCTION timecrypt.add_access IS 'like set_access, but takes nothing away';

-- In both tables below, every role can add rows in its own name. The members of a role share its groups.
-- No other role sees them, or can bury them among rows of its own.

CREATE TABLE timecrypt.groups (
    owner_key bytea CHECK (octet_length(owner_key) = 64),
    name text CHECK (octet_length(name) BETWEEN 1 AND 1024),
    version bigint CHECK (version > 0),
    role name DEFAULT current_user,
    members bytea NOT NULL,
    PRIMARY KEY (owner_key, name, version, role)
);
COMMENT ON TABLE timecrypt.groups IS 'every version of each owner''s signed lists of members';

CREATE TABLE timecrypt.contributions (
    cohort bytea CHECK (octet_length(cohort) = 32),
    bucket timestamptz,
    member integer CHECK (member >= 0),
    role name DEFAULT current_user,
    envelope bytea NOT NULL CHECK (octet_length(envelope) <= 65536),
    PRIMARY KEY (cohort, bucket, member, role)
);
COMMENT ON TABLE timecrypt.contributions IS 'the masked totals that members of cohorts have sealed to their analysts';

ALTER TABLE timecrypt.groups ENABLE ROW LEVEL SECURITY;
ALTER TABLE timecrypt.contributions ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_rows ON timecrypt.groups USING (EXISTS (
    SELECT FROM pg_catalog.pg_roles WHERE rolname = role AND pg_catalog.pg_has_role(oid, 'USAGE')));
CREATE POLICY anyone_reads ON timecrypt.contributions FOR SELECT USING (true);
CREATE POLICY own_rows ON timecrypt.contributions FOR INSERT WITH CHECK (role = current_user);
GRANT SELECT, INSERT ON timecrypt.groups, timecrypt.contributions TO PUBLIC;
-- A table's history: its directory entries and batches in one order, under a Merkle tree (RFC 6962).
--
-- Writers only queue their batches, so they never wait for each other here.

CREATE FUNCTION timecrypt.extend_history(table_id bytea) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    s name := (timecrypt._table(table_id)).schema_name;
    size bigint;
    added bigint;
    joined bigint;
    level integer := 0;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('timecrypt.extend_history'), hashtext(s));
    EXECUTE format('SELECT coalesce(max(position) + 1, 0) FROM %I.history', s) INTO size;
    -- Entries go first, so each batch follows the directory that it names.
    EXECUTE format($sql$
        WITH taken AS (DELETE FROM %1$I.queued RETURNING id, nonce),
        events AS (
            SELECT $1 + row_number() OVER (ORDER BY kind, number) - 1 AS position, entry, nonce, kind, body
            FROM (SELECT decode('00', 'hex') AS kind, position AS number, position AS entry, NULL::bytea AS nonce, entry AS body
                  FROM %1$I.directory WHERE position > (SELECT coalesce(max(entry), -1) FROM %1$I.history)
                  UNION ALL SELECT decode('01', 'hex'), id, NULL, nonce, batch FROM taken JOIN %1$I.batches USING (nonce)) AS new),
        listed AS (INSERT INTO %1$I.history SELECT position, entry, nonce FROM events)
        INSERT INTO %1$I.tree SELECT 0, position, sha256(decode('00', 'hex') || kind || body) FROM events$sql$, s)
    USING size;
    GET DIAGNOSTICS added = ROW_COUNT;
    joined := added;
    WHILE joined > 0 LOOP
        EXECUTE format($sql$
            INSERT INTO %1$I.tree SELECT $1 + 1, l.index / 2, sha256(decode('01', 'hex') || l.hash || r.hash)
            FROM %1$I.tree AS l JOIN %1$I.tree AS r ON r.level = $1 AND r.index = l.index + 1 AND r.index > $2
            WHERE l.level = $1 AND l.index >= $2 AND l.index %% 2 = 0$sql$, s)
        USING level, (size >> level) / 2 * 2;
        GET DIAGNOSTICS joined = ROW_COUNT;
        level := level + 1;
    END LOOP;
    RETURN size + added;
END
$$;
COMMENT ON FUNCTION timecrypt.extend_history IS 'gives new entries and batches their places in the history, and returns its size';

CREATE FUNCTION timecrypt.read_tree(table_id bytea, levels integer[], indices bigint[]) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT hash FROM unnest($1, $2) WITH ORDINALITY AS wanted(level, index, n)
                                 JOIN %I.tree USING (level, index) ORDER BY n', (timecrypt._table(table_id)).schema_name)
    USING levels, indices;
END
$$;
COMMENT ON FUNCTION timecrypt.read_tree IS 'the hashes of whole subtrees of the history, which make up proofs';

-- Kinds: 0 an entry, 1 a batch, and after each batch 2 its leaves, 3 each piece's leaves, 4 each head.
-- What has no place yet comes last, with NULL there.
CREATE FUNCTION timecrypt.read_history(table_id bytea, only_position bigint DEFAULT NULL)
RETURNS TABLE (place bigint, kind integer, body bytea)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    RETURN QUERY EXECUTE format($sql$
        WITH events AS (
            SELECT position, 0 AS stage, position AS number, entry, nonce FROM %1$I.history WHERE $1 IS NULL OR position = $1
            UNION ALL SELECT NULL, 1, position, position, NULL FROM %1$I.directory
                      WHERE $1 IS NULL AND position > (SELECT coalesce(max(entry), -1) FROM %1$I.history)
            UNION ALL SELECT NULL, 2, id, NULL, nonce FROM %1$I.queued WHERE $1 IS NULL)
        SELECT e.position, part.kind, part.body FROM events AS e, LATERAL (
            SELECT 0 AS kind, d.entry AS body FROM %1$I.directory AS d WHERE d.position = e.entry
            UNION ALL SELECT k.* FROM %1$I.batches AS b,
                LATERAL (VALUES (1, b.batch), (2, b.leaves) UNION ALL SELECT 4, unnest(b.heads)) AS k WHERE b.nonce = e.nonce
            UNION ALL SELECT 3, p.leaves FROM %1$I.pieces AS p WHERE p.nonce = e.nonce) AS part
        WHERE $1 IS NULL OR part.kind < 2 ORDER BY e.stage, e.number, part.kind$sql$, (timecrypt._table(table_id)).schema_name)
    USING only_position;
END
$$;
COMMENT ON FUNCTION timecrypt.read_history IS 'the whole history, or one event of it';

-- Everything that is kept of one stream, with cells by column id. Kinds: 0 a rollup's row, with its width in
-- seconds as its level; 1 a node, from the top down; 2 a record's two rows side by side.
CREATE FUNCTION timecrypt.read_stream(table_id bytea, stream uuid)
RETURNS TABLE (kind integer, seconds bigint, level bigint, chain bigint, seq bigint, parts bytea[], chunks bytea[],
               digests bytea[], extremes bytea[])
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
    chunk_cells text;
    digest_cells text;
    l record;
BEGIN
    PERFORM timecrypt._check_snapshot(t);
    SELECT string_agg(CASE WHEN c.name IS NULL THEN 'NULL::bytea' ELSE format('c.%I', c.name) END, ', ' ORDER BY c.n),
           string_agg(CASE WHEN c.summed THEN format('d.%I::bytea', c.name) ELSE 'NULL::bytea' END, ', ' ORDER BY c.n)
    INTO chunk_cells, digest_cells FROM unnest(t.columns, t.summed) WITH ORDINALITY AS c(name, summed, n);
    FOR l IN SELECT * FROM timecrypt._levels(t) LOOP
        RETURN QUERY EXECUTE format('SELECT 0, extract(epoch FROM time)::bigint, extract(epoch FROM $2)::bigint, chain, 0::bigint,
                                            NULL::bytea[], NULL::bytea[], ARRAY[%s], NULL::bytea[] FROM %s AS d WHERE stream = $1',
                                    digest_cells, l.relation)
        USING stream, l.width;
    END LOOP;
    RETURN QUERY EXECUTE format('SELECT 1, 0::bigint, level::bigint, chain, last_seq, ARRAY[children, digests_proof, extremes_proof],
                                        NULL::bytea[], digests, extremes
                                 FROM %I.nodes WHERE stream = $1 ORDER BY level DESC', t.schema_name)
    USING stream;
    RETURN QUERY EXECUTE format('SELECT 2, extract(epoch FROM time)::bigint, 0::bigint, chain, seq,
                                        ARRAY[c.link, d.digests_proof, d.extremes_proof], ARRAY[%2$s], ARRAY[%3$s], d.extremes
                                 FROM (SELECT * FROM %1$s AS c WHERE stream = $1) AS c
                                 FULL JOIN (SELECT * FROM %4$s AS d WHERE stream = $1) AS d USING (time, chain, seq)
                                 ORDER BY time, seq', timecrypt._rows(t, 'chunks'), chunk_cells, digest_cells,
                                timecrypt._rows(t, 'digests'))
    USING stream;
END
$$;
COMMENT ON FUNCTION timecrypt.read_stream IS 'all rows of one stream, for an audit';
-- Moving old partitions to TimescaleDB's columnstore, which only the Community edition has.

CREATE FUNCTION timecrypt._has_columnstore(t timecrypt.catalog, hypertable name) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF timecrypt._timescaledb() IS NULL THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM timescaledb_information.hypertables
                   WHERE hypertable_schema = t.schema_name AND hypertable_name = hypertable AND compression_enabled);
END
$$;

CREATE FUNCTION timecrypt._move_to_columnstore(t timecrypt.catalog, older_than timestamptz, at_most integer)
RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = error AS $$
DECLARE
    p record;
    moved integer := 0;
BEGIN
    -- A partition is due if it has never moved (status bit 1), or has taken rows since (bit 8).
    FOR p IN SELECT c.hypertable_name, partition FROM timescaledb_information.chunks c,
                 CAST(format('%I.%I', c.chunk_schema, c.chunk_name) AS regclass) AS partition
             WHERE c.hypertable_schema = t.schema_name AND c.hypertable_name IN ('chunks', 'digests')
               AND c.range_end <= older_than
             ORDER BY c.range_end, c.hypertable_name LOOP
        EXIT WHEN moved >= at_most;
        CONTINUE WHEN _timescaledb_functions.chunk_status(p.partition) & 9 = 1;
        -- Readers and writers come to the heads first, so this waits for them without a deadlock.
        EXECUTE format('LOCK TABLE %I.heads', t.schema_name);
        IF NOT timecrypt._has_columnstore(t, p.hypertable_name) THEN
            EXECUTE format('ALTER TABLE %I.%I SET (timescaledb.compress, timescaledb.compress_segmentby = ''stream'',
                                                   timescaledb.compress_orderby = ''time, seq'')',
                           t.schema_name, p.hypertable_name);
        END IF;
        EXECUTE format('SELECT %s.compress_chunk($1)', timecrypt._timescaledb()) USING p.partition;
        moved := moved + 1;
    END LOOP;
    -- An older snapshot now misses rows, which its reader would take for tampering. It misses the
    -- row of a table that has been truncated as well, and that is how timecrypt.read can tell.
    IF moved > 0 THEN
        EXECUTE format('TRUNCATE %1$I.placed; INSERT INTO %1$I.placed VALUES (now())', t.schema_name);
    END IF;
    RETURN moved;
END
$$;

CREATE FUNCTION timecrypt.move_to_columnstore(table_id bytea, older_than interval, at_most integer DEFAULT NULL)
RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
BEGIN
    IF NOT timecrypt._has_hypertables(t) THEN
        RAISE feature_not_supported USING MESSAGE = 'the columnstore needs the Community edition of TimescaleDB',
            DETAIL = 'The table was made without TimescaleDB, or is on shards.';
    ELSIF current_setting('timescaledb.license') <> 'timescale' THEN
        RAISE feature_not_supported USING MESSAGE = 'the columnstore needs the Community edition of TimescaleDB',
            DETAIL = 'This store runs the Apache edition.';
    ELSIF older_than IS NULL OR older_than < interval '0' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'the age of partitions must not be null or negative';
    END IF;
    RETURN timecrypt._as_owner(t, format('timecrypt._move_to_columnstore(t, %L, %L)',
                                         to_json(now() - older_than) #>> '{}', at_most));
END
$$;
COMMENT ON FUNCTION timecrypt.move_to_columnstore IS 'moves the partitions that ended this long ago; returns their number';
-- The types of public-key columns, their operators and timecrypt.sum. Ciphertext does not compress and
-- is read whenever its row is, so it is stored inline. The costs make the planner go parallel early.

-- What the aggregates have in common.
CREATE FUNCTION timecrypt._ciphertext_combine(internal, internal) RETURNS internal
    AS 'MODULE_PATHNAME', 'ciphertext_sum_combine_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE COST 100;
CREATE FUNCTION timecrypt._ciphertext_serialize(internal) RETURNS bytea
    AS 'MODULE_PATHNAME', 'ciphertext_sum_final_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 500;
CREATE FUNCTION timecrypt._ciphertext_deserialize(bytea, internal) RETURNS internal
    AS 'MODULE_PATHNAME', 'ciphertext_sum_deserialize_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 500;

-- timecrypt.verdict

CREATE TYPE timecrypt.verdict;
CREATE FUNCTION timecrypt._verdict_in(cstring) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'verdict_in_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._verdict_out(timecrypt.verdict) RETURNS cstring
    AS 'MODULE_PATHNAME', 'verdict_out_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._verdict_recv(internal) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'verdict_recv_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._verdict_send(timecrypt.verdict) RETURNS bytea
    AS 'byteasend' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE timecrypt.verdict (
    INPUT = timecrypt._verdict_in, OUTPUT = timecrypt._verdict_out,
    RECEIVE = timecrypt._verdict_recv, SEND = timecrypt._verdict_send,
    INTERNALLENGTH = VARIABLE, STORAGE = main
);
COMMENT ON TYPE timecrypt.verdict IS 'the encrypted outcome of an equality test; not authenticated';

CREATE FUNCTION timecrypt.verdict(bytea) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'verdict_from_bytea_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 1000;
COMMENT ON FUNCTION timecrypt.verdict(bytea) IS 'checks and converts';
CREATE CAST (bytea AS timecrypt.verdict) WITH FUNCTION timecrypt.verdict(bytea) AS ASSIGNMENT;
CREATE CAST (timecrypt.verdict AS bytea) WITHOUT FUNCTION;
CREATE FUNCTION timecrypt.key(timecrypt.verdict) RETURNS bytea
    AS 'MODULE_PATHNAME', 'ciphertext_key_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.key(timecrypt.verdict) IS 'the public key that a value is under';

-- timecrypt.elgamal

CREATE TYPE timecrypt.elgamal;
CREATE FUNCTION timecrypt._elgamal_in(cstring) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'elgamal_in_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._elgamal_out(timecrypt.elgamal) RETURNS cstring
    AS 'MODULE_PATHNAME', 'elgamal_out_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._elgamal_recv(internal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'elgamal_recv_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._elgamal_send(timecrypt.elgamal) RETURNS bytea
    AS 'byteasend' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE timecrypt.elgamal (
    INPUT = timecrypt._elgamal_in, OUTPUT = timecrypt._elgamal_out,
    RECEIVE = timecrypt._elgamal_recv, SEND = timecrypt._elgamal_send,
    INTERNALLENGTH = VARIABLE, STORAGE = main
);
COMMENT ON TYPE timecrypt.elgamal IS 'a number under additive ElGamal on secp256k1; not authenticated';

CREATE FUNCTION timecrypt.elgamal(bytea) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'elgamal_from_bytea_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 1000;
COMMENT ON FUNCTION timecrypt.elgamal(bytea) IS 'checks and converts';
CREATE CAST (bytea AS timecrypt.elgamal) WITH FUNCTION timecrypt.elgamal(bytea) AS ASSIGNMENT;
CREATE CAST (timecrypt.elgamal AS bytea) WITHOUT FUNCTION;
CREATE FUNCTION timecrypt.key(timecrypt.elgamal) RETURNS bytea
    AS 'MODULE_PATHNAME', 'ciphertext_key_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.key(timecrypt.elgamal) IS 'the public key that a value is under';
CREATE FUNCTION timecrypt.weight(timecrypt.elgamal) RETURNS numeric
    AS 'MODULE_PATHNAME', 'ciphertext_weight_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.weight(timecrypt.elgamal) IS 'a public bound on a value, which is 1 when it is new';
CREATE FUNCTION timecrypt.places(timecrypt.elgamal) RETURNS integer
    AS 'MODULE_PATHNAME', 'ciphertext_places_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.places(timecrypt.elgamal) IS 'the decimal places of a value';

CREATE FUNCTION timecrypt._add(timecrypt.elgamal, timecrypt.elgamal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_add_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._add(timecrypt.elgamal, numeric) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_add_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._add(numeric, timecrypt.elgamal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'constant_add_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(timecrypt.elgamal, timecrypt.elgamal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_subtract_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(timecrypt.elgamal, numeric) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_subtract_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(numeric, timecrypt.elgamal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'constant_subtract_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._multiply(timecrypt.elgamal, numeric) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_multiply_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._multiply(numeric, timecrypt.elgamal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'constant_multiply_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._negate(timecrypt.elgamal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_negate_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE OPERATOR timecrypt.+ (LEFTARG = timecrypt.elgamal, RIGHTARG = timecrypt.elgamal, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.+ (LEFTARG = timecrypt.elgamal, RIGHTARG = numeric, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.+ (LEFTARG = numeric, RIGHTARG = timecrypt.elgamal, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.- (LEFTARG = timecrypt.elgamal, RIGHTARG = timecrypt.elgamal, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.- (LEFTARG = timecrypt.elgamal, RIGHTARG = numeric, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.- (LEFTARG = numeric, RIGHTARG = timecrypt.elgamal, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.* (LEFTARG = timecrypt.elgamal, RIGHTARG = numeric, FUNCTION = timecrypt._multiply);
CREATE OPERATOR timecrypt.* (LEFTARG = numeric, RIGHTARG = timecrypt.elgamal, FUNCTION = timecrypt._multiply);
CREATE OPERATOR timecrypt.- (RIGHTARG = timecrypt.elgamal, FUNCTION = timecrypt._negate);

CREATE FUNCTION timecrypt.equal(timecrypt.elgamal, timecrypt.elgamal) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'ciphertext_equal_wrapper' LANGUAGE c VOLATILE STRICT PARALLEL SAFE COST 10000;
COMMENT ON FUNCTION timecrypt.equal(timecrypt.elgamal, timecrypt.elgamal) IS 'compares under encryption';
CREATE FUNCTION timecrypt.equal(timecrypt.elgamal, numeric) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'ciphertext_equal_constant_wrapper' LANGUAGE c VOLATILE STRICT PARALLEL SAFE COST 10000;
COMMENT ON FUNCTION timecrypt.equal(timecrypt.elgamal, numeric) IS 'compares under encryption';

CREATE FUNCTION timecrypt._elgamal_step(internal, timecrypt.elgamal) RETURNS internal
    AS 'MODULE_PATHNAME', 'ciphertext_sum_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE COST 500;
CREATE FUNCTION timecrypt._elgamal_final(internal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_sum_final_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 500;
CREATE AGGREGATE timecrypt.sum(timecrypt.elgamal) (
    STYPE = internal, SSPACE = 8192, SFUNC = timecrypt._elgamal_step, FINALFUNC = timecrypt._elgamal_final,
    COMBINEFUNC = timecrypt._ciphertext_combine, SERIALFUNC = timecrypt._ciphertext_serialize,
    DESERIALFUNC = timecrypt._ciphertext_deserialize, PARALLEL = SAFE
);
COMMENT ON AGGREGATE timecrypt.sum(timecrypt.elgamal) IS 'adds ciphertext under one key';

-- timecrypt.shareable

CREATE TYPE timecrypt.shareable;
CREATE FUNCTION timecrypt._shareable_in(cstring) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'shareable_in_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._shareable_out(timecrypt.shareable) RETURNS cstring
    AS 'MODULE_PATHNAME', 'shareable_out_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._shareable_recv(internal) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'shareable_recv_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._shareable_send(timecrypt.shareable) RETURNS bytea
    AS 'byteasend' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE timecrypt.shareable (
    INPUT = timecrypt._shareable_in, OUTPUT = timecrypt._shareable_out,
    RECEIVE = timecrypt._shareable_recv, SEND = timecrypt._shareable_send,
    INTERNALLENGTH = VARIABLE, STORAGE = main
);
COMMENT ON TYPE timecrypt.shareable IS 'a number under AFGH on BLS12-381, which can be re-encrypted to a reader; not authenticated';

CREATE FUNCTION timecrypt.shareable(bytea) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'shareable_from_bytea_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 1000;
COMMENT ON FUNCTION timecrypt.shareable(bytea) IS 'checks and converts';
CREATE CAST (bytea AS timecrypt.shareable) WITH FUNCTION timecrypt.shareable(bytea) AS ASSIGNMENT;
CREATE CAST (timecrypt.shareable AS bytea) WITHOUT FUNCTION;
CREATE FUNCTION timecrypt.key(timecrypt.shareable) RETURNS bytea
    AS 'MODULE_PATHNAME', 'ciphertext_key_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.key(timecrypt.shareable) IS 'the public key that a value is under';
CREATE FUNCTION timecrypt.weight(timecrypt.shareable) RETURNS numeric
    AS 'MODULE_PATHNAME', 'ciphertext_weight_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.weight(timecrypt.shareable) IS 'a public bound on a value, which is 1 when it is new';
CREATE FUNCTION timecrypt.places(timecrypt.shareable) RETURNS integer
    AS 'MODULE_PATHNAME', 'ciphertext_places_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.places(timecrypt.shareable) IS 'the decimal places of a value';

CREATE FUNCTION timecrypt._add(timecrypt.shareable, timecrypt.shareable) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_add_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._add(timecrypt.shareable, numeric) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_add_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._add(numeric, timecrypt.shareable) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'constant_add_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(timecrypt.shareable, timecrypt.shareable) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_subtract_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(timecrypt.shareable, numeric) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_subtract_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(numeric, timecrypt.shareable) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'constant_subtract_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._multiply(timecrypt.shareable, numeric) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_multiply_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._multiply(numeric, timecrypt.shareable) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'constant_multiply_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._negate(timecrypt.shareable) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_negate_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE OPERATOR timecrypt.+ (LEFTARG = timecrypt.shareable, RIGHTARG = timecrypt.shareable, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.+ (LEFTARG = timecrypt.shareable, RIGHTARG = numeric, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.+ (LEFTARG = numeric, RIGHTARG = timecrypt.shareable, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.- (LEFTARG = timecrypt.shareable, RIGHTARG = timecrypt.shareable, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.- (LEFTARG = timecrypt.shareable, RIGHTARG = numeric, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.- (LEFTARG = numeric, RIGHTARG = timecrypt.shareable, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.* (LEFTARG = timecrypt.shareable, RIGHTARG = numeric, FUNCTION = timecrypt._multiply);
CREATE OPERATOR timecrypt.* (LEFTARG = numeric, RIGHTARG = timecrypt.shareable, FUNCTION = timecrypt._multiply);
CREATE OPERATOR timecrypt.- (RIGHTARG = timecrypt.shareable, FUNCTION = timecrypt._negate);

CREATE FUNCTION timecrypt.equal(timecrypt.shareable, timecrypt.shareable) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'ciphertext_equal_wrapper' LANGUAGE c VOLATILE STRICT PARALLEL SAFE COST 10000;
COMMENT ON FUNCTION timecrypt.equal(timecrypt.shareable, timecrypt.shareable) IS 'compares under encryption';
CREATE FUNCTION timecrypt.equal(timecrypt.shareable, numeric) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'ciphertext_equal_constant_wrapper' LANGUAGE c VOLATILE STRICT PARALLEL SAFE COST 10000;
COMMENT ON FUNCTION timecrypt.equal(timecrypt.shareable, numeric) IS 'compares under encryption';

CREATE FUNCTION timecrypt._shareable_step(internal, timecrypt.shareable) RETURNS internal
    AS 'MODULE_PATHNAME', 'ciphertext_sum_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE COST 500;
CREATE FUNCTION timecrypt._shareable_final(internal) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_sum_final_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 500;
CREATE AGGREGATE timecrypt.sum(timecrypt.shareable) (
    STYPE = internal, SSPACE = 8192, SFUNC = timecrypt._shareable_step, FINALFUNC = timecrypt._shareable_final,
    COMBINEFUNC = timecrypt._ciphertext_combine, SERIALFUNC = timecrypt._ciphertext_serialize,
    DESERIALFUNC = timecrypt._ciphertext_deserialize, PARALLEL = SAFE
);
COMMENT ON AGGREGATE timecrypt.sum(timecrypt.shareable) IS 'adds ciphertext under one key';

-- timecrypt.shared

CREATE TYPE timecrypt.shared;
CREATE FUNCTION timecrypt._shared_in(cstring) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'shared_in_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._shared_out(timecrypt.shared) RETURNS cstring
    AS 'MODULE_PATHNAME', 'shared_out_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._shared_recv(internal) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'shared_recv_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._shared_send(timecrypt.shared) RETURNS bytea
    AS 'byteasend' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE timecrypt.shared (
    INPUT = timecrypt._shared_in, OUTPUT = timecrypt._shared_out,
    RECEIVE = timecrypt._shared_recv, SEND = timecrypt._shared_send,
    INTERNALLENGTH = VARIABLE, STORAGE = main
);
COMMENT ON TYPE timecrypt.shared IS 'a number that has been re-encrypted to a reader; not authenticated';

CREATE FUNCTION timecrypt.shared(bytea) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'shared_from_bytea_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 1000;
COMMENT ON FUNCTION timecrypt.shared(bytea) IS 'checks and converts';
CREATE CAST (bytea AS timecrypt.shared) WITH FUNCTION timecrypt.shared(bytea) AS ASSIGNMENT;
CREATE CAST (timecrypt.shared AS bytea) WITHOUT FUNCTION;
CREATE FUNCTION timecrypt.key(timecrypt.shared) RETURNS bytea
    AS 'MODULE_PATHNAME', 'ciphertext_key_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.key(timecrypt.shared) IS 'the public key that a value is under';
CREATE FUNCTION timecrypt.weight(timecrypt.shared) RETURNS numeric
    AS 'MODULE_PATHNAME', 'ciphertext_weight_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.weight(timecrypt.shared) IS 'a public bound on a value, which is 1 when it is new';
CREATE FUNCTION timecrypt.places(timecrypt.shared) RETURNS integer
    AS 'MODULE_PATHNAME', 'ciphertext_places_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.places(timecrypt.shared) IS 'the decimal places of a value';

CREATE FUNCTION timecrypt._add(timecrypt.shared, timecrypt.shared) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_add_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._add(timecrypt.shared, numeric) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_add_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._add(numeric, timecrypt.shared) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'constant_add_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(timecrypt.shared, timecrypt.shared) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_subtract_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(timecrypt.shared, numeric) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_subtract_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(numeric, timecrypt.shared) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'constant_subtract_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._multiply(timecrypt.shared, numeric) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_multiply_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._multiply(numeric, timecrypt.shared) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'constant_multiply_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._negate(timecrypt.shared) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_negate_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE OPERATOR timecrypt.+ (LEFTARG = timecrypt.shared, RIGHTARG = timecrypt.shared, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.+ (LEFTARG = timecrypt.shared, RIGHTARG = numeric, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.+ (LEFTARG = numeric, RIGHTARG = timecrypt.shared, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.- (LEFTARG = timecrypt.shared, RIGHTARG = timecrypt.shared, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.- (LEFTARG = timecrypt.shared, RIGHTARG = numeric, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.- (LEFTARG = numeric, RIGHTARG = timecrypt.shared, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.* (LEFTARG = timecrypt.shared, RIGHTARG = numeric, FUNCTION = timecrypt._multiply);
CREATE OPERATOR timecrypt.* (LEFTARG = numeric, RIGHTARG = timecrypt.shared, FUNCTION = timecrypt._multiply);
CREATE OPERATOR timecrypt.- (RIGHTARG = timecrypt.shared, FUNCTION = timecrypt._negate);

CREATE FUNCTION timecrypt._shared_step(internal, timecrypt.shared) RETURNS internal
    AS 'MODULE_PATHNAME', 'ciphertext_sum_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE COST 500;
CREATE FUNCTION timecrypt._shared_final(internal) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_sum_final_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 500;
CREATE AGGREGATE timecrypt.sum(timecrypt.shared) (
    STYPE = internal, SSPACE = 8192, SFUNC = timecrypt._shared_step, FINALFUNC = timecrypt._shared_final,
    COMBINEFUNC = timecrypt._ciphertext_combine, SERIALFUNC = timecrypt._ciphertext_serialize,
    DESERIALFUNC = timecrypt._ciphertext_deserialize, PARALLEL = SAFE
);
COMMENT ON AGGREGATE timecrypt.sum(timecrypt.shared) IS 'adds ciphertext under one key';
-- What the owners of public-key columns keep in the store.
--
-- In the three tables below, every role can add rows in its own name. A column key belongs to one role.

CREATE TABLE timecrypt.column_keys (
    owner_key bytea CHECK (octet_length(owner_key) = 64),
    name text CHECK (octet_length(name) BETWEEN 1 AND 1024),
    version bigint CHECK (version > 0),
    role name DEFAULT current_user,
    record bytea NOT NULL,
    PRIMARY KEY (owner_key, name, version, role)
);
COMMENT ON TABLE timecrypt.column_keys IS 'every version of each owner''s signed column keys and their recipients';

CREATE TABLE timecrypt.reader_keys (
    reader bytea CHECK (octet_length(reader) = 64),
    key bytea CHECK (octet_length(key) = 33),
    role name DEFAULT current_user,
    sealed bytea NOT NULL CHECK (octet_length(sealed) <= 256),
    PRIMARY KEY (reader, key, role)
);
COMMENT ON TABLE timecrypt.reader_keys IS 'the secret keys of shared values, sealed to each of their readers';

-- With its token, a reader opens every value of the column that it can get hold of. So tokens are
-- not for all to see.
CREATE TABLE timecrypt.share_tokens (
    owner_key bytea CHECK (octet_length(owner_key) = 64),
    name text CHECK (octet_length(name) BETWEEN 1 AND 1024),
    recipient text CHECK (octet_length(recipient) BETWEEN 1 AND 1024),
    role name DEFAULT current_user,
    usable_by name[] NOT NULL DEFAULT '{}',
    key bytea NOT NULL CHECK (octet_length(key) <= 256),
    token bytea NOT NULL CHECK (octet_length(token) <= 512),
    PRIMARY KEY (owner_key, name, recipient, role)
);
CREATE INDEX share_tokens_key_idx ON timecrypt.share_tokens (key, recipient);
COMMENT ON TABLE timecrypt.share_tokens IS 'the current sharing token of each column key, for each reader and group';

ALTER TABLE timecrypt.column_keys ENABLE ROW LEVEL SECURITY;
ALTER TABLE timecrypt.reader_keys ENABLE ROW LEVEL SECURITY;
ALTER TABLE timecrypt.share_tokens ENABLE ROW LEVEL SECURITY;
CREATE POLICY anyone_reads ON timecrypt.reader_keys FOR SELECT USING (true);
CREATE POLICY users_read ON timecrypt.share_tokens FOR SELECT USING (EXISTS (
    SELECT FROM pg_catalog.pg_roles WHERE rolname = ANY (usable_by) AND pg_catalog.pg_has_role(oid, 'USAGE')));
CREATE POLICY own_rows ON timecrypt.column_keys USING (role = current_user);
CREATE POLICY own_rows ON timecrypt.reader_keys FOR INSERT WITH CHECK (role = current_user);
CREATE POLICY own_rows ON timecrypt.share_tokens USING (role = current_user);
GRANT SELECT, INSERT ON timecrypt.column_keys, timecrypt.reader_keys TO PUBLIC;
GRANT SELECT, INSERT, UPDATE, DELETE ON timecrypt.share_tokens TO PUBLIC;
-- Sharing and re-keying public-key columns.

CREATE FUNCTION timecrypt.share(value timecrypt.shareable, token bytea) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_share_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 50000;
COMMENT ON FUNCTION timecrypt.share(timecrypt.shareable, bytea) IS 're-encrypts with a sharing token';
CREATE FUNCTION timecrypt.share(value timecrypt.verdict, token bytea) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'ciphertext_share_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 50000;
COMMENT ON FUNCTION timecrypt.share(timecrypt.verdict, bytea) IS 're-encrypts with a sharing token';

CREATE FUNCTION timecrypt.rekey(value timecrypt.elgamal, token bytea) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_rekey_wrapper' LANGUAGE c VOLATILE STRICT PARALLEL SAFE COST 10000;
COMMENT ON FUNCTION timecrypt.rekey(timecrypt.elgamal, bytea) IS 're-encrypts to the next key';
CREATE FUNCTION timecrypt.rekey(value timecrypt.shareable, token bytea) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_rekey_wrapper' LANGUAGE c VOLATILE STRICT PARALLEL SAFE COST 50000;
COMMENT ON FUNCTION timecrypt.rekey(timecrypt.shareable, bytea) IS 're-encrypts to the next key';

-- The caller's own token comes first, so that no other role can get in its way.
CREATE FUNCTION timecrypt._share_token(value_key bytea, recipient_name text) RETURNS bytea
LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tokens bytea[];
    roles name[];
BEGIN
    SELECT coalesce(array_agg(DISTINCT token) FILTER (WHERE role = current_user), array_agg(DISTINCT token)),
           array_agg(DISTINCT role)
    INTO tokens, roles FROM timecrypt.share_tokens WHERE key = value_key AND recipient = recipient_name;
    IF tokens IS NULL THEN
        RAISE undefined_object USING MESSAGE = format('no sharing token for "%s"', recipient_name),
            DETAIL = format('Role "%s" can use none for the key with the id %s.',
                            current_user, encode(substr(value_key, 2, 16), 'hex')),
            HINT = 'The owner makes one with `timecrypt column share`. After a rotation, the column must be re-keyed.';
    ELSIF cardinality(tokens) > 1 THEN
        RAISE ambiguous_alias USING MESSAGE = format('several roles offer a sharing token for "%s"', recipient_name),
            DETAIL = format('They are %s.', array_to_string(roles, ', ')),
            HINT = 'Pass the token of the owner''s role from timecrypt.share_tokens.';
    END IF;
    RETURN tokens[1];
END
$$;

CREATE FUNCTION timecrypt.share(value timecrypt.shareable, recipient text) RETURNS timecrypt.shared
LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE COST 50000 SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN timecrypt.share(value, timecrypt._share_token(timecrypt.key(value), recipient));
END
$$;
COMMENT ON FUNCTION timecrypt.share(timecrypt.shareable, text) IS 're-encrypts to a group or a reader''s public key';

CREATE FUNCTION timecrypt.share(value timecrypt.verdict, recipient text) RETURNS timecrypt.verdict
LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE COST 50000 SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN timecrypt.share(value, timecrypt._share_token(timecrypt.key(value), recipient));
END
$$;
COMMENT ON FUNCTION timecrypt.share(timecrypt.verdict, text) IS 're-encrypts to a group or a reader''s public key';
-- Oblivious queries: images of a table, and shares of their pages.
--
-- The owner packs an image, and a mirror copies it to the second store. Either calls begin_image,
-- put_pages any number of times and end_image, in one transaction.

-- Gives the number of the next image, and the newest one's root and scope.
CREATE FUNCTION timecrypt.begin_image(table_id bytea, as_mirror boolean)
RETURNS TABLE (image bigint, root bytea, width integer, with_points boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
    is_written boolean;
BEGIN
    EXECUTE format('SELECT EXISTS (SELECT FROM %I.batches)', t.schema_name) INTO is_written;
    IF as_mirror AND is_written THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format('encrypted table "%s" is not a mirror', t.name),
            DETAIL = 'It has been written to in this store, and a mirror would replace its images.';
    END IF;
    RETURN QUERY EXECUTE format('SELECT coalesce(id, 0) + 1, root, width, with_points FROM (SELECT) AS one
                                 LEFT JOIN (SELECT * FROM %I.images ORDER BY id DESC LIMIT 1) AS newest ON true', t.schema_name);
END
$$;
COMMENT ON FUNCTION timecrypt.begin_image IS 'waits for others who store an image of a table, and describes its newest';

CREATE FUNCTION timecrypt.put_pages(table_id bytea, image bigint, first_number integer, pages bytea[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('INSERT INTO %I.pages SELECT $1, $2 + n - 1, page FROM unnest($3) WITH ORDINALITY AS new(page, n)',
                   (timecrypt._table(table_id)).schema_name)
    USING image, first_number, pages;
END
$$;
COMMENT ON FUNCTION timecrypt.put_pages IS 'stores some pages of an image';

-- The image before stays, so that readers go on while the second store catches up.
CREATE FUNCTION timecrypt.end_image(table_id bytea, image bigint, width integer, with_points boolean, root bytea,
                                    manifest bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('WITH dropped AS (DELETE FROM %1$I.images WHERE id < $1 - 1),
                         freed AS (DELETE FROM %1$I.pages WHERE image < $1 - 1)
                    INSERT INTO %1$I.images SELECT $1, now(), $2, $3, count(*), $4, $5 FROM %1$I.pages WHERE image = $1',
                   (timecrypt._table(table_id)).schema_name)
    USING image, width, with_points, root, manifest;
END
$$;
COMMENT ON FUNCTION timecrypt.end_image IS 'makes the stored pages a table''s newest image';

CREATE FUNCTION timecrypt.drop_images(table_id bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('TRUNCATE %1$I.images, %1$I.pages', (timecrypt._own_table(table_id)).schema_name);
END
$$;
COMMENT ON FUNCTION timecrypt.drop_images IS 'deletes the images of a table';

CREATE FUNCTION timecrypt.read_roots(table_id bytea) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT root FROM %I.images ORDER BY id DESC', (timecrypt._table(table_id)).schema_name);
END
$$;
COMMENT ON FUNCTION timecrypt.read_roots IS 'the hashes of a table''s images, newest first';

CREATE FUNCTION timecrypt._image(t timecrypt.catalog, root bytea, OUT id bigint)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('SELECT id FROM %I.images WHERE root = $1', t.schema_name) INTO id USING root;
    IF id IS NULL THEN
        RAISE serialization_failure USING MESSAGE = format('an image of "%s" has been replaced', t.name), HINT = 'Read again.';
    END IF;
END
$$;

CREATE FUNCTION timecrypt.read_manifest(table_id bytea, root bytea) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
BEGIN
    RETURN QUERY EXECUTE format('SELECT manifest FROM %I.images WHERE id = $1', t.schema_name)
    USING timecrypt._image(t, root);
END
$$;
COMMENT ON FUNCTION timecrypt.read_manifest IS 'the heads of an image, and the list of its pages';

-- A large sequential scan would go through a small ring of buffers, and never keep the image in memory.
-- A bitmap of one row to a page costs more than it saves.
CREATE FUNCTION timecrypt.read_shares(table_id bytea, root bytea, batch bytea) RETURNS SETOF bytea
    AS 'MODULE_PATHNAME', 'read_shares_wrapper' LANGUAGE c STABLE STRICT
    SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off SET enable_bitmapscan = off;
COMMENT ON FUNCTION timecrypt.read_shares IS 'this store''s half of the pages that a batch of keys selects';

CREATE FUNCTION timecrypt.read_pages(table_id bytea, root bytea, numbers integer[]) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._table(table_id);
BEGIN
    RETURN QUERY EXECUTE format('SELECT page FROM %I.pages WHERE image = $1 AND number = ANY ($2) ORDER BY number', t.schema_name)
    USING timecrypt._image(t, root), numbers;
END
$$;
COMMENT ON FUNCTION timecrypt.read_pages IS 'some pages of an image, openly';
-- A partition takes some 10 ms to make, however few its rows. So a write that is spread over many
-- that do not exist yet gets wider ones.

-- Has TimescaleDB make the partitions that hold these times, by passing a row through each.
CREATE FUNCTION timecrypt._touch_partitions(t timecrypt.catalog, seconds bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    nowhere constant uuid := '00000000-0000-0000-0000-000000000000';
BEGIN
    EXECUTE format('INSERT INTO %1$I.chunks (time, stream, chain, seq, link, rows)
                    SELECT to_timestamp(s), $2, 0, 0, $3, $3 FROM unnest($1) AS s;
                    INSERT INTO %1$I.digests (time, stream, chain, seq, rows)
                    SELECT to_timestamp(s), $2, 0, 0, $3 FROM unnest($1) AS s;
                    DELETE FROM %1$I.chunks WHERE stream = $2;
                    DELETE FROM %1$I.digests WHERE stream = $2', t.schema_name)
    USING seconds, nowhere, timecrypt._placeholder();
END
$$;

CREATE FUNCTION timecrypt._set_partition_width(t timecrypt.catalog, seconds bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('SELECT %1$s.set_chunk_time_interval($1, $3), %1$s.set_chunk_time_interval($2, $3)', timecrypt._timescaledb())
    USING format('%I.chunks', t.schema_name)::regclass, format('%I.digests', t.schema_name)::regclass,
          timecrypt._seconds(seconds);
END
$$;

-- "seconds" has a time, counted from 1970, in each partition of the usual width that a write needs.
CREATE FUNCTION timecrypt.make_partitions(table_id bytea, seconds bigint[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning SET jit = off AS $$
DECLARE
    few constant integer := 64;
    most constant integer := 512;
    t timecrypt.catalog := timecrypt._table(table_id);
    usual bigint := timecrypt._partition_seconds(t.window_seconds);
    width bigint := usual;
    covered tstzmultirange;
    missing bigint[];
    present bigint := extract(epoch FROM now());
BEGIN
    IF NOT timecrypt._has_hypertables(t) THEN
        RETURN;
    END IF;
    SELECT range_agg(tstzrange(range_start, range_end)) INTO covered FROM timescaledb_information.chunks
    WHERE hypertable_schema = t.schema_name AND hypertable_name = 'digests';
    missing := ARRAY(SELECT s FROM unnest(seconds) AS s WHERE (covered @> to_timestamp(s)) IS NOT TRUE);
    IF cardinality(missing) <= few THEN
        RETURN;
    ELSIF NOT pg_has_role(timecrypt._owner(t), 'USAGE') THEN
        IF cardinality(missing) > most THEN
            RAISE program_limit_exceeded USING MESSAGE = format('the rows would take %s new partitions', cardinality(missing)),
                DETAIL = format('Only the role that owns the table in the store can make more than %s at once.', most),
                HINT = 'Write them in that role, or a part of their range at a time.';
        END IF;
        RETURN;
    END IF;

    t := timecrypt._own_table(table_id);
    WHILE (SELECT count(DISTINCT floor(s::numeric / width)) FROM unnest(missing) AS s) > few / 2 LOOP
        width := 2 * width;
    END LOOP;
    -- A wide partition ends where another begins, so the rows that are about to come keep a usual one.
    IF (covered @> now()) IS NOT TRUE THEN
        missing := ARRAY(SELECT s FROM unnest(missing) AS s WHERE floor(s::numeric / usual) <> present / usual);
        PERFORM timecrypt._touch_partitions(t, ARRAY[present]);
    END IF;
    PERFORM timecrypt._set_partition_width(t, width);
    PERFORM timecrypt._touch_partitions(t, missing);
    PERFORM timecrypt._set_partition_width(t, usual);
END
$$;
COMMENT ON FUNCTION timecrypt.make_partitions IS 'makes a few wide partitions for a write that would need many new ones';
-- Giving back the room of what is gone. A table's owner signs each step first.

CREATE FUNCTION timecrypt._restates(entry bytea) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN pg_catalog.substr(entry, 1, 1) OPERATOR(pg_catalog.=) pg_catalog.decode('02', 'hex');

-- A checkpoint of any size from "first" to "last" keeps its proof for good. It also keeps the history after
-- it, while the table has points from before "until", which counts seconds.
CREATE FUNCTION timecrypt._create_checkpoints(schema_name name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('CREATE TABLE %I.checkpoints (first bigint, last bigint PRIMARY KEY, until bigint NOT NULL)', schema_name);
END
$$;

CREATE FUNCTION timecrypt.note_checkpoint(table_id bytea, events bigint, until bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s name := (timecrypt._table(table_id)).schema_name;
BEGIN
    -- The upgrade of a table of format 1 notes all that it can have.
    IF to_regclass(format('%I.checkpoints', s)) IS NOT NULL THEN
        EXECUTE format('INSERT INTO %I.checkpoints VALUES ($1, $1, $2) ON CONFLICT DO NOTHING', s) USING events, until;
    END IF;
END
$$;
COMMENT ON FUNCTION timecrypt.note_checkpoint IS 'keeps what an audit against a checkpoint of this size needs';

CREATE FUNCTION timecrypt._has_image(table_id bytea) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    has_one boolean;
BEGIN
    EXECUTE format('SELECT EXISTS (SELECT FROM %I.images)', (timecrypt._table(table_id)).schema_name) INTO has_one;
    RETURN has_one;
END
$$;

CREATE FUNCTION timecrypt.begin_restating(table_id bytea, retired uuid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
BEGIN
    EXECUTE format('DELETE FROM %1$I.tokens; DELETE FROM %1$I.pages; DELETE FROM %1$I.images', t.schema_name);
    PERFORM timecrypt._delete_streams(t, retired);
END
$$;
COMMENT ON FUNCTION timecrypt.begin_restating IS 'deletes all tokens and images, and all that is kept of some streams';

-- A small history is left whole, since its audit shows more.
CREATE FUNCTION timecrypt.prunable(table_id bytea, oldest_point bigint) RETURNS bigint
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    s name := (timecrypt._table(table_id)).schema_name;
    events bigint;
    bytes numeric;
BEGIN
    EXECUTE format('SELECT max(h.position) FROM %1$I.history AS h JOIN %1$I.directory AS d ON d.position = h.entry
                    WHERE h.entry IS NOT NULL AND timecrypt._restates(d.entry)
                      AND h.position < (SELECT coalesce(min(first), 2 ^ 62)::bigint FROM %1$I.checkpoints WHERE until > $1)', s)
    INTO events USING oldest_point;
    -- An event has some 500 bytes in indexes and in the tree.
    EXECUTE format('SELECT sum(500 + coalesce(pg_column_size(d.entry), pg_column_size(b.heads)))
                    FROM (SELECT * FROM %1$I.history WHERE position < $1 ORDER BY position LIMIT 1024) AS h
                    LEFT JOIN %1$I.directory AS d ON d.position = h.entry LEFT JOIN %1$I.batches AS b USING (nonce)', s)
    INTO bytes USING events;
    RETURN CASE WHEN bytes >= 256 * 1024 THEN events END;
END
$$;
COMMENT ON FUNCTION timecrypt.prunable IS 'the place of the latest restatement that no checkpoint needs the history before';

CREATE FUNCTION timecrypt.prune_history(table_id bytea, entries bigint, events bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    -- The first row of the directory stays as its lock. A node of the tree is needed while its parent reaches
    -- beyond what is pruned, or has a checkpoint's end within it.
    EXECUTE format($sql$
        WITH gone AS (DELETE FROM %1$I.history WHERE position < $2 RETURNING nonce),
        batches AS (DELETE FROM %1$I.batches WHERE nonce IN (SELECT nonce FROM gone)),
        pieces AS (DELETE FROM %1$I.pieces WHERE nonce IN (SELECT nonce FROM gone)),
        entries AS (DELETE FROM %1$I.directory WHERE position > 0 AND position < $1),
        lock AS (UPDATE %1$I.directory SET entry = '' WHERE position = 0),
        ends AS (SELECT coalesce(range_agg(int8range(first, last + 1)), '{}') AS sizes FROM %1$I.checkpoints)
        DELETE FROM %1$I.tree USING ends WHERE (index / 2 + 1) << (level + 1) <= $2
            AND NOT sizes && int8range(((index / 2) << (level + 1)) + 1, (index / 2 + 1) << (level + 1))$sql$,
        (timecrypt._own_table(table_id)).schema_name)
    USING entries, events;
END
$$;
COMMENT ON FUNCTION timecrypt.prune_history IS 'deletes the entries and events before a restatement';

CREATE FUNCTION timecrypt.drop_empty_partitions(table_id bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning SET lock_timeout = '1s' AS $$
DECLARE
    t timecrypt.catalog := timecrypt._own_table(table_id);
    p record;
    is_occupied boolean;
    has_dropped boolean := false;
BEGIN
    IF NOT timecrypt._has_hypertables(t) THEN
        RETURN;
    END IF;
    FOR p IN SELECT format('%I.%I', t.schema_name, hypertable_name) AS hypertable, range_start, range_end,
                    format('SELECT EXISTS (SELECT FROM %I.%I)', chunk_schema, chunk_name) AS test
             FROM timescaledb_information.chunks
             WHERE hypertable_schema = t.schema_name AND hypertable_name IN ('chunks', 'digests') AND range_end < now() LOOP
        EXECUTE p.test INTO is_occupied;
        CONTINUE WHEN is_occupied;
        -- Readers and writers come to the heads first, so this waits for them without a deadlock.
        EXECUTE format('LOCK TABLE %I.heads', t.schema_name);
        EXECUTE p.test INTO is_occupied;
        CONTINUE WHEN is_occupied;
        EXECUTE format('SELECT count(*) FROM %s.drop_chunks($1, older_than => $2, newer_than => $3)', timecrypt._timescaledb())
        USING p.hypertable::regclass, p.range_end, p.range_start;
        has_dropped := true;
    END LOOP;
    -- As after a move to the columnstore, this tells the reader of an older snapshot.
    IF has_dropped THEN
        EXECUTE format('TRUNCATE %1$I.placed; INSERT INTO %1$I.placed VALUES (now())', t.schema_name);
    END IF;
EXCEPTION WHEN lock_not_available THEN
    RETURN;
END
$$;
COMMENT ON FUNCTION timecrypt.drop_empty_partitions IS 'drops the partitions of the past that have no rows, unless the table is busy';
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
-- What comes into the extension's tables from elsewhere: from pg_dump, and from a stock store.

SELECT pg_catalog.pg_extension_config_dump('timecrypt.restore', 'WHERE false UNION ALL SELECT * FROM timecrypt._shared_rows()');

CREATE FUNCTION timecrypt._take_over_table(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
BEGIN
    EXECUTE format('ALTER TABLE %1$I.heads DROP spans, DROP written;
                    ALTER TABLE %1$I.nodes DROP runs, DROP first_window, DROP last_window;
                    DROP TABLE %1$I.garbage', t.schema_name);
    -- TimescaleDB changes no type beside a columnstore.
    IF timecrypt._has_columnstore(t, 'digests') THEN
        EXECUTE format('SELECT count(%1$s.decompress_chunk(partition)) FROM %1$s.show_chunks($1) AS partition', timecrypt._timescaledb())
        USING format('%I.digests', t.schema_name)::regclass;
        EXECUTE format('ALTER TABLE %I.digests SET (timescaledb.compress = false)', t.schema_name);
    END IF;
    EXECUTE format('ALTER TABLE %I.digests %s', t.schema_name,
                   timecrypt._columns(t, true, 'ALTER %1$I TYPE timecrypt.digest USING timecrypt.digest(%1$I::bytea)'));
    IF NOT timecrypt._has_hypertables(t) THEN
        PERFORM timecrypt._make_hypertables(t);
    END IF;
    PERFORM timecrypt._complete_table(t);
END
$$;

-- The stock store's schema has been renamed to timecrypt_stock, in the same transaction.
CREATE FUNCTION timecrypt._take_over() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stock pg_namespace;
    relation text;
    t timecrypt.catalog;
BEGIN
    SELECT * INTO STRICT stock FROM pg_namespace WHERE nspname = 'timecrypt_stock';
    -- Another role has made those relations, so they are read in its name.
    FOREACH relation IN ARRAY timecrypt._shared_parts() LOOP
        EXECUTE format('LOCK TABLE timecrypt_stock.%I', relation);
        EXECUTE format('INSERT INTO timecrypt.%1$I SELECT * FROM jsonb_populate_recordset(NULL::timecrypt.%1$I, $1)', relation)
        USING timecrypt._as_role(stock.nspowner, format('SELECT jsonb_agg("-")::text FROM timecrypt_stock.%I AS "-"', relation))::jsonb;
    END LOOP;
    FOR t IN SELECT * FROM timecrypt.catalog ORDER BY id LOOP
        IF NOT starts_with(t.schema_name, 'tc_') THEN
            RAISE data_corrupted USING MESSAGE = format('"%s" is not the schema of an encrypted table', t.schema_name);
        END IF;
        PERFORM timecrypt._as_owner(t, 'timecrypt._take_over_table(t)');
    END LOOP;
    -- No CASCADE: whatever a user built on the store stops this with PostgreSQL's own message.
    EXECUTE (SELECT 'DROP VIEW ' || string_agg(oid::regclass::text, ', ') FROM pg_class WHERE relnamespace = stock.oid AND relkind = 'v');
    DROP TABLE timecrypt_stock.restore;
    EXECUTE (SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ', ') FROM pg_proc WHERE pronamespace = stock.oid);
    EXECUTE (SELECT 'DROP TABLE ' || string_agg(oid::regclass::text, ', ') FROM pg_class WHERE relnamespace = stock.oid AND relkind = 'r');
    DROP TYPE timecrypt_stock.digest, timecrypt_stock._dead;
    DROP SCHEMA timecrypt_stock;
END
$$;
-- Views for an administrator. A figure is NULL unless the role has the privileges of the table's owner.

-- The figures that `expression` gives about "t", or NULL. Any role can damage a table of its own,
-- and that must not hide the others.
CREATE FUNCTION timecrypt._measure(t timecrypt.catalog, expression text) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF pg_has_role(timecrypt._owner(t), 'USAGE') THEN
        RETURN timecrypt._as_owner(t, expression);
    END IF;
    RETURN NULL;
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'cannot measure encrypted table "%"', t.name USING DETAIL = SQLERRM;
    RETURN NULL;
END
$$;

-- The bytes of a table, hypertable or continuous aggregate, with indexes.
CREATE FUNCTION timecrypt._size(relation text) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    bytes bigint;
BEGIN
    IF timecrypt._timescaledb() IS NULL THEN
        RETURN pg_total_relation_size(relation::regclass);
    END IF;
    EXECUTE format('SELECT coalesce(%s.hypertable_size($1), pg_total_relation_size($1))', timecrypt._timescaledb())
    INTO bytes USING relation::regclass;
    RETURN bytes;
END
$$;

CREATE FUNCTION timecrypt._usage(t timecrypt.catalog, OUT streams bigint, OUT records bigint,
                                 OUT tail_records bigint, OUT chunk_bytes bigint, OUT digest_bytes bigint,
                                 OUT rollup_bytes bigint, OUT log_bytes bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('SELECT count(DISTINCT stream), coalesce(sum(last_seq - first_seq + 1), 0),
                           coalesce(sum(last_seq - first_seq + 1) FILTER (WHERE tail), 0)
                    FROM %I.heads LEFT JOIN timecrypt.spans(%s) ON true', t.schema_name,
                   CASE WHEN timecrypt._is_stock() THEN 'spans' ELSE 'head' END)
    INTO streams, records, tail_records;
    IF to_regclass(format('%I.slabs', t.schema_name)) IS NOT NULL THEN
        -- A slab waits for compaction as a tail's record does. The first of a track may be absorbed.
        EXECUTE format('SELECT $1 + waiting, $2 + waiting
                        FROM (SELECT count(*) - count(DISTINCT track) FROM %I.slabs WHERE sheet = -1) AS slabs(waiting)', t.schema_name)
        INTO records, tail_records USING records, tail_records;
    END IF;
    chunk_bytes := timecrypt._size(format('%I.chunks', t.schema_name));
    digest_bytes := timecrypt._size(format('%I.digests', t.schema_name))
                    + coalesce(pg_total_relation_size(to_regclass(format('%I.nodes', t.schema_name))), 0);
    SELECT coalesce(sum(timecrypt._size(relation)), 0) INTO rollup_bytes FROM timecrypt._levels(t);
    SELECT sum(pg_total_relation_size(to_regclass(format('%I.%I', t.schema_name, relation)))) INTO log_bytes
    FROM unnest('{directory,tokens,heads,batches,pieces,dirty,tracks,slabs}'::text[]) AS relation;
END
$$;

CREATE VIEW timecrypt.tables AS
SELECT t.name, t.schema_name, pg_catalog.pg_get_userbyid(timecrypt._owner(t)) AS owner,
       timecrypt._seconds(t.window_seconds) AS window_length, u.*,
       u.chunk_bytes + u.digest_bytes + u.rollup_bytes + u.log_bytes AS total_bytes, t.id
FROM timecrypt.catalog t,
     pg_catalog.jsonb_to_record(timecrypt._measure(t, 'to_jsonb(timecrypt._usage(t))'))
         AS u(streams bigint, records bigint, tail_records bigint, chunk_bytes bigint, digest_bytes bigint,
              rollup_bytes bigint, log_bytes bigint);
COMMENT ON VIEW timecrypt.tables IS 'encrypted tables and their sizes';

CREATE VIEW timecrypt.fields AS
SELECT t.name AS table_name, t.schema_name, (c.subscript - 1)::integer AS column_id, c.column_name, c.has_digests
FROM timecrypt.catalog t,
     ROWS FROM (pg_catalog.unnest(t.columns), pg_catalog.unnest(t.summed))
         WITH ORDINALITY AS c(column_name, has_digests, subscript)
WHERE c.column_name IS NOT NULL;
COMMENT ON VIEW timecrypt.fields IS 'the columns that hold each table''s chunks and digests';

GRANT SELECT ON timecrypt.tables, timecrypt.fields TO PUBLIC;
-- The views for an administrator that need the extension.

CREATE FUNCTION timecrypt._rollup_status(t timecrypt.catalog)
RETURNS TABLE (level integer, bytes bigint, refreshed timestamptz, lag interval)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    relation text;
    by_hand timestamptz;
    by_policy timestamptz;
    below timestamptz := 'infinity';
BEGIN
    EXECUTE format('SELECT max(started) FROM %I.refreshed', t.schema_name) INTO by_hand;
    FOR level, relation IN SELECT l.level, l.relation FROM timecrypt._levels(t) l ORDER BY 1 LOOP
        bytes := timecrypt._size(relation);
        SELECT max(s.last_run_started_at) INTO by_policy
        FROM timescaledb_information.continuous_aggregates c
        JOIN timescaledb_information.job_stats s ON (s.hypertable_schema, s.hypertable_name) IN (
            (c.view_schema, c.view_name), (c.materialization_hypertable_schema, c.materialization_hypertable_name))
        WHERE c.view_schema = t.schema_name AND c.view_name = 'rollup_' || level AND s.last_run_status = 'Success';
        -- A level is no fresher than the one that it sums.
        below := least(below, greatest(by_hand, by_policy, '-infinity'));
        refreshed := nullif(below, '-infinity');
        EXECUTE format('SELECT coalesce(clock_timestamp() - min(received), ''0'') FROM %I.batches WHERE received > $1',
                       t.schema_name)
        INTO lag USING below;
        RETURN NEXT;
    END LOOP;
END
$$;

CREATE VIEW timecrypt.rollups AS
SELECT t.name AS table_name, CASE WHEN timecrypt._is_continuous(t) THEN 'continuous aggregate' ELSE 'table' END AS kind,
       l.level, l.relation, l.width, s.bytes, s.refreshed, s.lag
FROM timecrypt.catalog t
CROSS JOIN timecrypt._measure(t, 'SELECT jsonb_agg(s) FROM timecrypt._rollup_status(t) s') AS measured
CROSS JOIN timecrypt._levels(t) l
LEFT JOIN pg_catalog.jsonb_to_recordset(measured) AS s(level integer, bytes bigint, refreshed timestamptz, lag interval)
    ON s.level = l.level;
COMMENT ON VIEW timecrypt.rollups IS 'each rollup, and the age of the oldest batch that came after its last refresh';

-- The three views below say what a table's directory says. The store checks no signature.

CREATE FUNCTION timecrypt._entries(t timecrypt.catalog) RETURNS bytea[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    entries bytea[];
BEGIN
    EXECUTE format('SELECT ARRAY(SELECT entry FROM %I.directory ORDER BY position)', t.schema_name) INTO entries;
    RETURN entries;
END
$$;

CREATE VIEW timecrypt.views AS
SELECT t.name AS table_name, v.name, v.streams,
       (SELECT pg_catalog.array_agg(t.columns[id + 1]) FROM pg_catalog.unnest(v.column_ids) AS id) AS fields,
       v.from_time, v.to_time, v.resolution, v.opens, v.dropped
FROM timecrypt.catalog t,
     pg_catalog.jsonb_to_recordset(timecrypt._measure(t, 'SELECT jsonb_agg(v) FROM timecrypt._list_views(timecrypt._entries(t)) v'))
         AS v(name text, streams bigint, column_ids integer[], from_time timestamptz, to_time timestamptz,
              resolution text, opens text[], dropped boolean);
COMMENT ON VIEW timecrypt.views IS 'the views of each table, without their filters on tags; not verified';

CREATE VIEW timecrypt.grants AS
SELECT t.name AS table_name, g.*
FROM timecrypt.catalog t,
     pg_catalog.jsonb_to_recordset(timecrypt._measure(t, 'SELECT jsonb_agg(g) FROM timecrypt._list_grants(timecrypt._entries(t)) g'))
         AS g(view_name text, reader text, group_name text, revoked boolean);
COMMENT ON VIEW timecrypt.grants IS 'who has or had each view; not verified';

CREATE VIEW timecrypt.writers AS
SELECT t.name AS table_name, w.writer, w.streams, w.expires, timecrypt._seconds(w.lifetime) AS lifetime, w.revoked
FROM timecrypt.catalog t,
     pg_catalog.jsonb_to_recordset(timecrypt._measure(t, 'SELECT jsonb_agg(w) FROM timecrypt._list_writers(timecrypt._entries(t)) w'))
         AS w(writer text, streams bigint, expires timestamptz, lifetime bigint, revoked boolean);
COMMENT ON VIEW timecrypt.writers IS 'the certificates of each table''s writers; not verified';

GRANT SELECT ON timecrypt.rollups, timecrypt.views, timecrypt.grants, timecrypt.writers TO PUBLIC;
