-- Prepares a database to be a shard. It keeps records, and knows nothing of tables.

SET LOCAL search_path = pg_catalog, pg_temp;

CREATE SCHEMA timecrypt_records;

-- By this a coordinator knows the shard at any address.
CREATE TABLE timecrypt_records.identity AS SELECT gen_random_uuid() AS token;

-- One for each store that has records here.
CREATE TABLE timecrypt_records.leases (tenant uuid PRIMARY KEY, lease uuid);

CREATE FUNCTION timecrypt_records.let(expected uuid, to_tenant uuid, new_lease uuid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM timecrypt_records.identity WHERE token = expected) THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = 'the coordinator reaches another database at that address';
    END IF;
    INSERT INTO timecrypt_records.leases VALUES (to_tenant, new_lease) ON CONFLICT (tenant) DO UPDATE SET lease = new_lease;
END
$$;

-- postgres_fdw sends only rows, so the coordinator makes and drops tables by inserting a statement here. That
-- takes the role which owns them.
CREATE VIEW timecrypt_records.statements AS SELECT NULL::text AS statement WHERE false;

CREATE FUNCTION timecrypt_records.run() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
BEGIN
    EXECUTE NEW.statement;
    RETURN NEW;
END
$$;
CREATE TRIGGER run INSTEAD OF INSERT ON timecrypt_records.statements FOR EACH ROW EXECUTE FUNCTION timecrypt_records.run();
