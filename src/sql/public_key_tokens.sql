-- Sharing and re-keying public-key columns, and what their owners keep in the store.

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

-- In the three tables below, every role can add rows in its own name. A column key belongs to one role.

CREATE TABLE timecrypt.column_keys (
    owner_key bytea CHECK (octet_length(owner_key) = 64),
    name text CHECK (octet_length(name) BETWEEN 1 AND 1024),
    version bigint CHECK (version > 0),
    role name DEFAULT current_user,
    record bytea NOT NULL,
    PRIMARY KEY (owner_key, name, version, role)
);
COMMENT ON TABLE timecrypt.column_keys IS 'every version of each owner''s signed column keys and their recipients';

CREATE TABLE timecrypt.reader_keys (
    reader bytea CHECK (octet_length(reader) = 64),
    key bytea CHECK (octet_length(key) = 33),
    role name DEFAULT current_user,
    sealed bytea NOT NULL CHECK (octet_length(sealed) <= 256),
    PRIMARY KEY (reader, key, role)
);
COMMENT ON TABLE timecrypt.reader_keys IS 'the secret keys of shared values, sealed to each of their readers';

-- With its token, a reader opens every value of the column that it can get hold of. So tokens are
-- not for all to see.
CREATE TABLE timecrypt.share_tokens (
    owner_key bytea CHECK (octet_length(owner_key) = 64),
    name text CHECK (octet_length(name) BETWEEN 1 AND 1024),
    recipient text CHECK (octet_length(recipient) BETWEEN 1 AND 1024),
    role name DEFAULT current_user,
    usable_by name[] NOT NULL DEFAULT '{}',
    key bytea NOT NULL CHECK (octet_length(key) <= 256),
    token bytea NOT NULL CHECK (octet_length(token) <= 512),
    PRIMARY KEY (owner_key, name, recipient, role)
);
CREATE INDEX share_tokens_key_idx ON timecrypt.share_tokens (key, recipient);
COMMENT ON TABLE timecrypt.share_tokens IS 'the current sharing token of each column key, for each reader and group';

ALTER TABLE timecrypt.column_keys ENABLE ROW LEVEL SECURITY;
ALTER TABLE timecrypt.reader_keys ENABLE ROW LEVEL SECURITY;
ALTER TABLE timecrypt.share_tokens ENABLE ROW LEVEL SECURITY;
CREATE POLICY anyone_reads ON timecrypt.reader_keys FOR SELECT USING (true);
CREATE POLICY users_read ON timecrypt.share_tokens FOR SELECT USING (EXISTS (
    SELECT FROM pg_catalog.pg_roles WHERE rolname = ANY (usable_by) AND pg_catalog.pg_has_role(oid, 'USAGE')));
CREATE POLICY own_rows ON timecrypt.column_keys USING (role = current_user);
CREATE POLICY own_rows ON timecrypt.reader_keys FOR INSERT WITH CHECK (role = current_user);
CREATE POLICY own_rows ON timecrypt.share_tokens USING (role = current_user);
GRANT SELECT, INSERT ON timecrypt.column_keys, timecrypt.reader_keys TO PUBLIC;
GRANT SELECT, INSERT, UPDATE, DELETE ON timecrypt.share_tokens TO PUBLIC;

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
