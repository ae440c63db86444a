-- What the owners of public-key columns keep in the store.
--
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
