-- Rollups give the same answers, fresh or stale, on either edition.
\pset format unaligned
\pset tuples_only on
SET timezone = 'UTC'; SET datestyle = 'ISO'; SET intervalstyle = 'postgres';
SET ROLE regress_owner;
SELECT create_table('r'), timecrypt.append_entries(id('r'), 0, '{definition}'), append('r', 1, 1, 1, 800);
CREATE TEMP VIEW total AS SELECT read('r', request(1, 0, 2000, 1)) OFFSET 3;
CREATE TEMP VIEW status AS
SELECT level, relation, width, refreshed IS NOT NULL AS refreshed, lag > '0' AS lags, bytes > 0 AS takes_room
FROM timecrypt.rollups ORDER BY 1;
SELECT * FROM total;
SELECT * FROM status;

CALL timecrypt.refresh_rollups(id('r'));
SELECT * FROM total;
SELECT * FROM status;
SELECT time, lane(rows), lane(value) FROM tc_r.rollup_2 ORDER BY 1;
-- Ragged edges come from finer levels, and buckets that a rollup straddles from digests.
SELECT read('r', request(1, 20, 100, 1)) OFFSET 3;
SELECT read('r', request(1, 0, 72, 36)) OFFSET 3;

-- New records are missing from the rollups, and dead ones are still in them.
SELECT append('r', 1, 2, 801, 830, live => 30);
SELECT * FROM total;
SELECT * FROM status;
CALL timecrypt.refresh_rollups(id('r'));
SELECT * FROM total;
SELECT min(time), sum(lane(rows)) FROM tc_r.rollup_1;

-- They can be thrown away, and stay their owner's when a superuser does that.
RESET ROLE;
SELECT timecrypt.rebuild_rollups(id('r'));
SELECT DISTINCT relowner::regrole FROM pg_class WHERE relnamespace = 'tc_r'::regnamespace;
SET ROLE regress_owner;
SELECT * FROM total;
SELECT timecrypt.add_columns(id('r'), '{more}', '{t}');
CALL timecrypt.refresh_rollups(id('r'));
SELECT * FROM total;

SELECT name, schema_name, owner, window_length, streams, records, tail_records,
       least(chunk_bytes, digest_bytes, rollup_bytes, log_bytes) > 0, total_bytes > chunk_bytes, id = id('r')
FROM timecrypt.tables;
DROP VIEW total, status;
SELECT timecrypt.drop_table(id('r'));
