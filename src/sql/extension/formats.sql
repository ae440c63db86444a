-- What can be seen of the byte formats without a key.

CREATE FUNCTION timecrypt.runs(timecrypt.digest)
    RETURNS TABLE (stream uuid, column_id integer, chain bigint, first_seq bigint, last_seq bigint,
                   first_window bigint, last_window bigint)
    AS 'MODULE_PATHNAME', 'runs_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE ROWS 1;
COMMENT ON FUNCTION timecrypt.runs IS 'the stretches of records that went into a digest';

CREATE FUNCTION timecrypt.spans(head bytea)
    RETURNS TABLE (chain bigint, first_seq bigint, last_seq bigint, first_window bigint,
                   last_window bigint, tail boolean)
    AS 'MODULE_PATHNAME', 'spans_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE ROWS 2;
COMMENT ON FUNCTION timecrypt.spans IS 'the stretches of records that a head calls live';

-- Functions whose names start with an underscore serve the others and may change.

CREATE FUNCTION timecrypt._head_stream(head bytea) RETURNS uuid
    AS 'MODULE_PATHNAME', 'head_stream_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._head_version(head bytea) RETURNS bigint
    AS 'MODULE_PATHNAME', 'head_version_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._dead_records(old_head bytea, new_head bytea, window_seconds integer)
    RETURNS TABLE (chain bigint, first_seq bigint, last_seq bigint, from_time timestamptz,
                   to_time timestamptz, tail boolean)
    AS 'MODULE_PATHNAME', 'dead_records_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE ROWS 1;

CREATE FUNCTION timecrypt._unpack(piece bytea, window_seconds integer, subscripts bigint[]) RETURNS SETOF record
    AS 'MODULE_PATHNAME', 'unpack_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._unpack_nodes(piece bytea)
    RETURNS TABLE (stream uuid, chain bigint, first_seq bigint, last_seq bigint, level smallint, digests_proof bytea,
                   extremes_proof bytea, digests bytea[], extremes bytea[], children bytea)
    AS 'MODULE_PATHNAME', 'unpack_nodes_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._ladder(window_seconds integer) RETURNS bigint[]
    AS 'MODULE_PATHNAME', 'ladder_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._partition_seconds(window_seconds integer) RETURNS bigint
    AS 'MODULE_PATHNAME', 'partition_seconds_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._list_views(entries bytea[])
    RETURNS TABLE (name text, streams bigint, column_ids integer[], from_time timestamptz, to_time timestamptz,
                   resolution text, opens text[], dropped boolean)
    AS 'MODULE_PATHNAME', 'views_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._list_grants(entries bytea[])
    RETURNS TABLE (view_name text, reader text, group_name text, revoked boolean)
    AS 'MODULE_PATHNAME', 'grants_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._list_writers(entries bytea[])
    RETURNS TABLE (writer text, streams bigint, expires timestamptz, lifetime bigint, revoked boolean)
    AS 'MODULE_PATHNAME', 'writers_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._head_body(head bytea) RETURNS bytea
    AS 'MODULE_PATHNAME', 'head_body_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

-- A digest that is well formed, and of no record.
CREATE FUNCTION timecrypt._placeholder() RETURNS bytea
    AS 'MODULE_PATHNAME', 'placeholder_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;

-- The numbers that a stock store keeps beside a head and a node. NULL for a head of format 1.
CREATE FUNCTION timecrypt._outline_head(head bytea) RETURNS bigint[]
    AS 'MODULE_PATHNAME', 'outline_head_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION timecrypt._outline_node(children bytea) RETURNS bigint[]
    AS 'MODULE_PATHNAME', 'outline_node_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
