-- Creates the extensions, and functions that build the byte formats. The store checks no
-- signature or MAC, so these need no keys: lanes hold their numbers in the clear.
SET client_min_messages = error;
CREATE EXTENSION timescaledb;
CREATE EXTENSION pg_timecrypt;
CREATE SCHEMA fixture;
GRANT USAGE ON SCHEMA fixture TO PUBLIC;
SET search_path = fixture;

CREATE FUNCTION byte(n bigint) RETURNS bytea RETURN set_byte('\x00', 0, n::integer);
CREATE FUNCTION zeros(n integer) RETURNS bytea RETURN decode(repeat('00', n), 'hex');
CREATE FUNCTION unsigned(n bigint) RETURNS bytea LANGUAGE sql AS $$
    SELECT CASE WHEN n < 128 THEN fixture.byte(n) ELSE fixture.byte(n % 128 + 128) || fixture.unsigned(n / 128) END
$$;
CREATE FUNCTION signed(n bigint) RETURNS bytea RETURN unsigned(CASE WHEN n < 0 THEN -2 * n - 1 ELSE 2 * n END);
CREATE FUNCTION word(n bigint) RETURNS bytea
    RETURN (SELECT string_agg(byte(n >> 8 * i & 255), '' ORDER BY i) FROM generate_series(0, 7) i);
CREATE FUNCTION sized(b bytea) RETURNS bytea RETURN unsigned(length(b)) || b;
CREATE FUNCTION list(items bytea[]) RETURNS bytea
    RETURN unsigned(cardinality(items)) || (SELECT coalesce(string_agg(item, ''), '') FROM unnest(items) item);
CREATE FUNCTION stream(n integer) RETURNS uuid RETURN lpad(to_hex(n), 32, '0')::uuid;
CREATE FUNCTION id(name text) RETURNS bytea RETURN sha256(convert_to(name, 'UTF8'));

-- Every chain is chain 7, and its record `seq` lies in window seq - 1.
CREATE FUNCTION node(seq bigint) RETURNS bytea RETURN word(7) || unsigned(seq) || signed(seq - 1) || zeros(12);
CREATE FUNCTION link(seq bigint) RETURNS bytea
    RETURN node(seq) || CASE seq WHEN 1 THEN '\x0100'::bytea ELSE '\x0001' END || zeros(16);

-- One part of one lane. Its tag is 1, and so counts the records of a sum.
CREATE FUNCTION digest(s integer, seq bigint, lane bigint, column_id integer DEFAULT 1) RETURNS timecrypt.digest
    RETURN timecrypt.digest('\x0101' || uuid_send(stream(s)) || unsigned(column_id) || '\x00010101'
                            || word(lane) || zeros(8) || word(1) || zeros(8) || '\x01' || link(seq) || '\x00' || zeros(16));
CREATE FUNCTION lane(d timecrypt.digest) RETURNS bigint
    RETURN (SELECT sum(get_byte(d::bytea, 23 + i)::bigint << 8 * i) FROM generate_series(0, 6) i);

-- The tree over the records from a to b has nodes of a day, of 32 days, and above those one without totals.
CREATE FUNCTION level(a bigint, b bigint) RETURNS integer
    RETURN CASE WHEN a = b THEN 0 WHEN (a - 1) / 24 = (b - 1) / 24 THEN 5 WHEN (a - 1) / 768 = (b - 1) / 768 THEN 6 ELSE 7 END;
CREATE FUNCTION children(a bigint, b bigint) RETURNS TABLE (a bigint, b bigint) LANGUAGE sql AS $$
    SELECT greatest($1, n * width + 1), least($2, (n + 1) * width)
    FROM (SELECT ('{1,24,768}'::bigint[])[fixture.level($1, $2) - 4]) AS of(width), generate_series(($1 - 1) / width, ($2 - 1) / width) n
$$;
CREATE FUNCTION hash_of_sums(s integer, a bigint, b bigint) RETURNS bytea
    RETURN (SELECT sha256('\x030200' || '\x00'::bytea || sha256('\x02' || timecrypt.sum(digest(s, seq, 1, 0))::bytea)
                                     || '\x02' || sha256('\x02' || timecrypt.sum(digest(s, seq, seq, 2))::bytea))
            FROM generate_series(a, b) seq);
CREATE FUNCTION branch(s integer, a bigint, b bigint) RETURNS bytea
    RETURN byte(level(a, b)) || unsigned(a) || signed(a - 1) || CASE WHEN a < b THEN unsigned(b - a) || unsigned(b - a) ELSE '' END
           || zeros(12) || id('below') || CASE level(a, b) WHEN 7 THEN zeros(64) ELSE hash_of_sums(s, a, b) || id('extremes') END;
CREATE FUNCTION proof(context bytea) RETURNS bytea RETURN sized('\x02' || sized(context) || '\x02' || id('value'));

-- A head with one span.
CREATE FUNCTION head(s integer, version integer, first_seq bigint, last_seq bigint) RETURNS bytea
    RETURN '\x01' || sized('\x02' || uuid_send(stream(s)) || zeros(32) || '\x0100' || unsigned(version) || '\x01'
                           || unsigned(first_seq) || signed(first_seq - 1) || node(last_seq) || '\x000100'
                           || '\x01' || branch(s, 1, last_seq) || '\x00000000') || '\x0000';

-- A table with hourly windows and the columns time, a tag, "value" and "note".
CREATE FUNCTION create_table(name text) RETURNS name
    RETURN timecrypt.create_table(id(name), name, '\x01', '\x02', 3600, '{NULL,value,note}', '{f,t,f}');

-- Appends some records, whose value is their position, and a head that holds them from `live` on.
CREATE FUNCTION append(name text, s integer, version integer, first_seq bigint, last_seq bigint, live bigint DEFAULT 1)
RETURNS void LANGUAGE plpgsql SET search_path = fixture AS $$
DECLARE
    nonce bytea := word(s) || word(version) || word(last_seq);
    extremes bytea := list(ARRAY[sized('first'), '\x00', sized('least')]);
    nodes bytea;
BEGIN
    PERFORM timecrypt.lock_streams(id(name), ARRAY[stream(s)]);
    EXECUTE format('DELETE FROM tc_%s.nodes WHERE stream = $1', name) USING stream(s);
    WITH RECURSIVE tree(a, b) AS (SELECT 1::bigint, last_seq UNION ALL SELECT c.* FROM tree, children(a, b) c WHERE tree.a < tree.b)
    SELECT string_agg(uuid_send(stream(s)) || byte(level(a, b)) || unsigned(a) || node(b)
                      || sized('\x01' || (SELECT string_agg(branch(s, c.a, c.b), '') FROM children(tree.a, tree.b) c))
                      || proof('') || proof('salt') || '\x00' || extremes, '')
    INTO nodes FROM tree WHERE a < b;
    PERFORM timecrypt.put_piece(id(name), nonce, 0, '\x0100',
        '\x02' || string_agg(start || proof(link(seq)) || '\x0000'
                                   || list(ARRAY[sized('times'), '\x00', sized('values'), sized('notes')]) || '\x00', ''),
        '\x02' || string_agg(start || '\x00' || proof('') || proof(link(seq))
                                   || list(ARRAY[sized(digest(s, seq, 1, 0)::bytea), '\x00', sized(digest(s, seq, seq, 2)::bytea)])
                                   || extremes, ''),
        '\x02' || coalesce(nodes, ''))
    FROM generate_series(first_seq, last_seq) seq, LATERAL (SELECT uuid_send(stream(s)) || '\x00' || unsigned(seq) || node(seq)) AS l(start);
    PERFORM timecrypt.append_batch(id(name), nonce, '\x01', '\x01', ARRAY[head(s, version, live, last_seq)]);
END
$$;

-- A request for "value" in the windows [a, b): 0 is points, 1 a total, and more a bucket's width.
CREATE FUNCTION request(s integer, a bigint, b bigint, source bigint, budget bigint DEFAULT 1000000) RETURNS bytea
    RETURN '\x0200' || list(ARRAY[uuid_send(stream(s))]) || '\x00' || signed(a) || '\x01' || signed(b)
           || CASE WHEN source < 2 THEN byte(source) ELSE '\x02' || signed(source) || '\x00' END
           || '\x0102' || '\x00' || '\x0102' || unsigned(budget) || '\x000000';

-- The big-endian number in some bytes of a reply.
CREATE FUNCTION number(r bytea, start integer, size integer) RETURNS integer
    RETURN ('x' || lpad(encode(substr(r, start, size), 'hex'), 16, '0'))::bit(64)::bigint;

-- The items of a reply in words, with one line for all digests and none for lists of children.
CREATE FUNCTION read(name text, request bytea) RETURNS SETOF text LANGUAGE plpgsql SET search_path = fixture AS $$
DECLARE
    r bytea;
    kind integer;
    size integer;
    cell bytea;
    digests timecrypt.digest[];
BEGIN
    FOR r IN SELECT substr(frame, 2) FROM timecrypt.read(id(name), request) frame LOOP
        WHILE r <> '' LOOP
            kind := get_byte(r, 0);
            size := CASE kind WHEN 0 THEN 5 + number(r, 2, 4) WHEN 1 THEN 9 WHEN 2 THEN 9 + number(r, 6, 4)
                              WHEN 6 THEN 1 WHEN 7 THEN 17 ELSE 24 + number(r, 13, 4) END;
            IF kind = 0 THEN
                RETURN NEXT 'entry ' || encode(substr(r, 6, size - 5), 'escape');
            ELSIF kind = 1 THEN
                RETURN NEXT 'directory of ' || number(r, 2, 8);
            ELSIF kind = 2 THEN
                RETURN NEXT 'head';
            ELSIF kind = 6 THEN
                RETURN NEXT 'over budget';
            ELSIF kind = 7 THEN
                RETURN QUERY SELECT format('sum %s of %s in %s parts', lane(d), string_agg(first_seq || '..' || last_seq, ', '),
                                           cardinality(digests))
                             FROM (SELECT timecrypt.sum(one) FROM unnest(digests) one) AS total(d), timecrypt.runs(d) GROUP BY lane(d);
                RETURN NEXT format('end after %s rollup rows and %s digests', number(r, 2, 8), number(r, 10, 8));
            ELSIF number(r, 3, 2) > 0 THEN
                cell := substr(r, size + 5, number(r, size + 1, 4));
                size := size + 4 + length(cell);
                IF kind = 4 THEN
                    digests := digests || timecrypt.digest(cell);
                ELSE
                    RETURN NEXT format('%s %s %s', CASE kind WHEN 3 THEN 'chunks' ELSE 'extremes' END, number(r, 17, 8),
                                       encode(cell, 'escape'));
                END IF;
            END IF;
            r := substr(r, size + 1);
        END LOOP;
    END LOOP;
END
$$;

-- The SQLSTATE, message and detail with which a statement fails.
CREATE FUNCTION failure(statement text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    detail text;
BEGIN
    EXECUTE statement;
    RETURN 'none';
EXCEPTION WHEN OTHERS THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
    RETURN concat_ws(' | ', SQLSTATE, SQLERRM, nullif(detail, ''));
END
$$;

-- Whether the plan of a query that is run matches a pattern.
CREATE FUNCTION plan_has(node text, query text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    plan json;
BEGIN
    EXECUTE 'EXPLAIN (ANALYZE, FORMAT json) ' || query INTO plan;
    RETURN plan::text ~ node;
END
$$;

ALTER DATABASE :"DBNAME" SET search_path = public, fixture;
CREATE ROLE regress_owner LOGIN;
CREATE ROLE regress_other;
GRANT CREATE ON DATABASE :"DBNAME" TO regress_owner, regress_other;

-- No function runs with its definer's privileges. All that parse SQL as they run pin their path, but for
-- the two procedures that commit, and the function that sets the path for its caller.
SELECT proname, prosecdef FROM pg_proc p JOIN pg_language l ON l.oid = prolang
WHERE pronamespace = 'timecrypt'::regnamespace
  AND (prosecdef OR lanname IN ('sql', 'plpgsql') AND prosqlbody IS NULL
                    AND NOT coalesce('search_path=pg_catalog, pg_temp' = ANY (proconfig), false))
ORDER BY 1;

-- Every object without an underscore has a comment, and pg_dump takes the rows of every table.
SELECT o.identity FROM pg_depend d JOIN pg_extension e ON e.oid = d.refobjid, pg_identify_object(d.classid, d.objid, 0) o
WHERE e.extname = 'pg_timecrypt' AND d.deptype = 'e'
  AND (o.type IN ('function', 'procedure', 'aggregate', 'table', 'view') AND o.identity !~ '^timecrypt\._'
       AND NOT EXISTS (SELECT FROM pg_description WHERE (classoid, objoid) = (d.classid, d.objid))
       OR o.type IN ('table', 'sequence') AND d.objid <> ALL (e.extconfig) AND o.name <> ALL (timecrypt._shared_parts()))
ORDER BY 1;
