-- What TimescaleDB's functions and parameters do to an encrypted table. Each takes the caller's rights.

CREATE FUNCTION timecrypt._columns(relation regclass, role text) RETURNS text[]
    AS 'MODULE_PATHNAME', 'columns_wrapper' LANGUAGE c STRICT;
CREATE FUNCTION timecrypt._encrypt_by(relation regclass, time_column text, unit text) RETURNS void
    AS 'MODULE_PATHNAME', 'encrypt_by_wrapper' LANGUAGE c;
CREATE FUNCTION timecrypt._stored_bytes(relation regclass) RETURNS bigint
    AS 'MODULE_PATHNAME', 'stored_bytes_wrapper' LANGUAGE c STRICT;
CREATE FUNCTION timecrypt._retain(relation regclass, policy text) RETURNS void
    AS 'MODULE_PATHNAME', 'retain_wrapper' LANGUAGE c;

CREATE FUNCTION timecrypt._option(relation regclass, name text) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT label::jsonb ->> name FROM pg_seclabel WHERE (objoid, classoid, provider) = (relation, 'pg_class'::regclass, 'timecrypt')
$$;

CREATE FUNCTION timecrypt._set_option(relation regclass, name text, value text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('ALTER TABLE %s OPTIONS (%s %I %s)', relation, CASE WHEN value IS NULL THEN 'DROP' END, name, quote_literal(value));
END
$$;

-- For a domain, its base.
CREATE FUNCTION timecrypt._type_of(relation regclass, name text) RETURNS regtype
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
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

CREATE FUNCTION timecrypt._time_column(relation regclass) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(timecrypt._option(relation, 'time'), (timecrypt._columns(relation, 'time'))[1])
$$;

CREATE FUNCTION timecrypt._time_type(relation regclass) RETURNS regtype
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$ SELECT timecrypt._type_of(relation, timecrypt._time_column(relation)) $$;

CREATE FUNCTION timecrypt._is_integer(type regtype) RETURNS boolean
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$ SELECT type = ANY ('{int2,int4,int8}'::regtype[]) $$;

-- The unit in which a chunk of an integer time would last from an hour to a month. No answer depends on it.
CREATE FUNCTION timecrypt._unit(relation regclass, time_column text, width text) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT (ARRAY['s', 'ms', 'us', 'ns'])[1 + width_bucket(coalesce(substring(width FROM '^[0-9]+$')::numeric, 0), '{3e6,3e9,3e12}'::numeric[])]
    WHERE timecrypt._is_integer(timecrypt._type_of(relation, time_column))
$$;

-- No answer depends on which columns are tags, so a statement that comes too late for that does not fail.
CREATE FUNCTION timecrypt._set_tags(relation regclass, tags text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM timecrypt._type_of(relation, tag) FROM unnest(tags) AS tag;
    PERFORM timecrypt._set_option(relation, 'tags', (SELECT coalesce(string_agg(DISTINCT tag, ','), '') FROM unnest(tags) AS tag));
EXCEPTION WHEN invalid_parameter_value THEN
    RAISE NOTICE 'the tags of % stay %', relation, timecrypt._columns(relation, 'tag')
        USING DETAIL = 'No float, numeric or JSON can be a tag, and a column with values changes its role only by a rewrite.',
              HINT = 'ALTER TABLE ... SET (timecrypt.tags = ''...'') rewrites the table.';
END
$$;

-- As TimescaleDB does, it takes a number for microseconds, and a month for 30 days.
CREATE FUNCTION timecrypt._set_chunk_interval(relation regclass, given text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres AS $$
DECLARE
    type regtype := timecrypt._time_type(relation);
    is_number boolean := given ~ '^-?[0-9]+$';
    width interval;
    months integer;
BEGIN
    IF timecrypt._is_integer(type) THEN
        given := coalesce(given, CASE type::text WHEN 'smallint' THEN '10000' WHEN 'integer' THEN '100000' ELSE '1000000' END);
        IF NOT is_number OR given::numeric NOT BETWEEN 1 AND 2::numeric ^ (SELECT 8 * typlen - 1 FROM pg_type WHERE oid = type) - 1 THEN
            RAISE invalid_parameter_value USING MESSAGE = format('the interval of chunks must be a positive %s', type);
        END IF;
    ELSE
        width := CASE WHEN is_number THEN given || ' microseconds' ELSE coalesce(given, nullif(current_setting('timescaledb.default_chunk_time_interval', true), ''), '7 days') END;
        months := 12 * extract(year FROM width) + extract(month FROM width);
        given := width + make_interval(months => -months, days => 30 * months);
        IF width <= '0' THEN
            RAISE invalid_parameter_value USING MESSAGE = 'the interval of chunks must be positive';
        END IF;
    END IF;
    PERFORM timecrypt._set_option(relation, 'chunk_interval', given);
END
$$;

-- An index that TimescaleDB would make, and that a later statement may name.
CREATE FUNCTION timecrypt._default_index(relation regclass, columns text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_index WHERE indrelid = relation AND columns = ARRAY(
        SELECT attname::text FROM unnest(indkey) WITH ORDINALITY AS key(number, at)
        LEFT JOIN pg_attribute ON (attrelid, attnum) = (relation, number) ORDER BY at) COLLATE "default")
    THEN
        EXECUTE format('CREATE INDEX ON %s (%s DESC)', relation, (SELECT string_agg(quote_ident(name), ', ') FROM unnest(columns) AS name));
    END IF;
END
$$;

CREATE FUNCTION timecrypt._create_hypertable(relation regclass, time_column text, width text, has_index boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unit text := timecrypt._unit(relation, time_column, width);
    is_encrypted boolean := timecrypt._option(relation, 'server') IS NOT NULL;
BEGIN
    IF unit IS NULL AND timecrypt._type_of(relation, time_column) <> ALL ('{timestamptz,timestamp,date}'::regtype[]) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('invalid type for dimension "%s"', time_column),
            HINT = 'Use an integer, timestamp, or date type.';
    ELSIF NOT is_encrypted OR timecrypt._time_column(relation) <> time_column THEN
        PERFORM timecrypt._encrypt_by(relation, time_column, unit);
    END IF;
    PERFORM timecrypt._set_option(relation, 'time', time_column) WHERE timecrypt._option(relation, 'time') IS NULL;
    EXECUTE format('ALTER TABLE %s ALTER %I SET NOT NULL', relation, time_column);
    PERFORM timecrypt._set_chunk_interval(relation, width);
    PERFORM timecrypt._default_index(relation, ARRAY[time_column]) WHERE has_index;
END
$$;

-- A range may have a value for each row, so only a hash dimension becomes a tag.
CREATE FUNCTION timecrypt._add_dimension(relation regclass, name text, is_hash boolean, may_skip boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known text[] := string_to_array(timecrypt._option(relation, 'dimensions'), ',');
BEGIN
    PERFORM timecrypt._type_of(relation, name);
    IF name = ANY (known || timecrypt._time_column(relation)) THEN
        IF NOT may_skip THEN
            RAISE SQLSTATE 'TS160' USING MESSAGE = format('column "%s" is already a dimension', name);
        END IF;
        RAISE NOTICE 'column "%" is already a dimension, skipping', name;
        RETURN false;
    END IF;
    PERFORM timecrypt._set_option(relation, 'dimensions', array_to_string(known || name, ','));
    PERFORM timecrypt._set_tags(relation, timecrypt._columns(relation, 'tag') || name) WHERE is_hash;
    RETURN true;
END
$$;

-- Rows are always compressed, in the order of their time, so most of these are only noted.
CREATE FUNCTION timecrypt._set_parameters(relation regclass, names text[], settings text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tags text[];
BEGIN
    IF 'hypertable' = ANY (names) THEN
        PERFORM timecrypt._create_hypertable(relation, timecrypt._time_column(relation), NULL,
                                             coalesce(settings[array_position(names, 'create_default_indexes')]::boolean, true));
    END IF;
    FOR at IN 1..cardinality(names) LOOP
        IF names[at] = 'chunk_interval' THEN
            PERFORM timecrypt._set_chunk_interval(relation, CASE WHEN timecrypt._is_integer(timecrypt._time_type(relation))
                                                                 THEN settings[at] ELSE settings[at]::interval::text END);
        ELSIF names[at] ~ '^(compress_)?segment_?by$' THEN
            tags := ARRAY(SELECT (parse_ident(name[1]))[1] FROM regexp_matches(settings[at], '((?:"[^"]*"|[^,"])+)', 'g') AS name);
            PERFORM timecrypt._set_tags(relation, tags), timecrypt._set_option(relation, 'segmentby', array_to_string(tags, ',')),
                    timecrypt._set_option(relation, 'compress', 'true');
        ELSIF names[at] ~ '^(compress_)?order_?by$' THEN
            PERFORM timecrypt._set_option(relation, 'orderby', settings[at]), timecrypt._set_option(relation, 'compress', 'true');
        ELSIF names[at] ~ '^(compress|(enable_)?columnstore)$' THEN
            PERFORM timecrypt._set_option(relation, 'compress', settings[at]::boolean::text);
        ELSIF names[at] NOT IN ('hypertable', 'create_default_indexes', 'compress_chunk_time_interval', 'associated_schema', 'associated_table_prefix') THEN
            RAISE feature_not_supported USING MESSAGE = format('parameter "timescaledb.%s" does not apply to an encrypted table', names[at]),
                HINT = 'Leave it out.';
        END IF;
    END LOOP;
END
$$;

-- An id that no hypertable, dimension or job of TimescaleDB's has, nor is -1.
CREATE FUNCTION timecrypt._id(relation regclass, policy text) RETURNS integer
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT -2 - relation::oid::bigint % 500000000 * 4 - coalesce(array_position('{drop_after,compress_after,refresh}', policy), 0)
$$;

-- Adds or removes a policy. "function" is TimescaleDB's, and "given" has its arguments by their names.
CREATE FUNCTION timecrypt._answer_policy(function text, relation regclass, given jsonb, age text, age_type regtype) RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET IntervalStyle = postgres SET DateStyle = ISO AS $$
DECLARE
    policy text := CASE WHEN function ~ 'retention' THEN 'drop_after' WHEN function ~ 'aggregate' THEN 'refresh' ELSE 'compress_after' END;
    time_type regtype := timecrypt._time_type(relation);
    -- The store expires rows by its own time, whichever client maintains it.
    is_stored boolean := policy = 'drop_after' AND NOT timecrypt._is_integer(time_type);
    present text := CASE WHEN is_stored THEN timecrypt.retention(relation) ELSE timecrypt._option(relation, policy) END;
    problem text := format('%s policy %s for hypertable %s', split_part(function, '_', 2),
                           CASE WHEN present IS NULL THEN 'not found' ELSE 'already exists' END, relation);
    longest interval;
BEGIN
    IF (present IS NULL) <> (function LIKE 'add%') THEN
        IF NOT coalesce(given ->> 'if_exists', given ->> 'if_not_exists')::boolean THEN
            RAISE USING MESSAGE = problem, ERRCODE = CASE WHEN present IS NULL THEN 'undefined_object' ELSE 'duplicate_object' END;
        END IF;
        RAISE NOTICE '%, skipping', problem;
        RETURN -1;
    ELSIF function LIKE 'remove%' THEN
        age := NULL;
    ELSIF policy = 'refresh' THEN
        PERFORM timecrypt._bound(relation, given ->> key, timecrypt._age_type(relation), true) FROM unnest('{start_offset,end_offset}'::text[]) AS key;
        age := jsonb_build_object('start_offset', given -> 'start_offset', 'end_offset', given -> 'end_offset',
                                  'schedule_interval', given -> 'schedule_interval', 'next_start', given -> 'initial_start');
    ELSIF policy = 'compress_after' THEN
        age := coalesce(age, '');
    ELSIF age IS NULL OR NOT (CASE WHEN is_stored THEN age_type = 'interval'::regtype ELSE timecrypt._is_integer(age_type) END) THEN
        RAISE invalid_parameter_value USING MESSAGE = format('drop_after must be of type %s', timecrypt._age_type(relation));
    ELSE
        PERFORM timecrypt._bound(relation, age, age_type, true);
    END IF;
    IF is_stored THEN
        -- The longest that the calendar and a local clock can make it, so that no row goes early.
        longest := age::interval + CASE time_type WHEN 'timestamptz'::regtype THEN interval '0' WHEN 'date'::regtype THEN '36 hours' ELSE '12 hours' END;
        PERFORM timecrypt._retain(relation, 'points ' || ceil(extract(epoch FROM longest) + 64800 * extract(year FROM longest)
                                                              + 86400 * extract(month FROM longest)) || 's');
    END IF;
    PERFORM timecrypt._set_option(relation, policy, age);
    RETURN timecrypt._id(relation, policy);
END
$$;

-- The functions that only read. "given" and "types" are as in _answer.
CREATE FUNCTION timecrypt._answer_question(function text, relation regclass, given jsonb, types oid[]) RETURNS jsonb[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    number bigint;
    sizes constant jsonb := '{"index_bytes": 0, "toast_bytes": 0, "chunk_schema": "_timecrypt_internal"}';
BEGIN
    CASE function
    WHEN 'approximate_row_count' THEN
        EXECUTE format('SELECT count(*) FROM %s', relation) INTO number;
    WHEN 'show_chunks' THEN
        RETURN ARRAY(SELECT to_jsonb(c.id) FROM timecrypt._chunks(relation, timecrypt._bound(relation, given ->> 'newer_than', types[3]),
                                                                  timecrypt._bound(relation, given ->> 'older_than', types[2])) c);
    WHEN 'chunks_detailed_size' THEN
        number := timecrypt._stored_bytes(relation);
        RETURN ARRAY(SELECT sizes || jsonb_build_object('chunk_name', name, 'table_bytes', bytes, 'total_bytes', bytes) FROM (
            SELECT c.name, (number::numeric * c.rows / sum(c.rows) OVER ())::bigint FROM timecrypt._chunks(relation, NULL, NULL) c) AS c(name, bytes));
    ELSE
        number := timecrypt._stored_bytes(relation);
    END CASE;
    RETURN ARRAY[CASE WHEN function ~ 'detailed' THEN sizes || jsonb_build_object('table_bytes', number, 'total_bytes', number) ELSE to_jsonb(number) END];
END
$$;

-- The functions that only an owner may call.
CREATE FUNCTION timecrypt._answer_command(function text, relation regclass, given jsonb, types oid[]) RETURNS jsonb[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Such as range//time//1 day//-, where the last part is a partitioning function.
    dimension text[] := regexp_match(given ->> 'dimension', '^(range|hash)//(.*)//(.*)//-$');
    name text := coalesce(dimension[2], given ->> 'time_column_name', given ->> 'column_name');
    space text := given ->> 'partitioning_column';
    may_skip boolean := given ->> 'if_not_exists';
    has_index boolean := given ->> 'create_default_indexes';
    class pg_class := (SELECT c FROM pg_class c WHERE c.oid = relation);
    is_new boolean := timecrypt._option(relation, 'chunk_interval') IS NULL;
    has_rows boolean;
BEGIN
    IF given ? 'dimension' AND dimension IS NULL THEN
        RAISE feature_not_supported USING MESSAGE = format('a partitioning function does not apply to encrypted table %s', relation), HINT = 'Leave it out.';
    ELSIF coalesce(given ->> 'number_partitions', CASE dimension[1] WHEN 'hash' THEN dimension[3] END,
                   CASE WHEN space IS NOT NULL OR function = 'set_number_partitions' THEN '0' END)::integer NOT BETWEEN 1 AND 32767 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'a dimension must have from 1 to 32767 partitions';
    END IF;
    CASE function
    WHEN 'create_hypertable' THEN
        IF NOT is_new AND NOT may_skip THEN
            RAISE SQLSTATE 'TS110' USING MESSAGE = format('table "%s" is already a hypertable', class.relname);
        ELSIF NOT is_new THEN
            RAISE NOTICE 'table "%" is already a hypertable, skipping', class.relname;
        ELSE
            IF timecrypt._option(relation, 'server') IS NULL AND NOT (given ->> 'migrate_data')::boolean THEN
                EXECUTE format('SELECT EXISTS (SELECT FROM %s)', relation) INTO has_rows;
            END IF;
            IF has_rows THEN
                RAISE feature_not_supported USING MESSAGE = format('table "%s" is not empty', class.relname),
                    HINT = 'You can migrate data by specifying ''migrate_data => true'' when calling this function.';
            ELSIF name IS NULL OR dimension[1] = 'hash' THEN
                RAISE invalid_parameter_value USING MESSAGE = 'the first dimension must be a range of a column';
            END IF;
            PERFORM timecrypt._create_hypertable(relation, name, coalesce(nullif(dimension[3], '-'), given ->> 'chunk_time_interval'), has_index);
            PERFORM timecrypt._add_dimension(relation, space, true, false) WHERE space IS NOT NULL;
            PERFORM timecrypt._default_index(relation, ARRAY[space, name]) WHERE space IS NOT NULL AND has_index;
        END IF;
    WHEN 'add_dimension' THEN
        IF dimension IS NULL AND (given ? 'number_partitions') = (given ? 'chunk_time_interval') THEN
            RAISE invalid_parameter_value USING MESSAGE = 'must specify either the number of partitions or an interval';
        END IF;
        is_new := timecrypt._add_dimension(relation, name, dimension[1] = 'hash' OR given ? 'number_partitions', may_skip);
    WHEN 'set_chunk_time_interval', 'set_partitioning_interval' THEN
        PERFORM timecrypt._set_chunk_interval(relation, coalesce(given ->> 'chunk_time_interval', given ->> 'partition_interval', '0'))
        WHERE coalesce(given ->> 'dimension_name' = timecrypt._time_column(relation), true);
    WHEN 'set_number_partitions' THEN
    WHEN 'set_integer_now_func' THEN
        IF timecrypt._option(relation, 'integer_now') IS NOT NULL AND NOT (given ->> 'replace_if_exists')::boolean THEN
            RAISE duplicate_object USING MESSAGE = format('custom time function already set for hypertable "%s"', class.relname);
        ELSIF NOT timecrypt._is_integer(timecrypt._time_type(relation)) THEN
            RAISE invalid_parameter_value USING MESSAGE = 'custom time function not supported';
        END IF;
        PERFORM timecrypt._set_option(relation, 'integer_now', given ->> 'integer_now_func');
    WHEN 'drop_chunks' THEN
        RETURN ARRAY(SELECT to_jsonb(chunk) FROM timecrypt._drop_chunks(
            relation, timecrypt._bound(relation, given ->> 'newer_than', types[3]), timecrypt._bound(relation, given ->> 'older_than', types[2])) AS chunk);
    WHEN 'refresh_continuous_aggregate' THEN
        PERFORM timecrypt._refresh(relation, timecrypt._bound(relation, given ->> 'window_start', types[2], is_local => true),
                                   timecrypt._bound(relation, given ->> 'window_end', types[3], is_local => true));
    ELSE
        name := timecrypt._answer_policy(function, relation, given, coalesce(given ->> 'drop_after', given ->> 'compress_after', given ->> 'after'), types[2]);
        RETURN ARRAY[CASE function WHEN 'remove_compression_policy' THEN to_jsonb(name <> '-1') ELSE to_jsonb(name) END];
    END CASE;
    RETURN ARRAY[jsonb_build_object('hypertable_id', timecrypt._id(relation, ''), 'dimension_id', timecrypt._id(relation, ''), 'created', is_new,
                                    'schema_name', (SELECT nspname FROM pg_namespace WHERE oid = class.relnamespace),
                                    'table_name', class.relname, 'column_name', name)];
END
$$;

-- Answers a call of one of TimescaleDB's functions, whose arguments come as text. It gives the values of all
-- rows in turn. Arguments and values are found by name, since signatures differ between versions.
CREATE FUNCTION timecrypt._answer(called oid, relation regclass, texts text[], types oid[]) RETURNS text[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    p pg_proc := (SELECT p FROM pg_proc p WHERE p.oid = called);
    given jsonb := jsonb_strip_nulls(jsonb_object(p.proargnames[:p.pronargs], texts)) - p.proargnames[1];
    class pg_class := (SELECT c FROM pg_class c WHERE c.oid = relation);
    refused text;
    answers jsonb[];
BEGIN
    SELECT min(key) INTO refused FROM jsonb_object_keys(given) AS key
    WHERE key IN ('partitioning_func', 'time_partitioning_func', 'drop_created_before') OR p.proname ~ '_chunks$' AND key LIKE 'created%'
       OR CASE WHEN p.proname = 'add_retention_policy' AND key = 'initial_start' THEN (given ->> key)::timestamptz > now() END;
    IF refused IS NOT NULL THEN
        RAISE feature_not_supported USING MESSAGE = format('this "%s" does not apply to encrypted table %s', refused, relation), HINT = 'Leave it out.';
    ELSIF (p.proname ~ '^convert|compress_chunk') <> (class.oid IS NULL) THEN
        RAISE undefined_table USING MESSAGE = format('%s is not a %s', relation, CASE WHEN class.oid IS NULL THEN 'hypertable' ELSE 'chunk' END);
    ELSIF class.oid IS NULL OR class.relkind = 'i' THEN
        -- Every chunk is compressed, and every index empty.
        RETURN ARRAY[CASE WHEN class.oid IS NULL THEN relation::text ELSE '0' END];
    ELSIF p.proname ~ 'continuous_aggregate' AND class.relkind <> 'v' THEN
        RAISE invalid_parameter_value USING MESSAGE = format('%s is not a continuous aggregate', relation);
    END IF;
    relation := coalesce(timecrypt._rows_of(relation), relation);
    IF p.proname ~ '_size$|^show_|^approximate_' THEN
        answers := timecrypt._answer_question(p.proname, relation, given, types);
    ELSIF pg_has_role(class.relowner, 'USAGE') THEN
        answers := timecrypt._answer_command(p.proname, relation, given, types);
    ELSE
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of hypertable "%s"', class.relname);
    END IF;
    RETURN ARRAY(SELECT CASE WHEN key IS NULL THEN answer #>> '{}' ELSE answer ->> key END
                 FROM unnest(answers) WITH ORDINALITY AS a(answer, at)
                 LEFT JOIN unnest(p.proargnames[p.pronargs + 1:]) WITH ORDINALITY AS k(key, place) ON true ORDER BY at, place);
END
$$;
