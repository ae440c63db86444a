-- The types of public-key columns, their operators and timecrypt.sum. Ciphertext does not compress and
-- is read whenever its row is, so it is stored inline. The costs make the planner go parallel early.

-- What the aggregates have in common.
CREATE FUNCTION timecrypt._ciphertext_combine(internal, internal) RETURNS internal
    AS 'MODULE_PATHNAME', 'ciphertext_sum_combine_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE COST 100;
CREATE FUNCTION timecrypt._ciphertext_serialize(internal) RETURNS bytea
    AS 'MODULE_PATHNAME', 'ciphertext_sum_final_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 500;
CREATE FUNCTION timecrypt._ciphertext_deserialize(bytea, internal) RETURNS internal
    AS 'MODULE_PATHNAME', 'ciphertext_sum_deserialize_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 500;

-- timecrypt.verdict

CREATE TYPE timecrypt.verdict;
CREATE FUNCTION timecrypt._verdict_in(cstring) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'verdict_in_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._verdict_out(timecrypt.verdict) RETURNS cstring
    AS 'MODULE_PATHNAME', 'verdict_out_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._verdict_recv(internal) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'verdict_recv_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._verdict_send(timecrypt.verdict) RETURNS bytea
    AS 'byteasend' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE timecrypt.verdict (
    INPUT = timecrypt._verdict_in, OUTPUT = timecrypt._verdict_out,
    RECEIVE = timecrypt._verdict_recv, SEND = timecrypt._verdict_send,
    INTERNALLENGTH = VARIABLE, STORAGE = main
);
COMMENT ON TYPE timecrypt.verdict IS 'the encrypted outcome of an equality test; not authenticated';

CREATE FUNCTION timecrypt.verdict(bytea) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'verdict_from_bytea_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 1000;
COMMENT ON FUNCTION timecrypt.verdict(bytea) IS 'checks and converts';
CREATE CAST (bytea AS timecrypt.verdict) WITH FUNCTION timecrypt.verdict(bytea) AS ASSIGNMENT;
CREATE CAST (timecrypt.verdict AS bytea) WITHOUT FUNCTION;
CREATE FUNCTION timecrypt.key(timecrypt.verdict) RETURNS bytea
    AS 'MODULE_PATHNAME', 'ciphertext_key_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.key(timecrypt.verdict) IS 'the public key that a value is under';

-- timecrypt.elgamal

CREATE TYPE timecrypt.elgamal;
CREATE FUNCTION timecrypt._elgamal_in(cstring) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'elgamal_in_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._elgamal_out(timecrypt.elgamal) RETURNS cstring
    AS 'MODULE_PATHNAME', 'elgamal_out_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._elgamal_recv(internal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'elgamal_recv_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._elgamal_send(timecrypt.elgamal) RETURNS bytea
    AS 'byteasend' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE timecrypt.elgamal (
    INPUT = timecrypt._elgamal_in, OUTPUT = timecrypt._elgamal_out,
    RECEIVE = timecrypt._elgamal_recv, SEND = timecrypt._elgamal_send,
    INTERNALLENGTH = VARIABLE, STORAGE = main
);
COMMENT ON TYPE timecrypt.elgamal IS 'a number under additive ElGamal on secp256k1; not authenticated';

CREATE FUNCTION timecrypt.elgamal(bytea) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'elgamal_from_bytea_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 1000;
COMMENT ON FUNCTION timecrypt.elgamal(bytea) IS 'checks and converts';
CREATE CAST (bytea AS timecrypt.elgamal) WITH FUNCTION timecrypt.elgamal(bytea) AS ASSIGNMENT;
CREATE CAST (timecrypt.elgamal AS bytea) WITHOUT FUNCTION;
CREATE FUNCTION timecrypt.key(timecrypt.elgamal) RETURNS bytea
    AS 'MODULE_PATHNAME', 'ciphertext_key_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.key(timecrypt.elgamal) IS 'the public key that a value is under';
CREATE FUNCTION timecrypt.weight(timecrypt.elgamal) RETURNS numeric
    AS 'MODULE_PATHNAME', 'ciphertext_weight_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.weight(timecrypt.elgamal) IS 'a public bound on a value, which is 1 when it is new';
CREATE FUNCTION timecrypt.places(timecrypt.elgamal) RETURNS integer
    AS 'MODULE_PATHNAME', 'ciphertext_places_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.places(timecrypt.elgamal) IS 'the decimal places of a value';

CREATE FUNCTION timecrypt._add(timecrypt.elgamal, timecrypt.elgamal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_add_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._add(timecrypt.elgamal, numeric) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_add_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._add(numeric, timecrypt.elgamal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'constant_add_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(timecrypt.elgamal, timecrypt.elgamal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_subtract_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(timecrypt.elgamal, numeric) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_subtract_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(numeric, timecrypt.elgamal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'constant_subtract_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._multiply(timecrypt.elgamal, numeric) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_multiply_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._multiply(numeric, timecrypt.elgamal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'constant_multiply_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._negate(timecrypt.elgamal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_negate_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE OPERATOR timecrypt.+ (LEFTARG = timecrypt.elgamal, RIGHTARG = timecrypt.elgamal, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.+ (LEFTARG = timecrypt.elgamal, RIGHTARG = numeric, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.+ (LEFTARG = numeric, RIGHTARG = timecrypt.elgamal, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.- (LEFTARG = timecrypt.elgamal, RIGHTARG = timecrypt.elgamal, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.- (LEFTARG = timecrypt.elgamal, RIGHTARG = numeric, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.- (LEFTARG = numeric, RIGHTARG = timecrypt.elgamal, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.* (LEFTARG = timecrypt.elgamal, RIGHTARG = numeric, FUNCTION = timecrypt._multiply);
CREATE OPERATOR timecrypt.* (LEFTARG = numeric, RIGHTARG = timecrypt.elgamal, FUNCTION = timecrypt._multiply);
CREATE OPERATOR timecrypt.- (RIGHTARG = timecrypt.elgamal, FUNCTION = timecrypt._negate);

CREATE FUNCTION timecrypt.equal(timecrypt.elgamal, timecrypt.elgamal) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'ciphertext_equal_wrapper' LANGUAGE c VOLATILE STRICT PARALLEL SAFE COST 10000;
COMMENT ON FUNCTION timecrypt.equal(timecrypt.elgamal, timecrypt.elgamal) IS 'compares under encryption';
CREATE FUNCTION timecrypt.equal(timecrypt.elgamal, numeric) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'ciphertext_equal_constant_wrapper' LANGUAGE c VOLATILE STRICT PARALLEL SAFE COST 10000;
COMMENT ON FUNCTION timecrypt.equal(timecrypt.elgamal, numeric) IS 'compares under encryption';

CREATE FUNCTION timecrypt._elgamal_step(internal, timecrypt.elgamal) RETURNS internal
    AS 'MODULE_PATHNAME', 'ciphertext_sum_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE COST 500;
CREATE FUNCTION timecrypt._elgamal_final(internal) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_sum_final_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 500;
CREATE AGGREGATE timecrypt.sum(timecrypt.elgamal) (
    STYPE = internal, SSPACE = 8192, SFUNC = timecrypt._elgamal_step, FINALFUNC = timecrypt._elgamal_final,
    COMBINEFUNC = timecrypt._ciphertext_combine, SERIALFUNC = timecrypt._ciphertext_serialize,
    DESERIALFUNC = timecrypt._ciphertext_deserialize, PARALLEL = SAFE
);
COMMENT ON AGGREGATE timecrypt.sum(timecrypt.elgamal) IS 'adds ciphertext under one key';

-- timecrypt.shareable

CREATE TYPE timecrypt.shareable;
CREATE FUNCTION timecrypt._shareable_in(cstring) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'shareable_in_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._shareable_out(timecrypt.shareable) RETURNS cstring
    AS 'MODULE_PATHNAME', 'shareable_out_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._shareable_recv(internal) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'shareable_recv_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._shareable_send(timecrypt.shareable) RETURNS bytea
    AS 'byteasend' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE timecrypt.shareable (
    INPUT = timecrypt._shareable_in, OUTPUT = timecrypt._shareable_out,
    RECEIVE = timecrypt._shareable_recv, SEND = timecrypt._shareable_send,
    INTERNALLENGTH = VARIABLE, STORAGE = main
);
COMMENT ON TYPE timecrypt.shareable IS 'a number under AFGH on BLS12-381, which can be re-encrypted to a reader; not authenticated';

CREATE FUNCTION timecrypt.shareable(bytea) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'shareable_from_bytea_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 1000;
COMMENT ON FUNCTION timecrypt.shareable(bytea) IS 'checks and converts';
CREATE CAST (bytea AS timecrypt.shareable) WITH FUNCTION timecrypt.shareable(bytea) AS ASSIGNMENT;
CREATE CAST (timecrypt.shareable AS bytea) WITHOUT FUNCTION;
CREATE FUNCTION timecrypt.key(timecrypt.shareable) RETURNS bytea
    AS 'MODULE_PATHNAME', 'ciphertext_key_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.key(timecrypt.shareable) IS 'the public key that a value is under';
CREATE FUNCTION timecrypt.weight(timecrypt.shareable) RETURNS numeric
    AS 'MODULE_PATHNAME', 'ciphertext_weight_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.weight(timecrypt.shareable) IS 'a public bound on a value, which is 1 when it is new';
CREATE FUNCTION timecrypt.places(timecrypt.shareable) RETURNS integer
    AS 'MODULE_PATHNAME', 'ciphertext_places_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.places(timecrypt.shareable) IS 'the decimal places of a value';

CREATE FUNCTION timecrypt._add(timecrypt.shareable, timecrypt.shareable) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_add_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._add(timecrypt.shareable, numeric) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_add_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._add(numeric, timecrypt.shareable) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'constant_add_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(timecrypt.shareable, timecrypt.shareable) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_subtract_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(timecrypt.shareable, numeric) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_subtract_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(numeric, timecrypt.shareable) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'constant_subtract_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._multiply(timecrypt.shareable, numeric) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_multiply_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._multiply(numeric, timecrypt.shareable) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'constant_multiply_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._negate(timecrypt.shareable) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_negate_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE OPERATOR timecrypt.+ (LEFTARG = timecrypt.shareable, RIGHTARG = timecrypt.shareable, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.+ (LEFTARG = timecrypt.shareable, RIGHTARG = numeric, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.+ (LEFTARG = numeric, RIGHTARG = timecrypt.shareable, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.- (LEFTARG = timecrypt.shareable, RIGHTARG = timecrypt.shareable, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.- (LEFTARG = timecrypt.shareable, RIGHTARG = numeric, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.- (LEFTARG = numeric, RIGHTARG = timecrypt.shareable, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.* (LEFTARG = timecrypt.shareable, RIGHTARG = numeric, FUNCTION = timecrypt._multiply);
CREATE OPERATOR timecrypt.* (LEFTARG = numeric, RIGHTARG = timecrypt.shareable, FUNCTION = timecrypt._multiply);
CREATE OPERATOR timecrypt.- (RIGHTARG = timecrypt.shareable, FUNCTION = timecrypt._negate);

CREATE FUNCTION timecrypt.equal(timecrypt.shareable, timecrypt.shareable) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'ciphertext_equal_wrapper' LANGUAGE c VOLATILE STRICT PARALLEL SAFE COST 10000;
COMMENT ON FUNCTION timecrypt.equal(timecrypt.shareable, timecrypt.shareable) IS 'compares under encryption';
CREATE FUNCTION timecrypt.equal(timecrypt.shareable, numeric) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'ciphertext_equal_constant_wrapper' LANGUAGE c VOLATILE STRICT PARALLEL SAFE COST 10000;
COMMENT ON FUNCTION timecrypt.equal(timecrypt.shareable, numeric) IS 'compares under encryption';

CREATE FUNCTION timecrypt._shareable_step(internal, timecrypt.shareable) RETURNS internal
    AS 'MODULE_PATHNAME', 'ciphertext_sum_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE COST 500;
CREATE FUNCTION timecrypt._shareable_final(internal) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_sum_final_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 500;
CREATE AGGREGATE timecrypt.sum(timecrypt.shareable) (
    STYPE = internal, SSPACE = 8192, SFUNC = timecrypt._shareable_step, FINALFUNC = timecrypt._shareable_final,
    COMBINEFUNC = timecrypt._ciphertext_combine, SERIALFUNC = timecrypt._ciphertext_serialize,
    DESERIALFUNC = timecrypt._ciphertext_deserialize, PARALLEL = SAFE
);
COMMENT ON AGGREGATE timecrypt.sum(timecrypt.shareable) IS 'adds ciphertext under one key';

-- timecrypt.shared

CREATE TYPE timecrypt.shared;
CREATE FUNCTION timecrypt._shared_in(cstring) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'shared_in_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._shared_out(timecrypt.shared) RETURNS cstring
    AS 'MODULE_PATHNAME', 'shared_out_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._shared_recv(internal) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'shared_recv_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION timecrypt._shared_send(timecrypt.shared) RETURNS bytea
    AS 'byteasend' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE timecrypt.shared (
    INPUT = timecrypt._shared_in, OUTPUT = timecrypt._shared_out,
    RECEIVE = timecrypt._shared_recv, SEND = timecrypt._shared_send,
    INTERNALLENGTH = VARIABLE, STORAGE = main
);
COMMENT ON TYPE timecrypt.shared IS 'a number that has been re-encrypted to a reader; not authenticated';

CREATE FUNCTION timecrypt.shared(bytea) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'shared_from_bytea_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 1000;
COMMENT ON FUNCTION timecrypt.shared(bytea) IS 'checks and converts';
CREATE CAST (bytea AS timecrypt.shared) WITH FUNCTION timecrypt.shared(bytea) AS ASSIGNMENT;
CREATE CAST (timecrypt.shared AS bytea) WITHOUT FUNCTION;
CREATE FUNCTION timecrypt.key(timecrypt.shared) RETURNS bytea
    AS 'MODULE_PATHNAME', 'ciphertext_key_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.key(timecrypt.shared) IS 'the public key that a value is under';
CREATE FUNCTION timecrypt.weight(timecrypt.shared) RETURNS numeric
    AS 'MODULE_PATHNAME', 'ciphertext_weight_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.weight(timecrypt.shared) IS 'a public bound on a value, which is 1 when it is new';
CREATE FUNCTION timecrypt.places(timecrypt.shared) RETURNS integer
    AS 'MODULE_PATHNAME', 'ciphertext_places_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION timecrypt.places(timecrypt.shared) IS 'the decimal places of a value';

CREATE FUNCTION timecrypt._add(timecrypt.shared, timecrypt.shared) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_add_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._add(timecrypt.shared, numeric) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_add_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._add(numeric, timecrypt.shared) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'constant_add_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(timecrypt.shared, timecrypt.shared) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_subtract_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(timecrypt.shared, numeric) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_subtract_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._subtract(numeric, timecrypt.shared) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'constant_subtract_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._multiply(timecrypt.shared, numeric) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_multiply_constant_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._multiply(numeric, timecrypt.shared) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'constant_multiply_ciphertext_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE FUNCTION timecrypt._negate(timecrypt.shared) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_negate_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2000;
CREATE OPERATOR timecrypt.+ (LEFTARG = timecrypt.shared, RIGHTARG = timecrypt.shared, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.+ (LEFTARG = timecrypt.shared, RIGHTARG = numeric, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.+ (LEFTARG = numeric, RIGHTARG = timecrypt.shared, FUNCTION = timecrypt._add);
CREATE OPERATOR timecrypt.- (LEFTARG = timecrypt.shared, RIGHTARG = timecrypt.shared, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.- (LEFTARG = timecrypt.shared, RIGHTARG = numeric, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.- (LEFTARG = numeric, RIGHTARG = timecrypt.shared, FUNCTION = timecrypt._subtract);
CREATE OPERATOR timecrypt.* (LEFTARG = timecrypt.shared, RIGHTARG = numeric, FUNCTION = timecrypt._multiply);
CREATE OPERATOR timecrypt.* (LEFTARG = numeric, RIGHTARG = timecrypt.shared, FUNCTION = timecrypt._multiply);
CREATE OPERATOR timecrypt.- (RIGHTARG = timecrypt.shared, FUNCTION = timecrypt._negate);

CREATE FUNCTION timecrypt._shared_step(internal, timecrypt.shared) RETURNS internal
    AS 'MODULE_PATHNAME', 'ciphertext_sum_step_wrapper' LANGUAGE c IMMUTABLE PARALLEL SAFE COST 500;
CREATE FUNCTION timecrypt._shared_final(internal) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_sum_final_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 500;
CREATE AGGREGATE timecrypt.sum(timecrypt.shared) (
    STYPE = internal, SSPACE = 8192, SFUNC = timecrypt._shared_step, FINALFUNC = timecrypt._shared_final,
    COMBINEFUNC = timecrypt._ciphertext_combine, SERIALFUNC = timecrypt._ciphertext_serialize,
    DESERIALFUNC = timecrypt._ciphertext_deserialize, PARALLEL = SAFE
);
COMMENT ON AGGREGATE timecrypt.sum(timecrypt.shared) IS 'adds ciphertext under one key';
