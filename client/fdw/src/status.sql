-- What `timecrypt status` shows, for the identity of the caller's own user mapping.

CREATE FUNCTION timecrypt._status(server text) RETURNS jsonb
    AS 'MODULE_PATHNAME', 'status_wrapper' LANGUAGE c STRICT;

CREATE VIEW timecrypt.status AS
SELECT s.name AS server, t.*
FROM timecrypt._servers() s,
     pg_catalog.jsonb_to_recordset(timecrypt._status(s.name))
         AS t(table_name text, reachable boolean, newest_row timestamptz, waiting_rows numeric, waiting_records numeric,
              certificate_ends timestamptz, last_audit timestamptz, last_checkpoint timestamptz, failed_verifications bigint,
              problems text[]);
COMMENT ON VIEW timecrypt.status IS 'how the store, in the row without a table, and the current role''s tables are doing';
GRANT SELECT ON timecrypt.status TO PUBLIC;
