-- The Apache edition has no columnstore.
\pset format unaligned
\pset tuples_only on
SET ROLE regress_owner;
SELECT create_table('p');
SELECT failure($$SELECT timecrypt.move_to_columnstore(id('p'), '1 day')$$);
SELECT timecrypt.drop_table(id('p'));
