-- What TimescaleDB's functions and parameters do to an encrypted table. Each takes the caller's rights.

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
