-- The type timecrypt.digest and its aggregate.

-- For the whole script, so that no name in it can mean an object that another role made.
SET LOCAL search_path = pg_catalog, pg_temp;

-- Created here, and not through the control file, so that a schema which another role made first
-- is an error.
CREATE SCHEMA timecrypt;
GRANT USAGE ON SCHEMA timecrypt TO PUBLIC;

CREATE TYPE timecrypt.digest;

CREATE FUNCTION timecrypt._digest_in(cstring) RETURNS timecrypt.digest
    AS 'MODULE_PATHNAME', 'digest_in_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._digest_out(timecrypt.digest) RETURNS cstring
    AS 'MODULE_PATHNAME', 'digest_out_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._digest_recv(internal) RETURNS timecrypt.digest
    AS 'MODULE_PATHNAME', 'digest_recv_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._digest_send(timecrypt.digest) RETURNS bytea
    AS 'byteasend' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;

-- Ciphertext does not compress, and a digest is read whenever its row is.
CREATE TYPE timecrypt.digest (
    INPUT = timecrypt._digest_in,
    OUTPUT = timecrypt._digest_out,
    RECEIVE = timecrypt._digest_recv,
    SEND = timecrypt._digest_send,
    INTERNALLENGTH = VARIABLE,
    STORAGE = main
);
COMMENT ON TYPE timecrypt.digest IS 'statistics under additive encryption, with homomorphic MAC tags';

CREATE FUNCTION timecrypt.digest(bytea) RETURNS timecrypt.digest
    AS 'MODULE_PATHNAME', 'digest_from_bytea_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.digest(bytea) IS 'checks and converts';
CREATE CAST (bytea AS timecrypt.digest) WITH FUNCTION timecrypt.digest(bytea) AS ASSIGNMENT;
CREATE CAST (timecrypt.digest AS bytea) WITHOUT FUNCTION;

CREATE FUNCTION timecrypt._sum_step(internal, timecrypt.digest) RETURNS internal
    AS 'MODULE_PATHNAME', 'sum_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._sum_combine(internal, internal) RETURNS internal
    AS 'MODULE_PATHNAME', 'sum_combine_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE;
CREATE FUNCTION timecrypt._sum_serialize(internal) RETURNS bytea
    AS 'MODULE_PATHNAME', 'sum_final_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._sum_deserialize(bytea, internal) RETURNS internal
    AS 'MODULE_PATHNAME', 'sum_deserialize_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._sum_final(internal) RETURNS timecrypt.digest
    AS 'MODULE_PATHNAME', 'sum_final_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE AGGREGATE timecrypt.sum(timecrypt.digest) (
    STYPE = internal,
    SSPACE = 512,
    SFUNC = timecrypt._sum_step,
    COMBINEFUNC = timecrypt._sum_combine,
    SERIALFUNC = timecrypt._sum_serialize,
    DESERIALFUNC = timecrypt._sum_deserialize,
    FINALFUNC = timecrypt._sum_final,
    PARALLEL = SAFE
);
COMMENT ON AGGREGATE timecrypt.sum(timecrypt.digest) IS 'adds ciphertext and tags';
