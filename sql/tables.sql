-- Creating, widening and dropping tables, as an ordinary role.
\pset format unaligned
\pset tuples_only on
SET ROLE regress_owner;
SELECT create_table('cpu');
SELECT relname FROM pg_class WHERE relnamespace = 'tc_cpu'::regnamespace AND relkind IN ('r', 'v') ORDER BY 1;
SELECT hypertable_name FROM timescaledb_information.hypertables WHERE hypertable_schema = 'tc_cpu' ORDER BY 1;
SELECT timecrypt.table_id('cpu') = id('cpu');
SELECT failure($$SELECT create_table('cpu')$$);
SELECT failure($$SELECT timecrypt.table_id('gpu')$$);
SELECT failure($$SELECT timecrypt.drop_table('\x00')$$);
SELECT left(failure($$SELECT timecrypt.create_table(id('w'), 'w', '', '', 0, '{}', '{}')$$), 5);
SELECT left(failure($$SELECT timecrypt.create_table('\x00', 'w', '', '', 1, '{}', '{}')$$), 5);

-- Any name will do, and none is run as SQL.
\set odd 'a"; DROP SCHEMA fixture; --'
SELECT create_table('CPU'), create_table(:'odd');
SELECT timecrypt.add_columns(id('cpu'), ARRAY[:'odd', 'time', 'rows', 'value', repeat('x', 64), 'field_1', '%s $1', NULL],
                             '{t,t,f,t,f,f,t,t}');
SELECT column_id, column_name, has_digests FROM timecrypt.fields WHERE table_name = 'cpu' ORDER BY 1;
SELECT append('cpu', 1, 1, 1, 30);
CALL timecrypt.refresh_rollups(id('cpu'));
SELECT count(*), count(value), count(:"odd"), count("%s $1") FROM tc_cpu.rollup_1;

-- Another owner can have a table of the same name.
SELECT timecrypt.create_table(id('twin'), 'cpu', '\x09', '', 60, '{}', '{}');
SELECT failure($$SELECT timecrypt.table_id('cpu')$$);

-- What a user built on a table stops its dropping.
CREATE VIEW tc_cpu.mine AS SELECT stream FROM tc_cpu.heads;
SELECT left(failure($$SELECT timecrypt.drop_table(id('cpu'))$$), 5);
DROP VIEW tc_cpu.mine;
SELECT count(timecrypt.drop_table(id)) FROM timecrypt.catalog;
SELECT (SELECT count(*) FROM timecrypt.catalog), (SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'tc\_%'),
       (SELECT count(*) FROM timescaledb_information.hypertables);
