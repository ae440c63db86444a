-- The history of a table, its Merkle tree, and what an audit reads.
\pset format unaligned
\pset tuples_only on
SET timezone = 'UTC'; SET datestyle = 'ISO';
SET ROLE regress_owner;
SELECT create_table('h');

-- The tree hash of some leaves, as RFC 6962 defines it.
CREATE FUNCTION pg_temp.tree_hash(leaves bytea[]) RETURNS bytea LANGUAGE sql AS $$
    SELECT CASE n WHEN 1 THEN sha256('\x00' || leaves[1])
                  ELSE sha256('\x01' || pg_temp.tree_hash(leaves[:n / 2]) || pg_temp.tree_hash(leaves[n / 2 + 1:])) END
    FROM cardinality(leaves) n
$$;
CREATE TEMP VIEW nodes AS
SELECT level, count(*), bool_and(hash = pg_temp.tree_hash(ARRAY(
           SELECT byte(kind) || body FROM timecrypt.read_history(id('h'))
           WHERE kind < 2 AND place >> level = index ORDER BY place)))
FROM tc_h.tree GROUP BY 1 ORDER BY 1;

-- Events wait without a position, and entries go before batches.
SELECT timecrypt.extend_history(id('h'));
SELECT append('h', 1, 1, 1, 30);
SELECT timecrypt.append_entries(id('h'), 0, '{first,second}');
SELECT place, kind, length(body) FROM timecrypt.read_history(id('h'));
SELECT timecrypt.extend_history(id('h')), timecrypt.extend_history(id('h'));
SELECT append('h', 2, 1, 1, 2);
SELECT place, kind, length(body) FROM timecrypt.read_history(id('h'));
SELECT place, kind, encode(body, 'escape') FROM timecrypt.read_history(id('h'), 1);

-- Every whole subtree has its node, however the history grew.
SELECT timecrypt.extend_history(id('h'))
FROM (VALUES (2, 2), (3, 9), (10, 10), (11, 34)) AS entries(a, b),
     timecrypt.append_entries(id('h'), a, ARRAY(SELECT word(n) FROM generate_series(a, b) n));
SELECT * FROM nodes;
SELECT tree.level, tree.index FROM timecrypt.read_tree(id('h'), '{5,0,9,2}', '{0,36,0,8}') WITH ORDINALITY AS r(hash, n)
JOIN tc_h.tree USING (hash) ORDER BY n;

-- A stream's rollups, nodes and records, with a record that has lost a row.
CALL timecrypt.refresh_rollups(id('h'));
DELETE FROM tc_h.chunks WHERE stream = stream(2) AND seq = 2;
SELECT kind, seconds, level, seq, length(parts[1]), encode(chunks[3], 'escape'), lane(timecrypt.digest(digests[3])),
       encode(extremes[3], 'escape')
FROM timecrypt.read_stream(id('h'), stream(2)) ORDER BY 1, 2, 3;

-- A role that reads cannot extend the history. One that appends can, and cannot change it.
SELECT timecrypt.set_access(id('h'), 'regress_other', 'read');
SET ROLE regress_other;
SELECT count(*) FROM timecrypt.read_history(id('h')) WHERE kind < 2;
SELECT left(failure($$SELECT timecrypt.extend_history(id('h'))$$), 5);
SET ROLE regress_owner;
SELECT timecrypt.set_access(id('h'), 'regress_other', 'append');
SET ROLE regress_other;
SELECT append('h', 3, 1, 1, 1);
SELECT timecrypt.extend_history(id('h'));
SELECT failure('DELETE FROM tc_h.history'), failure('UPDATE tc_h.tree SET hash = hash');
SET ROLE regress_owner;
DROP VIEW nodes;
SELECT timecrypt.drop_table(id('h'));
