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
