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
