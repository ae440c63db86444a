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
