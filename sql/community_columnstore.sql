-- Old partitions move to the columnstore, and again once they have taken late rows.
\pset format unaligned
\pset tuples_only on
SET ROLE regress_owner;
SELECT create_table('p'), append('p', 1, 1, 1, 50);
SELECT failure($$SELECT timecrypt.move_to_columnstore(id('p'), '-1 day')$$);
SELECT timecrypt.move_to_columnstore(id('p'), '500 years');
SELECT timecrypt.move_to_columnstore(id('p'), '1 day', at_most => 1);
-- A superuser's call runs as the owner.
RESET ROLE;
SELECT timecrypt.move_to_columnstore(id('p'), '1 day');
SET ROLE regress_owner;
SELECT timecrypt.move_to_columnstore(id('p'), '1 day');
SELECT hypertable_name, is_compressed FROM timescaledb_information.chunks WHERE hypertable_schema = 'tc_p' ORDER BY 1;
SELECT read('p', request(1, 0, 100, 1)) OFFSET 2;

-- A writer can append and delete there, and cannot move anything.
SELECT timecrypt.set_access(id('p'), 'regress_other', 'append');
SET ROLE regress_other;
SELECT append('p', 1, 2, 51, 60, live => 11);
SELECT read('p', request(1, 0, 100, 1)) OFFSET 2;
SELECT failure($$SELECT timecrypt.move_to_columnstore(id('p'), '1 day')$$);
SET ROLE regress_owner;
SELECT timecrypt.move_to_columnstore(id('p'), '1 day');
SELECT count(*), min(seq), max(seq) FROM tc_p.chunks;
SELECT timecrypt.drop_table(id('p'));
