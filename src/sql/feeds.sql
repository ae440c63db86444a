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
