-- Without continuous aggregates, rollups are tables that are filled from a queue.
\pset format unaligned
\pset tuples_only on
SET timezone = 'UTC'; SET datestyle = 'ISO'; SET intervalstyle = 'postgres';
SET ROLE regress_owner;
SELECT create_table('q'), append('q', 1, 1, 1, 50);
SELECT DISTINCT kind FROM timecrypt.rollups;
SELECT time FROM tc_q.dirty ORDER BY 1;
CALL timecrypt.refresh_rollups(id('q'));
SELECT count(*) FROM tc_q.dirty;

-- Both a new record and a dead one queue their bucket.
SELECT append('q', 1, 2, 51, 51, live => 2);
SELECT time FROM tc_q.dirty ORDER BY 1;

-- A queue longer than one transaction takes is emptied too.
INSERT INTO tc_q.dirty SELECT stream(1), to_timestamp(86400) FROM generate_series(1, 25000);
CALL timecrypt.refresh_rollups(id('q'));
SELECT count(*) FROM tc_q.dirty;
SELECT time, lane(rows) FROM tc_q.rollup_1 ORDER BY 1;

-- A refresh that began before a column was added sums that column too.
CREATE TEMP TABLE before AS SELECT t FROM timecrypt.catalog t;
SELECT timecrypt.add_columns(id('q'), '{more}', '{t}'), append('q', 2, 1, 1, 3);
UPDATE tc_q.digests SET more = digest(2, seq, 100, 4) WHERE stream = stream(2);
SELECT timecrypt._refresh_some(t) FROM before;
SELECT lane(more) FROM tc_q.rollup_2 WHERE stream = stream(2);
DROP TABLE before;
SELECT timecrypt.drop_table(id('q'));
