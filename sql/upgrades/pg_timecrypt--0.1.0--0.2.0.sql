SET LOCAL search_path = pg_catalog, pg_temp;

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

CREATE OR REPLACE FUNCTION timecrypt._table(table_id bytea) RETURNS timecrypt.catalog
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

CREATE OR REPLACE FUNCTION timecrypt._own_table(table_id bytea) RETURNS timecrypt.catalog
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

CREATE OR REPLACE FUNCTION timecrypt._create_rollups(t timecrypt.catalog) RETURNS void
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

CREATE OR REPLACE FUNCTION timecrypt.create_table(table_id bytea, table_name text, owner_key bytea, salt bytea,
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

CREATE OR REPLACE FUNCTION timecrypt.lock_streams(table_id bytea, streams uuid[], with_directory boolean DEFAULT false)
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

DROP FUNCTION timecrypt.put_piece;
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

CREATE OR REPLACE FUNCTION timecrypt.extend_history(table_id bytea) RETURNS bigint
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

CREATE FUNCTION timecrypt._placeholder() RETURNS bytea
    AS 'MODULE_PATHNAME', 'placeholder_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;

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

CREATE TABLE timecrypt.restore (part text NOT NULL, content jsonb NOT NULL, CONSTRAINT needs_its_trigger CHECK (false));
COMMENT ON TABLE timecrypt.restore IS 'takes the rows that timecrypt.backup() gave';
GRANT SELECT, INSERT ON timecrypt.restore TO PUBLIC;

CREATE FUNCTION timecrypt._shared_parts() RETURNS text[]
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT '{catalog,tombstones,lineages,groups,contributions,column_keys,reader_keys,share_tokens}'::text[]
$$;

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
SELECT pg_catalog.pg_extension_config_dump('timecrypt.restore', 'WHERE false UNION ALL SELECT * FROM timecrypt._shared_rows()');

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

CREATE OR REPLACE FUNCTION timecrypt._delete_dead(t timecrypt.catalog, streams uuid[], heads bytea[]) RETURNS void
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

CREATE OR REPLACE FUNCTION timecrypt.read(table_id bytea, request bytea) RETURNS SETOF bytea
    AS 'MODULE_PATHNAME', 'read_wrapper' LANGUAGE c STABLE STRICT
    SET search_path = pg_catalog, pg_temp SET jit = off
    -- Its plans are kept, so they must suit a table of any size. Their bounds exclude partitions already.
    SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
    SET timescaledb.enable_chunk_append = off SET timescaledb.enable_constraint_aware_append = off;
COMMENT ON FUNCTION timecrypt.read IS 'heads, nodes, summed digests and chunks for one query, in one snapshot';

CREATE FUNCTION timecrypt._unpack_nodes(piece bytea)
    RETURNS TABLE (stream uuid, chain bigint, first_seq bigint, last_seq bigint, level smallint, digests_proof bytea,
                   extremes_proof bytea, digests bytea[], extremes bytea[], children bytea)
    AS 'MODULE_PATHNAME', 'unpack_nodes_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

DROP FUNCTION timecrypt.read_stream;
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

CREATE OR REPLACE FUNCTION timecrypt._usage(t timecrypt.catalog, OUT streams bigint, OUT records bigint,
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

CREATE OR REPLACE FUNCTION timecrypt._add_columns(table_id bytea, column_names text[], has_digests boolean[]) RETURNS void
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

CREATE OR REPLACE FUNCTION timecrypt.drop_table(table_id bytea) RETURNS void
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

CREATE OR REPLACE FUNCTION timecrypt.set_access(table_id bytea, grantee name, access text) RETURNS void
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

CREATE FUNCTION timecrypt._restates(entry bytea) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN pg_catalog.substr(entry, 1, 1) OPERATOR(pg_catalog.=) pg_catalog.decode('02', 'hex');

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

CREATE FUNCTION timecrypt._proof_of_sums(t timecrypt.catalog, sum text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT $sql$decode('0200', 'hex')$sql$ || string_agg(
               format($sql$ || coalesce(decode(%L, 'hex') || sha256(decode('02', 'hex') || %s::bytea), '')$sql$,
                      CASE WHEN id < 128 THEN '' ELSE to_hex(id % 128 + 128) END
                          || lpad(to_hex(CASE WHEN id < 128 THEN id ELSE id / 128 END), 2, '0'),
                      format(sum, c.name)), '' ORDER BY id)
    FROM unnest(t.columns, t.summed) WITH ORDINALITY AS c(name, summed, n), LATERAL (SELECT n - 1) AS number(id) WHERE c.summed
$$;

CREATE OR REPLACE FUNCTION timecrypt._refresh_some(t timecrypt.catalog) RETURNS boolean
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

DROP FUNCTION timecrypt.put_summaries, timecrypt.read_log, timecrypt._pack_image, timecrypt._image_root,
    timecrypt.build_image, timecrypt._read_records, timecrypt.read_records, timecrypt.begin_mirror,
    timecrypt.end_mirror;

-- pg_dump gets these tables' rows through timecrypt.restore. Only leaving the extension takes a
-- table off the list of those that it dumps.
DO $$
DECLARE
    relation text;
BEGIN
    FOREACH relation IN ARRAY '{catalog,groups,contributions,column_keys,reader_keys,share_tokens}'::text[] LOOP
        EXECUTE pg_catalog.format('ALTER EXTENSION pg_timecrypt DROP TABLE timecrypt.%1$I;
                                   ALTER EXTENSION pg_timecrypt ADD TABLE timecrypt.%1$I', relation);
    END LOOP;
END
$$;

-- Any role can damage a table of its own, and that must not stop the update.
DO $$
DECLARE
    t timecrypt.catalog;
BEGIN
    FOR t IN SELECT * FROM timecrypt.catalog c WHERE timecrypt._is_continuous(c) LOOP
        BEGIN
            PERFORM timecrypt._as_owner(t, 'timecrypt._widen_rollups(t)');
        EXCEPTION WHEN OTHERS THEN
            RAISE WARNING 'the rollups of "%" keep their narrow partitions', t.name USING DETAIL = SQLERRM;
        END;
    END LOOP;
END
$$;

CREATE FUNCTION timecrypt._outline_head(head bytea) RETURNS bigint[]
    AS 'MODULE_PATHNAME', 'outline_head_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._outline_node(children bytea) RETURNS bigint[]
    AS 'MODULE_PATHNAME', 'outline_node_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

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

CREATE FUNCTION timecrypt._is_stock() RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN false;

CREATE FUNCTION timecrypt._complete_table(t timecrypt.catalog) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- A continuous aggregate refreshes by time alone.
    EXECUTE format('CREATE INDEX ON %I.digests (time)', t.schema_name);
    PERFORM timecrypt._create_rollups(t);
END
$$;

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

CREATE FUNCTION timecrypt._rows(t timecrypt.catalog, relation text) RETURNS text
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%I.%I', t.schema_name, relation)
$$;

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

CREATE OR REPLACE FUNCTION timecrypt.add_columns(table_id bytea, column_names text[], summed boolean[]) RETURNS void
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

CREATE OR REPLACE FUNCTION timecrypt._has_columnstore(t timecrypt.catalog, hypertable name) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF timecrypt._timescaledb() IS NULL THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM timescaledb_information.hypertables
                   WHERE hypertable_schema = t.schema_name AND hypertable_name = hypertable AND compression_enabled);
END
$$;

CREATE OR REPLACE FUNCTION timecrypt.move_to_columnstore(table_id bytea, older_than interval, at_most integer DEFAULT NULL)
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

CREATE OR REPLACE FUNCTION timecrypt._size(relation text) RETURNS bigint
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

CREATE FUNCTION timecrypt._create_feeds(schema_name name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('CREATE TABLE %1$I.tracks (track bigint PRIMARY KEY, number bigint NOT NULL) WITH (fillfactor = 10);
                    CREATE TABLE %1$I.slabs (track bigint, sheet integer, number bigint, body bytea NOT NULL,
                                             PRIMARY KEY (track, sheet, number)) WITH (toast_tuple_target = 8160);
                    ALTER TABLE %1$I.slabs ALTER body SET STORAGE EXTERNAL', schema_name);
END
$$;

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
