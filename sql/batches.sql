-- Appending and reading.
\pset format unaligned
\pset tuples_only on
SET timezone = 'UTC'; SET datestyle = 'ISO'; SET intervalstyle = 'postgres';
SET ROLE regress_owner;
SELECT create_table('b');
CREATE TEMP VIEW stored AS
SELECT (SELECT count(*) FROM tc_b.chunks), (SELECT min(seq) || '..' || max(seq) FROM tc_b.digests) AS digests,
       (SELECT count(*) FROM tc_b.batches) AS batches, (SELECT string_agg(version::text, ',' ORDER BY stream) FROM tc_b.heads);

-- The directory only grows, and only from its end.
SELECT timecrypt.append_entries(id('b'), 0, '{first,second}');
SELECT failure($$SELECT timecrypt.append_entries(id('b'), 1, '{rival}')$$);
SELECT failure($$SELECT timecrypt.append_entries(id('b'), 3, '{gap}')$$);

SELECT append('b', 1, 1, 1, 10);
SELECT * FROM stored;
SELECT time, seq, encode(rows, 'escape'), encode(value, 'escape'), encode(note, 'escape') FROM tc_b.chunks WHERE seq = 3;
SELECT time, lane(rows), lane(value), extremes FROM tc_b.digests WHERE seq = 3;

-- A head must follow the stored one. A batch that fails leaves nothing.
SELECT failure($$SELECT append('b', 1, 1, 11, 20)$$);
SELECT failure($$SELECT append('b', 1, 3, 11, 20)$$);
SELECT failure($$SELECT append('b', 2, 2, 1, 20)$$);
SELECT failure($$SELECT timecrypt.append_batch(id('b'), 'n', '', '', ARRAY[head(1, 2, 5, 10), head(2, 2, 1, 1)])$$);
SELECT failure($$SELECT timecrypt.append_batch(id('b'), 'n', '', '', ARRAY[head(1, 2, 1, 10), head(1, 2, 1, 11)])$$);
SELECT failure($$SELECT timecrypt.append_batch(id('b'), 'n', '', '', ARRAY['\x0105'::bytea])$$);
SELECT failure($$SELECT timecrypt.put_piece(id('b'), 'n', 0, '', '\x0200', '\x02', '\x02')$$);
SELECT failure($$SELECT timecrypt.put_piece(id('b'), 'n', 0, '', '\x02',
                                            '\x02' || uuid_send(stream(1)) || '\x000b' || node(11) || '\x0000000102010000', '\x02')$$);
SELECT * FROM stored;

-- Records that a head drops are deleted, and a node that holds one loses its totals.
SELECT level, first_seq, last_seq, extremes IS NULL FROM tc_b.nodes;
SELECT append('b', 1, 2, 11, 20, live => 4);
SELECT * FROM stored;
SELECT level, first_seq, last_seq, extremes IS NULL FROM tc_b.nodes;

-- Points, a total, buckets, a range after the records, an unknown stream, and a small budget.
SELECT read('b', request(1, 4, 7, 0));
SELECT read('b', request(1, 0, 100, 1)) OFFSET 3;
SELECT read('b', request(1, 2, 12, 5)) OFFSET 3;
SELECT read('b', request(1, 50, 60, 1)) OFFSET 3;
SELECT read('b', request(9, 0, 100, 1)) OFFSET 3;
SELECT read('b', request(1, 0, 100, 0, budget => 2500)) OFFSET 3;
-- Extremes, for a reader that has the first entry.
SELECT read('b', '\x0201' || list(ARRAY[uuid_send(stream(1))]) || '\x00' || signed(18) || '\x01' || signed(30)
                 || '\x01' || '\x00' || '\x0102' || '\x00' || '\xff7f000000');

-- Records without a head, and a second copy of a record, are passed over.
INSERT INTO tc_b.digests (time, stream, chain, seq, rows, value)
SELECT to_timestamp(3600 * (seq - 1)), stream(1), 7, seq, digest(1, seq, 1, 0), digest(1, seq, seq, 2)
FROM unnest('{2,9,21}'::int[]) seq;
SELECT read('b', request(1, 0, 100, 1)) OFFSET 4;

-- Malformed requests.
SELECT failure($$SELECT read('b', '')$$);
SELECT failure($$SELECT read('b', request(1, 5, 5, 1))$$);
SELECT failure($$SELECT read('nothing', request(1, 0, 5, 1))$$);
SELECT left(failure, 5), count(*)
FROM request(1, 2, 12, 5) r, generate_series(0, length(r) - 1) n, unnest('{0,3,127,255}'::int[]) b,
     failure(format('SELECT timecrypt.read(%L, %L)', id('b'), set_byte(r, n, b)))
GROUP BY 1 ORDER BY 1;

-- A head that claims 2^38 records costs the server only the rows that it has.
SELECT timecrypt.append_batch(id('b'), 'huge', '', '', ARRAY[head(3, 1, 1, 1::bigint << 38)]);
SELECT failure($$SELECT read('b', request(3, 0, 1::bigint << 38, 1001))$$);

-- A column of another type is an error, and is not read as bytes.
ALTER TABLE tc_b.heads ALTER head TYPE bigint USING 1;
SELECT failure($$SELECT read('b', request(1, 0, 5, 1))$$);
DROP VIEW stored;
SELECT timecrypt.drop_table(id('b'));
