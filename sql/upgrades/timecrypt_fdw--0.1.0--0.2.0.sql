SET LOCAL search_path = pg_catalog, pg_temp;

CREATE TABLE timecrypt.encrypted_database (server name NOT NULL, is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only));
COMMENT ON TABLE timecrypt.encrypted_database IS 'the server for new tables with a time column, in every schema but "local"';
SELECT pg_catalog.pg_extension_config_dump('timecrypt.encrypted_database', '');

CREATE VIEW timecrypt._guarded_schemas AS
SELECT n.oid AS id, d.server FROM timecrypt.encrypted_database d, pg_catalog.pg_namespace n
WHERE n.nspname !~ '^(local$|information_schema$|pg_|_timescaledb_)';
GRANT SELECT ON timecrypt.encrypted_database, timecrypt._guarded_schemas TO PUBLIC;

CREATE FUNCTION timecrypt.encrypt_database(server name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_foreign_server v JOIN pg_foreign_data_wrapper w ON w.oid = v.srvfdw
                   WHERE v.srvname = encrypt_database.server AND w.fdwname = 'timecrypt_fdw') THEN
        RAISE undefined_object USING MESSAGE = format('timecrypt_fdw has no server "%s"', server);
    END IF;
    INSERT INTO timecrypt.encrypted_database VALUES (server) ON CONFLICT (is_only) DO UPDATE SET server = excluded.server;
END
$$;
COMMENT ON FUNCTION timecrypt.encrypt_database IS 'has every new table with a time column encrypted or refused, outside the schema "local"';

CREATE FUNCTION timecrypt._plaintext_series() RETURNS oid[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH RECURSIVE times(id) AS (
        SELECT unnest('{date,timestamp,timestamptz}'::regtype[])::oid
        UNION SELECT t.oid FROM pg_type t JOIN times ON t.typbasetype = times.id)
    SELECT ARRAY(SELECT c.oid FROM pg_class c JOIN timecrypt._guarded_schemas s ON s.id = c.relnamespace
                 WHERE c.relkind IN ('r', 'p', 'm')
                   AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND atttypid IN (TABLE times))
                   AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e')))
$$;

CREATE FUNCTION timecrypt._guard_series() RETURNS event_trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    plain regclass;
BEGIN
    IF NOT EXISTS (SELECT FROM timecrypt.encrypted_database) THEN
        RETURN;
    ELSIF TG_EVENT = 'ddl_command_start' THEN
        PERFORM set_config('timecrypt.plaintext_series', timecrypt._plaintext_series()::text, true);
        RETURN;
    END IF;
    SELECT id INTO plain FROM unnest(timecrypt._plaintext_series()) AS id
    WHERE id <> ALL (coalesce(nullif(current_setting('timecrypt.plaintext_series', true), ''), '{}')::oid[]);
    IF FOUND THEN
        RAISE feature_not_supported USING MESSAGE = format('%s would be a time series in plaintext', plain),
            HINT = 'Make an encrypted table with CREATE TABLE and fill it with INSERT, or use the schema "local".';
    END IF;
END
$$;

CREATE EVENT TRIGGER timecrypt_before_series ON ddl_command_start
    WHEN TAG IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE MATERIALIZED VIEW', 'CREATE SCHEMA',
                 'ALTER TABLE', 'ALTER MATERIALIZED VIEW', 'ALTER SCHEMA', 'ALTER TYPE')
    EXECUTE FUNCTION timecrypt._guard_series();

CREATE EVENT TRIGGER timecrypt_after_series ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO', 'CREATE MATERIALIZED VIEW', 'CREATE SCHEMA',
                 'ALTER TABLE', 'ALTER MATERIALIZED VIEW', 'ALTER SCHEMA', 'ALTER TYPE')
    EXECUTE FUNCTION timecrypt._guard_series();
ALTER EVENT TRIGGER timecrypt_before_series ENABLE ALWAYS;
ALTER EVENT TRIGGER timecrypt_after_series ENABLE ALWAYS;

CREATE OR REPLACE FUNCTION timecrypt._namesake(relation oid, stored text) RETURNS text
LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT min(c.oid::regclass::text) FROM pg_class c JOIN pg_foreign_table t ON t.ftrelid = c.oid
    WHERE c.relnamespace IN (SELECT id FROM timecrypt._encrypted_schemas UNION SELECT id FROM timecrypt._guarded_schemas)
      AND c.oid <> relation AND ('table_name=' || stored) = ANY (t.ftoptions) AND (c.relowner, t.ftserver) = (
        SELECT relowner, ftserver FROM pg_class JOIN pg_foreign_table ON ftrelid = oid WHERE oid = relation)
$$;

CREATE FUNCTION timecrypt._for_timescaledb(relation regclass, function_name text) RETURNS regclass
    AS 'MODULE_PATHNAME', 'for_timescaledb_wrapper' LANGUAGE c STABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._constraints(relation oid) RETURNS TABLE (kind text, name text, condition text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT 'check', conname::text, pg_get_expr(conbin, conrelid) FROM pg_constraint
    WHERE conrelid = relation AND contype = 'c' AND convalidated
    UNION ALL SELECT 'not null', attname::text, format('%I IS NOT NULL', attname) FROM pg_attribute
    WHERE attrelid = relation AND attnum > 0 AND attnotnull
    UNION ALL SELECT 'partition', '', bound FROM pg_get_partition_constraintdef(relation) AS bound WHERE bound IS NOT NULL
$$;

-- An encrypted table with values of a type, at any depth.
CREATE FUNCTION timecrypt._table_with_type(type oid) RETURNS text
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH RECURSIVE holders(id) AS (
        SELECT type UNION SELECT holder FROM holders, LATERAL (
            SELECT oid FROM pg_type WHERE id IN (typelem, typbasetype)
            UNION ALL SELECT unnest(ARRAY[rngtypid, rngmultitypid]) FROM pg_range WHERE rngsubtype = id
            UNION ALL SELECT c.reltype FROM pg_depend d JOIN pg_class c ON c.oid = d.objid
                      WHERE (d.refclassid, d.refobjid, d.classid) = ('pg_type'::regclass, id, 'pg_class'::regclass)) AS found(holder))
    SELECT min(a.attrelid::regclass::text) FROM pg_attribute a JOIN pg_foreign_table t ON t.ftrelid = a.attrelid
    JOIN pg_foreign_server v ON v.oid = t.ftserver JOIN pg_foreign_data_wrapper w ON w.oid = v.srvfdw
    WHERE w.fdwname = 'timecrypt_fdw' AND a.atttypid IN (TABLE holders)
$$;

-- Whether a new column of a type would not be NULL in a plaintext table's rows, or might not be allowed to.
CREATE FUNCTION timecrypt._shuns_null(type oid) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('SELECT NULL::%s', type::regtype);
    RETURN (SELECT typdefault IS NOT NULL FROM pg_type WHERE oid = type);
EXCEPTION WHEN not_null_violation OR check_violation THEN
    RETURN true;
END
$$;

CREATE FUNCTION timecrypt._gateway_id() RETURNS text
    AS 'MODULE_PATHNAME', 'gateway_id_wrapper' LANGUAGE c STABLE;

CREATE FUNCTION timecrypt.adopt(relation regclass DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t record;
BEGIN
    FOR t IN SELECT c.oid::regclass AS name, EXISTS (SELECT FROM unnest(f.ftoptions) AS o WHERE o LIKE 'gateway=%') AS has_one
             FROM pg_class c JOIN pg_foreign_table f ON f.ftrelid = c.oid JOIN pg_foreign_server v ON v.oid = f.ftserver
             JOIN pg_foreign_data_wrapper w ON w.oid = v.srvfdw
             WHERE w.fdwname = 'timecrypt_fdw'
               AND coalesce(c.oid = relation, pg_has_role(c.relowner, 'USAGE') AND c.relpersistence <> 't') LOOP
        EXECUTE format('ALTER FOREIGN TABLE %s OPTIONS (%s gateway %L)', t.name, CASE WHEN t.has_one THEN 'SET' ELSE 'ADD' END,
                       timecrypt._gateway_id());
    END LOOP;
    IF NOT FOUND AND relation IS NOT NULL THEN
        RAISE undefined_table USING MESSAGE = format('%s is not an encrypted table', relation);
    END IF;
END
$$;
COMMENT ON FUNCTION timecrypt.adopt IS 'lets a restored gateway remove rows of one encrypted table, or of all that the caller owns';

-- A gateway that is updated in place is the one that declared its tables.
SELECT timecrypt.adopt();

CREATE OR REPLACE VIEW timecrypt.views AS
SELECT v.name, v.table_name, v.filter, v.streams, v.fields, v.from_time, v.to_time, v.resolution, v.stats, v.groups,
       s.name AS server, v.tags
FROM timecrypt._servers() s,
     pg_catalog.jsonb_to_recordset(timecrypt._list_views(s.name))
         AS v(name text, table_name text, filter text, streams bigint, fields text[], from_time timestamptz,
              to_time timestamptz, resolution text, stats text[], groups text[], tags text[]);

CREATE FUNCTION timecrypt.erase(table_name text, tags jsonb DEFAULT '{}', before timestamptz DEFAULT NULL,
                                server text DEFAULT NULL) RETURNS text
    AS 'MODULE_PATHNAME', 'erase_wrapper' LANGUAGE c;
COMMENT ON FUNCTION timecrypt.erase IS 'deletes streams or their old rows and destroys their keys, at once; returns a signed receipt';

CREATE FUNCTION timecrypt._columns(relation regclass, role text) RETURNS text[]
    AS 'MODULE_PATHNAME', 'columns_wrapper' LANGUAGE c STRICT;
CREATE FUNCTION timecrypt._make_anew(relation regclass) RETURNS void
    AS 'MODULE_PATHNAME', 'make_anew_wrapper' LANGUAGE c STRICT;
CREATE FUNCTION timecrypt._drop_range(relation regclass, from_time timestamptz, to_time timestamptz) RETURNS void
    AS 'MODULE_PATHNAME', 'drop_range_wrapper' LANGUAGE c STRICT;
CREATE FUNCTION timecrypt._retain(relation regclass, policy text) RETURNS void
    AS 'MODULE_PATHNAME', 'retain_wrapper' LANGUAGE c;

CREATE FUNCTION timecrypt._option(relation regclass, name text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT option_value FROM pg_foreign_table, pg_options_to_table(ftoptions) WHERE ftrelid = relation AND option_name = name
$$;

CREATE FUNCTION timecrypt._set_option(relation regclass, name text, value text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('ALTER FOREIGN TABLE %s OPTIONS (%s %I %s)', relation,
                   CASE WHEN value IS NULL THEN 'DROP' WHEN timecrypt._option(relation, name) IS NULL THEN 'ADD' ELSE 'SET' END,
                   name, quote_literal(value));
END
$$;

-- For a domain, its base.
CREATE FUNCTION timecrypt._type_of(relation regclass, name text) RETURNS regtype
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    type regtype;
BEGIN
    WITH RECURSIVE types(id) AS (SELECT atttypid FROM pg_attribute WHERE attrelid = relation AND attname = name AND attnum > 0
                                 UNION ALL SELECT typbasetype FROM pg_type JOIN types ON oid = id)
    SELECT id INTO type FROM pg_type JOIN types ON oid = id WHERE typbasetype = 0;
    IF NOT FOUND THEN
        RAISE undefined_column USING MESSAGE = format('column "%s" does not exist', name);
    END IF;
    RETURN type;
END
$$;

-- No answer depends on which columns are tags, so a statement that comes too late for that does not fail.
CREATE FUNCTION timecrypt._set_tags(relation regclass, tags text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM timecrypt._type_of(relation, tag) FROM unnest(tags) AS tag;
    PERFORM timecrypt._set_option(relation, 'tags', (SELECT coalesce(string_agg(DISTINCT tag, ','), '') FROM unnest(tags) AS tag));
EXCEPTION WHEN invalid_parameter_value THEN
    RAISE NOTICE 'the tags of % stay %', relation, timecrypt._columns(relation, 'tag')
        USING DETAIL = 'A column cannot become a tag or a field once it has values, and no float, numeric or JSON can be a tag.';
END
$$;

-- As TimescaleDB does, it takes a number for microseconds, and a month for 30 days.
CREATE FUNCTION timecrypt._set_chunk_interval(relation regclass, given text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
DECLARE
    width interval := CASE WHEN given ~ '^-?[0-9]+$' THEN given || ' microseconds' ELSE coalesce(given, '7 days') END;
    months integer := 12 * extract(year FROM width) + extract(month FROM width);
BEGIN
    IF width <= '0' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'the interval of chunks must be positive';
    END IF;
    PERFORM timecrypt._set_option(relation, 'chunk_interval', (width + make_interval(months => -months, days => 30 * months))::text);
END
$$;

-- Rows are always compressed, in the order of their time.
CREATE FUNCTION timecrypt._set_parameters(relation regclass, names text[], settings text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    FOR at IN 1..cardinality(names) LOOP
        IF names[at] = 'chunk_interval' THEN
            PERFORM timecrypt._set_chunk_interval(relation, settings[at]::interval::text);
        ELSIF names[at] = 'hypertable' THEN
            PERFORM timecrypt._create_hypertable(relation, (timecrypt._columns(relation, 'time'))[1], timecrypt._option(relation, 'chunk_interval'));
        ELSIF names[at] ~ '^(compress_)?segment_?by$' THEN
            PERFORM timecrypt._set_tags(relation, ARRAY(SELECT (parse_ident(name[1]))[1]
                                                        FROM regexp_matches(settings[at], '((?:"[^"]*"|[^,"])+)', 'g') AS name));
        ELSIF names[at] ~ '^(compress|(enable_)?columnstore|create_default_indexes)$' THEN
            PERFORM settings[at]::boolean;
        ELSIF names[at] !~ '^(compress_)?order_?by$' THEN
            RAISE feature_not_supported USING MESSAGE = format('parameter "timescaledb.%s" does not apply to an encrypted table', names[at]),
                HINT = 'Leave it out.';
        END IF;
    END LOOP;
END
$$;

CREATE FUNCTION timecrypt._create_hypertable(relation regclass, time_column text, width text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF timecrypt._type_of(relation, time_column) <> ALL ('{timestamptz,timestamp,date}'::regtype[]) THEN
        RAISE feature_not_supported USING MESSAGE = 'the time of an encrypted table must be a timestamp or a date';
    ELSIF timecrypt._columns(relation, 'time') <> ARRAY[time_column] THEN
        PERFORM timecrypt._make_anew(relation);
        PERFORM timecrypt._set_option(relation, 'time', time_column);
    END IF;
    EXECUTE format('ALTER FOREIGN TABLE %s ALTER %I SET NOT NULL', relation, time_column);
    PERFORM timecrypt._set_chunk_interval(relation, width);
END
$$;

-- A bound of drop_chunks, as the store counts time. "time_type" is that of the table's time.
CREATE FUNCTION timecrypt._bound(given text, type regtype, time_type regtype) RETURNS timestamptz
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    is_zoned boolean := time_type = 'timestamptz'::regtype;
BEGIN
    IF type = 'interval'::regtype THEN
        RETURN CASE WHEN is_zoned THEN now() - given::interval ELSE (localtimestamp - given::interval) AT TIME ZONE 'UTC' END;
    ELSIF type <> ALL (ARRAY[time_type, 'unknown', 'date']) AND NOT (is_zoned AND type = 'timestamp'::regtype) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('invalid time argument type "%s"', type),
            HINT = format('Try casting the argument to "%s".', time_type);
    END IF;
    -- TimescaleDB takes a date or a timestamp as UTC, whatever the session's zone.
    RETURN CASE coalesce(nullif(type, 'unknown'::regtype), time_type) WHEN 'timestamptz'::regtype THEN given::timestamptz
                WHEN 'date'::regtype THEN given::date::timestamp AT TIME ZONE 'UTC' ELSE given::timestamp AT TIME ZONE 'UTC' END;
END
$$;

-- Deletes the whole intervals between the bounds, and names those that had rows.
CREATE FUNCTION timecrypt._drop_chunks(relation regclass, newer_than timestamptz, older_than timestamptz) RETURNS text[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
DECLARE
    width interval := coalesce(timecrypt._option(relation, 'chunk_interval'), '7 days');
    time_column text := (timecrypt._columns(relation, 'time'))[1];
    from_time timestamptz := coalesce(date_bin(width, newer_than - interval '1 microsecond', 'epoch') + width, '-infinity');
    to_time timestamptz := coalesce(date_bin(width, older_than, 'epoch'), 'infinity');
    names text[];
BEGIN
    IF coalesce(newer_than, older_than) IS NULL OR newer_than >= older_than THEN
        RAISE invalid_parameter_value USING MESSAGE = 'invalid time range for dropping chunks',
            HINT = 'Give older_than, newer_than or both, with newer_than the earlier.';
    END IF;
    EXECUTE format('SELECT ARRAY(SELECT format(''%%s from %%s'', $4, date_bin($1, %1$I, ''epoch'')) FROM ONLY %2$s
                                 WHERE %1$I >= $2 AND %1$I < $3 GROUP BY date_bin($1, %1$I, ''epoch'') ORDER BY date_bin($1, %1$I, ''epoch''))',
                   time_column, relation)
    INTO names USING width, from_time, to_time, relation;
    PERFORM timecrypt._drop_range(relation, from_time, to_time);
    RETURN names;
END
$$;

-- Whether a policy is to be added or removed. Fails or says why not, as TimescaleDB does.
CREATE FUNCTION timecrypt._changes_policy(relation regclass, function text, present text, may_skip boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    problem text := format('%s policy %s for hypertable %s', split_part(function, '_', 2),
                           CASE WHEN present IS NULL THEN 'not found' ELSE 'already exists' END, relation);
BEGIN
    IF (present IS NULL) = (function LIKE 'add%') THEN
        RETURN true;
    ELSIF NOT may_skip THEN
        RAISE USING MESSAGE = problem, ERRCODE = CASE WHEN present IS NULL THEN 'undefined_object' ELSE 'duplicate_object' END;
    END IF;
    RAISE NOTICE '%, skipping', problem;
    RETURN false;
END
$$;

-- Answers a call of one of TimescaleDB's functions, whose arguments come as text. It gives the values of all
-- rows in turn. Those are found by name, since signatures differ between versions.
CREATE FUNCTION timecrypt._answer(called oid, relation regclass, texts text[], types oid[]) RETURNS text[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- An id that no hypertable, dimension or job has, nor is -1.
    id constant integer := -2 - relation::oid::bigint % 1000000000;
    p pg_proc := (SELECT p FROM pg_proc p WHERE p.oid = called);
    given jsonb := jsonb_strip_nulls(jsonb_object(p.proargnames[:p.pronargs], texts)) - p.proargnames[1];
    -- Such as range//time//1 day//-, where the last part is a partitioning function.
    dimension text[] := regexp_match(given ->> 'dimension', '^(range|hash)//(.*)//(.*)//-$');
    name text := coalesce(dimension[2], given ->> 'time_column_name', given ->> 'column_name');
    may_skip boolean := coalesce(given ->> 'if_not_exists', given ->> 'if_exists');
    class pg_class := (SELECT c FROM pg_class c WHERE c.oid = relation);
    is_new boolean;
    time_type regtype;
    age interval;
    answer text;
BEGIN
    SELECT min(key) INTO answer FROM jsonb_object_keys(given) AS key
    WHERE key IN ('associated_schema_name', 'associated_table_prefix', 'partitioning_func', 'time_partitioning_func', 'drop_created_before')
       OR key = 'dimension' AND dimension IS NULL OR p.proname = 'drop_chunks' AND key LIKE 'created%'
       OR CASE WHEN p.proname = 'add_retention_policy' AND key = 'initial_start' THEN (given ->> key)::timestamptz > now() END;
    IF answer IS NOT NULL THEN
        RAISE feature_not_supported USING MESSAGE = format('this "%s" does not apply to encrypted table %s', answer, relation),
            HINT = 'Leave it out.';
    ELSIF p.proname = 'approximate_row_count' THEN
        EXECUTE format('SELECT count(*) FROM %s', relation) INTO answer;
        RETURN ARRAY[answer];
    ELSIF NOT pg_has_role(class.relowner, 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of hypertable "%s"', class.relname);
    END IF;

    time_type := timecrypt._type_of(relation, (timecrypt._columns(relation, 'time'))[1]);
    CASE p.proname
    WHEN 'create_hypertable' THEN
        is_new := timecrypt._option(relation, 'chunk_interval') IS NULL;
        IF is_new THEN
            PERFORM timecrypt._create_hypertable(relation, name, coalesce(nullif(dimension[3], '-'), given ->> 'chunk_time_interval'));
            PERFORM timecrypt._set_tags(relation, timecrypt._columns(relation, 'tag') || (given ->> 'partitioning_column'))
            WHERE given ? 'partitioning_column';
        ELSIF may_skip THEN
            RAISE NOTICE 'table "%" is already a hypertable, skipping', class.relname;
        ELSE
            RAISE SQLSTATE 'TS110' USING MESSAGE = format('table "%s" is already a hypertable', class.relname);
        END IF;
    WHEN 'add_dimension' THEN
        is_new := true;
        IF dimension[1] = 'hash' OR given ? 'number_partitions' THEN
            PERFORM timecrypt._set_tags(relation, timecrypt._columns(relation, 'tag') || name);
        ELSE
            RAISE NOTICE 'the % column "%" does not become a tag, since a range may have a value for each row',
                timecrypt._type_of(relation, name), name;
        END IF;
    WHEN 'set_chunk_time_interval', 'set_partitioning_interval' THEN
        PERFORM timecrypt._set_chunk_interval(relation, coalesce(given ->> 'chunk_time_interval', given ->> 'partition_interval'))
        WHERE NOT given ? 'dimension_name' OR ARRAY[given ->> 'dimension_name'] = timecrypt._columns(relation, 'time');
    WHEN 'drop_chunks' THEN
        RETURN timecrypt._drop_chunks(relation, timecrypt._bound(given ->> 'newer_than', types[3], time_type),
                                      timecrypt._bound(given ->> 'older_than', types[2], time_type));
    WHEN 'add_retention_policy', 'remove_retention_policy' THEN
        IF p.proname LIKE 'add%' AND (types[2] <> 'interval'::regtype OR texts[2] IS NULL) THEN
            RAISE invalid_parameter_value USING MESSAGE = 'drop_after must be an interval';
        END IF;
        is_new := timecrypt._changes_policy(relation, p.proname, timecrypt.retention(relation), may_skip);
        -- The longest that the calendar and a local clock can make it, so that no row goes early.
        age := (given ->> 'drop_after')::interval + CASE time_type WHEN 'timestamptz'::regtype THEN interval '0'
                                                                   WHEN 'date'::regtype THEN '36 hours' ELSE '12 hours' END;
        PERFORM timecrypt._retain(relation, 'points ' || ceil(extract(epoch FROM age) + 64800 * extract(year FROM age)
                                                              + 86400 * extract(month FROM age)) || 's') WHERE is_new;
        answer := CASE WHEN is_new THEN id ELSE -1 END;
    ELSE
        is_new := timecrypt._changes_policy(relation, p.proname, timecrypt._option(relation, 'compress_after'), may_skip);
        PERFORM timecrypt._set_option(relation, 'compress_after', CASE WHEN p.proname LIKE 'add%' THEN coalesce(texts[2], '') END) WHERE is_new;
        answer := CASE WHEN p.prorettype = 'boolean'::regtype THEN is_new::text WHEN is_new THEN id::text ELSE '-1' END;
    END CASE;
    given := jsonb_build_object('hypertable_id', id, 'dimension_id', id, 'created', is_new, 'table_name', class.relname, 'column_name', name,
                                'schema_name', (SELECT nspname FROM pg_namespace WHERE oid = class.relnamespace));
    RETURN CASE WHEN p.proretset THEN ARRAY(SELECT given ->> key FROM unnest(p.proargnames[p.pronargs + 1:]) AS key) ELSE ARRAY[answer] END;
END
$$;
