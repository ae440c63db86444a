-- What sharing keeps in the store. Clients check all of it by hashes and signatures.

CREATE FUNCTION timecrypt.put_token(table_id bytea, hash bytea, token bytea) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('INSERT INTO %I.tokens VALUES ($1, $2)', (timecrypt._table(table_id)).schema_name) USING hash, token;
END
$$;
COMMENT ON FUNCTION timecrypt.put_token IS 'stores a sealed token; it counts once the directory names its hash';

CREATE FUNCTION timecrypt.read_tokens(table_id bytea, hashes bytea[]) RETURNS SETOF bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT token FROM %I.tokens WHERE hash = ANY ($1)', (timecrypt._table(table_id)).schema_name)
    USING hashes;
END
$$;
COMMENT ON FUNCTION timecrypt.read_tokens IS 'the sealed tokens with these hashes';

CREATE FUNCTION timecrypt.add_access(table_id bytea, role name, access text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    heads text := format('%I.heads', (timecrypt._own_table(table_id)).schema_name);
BEGIN
    IF access = 'none' OR access = 'read' AND has_table_privilege(role, heads, 'INSERT') THEN
        RETURN;
    END IF;
    PERFORM timecrypt.set_access(table_id, role, access);
END
$$;
COMMENT ON FUNCTION timecrypt.add_access IS 'like set_access, but takes nothing away';

-- In both tables below, every role can add rows in its own name. The members of a role share its groups.
-- No other role sees them, or can bury them among rows of its own.

CREATE TABLE timecrypt.groups (
    owner_key bytea CHECK (octet_length(owner_key) = 64),
    name text CHECK (octet_length(name) BETWEEN 1 AND 1024),
    version bigint CHECK (version > 0),
    role name DEFAULT current_user,
    members bytea NOT NULL,
    PRIMARY KEY (owner_key, name, version, role)
);
COMMENT ON TABLE timecrypt.groups IS 'every version of each owner''s signed lists of members';

CREATE TABLE timecrypt.contributions (
    cohort bytea CHECK (octet_length(cohort) = 32),
    bucket timestamptz,
    member integer CHECK (member >= 0),
    role name DEFAULT current_user,
    envelope bytea NOT NULL CHECK (octet_length(envelope) <= 65536),
    PRIMARY KEY (cohort, bucket, member, role)
);
COMMENT ON TABLE timecrypt.contributions IS 'the masked totals that members of cohorts have sealed to their analysts';

ALTER TABLE timecrypt.groups ENABLE ROW LEVEL SECURITY;
ALTER TABLE timecrypt.contributions ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_rows ON timecrypt.groups USING (EXISTS (
    SELECT FROM pg_catalog.pg_roles WHERE rolname = role AND pg_catalog.pg_has_role(oid, 'USAGE')));
CREATE POLICY anyone_reads ON timecrypt.contributions FOR SELECT USING (true);
CREATE POLICY own_rows ON timecrypt.contributions FOR INSERT WITH CHECK (role = current_user);
GRANT SELECT, INSERT ON timecrypt.groups, timecrypt.contributions TO PUBLIC;
