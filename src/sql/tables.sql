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
