-- A user's own continuous aggregates over digests: real-time, hierarchical and compressed.
\pset format unaligned
\pset tuples_only on
SET timezone = 'UTC'; SET datestyle = 'ISO'; SET intervalstyle = 'postgres';
SET client_min_messages = warning;
SET ROLE regress_owner;
SELECT create_table('u'), append('u', 1, 1, 1, 20);
CREATE MATERIALIZED VIEW tc_u.shifts WITH (timescaledb.continuous, timescaledb.materialized_only = false) AS
SELECT time_bucket('8 hours', time) AS shift, stream, timecrypt.sum(value) AS value FROM tc_u.digests GROUP BY 1, 2;
CREATE MATERIALIZED VIEW tc_u.days WITH (timescaledb.continuous, timescaledb.materialized_only = false) AS
SELECT time_bucket('1 day', shift) AS day, timecrypt.sum(value) AS value FROM tc_u.shifts GROUP BY 1;
SELECT shift, lane(value), first_seq, last_seq FROM tc_u.shifts, timecrypt.runs(value) ORDER BY 1;

SELECT append('u', 1, 2, 21, 30);
CALL refresh_continuous_aggregate('tc_u.shifts', NULL, NULL);
CALL refresh_continuous_aggregate('tc_u.days', NULL, NULL);
SELECT day, lane(value), first_seq, last_seq FROM tc_u.days, timecrypt.runs(value) ORDER BY 1;

ALTER MATERIALIZED VIEW tc_u.shifts SET (timescaledb.compress, timescaledb.compress_segmentby = 'stream',
                                         timescaledb.compress_orderby = 'shift');
SELECT count(compress_chunk(chunk)) FROM show_chunks('tc_u.shifts') chunk;
SELECT lane(timecrypt.sum(value)) FROM tc_u.shifts;

-- They do not stop the table from growing, but they stop it from being dropped.
SELECT timecrypt.add_columns(id('u'), '{more}', '{t}');
SELECT left(failure($$SELECT timecrypt.drop_table(id('u'))$$), 5);
DROP MATERIALIZED VIEW tc_u.days;
DROP MATERIALIZED VIEW tc_u.shifts;
SELECT timecrypt.drop_table(id('u'));
