-- Sharing and re-keying public-key columns.

CREATE FUNCTION timecrypt.share(value timecrypt.shareable, token bytea) RETURNS timecrypt.shared
    AS 'MODULE_PATHNAME', 'ciphertext_share_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 50000;
COMMENT ON FUNCTION timecrypt.share(timecrypt.shareable, bytea) IS 're-encrypts with a sharing token';
CREATE FUNCTION timecrypt.share(value timecrypt.verdict, token bytea) RETURNS timecrypt.verdict
    AS 'MODULE_PATHNAME', 'ciphertext_share_wrapper' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 50000;
COMMENT ON FUNCTION timecrypt.share(timecrypt.verdict, bytea) IS 're-encrypts with a sharing token';

CREATE FUNCTION timecrypt.rekey(value timecrypt.elgamal, token bytea) RETURNS timecrypt.elgamal
    AS 'MODULE_PATHNAME', 'ciphertext_rekey_wrapper' LANGUAGE c VOLATILE STRICT PARALLEL SAFE COST 10000;
COMMENT ON FUNCTION timecrypt.rekey(timecrypt.elgamal, bytea) IS 're-encrypts to the next key';
CREATE FUNCTION timecrypt.rekey(value timecrypt.shareable, token bytea) RETURNS timecrypt.shareable
    AS 'MODULE_PATHNAME', 'ciphertext_rekey_wrapper' LANGUAGE c VOLATILE STRICT PARALLEL SAFE COST 50000;
COMMENT ON FUNCTION timecrypt.rekey(timecrypt.shareable, bytea) IS 're-encrypts to the next key';

-- The caller's own token comes first, so that no other role can get in its way.
CREATE FUNCTION timecrypt._share_token(value_key bytea, recipient_name text) RETURNS bytea
LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tokens bytea[];
    roles name[];
BEGIN
    SELECT coalesce(array_agg(DISTINCT token) FILTER (WHERE role = current_user), array_agg(DISTINCT token)),
           array_agg(DISTINCT role)
    INTO tokens, roles FROM timecrypt.share_tokens WHERE key = value_key AND recipient = recipient_name;
    IF tokens IS NULL THEN
        RAISE undefined_object USING MESSAGE = format('no sharing token for "%s"', recipient_name),
            DETAIL = format('Role "%s" can use none for the key with the id %s.',
                            current_user, encode(substr(value_key, 2, 16), 'hex')),
            HINT = 'The owner makes one with `timecrypt column share`. After a rotation, the column must be re-keyed.';
    ELSIF cardinality(tokens) > 1 THEN
        RAISE ambiguous_alias USING MESSAGE = format('several roles offer a sharing token for "%s"', recipient_name),
            DETAIL = format('They are %s.', array_to_string(roles, ', ')),
            HINT = 'Pass the token of the owner''s role from timecrypt.share_tokens.';
    END IF;
    RETURN tokens[1];
END
$$;

CREATE FUNCTION timecrypt.share(value timecrypt.shareable, recipient text) RETURNS timecrypt.shared
LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE COST 50000 SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN timecrypt.share(value, timecrypt._share_token(timecrypt.key(value), recipient));
END
$$;
COMMENT ON FUNCTION timecrypt.share(timecrypt.shareable, text) IS 're-encrypts to a group or a reader''s public key';

CREATE FUNCTION timecrypt.share(value timecrypt.verdict, recipient text) RETURNS timecrypt.verdict
LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE COST 50000 SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN timecrypt.share(value, timecrypt._share_token(timecrypt.key(value), recipient));
END
$$;
COMMENT ON FUNCTION timecrypt.share(timecrypt.verdict, text) IS 're-encrypts to a group or a reader''s public key';
