-- A stock store: the same relations and formats on a PostgreSQL without the extension, made by an ordinary role.
--
-- SQL cannot decode heads and nodes or add digests at any speed. So writers send each node's sums, and
-- beside each head and node an *outline*: the few numbers that it takes to find what is below them.

SET LOCAL search_path = pg_catalog, pg_temp;

CREATE SCHEMA timecrypt;
GRANT USAGE ON SCHEMA timecrypt TO PUBLIC;

CREATE DOMAIN timecrypt.digest AS bytea;

-- A client looks its source up, which cannot fail where there is no such function.
CREATE FUNCTION timecrypt._stock_version() RETURNS integer LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS 'SELECT 1';

CREATE FUNCTION timecrypt._is_stock() RETURNS boolean LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN true;

-- SET ROLE could be undone from within, so this does not try it.
CREATE FUNCTION timecrypt._as_role(role oid, query text) RETURNS text
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    result text;
BEGIN
    IF pg_get_userbyid(role) <> current_user THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied to act as owner',
            DETAIL = 'Without pg_timecrypt, only the very role that owns a table can do this.';
    END IF;
    EXECUTE query INTO result;
    RETURN result;
END
$$;

-- With no SET clause, this is inlined.
CREATE FUNCTION timecrypt.spans(spans bigint[])
RETURNS TABLE (chain bigint, first_seq bigint, last_seq bigint, first_window bigint, last_window bigint, tail boolean)
LANGUAGE sql IMMUTABLE PARALLEL SAFE
BEGIN ATOMIC
    SELECT spans[at - 11], spans[at - 10], spans[at - 9], spans[at - 8], spans[at - 7], spans[at - 5] = 1
    FROM generate_series(12, cardinality(spans), 12) AS at;
END;
COMMENT ON FUNCTION timecrypt.spans IS 'the stretches of records that a head''s outline calls live';

CREATE FUNCTION timecrypt._partition_seconds(window_seconds integer) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN (2048 * window_seconds::bigint + 604799) / 604800 * 604800;

CREATE FUNCTION timecrypt._placeholder() RETURNS bytea LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN ''::bytea;
